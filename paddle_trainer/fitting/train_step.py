"""Runs each training batch as micro-batches, and redoes an optimizer step's batches when an attempt fails."""

import contextlib
import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle

from paddle_trainer.compat.autograd import SavedGradients, gradient_of, is_trained
from paddle_trainer.compat.parallel import clear_sharded_gradients
from paddle_trainer.compat.patching import backward_intercepted
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.fitting import provenance
from paddle_trainer.fitting.changes import Changes
from paddle_trainer.fitting.denominators import Denominator, Mean, MeanWatch, Site
from paddle_trainer.fitting.exchange import Exchange
from paddle_trainer.fitting.replay import Tensors
from paddle_trainer.fitting.route import DECLARE, Route, Way
from paddle_trainer.fitting.sketches import gap, sketch
from paddle_trainer.fitting.splitting import RedoError, Splitter, UnsplittableError, most_rows
from paddle_trainer.fitting.weights import Seen, scaled
from paddle_trainer.layout import Layout
from paddle_trainer.nesting import copied, read_together, tensors_in
from paddle_trainer.protocols import Batch, Call, Layer, Tensor, Trainer

_MOST_CORRECTIONS = 3  # of one batch's weights
_ADVICE = (
    "Lower per_device_train_batch_size and train without micro_batch_size, auto_micro_batch or memory_budget or, to "
    f"accept another gradient, {DECLARE}."
)
Step = Callable[[Batch], Tensor]
Weigh = Callable[[int, Tensor, dict[Site, Mean]], Tensor]  # takes a part's number, its loss and its means


@dataclass
class _Attempt:
    inputs: Batch
    training_step: Step
    loss: Any = 0  # whatever `training_step` returns
    corrections: int = 0
    is_split: bool = False
    changes: Changes | None = None
    gradients: SavedGradients | None = None


class SplitSteps:
    """A failed backward leaves some gradients added and others not. So the batches since the last optimizer step are
    kept, to be run again from cleared gradients. Outside `train` it is not known when that was, so nothing is redone.
    """

    def __init__(self, trainer: Trainer, route: Route, *, in_train: bool) -> None:
        self.route = route
        self.parts = WeightedParts(trainer, route)
        self._trainer = trainer
        self._in_train = in_train
        self._layout = Layout.of_trainer(trainer)
        self._exchange = Exchange(self._layout, route.levers.session, automatic=route.levers.automatic)
        self._window: list[_Attempt] = []
        self._window_step: int | None = None
        self._window_random_state = PaddleRandomState()

    def close(self) -> None:
        self._exchange.close()

    def run(self, model: Layer, inputs: Batch, training_step: Step) -> object:
        if self._window_step is None:
            self._warn_of_packing(inputs)
        if self._window_step != self._trainer.state.global_step or not self._in_train:
            self._open_window()
        self._window.append(_Attempt(inputs, training_step))
        self.route.look()
        with self._exchange.around_batch(model):
            loss = self._run_until_done()
        if self._window[-1].is_split:
            self.route.announce()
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
            self.route.succeeded([batch.inputs for batch in self._window])
        self._window, self._window_step = [], self._trainer.state.global_step
        self._window_random_state = PaddleRandomState()
        self._exchange.has_communicated = False

    @property
    def _may_redo_alone(self) -> bool:
        return self._in_train and not (self.route.agreement.is_on or self._exchange.has_communicated)

    def _run_until_done(self) -> object:
        if self._attempt(self._window[-1]):
            return self._window[-1].loss
        reported = sum(batch.loss for batch in self._window)
        self._rewind()
        while not all(map(self._attempt, self._window)):
            self._rewind()
        return sum(batch.loss for batch in self._window) - reported  # upstream has already added up the earlier ones

    def _attempt(self, batch: _Attempt) -> bool:
        """Returning ends the `except` block, and with it the exception's hold on the activations."""
        route = self.route
        batch.is_split = route.splits(batch.inputs)
        may_fail = self._in_train and (batch.is_split or route.levers.may_change)
        batch.changes = route.changes(batch.inputs) if may_fail else None
        try:
            with batch.changes or contextlib.nullcontext(), route.levers.applied():
                batch.gradients = SavedGradients(self._stepped_elsewhere(batch.changes))
                batch.loss = self._run_split(batch) if batch.is_split else self._run_once(batch)
        except UnsplittableError as error:
            self._correct(error, batch)
            return False
        except Exception as error:
            if not (self._may_redo_alone and route.make_room(error, batch.inputs, was_split=batch.is_split)):
                raise
            return False
        return True

    def _stepped_elsewhere(self, changes: Changes | None) -> list[Tensor]:
        """Parameters whose gradients the trainer's optimizer does not clear, such as a discriminator's."""
        if changes is None:
            return []
        trainer = self._trainer
        cleared = trainer.model.parameters() if self._layout.sharding_stage else trainer.optimizer._parameter_list
        known = set(map(id, tensors_in(cleared)))
        return [tensor for tensor in changes.tensors if id(tensor) not in known and is_trained(tensor)]

    def _correct(self, error: UnsplittableError, batch: _Attempt) -> None:
        """Raises, unless another attempt can do better."""
        route = self.route
        batch.corrections += route.way is not Way.BACKBONE
        is_corrected = isinstance(error, RedoError) and batch.corrections <= _MOST_CORRECTIONS
        may_redo = self._may_redo_alone or (
            self._in_train and route.agreement.is_on and error is route.agreement.agreed_on
        )
        route.agreement.agreed_on = None
        if not (may_redo and (is_corrected or route.way is Way.KNOWN)):
            cause = "The whole batch's loss does not fit in memory, and " if route.way is Way.UNPROVED else ""
            raise UnsplittableError(f"Cannot train in micro-batches. {_sentence(f'{cause}{error}')} {_ADVICE}") from (
                error.__cause__
            )
        if not is_corrected:
            route.against_weights = str(error)

    def _rewind(self) -> None:
        paddle.set_grad_enabled(True)  # a failed backward can leave it off
        for batch in reversed(self._window):
            if batch.changes and batch.gradients:
                batch.changes.undo()
                batch.gradients.restore()
            batch.changes = None
        gc.collect()
        if self._layout.sharding_stage == 3:
            clear_sharded_gradients(self._trainer.model_wrapped)
        else:
            self._trainer.optimizer.clear_grad()
        self._window_random_state.restore()

    def _run_split(self, batch: _Attempt) -> Tensor:
        route = self.route
        if route.way is not Way.BACKBONE:
            try:
                run = self.parts.prepare(batch.inputs, may_redo=self._in_train)
            except UnsplittableError as error:
                if route.way is not Way.KNOWN:
                    raise
                route.against_weights = str(error)
            else:
                return run(batch.training_step)
        with route.splitting_backbone(batch.inputs, may_redo=self._may_redo_alone):
            return self._run_once(batch)

    def _run_once(self, batch: _Attempt) -> Tensor:
        trainer = self._trainer
        is_own = not (provenance.is_plain(trainer, "training_step") or self.route.way is Way.DECLARED)
        reads_gradients = is_own and batch is self._window[-1]
        with self._exchange.meeting_after_each_backward() if reads_gradients else contextlib.nullcontext():
            return batch.training_step(copied(batch.inputs))  # `compute_loss` pops the labels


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
        self._has_checked: set[Way] = set()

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
            if route.way not in self._has_checked:
                route.refuse_state(splitter)
            weights = weigher.predict(splitter, parts, may_be_wrong=may_redo)
        self._has_checked.add(route.way)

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
            with route.hooks_only_observing():
                for index, rows in enumerate([*parts, *[range(1)] * idle]):
                    part = self._part = _Part(splitter.fillers(rows), partial(weigh_part, index))
                    losses.append((self._checking(part, step) if index == 0 else step)(splitter.take(rows)))
                    seen.append(part.denominators)
        finally:
            self._part = None
        return sum(losses[1:], losses[0]), seen[: len(parts)]

    def _checking(self, part: _Part, step: Step) -> Step:
        """Weights are right only for a step that takes the gradient of `compute_loss`, and does no more with it."""
        if provenance.is_plain(self._trainer, "training_step"):
            return step
        is_declared = self._route.way is Way.DECLARED

        def checked(batch: Batch) -> Tensor:
            with contextlib.nullcontext() if is_declared else _refusing_edits(self._trainer.model):
                returned = step(batch)
            if not part.losses:
                raise UnsplittableError("training_step does not call compute_loss, where a part gets its weight")
            if self._adds_to_the_loss(part, returned):
                if not is_declared:
                    raise UnsplittableError("training_step adds to the loss of compute_loss")
                self._route.levers.say(
                    logging.WARNING,
                    "training_step does not return the loss of compute_loss. Whatever it adds to that is not weighted, "
                    "and counts once for each micro-batch: move it into compute_loss.",
                )
            return returned

        return checked

    def _adds_to_the_loss(self, part: _Part, returned: object) -> bool:
        if not isinstance(returned, paddle.Tensor):
            return False
        found, *expected = (float(value.sum()) for value in read_together([returned, *part.losses]))
        scales = (1, self._trainer.args.gradient_accumulation_steps)
        candidates = (*expected, sum(expected), sum(expected) / len(expected))
        return all(abs(found * scale - loss) > 1e-4 * abs(loss) for scale in scales for loss in candidates)


@contextlib.contextmanager
def _refusing_edits(model: Layer) -> Iterator[None]:
    """The gradients must be, at the start and at the end, what they are before and after the one backward pass."""
    seen = [_gradient_sketches(model)]

    def backward(run: Call, *args: object) -> None:
        seen.append(_gradient_sketches(model))
        run(*args)
        seen.append(_gradient_sketches(model))

    with backward_intercepted(backward):
        yield
    seen.append(_gradient_sketches(model))
    if len(seen) != 4 or float(gap(*seen[:2]) + gap(*seen[2:])) > 0:
        raise UnsplittableError("training_step runs backward more than once, or edits the gradients")


def _gradient_sketches(model: Layer) -> Tensors:
    gradients = map(gradient_of, model.parameters())
    return [sketch(each).sum().reshape([1]) for each in gradients if each is not None and each.is_dense()]
