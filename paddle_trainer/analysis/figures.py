"""The parts of a summary, as `summary --json` prints them and docs/summary.md describes them.

Sizes are bytes and times are seconds. A figure that could not be measured is None.
"""

from typing import Literal

from msgspec import Struct

Status = Literal["running", "finished", "failed", "out_of_memory", "killed"]
Severity = Literal["info", "warning", "error"]


class Figures(Struct, kw_only=True, frozen=True):
    pass


class Place(Figures, kw_only=True, frozen=True):
    stage: str
    step: int
    phase: str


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
    """Time inside `train` that is no part of any step."""

    evaluation: float
    saving: float
    logging: float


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


class Finding(Figures, kw_only=True, frozen=True, omit_defaults=True):
    id: str
    severity: Severity
    message: str
    advice: str
    rank: int | None = None  # only in a run of several ranks
    evidence: dict[str, int | float | str] = {}  # the message's figures, for programs


class RankSummary(Figures, kw_only=True, frozen=True):
    rank: int
    host: str
    device: str
    status: Status
    status_doubt: str | None  # why the status is only a guess, if it is
    error: str | None  # the class of the exception that ended it
    last: Place
    peak: HighestPeak
    breakdown: Parts | None
    time: PhaseSeconds | None  # summed over all steps
    time_apart: SecondsApart
    steps: Steps
    stages: dict[str, Stage]
    headroom: list[Headroom]  # the device's, then the host's with the tightest first
