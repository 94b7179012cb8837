"""Counts a model's parameters."""

import math

from paddle_trainer.compat.pipelines import pipeline_of, shared_with_earlier_stages, stage_count_of, stage_of
from paddle_trainer.compat.toolkits import architecture_of
from paddle_trainer.protocols import PaddleLayer, Tensor
from paddle_trainer.trace.records import ModelPart


def _distinct_parameters(model: PaddleLayer, only_trainable: bool = False) -> list[Tensor]:
    """List the parameters, tied ones once. Weights are tied by sharing a parameter or, more rarely, its memory."""
    by_memory: dict[object, Tensor] = {}
    for parameter in model.parameters():
        if parameter.is_dense() and parameter.data_ptr():  # a freed or lazy one has no address
            by_memory[parameter.data_ptr(), math.prod(parameter.shape)] = parameter
        else:
            by_memory[id(parameter)] = parameter
    return [parameter for parameter in by_memory.values() if not (only_trainable and parameter.stop_gradient)]


def get_num_params(model: PaddleLayer, only_trainable: bool = False) -> int:
    """Count a model's parameters, tied ones once. Under tensor or pipeline parallel that is this rank's part."""
    return sum(math.prod(parameter.shape) for parameter in _distinct_parameters(model, only_trainable))


def parameter_bytes(model: PaddleLayer, only_trainable: bool = False) -> int:
    parameters = _distinct_parameters(model, only_trainable)
    return sum(math.prod(parameter.shape) * parameter.element_size() for parameter in parameters)


def model_part(model: PaddleLayer, tensor_degree: int) -> ModelPart | None:
    """Count this rank's pipeline stage over all its tensor parallel ranks. None if this rank holds the whole model.

    No rank can count another's stage, which it never builds.
    """
    pipeline = pipeline_of(model)
    if pipeline is None and tensor_degree == 1:
        return None
    stage, stages = 0, 1
    borrowed = set()
    if pipeline is not None:
        stage, stages = stage_of(pipeline), stage_count_of(pipeline)
        borrowed = {id(weight) for weight in shared_with_earlier_stages(pipeline)}
    total = trainable = total_bytes = 0
    for parameter in _distinct_parameters(model):
        if id(parameter) in borrowed:
            continue
        count = math.prod(parameter.shape)
        if getattr(parameter, "is_distributed", False):
            count *= tensor_degree
        total += count
        total_bytes += count * parameter.element_size()
        if not parameter.stop_gradient:
            trainable += count
    return ModelPart(
        stage=stage, stages=stages, parameters=total, trainable_parameters=trainable, parameter_bytes=total_bytes
    )


def model_name(model: PaddleLayer) -> str:
    """Name a model by its architecture. An adapter's name includes the model inside: "LoRAModel(LlamaForCausalLM)"."""
    children = dict(model.named_children())
    name = type(model).__name__
    if name.endswith("Model") and list(children) == ["model"]:
        return f"{name}({type(children['model']).__name__})"
    return architecture_of(model) or name
