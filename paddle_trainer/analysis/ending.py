"""Whether a rank still runs and, if not, how and where it ended."""

import time
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Place, Status
from paddle_trainer.host.identity import is_running
from paddle_trainer.units import SECOND, format_duration

_LONGEST_SILENCE = 60 * SECOND  # a live run writes twice a second; the rest allows for clocks and for copying


class Ending(NamedTuple):
    status: Status
    doubt: str | None = None


def find_ending(digest: Digest) -> Ending:
    if failure := digest.failure:
        return Ending("out_of_memory" if failure.cause == "out_of_memory" else "failed")
    if note := digest.notes.get("trace"):
        return Ending("running", f"The trace does not show how the run ended. {note}")
    if digest.last_stage and not digest.open_stages:
        return Ending("finished")
    running = is_running(digest.header.process)
    if running is not None:
        return Ending("running" if running else "killed")
    silence = time.time_ns() - digest.header.started - last_sign_of_life(digest)
    return Ending(
        "killed" if silence > _LONGEST_SILENCE else "running",
        f"Cannot tell from here whether it still runs: it was traced on {digest.header.process.host}, which is another "
        f"host or container, has rebooted, or hides it. "
        f"This file was last written {format_duration(max(silence, 0))} ago.",
    )


def last_sign_of_life(digest: Digest) -> int:
    signs = (digest.pulse, digest.position, digest.steps.last, *digest.open_stages)
    return max((sign.at for sign in signs if sign), default=0)


def last_place(digest: Digest) -> Place:
    if known := digest.failure or (digest.position if digest.open_stages else None):
        return Place(stage=known.stage, step=known.step, phase=known.phase)
    stage = digest.open_stages[-1] if digest.open_stages else digest.last_stage
    step = max((record.step for record in (stage, digest.steps.last) if record), default=0)
    return Place(stage=stage.stage if stage else "init", step=step, phase="other")
