"""Finds a model's repeated blocks, whatever the model, and applies gradient checkpointing to some of them."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Container, Iterator

import paddle
from paddle import nn

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.backward import ErrorRelay
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.layer_state import has_sublayers, own_parameters, tree
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.write_barrier import barrier
from paddle_trainer.language import tr
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.replacements import is_known_code
from paddle_trainer.levers.recompute.checkpoint import BlockCheckpoint, RecomputeError
from paddle_trainer.levers.replay.replay import GuardedReplay, LayerCall, Replay, objects_in
from paddle_trainer.protocols import Call, PaddleLayer

__all__ = ["Recomputation", "RecomputeError", "recompute_refusal", "recomputing", "repeated_blocks"]


def repeated_blocks(model: PaddleLayer) -> dict[str, PaddleLayer]:
    """Find the blocks by name, in the order in which they are recomputed.

    The earliest come first, since by the time of their replay the others' activations are gone. Frozen ones come last,
    since they may have no activations at all.
    """
    if is_static(model):
        return {}
    layers = tree(model)
    listed = [child for layer in layers for name, child in _children(layer) if _is_listed(layer, name)]
    stacks = [_children(layer) for layer in layers if _is_stack(layer)]
    alone = {child for children in stacks if len(children) == 1 for _, child in children if _is_block(child)}
    found = _outermost(model, _repeated(listed) | alone) or _outermost(model, _repeated(layers))
    names: dict[PaddleLayer, str] = {}
    for name, block in found:
        names.setdefault(block, name)  # a block that is there twice counts once
    return {names[block]: block for block in sorted(names, key=_is_frozen)}


def _children(layer: PaddleLayer) -> list[tuple[str, PaddleLayer]]:
    return list(nn.Layer.named_children(layer))  # not an override of the user's


def _is_stack(layer: PaddleLayer) -> bool:
    """Tell whether it is meant to hold blocks, even if it has only one, or the same one several times."""
    return isinstance(layer, nn.LayerList) or (isinstance(layer, nn.Sequential) and len(layer) > 1)


def _is_listed(parent: PaddleLayer, name: str) -> bool:
    return name.isdigit() or isinstance(parent, nn.Sequential | nn.LayerDict)


def _is_block(layer: PaddleLayer) -> bool:
    """Tell whether it is worth recomputing. A single layer of Paddle's has no activations inside it."""
    is_single = not has_sublayers(layer) and (is_known_code(layer) or not own_parameters(layer))
    can_be_called = type(layer).forward is not nn.Layer.forward
    return can_be_called and not is_single


def _is_frozen(block: PaddleLayer) -> bool:
    return all(parameter.stop_gradient for parameter in block.parameters())


def _kind(layer: PaddleLayer) -> tuple[type, ...]:
    if isinstance(layer, nn.Sequential):
        return (type(layer), *(type(child) for _, child in _children(layer)))
    return (type(layer),)


def _repeated(layers: list[PaddleLayer]) -> set[PaddleLayer]:
    counts = Counter(map(_kind, layers))
    return {layer for layer in layers if counts[_kind(layer)] > 1 and _is_block(layer)}


def _outermost(parent: PaddleLayer, wanted: set[PaddleLayer], prefix: str = "") -> list[tuple[str, PaddleLayer]]:
    found = []
    for name, child in _children(parent):
        if child in wanted:
            found.append((prefix + name, child))
        else:
            found += _outermost(child, wanted, f"{prefix}{name}.")
    return found


def recompute_refusal(model: PaddleLayer, count: int = 1) -> str | None:
    """Say why so many blocks cannot be recomputed, if they cannot."""
    if is_static(model):
        return tr("the model is compiled with to_static")
    blocks = list(repeated_blocks(model).values())
    if count and not blocks:
        return tr(
            "{model} has no repeated blocks: no two of its sublayers are alike and hold layers",
            model=type(model).__name__,
        )
    if count > len(blocks):
        return tr(
            "the model has only {blocks} repeated blocks, such as {name}",
            blocks=len(blocks),
            name=type(blocks[0]).__name__,
        )
    return None


class Recomputation:
    """Checkpoints each call of some blocks."""

    def __init__(self, blocks: Container[PaddleLayer]) -> None:
        self._blocks = blocks
        self._errors = ErrorRelay()
        self._checkpoints: weakref.WeakSet[BlockCheckpoint] = weakref.WeakSet()
        self._has_graph = False
        self._has_checkpointed = False
        self._until_pass_ends = contextlib.ExitStack()

    @property
    def did_nothing(self) -> bool:
        return self._has_graph and not self._has_checkpointed

    @contextlib.contextmanager
    def applied(self) -> Iterator["Recomputation"]:
        """Put it around one forward and backward pass."""
        with (
            contextlib.closing(self),
            self._errors.unwrapping(),
            saved_tensors.nestable(),
            LAYER_CALL.subscribed(self.on_layer_call),
        ):
            yield self

    @contextlib.contextmanager
    def around_backward(self, *, retains_graph: bool) -> Iterator[None]:
        """Use it in place of `applied` where a graph may outlast another's backward, as in a GAN."""
        with self._until_pass_ends, self._errors.unwrapping():
            yield
        for checkpoint in list(self._checkpoints):
            if checkpoint.has_run_again and not retains_graph:
                checkpoint.forget_first_run()

    def close(self) -> None:
        self._until_pass_ends.close()
        for checkpoint in list(self._checkpoints):
            checkpoint.close()

    def on_layer_call(self, call_layer: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        # Upstream's recompute takes over the saved tensors of the blocks that it has.
        if paddle.is_grad_enabled() and not saved_tensors.are_taken_over():
            self._has_graph = True
            if layer in self._blocks:
                return self._checkpoint(LayerCall(call_layer, layer, args, kwargs))
        return call_layer(layer, *args, **kwargs)

    def _checkpoint(self, call: LayerCall) -> object:
        self._has_checkpointed = True
        checkpoint = BlockCheckpoint(type(call.layer).__name__, self._errors)
        self._checkpoints.add(checkpoint)
        if objects_in(call.arguments) or provenance.obstacle_among(tree(call.layer), training=True):
            # Each guarded replay listens twice. With this listener, the barrier subscribes only once in a pass.
            self._until_pass_ends.enter_context(barrier.listening(lambda _: None))
            return checkpoint.run(call, GuardedReplay(call))
        return checkpoint.run(call, Replay(call))


def recomputing(model: PaddleLayer, count: int) -> contextlib.AbstractContextManager[Recomputation]:
    """Recompute the first `count` of the model's repeated blocks. Put it around forward and backward."""
    return Recomputation(set(list(repeated_blocks(model).values())[:count])).applied()
