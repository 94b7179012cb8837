"""Reads `--lang`, and makes argparse speak that language."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from paddle_trainer.language import Phrase, tr

LANGUAGE_FLAG = "--lang"
_USAGE = Phrase("usage: ")
# What argparse says to a user, exactly as it asks gettext for it. Python ships no translation.
_ARGPARSES_WORDS = (
    Phrase("positional arguments"),
    Phrase("options"),
    Phrase("show this help message and exit"),
    Phrase("%(prog)s: error: %(message)s\n"),
    Phrase("the following arguments are required: %s"),
    Phrase("one of the arguments %s is required"),
    Phrase("unrecognized arguments: %s"),
    Phrase("ambiguous option: %(option)s could match %(matches)s"),
    Phrase("invalid choice: %(value)r (choose from %(choices)s)"),
    Phrase("invalid %(type)s value: %(value)r"),
    Phrase("expected one argument"),
    Phrase("expected at least one argument"),
    Phrase("not allowed with argument %s"),
    Phrase("ignored explicit argument %r"),
)


def split_language(arguments: list[str]) -> tuple[str, list[str]]:
    """Take out a `--lang` that comes before the command. A later one may be that of the program to run."""
    language, kept, rest = "", [], list(arguments)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word.startswith(f"{LANGUAGE_FLAG}="):
            language = word.partition("=")[2]
        elif word == LANGUAGE_FLAG and rest:
            language = rest.pop(0)
        else:
            kept.append(word)
    return language, [*kept, *rest]


@contextlib.contextmanager
def argparse_translated() -> Iterator[None]:
    """Give argparse our catalogue for a while. Binding gettext's default domain would affect the whole process."""
    phrases = {phrase.template: phrase for phrase in _ARGPARSES_WORDS}
    names = vars(argparse)
    original = names["_"]
    names["_"] = lambda text: str(phrases[text]) if text in phrases else original(text)
    try:
        yield
    finally:
        names["_"] = original


class CommandParser(argparse.ArgumentParser):
    """A parser whose help and errors read well in Chinese. Use it inside `argparse_translated`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_WideHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        found = re.fullmatch("argument (.+?): (.*)", message)  # Python 3.10 does not ask gettext for these words
        if found:
            message = tr("argument {name}: {problem}", name=found[1], problem=found[2])
        super().error(message)


class _WideHelpFormatter(argparse.HelpFormatter):
    """Lays out help by the cells that characters take. argparse counts the characters, and breaks only at spaces."""

    def format_help(self) -> str:
        """argparse has indented the usage's lines by the English prefix, so a translation is as wide as that."""
        text, english = super().format_help(), str(_USAGE.template)
        if text.startswith(english):
            return str(_USAGE) + text.removeprefix(english)
        return text

    def _split_lines(self, text: str, width: int) -> list[str]:
        if text.isascii():
            return super()._split_lines(text, width)
        from paddle_trainer.report.wrapping import wrap  # only help needs it

        return wrap(text, width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(indent + line for line in self._split_lines(text, width - len(indent)))
