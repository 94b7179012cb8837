"""Whether a rank still runs, and otherwise how it ended."""

import time
from itertools import takewhile
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Status
from paddle_trainer.host.processes import is_running
from paddle_trainer.trace.frames import is_plumbing
from paddle_trainer.trace.records import Stacks
from paddle_trainer.units import format_duration


class Ending(NamedTuple):
    status: Status
    doubt: str | None = None
    error: str | None = None
    exit_status: int | None = None
    signal: str | None = None


def find_ending(digest: Digest) -> Ending:
    failure, exited = digest.failure, digest.exit
    exit_status = exited.status if exited and exited.status > 0 else None
    if failure:
        status: Status = "out_of_memory" if failure.cause == "out_of_memory" else "failed"
        return Ending(status, error=failure.error, exit_status=exit_status)
    if exited and exited.status:
        status = "out_of_memory" if exited.is_out_of_memory else "failed"
        return Ending(status, error=exited.error or "SystemExit", exit_status=exit_status)
    if "trace" in digest.notes:
        return Ending("running", f"The trace does not show how the run ended. {digest.notes['trace']}")
    if exited or (digest.last_stage and not digest.open_stages):
        return Ending("finished")
    return _ending_without_a_record(digest)


def _ending_without_a_record(digest: Digest) -> Ending:
    stacks, running = digest.stacks, is_running(digest.header.process)
    if stacks and (stacks.crash or (stacks.signal and not running)):
        return Ending("finished") if _was_an_idle_worker(stacks) else Ending("killed", signal=stacks.signal)
    if running is not None:
        return Ending("running" if running else "killed")
    # However long the silence, a mount that has not been synced, or an old copy, would look the same.
    silence = time.time_ns() - digest.header.started - digest.last_sign_of_life
    return Ending(
        "running",
        f"Cannot tell from here whether it still runs: it was traced on {digest.header.process.host}, which is another "
        f"host or container, has rebooted, or hides it. "
        f"This file was last written {format_duration(max(silence, 0))} ago.",
    )


def _was_an_idle_worker(stacks: Stacks) -> bool:
    """SIGTERM is how a `multiprocessing.Pool` ends its workers once they have done the program's tasks."""
    inside = list(takewhile(lambda frame: frame.function != "_bootstrap", stacks.at_signal))
    is_a_child = len(inside) < len(stacks.at_signal)
    return stacks.signal == "SIGTERM" and is_a_child and all(is_plumbing(frame.file) for frame in inside)
