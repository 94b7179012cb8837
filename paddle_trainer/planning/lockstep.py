"""Keeps ranks whose probes communicate from waiting for one that has failed.

A collective cannot be cancelled. So before each one its ranks meet on the host, through the store that joined them, and
none enters it until all have come. A rank that fails says so there, and those that wait for it raise its error too.
"""

import contextlib
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar

import paddle
import psutil
from paddle.base import core
from paddle.distributed.communication.group import Group

from paddle_trainer.compat.communication import KernelCall, hearing_of_kernels
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.planning import PlanningError, in_brief
from paddle_trainer.protocols import Call

_PATIENCE_SECONDS = 1800  # as long as Paddle waits in a collective
_POLL_SECONDS = (0.0002, 0.02)  # at first, and at most
_SIGNATURE = 1 << 20  # a meeting's counter holds the ranks below this, and the sum of their signatures above
_MASTER_VARIABLES = ("MASTER_PORT", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
_SAME_SIZE = ("all_reduce", "allreduce", "all_gather", "broadcast", "reduce")
_ANY_SIZE = ("all_to_all", "alltoall", "scatter", "gather", "barrier")
_BETWEEN_TWO = ("send", "recv")
_ERRORS: dict[str, type[Exception]] = {"memory": MemoryError, "planning": PlanningError, "other": RuntimeError}


class Lockstep:
    """For one plan. Ranks whose probes never communicate never meet, so one of them can plan alone."""

    _plans: ClassVar[int] = 0  # that other ranks have taken part in

    def __init__(self, *, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._rank, self._world = paddle.distributed.get_rank(), range(paddle.distributed.get_world_size())
        self._plan = self._scope = f"paddle_trainer/plan{Lockstep._plans}"
        self._passes = self._questions = 0
        self._meetings: Counter[str] = Counter()
        self._broadcasts = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if len(self._world) == 1:
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, Group, "process_group", Group.process_group)
            Group.process_group = property(partial(_WatchedGroup, self))
            stack.enter_context(hearing_of_kernels(self._before_kernel))
            try:
                yield
            except BaseException as error:
                self._leave(PlanningError(_described(error)))
                raise
            if self.is_needed:
                self._leave(PlanningError("it ran fewer probes. Give every rank the same kind of data"))

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """If it fails on one rank it fails on all, in the same way, so that they all do the same next."""
        self._passes += 1
        self._scope = f"{self._plan}/pass{self._passes}"
        try:
            yield
            if self.is_needed:
                self._meet(self._world, "the end of a pass")
        except Exception as error:
            if len(self._world) > 1:
                self._announce(self._scope, error)
            raise
        finally:
            self._scope = self._plan

    @contextlib.contextmanager
    def without_broadcasts(self) -> Iterator[None]:
        """Paddle's wrappers begin by overwriting each rank's weights with the first one's."""
        self._broadcasts = False
        try:
            yield
        finally:
            self._broadcasts = True

    def largest(self, value: int) -> int:
        """Of all ranks' values, if their probes communicate."""
        if not self.is_needed:
            return value
        self._questions += 1
        store, key = _store(), f"{self._plan}/question{self._questions}"
        store.add(f"{key}/{self._rank}", value)
        self._meet(self._world, "a question for all ranks")
        return max(int(store.add(f"{key}/{rank}", 0)) for rank in self._world)

    def _communicate(self, group: Group, name: str, call: Call, *args: Any, **kwargs: object) -> object:
        if name.startswith("broadcast") and not self._broadcasts:
            return SimpleNamespace(wait=lambda: True)
        size = next((int(tensor._numel()) for tensor in args if isinstance(tensor, paddle.Tensor)), 0)
        if name.startswith(_BETWEEN_TWO):
            self._meet(sorted([self._rank, group.ranks[args[1]]]), f"a message of {size} values")
        else:
            self._meet(group.ranks, f"{name} of {size} values" if name.startswith(_SAME_SIZE) else name)
        return call(*args, **kwargs)

    def _before_kernel(self, call: KernelCall) -> None:
        self._meet(call.ranks, f"{call.name} on {call.shape}" if call.shape else call.name)

    def _meet(self, ranks: Sequence[int], purpose: str) -> None:
        """A rank that has failed comes to no later meeting. So if its word is read first, either all go on or none."""
        self.is_needed = True
        place = f"{self._scope}/{zlib.crc32(repr(list(ranks)).encode())}"
        self._meetings[place] += 1
        store, key = _store(), f"{place}/{self._meetings[place]}"
        signed = 1 + _SIGNATURE * (zlib.crc32(purpose.encode()) % _SIGNATURE)
        total, began, pause = store.add(key, signed), time.monotonic(), _POLL_SECONDS[0]
        while total % _SIGNATURE < len(ranks):
            time.sleep(pause)
            pause = min(pause * 1.5, _POLL_SECONDS[1])
            failure = self._failure_among(ranks) if pause == _POLL_SECONDS[1] else None
            total = store.add(key, 0)
            if failure and total % _SIGNATURE < len(ranks):
                raise failure
            if time.monotonic() - began > _PATIENCE_SECONDS:
                raise PlanningError("These probes communicate, so every rank must plan, and some have not.")
        if total != signed * len(ranks):
            raise PlanningError(f"The ranks' probes differ: this one came to {purpose}, and another did not.")

    def _failure_among(self, ranks: Sequence[int]) -> Exception | None:
        store = _store()
        for scope in (self._scope, self._plan):
            if store.add(f"{scope}/failed", 0):
                for rank in (rank for rank in ranks if store.add(f"{scope}/failed/{rank}", 0)):
                    kind, _, message = store.get(f"{scope}/cause/{rank}").decode().partition(" ")
                    return _ERRORS[kind](f"Planning stopped on rank {rank}: {message}")
        return None

    def _leave(self, error: PlanningError) -> None:
        Lockstep._plans += 1
        self._announce(self._plan, error)

    def _announce(self, scope: str, error: Exception) -> None:
        kind = "memory" if is_out_of_memory(error) else "planning" if isinstance(error, PlanningError) else "other"
        with contextlib.suppress(RuntimeError, ValueError, OSError):  # the store ends with the first rank's process
            store = _store()
            store.set(f"{scope}/cause/{self._rank}", f"{kind} {_described(error)}")
            store.add(f"{scope}/failed/{self._rank}", 1)
            store.add(f"{scope}/failed", 1)


@cache
def _store() -> Any:
    """Paddle writes a request in pieces, and without TCP_NODELAY each request then waits 40 ms for an ACK."""
    store = core.create_or_get_global_tcp_store()
    masters = (os.environ.get(name, "").partition(",")[0] for name in _MASTER_VARIABLES)
    ports = {master.rpartition(":")[2] for master in masters}
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process()
        for connection in (getattr(process, "net_connections", None) or process.connections)("tcp"):
            if connection.raddr and str(connection.raddr.port) in ports:
                with socket.fromfd(connection.fd, connection.family, connection.type) as duplicate:
                    duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def _described(error: BaseException) -> str:
    return str(error) if isinstance(error, PlanningError) else in_brief(error)


class _WatchedGroup:
    def __init__(self, lockstep: Lockstep, group: Group) -> None:
        self._lockstep, self._group = lockstep, group

    def __getattr__(self, name: str) -> object:
        found = getattr(self._group._pg, name)
        if name.startswith((*_SAME_SIZE, *_ANY_SIZE, *_BETWEEN_TWO)):
            return partial(self._lockstep._communicate, self._group, name, found)
        return found
