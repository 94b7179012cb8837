"""Lets the program's traceback through after a device error, such as an index out of range on a GPU.

From then on every call on the device fails, and giving memory back to it aborts the process. So nothing is retried or
put back, and the allocator must cache what is freed.
"""

import contextlib
import faulthandler
from collections.abc import Callable, Iterator
from typing import ClassVar

from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.compat.device import DeviceError, current_device, not_caching
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.runtime.descriptors import STANDARD_ERROR


def is_device_error(error: BaseException) -> bool:
    """Tell whether the device has failed. It is asked, since Paddle raises the same class for a hook's error."""
    return isinstance(error, DeviceError) and not is_out_of_memory(error) and not current_device().wait()


@contextlib.contextmanager
def followed_by(undo: Callable[[], object]) -> Iterator[None]:
    """Call `undo` as a `finally` would, but not after a device error, which an error of its own would bury."""
    try:
        yield
    except BaseException as error:
        if not is_device_error(error):
            undo()
        raise
    undo()


@contextlib.contextmanager
def caching_after_device_error() -> Iterator[None]:
    """Turn the allocator's cache on again after a device error. Put it inside whatever frees tensors on the way."""
    try:
        yield
    except DeviceError as error:
        if is_device_error(error):
            CachingOff.stop_all()
        raise


class CachingOff:
    """Between `start` and `stop`, the allocator gives a chunk back to the device as soon as it is empty.

    A free may then be the first call to meet a kernel's error, and abort. Python prints its stack if that happens.
    """

    _started: ClassVar[dict["CachingOff", contextlib.ExitStack]] = {}
    _printing: ClassVar[contextlib.ExitStack] = contextlib.ExitStack()

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @property
    def is_started(self) -> bool:
        return self in self._started

    def start(self) -> None:
        if self.is_started:
            return
        if not faulthandler.is_enabled():
            faulthandler.enable(STANDARD_ERROR, all_threads=False)
            self._printing.callback(faulthandler.disable)
        stack = self._started[self] = contextlib.ExitStack()
        stack.enter_context(self._recorder.releasing())
        stack.enter_context(not_caching())

    def stop(self) -> None:
        if self.is_started:
            self._started.pop(self).close()
        if not self._started:
            self._printing.close()

    @classmethod
    @contextlib.contextmanager
    def paused(cls) -> Iterator[None]:
        """Let the allocator cache inside, whoever has turned that off."""
        started = list(cls._started)
        cls.stop_all()

        def start_again() -> None:
            for each in started:
                each.start()

        with followed_by(start_again):
            yield

    @classmethod
    def stop_all(cls) -> None:
        for each in list(cls._started):
            each.stop()
