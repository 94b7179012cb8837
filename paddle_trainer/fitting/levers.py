"""The `Choice` that training or evaluation runs under: applies it, changes it, and tells the log and the trace.

When memory runs out, the micro-batch is halved down to one row. Then the loss is chunked and blocks are recomputed.
Each of these moves is taken back later, in case one long batch was the cause. Where none is left, or the work cannot be
redone, activations are offloaded.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import paddle

from paddle_trainer.arguments import option
from paddle_trainer.capture.recorder import existing_recorder
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.backoff import Backoff
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.layout import Layout
from paddle_trainer.levers.chunked_loss.head import (
    Head,
    UnchunkableError,
    can_chunk,
    chunked_loss,
    chunking_refusal,
    find_head,
)
from paddle_trainer.levers.device_errors import caching_after_device_error
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.splitting import count_rows, most_rows, row_length, row_width, spans
from paddle_trainer.levers.offload.cap import Cap, Ceiling
from paddle_trainer.levers.recompute.blocks import RecomputeError, recompute_refusal, recomputing, repeated_blocks
from paddle_trainer.log import logger
from paddle_trainer.protocols import Arguments, Batch, Layer, Trainer
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import MicroBatch, Offload, Splitting
from paddle_trainer.units import FLOAT32_BYTES, format_bytes

_CHUNK, _RECOMPUTE = "loss_chunk_size", "recompute_layers"
_CHUNKS = (1024, 256, 64, 16, 4)  # tokens
_LOGIT_COPIES = 3  # a cross-entropy holds them, their softmax and their gradient
_RECOMPUTE_MOVES = 4  # from no block to all
_BLOCK_WIDTHS = 16  # about how many tensors as wide as the model a block keeps for each token


def adapting_setting(args: Arguments) -> str | None:
    """The argument that lets the levers be chosen for the user, if one is set."""
    if option(args, "memory_budget") is not None:
        return "memory_budget"
    return "auto_micro_batch" if option(args, "auto_micro_batch") else None


def refuse_impossible(trainer: Trainer, choice: Choice) -> None:
    if choice.loss_chunk_size and (why := chunking_refusal(trainer)):
        raise UnchunkableError(f"Cannot chunk the loss: {why}. Leave out loss_chunk_size.")
    # A pipeline's stages need not have as many blocks each.
    count = 0 if Layout.of_trainer(trainer).pipeline_degree > 1 else choice.recompute_layers
    if choice.recompute_layers and (why := recompute_refusal(trainer.model, count)):
        raise RecomputeError(f"Cannot use recompute_layers={choice.recompute_layers}: {why}.")


class Levers:
    """`step` names the trainer's method that runs a batch. `ceiling` measures what the passes must stay under."""

    def __init__(
        self, trainer: Trainer, session: Session, choice: Choice, step: str, ceiling: Callable[[], Ceiling]
    ) -> None:
        self.session = session
        self.step = step
        self.trains = step == "training_step"
        self.needs_logits = False  # as evaluation does, unless only the loss is wanted
        self.unknown_code: str | None = None  # what keeps a step from being run again
        self.promise = Choice(), 0  # under this choice, a forecast says that so many bytes of tensors fit
        self._trainer = trainer
        self._ceiling = ceiling
        self._work = "training" if self.trains else "evaluation"
        self._refused: dict[str, str] = {}  # the levers that turned out not to work, each with why
        self._has_offloaded = False
        self._said: set[str] = set()
        self._method: tuple[object, str] | None = None
        self.start_from(choice)

    def start_from(self, choice: Choice) -> None:
        self.start = self.choice = choice
        self._earlier: list[Choice] = []
        self._backoff = Backoff()
        self._drop_refused()

    @property
    def size(self) -> int | None:
        """None while batches run whole."""
        return self.choice.micro_batch_size

    @property
    def adapts(self) -> bool:
        return adapting_setting(self._trainer.args) is not None

    @cached_property
    def cap(self) -> Cap:
        return Cap(self._trainer, self._ceiling())

    def close(self) -> None:
        """Until the next batch, which measures the room anew."""
        if cap := vars(self).pop("cap", None):
            cap.close()

    def look(self, model: Layer, *, has_gradient_hooks: bool = False) -> None:
        """Before each batch, since code can be added at any time. A lever that we chose must then stay clear of it."""
        self.unknown_code = provenance.unknown_code(self._trainer, self.step, model)
        if has_gradient_hooks and not self.unknown_code:
            self.unknown_code = "a parameter has a hook on its gradient"
        if self.unknown_code and self.choice.recompute_layers and self._is_free(_RECOMPUTE):
            self._refuse(_RECOMPUTE, f"Now {self.unknown_code}.")

    def parts(self, batch: Batch) -> list[range]:
        rows = count_rows(batch)
        return spans(rows, self.size or rows)

    @contextlib.contextmanager
    def applied(
        self, can_retreat: Callable[[], bool] = lambda: False, *, can_redo_any: bool = False, runs_whole: bool = False
    ) -> Iterator[None]:
        """Put it around forward and backward.

        The caller `can_retreat` while it would redo the work under a lighter choice, and `can_redo_any` if that holds
        wherever memory runs out. A batch that `runs_whole` was meant to be split, and may not be.
        """
        asked = option(self._trainer.args, "offload_activations")
        has_lighter_choice = self.adapts and can_retreat()
        is_last_resort = asked is None and (self.adapts or runs_whole) and not has_lighter_choice
        offloads = self.trains and bool(asked or is_last_resort)
        # A device says when it is full, but not when a budget is. Nor does a host, whose kernel kills the process.
        is_told = option(self._trainer.args, "memory_budget") is None and not current_device().is_cpu
        is_capped = offloads or (self.adapts and not (is_told and has_lighter_choice and can_redo_any))
        has_gradients = paddle.is_grad_enabled()
        try:
            with self._capped(offloads, can_retreat) if is_capped else contextlib.nullcontext(), self._rearranged():
                yield
        except Exception as error:
            paddle.set_grad_enabled(has_gradients)  # a failed backward leaves it off
            if is_capped and is_out_of_memory(error) and not can_retreat():
                self._explain_failure(error, offloads=offloads)
            raise

    @contextlib.contextmanager
    def _capped(self, offloads: bool, can_retreat: Callable[[], bool]) -> Iterator[None]:
        cap, (choice, promised) = self.cap, self.promise
        promised = promised if choice == self.choice else 0
        try:
            with cap.holding(offloads=offloads, trains=self.trains, promised=promised), cap.retreating(can_retreat):
                yield
        finally:
            if cap.offloader and (moved := cap.offloader.moved_bytes):
                self.session.add(Offload(step=self.session.step, activations=moved, wall=cap.offloader.nanoseconds))
                if not self._has_offloaded:
                    size = format_bytes(moved)
                    logger.info("%sMemory is nearly full: offloaded %s of activations.", self._rank, size)
                self._has_offloaded = True

    @contextlib.contextmanager
    def _rearranged(self) -> Iterator[None]:
        model, chunk, count = self._trainer.model, self.choice.loss_chunk_size, self.choice.recompute_layers
        with (
            self._chunked(chunk) if chunk and not self.needs_logits else contextlib.nullcontext(),
            recomputing(model, count) if count else contextlib.nullcontext() as recomputation,
            caching_after_device_error(),
        ):
            yield
        if recomputation and recomputation.did_nothing:
            why = "upstream's recompute has the blocks already, or they are not called as `block(...)` with a gradient"
            self.say(logging.WARNING, f"recompute_layers did nothing: {why}.")

    def fewer_rows(self, batch: Batch) -> Choice | None:
        rows = min(self.size or math.inf, most_rows(batch))
        return replace(self.choice, micro_batch_size=math.ceil(rows / 2)) if rows > 1 else None

    def lighter_rows(self, batch: Batch, rows: int) -> Choice | None:
        """Chunks cost next to no time, so they come first. After that, whichever move frees more by a rough count."""
        if self.choice.offload_activations:
            return None
        tokens = rows * row_length(batch)
        chunk, count = self.choice.loss_chunk_size, self.choice.recompute_layers
        head = self._head if self._may_chunk() else None
        smaller = next((size for size in _CHUNKS if size < min(chunk or math.inf, tokens)), None)
        may_recompute = self._is_free(_RECOMPUTE) and not self.unknown_code
        blocks = len(repeated_blocks(self._trainer.model)) if may_recompute else 0
        more = min(math.ceil(blocks / _RECOMPUTE_MOVES), blocks - count)
        may_offload = blocks > 0 and option(self._trainer.args, "offload_activations") is not False
        freed_blocks = max(more, 1) if may_offload else more  # by the other move
        if head and smaller and (not chunk or chunk * head.words > freed_blocks * tokens * head.width * _BLOCK_WIDTHS):
            return replace(self.choice, loss_chunk_size=smaller)
        if more > 0:
            return replace(self.choice, recompute_layers=count + more)
        if may_offload:  # a replay needs room of its own
            return replace(self.choice, recompute_layers=0, offload_activations=True)
        return None

    def chunk_logits_that_cannot_fit(self, batch: Batch) -> None:
        """Before a batch that could not be redone."""
        if self.choice.loss_chunk_size or self.needs_logits or not (self._is_free(_CHUNK) and self._head):
            return
        rows = count_rows(batch) if self.unknown_code else len(self.parts(batch)[0])
        token_bytes = self._head.words * FLOAT32_BYTES
        if self._logits_fit(rows * row_length(batch) * token_bytes) or chunking_refusal(self._trainer):
            return
        if can_chunk(self._trainer) or not Layout.of_trainer(self._trainer).communicates_in_passes:
            chunk = next((size for size in _CHUNKS if self._logits_fit(4 * size * token_bytes)), _CHUNKS[-1])
            lighter = replace(self.choice, loss_chunk_size=chunk)
            self._change(lighter, "budget", batch, logging.INFO, "The logits would not fit. Going on with")

    def _logits_fit(self, size: int) -> bool:
        return self.cap.has_room_for(_LOGIT_COPIES * size)

    def _chunked(self, size: int) -> contextlib.AbstractContextManager[None]:
        """The user's code may read the logits. So unless they asked, it gets a stand-in only where it would fail."""
        model = self._trainer.model
        if self.unknown_code and self._is_free(_CHUNK) and not can_chunk(self._trainer):
            return chunked_loss(model, size, may_be_whole=self._logits_fit)
        return chunked_loss(model, size)

    @cached_property
    def _head(self) -> Head | None:
        return find_head(self._trainer.model)

    def _may_chunk(self) -> bool:
        return self._is_free(_CHUNK) and not self.needs_logits and can_chunk(self._trainer)

    def _is_free(self, lever: str) -> bool:
        is_useful = lever == _CHUNK or self.trains
        return is_useful and option(self._trainer.args, lever) is None and lever not in self._refused

    def retreat(self, choice: Choice, error: Exception, batch: Batch) -> None:
        """After running out of memory."""
        self._earlier.append(self.choice)
        self._backoff.failed(row_width(batch))
        if recorder := existing_recorder():
            recorder.count_error(error)
        self.session.retry_pass()
        self._change(choice, "out_of_memory", batch, logging.WARNING, "Out of memory. Trying again with")

    def succeeded(self, batches: list[Batch]) -> bool:
        """True if a move has been taken back."""
        if not (self._earlier and self._backoff.is_due_after(max(map(row_width, batches)))):
            return False
        self._change(self._earlier.pop(), "grown", max(batches, key=count_rows), logging.INFO, "Going back to")
        return True

    def give_up(self, error: Exception, batch: Batch) -> bool:
        """True if `error` says that a lever does not work here, and the user did not ask for that one."""
        lever = _CHUNK if isinstance(error, UnchunkableError) else _RECOMPUTE
        if not (isinstance(error, UnchunkableError | RecomputeError) and self._is_free(lever)):
            return False
        self._refuse(lever, str(error))
        self.record("refused", batch)
        return True

    def _refuse(self, lever: str, why: str) -> None:
        self._refused[lever] = why
        self._drop_refused()
        self.say(logging.WARNING, f"Going on without {lever}. {why}")

    def _drop_refused(self) -> None:
        off = {lever: getattr(Choice(), lever) for lever in self._refused}
        *self._earlier, self.choice = dict.fromkeys(replace(each, **off) for each in (*self._earlier, self.choice))

    def _explain_failure(self, error: Exception, *, offloads: bool) -> None:
        """The error keeps its class and its words, which a post-mortem reads."""
        args = self._trainer.args
        setting = adapting_setting(args) or "offload_activations"
        sentences = [f"{setting} has nothing left to try: {self._work} ran out of memory with {self.choice}."]
        if self.adapts and self.unknown_code:
            sentences.append(f"It cannot run the batch again in smaller parts, because {self.unknown_code}.")
        if asked := [name for name in (_CHUNK, _RECOMPUTE, "offload_activations") if option(args, name) is not None]:
            sentences += [f"It leaves {' and '.join(asked)} as you set it."] if self.adapts else []
        sentences += [f"It gave up {lever}. {why}" for lever, why in self._refused.items()]
        if offloads:
            sentences.append(self.cap.explain())
        if self.trains:
            sentences.append("Shorter samples, 16-bit weights, LoRA or sharding would need less.")
        else:
            sentences.append(
                "What is left are the weights, the predictions so far and one operator's own tensors. Shorter samples, "
                "preprocess_logits_for_metrics or eval_accumulation_steps would need less."
            )
        error.args = (f"{error}\n\n{' '.join(sentences)}",)

    def _change(self, choice: Choice, reason: str, batch: Batch, level: int, opening: str) -> None:
        self.choice = choice
        size = choice.micro_batch_size or count_rows(batch)
        others = replace(choice, micro_batch_size=None)
        rest = "" if others == Choice() else f", {others}"
        logger.log(level, "%s%s a micro-batch size of %d%s.", self._rank, opening, size, rest)
        self.record(reason, batch)

    def record(self, reason: str, batch: Batch) -> None:
        session, choice = self.session, self.choice
        session.add(
            MicroBatch(
                stage=session.stage,
                step=session.step,
                size=int(choice.micro_batch_size or count_rows(batch)),
                reason=reason,
                loss_chunk_size=choice.loss_chunk_size and int(choice.loss_chunk_size),
                recompute_layers=int(choice.recompute_layers),
            )
        )

    def explain(self, method: str, reason: str, level: int = logging.INFO, advice: str = "") -> None:
        """How batches are split. The trace gets each change, and the log each text once."""
        self.say(level, f"Micro-batches in {self._work}: {reason}.{advice}")
        session = self.session
        if self._method != (session.run, method):
            self._method = session.run, method
            session.add(Splitting(stage=session.stage, step=session.step, method=method, reason=reason))

    def say(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.log(level, "%s%s", self._rank, message)

    @property
    def _rank(self) -> str:
        args = self._trainer.args
        return f"Rank {args.process_index}: " if args.world_size > 1 else ""
