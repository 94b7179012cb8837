"""Trace an unchanged PaddleNLP or PaddleFormers script."""

import argparse
import builtins
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Unlike a separate list of arguments, PARSER passes on every word after the script's name, even "--".
    parser.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, then its own arguments")


def main(options: argparse.Namespace) -> int:
    from paddle_trainer.retrofit import trace_upstream_trainers

    path = Path(options.script[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        print(f"paddle-trainer run: cannot open {options.script[0]!r}: {error.strerror}", file=sys.stderr)
        return 2
    trace_upstream_trainers()
    namespace = _become_main(path, options.script)
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), namespace)
    except SystemExit:
        raise
    except BaseException as error:
        _report_uncaught(error)
        raise  # Python chooses the exit status: after Ctrl-C it dies by the signal.
    return 0


def _become_main(path: Path, argv: list[str]) -> dict[str, object]:
    """Set the process up as `python SCRIPT` does.

    `runpy` would put the old `__main__` back when the script's last line has run, while its threads and exit handlers
    still need the new one.
    """
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(module).update(__file__=str(path), __cached__=None, __loader__=loader, __builtins__=builtins)
    return vars(module)


def _report_uncaught(error: BaseException) -> None:
    """Show the traceback from the script's own first frame on, and keep Python from showing it again with ours."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.excepthook = lambda *_: None
