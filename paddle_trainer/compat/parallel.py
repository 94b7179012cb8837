"""Looks inside Paddle's wrappers for several ranks and for compiling, which have no public view of what they hold."""

import itertools
import time
from collections.abc import Iterable, Iterator

import paddle
from paddle.distributed import collective
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_trainer.log import harmless
from paddle_trainer.protocols import Layer, Tensor

_PATIENCE_SECONDS = 2
_numbers_agreed = itertools.count()


def is_static(model: Layer) -> bool:
    return any(isinstance(layer.forward, StaticFunction) for layer in model.sublayers(include_self=True))


def unwrapped(model: Layer) -> Layer:
    """The model inside a wrapper for several ranks."""
    inner = model._sub_layers.get("_layers", model._sub_layers.get("_layer"))
    return unwrapped(inner) if inner is not None and type(model).__module__.startswith("paddle.") else model


def is_stage_3(wrapper: Layer) -> bool:
    return "_task_flow" in vars(wrapper)


def gathered_parameters(wrapper: Layer) -> dict[str, Tensor]:
    """The whole weights that stage 3 holds just now, for the running layer and the next, by parameter name."""
    flow = vars(wrapper).get("_task_flow")
    return {name: whole for name, (whole, _) in flow.full_param.items()} if flow else {}


def shard_of(parameter: Tensor | None) -> Tensor | None:
    """Sharding stage 3 frees a parameter, and keeps this."""
    return getattr(parameter, "fw_storage", None)


def is_sharded(parameter: Tensor) -> bool:
    return shard_of(parameter) is not None


def drop_gradient_shards(model: Layer) -> None:
    """Sharding stage 3 frees them at each optimizer step."""
    for parameter in model.parameters():
        if hasattr(parameter, "bw_storage"):
            parameter.bw_storage = None


def clear_sharded_gradients(wrapper: Layer) -> None:
    """Sharding stage 3's own way of clearing works only after a step."""
    drop_gradient_shards(wrapper)
    for storage in vars(wrapper)["_grad_storages"].values():
        storage.buffer.zero_()


def weights_of(parameters: Iterable[Tensor | None]) -> Iterator[Tensor | None]:
    for parameter in parameters:
        yield parameter
        yield shard_of(parameter)


def gradients_of(parameters: Iterable[Tensor]) -> Iterator[Tensor | None]:
    for parameter in parameters:
        yield parameter._grad_ivar()
        yield getattr(parameter, "main_grad", None)
        yield getattr(parameter, "bw_storage", None)  # the shard under stage 3


def pipeline_of(model: Layer) -> PipelineLayer | None:
    layers = model.sublayers(include_self=True)
    return next((layer for layer in layers if isinstance(layer, PipelineLayer) and layer._num_stages > 1), None)


def is_pipeline(model: Layer) -> bool:
    """Auto parallel has no class for it, but puts each stage's parameters on a mesh of their own."""
    meshes = {tuple(parameter.process_mesh.process_ids) for parameter in model.parameters() if parameter.is_dist()}
    return len(meshes) > 1 or pipeline_of(model) is not None


def runs_in_stages(wrapper: Layer) -> bool:
    """Whether it is a pipeline that takes forward and backward steps in turn. Some schedules fuse the two."""
    return isinstance(wrapper, PipelineParallel) and not (
        getattr(wrapper, "overlap_schedule_mode", False) or hasattr(wrapper, "overlapped_forward_backward")
    )


def shared_with_earlier_stages(pipeline: PipelineLayer) -> Iterator[Tensor]:
    for shared in getattr(pipeline, "shared_comm", {}).values():
        if pipeline.global_rank != min(shared["ranks"]):
            names = shared["weight_attr"]
            yield from (getattr(shared["layer"], name) for name in ([names] if isinstance(names, str) else names))


@harmless
def first_ranks_number(own: int) -> int:
    """That of whichever rank comes first. `add` never waits for another rank, as a collective or `get` would."""
    store = getattr(collective, "_default_store", None)
    if store is None or paddle.distributed.get_world_size() == 1:
        return own
    key = f"paddle_trainer/{next(_numbers_agreed)}"
    if store.add(f"{key}/arrivals", 1) == 1:
        return int(store.add(f"{key}/token", own))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (number := store.add(f"{key}/token", 0)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return int(number)
