"""Follows a run as its files grow. Each refresh costs only what is new, however long the run already is."""

from collections import deque
from pathlib import Path
from statistics import mean

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Summary
from paddle_trainer.analysis.following_calls import CallRate
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.analysis.summary import empty_digest, merge
from paddle_trainer.trace.reader import Trace, TraceFollower, find_run, trace_files
from paddle_trainer.trace.records import Step, Usage
from paddle_trainer.units import SECOND

_RECENT_STEPS = 200


class FollowedRank:
    """One rank's digest, with its recent pace and its memory over time."""

    def __init__(self, trace: Trace) -> None:
        self.digest: Digest = empty_digest(trace)
        self.call_rate = CallRate()
        self._trace, self._follower = trace, TraceFollower(trace)
        self._troughs = Floors()  # of the negated sizes
        self._recent: deque[Step] = deque(maxlen=_RECENT_STEPS)

    @property
    def is_on_device(self) -> bool:
        return self.digest.header.device != "cpu"

    def read(self) -> None:
        for chunk in self._follower.new_chunks():
            self.digest.extend(chunk)
            steps = [record for record in chunk if type(record) is Step]
            usages = map(self._usage, steps)
            self._troughs.extend([step.step for step in steps], [-usage.peak for usage in usages if usage])
            self._recent.extend(steps[-_RECENT_STEPS:])
        if self.digest.calls:
            self.call_rate.add(self.digest.calls)
        self.digest.stacks = self._trace.read_side_file()

    def _usage(self, step: Step) -> Usage | None:
        """Return the memory that counts against the limit: reserved on a device, and resident on a CPU."""
        if self.is_on_device:
            return step.reserved
        return step.rss

    def memory_now(self) -> int | None:
        if self.digest.pulse and not self.is_on_device:
            return self.digest.pulse.rss
        step = self.digest.steps.last
        usage = step and self._usage(step)
        return usage.end if usage else None

    def memory_over_time(self) -> list[int]:
        """Return the peaks of equal stretches of steps."""
        return [-size for size in self._troughs.values]

    def seconds_per_step(self) -> float | None:
        """Return the recent pace, with evaluation and saving. Of the first step, only its end counts."""
        if len(self._recent) < 2:
            return None
        first, last = self._recent[0], self._recent[-1]
        return (last.at - first.at) / max(last.step - first.step, 1) / SECOND


class FollowedRun:
    """A folder's latest run, with each rank as it appears."""

    def __init__(self, path: Path) -> None:
        self.ranks: dict[int, FollowedRank] = {}
        self._path = path
        self._files: list[Path] | None = None

    def refresh(self) -> Summary | None:
        """Read what is new, and summarize. Returns None until the run has begun. Raises `TraceError`."""
        self._find_ranks()
        if not self.ranks:
            return None
        for rank in self.ranks.values():
            rank.read()
        return merge(self.ranks[number].digest for number in sorted(self.ranks))

    def why_silent(self, summary: Summary) -> str | None:
        """Return the reason, if no rank that may still run is writing any more."""
        notes = [self.ranks[rank.rank].digest.notes.get("trace") for rank in summary.ranks if rank.status == "running"]
        if summary.status == "running" and notes and all(notes):
            return notes[0]
        return None

    def utilisation(self) -> float | None:
        """Return the mean utilisation in percent, over the GPUs that tell it."""
        pulses = (rank.digest.pulse for rank in self.ranks.values())
        known = [pulse.utilisation for pulse in pulses if pulse and pulse.utilisation is not None]
        if not known:
            return None
        return mean(known)

    def _find_ranks(self) -> None:
        files = trace_files(self._path)
        if files == self._files:
            return
        traces = find_run(self._path) if files else []
        earlier = {(number, rank.digest.header.run): rank for number, rank in self.ranks.items()}
        self.ranks, self._files = {}, None
        world_size = None
        for trace in traces:
            if trace.header:
                number, world_size = trace.header.rank, trace.header.world_size
                self.ranks[number] = earlier.get((number, trace.header.run)) or FollowedRank(trace)
        # A file has no header for a moment, so the names alone say nothing until every rank is there.
        is_whole = len(self.ranks) == world_size and all(file.stat().st_size for file in files)
        if self.ranks and (is_whole or self._path.is_file()):
            self._files = files
