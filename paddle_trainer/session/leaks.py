"""Searches for the holder of a leak: only on suspicion, and only a few times."""

import contextlib
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType

import msgspec
import paddle
from msgspec.structs import replace

from paddle_trainer.capture.holders import Counts, Survey
from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.host.processes import worker_ids
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import AnyRecord, Holder, Holders
from paddle_trainer.units import KIB

_MOST_SURVEYS = 8
_MOST_HOLDERS = 5
_LEAST_ITEMS = 3
_PATIENCE_SECONDS = 1.5
_ASK = getattr(signal, "SIGURG", None)  # a process that does not expect it ignores it


class LeakSearch:
    """The first survey notes every count, and a later one tells which have grown."""

    def __init__(self, add: Callable[[AnyRecord], object]) -> None:
        self._add = add
        self._surveys = 0
        self._earlier: tuple[int, Counts] | None = None  # with its step
        self._paces: dict[str, float | None] = {}
        self._workers = _Workers.shared() if _ASK else None  # now, before any is forked

    @harmless
    def look(self, step: int, *, in_workers: bool, is_last: bool = False) -> None:
        if self._surveys < _MOST_SURVEYS + is_last:
            self._surveys += 1
            self._look_in_workers(step) if in_workers else self._look_here(step, is_last=is_last)

    def _look_here(self, step: int, *, is_last: bool) -> None:
        survey = Survey(current_device(), _stack(sys._getframe()), with_libraries=True)
        since, counts = self._earlier = self._earlier or (step, survey.counts)
        if step > since or is_last:
            grown = survey.grown_since(counts, step - since) if step > since else []
            if is_last:  # it comes after the step's callbacks, and the others came before
                grown = [replace(holder, added=self._paces.get(holder.path, holder.added)) for holder in grown]
            self._paces = {holder.path: holder.added for holder in grown}
            kinds = (survey.largest(in_tensors=kind, least_items=_LEAST_ITEMS) for kind in (True, False))
            large = {holder.path: holder for holders in kinds for holder in _top(holders)}
            self._add(Holders(step=step, compared=step - since, grown=_top(grown), large=list(large.values())))

    def _look_in_workers(self, step: int) -> None:
        grown = self._workers.ask(step) if self._workers else None
        if grown:
            self._add(Holders(step=step, in_worker=True, compared=1, grown=grown))


def _top(holders: list[Holder]) -> list[Holder]:
    """By tensors, by host memory, and those that pin graphs, whose size only the growth can tell."""
    by_size = (sorted(holders, key=lambda holder: -holder.size(in_tensors=kind)) for kind in (True, False))
    chosen = (each[:_MOST_HOLDERS] for each in (*by_size, [holder for holder in holders if holder.has_graph]))
    return list({holder.path: holder for each in chosen for holder in each}.values())


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


@harmless
def largest_holders(error: BaseException, *, on_device: bool) -> list[Holder]:
    """The frames that the exception left still hold their variables."""
    with contextlib.suppress(MemoryError):
        left = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        survey = Survey(current_device(), [*reversed(left), *_stack(sys._getframe())], with_libraries=False)
        found = [
            holder for kind in ((True,) if on_device else (True, False)) for holder in survey.largest(in_tensors=kind)
        ]
        return _top(found)
    return []


class _Workers:
    """A forked worker surveys itself when it gets a signal, and answers in memory that it shares with its parent."""

    _instance: "_Workers | None" = None
    _STEP, _ANSWERED, _ANSWER = slice(0, 8), 8, 9

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, 64 * KIB)
        self._earlier: tuple[int, Counts] | None = None
        os.register_at_fork(after_in_child=self._listen)

    @classmethod
    def shared(cls) -> "_Workers":
        cls._instance = cls._instance or cls()
        return cls._instance

    def ask(self, step: int) -> list[Holder] | None:
        assert _ASK
        workers = worker_ids()
        if not workers:
            return None
        self._page[self._STEP], self._page[self._ANSWERED] = step.to_bytes(8, "little"), 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(min(workers), _ASK)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._page[self._ANSWERED]:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.01)
        return msgspec.json.decode(self._page[self._ANSWER :].partition(b"\0")[0], type=list[Holder])

    def _listen(self) -> None:
        assert _ASK
        self._earlier = None
        if signal.getsignal(_ASK) == signal.SIG_DFL:
            signal.signal(_ASK, self._answer)

    @harmless
    def _answer(self, _: int, frame: FrameType | None) -> None:
        grown: list[Holder] = []
        if paddle.io.get_worker_info():
            step = int.from_bytes(self._page[self._STEP], "little")
            survey = Survey(Device("cpu"), _stack(frame), with_libraries=False)
            since, counts = self._earlier = self._earlier or (step, survey.counts)
            grown = _top(survey.grown_since(counts, step - since)) if step > since else []
        answer = msgspec.json.encode(grown) + b"\0"
        self._page[self._ANSWER : self._ANSWER + len(answer)] = answer
        self._page[self._ANSWERED] = 1
