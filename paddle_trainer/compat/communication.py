"""Hears every way in which a pass can communicate with other ranks.

Most ways end in a method of a process group. Some operators communicate inside their kernels instead, and again in
their gradients' kernels. Python sees only the forward call of those, so a pass that makes one counts as communicating
until its backward has ended.
"""

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import paddle
from paddle import _C_ops, _legacy_C_ops
from paddle.base import core
from paddle.distributed import collective

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Call, Layer

_GROUPS = ("ProcessGroup", "ProcessGroupNCCL", "ProcessGroupBKCL", "ProcessGroupCustom", "ProcessGroupGloo")
_GROUP_METHODS = ("all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_BATCH_NORMS = ("sync_batch_norm", "sparse_sync_batch_norm")
_IS_TEST, _TRAINS_STATISTICS = 5, 10  # among a batch norm's arguments
# Each other operator, with the place of its group's id among its arguments. A legacy operator names that instead.
_RING_ID_AT = {
    **dict.fromkeys(("all_gather", "all_reduce", "all_to_all", "alltoall", "barrier", "broadcast"), 1),
    **dict.fromkeys(("reduce", "reduce_scatter", "mp_allreduce_sum", "c_allgather", "c_broadcast"), 1),
    **dict.fromkeys(("c_allreduce_sum", "c_allreduce_max", "c_reduce_sum"), 1),
    **dict.fromkeys(("c_concat", "c_softmax_with_cross_entropy", "global_gather", "global_scatter"), 3),
    **dict.fromkeys(("margin_cross_entropy", "class_center_sample"), 3),
    **dict.fromkeys(("fused_attention", "fused_feedforward"), -1),
    "c_softmax_with_multi_label_cross_entropy": 4,
}
_ALSO_RUN_ALONE = ("margin_cross_entropy", "class_center_sample")
_RANK_COUNT = 5  # among their arguments
# The operators that do little besides, so that their time counts as waiting.
_MOSTLY_WAITING = (
    *("c_allreduce_sum_", "c_concat", "mp_allreduce_sum", "sync_batch_norm_"),
    *("c_softmax_with_cross_entropy", "c_softmax_with_multi_label_cross_entropy"),
)
_OF_ANY_SIZE = (*_BATCH_NORMS, "global_gather", "global_scatter", *_ALSO_RUN_ALONE)


class KernelCall(NamedTuple):
    """One call of an operator that communicates inside its kernel."""

    name: str
    ranks: Sequence[int]
    shape: list[int] | None  # if all ranks must give it the same


def has_synchronised_layer(layers: Iterable[Layer]) -> bool:
    """Whether training these layers is sure to communicate with every rank. That holds even under `to_static`."""
    is_shared = paddle.distributed.get_world_size() > 1
    return is_shared and any(isinstance(layer, paddle.nn.SyncBatchNorm) for layer in layers)


@contextlib.contextmanager
def hearing_of_kernels(heard: Call) -> Iterator[None]:
    """Inside, `heard` gets a `KernelCall` before the kernel starts. It may raise to prevent that."""
    with contextlib.ExitStack() as patches:
        for name in (*_BATCH_NORMS, *_RING_ID_AT):
            for module in (_C_ops, _legacy_C_ops):
                for spelling in vars(module).keys() & {name, f"{name}_"}:
                    patches.enter_context(intercepted(module, spelling, partial(_kernel, name, heard)))
        yield


def _kernel(name: str, heard: Call, operator: Call, *args: Any, **kwargs: object) -> object:
    ranks = _ranks_of(name, args)
    if len(ranks) > 1:
        shape = None if name in _OF_ANY_SIZE else getattr(args[0], "shape", None)
        heard(KernelCall(name, ranks, shape))
    return operator(*args, **kwargs)


def _ranks_of(name: str, args: tuple[Any, ...]) -> Sequence[int]:
    """Those that take part in this call."""
    everyone = range(paddle.distributed.get_world_size())
    named = {key: value for key, value in pairwise(args) if isinstance(key, str)}
    if name in _BATCH_NORMS:
        return () if args[_IS_TEST] is True and not args[_TRAINS_STATISTICS] else everyone
    if name in _ALSO_RUN_ALONE and named.get("nranks", args[_RANK_COUNT]) == 1:
        return ()
    by_place = args[_RING_ID_AT[name] :] or (0,)
    ring = named.get("ring_id", by_place[0])
    if ring == -1:
        return ()
    group = collective._get_group_map().get(ring)
    return group.ranks if group else everyone


@contextlib.contextmanager
def hearing_of_communication(heard: Call) -> Iterator[None]:
    """Inside, `heard()` is called before this thread communicates in any way. It may raise to prevent that."""

    def method(call: Call, *args: object, **kwargs: object) -> object:
        if not _is_gathering_weights():
            heard()
        return call(*args, **kwargs)

    with contextlib.ExitStack() as patches:
        if paddle.distributed.get_world_size() > 1:
            for owner, name in _methods_of_groups(_GROUP_METHODS):
                patches.enter_context(intercepted(owner, name, method))
            patches.enter_context(hearing_of_kernels(lambda _: heard()))
        yield


def _is_gathering_weights() -> bool:
    """Sharding stage 1 may do that from a hook in forward. It is once a step, however many passes run."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(
        frame.f_code.co_name == "sync_params" and frame.f_globals["__name__"].startswith("paddle.") for frame in frames
    )


def _methods_of_groups(prefixes: tuple[str, ...]) -> list[tuple[type, str]]:
    owners = [getattr(core, name) for name in _GROUPS if hasattr(core, name)]
    return [(owner, name) for owner in owners for name in vars(owner) if name.startswith(prefixes)]


def calls_that_wait() -> Iterator[tuple[object, str]]:
    """Each that can wait for another rank, as its owner and its name."""
    yield from _methods_of_groups((*_GROUP_METHODS, "_end_coal", "group_end"))
    yield from ((core.task, call) for call in ("wait", "synchronize"))
    for module in (_C_ops, _legacy_C_ops):
        yield from ((module, call) for call in _MOSTLY_WAITING if call in vars(module))
