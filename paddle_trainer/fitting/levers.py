"""The `Choice` that training or evaluation runs under: applies it, changes it, and tells the log and the trace.

When memory runs out, the micro-batch is halved down to one row. Then the loss is chunked and blocks are recomputed.
Each of these moves is taken back later, in case one long batch was the cause.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from paddle_trainer.arguments import option
from paddle_trainer.capture.recorder import existing_recorder
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.fitting.chunked_loss import Head, UnchunkableError, chunked_loss, chunking_refusal, find_head
from paddle_trainer.fitting.recompute import RecomputeError, recompute_refusal, recomputing, repeated_blocks
from paddle_trainer.fitting.splitting import count_rows, most_rows, row_length, row_width, spans
from paddle_trainer.layout import Layout
from paddle_trainer.log import logger
from paddle_trainer.protocols import Batch, Trainer
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import MicroBatch, Splitting

_CHUNK, _RECOMPUTE = "loss_chunk_size", "recompute_layers"
_CHUNKS = (1024, 256, 64, 16, 4)  # tokens
_RECOMPUTE_MOVES = 4  # from no block to all
_BLOCK_WIDTHS = 16  # about how many tensors as wide as the model a block keeps for each token
_NARROW = 0.75  # of the width of the rows that did not fit
_STEPS_AT_FULL_WIDTH = 100


def refuse_impossible(trainer: Trainer, choice: Choice) -> None:
    if choice.loss_chunk_size and (why := chunking_refusal(trainer)):
        raise UnchunkableError(f"Cannot chunk the loss: {why}. Leave out loss_chunk_size.")
    # A pipeline's stages need not have as many blocks each.
    count = 0 if Layout.of_trainer(trainer).pipeline_degree > 1 else choice.recompute_layers
    if choice.recompute_layers and (why := recompute_refusal(trainer.model, count)):
        raise RecomputeError(f"Cannot use recompute_layers={choice.recompute_layers}: {why}.")


class Backoff:
    """Tells when to try again what has run out of memory.

    Steps with narrower rows than those that failed soon earn a try, so one long batch is soon forgotten. Each failure
    after a try doubles the wait, so a run of n steps wastes about log(n) attempts.
    """

    def __init__(self) -> None:
        self._failed_width = self._credit = 0
        self._price = _STEPS_AT_FULL_WIDTH
        self._has_tried = False

    def failed(self, width: int) -> None:
        self._price *= 2 if self._has_tried else 1
        self._failed_width, self._credit, self._has_tried = width, 0, False

    def is_due_after(self, width: int) -> bool:
        """A step went well, with rows of at most this width."""
        self._credit += _STEPS_AT_FULL_WIDTH if width <= _NARROW * self._failed_width else 1
        if self._credit < self._price:
            return False
        self._credit, self._has_tried = 0, True
        return True


class Levers:
    """`work` is "training" or "evaluation"."""

    def __init__(self, trainer: Trainer, session: Session, choice: Choice, work: str) -> None:
        self.session = session
        self.automatic: bool = option(trainer.args, "auto_micro_batch")
        self.needs_logits = False  # as evaluation does, unless only the loss is wanted
        self._trainer = trainer
        self._work = work
        self._refused: dict[str, str] = {}  # the levers that turned out not to work, each with why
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
    def may_change(self) -> bool:
        """Whether an attempt at a whole batch may be redone under another choice."""
        return self.automatic or bool(self.choice.loss_chunk_size or self.choice.recompute_layers)

    def parts(self, batch: Batch) -> list[range]:
        rows = count_rows(batch)
        return spans(rows, self.size or rows)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The chunks and the recompute, around forward and backward."""
        model, chunk, count = self._trainer.model, self.choice.loss_chunk_size, self.choice.recompute_layers
        with (
            chunked_loss(model, chunk) if chunk and not self.needs_logits else contextlib.nullcontext(),
            recomputing(model, count) if count else contextlib.nullcontext() as recomputation,
        ):
            yield
        if recomputation and recomputation.did_nothing:
            why = "upstream's recompute has the blocks already, or they are not called as `block(...)` with a gradient"
            self.say(logging.WARNING, f"recompute_layers did nothing: {why}.")

    def fewer_rows(self, batch: Batch) -> Choice | None:
        rows = min(self.size or math.inf, most_rows(batch))
        return replace(self.choice, micro_batch_size=math.ceil(rows / 2)) if rows > 1 else None

    def lighter_rows(self, batch: Batch, rows: int, *, by_recompute: bool = True) -> Choice | None:
        """Chunks cost next to no time, so they come first. After that, whichever move frees more by a rough count."""
        tokens = rows * row_length(batch)
        chunk, count = self.choice.loss_chunk_size, self.choice.recompute_layers
        head = self._head()
        smaller = next((size for size in _CHUNKS if size < min(chunk or math.inf, tokens)), None)
        blocks = len(repeated_blocks(self._trainer.model)) if by_recompute and self._is_free(_RECOMPUTE) else 0
        more = min(math.ceil(blocks / _RECOMPUTE_MOVES), blocks - count)
        if head and smaller and (not chunk or chunk * head.words > more * tokens * head.width * _BLOCK_WIDTHS):
            return replace(self.choice, loss_chunk_size=smaller)
        return replace(self.choice, recompute_layers=count + more) if more > 0 else None

    def _head(self) -> Head | None:
        """If its chunks are ours to choose."""
        is_usable = self._is_free(_CHUNK) and not self.needs_logits and not chunking_refusal(self._trainer)
        return find_head(self._trainer.model) if is_usable else None

    def _is_free(self, lever: str) -> bool:
        is_useful = lever == _CHUNK or self._work == "training"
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
        self._refused[lever] = str(error)
        self._drop_refused()
        self.say(logging.WARNING, f"Going on without {lever}. {error}")
        self.record("refused", batch)
        return True

    def _drop_refused(self) -> None:
        off = {lever: getattr(Choice(), lever) for lever in self._refused}
        *self._earlier, self.choice = dict.fromkeys(replace(each, **off) for each in (*self._earlier, self.choice))

    def explain_failure(self, error: Exception) -> None:
        """The error keeps its class and its words, which a post-mortem reads."""
        asked = [lever for lever in (_CHUNK, _RECOMPUTE) if option(self._trainer.args, lever) is not None]
        tried = replace(self.choice, micro_batch_size=1)
        sentences = [f"auto_micro_batch has nothing left to try: {self._work} ran out of memory with {tried}."]
        sentences += [f"It leaves {' and '.join(asked)} as you set it."] if asked else []
        sentences += [f"It gave up {lever}. {why}" for lever, why in self._refused.items()]
        helps = "Shorter samples, 16-bit weights, LoRA or sharding" if self._work == "training" else "Shorter samples"
        error.args = (f"{error}\n\n{' '.join(sentences)} {helps} would need less.",)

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
