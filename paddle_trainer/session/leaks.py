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
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from paddle_trainer.capture.holders import Counts, Survey
from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.host.processes import worker_ids
from paddle_trainer.log import harmless
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import AnyRecord, Holder, Holders
from paddle_trainer.units import KIB

_MOST_HOLDERS = 5
_LEAST_ITEMS = 3
_STEPS_FOR_A_PACE = 16
_PATIENCE_SECONDS = 1.5
_ASK = getattr(signal, "SIGURG", None)  # a process that does not expect it ignores it


class _Earlier(NamedTuple):
    step: int
    counts: Counts


class _Baseline:
    """Holds each survey against an earlier one: far enough back to tell a pace, and not so far that a buffer which
    filled long ago still shows."""

    def __init__(self, step: int, counts: Counts) -> None:
        self._first_step = step
        self._older = self._newer = _Earlier(step, counts)

    def compare(self, step: int, survey: Survey) -> tuple[int, list[Holder]]:
        """The steps between the two, and what grew in them."""
        if 2 * (step - self._newer.step) >= step - self._first_step:
            self._older, self._newer = self._newer, _Earlier(step, survey.counts)
        steps = step - self._older.step
        if steps <= 0:
            return 0, []
        # One that is new since then may only be a variable that was not yet set.
        rises = {path: count - self._older.counts.get(path, count) for path, count in survey.counts.items()}
        return steps, survey.weigh_grown({path: rise / steps for path, rise in rises.items() if rise > 0})


class LeakSearch:
    """The first survey notes every count, and a later one tells which have grown."""

    def __init__(self, add: Callable[[AnyRecord], object]) -> None:
        self._add = add
        self._baseline: _Baseline | None = None
        self._grown: list[Holder] = []
        self._workers = _Workers.shared() if _ASK else None  # now, before any is forked

    @harmless
    def look(self, step: int, *, in_workers: bool, is_last: bool = False) -> None:
        if in_workers:
            self._look_in_workers(step)
        else:
            self._look_here(step, is_last=is_last)

    def _look_here(self, step: int, *, is_last: bool) -> None:
        survey = Survey(current_device(), _stack(sys._getframe()), with_libraries=True)
        self._baseline = self._baseline or _Baseline(step, survey.counts)
        steps, grown = self._baseline.compare(step, survey)
        if is_last:
            grown = self._at_the_end(grown, steps, survey)
        if steps or is_last:
            self._grown = _top(grown)
            kinds = (survey.largest(in_tensors=kind, least_items=_LEAST_ITEMS) for kind in (True, False))
            large = {holder.path: holder for holders in kinds for holder in _top(holders)}
            self._add(Holders(step=step, compared=steps, grown=self._grown, large=list(large.values())))

    def _at_the_end(self, grown: list[Holder], steps: int, survey: Survey) -> list[Holder]:
        """The last survey comes after the rest of its step, so it may count one step's items too many. And the
        function that trained may have returned, with its variables."""
        paces = {holder.path: holder.added for holder in self._grown}
        if steps < _STEPS_FOR_A_PACE:
            grown = [replace(holder, added=paces.get(holder.path, holder.added)) for holder in grown]
        return [*grown, *(holder for holder in self._grown if holder.path not in survey.counts)]

    def _look_in_workers(self, step: int) -> None:
        answer = self._workers.ask(step) if self._workers else None
        if answer and answer.grown:
            self._add(answer)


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


def _is_forked_by_a_loader() -> bool:
    """A forked child has its parent's stack, on which the caller of `multiprocessing` shows."""
    for frame in _stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in ("paddle_trainer", "multiprocessing"):
            return module.startswith("paddle.io.")
    return False


class _Workers:
    """A loader's worker surveys itself when it gets a signal, and answers in memory that it shares with its parent.

    No other process gets a handler or the signal.
    """

    _instance: "_Workers | None" = None
    _STEP, _ANSWERED, _ANSWER = slice(0, 8), 8, 9
    _SLOTS = 1024

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, 64 * KIB)
        self._listening = memoryview(mmap.mmap(-1, 8 * self._SLOTS)).cast("q")  # process ids
        self._baseline: _Baseline | None = None
        when_forked(self._listen)

    @classmethod
    def shared(cls) -> "_Workers":
        cls._instance = cls._instance or cls()
        return cls._instance

    def ask(self, step: int) -> Holders | None:
        assert _ASK
        workers = [pid for pid in worker_ids() if self._listening[pid % self._SLOTS] == pid]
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
        return msgspec.json.decode(self._page[self._ANSWER :].partition(b"\0")[0], type=Holders)

    def _listen(self) -> None:
        assert _ASK
        self._baseline = None
        if signal.getsignal(_ASK) == self._answer:  # a worker's own child
            signal.signal(_ASK, signal.SIG_DFL)
        if signal.getsignal(_ASK) == signal.SIG_DFL and _is_forked_by_a_loader():
            signal.signal(_ASK, self._answer)
            self._listening[os.getpid() % self._SLOTS] = os.getpid()

    @harmless
    def _answer(self, _: int, frame: FrameType | None) -> None:
        step = int.from_bytes(self._page[self._STEP], "little")
        survey = Survey(Device("cpu"), _stack(frame), with_libraries=False)
        self._baseline = self._baseline or _Baseline(step, survey.counts)
        steps, grown = self._baseline.compare(step, survey)
        answer = msgspec.json.encode(Holders(step=step, in_worker=True, compared=steps, grown=_top(grown))) + b"\0"
        self._page[self._ANSWER : self._ANSWER + len(answer)] = answer
        self._page[self._ANSWERED] = 1
