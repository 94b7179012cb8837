"""Chooses how a stage's batches are split, and tells the log and the trace.

| Way | When |
|---|---|
| Weights, declared | The trainer has `micro_batch_weight` |
| Weights, known | All code is upstream's, and the probe agrees |
| Backbone | Otherwise. It is exact for any loss. |
| Weights, unproved | The backbone's way ran out of memory, and the probe finds nothing against them |
"""

import contextlib
import enum
import logging
import math
from collections.abc import Iterator
from typing import cast

import paddle

from paddle_trainer.compat.autograd import not_compiled
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.patching import collectives_intercepted, muted
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.fitting import provenance
from paddle_trainer.fitting.backbone import Backbone
from paddle_trainer.fitting.changes import Changes, undone
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.fitting.denominators import MeanWatch, Passes
from paddle_trainer.fitting.exchange import Agreement, without_synchronising
from paddle_trainer.fitting.levers import Levers
from paddle_trainer.fitting.splitting import Splitter, UnsplittableError, count_rows, most_rows, refusing
from paddle_trainer.fitting.weights import Weigher
from paddle_trainer.host.limits import failing_before_a_kill
from paddle_trainer.layout import Layout
from paddle_trainer.protocols import Batch, Call, Layer, Tensor, Trainer

DECLARE = "give the trainer a method micro_batch_weight(micro_batch, batch)"
_OFF = 1 << 30  # stands for a size of None, in a message between ranks


class Way(enum.Enum):
    DECLARED = enum.auto()
    KNOWN = enum.auto()
    BACKBONE = enum.auto()
    UNPROVED = enum.auto()


class Route:
    """`step` names the trainer's method that runs a batch."""

    def __init__(self, trainer: Trainer, model: Layer, step: str, levers: Levers, *, is_budgeted: bool) -> None:
        layout = Layout.of_trainer(trainer)
        gathers = layout.sharding_stage == 3
        self.levers = levers
        self.agreement = Agreement(
            is_on=layout.communicates_in_passes if step == "training_step" else gathers, gathers_in_forward=gathers
        )
        self.backbone = Backbone(self.agreement.have_the_same, keeps_gradients=layout.sharding_stage > 0)
        self.has_fallen_back = False
        self.against_weights: str | None = None
        self._trainer = trainer
        # Sharding stage 2 prepares for a backward at each forward.
        self._model = trainer.model if layout.sharding_stage >= 2 else model
        self._step = step
        self._is_budgeted = is_budgeted
        self.passes = Passes(self._model, self._extra_loss)
        self._weighers = {is_known: Weigher(self.passes, is_known=is_known) for is_known in (False, True)}
        self._unknown_code: str | None = None
        self._users_hooks: provenance.Hooks = []
        self._declared_weight: Call | None = None

    def look(self) -> None:
        """Before each batch, since code can be added to a trainer at any time."""
        trainer = self._trainer
        self._unknown_code = provenance.unknown_code(trainer, self._step)
        self._users_hooks = provenance.users_hooks(provenance.layers_of(trainer))
        self._declared_weight = getattr(trainer, "micro_batch_weight", None)

    def splits(self, inputs: Batch) -> bool:
        """Ranks in lockstep all take the lightest setting of each lever that a budget has chosen, and the same way."""
        own = self.levers.choice
        if own.micro_batch_size is None and not self._is_budgeted:
            return False
        sizes = (-(size or _OFF) for size in (own.micro_batch_size, own.loss_chunk_size))
        rows, has_fallen_back, count, *negated = self.agreement.most(
            most_rows(inputs), self.has_fallen_back, own.recompute_layers, *sizes
        )
        self.has_fallen_back = bool(has_fallen_back)
        size, chunk = (None if each == -_OFF else -each for each in negated)
        if (agreed := Choice(size, chunk, count)) != own:
            self.levers.start_from(agreed)
            self.levers.record("budget", inputs)
        return rows > (size or _OFF)

    @property
    def way(self) -> Way:
        if self._declared_weight and (self._step == "training_step" or not self.against_weights):
            return Way.DECLARED
        if not (self._unknown_code or self.against_weights):
            return Way.KNOWN
        return Way.UNPROVED if self.has_fallen_back else Way.BACKBONE

    @property
    def weigher(self) -> Weigher:
        return self._weighers[self.way is Way.KNOWN]

    @property
    def _runs_users_code(self) -> bool:
        return bool(self._unknown_code or self._users_hooks)

    def changes(self, inputs: object) -> Changes | None:
        """For an attempt that may have to be taken back. Upstream's code keeps no state that matters."""
        return Changes(self._trainer, inputs) if self._runs_users_code else None

    def hooks_only_observing(self) -> contextlib.AbstractContextManager[None]:
        return provenance.only_observing(self._users_hooks if self.way is Way.KNOWN else [])

    @contextlib.contextmanager
    def splitting_backbone(self, inputs: object, *, may_redo: bool) -> Iterator[None]:
        size = self.levers.size
        assert size
        with contextlib.ExitStack() as guards:
            if may_redo and current_device().is_cpu:
                square = paddle.ones([64, 64], "float32")
                square @ square  # loads the maths libraries, which abort under a limit
                guards.enter_context(failing_before_a_kill())
            guards.enter_context(self.backbone.splitting(self._trainer.model, size, count_rows(inputs)))
            yield

    def make_room(self, error: Exception, inputs: Batch, *, was_split: bool) -> bool:
        """True if another attempt would do better: it needs less memory, or leaves out a lever that did not work."""
        levers = self.levers
        if not is_out_of_memory(error):
            return levers.give_up(error, inputs)
        may_fall_back = was_split and self.way is Way.BACKBONE and not self.has_fallen_back
        if levers.automatic and (lighter := self._lighter(inputs, may_fall_back=may_fall_back)):
            levers.retreat(lighter, error, inputs)
            return True
        if levers.automatic and not may_fall_back:
            levers.explain_failure(error)
        self.has_fallen_back |= may_fall_back
        return may_fall_back

    def _lighter(self, inputs: Batch, *, may_fall_back: bool) -> Choice | None:
        """What is exact comes before unproved weights. Smaller parts are no help to what runs on the whole batch."""
        if may_fall_back and not self.backbone.failed_in_a_part:
            return self.levers.lighter_rows(inputs, count_rows(inputs), by_recompute=not self.backbone.split)
        return self.levers.fewer_rows(inputs) or self.levers.lighter_rows(inputs, 1)

    def succeeded(self, batches: list[Batch]) -> None:
        if self.levers.succeeded(batches):
            self.has_fallen_back = False

    def announce(self) -> None:
        """After a batch has been split."""
        way, why, backbone = self.way, self._unknown_code or self.against_weights, self.backbone
        if way is Way.BACKBONE and backbone.split:
            text = f"{', '.join(backbone.split)} runs in parts and the loss on the whole batch, because {why}"
            self.levers.explain("backbone", text)
        elif way is Way.BACKBONE:
            text = f"batches run whole, because {why}, and {backbone.obstacle or 'no block of layers can be split'}"
            level = logging.WARNING if self._step == "training_step" else logging.INFO  # which keeps no activations
            self.levers.explain("whole", text, level, f" If the loss adds up over samples, {DECLARE}.")
        elif way is Way.UNPROVED:
            text = "each part has a weighted loss of its own, because the whole batch's loss does not fit in memory"
            advice = (
                f" That is unproved, since {why}: it is right only if no sample affects another, and that code now "
                f"runs once for each part. {self.weigher.evidence} To declare it, {DECLARE}."
            )
            self.levers.explain("unproved_weights", text, logging.WARNING, advice)
        else:
            why = "micro_batch_weight declares the weights" if way is Way.DECLARED else "the loss is upstream's own"
            self.levers.explain("weights", f"each part has a weighted loss of its own, because {why}")

    def splitter(self, inputs: Batch) -> Splitter:
        def idle_pass() -> None:
            with preserved_paddle_random_state(), paddle.no_grad(), self.passes.watching(MeanWatch()):
                self._loss(splitter.take(range(1)))

        with self.agreement.deciding():
            splitter, self.agreement.idle_pass = Splitter(inputs), idle_pass
        return splitter

    def declared_weights(self, splitter: Splitter, parts: list[range]) -> list[float]:
        assert self._declared_weight
        weights = [float(self._declared_weight(splitter.take(rows), splitter.batch)) for rows in parts]
        for weight in weights:
            if not (math.isfinite(weight) and weight >= 0):
                raise ValueError(f"micro_batch_weight must return a number that is 0 or more, not {weight}")
        return weights

    def refuse_state(self, splitter: Splitter) -> None:
        """What a forward pass changes would change once for each part. A count of passes does no harm."""
        if not self._runs_users_code:
            return
        if reason := provenance.batch_norm_among(provenance.layers_of(self._trainer)):
            raise UnsplittableError(reason)
        model, changes, losses = self._trainer.model, Changes(self._trainer), []
        before = model.state_dict()
        try:
            with changes, paddle.no_grad(), not_compiled(), self.passes.watching(MeanWatch()):
                for _ in range(2):
                    self.agreement.before_forward_pass()
                    with preserved_paddle_random_state():
                        losses.append(float(self._loss(splitter.take(range(1)), undo=False).sum()))
            rebound = any(tensor is not before.get(name) for name, tensor in model.state_dict().items())
            if rebound or changes.wrote_a_tensor or abs(losses[0] - losses[1]) > 1e-6 * abs(losses[0]):
                raise UnsplittableError("each forward pass changes the state of the model or of the loss")
        finally:
            changes.undo()

    @contextlib.contextmanager
    def unseen(self, *, undo: bool = True) -> Iterator[None]:
        """For passes that are no part of the work."""
        with (
            undone(self._trainer) if undo and self._runs_users_code else contextlib.nullcontext(),
            self.hooks_only_observing(),
            muted(),
            without_synchronising(self._model),
            collectives_intercepted(
                refusing("the loss communicates with other ranks") if self.way is Way.UNPROVED else None
            ),
        ):
            yield

    def _extra_loss(self, batch: Batch) -> Tensor:
        self.agreement.before_forward_pass()
        return self._loss(batch)

    def _loss(self, batch: Batch, *, undo: bool = True) -> Tensor:
        trainer = self._trainer
        with self.unseen(undo=undo), trainer.autocast_smart_context_manager():
            result = trainer.compute_loss(self._model, trainer._prepare_inputs(batch))
        return cast(Tensor, result[0] if isinstance(result, tuple | list) else result)
