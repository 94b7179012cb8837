"""Opens traces, and finds the files that belong to a run."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from paddle_trainer.trace.errors import TraceError
from paddle_trainer.trace.lines import Advance, read_body, read_header
from paddle_trainer.trace.records import AnyRecord, Header

_RANK_FILE = re.compile(r".+\.rank\d+\.jsonl")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}") from None


@dataclass(frozen=True)
class Trace:
    """One rank's trace. Iterating reads the file afresh, in constant memory, from the header on."""

    path: Path
    header: Header | None  # None if the file was cut inside its first line

    def __iter__(self) -> Iterator[AnyRecord]:
        return read_records(self)


def read_records(trace: Trace, advance: Advance = lambda size: None) -> Iterator[AnyRecord]:
    return chain.from_iterable(read_chunks(trace, advance))


def read_chunks(trace: Trace, advance: Advance = lambda size: None) -> Iterator[list[AnyRecord]]:
    """The records, about a thousand at a time."""
    with _opened(trace.path) as file:
        header = read_header(trace.path, file)
        if header is not None:
            advance(file.tell())
            yield [header]
            yield from read_body(trace.path, file, advance)


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace file. For an output folder or a trace folder, open the first rank of its latest run."""
    return find_run(path)[0]


def find_run(path: str | os.PathLike[str]) -> list[Trace]:
    """The one trace that a file names, or every rank of a folder's latest run, in order of rank."""
    try:
        return _find_run(Path(path))
    except OSError as error:  # such as a folder on the way that may not be entered
        raise TraceError(f"Cannot read {path}: {error.strerror}") from None


def _find_run(path: Path) -> list[Trace]:
    if path.is_file():
        return [_open(path)]
    if not path.is_dir():
        raise TraceError(f"No trace at {path}: looked for an output folder, a trace folder or a .jsonl trace file")
    traces = list(_traces_in(path))
    if not traces:
        raise TraceError(
            f"No trace in {path}: looked for *.jsonl there and in its folder trace/ (was skip_memory_metrics=False?)"
        )
    return _latest_run(traces)


def _open(path: Path) -> Trace:
    with _opened(path) as file:
        return Trace(path, read_header(path, file))


def _traces_in(folder: Path) -> Iterator[Trace]:
    # One level further down holds ranks that were gathered into a folder for each host.
    for patterns in (("*.jsonl", "trace/*.jsonl"), ("*/*.rank*.jsonl", "trace/*/*.rank*.jsonl")):
        paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        found = [trace for trace in map(_open_if_ours, paths) if trace is not None]
        if found:
            yield from found
            return


def _open_if_ours(path: Path) -> Trace | None:
    if path.name.startswith("._"):  # macOS leaves these beside copied files
        return None
    try:
        trace = _open(path)
    except TraceError:
        if _RANK_FILE.fullmatch(path.name):
            raise
        return None  # output folders hold other .jsonl files too
    return trace if trace.header or _RANK_FILE.fullmatch(path.name) else None


def _latest_run(traces: list[Trace]) -> list[Trace]:
    runs: defaultdict[str, dict[int, Trace]] = defaultdict(dict)
    started: dict[str, tuple[int, int]] = {}
    for trace in traces:
        if header := trace.header:
            runs[header.run][header.rank] = trace
            # Hosts' clocks differ, so a run is dated by its lowest rank alone.
            started[header.run] = min(
                started.get(header.run, (header.rank, header.started)), (header.rank, header.started)
            )
    if not runs:
        return traces[-1:]
    latest = runs[max(runs, key=lambda run: started[run][1])]
    return [latest[rank] for rank in sorted(latest)]
