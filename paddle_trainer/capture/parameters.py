"""Counts a model's parameters."""

import math
from collections.abc import Iterable

from paddle_trainer.compat.parallel import pipeline_of, shared_with_earlier_stages
from paddle_trainer.protocols import Layer, Tensor
from paddle_trainer.trace.records import ModelPart


def _distinct(model: Layer) -> Iterable[Tensor]:
    """Weights are tied by sharing a parameter or, more rarely, by two parameters sharing their memory."""
    by_storage = {}
    for parameter in model.parameters():
        address = parameter.data_ptr() if parameter._is_initialized() and parameter.is_dense() else 0
        by_storage[(address, math.prod(parameter.shape)) if address else id(parameter)] = parameter
    return by_storage.values()


def get_num_params(model: Layer, only_trainable: bool = False) -> int:
    """Tied ones count once. Under tensor or pipeline parallel, the model holds only this rank's part."""
    return sum(math.prod(p.shape) for p in _distinct(model) if not (only_trainable and p.stop_gradient))


def parameter_bytes(model: Layer, only_trainable: bool = False) -> int:
    return sum(
        math.prod(p.shape) * p.element_size() for p in _distinct(model) if not (only_trainable and p.stop_gradient)
    )


def model_part(model: Layer, tensor_degree: int) -> ModelPart | None:
    """None if this rank holds the whole model. No rank can count another's pipeline stage, which it never builds."""
    pipeline = pipeline_of(model)
    if pipeline is None and tensor_degree == 1:
        return None
    borrowed = set() if pipeline is None else {id(weight) for weight in shared_with_earlier_stages(pipeline)}
    sizes = [
        (p, math.prod(p.shape) * (tensor_degree if getattr(p, "is_distributed", False) else 1))
        for p in _distinct(model)
        if id(p) not in borrowed
    ]
    return ModelPart(
        stage=0 if pipeline is None else pipeline._stage_id,
        stages=1 if pipeline is None else pipeline._num_stages,
        parameters=sum(size for _, size in sizes),
        trainable_parameters=sum(size for p, size in sizes if not p.stop_gradient),
        parameter_bytes=sum(size * p.element_size() for p, size in sizes),
    )


def model_name(model: Layer) -> str:
    """Its class, with the class of the model inside for an adapter: "LoRAModel(LlamaForCausalLM)"."""
    children = dict(model.named_children())
    name = type(model).__name__
    return (
        f"{name}({type(children['model']).__name__})"
        if name.endswith("Model") and list(children) == ["model"]
        else name
    )
