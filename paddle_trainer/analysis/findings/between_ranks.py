"""Finds one rank that holds the others up, or needs more memory than they do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import median, median_low
from typing import NamedTuple

from msgspec.structs import asdict, astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.ranks import RankState
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.analysis.wording import Message
from paddle_trainer.trace.records import Busy, Phases
from paddle_trainer.units import KIB, MILLISECOND

_LEAST_STEPS = 3
_LEAST_RATIO = 1.3
_LEAST_RATIO_OF_STAGES = 2  # they hold different layers
_LEAST_SHARE = 0.15  # of a step
_LEAST_DELAY = 5 * MILLISECOND
_NEARLY_ALWAYS = 0.8  # of the sampled steps: by luck, any rank may have a few long batches
_LEAST_RATIO_OF_PEAKS = 1.3
_LEAST_EXCESS = 256 * KIB

_PhaseTimes = Mapping[str, float]  # nanoseconds a step


class _Lag(NamedTuple):
    """A rank's work, beside what is usual among its peers."""

    rank: int
    own: _PhaseTimes
    usual: _PhaseTimes
    step: float
    among_stages: bool

    @property
    def delay(self) -> float:
        return sum(self.own.values()) - sum(self.usual.values())

    @property
    def is_notable(self) -> bool:
        ratio = _LEAST_RATIO_OF_STAGES if self.among_stages else _LEAST_RATIO
        least = max((ratio - 1) * sum(self.usual.values()), _LEAST_DELAY, _LEAST_SHARE * self.step)
        return self.delay >= least


def straggler(ranks: list[RankState], digest: Digest) -> Iterator[Diagnosis]:
    """Find the rank that the others wait for. Steps take equally long on all, so only their own work is compared."""
    lags = list(_by_busy_time(ranks)) or list(_by_phases_without_waiting(ranks, digest))
    if not lags:
        return
    lag = max(lags, key=lambda lag: lag.delay)
    phase = max(lag.own, key=lambda phase: lag.own[phase] - lag.usual[phase])
    name = digest.steps.phase_name(phase)
    sentences = [
        Message("straggler", rank=lag.rank, delay=lag.delay, own=lag.own[phase], phase=name, usual=lag.usual[phase])
    ]
    if len(lags) > 1:
        sentences.append(Message("straggler.others", count=len(lags) - 1))
    evidence: EvidenceByName = {"phase": name, "share": lag.delay / lag.step}
    yield Diagnosis("straggler", "warning", sentences, _speed_up(phase, lag, digest), evidence, lag.rank)


def _speed_up(phase: str, lag: _Lag, digest: Digest) -> list[Advice]:
    if phase == "data":
        workers = 2 * max(digest.workers, 1)
        return [Advice("more_workers.on_rank", {"dataloader_num_workers": workers}), Advice("slow_storage")]
    if phase == "other":
        return [Advice("slow_callback")]
    if lag.among_stages:
        return [Advice("move_layers.slow_stage")]
    return [Advice("slow_device")]


def _by_busy_time(ranks: list[RankState]) -> Iterator[_Lag]:
    steps: defaultdict[int, dict[int, Busy]] = defaultdict(dict)
    for rank in ranks:
        for sample in rank.busy:
            steps[sample.step][rank.number] = sample
    by_rank: defaultdict[int, list[_Lag]] = defaultdict(list)
    for samples in steps.values():
        for lag in _in_one_step(samples):
            by_rank[lag.rank].append(lag)
    for lags in by_rank.values():
        notable = [lag for lag in lags if lag.is_notable]
        if len(notable) >= max(_LEAST_STEPS, _NEARLY_ALWAYS * len(lags)):
            yield sorted(notable, key=lambda lag: lag.delay)[len(notable) // 2]


def _in_one_step(samples: dict[int, Busy]) -> Iterator[_Lag]:
    """Compare each rank with its peers: those of its pipeline stage or, if it is alone there, all ranks."""
    if len(samples) < 2:
        return
    stages: defaultdict[int, list[Busy]] = defaultdict(list)
    for sample in samples.values():
        stages[sample.pipeline_stage].append(sample)
    overall = _usual(list(samples.values()))
    usual = {stage: _usual(peers) for stage, peers in stages.items() if len(peers) > 1}
    for rank, sample in samples.items():
        own, stage = asdict(sample.times), sample.pipeline_stage
        yield _Lag(rank, own, usual.get(stage, overall), sum(own.values()) + sample.waited, stage not in usual)


def _usual(samples: list[Busy]) -> _PhaseTimes:
    totals = [sum(astuple(sample.times)) for sample in samples]
    return asdict(samples[totals.index(median_low(totals))].times)


def _by_phases_without_waiting(ranks: list[RankState], digest: Digest) -> Iterator[_Lag]:
    """Compare the phases that have no collective. That covers every timed step, and needs no `Busy` records."""
    phases, samples = _phases_without_waiting(digest), {}
    for rank in ranks:
        if rank.steady.timed_steps >= _LEAST_STEPS:
            means = rank.steady.means()
            work = Phases(*(round(means.pop(phase)) if phase in phases else 0 for phase in PHASES))
            samples[rank.number] = Busy(step=0, times=work, waited=round(sum(means.values())))
    return (lag for lag in _in_one_step(samples) if lag.is_notable)


def _phases_without_waiting(digest: Digest) -> tuple[str, ...]:
    layout = digest.layout
    if layout.distributed_loader:
        return ()
    if layout.sharding_stage == 3 or layout.split_model_modes or (layout.sharding_stage == 2 and digest.splits_batches):
        return ("data",)
    phases: tuple[str, ...] = ("data",)
    if not digest.steps.merged:
        phases += ("forward",)
    # Plain data parallel all-reduces in backward. All these move that to a later phase.
    later = (
        layout.sharding_stage or any(map(digest.argument, ("recompute", "amp_master_grad"))) or digest.splits_batches
    )
    if later or "paddleformers" in digest.header.software:
        return phases
    return (*phases, "optimizer", "other")


def rank_imbalance(ranks: list[RankState], digest: Digest) -> Iterator[Diagnosis]:
    """Find a rank that needs much more memory than the others, and so sets the limit for all."""
    # A rank that never finished a step has no optimizer state yet.
    measured = [rank.summary for rank in ranks if rank.summary.breakdown and rank.summary.steps.count]
    if len(measured) < 2:
        return
    *others, worst = sorted(measured, key=lambda rank: rank.peak.tensor_bytes or 0)
    peak, usual = worst.peak.tensor_bytes or 0, round(median(rank.peak.tensor_bytes or 0 for rank in others))
    if worst.breakdown is None or peak < max(_LEAST_RATIO_OF_PEAKS * usual, usual + _LEAST_EXCESS):
        return
    excess = {
        part: size - median(getattr(rank.breakdown, part) for rank in others)
        for part, size in asdict(worst.breakdown).items()
    }
    part = max(excess, key=excess.__getitem__)
    batch = None
    if worst.peak.batch_shape:
        batch = Message("with_batch", shape=worst.peak.batch_shape)
    sentences = [
        Message("imbalance", rank=worst.rank, peak=peak, batch=batch, usual=usual),
        Message("imbalance.part", part=part, size=excess[part]),
    ]
    evidence: EvidenceByName = {"part": part, "tensor_bytes": peak, "others_bytes": usual}
    yield Diagnosis("rank_imbalance", "warning", sentences, [_even_out(digest, part)], evidence, worst.rank)


def _even_out(digest: Digest, part: str) -> Advice:
    """Advise how to spread a part. What shrinks that rank's peak is `dominant_part`'s to say."""
    if part == "other":
        return Advice("find_holder")
    if part not in BATCH_PARTS:
        return Advice("move_layers.uneven_state")
    if digest.layout.pipeline_degree > 1:
        return Advice("move_layers.full_stage")
    return Advice("shorten_rows.on_rank")
