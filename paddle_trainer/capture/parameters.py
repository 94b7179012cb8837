"""Counts a model's parameters."""

import math
from collections.abc import Iterable

import paddle


def _distinct(model: paddle.nn.Layer) -> Iterable[paddle.Tensor]:
    """Weights are tied by sharing a parameter or, more rarely, by two parameters sharing their memory."""
    by_storage = {}
    for parameter in model.parameters():
        address = parameter.data_ptr() if parameter._is_initialized() and parameter.is_dense() else 0
        by_storage[(address, math.prod(parameter.shape)) if address else id(parameter)] = parameter
    return by_storage.values()


def get_num_params(model: paddle.nn.Layer, only_trainable: bool = False) -> int:
    """Tied ones count once. Under tensor or pipeline parallel, the model holds only this rank's part."""
    return sum(math.prod(p.shape) for p in _distinct(model) if not (only_trainable and p.stop_gradient))


def parameter_bytes(model: paddle.nn.Layer, only_trainable: bool = False) -> int:
    return sum(
        math.prod(p.shape) * p.element_size() for p in _distinct(model) if not (only_trainable and p.stop_gradient)
    )


def model_name(model: paddle.nn.Layer) -> str:
    """Its class, with the class of the model inside for an adapter: "LoRAModel(LlamaForCausalLM)"."""
    children = dict(model.named_children())
    name = type(model).__name__
    return (
        f"{name}({type(children['model']).__name__})"
        if name.endswith("Model") and list(children) == ["model"]
        else name
    )
