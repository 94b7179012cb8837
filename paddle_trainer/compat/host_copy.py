"""Reads tensors' values without making the host wait for the device."""

import contextlib
import functools
from collections import deque
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.device import DeviceError, has_passed, is_on_host
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.compat.storage import COPY_TO
from paddle_trainer.language import Phrase
from paddle_trainer.nesting import is_tensor, map_leaves, tensors_in
from paddle_trainer.protocols import Tensor

_ROWS = PrivateName("paddle:Tensor._slice", Phrase("telling a moving average by its values"))

# Nothing of a copy may be freed before it is done. The device would write into memory that has a new owner, and a
# plug-in's event waits as it is destroyed, or aborts the process if the device has failed.
_unfinished: deque["HostCopy"] = deque()


class _HostMemory:
    """Describes a tensor's host memory to NumPy, and keeps it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "typestr": _array_type(tensor.dtype),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.strides),
            "data": (tensor.data_ptr(), True),
        }


@functools.cache
def _array_type(dtype: object) -> str:
    name = str(dtype).removeprefix("paddle.")
    return np.dtype(name.replace("bfloat16", "uint16")).str


def view_if_on_host(value: Any) -> Any:
    """View a tensor's own host memory as an array, to be used at once. bfloat16 shows as uint16, as with `numpy()`.

    Any operator would move a pinned tensor to the GPU, and `numpy()` would copy it whole.
    """
    if is_tensor(value) and is_on_host(value):
        view: NDArray[Any] = np.asarray(_HostMemory(value))
        return view
    return value


def first_row(tensor: Tensor) -> Tensor:
    """View it. Indexing would run a kernel."""
    row: Tensor = _ROWS(tensor.detach(), 0, 1)
    return row


class HostCopy:
    """Copies nested tensors and arrays to the host, behind the work that the device has queued."""

    def __init__(self, value: object) -> None:
        while _unfinished and _unfinished[0].is_done():
            _unfinished.popleft()
        self._event: paddle.device.Event | None = None
        self._copies: list[Tensor] = []
        self._value: object = None
        if all(map(_is_on_current_device, tensors_in(value))):
            with contextlib.suppress(DeviceError, MemoryError):
                self._start(value)

    def _start(self, value: object) -> None:
        try:
            self._event = paddle.device.Event()
        except TypeError:  # Paddle 2 has none for an XPU
            return
        _unfinished.append(self)
        try:
            self._value = map_leaves(self._copy, value)
        finally:
            self._event.record()

    def _copy(self, leaf: Any) -> object:
        if not is_tensor(leaf):
            return np.array(leaf)  # it may be a view, and is not used at once
        source = leaf.detach()
        if not source.is_contiguous():
            source = source.clone()
        place: object = paddle.CPUPlace()
        if source.place.is_gpu_place():
            place = paddle.CUDAPinnedPlace()  # CUDA blocks on a copy to any other memory
        self._copies.append(COPY_TO(source, place, False))
        return self._copies[-1]

    def is_done(self) -> bool:
        if self._event is not None and has_passed(self._event):
            self._event = None
        return self._event is None

    def result(self) -> Any:
        """Return the value with arrays for its tensors. None until they have arrived, or if they cannot be copied."""
        if not self.is_done():
            return None
        return map_leaves(view_if_on_host, self._value)


def _is_on_current_device(tensor: Tensor) -> bool:
    """Tell whether an event can mark the end of the tensor's copy: it marks only the current device's stream."""
    return str(tensor.place) == f"Place({paddle.get_device()})"
