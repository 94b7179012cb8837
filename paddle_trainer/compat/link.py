"""Copies between the device and the host that run beside the kernels, on a stream of their own."""

import ctypes
import functools
import sys
import threading
from collections import deque
from collections.abc import Sequence

import paddle

from paddle_trainer.compat.device import DeviceError, current_device, has_passed, is_on_host
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.protocols import Call, Tensor

_FEATURE = Phrase("offloading to the host")
_SET_SHAPE = PrivateAttribute("_set_dims", _FEATURE)
_ALLOCATE = PrivateAttribute("_mutable_data", _FEATURE)
# That call takes Paddle 2's names for the types. Only Paddle 3 needs this table of them.
_OLDER_TYPES = PrivateName("paddle.base.framework:paddle_type_to_proto_type", _FEATURE)

# Nothing of a copy may be freed before it is done. The device would write into memory that has a new owner, and a
# plug-in's event waits as it is destroyed.
_unfinished: deque["Transfer"] = deque()


def host_place() -> object:
    """Return where a copy on the host should lie. CUDA blocks on a copy to any memory that is not pinned."""
    if current_device().is_cuda:
        return paddle.CUDAPinnedPlace()
    return paddle.CPUPlace()


def empty_on_host(shape: list[int], dtype: object) -> Tensor:
    """Make a tensor in `host_place` with no values, and take nothing on the device for it."""
    tensor: Tensor = paddle.Tensor()
    dense = tensor.get_tensor()
    _SET_SHAPE.of(dense)(shape)
    if _OLDER_TYPES.exists:
        dtype = _OLDER_TYPES.value.get(dtype, dtype)
    _ALLOCATE.of(dense)(host_place(), dtype)
    return tensor


class Transfer:
    """A copy that may still be running. Call `before_compute` or `wait` before either tensor is used again."""

    def __init__(self, tensors: Sequence[Tensor] = (), events: Sequence[paddle.device.Event] = ()) -> None:
        self._tensors = tensors
        self._events = events  # the last marks its end. A copy that has blocked has none.

    def is_done(self) -> bool:
        if self._events and has_passed(self._events[-1]):
            self._tensors, self._events = [], []
        return not self._events

    def before_compute(self) -> None:
        """Make later kernels wait for it. The host goes on, and may free the tensor on the device at once."""
        if not self.is_done():
            paddle.device.current_stream().wait_event(self._events[-1])
            self._tensors = list(filter(is_on_host, self._tensors))

    def wait(self) -> None:
        if not self.is_done():
            self._events[-1].synchronize()
            self._tensors, self._events = [], []


class CopyStream:
    """Copies in order, each after the kernels that were queued before it. On an XPU, Paddle's copies block."""

    def __init__(self) -> None:
        self._device = current_device()

    def copy(self, source: Tensor, target: Tensor) -> Transfer:
        """Start a copy between two contiguous tensors of one shape and type, of which one is on the host."""
        if self._device.is_cpu or self._device.kind == "xpu":
            target.copy_(source, True)
            return Transfer()
        stream = _stream_of(str(self._device))
        events = [paddle.device.current_stream().record_event()]
        stream.wait_event(events[0])
        driver_copy = _driver_copy() if self._device.is_cuda else None
        if driver_copy:
            _copy_with_driver(driver_copy, source, target, stream)
        elif threading.active_count() == 1:
            with paddle.device.stream_guard(stream):
                target.copy_(source, False)
        else:  # Paddle has one current stream for all threads. A loader's kernel must not land on ours.
            events.append(stream.record_event())
            stream = paddle.device.current_stream()
            stream.wait_event(events[-1])
            target.copy_(source, False)
        events.append(stream.record_event())
        transfer = Transfer([source, target], events)
        _unfinished.append(transfer)
        forget_finished()
        return transfer


def forget_finished() -> None:
    """Let go of the tensors of the copies that have ended."""
    while _unfinished and _unfinished[0].is_done():
        _unfinished.popleft()


@functools.cache
def _stream_of(device: str) -> paddle.device.Stream:
    return paddle.device.Stream(device)


@functools.cache
def _driver_copy() -> Call | None:
    """Find CUDA's own copy, which takes its stream as an argument. A build for another maker's GPU has none."""
    if paddle.is_compiled_with_rocm():
        return None
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuMemcpyAsync
    except OSError:
        return None


def _copy_with_driver(copy: Call, source: Tensor, target: Tensor, stream: paddle.device.Stream) -> None:
    addresses = ctypes.c_void_p(target.data_ptr()), ctypes.c_void_p(source.data_ptr())
    status = copy(*addresses, ctypes.c_size_t(bytes_of(source)), stream)
    if status:
        raise DeviceError(tr("cuMemcpyAsync failed with CUDA's error {status}.", status=status))
