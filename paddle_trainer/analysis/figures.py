"""The parts of a summary, as `summary --json` prints them and docs/summary.md describes them.

Sizes are bytes and times are seconds. A figure that could not be measured is None.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from paddle_trainer.trace.records import Frame, Limit, Line, Model

Status = Literal["running", "finished", "failed", "out_of_memory", "killed"]
Severity = Literal["info", "warning", "error"]
DEVICE = "device"
_LITTLE_ROOM = 0.1


class Figures(Struct, kw_only=True, frozen=True):
    pass


class Place(Figures, kw_only=True, frozen=True):
    stage: str
    step: int
    phase: str
    seconds_ago: float | None = None  # since it last moved, while it runs
    stack: list[Frame] = []  # of a stall or a crash, innermost first


class HighestPeak(Figures, kw_only=True, frozen=True):
    """The place and the batch are those of the tensor peak. The other counters may have peaked elsewhere."""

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


class Parts(Figures, kw_only=True, frozen=True):
    """They add up to the tensor peak. `other` is negative where the parts that were counted overlap."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    inputs: int
    other: int


class PhaseSeconds(Figures, kw_only=True, frozen=True):
    data: float
    forward: float
    backward: float
    optimizer: float
    other: float


class SecondsApart(Figures, kw_only=True, frozen=True):
    """Time inside `train` that is no part of any step, and callbacks' time."""

    evaluation: float
    saving: float
    logging: float
    loading: float = 0  # checkpoints
    callbacks: float = 0  # those in steps, so it is part of their `other`


class Offloaded(Figures, kw_only=True, frozen=True):
    """The most that left the device in one step, and the time that moving it out and back took."""

    activation_bytes: int = 0
    optimizer_bytes: int = 0
    seconds: float = 0


class Steps(Figures, kw_only=True, frozen=True):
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


class Stage(Figures, kw_only=True, frozen=True):
    """All finished runs of one stage, with any stages inside it."""

    runs: int
    seconds: float
    tensor_bytes: int | None
    rss_bytes: int | None


class Headroom(Figures, kw_only=True, frozen=True):
    """One limit, at the moment when the least of it was free."""

    kind: str
    limit_bytes: int
    own_bytes: int  # reserved on a device, resident on the host
    taken_bytes: int  # by all else
    free_bytes: int


class LayerFigures(Figures, kw_only=True, frozen=True):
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


class LineFigures(Figures, kw_only=True, frozen=True):
    file: str
    line: int
    function: str
    bytes: int
    text: str
    layers: dict[str, int]  # its bytes by the layer that ran it, with "*" for the number of a repeated block


class Callback(Figures, kw_only=True, frozen=True):
    """Its calls of over a millisecond."""

    name: str  # its class and its event
    calls: int
    seconds: float


class Held(Figures, kw_only=True, frozen=True):
    path: str
    bytes: int
    count: int


Evidence = int | float | str | list[Held]


class Remedy(Figures, kw_only=True, frozen=True):
    """One piece of advice."""

    id: str
    text: str
    settings: dict[str, int | str] = {}  # the training arguments that the text names, if it is no change of code
    saves_bytes: int | None = None  # off the tensor peak, where that can be told within a tenth


class Finding(Figures, kw_only=True, frozen=True, omit_defaults=True):
    id: str
    severity: Severity
    message: str
    advice: str  # the remedies' texts
    remedies: list[Remedy]  # the one that saves most first or, after an OOM, the surest
    rank: int | None = None  # only in a run of several ranks
    evidence: dict[str, Evidence] = {}  # the message's figures, for programs


class RankSummary(Figures, kw_only=True, frozen=True):
    rank: int
    host: str
    device: str
    status: Status
    status_doubt: str | None  # why the status is only a guess, if it is
    error: str | None  # the class of the exception that ended it
    exit_status: int | None = None  # if the process gave one other than 0
    signal: str | None = None  # that killed it, such as "SIGTERM"
    last: Place
    peak: HighestPeak
    breakdown: Parts | None
    time: PhaseSeconds | None  # summed over all steps
    time_apart: SecondsApart
    offload: Offloaded
    steps: Steps
    stages: dict[str, Stage]
    headroom: list[Headroom]  # the device's, then the host's with the tightest first


class Settings(Figures, kw_only=True, frozen=True):
    started_ns: int  # since the epoch
    device: str
    device_name: str | None
    software: dict[str, str]
    model: Model
    arguments: dict[str, object]


class Summary(Figures, kw_only=True, frozen=True):
    """From `status` to `last` it describes the rank that failed first, and from `peak` on the one with the highest."""

    run: str
    status: Status
    status_doubt: str | None
    error: str | None
    exit_status: int | None = None
    signal: str | None = None
    last: Place
    peak: HighestPeak
    breakdown: Parts | None
    time: PhaseSeconds | None
    time_apart: SecondsApart
    offload: Offloaded  # of the rank that moved the most
    steps: Steps
    stages: dict[str, Stage]
    headroom: list[Headroom]
    settings: Settings
    sources: dict[str, str]
    notes: dict[str, str]  # why figures are missing, by topic
    layer_step: int | None
    layers: list[LayerFigures]  # in the model's order
    lines: list[LineFigures]  # the largest first
    callbacks: list[Callback]  # the slowest first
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
            return f"exit status {self.exit_status}"
        return self.error or self.signal

    def pressing_headroom(self) -> list[Headroom | None]:
        """The limits worth showing, the one that matters first. None stands for a device's that is unknown."""
        host = [room for room in self.headroom if room.kind != DEVICE][:1]
        if self.settings.device == "cpu":
            return [*host]
        device = next((room for room in self.headroom if room.kind == DEVICE), None)
        ran_out = {finding.evidence.get("memory") for finding in self.findings if finding.id == "out_of_memory"}
        if "device" in ran_out:
            return [device]
        host_presses = any(map(is_tight, host)) and not (device and is_tight(device))
        return [*host, device] if ran_out or host_presses else [device, *host]


def telling_ranks(summary: Summary) -> list[int]:
    """Those that peaked, failed or have findings, the most telling first."""
    ranks = (summary.peak_rank, summary.first_failed_rank, *(finding.rank for finding in summary.findings))
    return list(dict.fromkeys(rank for rank in ranks if rank is not None))


def is_tight(room: Headroom) -> bool:
    return room.free_bytes < _LITTLE_ROOM * room.limit_bytes


def headroom_under(limit: Limit, own: int) -> Headroom:
    free = max(limit.bytes - limit.taken - own, 0)
    return Headroom(kind=limit.kind, limit_bytes=limit.bytes, own_bytes=own, taken_bytes=limit.taken, free_bytes=free)


def tightest(limits: Iterable[Limit], *, on_device: bool) -> Limit | None:
    matching = (limit for limit in limits if (limit.kind == DEVICE) == on_device)
    return min(matching, key=lambda limit: limit.bytes - limit.taken, default=None)


def ceiling(limits: Iterable[Limit], *, on_device: bool) -> int | None:
    """The most that this process could have held under the tightest of the limits."""
    limit = tightest(limits, on_device=on_device)
    return limit.bytes - limit.taken if limit else None


def block_pattern(name: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def group_layers(layers: Iterable[LayerFigures]) -> list[LayerFigures]:
    """Sum layers of one type whose names differ only in numbers, as `layers.*.mlp`. The order stays the model's."""
    groups: defaultdict[tuple[str, str], list[LayerFigures]] = defaultdict(list)
    for layer in layers:
        groups[block_pattern(layer.name), layer.type].append(layer)
    return [
        members[0] if len(members) == 1 else _sum_of_layers(pattern, members)
        for (pattern, _), members in groups.items()
    ]


def group_lines(lines: Iterable[Line]) -> list[LineFigures]:
    """Each line once, whatever the layers that ran it."""
    groups: defaultdict[tuple[str, int, str, str], Counter[str]] = defaultdict(Counter)
    for each in lines:
        groups[each.file, each.line, each.function, each.text][block_pattern(each.layer)] += each.bytes
    figures = (
        LineFigures(file=file, line=line, function=function, text=text, bytes=layers.total(), layers=dict(layers))
        for (file, line, function, text), layers in groups.items()
    )
    return sorted(figures, key=lambda each: -each.bytes)


def _sum_of_layers(name: str, members: list[LayerFigures]) -> LayerFigures:
    return LayerFigures(
        name=name,
        type=members[0].type,
        activation_bytes=sum(layer.activation_bytes for layer in members),
        own_activation_bytes=sum(layer.own_activation_bytes for layer in members),
        parameter_bytes=sum(layer.parameter_bytes for layer in members),
        forward_seconds=sum(layer.forward_seconds for layer in members),
        backward_peak_bytes=highest(*(layer.backward_peak_bytes for layer in members)),
        calls=sum(layer.calls for layer in members),
        count=sum(layer.count for layer in members),
    )


def highest(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
