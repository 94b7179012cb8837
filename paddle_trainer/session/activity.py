"""Tells from another thread what the training thread is doing, with what only a live stack shows."""

import inspect
import linecache
import sys
import traceback
from types import CodeType, FrameType

from paddle_trainer.analysis.stuck import activity_in, is_in_work
from paddle_trainer.trace.frames import frames_of
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, WORK, Header

_READING = ("__getitem__", "__next__")


class Activity:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._loop: dict[CodeType, int] = {}  # the functions that take the steps, with the line that ended one

    def note_loop(self) -> None:
        """Call it from the training thread, between two steps."""
        self._loop = {frame.f_code: line or 0 for frame, line in traceback.walk_stack(sys._getframe())}

    def of(self, innermost: FrameType | None) -> str:
        header, stack = self._header, frames_of(innermost)
        activity = activity_in(stack, header)
        if innermost is None:
            return activity
        if activity == OWN_CODE and self._feeds_the_loop(innermost):
            return WORK
        if header.world_size > 1:
            return DEVICE_READ if header.device != "cpu" and _is_in_numpy(innermost) else activity
        if activity == DEVICE_READ and not is_in_work(stack, header):
            return OWN_CODE  # post-processing on a device is nearly always seen in one read or another
        return activity

    def _feeds_the_loop(self, innermost: FrameType) -> bool:
        """Whether it is in a generator or a data set of the program's own, called on the way to the next step."""
        is_reading = False
        for frame, line in traceback.walk_stack(innermost):
            code = frame.f_code
            if code in self._loop:
                return is_reading and (line or 0) <= self._loop[code]
            is_reading |= bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in _READING
        return False


def _is_in_numpy(innermost: FrameType) -> bool:
    """That method of a tensor is native, and has no frame."""
    return ".numpy()" in linecache.getline(innermost.f_code.co_filename, innermost.f_lineno or 0)
