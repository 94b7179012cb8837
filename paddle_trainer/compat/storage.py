"""The memory behind a tensor, which its views share: where it lies, and how to swap it for a copy."""

import ctypes
import math

import paddle

from paddle_trainer.protocols import Call, Tensor


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views. 0 if it has no memory of its own."""
    return int(tensor.data_ptr() - tensor._offset()) if tensor._is_initialized() and tensor.is_dense() else 0


def bytes_of(tensor: Tensor) -> int:
    """`Tensor.size` is thirty times slower."""
    return int(math.prod(tensor.shape) * tensor.element_size())


def layout_of(tensor: Tensor) -> object:
    """Equal for tensors that lie in the same way in their storages."""
    return (tensor._offset(), tensor.strides) if storage_of(tensor) else None


def runs_forward(tensor: Tensor) -> bool:
    """Whether its first element is also the first in memory. That of `x[::-1]` is not."""
    return all(stride >= 0 for stride in tensor.strides)


def elements_used(tensor: Tensor) -> range:
    """The stretch of its storage that a tensor lies in, if it `runs_forward`."""
    first = tensor._offset() // tensor.element_size()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return range(first, last + 1)


def flat_view(tensor: Tensor, length: int) -> Tensor:
    """So many elements of its storage, from the tensor's first on."""
    flat: Tensor = paddle.Tensor()
    flat.get_tensor()._set_dims([length])
    # Paddle 3 calls it unsafe to share a strided tensor's memory.
    share: Call = getattr(tensor, "_unsafe_share_buffer_to", tensor._share_buffer_to)
    share(flat)
    return flat


def part_of(flat: Tensor, elements: range) -> Tensor:
    """A view, even on a device that has no strided kernels."""
    return flat._slice(elements.start, elements.stop)


def copy_on_host(tensor: Tensor) -> Tensor:
    """Outside any graph, and complete on return. `Tensor.cpu` makes no copy of what is already there."""
    return tensor.detach()._copy_to(paddle.CPUPlace(), True)


def raw_bytes(flat: Tensor) -> memoryview:
    """Of a tensor in host memory, which must outlive them."""
    return memoryview((ctypes.c_char * bytes_of(flat)).from_address(flat.data_ptr())).cast("B")


class Emptied:
    """Takes a tensor's memory away. The object keeps its attributes and its place in the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self._elements = elements_used(tensor)
        self._shell: Tensor = paddle.Tensor()  # keeps the shape and the strides
        self._shell.get_tensor()._share_data_with(tensor.get_tensor())
        self._shell._clear_data()
        tensor._clear_dataptr()

    def refill(self, tensor: Tensor, storage: Tensor) -> None:
        """`storage` is flat, and has the values where the old one had them."""
        part_of(storage, self._elements)._share_buffer_to(self._shell)
        self._shell._share_underline_tensor_to(tensor)
