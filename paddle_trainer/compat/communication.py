"""The entry points through which a pass can communicate with other ranks, or wait for them.

Most ways end in a method of a process group. Some operators communicate inside their kernels instead, and again in
their gradients' kernels. Python sees only the forward call of those, so a pass that makes one counts as communicating
until its backward has ended.
"""

import contextlib
import inspect
import math
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.patching import Role, Subscriber
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call, PaddleLayer, Tensor
from paddle_trainer.runtime.signals import native_callback

_FEATURE = Phrase("following the communication between ranks")
_PROCESS_GROUP = PrivateName("paddle.base.core:ProcessGroup", _FEATURE)  # each backend has a subclass
_TASK = PrivateName("paddle.base.core:task", _FEATURE)
_GROUPS_BY_ID = PrivateName("paddle.distributed.collective:_get_group_map", _FEATURE)
_OPERATORS = PrivateName("paddle:_C_ops", _FEATURE)
_LEGACY_OPERATORS = PrivateName("paddle:_legacy_C_ops", _FEATURE)
_REGISTER_BACKWARD_HOOK = PrivateName("paddle:Tensor._register_backward_hook", Phrase("finding a slow rank"))

# How the names of a process group's methods begin
_OF_ONE_SIZE = ("all_reduce", "allreduce", "all_gather", "broadcast", "reduce")
_BETWEEN_TWO = ("send", "recv")
_GROUP_METHODS = ("all", "barrier", "broadcast", "gather", "reduce", "scatter", *_BETWEEN_TWO)
_BATCH_ENDS = ("_end_coal", "group_end")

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
_COMMUNICATING_OPERATORS = tuple(name + in_place for name in (*_BATCH_NORMS, *_RING_ID_AT) for in_place in ("", "_"))
_ALSO_RUN_ALONE = ("margin_cross_entropy", "class_center_sample")
_RANK_COUNT = 5  # among their arguments
_OF_ANY_SIZE = (*_BATCH_NORMS, "global_gather", "global_scatter", *_ALSO_RUN_ALONE)
# The operators that do little besides, so that their time counts as waiting.
_MOSTLY_WAITING = (
    *("c_allreduce_sum_", "c_concat", "mp_allreduce_sum", "sync_batch_norm_"),
    *("c_softmax_with_cross_entropy", "c_softmax_with_multi_label_cross_entropy"),
)


class Communication(NamedTuple):
    """One call that is about to communicate."""

    description: str  # the same on all ranks that take part, unless they have gone out of step
    ranks: Sequence[int]
    gathers_weights: bool = False  # as sharding stage 1 may in forward: once a step, however many passes run


@contextlib.contextmanager
def subscribed_to_communication(listener: Callable[[Communication], object], *, always: bool = False) -> Iterator[None]:
    """Call `listener` before this thread communicates in any way. It may raise to prevent that.

    About a hundred functions are wrapped. To do that only once in a run, put `keeping_wrappers` around the run.
    """

    def before_method(name: str, method: Call, process_group: object, *args: Any, **kwargs: object) -> object:
        listener(_describe_method(name, process_group, args))
        return method(process_group, *args, **kwargs)

    def before_operator(name: str, operator: Call, *args: Any, **kwargs: object) -> object:
        communication = _describe_operator(name, args)
        if len(communication.ranks) > 1:
            listener(communication)
        return operator(*args, **kwargs)

    with contextlib.closing(Subscriber(None if always else Role.FITTING)) as subscriber:
        if paddle.distributed.get_world_size() > 1:
            for group_class, name in _group_methods(_GROUP_METHODS):
                subscriber.subscribe(group_class, name, partial(before_method, name))
            for module, name in _operators(_COMMUNICATING_OPERATORS):
                subscriber.subscribe(module, name, partial(before_operator, name.rstrip("_")))
        yield


def before_communication(listener: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Return a context inside which `listener()` is called before a pass communicates."""

    def unless_gathering_weights(communication: Communication) -> None:
        if not communication.gathers_weights:
            listener()

    return subscribed_to_communication(unless_gathering_weights)


@contextlib.contextmanager
def broadcasts_skipped() -> Iterator[None]:
    """Make this thread's broadcasts return at once, with their tensors as they were."""
    finished_task = SimpleNamespace(wait=lambda: True)
    with contextlib.closing(Subscriber(role=None)) as subscriber:
        for group_class, name in _group_methods(("broadcast",)):
            subscriber.subscribe(group_class, name, lambda *args, **kwargs: finished_task)
        yield


@contextlib.contextmanager
def around_waits(hook: Call) -> Iterator[None]:
    """Inside, each call that can wait for another rank goes through `hook`."""
    of_tasks = [(_TASK.value, "wait"), (_TASK.value, "synchronize")]
    with contextlib.closing(Subscriber(None)) as subscriber:
        for owner, name in (*_group_methods((*_GROUP_METHODS, *_BATCH_ENDS)), *of_tasks, *_operators(_MOSTLY_WAITING)):
            subscriber.subscribe(owner, name, hook)
        yield


@contextlib.contextmanager
def around_collectives(hook: Call) -> Iterator[None]:
    """Inside, each method of a process group that takes tensors goes through `hook`."""
    with contextlib.closing(Subscriber(None)) as subscriber:
        if paddle.distributed.get_world_size() > 1:
            for group_class, name in _group_methods(_GROUP_METHODS):
                subscriber.subscribe(group_class, name, hook)
        yield


def after_gradient_is_stored(parameter: Tensor, method: Callable[[], None]) -> None:
    """Call a method after `DataParallel`'s own hook. Paddle cannot remove such a hook, so it keeps no object alive."""
    reference = weakref.WeakMethod(method)

    @native_callback
    def hook() -> None:
        alive = reference()
        if alive:
            alive()

    _REGISTER_BACKWARD_HOOK(parameter, hook)


def has_synchronised_layer(layers: Iterable[PaddleLayer]) -> bool:
    """Tell whether training these layers is sure to communicate with every rank. That holds even under `to_static`."""
    is_shared = paddle.distributed.get_world_size() > 1
    return is_shared and any(isinstance(layer, paddle.nn.SyncBatchNorm) for layer in layers)


@cache
def _group_methods(prefixes: tuple[str, ...]) -> list[tuple[object, str]]:
    classes = [_PROCESS_GROUP.value]
    for group_class in classes:
        classes += group_class.__subclasses__()
    return [(group_class, name) for group_class in classes for name in vars(group_class) if name.startswith(prefixes)]


@cache
def _operators(names: tuple[str, ...]) -> list[tuple[object, str]]:
    modules = _OPERATORS.value, _LEGACY_OPERATORS.value
    return [(module, name) for module in modules for name in names if name in vars(module)]


def _describe_method(name: str, process_group: object, args: tuple[Any, ...]) -> Communication:
    groups = (group for group in _GROUPS_BY_ID().values() if group.process_group is process_group)
    ranks: list[int] = next((group.ranks for group in groups), [])
    size = next((math.prod(each.shape) for each in args if isinstance(each, paddle.Tensor)), 0)
    description = name
    if name.startswith(_OF_ONE_SIZE):
        description = f"{name}(size={size})"
    elif name.startswith(_BETWEEN_TWO) and ranks:
        description = f"send/recv(size={size})"
        ranks = sorted([paddle.distributed.get_rank(), ranks[args[1]]])
    return Communication(description, ranks, _is_gathering_weights())


def _is_gathering_weights() -> bool:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "sync_params" and frame.f_globals["__name__"].startswith("paddle."):
            return True
    return False


def _describe_operator(name: str, args: tuple[Any, ...]) -> Communication:
    description = name
    if name not in _OF_ANY_SIZE and args and hasattr(args[0], "shape"):
        description = f"{name}(shape={args[0].shape})"
    return Communication(description, _ranks_in_operator(name, args))


def _ranks_in_operator(name: str, args: tuple[Any, ...]) -> Sequence[int]:
    everyone = range(paddle.distributed.get_world_size())
    if name in _BATCH_NORMS:
        if args[_IS_TEST] is True and not args[_TRAINS_STATISTICS]:
            return ()
        return everyone
    named = {key: value for key, value in pairwise(args) if isinstance(key, str)}
    if name in _ALSO_RUN_ALONE and named.get("nranks", args[_RANK_COUNT]) == 1:
        return ()
    by_place = args[_RING_ID_AT[name] :] or (0,)
    ring_id = named.get("ring_id", by_place[0])
    if ring_id == -1:
        return ()
    group = _GROUPS_BY_ID().get(ring_id)
    if group is None:
        return everyone
    return list(group.ranks)
