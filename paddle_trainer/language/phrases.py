"""Puts a template and its figures into words. The package's docstring has the syntax."""

import functools
import gettext
import re
import string
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paddle_trainer.language.choice import current_language
from paddle_trainer.units import format_bytes, format_duration, format_seconds

Template = str | tuple[str, str]  # the singular and the plural, between which the figure `count` chooses

_UNITS: dict[str, Callable[[float], str]] = {
    "bytes": format_bytes,
    "duration": format_duration,
    "seconds": format_seconds,
}
_JOINTS = {
    "and": {"en": " and ", "zh": " 和 "},
    "or": {"en": " or ", "zh": " 或 "},
    "names": {"en": ", ", "zh": "、"},
    "commas": {"en": ", ", "zh": "，"},  # between clauses
    "semicolons": {"en": "; ", "zh": "；"},
    "sentences": {"en": " ", "zh": ""},
    "lines": {"en": "\n", "zh": "\n"},
    "arguments": {"en": ", ", "zh": ", "},  # in code
    "spaces": {"en": " ", "zh": " "},  # in a command
}
_PYTHONS_FORMATS = re.compile(r"[+]?,?(\.\d\d?)?[dfeg%]?")  # with no width, since a trace can bring a template


class Phrase:
    """Something to say later, in the language of that moment. A constant of a module has to be one."""

    def __init__(self, template: Template, /, **figures: object) -> None:
        self.template = template
        self.figures = figures

    def __repr__(self) -> str:
        return f"Phrase({self.template!r}, **{self.figures!r})"

    def __str__(self) -> str:
        template = translate(self.template, self.figures.get("count"))
        pieces = []
        for text, name, form, conversion in string.Formatter().parse(template):
            pieces.append(text)
            if name is not None:
                value = self.figures[name]
                pieces.append(self.show(repr(value) if conversion else value, form or ""))
        return "".join(pieces)

    def say(self) -> str:
        """Put it into words now."""
        words = Words(self)
        words.phrase = self
        return words

    def show(self, value: Any, form: str) -> str:
        """Show one figure, in the form that the template asks for."""
        if value is None:
            return ""
        if form in _UNITS:
            return _UNITS[form](value)
        if form in _JOINTS:
            return _JOINTS[form][current_language()].join(self.show(item, "") for item in value if item is not None)
        if isinstance(value, Words):
            return str(value.phrase)
        if not _PYTHONS_FORMATS.fullmatch(form):
            raise ValueError(form)
        return format(value, form)


class Words(str):
    """A message as text. It remembers its phrase, so that it can be said again in another language."""

    phrase: Phrase


def tr(template: str, /, **figures: object) -> str:
    """Translate a message and fill in its figures. The template must be a literal, for the catalogue to find it."""
    return Phrase(template, **figures).say()


def tr_plural(singular: str, plural: str, /, count: float, **figures: object) -> str:
    """Like `tr`, for a message whose English depends on `count`."""
    return Phrase((singular, plural), count=count, **figures).say()


def joined(items: Iterable[object], joint: str) -> str:
    """Join names, clauses or sentences as the language does. `joint` is a key of `_JOINTS`. None is left out."""
    template = "{items:" + joint + "}"
    return Phrase(template, items=list(items)).say()


def translate(template: Template, count: object = None) -> str:
    """Return a template in the current language, with its fields still empty."""
    catalogue = _catalogue(current_language())
    if isinstance(template, tuple):
        return catalogue.ngettext(*template, 1 if count == 1 else 2)
    return catalogue.gettext(template)


@functools.cache
def _catalogue(language: str) -> gettext.NullTranslations:
    return gettext.translation("messages", Path(__file__).parent, [language], fallback=True)


_catalogue(current_language())  # now, since the first message may be one about memory that has run out
