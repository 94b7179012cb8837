"""The memory behind a tensor, which its views share: where it lies, and how to swap it for a copy."""

import ctypes
import math
from typing import Any

import paddle

from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Tensor

_OFFLOAD = Phrase("offloading activations")
_LEVERS = Phrase("fitting a job into memory")

HAS_MEMORY = PrivateName("paddle:Tensor._is_initialized", Phrase("finding the memory behind a tensor"))
SHARE_BUFFER = PrivateName("paddle:Tensor._share_buffer_to", _LEVERS)
COPY_TO = PrivateName("paddle:Tensor._copy_to", Phrase("copying tensors to the host"))
_SLICE = PrivateName("paddle:Tensor._slice", _LEVERS)
_SHARE_DATA = PrivateAttribute("_share_data_with", _LEVERS)
_SHARE_STRIDED_BUFFER = PrivateName("paddle:Tensor._unsafe_share_buffer_to", _OFFLOAD)  # only in Paddle 3
_SHARE_WHOLE_TENSOR = PrivateName("paddle:Tensor._share_underline_tensor_to", _OFFLOAD)
_DROP_MEMORY = PrivateName("paddle:Tensor._clear_data", _OFFLOAD)
_DROP_WHOLE_TENSOR = PrivateName("paddle:Tensor._clear_dataptr", _OFFLOAD)
_SET_SHAPE = PrivateAttribute("_set_dims", _OFFLOAD)


def storage_of(tensor: Any) -> int:
    """Return the address that a tensor shares with its views, or 0 if it has no memory of its own."""
    if not (HAS_MEMORY(tensor) and tensor.is_dense()):
        return 0
    return int(tensor.data_ptr() - tensor.offset)


def bytes_of(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())  # `Tensor.size` is thirty times slower


def layout_of(tensor: Any) -> object:
    """Return a value that is equal for tensors that lie in the same way in their storages."""
    if not storage_of(tensor):
        return None
    return tensor.offset, tensor.strides


def is_reversed(tensor: Tensor) -> bool:
    """Tell whether an axis runs backwards through memory, as that of `x[::-1]` does."""
    return any(stride < 0 for stride in tensor.strides)


def elements_used(tensor: Any) -> range:
    """Return the stretch of its storage that a tensor lies in. It must not be reversed."""
    first = tensor.offset // tensor.element_size()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return range(first, last + 1)


def flat_view(tensor: Tensor, length: int) -> Tensor:
    """View so many elements of a tensor's storage, from the tensor's first on."""
    flat: Tensor = paddle.Tensor()
    _SET_SHAPE.of(flat.get_tensor())([length])
    if _SHARE_STRIDED_BUFFER.exists:
        _SHARE_STRIDED_BUFFER(tensor, flat)
    else:
        SHARE_BUFFER(tensor, flat)
    return flat


def slice_view(tensor: Tensor, entries: range) -> paddle.Tensor:
    """View some entries of the first axis. Unlike `tensor[a:b]`, it makes no copy on a device without strides."""
    return _SLICE(tensor, entries.start, entries.stop)


def second_handle(tensor: Tensor) -> Tensor:
    """Make a tensor with the same memory, shape and strides. Emptying either leaves the other as it is."""
    handle: Tensor = paddle.Tensor()
    _SHARE_DATA.of(handle.get_tensor())(tensor.get_tensor())
    return handle


def copy_on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host, outside any graph, and wait. `Tensor.cpu` makes no copy of what is already there."""
    copy: Tensor = COPY_TO(tensor.detach(), paddle.CPUPlace(), True)
    return copy


def raw_bytes(flat: Tensor) -> memoryview:
    """View the bytes of a tensor in host memory, which must outlive the view."""
    return memoryview((ctypes.c_char * bytes_of(flat)).from_address(flat.data_ptr())).cast("B")


class EmptiedTensor:
    """Takes a tensor's memory away until `refill`. The object keeps its attributes and its place in the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self._elements = elements_used(tensor)
        self._shell = second_handle(tensor)  # keeps the shape and the strides
        _DROP_MEMORY(self._shell)
        _DROP_WHOLE_TENSOR(tensor)

    def refill(self, tensor: Tensor, storage: Tensor) -> None:
        """Give the tensor a flat `storage`, which has the values where the old one had them."""
        SHARE_BUFFER(slice_view(storage, self._elements), self._shell)
        _SHARE_WHOLE_TENSOR(self._shell, tensor)
