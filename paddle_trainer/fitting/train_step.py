"""Runs each training batch as micro-batches, and redoes it when an attempt fails and none of the user's code ran."""

import contextlib
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle

from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.parallel import clear_sharded_gradients
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.fitting.exchange import Exchange
from paddle_trainer.fitting.route import DECLARE, Route, Way
from paddle_trainer.layout import Layout
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.origins import is_foreign
from paddle_trainer.levers.micro_batch.denominators import Denominator, Mean, MeanWatch, Site
from paddle_trainer.levers.micro_batch.splitting import (
    CommunicationError,
    RedoError,
    Splitter,
    UnsplittableError,
    most_rows,
)
from paddle_trainer.levers.micro_batch.weights import Seen, scaled
from paddle_trainer.nesting import copied, read_together
from paddle_trainer.protocols import Batch, Call, Layer, Tensor, Trainer

_MOST_CORRECTIONS = 3  # of one batch's weights
_BETWEEN_BATCHES = ("on_substep_end", "on_load_data_end")  # a redone window would lose what a callback did there
_ADVICE = f"Set offload_activations=True in place of micro_batch_size or, if the loss adds up over samples, {DECLARE}."
Step = Callable[[Batch], Tensor]
Weigh = Callable[[int, Tensor, dict[Site, Mean]], Tensor]  # takes a part's number, its loss and its means


@dataclass
class _Attempt:
    inputs: Batch
    training_step: Step
    random_state: PaddleRandomState = field(default_factory=PaddleRandomState)  # before it first ran
    loss: Any = 0  # whatever `training_step` returns
    corrections: int = 0
    is_split: bool = False
    has_begun_backward: bool = False


class SplitSteps:
    """A failed backward leaves some gradients added and others not. So the batches since the last optimizer step, the
    window, are kept to be run again from cleared gradients. That needs code that is all Paddle's or upstream's, and
    `train` to tell where the window began.
    """

    def __init__(self, trainer: Trainer, route: Route, *, in_train: bool) -> None:
        self.route = route
        self.parts = WeightedParts(trainer, route)
        self._trainer = trainer
        self._in_train = in_train
        self._layout = Layout.of_trainer(trainer)
        self._exchange = Exchange(self._layout, route.levers.session, route.independence, automatic=route.levers.adapts)
        self._window: list[_Attempt] = []
        self._window_step: int | None = None
        self._is_repeatable = False  # the window

    def close(self) -> None:
        self._exchange.close()

    def run(self, model: Layer, inputs: Batch, training_step: Step) -> object:
        if self._window_step is None:
            self._warn_of_packing(inputs)
        if self._window_step != self._trainer.state.global_step or not self._in_train:
            self._open_window()
        events = ("on_compute_loss", *(_BETWEEN_BATCHES if self._window else ()))
        is_cleared_by_user = is_foreign(getattr(self._trainer.optimizer, "clear_grad", None))
        if self.route.levers.unknown_code or is_cleared_by_user or provenance.has_listener(self._trainer, *events):
            self._is_repeatable = False
        self._window.append(batch := _Attempt(inputs, training_step))
        with self._exchange.around_batch(model):
            loss = self._run_until_done(batch)
        self.route.announce(is_split=batch.is_split)
        return loss

    def _warn_of_packing(self, inputs: object) -> None:
        rows, size, asked = most_rows(inputs), self.route.levers.size, self._trainer.args.per_device_train_batch_size
        if rows <= (size or 1) < asked:
            self.route.levers.say(
                logging.WARNING,
                f"Micro-batches save nothing here. They split a batch by rows, and the collator packs {asked} samples "
                f"into {rows}. Lower per_device_train_batch_size instead, or pack into shorter rows.",
            )

    def _open_window(self) -> None:
        if self._window:
            self.route.levers.succeeded([batch.inputs for batch in self._window])
        self._window, self._window_step = [], self._trainer.state.global_step
        self._is_repeatable, self._exchange.has_averaged = self._in_train, False

    def _may_redo_alone(self, batch: _Attempt) -> bool:
        """Until backward begins no gradient has changed, so the batch can run again by itself.

        Declared weights ask for the user's forward to be run in parts, and so allow that.
        """
        if self.route.agreement.is_on or self.route.independence.is_lost or self._exchange.has_averaged:
            return False
        is_declared = self.route.way is Way.DECLARED and provenance.is_plain(self._trainer, "training_step")
        may_run_again = is_declared or not self.route.levers.unknown_code
        return self._is_repeatable or (may_run_again and not batch.has_begun_backward)

    def _run_until_done(self, batch: _Attempt) -> object:
        while not self._attempt(batch):
            if batch.has_begun_backward or self.route.agreement.is_on:
                return self._redo_window()
            gc.collect()
            batch.random_state.restore()
        return batch.loss

    def _redo_window(self) -> object:
        reported = sum(batch.loss for batch in self._window)
        self._rewind()
        while not all(map(self._attempt, self._window)):
            self._rewind()
        return sum(batch.loss for batch in self._window) - reported  # upstream has already added up the earlier ones

    def _attempt(self, batch: _Attempt) -> bool:
        """Returning ends the `except` block, and with it the exception's hold on the activations."""
        route = self.route
        batch.is_split, batch.has_begun_backward = route.splits(batch.inputs), False

        has_lighter_choice = self._may_redo_alone(batch) and route.lighter(batch.inputs) is not None

        def can_retreat() -> bool:
            return has_lighter_choice and self._may_redo_alone(batch)

        def backward(run: Call, *args: object) -> object:
            batch.has_begun_backward = True
            return run(*args)

        runs_whole = batch.is_split and route.way is Way.BACKBONE
        try:
            with (
                route.levers.applied(can_retreat, can_redo_any=self._is_repeatable, runs_whole=runs_whole),
                BACKWARD.subscribed(backward, outermost=True),
            ):
                batch.loss = self._run(batch)
        except UnsplittableError as error:
            self._correct(error, batch)
            return False
        except Exception as error:
            if not (self._may_redo_alone(batch) and route.make_room(error, batch.inputs)):
                raise
            return False
        return True

    def _correct(self, error: UnsplittableError, batch: _Attempt) -> None:
        """Raises, unless another attempt can do better."""
        route = self.route
        if isinstance(error, CommunicationError) and self._may_redo_alone(batch):
            route.independence.is_lost = True
            return
        batch.corrections += 1
        is_agreed = self._is_repeatable and route.agreement.is_on and error is route.agreement.agreed_on
        route.agreement.agreed_on = None
        if not (route.way is Way.KNOWN and (is_agreed or self._may_redo_alone(batch))):
            message = f"Cannot train in micro-batches. {_sentence(str(error))} {_ADVICE}"
            raise UnsplittableError(message) from error.__cause__
        if not isinstance(error, RedoError) or batch.corrections > _MOST_CORRECTIONS:
            route.against_weights = str(error)

    def _rewind(self) -> None:
        gc.collect()
        clear_gradients(self._trainer)
        self._window[0].random_state.restore()

    def _run(self, batch: _Attempt) -> Tensor:
        route = self.route
        if batch.is_split and route.way is not Way.BACKBONE:
            try:
                with route.in_weighted_parts():
                    run = self.parts.prepare(batch.inputs, may_redo=self._is_repeatable)
            except UnsplittableError as error:
                if route.way is not Way.KNOWN:
                    raise
                route.against_weights = str(error)
            else:
                with route.in_weighted_parts():
                    return run(batch.training_step)
        with route.splitting_backbone(batch.inputs) if route.way is Way.BACKBONE else contextlib.nullcontext():
            return self._run_once(batch)

    def _run_once(self, batch: _Attempt) -> Tensor:
        is_own = not (provenance.is_plain(self._trainer, "training_step") or self.route.way is Way.DECLARED)
        with self._exchange.meeting_after_each_backward() if is_own else contextlib.nullcontext():
            return batch.training_step(copied(batch.inputs))  # `compute_loss` pops the labels


def clear_gradients(trainer: Trainer) -> None:
    if Layout.of_trainer(trainer).sharding_stage == 3:
        clear_sharded_gradients(trainer.model_wrapped)
    else:
        trainer.optimizer.clear_grad()


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:].rstrip('.')}."


@dataclass
class _Part:
    """The one that `training_step` is running."""

    fillers: int
    weigh: Callable[[Tensor, dict[Site, Mean]], Tensor]
    losses: list[Tensor] = field(default_factory=list)
    denominators: dict[Site, Denominator] = field(default_factory=dict)


class WeightedParts:
    """Runs `training_step` once for each part of a batch, with the loss weighted."""

    def __init__(self, trainer: Trainer, route: Route) -> None:
        self._trainer = trainer
        self._route = route
        self._part: _Part | None = None

    def weighted_loss(self, compute_loss: Call) -> object:
        if (part := self._part) is None:
            return compute_loss()
        watch = MeanWatch(part.fillers)
        with self._route.passes.watching(watch):
            result = compute_loss()
        has_outputs = isinstance(result, tuple | list)
        loss = part.weigh(result[0] if has_outputs else result, watch.means)
        part.denominators = watch.denominators
        part.losses.append(loss.detach())
        return (loss, *result[1:]) if has_outputs else loss

    def prepare(self, inputs: Batch, *, may_redo: bool) -> Callable[[Step], Tensor]:
        """Finds the weights, and gives what runs the batch. If it raises `UnsplittableError`, nothing has changed."""
        route = self._route
        parts = route.levers.parts(inputs)
        splitter = route.splitter(inputs)
        if route.way is Way.DECLARED:
            shares = route.declared_weights(splitter, parts)
            return lambda step: self._run(step, splitter, parts, lambda n, loss, _: scaled(loss, shares[n]))[0]
        weigher = route.weigher
        route.passes.model.train()
        with route.agreement.deciding():
            weights = weigher.predict(splitter, parts, may_be_wrong=may_redo)

        def run(step: Step) -> Tensor:
            loss, seen = self._run(step, splitter, parts, weights.apply)
            with route.agreement.deciding():
                weigher.verify(splitter, weights, seen)
            return loss

        return run

    def _run(self, step: Step, splitter: Splitter, parts: list[range], weigh: Weigh) -> tuple[Tensor, Seen]:
        route, losses, seen = self._route, [], []
        idle = route.agreement.most(len(parts))[0] - len(parts)

        def weigh_part(index: int, loss: Tensor, means: dict[Site, Mean]) -> Tensor:
            weighted = weigh(index, loss, means) if index < len(parts) else scaled(loss, 0)
            # A weight of zero cuts the model off, and the other ranks would wait for its backward pass.
            return weighted + (loss * 0).astype(weighted.dtype) if route.agreement.is_on else weighted

        try:
            for index, rows in enumerate([*parts, *[range(1)] * idle]):
                part = self._part = _Part(splitter.fillers(rows), partial(weigh_part, index))
                losses.append(step(splitter.take(rows)))
                seen.append(part.denominators)
                if index == 0 and not provenance.is_plain(self._trainer, "training_step"):
                    self._check_own_step(part, losses[0])
        finally:
            self._part = None
        return sum(losses[1:], losses[0]), seen[: len(parts)]

    def _check_own_step(self, part: _Part, returned: object) -> None:
        """Declared weights reach only the loss of `compute_loss`."""
        if not part.losses:
            raise UnsplittableError("training_step does not call compute_loss, where a part gets its weight")
        if self._adds_to_the_loss(part, returned):
            self._route.levers.say(
                logging.WARNING,
                "training_step does not return the loss of compute_loss. Whatever it adds to that is not weighted, "
                "and counts once for each micro-batch: move it into compute_loss.",
            )

    def _adds_to_the_loss(self, part: _Part, returned: object) -> bool:
        if not isinstance(returned, paddle.Tensor):
            return False
        found, *expected = (float(value.sum()) for value in read_together([returned, *part.losses]))
        scales = (1, self._trainer.args.gradient_accumulation_steps)
        candidates = (*expected, sum(expected), sum(expected) / len(expected))
        return all(abs(found * scale - loss) > 1e-4 * abs(loss) for scale in scales for loss in candidates)
