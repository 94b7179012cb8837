"""Gradient checkpointing for some of a model's repeated blocks, whatever the model.

A block builds its graph as usual, but drops what its operators save. When backward first needs one of those tensors,
the block runs again from its inputs. So gradients take the stock trainer's way, through the same graph and the same
hooks, and it does not matter whether an input needs one. Each tensor is checked against the one that was dropped.
"""

import contextlib
import contextvars
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import paddle
from paddle import nn

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.autograd import Autocast
from paddle_trainer.compat.communication import hearing_of_communication
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.random_state import PaddleRandomState, SharedRandomState, preserved_paddle_random_state
from paddle_trainer.compat.storage import layout_of
from paddle_trainer.compat.tensors import tree
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.origins import is_library
from paddle_trainer.levers.offload.offloader import Kept, kept
from paddle_trainer.levers.replay.passes import floats_in, opaque_in
from paddle_trainer.levers.replay.sketches import HALF, REPLAY_SHARE, Fingerprints, tolerance
from paddle_trainer.levers.replay.snapshots import Overwritten, settings_of, tensors_of, writes_undone
from paddle_trainer.nesting import map_leaves, tensors_in
from paddle_trainer.protocols import Call, Layer, Tensor

Saved = dict[int, Kept]  # by the order in which operators save them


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
    is_single = not layer._sub_layers and (is_library(layer) or not layer._parameters)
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
                first = _Pass(self, layer, run, (args, kwargs))
                self._passes.add(first)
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
        with saved_tensors.nestable(), LAYER_CALL.subscribed(recomputation.call):
            yield recomputation
    except Exception as error:
        if recomputation.failure and recomputation.failure in str(error):  # Paddle wraps what is raised in backward
            raise RecomputeError(recomputation.failure) from None
        raise
    finally:
        recomputation.close()


@dataclass
class _Parameter:
    """One that is saved for backward. It stays in memory anyway."""

    tensor: Tensor | None


class _Input:
    """A tensor that a block was given. It may be offloaded until the block runs again."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = kept(tensor)
        self._stop_gradient = tensor.stop_gradient

    def tensor(self) -> Tensor | None:
        """None if it has been overwritten."""
        tensor = self._values()
        if tensor is not None:
            tensor.stop_gradient = self._stop_gradient
        return tensor


class _Pass:
    """One call of a block. The graph holds it, through the hook that unpacks."""

    def __init__(self, recomputation: Recomputation, block: Layer, run: Call, arguments: object) -> None:
        self._recomputation = recomputation
        self._block = block
        self._run = run
        inputs = {id(each): _Input(each) for each in tensors_in(arguments) if not each.persistable}
        self._arguments: Any = map_leaves(lambda leaf: inputs.get(id(leaf), leaf), arguments)
        self._inputs = list(inputs.values())
        self._forms: list[_Form] = []  # of each dropped tensor
        self._fingerprints = Fingerprints()  # likewise, and then of each output
        self._replayed: Saved = {}
        self._can_replay = False
        self._context = contextvars.copy_context()  # backward may run with our interceptions suspended
        self._autocast = Autocast()
        self._is_half = self._autocast.is_on
        self._random_state = PaddleRandomState()
        layers, helpers = tree(block), opaque_in(arguments)  # such as a cache
        self._settings = settings_of(layers, *helpers)
        self._state = _State(layers) if helpers or provenance.obstacle_among(layers, training=True) else None

    def run_first(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        inputs = list(tensors_in((args, kwargs)))
        versions = [each.inplace_version for each in inputs]
        watching = self._state.watching() if self._state else contextlib.nullcontext()
        with watching, saved_tensors.taken_over(self._drop, self._recover):
            result = self._run(self._block, *args, **kwargs)
        if versions != [each.inplace_version for each in inputs]:
            raise self._failure("it changes its input in place")
        self._fingerprints.add(*floats_in(result))
        self._can_replay = True
        return result

    def close(self) -> None:
        """A block may keep a result, and so its graph. Python's collector cannot see a cycle through that."""
        self._arguments, self._inputs, self._fingerprints, self._replayed = (), [], Fingerprints(), {}
        self._can_replay, self._state, self._settings = False, None, settings_of([])

    def _drop(self, tensor: Tensor | None, _by_operator: bool) -> int | _Parameter:
        if not _is_activation(tensor):
            return _Parameter(tensor)
        self._is_half |= tensor.dtype in HALF
        self._forms.append(_form(tensor))
        self._fingerprints.add(tensor)
        return len(self._forms) - 1

    def _recover(self, packed: int | _Parameter) -> Tensor | None:
        if isinstance(packed, _Parameter):
            return None if packed.tensor is None else saved_tensors.alias(packed.tensor)
        if packed not in self._replayed:  # for the first time, or in a second backward through the same graph
            self._replayed.clear()
            self._replayed = self._context.run(self._replay)
        tensor = self._replayed.pop(packed)()
        if tensor is None:
            raise self._failure("it changes in place a tensor that backward needs")
        tensor.stop_gradient = self._forms[packed].stop_gradient  # a PyLayer may go by it
        return tensor

    def _replay(self) -> Saved:
        if not self._can_replay:
            raise self._failure("it takes a gradient inside its forward, or backward comes after the step")
        if (saved := self._state.replay(self._run_again) if self._state else self._run_again()) is None:
            raise self._failure("it made other tensors when it ran again, so something has changed since forward")
        return saved

    def _run_again(self) -> Saved | None:
        """None if the pass is not the first one over again."""
        saved: list[Kept] = []
        forms, fingerprints = [], Fingerprints()

        def note(tensor: Tensor | None, _by_operator: bool) -> int:
            if _is_activation(tensor):
                forms.append(_form(tensor))
                fingerprints.add(tensor)
                saved.append(kept(tensor))
            return 0

        fingerprints.add(*floats_in(self._run_saving_to(note)))
        limit = REPLAY_SHARE * tolerance(half=self._is_half)
        if forms != self._forms or not fingerprints.are_close_to(self._fingerprints, limit):
            return None
        by_number = dict(enumerate(saved))
        saved.clear()  # the graph of the replay may outlive it, and holds `note`
        return by_number

    def _run_saving_to(self, note: Call) -> object:
        tensors = {id(each): each.tensor() for each in self._inputs}
        if any(each is None for each in tensors.values()):
            raise self._failure("its input is changed in place before backward")
        args, kwargs = map_leaves(lambda leaf: tensors.get(id(leaf), leaf), self._arguments)
        with preserved_paddle_random_state(), paddle.set_grad_enabled(True), self._autocast, self._settings.in_place():
            self._random_state.restore()
            with saved_tensors.taken_over(note, self._recover):
                return self._run(self._block, *args, **kwargs)

    def _failure(self, why: str) -> RecomputeError:
        self._recomputation.failure = f"Cannot recompute {type(self._block).__name__}: {why}."
        return RecomputeError(self._recomputation.failure)


class _State:
    """For a block that may write to its tensors or draw from Python's generators: a replay must not do so twice."""

    def __init__(self, layers: list[Layer]) -> None:
        self._tensors = tensors_of(layers)
        self._overwritten = Overwritten(self._tensors)
        self._shared_generators = SharedRandomState()
        self._may_draw = self._communicates = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._overwritten.watching(), hearing_of_communication(self._note_communication):
            yield
        self._may_draw = self._shared_generators.is_past()

    def _note_communication(self) -> None:
        self._communicates = True

    def replay(self, run: Callable[[], Saved | None]) -> Saved | None:
        """A loader's thread draws from Python's and NumPy's generators, so they are wound back only if need be.

        Finding that out takes a run of its own. Other ranks would not match it, so a block that communicates gets none.
        """
        now = SharedRandomState()
        if not (self._may_draw and self._communicates):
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
        with writes_undone(self._tensors):
            self._overwritten.restore()
            return run()


def _is_activation(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Parameters stay in memory anyway."""
    return isinstance(tensor, paddle.Tensor) and not tensor.persistable


class _Form(NamedTuple):
    """An operator reads the memory that it gets back as it lay in the first pass."""

    shape: object
    dtype: object
    layout: object
    stop_gradient: bool


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.dtype, layout_of(tensor), tensor.stop_gradient)
