"""Keeps ranks whose probes communicate from waiting for one that has failed.

A collective cannot be cancelled. So before each one its ranks meet in the job's store, and none enters it until all
have come. A rank that fails says so there, and those that wait for it raise its error too.
"""

import contextlib
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

import paddle

from paddle_trainer.compat.communication import Communication, broadcasts_skipped, subscribed_to_communication
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.store import STORE_ERRORS, job_store
from paddle_trainer.fitting.ranks import Ranks
from paddle_trainer.language import tr
from paddle_trainer.planning import PlanningError, in_brief

_PATIENCE_SECONDS = 1800  # as long as Paddle waits in a collective
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0002, 0.02
_SIGNATURE = 1 << 20  # a meeting's counter holds the number of ranks below this, and the sum of their signatures above
_END_OF_PASS = "end_of_pass"  # ranks compare what they meet for, and their languages may differ
_ERRORS: dict[str, type[Exception]] = {"memory": MemoryError, "planning": PlanningError, "other": RuntimeError}


class Lockstep:
    """Guards the probes of one plan. Ranks whose probes never communicate never meet, so one of them can plan alone."""

    _shared_plans: ClassVar[int] = 0  # those that other ranks have taken part in

    def __init__(self, *, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._all_ranks = range(paddle.distributed.get_world_size())
        self._plan = f"plan{Lockstep._shared_plans}"
        self._scope = self._plan  # of failures: the plan, or one pass of it
        self._passes = 0
        self._meetings: Counter[str] = Counter()

    @property
    def ranks(self) -> Ranks:
        """Those that probe together with this one."""
        return Ranks(together=self.is_needed)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Put it around all of the plan's probes."""
        with subscribed_to_communication(self._before_communication, always=True):
            try:
                yield
            except BaseException as error:
                self._leave(_described(error))
                raise
            if self.is_needed:
                self._leave(tr("it ran fewer probes. Give every rank the same kind of data"))

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Make a pass that fails on one rank fail on all, in the same way, so that they all do the same next."""
        self._passes += 1
        self._scope = f"{self._plan}/pass{self._passes}"
        try:
            yield
            if self.is_needed:
                self._meet(self._all_ranks, _END_OF_PASS)
        except Exception as error:
            self._post_failure(self._scope, _described(error), _kind_of(error))
            raise
        finally:
            self._scope = self._plan

    def without_broadcasts(self) -> contextlib.AbstractContextManager[None]:
        """Keep Paddle's wrappers from overwriting each rank's weights with the first one's."""
        return broadcasts_skipped()

    def _before_communication(self, communication: Communication) -> None:
        self._meet(communication.ranks, communication.description)

    def _meet(self, ranks: Sequence[int], purpose: str) -> None:
        if len(ranks) < 2:
            return
        self.is_needed = True
        place = f"{self._scope}/{zlib.crc32(repr(list(ranks)).encode())}"
        self._meetings[place] += 1
        key = f"{place}/{self._meetings[place]}"
        signed = 1 + _SIGNATURE * (zlib.crc32(purpose.encode()) % _SIGNATURE)
        total = job_store().add(key, signed)
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
        while total % _SIGNATURE < len(ranks):
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
            # A rank that has failed comes to no later meeting. So if failures are read first, all go on or none does.
            failure = self._failure_among(ranks) if pause == _LONGEST_PAUSE_SECONDS else None
            total = job_store().add(key, 0)
            if failure and total % _SIGNATURE < len(ranks):
                raise failure
            if time.monotonic() > deadline:
                raise PlanningError(tr("These probes communicate, so every rank must plan, and some have not."))
        if total != signed * len(ranks):
            if purpose == _END_OF_PASS:
                purpose = tr("the end of a pass")
            raise PlanningError(
                tr("The ranks' probes differ: this one came to {purpose}, and another did not.", purpose=purpose)
            )

    def _failure_among(self, ranks: Sequence[int]) -> Exception | None:
        for scope in (self._scope, self._plan):
            for failure in job_store().failures(scope):
                if failure.rank in ranks:
                    message = tr("Planning stopped on rank {rank}: {reason}", rank=failure.rank, reason=failure.message)
                    return _ERRORS[failure.kind](message)
        return None

    def _leave(self, reason: str) -> None:
        Lockstep._shared_plans += 1
        self._post_failure(self._plan, reason, "planning")

    def _post_failure(self, scope: str, message: str, kind: str) -> None:
        if len(self._all_ranks) > 1:
            with contextlib.suppress(*STORE_ERRORS):
                job_store().post_failure(scope, message, kind)


def _kind_of(error: Exception) -> str:
    if is_out_of_memory(error):
        return "memory"
    if isinstance(error, PlanningError):
        return "planning"
    return "other"


def _described(error: BaseException) -> str:
    if isinstance(error, PlanningError):
        return str(error)
    return in_brief(error)
