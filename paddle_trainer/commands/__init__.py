"""One module for each command. Each has `add_arguments(parser)` and `main(options) -> int`, and loads quickly."""

from paddle_trainer.language import Phrase

RUN_HELP = Phrase("an output folder, a trace folder or one trace file")
BAD_INPUT = 2


class CommandError(Exception):
    """The command has no answer. `cli` shows the message in one line, and exits with `BAD_INPUT`."""
