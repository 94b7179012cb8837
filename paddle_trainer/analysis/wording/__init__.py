"""The messages of findings and advice, which go by key so that a kind of program can swap one for another.

`paddle_trainer.language` has the syntax of a template. These have four more forms:

| Field              | Shows                                                                  |
|--------------------|------------------------------------------------------------------------|
| `{line:frame}`     | A file, a line and a function                                          |
| `{batch:shape}`    | A shape, as in 8 x 128                                                 |
| `{what:article}`   | A noun with "a" or "an". A translation leaves the form out.            |
| `{kind:limit}`     | The term `limit.<kind>`, or the value if there is none. See `_TERMS`.  |
"""

from collections.abc import Callable, Sequence
from typing import Any

from paddle_trainer.analysis.wording.english import CATALOGUE, english_template
from paddle_trainer.language import Phrase, joined
from paddle_trainer.spelling import is_in_formers_command
from paddle_trainer.trace.frames import describe_frame

_TERMS = ("collective", "limit", "memory", "part", "phase_name", "stage")


class Message(Phrase):
    """Something to say: the key of a template in `english`, and the figures that fill it."""

    def __init__(self, key: str, /, **figures: object) -> None:
        super().__init__(english_template(key), **figures)
        self.key = key

    def show(self, value: Any, form: str) -> str:
        if value is not None and form in _FORMATS:
            return _FORMATS[form](value)
        if value is not None and form in _TERMS:
            return term(form, value)
        return super().show(value, form)


def term(kind: str, identifier: str) -> str:
    """Name a phase, a stage, a part of the peak or the like. One from a later release is named by its identifier."""
    key = f"{kind}.{identifier}"
    if key in CATALOGUE:
        return say(Message(key))
    return str(identifier)


def say(message: Phrase) -> str:
    """Put a message into words."""
    return str(message)


def say_to_this_program(message: Message) -> str:
    """Put a message into words from inside a job. PaddleFormers' command gets its own form, if there is one."""
    in_yaml = f"{message.key}.in_yaml"
    if in_yaml in CATALOGUE and is_in_formers_command():
        return Message(in_yaml, **message.figures).say()
    return message.say()


def say_all(sentences: Sequence[Phrase | str | None]) -> str:
    """Put several sentences into one paragraph."""
    return str(joined(sentences, "sentences"))


def describe_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


# no message: only English templates ask for this form
def _with_article(noun: Message) -> str:
    words = say(noun)
    if words[0] in "aeiouAEIOU":
        return f"an {words}"
    return f"a {words}"


_FORMATS: dict[str, Callable[[Any], str]] = {
    "article": _with_article,
    "frame": describe_frame,
    "shape": describe_shape,
}


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
