"""The records of a trace, as docs/trace-format.md describes them.

Sizes are bytes and times are nanoseconds. `at` counts from `Header.started`. Steps count from 1. A figure that could
not be measured is None. Released traces must keep opening: add fields with defaults, and never change a meaning.
"""

from typing import Any, Final

from msgspec import Struct

FORMAT: Final = "paddle-trainer"
VERSION: Final = (1, 0)

# How good a source is. Strings on disk, so that a reader accepts a quality that a later release adds.
EXACT: Final = "exact"
SAMPLED: Final = "sampled"
UNAVAILABLE: Final = "unavailable"


class Phases(Struct, array_like=True, frozen=True, gc=False):
    """One figure for each phase of a step."""

    data: int
    forward: int
    backward: int
    optimizer: int
    other: int


class Usage(Struct, array_like=True, frozen=True, gc=False):
    """One memory counter over a stretch of time."""

    end: int
    peak: int


class Breakdown(Struct, array_like=True, frozen=True, gc=False):
    """The parts of a tensor peak. They add up to it."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    inputs: int
    other: int


class _Named(Struct, kw_only=True, omit_defaults=True, frozen=True):
    pass


class Limit(_Named, frozen=True):
    """A ceiling on memory. Headroom is `bytes - taken - own`.

    `own` is this process's reserved bytes for the kind "device", and its resident bytes for the host's kinds:
    "cgroup", "physical", "rlimit_as" and "rlimit_data". `taken` is all else that counted against the limit when it
    was read: other processes, the loader's workers or, for an rlimit, address space that is not resident.
    """

    kind: str
    bytes: int
    taken: int = 0


class Process(_Named, frozen=True):
    """Enough to tell later whether the traced process still runs, and whether the kernel killed anything."""

    host: str
    pid: int
    started: int  # since boot on Linux, since the epoch elsewhere: only ever compared for equality
    boot: str | None = None
    pid_namespace: str | None = None
    cgroup: str | None = None  # the folder of its memory controller
    cgroup_oom_kills: int | None = None
    host_oom_kills: int | None = None


class Model(_Named, frozen=True):
    name: str
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    can_recompute: bool = False
    config: dict[str, Any] = {}


class Record(_Named, tag_field="kind", frozen=True):
    """One line of a trace."""


class Header(Record, tag="header", frozen=True):
    format: str
    version: tuple[int, int]
    run: str  # the same for every rank of a run
    rank: int
    world_size: int
    started: int  # since the epoch, on this host's clock
    process: Process
    software: dict[str, str]
    device: str  # "cpu", "gpu:0", ...
    model: Model
    arguments: dict[str, Any]
    limits: list[Limit]
    sources: dict[str, str]  # "process", "tensors", "reserved", "timing", "workers" -> a quality
    device_name: str | None = None


class Position(Record, tag="position", frozen=True):
    """Where the run is now. Line 2, rewritten in place as each phase begins."""

    at: int
    stage: str
    step: int
    phase: str  # a field of Phases, or "forward_backward", "log" or "save"
    tensors: int | None = None
    shape: tuple[int, ...] | None = None


class Pulse(Record, tag="pulse", frozen=True):
    """The host's memory now. Line 3, rewritten in place twice a second while a stage runs."""

    at: int
    rss: int
    limit: Limit | None = None  # the host's tightest


class StageStart(Record, tag="stage_start", frozen=True):
    """Stages nest: "eval" may start and end inside "train"."""

    at: int
    stage: str
    step: int  # steps finished so far


class StageEnd(Record, tag="stage_end", frozen=True):
    """Written however the stage ends. If it raised, a Failure comes first."""

    at: int
    stage: str
    step: int
    wall: int
    rss: Usage | None = None
    tensors: Usage | None = None
    reserved: Usage | None = None
    workers_peak: int | None = None
    retries: int = 0  # a lower bound on the allocator's retries


class Schedule(Record, tag="schedule", frozen=True):
    first_step: int  # above 1 after a resume
    last_step: int


class Step(Record, tag="step", frozen=True, gc=False):
    """One optimizer step, from the end of the one before. Evaluation, saving and logging are not part of it."""

    step: int
    at: int  # when it ended
    times: Phases | None = None  # on an accelerator, absent or in a later Timing
    wall: int | None = None  # only where `times` is absent
    peaks: Phases | None = None  # of tensors
    live: int | None = None  # tensors left at its end
    rss: Usage | None = None
    reserved: Usage | None = None
    shape: tuple[int, ...] | None = None  # of its largest pass
    tokens: int | None = None  # padding included
    padding: int | None = None
    log: int = 0  # time spent logging since the step before
    retries: int = 0
    merged: bool = False  # compute_loss was bypassed, so `forward` holds backward too


class Timing(Record, tag="timing", frozen=True, gc=False):
    """The phase times of an earlier step, from device events that were read later."""

    step: int
    times: Phases


class Peak(Record, tag="peak", frozen=True):
    """A new highest tensor peak for a stage. Rises under 0.5% wait for the stage's end or a failure."""

    stage: str
    step: int
    phase: str
    bytes: int
    parts: Breakdown
    shape: tuple[int, ...] | None = None


class Layer(Record, tag="layer", frozen=True):
    """One layer in one forward and backward pass. The model itself has the name ""."""

    step: int
    name: str  # dotted path
    type: str
    calls: int
    own_activations: int
    activations: int  # with its sublayers, as are the fields below
    parameter_bytes: int
    forward_time: int
    backward_peak: int | None = None  # all tensors alive, not this layer's share


class Limits(Record, tag="limits", frozen=True):
    """The header's limits, read again."""

    at: int
    step: int
    limits: list[Limit]


class Workers(Record, tag="workers", frozen=True, gc=False):
    """What the loader's workers add to this process's resident memory."""

    at: int
    step: int
    bytes: int
    count: int


class Checkpoint(Record, tag="checkpoint", frozen=True):
    at: int
    step: int
    wall: int
    rss: Usage | None = None
    tensors: Usage | None = None


class Predictions(Record, tag="predictions", frozen=True):
    """What evaluation has piled up for `compute_metrics`. Written early, then ever more rarely."""

    at: int
    stage: str
    batches: int
    rows: int
    row_bytes: int  # of the widest row so far: upstream pads all rows to it
    total_rows: int | None = None
    on_host: bool = False  # eval_accumulation_steps moves them out of the device's tensors
    tensors: int | None = None
    rss: int | None = None


class MicroBatch(Record, tag="micro_batch", frozen=True):
    """The micro-batch size was chosen or changed."""

    stage: str
    step: int
    size: int
    reason: str  # "out_of_memory", "grown" or "budget"


class Failure(Record, tag="failure", frozen=True):
    """An exception left a stage. Its message is not kept, since it may quote training data."""

    at: int
    stage: str
    step: int
    phase: str
    error: str  # the exception's class
    cause: str  # "out_of_memory", "worker_died", "peer_lost", "interrupted" or "error"
    on_device: bool = False  # which memory ran out
    requested: int | None = None
    layer: str | None = None
    shape: tuple[int, ...] | None = None
    parts: Breakdown | None = None  # of the failing phase's peak
    rss: int | None = None
    reserved: int | None = None
    limits: list[Limit] = []
    signal: str | None = None  # that ended a worker, such as "SIGKILL"


class Note(Record, tag="note", frozen=True):
    """Why some figures are missing. The topic "trace" means that writing stopped while the run went on."""

    topic: str
    message: str


AnyRecord = (
    Header
    | Position
    | Pulse
    | StageStart
    | StageEnd
    | Schedule
    | Step
    | Timing
    | Peak
    | Layer
    | Limits
    | Workers
    | Checkpoint
    | Predictions
    | MicroBatch
    | Failure
    | Note
)
