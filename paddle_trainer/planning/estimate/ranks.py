"""Works out what one GPU holds: its stage of a pipeline, its shards, and what its wrappers allocate during a pass.

`Layout` says what a mode shards. The rest follows Paddle's own wrappers, and is calculated.
"""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import paddle

from paddle_trainer.planning.block_chunks import with_only_earlier_results
from paddle_trainer.planning.estimate.crowded_experts import with_crowded_experts
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.lazy_model import Weight, WeightName
from paddle_trainer.planning.estimate.segments import ModelFormulas, Segment, SegmentChange
from paddle_trainer.planning.estimate.small_model import WeightMark, WeightUse
from paddle_trainer.planning.forecast import CHUNK_POSITIONS, PassForecast, SizedChange
from paddle_trainer.planning.formula import Formula
from paddle_trainer.planning.hosted_state import HostedState, ParameterState
from paddle_trainer.planning.probes import CHUNK
from paddle_trainer.planning.steady import Steady, clip_copies_gradients
from paddle_trainer.units import FLOAT32_BYTES

SMALLEST_SHARDED = 1 << 20  # elements. Sharding stage 3 leaves smaller weights whole.
_BUCKET = 1 << 23  # elements. Under stage 2 each rank has a bucket for every rank's gradients.
_OPTIMIZERS = {"adamw": paddle.optimizer.AdamW, "momentum": paddle.optimizer.Momentum, "sgd": paddle.optimizer.SGD}


class RankWeights(NamedTuple):
    """The weights that one GPU has."""

    stage: int  # of the pipeline
    weights: Mapping[WeightName, Weight]
    updated: frozenset[WeightName]  # by its own optimizer

    @property
    def unsharded_bytes(self) -> int:
        return sum(weight.bytes for weight in self.weights.values())


def blocks_of_stage(job: Job, stage: int, blocks: int) -> range:
    """Share the blocks out as upstream does. If they do not divide, a stage may get none."""
    stages = job.pipeline_parallel
    if blocks % stages == 0:
        return range(stage * blocks // stages, (stage + 1) * blocks // stages)
    # Then the embedding, the last norm and the head count as much as a block, and the last stages take one more.
    each, left_over = divmod(blocks + 3, stages)
    start, end = (index * each + max(index - (stages - left_over), 0) for index in (stage, stage + 1))
    return range(max(start - 1, 0), min(end - 1, blocks))


def fullest_stages(job: Job, kinds: Sequence[int]) -> list[int]:
    """List the stages of a pipeline that may need most. Of two with the same blocks, the earlier holds more batches."""
    first_with: dict[tuple[int, ...], int] = {}
    for stage in range(1, job.pipeline_parallel - 1):
        first_with.setdefault(tuple(kinds[block] for block in blocks_of_stage(job, stage, len(kinds))), stage)
    first_with.pop(tuple(kinds[block] for block in blocks_of_stage(job, 0, len(kinds))), None)
    return sorted({0, *first_with.values(), job.pipeline_parallel - 1})


def weights_marked(segments: Iterable[Segment], *uses: WeightUse) -> set[WeightName]:
    """Collect the weights that these segments use in one of these ways."""
    names: set[WeightName] = set()
    for segment in segments:
        for entry in (*segment.forward, *segment.backward):
            if isinstance(entry, WeightMark) and entry.use in uses:
                names.update(entry.weights)
    return names


def fullest_ranks(job: Job, stage: int, weights: Mapping[WeightName, Weight]) -> list[RankWeights]:
    """List the ranks of one pipeline stage that may need most, the likeliest first.

    Sharding stages 1 and 2 give each whole parameter to the rank that has least so far, unless they cut them.
    """
    trained = [name for name, weight in weights.items() if weight.is_trained]
    if job.shards_evenly or job.sharding not in ("stage1", "stage2"):
        return [RankWeights(stage, weights, frozenset(trained))]
    if job.sharding == "stage1":
        trained.sort(key=lambda name: -weights[name].elements)
    loads = [(0, rank) for rank in range(job.sharding_degree)]  # a heap of each rank's elements
    updated: defaultdict[int, list[WeightName]] = defaultdict(list)
    for name in trained:
        elements, rank = loads[0]
        updated[rank].append(name)
        heapq.heapreplace(loads, (elements + weights[name].elements, rank))
    # Under stage 2, the second may need more for a moment: for the gradient of a large weight that is not its own.
    count = 2 if job.sharding == "stage2" else 1
    return [RankWeights(stage, weights, frozenset(updated[rank])) for _, rank in heapq.nlargest(count, loads)]


def steady_of(job: Job, rank: RankWeights, buffers: int) -> Steady:
    weights = rank.weights
    parameters = sum(_own_share(job, weight, weight.bytes) for weight in weights.values())
    if job.has_reference_model:  # no stage shards it
        parameters += rank.unsharded_bytes
        buffers *= 2
    states = [_own_state(job, weights[name]) for name in rank.updated]
    state = sum(each.total for each in states)
    largest = _largest_of(weights.values())
    gradients, scratch = _gradients_of(job, rank)
    steady = Steady(parameters, gradients, state, buffers, scratch, largest_parameter=largest)
    if job.state_switch:
        largest_updated = _largest_of(weights[name] for name in rank.updated)
        steady = steady.with_state_on_host(HostedState.of(job.state_switch, states, largest_updated))
    if job.layout.sharding_stage < 2:
        return steady.with_all_reduce(job.layout, recomputes=job.recompute)
    at_first = [steady.optimizer_scratch]
    if job.state_switch:  # the wrappers make their master weights on the device
        at_first.append(sum(each.master for each in states))
    if job.sharding == "stage3":  # the model is whole at first
        models = 2 if job.has_reference_model else 1
        at_first.append(models * rank.unsharded_bytes - parameters - gradients - steady.optimizer)
    return steady._replace(optimizer_scratch=max(at_first))


def _largest_of(weights: Iterable[Weight]) -> int:
    return max((weight.bytes // weight.copies for weight in weights), default=0)


def _gradients_of(job: Job, rank: RankWeights) -> tuple[int, int]:
    """Weigh the gradients that stay between steps, and those that are there in the update besides."""
    trained = [weight for weight in rank.weights.values() if weight.is_trained]
    if job.sharding == "stage2":
        return _bucketed_gradients(job, rank), 0
    gradients = sum(_own_share(job, weight, _gradient_bytes(job, weight)) for weight in trained)
    if job.sharding == "stage3" and not job.accumulates:  # it drops these after each update
        sharded = [weight for weight in trained if _is_sharded(job, weight)]
        dropped = sum(_own_share(job, weight, _gradient_bytes(job, weight)) for weight in sharded)
        return gradients - dropped, dropped
    if not (job.sharding or job.layout.split_model_modes) and _default_clip_copies():  # their own clips work in place
        return gradients, gradients
    return gradients, 0


def pass_of(job: Job, rank: RankWeights, formulas: ModelFormulas, *, routes_evenly: bool = True) -> PassForecast:
    """Put one rank's pass together from its blocks' segments."""
    blocks = blocks_of_stage(job, rank.stage, len(formulas.segments))
    segments = formulas.segments
    if job.expert_ranks > 1 and not routes_evenly:
        segments = with_crowded_experts(job, segments)
    forward, backward = _join(segments, blocks, _ShardingWrappers(job, rank, segments))
    # A stage of a pipeline runs forward until its first micro-batch comes back.
    in_flight = min(job.pipeline_parallel - rank.stage, job.accumulation)
    forwards = [change._replace(tensor=(batch, change.tensor)) for batch in range(in_flight - 1) for change in forward]
    forwards += forward
    limits = {}
    if CHUNK in formulas.dimensions:
        limits[CHUNK] = Formula.of(1, "rows", "length")
    changes = forwards + backward
    if CHUNK_POSITIONS in formulas.dimensions:
        dimensions = {**formulas.dimensions, "rows": job.batch_size, "length": job.seq_len}
        changes = with_only_earlier_results(changes, CHUNK_POSITIONS, dimensions)
    return PassForecast(changes, len(forwards), error=formulas.error, dimensions=formulas.dimensions, limits=limits)


def _is_sharded(job: Job, weight: Weight) -> bool:
    """Stage 3 gathers a weight for backward, and frees it when its gradient is ready. So a frozen one stays whole."""
    is_frozen = job.lora and not weight.is_trained
    return job.sharding == "stage3" and weight.elements // weight.copies > SMALLEST_SHARDED and not is_frozen


def _own_share(job: Job, weight: Weight, size: int) -> int:
    """Return what one rank keeps of so many bytes that belong to this weight."""
    if _is_sharded(job, weight):
        return size // job.sharding_degree
    return size


def _own_state(job: Job, weight: Weight) -> ParameterState:
    state = _state_of(job.optimizer, weight)
    if weight.is_routed and job.expert_ranks > 1:
        return state.share(job.expert_copies)
    if job.shards_evenly or _is_sharded(job, weight):
        return state.share(job.sharding_degree)
    return state


@functools.cache
def _state_of(optimizer_name: str, weight: Weight) -> ParameterState:
    optimizer = _OPTIMIZERS[optimizer_name](parameters=[paddle.create_parameter([1], "float32")], multi_precision=True)
    return ParameterState.of(optimizer, weight.elements, weight.dtype, is_cuda=True)


@functools.cache
def _default_clip_copies() -> bool:
    return clip_copies_gradients(paddle.nn.ClipGradByGlobalNorm(1.0))


def _gradient_bytes(job: Job, weight: Weight) -> int:
    if job.master_grad:
        return weight.elements * FLOAT32_BYTES
    return weight.bytes


def _bucketed_gradients(job: Job, rank: RankWeights) -> int:
    """Weigh stage 2's gradients. A rank's own fill its bucket while they fit, and the rest stand alone."""
    own = [weight for name, weight in rank.weights.items() if name in rank.updated]
    bucket = min(sum(weight.elements for weight in own), _BUCKET)
    room = bucket
    alone = 0
    for weight in own:
        if weight.elements <= room:
            room -= weight.elements
        else:
            alone += _gradient_bytes(job, weight)
    return alone + job.sharding_degree * _gradient_bytes(job, own[0]._replace(elements=bucket))


def _join(
    segments: Sequence[Segment], blocks: range, wrappers: "_ShardingWrappers"
) -> tuple[list[SizedChange], list[SizedChange]]:
    """Return forward and backward.

    A tensor that passes between blocks is known by its size, since one small block stands for many. A stage of a
    pipeline frees some that it never allocated. It has received those.
    """
    passed_on: defaultdict[Formula, list[Hashable]] = defaultdict(list)
    received: list[SizedChange] = []

    def changes_of(block: int, entries: list[SegmentChange | WeightMark]) -> Iterator[SizedChange]:
        for entry in entries:
            if isinstance(entry, WeightMark):
                yield from wrappers.changes_at(entry)
                continue
            tensor: Hashable = (block, entry.allocation)
            if entry.is_shared and entry.sign > 0:
                passed_on[entry.size].append(tensor)
            elif entry.is_shared and passed_on[entry.size]:
                tensor = passed_on[entry.size].pop()
            elif entry.is_shared and entry.is_from_forward:
                received.append(SizedChange(tensor, 1, entry.size))
            elif entry.is_shared:  # a gradient, which arrives just before it is used
                yield SizedChange(tensor, 1, entry.size)
            yield SizedChange(tensor, entry.sign, entry.size, entry.allocation.operator)

    forward = [change for block in blocks for change in changes_of(block, segments[block].forward)]
    backward = [change for block in reversed(blocks) for change in changes_of(block, segments[block].backward)]
    return received + forward, backward


class _ShardingWrappers:
    """Follows what sharding allocates in a pass. Stage 3 gathers each layer's weights while the one before it runs."""

    def __init__(self, job: Job, rank: RankWeights, segments: Sequence[Segment]) -> None:
        self._job = job
        self._rank = rank
        self._held: dict[tuple[str, WeightName], Formula] = {}
        marks = []
        if job.sharding == "stage3":
            marks = [entry for segment in segments for entry in segment.forward if isinstance(entry, WeightMark)]
        layers = dict.fromkeys(mark.weights for mark in marks)
        self._next_layer = dict(itertools.pairwise(layers))
        self._previous_layer = {after: before for before, after in self._next_layer.items()}

    def changes_at(self, mark: WeightMark) -> Iterator[SizedChange]:
        if self._job.sharding == "stage3":
            yield from self._changes_in_stage_3(mark.use, mark.weights)
        elif self._job.sharding == "stage2" and self._job.master_grad and mark.use is WeightUse.GRADIENT_IS_READY:
            of_other_ranks = [name for name in mark.weights if name not in self._rank.updated]
            yield from self._hold("gradient", of_other_ranks)
            yield from self._drop("gradient", of_other_ranks)

    def _changes_in_stage_3(self, use: WeightUse, layer: tuple[WeightName, ...]) -> Iterator[SizedChange]:
        if use is WeightUse.FORWARD_BEGINS:
            yield from self._hold("weight", layer + self._next_layer.get(layer, ()))
        elif use is WeightUse.FORWARD_ENDS:
            yield from self._drop("weight", layer)
        elif use is WeightUse.BACKWARD_BEGINS:
            yield from self._hold("weight", layer + self._previous_layer.get(layer, ()))
            yield from self._hold("gradient", layer)
        else:
            yield from self._hold("gradient's shard", layer)
            if self._job.accumulates:  # it is added to the one that stays
                yield from self._drop("gradient's shard", layer)
            yield from self._drop("gradient", layer)
            yield from self._drop("weight", layer)

    def _hold(self, what: str, names: Iterable[WeightName]) -> Iterator[SizedChange]:
        for name in names:
            size = self._bytes(what, self._rank.weights[name])
            if size and (what, name) not in self._held:
                self._held[what, name] = Formula.of(size)
                yield SizedChange((what, name), 1, self._held[what, name])

    def _drop(self, what: str, names: Iterable[WeightName]) -> Iterator[SizedChange]:
        for name in names:
            if (what, name) in self._held:
                yield SizedChange((what, name), -1, self._held.pop((what, name)))

    def _bytes(self, what: str, weight: Weight) -> int:
        job = self._job
        if job.sharding == "stage3" and not _is_sharded(job, weight):
            return 0
        if what == "weight":  # it takes the place of its shard
            return (weight.bytes - _own_share(job, weight, weight.bytes)) // weight.copies
        if what == "gradient":  # experts run one at a time
            return _gradient_bytes(job, weight) // weight.copies
        return _own_share(job, weight, _gradient_bytes(job, weight))
