"""Weighs the graphs that kept tensors pin.

Python cannot see the tensors that a graph has saved for backward. But Paddle counts them, so they are what is left of
its counter when every tensor in sight has been taken off.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.capture.holder_paths import NamedObject
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.layer_state import LAYER_PARAMETER_TABLE
from paddle_trainer.compat.parallel import gradients_of
from paddle_trainer.compat.tensors import has_graph, is_parameter
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import Walker, attributes_of, container_base, values_of

_DEPTH_OF_STATE = 3  # an optimizer keeps a dict of dicts
_MOST_UNEVEN = 2  # times the size of the later graphs, that the earlier ones are believed to have


class TensorsInSight:
    """Adds up the tensors that a survey meets, with the models' weights and gradients and the optimizers' state."""

    def __init__(self, device: Device) -> None:
        self.bytes = 0.0
        self._device = device
        self._addresses: set[int] = set()

    def add(self, named: NamedObject) -> None:
        for tensor in _tensors_of(named):
            address, size = allocation_of(tensor, self._device)
            if address not in self._addresses:
                self._addresses.add(address)
                self.bytes += size * named.weight


def _tensors_of(named: NamedObject) -> Iterator[Any]:
    """Yield the tensor that a value is, or those in it that a survey does not visit."""
    value, kind = named.value, type(named.value)
    held: list[Any] = []
    if is_tensor(value):
        is_of_an_open_pass = ":forward:" in named.path and has_graph(value)  # that pass is taken off as a whole
        if not is_of_an_open_pass:
            held = [value]
    elif issubclass(kind, np.ndarray):
        held = [np.ndarray.base.__get__(value)]
    elif issubclass(kind, paddle.nn.Layer):
        held = _values_in(dict(attributes_of(value)).get(LAYER_PARAMETER_TABLE))
    elif issubclass(kind, paddle.optimizer.Optimizer):
        attributes = [attribute for _, attribute in attributes_of(value)]
        held = list(Walker().walk(attributes, _values_in, max_depth=_DEPTH_OF_STATE))
    tensors = list(filter(is_tensor, held))
    yield from tensors
    yield from gradients_of(filter(is_parameter, tensors))


def _values_in(value: object) -> list[Any]:
    if container_base(value) is None:
        return []
    return values_of(value)


class GraphLevel(NamedTuple):
    """The state of a holder of graphs at one survey."""

    items: int
    out_of_sight: int  # bytes of tensors


def bytes_in_graphs(first: GraphLevel, now: GraphLevel) -> int:
    """Weigh the graphs of a holder that has gained items since the first survey.

    What has gone out of sight since then is theirs. What was out of sight before may also be native code's, such as the
    weights of a predictor. If it is too much for the items of that time, they count as much as the later ones.
    """
    since = max(now.out_of_sight - first.out_of_sight, 0)
    like_the_later = since * first.items // (now.items - first.items)
    if first.out_of_sight > _MOST_UNEVEN * like_the_later:
        return since + like_the_later
    return max(now.out_of_sight, 0)
