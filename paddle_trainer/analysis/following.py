"""Follows a run as its files grow. Each look costs only what is new, however long the run already is."""

from collections import deque
from pathlib import Path
from statistics import mean

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Summary
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.analysis.summary import merge, open_digest
from paddle_trainer.trace.reader import Trace, TraceFollower, find_run, trace_files
from paddle_trainer.trace.records import Step
from paddle_trainer.units import SECOND

_RECENT_STEPS = 200


class FollowedRank:
    def __init__(self, trace: Trace) -> None:
        self.digest: Digest = open_digest(trace)
        self._trace, self._follower = trace, TraceFollower(trace)
        self._troughs = Floors()  # of the negated sizes
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_STEPS)  # steps, and when they ended

    @property
    def is_on_device(self) -> bool:
        return self.digest.header.device != "cpu"

    def read(self) -> None:
        for chunk in self._follower.new_chunks():
            self.digest.extend(chunk)
            steps = [record for record in chunk if type(record) is Step]
            usages = [step.reserved if self.is_on_device else step.rss for step in steps]
            self._troughs.extend([step.step for step in steps], [-usage.peak for usage in usages if usage])
            self._recent.extend((step.step, step.at) for step in steps[-_RECENT_STEPS:])
        self.digest.stacks = self._trace.read_side_file()

    def memory(self) -> list[int]:
        """The peaks of equal stretches of steps: reserved bytes on a device, and resident bytes on a CPU."""
        return [-size for size in self._troughs.values]

    def seconds_per_step(self) -> float | None:
        """Of late, with evaluation and saving. The first step is left out, since only its end counts."""
        if len(self._recent) < 2:
            return None
        (first, began), (last, ended) = self._recent[0], self._recent[-1]
        return (ended - began) / max(last - first, 1) / SECOND


class FollowedRun:
    """A folder's latest run, with each rank as it appears."""

    def __init__(self, path: Path) -> None:
        self.ranks: dict[int, FollowedRank] = {}
        self._path = path
        self._files: list[Path] | None = None

    def look(self) -> Summary | None:
        """None until the run has begun. Raises `TraceError`."""
        self._find_ranks()
        for rank in self.ranks.values():
            rank.read()
        return merge(self.ranks[number].digest for number in sorted(self.ranks)) if self.ranks else None

    def why_silent(self, summary: Summary) -> str | None:
        """If no rank that may still run is writing any more."""
        notes = [self.ranks[rank.rank].digest.notes.get("trace") for rank in summary.ranks if rank.status == "running"]
        return notes[0] if summary.status == "running" and notes and all(notes) else None

    def utilisation(self) -> float | None:
        """In percent, over the cards that tell it."""
        pulses = (rank.digest.pulse for rank in self.ranks.values())
        known = [pulse.utilisation for pulse in pulses if pulse and pulse.utilisation is not None]
        return mean(known) if known else None

    def _find_ranks(self) -> None:
        files = trace_files(self._path)
        if files == self._files:
            return
        traces = find_run(self._path) if files else []
        headers = {trace.header.rank: (trace, trace.header.run) for trace in traces if trace.header}
        earlier = {(number, rank.digest.header.run): rank for number, rank in self.ranks.items()}
        self.ranks = {
            number: earlier.get((number, run)) or FollowedRank(trace) for number, (trace, run) in headers.items()
        }
        # A file has no header for a moment, so the names alone say nothing until every rank is there.
        is_whole = any(len(headers) == trace.header.world_size for trace in traces[:1] if trace.header)
        is_settled = self._path.is_file() or (is_whole and all(file.stat().st_size for file in files))
        self._files = files if is_settled and headers else None
