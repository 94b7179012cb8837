"""Turns one rank's digest into its figures."""

from msgspec.structs import asdict, astuple, replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.ending import find_ending, last_place
from paddle_trainer.analysis.figures import HighestPeak, Parts, PhaseSeconds, RankSummary, SecondsApart, Steps
from paddle_trainer.analysis.readings import highest
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.trace.records import EXACT, Peak
from paddle_trainer.units import SECOND


def summarize_rank(digest: Digest) -> RankSummary:
    digest.settle()
    if digest.open_stages and digest.pulse and digest.pulse.limit:
        digest.room.observe_under(digest.pulse.limit, digest.pulse.rss)
    header, ending, peak = digest.header, find_ending(digest), _highest_peak(digest)
    return RankSummary(
        rank=header.rank,
        host=header.process.host,
        device=header.device,
        status=ending.status,
        status_doubt=ending.doubt,
        error=digest.failure.error if digest.failure else None,
        last=last_place(digest),
        peak=_peak_figures(digest, peak),
        breakdown=Parts(**asdict(peak.parts)) if peak else None,
        time=_phase_seconds(digest),
        time_apart=SecondsApart(
            evaluation=digest.apart["evaluation"] / SECOND,
            saving=digest.apart["saving"] / SECOND,
            logging=digest.steps.log / SECOND,
        ),
        steps=_step_figures(digest),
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


def _phase_seconds(digest: Digest) -> PhaseSeconds | None:
    spent = digest.steps.time_by_phase()
    if spent is None:
        return None
    return PhaseSeconds(**{phase: time / SECOND for phase, time in zip(PHASES, spent, strict=True)})


def _step_figures(digest: Digest) -> Steps:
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
        tokens_per_second=counted_tokens * SECOND / totals.wall if totals.tokens and totals.wall else None,
        padding_share=totals.padding_share,
        phase_peak_bytes={phase: peak for phase, peak in zip(PHASES, totals.phase_peaks, strict=True) if peak},
        allocator_retries=max(digest.retries, totals.retries),
        micro_batch_size=digest.micro_batches.get("train"),
    )
