"""Builds the model at its true size with no memory for its weights, to learn their shapes and its blocks."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.simulated_gpu import tensor_parallel_rank
from paddle_trainer.language import tr
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.levers.workloads import workload_of
from paddle_trainer.planning.estimate.built import IgnoredKeyError
from paddle_trainer.planning.estimate.config import ROLES, SHAPE_KEYS, ModelConfig, size_of, sizes_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.models import build
from paddle_trainer.planning.estimate.parts.decoder import MULTI_TOKEN
from paddle_trainer.planning.estimate.parts.feed_forward import Experts
from paddle_trainer.planning.estimate.parts.quantized import QuantizedLinear
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.rates import Rates
from paddle_trainer.protocols import PaddleLayer

_VISION_MATRIX = 1 << 22  # elements in a usual weight of a vision tower
_FEW_POSITIONS = 211
_EXTRA_POSITIONS = range(3)  # some tables of positions have a row or two more
# These add or save parameters, or change what attention keeps.
_SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "use_qk_norm")
# Round figures for a data-centre GPU. They only rank the choices that fit.
_LINK_BYTES_A_SECOND = 25e9  # each way, as PCIe 4.0 with 16 lanes gives
_GPU_RATES = Rates(operator=10_000, byte=1e-3, multiplication=1e-4, moved_byte=2e9 / _LINK_BYTES_A_SECOND)
_GPU_RATES_IN_HALF = _GPU_RATES._replace(multiplication=1e-5)


class WeightName(NamedTuple):
    """Names a parameter or a buffer, in a way that carries over to a model with fewer blocks."""

    block: int | None  # among all the repeated blocks, in order
    name: str  # within the block, if it is in one

    def moved(self, blocks: int) -> "WeightName":
        """Return the name of the same weight so many blocks further on."""
        if self.block is None:
            return self
        return WeightName(self.block + blocks, self.name)


VISION = WeightName(None, "vision")  # all that only images use. No pass touches it.


class Weight(NamedTuple):
    """A parameter. In a decoder by parts, that of a routed expert stands for several experts'."""

    elements: int  # of all its copies
    dtype: object
    element_bytes: float  # a quantized one has its share of the scales
    is_trained: bool
    copies: int = 1
    is_routed: bool = False  # it is a routed expert's

    @property
    def bytes(self) -> int:
        return round(self.elements * self.element_bytes)


class BlockStacks:
    """A model's repeated blocks: the items of its outermost lists that are as long as the model is deep.

    Most models have one stack of them. An encoder with a decoder has two.
    """

    def __init__(self, model: PaddleLayer, depths: Collection[int]) -> None:
        self.stacks: list[list[PaddleLayer]] = []
        self._numbers: dict[str, int] = {}  # by the prefix of the names in each block
        for name, layer in model.named_sublayers():
            is_stack = isinstance(layer, paddle.nn.LayerList) and len(layer) in depths
            if is_stack and not name.startswith(tuple(self._numbers)):
                self.stacks.append(list(layer))  # type: ignore[call-overload]
                for index in range(len(self.stacks[-1])):
                    self._numbers[f"{name}.{index}."] = len(self._numbers)

    @property
    def blocks(self) -> list[PaddleLayer]:
        return list(itertools.chain(*self.stacks))

    def name_of(self, path: str) -> WeightName:
        prefix = ""
        for step in path.split("."):
            prefix += f"{step}."
            if prefix in self._numbers:
                return WeightName(self._numbers[prefix], path.removeprefix(prefix))
        return WeightName(None, path)


@dataclass(frozen=True)
class LazyModel:
    """What is known of a model without running it. Under tensor or expert parallel, it is one rank's part."""

    weights: dict[WeightName, Weight]
    kinds: list[list[int]]  # for each stack, a number for each block that is the same where blocks are alike
    sizes: dict[str, int]  # the shape keys that the class reads, be they the file's or its defaults
    has_tensor_parallel: bool
    has_pipeline: bool
    workload: Workload
    pace: Pace
    notes: list[str]

    def count(self, which: Callable[[WeightName, Weight], bool]) -> int:
        """Count some of the parameters, without adapters."""
        counted = (weight for name, weight in self.weights.items() if "lora_" not in name.name and which(name, weight))
        return sum(weight.elements for weight in counted)

    @property
    def parameters(self) -> int:
        """Their number, without adapters and multi-token layers."""
        return self.count(lambda name, _: not name.name.startswith(MULTI_TOKEN))


@contextlib.contextmanager
def as_a_rank(job: Job) -> Iterator[None]:
    """Set up what upstream's scripts do before they build a model."""
    with contextlib.ExitStack() as stack:
        stack.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        paddle.set_default_dtype(job.dtype)
        if job.tensor_parallel > 1:
            stack.enter_context(tensor_parallel_rank(job.tensor_parallel))
        yield


def build_lazy_model(job: Job) -> LazyModel:
    """Rotary tables and masks are allocated even so. So it is built for few positions, and their number put back."""
    values = job.config.values
    few_positions = _few_positions(values)
    true_sizes = {few + extra: values[key] + extra for key, few in few_positions.items() for extra in _EXTRA_POSITIONS}
    with as_a_rank(job):
        model, settings, has_tensor_parallel, has_pipeline = build(job, values | few_positions)
        workload = workload_of(model)
        pace = Pace(model, job.layout, _rates(job), job.accumulation)
    sizes = {key: value for key, value in settings.items() if key in ROLES and type(value) is int}
    for key in sizes.keys() & SHAPE_KEYS["positions"]:
        sizes[key] = true_sizes.get(sizes[key], sizes[key])
    notes = []
    if not job.by_parts:  # which has refused whatever it did not read
        _refuse_ignored_keys(job.config, sizes)
        notes = list(_notes(job.config, sizes, settings))

    stacks = BlockStacks(model, sizes_of(values | sizes, "depth"))
    weights = {stacks.name_of(path): weight for path, weight in _weights(model, true_sizes)}
    if job.config.vision_parameters:
        weights[VISION] = _vision_weights(job)
    numbers: dict[str, int] = {}
    kinds = [[numbers.setdefault(_describe(block), len(numbers)) for block in stack] for stack in stacks.stacks]
    return LazyModel(weights, kinds, sizes, has_tensor_parallel, has_pipeline, workload, pace, notes)


def _weights(model: PaddleLayer, true_sizes: Mapping[int, int]) -> Iterator[tuple[str, Weight]]:
    routed_copies: dict[int, int] = {}
    quantized_bytes: dict[int, float] = {}
    for layer in model.sublayers():
        if isinstance(layer, QuantizedLinear):
            quantized_bytes[id(layer.weight)] = layer.stored_bytes / math.prod(layer.weight.shape)
        if isinstance(layer, Experts):
            for expert, copies in layer.copies.items():
                routed_copies |= dict.fromkeys(map(id, expert.parameters()), copies)
    for path, parameter in model.named_parameters():
        copies = routed_copies.get(id(parameter), 1)
        elements = copies * math.prod(true_sizes.get(axis, axis) for axis in parameter.shape)
        element_bytes = quantized_bytes.get(id(parameter), parameter.element_size())
        weight = Weight(elements, parameter.dtype, element_bytes, is_trained=not parameter.stop_gradient)
        yield path, weight._replace(copies=copies, is_routed=id(parameter) in routed_copies)


def _vision_weights(job: Job) -> Weight:
    elements = job.config.vision_parameters
    element = paddle.empty([1], job.dtype)
    copies = math.ceil(elements / _VISION_MATRIX)
    return Weight(elements, element.dtype, element.element_size(), job.trains_vision, copies)


def _rates(job: Job) -> Rates | None:
    if job.device == "cpu":
        return None  # they are measured
    if job.is_half:
        return _GPU_RATES_IN_HALF
    return _GPU_RATES


def _few_positions(values: Mapping[str, Any]) -> dict[str, int]:
    """Choose a small number for each large number of positions, which no other axis can be taken for."""
    taken = {value for value in values.values() if type(value) is int}
    candidates = itertools.count(_FEW_POSITIONS, 8)  # the axes near it are no multiples of 8, as widths are
    free = (size for size in candidates if taken.isdisjoint(size + extra for extra in _EXTRA_POSITIONS))
    keys = [key for key in SHAPE_KEYS["positions"] if values.get(key, 0) > 2 * _FEW_POSITIONS]
    few_for = dict(zip({values[key] for key in keys}, free, strict=False))
    return {key: few_for[values[key]] for key in keys}


def _describe(block: PaddleLayer) -> str:
    """Return a text that is the same for blocks that allocate alike."""
    layers = block.sublayers(include_self=True)
    switches = [[value for value in vars(layer).values() if value is None or type(value) is bool] for layer in layers]
    shapes = [(parameter.shape, parameter.stop_gradient) for parameter in block.parameters()]
    return repr(([type(layer) for layer in layers], switches, shapes))


def _usual_sizes(known: Mapping[str, Any]) -> dict[str, int]:
    """Return, by role, the sizes that usually follow from the width and the heads."""
    width = size_of(known, "width")
    heads = size_of(known, "heads", 1)
    return {"head_size": width // heads, "key_value_heads": heads, "inner_width": 4 * width, "other_width": width}


def _refuse_ignored_keys(config: ModelConfig, sizes: dict[str, int]) -> None:
    """The answer would be for another model. A key that only repeats what a class assumes does no harm."""
    usual = _usual_sizes(config.values | sizes)
    for key, value in config.values.items():
        role = ROLES.get(key)
        if role is None or role == "positions" or not value:
            continue
        if role == "inner_width" and "moe_intermediate_size" in sizes:  # it is for dense layers, and there may be none
            continue
        built = sizes_of(sizes, role) or [usual.get(role, 0)]
        if value not in built:
            raise IgnoredKeyError(
                tr(
                    '{architecture} ignores "{key}": {value}, so it would build another model than the file\'s',
                    architecture=config.architecture,
                    key=key,
                    value=value,
                )
            )


def _notes(config: ModelConfig, sizes: dict[str, int], settings: Mapping[str, Any]) -> Iterator[str]:
    usual = _usual_sizes(config.values | sizes)
    for key, value in sizes.items():
        role = ROLES[key]
        is_derived = role in ("key_value_heads", "head_size") and value == usual[role]
        if value not in sizes_of(config.values, role) and not is_derived and role != "positions":
            yield tr(
                'The config has no "{key}". {architecture} takes its own default of {value:,}: check it.',
                key=key,
                architecture=config.architecture,
                value=value,
            )
    for key in _SWITCHES:
        if config.values.get(key) and key not in settings:
            yield tr('{architecture} ignores "{key}": true.', architecture=config.architecture, key=key)
