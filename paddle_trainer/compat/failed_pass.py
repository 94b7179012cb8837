"""Tells how far a forward pass had got when it raised, from the graph that it had built. It runs none of the model."""

import traceback
from itertools import islice
from typing import Any

import paddle

from paddle_trainer.compat.tensors import last_node
from paddle_trainer.log import harmless
from paddle_trainer.objects import Walker
from paddle_trainer.protocols import PaddleLayer

_LEAF = "GradNodeAccumulation"  # where the gradient of a parameter arrives
_DEEPEST, _MOST_ITEMS = 3, 64  # of the containers among a frame's variables, such as a model's outputs
_MOST_NODES = 100_000


@harmless
def share_done(error: BaseException, model: PaddleLayer) -> float | None:
    """Return the share of the model's trained parameters that the pass had used, counting each tensor as one.

    That follows the order of the calls, which need not be that of the definitions. What the graph hides, as in a
    compiled or recomputed block, makes the share too small.
    """
    trained = sum(not parameter.stop_gradient for parameter in model.parameters())
    if not trained:
        return None
    ends = [node for node in map(last_node, _tensors_of_frames(error)) if node is not None]
    nodes = Walker(identity=lambda node: node.node_ptr()).walk(ends, _earlier_nodes, most_objects=_MOST_NODES)
    used = sum(node.name() == _LEAF for node in nodes)
    return round(min(used / trained, 1), 3)


def _tensors_of_frames(error: BaseException) -> list[Any]:
    values = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
    found = Walker().walk(values, _first_items, max_depth=_DEEPEST)
    return [each for each in found if type(each) is paddle.Tensor]  # a parameter is of a subclass


def _first_items(value: Any) -> list[object]:
    if issubclass(type(value), dict):
        return list(islice(dict.values(value), _MOST_ITEMS))
    if type(value) in (list, tuple):
        return list(value[:_MOST_ITEMS])
    return []


def _earlier_nodes(node: Any) -> list[Any]:
    return [each for each in node.next_functions if each is not None]
