"""Searches for the holder of a leak, in this process or in a loader's worker, and for the holders at an OOM."""

import contextlib
import functools
import inspect
import mmap
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from paddle_trainer.authorship import Author, author_of_module
from paddle_trainer.capture.holder_paths import may_have_programs_objects
from paddle_trainer.capture.holders import Counts, Survey, SurveyTotals
from paddle_trainer.capture.variables import scopes_of, scopes_of_all_threads, scopes_of_waiting_generators, stack_from
from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.host.processes import worker_ids
from paddle_trainer.log import harmless
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import AnyRecord, Holder, Holders
from paddle_trainer.units import KIB, MIB

_MOST_HOLDERS = 5
_LEAST_ITEMS = 3
_LEAST_HOST_BYTES = MIB  # less explains no growth that is reported, and most of Python's own tables have less
_STEPS_FOR_A_RATE = 16
_WORKER_TIMEOUT_SECONDS = 1.5


class _EarlierCounts(NamedTuple):
    step: int
    counts: Counts


class _Baseline:
    """Compares each survey with an earlier one.

    That lies far enough back to tell a rate, and not so far that a buffer which filled long ago still shows.
    """

    def __init__(self) -> None:
        self._first_step = 0
        self._older: _EarlierCounts | None = None
        self._newer: _EarlierCounts | None = None

    def compare(self, step: int, survey: Survey) -> Holders:
        """Find the holders that have grown. The first survey has nothing to be compared with."""
        current = _EarlierCounts(step, survey.counts)
        if self._older is None or self._newer is None:
            self._first_step = step
            self._older = self._newer = current
        elif 2 * (step - self._newer.step) >= step - self._first_step:
            self._older, self._newer = self._newer, current
        steps = step - self._older.step
        if steps <= 0:
            return Holders(step=step, compared=0)
        rise_per_step = {path: rise / steps for path, rise in survey.rise_since(self._older.counts).items()}
        grown = survey.measure_grown(rise_per_step)
        return Holders(step=step, compared=steps, grown=grown, is_partial=survey.is_partial)


class LeakSearch:
    """Writes `Holders` records. The first search notes every count, and a later one tells which have grown."""

    def __init__(self, add: Callable[[AnyRecord], object]) -> None:
        self._add = add
        self._baseline = _Baseline()
        self._grown: list[Holder] = []  # at the last search
        self._grown_at = 0  # the step of the search that found them
        self._first: SurveyTotals | None = None
        self._is_searching = threading.Lock()
        self._workers = _worker_surveys()  # now, before any is forked

    @harmless
    def search(self, step: int, *, in_workers: bool, is_last: bool = False) -> None:
        """Search this process, or one of its loader's workers. It takes some tenths of a second.

        Any thread may call it. It does nothing while another is searching.
        """
        if not self._is_searching.acquire(blocking=False):
            return
        try:
            if in_workers:
                self._search_a_worker(step)
            else:
                self._search_this_process(step, is_last=is_last)
        finally:
            self._is_searching.release()

    def _search_a_worker(self, step: int) -> None:
        if self._workers:
            answer = self._workers.ask(step)
            if answer and (answer.grown or answer.large):
                self._add(answer)

    def _search_this_process(self, step: int, *, is_last: bool) -> None:
        scopes = scopes_of_all_threads(may_have_programs_objects)
        scopes += scopes_of_waiting_generators(may_have_programs_objects)
        survey = Survey(current_device(), scopes, with_libraries=True, first=self._first)
        self._first = self._first or survey.totals
        found = self._baseline.compare(step, survey)
        if is_last:
            self._grown = _most_notable(self._completed_by_earlier_search(found, survey))
        elif found.compared:
            self._grown = _most_notable(found.grown)
        else:
            return
        self._grown_at = step
        large = {}
        for in_tensors in (True, False):
            for holder in _most_notable(survey.largest(in_tensors=in_tensors, least_items=_LEAST_ITEMS)):
                if holder.tensor_bytes or holder.host_bytes >= _LEAST_HOST_BYTES:
                    large[holder.path] = holder
        self._add(replace(found, grown=self._grown, large=list(large.values())))

    def _completed_by_earlier_search(self, found: Holders, survey: Survey) -> list[Holder]:
        """Correct what the last search of a run has found."""
        grown = found.grown
        if found.compared < _STEPS_FOR_A_RATE:  # it comes after the rest of its step, and may count a step too many
            rates = {holder.path: holder.added for holder in self._grown}
            grown = [replace(holder, added=rates.get(holder.path, holder.added)) for holder in grown]
        # The function that trained may have returned, with its variables.
        gone = [holder for holder in self._grown if holder.path not in survey.counts]
        return [*grown, *(replace(holder, last_seen=holder.last_seen or self._grown_at) for holder in gone)]


def _most_notable(holders: list[Holder]) -> list[Holder]:
    """Pick the largest in tensors and on the host, and some that pin graphs, whose size only the growth can tell."""
    by_tensors = sorted(holders, key=lambda holder: -holder.tensor_bytes)
    by_host = sorted(holders, key=lambda holder: -holder.host_bytes)
    with_graphs = [holder for holder in holders if holder.has_graph]
    chosen = by_tensors[:_MOST_HOLDERS] + by_host[:_MOST_HOLDERS] + with_graphs[:_MOST_HOLDERS]
    return list({holder.path: holder for holder in chosen}.values())


@harmless
def largest_holders(error: BaseException, *, on_device: bool, pass_bytes: int = 0) -> list[Holder]:
    """Find what held most memory at an OOM. The frames that the exception has left still have their variables.

    `pass_bytes` is what the pass or the call that failed has added to the tensors, and has not yet freed.
    """
    try:
        left = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        scopes = scopes_of(reversed(left), may_have_programs_objects) + scopes_of_all_threads(may_have_programs_objects)
        survey = Survey(current_device(), scopes, with_libraries=False, pass_bytes=pass_bytes)
        found = survey.largest(in_tensors=True)
        if not on_device:
            found += survey.largest(in_tensors=False)
        return _most_notable(found)
    except MemoryError:
        return []


@functools.cache
def _worker_surveys() -> "_WorkerSurveys | None":
    """Return the one instance of this process. Windows lacks the signal, and its loaders have no workers."""
    if not hasattr(signal, "SIGURG"):
        return None
    return _WorkerSurveys()


class _WorkerSurveys:
    """Has a loader's worker survey itself. It is asked by a signal, and answers in memory that its parent shares.

    No other process gets a handler or the signal. It is SIGURG, which a process that does not expect it ignores.
    """

    # The parts of the shared page
    _STEP = slice(0, 8)
    _HAS_ANSWERED = 8
    _ANSWER = 9
    _SLOTS = 1024  # for the process ids of the workers that listen

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, 64 * KIB)
        self._listening = memoryview(mmap.mmap(-1, 8 * self._SLOTS)).cast("q")
        self._baseline = _Baseline()
        when_forked(self._listen)

    def ask(self, step: int) -> Holders | None:
        """Ask the worker with the lowest process id, and wait for its answer. None if there is none in time."""
        workers = [pid for pid in worker_ids() if self._listening[pid % self._SLOTS] == pid]
        if not workers:
            return None
        self._page[self._STEP] = step.to_bytes(8, "little")
        self._page[self._HAS_ANSWERED] = 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(min(workers), signal.SIGURG)
        deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
        while not self._page[self._HAS_ANSWERED]:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.01)
        return msgspec.json.decode(self._page[self._ANSWER :].partition(b"\0")[0], type=Holders)

    def _listen(self) -> None:
        """Install the handler in a new process, if that is a loader's worker."""
        self._baseline = _Baseline()
        if signal.getsignal(signal.SIGURG) == self._answer:  # a worker's own child
            signal.signal(signal.SIGURG, signal.SIG_DFL)
        if signal.getsignal(signal.SIGURG) == signal.SIG_DFL and _is_forked_by_a_loader():
            signal.signal(signal.SIGURG, self._answer)
            self._listening[os.getpid() % self._SLOTS] = os.getpid()

    @harmless
    def _answer(self, _: int, frame: FrameType | None) -> None:
        step = int.from_bytes(self._page[self._STEP], "little")
        scopes = scopes_of(stack_from(frame), may_have_programs_objects)
        survey = Survey(Device("cpu"), scopes, with_libraries=False)
        found = self._baseline.compare(step, survey)
        if not found.compared:  # its epoch may end before it is asked again
            found = replace(found, large=_most_notable(survey.measure_fields()))
        answer = msgspec.json.encode(replace(found, in_worker=True, grown=_most_notable(found.grown))) + b"\0"
        self._page[self._ANSWER : self._ANSWER + len(answer)] = answer
        self._page[self._HAS_ANSWERED] = 1


def _is_forked_by_a_loader() -> bool:
    """Tell who called `multiprocessing`, from the parent's stack, which a forked child still has."""
    for frame in stack_from(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if author_of_module(module) is not Author.OURS and module.partition(".")[0] != "multiprocessing":
            return module.startswith("paddle.io.")
    return False
