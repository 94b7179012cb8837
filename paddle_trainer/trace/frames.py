"""Python stacks as `Frame`s, innermost first, and the user's line in one. Paths may be another host's."""

import functools
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, TracebackType

from paddle_trainer.trace.records import Frame
from paddle_trainer.trace.wrappers import is_wrapper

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


def frames_of(innermost: FrameType | None) -> list[Frame]:
    """A live thread's stack."""
    return _frames(traceback.walk_stack(innermost)) if innermost else []


def frames_of_traceback(start: TracebackType | None) -> list[Frame]:
    """From where an exception was raised to where it was caught. Wrappers are left out, since a path does not tell
    them, and none of their lines is to blame."""
    walk = [(frame, line) for frame, line in traceback.walk_tb(start) if not _is_foreign_wrapper(frame.f_code)]
    return _frames(reversed(walk))


def _is_foreign_wrapper(code: CodeType) -> bool:
    return not is_plumbing(code.co_filename) and is_wrapper(code)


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
