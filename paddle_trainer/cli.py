"""The `paddle-trainer` command."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module

from paddle_trainer import __version__
from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.commands.parsing import LANGUAGE_FLAG, CommandParser, argparse_translated, split_language
from paddle_trainer.language import VARIABLE, Phrase, current_language, language_named, speaking, tr
from paddle_trainer.language.streams import encoding_of, language_for
from paddle_trainer.trace.reader import TraceError

_COMMANDS = {
    "summary": Phrase("Show a run's status, peak, time and findings on one screen."),
    "watch": Phrase("Follow a run as it goes, and exit with its verdict."),
    "report": Phrase("Write a run as one HTML page, or as a trace for Perfetto."),
    "compare": Phrase("Show what changed between two runs, and fail on a regression."),
    "run": Phrase("Trace an unchanged Paddle program and its children, and keep them within a budget."),
    "estimate": Phrase("Forecast the memory that training a model needs, without loading it."),
    "doctor": Phrase("Check the installation, and prove the figures on this hardware."),
}
_WRITE_ELSEWHERE = ("report", "run")  # than to standard output


def main(arguments: Sequence[str] | None = None) -> int:
    name, arguments = split_language(list(sys.argv[1:] if arguments is None else arguments))
    try:
        language = _chosen_language(name)
    except CommandError as error:
        return _refuse(error)
    with _speaking_with_children(language):
        with speaking(language_for(sys.stdout)), argparse_translated():
            options = _parse(arguments)
        try:
            with speaking(_language_of_answer(options)):
                status: int = options.main(options)
        except (CommandError, TraceError) as error:
            return _refuse(error)
    return status


def _chosen_language(name: str) -> str | None:
    """Return the language that `--lang` named, if any. Without one, check the variable."""
    source, value = LANGUAGE_FLAG, name.strip()
    if not value:
        source, value = VARIABLE, os.environ.get(VARIABLE, "").strip()
    if value and not language_named(value):
        raise CommandError(
            tr("{source} must be zh (Chinese) or en (English), not {value!r}.", source=source, value=value)
        )
    return language_named(name)


@contextlib.contextmanager
def _speaking_with_children(language: str | None) -> Iterator[None]:
    """Use a language in this process and in those that it starts, until the block ends."""
    if language is None:
        yield
        return
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = language
    try:
        with speaking(language):
            yield
    finally:
        if before is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = before


def _language_of_answer(options: argparse.Namespace) -> str:
    """JSON and files carry any language. A screen of escapes would help nobody, so there it falls back on English."""
    if options.command in _WRITE_ELSEWHERE or getattr(options, "json", False):
        return current_language()
    language = language_for(sys.stdout)
    if language != current_language():
        with speaking(language):
            note = tr(
                "The output's encoding, {encoding}, has no Chinese. For Chinese, set PYTHONIOENCODING=utf-8.",
                encoding=encoding_of(sys.stdout),
            )
        print(f"paddle-trainer: {note}", file=sys.stderr)
    return language


def _parse(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] == ["run"]:
        from paddle_trainer.commands.run import mark_the_program

        arguments = ["run", *mark_the_program(arguments[1:])]
    parser = _parser(next(iter(arguments), None))
    options, unknown = parser.parse_known_args(arguments)
    if any(word.partition("=")[0] == LANGUAGE_FLAG for word in unknown):
        parser.error(tr("--lang goes before the command, as in: paddle-trainer --lang zh {name}", name=options.command))
    if unknown:
        parser.parse_args(arguments)  # which words the error
    return options


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = CommandParser(
        prog="paddle-trainer",
        description=tr("See where training's memory and time go."),
        allow_abbrev=False,  # `split_language` knows only the whole flag
    )
    parser.add_argument(
        "--version",
        action="version",
        version=f"%(prog)s {__version__}",
        help=tr("show program's version number and exit"),
    )
    parser.add_argument(
        LANGUAGE_FLAG,
        metavar="zh|en",
        help=tr("the language of messages (default: PADDLE_TRAINER_LANG, or else the locale's)"),
    )
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    for name, summary in _COMMANDS.items():
        words = summary.say()
        command = commands.add_parser(name, help=words, description=words)
        if name == chosen:  # the others' imports would slow this one's start
            module = import_module(f"paddle_trainer.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def _refuse(error: Exception) -> int:
    from paddle_trainer.report.screen import Screen

    with speaking(language_for(sys.stderr)):
        Screen(sys.stderr).print([tr("paddle-trainer: {error}", error=error.args[0])])
    return BAD_INPUT
