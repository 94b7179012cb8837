"""What a parallel mode and a precision mean for a rank: what it shards, what it hides and what it refuses.

A run and its trace get the same `Layout`, so advice that asks it never names a setting that the run would refuse.
"""

import math
import sys
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paddle_trainer.language import Phrase, tr
from paddle_trainer.trace.records import Header

# The arguments that turn a mode on: PaddleNLP's name, then PaddleFormers' where that differs.
_SHARDING = ("sharding_parallel_degree", "sharding_parallel_size")
TENSOR, PIPELINE = "tensor parallelism", "pipeline parallelism"  # no message: keys, which `_MODE_NAMES` words
SPLIT_MODEL_MODES = {  # no message: likewise
    TENSOR: ("tensor_parallel_degree", "tensor_model_parallel_size"),
    PIPELINE: ("pipeline_parallel_degree", "pipeline_model_parallel_size"),
    "segment parallelism": ("sep_parallel_degree", "sep_parallel_size"),
    "context parallelism": ("context_parallel_degree", "context_parallel_size"),
    "expert parallelism": ("use_expert_parallel",),
    "automatic parallelism": ("enable_auto_parallel",),
}
_MODE_NAMES = {
    name.template: name
    for name in (
        Phrase("tensor parallelism"),
        Phrase("pipeline parallelism"),
        Phrase("segment parallelism"),
        Phrase("context parallelism"),
        Phrase("expert parallelism"),
        Phrase("automatic parallelism"),
    )
}
# These count backward passes to know when to communicate.
_OVERLAPS = (
    "stage1_overlap",
    "stage2_overlap",
    "sd_sharding_comm_overlap",
    "sd_shardingv1_comm_overlap",
    "dp_comm_overlap",
)
SHARDING_OFFLOAD = 'sharding="offload"'
_OFFLOADS = ("tensorwise_offload_optimizer", "offload_optim")
FLEET_MODEL = "using_fleet_model"  # an attribute of the trainer, which a trace keeps among the arguments
_FLEET = "paddlefleet"
_has_fleet_layers: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()  # each batch asks
_ARGUMENTS = (
    *("fp16", "bf16", "fp16_opt_level", "amp_master_grad"),
    *("sharding", "sharding_parallel_config", *_SHARDING, *_OVERLAPS, *_OFFLOADS),
    *("distributed_dataloader", "past_index", "sequence_parallel"),
    *(name for names in SPLIT_MODEL_MODES.values() for name in names),
)


def layout_arguments(trainer: Any) -> dict[str, object]:
    """Collect all that a layout is read from. A trace's header keeps these, even at their defaults."""
    found = {name: getattr(trainer.args, name, None) for name in _ARGUMENTS}
    return found | {FLEET_MODEL: _uses_fleet(trainer)}


def _uses_fleet(trainer: Any) -> bool | None:
    """The trainer knows only of a model that is all PaddleFleet's. A vision-language model has one inside it."""
    is_all_fleets: bool | None = getattr(trainer, FLEET_MODEL, None)
    model = getattr(trainer, "model", None)
    if is_all_fleets or model is None or _FLEET not in sys.modules:
        return is_all_fleets
    if model not in _has_fleet_layers:
        kinds = {base for layer in model.sublayers(include_self=True) for base in type(layer).__mro__}
        _has_fleet_layers[model] = any(kind.__module__.startswith(f"{_FLEET}.") for kind in kinds)
    return _has_fleet_layers[model]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How a job is spread over its ranks, and in which precision it trains."""

    world_size: int
    sharding_stage: int  # 0 for none. 1 shards the optimizer's state, 2 the gradients too, 3 the parameters too.
    sharding_degree: int  # 1 when a mode is off, as are all degrees
    tensor_degree: int
    pipeline_degree: int
    data_degree: int  # copies of the whole, which all-reduce their gradients
    split_model_modes: tuple[str, ...]  # keys of SPLIT_MODEL_MODES
    sequence_parallel: bool
    precision: str  # "float32", "float16" or "bfloat16"
    casts_parameters: bool  # AMP O2: the parameters are in half precision, and the optimizer has float32 masters
    master_gradients: bool
    # The switch of upstream's own that offloads the optimizer, if one is on. `offload_optim` takes the state off
    # between updates, and has it whole on the device in one. `tensorwise_offload_optimizer` brings it one parameter at
    # a time. SHARDING_OFFLOAD makes the update on the host.
    upstream_offload: str | None
    overlap: str | None  # the option that moves sharding's communication into backward
    distributed_loader: bool  # one rank of a group reads each batch, and broadcasts it
    fleet_model: bool  # it is built from PaddleFleet, and so only its bytes are moved
    carries_past: bool

    @classmethod
    def of_trainer(cls, trainer: Any) -> "Layout":
        return cls.read(layout_arguments(trainer), trainer.args.world_size)

    @classmethod
    def of_header(cls, header: Header) -> "Layout":
        return cls.read(header.arguments, header.world_size)

    @classmethod
    def read(cls, arguments: Mapping[str, object], world_size: int) -> "Layout":
        """Read it from training arguments. One that is absent, as on another stack or in an older trace, is off."""
        options = _sharding_options(arguments.get("sharding"))
        stage = next((stage for stage in (3, 2, 1) if f"stage{stage}" in options), 0)
        degrees = {mode: _degree(arguments, names) for mode, names in SPLIT_MODEL_MODES.items()}
        copies = max(world_size // math.prod(degrees.values()), 1)
        shards = 1
        if stage:
            shards = _degree(arguments, _SHARDING, default=copies)
        precision = _precision(arguments)
        sharding_config = str(arguments.get("sharding_parallel_config"))
        overlaps = [name for name in _OVERLAPS if stage and (name in sharding_config or arguments.get(name))]
        past_index = arguments.get("past_index")
        return cls(
            world_size=world_size,
            sharding_stage=stage,
            sharding_degree=shards,
            tensor_degree=degrees[TENSOR],
            pipeline_degree=degrees[PIPELINE],
            data_degree=max(copies // shards, 1),
            split_model_modes=tuple(
                mode
                for mode, names in SPLIT_MODEL_MODES.items()
                if degrees[mode] > 1 or any(arguments.get(name) is True for name in names)
            ),
            sequence_parallel=degrees[TENSOR] > 1 and bool(arguments.get("sequence_parallel")),
            precision=precision,
            casts_parameters=precision != "float32" and arguments.get("fp16_opt_level") == "O2",
            master_gradients=precision != "float32" and bool(arguments.get("amp_master_grad")),
            upstream_offload=_upstream_offload(arguments, stage, options),
            overlap=next(iter(overlaps), None),
            distributed_loader=bool(arguments.get("distributed_dataloader")),
            fleet_model=bool(arguments.get(FLEET_MODEL)),
            carries_past=isinstance(past_index, int) and past_index >= 0,
        )

    @property
    def communicates_in_passes(self) -> bool:
        """Whether passes communicate. If so, all ranks must run the same ones, and none can go back on a failure."""
        return self.sharding_stage >= 2 or bool(self.split_model_modes)

    @property
    def offloads_optimizer(self) -> bool:
        """Whether upstream keeps the optimizer's state off the device between updates."""
        return self.upstream_offload is not None

    @property
    def may_shard(self) -> bool:
        """Whether some ranks hold the same optimizer state, which `sharding="stage1"` would split."""
        return self.data_degree > 1 and not self.sharding_stage

    @property
    def can_accumulate(self) -> bool:
        """PaddleFormers 1.2 tells a PaddleFleet model's schedule of accumulation only if ranks share the model out."""
        return not self.fleet_model or bool(self.sharding_stage or self.split_model_modes)

    @property
    def micro_batch_refusal(self) -> str | None:
        """What rules micro-batches out, in words that follow "with"."""
        return next(self._against_micro_batches(), None)

    @property
    def chunked_loss_refusal(self) -> str | None:
        """What rules `loss_chunk_size` out, in words that follow "with"."""
        return next(self._against_chunked_loss(), None)

    @property
    def planning_refusal(self) -> str | None:
        """What rules a forecast out, in words that follow "with"."""
        return next(self._against_planning(), None)

    @property
    def recovers_from_oom(self) -> bool:
        """Whether `auto_micro_batch` can redo a step."""
        return not (self.micro_batch_refusal or self.communicates_in_passes)

    def _against_micro_batches(self) -> Iterator[str]:
        yield from (_MODE_NAMES[mode].say() for mode in self.split_model_modes if mode != TENSOR)
        if self.sequence_parallel:  # its hooks count backward passes
            yield tr("sequence parallelism")
        if self.upstream_offload == SHARDING_OFFLOAD:
            yield tr("offloaded gradients")
        if self.overlap:
            yield self.overlap
        if self.fleet_model:
            yield tr("a PaddleFleet model")
        if self.carries_past:
            yield tr("past_index, which carries state from each sample to the same sample of the next batch")

    def _against_chunked_loss(self) -> Iterator[str]:
        yield from (_MODE_NAMES[mode].say() for mode in self.split_model_modes if mode != TENSOR)
        if self.fleet_model:
            yield tr("a PaddleFleet model")

    def _against_planning(self) -> Iterator[str]:
        yield from (_MODE_NAMES[mode].say() for mode in self.split_model_modes if mode not in (TENSOR, PIPELINE))
        if self.distributed_loader:  # reading a batch is a collective
            yield tr("a distributed data loader")
        if self.fleet_model:  # its step is PaddleFleet's own schedule, which no probe has been checked against
            yield tr("a PaddleFleet model")


def _sharding_options(value: object) -> set[str]:
    """Upstream parses the user's text into a list of an enum's members."""
    if isinstance(value, str):
        return set(value.split())
    if isinstance(value, list | tuple):
        return {str(getattr(option, "value", option)) for option in value}
    return set()


def _upstream_offload(arguments: Mapping[str, object], stage: int, options: set[str]) -> str | None:
    if stage >= 2 and "offload" in options:  # stage 1 ignores it
        return SHARDING_OFFLOAD
    return next((name for name in _OFFLOADS if arguments.get(name)), None)


def _precision(arguments: Mapping[str, object]) -> str:
    if arguments.get("bf16"):
        return "bfloat16"
    if arguments.get("fp16"):
        return "float16"
    return "float32"


def _degree(arguments: Mapping[str, object], names: tuple[str, ...], default: int = 1) -> int:
    values = (arguments.get(name) for name in names)
    return max((value for value in values if type(value) is int and value > 0), default=default)
