"""Reaches into a model that `estimate` builds from a config: what its class reads, and its weights' memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.compat.simulated_gpu import ESTIMATE
from paddle_trainer.protocols import Call, Tensor

FORMERS_FLASH_ATTENTION = {"_attn_implementation": "sdpa"}  # what turns it on in a config of PaddleFormers'

_SHARE_MEMORY = PrivateName("paddle:Tensor._share_buffer_to", ESTIMATE)
FREE_MEMORY = PrivateName("paddle:Tensor._clear_data", ESTIMATE)
AFTER_GRADIENT = PrivateName("paddle:Tensor._register_backward_hook", ESTIMATE)  # once backward has stored it


@contextlib.contextmanager
def reads_of(config_class: type) -> Iterator[dict[str, Any]]:
    """Collect the settings that are read inside. A config keeps every key, so only the reads tell which count."""
    other_names = getattr(config_class, "attribute_map", {})
    reads: dict[str, Any] = {}

    def read(get: Call, config: object, name: str) -> object:
        value = get(config, name)
        reads.setdefault(other_names.get(name, name), value)  # T5 goes on to change a copy for its decoder
        return value

    with intercepted(config_class, "__getattribute__", read, always=True):
        yield reads


def fill_at_random(parameter: Tensor) -> None:
    """Give memory to a parameter that was made under `LazyGuard`. Its initializer may lack a kernel for its type."""
    values = paddle.randn(parameter.shape, "float32") / 10
    _SHARE_MEMORY(values.astype(parameter.dtype), parameter)
