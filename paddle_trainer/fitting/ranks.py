"""Keeps several ranks in step while each batch is split, or redone.

Under data parallelism and sharding stage 1, each rank splits and redoes as it must, and the ranks meet after the batch.
Where a pass itself communicates, they go in lockstep: they agree on each choice, and a rank with less to do runs passes
that count for nothing. A model or a loss may communicate in any mode, which `CommunicationWatch` finds out.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import paddle

from paddle_trainer.compat.communication import before_communication
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.parallel import average_gradients, without_synchronising
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.store import STORE_ERRORS, job_store
from paddle_trainer.host.processes import Ticker
from paddle_trainer.language import Phrase, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.micro_batch.splitting import CommunicationError, RedoError, UnsplittableError
from paddle_trainer.log import logger
from paddle_trainer.protocols import Call, PaddleLayer

_FINE, _REDO, _GIVE_UP = range(3)
_ABOVE_ANY_VALUE = 1 << 30
_TRAINING = "training"  # the scope of failures in the job's store
_CAUSES = {"memory": Phrase("ran out of memory"), "splitting": Phrase("could not split its batch")}
_PERIOD_SECONDS = 0.25
_GRACE_PERIODS = 4


class Ranks:
    """The one way in which ranks agree: each answer is an all-reduce, which every rank must reach.

    Unless the ranks go `together`, each one's own answer stands and nothing is exchanged.
    """

    def __init__(self, *, together: bool = True, gather_weights: bool = False) -> None:
        self.together = together and paddle.distributed.get_world_size() > 1
        self.shared_error: BaseException | None = None  # the last that `failing_together` raised on all ranks
        # Under sharding stage 3 every forward pass gathers weights, so a rank that waits must keep up with them.
        self._gather_weights = gather_weights
        self.idle_pass: Callable[[], object] = lambda: None

    def largest(self, value: int) -> int:
        return self._largest_of_each(value)[0]

    def smallest(self, value: int) -> int:
        return -self.largest(-value)

    def all_have(self, value: int) -> bool:
        largest, negated_smallest = self._largest_of_each(value, -value)
        return largest == -negated_smallest

    def failed_rank(self, *, has_failed: bool) -> int | None:
        """Return the number of a rank that has failed, if any has."""
        rank = self.largest(paddle.distributed.get_rank() if has_failed else -1)
        return rank if rank >= 0 else None

    def lightest(self, choice: Choice, rows: int) -> "AgreedBatch":
        """Return the lightest value of each lever on any rank, and the most rows in any rank's batch."""
        own_codes = [
            _as_larger_if_lighter(choice.get(lever.setting, 0), lever.is_lighter_when_smaller) for lever in LEVERS
        ]
        most_rows, *codes = self._largest_of_each(rows, *own_codes)
        for lever, own_code, code in zip(LEVERS, own_codes, codes, strict=True):
            if code != own_code:
                value = _as_larger_if_lighter(code, lever.is_lighter_when_smaller)
                choice = choice.with_values(**{lever.setting: value})
        return AgreedBatch(choice, most_rows)

    def announce_forward_pass(self) -> None:
        """Have the waiting ranks run an idle pass beside one that only this rank needs."""
        if self._gather_weights:
            _all_reduce_maximum([1])

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise `UnsplittableError` on all ranks if the block raises it on any."""
        try:
            yield
        except RedoError as error:
            self._raise_the_worst(_REDO, error)
        except UnsplittableError as error:
            self._raise_the_worst(_GIVE_UP, error)
        self._raise_the_worst(_FINE, None)

    def _raise_the_worst(self, own: int, error: UnsplittableError | None) -> None:
        worst = self.largest(own)
        if worst != own:
            error_class = RedoError if worst == _REDO else UnsplittableError
            error = error_class(tr("another rank's batch did not split this way"))
        if error:
            self.shared_error = error
            raise error

    def _largest_of_each(self, *values: int) -> list[int]:
        if not self.together:
            return list(values)
        while True:
            has_forward_pass, *largest = _all_reduce_maximum([0, *values])
            if not has_forward_pass:
                return largest[: len(values)]
            self.idle_pass()


class AgreedBatch(NamedTuple):
    choice: Choice
    most_rows: int


def _as_larger_if_lighter(value: int, is_lighter_when_smaller: bool) -> int:
    """Encode a lever's value, so that the largest code is the lightest and 0 is off. The same call decodes it."""
    if value and is_lighter_when_smaller:
        return _ABOVE_ANY_VALUE - value
    return int(value)


def _all_reduce_maximum(values: list[int]) -> list[int]:
    """All messages have one length, since an answer may meet another rank's announcement of a pass."""
    padding = [0] * (2 + len(LEVERS) - len(values))
    message = paddle.to_tensor([*map(int, values), *padding], "int64")
    with muted(Role.FITTING):
        paddle.distributed.all_reduce(message, paddle.distributed.ReduceOp.MAX)
    return list(message.tolist())


class CommunicationWatch:
    """Finds out whether passes communicate. Until one does, a rank may choose by itself how often each runs."""

    def __init__(self, *, communicates: bool, is_expected: bool) -> None:
        """Communication `is_expected` between ranks in lockstep, which all run the same passes. It is not watched."""
        self.communicates = communicates
        self._is_expected = is_expected
        self._is_forbidden = False

    def watching(self, listener: Callable[[], None] = lambda: None) -> contextlib.AbstractContextManager[None]:
        """Return a context for one batch. `listener` is called before each communication that goes ahead."""

        def check_communication() -> None:
            if self._is_forbidden:
                raise CommunicationError(tr("it communicates with other ranks"))
            self.communicates = True
            listener()

        if self._is_expected:
            return contextlib.nullcontext()
        return before_communication(check_communication)

    @contextlib.contextmanager
    def forbidding(self) -> Iterator[None]:
        """Give code that is about to communicate a `CommunicationError`, so that it can be run once instead."""
        was_forbidden, self._is_forbidden = self._is_forbidden, True
        try:
            yield
        finally:
            self._is_forbidden = was_forbidden


class GradientExchange:
    """Ends each batch of training on all ranks: it averages the gradients, or stops all if one cannot go on.

    `DataParallel` would average during backward, where a rank could not go back on a failure. So it is kept from that.
    """

    def __init__(
        self, layout: Layout, record_failure: Callable[[Exception], None], watch: CommunicationWatch, *, adapts: bool
    ) -> None:
        self.has_averaged = False  # since the last optimizer step. If so, this rank cannot go back alone.
        self._watch = watch
        self._record_failure = record_failure
        self._is_alone = layout.world_size == 1
        self._ranks = Ranks(together=adapts and not layout.communicates_in_passes)
        self._to_average: paddle.DataParallel | None = None
        self._has_met = False  # in this batch
        self._alarm: Ticker | None = None  # runs once this rank may have to wait inside a pass
        self._earlier_failures = 0
        if layout.communicates_in_passes or watch.communicates:
            self._start_alarm()

    def close(self) -> None:
        alarm, self._alarm = self._alarm, None
        if alarm:
            alarm.stop()

    @contextlib.contextmanager
    def around_batch(self, model: PaddleLayer) -> Iterator[None]:
        self._has_met = False
        self._to_average = None
        if isinstance(model, paddle.DataParallel) and model.grad_need_sync:
            self._to_average = model
        try:
            with without_synchronising(model), self._watch.watching(self._start_alarm):
                yield
        except Exception as error:
            if not self._is_alone and (is_out_of_memory(error) or isinstance(error, UnsplittableError)):
                self._stop_other_ranks(error)
            raise
        if not self._has_met:
            self._check_ranks_and_average()

    def averaging_after_each_backward(self) -> contextlib.AbstractContextManager[None]:
        """For a `training_step` of the user's, which may read the averaged gradients, as FGM does."""
        if self._to_average is None:
            return contextlib.nullcontext()
        return BACKWARD.subscribed(self._backward_and_meet, outermost=True)

    def _backward_and_meet(self, backward: Call, *args: object) -> None:
        backward(*args)
        self.has_averaged = True
        with muted(Role.FITTING):
            self._check_ranks_and_average()

    def _check_ranks_and_average(self) -> None:
        self._has_met = True
        rank = self._ranks.failed_rank(has_failed=False)
        if rank is not None:
            raise RuntimeError(
                tr("Stopping, because rank {rank} could not fit its batch at any micro-batch size.", rank=rank)
            )
        if self._to_average is not None:
            average_gradients(self._to_average)

    def _stop_other_ranks(self, error: Exception) -> None:
        """Nothing that goes wrong here may hide the error that this rank is about to raise."""
        self._record_failure(error)  # before the others do, so that the trace shows who was first
        may_wait_in_pass = self._alarm is not None
        self.close()
        cause = "memory" if is_out_of_memory(error) else "splitting"  # each rank words it in its own language
        with contextlib.suppress(KeyError, *STORE_ERRORS):
            job_store().post_failure(_TRAINING, cause)
            time.sleep(_GRACE_PERIODS * _PERIOD_SECONDS)  # the store may live in this process
        if not may_wait_in_pass:
            with contextlib.suppress(MemoryError, *STORE_ERRORS):
                self._ranks.failed_rank(has_failed=True)

    def _start_alarm(self) -> None:
        if self._alarm is None and not self._is_alone:
            self._earlier_failures = len(job_store().failures(_TRAINING))
            self._alarm = Ticker(_PERIOD_SECONDS, self._exit_if_another_failed)

    def _exit_if_another_failed(self) -> None:
        """End the process from the alarm's thread. No exception can reach a rank that waits inside a collective."""
        try:
            failures = job_store().failures(_TRAINING)[self._earlier_failures :]
        except STORE_ERRORS:  # the rank that holds the store has finished
            return
        if not failures:
            return
        time.sleep(_PERIOD_SECONDS)  # a rank that fails in the same way gets to say so
        if self._alarm:
            logger.error(
                tr(
                    "Stopping, because rank {rank} {cause}. The ranks communicate inside a pass, so it cannot "
                    "be redone.",
                    rank=failures[0].rank,
                    cause=_CAUSES[failures[0].message],
                )
            )
            sys.stdout.flush()
            os._exit(1)
