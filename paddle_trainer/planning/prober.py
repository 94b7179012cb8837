"""Runs a trainer's probes, each kind once, and keeps what they have shown. It leaves the trainer as it was."""

import contextlib
import copy
import gc
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import paddle

from paddle_trainer.compat.checkpointing import recompute_set, uses_recompute
from paddle_trainer.compat.communication import has_synchronised_layer
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_random_state
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.known_code.provenance import layers_of
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, ProbeTooLargeError, in_brief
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
from paddle_trainer.planning.probes import fit_choice, probe_kind, probe_shapes
from paddle_trainer.planning.rows import samples_of, training_samples
from paddle_trainer.planning.samples import Samples
from paddle_trainer.protocols import Batch, Tensor, UpstreamTrainer


class _PassKind(NamedTuple):
    """Passes of one kind run the same operators, and differ only in their sizes."""

    choice: Choice  # as `probe_kind` gives it
    switches_recompute: bool  # upstream's, to the setting that the trainer does not have

    def __str__(self) -> str:
        names = list(self.choice)
        if self.switches_recompute:
            names.append("the other setting of recompute")
        return " with ".join(names) or "the plain pass"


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
        self._passes: dict[_PassKind, PassForecast] = {}
        self._failures: dict[_PassKind, PlanningError] = {}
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

    def training_pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        """Forecast forward and backward under a choice, or raise `PlanningError`."""
        kind = _PassKind(probe_kind(choice), switches_recompute)
        if kind not in self._passes and kind not in self._failures:
            with self.probing() as probes:
                self._probe(kind, probes.step)
        return self.known_pass(choice, switches_recompute=switches_recompute)

    def known_pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        """Do the same with no new probe."""
        kind = _PassKind(probe_kind(choice), switches_recompute)
        if kind in self._passes:
            return self._passes[kind].under(choice)
        failure = self._failures.get(kind, PlanningError(f"No forecast for {kind}: it was not probed."))
        raise type(failure)(*failure.args)  # a new one, since a traceback would keep its frames' tensors

    def evaluation_rises(self, choice: Choice) -> list[EvaluationRise]:
        """Forecast what evaluating each data set adds to the memory, or raise `PlanningError`."""
        kind = probe_kind(levers_in_evaluation(self._trainer, choice))
        if kind not in self._evaluations:
            with failures_as(PlanningError, "{}"), self.probing() as probes:
                self._evaluations[kind] = forecast_evaluation(self._trainer, probes.step, kind)
        return [forecast.rise(choice) for forecast in self._evaluations[kind]]

    def failures(self) -> list[str]:
        """Say why some kinds of pass have no forecast."""
        return list(dict.fromkeys(map(str, self._failures.values())))

    def _probe(self, kind: _PassKind, step: ProbeStep) -> None:
        is_first = not (self._passes or self._failures)
        samples = self.samples
        if self._passes:  # what the first success learns of the samples holds for all, and a later probe's does not
            samples = copy.copy(samples)
        paddle.set_grad_enabled(True)  # a failed backward can leave it off
        try:
            self._passes[kind] = self._fit(kind, step, samples)
        except Exception as error:  # a model can fail in any way
            if is_out_of_memory(error):
                self._failures[kind] = _too_large(kind, samples, error)
                return
            if is_first or is_device_error(error):  # the first is the user's own pass, and its errors are theirs to see
                raise
            logger.debug("No forecast for %s", kind, exc_info=error)
            reason = str(error) if isinstance(error, PlanningError) else in_brief(error)
            self.notes.append(f"No forecast for {kind}: {reason}.")
            self._failures[kind] = PlanningError(self.notes[-1])

    def _fit(self, kind: _PassKind, step: ProbeStep, samples: Samples) -> PassForecast:
        model = self._trainer.model
        keeps_gradients = self._trainer.args.gradient_accumulation_steps > 1 or self._layout.sharding_stage > 0
        with contextlib.ExitStack() as contexts:
            if kind.switches_recompute:
                contexts.enter_context(recompute_set(model, not self.uses_recompute))
            return fit_choice(kind.choice, model, step, samples, keeps_gradients=keeps_gradients)


def _too_large(kind: _PassKind, samples: Samples, error: Exception) -> ProbeTooLargeError:
    probe = f"A probe of at most {max(probe_shapes(samples), key=math.prod)}"
    if kind.choice or kind.switches_recompute:
        probe += f", for {kind},"
    return ProbeTooLargeError(f"{probe} ran out of memory ({in_brief(error)}).")
