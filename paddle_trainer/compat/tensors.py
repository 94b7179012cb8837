"""Reads what Paddle does not publish of a tensor: its memory, its release and its graph."""

import ctypes
import math
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.objects import Walker
from paddle_trainer.protocols import Tensor
from paddle_trainer.runtime.signals import native_callback

_FEATURE = Phrase("counting the memory of tensors")
_IS_INITIALIZED = PrivateName("paddle:Tensor._is_initialized", _FEATURE)
_OFFSET = PrivateName("paddle:Tensor._offset", _FEATURE)
_HOLDER_SIZE = PrivateName("paddle:Tensor._holder_size", _FEATURE)  # from Paddle 3
_LOCAL_VALUE = PrivateName("paddle:Tensor._local_value", Phrase("counting the memory of tensors under auto parallel"))
_ADDRESS_OF_ROWS = PrivateAttribute("_ptr", Phrase("counting the memory of sparse gradients"))


class MemoryRange(NamedTuple):
    address: int
    size: int


def local_part(tensor: Tensor | None) -> Tensor | None:
    """Return the tensor itself or, under auto parallel, this rank's piece. None if it is freed, or COO or CSR."""
    if tensor is None or not _IS_INITIALIZED.value(tensor):
        return None
    if tensor.is_dense() or tensor.is_selected_rows():
        return tensor
    if tensor.is_dist():
        return local_part(_LOCAL_VALUE.value(tensor))
    return None


def allocated_range(tensor: Tensor) -> MemoryRange:
    """Locate the allocation behind a `local_part`. Views and fused buffers share one, and a device rounds it up."""
    if tensor.is_dense() and _HOLDER_SIZE.exists:
        return MemoryRange(tensor.data_ptr() - _OFFSET.value(tensor), _HOLDER_SIZE.value(tensor))
    return element_range(tensor)


def element_range(tensor: Tensor) -> MemoryRange:
    """Locate the elements of a `local_part`, without the rest of its allocation."""
    if tensor.is_dense():
        return MemoryRange(tensor.data_ptr(), math.prod(tensor.shape) * tensor.element_size())
    rows = tensor.get_selected_rows().get_tensor()  # the gradient of a sparse embedding
    return MemoryRange(_ADDRESS_OF_ROWS.of(rows)(), math.prod(rows.shape()) * tensor.element_size())


def is_parameter(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "trainable")  # their class is not public in Paddle 2


class ReleaseWatch:
    """Calls back just before and just after the memory of a watched tensor is released. It keeps no tensor alive."""

    def __init__(self, attribute: str) -> None:
        """`attribute` is set on each watched tensor, so two watches need two names."""
        self._attribute = attribute
        self._watched: dict[int, weakref.ref[Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._watched

    def add(self, tensor: Tensor, before: Callable[[], object], after: Callable[[], object] | None) -> None:
        """Watch a tensor. Paddle 2 never calls `after`, and `close` calls it though nothing is released."""
        self._watched[id(tensor)] = weakref.ref(tensor, partial(self._release, id(tensor), before))
        if after is not None and hasattr(tensor, "__dict__"):  # Paddle 3 drops attributes just after the memory
            setattr(tensor, self._attribute, _Finalizer(after))

    @native_callback
    def _release(self, identity: int, before: Callable[[], object], _: object) -> None:
        self._watched.pop(identity, None)
        before()

    def close(self) -> None:
        for reference in list(self._watched.values()):
            getattr(reference(), "__dict__", {}).pop(self._attribute, None)
        self._watched.clear()


class _Finalizer:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    @native_callback
    def __del__(self) -> None:
        self._action()


def has_graph(tensor: Tensor) -> bool:
    return not (tensor.stop_gradient or tensor.is_leaf)


def graph_size(tensor: Any, most: int) -> int:
    """Count the nodes of the graph behind a tensor, following at most so many edges."""
    return len(_nodes_behind(tensor, most))


def are_of_one_pass(one: Tensor, other: Tensor, most: int) -> bool:
    """Tell whether the graphs of two tensors meet before the parameters, following at most so many edges of each."""
    operations = {node.node_ptr() for node in _nodes_behind(one, most) if _next_nodes(node)}
    return any(node.node_ptr() in operations for node in _nodes_behind(other, most))


def _nodes_behind(tensor: Any, most: int) -> list[Any]:
    last = last_node(tensor)
    if last is None:
        return []
    walker = Walker(identity=lambda node: node.node_ptr())
    return list(walker.walk([last], _next_nodes, most_objects=most))


def last_node(tensor: Any) -> Any:
    """Read `grad_fn`. In Paddle 2.6 to 3.3 each read leaks a reference, which would keep the graph alive for good."""
    node = tensor.grad_fn
    if node is None:
        return None
    references = sys.getrefcount(node)
    tensor.grad_fn  # noqa: B018  a second read shows whether this Paddle leaks
    if sys.getrefcount(node) == references + 1:
        for _read in range(2):
            ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(id(node)))
    return node


def _next_nodes(node: Any) -> list[Any]:
    return [each for each in node.next_functions if each is not None]
