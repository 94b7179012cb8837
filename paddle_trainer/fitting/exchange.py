"""Micro-batches on several ranks.

Under data parallelism and sharding stage 1 each rank splits, and redoes, as it must. Where a pass itself communicates,
the ranks go in lockstep: they agree on each choice, and a rank with less to do runs passes that count for nothing.
A model or a loss may communicate in any mode. `Independence` keeps that out of whatever a rank repeats by itself.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

from paddle_trainer.compat.communication import hearing_of_communication
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.host.processes import Ticker
from paddle_trainer.layout import Layout
from paddle_trainer.levers.micro_batch.splitting import CommunicationError, RedoError, UnsplittableError
from paddle_trainer.log import logger
from paddle_trainer.protocols import Call, Layer, Trainer
from paddle_trainer.session.session import Session

_FINE, _REDO, _GIVE_UP = range(3)
_MESSAGE_LENGTH = 6
_COUNT = "paddle_trainer/alarms"
_PERIOD_SECONDS = 0.25
_GRACE_PERIODS = 4


def refuse_unsupported_modes(trainer: Trainer) -> None:
    if mode := Layout.of_trainer(trainer).micro_batch_refusal:
        raise UnsplittableError(
            f"Micro-batches do not work with {mode}. Leave out micro_batch_size and auto_micro_batch. "
            "To split a batch, lower per_device_train_batch_size and raise gradient_accumulation_steps."
        )


def without_synchronising(model: Layer) -> contextlib.AbstractContextManager[None]:
    return model.no_sync() if isinstance(model, paddle.DataParallel) else contextlib.nullcontext()


def largest_on_any_rank(*values: int) -> list[int]:
    """A collective that every rank must reach."""
    if paddle.distributed.get_world_size() == 1:
        return list(values)
    found = paddle.to_tensor(list(map(int, values)), "int64")
    with muted(Role.FITTING):
        paddle.distributed.all_reduce(found, paddle.distributed.ReduceOp.MAX)
    return list(found.tolist())


def failed_ranks(*, failed: bool) -> list[int]:
    """Every rank must call it, so that none is left waiting for one that has stopped."""
    own, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    flags = largest_on_any_rank(*(int(failed and rank == own) for rank in range(ranks)))
    return [rank for rank, flag in enumerate(flags) if flag]


class Agreement:
    """While it is off, as on one rank, each rank's own answer stands and nothing is exchanged."""

    def __init__(self, *, is_on: bool, gathers_in_forward: bool) -> None:
        self.is_on = is_on
        self.gathers_in_forward = gathers_in_forward  # sharding stage 3
        self.idle_pass: Callable[[], object] = lambda: None
        self.agreed_on: BaseException | None = None

    def most(self, *values: int) -> list[int]:
        """The largest of any rank. Until all have come here, it keeps up with the others' forward passes."""
        while self.is_on:
            has_a_pass, *most = self._exchange(0, *values)
            if not has_a_pass:
                return most[: len(values)]
            self.idle_pass()
        return list(values)

    @staticmethod
    def _exchange(*values: int) -> list[int]:
        return largest_on_any_rank(*values, *[0] * (_MESSAGE_LENGTH - len(values)))

    def before_forward_pass(self) -> None:
        """For one that other ranks may not need."""
        if self.gathers_in_forward:
            self._exchange(1)

    def have_the_same(self, rows: int) -> bool:
        if not self.gathers_in_forward:
            return True
        most, least = self.most(rows, -rows)
        return most == -least

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        """If a way of splitting fails on one rank, it does on all."""
        try:
            yield
        except UnsplittableError as error:
            self._raise_if_any(_REDO if isinstance(error, RedoError) else _GIVE_UP, error)
        self._raise_if_any(_FINE, None)

    def _raise_if_any(self, own: int, error: UnsplittableError | None) -> None:
        if (worst := self.most(own)[0]) != own:
            error = (RedoError if worst == _REDO else UnsplittableError)("another rank's batch did not split this way")
        if error:
            self.agreed_on = error
            raise error


class Independence:
    """Tells whether a rank may choose by itself how often a pass runs. It may until a pass is found to communicate."""

    def __init__(self, *, is_lost: bool, is_in_lockstep: bool) -> None:
        """Ranks in lockstep all run the same passes, and are meant to communicate in them."""
        self.is_lost = is_lost
        self._is_in_lockstep = is_in_lockstep
        self._is_relied_on = False

    @contextlib.contextmanager
    def watching(self, heard: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Put it around a batch. `heard` is called before each communication that goes ahead."""

        def before_communication() -> None:
            if self._is_relied_on:
                raise CommunicationError("it communicates with other ranks")
            self.is_lost = True
            heard()

        with contextlib.nullcontext() if self._is_in_lockstep else hearing_of_communication(before_communication):
            yield

    @contextlib.contextmanager
    def relied_on(self) -> Iterator[None]:
        """Inside, code that is about to communicate gets a `CommunicationError`, so that it can be run once instead."""
        before, self._is_relied_on = self._is_relied_on, True
        try:
            yield
        finally:
            self._is_relied_on = before


class Exchange:
    """Averages gradients under data parallelism, and stops all ranks if one cannot go on.

    `DataParallel` averages during backward, where a rank could not go back on a failure. So it is kept from that.
    """

    def __init__(self, layout: Layout, session: Session, independence: Independence, *, automatic: bool) -> None:
        self.has_averaged = False  # since the last optimizer step; if so, this rank cannot go back alone
        self._independence = independence
        self._session = session
        self._is_alone = layout.world_size == 1
        self._may_wait_inside = layout.communicates_in_passes or independence.is_lost
        self._trades_flags = automatic and not (self._is_alone or layout.communicates_in_passes)
        self._alarm = Alarm()
        self._due: paddle.DataParallel | None = None
        self._has_met = False
        if self._may_wait_inside:
            self._alarm.listen()

    def close(self) -> None:
        self._alarm.close()

    @contextlib.contextmanager
    def around_batch(self, model: Layer) -> Iterator[None]:
        self._due = model if isinstance(model, paddle.DataParallel) and model.grad_need_sync else None
        self._has_met = False
        try:
            with without_synchronising(model), self._independence.watching(self._heard):
                yield
        except Exception as error:
            if not self._is_alone and (is_out_of_memory(error) or isinstance(error, UnsplittableError)):
                self._stop_the_others(error)
            raise
        if not self._has_met:
            self._meet()

    def meeting_after_each_backward(self) -> contextlib.AbstractContextManager[None]:
        """For a `training_step` of the user's, which may read the averaged gradients, as FGM does."""
        return BACKWARD.subscribed(self._backward, outermost=True) if self._due else contextlib.nullcontext()

    def _backward(self, run: Call, *args: object) -> None:
        run(*args)
        self.has_averaged = True
        with muted(Role.FITTING):
            self._meet()

    def _heard(self) -> None:
        """The loss communicates, as one does that takes negatives from all ranks."""
        self._may_wait_inside = True
        self._alarm.listen()

    def _meet(self) -> None:
        self._has_met = True
        if self._trades_flags and (ranks := failed_ranks(failed=False)):
            names = ", ".join(map(str, ranks))
            raise RuntimeError(f"Stopping, because rank {names} could not fit its batch at any micro-batch size.")
        if self._due:
            _average_gradients(self._due)

    def _stop_the_others(self, error: Exception) -> None:
        self._session.fail(error)  # before the others do, so that the trace shows who was first
        with contextlib.suppress(Exception):
            self._alarm.ring("ran out of memory" if is_out_of_memory(error) else "could not split its batch")
        if self._trades_flags and not self._may_wait_inside:
            with contextlib.suppress(Exception):
                failed_ranks(failed=True)


def _average_gradients(model: paddle.DataParallel) -> None:
    parameters = [each for each in model.parameters() if not (each.stop_gradient or getattr(each, "no_sync", False))]
    here = [parameter._grad_ivar() is not None for parameter in parameters]
    anywhere = paddle.to_tensor(here, "int32")
    paddle.distributed.all_reduce(anywhere, group=model.group)
    for parameter, is_here, is_anywhere in zip(parameters, here, anywhere.tolist(), strict=True):
        if is_anywhere and not is_here:  # only other ranks' rows have used it
            (parameter * 0).sum().backward()
    fused_allreduce_gradients_with_group(parameters, model.group)


class Alarm:
    """Ends the ranks that wait inside a collective for one that has failed. No exception can reach them there.

    It goes through the job's key-value store, on a connection of its own.
    """

    def __init__(self) -> None:
        self._ticker: Ticker | None = None
        self._store: Any = None
        self._earlier = 0

    def listen(self) -> None:
        if self._ticker is None:
            self._store = _connect()
            self._earlier = self._store.add(_COUNT, 0)
            self._ticker = Ticker(_PERIOD_SECONDS, self._check)

    def close(self) -> None:
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.stop()

    def ring(self, cause: str) -> None:
        self.close()
        store = self._store or _connect()
        store.set(f"{_COUNT}/cause", f"rank {paddle.distributed.get_rank()} {cause}")
        store.add(_COUNT, 1)
        time.sleep(_GRACE_PERIODS * _PERIOD_SECONDS)  # the store may live in this process

    def _check(self) -> None:
        try:
            if self._store.add(_COUNT, 0) == self._earlier:
                return
            cause = self._store.get(f"{_COUNT}/cause").decode()
        except (OSError, RuntimeError, ValueError):  # the rank that holds the store has finished
            return
        time.sleep(_PERIOD_SECONDS)  # a rank that fails in the same way gets to say so
        if self._ticker:
            logger.error("Stopping, because %s. The ranks communicate inside a pass, so it cannot be redone.", cause)
            sys.stdout.flush()
            os._exit(1)


def _connect() -> core.TCPStore:
    """Where Paddle itself looks for the store."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (address and port):
        endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].partition(",")[0]
        address, _, port = endpoint.rpartition(":")
    return core.TCPStore(address, int(port), False, 0, 10)
