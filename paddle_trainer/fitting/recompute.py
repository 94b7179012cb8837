"""Gradient checkpointing for some of a model's repeated blocks, whatever the model.

A block builds its graph as usual, but drops what its operators save. When backward first needs one of those tensors,
the block runs again from its inputs. So gradients take the stock trainer's way, through the same graph and the same
hooks, and it does not matter whether an input needs one.
"""

import contextlib
import contextvars
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeGuard

import paddle
from paddle import nn

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.autograd import Autocast
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.random_state import PaddleRandomState, SharedRandomState, preserved_paddle_random_state
from paddle_trainer.compat.tensors import tree
from paddle_trainer.fitting import provenance
from paddle_trainer.fitting.changes import Changes, undone
from paddle_trainer.fitting.replay import LayerCall, Tensors, floats_in, opaque_in
from paddle_trainer.fitting.sketches import HALF, REPLAY_SHARE, are_small, gap, sketch, tolerance
from paddle_trainer.nesting import copied
from paddle_trainer.protocols import Call, Layer, Tensor

Saved = dict[int, Tensor | None]  # by the order in which operators save them


class RecomputeError(ValueError):
    """Recomputing is not possible, or would change the gradient. The message says why."""


def repeated_blocks(model: Layer) -> dict[str, Layer]:
    """By name, in the order in which they are recomputed.

    The earliest come first, since by the time of their replay the others' activations are gone. Frozen ones come last,
    since they may have no activations at all.
    """
    if is_static(model):
        return {}
    layers = tree(model)
    listed = [child for layer in layers for name, child in _children(layer) if _is_listed(layer, name)]
    alone = [layer[0] for layer in layers if isinstance(layer, nn.LayerList) and len(layer) == 1]
    found = _outermost(model, _repeated(listed) | set(filter(_is_block, alone))) or _outermost(model, _repeated(layers))
    names = {block: name for name, block in reversed(found)}  # a block that is there twice counts once
    ordered = sorted(found, key=lambda pair: all(parameter.stop_gradient for parameter in pair[1].parameters()))
    return {names[block]: block for _, block in ordered}


def _children(layer: Layer) -> list[tuple[str, Layer]]:
    return [(name, child) for name, child in layer._sub_layers.items() if child is not None]


def _is_listed(parent: Layer, name: str) -> bool:
    return name.isdigit() or isinstance(parent, nn.Sequential | nn.LayerDict)


def _is_block(layer: Layer) -> bool:
    """A single layer of Paddle's has no activations inside it, and a list cannot be called."""
    is_single = not layer._sub_layers and (provenance.is_known(layer) or not layer._parameters)
    return not is_single and type(layer).forward is not nn.Layer.forward


def _repeated(layers: list[Layer]) -> set[Layer]:
    def kind(layer: Layer) -> tuple[type, ...]:
        return (type(layer), *(map(type, layer._sub_layers.values()) if isinstance(layer, nn.Sequential) else ()))

    counts = Counter(map(kind, layers))
    return {layer for layer in layers if counts[kind(layer)] > 1 and _is_block(layer)}


def _outermost(parent: Layer, wanted: set[Layer], prefix: str = "") -> list[tuple[str, Layer]]:
    found = []
    for name, child in _children(parent):
        found += [(prefix + name, child)] if child in wanted else _outermost(child, wanted, f"{prefix}{name}.")
    return found


def recompute_refusal(model: Layer, count: int = 1) -> str | None:
    """Why so many blocks cannot be recomputed."""
    if is_static(model):
        return "the model is compiled with to_static"
    blocks = list(repeated_blocks(model))
    if count and not blocks:
        return f"{type(model).__name__} has no repeated blocks: no two of its sublayers are alike and hold layers"
    if count > len(blocks):
        return f"the model has only {len(blocks)} repeated blocks, such as {blocks[0]}"
    return None


class Recomputation:
    """What happened inside `recomputing`."""

    def __init__(self, blocks: list[Layer]) -> None:
        self.failure: str | None = None
        self._blocks = set(blocks)
        self._passes: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._has_graph = self._has_dropped = False

    @property
    def did_nothing(self) -> bool:
        return self._has_graph and not self._has_dropped

    def call(self, run: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        if paddle.is_grad_enabled() and not saved_tensors.are_taken_over():  # as by upstream's recompute
            self._has_graph = True
            if layer in self._blocks:
                self._has_dropped = True
                self._passes.add(first := _Pass(self, LayerCall(layer, run, copied(args), copied(kwargs))))
                return first.run_first(args, kwargs)
        return run(layer, *args, **kwargs)

    def close(self) -> None:
        for each in list(self._passes):
            each.close()


@contextlib.contextmanager
def recomputing(model: Layer, count: int) -> Iterator[Recomputation]:
    """Put it around forward and backward. It takes the first `count` of the repeated blocks."""
    recomputation = Recomputation(list(repeated_blocks(model).values())[:count])
    try:
        with saved_tensors.nestable(), intercepted(nn.Layer, "__call__", recomputation.call):
            yield recomputation
    except Exception as error:
        if recomputation.failure and recomputation.failure in str(error):  # Paddle wraps what is raised in backward
            raise RecomputeError(recomputation.failure) from None
        raise
    finally:
        recomputation.close()


class _Pass:
    """One call of a block. The graph holds it, through the hook that unpacks."""

    def __init__(self, recomputation: Recomputation, call: LayerCall) -> None:
        self._recomputation = recomputation
        self._call = call
        self._forms: list[object] = []  # of each dropped tensor
        self._replayed: Saved = {}
        self._sketches: Tensors | None = None  # of the outputs, once forward is over
        self._context = contextvars.copy_context()  # backward may run with our interceptions suspended
        self._autocast = Autocast()
        self._is_half = self._autocast.is_on
        self._random_state = PaddleRandomState()
        self._state = _State(call) if _may_have_state(call) else None

    def run_first(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        versions = [each.inplace_version for each in self._call.inputs]
        watching = self._state.watching() if self._state else contextlib.nullcontext()
        with watching, saved_tensors.taken_over(self._drop, self._recover):
            result = self._call.run_with(args, kwargs)
        if versions != [each.inplace_version for each in self._call.inputs]:
            raise self._failure("it changes its input in place")
        outputs = floats_in(result)
        self._is_half |= any(output.dtype in HALF for output in outputs)
        self._sketches = list(map(sketch, outputs))
        return result

    def close(self) -> None:
        """A block may keep a result, and so its graph. Python's collector cannot see a cycle through that."""
        self._call.arguments, self._call.inputs = ((), {}), []
        self._sketches, self._state, self._replayed = None, None, {}

    def _drop(self, tensor: Tensor | None) -> int | list[Tensor | None]:
        if not _is_activation(tensor):
            return [tensor]
        self._forms.append(_form(tensor))
        return len(self._forms) - 1

    def _recover(self, packed: int | list[Tensor | None]) -> Tensor | None:
        if isinstance(packed, list):
            return None if packed[0] is None else saved_tensors.alias(packed[0])
        if packed not in self._replayed:  # for the first time, or in a second backward through the same graph
            self._replayed.clear()
            self._replayed = self._context.run(self._replay)
        if (tensor := self._replayed.pop(packed)) is None:
            raise self._failure("it changes in place a tensor that backward needs")
        return tensor

    def _replay(self) -> Saved:
        if self._sketches is None:
            raise self._failure("it takes a gradient inside its forward, or backward comes after the step")
        run = partial(self._run_again, self._sketches)
        if (saved := self._state.replay(run) if self._state else run()) is None:
            raise self._failure("it gave another result when it ran again, so something has changed since forward")
        return saved

    def _run_again(self, expected: Tensors) -> Saved | None:
        """None if the pass is not the first one over again."""
        kept: list[tuple[Tensor, int]] = []

        def keep(tensor: Tensor | None) -> int:
            if _is_activation(tensor):
                kept.append((tensor, tensor.inplace_version))
            return 0

        try:
            outputs = self._run_saving_to(keep)
            saved = [saved_tensors.alias(each) if each.inplace_version == version else None for each, version in kept]
            forms = [_form(each) for each, _ in kept]
        finally:
            kept.clear()  # they hold their graph, and that holds `keep`
        if forms != self._forms or len(outputs) != len(expected):
            return None
        gaps = [gap([sketch(output)], [first]) for output, first in zip(outputs, expected, strict=True)]
        return dict(enumerate(saved)) if are_small(gaps, REPLAY_SHARE * tolerance(half=self._is_half)) else None

    def _run_saving_to(self, keep: Call) -> Tensors:
        pairs = zip(self._call.inputs, self._call.take(), strict=True)
        inputs = [whole if whole.persistable else detached for whole, detached in pairs]
        with preserved_paddle_random_state(), paddle.set_grad_enabled(True), self._autocast:
            self._random_state.restore()
            with saved_tensors.taken_over(keep, self._recover):
                return floats_in(self._call.run(inputs))

    def _failure(self, why: str) -> RecomputeError:
        self._recomputation.failure = f"Cannot recompute {type(self._call.layer).__name__}: {why}."
        return RecomputeError(self._recomputation.failure)


def _may_have_state(call: LayerCall) -> bool:
    layers = tree(call.layer)
    is_users = not all(map(provenance.is_known, layers)) or provenance.users_hooks(layers)
    return bool(is_users or provenance.batch_norm_among(layers) or opaque_in(call.arguments))  # such as a cache


class _State:
    """What a block's forward changes. A replay starts from where forward did, and leaves no mark."""

    def __init__(self, call: LayerCall) -> None:
        self._roots = call.layer, opaque_in(call.arguments)
        self._changes = Changes(*self._roots)
        self._shared_generators = SharedRandomState()
        self._may_draw = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._changes:
            yield
        self._may_draw = self._shared_generators.is_past()

    def replay(self, run: Callable[[], Saved | None]) -> Saved | None:
        """A loader's thread draws from Python's and NumPy's generators, so they are wound back only if need be.

        The same result does not prove the same draws: a gate or an adapter that starts at zero hides them.
        """
        now = SharedRandomState()
        saved = self._as_at_first(run)
        if not (self._may_draw and now.is_past()):
            return saved
        del saved
        self._shared_generators.restore()
        try:
            return self._as_at_first(run)
        finally:
            now.restore()

    def _as_at_first(self, run: Callable[[], Saved | None]) -> Saved | None:
        with undone(*self._roots):
            self._changes.undo()
            return run()


def _is_activation(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Parameters stay in memory anyway."""
    return tensor is not None and not tensor.persistable


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype
