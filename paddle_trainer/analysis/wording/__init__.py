"""Turns messages, which are data, into words. Nothing edits or parses the words afterwards.

A template in the catalogue names its figures, and may say how each is shown:

| Field              | Shows                                                                  |
|--------------------|------------------------------------------------------------------------|
| `{size:bytes}`     | A number in its unit. `_FORMATS` has the others.                       |
| `{kind:limit}`     | The catalogue's term `limit.<kind>`, or the value if there is none     |
| `{facts:commas}`   | A list, joined by the catalogue's `separator.commas`                   |
| `{place}`          | Another message, or nothing for None                                   |

Where a message has two templates, its figure `count` picks the singular or the plural.
"""

import string
from collections.abc import Callable, Sequence
from typing import Any

from paddle_trainer.analysis.wording.english import CATALOGUE, english_template
from paddle_trainer.spelling import is_in_formers_command
from paddle_trainer.trace.frames import describe_frame
from paddle_trainer.units import format_bytes, format_duration

_TERMS = ("collective", "limit", "memory", "part", "stage")


class Message:
    """Something to say: the key of a template in the catalogue, and the figures that fill it."""

    def __init__(self, key: str, /, **figures: object) -> None:
        self.key = key
        self.figures = figures

    def with_figures(self, **more: object) -> "Message":
        return Message(self.key, **self.figures, **more)


def say(message: Message) -> str:
    """Put a message into words."""
    template = english_template(message.key)
    if isinstance(template, tuple):
        singular, plural = template
        template = singular if message.figures["count"] == 1 else plural
    return _FORMATTER.vformat(template, (), message.figures)


def say_to_this_program(message: Message) -> str:
    """Put a message into words from inside a job. PaddleFormers' command gets its own form, if there is one."""
    in_yaml = f"{message.key}.in_yaml"
    if in_yaml in CATALOGUE and is_in_formers_command():
        return say(Message(in_yaml, **message.figures))
    return say(message)


def say_all(sentences: Sequence[Message | str | None]) -> str:
    """Put several sentences into one paragraph."""
    return say(Message("paragraph", sentences=list(sentences)))


def describe_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _with_article(noun: Message) -> str:
    words = say(noun)
    if words[0] in "aeiouAEIOU":
        return f"an {words}"
    return f"a {words}"


_FORMATS: dict[str, Callable[[Any], str]] = {
    "article": _with_article,
    "bytes": format_bytes,
    "duration": format_duration,  # of nanoseconds
    "frame": describe_frame,
    "shape": describe_shape,
}


class _MessageFormatter(string.Formatter):
    def format_field(self, value: object, format_spec: str) -> str:
        if value is None:
            return ""
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        if format_spec in _TERMS:
            key = f"{format_spec}.{value}"
            if key in CATALOGUE:
                return say(Message(key))
            return str(value)
        if isinstance(value, Message):
            return say(value)
        if isinstance(value, list):
            separator = say(Message(f"separator.{format_spec}"))
            return separator.join(self.format_field(item, "") for item in value if item is not None)
        return format(value, format_spec)


_FORMATTER = _MessageFormatter()


def count_of(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def in_words(identifier: str) -> str:
    return identifier.replace("_", " ")


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
