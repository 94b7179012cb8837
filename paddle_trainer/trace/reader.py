"""Finds the trace files that belong to a run, and opens them."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from paddle_trainer.language import tr
from paddle_trainer.trace.calls_file import read_calls_file
from paddle_trainer.trace.decoding import BodyReader, error_at, holds_other_json, read_header
from paddle_trainer.trace.decoding import TraceError as TraceError
from paddle_trainer.trace.records import AnyRecord, Calls, Header, Stacks
from paddle_trainer.trace.side_file import read_side_file

_RANK_FILE = re.compile(r".+\.rank\d+\.jsonl")
_MACOS_METADATA = "._"  # macOS leaves such files beside those that it copies
# One level further down holds ranks that were gathered into a folder for each host.
_PATTERNS_BY_LEVEL = (("*.jsonl", "trace/*.jsonl"), ("*/*.rank*.jsonl", "trace/*/*.rank*.jsonl"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise TraceError(tr("Cannot read {path}: {reason}", path=path, reason=error.strerror)) from None


def _ignore_progress(size: int) -> None:
    """Do nothing. Unlike a lambda, it lets a trace be pickled."""


@dataclass(frozen=True)
class Trace:
    """One rank's trace. Iterating reads the file afresh, in constant memory, from the header on."""

    path: Path
    header: Header | None  # None if the file was cut inside its first line
    on_read: Callable[[int], object] = field(default=_ignore_progress, repr=False, compare=False)  # gets byte counts

    @property
    def size(self) -> int:
        with _opened(self.path) as file:
            return file.seek(0, os.SEEK_END)

    def __iter__(self) -> Iterator[AnyRecord]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[AnyRecord]]:
        """Yield the records, about a thousand at a time."""
        calls = read_calls_file(self.path)  # first, since a run that ends moves it into the trace
        with _opened(self.path) as file:
            header = read_header(self.path, file)
            if header is None:
                return
            self.on_read(file.tell())
            yield [header, *calls]
            yield from BodyReader(self.path, header, file.tell()).read_chunks(file, self.on_read, may_grow=False)
        stacks = self.read_side_file()
        if stacks:
            yield [stacks]

    def read_side_file(self) -> Stacks | None:
        return read_side_file(self.path, self.whole_header().process.thread)

    def whole_header(self) -> Header:
        """Return the header, or raise `TraceError` if the file has none."""
        if self.header is None:
            raise error_at(self.path, 1, tr("the file ends inside its header, so it holds nothing of the run"))
        return self.header


class TraceFollower:
    """Reads a growing trace. The file is opened anew each time, which is when NFS checks for changes."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._has_calls = False  # in the trace itself. The file beside it is then out of date, if it is still there.
        with _opened(trace.path) as file:
            read_header(trace.path, file)
            self._body = BodyReader(trace.path, trace.whole_header(), file.tell())

    def new_chunks(self) -> Iterator[list[AnyRecord]]:
        """Yield the records that were added since the last call, and those that are rewritten."""
        if not self._has_calls:
            yield read_calls_file(self._trace.path)
        with _opened(self._trace.path) as file:
            for chunk in self._body.read_chunks(file, self._trace.on_read, may_grow=True):
                self._has_calls |= Calls in map(type, chunk)
                yield chunk
            yield self._body.read_rewritten_lines(file)


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace file. For an output folder or a trace folder, open the first rank of its latest run."""
    return find_run(path)[0]


def find_run(path: str | os.PathLike[str]) -> list[Trace]:
    """Open the one trace that a file names, or every rank of a folder's latest run, in order of rank."""
    try:
        return _find_run(Path(path))
    except OSError as error:  # such as a folder on the way that may not be entered
        raise TraceError(tr("Cannot read {path}: {reason}", path=path, reason=error.strerror)) from None


def trace_files(path: Path) -> list[Path]:
    """List the files that `find_run` could open, judged by their names alone."""
    try:
        if path.is_file():
            return [path]
        files = {file for patterns in _PATTERNS_BY_LEVEL for file in _files_matching(path, patterns)}
    except OSError:
        return []
    return sorted(file for file in files if _RANK_FILE.fullmatch(file.name))


def _files_matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    paths = chain.from_iterable(map(folder.glob, patterns))
    return sorted(path for path in paths if path.is_file() and not path.name.startswith(_MACOS_METADATA))


def _find_run(path: Path) -> list[Trace]:
    if path.is_file():
        return [_open(path)]
    if not path.is_dir():
        raise TraceError(
            tr(
                "No trace at {path}: looked for an output folder, a trace folder or a .jsonl trace file{hint}",
                path=path,
                hint=_point_to_a_run_in(path.parent),
            )
        )
    for patterns in _PATTERNS_BY_LEVEL:
        traces = [trace for trace in map(_open_if_trace, _files_matching(path, patterns)) if trace is not None]
        if traces:
            return _latest_run(traces)
    hint = _point_to_a_run_in(path) or tr(
        ". A job leaves none if it fails before training begins, or if tracing is off"
    )
    raise TraceError(
        tr("No trace in {path}: looked for *.jsonl there and in its folder trace/{hint}", path=path, hint=hint)
    )


def _point_to_a_run_in(folder: Path) -> str:
    found = next(folder.glob("*/trace/*.rank*.jsonl"), None)
    if found is None:
        return ""
    return tr(". There is one in {folder}", folder=found.parent.parent)


def _open(path: Path) -> Trace:
    with _opened(path) as file:
        return Trace(path, read_header(path, file))


def _open_if_trace(path: Path) -> Trace | None:
    """Open a .jsonl file of an output folder, unless it is one of the program's own."""
    is_named_like_a_trace = _RANK_FILE.fullmatch(path.name) is not None
    try:
        trace = _open(path)
    except TraceError:
        if not is_named_like_a_trace:
            return None
        with _opened(path) as file:
            if holds_other_json(file):
                return None
        raise  # if a damaged trace were passed over, an older run would be shown
    if trace.header is None and not is_named_like_a_trace:
        return None
    return trace


def _latest_run(traces: list[Trace]) -> list[Trace]:
    runs: defaultdict[str, dict[int, Trace]] = defaultdict(dict)
    for trace in traces:
        if trace.header is not None:
            runs[trace.header.run][trace.header.rank] = trace
    if not runs:
        return traces[-1:]
    # Hosts' clocks differ, so a run is dated by its lowest rank alone.
    latest = max(runs.values(), key=lambda ranks: ranks[min(ranks)].whole_header().started)
    return [latest[rank] for rank in sorted(latest)]
