"""Tells where a rank was last, whether it still runs or stands still, and otherwise how it ended."""

import time
from itertools import takewhile

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Ending, Place, Status
from paddle_trainer.analysis.stuck import stuck_frames
from paddle_trainer.analysis.wording import Message, say
from paddle_trainer.host.processes import is_running
from paddle_trainer.trace.frames import is_plumbing
from paddle_trainer.trace.records import Frame, Stacks, Stall
from paddle_trainer.units import SECOND


def find_ending(digest: Digest) -> Ending:
    failure, exited, exit_status = digest.failure, digest.exit, None
    if exited and exited.status > 0:
        exit_status = exited.status
    if failure:
        return _failed(failure.error, exit_status, is_out_of_memory=failure.cause == "out_of_memory")
    if exited and exited.status:
        return _failed(exited.error or "SystemExit", exit_status, is_out_of_memory=exited.is_out_of_memory)
    if "trace" in digest.notes:
        return _in_doubt(Message("doubt.trace_stopped", reason=digest.notes["trace"]))
    if exited or (digest.last_stage and not digest.open_stages):
        return Ending(status="finished")
    return _ending_without_a_record(digest)


def _failed(error: str, exit_status: int | None, *, is_out_of_memory: bool) -> Ending:
    return Ending(status="out_of_memory" if is_out_of_memory else "failed", error=error, exit_status=exit_status)


def _in_doubt(reason: Message) -> Ending:
    return Ending(status="running", status_doubt=say(reason))


def _ending_without_a_record(digest: Digest) -> Ending:
    stacks, running = digest.stacks, is_running(digest.header.process)
    if stacks and stacks.may_be_handled and running:
        return Ending(status="running")
    if stacks and (stacks.crash or (stacks.signal and not running)):
        if _was_an_idle_worker(stacks):
            return Ending(status="finished")
        return Ending(status="killed", signal=stacks.signal)
    if running is None:
        # However long the silence, a mount that has not been synced, or an old copy, would look the same.
        silence = max(_now(digest) - digest.last_sign_of_life, 0)
        return _in_doubt(Message("doubt.other_host", host=digest.header.process.host, silence=silence))
    if running:
        return Ending(status="running")
    return Ending(status="killed")


def _now(digest: Digest) -> int:
    """Return the present on the trace's clock."""
    return time.time_ns() - digest.header.started


def _was_an_idle_worker(stacks: Stacks) -> bool:
    """Recognise the SIGTERM by which a `multiprocessing.Pool` ends workers that have done the program's tasks."""
    inside = list(takewhile(lambda frame: frame.function != "_bootstrap", stacks.at_signal))
    is_a_child = len(inside) < len(stacks.at_signal)
    return stacks.signal == "SIGTERM" and is_a_child and all(is_plumbing(frame.file) for frame in inside)


def open_stall(digest: Digest, ending: Ending) -> Stall | None:
    """Return the stall that has not ended. It lasts until now or, if that is uncertain, as long as the trace shows."""
    stall = digest.stalls.open or _stall_in_side_file(digest)
    if stall is None or ending.status == "finished" or (digest.steps.last and digest.steps.last.at > stall.at):
        return None
    if digest.failure:
        return stall
    if ending.status == "running" and not ending.status_doubt:
        return replace(stall, at=max(stall.at, _now(digest)))
    return replace(stall, at=max(stall.at, digest.last_sign_of_life))


def _stall_in_side_file(digest: Digest) -> Stall | None:
    """Make a stall of dumped stacks. While native code keeps the GIL, no record can be written."""
    stacks = digest.stacks
    if stacks is None or stacks.crash or not stacks.threads:
        return None
    place, since = _last_position(digest), digest.last_move
    return Stall(
        at=since + round(digest.stall_seconds * SECOND),
        since=since,
        stage=place.stage,
        step=place.step,
        phase=place.phase,
        threads=stacks.threads,
        held_gil=True,
    )


def last_place(digest: Digest, status: Status, stall: Stall | None) -> Place:
    place = replace(_last_position(digest), stack=_last_stack(digest, status, stall))
    if status == "running":
        return replace(place, seconds_ago=max(_now(digest) - digest.last_move, 0) / SECOND)
    return place


def _last_position(digest: Digest) -> Place:
    failure, position, step = digest.failure, digest.position, digest.steps.last
    if digest.has_died_in_a_call and digest.calls and digest.calls.out_of_memory:
        failed = digest.calls.out_of_memory
        return Place(stage="test", step=0, phase="forward", predictor=failed.predictor, call=failed.call.number)
    if failure:
        return Place(stage=failure.stage, step=failure.step, phase=failure.phase)
    if position and digest.open_stages:
        is_stale = step and position.step < step.step and position.at < step.at
        if not is_stale:
            place = Place(stage=position.stage, step=position.step, phase=position.phase)
            return replace(place, predictor=position.predictor, call=position.call)
    stage = next(reversed(digest.open_stages), digest.last_stage)
    number = max((record.step for record in (stage, step) if record), default=0)
    if stage is None:
        return Place(stage="init", step=number, phase="other")
    return Place(stage=stage.stage, step=number, phase="other")


def _last_stack(digest: Digest, status: Status, stall: Stall | None) -> list[Frame]:
    stacks = digest.stacks
    if stall and not (stacks and stacks.crash):
        return stuck_frames(stall)
    if stacks is None or status == "finished":
        return []
    if stacks.threads:
        return stacks.threads[0].frames
    return stacks.at_signal
