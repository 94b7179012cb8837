"""Trace an unchanged program. This process becomes it, so its output, signals and exit status are its own."""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from paddle_trainer import ledger, startup
from paddle_trainer.commands import BAD_INPUT

_POLL_SECONDS = 0.1
_SWITCHES = re.compile("-[bBdEiImOPqRsSuvx]+")  # Python's, alone or joined
_NOT_PASSED_ON = re.compile("[mEIS]")  # the last three would keep tracing from starting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--trace-dir DIR] (SCRIPT | -m MODULE | COMMAND) ..."
    parser.add_argument("--trace-dir", metavar="DIR", help="default: a Trainer's own folder, or else ./trace")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    # Unlike a separate list of arguments, PARSER passes on every word after the program's name, even "--".
    parser.add_argument(
        "program", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, module or command, then its own arguments"
    )


def main(options: argparse.Namespace) -> int:
    words = options.program[options.program[0] == "--" :]
    try:
        command = [*_python(), "-m", *words] if options.is_module else _command(words)
    except OSError as error:
        return _refuse(words[0], error)
    is_outermost = ledger.open_ledger(options.trace_dir)
    search_path = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    if os.name != "posix":  # Windows has no exec that keeps the process
        status = subprocess.call(command)
        ledger.close_ledger()
        return status
    if is_outermost:
        _leave_a_watcher()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell script would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        ledger.note_reason("the program did not start")
        return _refuse(words[0], error)


def _refuse(name: str, error: OSError) -> int:
    print(f"paddle-trainer run: cannot open {name!r}: {error.strerror}", file=sys.stderr)
    return BAD_INPUT


def _python() -> list[str]:
    """With the flags that this one was given, such as the launcher's -u."""
    flags = sys.orig_argv[1 : -len(sys.argv)] if sys.argv[1:2] == ["run"] else []
    kept = (_NOT_PASSED_ON.sub("", flag) if _SWITCHES.fullmatch(flag) else flag for flag in flags)
    return [sys.executable, *(flag for flag in kept if flag != "-")]


def _command(words: list[str]) -> list[str]:
    """A file that is there is a Python script, unless it shows that it is not."""
    name = words[0]
    beside_python = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if not Path(name).is_file() and (installed := shutil.which(name, path=beside_python)):
        return [installed, *words[1:]]
    with Path(name).open("rb") as file:
        first_line = file.readline(256)
    if name.endswith(".py") or not first_line.startswith((b"#!", b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")):
        return ["/bin/sh", *words] if name.endswith(".sh") else [*_python(), *words]
    if first_line.startswith(b"#!") and not os.access(name, os.X_OK):
        return [*_python(), *words] if b"python" in first_line else [*os.fsdecode(first_line[2:]).split(), *words]
    return words


def _leave_a_watcher() -> None:
    """It has the last word if the program is killed, or is not Python. As a grandchild it is none of the program's."""
    program = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)
            os.closerange(3, 1024)
            _wait_for(program)
            ledger.close_ledger()
    finally:
        os._exit(0)


def _wait_for(program: psutil.Process) -> None:
    """Not until it is reaped: its parent may first be waiting for us to close standard error."""
    path = Path(os.environ[ledger.LEDGER])
    with contextlib.suppress(psutil.NoSuchProcess):
        while path.exists() and program.is_running() and program.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
