"""The records of a trace, as docs/trace-format.md describes them.

Sizes are bytes and times are nanoseconds. `at` counts from `Header.started`. Steps count from 1. A figure that could
not be measured is None. Released traces must keep opening: add fields with defaults, and never change a meaning.
"""

from typing import Final

from msgspec import Struct

FORMAT: Final = "paddle-trainer"
VERSION: Final = (1, 2)

SIDE_FILE_SUFFIX: Final = ".stacks"  # in place of ".jsonl"

# The host's limits at which an allocation fails. At the others the process is swapped out or killed.
LIMITS_THAT_RAISE: Final = ("rlimit_as", "rlimit_data", "commit", "job_object")

PULSE_SECONDS: Final = 0.5
STALL_SECONDS: Final = 30  # no shorter pause is a stall, unless `trace_stall_seconds` says so

# How good a source is. Strings on disk, so that a reader accepts a quality that a later release adds.
EXACT: Final = "exact"
SAMPLED: Final = "sampled"
UNAVAILABLE: Final = "unavailable"

# What the training thread does in a pause.
WORK: Final = "work"  # a loader, a model, backward, an optimizer, a collective, or anything that a Trainer calls
DEVICE_READ: Final = "device_read"  # it waits for the device, which may itself wait for another rank
OWN_CODE: Final = "own_code"  # whatever else a program without a Trainer does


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
    ema: int = 0  # moving averages of the weights


class _Named(Struct, kw_only=True, omit_defaults=True, frozen=True):
    pass


class Limit(_Named, frozen=True):
    """A ceiling on memory. Headroom is `bytes - taken - own`.

    `own` is this process's reserved bytes for the kind "device", and its resident bytes for the host's kinds:
    "cgroup", "physical", "rlimit_as", "rlimit_data" and, on Windows, "commit" and "job_object". `taken` is all else
    that counted against the limit when it was read: other processes, the loader's workers or, for the last four, memory
    that is not resident.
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
    namespace_started: int | None = None  # its process 1. A restarted container may get the same namespace number.
    cgroup_inode: int | None = None  # likewise for a cgroup that is made anew
    thread: int | None = None  # the one that trains, as faulthandler numbers it


class Frame(_Named, frozen=True):
    file: str
    line: int
    function: str


class Stack(_Named, frozen=True):
    """Where one thread, or one loader worker, is. The innermost frame comes first."""

    name: str
    frames: list[Frame]


class ModelPart(_Named, frozen=True):
    """One pipeline stage of a model, over all its tensor parallel ranks. The stages add up to the model."""

    stage: int
    stages: int
    parameters: int
    trainable_parameters: int
    parameter_bytes: int


class Model(_Named, frozen=True):
    """With a `part`, the ranks split the model, and the counts here are only this rank's."""

    name: str
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    can_recompute: bool = False
    can_split: bool = True  # whether micro-batches would split anything while the whole batch fits
    splits_loss: bool = False  # whether micro-batches are known to split the loss too, and not only the backbone
    blocks: list[str] = []  # the layers that `recompute_layers` counts, in its order
    words: int = 0  # logits for each token on this rank, if it has a head for words
    can_chunk: bool = False  # whether `loss_chunk_size` is known to work
    has_our_arguments: bool = True  # upstream's own class of arguments rejects them
    config: dict[str, object] = {}
    part: ModelPart | None = None


class Line(_Named, frozen=True):
    file: str
    line: int
    function: str
    text: str
    layer: str  # that ran it
    bytes: int


class Holder(_Named, frozen=True):
    """A container, an array or a tensor, by the shortest path to it."""

    path: str
    type: str
    count: int  # its items. 0 if it is no container.
    item: str  # the type of its last item, or else its own
    shape: tuple[int, ...] | None = None  # of that
    tensor_bytes: int = 0  # on the device that trains
    host_bytes: int = 0
    has_graph: bool = False
    added: float | None = None  # in each step: items or, if it has none, bytes
    capacity: int | None = None  # the most items that it takes, if it is bounded, as a deque with `maxlen` is
    graph_bytes: int = 0  # the part of `tensor_bytes` that its tensors' graphs have saved, if that could be weighed
    shares_graphs: bool = False  # other holders have graphs too, and `graph_bytes` is that of them all
    records: int = 0  # if it is one field of a container's records: how many those are. `count` of them have it filled.
    last_seen: int | None = None  # if it was gone by this search: the step of the earlier one, whose figures these are

    def size(self, *, in_tensors: bool) -> int:
        return self.tensor_bytes if in_tensors else self.host_bytes


class LongRow(_Named, frozen=True):
    index: int  # in its batch
    length: int
    others: int  # their median length


class UnusualField(_Named, frozen=True):
    """A field of a batch, or an input of a call, that is far larger than it usually is."""

    name: str
    shape: tuple[int, ...]
    usual: tuple[int, ...]  # the median, by the number of elements
    ordinary: tuple[int, ...]  # the largest that has run and is not unusual


class SharedMemory(_Named, frozen=True):
    """/dev/shm, and the batches that a loader's workers pass through it."""

    bytes: int
    free: int
    batch_bytes: int | None = None  # of the largest that a worker had made
    batches: int = 0  # in flight at a time, on one rank
    ranks: int = 1  # on this host


class Spread(Struct, array_like=True, frozen=True, gc=False):
    """The times of a model's calls. The three in the middle are right to half a percent."""

    fastest: int
    median: int
    p90: int
    p99: int
    slowest: int


class ModelCall(_Named, frozen=True):
    number: int  # among the calls of its model, from 1
    shapes: tuple[tuple[int, ...], ...]  # one for each input
    bytes: int | None = None  # the tensors that it needed, with its inputs and without the weights
    rss: int | None = None  # the process's peak while it ran


class SizedCall(Struct, array_like=True, frozen=True, gc=False):
    """The call that needed most, of those whose inputs have about this size."""

    elements: int  # of all its inputs
    shape: tuple[int, ...]  # of the largest
    number: int
    bytes: int  # as in ModelCall


class Predictor(_Named, frozen=True):
    """All calls of one model that only predicts."""

    name: str
    is_layer: bool  # or else it runs in Paddle Inference
    calls: int
    distinct_shapes: int
    wall: int
    device: str | None = None
    copies: int = 0  # that are alive
    buffers: int = 0  # the tensors that its largest call has left in one of them
    overlapped: int = 0  # calls that ran beside another
    failed: int = 0
    has_more_shapes: bool = False  # than were counted
    uses_onednn: bool = False
    usual_shapes: tuple[tuple[int, ...], ...] = ()  # of a recent call of median size
    spread: Spread | None = None
    stretches: list[int] = []  # the mean time of a call in equal stretches of calls, from the first
    peak: ModelCall | None = None  # the one that needed most, of those that ran alone
    unusual: UnusualField | None = None  # in that call
    by_size: list[SizedCall] = []  # at most 32, the smallest inputs first


class TopCall(_Named, frozen=True):
    """The call in which the process had most tensors."""

    predictor: str
    call: ModelCall
    bytes: int
    overlaps: bool = False  # so it is only one of those that ran then


class Level(Struct, array_like=True, frozen=True, gc=False):
    """The process's memory after a call. The peaks and `need` are the highest since the level before."""

    calls: int  # so far, of all models
    at: int
    rss: int
    rss_peak: int
    mapped: int  # address space
    tensors: int  # on the run's device
    tensor_peak: int
    need: int  # of one call
    call_peak: int  # of tensors, in the call just before it
    reserved: int | None
    host_tensors: int
    heap_used: int | None  # glibc's. Only the changes of these two are sure to be right.
    heap_free: int | None
    python_objects: int
    shapes: int  # distinct ones so far
    kept_by_shapes: int  # the heap's growth, outside tensors, in calls that had a new shape
    kept_by_repeats: int  # and in all other calls
    copies: int  # of models, alive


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
    arguments: dict[str, object]
    limits: list[Limit]
    sources: dict[str, str]  # "process", "tensors", "reserved", "timing", "workers" -> a quality
    device_name: str | None = None
    has_trainer: bool = True


class Setup(Record, tag="setup", frozen=True):
    """Takes the place of the header's, in a program that shows its models and loaders only as it runs."""

    model: Model
    arguments: dict[str, object]


class Position(Record, tag="position", frozen=True):
    """Where the run is now. Line 2, rewritten in place as each phase begins."""

    at: int
    stage: str
    step: int
    phase: str  # a field of Phases, or "forward_backward", "log", "save" or "load"
    tensors: int | None = None
    shape: tuple[int, ...] | None = None
    progress: tuple[int, int] | None = None  # on one of several ranks: steps finished, and passes begun since
    predictor: str | None = None  # in a call with a large input
    call: int | None = None


class Pulse(Record, tag="pulse", frozen=True):
    """The host's memory now. Line 3, rewritten in place twice a second while a stage runs."""

    at: int
    rss: int
    limit: Limit | None = None  # the host's tightest
    utilisation: int | None = None  # of the card, in percent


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
    long_wait: int = 0  # for data, where only some steps have `times`. It is a part of `times.data`, or of `wall`.
    peaks: Phases | None = None  # of tensors
    live: int | None = None  # tensors left at its end
    new_state: int = 0  # of those, the gradients and optimizer state beyond the first step's, as after unfreezing
    rss: Usage | None = None
    reserved: Usage | None = None
    shape: tuple[int, ...] | None = None  # of its largest pass
    tokens: int | None = None  # padding included
    samples: int = 0  # rows of the batches that have no tokens
    padding: int | None = None
    overhang: int = 0  # padding beyond each batch's longest row, counted where half of a batch is padding
    log: int = 0  # time spent logging since the step before
    retries: int = 0
    merged: bool = False  # compute_loss was bypassed, so `forward` holds backward too
    measured: bool = False  # it was slowed down by measuring a pass for a PeakPass


class Timing(Record, tag="timing", frozen=True, gc=False):
    """The phase times of an earlier step, from device events that were read later."""

    step: int
    times: Phases


class Busy(Record, tag="busy", frozen=True, gc=False):
    """A sampled step on one of several ranks: its own work, and the rest, in which it waited in collectives."""

    step: int
    times: Phases
    waited: int
    pipeline_stage: int = 0


class Peak(Record, tag="peak", frozen=True):
    """A new highest tensor peak for a stage. Rises under 0.5% wait for the stage's end or a failure."""

    stage: str
    step: int
    phase: str
    bytes: int
    parts: Breakdown
    shape: tuple[int, ...] | None = None
    callback: str | None = None  # in the phase of that name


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
    output_bytes: int = 0  # of the first tensor that it returns, over all its calls
    own_trained_bytes: int = 0  # of its own parameters that get a gradient. A tied one counts for each owner.
    reruns: int = 0  # calls in backward, as under recompute
    shape: tuple[int, ...] | None = None  # of the batch, given for the model itself


class Lines(Record, tag="lines", frozen=True):
    """The source lines whose tensors are alive in the pass whose layers were measured."""

    step: int
    at_peak: bool  # the pass peaks in forward, and they are those of that moment. Otherwise, of forward's end.
    lines: list[Line]


class PeakPass(Record, tag="peak_pass", frozen=True):
    """The layers and lines of a pass that peaked above those measured before it in its stage, or ran out of memory."""

    stage: str
    step: int
    layers: list[Layer]
    lines: list[Line] = []
    shape: tuple[int, ...] | None = None
    is_cut_short: bool = False  # by the Failure before it
    continues: bool = False  # it has only more layers of the record before, which would have been too long


class Inputs(Record, tag="inputs", frozen=True):
    """What is unusual about a stage's batches. It replaces the stage's record before it."""

    stage: str
    running: UnusualField | None = None  # in the pass that has begun, for the post-mortem of a kill
    at_peak: UnusualField | None = None  # in the pass with the highest tensor peak
    peak: int = 0  # of that pass


class Holders(Record, tag="holders", frozen=True):
    """A search that a suspicion of growth set off."""

    step: int
    compared: int  # steps since the counts were first taken. 0 if they never were.
    grown: list[Holder] = []
    large: list[Holder] = []
    in_worker: bool = False  # one of the loader's
    is_partial: bool = False  # some of the program's objects were out of its reach


class Aside(Record, tag="aside", frozen=True, gc=False):
    """Time in a callback, if it is over a millisecond, or in loading a checkpoint."""

    step: int
    wall: int
    callback: str | None = None  # its class and its event
    in_step: bool = False  # it is part of the step's `other`


class Limits(Record, tag="limits", frozen=True):
    """The header's limits, read again."""

    at: int
    step: int
    limits: list[Limit]
    heap_free: int | None = None  # what glibc's malloc keeps of freed blocks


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
    """The micro-batch size, the loss chunk or the recomputed blocks were chosen or changed."""

    stage: str
    step: int
    size: int
    reason: str  # "out_of_memory", "grown", "budget" or "refused"
    loss_chunk_size: int | None = None
    recompute_layers: int = 0
    other_settings: dict[str, int] = {}  # of the levers that have no field of their own


class Splitting(Record, tag="splitting", frozen=True):
    """How batches are split into micro-batches from this step on, and why."""

    stage: str
    step: int
    method: str  # "backbone", "weights" or "whole". Format 1.1 also has "unproved_weights".
    reason: str


class Offload(Record, tag="offload", frozen=True, gc=False):
    """What left the device during one batch. A step with accumulation may have several."""

    step: int
    activations: int
    wall: int  # of moving them out and back
    optimizer: int = 0  # bytes of its state that visited the device, in the record that follows an update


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
    stack: list[Frame] = []
    callback: str | None = None  # in the phase of that name
    holders: list[Holder] = []
    long_row: LongRow | None = None
    share_done: float | None = None  # of a forward pass that ran out of memory, by the trained parameters it had used
    is_resumed: bool = False
    unusual: UnusualField | None = None
    shared_memory: SharedMemory | None = None
    refusal: str | None = None  # our own words, if we refused the job. They quote nothing of the program's.
    refusal_phrase: dict[str, object] | None = None  # their template and figures, to say them in another language


class FailedCall(_Named, frozen=True):
    """The latest call that ran out of memory. The program may have caught that."""

    predictor: str
    call: ModelCall
    failure: Failure
    count: int  # of such calls
    unusual: UnusualField | None = None
    tensors: int | None = None  # as it began
    overlaps: bool = False


class Calls(Record, tag="calls", frozen=True):
    """All calls of models that only predict. It replaces any record of its kind before it."""

    at: int  # when the last one ended
    predictors: list[Predictor]
    levels: list[Level] = []
    top: TopCall | None = None
    out_of_memory: FailedCall | None = None
    searches: list[Holders] = []  # whose steps are calls


class Stall(Record, tag="stall", frozen=True):
    """Nothing has moved `since`. Written when that is noticed, and again when it has ended or an exception cuts it.

    On one of several ranks it may be a harmless wait. Only all ranks' records together tell.
    """

    at: int
    since: int
    stage: str
    step: int
    phase: str
    threads: list[Stack] = []  # the one that trains first
    workers: list[Stack] = []
    held_gil: bool = False
    has_ended: bool = False
    activity: str = WORK
    progress: tuple[int, int] | None = None  # as in Position


class Exhausted(Record, tag="exhausted", frozen=True):
    """A loader of training has no more batches."""

    step: int


class Stacks(Record, tag="stacks", frozen=True):
    """Not a line of the trace: the reader makes it of the side file, into which faulthandler writes."""

    threads: list[Stack]  # the one that crashed first, or else the one that trains
    crash: str | None = None  # such as "Segmentation fault". Without one, native code held the GIL for too long.
    signal: str | None = None  # that ended the process, such as "SIGTERM"
    at_signal: list[Frame] = []  # the stack of the thread that got it, unless that was a crash
    may_be_handled: bool = False  # the crash is an exception on Windows, which the process may outlive


class Exit(Record, tag="exit", frozen=True):
    """The process is ending, with this status. Stages may still be open, as after `os._exit`."""

    status: int
    error: str | None = None  # the class of the exception that ended it, or that it was handling
    is_out_of_memory: bool = False


class Note(Record, tag="note", frozen=True):
    """Why some figures are missing. The topic "trace" means that writing stopped while the run went on."""

    topic: str
    message: str  # in English
    bytes: int = 0  # that are zeros, in the note that the reader makes of them


AnyRecord = (
    Header
    | Setup
    | Position
    | Pulse
    | StageStart
    | StageEnd
    | Schedule
    | Step
    | Timing
    | Busy
    | Peak
    | Layer
    | Lines
    | PeakPass
    | Inputs
    | Holders
    | Aside
    | Limits
    | Workers
    | Checkpoint
    | Predictions
    | MicroBatch
    | Splitting
    | Offload
    | Failure
    | Calls
    | Stall
    | Exhausted
    | Stacks
    | Exit
    | Note
)
