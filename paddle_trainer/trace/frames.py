"""Python stacks as `Frame`s, innermost first, and the user's line in one. Paths may be another host's."""

import functools
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType, TracebackType

from paddle_trainer.trace.records import Frame, Stack, Stacks

_MOST_FRAMES = 100  # as for faulthandler
_OWN_FOLDER = f"{Path(__file__).parents[1].as_posix()}/"
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_PLUMBING = re.compile(
    r"-packages/(paddle|paddle_trainer|wrapt|decorator)(/|\.py)"
    r"|/python/paddle/"  # built from source
    r"|/paddle_trainer/(capture|compat|fitting|host|planning|session|startup|trace|training|log\.py)"
    r"|^<(frozen|decorator-gen)"
)
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/python3\.\d+/|/Lib/")

CRASH = "Fatal Python error: "
_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")


def frames_of(innermost: FrameType | None) -> list[Frame]:
    """A live thread's stack."""
    return _frames(traceback.walk_stack(innermost)) if innermost else []


def frames_of_traceback(start: TracebackType | None) -> list[Frame]:
    """From where an exception was raised to where it was caught."""
    return _frames(reversed(list(traceback.walk_tb(start))))


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [
        Frame(file=_encodable(frame.f_code.co_filename), line=line or 0, function=frame.f_code.co_name)
        for (frame, line), _ in zip(walk, range(_MOST_FRAMES), strict=False)
    ]


def _encodable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


@functools.lru_cache(maxsize=4096)
def is_plumbing(file: str) -> bool:
    """Whether it is Paddle's, ours or the standard library's."""
    path = file.replace("\\", "/")
    if path.startswith(_OWN_FOLDER) or _PLUMBING.search(path):
        return True
    return bool(_STANDARD_LIBRARY.search(path)) and not _INSTALLED.search(path)


def users_line(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame that is not plumbing. It may be a library's, as a model of PaddleNLP is."""
    return next((frame for frame in frames if not is_plumbing(frame.file)), None)


def scripts_line(frames: list[Frame]) -> Frame | None:
    """Likewise, but a line that the user wrote goes before an installed library's."""
    written = (frame for frame in frames if not _INSTALLED.search(frame.file.replace("\\", "/")))
    return users_line(written) or users_line(frames)


def describe_frame(frame: Frame) -> str:
    return f"`{frame.function}` ({file_name(frame.file)}:{frame.line})"


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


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
