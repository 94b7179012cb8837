"""Notices when a run has stood still for far longer than its own pace allows, and records where."""

import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings.stalls import stall_of_one_rank
from paddle_trainer.analysis.halts import is_stuck_by_itself, long_wait, short_wait
from paddle_trainer.analysis.stuck import activity_in
from paddle_trainer.host.dumps import Alarm, SideFile, worker_stacks
from paddle_trainer.log import harmless, logger
from paddle_trainer.session.activity import Activity
from paddle_trainer.session.advisor import Advisor
from paddle_trainer.session.messages import log_finding
from paddle_trainer.session.peers import stall_of_run
from paddle_trainer.trace.frames import frames_of
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import OWN_CODE, SIDE_FILE_SUFFIX, STALL_SECONDS, AnyRecord, Position, Stack, Stall
from paddle_trainer.trace.side_file import parse_dump
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import SECOND, format_duration

_TIMES_THE_PACE = 10
_IN_A_STEP = frozenset(("data", "forward", "backward", "forward_backward", "optimizer"))
_CHECKPOINTS = ("save", "load")
_DEBUGGERS = ("/bdb.py", "/pydevd")
_MOST_THREADS = 32
_MOST_PAUSES_BETWEEN_LOOKS = 64
_REST_PER_SECOND_OF_READING = 50  # of the other ranks' traces


class Run(Protocol):
    writer: TraceWriter
    advisor: Advisor

    def now(self) -> int: ...
    def add(self, record: AnyRecord) -> None: ...


class _Pause(NamedTuple):
    """One that is over."""

    position: Position
    until: int
    patience: int


@dataclass
class _Spell:
    """A time at one position, either all in the program's own code or all outside it."""

    position: Position
    since: int
    is_in_own_code: bool | None = None
    until: int | None = None
    stall: Stall | None = None
    has_warned: bool = False
    is_cut_short: bool = False
    next_reading: int = 0


class StallWatch:
    """The training thread says when it has `moved`, and another thread takes a `look` now and then.

    They share no lock. The first only leaves notes, and the other judges them, logs and writes.
    Work is of three kinds, each with a pace of its own: the "first" step, any later "step", and all that is "apart".
    """

    def __init__(self, run: Run, seconds: float | None) -> None:
        self._run, self._header = run, run.advisor.digest.header
        self._follows_pace = seconds is None
        self._short_wait, self._long_wait = short_wait(seconds or STALL_SECONDS), long_wait(seconds or STALL_SECONDS)
        self._notable = min(SECOND, self._short_wait // 2)
        self._thread = threading.get_ident()
        self._activity = Activity(self._header)
        self._side_file = SideFile(run.writer.path.with_suffix(SIDE_FILE_SUFFIX))
        self._alarm: Alarm | None = None
        # The training thread writes these.
        self._position = Position(at=run.now(), stage="init", step=0, phase="other")
        self._kind = "apart"
        self._longest = {"first": 0, "step": 0, "apart": 0}  # pause that was no stall
        self._first_step: int | None = None
        self._rests_after: int | None = None
        self._pauses: deque[_Pause] = deque(maxlen=_MOST_PAUSES_BETWEEN_LOOKS)
        # The looking thread writes these.
        self._spell: _Spell | None = None
        self._ended: deque[Stall] = deque()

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
        pause = _Pause(self._position, position.at, self._patience(self._position, self._kind))
        self._pauses.append(pause)
        if pause.until - pause.position.at < pause.patience:
            self._longest[self._kind] = max(self._longest[self._kind], pause.until - pause.position.at)
        if (self._kind, kind) == ("first", "step"):
            self._activity.note_loop()
        self._position, self._kind = position, kind
        self._put_off_alarm()
        self._hand_on_ended()

    def _kind_of(self, position: Position) -> str:
        if position.stage != "train" or self._first_step is None:
            return "apart"
        if position.phase not in _IN_A_STEP and (position.step == self._rests_after or position.phase in _CHECKPOINTS):
            return "apart"
        return "step" if position.step > self._first_step else "first"

    def _patience(self, position: Position, kind: str) -> int:
        least, pace = self._short_wait, self._longest[kind]
        if kind != "step":
            least = self._long_wait
        elif position.step - 1 == self._first_step:
            pace = max(pace, self._longest["first"])
        return max(least, _TIMES_THE_PACE * pace) if self._follows_pace else least

    def _put_off_alarm(self) -> None:
        """It goes off only if no look could be taken for a whole wait."""
        position, spell = self._position, self._spell
        if self._alarm is None:
            return
        if spell and spell.position is position and spell.stall:
            self._alarm.set(0, 0)
            return
        wait = self._patience(position, self._kind_of(position)) + self._notable
        # No code can judge its warning. `item` keeps the GIL as it waits for a rank, and so may a program's own code.
        is_certain = self._header.has_trainer and self._header.world_size == 1
        self._alarm.set(wait, wait if is_certain else max(wait, self._long_wait + self._notable))

    def _hand_on_ended(self) -> None:
        """To the run's digest, which is the training thread's."""
        while self._ended:
            self._run.advisor.digest.add(self._ended.popleft())

    def cut_short(self) -> None:
        """An exception, such as Ctrl-C or a collective's timeout, is no end of a stall."""
        spell = self._spell
        if spell and spell.stall and spell.position is self._position:
            spell.is_cut_short = True
            self._run.add(replace(spell.stall, at=self._run.now()))

    @harmless
    def close(self) -> None:
        """Call it once the looking thread has stopped."""
        if self._alarm:
            self._alarm.close()
        try:
            self._catch_up(self._position, self._take_dump())
            self._hand_on_ended()
        finally:
            self._side_file.close()

    @harmless
    def look(self) -> None:
        position = self._position
        dump = self._take_dump()
        self._put_off_alarm()
        self._catch_up(position, dump)
        if self._run.now() - position.at >= self._notable:
            self._examine(position, dump)

    def _take_dump(self) -> list[Stack]:
        """The stacks that the alarm wrote while native code held the GIL."""
        dump = parse_dump(self._side_file.take(), self._thread)
        return dump.threads[:_MOST_THREADS] if dump else []

    def _catch_up(self, position: Position, dump: list[Stack]) -> None:
        """With what came before `position`."""
        while self._pauses and self._pauses[0].position is not position and self._pauses[0].until <= position.at:
            pause = self._pauses.popleft()
            spell = self._spell_at(pause.position)
            spell.until = spell.until or pause.until
            if spell.stall is None and pause.until - spell.since >= pause.patience:  # no look could be taken
                self._record(spell, self._describe_unseen(spell, pause.until, dump))
        if self._spell and self._spell.until is not None:
            self._end_spell()

    def _spell_at(self, position: Position) -> _Spell:
        if self._spell is None or self._spell.position is not position:
            self._end_spell()
            self._spell = _Spell(position, since=position.at)
        return self._spell

    def _examine(self, position: Position, dump: list[Stack]) -> None:
        now, innermost = self._run.now(), sys._current_frames().get(self._thread)
        stack = dump[0].frames if dump else frames_of(innermost)
        activity = activity_in(stack, self._header) if dump else self._activity.of(innermost)
        del innermost  # a frame keeps its tensors alive
        if self._position is not position and not dump:
            return
        spell = self._spell_at(position)
        if any(name in frame.file for frame in stack for name in _DEBUGGERS):
            spell.since = now
            return
        if spell.is_in_own_code not in (None, activity == OWN_CODE) and not dump:
            self._turn(spell, now)
            return
        spell.is_in_own_code = activity == OWN_CODE
        if spell.stall is None and now - spell.since >= self._patience(position, self._kind_of(position)):
            self._record(spell, self._describe(spell, now, activity, dump))
        if spell.stall and not spell.has_warned and now >= spell.next_reading:
            self._ask_peers(spell, spell.stall)

    def _turn(self, spell: _Spell, now: int) -> None:
        """To go into the program's own code, or out of it, is to move."""
        if spell.stall:
            spell.until = now  # it ends at the next look, by when an exception will have cut it short
        else:
            spell.since, spell.is_in_own_code = now, not spell.is_in_own_code

    def _describe_unseen(self, spell: _Spell, until: int, dump: list[Stack]) -> Stall | None:
        activity = activity_in(dump[0].frames if dump else [], self._header)
        return self._stall(spell, until, activity, dump, held_gil=bool(dump))

    def _describe(self, spell: _Spell, now: int, activity: str, dump: list[Stack]) -> Stall | None:
        stall = self._stall(spell, now, activity, dump or self._live_threads(), held_gil=bool(dump))
        return replace(stall, workers=worker_stacks()[:_MOST_THREADS]) if stall else None

    def _stall(self, spell: _Spell, at: int, activity: str, threads: list[Stack], *, held_gil: bool) -> Stall | None:
        """A program's own code is its own business, unless other ranks wait for it."""
        if activity == OWN_CODE and self._header.world_size == 1:
            return None
        position = spell.position
        return Stall(
            at=at,
            since=spell.since,
            stage=position.stage,
            step=position.step,
            phase=position.phase,
            threads=threads,
            held_gil=held_gil,
            activity=activity,
            progress=position.progress,
        )

    def _live_threads(self) -> list[Stack]:
        frames = sys._current_frames()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        others = (number for number in frames if number not in (self._thread, threading.get_ident()))
        numbers = [self._thread, *others][:_MOST_THREADS]
        return [Stack(name=names.get(number, "thread"), frames=frames_of(frames.get(number))) for number in numbers]

    def _record(self, spell: _Spell, stall: Stall | None) -> None:
        if stall is None:
            return
        spell.stall = stall = redacted(stall)
        self._put_off_alarm()
        if self._header.world_size == 1 or is_stuck_by_itself(stall, self._header):
            _warn(spell, stall_of_one_rank(stall))  # first, in case it is the trace's storage that hangs
        self._run.writer.append(stall)

    def _ask_peers(self, spell: _Spell, stall: Stall) -> None:
        """Ever more rarely, since a rank may serve, or wait for an evaluation, for hours."""
        began = self._run.now()
        verdict = stall_of_run(self._run.writer.path, self._header, replace(stall, at=began))
        now = self._run.now()
        spell.next_reading = now + max(_REST_PER_SECOND_OF_READING * (now - began), (now - stall.at) // 4)
        if verdict and self._position is spell.position:
            _warn(spell, verdict)

    def _end_spell(self) -> None:
        spell = self._spell
        if spell is None:
            return
        until = spell.until or self._run.now()
        self._spell = _Spell(spell.position, since=until)
        if spell.stall is None or spell.is_cut_short:
            return
        ended = replace(spell.stall, at=until, has_ended=True)
        self._run.writer.append(ended)
        self._ended.append(ended)
        if spell.has_warned:
            logger.warning("The stall is over: the run moved on after %s.", format_duration(until - spell.since))


def _warn(spell: _Spell, finding: Finding) -> None:
    spell.has_warned = True
    log_finding(replace(finding, severity="warning"))  # this rank still runs, whatever has become of the others
