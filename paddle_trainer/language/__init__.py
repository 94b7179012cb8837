"""Says things in the user's language. The source has each message in English, and a gettext catalogue has the Chinese.

    raise ValueError(tr("{path} needs {size:bytes}.", path=path, size=size))

A template is a whole sentence or phrase. It names its figures, and may say how each is shown:

| Field                                  | Shows                                                                  |
|----------------------------------------|------------------------------------------------------------------------|
| `{name}`, `{name!r}`                   | Text as it is, another message in the same language, or nothing (None) |
| `{feature:capital}`                    | The same at the start of a sentence. A translation leaves the form out.|
| `{steps:,}`, `{share:.0%}`             | A number, as Python formats it                                         |
| `{size:bytes}`                         | A number in its unit. `duration` takes nanoseconds, `seconds` seconds. |
| `{keys:names}`, `{sentences:sentences}`| A list, joined as `_JOINTS` says                                       |
"""

from paddle_trainer.language.choice import LANGUAGES, VARIABLE, current_language, language_named, speaking
from paddle_trainer.language.phrases import Phrase, Template, Words, joined, tr, tr_plural, translate

__all__ = [
    "LANGUAGES",
    "VARIABLE",
    "Phrase",
    "Template",
    "Words",
    "current_language",
    "joined",
    "language_named",
    "speaking",
    "tr",
    "tr_plural",
    "translate",
]
