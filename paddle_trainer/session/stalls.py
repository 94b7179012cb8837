"""Notices when a run has stood still for far longer than its own pace allows, and records where."""

import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings.stalls import stall_of_one_rank
from paddle_trainer.analysis.halts import is_stuck_by_itself
from paddle_trainer.analysis.stuck import activity_in
from paddle_trainer.host.dumps import Alarm, SideFile, worker_stacks
from paddle_trainer.language import tr
from paddle_trainer.log import harmless, logger
from paddle_trainer.session.activity import Activity
from paddle_trainer.session.advisor import Advisor
from paddle_trainer.session.messages import log_finding
from paddle_trainer.session.peers import stall_of_run
from paddle_trainer.session.stall_pace import CHECKPOINT_PHASES, StallPace, WorkKind
from paddle_trainer.trace.frames import frames_of
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import OWN_CODE, SIDE_FILE_SUFFIX, AnyRecord, Position, Stack, Stall
from paddle_trainer.trace.side_file import parse_dump
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import SECOND

_DEBUGGERS = ("/bdb.py", "/pydevd")
_MOST_THREADS = 32
_MOST_PAUSES_BETWEEN_CHECKS = 64
_REST_PER_SECOND_OF_READING = 50  # of the other ranks' traces
_NO_STEP = sys.maxsize


class WatchedRun(Protocol):
    writer: TraceWriter
    advisor: Advisor
    is_full: bool

    def now(self) -> int: ...
    def add(self, record: AnyRecord) -> None: ...


class _FinishedPause(NamedTuple):
    position: Position
    until: int
    timeout: int


@dataclass
class _Standstill:
    """A time at one position, either all in the program's own code or all outside it."""

    position: Position
    since: int
    is_in_own_code: bool | None = None
    until: int | None = None
    stall: Stall | None = None
    has_warned: bool = False
    is_cut_short: bool = False
    next_reading_of_peers: int = 0


class StallWatch:
    """Watches a run for stalls. The training thread says when it has `moved`, and a watcher's thread checks on it.

    They share no lock. The first only leaves notes, and the second judges them, logs and writes.
    """

    def __init__(self, run: WatchedRun, seconds: float | None) -> None:
        self._run = run
        self._header = run.advisor.digest.header
        self._pace = StallPace(seconds)
        self._notable = min(SECOND, self._pace.short_wait // 2)  # a shorter pause says nothing
        self._training_thread = threading.get_ident()
        self._activity = Activity(self._header)
        self._side_file = SideFile(run.writer.path.with_suffix(SIDE_FILE_SUFFIX))
        self._alarm: Alarm | None = None
        # The training thread writes these.
        self._position = Position(at=run.now(), stage="init", step=0, phase="other")
        self._kind = WorkKind.OUTSIDE_STEPS
        self._is_steady_after_step = _NO_STEP  # past it, training is of the same kind as now, but for checkpoints
        self._pauses: deque[_FinishedPause] = deque(maxlen=_MOST_PAUSES_BETWEEN_CHECKS)
        self._last_call = 0
        # The watcher's thread writes these.
        self._standstill: _Standstill | None = None
        self._ended_stalls: deque[Stall] = deque()

    def start(self, watcher_thread: int) -> None:
        self._alarm = Alarm(self._side_file, watcher_thread)

    def begin_steps(self, first: int) -> None:
        self._pace.first_step = first
        self._is_steady_after_step = _NO_STEP

    def rest(self, after_step: int) -> None:
        """Note that an epoch has ended, or evaluation or saving begins. More such work may follow."""
        self._pace.rests_after_step = after_step
        self._is_steady_after_step = max(self._is_steady_after_step, after_step)

    def note_call(self, at: int) -> None:
        """Note, from any thread, that a predictor has answered. A service moves on with no change of position."""
        self._last_call = at

    def moved(self, position: Position) -> None:
        """Note the run's new position. This runs at every phase of every step."""
        if (
            position.step > self._is_steady_after_step
            and position.at - self._position.at < self._notable
            and position.stage == "train"
            and position.phase not in CHECKPOINT_PHASES
        ):
            self._position = position
        else:
            self._note_change(position)

    def _note_change(self, position: Position) -> None:
        """Note a move that may end a long pause, or begin another kind of work.

        The watcher's thread cannot do this: if the new work holds the GIL, the alarm must already be set for it.
        """
        kind = self._pace.kind_of(position)
        self._is_steady_after_step = _NO_STEP
        if kind is WorkKind.LATER_STEP:
            self._is_steady_after_step = max(self._pace.first_step or 0, self._pace.rests_after_step or 0)
        duration = position.at - self._position.at
        if kind is self._kind and duration < self._notable:
            self._position = position
            return
        timeout = self._pace.timeout(self._position, self._kind)
        self._pauses.append(_FinishedPause(self._position, until=position.at, timeout=timeout))
        if duration < timeout:
            self._pace.note_harmless_pause(self._kind, duration)
        if self._kind is WorkKind.FIRST_STEP and kind is WorkKind.LATER_STEP:
            self._activity.note_loop()
        self._position = position
        self._kind = kind
        self._postpone_alarm()
        self._digest_ended_stalls()

    def _timeout_at(self, position: Position) -> int:
        return self._pace.timeout(position, self._pace.kind_of(position))

    def _postpone_alarm(self) -> None:
        """Set the alarm so that it goes off only if the watcher's thread cannot run for a whole timeout."""
        if self._alarm:
            self._alarm.set(self._waits_of_alarm)

    def _waits_of_alarm(self) -> tuple[int, int]:
        position = self._position
        standstill = self._standstill
        if standstill and standstill.position is position and standstill.stall:
            return 0, 0
        until_dump = until_warning = self._timeout_at(position) + self._notable
        # No code can judge its warning. `item` keeps the GIL as it waits for a rank, and so may a program's own code.
        if not self._header.has_trainer or self._header.world_size > 1:
            until_warning = max(until_dump, self._pace.long_wait + self._notable)
        return until_dump, until_warning

    def _digest_ended_stalls(self) -> None:
        """Add the stalls that are over to the run's digest, which only the training thread may change."""
        while self._ended_stalls:
            self._run.advisor.digest.add(self._ended_stalls.popleft())

    def cut_short(self) -> None:
        """Note an exception, such as Ctrl-C or a collective's timeout. It does not count as the end of a stall."""
        standstill = self._standstill
        if standstill and standstill.stall and standstill.position is self._position:
            standstill.is_cut_short = True
            self._run.add(replace(standstill.stall, at=self._run.now()))

    @harmless
    def close(self) -> None:
        """Record what is left. Call it once the watcher's thread has stopped."""
        if self._alarm:
            self._alarm.close()
        try:
            self._judge_pauses_before(self._position, self._take_dump())
            self._digest_ended_stalls()
        finally:
            self._side_file.close()

    @harmless
    def check(self) -> None:
        """Check on the run, from the watcher's thread."""
        position = self._position
        dump = self._take_dump()
        self._postpone_alarm()
        self._judge_pauses_before(position, dump)
        if self._run.now() - position.at >= self._notable:
            self._judge_standstill(position, dump)

    def _take_dump(self) -> list[Stack]:
        """Collect the stacks that the alarm wrote while native code held the GIL."""
        dump = parse_dump(self._side_file.take(), self._training_thread)
        if dump is None:
            return []
        return dump.threads[:_MOST_THREADS]

    def _judge_pauses_before(self, position: Position, dump: list[Stack]) -> None:
        while self._pauses and self._pauses[0].position is not position and self._pauses[0].until <= position.at:
            pause = self._pauses.popleft()
            standstill = self._standstill_at(pause.position)
            standstill.until = standstill.until or pause.until
            if standstill.stall is None and pause.until - standstill.since >= pause.timeout:
                # This thread could not run in all that time.
                activity = activity_in(dump[0].frames if dump else [], self._header)
                self._record_stall(standstill, pause.until, activity, dump, is_over=True)
        if self._standstill and self._standstill.until is not None:
            self._end_standstill()

    def _standstill_at(self, position: Position) -> _Standstill:
        if self._standstill is None or self._standstill.position is not position:
            self._end_standstill()
            self._standstill = _Standstill(position, since=position.at)
        return self._standstill

    def _judge_standstill(self, position: Position, dump: list[Stack]) -> None:
        now = self._run.now()
        if dump:
            stack = dump[0].frames
            activity = activity_in(stack, self._header)
        else:
            innermost = sys._current_frames().get(self._training_thread)
            stack = frames_of(innermost)
            activity = self._activity.of(innermost)
            del innermost  # a frame keeps its tensors alive
            if self._position is not position:
                return
        standstill = self._standstill_at(position)
        if standstill.stall is None:
            standstill.since = max(standstill.since, self._last_call)
        elif self._last_call > standstill.stall.at:
            standstill.until = self._last_call
        if any(name in frame.file.replace("\\", "/") for frame in stack for name in _DEBUGGERS):
            standstill.since = now
            return
        is_in_own_code = activity == OWN_CODE
        if not dump and standstill.is_in_own_code not in (None, is_in_own_code):
            # To go into the program's own code, or out of it, is to move.
            if standstill.stall:
                standstill.until = now  # it ends at the next check, by when an exception will have cut it short
            else:
                standstill.since = now
                standstill.is_in_own_code = is_in_own_code
            return
        standstill.is_in_own_code = is_in_own_code
        if standstill.stall is None and now - standstill.since >= self._timeout_at(position):
            self._record_stall(standstill, now, activity, dump, is_over=False)
        if standstill.stall and not standstill.has_warned and now >= standstill.next_reading_of_peers:
            self._ask_peers(standstill, standstill.stall)

    def _record_stall(
        self, standstill: _Standstill, at: int, activity: str, dump: list[Stack], *, is_over: bool
    ) -> None:
        if activity == OWN_CODE and self._header.world_size == 1:
            return  # a program's own code is its own business, unless other ranks wait for it
        if self._run.is_full:
            return
        position = standstill.position
        stall = Stall(
            at=at,
            since=standstill.since,
            stage=position.stage,
            step=position.step,
            phase=position.phase,
            threads=dump,
            held_gil=bool(dump),
            activity=activity,
            progress=position.progress,
        )
        if not is_over:
            stall = replace(stall, threads=dump or self._live_threads(), workers=worker_stacks()[:_MOST_THREADS])
        standstill.stall = stall = redacted(stall)
        self._postpone_alarm()
        if self._header.world_size == 1 or is_stuck_by_itself(stall, self._header):
            _warn(standstill, stall_of_one_rank(stall))  # first, in case it is the trace's storage that hangs
        self._run.writer.append(stall)

    def _live_threads(self) -> list[Stack]:
        frames = sys._current_frames()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        others = (number for number in frames if number not in (self._training_thread, threading.get_ident()))
        numbers = [self._training_thread, *others][:_MOST_THREADS]
        return [Stack(name=names.get(number, "thread"), frames=frames_of(frames.get(number))) for number in numbers]

    def _ask_peers(self, standstill: _Standstill, stall: Stall) -> None:
        """Read the other ranks' traces for a verdict. It does so ever more rarely, since a rank may wait for hours."""
        began = self._run.now()
        verdict = stall_of_run(self._run.writer.path, self._header, replace(stall, at=began))
        now = self._run.now()
        standstill.next_reading_of_peers = now + max(_REST_PER_SECOND_OF_READING * (now - began), (now - stall.at) // 4)
        if verdict and self._position is standstill.position:
            _warn(standstill, verdict)

    def _end_standstill(self) -> None:
        standstill = self._standstill
        if standstill is None:
            return
        until = standstill.until or self._run.now()
        self._standstill = _Standstill(standstill.position, since=until)
        if standstill.stall is None or standstill.is_cut_short:
            return
        ended = replace(standstill.stall, at=until, has_ended=True)
        self._run.writer.append(ended)
        self._ended_stalls.append(ended)
        if standstill.has_warned:
            logger.warning(
                tr("The stall is over: the run moved on after {time:duration}.", time=until - standstill.since)
            )


def _warn(standstill: _Standstill, finding: Finding) -> None:
    standstill.has_warned = True
    log_finding(replace(finding, severity="warning"))  # this rank still runs, whatever has become of the others
