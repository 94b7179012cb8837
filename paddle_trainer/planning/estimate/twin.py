"""Probes narrow, shallow twins of a model, and gives each of their allocations its formula.

Two twins settle the formulas. A third, with other widths and more layers, takes no part in that and checks them.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat.half_on_cpu import decorate
from paddle_trainer.compat.stand_ins import routed
from paddle_trainer.levers.chunked_loss.head import chunked_loss, find_head
from paddle_trainer.levers.chunked_loss.token_losses import PIECES, Chunks
from paddle_trainer.levers.recompute.blocks import recomputing, repeated_blocks
from paddle_trainer.nesting import tensors_in
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.config import ROLES, SHAPE_KEYS, ConfigError, sizes_of
from paddle_trainer.planning.estimate.formulas import Dimensions, Formula, Solver
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.skeleton import Blocks, Part, Skeleton, as_a_rank
from paddle_trainer.planning.estimate.tape import Change, mark, record
from paddle_trainer.planning.estimate.upstream import build
from paddle_trainer.planning.forecast import TOLERANCE, Shape
from paddle_trainer.planning.rehearsal import recompute_set
from paddle_trainer.protocols import Layer, Tensor

# Each dimension's value in the three twins. Those of the first two have a prime that no other has.
_VALUES = {
    "rows": (2, 7, 3),
    "length": (32, 47, 139),  # the third is past the blocks of 128 that some layers round up to
    "key-value heads": (2, 3, 3),
    "groups": (11, 2, 3),
    "head size": (2, 5, 3),
    "chunk": (13, 17, 19),
}
_OTHER_VALUES = [(53, 59, 61), (67, 71, 73), (79, 83, 89), (97, 101, 103), (107, 109, 113), (127, 131, 137)]
_OTHER_VALUES += [(139, 149, 151), (157, 163, 167), (173, 179, 181), (191, 193, 197), (199, 211, 223)]
_HEAD_UNIT = 4  # rotary embeddings pair up the channels of a head, or of half of one
_SPECIAL_TOKENS = 3
_SMALL_TENSOR = 1024  # bytes
_FEWEST_LAYERS = 3  # a first, a last and one between
_MOST_HEADS_KEPT = 64


class _DefeatedError(PlanningError):
    def __init__(self, how: str) -> None:
        super().__init__(f"What this model allocates does not follow from its shape alone: {how}.")


class Mark(NamedTuple):
    """A layer with parameters is called ("use"), has returned ("used"), or is reached by backward ("return"). Or a
    parameter's "gradient" is ready."""

    what: str
    parts: tuple[Part, ...]


class Boundary(NamedTuple):
    """Forward enters this block, or backward leaves it. With no block, backward begins."""

    block: int | None


class Step(NamedTuple):
    tensor: int
    sign: int
    size: Formula
    is_shared: bool  # it is freed in another segment than it is allocated in
    is_forwards: bool  # it is allocated before backward


class Segment(NamedTuple):
    """A block's share of the pass. The first has the embeddings too, and the last has the head and the loss."""

    block: int  # in the twin
    forward: list[Step | Mark]
    backward: list[Step | Mark]
    buffers: list[Formula]


@dataclass(frozen=True)
class Twin:
    segments: list[Segment]  # for each of the model's blocks
    dimensions: Dimensions  # the model's, but for the batch's
    error: float
    depths: tuple[int, ...]
    own_loss: bool  # whether the model works out its loss itself

    def at(self, shape: Shape, chunk: int) -> Dimensions:
        chunk = min(chunk, shape.rows * shape.length)
        return {**self.dimensions, **shape._asdict(), "chunk": chunk, "last chunk": chunk}

    @property
    def reruns_layers(self) -> bool:
        return any(isinstance(step, Mark) and step.what == "use" for step in self.segments[-1].backward)


class _Probe(NamedTuple):
    entries: list[object]
    weights: dict[Part, int]  # elements
    buffers: dict[Part, int]  # bytes
    own_loss: bool


class Widths:
    """The dimensions of a model, and its config at other values of them."""

    def __init__(self, job: Job, skeleton: Skeleton, *, keeps_heads: bool) -> None:
        self._job, self._keeps_heads = job, keeps_heads
        self._sizes = {
            key: value for key, value in (job.config.values | skeleton.sizes).items() if value and key in ROLES
        }
        self.real: dict[str, float] = {}
        self._keys: dict[str, tuple[float, tuple[str, ...]]] = {}  # each is a unit times some dimensions
        self._read_attention(skeleton.sizes)
        for key, size in self._sizes.items():
            if key not in self._keys and ROLES[key] not in ("depth", "experts", "experts for a token"):
                self._read_plain(key, size)
        if (labels := job.config.values.get("num_labels", 0)) > 2:
            self._keys["num_labels"] = 1, self._dimension("labels", labels)
        self._dimension("rank", job.lora or 1)
        if job.loss_chunk_size:
            self.real["chunk"] = job.loss_chunk_size
        self.experts = next(iter(sizes_of(self._sizes, "experts")), 0)
        # Even routing needs a whole number of tokens for each expert.
        self._rows = (
            self.experts // math.gcd(self.experts, *sizes_of(self._sizes, "experts for a token")) if self.experts else 1
        )

    def _read_attention(self, read: Mapping[str, int]) -> None:
        width, heads = sizes_of(self._sizes, "width")[0], next(iter(sizes_of(self._sizes, "heads")), 1)
        shared = next(iter(sizes_of(read, "key-value heads")), heads)
        head = next(iter(sizes_of(read, "head size")), width / heads)
        ranks = self._job.tensor_parallel
        if heads % shared or head % 1:
            raise PlanningError(f"A width of {width} does not split into {heads} heads that share {shared} of keys.")
        of_keys = () if self._keeps_heads else self._dimension("key-value heads", shared // ranks)
        of_queries = () if self._keeps_heads else of_keys + self._dimension("groups", heads // shared)
        keys, queries = (shared, heads) if self._keeps_heads else (ranks, ranks)
        self.real["head size"] = head / _HEAD_UNIT
        roles = {
            "key-value heads": (keys, of_keys),
            "heads": (queries, of_queries),
            "head size": (_HEAD_UNIT, ("head size",)),
        }
        if width == heads * head and "d_kv" not in read:
            roles["width"] = (queries * _HEAD_UNIT, (*of_queries, "head size"))
        else:
            roles["width"] = (2, self._dimension("width", width / 2))
        self._keys = {key: roles[ROLES[key]] for key in self._sizes if ROLES[key] in roles}
        same = (key for key in SHAPE_KEYS["other width"] if self._sizes.get(key) == width)
        self._keys |= dict.fromkeys(same, roles["width"])  # a model adds a projection where they differ

    def _read_plain(self, key: str, size: int) -> None:
        ranks = self._job.tensor_parallel
        unit = 1 if size % ranks or ROLES[key] == "positions" else ranks
        unit *= 2 if ROLES[key] == "inner width" and size % (2 * unit) == 0 else 1  # a gated layer may halve it
        unit *= PIECES if ROLES[key] == "vocabulary" and self._job.loss_chunk_size else 1  # as many in each twin
        self._keys[key] = unit, self._dimension(f"{ROLES[key]} {size}", size / unit)

    def _dimension(self, name: str, size: float) -> tuple[str, ...]:
        """One of 1 stays so, since models take short cuts there."""
        if size == 1:
            return ()
        self.real[name] = size
        return (name,)

    def of_twin(self, twin: int) -> dict[str, int]:
        others = iter(_OTHER_VALUES)
        values = {name: (_VALUES.get(name) or next(others))[twin] for name in ("rows", "length", *self.real)}
        values["rows"] *= self._rows
        values |= {name: size + values["length"] for name, size in values.items() if twin == 2 and "positions" in name}
        if "chunk" in values:
            values["last chunk"] = values["rows"] * values["length"] - 2 * values["chunk"]
        return values

    def config(self, dimensions: Dimensions, depth: int) -> dict[str, Any]:
        values = dict(self._job.config.values)
        for key, value in values.items():
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
                values[key] = min(value if isinstance(value, int) else _SPECIAL_TOKENS, _SPECIAL_TOKENS - 1)
            elif isinstance(value, list) and len(value) == self._job.config.depth and key != "architectures":
                values[key] = value[:depth]
        values |= {key: min(self._sizes[key], depth) for key in SHAPE_KEYS["depth"] if key in self._sizes}
        sizes = {key: unit * math.prod(dimensions[name] for name in names) for key, (unit, names) in self._keys.items()}
        return values | {key: int(size) for key, size in sizes.items()}


def probe_twins(job: Job, skeleton: Skeleton, *, evenly: bool = True) -> Twin:
    """`evenly` is how a mixture of experts routes its tokens."""
    try:
        return _twins(job, skeleton, evenly, is_closer=False)
    except _DefeatedError:
        if max(sizes_of(skeleton.sizes, "heads"), default=1) > _MOST_HEADS_KEPT:
            raise
    return _twins(job, skeleton, evenly, is_closer=True)


def _twins(job: Job, skeleton: Skeleton, evenly: bool, *, is_closer: bool) -> Twin:
    """Closer twins have the model's own heads, on whose number ALiBi branches, and a layer more at each end."""
    widths = Widths(job, skeleton, keeps_heads=is_closer)
    depth, deeper = _depths(skeleton.kinds, _FEWEST_LAYERS + 2 * is_closer, job.config.depth)
    values = [widths.of_twin(twin) for twin in range(3)]
    with as_a_rank(job), routed(widths.experts, evenly=evenly):
        first, second, check = (_probe(job, widths, *pair) for pair in zip(values, (depth, depth, deeper), strict=True))
    solver = Solver(*values[:2])
    segments = _segments(solver, first, second, max(sum(min(len(stack), depth) for stack in skeleton.kinds), 1))
    in_check = _stand_ins([stack[:deeper] for stack in skeleton.kinds], depth)
    in_model = _stand_ins(skeleton.kinds, depth)
    error = _miss([segments[block] for block in in_check], values[2], check)
    if error > TOLERANCE:
        raise _DefeatedError(f"the formulas missed a tensor of a third twin by {error:.1%}")
    _check_weights(solver, first, second, widths.real, skeleton, in_model)
    return Twin(
        [segments[block] for block in in_model], widths.real, error, tuple(sorted({depth, deeper})), first.own_loss
    )


def _depths(kinds: Sequence[Sequence[int]], least: int, most: int) -> tuple[int, int]:
    """The two least in which a twin has each stack's first and last block, and one of each kind between."""

    def has_all(stack: Sequence[int], depth: int) -> bool:
        return depth >= len(stack) or (stack[depth - 1] == stack[-1] and set(stack[1:-1]) <= set(stack[1 : depth - 1]))

    enough = (depth for depth in range(least, most) if kinds and all(has_all(stack, depth) for stack in kinds))
    return next(enough, most), next(enough, most)


def _stand_ins(kinds: Sequence[Sequence[int]], depth: int) -> list[int]:
    """For each block, the one that stands for it in a twin of this depth."""
    found: list[int] = []
    for stack in kinds:
        start = max(found, default=-1) + 1
        found += [start + _stand_in(stack, index, depth) for index in range(len(stack))]
    return found or [0]


def _stand_in(stack: Sequence[int], index: int, depth: int) -> int:
    """A block near an end may be the first or the last to use a tensor that all share."""
    if index < 2 or len(stack) <= depth:
        return index
    if len(stack) - index <= 2 and stack[from_end := depth - len(stack) + index] == stack[index]:
        return from_end
    alike = (each for each in range(1, depth - 1) if stack[each] == stack[index])
    return min(alike, key=lambda each: abs(each - depth // 2))


def _probe(job: Job, widths: Widths, dimensions: Mapping[str, int], depth: int) -> _Probe:
    values = widths.config(dimensions, depth)
    model = build(job if job.lora in (None, 1) else replace(job, lora=dimensions["rank"]), values).model
    blocks = Blocks(model, sizes_of(values, "depth"))
    parameters = {blocks.part(name): each for name, each in model.named_parameters()}
    for parameter in parameters.values():
        (paddle.randn(parameter.shape, "float32") / 10).astype(parameter.dtype)._share_buffer_to(parameter)
    if job.layout.casts_parameters:
        decorate(model, job.precision)
    buffers = _buffers(model, blocks)
    batch = _batch(model, values, dimensions["rows"], dimensions["length"])
    one_pass = _MarkedPass(job, model, blocks, parameters, sizes_of(values, "vocabulary"))
    with _levers(job, model, dimensions):
        entries = record(partial(one_pass.run, batch), scratch=job.device == "cpu")
    for parameter in parameters.values():  # their hooks keep them alive
        parameter._clear_data()
    return _Probe(
        entries, {part: math.prod(each.shape) for part, each in parameters.items()}, buffers, one_pass.own_loss
    )


@contextlib.contextmanager
def _levers(job: Job, model: Layer, dimensions: Mapping[str, int]) -> Iterator[None]:
    """With `recompute_layers`, a twin recomputes all of its blocks."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(recompute_set(model, job.recompute))
        if job.recompute_layers:
            stack.enter_context(recomputing(model, len(repeated_blocks(model))))
        if job.loss_chunk_size:
            if not find_head(model):
                raise ConfigError(f"{job.config.architecture} has no logit for each word, so its loss has no chunks")
            stack.enter_context(chunked_loss(model, _ThreeChunks(dimensions["chunk"])))
        yield


class _ThreeChunks(Chunks):
    """Every twin needs as many. Further ones would peak no higher than the second."""

    def of_tokens(self, count: int) -> list[range]:
        return [range(self.size), range(self.size, 2 * self.size), range(2 * self.size, count)]

    def of_words(self, words: int, tokens: int, width: int) -> list[range]:
        paddle.empty([self.size, words], "float32")  # the most that a slab takes
        return []


def _buffers(model: Layer, blocks: Blocks) -> dict[Part, int]:
    """Rotary tables are often plain attributes, and views of one another."""
    found: dict[int, tuple[Part, int]] = {}
    for path, layer in model.named_sublayers(include_self=True):
        for name, value in (vars(layer) | vars(layer)["_buffers"]).items():
            if isinstance(value, paddle.Tensor) and value._is_initialized() and not hasattr(value, "trainable"):
                found.setdefault(
                    value.data_ptr(), (blocks.part(f"{path}.{name}"), int(value.size) * value.element_size())
                )
    return dict(found.values())


def _batch(model: Layer, values: Mapping[str, Any], rows: int, length: int) -> dict[str, Tensor]:
    name, labels = type(model).__name__, values.get("num_labels", 2)
    tokens = np.random.default_rng(0).integers(_SPECIAL_TOKENS, min(sizes_of(values, "vocabulary")), (rows, length))
    tokens[:, -1] = values.get("eos_token_id") or tokens[:, -1]  # BART's classifier looks for it
    classes = np.zeros(rows, "int64")
    targets = {"labels": 0 * tokens if name.endswith("TokenClassification") else tokens}
    if name.endswith("QuestionAnswering"):
        targets = {"start_positions": classes, "end_positions": classes}
    elif name.endswith("SequenceClassification"):
        is_graded = labels == 1 or values.get("problem_type") in ("regression", "multi_label_classification")
        targets = {"labels": np.zeros((rows, labels), "float32") if is_graded else classes}
    targets["next_sentence_label"] = classes
    taken = inspect.signature(model.forward).parameters
    batch = {"input_ids": tokens} | {key: value for key, value in targets.items() if key in taken}
    return {key: paddle.to_tensor(value) for key, value in batch.items()}


class _MarkedPass:
    """Forward and backward as in a trainer's steady step, with a mark wherever the forecast needs one."""

    def __init__(
        self, job: Job, model: Layer, blocks: Blocks, parameters: Mapping[Part, Any], words: Sequence[int]
    ) -> None:
        self._job, self._model, self._words = job, model, words
        self._is_forwards = self.own_loss = True
        parts = {id(parameter): part for part, parameter in parameters.items()}
        for number, block in enumerate(blocks.all):
            block.register_forward_pre_hook(partial(self._enter, number))
        for layer in model.sublayers(include_self=True):
            if own := tuple(parts[id(each)] for each in layer._parameters.values() if each is not None):
                layer.register_forward_pre_hook(lambda *_, own=own: mark(Mark("use", own)))
                layer.register_forward_post_hook(partial(self._leave, own))
        for part, parameter in parameters.items():
            if not parameter.stop_gradient:
                parameter._register_backward_hook(partial(self._add_gradient, part, parameter))

    def run(self, batch: dict[str, Tensor]) -> None:
        # T5 takes any autocast for half precision, even one that is not enabled.
        with paddle.amp.auto_cast() if self._job.is_half else contextlib.nullcontext():
            self._kept = self._loss(batch)  # with its graph, whose last tensors are freed after the pass
        self._is_forwards = False
        mark(Boundary(None))
        self._kept.backward()

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        """A method of its own, so that the other outputs are freed before backward."""
        outputs = list(tensors_in(self._model(**batch)))
        self.own_loss = len(batch) > 1 and outputs[0].size == 1
        if self.own_loss:
            return outputs[0]
        losses = [self._criterion(each, batch["input_ids"]) for each in outputs if not each.stop_gradient]
        return sum(losses[1:], losses[0])

    def _criterion(self, output: Tensor, tokens: Tensor) -> Tensor:
        """A stand-in for the user's. Only one on logits for words holds much."""
        if output.ndim == 3 and output.shape[-1] in self._words:
            return paddle.nn.functional.cross_entropy(output, tokens)  # type: ignore[no-any-return]
        return output.astype("float32").mean()

    def _enter(self, number: int, _: Layer, inputs: object) -> None:
        if self._is_forwards:
            mark(Boundary(number))
            _mark_gradient_of(inputs, Boundary(number))

    def _leave(self, own: tuple[Part, ...], _: Layer, inputs: object, outputs: object) -> None:
        mark(Mark("used", own))
        _mark_gradient_of(outputs, Mark("return", own))

    @staticmethod
    def _add_gradient(part: Part, parameter: Any) -> None:
        """In a steady step it is added to the one that the parameter has, and freed."""
        mark(Mark("gradient", (part,)))
        parameter.clear_gradient(False)


def _mark_gradient_of(tensors: object, what: object) -> None:
    first = next(tensors_in(tensors), None)
    if first is not None and not first.stop_gradient:
        first.register_hook(lambda _: mark(what))


def _segments(solver: Solver, first: _Probe, second: _Probe, count: int) -> list[Segment]:
    if [_outline(entry) for entry in first.entries] != [_outline(entry) for entry in second.entries]:
        raise _DefeatedError("two twins of different widths took different paths")
    segments = [Segment(block, [], [], []) for block in range(count)]
    places = list(_places(first.entries))
    lives: dict[int, list[tuple[int, bool]]] = {}
    for place, entry in zip(places, first.entries, strict=True):
        if isinstance(entry, Change):
            lives.setdefault(entry.tensor, []).append(place)
    for (block, is_forwards), one, other in zip(places, first.entries, second.entries, strict=True):
        steps = segments[block].forward if is_forwards else segments[block].backward
        if isinstance(one, Change) and isinstance(other, Change):
            size, (start, *end) = _formula(solver, abs(one.size), abs(other.size)), lives[one.tensor]
            steps.append(
                Step(one.tensor, 1 if one.size > 0 else -1, size, bool(end) and end[0][0] != start[0], start[1])
            )
        elif isinstance(one, Mark):
            steps.append(one)
    for part, held in first.buffers.items():
        segments[part.block or 0].buffers.append(_formula(solver, held, second.buffers[part]))
    return segments


def _outline(entry: object) -> object:
    return entry.size > 0 if isinstance(entry, Change) else entry


def _places(entries: Iterable[object]) -> Iterator[tuple[int, bool]]:
    """Each entry's segment, and whether it is in forward."""
    block, is_forwards = 0, True
    for entry in entries:
        if isinstance(entry, Boundary):
            if entry.block is None:
                is_forwards = False
            else:
                block = entry.block if is_forwards else max(min(block, entry.block - 1), 0)
        yield block, is_forwards


def _formula(solver: Solver, first: int, second: int) -> Formula:
    formula = Formula(0) if first == second == 0 else first and second and solver.solve(first, second)
    if not formula:
        raise _DefeatedError(
            f"a tensor of {first:,} bytes in one twin has {second:,} in the next, which no formula gives"
        )
    return formula


def _miss(segments: Sequence[Segment], dimensions: Dimensions, check: _Probe) -> float:
    """The most by which any tensor was missed, as a share of it. One that is small here may be large in the model."""
    steps = itertools.chain(*(each.forward for each in segments), *(each.backward for each in reversed(segments)))
    expected = np.array([step.sign * step.size.at(dimensions) for step in steps if isinstance(step, Step)])
    seen = np.array([entry.size for entry in check.entries if isinstance(entry, Change)])
    if len(expected) != len(seen):
        raise _DefeatedError(
            f"a third twin allocated and freed {len(seen):,} times, where {len(expected):,} were forecast"
        )
    return float((np.abs(expected - seen) / np.maximum(np.abs(seen), _SMALL_TENSOR)).max())


def _check_weights(
    solver: Solver, first: _Probe, second: _Probe, real: Dimensions, skeleton: Skeleton, stand_ins: Sequence[int]
) -> None:
    """A check at the true widths. It finds one that a model rounds, or works out in a way of its own."""
    for part, weight in skeleton.weights.items():
        like = part if part.block is None else Part(stand_ins[part.block], part.name)
        if like not in first.weights or like not in second.weights:
            raise _DefeatedError(f"its twins have no {part.name}")
        elements = _formula(solver, first.weights[like], second.weights[like]).at(real)
        if elements != weight.elements:
            raise _DefeatedError(f"{part.name} has {weight.elements:,} elements, and its twins make that {elements:,}")
