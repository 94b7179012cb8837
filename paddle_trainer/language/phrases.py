"""Puts a template and its figures into words. The package's docstring has the syntax."""

import copy
import functools
import gettext
import re
import string
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, cast

from paddle_trainer.language.choice import current_language
from paddle_trainer.units import format_bytes, format_duration, format_seconds

P = TypeVar("P", bound="Phrase")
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
_CHINESE = re.compile(r"[\u4e00-\u9fff]")
_LATIN = re.compile("[!-~]")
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
        texts, figures = [""], []
        for text, name, form, conversion in string.Formatter().parse(template):
            texts[-1] += text
            if name is not None:
                value = self.figures[name]
                figures.append(self.show(repr(value) if conversion else value, form or ""))
                texts.append("")
        between = zip(texts, figures, texts[1:], strict=False)
        return texts[0] + "".join(_set_off(before, figure, after) + after for before, figure, after in between)

    def with_figures(self: P, **more: object) -> P:
        phrase = copy.copy(self)
        phrase.figures = self.figures | more
        return phrase

    def say(self) -> str:
        """Put it into words now."""
        phrase = self.snapshot()
        words = Words(phrase)
        words.phrase = phrase
        return words

    def snapshot(self) -> "Phrase":
        """Return a copy that has text in place of objects. An exception among its figures would pin tensors."""
        snapshot = copy.copy(self)
        snapshot.figures = {name: value for name, value in self.figures.items() if name == "count"}
        for name, form, conversion in fields_of(self.template):
            value = self.figures[name]
            if conversion and not isinstance(value, str):
                value = _Repr(repr(value))
            elif form in _JOINTS and value is not None:
                value = [_without_objects(item) for item in cast(Iterable[object], value)]
            elif form in ("", "capital"):
                value = _without_objects(value)
            snapshot.figures[name] = value
        return snapshot

    def show(self, value: Any, form: str) -> str:
        """Show one figure, in the form that the template asks for."""
        if value is None:
            return ""
        if form in _UNITS:
            return _UNITS[form](value)
        if form in _JOINTS:
            return _JOINTS[form][current_language()].join(self.show(item, "") for item in value if item is not None)
        if form == "capital":
            text = self.show(value, "")
            return text[:1].upper() + text[1:]
        if isinstance(value, Words):
            return str(value.phrase)
        if not _PYTHONS_FORMATS.fullmatch(form):
            raise ValueError(form)
        return format(value, form)


class Words(str):
    """A message as text. It remembers its phrase, so that it can be said again in another language."""

    phrase: Phrase


class _Repr(str):
    """What `repr` has said of an object."""

    def __repr__(self) -> str:
        return str(self)


def fields_of(template: Template) -> list[tuple[str, str | None, str | None]]:
    """List the name, form and conversion of each field. A plural has every field of its singular."""
    if isinstance(template, tuple):
        template = template[-1]
    parts = string.Formatter().parse(template)
    return [(name, form, conversion) for _, name, form, conversion in parts if name is not None]


def _without_objects(figure: object) -> object:
    if isinstance(figure, Phrase):
        return figure.snapshot()
    if isinstance(figure, str | int | float | None):
        return figure
    return str(figure)


def _set_off(before: str, figure: str, after: str) -> str:
    """Put a space between a template's Chinese and a figure's Latin letters. A figure may come in either script."""
    if _CHINESE.match(before[-1:]) and _LATIN.match(figure[:1]):
        figure = f" {figure}"
    if _LATIN.match(figure[-1:]) and _CHINESE.match(after[:1]):
        figure = f"{figure} "
    return figure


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
