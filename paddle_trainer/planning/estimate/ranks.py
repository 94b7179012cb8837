"""What one card holds: its stage of a pipeline, its shards, and what its wrappers allocate during a pass.

`Layout` says what a mode shards. The rest follows Paddle's own wrappers, and is calculated.
"""

import copy
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainer.planning.estimate.formulas import Formula
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.skeleton import Part, Weight
from paddle_trainer.planning.estimate.twin import Mark, Segment, Step, Twin
from paddle_trainer.planning.forecast import Floats, Shape, Timeline
from paddle_trainer.planning.margin import Requests
from paddle_trainer.planning.steady import Steady
from paddle_trainer.units import FLOAT32_BYTES

Weights = Mapping[Part, Weight]

_MOMENTS = {"adamw": 2, "momentum": 1, "sgd": 0}
_BUCKET = 1 << 23  # elements. Under stage 2 each rank has a bucket for every rank's gradients.
SMALLEST_SHARDED = 1 << 20  # elements. Stage 3 leaves smaller weights whole.


class Rank(NamedTuple):
    stage: int  # of the pipeline
    weights: Weights
    owned: frozenset[Part]  # those that its optimizer updates


class _Request(NamedTuple):
    tensor: object
    sign: int
    size: Formula


def stage_blocks(job: Job, stage: int, blocks: int) -> range:
    return range(stage * blocks // job.pipeline_parallel, (stage + 1) * blocks // job.pipeline_parallel)


def marked(segments: Sequence[Segment], blocks: range, *kinds: str) -> set[Part]:
    """The parameters that these blocks' marks name."""
    steps = (step for block in blocks for half in ("forward", "backward") for step in _steps(segments, block, half))
    return {part for step in steps if isinstance(step, Mark) and step.what in kinds for part in step.parts}


def fullest_ranks(job: Job, stage: int, weights: Weights) -> list[Rank]:
    """Stages 1 and 2 give each whole parameter to the rank that has least so far. Stage 1 takes the largest first."""
    layout, trained = job.layout, [part for part, weight in weights.items() if weight.is_trained]
    if layout.sharding_stage not in (1, 2):
        return [Rank(stage, weights, frozenset(trained))]
    if layout.sharding_stage == 1:
        trained.sort(key=lambda part: -weights[part].elements)
    shards: list[tuple[int, int, list[Part]]] = [(0, rank, []) for rank in range(layout.sharding_degree)]
    for part in trained:
        elements, rank, parts = shards[0]
        parts.append(part)
        heapq.heapreplace(shards, (elements + weights[part].elements, rank, parts))
    # Under stage 2, the next one may need more for a moment: for the gradient of a large weight that is not its own.
    return [Rank(stage, weights, frozenset(parts)) for _, _, parts in heapq.nlargest(layout.sharding_stage, shards)]


def steady_of(job: Job, rank: Rank, buffers: int, *, clip_copies: bool) -> Steady:
    layout, weights = job.layout, rank.weights
    parameters = sum(_share(job, weight, weight.bytes) for weight in weights.values())
    state = sum(_share(job, weights[part], _state_bytes(job, weights[part])) for part in rank.owned)
    gradients = {part: _gradient_bytes(job, weight) for part, weight in weights.items() if weight.is_trained}
    kept = whole = sum(gradients.values())
    scratch = whole * (clip_copies and not layout.sharding_stage and not layout.split_model_modes)
    if layout.sharding_stage == 2:
        kept = _bucketed_gradients(job, rank)
    elif layout.sharding_stage == 3:  # a shard's gradient is dropped after each update
        shards = sum(
            _share(job, weights[part], size) for part, size in gradients.items() if _is_sharded(job, weights[part])
        )
        kept = sum(size for part, size in gradients.items() if not _is_sharded(job, weights[part]))
        kept, scratch = (kept + shards, 0) if _accumulates(job) else (kept, shards)
        loaded = sum(weight.bytes for weight in weights.values())  # the model is whole before it is sharded
        scratch = max(scratch, loaded - parameters - kept - state)
    elif layout.data_degree > 1:  # the all-reduce has its own copy
        if job.recompute or layout.master_gradients or layout.split_model_modes or layout.sharding_stage:
            scratch = max(scratch, whole)
        else:
            buffers += whole
    return Steady(parameters, kept, state, buffers, scratch)


def _accumulates(job: Job) -> bool:
    return job.accumulation > 1 or (job.micro_batch_size or job.batch_size) < job.batch_size


def _is_sharded(job: Job, weight: Weight) -> bool:
    return job.sharding == "stage3" and weight.elements > SMALLEST_SHARDED


def _share(job: Job, weight: Weight, size: int) -> int:
    return size // (job.shards or job.copies) if _is_sharded(job, weight) else size


def _state_bytes(job: Job, weight: Weight) -> int:
    has_master = weight.element_bytes < FLOAT32_BYTES
    return weight.elements * FLOAT32_BYTES * (_MOMENTS[job.optimizer] + has_master)


def _gradient_bytes(job: Job, weight: Weight) -> int:
    return weight.elements * FLOAT32_BYTES if job.master_grad else weight.bytes


def _bucketed_gradients(job: Job, rank: Rank) -> int:
    """Its own gradients fill its bucket while they fit, and the rest stand alone."""
    own = [weight for part, weight in rank.weights.items() if part in rank.owned]
    room = bucket = min(sum(weight.elements for weight in own), _BUCKET)
    alone = 0
    for weight in own:
        if weight.elements <= room:
            room -= weight.elements
        else:
            alone += _gradient_bytes(job, weight)
    return alone + job.layout.sharding_degree * _gradient_bytes(job, own[0]._replace(elements=bucket))


class RankPass:
    """A `Pass` of one rank, put together from its blocks' segments."""

    def __init__(self, job: Job, rank: Rank, twin: Twin) -> None:
        self.error, self._twin, segments = twin.error, twin, twin.segments
        blocks = stage_blocks(job, rank.stage, len(segments))
        forward, backward = _balanced(segments, blocks, _Wrappers(job, rank, segments))
        # A stage runs forward until its first micro-batch comes back.
        waiting = range(min(job.pipeline_parallel - rank.stage, job.accumulation) - 1)
        earlier = [each._replace(tensor=(batch, each.tensor)) for batch in waiting for each in forward]
        requests = [*earlier, *forward, *backward]
        self._turn = len(requests) - len(backward)
        numbers: dict[object, int] = {}
        formulas: dict[Formula, int] = {}
        self._tensors = [numbers.setdefault(each.tensor, len(numbers)) for each in requests]
        self._sizes = np.array([formulas.setdefault(each.size, len(formulas)) for each in requests])
        self._signs, self._formulas = np.array([each.sign for each in requests]), list(formulas)
        self._chunk = 0

    def in_chunks_of(self, tokens: int) -> "RankPass":
        other = copy.copy(self)
        other._chunk = tokens
        return other

    def timeline(self, shape: Shape) -> Timeline:
        return Timeline(np.concatenate([[0], self._changes(shape).cumsum()]), self._turn)

    def requests(self, shape: Shape) -> Requests:
        return list(zip(self._tensors, self._changes(shape).astype(int).tolist(), strict=True))

    def _changes(self, shape: Shape) -> Floats:
        dimensions = self._twin.at(shape, self._chunk)
        return np.asarray(np.array([each.at(dimensions) for each in self._formulas], float)[self._sizes] * self._signs)


def _steps(segments: Sequence[Segment], block: int, half: str) -> Iterator[Step | Mark]:
    """With marks that name the model's parameters, in place of the twin's."""
    segment = segments[block]
    for step in getattr(segment, half):
        is_mark = isinstance(step, Mark)
        yield Mark(step.what, tuple(part.moved(block - segment.block) for part in step.parts)) if is_mark else step


def _balanced(
    segments: Sequence[Segment], blocks: range, wrappers: "_Wrappers"
) -> tuple[list[_Request], list[_Request]]:
    """Forward and backward. A tensor that passes between blocks is known by its size, since their twins differ.

    A stage of a pipeline frees some that another stage allocated. It received those.
    """
    shared: defaultdict[Formula, list[object]] = defaultdict(list)
    forward: list[_Request] = []
    backward: list[_Request] = []
    for requests, half, order in ((forward, "forward", blocks), (backward, "backward", reversed(blocks))):
        for block, step in ((each, step) for each in order for step in _steps(segments, each, half)):
            if isinstance(step, Mark):
                requests.extend(wrappers.at(step))
                continue
            request = _Request((block, step.tensor), step.sign, step.size)
            if step.is_shared and step.sign > 0:
                shared[step.size].append(request.tensor)
            elif step.is_shared and shared[step.size]:
                request = request._replace(tensor=shared[step.size].pop())
            elif step.is_shared:
                received = request._replace(sign=1)
                forward.insert(0, received) if step.is_forwards else requests.append(received)
            requests.append(request)
    return forward, backward


class _Wrappers:
    """What sharding allocates in a pass. Stage 3 gathers each layer's weights while the one before it runs."""

    def __init__(self, job: Job, rank: Rank, segments: Sequence[Segment]) -> None:
        self._job, self._rank = job, rank
        blocks = range(len(segments) if job.sharding == "stage3" else 0)
        marks = (step for block in blocks for step in _steps(segments, block, "forward") if isinstance(step, Mark))
        layers = list(dict.fromkeys(each.parts for each in marks))
        self._next = dict(itertools.pairwise(layers))
        self._previous = {after: before for before, after in self._next.items()}
        self._held: set[tuple[str, Part]] = set()

    def at(self, mark: Mark) -> list[_Request]:
        job, parts = self._job, mark.parts
        if (
            job.sharding == "stage2"
            and job.master_grad
            and mark.what == "gradient"
            and parts[0] not in self._rank.owned
        ):
            return [*self._hold("gradient", parts), *self._drop("gradient", parts)]
        if job.sharding != "stage3":
            return []
        if mark.what == "use":
            return self._hold("weight", (*parts, *self._next.get(parts, ())))
        if mark.what == "used":
            return self._drop("weight", parts)
        if mark.what == "return":
            return self._hold("weight", (*parts, *self._previous.get(parts, ()))) + self._hold("gradient", parts)
        shard = self._hold("shard", parts)
        dropped = self._drop("shard", parts) if _accumulates(job) else []
        return shard + dropped + self._drop("gradient", parts) + self._drop("weight", parts)

    def _hold(self, kind: str, parts: Iterable[Part]) -> list[_Request]:
        new = [(kind, part) for part in parts if (kind, part) not in self._held and self._bytes(kind, part)]
        self._held.update(new)
        return [_Request(key, 1, Formula(self._bytes(*key))) for key in new]

    def _drop(self, kind: str, parts: Iterable[Part]) -> list[_Request]:
        held = [(kind, part) for part in parts if (kind, part) in self._held]
        self._held.difference_update(held)
        return [_Request(key, -1, Formula(self._bytes(*key))) for key in held]

    def _bytes(self, kind: str, part: Part) -> int:
        job, weight = self._job, self._rank.weights[part]
        if job.sharding == "stage3" and not _is_sharded(job, weight):
            return 0
        if kind == "weight":  # it takes the place of its shard
            return weight.bytes - _share(job, weight, weight.bytes)
        gradient = _gradient_bytes(job, weight)
        return gradient if kind == "gradient" else _share(job, weight, gradient)
