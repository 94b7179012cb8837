"""`summarize`: turns each rank's digest into its figures, and merges the ranks into a run."""

import os
from collections.abc import Iterable
from typing import Any

from msgspec.structs import asdict, replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.ending import find_ending, last_place, open_stall
from paddle_trainer.analysis.figures import (
    Ending,
    HighestPeak,
    Offloaded,
    Outcome,
    Parts,
    PhaseSeconds,
    RankSummary,
    RunSettings,
    SecondsApart,
    StepFigures,
    Summary,
    highest,
)
from paddle_trainer.analysis.findings import diagnose_rank, diagnose_run, gravity
from paddle_trainer.analysis.findings.diagnosis import Diagnosis, word_finding
from paddle_trainer.analysis.findings.refusals import without_second_opinions
from paddle_trainer.analysis.findings.stalls import diagnose_stall
from paddle_trainer.analysis.halts import StalledRank, stalled_rank
from paddle_trainer.analysis.layers import group_lines, layer_figures
from paddle_trainer.analysis.predictors import name_call_behind_peak, predictor_figures
from paddle_trainer.analysis.ranks import RankState, rank_state
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.analysis.stuck import activity_of
from paddle_trainer.analysis.wording import Message, say_all
from paddle_trainer.analysis.wording.programs import kind_of_program
from paddle_trainer.language import LANGUAGES, speaking, tr
from paddle_trainer.trace.decoding import error_at
from paddle_trainer.trace.reader import Trace, TraceError, find_run
from paddle_trainer.trace.records import EXACT, OWN_CODE, Model, ModelPart, Peak, Stall
from paddle_trainer.units import SECOND

_MOST_RANKS = 1_000_000
_OF_THE_ENDING = (*Ending.__struct_fields__, "last")


def summarize(path: str | os.PathLike[str]) -> Summary:
    """Summarize one trace file, or every rank of a folder's latest run. Raises `TraceError`."""
    return summarize_traces(find_run(path))


def summarize_traces(traces: Iterable[Trace]) -> Summary:
    return merge(map(read_digest, traces))


def empty_digest(trace: Trace) -> Digest:
    header = trace.whole_header()
    if header.world_size > _MOST_RANKS:
        raise error_at(trace.path, 1, tr("the header is damaged (it claims over {most:,} ranks)", most=_MOST_RANKS))
    return Digest(header, trace.path.parent)


def read_digest(trace: Trace) -> Digest:
    digest = empty_digest(trace)
    for chunk in trace.chunks():
        digest.extend(chunk)
    return digest


def summarize_in_each_language(traces: Iterable[Trace]) -> dict[str, Summary]:
    """Read the traces once, and word their summary in every language."""
    mergers = {language: _Merger() for language in LANGUAGES}
    for digest in map(read_digest, traces):
        for language, merger in mergers.items():
            with speaking(language):
                merger.add(digest)
    summaries = {}
    for language, merger in mergers.items():
        with speaking(language):
            summaries[language] = merger.summary()
    return summaries


def merge(digests: Iterable[Digest]) -> Summary:
    """Merge the ranks of a run."""
    merger = _Merger()
    for digest in digests:
        merger.add(digest)
    return merger.summary()


class _Merger:
    """Takes ranks one by one. Only two digests are alive at a time: the one being read, and the fullest so far."""

    def __init__(self) -> None:
        self._ranks: list[RankState] = []
        self._past_stalls: list[StalledRank] = []
        self._diagnoses: dict[int, list[Diagnosis]] = {}
        self._stages: dict[int, ModelPart] = {}
        self._fullest: tuple[RankSummary, Digest] | None = None

    def add(self, digest: Digest) -> None:
        rank = summarize_rank(digest)
        state, stall = rank_state(digest, rank), open_stall(digest, rank)
        if digest.stalls.longest:
            self._past_stalls.append(stalled_rank(state, digest.stalls.longest, digest))
        if stall:
            state = stalled_rank(state, stall, digest)
        self._ranks.append(state)
        self._diagnoses[rank.rank] = diagnose_rank(digest, rank)
        if digest.header.model.part:
            self._stages[digest.header.model.part.stage] = digest.header.model.part
        if self._fullest is None or _height(rank) > _height(self._fullest[0]):
            self._fullest = rank, digest

    def summary(self) -> Summary:
        if self._fullest is None:
            raise TraceError(tr("There is no trace to summarize"))
        fullest, digest = self._fullest
        model = _whole_model(digest.header.model, list(self._stages.values()))
        if digest.service:
            model = replace(model, name=" + ".join(predictor.name for predictor in fullest.predictors))
        return _assemble(self._ranks, self._past_stalls, self._diagnoses, fullest, digest, model)


def seen_from(summary: Summary, rank: RankSummary, digest: Digest | None) -> Summary:
    """Put one rank's figures in place of the run's. Only the rank with the highest peak needs no `digest`."""
    own = {name: getattr(rank, name) for name in Outcome.__struct_fields__}
    if digest:
        digest.settle()
        own |= _details(digest)
    return replace(summary, **own, peak_rank=rank.rank)


def _details(digest: Digest) -> dict[str, Any]:
    """Return the fields that a summary has of one rank only, since they are too large to keep for each."""
    shown = digest.pass_to_show()
    return {
        "notes": _notes(digest),
        "layer_stage": shown.stage if shown else None,
        "layer_step": shown.step if shown else None,
        "layer_batch_shape": shown.shape if shown else None,
        "layers_cut_short": bool(shown and shown.is_cut_short),
        "layers": list(map(layer_figures, shown.layers)) if shown else [],
        "lines": group_lines(shown.lines) if shown else [],
        "callbacks": sorted(digest.callbacks.values(), key=lambda callback: -callback.seconds),
    }


def _height(rank: RankSummary) -> tuple[int, int]:
    """Order ranks by their tensors or, where those were not measured, by resident memory."""
    if rank.peak.tensor_bytes:
        return rank.peak.tensor_bytes, 0
    return 0, rank.peak.rss_bytes or 0


def _whole_model(model: Model, stages: list[ModelPart]) -> Model:
    """Add up a pipeline's stages. Without a trace of each, the model stays one rank's part, and says so."""
    if model.part is None or len(stages) != model.part.stages:
        return model
    counts = ("parameters", "trainable_parameters", "parameter_bytes")
    return replace(model, part=None, **{count: sum(getattr(stage, count) for stage in stages) for count in counts})


def _assemble(
    ranks: list[RankState],
    past_stalls: list[StalledRank],
    by_rank: dict[int, list[Diagnosis]],
    fullest: RankSummary,
    digest: Digest,
    model: Model,
) -> Summary:
    header, summaries = digest.header, [rank.summary for rank in ranks]
    in_order_of_failure = sorted(ranks, key=lambda rank: rank.failure_order)
    failed = next((rank.summary for rank in in_order_of_failure if rank.has_failed), None)
    stall = diagnose_stall(in_order_of_failure, past_stalls)
    ending = failed or _still_running(summaries, stall) or fullest
    diagnoses = without_second_opinions(diagnose_run(ranks, by_rank, digest, ending.rank))
    if stall:
        diagnoses = [stall, *diagnoses]
    program = kind_of_program(header)

    outcome = {name: getattr(fullest, name) for name in Outcome.__struct_fields__}
    outcome |= {name: getattr(ending, name) for name in _OF_THE_ENDING}
    outcome["offload"] = max(
        (rank.offload for rank in summaries), key=lambda moved: moved.activation_bytes + moved.optimizer_bytes
    )
    return Summary(
        **outcome,
        **_details(digest),
        run=header.run,
        settings=RunSettings(
            started_ns=header.started,
            device=header.device,
            device_name=header.device_name,
            software=header.software,
            model=model,
            arguments=header.arguments,
        ),
        sources=header.sources,
        findings=[word_finding(diagnosis, program) for diagnosis in sorted(diagnoses, key=gravity)],
        world_size=header.world_size,
        peak_rank=fullest.rank,
        first_failed_rank=failed.rank if failed else None,
        missing_ranks=sorted(set(range(header.world_size)) - set(by_rank)),
        ranks=summaries,
    )


def _still_running(ranks: list[RankSummary], stall: Diagnosis | None) -> RankSummary | None:
    """Return a rank that still runs, and if possible the one that holds the others up."""
    running = {rank.rank: rank for rank in ranks if rank.status == "running"}
    if stall and stall.severity != "info" and stall.rank in running:
        return running[stall.rank]
    return next(iter(running.values()), None)


def _notes(digest: Digest) -> dict[str, str]:
    notes, steps = digest.notes, digest.steps
    if "zeros" in notes and steps.first and steps.last:
        missing = steps.last.step - steps.first.step + 1 - steps.count
        if missing > 0:
            notes["zeros"] = say_all([notes["zeros"], Message("missing_steps", count=missing)])
    return notes


def summarize_rank(digest: Digest) -> RankSummary:
    digest.settle()
    if digest.open_stages and digest.pulse and digest.pulse.limit:
        digest.room.observe_under(digest.pulse.limit, digest.pulse.rss)
    header, ending, peak = digest.header, find_ending(digest), digest.highest_peak()
    highest_peak = _peak_figures(digest, peak)
    stall = open_stall(digest, ending)
    stalled = _stalled_time(digest, stall)
    part = header.model.part
    return RankSummary(
        **asdict(ending),
        rank=header.rank,
        host=header.process.host,
        device=header.device,
        parameters=header.model.parameters,
        parameter_bytes=header.model.parameter_bytes,
        pipeline_stage=part.stage if part and part.stages > 1 else None,
        last=last_place(digest, ending.status, stall),
        peak=highest_peak,
        breakdown=_breakdown(peak, highest_peak),
        time=_phase_seconds(digest, stalled),
        time_apart=SecondsApart(**{name: time / SECOND for name, time in digest.apart.items()}),
        offload=Offloaded(
            activation_bytes=digest.most_offloaded.activations,
            optimizer_bytes=digest.most_offloaded.optimizer,
            seconds=digest.most_offloaded.wall / SECOND,
        ),
        predictors=list(map(predictor_figures, digest.calls.predictors)) if digest.calls else [],
        steps=_step_figures(digest, sum(stalled.values())),
        stages=dict(digest.stages),
        headroom=digest.room.headroom(),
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
    if peak:
        figures.tensor_bytes, figures.batch_shape = peak.bytes, peak.shape
        figures.stage, figures.step, figures.phase = peak.stage, peak.step, peak.phase
    if digest.service and digest.service.top:
        name_call_behind_peak(figures, digest.service.top)
    return figures


def _breakdown(peak: Peak | None, highest_peak: HighestPeak) -> Parts | None:
    """Only some of a service's calls are taken apart. What a later one has in addition, the program has kept."""
    if peak is None:
        return None
    kept_since = (highest_peak.tensor_bytes or 0) - peak.bytes
    return Parts(**asdict(replace(peak.parts, other=peak.parts.other + kept_since)))


def _rss_peak(digest: Digest) -> int | None:
    """Return the peak of resident memory. Once every stage has ended, it is the very figure that the metrics gave."""
    ended = highest(*(stage.rss_bytes for name, stage in digest.stages.items() if name != "init"))
    if ended and not digest.open_stages:
        return ended
    if digest.pulse:
        return highest(digest.rss_peak, digest.pulse.rss)
    return digest.rss_peak


def _stalled_time(digest: Digest, stall: Stall | None) -> dict[str, int]:
    """Return an open stall's time by phase. No step holds it yet, and without it a run that hangs looks healthy."""
    if stall is None or stall.stage != "train" or stall.phase in ("log", "save"):
        return {}
    if activity_of(stall, digest.header) == OWN_CODE:  # it may come after the last step
        return {}
    length = max(stall.at - stall.since, 0)
    if stall.phase == "forward_backward":
        return {"forward": length}
    if stall.phase in PHASES:
        return {stall.phase: length}
    return {"other": length}


def _phase_seconds(digest: Digest, stalled: dict[str, int]) -> PhaseSeconds | None:
    spent = digest.steps.time_by_phase()
    if spent is None:
        return None
    return PhaseSeconds(**{phase: (time + stalled.get(phase, 0)) / SECOND for phase, time in spent.items()})


def _step_figures(digest: Digest, stalled: int) -> StepFigures:
    totals, steady = digest.steps, digest.steps.steady
    figures = StepFigures(
        count=totals.count,
        timed=totals.timed_steps,
        merged=totals.merged,
        padding_share=totals.padding_share,
        phase_peak_bytes={phase: peak for phase, peak in zip(PHASES, totals.phase_peaks, strict=True) if peak},
        allocator_retries=max(digest.retries, totals.retries),
    )
    if digest.schedule:
        figures.planned_last = digest.schedule.last_step
    if "train" in digest.choices:
        figures.micro_batch_size = digest.choices["train"].size
    if totals.first and totals.last:
        figures.first, figures.last = totals.first.step, totals.last.step
        figures.seconds_per_step = totals.wall / totals.count / SECOND
    if steady.steps:
        figures.steady_seconds_per_step = steady.wall / steady.steps / SECOND
    if totals.wall and totals.tokens:
        tokens = totals.tokens * (1 - (totals.padding_share or 0))
        figures.tokens_per_second = tokens * SECOND / (totals.wall + stalled)
    if totals.wall and totals.samples:
        figures.samples_per_second = totals.samples * SECOND / (totals.wall + stalled)
    return figures
