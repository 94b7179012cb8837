"""Gradient checkpointing for one call of a block.

The block builds its graph as usual, but drops what its operators save. When backward first needs one of those tensors,
the block is replayed from its inputs. So gradients take the stock trainer's way, through the same graph and the same
hooks, and it does not matter whether an input needs one. Each tensor is checked against the one that was dropped.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeGuard

import paddle

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.backward import ErrorRelay
from paddle_trainer.compat.storage import layout_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.offload.offloader import KeptTensor
from paddle_trainer.levers.replay.replay import LayerCall, Replay
from paddle_trainer.protocols import Tensor

_SAVED_HAS_CHANGED = Phrase("it changes in place a tensor that backward needs")
_INPUT_HAS_CHANGED = Phrase("its input is changed in place before backward")


class RecomputeError(ValueError):
    """Recomputing is not possible, or would change the gradient. The message says why."""


@dataclass
class _NotDropped:
    """A saved parameter, which stays in memory anyway, or the None that a PyLayer may save."""

    tensor: Tensor | None


class _SavedForm(NamedTuple):
    """What a replay must keep beside a tensor's values: an operator reads the memory as it lay in the first run."""

    dtype: object
    layout: object
    stop_gradient: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_SavedForm":
        return cls(tensor.dtype, layout_of(tensor), tensor.stop_gradient)


class BlockCheckpoint:
    """One call of a block. Its graph holds this object, through the hook that unpacks."""

    def __init__(self, block_name: str, errors: ErrorRelay) -> None:
        self.has_run_again = False
        self._block_name = block_name
        self._errors = errors
        self._forms: list[_SavedForm] = []  # of each dropped tensor, in the order in which they were saved
        self._refilled: dict[int, KeptTensor] = {}  # by that order, until backward takes them
        self._first_run: tuple[Replay, LayerCall] | None = None

    def run(self, call: LayerCall, replay: Replay) -> object:
        """Run the block for the first time."""
        kept_call = call.replacing(paddle.Tensor, _keep)
        inputs = call.inputs
        versions = [tensor.inplace_version for tensor in inputs]
        with saved_tensors.taken_over(partial(self._drop, replay), self._unpack):
            result = replay.run_first(call)
        if versions != [tensor.inplace_version for tensor in inputs]:
            raise self._error(tr("it changes its input in place"))
        self._first_run = replay, kept_call
        return result

    def forget_first_run(self) -> None:
        """A block may keep a result, and Python cannot see a cycle through that one's graph."""
        self._first_run = None

    def close(self) -> None:
        self.forget_first_run()
        self._refilled = {}

    def _drop(self, replay: Replay, tensor: Tensor | None, _by_operator: bool) -> int | _NotDropped:
        if not _is_activation(tensor):
            return _NotDropped(tensor)
        replay.check(tensor)
        self._forms.append(_SavedForm.of(tensor))
        return len(self._forms) - 1

    def _unpack(self, packed: int | _NotDropped) -> Tensor | None:
        if isinstance(packed, _NotDropped):
            if packed.tensor is None:
                return None
            return saved_tensors.alias(packed.tensor)
        if packed not in self._refilled:  # for the first time, or in a second backward through the same graph
            self._refill()
        return self._read(self._refilled.pop(packed), why=_SAVED_HAS_CHANGED)

    def _refill(self) -> None:
        self._refilled = {}
        if self._first_run is None:
            raise self._error(tr("it takes a gradient inside its forward, or backward comes after the step"))
        self.has_run_again = True
        replay, kept_call = self._first_run
        saved = replay.repeat(partial(self._run_again, replay, kept_call))
        if saved is None:
            raise self._error(tr("it made other tensors when it ran again, so something has changed since forward"))
        self._refilled = dict(enumerate(saved))

    def _run_again(self, replay: Replay, kept_call: LayerCall) -> list[KeptTensor] | None:
        """Return what the block saves, or None if that has another form than before."""
        saved: list[KeptTensor] = []
        forms: list[_SavedForm] = []

        def keep(tensor: Tensor | None, _by_operator: bool) -> int:
            if _is_activation(tensor):
                replay.check(tensor)
                forms.append(_SavedForm.of(tensor))
                saved.append(KeptTensor(tensor))
            return 0  # backward never goes through this graph

        call = kept_call.replacing(KeptTensor, partial(self._read, why=_INPUT_HAS_CHANGED))
        # Paddle ignores hooks that are set while gradients are off, as they are in backward.
        with paddle.set_grad_enabled(True), saved_tensors.taken_over(keep, self._unpack):
            replay.run_again(call)
        if forms != self._forms:
            return None
        return saved

    def _read(self, kept: KeptTensor, why: Phrase) -> Tensor:
        tensor = kept.read()
        if tensor is None:
            raise self._error(why.say())
        return tensor

    def _error(self, why: str) -> RecomputeError:
        return self._errors.noted(RecomputeError(tr("Cannot recompute {name}: {why}.", name=self._block_name, why=why)))


def _is_activation(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return isinstance(tensor, paddle.Tensor) and not tensor.persistable


def _keep(tensor: Tensor) -> Tensor | KeptTensor:
    if tensor.persistable:
        return tensor
    return KeptTensor(tensor)
