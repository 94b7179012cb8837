"""The model at its true size, with no memory for its weights: their shapes, its layers, and the settings that count."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.stand_ins import tensor_parallel_rank
from paddle_trainer.levers.chunked_loss.head import find_head
from paddle_trainer.planning.estimate.config import ROLES, SHAPE_KEYS, ConfigError, ModelConfig, sizes_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.upstream import TENSOR_DEGREE, build
from paddle_trainer.planning.pace import Pace, Rates
from paddle_trainer.protocols import Layer

_FEW_POSITIONS = 211
_POSITION_OFFSETS = range(3)  # some tables of positions have a row or two more
# These add or save parameters, or change what attention keeps.
_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "use_qk_norm")


class Part(NamedTuple):
    """Names a parameter or a buffer."""

    block: int | None  # among all the repeated layers, in order
    name: str  # within the block, if it is in one

    def moved(self, blocks: int) -> "Part":
        return self if self.block is None else Part(self.block + blocks, self.name)


class Weight(NamedTuple):
    elements: int
    element_bytes: int
    is_trained: bool

    @property
    def bytes(self) -> int:
        return self.elements * self.element_bytes


class Blocks:
    """A model's repeated layers: the items of its outermost lists that are as long as the model is deep."""

    def __init__(self, model: Layer, depths: Iterable[int]) -> None:
        self.stacks: dict[str, list[Layer]] = {}
        for name, layer in model.named_sublayers():
            is_stack = isinstance(layer, paddle.nn.LayerList) and len(layer) in depths
            if is_stack and not name.startswith(tuple(f"{outer}." for outer in self.stacks)):
                self.stacks[name] = list(layer)  # type: ignore[call-overload]
        self.all = [block for stack in self.stacks.values() for block in stack]
        prefixes = (f"{name}.{index}." for name, stack in self.stacks.items() for index in range(len(stack)))
        self._numbers = {prefix: number for number, prefix in enumerate(prefixes)}

    def part(self, name: str) -> Part:
        for end in (place + 1 for place, character in enumerate(name) if character == "."):
            if name[:end] in self._numbers:
                return Part(self._numbers[name[:end]], name[end:])
        return Part(None, name)


@dataclass(frozen=True)
class Skeleton:
    """Of one rank, under tensor parallel."""

    weights: dict[Part, Weight]
    kinds: list[list[int]]  # for each stack of blocks, a number for each that is the same where they are alike
    sizes: dict[str, int]  # the shape keys that the class reads, be they the file's or its defaults
    has_tensor_parallel: bool
    has_word_logits: bool
    pace: Pace
    notes: list[str]

    @property
    def parameters(self) -> int:
        """Without adapters."""
        return sum(weight.elements for part, weight in self.weights.items() if "lora_" not in part.name)


@contextlib.contextmanager
def as_a_rank(job: Job) -> Iterator[None]:
    """What upstream's scripts set up before they build a model."""
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(job.dtype)
    try:
        with tensor_parallel_rank(job.tensor_parallel) if job.tensor_parallel > 1 else contextlib.nullcontext():
            yield
    finally:
        paddle.set_default_dtype(before)


def make_skeleton(job: Job) -> Skeleton:
    """Rotary tables and masks are allocated even so. So it is built for few positions, and learned ones put back."""
    values = job.config.values
    few = _few_positions(values)
    with as_a_rank(job):
        model, settings = build(job, values | {key: few[values[key]] for key in _positions(values)})
        has_head, pace = bool(find_head(model)), Pace(model, job.precision, _rates(job))
    true = {stand_in + more: size + more for size, stand_in in few.items() for more in _POSITION_OFFSETS}
    sizes = {key: value for key, value in settings.items() if key in ROLES and type(value) is int}
    sizes |= {key: true.get(sizes[key], sizes[key]) for key in SHAPE_KEYS["positions"] if key in sizes}
    blocks = Blocks(model, sizes_of(values | sizes, "depth"))
    weights = {
        blocks.part(name): Weight(
            math.prod(true.get(axis, axis) for axis in each.shape), each.element_size(), not each.stop_gradient
        )
        for name, each in model.named_parameters()
    }
    _refuse_ignored(job.config, sizes)
    numbers: dict[object, int] = {}
    kinds = [[numbers.setdefault(_kind(each), len(numbers)) for each in stack] for stack in blocks.stacks.values()]
    notes = list(_notes(job.config, sizes, settings))
    return Skeleton(weights, kinds, sizes, TENSOR_DEGREE in settings, has_head, pace, notes)


def _rates(job: Job) -> Rates | None:
    """Round figures for a data-centre card. They only rank the levers that fit."""
    return (
        None if job.device == "cpu" else Rates(operator=10_000, byte=1e-3, multiplication=1e-5 if job.is_half else 1e-4)
    )


def _positions(values: Mapping[str, Any]) -> list[str]:
    return [key for key in SHAPE_KEYS["positions"] if values.get(key, 0) > 2 * _FEW_POSITIONS]


def _few_positions(values: Mapping[str, Any]) -> dict[int, int]:
    """A stand-in for each number of positions, which no other axis can be taken for."""
    others = [value for value in values.values() if type(value) is int]
    candidates = itertools.count(_FEW_POSITIONS, 8)  # the axes near it are no multiples of 8, as widths are
    free = (size for size in candidates if not any(size + more in others for more in _POSITION_OFFSETS))
    return dict(zip({values[key] for key in _positions(values)}, free, strict=False))


def _kind(block: Layer) -> object:
    layers = block.sublayers(include_self=True)
    switches = [[value for value in vars(layer).values() if value is None or type(value) is bool] for layer in layers]
    shapes = [(each.shape, each.stop_gradient) for each in block.parameters()]
    return repr(([type(layer) for layer in layers], switches, shapes))


def _usual_sizes(known: Mapping[str, Any]) -> dict[str, int]:
    """By role, as they follow from the width and the heads."""
    width, heads = sizes_of(known, "width")[0], next(iter(sizes_of(known, "heads")), 1)
    return {"head size": width // heads, "key-value heads": heads, "inner width": 4 * width, "other width": width}


def _refuse_ignored(config: ModelConfig, sizes: dict[str, int]) -> None:
    """The answer would be for another model. A key that only repeats what a class assumes does no harm."""
    assumed = _usual_sizes(config.values | sizes)
    for key, value in config.values.items():
        role = ROLES.get(key)
        if role == "inner width" and "moe_intermediate_size" in sizes:  # it is for dense layers, and there may be none
            continue
        if value and role and role != "positions" and value not in (sizes_of(sizes, role) or [assumed.get(role, 0)]):
            raise ConfigError(
                f'{config.architecture} ignores "{key}": {value}, so it would build another model than the file\'s'
            )


def _notes(config: ModelConfig, sizes: dict[str, int], settings: Mapping[str, Any]) -> Iterator[str]:
    usual = _usual_sizes(config.values | sizes)
    for key, value in sizes.items():
        role = ROLES[key]
        is_derived = role in ("key-value heads", "head size") and value == usual[role]
        if value not in sizes_of(config.values, role) and not is_derived and role != "positions":
            yield f'The config has no "{key}". {config.architecture} takes its own default of {value:,}: check it.'
    for key in _SWITCHES:
        if config.values.get(key) and key not in settings:
            yield f'{config.architecture} ignores "{key}": true.'
