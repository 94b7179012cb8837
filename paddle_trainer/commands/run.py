"""Trace an unchanged program, and make it fit. This process becomes it, with its output, signals and exit status."""

import argparse
import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import NoReturn

import psutil

from paddle_trainer import ledger, startup
from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.commands.parsing import split_language
from paddle_trainer.host.windows import end_with_this_process
from paddle_trainer.language import speaking, tr
from paddle_trainer.language.streams import language_for
from paddle_trainer.quantities import parse_budget, whole_number
from paddle_trainer.runtime.exits import describe_windows_crash

_POLL_SECONDS = 0.1
_EXECUTABLE_HEADERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")  # Linux, macOS and Windows
_PR_GET_CHILD_SUBREAPER = 37
_SWITCHES = re.compile("-[bBdEiImOPqRsSuvx]+")  # Python's, alone or joined
_NOT_PASSED_ON = re.compile("[mEIS]")  # the last three would keep tracing from starting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # no message: only flags and their placeholders
    parser.usage = (
        "%(prog)s [--trace-dir DIR] [--memory-budget SIZE] [--recompute-layers N] (SCRIPT | -m MODULE | COMMAND) ..."
    )
    parser.add_argument("--trace-dir", metavar="DIR", help=tr("default: a Trainer's own folder, or else ./trace"))
    parser.add_argument(
        "--memory-budget", metavar="SIZE", help=tr("keep each process within 20GiB, 512m or 90%%, with the same result")
    )
    parser.add_argument(
        "--recompute-layers",
        metavar="N",
        type=int,
        help=tr("gradient checkpointing of N of each model's repeated blocks"),
    )
    # Unlike a separate list of arguments, PARSER passes on every word after the program's name, even "--".
    parser.add_argument(
        "program",
        nargs=argparse.PARSER,
        metavar="SCRIPT",
        help=tr("whatever `python` takes, or a command; then its arguments"),
    )


def mark_the_program(arguments: list[str]) -> list[str]:
    """Put "--" before an option of Python's, such as -m or -u, which the parser would take for one of ours."""
    start = 0
    while start < len(arguments) and arguments[start].startswith("--") and arguments[start] != "--":
        if "=" not in arguments[start]:
            start += 1  # Its value is the next word.
        start += 1
    if start < len(arguments) and re.match("-[^-h]", arguments[start]):
        return [*arguments[:start], "--", *arguments[start:]]
    return arguments


def main(options: argparse.Namespace) -> int:
    words = options.program
    if words[0] == "--":
        words = words[1:]
    try:
        command = _command(words)
    except OSError as error:
        return _refuse(words[0], error)
    _pass_on_budget(options.memory_budget, options.recompute_layers)
    is_outermost = ledger.open_ledger(options.trace_dir)
    search_path = [str(Path(startup.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    is_parent = sys.platform == "win32"  # its exec starts another process, and returns to the shell at once
    if is_outermost and not (is_parent or _adopts_orphans()):
        _leave_a_watcher()
    try:
        if is_parent:
            return _run_as_child(command)
        _become(command)
    except OSError as error:
        ledger.note_reason(tr("the program did not start"))
        return _refuse(words[0], error)
    finally:
        if is_outermost and is_parent:
            ledger.close_ledger()


def _become(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell script would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], command)


def _run_as_child(command: list[str]) -> int:
    """Run the program on Windows, and return its status in the form that `sys.exit` passes on."""
    # The console tells the program of Ctrl-C too, and it may take its time, as to save a checkpoint.
    for number in (signal.SIGINT, signal.SIGBREAK):  # type: ignore[attr-defined]
        signal.signal(number, lambda *_: None)
    program = subprocess.Popen(command, close_fds=False)
    end_with_this_process(program.pid)
    status = program.wait()
    crash = describe_windows_crash(status)
    if crash:  # of which the console says nothing
        ledger.say(tr("the program crashed with {crash}.", crash=crash))
    return ctypes.c_int32(status).value  # Python would exit with -1 for a number that has more than 31 bits


def _pass_on_budget(budget: str | None, recompute_layers: int | None) -> None:
    try:
        if budget is not None:
            parse_budget(budget, "--memory-budget")
            os.environ[ledger.MEMORY_BUDGET] = budget
        if recompute_layers is not None:
            os.environ[ledger.RECOMPUTE_LAYERS] = str(whole_number("--recompute-layers", recompute_layers, least=0))
    except ValueError as error:
        raise CommandError(error.args[0]) from None


def _refuse(name: str, error: OSError) -> int:
    with speaking(language_for(sys.stderr)):
        print(
            tr("paddle-trainer run: cannot open {name!r}: {reason}", name=name, reason=error.strerror), file=sys.stderr
        )
    return BAD_INPUT


def _python() -> list[str]:
    """Return the command for this Python, with the flags that it was given, such as the launcher's -u."""
    command = [sys.executable]
    _, arguments = split_language(sys.argv[1:])
    if arguments[:1] != ["run"]:  # Another program has called `main`, so the flags are that program's.
        return command
    for flag in sys.orig_argv[1 : -len(sys.argv)]:
        kept = flag
        if _SWITCHES.fullmatch(flag):
            kept = _NOT_PASSED_ON.sub("", flag)
        if kept != "-":
            command.append(kept)
    return command


def _command(words: list[str]) -> list[str]:
    """Return the command that starts the program that these words name."""
    name, path = words[0], Path(words[0])
    if name.startswith("-") or _is_for_python(path):
        return [*_python(), *words]
    if not path.is_file():
        folders = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent), sysconfig.get_path("scripts")]
        installed = shutil.which(name, path=os.pathsep.join(folders))
        if installed:
            return [installed, *words[1:]]
    if sys.platform == "win32" and path.suffix.lower() in (".bat", ".cmd"):
        return [str(path.absolute()), *words[1:]]  # cmd.exe would take a slash in it for an option
    return [*_interpreter_for(path), *words]


def _interpreter_for(path: Path) -> list[str]:
    """Return what runs a file, or nothing if it runs by itself. It is Python, unless the file shows otherwise."""
    with path.open("rb", buffering=0) as file:
        first_line = file.read(256).partition(b"\n")[0]
        file.seek(0)  # on macOS, /dev/stdin shares its position with standard input
    if path.name.endswith(".py"):
        return _python()
    if first_line.startswith(_EXECUTABLE_HEADERS):
        return []
    if sys.platform == "win32":  # it reads no "#!", and takes every file for executable
        if path.name.endswith(".sh"):
            return [shutil.which("bash") or "bash"]  # or else Windows would prefer that of WSL
        return _python()
    if first_line.startswith(b"#!"):
        if os.access(path, os.X_OK):
            return []
        if b"python" not in first_line:
            return os.fsdecode(first_line[2:]).split()
    elif path.name.endswith(".sh"):
        return ["/bin/sh"]
    return _python()


def _is_for_python(path: Path) -> bool:
    """Tell whether this is a folder with a `__main__`, or a pipe. To read a pipe would use up the script."""
    if path.is_dir():
        return any(path.glob("__main__.py*"))
    return path.exists() and not path.is_file()


def _adopts_orphans() -> bool:
    """Tell whether this is process 1 or a subreaper. A watcher would become their child, so they go without one."""
    is_subreaper = ctypes.c_int()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
    return os.getpid() == 1 or bool(is_subreaper)


def _leave_a_watcher() -> None:
    """Start a process that says where the traces are if the program is killed, or is not Python.

    It is an orphaned grandchild, so that a program which waits for its children does not wait for it.
    """
    program = psutil.Process()
    child = os.fork()
    if child:
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(child, 0)
        if signal.SIGCHLD in signal.sigpending():  # it is blocked, and the program would get it later
            signal.sigwait({signal.SIGCHLD})
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            _wait_for(program)
            ledger.close_ledger()
    finally:
        os._exit(0)


def _wait_for(program: psutil.Process) -> None:
    """Wait until the program ends. A zombie counts: its parent may be waiting for us to close standard error."""
    path = Path(os.environ[ledger.LEDGER])
    with contextlib.suppress(psutil.NoSuchProcess):
        while path.exists() and program.is_running() and program.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
