"""Reads the file beside a trace, into which faulthandler writes stacks when no Python code can run."""

import re
from pathlib import Path

from msgspec.structs import replace

from paddle_trainer.trace.records import SIDE_FILE_SUFFIX, Frame, Stack, Stacks
from paddle_trainer.units import KIB, MIB

CRASH = "Fatal Python error: "
WINDOWS_EXCEPTION = "Windows fatal exception: "  # it is written before native code gets its chance to handle it
# faulthandler does not say which signal it got. So each writes at an offset of its own, past a stretch of zeros.
_FATAL_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
SIGNAL_OFFSETS = {name: 64 * KIB + index for index, name in enumerate(_FATAL_SIGNALS)}
_ONE_STACK = "\0Stack (most recent call first):"
_SIGNAL_OF_CRASH = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
}
_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")
# faulthandler leaves a backslash as it is, and `models\xception.py` or `data\ucf101` has no escape. This takes Chinese.
_ESCAPE_IN_WINDOWS_PATH = re.compile(r"\\(u[0-9][0-9a-f]{3})")
_WINDOWS_PATH = re.compile(r"[A-Za-z]:|\\\\")


def read_side_file(trace: Path, training_thread: int | None) -> Stacks | None:
    """Read the stacks of a trace's last crash, fatal signal or stall with the GIL held, if it had one."""
    try:
        with trace.with_suffix(SIDE_FILE_SUFFIX).open(encoding="ascii", errors="replace", newline="") as file:
            text = file.read(MIB)
    except OSError:
        return None
    dump = parse_dump(text.partition("\0")[0], training_thread)
    if dump and dump.crash:
        return replace(dump, signal=_SIGNAL_OF_CRASH.get(dump.crash))
    for name, offset in SIGNAL_OFFSETS.items():
        if text.startswith(_ONE_STACK, offset - 1):
            matches = map(_FRAME.fullmatch, text[offset:].splitlines())
            frames = [_parse_frame(match) for match in matches if match]
            return replace(dump or Stacks(threads=[]), signal=name, at_signal=frames)
    return dump


def parse_dump(text: str, training_thread: int | None = None) -> Stacks | None:
    """Parse what faulthandler wrote last. The thread that crashed comes first, or else the one that trains."""
    crash = None
    may_be_handled = False
    threads: dict[int, Stack] = {}
    first_thread = training_thread
    frames: list[Frame] = []
    for line in text.splitlines():
        thread = _THREAD.match(line)
        frame = _FRAME.fullmatch(line)
        if line.startswith((CRASH, WINDOWS_EXCEPTION)):
            crash = line.partition(": ")[2]
            may_be_handled = line.startswith(WINDOWS_EXCEPTION)
            threads = {}
        elif thread:
            number = int(thread[2], 16)
            if number in threads:  # a further dump begins
                threads = {}
            frames = []
            threads[number] = Stack(name=f"thread {number:#x}", frames=frames)
            if crash and thread[1] == "Current thread":
                first_thread = number
        elif frame:
            frames.append(_parse_frame(frame))
    if not (crash or threads):
        return None
    oldest_first = reversed(threads)
    order = sorted(oldest_first, key=lambda number: (not threads[number].frames, number != first_thread))
    return Stacks(crash=crash, may_be_handled=may_be_handled, threads=[threads[number] for number in order])


def _parse_frame(match: re.Match[str]) -> Frame:
    file, line, function = match.groups()
    escape_in_file = _ESCAPE_IN_WINDOWS_PATH if _WINDOWS_PATH.match(file) else _ESCAPE
    return Frame(
        file=escape_in_file.sub(_unescape, file),
        line=int(line.strip("?") or 0),
        function=_ESCAPE.sub(_unescape, function),
    )


def _unescape(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16))
