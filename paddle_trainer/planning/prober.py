"""Runs a trainer's probes, each kind once, and keeps what they have shown. It leaves the trainer as it was."""

import contextlib
import copy
import gc
import math
import zlib
from collections.abc import Iterator
from functools import cached_property, partial, reduce
from typing import NamedTuple

import paddle

from paddle_trainer.compat.checkpointing import recompute_set, uses_recompute
from paddle_trainer.compat.communication import has_synchronised_layer
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_random_state
from paddle_trainer.language import Phrase, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.known_code.provenance import layers_of
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, ProbeTooLargeError, in_brief
from paddle_trainer.planning.deepening import deepened
from paddle_trainer.planning.depth import BlockList, ProbedBlock
from paddle_trainer.planning.dry_run import ProbeStep, before_first_batch, dry_run, wrapped_for_training
from paddle_trainer.planning.evaluation import (
    EvaluationForecast,
    EvaluationRise,
    forecast_evaluation,
    levers_in_evaluation,
)
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.forecast import PassForecast
from paddle_trainer.planning.lockstep import Lockstep
from paddle_trainer.planning.probes import Run, fit_choice, probe_kind, probe_shapes
from paddle_trainer.planning.rows import samples_of, training_samples
from paddle_trainer.planning.samples import Samples
from paddle_trainer.protocols import Batch, Tensor, UpstreamTrainer


class _PassKind(NamedTuple):
    """Passes of one kind run the same operators, and differ only in their sizes."""

    choice: Choice  # as `probe_kind` gives it
    switches_recompute: bool  # upstream's, to the setting that the trainer does not have
    blocks: tuple[ProbedBlock, ...] = ()  # if probes run only these

    @property
    def as_probed(self) -> "_PassKind":
        """What a probe sees of it. So most values of `recompute_layers` share their probes."""
        if not self.blocks:
            return self
        left_out = sum(block.copies - 1 for block in self.blocks if block.is_recomputed)
        choice = self.choice.with_values(recompute_layers=self.choice.recompute_layers - left_out)
        blocks = tuple(block._replace(place=0, copies=1) for block in self.blocks)
        return _PassKind(choice, self.switches_recompute, blocks)

    def describe(self) -> str:
        names = list(self.choice)
        if self.switches_recompute:
            names.append(tr("the other setting of recompute"))
        if not names:
            return tr("the plain pass")
        return reduce(lambda levers, lever: tr("{levers} with {lever}", levers=levers, lever=lever), names)


class ProbeRound:
    """What the probes of one occasion share. Setting a dry run up is slow, so that waits for the first of them."""

    def __init__(
        self, trainer: UpstreamTrainer, lockstep: Lockstep, stack: contextlib.ExitStack, *, in_train: bool
    ) -> None:
        self.lockstep = lockstep
        self.set_aside: list[Tensor] = []  # the parameters that aliases have replaced
        self._trainer = trainer
        self._stack = stack
        self._in_train = in_train

    @cached_property
    def step(self) -> ProbeStep:
        gc.collect()
        if self._in_train:
            self._stack.enter_context(before_first_batch(self._trainer))
        else:
            self._stack.enter_context(dry_run(self._trainer))
            self.set_aside = self._stack.enter_context(wrapped_for_training(self._trainer, self.lockstep))
        return ProbeStep(self._trainer, self.lockstep)


class Prober:
    """Probes each kind of pass when it is first asked for. Where probes communicate, every rank must ask.

    Inside `train` it probes the trainer itself. Otherwise it probes a copy.
    """

    samples: Samples

    def __init__(self, trainer: UpstreamTrainer, *, in_train: bool) -> None:
        self.notes: list[str] = []  # for the user, on what was left out
        self.uses_recompute = uses_recompute(trainer.model)
        self._trainer = trainer
        self._in_train = in_train
        self._layout = Layout.of_trainer(trainer)
        self._communicates = self._layout.communicates_in_passes or has_synchronised_layer(layers_of(trainer))
        self._round: ProbeRound | None = None
        self._blocks: BlockList | None = None  # if probes may leave some out
        self._kinds: dict[tuple[Choice, bool], _PassKind] = {}
        self._passes: dict[_PassKind, PassForecast] = {}  # by `as_probed`, as the failures are
        self._failures: dict[_PassKind, PlanningError] = {}
        self._deepened: dict[_PassKind, PassForecast] = {}
        self._evaluations: dict[Choice, list[EvaluationForecast]] = {}  # by `probe_kind`

    @contextlib.contextmanager
    def probing(self) -> Iterator[ProbeRound]:
        """Let all probes inside share one dry run, and one guard of the other ranks."""
        if self._round:
            yield self._round
            return
        lockstep = Lockstep(is_needed=self._communicates)
        with muted(Role.TRACING), lockstep.watching(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_round", None)
            self._round = ProbeRound(self._trainer, lockstep, stack, in_train=self._in_train)
            yield self._round
        self._communicates = lockstep.is_needed  # as a loss does that gathers its metrics

    def read_samples(self, first_batch: Batch | None) -> None:
        """Take the probes' samples from this batch, or else from the data. Call it before the first probe."""
        with self.probing() as probes:
            if first_batch is None:
                with preserved_random_state():
                    self.samples, notes = training_samples(self._trainer)
                self.notes += notes
            else:
                self.samples = samples_of(first_batch)
            self.samples.probe_up_to(probes.lockstep.ranks.smallest(self.samples.longest_probe))

    def find_like_blocks(self) -> None:
        """Let the probes leave out blocks that are like others.

        The user's code might notice. So this is for a budget's probes, which run only where there is none.
        """
        blocks = BlockList.of(self._trainer.model)
        if blocks is None or self._layout.sharding_stage >= 2:  # whose wrappers wait for every block
            return
        with self.probing() as probes:
            try:
                probed = blocks.compare(probes.step, self.samples)
            except Exception as error:  # if that is not for want of blocks, the first probe will raise it again
                if is_device_error(error):
                    raise
                logger.debug("Probes run all blocks", exc_info=error)
                probed = []
            places = zlib.crc32(repr([block.place for block in probed]).encode())
            if probes.lockstep.ranks.all_have(places) and probed:
                self._blocks = blocks

    def training_pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        """Forecast forward and backward under a choice, or raise `PlanningError`."""
        kind = self._kind_of(choice, switches_recompute=switches_recompute)
        if kind not in self._deepened and kind.as_probed not in self._passes.keys() | self._failures.keys():
            with self.probing() as probes:
                self._probe(kind, probes.step)
        return self.known_pass(choice, switches_recompute=switches_recompute)

    def known_pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        """Do the same with no new probe."""
        kind = self._kind_of(choice, switches_recompute=switches_recompute)
        if kind not in self._deepened and kind.as_probed in self._passes:
            self._deepened[kind] = deepened(self._passes[kind.as_probed], [block.copies for block in kind.blocks])
        if kind in self._deepened:
            return self._deepened[kind].under(choice)
        failure = self._failures.get(kind.as_probed) or PlanningError(_no_forecast(kind, tr("it was not probed")))
        raise type(failure)(*failure.args)  # a new one, since a traceback would keep its frames' tensors

    def evaluation_rises(self, choice: Choice) -> list[EvaluationRise]:
        """Forecast what evaluating each data set adds to the memory, or raise `PlanningError`."""
        kind = probe_kind(levers_in_evaluation(self._trainer, choice))
        if kind not in self._evaluations:
            with failures_as(PlanningError, Phrase("{cause}")), self.probing() as probes:
                self._evaluations[kind] = forecast_evaluation(self._trainer, probes.step, kind)
        return [forecast.rise(choice) for forecast in self._evaluations[kind]]

    def failures(self) -> list[str]:
        """Say why some kinds of pass have no forecast."""
        return list(dict.fromkeys(map(str, self._failures.values())))

    def _kind_of(self, choice: Choice, *, switches_recompute: bool) -> _PassKind:
        key = choice, switches_recompute
        if key not in self._kinds:
            blocks = self._blocks.to_probe(choice.recompute_layers) if self._blocks else []
            self._kinds[key] = _PassKind(probe_kind(choice), switches_recompute, tuple(blocks))
        return self._kinds[key]

    def _probe(self, kind: _PassKind, step: ProbeStep) -> None:
        is_first = not (self._passes or self._failures)
        samples = self.samples
        if self._passes:  # what the first success learns of the samples holds for all, and a later probe's does not
            samples = copy.copy(samples)
        paddle.set_grad_enabled(True)  # a failed backward can leave it off
        try:
            self._passes[kind.as_probed] = self._fit(kind, step, samples)
        except Exception as error:  # a model can fail in any way
            if is_out_of_memory(error):
                self._failures[kind.as_probed] = _too_large(kind, samples, error)
                return
            if is_first or is_device_error(error):  # the first is the user's own pass, and its errors are theirs to see
                raise
            reason = error.args[0] if isinstance(error, PlanningError) else in_brief(error)
            self.notes.append(_no_forecast(kind, reason))
            logger.debug(self.notes[-1], exc_info=error)
            self._failures[kind.as_probed] = PlanningError(self.notes[-1])

    def _fit(self, kind: _PassKind, step: ProbeStep, samples: Samples) -> PassForecast:
        model = self._trainer.model
        keeps_gradients = self._trainer.args.gradient_accumulation_steps > 1 or self._layout.sharding_stage > 0
        run: Run = step
        with contextlib.ExitStack() as contexts:
            if self._blocks:
                contexts.enter_context(self._blocks.holding_only(kind.blocks))
                run = partial(self._blocks.run_with_marks, step)
            if kind.switches_recompute:
                contexts.enter_context(recompute_set(model, not self.uses_recompute))
            return fit_choice(kind.as_probed.choice, model, run, samples, keeps_gradients=keeps_gradients)


def _no_forecast(kind: _PassKind, reason: str) -> str:
    return tr("No forecast for {kind}: {reason}.", kind=kind.describe(), reason=reason)


def _too_large(kind: _PassKind, samples: Samples, error: Exception) -> ProbeTooLargeError:
    shape, cause = str(max(probe_shapes(samples), key=math.prod)), in_brief(error)
    message = tr("A probe of at most {shape} ran out of memory ({cause}).", shape=shape, cause=cause)
    if kind.choice or kind.switches_recompute:
        message = tr(
            "A probe of at most {shape}, for {kind}, ran out of memory ({cause}).",
            shape=shape,
            kind=kind.describe(),
            cause=cause,
        )
    return ProbeTooLargeError(message)
