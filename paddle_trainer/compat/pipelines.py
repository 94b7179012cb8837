"""Finds a pipeline and its stage, and follows the forward and backward steps that it takes in turn."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call, PaddleLayer, Tensor, UpstreamTrainer

_FEATURE = Phrase("following a pipeline")
_PIPELINE_LAYER = PrivateName("paddle.distributed.fleet.meta_parallel:PipelineLayer", _FEATURE)
_PIPELINE_WRAPPER = PrivateName("paddle.distributed.fleet.meta_parallel:PipelineParallel", _FEATURE)
_ONE_STAGE_WRAPPER = PrivateName("paddle.distributed.fleet.meta_parallel:NoPipelineParallel", _FEATURE)
_MESSENGER = PrivateAttribute("_p2p_helper", Phrase("planning for a pipeline"))
_STAGE = PrivateAttribute("_stage_id", _FEATURE)
_STAGE_COUNT = PrivateAttribute("_num_stages", _FEATURE)
_FORWARD_STEP = PrivateAttribute("_forward_step", _FEATURE)
_BACKWARD_STEP = PrivateAttribute("_backward_step", _FEATURE)


def pipeline_of(model: PaddleLayer) -> Any:
    """Return the model's `PipelineLayer` if that has several stages, or else None."""
    if paddle.distributed.get_world_size() == 1:
        return None
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, _PIPELINE_LAYER.value) and stage_count_of(layer) > 1:
            return layer
    return None


def is_pipeline(model: PaddleLayer) -> bool:
    """Tell whether ranks hold different stages. Auto parallel has no class for it, but gives each stage a mesh."""
    meshes = {tuple(parameter.process_mesh.process_ids) for parameter in model.parameters() if parameter.is_dist()}
    return len(meshes) > 1 or pipeline_of(model) is not None


def runs_in_stages(wrapper: PaddleLayer) -> bool:
    """Tell whether it is a pipeline that takes forward and backward steps in turn. Some schedules fuse the two."""
    if not _is_pipeline_wrapper(wrapper):
        return False
    return not (getattr(wrapper, "overlap_schedule_mode", False) or hasattr(wrapper, "overlapped_forward_backward"))


def runs_as_one_stage(wrapper: PaddleLayer) -> bool:
    """Tell whether it is the schedule of PaddleFleet's models: forward and then backward, for each batch of a step."""
    return _ONE_STAGE_WRAPPER.exists and isinstance(wrapper, _ONE_STAGE_WRAPPER.value)


def shared_with_earlier_stages(pipeline: Any) -> Iterator[Tensor]:
    """Yield the tied weights of which an earlier stage has a copy."""
    for shared in getattr(pipeline, "shared_comm", {}).values():
        if pipeline.global_rank == min(shared["ranks"]):
            continue
        names = shared["weight_attr"]
        if isinstance(names, str):
            names = [names]
        for name in names:
            yield getattr(shared["layer"], name)


def stage_of(pipeline: PaddleLayer) -> int:
    return int(_STAGE.of(pipeline))


def stage_count_of(pipeline: PaddleLayer) -> int:
    return int(_STAGE_COUNT.of(pipeline))


@contextlib.contextmanager
def around_pipeline_steps(wrapper: PaddleLayer, *, forward: Call, backward: Call) -> Iterator[None]:
    """Inside, each micro-batch's forward step goes through one hook, and its backward step through the other."""
    with contextlib.ExitStack() as stack:
        for step, hook in ((_FORWARD_STEP, forward), (_BACKWARD_STEP, backward)):
            step.of(wrapper)  # it raises if the method is missing
            stack.enter_context(intercepted(type(wrapper), step.path, hook))
        yield


def forget_pipeline_state(trainer: UpstreamTrainer) -> None:
    """Make a pipeline ready for batches of another shape. A reference model is a pipeline too."""
    vars(trainer)["_pp_data_buffer"] = []
    for held in vars(trainer).values():
        if _is_pipeline_wrapper(held):
            _MESSENGER.of(held).clear_meta_cache()  # stages tell each other the shape of their first message only


def _is_pipeline_wrapper(value: object) -> bool:
    return _PIPELINE_WRAPPER.exists and isinstance(value, _PIPELINE_WRAPPER.value)
