"""One rank that holds the others up, or needs more memory than they do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import mean, median, median_low
from typing import NamedTuple

from msgspec.structs import asdict, astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy
from paddle_trainer.analysis.findings.remedies import BATCH_PARTS, FIND_HOLDER, found, setting
from paddle_trainer.analysis.findings.stalls import Standing
from paddle_trainer.analysis.step_totals import PHASES, Times
from paddle_trainer.analysis.wording import count_of, describe_shape
from paddle_trainer.trace.records import Busy
from paddle_trainer.units import KIB, MILLISECOND, format_bytes, format_duration

_LEAST_STEPS = 3
_LEAST_RATIO = 1.3
_LEAST_RATIO_OF_STAGES = 2  # they hold different layers
_LEAST_SHARE = 0.15  # of a step
_LEAST_DELAY = 5 * MILLISECOND
_NEARLY_ALWAYS = 0.8  # of the sampled steps: by luck, any rank may have a few long batches
_SLOW_CALLBACK = Remedy(id="slow_callback", text="Look for a callback that works on that rank alone.")
_SLOW_STORAGE = Remedy(id="slow_storage", text="Check that rank's storage and its share of the cores.")
_SLOW_DEVICE = Remedy(
    id="slow_device", text="Check whether its batches are longer, and whether its device is throttled or shared."
)
_SLOW_STAGE = Remedy(
    id="move_layers", text="Move layers off its pipeline stage, or check whether its device is throttled or shared."
)

Work = Mapping[str, float]  # nanoseconds a step, by phase
_LEAST_RATIO_OF_PEAKS = 1.3
_LEAST_EXCESS = 256 * KIB
_LONG_BATCHES = Remedy(id="shorten_rows", text="Cap the samples' length, or spread long samples over the ranks.")
_UNEVEN_STAGES = Remedy(
    id="move_layers",
    text="An earlier stage holds more batches at once, and the last the logits: move layers off that stage.",
)
_UNEVEN_STATE = Remedy(
    id="move_layers",
    text="The model or its optimizer state is split unevenly: move layers off that rank, or shard them finer.",
)


class Rank(NamedTuple):
    """What is kept of each rank while a run's files are merged."""

    summary: RankSummary
    findings: list[Finding]
    steady: Times  # of the steps after the warm-up
    busy: list[Busy]
    failure_order: tuple[int, ...]
    standing: Standing


class _Lag(NamedTuple):
    """A rank's work, beside what is usual among its peers."""

    rank: int
    own: Work
    usual: Work
    step: float
    among_stages: bool = False

    @property
    def delay(self) -> float:
        return sum(self.own.values()) - sum(self.usual.values())

    @property
    def is_notable(self) -> bool:
        ratio = _LEAST_RATIO_OF_STAGES if self.among_stages else _LEAST_RATIO
        least = max((ratio - 1) * sum(self.usual.values()), _LEAST_DELAY, _LEAST_SHARE * self.step)
        return self.delay >= least


def straggler(ranks: list[Rank], digest: Digest) -> Iterator[Finding]:
    """Steps take equally long on every rank, so only the time in which a rank waits for no other is compared."""
    if lags := list(_by_busy_time(ranks)) or list(_by_phases_without_waiting(ranks, digest)):
        yield _straggling(max(lags, key=lambda lag: lag.delay), others=len(lags) - 1, digest=digest)


def _straggling(lag: _Lag, others: int, digest: Digest) -> Finding:
    phase = max(lag.own, key=lambda phase: lag.own[phase] - lag.usual[phase])
    name = "forward_backward" if digest.steps.merged and phase == "forward" else phase
    likewise = f" Likewise {count_of(others, 'other rank')}." if others else ""
    message = (
        f"Rank {lag.rank} holds the others up by {format_duration(lag.delay)} a step: it works for "
        f"{format_duration(lag.own[phase])} in the phase {name}, and they for {format_duration(lag.usual[phase])}."
    )
    remedies = _speed_up(phase, lag, digest)
    return found("straggler", "warning", message + likewise, remedies, lag.rank, phase=name, share=lag.delay / lag.step)


def _speed_up(phase: str, lag: _Lag, digest: Digest) -> list[Remedy]:
    if phase == "data":
        workers = 2 * max(digest.workers, 1)
        return [setting({"dataloader_num_workers": workers}, "loads more at once"), _SLOW_STORAGE]
    return [_SLOW_CALLBACK if phase == "other" else _SLOW_STAGE if lag.among_stages else _SLOW_DEVICE]


def _by_busy_time(ranks: list[Rank]) -> Iterator[_Lag]:
    steps: defaultdict[int, dict[int, Busy]] = defaultdict(dict)
    for rank in ranks:
        for sample in rank.busy:
            steps[sample.step][rank.summary.rank] = sample
    by_rank: defaultdict[int, list[_Lag]] = defaultdict(list)
    for samples in steps.values():
        for lag in _in_one_step(samples):
            by_rank[lag.rank].append(lag)
    for lags in by_rank.values():
        notable = [lag for lag in lags if lag.is_notable]
        if len(notable) >= max(_LEAST_STEPS, _NEARLY_ALWAYS * len(lags)):
            yield notable[0]._replace(
                own={phase: mean(lag.own[phase] for lag in notable) for phase in PHASES},
                usual={phase: mean(lag.usual[phase] for lag in notable) for phase in PHASES},
                step=mean(lag.step for lag in notable),
            )


def _in_one_step(samples: dict[int, Busy]) -> Iterator[_Lag]:
    """A rank's peers are those of its pipeline stage or, if it is alone there, all ranks."""
    if len(samples) < 2:
        return
    stages: defaultdict[int, list[Busy]] = defaultdict(list)
    for sample in samples.values():
        stages[sample.pipeline_stage].append(sample)
    overall = _usual(list(samples.values()))
    usual = {stage: _usual(peers) for stage, peers in stages.items() if len(peers) > 1}
    for rank, sample in samples.items():
        own, stage = _work(sample), sample.pipeline_stage
        yield _Lag(rank, own, usual.get(stage, overall), sum(own.values()) + sample.waited, stage not in usual)


def _work(sample: Busy) -> Work:
    return dict(zip(PHASES, astuple(sample.times), strict=True))


def _usual(samples: list[Busy]) -> Work:
    totals = [sum(astuple(sample.times)) for sample in samples]
    return _work(samples[totals.index(median_low(totals))])


def _by_phases_without_waiting(ranks: list[Rank], digest: Digest) -> Iterator[_Lag]:
    """Covers every timed step, and needs no `Busy` records, but sees only some phases."""
    timed = {rank.summary.rank: rank.steady.means() for rank in ranks if rank.steady.timed_steps >= _LEAST_STEPS}
    if len(timed) < 2:
        return
    phases = _phases_without_waiting(digest)
    slowest = max(timed, key=lambda rank: sum(timed[rank][phase] for phase in phases))
    means = timed.pop(slowest)
    usual = {phase: median(others[phase] for others in timed.values()) for phase in phases}
    lag = _Lag(slowest, {phase: means[phase] for phase in phases}, usual, sum(means.values()))
    if lag.is_notable:
        yield lag


def _phases_without_waiting(digest: Digest) -> tuple[str, ...]:
    layout = digest.layout
    if layout.distributed_loader:
        return ()
    if layout.sharding_stage == 3 or layout.split_model_modes or (layout.sharding_stage == 2 and digest.splits_batches):
        return ("data",)
    forward = () if digest.steps.merged else ("forward",)
    # Plain data parallel all-reduces in backward. All these move that to a later phase.
    later = (
        layout.sharding_stage or any(map(digest.argument, ("recompute", "amp_master_grad"))) or digest.splits_batches
    )
    if later or "paddleformers" in digest.header.software:
        return ("data", *forward)
    return ("data", *forward, "optimizer", "other")


def rank_imbalance(ranks: list[Rank], digest: Digest) -> Iterator[Finding]:
    """One rank needs much more memory than the others, and so sets the limit for all."""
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
    batch = f", with a batch of {describe_shape(worst.peak.batch_shape)}" if worst.peak.batch_shape else ""
    message = (
        f"Rank {worst.rank} peaked at {format_bytes(peak)}{batch}, and the others at {format_bytes(usual)}. "
        f"It differs most in the part {part}: {format_bytes(excess[part])} more."
    )
    remedy = _even_out(digest, part)
    yield found(
        "rank_imbalance", "warning", message, [remedy], worst.rank, part=part, tensor_bytes=peak, others_bytes=usual
    )


def _even_out(digest: Digest, part: str) -> Remedy:
    """What shrinks that rank's peak is `dominant_part`'s to say."""
    if part not in BATCH_PARTS:
        return FIND_HOLDER if part == "other" else _UNEVEN_STATE
    return _UNEVEN_STAGES if digest.layout.pipeline_degree > 1 else _LONG_BATCHES
