"""Reads the file beside a trace, which is written where no Python code can run."""

import re
from pathlib import Path

from paddle_trainer.trace.records import SIDE_FILE_SUFFIX, Frame, Stack, Stacks
from paddle_trainer.units import MIB

CRASH = "Fatal Python error: "
_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")


def read_side_file(trace: Path, training_thread: int | None) -> Stacks | None:
    try:
        with trace.with_suffix(SIDE_FILE_SUFFIX).open(encoding="ascii", errors="replace") as file:
            return parse_dump(file.read(MIB), training_thread)
    except OSError:
        return None


def parse_dump(text: str, training_thread: int | None = None) -> Stacks | None:
    """What faulthandler wrote last. The thread that crashed comes first, or else the one that trains."""
    crash, threads = None, dict[int, Stack]()
    first, frames = training_thread, list[Frame]()
    for line in text.splitlines():
        if line.startswith(CRASH):
            crash, threads = line.removeprefix(CRASH), {}
        elif thread := _THREAD.match(line):
            number, frames = int(thread[2], 16), []
            if number in threads:  # a further dump
                threads = {}
            threads[number] = Stack(name=f"thread {number:#x}", frames=frames)
            first = number if crash and thread[1] == "Current thread" else first
        elif frame := _FRAME.fullmatch(line):
            file, line_number, function = (_ESCAPE.sub(_unescaped, part) for part in frame.groups())
            frames.append(Frame(file=file, line=int(line_number.strip("?") or 0), function=function))
    oldest_first = reversed(threads)
    order = sorted(oldest_first, key=lambda number: (not threads[number].frames, number != first))
    return Stacks(crash=crash, threads=[threads[number] for number in order]) if crash or threads else None


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16))
