"""Stand-ins for what only a card has: fused kernels, and the other ranks of tensor parallel.

Each holds the tensors that the real one does, and computes nothing. Those of the fused kernels are from Paddle's
source, and have not been compared with a card.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle.distributed import fleet

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Call, Tensor

_C_ops: Any = paddle._C_ops
_FILL = 0.01  # any value that leaves a loss above 0


def _like(tensor: Tensor, shape: Sequence[int] | None = None, dtype: object = None) -> Tensor:
    return paddle.full(tensor.shape if shape is None else shape, _FILL, dtype or tensor.dtype)  # type: ignore[no-any-return]


class _Kernel(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Gives a result of `shape`. Backward gives a gradient for each input that needs one."""

    @staticmethod
    def forward(
        context: Any,
        *inputs: Tensor,
        shape: Sequence[int],
        saved: Callable[[Tensor], list[Tensor]] = lambda result: [],
        workspace: Callable[..., list[Tensor]] = lambda *saved: [],
    ) -> Tensor:
        result = _like(inputs[0], shape)
        context.save_for_backward(*saved(result))
        context.inputs = [None if each.stop_gradient else (each.shape, each.dtype) for each in inputs]
        context.workspace = workspace
        return result

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        workspace = context.workspace(*context.saved_tensor() or ())
        gradients = tuple(each and paddle.full(each[0], _FILL, each[1]) for each in context.inputs)
        del workspace
        return gradients


def _attention(_: Call, query: Tensor, key: Tensor, value: Tensor, *more: object, **named: object) -> Tensor:
    """Flash attention keeps its inputs, its result and a float32 sum for each row of scores."""
    half = query.dtype if query.dtype != paddle.float32 else value.dtype
    inputs = [each.astype(half).contiguous() for each in (query, key, value)]
    masks = [each for each in (*more, *named.values()) if isinstance(each, paddle.Tensor)]
    return _Kernel.apply(  # type: ignore[no-any-return]
        *inputs,
        shape=[*query.shape[:-1], value.shape[-1]],
        saved=lambda result: [*inputs, result, _like(query, query.shape[:-1], "float32"), *masks],
        workspace=_attention_workspace,
    )


def _attention_workspace(query: Tensor, key: Tensor, *_: Tensor) -> list[Tensor]:
    """The query's gradient is summed in float32. Grouped keys and values get a gradient for each query head first."""
    return [_like(query, dtype="float32"), *(_like(query) for _ in range(2 * (key.shape[2] != query.shape[2])))]


def _norm(_: Call, values: Tensor, weight: Tensor, *__: object, **___: object) -> Tensor:
    return _Kernel.apply(  # type: ignore[no-any-return]
        values.astype(weight.dtype),
        weight,
        shape=values.shape,
        saved=lambda result: [values, _like(values, values.shape[:-1], "float32")],
    )


def _rotary(_: Call, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, *__: object, **___: object) -> object:
    return [each if each is None else _Kernel.apply(each, shape=each.shape) for each in (q, k, v)]


def _with_more(stand_in: Call) -> Call:
    return lambda *args, **kwargs: (stand_in(*args, **kwargs), None)


# By the package that defines each, and its name.
_FUSED: dict[tuple[str, str], Call] = {
    ("paddle", "scaled_dot_product_attention"): _attention,
    ("paddle", "flashmask_attention"): _attention,
    ("paddle", "flash_attention"): _with_more(_attention),
    ("paddle", "fused_rotary_position_embedding"): _rotary,
    ("paddle", "fused_rms_norm_ext"): _with_more(_norm),
    ("paddlenlp", "rms_norm_fused"): _norm,
}


@contextlib.contextmanager
def fused_kernels(used: set[str]) -> Iterator[None]:
    """Adds to `used` the name of each one that a model calls."""

    def run(key: tuple[str, str], *args: object, **kwargs: object) -> object:
        used.add(key[1])
        return _FUSED[key](*args, **kwargs)

    modules = [module for name, module in sys.modules.items() if module and name.startswith("paddle")]
    found = [(module, key, vars(module).get(key[1])) for module in modules for key in _FUSED]
    with contextlib.ExitStack() as patches:
        for module, key, function in found:
            if isinstance(function, FunctionType) and function.__module__.partition(".")[0] == key[0]:
                patches.enter_context(intercepted(module, key[1], partial(run, key)))
        yield


@contextlib.contextmanager
def posing_as(device: str, module: object) -> Iterator[None]:
    """A layer of `module` turns its fused kernels off unless it is built on a GPU."""
    with (
        patch.object(paddle.device, "get_device", lambda: device),
        patch.object(paddle, "set_device", lambda _: None),  # some go to the CPU for a moment, and back
        patch.object(module, "get_env_device", lambda: device, create=True),
    ):
        yield


@contextlib.contextmanager
def tensor_parallel_rank(degree: int) -> Iterator[None]:
    """Inside, this process is the first of `degree` ranks, whose collectives exchange nothing."""
    exchange = SimpleNamespace(all_reduce_on_calc_stream=lambda *_: None)
    group = SimpleNamespace(
        id=0, rank=0, nranks=degree, is_member=lambda: True, get_group_rank=lambda _: 0, process_group=exchange
    )
    groups = SimpleNamespace(
        get_model_parallel_group=lambda: group,
        get_model_parallel_world_size=lambda: degree,
        get_model_parallel_rank=lambda: 0,
    )
    strategy = SimpleNamespace(hybrid_configs={"mp_configs": SimpleNamespace(mp_async_allreduce=False)})
    topology = importlib.import_module("paddle.distributed.fleet.base.topology")
    tracker = type(fleet.meta_parallel.get_rng_state_tracker())
    with (
        patch.object(topology, "_HYBRID_PARALLEL_GROUP", groups),
        patch.object(fleet.fleet, "_hcg", groups, create=True),
        patch.object(fleet.fleet, "_user_defined_strategy", strategy, create=True),
        patch.object(paddle.distributed, "all_gather", lambda parts, own, **_: parts.extend([own] * degree)),
        intercepted(tracker, "rng_state", lambda *_, **__: contextlib.nullcontext()),
        contextlib.ExitStack() as patches,
    ):
        for name, stand_in in _COLLECTIVES.items():
            if hasattr(_C_ops, name):
                patches.enter_context(intercepted(_C_ops, name, stand_in))
            if hasattr(paddle._legacy_C_ops, name) and name in _LEGACY_COLLECTIVES:
                patches.enter_context(intercepted(paddle._legacy_C_ops, name, _LEGACY_COLLECTIVES[name]))
        yield


def _gathered(_: Call, part: Tensor, rank: int, ranks: int, *__: object) -> object:
    return _Kernel.apply(part, shape=[*part.shape[:-1], part.shape[-1] * ranks])


def _cross_entropy(_: Call, logits: Tensor, labels: Any, ignored: int, *__: object) -> object:
    return _C_ops.cross_entropy_with_softmax(logits, labels % logits.shape[-1], False, True, True, ignored, -1)


_COLLECTIVES: dict[str, Call] = {
    "c_identity": lambda _, tensor, *__: tensor.clone(),
    "c_concat": _gathered,
    "c_embedding": lambda _, table, ids, *__: _C_ops.embedding(ids % table.shape[0], table, -1, False),
    "c_softmax_with_cross_entropy": _cross_entropy,
}
# Paddle 2 gives names and values in turn.
_LEGACY_COLLECTIVES: dict[str, Call] = {
    "c_identity": _COLLECTIVES["c_identity"],
    "c_concat": lambda call, part, *settings: _gathered(call, part, 0, settings[settings.index("nranks") + 1]),
    "c_softmax_with_cross_entropy": lambda call, logits, labels, *more: _cross_entropy(call, logits, labels, more[-1]),
}


def recompute_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Paddle 2 cannot keep a CPU's random state for the replay, and no size depends on it."""

    def run(recompute: Call, *args: object, **kwargs: object) -> object:
        return recompute(*args, **kwargs | {"preserve_rng_state": False})

    return intercepted(fleet.recompute, "recompute", run, always=True)


def routed(experts: int, *, evenly: bool) -> contextlib.AbstractContextManager[None]:
    """A router's choice would depend on the weights. Tokens take the experts in turn, or all take the same ones."""

    def choose(topk: Call, scores: Tensor, *args: object, **kwargs: object) -> object:
        values, chosen = topk(scores, *args, **kwargs)
        if scores.shape[-1] == experts:
            turns = np.arange(chosen.size).reshape(chosen.shape) % (experts if evenly else chosen.shape[-1])
            chosen.get_tensor().set(turns, paddle.CPUPlace())
        return values, chosen

    return intercepted(_C_ops, "topk", choose)
