"""Runs one batch of training or evaluation in parts, in the way that keeps its result.

| Way | When |
|---|---|
| Declared weights | The trainer has `micro_batch_weight` |
| Known weights | All code is Paddle's or upstream's, and a probe has found the form of the loss |
| Backbone | Otherwise. Only the libraries' layers run in parts, and the user's code sees the whole batch once. |
"""

import contextlib
import enum
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import paddle

from paddle_trainer.arguments import option
from paddle_trainer.compat.communication import has_synchronised_layer
from paddle_trainer.compat.parallel import is_static, without_synchronising
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.compat.trainers import prepare_inputs
from paddle_trainer.fitting.controller import LeverController
from paddle_trainer.fitting.predictions import Outputs, join, refuse_unjoinable
from paddle_trainer.fitting.ranks import CommunicationWatch, Ranks
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.backbone import KEEPS_ITS_GRAPH, Backbone
from paddle_trainer.levers.micro_batch.denominators import Denominator, ExtraPasses, Mean, MeanWatch, Site
from paddle_trainer.levers.micro_batch.splitting import (
    RedoError,
    Splitter,
    UnsplittableError,
    count_rows,
    most_rows,
    spans,
)
from paddle_trainer.levers.micro_batch.weights import DenominatorsByPart, LossWeighting, scaled
from paddle_trainer.nesting import copied, read_together
from paddle_trainer.protocols import Batch, Call, PaddleLayer, Tensor, UpstreamTrainer

DECLARE = Phrase("give the trainer a method micro_batch_weight(micro_batch, batch)")

Step = Callable[[Batch], Any]  # the trainer's `training_step` or `prediction_step`, given only a batch
Weigh = Callable[[int, Tensor, dict[Site, Mean]], Tensor]  # takes a part's number, its loss and its means


class Way(enum.Enum):
    DECLARED = enum.auto()
    KNOWN = enum.auto()
    BACKBONE = enum.auto()


class _Cut(NamedTuple):
    """A batch, and the rows of each of its parts."""

    splitter: Splitter
    parts: list[range]


class MicroBatches:
    """What training and evaluation share: the way, the ranks' agreement on the size, and the backbone's parts."""

    def __init__(self, trainer: UpstreamTrainer, model: PaddleLayer, controller: LeverController) -> None:
        layout = Layout.of_trainer(trainer)
        self._trainer = trainer
        self._controller = controller
        self._gathers_weights = layout.sharding_stage == 3
        in_lockstep = layout.communicates_in_passes if controller.trains else self._gathers_weights
        self.ranks = Ranks(together=in_lockstep, gather_weights=self._gathers_weights)
        self._meets_all_ranks = controller.trains and has_synchronised_layer(provenance.layers_of(trainer))
        self.watch = CommunicationWatch(
            communicates=self._meets_all_ranks, is_expected=in_lockstep or bool(layout.split_model_modes)
        )
        self.why_not_weighted: str | None = None  # why weighted parts turned out not to work
        self._backbone_sizes = _BackboneSizes(controller, self.watch, may_shrink=layout.recovers_from_oom)
        self._backbone = Backbone(
            self._backbone_sizes, self._ranks_split_alike, keeps_gradients=layout.sharding_stage > 0
        )
        # Sharding stage 2's wrapper prepares for a backward at each forward.
        self._model = trainer.model if layout.sharding_stage >= 2 else model
        self._passes = ExtraPasses(self._model, self._announced_probe_loss)
        self._weigher = LossWeighting(self._passes)

    @property
    def way(self) -> Way:
        if hasattr(self._trainer, "micro_batch_weight") and (self._controller.trains or not self.why_not_weighted):
            return Way.DECLARED
        if self._controller.user_code or self.why_not_weighted:
            return Way.BACKBONE
        return Way.KNOWN

    def prepare(self, inputs: Batch) -> bool:
        """Settle the choice for this batch, with the other ranks where that is needed. Return whether it is split."""
        controller = self._controller
        if self.ranks.together:
            cannot_be_redone = controller.adapts
        else:
            cannot_be_redone = self.way is Way.BACKBONE and controller.user_code is not None
        if cannot_be_redone:
            controller.take_precautions(inputs)
        if self.watch.communicates and not self.ranks.together and self.way is not Way.BACKBONE:
            if self._trains_with_declared_weights:
                return self._keep_to_users_size(inputs)
            self.why_not_weighted = tr("the pass communicates with other ranks")
            return self.prepare(inputs)
        if self._size is None and not controller.adapts:
            return False
        agreed = self.ranks.lightest(controller.choice, most_rows(inputs))
        if agreed.choice != controller.choice:
            controller.start_from(agreed.choice)
            controller.record("budget", inputs)
        return agreed.most_rows > (self._size or math.inf)

    def _keep_to_users_size(self, inputs: Batch) -> bool:
        """Each weighted part will communicate. So only the user, who speaks for all ranks, can ask for parts."""
        controller = self._controller
        asked = option(self._trainer.args, "micro_batch_size")
        if self._size != asked:
            controller.start_from(controller.choice.with_values(micro_batch_size=asked))
            controller.record("refused", inputs)
        if not asked:
            return False
        if self._meets_all_ranks and not Ranks().all_have(len(spans(count_rows(inputs), asked))):
            return False
        return bool(most_rows(inputs) > asked)

    def run_step_once(self, inputs: Batch, step: Step) -> Any:
        """Run the step once. Where weights cannot be used, the backbone inside it runs in parts."""
        with contextlib.ExitStack() as contexts:
            if self.way is Way.BACKBONE and self._may_split_backbone():
                self._backbone_sizes.batch = inputs
                contexts.enter_context(self._backbone.splitting(count_rows(inputs)))
            return step(copied(inputs))  # `compute_loss` pops the labels

    def report(self, *, is_split: bool) -> None:
        """Tell how the last batch was split. The trace gets each change, and the log each text once."""
        why = self._controller.user_code or self.why_not_weighted
        if self.way is Way.BACKBONE and self._backbone.split:
            reason = Phrase(
                "{layers:names} runs in parts and the loss on the whole batch, because {why}",
                layers=list(self._backbone.split),
                why=why,
            )
            self._report("backbone", reason)
        elif is_split and self.way is Way.BACKBONE:
            self._report_whole(why)
        elif is_split:
            known = Phrase("the loss is upstream's own")
            if self.way is Way.DECLARED:
                known = Phrase("micro_batch_weight declares the weights")
            self._report("weights", Phrase("each part has a weighted loss of its own, because {why}", why=known))

    def _report_whole(self, why: str | None) -> None:
        obstacle = (
            self._against_backbone or self._backbone.obstacle or Phrase("there is no backbone of upstream's to split")
        )
        advice = [Phrase("If the loss adds up over samples, {declare}.", declare=DECLARE)]
        level = logging.INFO  # evaluation keeps no activations
        if self._controller.trains:
            level = logging.WARNING
            if option(self._trainer.args, "offload_activations") is not False:
                advice.insert(0, Phrase("Activations are offloaded when memory is nearly full."))
        reason = Phrase("batches run whole, because {why}, and {obstacle}", why=why, obstacle=obstacle)
        self._report("whole", reason, level, advice)

    def _report(self, method: str, reason: Phrase, level: int = logging.INFO, advice: Sequence[Phrase] = ()) -> None:
        controller = self._controller
        finding = Phrase("Micro-batches in {activity}: {reason}.", activity=controller.activity, reason=reason)
        controller.log_once(level, joined([finding, *advice], "sentences"))
        controller.record_splitting(method, reason)

    @property
    def _size(self) -> int | None:
        size: int | None = self._controller.choice.micro_batch_size
        return size

    # The backbone in parts

    def _may_split_backbone(self) -> bool:
        """With no micro-batch size yet, a backbone is split only once it has run out of memory."""
        if self._against_backbone:
            return False
        return bool(self._size) or any(map(provenance.is_backbone, provenance.layers_of(self._trainer)))

    @cached_property
    def _against_backbone(self) -> str | None:
        if is_static(self._trainer.model):
            return tr("the model is compiled with to_static")
        if self._controller.trains and provenance.may_keep_its_graph(self._trainer):
            return KEEPS_ITS_GRAPH.say()
        return None

    def _ranks_split_alike(self, rows: int) -> bool:
        return not self._gathers_weights or self.ranks.all_have(rows)

    # Weighted parts

    @property
    def _trains_with_declared_weights(self) -> bool:
        return self._controller.trains and self.way is Way.DECLARED

    def _in_weighted_parts(self) -> contextlib.AbstractContextManager[None]:
        """Parts may communicate only if every rank has been told to run them."""
        if self._trains_with_declared_weights and self._size == option(self._trainer.args, "micro_batch_size"):
            return contextlib.nullcontext()
        return self.watch.forbidding()

    def _cut(self, inputs: Batch) -> _Cut:
        def idle_pass() -> None:
            with preserved_paddle_random_state(), paddle.no_grad(), self._passes.watching(MeanWatch()):
                self._probe_loss(splitter.take(range(1)))

        with self.ranks.failing_together():
            splitter = Splitter(inputs)
            self.ranks.idle_pass = idle_pass
        return _Cut(splitter, spans(splitter.rows, self._size or splitter.rows))

    def _declared_weights(self, cut: _Cut) -> list[float]:
        weight_of: Call = self._trainer.micro_batch_weight  # type: ignore[attr-defined]
        weights = [float(weight_of(cut.splitter.take(rows), cut.splitter.batch)) for rows in cut.parts]
        for weight in weights:
            if not (math.isfinite(weight) and weight >= 0):
                raise ValueError(
                    tr("micro_batch_weight must return a number that is 0 or more, not {weight}", weight=weight)
                )
        return weights

    @contextlib.contextmanager
    def _probe_pass(self) -> Iterator[None]:
        """Run a forward pass that is not traced and averages no gradient. The levers stay applied."""
        with muted(Role.TRACING), without_synchronising(self._model):
            yield

    def _announced_probe_loss(self, batch: Batch) -> Tensor:
        self.ranks.announce_forward_pass()
        return self._probe_loss(batch)

    def _probe_loss(self, batch: Batch) -> Tensor:
        trainer = self._trainer
        with self._probe_pass(), trainer.autocast_smart_context_manager():
            return _loss_in(trainer.compute_loss(self._model, prepare_inputs(trainer, batch)))


@dataclass
class _RunningPart:
    """The part that `training_step` is running."""

    fillers: int
    weigh: Callable[[Tensor, dict[Site, Mean]], Tensor]
    losses: list[Tensor] = field(default_factory=list)
    denominators: dict[Site, Denominator] = field(default_factory=dict)


class TrainingMicroBatches(MicroBatches):
    """Runs `training_step` once for each part of a batch, with the loss weighted."""

    _part: _RunningPart | None = None

    def run_in_parts(self, inputs: Batch, step: Step, *, may_redo: bool) -> Tensor | None:
        """Return the batch's loss, or None if it turns out, before any part has run, that no weights will do.

        If the batch `may_redo`, its weights are predicted, and `RedoError` is raised if they prove wrong.
        """
        with self._in_weighted_parts():
            if self.way is Way.DECLARED:
                cut = self._cut(inputs)
                shares = self._declared_weights(cut)
                return self._run_parts(cut, step, lambda number, loss, _: scaled(loss, shares[number]), [])
            try:
                cut = self._cut(inputs)
                self._model.train()
                with self.ranks.failing_together():
                    weights = self._weigher.predict(cut.splitter, cut.parts, may_be_wrong=may_redo)
            except UnsplittableError as error:
                self.why_not_weighted = error.args[0]
                return None
            denominators: DenominatorsByPart = []
            loss = self._run_parts(cut, step, weights.apply, denominators)
            with self.ranks.failing_together():
                self._weigher.verify(cut.splitter, weights, denominators[: len(cut.parts)])
            return loss

    def weighted_loss(self, compute_loss: Callable[[], Any]) -> object:
        """Call the trainer's `compute_loss`, and weigh the result if a part is running."""
        part = self._part
        if part is None:
            return compute_loss()
        watch = MeanWatch(part.fillers)
        with self._passes.watching(watch):
            result = compute_loss()
        loss = part.weigh(_loss_in(result), watch.means)
        part.denominators = watch.denominators
        part.losses.append(loss.detach())
        if isinstance(result, tuple | list):
            return (loss, *result[1:])
        return loss

    def _run_parts(self, cut: _Cut, step: Step, weigh: Weigh, denominators: DenominatorsByPart) -> Tensor:
        """Return the sum of the parts' losses, and add what each one's means divided by to `denominators`."""
        count = len(cut.parts)
        idle_parts = [range(1)] * (self.ranks.largest(count) - count)

        def weigh_part(number: int, loss: Tensor, means: dict[Site, Mean]) -> Tensor:
            weighted = weigh(number, loss, means) if number < count else scaled(loss, 0)
            if self.ranks.together:
                # A weight of zero cuts the model off, and the other ranks would wait for its backward pass.
                weighted = weighted + (loss * 0).astype(weighted.dtype)
            return weighted

        losses: list[Tensor] = []
        try:
            for number, rows in enumerate([*cut.parts, *idle_parts]):
                part = self._part = _RunningPart(cut.splitter.fillers(rows), partial(weigh_part, number))
                losses.append(step(cut.splitter.take(rows)))
                denominators.append(part.denominators)
                if number == 0 and not provenance.is_plain(self._trainer, "training_step"):
                    self._check_users_step(part, losses[0])
        finally:
            self._part = None
        return sum(losses[1:], losses[0])

    def _check_users_step(self, part: _RunningPart, returned: object) -> None:
        """Declared weights reach only the loss of `compute_loss`."""
        if not part.losses:
            raise UnsplittableError(tr("training_step does not call compute_loss, where a part gets its weight"))
        if not isinstance(returned, paddle.Tensor):
            return
        found, *weighted = (float(value.sum()) for value in read_together([returned, *part.losses]))
        scales = (1, self._trainer.args.gradient_accumulation_steps)
        expected = (*weighted, sum(weighted), sum(weighted) / len(weighted))
        if all(abs(found * scale - loss) > 1e-4 * abs(loss) for scale in scales for loss in expected):
            self._controller.log_once(
                logging.WARNING,
                tr(
                    "training_step does not return the loss of compute_loss. Whatever it adds to that is not "
                    "weighted, and counts once for each micro-batch: move it into compute_loss."
                ),
            )


class EvaluationMicroBatches(MicroBatches):
    """Runs `prediction_step` once for each part of a batch, and joins the losses and the outputs."""

    _has_checked_outputs = False

    def run_in_parts(self, inputs: Batch, step: Step) -> Outputs:
        cut = self._cut(inputs)
        with self.ranks.failing_together(), self._in_weighted_parts():
            if not self._has_checked_outputs and cut.splitter.rows > 1:
                refuse_unjoinable(partial(self._probe_outputs, step), cut.splitter)
                self._has_checked_outputs = True
            losses, outputs, means = [], [], []
            for rows in cut.parts:
                watch = MeanWatch(cut.splitter.fillers(rows))
                self.ranks.announce_forward_pass()
                with self._passes.watching(watch):
                    loss, *rest = step(cut.splitter.take(rows))
                losses.append(loss)
                outputs.append(rest)
                means.append(watch.means)
            return (self._add_up(cut, losses, means), *join(outputs, cut.splitter, cut.parts))

    def _probe_outputs(self, step: Step, batch: Batch) -> Outputs:
        self.ranks.announce_forward_pass()
        with self._probe_pass(), self._passes.watching(MeanWatch()):  # two rows may have no label
            return list(step(batch)[1:])

    def _add_up(self, cut: _Cut, losses: list[Tensor], means: list[dict[Site, Mean]]) -> object:
        if losses[0] is None:
            return None
        if self.way is Way.DECLARED:
            return sum(map(scaled, losses, self._declared_weights(cut)))
        with contextlib.suppress(RedoError):  # the loss is then probed again, on this batch
            return self._weigher.add_up(cut.splitter, cut.parts, losses, means)
        return self._weigher.add_up(cut.splitter, cut.parts, losses, means)


def _loss_in(result: Any) -> Tensor:
    """`compute_loss` may return the outputs too."""
    loss: Tensor = result[0] if isinstance(result, tuple | list) else result
    return loss


class _BackboneSizes:
    """Halves the micro-batch when a backbone runs out of memory, in the middle of a step that goes on."""

    def __init__(self, controller: LeverController, watch: CommunicationWatch, *, may_shrink: bool) -> None:
        self.batch: Batch = ()
        self._controller = controller
        self._watch = watch
        self._may_shrink = may_shrink

    @property
    def size(self) -> int | None:
        size: int | None = self._controller.choice.micro_batch_size
        return size

    @contextlib.contextmanager
    def attempting(self, rows: int) -> Iterator[None]:
        with self._watch.forbidding(), contextlib.ExitStack() as contexts:
            if self._half_of(rows):
                contexts.enter_context(self._controller.cap.retreating(lambda: True))
            yield

    def shrink(self, error: Exception, rows: int) -> bool:
        half = self._half_of(rows)
        if half is None or self._controller.is_hopeless():
            return False
        self._controller.retreat(self._controller.choice.with_values(micro_batch_size=half), error, self.batch)
        return True

    def _half_of(self, rows: int) -> int | None:
        rows = min(self.size or rows, rows, most_rows(self.batch))
        if rows > 1 and self._may_shrink and self._controller.adapts:
            return math.ceil(rows / 2)
        return None
