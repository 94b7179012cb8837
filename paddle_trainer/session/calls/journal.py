"""Sums up the calls that have ended into one `Calls` record, and keeps the trace's copy of it fresh."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from time import perf_counter_ns

from paddle_trainer.capture.process import ThinningSchedule
from paddle_trainer.host.processes import Ticker
from paddle_trainer.log import harmless
from paddle_trainer.runtime.exits import before_os_exit
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.session.calls.ended import EndedCall, describe_failure
from paddle_trainer.session.calls.growth_watch import CallGrowthWatch
from paddle_trainer.session.calls.levels import Levels
from paddle_trainer.session.calls.models import CalledModels
from paddle_trainer.session.calls.predictors import Buffers
from paddle_trainer.session.leaks import LeakSearch
from paddle_trainer.session.run import TracedRun
from paddle_trainer.session.session import Session
from paddle_trainer.trace.calls_file import remove_calls_file, write_calls_file
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import (
    PULSE_SECONDS,
    AnyRecord,
    Calls,
    FailedCall,
    Holders,
    ModelCall,
    TopCall,
)
from paddle_trainer.units import MIB, SECOND

FULL_TRACE = 2 * MIB  # past this, only the `Calls` record and the ending are written
_MOST_SEARCHES = 8
_TIME_BETWEEN_READINGS = 5 * SECOND
_REST_PER_SECOND_OF_READING = 1000
_CALLS_WRITTEN_AT_ONCE = 32  # a pool may end its worker before the first tick
_CALLS_OF_A_SHORT_RUN = 256
_TICKS_WHEN_STEADY = 4
_READINGS_WHILE_RISING = 64  # in as many calls as there have been
_MOST_READINGS_BETWEEN_CHECKS = 12
_SECONDS_TO_FINISH = 5


class CallJournal:
    """One thread at a time works on it. Another does not wait, but leaves its work to the next."""

    def __init__(self, session: Session, models: CalledModels, ended: deque[EndedCall | Buffers]) -> None:
        self.next_reading = 0  # of `perf_counter_ns`
        self.is_trace_full = False
        self.count = 0
        self._session = session
        self._models = models
        self._ended = ended
        self._lock = threading.Lock()
        self._run: TracedRun | None = None
        self._ticker: Ticker | None = None
        self._levels: Levels | None = None
        self._growth: CallGrowthWatch | None = None
        self._searches: deque[Holders] = deque(maxlen=_MOST_SEARCHES)
        self._top: TopCall | None = None
        self._failed: FailedCall | None = None
        self._full_checks = ThinningSchedule(_MOST_READINGS_BETWEEN_CHECKS)
        self._ticks = itertools.count()
        self._last_at = 0
        self._written_count = 0

    def start(self) -> None:
        if self._ticker is None:
            self._ticker = Ticker(PULSE_SECONDS, self._tick)
            _started.append(self)
            before_os_exit(_write_all)

    @contextlib.contextmanager
    def _turn(self, *, waits: bool = False) -> Iterator[TracedRun | None]:
        """Sum up the calls that have ended. Gives the run, unless there is none yet or it is another thread's turn."""
        if not self._lock.acquire(timeout=_SECONDS_TO_FINISH if waits else 0):
            yield None
            return
        try:
            self._follow_the_session()
            while self._ended:
                event = self._ended.popleft()
                if isinstance(event, Buffers):  # they were released
                    event.forget()
                else:
                    self._add(event)
            yield self._run
        finally:
            self._lock.release()

    def _follow_the_session(self) -> None:
        run = self._session.run
        if run is None or run is self._run or self._session.stage in ("", "init"):
            return
        self._let_go_of_run()
        self._run, self._written_count = run, 0
        self._levels = Levels(run.recorder)
        self._growth = CallGrowthWatch(run.advisor.digest, LeakSearch(self._add_search), speaks=run.header.rank == 0)

    def _let_go_of_run(self) -> None:
        if self._run and self._levels:
            remove_calls_file(self._run.writer.path)
            self._levels.close()
        self._run = self._levels = None

    def _add(self, ended: EndedCall) -> None:
        model, totals = ended.model, ended.model.totals
        call = ModelCall(number=ended.number, shapes=ended.shapes, rss=ended.rss)
        reading = ended.probe.reading_of(ended.values) if ended.probe else None
        self.count += 1
        if reading is None or ended.has_failed:
            totals.add_failure(call)
        else:
            totals.add(call, reading, model.input_bytes(ended.shapes), model.buffers, is_slowed=ended.is_slowed)
        if totals.device and len(model.accelerators) > (not totals.device.is_cpu):
            model.narrow_to(totals.device)
        if reading and self._run and self._levels:
            self._last_at = reading.at - self._run.origin
            device = self._run.recorder.device
            peak = next((counter.peak or 0 for counter in reading.counters if counter.device == device), 0)
            self._levels.note_call(peak, totals.last_need)
            if peak > (self._top.bytes if self._top else 0):
                self._top = TopCall(predictor=totals.name, call=call, bytes=peak, overlaps=not reading.owns_counters)

    def _add_search(self, search: AnyRecord) -> None:
        assert isinstance(search, Holders) and self._run
        self._searches.append(redacted(search))
        self._publish(self._run)

    def _publish(self, run: TracedRun) -> Calls:
        """Make the record, and show it to the run's advisor."""
        copies = self._models.copies()
        record = Calls(
            at=max(self._last_at, 0),
            predictors=[each.record(copies=copies[each.name]) for each in self._models.totals.values() if each.calls],
            levels=self._levels.all if self._levels else [],
            top=self._top,
            out_of_memory=self._failed,
            searches=list(self._searches),
        )
        run.advisor.digest.add(record)
        return record

    def _write(self, run: TracedRun) -> None:
        if self.count != self._written_count and write_calls_file(run.writer.path, self._publish(run)):
            self._written_count = self.count

    @property
    def _is_training(self) -> bool:
        return self._run is not None and self._run.has_trained

    def _tick(self) -> None:
        """Write the record. It can wait for a few ticks in a service that is busy, and whose memory is not rising."""
        has_news = bool(self._ended) or self.count != self._written_count
        if self._run and has_news and not self._is_training:
            self._run.stalls.note_call(self._run.now())
        is_steady = self.count > _CALLS_OF_A_SHORT_RUN and self._levels is not None and not self._levels.is_rising
        if is_steady and next(self._ticks) % _TICKS_WHEN_STEADY:
            return
        with self._turn() as run:
            if run:
                self._write(run)
                with contextlib.suppress(OSError):
                    is_full = not self._is_training and run.writer.path.stat().st_size > FULL_TRACE
                    self.is_trace_full = run.is_full = is_full

    def sum_up(self) -> None:
        with self._turn():
            pass

    def write(self) -> None:
        with self._turn() as run:
            if run:
                self._write(run)

    def prepare(self, *, is_large: bool) -> None:
        """Get ready for a call that is measured closely. Before a large one, what is usual must be on disk."""
        with self._turn() as run:
            if run and is_large:
                self._write(run)
            self.resident_peak()

    def resident_peak(self) -> int | None:
        """Return the peak of resident memory since this was last asked."""
        levels = self._levels
        return levels.take_resident() if levels else None

    def read_level(self) -> None:
        """Read the process's memory, and look for growth if that is due."""
        with self._turn() as run:
            began = perf_counter_ns()
            self.next_reading = began + _TIME_BETWEEN_READINGS
            if not (run and self._levels and self._growth):
                return
            self._levels.read(run.now(), list(self._models.totals.values()), len(self._models.living))
            if self._levels.is_rising:
                self._read_again_after(1 + self.count // _READINGS_WHILE_RISING)
            rest = _REST_PER_SECOND_OF_READING * (perf_counter_ns() - began)
            self.next_reading = began + max(_TIME_BETWEEN_READINGS, rest)
            if self.count <= _CALLS_WRITTEN_AT_ONCE:
                self._write(run)
            if not self._is_training:
                self._check(run, self._levels, self._growth)

    def _check(self, run: TracedRun, levels: Levels, growth: CallGrowthWatch) -> None:
        """Check for a leak after a new high, and for everything now and then."""
        is_due = self._full_checks.is_due()
        if is_due or growth.is_due(self.count, levels.highest):
            self._publish(run)
            growth.check()
            self._read_again_after(growth.calls_to_confirm)
        if is_due:
            run.advisor.warn_of_limits()

    def _read_again_after(self, calls: int | None) -> None:
        for totals in self._models.totals.values() if calls else ():
            totals.next_close_call = min(totals.next_close_call, totals.calls + (calls or 0))

    def add_out_of_memory(self, ended: EndedCall, error: BaseException, *, is_followed: bool) -> None:
        """Record it now, since a service catches it and goes on. The session explains a call that it has followed."""
        with self._turn(waits=True) as run:
            if run is None or self._is_training:
                return
            if not is_followed:
                self._failed = describe_failure(run, ended, error, self._failed.count + 1 if self._failed else 1)
            self._written_count = -1
            self._write(run)
            if not is_followed:
                run.advisor.report_failed_call()

    @harmless
    def publish(self) -> None:
        """Bring the advisor up to date, as before a post-mortem."""
        with self._turn(waits=True) as run:
            if run:
                self._publish(run)

    @harmless
    def close(self, *, has_failed: bool) -> None:
        """Move the record into the trace. Call it before the run's last stage ends."""
        if self._ticker is None:
            return
        self._ticker.stop()
        with contextlib.suppress(ValueError):
            _started.remove(self)
        with self._turn(waits=True) as run:
            if run and self._growth and not (self._is_training or has_failed):  # there may be no memory for it
                self._publish(run)
                self._growth.search_last()
            if run:
                self._append_to_trace(run)
            self._let_go_of_run()

    @harmless
    def warn_of_growth(self) -> None:
        """Call it once the run has ended. From then on the log says what the summary does."""
        if self._growth:
            self._growth.warn_of_all()

    def _append_to_trace(self, run: TracedRun) -> None:
        record = self._publish(run)
        if not record.predictors:
            return
        if run is self._session.run:
            run.writer.append(record)
        elif run.writer.reopen():
            run.writer.append(record)
            run.writer.close()

    @harmless
    def discard_layers(self) -> None:
        self.is_trace_full = False
        if self._ticker is None:
            return
        with self._turn(waits=True) as run:
            self._models.forget_layers()
            self._top = self._failed = None
            self._searches.clear()
            if run and self._levels:
                self._levels.all = []
                self._written_count = -1
                self._write(run)


_started: list[CallJournal] = []


when_forked(_started.clear)


@harmless
def _write_all(_: int) -> None:
    for journal in list(_started):
        journal.write()
