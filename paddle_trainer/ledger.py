"""What the processes of one `paddle-trainer run` share: where to trace, and a file in which each says what it did."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from paddle_trainer.language import Phrase, joined, speaking, tr
from paddle_trainer.language.streams import encoding_of, language_for
from paddle_trainer.runtime.descriptors import STANDARD_ERROR, file_behind_standard_error
from paddle_trainer.runtime.shell import command_line

LEDGER = "PADDLE_TRAINER_LEDGER"
ROOT = "PADDLE_TRAINER_ROOT"  # the id of the process that `run` became
MEMORY_BUDGET = "PADDLE_TRAINER_MEMORY_BUDGET"
RECOMPUTE_LAYERS = "PADDLE_TRAINER_RECOMPUTE_LAYERS"
_CHOSEN = "PADDLE_TRAINER_TRACE_DIR"
_DEFAULT = "PADDLE_TRAINER_DEFAULT_DIR"
_FIRST_ERROR_FILE = "PADDLE_TRAINER_STDERR"
NO_MODEL = Phrase("no predictor ran, and no paddle.nn.Layer with parameters predicted, or trained on the main thread")
_NO_PADDLE = Phrase("no Python process imported Paddle, or it was started with -E, -I, -S or a PYTHONPATH of its own")
_MOST_RUNS = 5


class FailedProcess(NamedTuple):
    """A process that an exception has ended."""

    error: str  # in a word
    words: str  # in a line, if it is a rank whose errors go to a log
    is_first_cause: bool  # surely, and not the result of another rank's failure
    rank: str | None
    log: str | None  # where its errors go, if not to the standard error of `run`. Empty if that has no name.


def open_ledger(trace_dir: str | None) -> bool:
    """Start a ledger for this process and its children. Returns False if an outer `run` has one open already."""
    if trace_dir:
        os.environ[_CHOSEN] = str(Path(trace_dir).expanduser().absolute())
    if Path(os.environ.get(LEDGER, "")).is_file():
        return False
    descriptor, path = tempfile.mkstemp(prefix="paddle-trainer-")
    os.close(descriptor)
    os.environ |= {LEDGER: path, ROOT: str(os.getpid()), _DEFAULT: str(Path("trace").absolute())}
    os.environ[_FIRST_ERROR_FILE] = file_behind_standard_error()
    return True


def chosen_folder() -> Path | None:
    """Return the folder that `--trace-dir` named, if any."""
    if _CHOSEN not in os.environ:
        return None
    return Path(os.environ[_CHOSEN])


def default_folder() -> Path:
    return Path(os.environ.get(_DEFAULT, "trace"))


def note_trace(path: Path) -> None:
    _note("trace", str(path))


def note_reason(reason: str | Phrase) -> None:
    """Record why nothing may have been traced. The last one given is the most exact."""
    if reason is NO_MODEL:  # Each process that imports Paddle notes this one, so any other says more.
        _note("no_model", "")
    else:
        _note("reason", _readable(reason))


def note_failure(failure: FailedProcess) -> None:
    _note("failure", json.dumps(failure))


def own_log() -> str | None:
    """Return this process's `FailedProcess.log`."""
    if file_behind_standard_error() == os.environ.get(_FIRST_ERROR_FILE):
        return None
    path = Path(f"/proc/self/fd/{STANDARD_ERROR}").resolve()
    return str(path) if path.is_file() else ""


def _note(kind: str, text: str) -> None:
    path = os.environ.get(LEDGER)
    if path:
        with contextlib.suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(json.dumps([kind, text]) + "\n")


def close_ledger() -> None:
    """Say where the traces are. Of the processes that try, the one that removes the file speaks."""
    if file_behind_standard_error() != os.environ.get(_FIRST_ERROR_FILE):  # the program has put its own there
        return
    with contextlib.suppress(OSError):
        path = Path(os.environ[LEDGER])
        entries = _read_entries(path)
        path.unlink()
        traces = [Path(text) for kind, text in entries if kind == "trace" and Path(text).is_file()]
        failures = [FailedProcess(*json.loads(text)) for kind, text in entries if kind == "failure"]
        has_said_why = _say_why_a_rank_failed(failures)
        if traces:
            _say_where(traces)
        elif not has_said_why:
            _say_why_nothing_was_traced(entries, failures)


def _read_entries(path: Path) -> list[list[str]]:
    """Windows appends in two steps, so a line may have been partly written over by another process's."""
    entries = []
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, list)]


def _say_why_a_rank_failed(failures: list[FailedProcess]) -> bool:
    """Repeat the error that ended a launcher's job. The launcher shows only the end of one rank's log, of any rank."""
    hidden = [failure for failure in failures if failure.words]
    if not hidden:
        return False
    first = max(hidden, key=lambda failure: failure.is_first_cause)
    if first.log:
        say(tr("rank {rank} failed (its log is {log}): {error}", rank=first.rank, log=first.log, error=first.words))
    else:
        say(tr("rank {rank} failed: {error}", rank=first.rank, error=first.words))
    return True


def _say_why_nothing_was_traced(entries: list[list[str]], failures: list[FailedProcess]) -> None:
    reasons = [text for kind, text in entries if kind == "reason"]
    if failures and not reasons:
        say(tr("the job ended with {error}, and left no trace.", error=failures[0].error))
        return
    reason: str | Phrase = _NO_PADDLE
    if reasons:
        reason = reasons[-1]
    elif any(kind == "no_model" for kind, _ in entries):
        reason = NO_MODEL
    say(tr("nothing was traced: {reason}.", reason=reason))


def _say_where(traces: list[Path]) -> None:
    """Print a line for each run. A folder stands for its latest run, so an earlier one is named by its file."""
    runs = list({(path.parent, path.name.partition(".")[0]): path for path in traces}.values())
    latest = {path.parent: path for path in runs}
    for path in runs[-_MOST_RUNS:]:
        place = path
        if latest[path.parent] == path:
            place = path.parent
        command = command_line("paddle-trainer", "summary", str(place))
        say(tr("the trace is in {place}. To read it: {command}", place=place, command=command))


def say(message: str) -> None:
    line = _readable(message)
    if not line.isprintable():
        line = repr(line)
    line = f"paddle-trainer: {line}\n"  # no message: the command's name
    if sys.platform == "win32":  # a console would read the bytes of a path in its own code page, such as GBK
        print(line, end="", file=sys.stderr, flush=True)
    else:
        os.write(STANDARD_ERROR, line.encode(encoding_of(sys.__stderr__), "backslashreplace"))


def _readable(message: str | Phrase) -> str:
    """Say a message in a language that standard error can carry."""
    with speaking(language_for(sys.__stderr__)):
        return str(joined([message], "lines"))
