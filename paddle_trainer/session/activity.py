"""Tells from another thread what the training thread is doing, using what only a live stack shows."""

import inspect
import linecache
import traceback
from types import CodeType, FrameType

from paddle_trainer.analysis.stuck import activity_in, is_in_work
from paddle_trainer.trace.frames import frames_of
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, WORK, Header

_READS_DATA = ("__getitem__", "__next__")


class Activity:
    """Classifies a live stack as `WORK`, `DEVICE_READ` or `OWN_CODE`."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._loop: dict[CodeType, int] = {}  # the functions that take the steps, with the line that ended one

    def note_loop(self) -> None:
        """Remember where the program's loop is. Call it from the training thread, between two steps."""
        self._loop = {frame.f_code: line or 0 for frame, line in traceback.walk_stack(inspect.currentframe())}

    def of(self, innermost: FrameType | None) -> str:
        header = self._header
        stack = frames_of(innermost)
        activity = activity_in(stack, header)
        if innermost is None:
            return activity
        if activity == OWN_CODE and self._feeds_the_loop(innermost):
            return WORK
        if header.world_size > 1 and header.device != "cpu" and _calls_numpy(innermost):
            return DEVICE_READ
        if header.world_size == 1 and activity == DEVICE_READ and not is_in_work(stack, header):
            return OWN_CODE  # post-processing on a device is nearly always seen in one read or another
        return activity

    def _feeds_the_loop(self, innermost: FrameType) -> bool:
        """Tell whether a stack is in a generator or a data set of the program's, called on the way to the next step."""
        is_reading = False
        for frame, line in traceback.walk_stack(innermost):
            code = frame.f_code
            if code in self._loop:
                return is_reading and (line or 0) <= self._loop[code]
            is_reading |= bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name in _READS_DATA
        return False


def _calls_numpy(innermost: FrameType) -> bool:
    """Tell from a frame's source line whether it calls `Tensor.numpy`, which is native and has no frame of its own."""
    return ".numpy()" in linecache.getline(innermost.f_code.co_filename, innermost.f_lineno or 0)
