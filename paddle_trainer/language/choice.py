"""Decides which language to speak."""

import contextlib
import locale
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar

LANGUAGES = ("en", "zh")
VARIABLE = "PADDLE_TRAINER_LANG"
_NAMES = {"en": "en", "english": "en", "zh": "zh", "chinese": "zh"}  # Windows spells them out

_forced: ContextVar[str | None] = ContextVar("language", default=None)


def language_named(name: str) -> str | None:
    """Return our code for a name such as "zh", "zh_CN.GBK" or "Chinese (Simplified)_China.936", if we speak it."""
    first_word = re.split("[^a-z]", name.strip().lower(), maxsplit=1)[0]
    return _NAMES.get(first_word)


def current_language() -> str:
    """Return the language of `speaking`, or else that of PADDLE_TRAINER_LANG, or else the locale's."""
    return _forced.get() or language_named(os.environ.get(VARIABLE, "")) or language_named(_locale_name()) or "en"


@contextlib.contextmanager
def speaking(language: str) -> Iterator[None]:
    """Use one language inside the block, on this thread."""
    token = _forced.set(language)
    try:
        yield
    finally:
        _forced.reset(token)


def _locale_name() -> str:
    """Choose as GNU gettext does. The variables count even where their locale is not installed, as in a container."""
    name = os.environ.get("LC_ALL") or os.environ.get("LC_MESSAGES") or os.environ.get("LANG")
    if name in ("C", "POSIX"):
        return name
    # Windows sets none of them. Python has asked it for the user's locale, and this only reads the answer.
    return os.environ.get("LANGUAGE") or name or locale.setlocale(locale.LC_CTYPE)
