"""What the commands that read traces print alike."""

import json

import msgspec

from paddle_trainer.report.terminal_text import Typesetter, open_console

RUN_HELP = "an output folder, a trace folder or one trace file"
BAD_INPUT = 2


def print_line(text: str, *, stderr: bool = False) -> None:
    console = open_console(stderr=stderr)
    console.out(Typesetter(console).safe(text))


def refuse(reason: object) -> int:
    print_line(f"paddle-trainer: {reason}", stderr=True)
    return BAD_INPUT


def print_json(figures: object) -> None:
    """The standard library's encoder writes ASCII, which every terminal and pipe carries."""
    open_console().out(json.dumps(msgspec.to_builtins(figures), indent=2))
