"""The parts of a summary, as `summary --json` prints them and docs/summary.md describes them.

Sizes are bytes and times are seconds. A figure that could not be measured is None.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from paddle_trainer.language import tr
from paddle_trainer.trace.records import Breakdown, Frame, Model

Status = Literal["running", "finished", "failed", "out_of_memory", "killed"]
Severity = Literal["info", "warning", "error"]
DEVICE = "device"
BATCH_PARTS = ("activations", "temporaries", "inputs")  # those that grow with the batch
_LITTLE_ROOM = 0.1


class Place(Struct, kw_only=True, frozen=True):
    """Where in a run a rank was last."""

    stage: str
    step: int
    phase: str
    seconds_ago: float | None = None  # since it last moved, while it runs
    stack: list[Frame] = []  # of a stall or a crash, innermost first
    predictor: str | None = None  # with the number of its call, if that is known to have been running
    call: int | None = None


class HighestPeak(Struct, kw_only=True):
    """Each counter's peak. The place and the batch are those of the tensors': the others may lie elsewhere."""

    tensor_bytes: int | None = None
    rss_bytes: int | None = None
    stage: str | None = None
    step: int | None = None
    phase: str | None = None
    batch_shape: tuple[int, ...] | None = None
    reserved_bytes: int | None = None
    workers_bytes: int | None = None
    tensors_exact: bool = True  # if not, the figure is a lower bound
    rss_exact: bool = True
    predictor: str | None = None  # with the number of its call
    call: int | None = None
    overlaps: bool = False  # other calls ran beside that one


class Parts(Struct, kw_only=True, frozen=True):
    """The parts of the tensor peak, which add up to it. `other` is negative where those that were counted overlap."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    inputs: int
    other: int
    ema: int = 0  # moving averages of the weights


class PhaseSeconds(Struct, kw_only=True, frozen=True):
    """The time in each phase of a step."""

    data: float
    forward: float
    backward: float
    optimizer: float
    other: float


class SecondsApart(Struct, kw_only=True, frozen=True):
    """Time inside `train` that is no part of any step, and callbacks' time."""

    evaluation: float = 0.0
    saving: float = 0.0
    logging: float = 0.0
    loading: float = 0.0  # checkpoints
    callbacks: float = 0.0  # those in steps, so it is part of their `other`


class Offloaded(Struct, kw_only=True, frozen=True):
    """The most that left the device in one step, and the time that moving it out and back took."""

    activation_bytes: int = 0
    optimizer_bytes: int = 0
    seconds: float = 0


class StepFigures(Struct, kw_only=True):
    """The steps of this run alone: after a resume, `first` is above 1."""

    count: int = 0
    first: int | None = None
    last: int | None = None
    planned_last: int | None = None
    timed: int = 0  # if fewer than `count`, the time by phase is an estimate
    merged: bool = False  # forward's time and peak include backward's
    seconds_per_step: float | None = None
    steady_seconds_per_step: float | None = None  # without the warm-up
    tokens_per_second: float | None = None  # without padding
    samples_per_second: float | None = None  # where there are no tokens
    padding_share: float | None = None
    phase_peak_bytes: dict[str, int] = {}
    allocator_retries: int = 0
    micro_batch_size: int | None = None  # the last that was chosen while running


class StageFigures(Struct, kw_only=True, frozen=True):
    """All finished runs of one stage, with any stages inside it."""

    runs: int
    seconds: float
    tensor_bytes: int | None
    rss_bytes: int | None


class Headroom(Struct, kw_only=True, frozen=True):
    """One limit, at the moment when the least of it was free."""

    kind: str
    limit_bytes: int
    own_bytes: int  # reserved on a device, resident on the host
    taken_bytes: int  # by all else
    free_bytes: int

    @property
    def is_tight(self) -> bool:
        return self.free_bytes < _LITTLE_ROOM * self.limit_bytes


class LayerFigures(Struct, kw_only=True, frozen=True):
    """One layer or, after `group_layers`, the sum of `count` layers that differ only in their numbers."""

    name: str  # the model itself is ""
    type: str
    activation_bytes: int  # with its sublayers, as are the parameters and the time
    own_activation_bytes: int
    parameter_bytes: int
    forward_seconds: float
    backward_peak_bytes: int | None  # all tensors alive
    calls: int
    count: int = 1


class LineFigures(Struct, kw_only=True, frozen=True):
    """One source line, and the tensors that it made."""

    file: str
    line: int
    function: str
    bytes: int
    text: str
    layers: dict[str, int]  # its bytes by the layer that ran it, with "*" for the number of a repeated block
    numbered_layers: dict[str, int]  # the same with the numbers, since layers of one list need not be alike


class CallSeconds(Struct, kw_only=True, frozen=True):
    """The spread of the times of a predictor's calls."""

    fastest: float
    median: float
    p90: float
    p99: float
    slowest: float


class SizeFigures(Struct, kw_only=True, frozen=True):
    """The call that needed most, of those whose inputs have about this size."""

    elements: int  # of all its inputs
    shape: tuple[int, ...]  # of the largest
    call: int
    bytes: int


class PredictorFigures(Struct, kw_only=True, frozen=True):
    """All calls of one model that only predicts. The peak is that of the call that needed most."""

    name: str
    kind: Literal["inference", "layer"]
    device: str | None
    calls: int
    overlapped_calls: int  # their memory is charged to none of them
    failed_calls: int
    distinct_shapes: int
    distinct_shapes_exact: bool  # if not, there are more
    usual_shapes: list[tuple[int, ...]]
    seconds: float  # of all calls
    call_seconds: CallSeconds | None
    peak_bytes: int | None  # tensors, with the inputs and without the weights
    peak_call: int | None
    peak_shapes: list[tuple[int, ...]] | None  # one for each input
    peak_rss_bytes: int | None  # of the whole process, while that call ran
    peak_times_usual: float | None  # if one of its inputs was unusual
    by_input_size: list[SizeFigures]  # the smallest first
    buffer_bytes: int  # that its largest call has left. A smaller one reuses them, and is not charged for them.


class CallbackFigures(Struct, kw_only=True, frozen=True):
    """One callback's calls of over a millisecond."""

    name: str  # its class and its event
    calls: int
    seconds: float


class HolderFigures(Struct, kw_only=True, frozen=True):
    """An object that holds memory, by the path to it."""

    path: str
    bytes: int
    count: int


Evidence = int | float | str | tuple[int, ...] | list[HolderFigures]


class Remedy(Struct, kw_only=True, frozen=True):
    """One piece of advice."""

    id: str
    text: str
    settings: dict[
        str, int | str | list[int]
    ] = {}  # the arguments or keys that the text names, if it is no change of code
    saves_bytes: int | None = None  # off the tensor peak, where that can be told within a tenth


class Finding(Struct, kw_only=True, frozen=True, omit_defaults=True):
    """What is wrong and what to change, in words and in figures."""

    id: str
    severity: Severity
    message: str
    advice: str  # the remedies' texts
    remedies: list[Remedy]  # the one that saves most first or, after an OOM, the surest
    rank: int | None = None  # only in a run of several ranks
    evidence: dict[str, Evidence] = {}  # the message's figures, for programs


class Ending(Struct, kw_only=True, frozen=True):
    """How a rank ended, or that it still runs."""

    status: Status
    status_doubt: str | None = None  # why the status is only a guess, if it is
    error: str | None = None  # the class of the exception that ended it
    exit_status: int | None = None  # if the process gave one other than 0
    signal: str | None = None  # that killed it, such as "SIGTERM"


class Outcome(Ending, kw_only=True, frozen=True):
    """The figures that both a rank and a whole run have."""

    last: Place
    peak: HighestPeak
    breakdown: Parts | None
    time: PhaseSeconds | None  # summed over all steps
    time_apart: SecondsApart
    offload: Offloaded
    predictors: list[PredictorFigures]  # in the order of their first calls
    steps: StepFigures
    stages: dict[str, StageFigures]
    headroom: list[Headroom]  # the device's, then the host's with the tightest first


class RankSummary(Outcome, kw_only=True, frozen=True):
    """The figures of one rank."""

    rank: int
    host: str
    device: str
    parameters: int  # its own, where ranks split the model
    parameter_bytes: int
    pipeline_stage: int | None  # from 0


class RunSettings(Struct, kw_only=True, frozen=True):
    """What ran, and on what."""

    started_ns: int  # since the epoch
    device: str
    device_name: str | None
    software: dict[str, str]
    model: Model
    arguments: dict[str, object]


class Summary(Outcome, kw_only=True, frozen=True):
    """A whole run.

    From `status` to `last` it describes the rank that failed first, and from `peak` on the one with the highest peak.
    `offload` is that of the rank that moved the most.
    """

    run: str
    settings: RunSettings
    sources: dict[str, str]
    notes: dict[str, str]  # why figures are missing, by topic
    layer_stage: str | None  # with the next three, the pass that the layers and lines are of
    layer_step: int | None
    layer_batch_shape: tuple[int, ...] | None
    layers_cut_short: bool  # it ran out of memory
    layers: list[LayerFigures]  # in the model's order
    lines: list[LineFigures]  # the largest first
    callbacks: list[CallbackFigures]  # the slowest first
    findings: list[Finding]  # the gravest first
    world_size: int
    peak_rank: int
    first_failed_rank: int | None
    missing_ranks: list[int]
    ranks: list[RankSummary]

    @property
    def cause(self) -> str | None:
        """What ended it, in a word: an exception's class, an exit status or a signal."""
        if self.error == "SystemExit" and self.exit_status:
            return tr("exit status {status}", status=self.exit_status)
        return self.error or self.signal

    @property
    def is_of_calls(self) -> bool:
        """Whether its unit is a call, and not a step."""
        return bool(self.predictors) and not self.steps.count and self.last.stage != "train"

    @property
    def calls(self) -> int:
        return sum(predictor.calls for predictor in self.predictors)

    @property
    def stall(self) -> Finding | None:
        """The finding of a stall that is cause for alarm."""
        stalls = (finding for finding in self.findings if finding.id == "stall" and finding.severity != "info")
        return next(stalls, None)

    def notable_ranks(self) -> list[int]:
        """Return the ranks that peaked, failed or have findings, in that order."""
        ranks = (self.peak_rank, self.first_failed_rank, *(finding.rank for finding in self.findings))
        return list(dict.fromkeys(rank for rank in ranks if rank is not None))

    def pressing_headroom(self) -> list[Headroom | None]:
        """Return the limits worth showing, the one that matters first. None stands for a device's that is unknown."""
        host = [room for room in self.headroom if room.kind != DEVICE][:1]
        if self.settings.device == "cpu":
            return [*host]
        device = next((room for room in self.headroom if room.kind == DEVICE), None)
        ran_out = {finding.evidence.get("memory") for finding in self.findings if finding.id == "out_of_memory"}
        if "device" in ran_out:
            return [device]
        only_host_is_tight = any(room.is_tight for room in host) and not (device and device.is_tight)
        if ran_out or only_host_is_tight:
            return [*host, device]
        return [device, *host]


def shown_parts(parts: Parts | Breakdown) -> dict[str, int]:
    """Return the parts by name, with `other` last. Only a program that keeps a moving average has `ema`."""
    sizes: dict[str, int] = asdict(parts)
    if not parts.ema:
        del sizes["ema"]
    sizes["other"] = sizes.pop("other")
    return sizes


def largest_part(parts: Breakdown) -> str:
    sizes: dict[str, int] = asdict(parts)
    return max(sizes, key=sizes.__getitem__)


def highest(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
