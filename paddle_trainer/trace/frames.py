"""Turns Python stacks into `Frame`s, innermost first, and finds the line to blame in one."""

import re
import traceback
from collections.abc import Iterable
from itertools import islice
from types import FrameType, TracebackType

from paddle_trainer.authorship import PLUMBING_AUTHORS, Author, author_of_file
from paddle_trainer.trace.records import Frame
from paddle_trainer.trace.wrappers import is_wrapper

_MOST_FRAMES = 100  # as for faulthandler


def frames_of(innermost: FrameType | None) -> list[Frame]:
    """Describe a live thread's stack."""
    if innermost is None:
        return []
    return _describe(traceback.walk_stack(innermost))


def frames_of_traceback(start: TracebackType | None) -> list[Frame]:
    """Describe an exception's way from where it was raised to where it was caught.

    Wrappers are left out. None of their lines is to blame, and a reader could not tell that from their paths.
    """
    kept = []
    for frame, line in traceback.walk_tb(start):
        if is_plumbing(frame.f_code.co_filename) or not is_wrapper(frame.f_code):
            kept.append((frame, line))
    return _describe(reversed(kept))


def _describe(stack: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    frames = []
    for frame, line in islice(stack, _MOST_FRAMES):
        file = frame.f_code.co_filename.encode(errors="backslashreplace").decode()  # JSON takes no lone surrogate
        frames.append(Frame(file=file, line=line or 0, function=frame.f_code.co_name))
    return frames


def is_plumbing(file: str) -> bool:
    """Tell whether a file is Paddle's, ours or the standard library's, and so no part of the program or its model."""
    return author_of_file(file) in PLUMBING_AUTHORS


def users_line(frames: Iterable[Frame]) -> Frame | None:
    """Find the innermost frame that is not plumbing. It may be a library's, as a model of PaddleNLP is."""
    for frame in frames:
        if not is_plumbing(frame.file):
            return frame
    return None


def scripts_line(frames: list[Frame]) -> Frame | None:
    """Find the innermost frame that the user wrote, or else the innermost that is not plumbing."""
    for frame in frames:
        if author_of_file(frame.file) is Author.USER:
            return frame
    return users_line(frames)


def describe_frame(frame: Frame) -> str:
    return f"`{frame.function}` ({file_name(frame.file)}:{frame.line})"


def file_name(path: str) -> str:
    """Return the last part of a path, which may come from another operating system."""
    return re.split(r"[/\\]", path)[-1]
