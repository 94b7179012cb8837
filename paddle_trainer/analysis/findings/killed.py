"""The post-mortem of a process, or a loader worker, that died without an exception."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, Headroom, RankSummary
from paddle_trainer.analysis.findings.near_limit import is_tight, relieve_host
from paddle_trainer.analysis.headroom import headroom_under, tightest
from paddle_trainer.analysis.wording import describe_place, describe_room
from paddle_trainer.host.identity import oom_kills_since_start
from paddle_trainer.units import format_bytes

_OUTSIDE_CAUSES = (
    "Look in the job's log for a time limit, a pre-emption, a kill by hand or a crash in native code. "
    "resume_from_checkpoint=True goes on from the last checkpoint."
)
_WORKER_ADVICE = {
    "SIGSEGV": "Workers crash when the collator makes Paddle tensors: return numpy arrays from it.",
    "SIGBUS": "Workers pass batches through /dev/shm, which may be full: enlarge it.",
}
_WITHOUT_WORKERS = "dataloader_num_workers=0 loads in the main process, where a fault shows its traceback."


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    worker = digest.failure if digest.failure and digest.failure.cause == "worker_died" else None
    if not worker and rank.status != "killed":
        return
    place = describe_place(rank.last.stage, rank.last.step, rank.last.phase)
    if worker:
        event = f"A loader worker died{f' of {worker.signal}' if worker.signal else ''} {place}."
        advice = f"{_WORKER_ADVICE.get(worker.signal or '', '')} {_WITHOUT_WORKERS}".lstrip()
    else:
        event = f"The trace stops {place}." if rank.status_doubt else f"The process died {place}, with no exception."
        advice = _OUTSIDE_CAUSES
    room = _last_room(digest)
    could_be_the_kernel = not worker or worker.signal in (None, "SIGKILL")
    suspicion = _suspicion(digest, room) if could_be_the_kernel else None
    yield Finding(
        id="killed",
        severity="warning" if rank.status_doubt else "error",
        message=" ".join([event, *_last_memory(digest, room), suspicion or "Nothing points to a lack of memory."]),
        advice=relieve_host(digest, rank) if suspicion else advice,
        evidence={"rss_bytes": room.own_bytes, "limit_bytes": room.limit_bytes} if room else {},
    )


def _last_room(digest: Digest) -> Headroom | None:
    step = digest.steps.last
    latest = digest.failure or digest.pulse
    rss = latest.rss if latest else step.rss.end if step and step.rss else None
    pulse_limit = digest.pulse.limit if digest.pulse and not digest.failure else None
    limit = pulse_limit or tightest(digest.room.limits, on_device=False)
    return headroom_under(limit, rss) if limit and rss else None


def _last_memory(digest: Digest, room: Headroom | None) -> Iterator[str]:
    if room:
        yield f"Last seen: {format_bytes(room.own_bytes)} resident, {describe_room(room)}."
    device = tightest(digest.room.limits, on_device=True)
    if device and digest.position and digest.position.tensors and not digest.failure:
        yield f"Tensors took {format_bytes(digest.position.tensors)} of the device's {format_bytes(device.bytes)}."


def _suspicion(digest: Digest, room: Headroom | None) -> str | None:
    """The kernel counts its kills but does not name the victims, and its counters go on after the run."""
    in_cgroup, on_host = oom_kills_since_start(digest.header.process)
    tight = room is not None and is_tight(room)
    if in_cgroup or (on_host and tight and in_cgroup is None):
        scope = "in its cgroup" if in_cgroup else "on this host"
        verdict = "the likely cause" if tight else "memory rose suddenly, or the victim was another process"
        return f"The kernel's out-of-memory killer has struck {scope} since the run began: {verdict}."
    if not tight:
        return None
    if room and room.kind.startswith("rlimit"):
        return "That is close to the limit, and native code aborts when an allocation fails."
    count = "is out of reach" if in_cgroup is None and on_host is None else "does not confirm it"
    return f"That is close to the limit, but the kernel's count of kills {count}."
