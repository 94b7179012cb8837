"""`recompute_layers` for a program with no Trainer, whose models are found as they are called."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Iterator

import paddle

from paddle_trainer.arguments import outer_settings
from paddle_trainer.budget.reporting import say_once
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.layer_state import sublayers_of, tree
from paddle_trainer.language import Phrase
from paddle_trainer.levers.recompute.blocks import Recomputation, repeated_blocks
from paddle_trainer.protocols import Call, PaddleLayer


class ModelRecomputation:
    """Recomputes the first so many repeated blocks of each model, or all of those of a model that has fewer."""

    def __init__(self) -> None:
        self._count = 0
        self._known: weakref.WeakSet[PaddleLayer] = weakref.WeakSet()
        self._blocks: weakref.WeakSet[PaddleLayer] = weakref.WeakSet()
        self._recomputation = Recomputation(self._blocks)

    def call_model(self, call: Call, layer: PaddleLayer, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Make an outermost call of a layer. It is only a part of its model if the program calls `forward` itself."""
        count = outer_settings.recompute_layers
        if not (count and paddle.is_grad_enabled()):
            return call(layer, *args, **kwargs)
        if count != self._count:
            self._count = count
            self._known.clear()
            self._blocks.clear()
        if layer not in self._known:
            self._add(_model_around(layer))
        with LAYER_CALL.subscribed(self._recomputation.on_layer_call):
            return self._recomputation.on_layer_call(call, layer, *args, **kwargs)

    @contextlib.contextmanager
    def around_backward(self, *, retains_graph: bool) -> Iterator[None]:
        with self._recomputation.around_backward(retains_graph=retains_graph):
            yield
        if self._recomputation.did_nothing:
            message = Phrase(
                "recompute_layers did nothing: no model has repeated blocks that are called as `block(...)`, outside "
                "to_static and the program's own recompute."
            )
            say_once("no_blocks", logging.WARNING, message)

    def close(self) -> None:
        self._recomputation.close()

    def _add(self, model: PaddleLayer) -> None:
        self._known.update(tree(model))
        found = repeated_blocks(model)
        names = list(found)[: self._count]
        self._blocks.update(found[name] for name in names)
        if names:
            name = type(model).__name__
            message = Phrase(
                "Recomputing {chosen} of the {blocks} repeated blocks of {model}, from {first} on. "
                "Each runs forward twice.",
                chosen=len(names),
                blocks=len(found),
                model=name,
                first=names[0],
            )
            say_once(f"blocks:{name}", logging.INFO, message)


def _model_around(layer: PaddleLayer) -> PaddleLayer:
    """Find the outermost layer that holds this one. Objects are asked only for their type."""
    living = [each for each in gc.get_objects() if issubclass(type(each), paddle.nn.Layer) and "training" in vars(each)]
    parents = {id(child): parent for parent in living for child in sublayers_of(parent)}
    while id(layer) in parents:
        layer = parents.pop(id(layer))
    return layer
