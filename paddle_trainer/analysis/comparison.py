"""Finds what changed between two runs, as `compare --json` prints it and docs/commands.md describes it."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from paddle_trainer.analysis.call_comparison import CallStretches, figures_by_predictor, notes_on_calls, read_stretches
from paddle_trainer.analysis.figures import Finding, Status, Summary
from paddle_trainer.analysis.layers import block_pattern
from paddle_trainer.analysis.step_totals import PHASES, WARM_UP_STEPS, StepBlock
from paddle_trainer.analysis.summary import summarize_traces
from paddle_trainer.language import tr
from paddle_trainer.trace.fingerprints import key_of
from paddle_trainer.trace.privacy import FIRST_PRIVATE_VERSION
from paddle_trainer.trace.reader import Trace
from paddle_trainer.trace.records import AnyRecord, Layer, Step, Timing
from paddle_trainer.trace.settings import ALWAYS_KEPT
from paddle_trainer.units import SECOND

FEWEST_STEADY_STEPS = 3
# Neighbouring steps share their noise, so a run counts as this many observations however long it is.
_BLOCKS = 10
_WARM_UP_SHARE = 10  # a long run's whole first tenth is left out
_SURE = 2.576  # standard deviations, which chance exceeds once in 200 times


@dataclass(frozen=True)
class StepSample:
    """A run's steady steps, as a few blocks of neighbours."""

    steps: int
    blocks: list[float]  # the mean step of each, in nanoseconds
    phases: dict[str, float]  # the median block's mean for each phase

    @property
    def typical(self) -> float:
        return statistics.median(self.blocks)

    def is_surely_slower_than(self, other: "StepSample") -> bool:
        return is_surely_slower(self.blocks, other.blocks)


def is_surely_slower(times: Sequence[float], others: Sequence[float]) -> bool:
    """Apply the Mann-Whitney test or, as a few times can never pass it, ask for a gap wider than both spreads."""
    pairs = len(times) * len(others)
    slower = sum((ours > theirs) + (ours == theirs) / 2 for ours in times for theirs in others)
    deviation = math.sqrt(pairs * (len(times) + len(others) + 1) / 12)
    spread = sum(max(each) - min(each) for each in (times, others))
    return slower - pairs / 2 > _SURE * deviation or min(times) - max(others) > spread


def sample_steps(records: Iterable[AnyRecord], first_step: int, count: int) -> StepSample | None:
    """Sample the steps after the warm-up, but for those that measured the layers. Returns None for too few."""
    warm_up = max(WARM_UP_STEPS, count // _WARM_UP_SHARE)
    steady_from, steady_steps = first_step + warm_up, max(count - warm_up, 1)
    by_number: dict[int, StepBlock] = {}
    measured: set[int] = set()
    for record in records:
        if isinstance(record, Layer) or (isinstance(record, Step) and record.measured):
            measured.add(record.step)
        elif isinstance(record, Step | Timing) and record.step >= steady_from and record.step not in measured:
            number, block = (record.step - steady_from) * _BLOCKS // steady_steps, StepBlock.of(record)
            by_number[number] = by_number[number].absorb(block) if number in by_number else block
    blocks = [block for block in by_number.values() if block.wall > 0]
    if len(blocks) < FEWEST_STEADY_STEPS:
        return None
    timed = [block for block in blocks if block.timed]
    phases = {}
    if timed:
        for index, phase in enumerate(PHASES):
            phases[phase] = statistics.median(block.phases[index] / block.timed for block in timed)
    return StepSample(sum(block.steps for block in blocks), [block.wall / block.steps for block in blocks], phases)


class ComparedRun(NamedTuple):
    """One of the two runs, with what its summary lacks for a comparison."""

    summary: Summary
    steps: StepSample | None  # of its slowest rank
    is_one_file: bool  # as opposed to a folder, which should hold every rank
    version: tuple[int, int]  # of its format
    stretches: CallStretches  # of the predictors that have enough calls, in a run of calls

    @property
    def has_all_arguments(self) -> bool:
        """Whether its trace has every argument. Format 1.0 kept only a few."""
        return self.version > (1, 0)


def read_run(traces: list[Trace], *, is_one_file: bool = False) -> ComparedRun:
    """Read every trace, and then the slowest rank's again."""
    summary = summarize_traces(traces)
    trace, rank = max(
        zip(traces, summary.ranks, strict=True), key=lambda pair: pair[1].steps.steady_seconds_per_step or 0
    )
    steps = sample_steps(trace, rank.steps.first or 1, rank.steps.count)
    stretches = read_stretches(traces) if summary.is_of_calls else {}
    return ComparedRun(summary, steps, is_one_file, trace.whole_header().version, stretches)


class Side(Struct, kw_only=True, frozen=True):
    """Says which run A or B is."""

    run: str
    status: Status
    unit: Literal["step", "call"]
    steps: int
    steady_steps: int
    calls: int
    ranks: int


class SettingChange(Struct, kw_only=True, frozen=True):
    """A setting's value in each run."""

    a: object
    b: object


class FigureChange(Struct, kw_only=True, frozen=True):
    """A figure in each run."""

    a: float | None
    b: float | None
    percent: float | None  # None unless both are known and `a` is above 0


class Comparison(Struct, kw_only=True, frozen=True):
    """All that differs between run A and run B."""

    a: Side
    b: Side
    settings: dict[str, SettingChange]  # only those that differ
    unknown_settings: list[str]  # whose hidden text may or may not differ
    peak: dict[str, FigureChange]  # of the highest rank, for each counter
    breakdown: dict[str, FigureChange]
    layers: dict[str, FigureChange]  # own activations with repeated blocks summed, the largest change first
    time: dict[str, FigureChange]  # seconds in a typical step
    predictors: dict[str, dict[str, FigureChange]]  # by name, and then by figure
    new_findings: list[Finding]
    gone_findings: list[Finding]
    notes: list[str]  # why the two may not be comparable


def compare(a: ComparedRun, b: ComparedRun) -> Comparison:
    before, after = a.summary, b.summary
    different = _different(_settings(a, b), _settings(b, a))
    unknown = [name for name, setting in different.items() if not _is_surely_different(setting, a, b)]
    return Comparison(
        a=_side(a),
        b=_side(b),
        settings={name: setting for name, setting in different.items() if name not in unknown},
        unknown_settings=unknown,
        peak=_changes(_peaks(before), _peaks(after)),
        breakdown=_changes(_parts(before), _parts(after)),
        layers=_layer_changes(before, after),
        time=_changes(_times(a), _times(b)),
        predictors=_predictor_changes(a, b),
        new_findings=_findings_only_in(after, before),
        gone_findings=_findings_only_in(before, after),
        notes=[*_caveats(before, after), *_hidden_text(unknown), *_gaps("A", a, b), *_gaps("B", b, a)],
    )


def _side(run: ComparedRun) -> Side:
    summary, steady = run.summary, run.steps.steps if run.steps else 0
    return Side(
        run=summary.run,
        status=summary.status,
        unit="call" if summary.is_of_calls else "step",
        steps=summary.steps.count,
        steady_steps=steady,
        calls=summary.calls,
        ranks=len(summary.ranks),
    )


def _change(a: float | None, b: float | None) -> FigureChange:
    if a is None or b is None or a <= 0:
        return FigureChange(a=a, b=b, percent=None)
    return FigureChange(a=a, b=b, percent=100 * (b - a) / a)


def _changes(a: Mapping[str, float], b: Mapping[str, float]) -> dict[str, FigureChange]:
    return {name: _change(a.get(name), b.get(name)) for name in dict.fromkeys([*a, *b])}


def _predictor_changes(a: ComparedRun, b: ComparedRun) -> dict[str, dict[str, FigureChange]]:
    in_a, in_b = (figures_by_predictor(run.summary, run.stretches) for run in (a, b))
    return {name: _changes(in_a.get(name, {}), in_b.get(name, {})) for name in in_a | in_b}


def _comparable_arguments(run: ComparedRun, other: ComparedRun) -> dict[str, object]:
    arguments = run.summary.settings.arguments
    if other.has_all_arguments or not run.has_all_arguments:
        return arguments
    known = {*ALWAYS_KEPT, *other.summary.settings.arguments}
    return {name: value for name, value in arguments.items() if name in known}


def _settings(run: ComparedRun, other: ComparedRun) -> dict[str, object]:
    summary = run.summary
    settings, model = summary.settings, summary.settings.model
    name = model.name
    if summary.is_of_calls:  # threads may call them in any order
        name = " + ".join(sorted(predictor.name for predictor in summary.predictors))
    return {
        "model": name,
        "parameters": model.parameters,
        "trainable_parameters": model.trainable_parameters,
        **{f"config.{name}": value for name, value in model.config.items()},
        **_comparable_arguments(run, other),
        "chosen_micro_batch_size": summary.steps.micro_batch_size,
        "device": settings.device_name or settings.device.partition(":")[0],
        "world_size": summary.world_size,
        **settings.software,
    }


def _different(a: dict[str, object], b: dict[str, object]) -> dict[str, SettingChange]:
    return {name: SettingChange(a=a.get(name), b=b.get(name)) for name in a | b if a.get(name) != b.get(name)}


def _is_surely_different(setting: SettingChange, a: ComparedRun, b: ComparedRun) -> bool:
    """Tell a change from fingerprints under two keys, which differ whatever their text."""
    key_a, key_b = key_of(setting.a), key_of(setting.b)
    if key_a == key_b:
        return True
    if key_a and key_b:
        return False
    # Earlier formats left out what looked like a secret, so there a setting's absence does not show its default.
    shown, hidden = (b, a) if key_a else (a, b)
    return shown.version >= FIRST_PRIVATE_VERSION or hidden.version < FIRST_PRIVATE_VERSION


def _peaks(summary: Summary) -> dict[str, int]:
    counters = ("tensor_bytes", "reserved_bytes", "rss_bytes", "workers_bytes")
    peaks = {counter: max(getattr(rank.peak, counter) or 0 for rank in summary.ranks) for counter in counters}
    return {counter: size for counter, size in peaks.items() if size}


def _parts(summary: Summary) -> dict[str, int]:
    if summary.breakdown is None:
        return {}
    return asdict(summary.breakdown)


def _own_activations(summary: Summary) -> Counter[str]:
    """Sum activations by a name without numbers even for a single block, so that models of different depths line up."""
    sizes: Counter[str] = Counter()
    for layer in summary.layers:
        sizes[block_pattern(layer.name)] += layer.own_activation_bytes
    return sizes


def _layer_changes(before: Summary, after: Summary) -> dict[str, FigureChange]:
    if not (before.layers and after.layers):
        return {}
    a, b = _own_activations(before), _own_activations(after)
    names = sorted(dict.fromkeys([*a, *b]), key=lambda name: -abs(b[name] - a[name]))
    return {name: _change(a.get(name), b.get(name)) for name in names if a[name] != b[name]}


def _times(run: ComparedRun) -> dict[str, float]:
    if run.steps is None:
        return {}
    times = {"step": run.steps.typical, **run.steps.phases}
    return {name: time / SECOND for name, time in times.items()}


def _findings_only_in(one: Summary, other: Summary) -> list[Finding]:
    shared = {finding.id for finding in other.findings}
    return [finding for finding in one.findings if finding.id not in shared and finding.severity != "info"]


def _samples_per_step(summary: Summary) -> int | None:
    if summary.is_of_calls:
        return None
    arguments = summary.settings.arguments
    samples, passes = arguments.get("per_device_train_batch_size"), arguments.get("gradient_accumulation_steps", 1)
    if isinstance(samples, int) and isinstance(passes, int):
        return samples * passes
    return None


def _caveats(a: Summary, b: Summary) -> Iterator[str]:
    yield from notes_on_calls(a, b)
    in_a, in_b = _samples_per_step(a), _samples_per_step(b)
    if in_a is not None and in_b is not None and in_a != in_b:
        yield tr(
            "A step takes {a} samples a device in A and {b} in B, so it does not do the same work.", a=in_a, b=in_b
        )
    if a.status == b.status == "finished" and a.stages.keys() != b.stages.keys():
        yield tr(
            "The peaks cover different stages: {a:names} in A; {b:names} in B.", a=list(a.stages), b=list(b.stages)
        )
    if a.peak.tensor_bytes is b.peak.tensor_bytes is None:
        yield tr("Tensors were measured in neither run.")


def _hidden_text(unknown: list[str]) -> Iterator[str]:
    if unknown:
        yield tr(
            "Cannot tell whether these changed: {settings:names}. Their text was hidden with different keys, or "
            "by an earlier release. To compare runs across machines or users, give them one PADDLE_TRAINER_KEY.",
            settings=unknown,
        )


def _gaps(name: str, run: ComparedRun, other: ComparedRun) -> Iterator[str]:
    """Note what one run's trace lacks."""
    summary = run.summary
    if summary.steps.merged and not other.summary.steps.merged:
        yield tr("In {run}, forward's time includes backward's.", run=name)
    if other.summary.layers and not summary.layers:
        yield tr("Layers were not measured in {run}.", run=name)
    if other.has_all_arguments and not run.has_all_arguments:
        yield tr("{run} has a trace of format 1.0, so only some arguments are compared.", run=name)
    if run.steps is None and not summary.is_of_calls:
        yield tr("{run} has too few steps after its warm-up for a step time.", run=name)
    if summary.missing_ranks:
        yield tr(
            "Only {read} of {run}'s {total} ranks were read.",
            read=len(summary.ranks),
            run=name,
            total=summary.world_size,
        )
    if summary.peak.tensor_bytes and not summary.peak.tensors_exact:
        yield tr("{run}'s tensor peak is sampled, so it is a lower bound.", run=name)
