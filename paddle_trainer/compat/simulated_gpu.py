"""Simulates on a CPU what only GPUs have: fused kernels, and the other ranks of tensor parallel.

Each simulation holds the tensors that the real thing does, and computes nothing. Those of the fused kernels follow
Paddle's source, and have not been compared with a GPU.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.distributed import fleet

from paddle_trainer.compat.patching import EntryPoint, intercepted
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call, Tensor

ESTIMATE = "paddle-trainer estimate"  # no message: the name of a command, as a feature
OPERATORS = PrivateName("paddle:_C_ops", ESTIMATE)  # the module, so that each call finds whatever wraps the operator

_TENSOR_PARALLEL = Phrase("estimating tensor parallel")
_TOPOLOGY = PrivateName("paddle.distributed.fleet.base:topology", _TENSOR_PARALLEL)
_GET_DEVICE = EntryPoint("paddle.device:get_device", feature=ESTIMATE)
_SET_DEVICE = EntryPoint("paddle:set_device", feature=ESTIMATE)
_ALL_GATHER = EntryPoint("paddle.distributed:all_gather", feature=_TENSOR_PARALLEL)
_RECOMPUTE = EntryPoint("paddle.distributed.fleet.recompute:recompute", feature=ESTIMATE)
_TOP_K = EntryPoint("paddle._C_ops:topk", feature=ESTIMATE)
_FILL = 0.01  # any value that leaves a loss above 0


@contextlib.contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    """Give a module or an object these attributes for the length of a block."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def posing_as(device: str, module: object) -> Iterator[None]:
    """Let the layers of `module` believe that they are built on this device. Elsewhere they turn fused kernels off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_GET_DEVICE.subscribed(lambda _: device))
        stack.enter_context(_SET_DEVICE.subscribed(lambda *_: None))  # some go to the CPU for a moment, and back
        stack.enter_context(attributes_set(module, get_env_device=lambda: device))
        yield


def recompute_on_cpu() -> contextlib.AbstractContextManager[None]:
    """Let Paddle 2 recompute on a CPU, whose random state it cannot keep. No size depends on that state."""

    def without_random_state(recompute: Call, /, *args: object, **kwargs: object) -> object:
        return recompute(*args, **kwargs | {"preserve_rng_state": False})

    return _RECOMPUTE.subscribed(without_random_state, always=True)


def routed(experts: int, *, evenly: bool) -> contextlib.AbstractContextManager[None]:
    """Make tokens take the experts in turn, or all take the same ones. A router would go by its weights."""

    def choose(topk: Call, scores: Tensor, /, *args: object, **kwargs: object) -> object:
        values, chosen = topk(scores, *args, **kwargs)
        if scores.shape[-1] == experts:
            experts_used = experts if evenly else chosen.shape[-1]
            turns = np.arange(chosen.size).reshape(chosen.shape) % experts_used
            chosen.get_tensor().set(turns, paddle.CPUPlace())
        return values, chosen

    return _TOP_K.subscribed(choose)


def _filled(shape: Sequence[int], dtype: object) -> Tensor:
    tensor: Tensor = paddle.full(shape, _FILL, dtype)
    return tensor


class _SimulatedKernel(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Gives a result of `shape`, and keeps what `saved` lists. Backward takes `workspace` while it makes gradients."""

    @staticmethod
    def forward(
        context: Any,
        *inputs: Tensor,
        shape: Sequence[int],
        saved: Callable[[Tensor], list[Tensor]] = lambda result: [],
        workspace: Callable[..., list[Tensor]] = lambda *saved: [],
    ) -> Tensor:
        result = _filled(shape, inputs[0].dtype)
        context.save_for_backward(*saved(result))
        context.inputs = [(each.shape, each.dtype, each.stop_gradient) for each in inputs]
        context.workspace = workspace
        return result

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        workspace = context.workspace(*context.saved_tensor() or ())
        gradients = tuple(None if needs_none else _filled(shape, dtype) for shape, dtype, needs_none in context.inputs)
        del workspace
        return gradients


def _kernel(*inputs: Tensor, **how: object) -> Tensor:
    result: Tensor = _SimulatedKernel.apply(*inputs, **how)
    return result


def flash_attention(query: Tensor, key: Tensor, value: Tensor, *more: object, **named: object) -> Tensor:
    """It keeps its inputs, its result and a float32 sum for each row of scores."""
    half = query.dtype
    if half == paddle.float32:
        half = value.dtype
    inputs = [each.astype(half).contiguous() for each in (query, key, value)]
    masks = [each for each in (*more, *named.values()) if isinstance(each, paddle.Tensor)]
    return _kernel(
        *inputs,
        shape=[*query.shape[:-1], value.shape[-1]],
        saved=lambda result: [*inputs, result, _filled(query.shape[:-1], "float32"), *masks],
        workspace=_attention_workspace,
    )


def _attention_workspace(query: Tensor, key: Tensor, *_: Tensor) -> list[Tensor]:
    workspace = [_filled(query.shape, "float32")]  # the query's gradient is summed in float32
    if key.shape[2] != query.shape[2]:  # grouped keys and values get a gradient for each query head first
        workspace += [_filled(query.shape, query.dtype), _filled(query.shape, query.dtype)]
    return workspace


def rms_norm(values: Tensor, weight: Tensor, *_: object, **__: object) -> Tensor:
    return _kernel(
        values.astype(weight.dtype),
        weight,
        shape=values.shape,
        saved=lambda result: [values, _filled(values.shape[:-1], "float32")],
    )


def _rotary_embedding(q: Tensor, k: Tensor | None = None, v: Tensor | None = None, *_: object, **__: object) -> object:
    return [None if each is None else rotary_embedding(each) for each in (q, k, v)]


def rotary_embedding(heads: Tensor) -> Tensor:
    return _kernel(heads, shape=heads.shape)


def swiglu(*projected: Tensor) -> Tensor:
    """It takes the gate and the values, apart or joined, and keeps only those."""
    *tokens, width = projected[0].shape
    return _kernel(*projected, shape=[*tokens, width * len(projected) // 2], saved=lambda result: list(projected))


def keeping(values: Tensor, size: int) -> Tensor:
    """Keep `size` more bytes until backward reaches `values`."""
    return _kernel(values, shape=values.shape, saved=lambda result: [_filled([size], "uint8")])


def needing(values: Tensor, size: int) -> Tensor:
    """Take `size` more bytes for a moment when backward reaches `values`."""
    return _kernel(values, shape=values.shape, workspace=lambda: [_filled([size], "uint8")])


class _FusedKernel(NamedTuple):
    package: str  # that defines the function
    name: str
    simulate: Call
    returns_a_pair: bool = False  # of which models use only the first


_FUSED_KERNELS = [
    _FusedKernel("paddle", "scaled_dot_product_attention", flash_attention),
    _FusedKernel("paddle", "flashmask_attention", flash_attention),
    _FusedKernel("paddle", "flash_attention", flash_attention, returns_a_pair=True),
    _FusedKernel("paddle", "fused_rotary_position_embedding", _rotary_embedding),
    _FusedKernel("paddle", "fused_rms_norm_ext", rms_norm, returns_a_pair=True),
    _FusedKernel("paddlenlp", "rms_norm_fused", rms_norm),
]


@contextlib.contextmanager
def fused_kernels(used: set[str]) -> Iterator[None]:
    """Simulate the fused kernels, in each module that has them. Add to `used` the name of each that is called."""

    def simulate(kernel: _FusedKernel, _: Call, /, *args: object, **kwargs: object) -> object:
        used.add(kernel.name)
        result = kernel.simulate(*args, **kwargs)
        if kernel.returns_a_pair:
            return result, None
        return result

    modules = [module for name, module in sys.modules.items() if module and name.startswith("paddle")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for kernel in _FUSED_KERNELS:
                function = vars(module).get(kernel.name)
                if isinstance(function, FunctionType) and function.__module__.partition(".")[0] == kernel.package:
                    stack.enter_context(intercepted(module, kernel.name, partial(simulate, kernel)))
        yield


# Each of these takes the place of an operator that communicates. Paddle 2's take names and values in turn.


def _identity(_: Call, tensor: Any, *__: object) -> object:
    return tensor.clone()


def _concat(_: Call, part: Tensor, rank: int, ranks: int, *__: object) -> object:
    return gathered(part, ranks)


def gathered(part: Tensor, ranks: int) -> Tensor:
    """Join the parts that the ranks have of a tensor's last axis."""
    shape = [*part.shape[:-1], part.shape[-1] * ranks]
    stacked = _filled(shape, part.dtype)  # the kernel gathers along the first axis, and then joins along the last
    joined = _kernel(part, shape=shape)
    del stacked
    return joined


def all_to_all(tokens: Tensor) -> Tensor:
    """Receive as many tokens as are sent, and keep none."""
    return _kernel(tokens, shape=tokens.shape)


def _legacy_concat(call: Call, part: Tensor, *settings: Any) -> object:
    return _concat(call, part, 0, settings[settings.index("nranks") + 1])


def _embedding(_: Call, table: Tensor, ids: Any, *__: object) -> object:
    return OPERATORS.value.embedding(ids % table.shape[0], table, -1, False)


def _cross_entropy(_: Call, logits: Tensor, labels: Any, ignored: int, *__: object) -> object:
    return OPERATORS.value.cross_entropy_with_softmax(logits, labels % logits.shape[-1], False, True, True, ignored, -1)


def _legacy_cross_entropy(call: Call, logits: Tensor, labels: Any, *settings: Any) -> object:
    return _cross_entropy(call, logits, labels, settings[-1])


_SIMULATED_OPERATORS: dict[str, Call] = {
    "_C_ops:c_identity": _identity,
    "_C_ops:c_concat": _concat,
    "_C_ops:c_embedding": _embedding,
    "_C_ops:c_softmax_with_cross_entropy": _cross_entropy,
    "_legacy_C_ops:c_identity": _identity,
    "_legacy_C_ops:c_concat": _legacy_concat,
    "_legacy_C_ops:c_softmax_with_cross_entropy": _legacy_cross_entropy,
}
_COLLECTIVES = {
    EntryPoint(f"paddle.{path}", feature=_TENSOR_PARALLEL, optional=True): simulate
    for path, simulate in _SIMULATED_OPERATORS.items()
}


@contextlib.contextmanager
def tensor_parallel_rank(degree: int) -> Iterator[None]:
    """Make this process the first of `degree` ranks, whose collectives exchange nothing."""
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
    random_tracker = type(fleet.meta_parallel.get_rng_state_tracker())
    with (
        attributes_set(_TOPOLOGY.value, _HYBRID_PARALLEL_GROUP=groups),
        attributes_set(fleet.fleet, _hcg=groups, _user_defined_strategy=strategy),
        _ALL_GATHER.subscribed(lambda _, parts, own, **__: parts.extend([own] * degree), always=True),
        intercepted(random_tracker, "rng_state", lambda *_, **__: contextlib.nullcontext()),
        contextlib.ExitStack() as stack,
    ):
        for entry_point, simulate in _COLLECTIVES.items():
            stack.enter_context(entry_point.subscribed(simulate))
        yield
