"""The post-mortem of a process, or a loader worker, that died without an exception."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Headroom, RankSummary
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.inputs import input_evidence, input_sentence, input_when_killed, with_input_advice
from paddle_trainer.analysis.findings.pressure import relieve_host
from paddle_trainer.analysis.findings.resuming import ways_to_resume
from paddle_trainer.analysis.headroom import headroom_under, tightest
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.phrases import line_phrase, place_phrase, room_phrase
from paddle_trainer.host.processes import oom_kills_since_start
from paddle_trainer.trace.frames import users_line
from paddle_trainer.trace.records import LIMITS_THAT_RAISE, SharedMemory
from paddle_trainer.units import GIB, MIB

_FIRST_VERSION_WITH_SIGNALS = (1, 2)
_SILENT_DEATHS = {"win32": "killed.on_windows", "darwin": "killed.by_signal"}  # Linux notes all other signals
_ADVICE_FOR_SIGNALS = {"SIGHUP": Advice("keep_terminal"), "SIGXCPU": Advice("more_cpu_time")}
_ROOM_FOR_BATCHES = 2  # times those in flight: later ones may be larger, and evaluation has a loader of its own
_ADVICE_FOR_WORKERS = {"SIGSEGV": Advice("numpy_batches"), "SIGBUS": Advice("shared_memory")}


class _Death(NamedTuple):
    """What is known of how a process died."""

    sentences: list[Message]
    advice: list[Advice]  # unless memory is to blame
    signal: str | None
    lack_of_memory: Message | None  # what points to it
    otherwise: str = "killed.not_memory"


def killed(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Say how and where it died, and whether memory is to blame."""
    room = _last_room(digest)
    place = place_phrase(rank.last.stage, rank.last.step, rank.last.phase)
    if digest.failure and digest.failure.shared_memory:
        yield _bus_error(digest, rank, digest.failure.shared_memory, place)
        return
    if digest.failure and digest.failure.cause == "worker_died":
        death = _death_of_worker(digest, digest.failure.signal, place, room)
    elif rank.status == "killed":
        death = _death_of_process(digest, rank, place, room)
    else:
        return
    advice = death.advice
    unusual = input_when_killed(digest, rank.last.stage) if rank.status == "killed" else None
    if death.lack_of_memory:
        advice = with_input_advice(digest, unusual, relieve_host(digest, rank))
    verdict = death.lack_of_memory or Message(death.otherwise)
    sentences = [*death.sentences, input_sentence(unusual), *_last_memory(digest, room), verdict]
    evidence: EvidenceByName = {"signal": death.signal, **input_evidence(unusual)}
    if room:
        evidence = {"rss_bytes": room.own_bytes, "limit_bytes": room.limit_bytes, **evidence}
    yield Diagnosis("killed", "error", sentences, [*advice, *ways_to_resume(digest, rank)], evidence)


def _bus_error(digest: Digest, rank: RankSummary, shared: SharedMemory, place: Message) -> Diagnosis:
    """Set /dev/shm against the batches in flight. A worker that writes past its end dies of SIGBUS."""
    sentences = [
        Message("killed.worker_of_signal", signal="SIGBUS", place=place),
        Message("shared_memory", size=shared.bytes, free=shared.free),
    ]
    advice = [Advice("no_workers", {"dataloader_num_workers": 0})]
    evidence: dict[str, int | str] = {"signal": "SIGBUS", "shm_bytes": shared.bytes, "shm_free_bytes": shared.free}
    if shared.batch_bytes is None:
        advice.insert(0, Advice("shared_memory"))
        return Diagnosis("killed", "error", sentences, [*advice, *ways_to_resume(digest, rank)], evidence)
    batches = shared.batches * shared.ranks
    needed = batches * shared.batch_bytes
    sentences.append(Message("shared_memory.needed", count=batches, batch=shared.batch_bytes, needed=needed))
    evidence |= {"batch_bytes": shared.batch_bytes, "batches_in_flight": batches, "shm_needed_bytes": needed}
    if _ROOM_FOR_BATCHES * needed <= shared.free:
        sentences.append(Message("shared_memory.enough"))
    else:
        size = _round_size(shared.bytes - shared.free + _ROOM_FOR_BATCHES * needed)
        evidence["shm_advised_bytes"] = size
        flag = f"{size // GIB}g" if size >= GIB else f"{size // MIB}m"
        advice.insert(0, Advice("shared_memory.size", figures={"size": flag}))
    return Diagnosis("killed", "error", sentences, [*advice, *ways_to_resume(digest, rank)], evidence)


def _round_size(least: int) -> int:
    """Round up to a power of two in MiB, or to whole GiB."""
    size = max(least, MIB)
    if size > GIB:
        return GIB * math.ceil(size / GIB)
    return 1 << (size - 1).bit_length()


def _death_of_worker(digest: Digest, signal: str | None, place: Message, room: Headroom | None) -> _Death:
    event = Message("killed.worker", place=place)
    if signal:
        event = Message("killed.worker_of_signal", signal=signal, place=place)
    advice = [Advice("no_workers", {"dataloader_num_workers": 0})]
    if signal in _ADVICE_FOR_WORKERS:
        advice.insert(0, _ADVICE_FOR_WORKERS[signal])
    if signal in (None, "SIGKILL"):
        return _Death([event], advice, signal, _sign_of_oom_killer(digest, room))
    return _Death([event], advice, signal, None)


def _death_of_process(digest: Digest, rank: RankSummary, place: Message, room: Headroom | None) -> _Death:
    if digest.stacks and digest.stacks.crash:
        line = line_phrase(users_line(rank.last.stack), after_comma=True)
        event = Message("killed.crash", crash=digest.stacks.crash, place=place, line=line)
        death = _Death([event], [Advice("read_log.crash")], rank.signal, _near_a_ulimit(room))
        # no message: faulthandler's own words
        if digest.stacks.crash == "access violation":  # Paddle does not check what `_aligned_malloc` returns
            return death._replace(otherwise="killed.refused_on_windows")
        return death
    if rank.signal:
        event = Message("killed.signal", signal=rank.signal, place=place)
        advice = _ADVICE_FOR_SIGNALS.get(rank.signal, Advice("read_log.signal"))
        if rank.signal == "SIGTERM" and room and room.is_tight:  # earlyoom and some schedulers send SIGTERM first
            return _Death([event], [advice], rank.signal, _sign_of_oom_killer(digest, room))
        return _Death([event], [advice], rank.signal, None)
    sentences = [Message("killed.silently", place=place)]
    platform = digest.header.software.get("platform")
    if platform in _SILENT_DEATHS:  # nor do they count their kills
        sentences.append(Message(_SILENT_DEATHS[platform]))
        return _Death(sentences, [Advice("read_log")], None, _near_a_ulimit(room))
    if digest.header.version >= _FIRST_VERSION_WITH_SIGNALS:
        sentences.append(Message("killed.sigkill"))
    return _Death(sentences, [Advice("read_log")], None, _sign_of_oom_killer(digest, room))


def _last_room(digest: Digest) -> Headroom | None:
    """Return the host's headroom when it was last seen."""
    limit, step = tightest(digest.room.limits, on_device=False), digest.steps.last
    if digest.failure:
        return headroom_under(limit, digest.failure.rss)
    if digest.pulse:
        return headroom_under(digest.pulse.limit or limit, digest.pulse.rss)
    if step and step.rss:
        return headroom_under(limit, step.rss.end)
    return None


def _last_memory(digest: Digest, room: Headroom | None) -> Iterator[Message]:
    if room:
        yield Message("killed.resident", size=room.own_bytes, room=room_phrase(room))
    device = tightest(digest.room.limits, on_device=True)
    if device and digest.position and digest.position.tensors and not digest.failure:
        yield Message("killed.tensors", size=digest.position.tensors, limit=device.bytes)


def _sign_of_oom_killer(digest: Digest, room: Headroom | None) -> Message | None:
    """Weigh the kernel's counts of its kills. They name no victim, and go on after the run."""
    in_cgroup, on_host = oom_kills_since_start(digest.header.process)
    if room is None or not room.is_tight:
        return Message("killed.oom_killer_despite_room") if in_cgroup else None
    if in_cgroup or (in_cgroup is None and on_host):
        return Message("killed.oom_killer")
    return _near_a_ulimit(room) or Message("killed.no_kills")


def _near_a_ulimit(room: Headroom | None) -> Message | None:
    if room and room.is_tight and room.kind in LIMITS_THAT_RAISE:
        return Message("killed.near_ulimit")
    return None
