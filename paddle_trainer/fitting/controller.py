"""Applies a choice of levers to each pass, moves to a lighter one after an OOM, and tells the log and the trace.

Each move is taken back later, in case one long batch was the cause.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import paddle

from paddle_trainer.analysis.wording import Message, say_to_this_program
from paddle_trainer.arguments import adapting_setting, option
from paddle_trainer.capture.recorder import existing_recorder
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.state_offload import StateOffload
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever, Target
from paddle_trainer.levers.choice import OFFLOAD_STATE, Choice
from paddle_trainer.levers.chunked_loss.head import can_chunk
from paddle_trainer.levers.device_errors import caching_after_device_error
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.splitting import count_rows, most_rows, row_length, row_width
from paddle_trainer.levers.offload.cap import Cap, Ceiling
from paddle_trainer.levers.pricing import StepMemory, Workload
from paddle_trainer.levers.workloads import workload_of
from paddle_trainer.log import logger
from paddle_trainer.protocols import Batch, PaddleLayer, UpstreamTrainer
from paddle_trainer.refusals import as_refusal
from paddle_trainer.session.session import Session
from paddle_trainer.spelling import spelled
from paddle_trainer.trace.records import MicroBatch, Offload, Splitting
from paddle_trainer.trace.stored_words import in_english

_NARROW = 0.75  # of the width of the rows that did not fit
_STEPS_AT_FULL_WIDTH = 100


class Promise(NamedTuple):
    """A forecast's word that, under this choice, so many bytes of tensors fit."""

    choice: Choice
    bytes: int


class LeverController:
    """Holds the `Choice` of one run of training, or of evaluation. `ceiling` measures what passes must stay under."""

    def __init__(
        self,
        trainer: UpstreamTrainer,
        session: Session,
        choice: Choice,
        ceiling: Callable[[], Ceiling],
        state: StateOffload,
        *,
        trains: bool,
    ) -> None:
        self.session = session
        self.trains = trains
        self.needs_logits = False  # as evaluation does, unless only the loss is wanted
        self.user_code: str | None = None  # names what keeps a step from being run again
        self.promise = Promise(choice, 0)
        self.refusal: Callable[[], str | None] = lambda: None  # a budget's, if memory should run out now
        self._trainer = trainer
        self._ceiling = ceiling
        self._state = state
        self._cap: Cap | None = None
        self._workloads: dict[str | None, Workload] = {}  # by the user's code that had been found
        self._refused: dict[str, str] = {}  # the settings that turned out not to work, each with why
        self._has_offloaded = False
        self._recorded_splitting: tuple[object, str] | None = None  # the last method, after the run that it was in
        self._logged: set[str] = set()
        self.start_from(choice)

    def start_from(self, choice: Choice) -> None:
        self.start = choice
        self.choice = choice
        self._earlier: list[Choice] = []  # each of these ran out of memory
        self._backoff = Backoff()
        self._drop_refused()

    def close(self) -> None:
        """Let go of the memory limit and of the model's description. The next batch measures both anew."""
        cap, self._cap = self._cap, None
        self._workloads.clear()
        if cap:
            cap.close()

    @property
    def adapts(self) -> bool:
        """Whether levers may be chosen for the user."""
        return adapting_setting(self._trainer.args) is not None

    @property
    def activity(self) -> str:
        return tr("training") if self.trains else tr("evaluation")

    @property
    def cap(self) -> Cap:
        if self._cap is None:
            trainer = self._trainer
            self._cap = Cap(
                trainer.model,
                self._ceiling(),
                folder=Path(trainer.args.output_dir),
                program_state=vars(trainer).values(),
                offload_state=self._state.move_out,
            )
        return self._cap

    def find_user_code(self, model: PaddleLayer, *, has_gradient_hooks: bool = False) -> None:
        """Find the user's own code on the trainer. It can be added between batches, and then ends some levers."""
        method = "training_step" if self.trains else "prediction_step"
        self.user_code = provenance.unknown_code(self._trainer, method, model)
        if has_gradient_hooks and not self.user_code:
            self.user_code = tr("a parameter has a hook on its gradient")
        if self.user_code:
            for lever in self.choice.levers():
                if lever.needs_known_code and self._may_change(lever):
                    self._refuse(lever, tr("Now {obstacle}.", obstacle=self.user_code))

    # Applying the choice

    @contextlib.contextmanager
    def applied(
        self, can_retreat: Callable[[], bool] = lambda: False, *, can_redo_any: bool = False, runs_whole: bool = False
    ) -> Iterator[None]:
        """Apply the levers to the forward and backward passes inside, and hold those under the memory limit.

        The caller `can_retreat` while it would redo the work under a lighter choice, and `can_redo_any` if that holds
        wherever memory runs out. A batch that `runs_whole` was meant to be split, and may not be.
        """
        has_lighter_choice = self.adapts and can_retreat()
        choice = self._choice_to_apply(is_last_chance=(self.adapts or runs_whole) and not has_lighter_choice)
        offloads = bool(choice.offload_activations)
        # A device says when it is full, but not when a budget is. Nor does a host, whose kernel kills the process.
        device_tells = option(self._trainer.args, "memory_budget") is None and not current_device().is_cpu
        needs_cap = self.adapts and not (device_tells and has_lighter_choice and can_redo_any)
        target = self._target(can_retreat)
        had_gradients = paddle.is_grad_enabled()
        try:
            with contextlib.ExitStack() as contexts:
                if needs_cap and not offloads:  # if it does, that lever holds the cap
                    contexts.enter_context(self._capped(can_retreat, offloads=False))
                for lever in reversed(choice.levers()):
                    contexts.enter_context(lever.applied(choice[lever.setting], target))
                contexts.enter_context(caching_after_device_error())
                yield
        except Exception as error:
            paddle.set_grad_enabled(had_gradients)  # a failed backward leaves it off
            if (needs_cap or offloads) and is_out_of_memory(error) and not can_retreat():
                self._explain_failure(error, offloads=offloads)
            raise

    def _choice_to_apply(self, *, is_last_chance: bool) -> Choice:
        values = {}
        for lever in filter(self._has_effect, LEVERS):
            values[lever.setting] = self.choice.get(lever.setting)
            if is_last_chance and lever.is_last_resort and self._may_change(lever):
                values[lever.setting] = True
        return Choice(**values)

    def _target(self, can_retreat: Callable[[], bool] = lambda: False) -> Target:
        return Target(
            model=self._trainer.model,
            trainer=self._trainer,
            user_code=self.user_code,
            has_room_for=lambda size: self.cap.has_room_for(size),  # noqa: PLW0108  the cap is made when first needed
            offloading=partial(self._capped, can_retreat, offloads=True),
            offload_state=self._state.move_out,
            warn=partial(self.log_once, logging.WARNING),
        )

    @contextlib.contextmanager
    def _capped(self, can_retreat: Callable[[], bool], *, offloads: bool) -> Iterator[None]:
        cap = self.cap
        promised = self.promise.bytes if self.promise.choice == self.choice else 0
        if self.trains:
            self._state.is_promised = promised > 0
        try:
            with cap.holding(offloads=offloads, trains=self.trains, promised=promised), cap.retreating(can_retreat):
                yield
        finally:
            if cap.offloader and cap.offloader.moved_bytes:
                self._record_offload(cap.offloader.moved_bytes, cap.offloader.nanoseconds)

    # Changing the choice

    def lighter_choice(self, batch: Batch) -> Choice | None:
        """Return what to try if this batch runs out of memory.

        That is the first move that costs next to no time, or else the one that frees most by a rough count.
        """
        if not self.adapts:
            return None
        rows = most_rows(batch)
        work = self._workload(batch, min(self.choice.micro_batch_size or rows, rows))
        moves: dict[Lever, int] = {}
        for lever in filter(self._may_choose, LEVERS):
            value = lever.value_after_oom(work)
            if value and lever.is_next_value_cheap(work):
                return self.choice.with_values(**{lever.setting: value})
            if value and self._is_due(lever, moves):
                moves[lever] = value
        if self._has_replaced_a_lever():  # then what does not fit is one block's own tensors
            moves = {lever: value for lever, value in moves.items() if lever.shrinks_a_block}
        if not moves:
            return None
        memory = StepMemory.counted(work)
        best = max(moves, key=lambda lever: lever.saving(moves[lever], work, memory).bytes)
        lighter = self.choice.with_values(**{best.setting: moves[best]})
        if best.replaces:
            lighter = lighter.with_values(**{best.replaces: None})
        return lighter

    def _is_due(self, lever: Lever, moves: dict[Lever, int]) -> bool:
        """A lever that takes another's place waits until we have moved that one to its end."""
        if not lever.replaces:
            return True
        replaced = [each for each in self.choice.levers() if each.setting == lever.replaces]
        return any(self._may_change(each) and each not in moves for each in replaced)

    def _has_replaced_a_lever(self) -> bool:
        replaced = {lever.replaces for lever in self.choice.levers()} - self.choice.keys()
        return any(replaced & earlier.keys() for earlier in self._earlier)

    def take_precautions(self, batch: Batch) -> None:
        """Turn on what a batch is sure to need, before one that could not be redone."""
        rows = count_rows(batch)
        if not self.user_code:  # or else the loss sees the whole batch
            rows = min(self.choice.micro_batch_size or rows, rows)
        for lever in filter(self._may_choose, LEVERS):
            precaution = lever.precaution(self._workload(batch, rows), self._target())
            if precaution:
                self.choice = self.choice.with_values(**{lever.setting: precaution.value})
                choice = self._describe_choice(batch)
                self._log(logging.INFO, tr("{reason} Going on with {choice}.", reason=precaution.reason, choice=choice))
                self.record("budget", batch)

    def recover(self, error: Exception, batch: Batch) -> bool:
        """Change the choice after a failed pass. Return whether another attempt would then do better."""
        if is_out_of_memory(error):
            return self._recover_from_oom(error, batch)
        for lever in self.choice.levers():
            if lever.is_refusal(error) and self._may_change(lever):
                self._refuse(lever, str(error))
                self.record("refused", batch)
                return True
        return False

    def is_hopeless(self) -> bool:
        """Tell whether a step of training would run out of memory however light its pass."""
        return self.trains and self._state.floor().is_hopeless

    def _recover_from_oom(self, error: Exception, batch: Batch) -> bool:
        """Make the pass lighter. The optimizer's state leaves only if no lighter pass is left, or none would fit."""
        if not self.adapts or self.is_hopeless():
            return False
        lighter = self.lighter_choice(batch)
        if (lighter is None or not self._state.floor().fits) and self._state.move_out():
            self._note_retry(error)
            self._announce_retry(spelled(OFFLOAD_STATE, True), batch)
            return True
        if lighter is not None:
            self.retreat(lighter, error, batch)
        return lighter is not None

    def retreat(self, lighter: Choice, error: Exception, batch: Batch) -> None:
        """Move to a lighter choice after an OOM, and keep the present one to come back to."""
        self._earlier.append(self.choice)
        self._backoff.failed(row_width(batch))
        self._note_retry(error)
        self.choice = lighter
        self._announce_retry(self._describe_choice(batch), batch)

    def _note_retry(self, error: Exception) -> None:
        recorder = existing_recorder()
        if recorder:
            recorder.count_error(error)
        self.session.retry_pass()

    def note_success(self, batches: list[Batch]) -> None:
        """Count a step that went well, and take the last move back if that is due."""
        if self._earlier and self._backoff.is_due_after(max(map(row_width, batches))):
            self.choice = self._earlier.pop()
            largest = max(batches, key=count_rows)
            self._log(logging.INFO, tr("Going back to {choice}.", choice=self._describe_choice(largest)))
            self.record("grown", largest)

    def _workload(self, batch: Batch, rows: int) -> Workload:
        trainer = self._trainer
        if self.user_code not in self._workloads:
            layout = Layout.of_trainer(trainer)
            self._workloads[self.user_code] = workload_of(trainer.model, layout, can_chunk=can_chunk(trainer))
        work = self._workloads[self.user_code].of_batch(rows, row_length(batch))
        return replace(work, trains=self.trains, needs_logits=self.needs_logits, in_use=self.choice)

    def _has_effect(self, lever: Lever) -> bool:
        return lever.has_effect(trains=self.trains, needs_logits=self.needs_logits)

    def _may_change(self, lever: Lever) -> bool:
        return lever.setting not in self._refused and lever.may_change(option(self._trainer.args, lever.setting))

    def _may_choose(self, lever: Lever) -> bool:
        is_safe = not (lever.needs_known_code and self.user_code)
        return is_safe and self._has_effect(lever) and self._may_change(lever)

    def _refuse(self, lever: Lever, why: str) -> None:
        self._refused[lever.setting] = why
        self._drop_refused()
        self.log_once(logging.WARNING, tr("Going on without {setting}. {why}", setting=lever.setting, why=why))

    def _drop_refused(self) -> None:
        off = dict.fromkeys(self._refused)
        choices = [each.with_values(**off) for each in (*self._earlier, self.choice)]
        *self._earlier, self.choice = dict.fromkeys(choices)

    # The log and the trace

    def record(self, reason: str, batch: Batch) -> None:
        """Put the present choice into the trace."""
        session = self.session
        values = {setting: int(value) for setting, value in self.choice.forecast_part().items()}
        record = MicroBatch(
            stage=session.stage,
            step=session.step,
            size=values.pop("micro_batch_size", count_rows(batch)),
            reason=reason,
            loss_chunk_size=values.pop("loss_chunk_size", None),
            recompute_layers=values.pop("recompute_layers", 0),
            other_settings=values,
        )
        session.add(record)

    def record_failure(self, error: Exception) -> None:
        """Put an error into the trace before it has left the batch, and so before a budget has explained it."""
        refusal = self.refusal() if is_out_of_memory(error) else None
        self.session.fail(as_refusal(error, refusal) if refusal else error)

    def record_splitting(self, method: str, reason: Phrase) -> None:
        """Put the way in which batches are split into the trace, if it has changed."""
        session = self.session
        if self._recorded_splitting != (session.run, method):
            self._recorded_splitting = session.run, method
            session.add(Splitting(stage=session.stage, step=session.step, method=method, reason=in_english(reason)))

    def log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            self._log(level, message)

    def _log(self, level: int, message: str) -> None:
        args = self._trainer.args
        if args.world_size > 1:
            message = tr("Rank {rank}: {message}", rank=args.process_index, message=message)
        logger.log(level, "%s", message)

    def _describe_choice(self, batch: Batch) -> str:
        clauses = [tr("a micro-batch size of {size}", size=self.choice.micro_batch_size or count_rows(batch))]
        if self.choice.in_whole_batches():
            clauses.append(str(self.choice.in_whole_batches()))
        return joined(clauses, "commas")

    def _announce_retry(self, choice: str, batch: Batch) -> None:
        self._log(logging.WARNING, tr("Out of memory. Trying again with {choice}.", choice=choice))
        self.record("out_of_memory", batch)

    def _record_offload(self, size: int, nanoseconds: int) -> None:
        self.session.add(Offload(step=self.session.step, activations=size, wall=nanoseconds))
        if not self._has_offloaded:
            self._has_offloaded = True
            self._log(logging.INFO, tr("Memory is nearly full: offloaded {size:bytes} of activations.", size=size))

    def _explain_failure(self, error: Exception, *, offloads: bool) -> None:
        """Add to the error's message. It keeps its class and its words, which a post-mortem reads."""
        args = self._trainer.args
        setting = adapting_setting(args) or "offload_activations"
        sentences = [
            tr(
                "{setting} has nothing left to try: {activity} ran out of memory with {choice}.",
                setting=setting,
                activity=self.activity,
                choice=str(self.choice),
            )
        ]
        if self.adapts and self.user_code:
            sentences.append(
                tr("It cannot run the batch again in smaller parts, because {obstacle}.", obstacle=self.user_code)
            )
        left_alone = [lever.setting for lever in LEVERS if not lever.may_change(option(args, lever.setting))]
        if self.adapts and left_alone:
            sentences.append(tr("It leaves {settings:and} as you set it.", settings=left_alone))
        for refused, why in self._refused.items():
            sentences.append(tr("It gave up {setting}. {why}", setting=refused, why=why))
        if offloads:
            sentences.append(self.cap.explain())
        sentences.append(
            say_to_this_program(Message("needs_less.training" if self.trains else "needs_less.evaluation"))
        )
        error.args = (f"{error}\n\n{joined(sentences, 'sentences')}",)


class Backoff:
    """Tells when to try again a faster choice that has run out of memory.

    Steps with narrower rows than those that failed soon earn a try, so one long batch is soon forgotten. Each failure
    after a try doubles the wait, so a run of n steps wastes about log(n) attempts.
    """

    def __init__(self) -> None:
        self._failed_width = 0
        self._credit = 0
        self._price = _STEPS_AT_FULL_WIDTH
        self._has_tried = False

    def failed(self, width: int) -> None:
        if self._has_tried:
            self._price *= 2
        self._failed_width = width
        self._credit = 0
        self._has_tried = False

    def is_due_after(self, width: int) -> bool:
        """Count a step that went well, with rows of at most this width, and tell whether a try is due."""
        if width <= _NARROW * self._failed_width:
            self._credit += _STEPS_AT_FULL_WIDTH
        else:
            self._credit += 1
        if self._credit < self._price:
            return False
        self._credit = 0
        self._has_tried = True
        return True
