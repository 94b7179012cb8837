"""`summarize`: turns each rank's digest into its figures, and merges the ranks into a run."""

import os
import time
from collections.abc import Iterable

from msgspec.structs import asdict, astuple, replace

from paddle_trainer.analysis.digest import Digest, layer_figures
from paddle_trainer.analysis.ending import Ending, find_ending
from paddle_trainer.analysis.figures import (
    HighestPeak,
    Offloaded,
    Parts,
    PhaseSeconds,
    Place,
    RankSummary,
    SecondsApart,
    Settings,
    Steps,
    Summary,
    group_lines,
    highest,
)
from paddle_trainer.analysis.findings import examine_rank, examine_run
from paddle_trainer.analysis.findings.between_ranks import Rank
from paddle_trainer.analysis.findings.stalls import stall_verdict, standing_of
from paddle_trainer.analysis.halts import stall_seconds
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.analysis.stuck import activity_of, stuck_frames
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.trace.reader import Trace, TraceError, find_run
from paddle_trainer.trace.records import (
    EXACT,
    OWN_CODE,
    PULSE_SECONDS,
    Frame,
    Model,
    ModelPart,
    Peak,
    Stall,
)
from paddle_trainer.units import SECOND

_MOST_RANKS = 1_000_000
_BETWEEN_PULSES = round(PULSE_SECONDS * SECOND)


def summarize(path: str | os.PathLike[str]) -> Summary:
    """Summarize one trace file, or every rank of a folder's latest run. Raises `TraceError`."""
    return summarize_traces(find_run(path))


def summarize_traces(traces: Iterable[Trace]) -> Summary:
    return merge(map(_read_digest, traces))


def open_digest(trace: Trace) -> Digest:
    """An empty one."""
    header = trace.whole_header()
    if header.world_size > _MOST_RANKS:
        raise TraceError(f"{trace.path}, line 1: the header is damaged (it claims over {_MOST_RANKS:,} ranks)")
    return Digest(header, trace.path.parent)


def _read_digest(trace: Trace) -> Digest:
    digest = open_digest(trace)
    for chunk in trace.chunks():
        digest.extend(chunk)
    return digest


def merge(digests: Iterable[Digest]) -> Summary:
    """Only two digests are alive at a time: the one being read, and that of the highest peak so far."""
    ranks: list[Rank] = []
    worst: tuple[RankSummary, Digest] | None = None
    parts: dict[int, ModelPart] = {}
    for digest in digests:
        if part := digest.header.model.part:
            parts[part.stage] = part
        figures = summarize_rank(digest)
        findings = examine_rank(digest, figures)
        standing = standing_of(digest, figures, _open_stall(digest, Ending(figures.status, figures.status_doubt)))
        order = _failure_order(digest, has_lost_a_peer=standing.has_lost_a_peer)
        ranks.append(Rank(figures, findings, digest.steps.steady, list(digest.busy), order, standing))
        if worst is None or _height(figures) > _height(worst[0]):
            worst = figures, digest
    if worst is None:
        raise TraceError("There is no trace to summarize")
    return _assemble(ranks, *worst, _whole_model(worst[1].header.model, list(parts.values())))


def _whole_model(model: Model, parts: list[ModelPart]) -> Model:
    """Without a trace of every pipeline stage, it stays one rank's part, and says so."""
    if model.part is None or len(parts) != model.part.stages:
        return model
    counts = ("parameters", "trainable_parameters", "parameter_bytes")
    return replace(model, part=None, **{count: sum(getattr(part, count) for part in parts) for count in counts})


def _height(rank: RankSummary) -> tuple[int, int]:
    return rank.peak.tensor_bytes or 0, 0 if rank.peak.tensor_bytes else rank.peak.rss_bytes or 0


def _assemble(ranks: list[Rank], worst: RankSummary, digest: Digest, model: Model) -> Summary:
    header, failed = digest.header, _first_to_fail(ranks)
    summaries = [rank.summary for rank in ranks]
    stall = list(stall_verdict([rank.standing for rank in sorted(ranks, key=lambda rank: rank.failure_order)]))
    stuck = {finding.rank for finding in stall if finding.severity != "info"}
    running = (rank for rank in summaries if rank.status == "running")
    ending = failed.summary if failed else min(running, key=lambda rank: rank.rank not in stuck, default=worst)
    return Summary(
        run=header.run,
        status=ending.status,
        status_doubt=ending.status_doubt,
        error=ending.error,
        exit_status=ending.exit_status,
        signal=ending.signal,
        last=ending.last,
        peak=worst.peak,
        breakdown=worst.breakdown,
        time=worst.time,
        time_apart=worst.time_apart,
        offload=max((rank.offload for rank in summaries), key=lambda moved: moved.activation_bytes),
        steps=worst.steps,
        stages=worst.stages,
        headroom=worst.headroom,
        settings=Settings(
            started_ns=header.started,
            device=header.device,
            device_name=header.device_name,
            software=header.software,
            model=model,
            arguments=header.arguments,
        ),
        sources=header.sources,
        notes=_notes(digest),
        layer_step=next((layer.step for layer in digest.layers.values()), None),
        layers=list(map(layer_figures, digest.layers.values())),
        lines=group_lines(digest.lines.lines if digest.lines else ()),
        callbacks=sorted(digest.callbacks.values(), key=lambda callback: -callback.seconds),
        findings=examine_run(ranks, digest, worst.rank, ending.rank, stall),
        world_size=header.world_size,
        peak_rank=worst.rank,
        first_failed_rank=failed.summary.rank if failed else None,
        missing_ranks=sorted(set(range(header.world_size)) - {rank.rank for rank in summaries}),
        ranks=summaries,
    )


def _notes(digest: Digest) -> dict[str, str]:
    notes, steps = dict(digest.notes), digest.steps
    if "zeros" in notes and steps.first and steps.last:
        missing = steps.last.step - steps.first.step + 1 - steps.count
        notes["zeros"] += f" The figures lack {count_of(missing, 'step')}." if missing > 0 else ""
    return notes


def summarize_rank(digest: Digest) -> RankSummary:
    digest.settle()
    if digest.open_stages and digest.pulse and digest.pulse.limit:
        digest.room.observe_under(digest.pulse.limit, digest.pulse.rss)
    header, ending, peak = digest.header, find_ending(digest), _highest_peak(digest)
    stall = _open_stall(digest, ending)
    stack = _last_stack(digest, ending, stall)
    lost, moved = _time_lost(digest, stall), digest.most_offloaded
    return RankSummary(
        rank=header.rank,
        host=header.process.host,
        device=header.device,
        status=ending.status,
        status_doubt=ending.doubt,
        error=ending.error,
        exit_status=ending.exit_status,
        signal=ending.signal,
        last=replace(_last_place(digest), seconds_ago=_seconds_ago(digest, ending), stack=stack),
        peak=_peak_figures(digest, peak),
        breakdown=Parts(**asdict(peak.parts)) if peak else None,
        time=_phase_seconds(digest, lost),
        time_apart=SecondsApart(
            evaluation=digest.apart["evaluation"] / SECOND,
            saving=digest.apart["saving"] / SECOND,
            logging=digest.steps.log / SECOND,
            loading=digest.apart["loading"] / SECOND,
            callbacks=digest.apart["callbacks"] / SECOND,
        ),
        offload=Offloaded(activation_bytes=moved.activations, seconds=moved.wall / SECOND),
        steps=_step_figures(digest, sum(lost.values())),
        stages=dict(digest.stages),
        headroom=digest.room.headroom(),
    )


def _highest_peak(digest: Digest) -> Peak | None:
    peaks = [_training_peak(digest, peak) if peak.stage == "train" else peak for peak in digest.peaks.values()]
    return max(peaks, key=lambda peak: peak.bytes, default=None)


def _training_peak(digest: Digest, explained: Peak) -> Peak:
    """A small rise gets its record only at the stage's end. Until then a step shows it, and nothing explains it."""
    step = digest.steps.highest
    if step is None or step.peaks is None or (size := max(astuple(step.peaks))) <= explained.bytes:
        return explained
    phase = PHASES[astuple(step.peaks).index(size)]
    return replace(
        explained,
        step=step.step,
        phase="forward_backward" if step.merged and phase == "forward" else phase,
        bytes=size,
        parts=replace(explained.parts, other=explained.parts.other + size - explained.bytes),
        shape=step.shape,
    )


def _peak_figures(digest: Digest, peak: Peak | None) -> HighestPeak:
    sources = digest.header.sources
    figures = HighestPeak(
        rss_bytes=_rss_peak(digest),
        reserved_bytes=digest.reserved_peak,
        workers_bytes=digest.workers_peak,
        tensors_exact=sources.get("tensors") == EXACT,
        rss_exact=sources.get("process") == EXACT,
    )
    if peak is None:
        return figures
    return replace(
        figures, tensor_bytes=peak.bytes, stage=peak.stage, step=peak.step, phase=peak.phase, batch_shape=peak.shape
    )


def _rss_peak(digest: Digest) -> int | None:
    """Once every stage has ended, it is the very figure that the metrics gave."""
    ended = highest(*(stage.rss_bytes for name, stage in digest.stages.items() if name != "init"))
    if ended and not digest.open_stages:
        return ended
    return highest(digest.rss_peak, digest.pulse.rss if digest.pulse else None)


def _phase_seconds(digest: Digest, lost: dict[str, int]) -> PhaseSeconds | None:
    spent = digest.steps.time_by_phase()
    if spent is None:
        return None
    return PhaseSeconds(
        **{phase: (time + lost.get(phase, 0)) / SECOND for phase, time in zip(PHASES, spent, strict=True)}
    )


def _step_figures(digest: Digest, lost: int) -> Steps:
    totals, steady = digest.steps, digest.steps.steady
    counted_tokens = totals.tokens * (1 - (totals.padding_share or 0))
    return Steps(
        count=totals.count,
        first=totals.first.step if totals.first else None,
        last=totals.last.step if totals.last else None,
        planned_last=digest.schedule.last_step if digest.schedule else None,
        timed=totals.timed_steps,
        merged=totals.merged,
        seconds_per_step=totals.wall / totals.count / SECOND if totals.count else None,
        steady_seconds_per_step=steady.wall / steady.steps / SECOND if steady.steps else None,
        tokens_per_second=counted_tokens * SECOND / (totals.wall + lost) if totals.tokens and totals.wall else None,
        samples_per_second=totals.samples * SECOND / (totals.wall + lost) if totals.samples and totals.wall else None,
        padding_share=totals.padding_share,
        phase_peak_bytes={phase: peak for phase, peak in zip(PHASES, totals.phase_peaks, strict=True) if peak},
        allocator_retries=max(digest.retries, totals.retries),
        micro_batch_size=digest.choices["train"].size if "train" in digest.choices else None,
    )


def _open_stall(digest: Digest, ending: Ending) -> Stall | None:
    """It lasts until now or, if that is not certain, for as long as the trace shows."""
    stall = digest.stalls.open or _stall_in_side_file(digest)
    if stall is None or ending.status == "finished" or (digest.steps.last and digest.steps.last.at > stall.at):
        return None
    if digest.failure:
        return stall
    is_live = ending.status == "running" and not ending.doubt
    return replace(
        stall, at=max(stall.at, time.time_ns() - digest.header.started if is_live else digest.last_sign_of_life)
    )


def _stall_in_side_file(digest: Digest) -> Stall | None:
    """While native code keeps the GIL, no record can be written."""
    stacks, place, since = digest.stacks, _last_place(digest), digest.last_move
    if stacks is None or stacks.crash or not stacks.threads:
        return None
    wait = round(stall_seconds(digest.header) * SECOND)
    return Stall(
        at=since + wait,
        since=since,
        stage=place.stage,
        step=place.step,
        phase=place.phase,
        threads=stacks.threads,
        held_gil=True,
    )


def _time_lost(digest: Digest, stall: Stall | None) -> dict[str, int]:
    """By phase. No step holds it yet, and without it the rates of a run that hangs would look healthy."""
    if stall is None or stall.stage != "train" or stall.phase in ("log", "save"):
        return {}
    if activity_of(stall, digest.header) == OWN_CODE:  # it may come after the last step
        return {}
    phase = "forward" if stall.phase == "forward_backward" else stall.phase
    return {phase if phase in PHASES else "other": max(stall.at - stall.since, 0)}


def _seconds_ago(digest: Digest, ending: Ending) -> float | None:
    if ending.status != "running":
        return None
    return max(time.time_ns() - digest.header.started - digest.last_move, 0) / SECOND


def _last_stack(digest: Digest, ending: Ending, stall: Stall | None) -> list[Frame]:
    if stall and not (digest.stacks and digest.stacks.crash):
        return stuck_frames(stall)
    if digest.stacks is None or ending.status == "finished":
        return []
    return digest.stacks.threads[0].frames if digest.stacks.threads else digest.stacks.at_signal


def _last_place(digest: Digest) -> Place:
    position, last = digest.position, digest.steps.last
    is_current = digest.open_stages and not (position and last and position.step < last.step and position.at < last.at)
    if known := digest.failure or (position if is_current else None):
        return Place(stage=known.stage, step=known.step, phase=known.phase)
    stage = digest.open_stages[-1] if digest.open_stages else digest.last_stage
    step = max((record.step for record in (stage, digest.steps.last) if record), default=0)
    return Place(stage=stage.stage if stage else "init", step=step, phase="other")


def _failure_order(digest: Digest, *, has_lost_a_peer: bool) -> tuple[int, ...]:
    """Lowest for the rank that failed first.

    No rank runs out of memory because another failed, and none loses a peer that is still there. Beyond that: hosts'
    clocks differ, but ranks end each step together, and survivors get as far as the next exchange. So the order is by
    steps finished, then by whether the rank may have been waiting, then by the time since its last step.
    """
    failure, step, place = digest.failure, digest.steps.last, _last_place(digest)
    finished, since = (step.step, step.at) if step else (0, 0)
    is_own_doing = failure is not None and failure.cause in ("out_of_memory", "worker_died")
    worked_alone = place.phase in ("data", "forward") or (place.phase, place.step) == ("other", finished)
    ended = failure.at if failure else digest.last_sign_of_life + _BETWEEN_PULSES
    return not is_own_doing, has_lost_a_peer, finished, not worked_alone, ended - since


def _first_to_fail(ranks: list[Rank]) -> Rank | None:
    failed = (rank for rank in ranks if rank.summary.status not in ("running", "finished"))
    return min(failed, key=lambda rank: rank.failure_order, default=None)
