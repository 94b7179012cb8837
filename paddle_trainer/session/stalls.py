"""Notices when a run has stood still for far longer than its own pace allows, and records where."""

import sys
import threading
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from paddle_trainer.host.dumps import Alarm, SideFile, worker_stacks
from paddle_trainer.log import harmless
from paddle_trainer.trace.frames import frames_of
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import SIDE_FILE_SUFFIX, STALL_SECONDS, AnyRecord, Position, Stack, Stall
from paddle_trainer.trace.side_file import parse_dump
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import SECOND

_TIMES_THE_PACE = 10
_TIMES_FOR_LONG_WORK, _ENOUGH_FOR_LONG_WORK = 60, 1800 * SECOND
_LONGEST_WAIT = 10**6  # seconds
_IN_A_STEP = frozenset(("data", "forward", "backward", "forward_backward", "optimizer"))
_CHECKPOINTS = ("save", "load")
_DEBUGGERS = ("/bdb.py", "/pydevd")
_MOST_THREADS = 32


class Run(Protocol):
    writer: TraceWriter

    def now(self) -> int: ...
    def add(self, record: AnyRecord) -> None: ...


class StallWatch:
    """The training thread says when it has `moved`, and another thread takes a `look` now and then.

    Work is of three kinds, each with a pace of its own: the "first" step, any later "step", and all that is "apart".
    """

    def __init__(self, run: Run, seconds: float | None, warn: Callable[[Stall], object]) -> None:
        self._run, self._warn = run, warn
        self._follows_pace = seconds is None
        self._least = round(min(seconds or STALL_SECONDS, _LONGEST_WAIT) * SECOND)
        self._notable = min(SECOND, self._least // 2)
        self._thread = threading.get_ident()
        self._lock = threading.RLock()
        self._side_file = SideFile(run.writer.path.with_suffix(SIDE_FILE_SUFFIX))
        self._alarm: Alarm | None = None
        self._position = Position(at=run.now(), stage="init", step=0, phase="other")
        self._kind = "apart"
        self._longest = {"first": 0, "step": 0, "apart": 0}  # pause that was no stall
        self._first_step: int | None = None
        self._rests_after: int | None = None
        self._open: Stall | None = None
        self._is_cut_short = False

    def start(self, looking_thread: int) -> None:
        self._alarm = Alarm(self._side_file, looking_thread)

    def begin_steps(self, first: int) -> None:
        self._first_step = first

    def rest(self, after_step: int) -> None:
        """An epoch has ended, or evaluation or saving begins. Until the next step, a program may do more such work."""
        self._rests_after = after_step

    def moved(self, position: Position) -> None:
        kind = self._kind_of(position)
        if kind == self._kind and position.at - self._position.at < self._notable:
            self._position = position
            return
        with self._lock:
            self._end_pause(position.at)
            self._position, self._kind = position, kind
            self._put_off_alarm()

    def _kind_of(self, position: Position) -> str:
        if position.stage != "train" or self._first_step is None:
            return "apart"
        if position.phase not in _IN_A_STEP and (position.step == self._rests_after or position.phase in _CHECKPOINTS):
            return "apart"
        return "step" if position.step > self._first_step else "first"

    def _patience(self) -> int:
        least, pace = self._least, self._longest[self._kind]
        if self._kind != "step":
            least = max(least, min(_TIMES_FOR_LONG_WORK * least, _ENOUGH_FOR_LONG_WORK))
        elif self._position.step - 1 == self._first_step:
            pace = max(pace, self._longest["first"])
        return max(least, _TIMES_THE_PACE * pace) if self._follows_pace else least

    def _put_off_alarm(self) -> None:
        if self._alarm:  # it goes off only if no look could be taken for a whole wait
            self._alarm.set(0 if self._open else self._patience() + self._notable)

    @harmless
    def look(self) -> None:
        with self._lock:
            now = self._run.now()
            is_overdue = self._open is None and now - self._position.at >= self._patience()
            stall = self._describe(now, is_over=False) if is_overdue else None
            if stall and _is_in_debugger(stall):
                self._position = replace(self._position, at=now)
            elif stall:
                self._open = stall
                self._warn(stall)  # first, in case it is the trace's storage that hangs
                self._run.writer.append(stall)  # the other sinks are the training thread's
            self._side_file.take()
            self._put_off_alarm()

    def _describe(self, now: int, *, is_over: bool) -> Stall:
        dump, at = parse_dump(self._side_file.take(), self._thread), self._position
        stall = Stall(
            at=now,
            since=at.at,
            stage=at.stage,
            step=at.step,
            phase=at.phase,
            threads=dump.threads[:_MOST_THREADS] if dump else [] if is_over else self._live_threads(),
            workers=[] if is_over else worker_stacks()[:_MOST_THREADS],
            held_gil=dump is not None,
        )
        return redacted(stall)

    def _live_threads(self) -> list[Stack]:
        frames = sys._current_frames()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        others = (number for number in frames if number not in (self._thread, threading.get_ident()))
        numbers = [self._thread, *others][:_MOST_THREADS]
        return [Stack(name=names.get(number, "thread"), frames=frames_of(frames.get(number))) for number in numbers]

    def _end_pause(self, now: int) -> None:
        pause, stall = now - self._position.at, self._open
        if stall is None and pause >= self._patience():  # no look could be taken
            self._warn(stall := self._describe(now, is_over=True))
        if stall is None:
            self._longest[self._kind] = max(self._longest[self._kind], pause)
        elif not self._is_cut_short:
            self._run.add(replace(stall, at=now, has_ended=True))
        self._open, self._is_cut_short = None, False

    def cut_short(self) -> None:
        """An exception, such as Ctrl-C or a collective's timeout, is no end of a stall."""
        with self._lock:
            if self._open:
                self._is_cut_short = True
                self._run.add(replace(self._open, at=self._run.now()))

    @harmless
    def close(self) -> None:
        if self._alarm:
            self._alarm.close()
        self._side_file.take()
        self._side_file.close()


def _is_in_debugger(stall: Stall) -> bool:
    return any(name in frame.file for frame in stall.threads[0].frames for name in _DEBUGGERS)
