"""The state of Paddle's optimizers: where it is kept, whose code touches it, and the calls that make and use it."""

import functools
import inspect
import math
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from paddle_trainer.authorship import KNOWN_AUTHORS, author_of
from paddle_trainer.compat.device import is_on_host
from paddle_trainer.compat.optimizers import gradient_clip_of, parameters_of
from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.compat.storage import flat_view, storage_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.nesting import leaves, tensors_in
from paddle_trainer.protocols import Optimizer, Tensor

_FEATURE = Phrase("offloading the optimizer's state")
_ACCUMULATORS = PrivateAttribute("_accumulators", _FEATURE)
_LOADED = PrivateAttribute("_accumulators_holder", _FEATURE)
_MASTER_WEIGHT_NAME = PrivateAttribute("_gen_master_weight_var_name", _FEATURE)
_SHARE_DATA = PrivateAttribute("_share_data_with", _FEATURE)
_SLICE = PrivateAttribute("_slice", _FEATURE)
_PLACE_GUARD = PrivateName("paddle.base.framework:_dygraph_place_guard", _FEATURE)

# The methods that each class of optimizer may have its own of.
MAKE_STATE = "_create_accumulators"
UPDATE_PARAMETER = "_append_optimize_op"

_OPTIMIZER = "paddle.optimizer:Optimizer"
ADD_ACCUMULATOR = EntryPoint(f"{_OPTIMIZER}._add_accumulator", feature=_FEATURE)
ADD_MASTER_WEIGHT = EntryPoint(f"{_OPTIMIZER}._create_master_weight", feature=_FEATURE)
SET_STATE = EntryPoint(f"{_OPTIMIZER}.set_state_dict", feature=_FEATURE)
# `step`, `minimize` and sharding's wrappers all end in the first. It clips, regularises, and calls the second.
APPLY_GRADIENTS = EntryPoint(f"{_OPTIMIZER}._apply_optimize", feature=_FEATURE)
UPDATE_PARAMETERS = EntryPoint(f"{_OPTIMIZER}._create_optimization_pass", feature=_FEATURE)
# These treat each gradient by itself, and return a copy of all of them.
COPY_GRADIENTS = EntryPoint(
    "paddle.nn:ClipGradByValue._dygraph_clip",
    "paddle.nn:ClipGradByNorm._dygraph_clip",
    f"{_OPTIMIZER}.append_regularization_ops",
    feature=_FEATURE,
)
# Tensor parallel keeps some master weights and moments equal between its ranks.
SYNCHRONISE_STATE = EntryPoint(
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer:"
    "HybridParallelOptimizer._insert_sync",
    feature=_FEATURE,
)
# `paddle.load` shows the first all that it has read, and then makes a tensor of each array with the second.
FILE_READ = EntryPoint("paddle.framework.io:_pack_loaded_dict", feature=_FEATURE)
LOAD_ARRAY = EntryPoint(
    "paddle.framework.io:_ndarray_to_tensor", "paddle.framework.io:_tuple_to_tensor", feature=_FEATURE
)
# It fills tensors that exist. PaddleFormers' default format goes through it.
LOAD_INTO = EntryPoint("paddle.distributed:load_state_dict", feature=_FEATURE, optional=True)
# PaddleNLP's `use_async_save` takes its snapshot with this, which copies nothing that is pinned already.
PIN = EntryPoint("paddle:Tensor.pin_memory", feature=_FEATURE)
# Upstream's loaders of checkpoints put tensors on the device with these.
EMPTY = EntryPoint("paddle:empty", feature=_FEATURE)
COPY_TO_PLACE = EntryPoint("paddle:Tensor._copy_to", feature=_FEATURE)

# Each of these updates every element by itself, in one kernel that has the optimizer's name. Paddle 2 lacks some.
_ELEMENTWISE = (
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "momentum",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
)
ELEMENTWISE_KERNELS = EntryPoint(*(f"paddle._C_ops:{name}_" for name in _ELEMENTWISE), feature=_FEATURE, optional=True)
MULTI_TENSOR_KERNELS = EntryPoint("paddle._C_ops:merged_adam_", "paddle._C_ops:merged_momentum_", feature=_FEATURE)

_STATE_NAMES = {
    *("_accumulators", "_add_accumulator", "_get_accumulator", "_get_accumulator_master"),
    *("_master_weights", "_create_master_weight"),
}
_MAKING = (MAKE_STATE, "_add_moments_pows", "_add_accumulator", "_create_master_weight")
_BOOKKEEPING = ("__init__", "state_dict", "set_state_dict", "_get_accumulator", "_get_accumulator_master")
_UPSTREAMS_OFFLOAD = ("offload_optim", "reload_optim")  # PaddleFormers' AdamW calls them in a parameter's update
_SEEING_ALL_GRADIENTS = (
    *("_apply_optimize", "_create_optimization_pass", "_finish_update"),
    *("append_regularization_ops", "_create_regularization_of_grad"),
)
_SAVED_NAME = re.compile(
    r"_(moment[12]?|velocity|mean_square|avg_squared_grad|prevs|fp32_master)_\d+$|^(master_weights|LR_Scheduler)$"
)


# Where it is


def master_weights(optimizer: Optimizer) -> dict[str, Tensor]:
    """Return them by their parameters' names. An optimizer with no mixed precision has none."""
    masters: dict[str, Tensor] = vars(optimizer).get("_master_weights", {})
    return masters


def loaded_state(optimizer: Optimizer) -> list[Tensor]:
    """List what `set_state_dict` has been given. The next update copies it into the state that it makes."""
    return list(tensors_in(_LOADED.of(optimizer)))


def made_state(optimizer: Optimizer) -> list[Tensor]:
    return list(tensors_in([_ACCUMULATORS.of(optimizer), master_weights(optimizer)]))


def accumulators_of(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    """List a parameter's moments and counters. They go by the name of its master weight, if it has one."""
    names = [owner.name for owner in tensors_in([parameter, master_weights(optimizer).get(parameter.name)])]
    return [table[name] for table in _ACCUMULATORS.of(optimizer).values() for name in names if name in table]


def state_of(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    return [*tensors_in(master_weights(optimizer).get(parameter.name)), *accumulators_of(optimizer, parameter)]


def can_move(tensor: Tensor) -> bool:
    """A counter stays where Paddle has put it, since a kernel may depend on that. So does a tensor on a mesh."""
    return math.prod(tensor.shape) > 1 and is_flat(tensor)


def is_flat(tensor: Any) -> bool:
    """Tell whether a tensor's elements lie in order in memory of its own, unlike a sparse gradient's."""
    return bool(storage_of(tensor) and tensor.is_contiguous())


def swap_memory(tensor: Tensor, other: Tensor) -> None:
    """Give a tensor the memory of another, wherever that lies. Whoever holds the tensor sees the change."""
    _SHARE_DATA.of(tensor.get_tensor())(other.get_tensor())


def elements_of(tensor: Tensor, elements: range) -> Tensor:
    """View a stretch of a contiguous tensor where it lies. `slice_view` would copy one on the host to the device."""
    flat = flat_view(tensor, math.prod(tensor.shape))
    view: Tensor = paddle.Tensor()
    _SHARE_DATA.of(view.get_tensor())(_SLICE.of(flat.get_tensor())(elements.start, elements.stop))
    return view


def set_master_weight(optimizer: Optimizer, parameter: Tensor, master: Tensor) -> None:
    master.name = _MASTER_WEIGHT_NAME.of(optimizer)(parameter)
    master_weights(optimizer)[parameter.name] = master


def tensors_made_on_host() -> Any:
    """Return a context in which new tensors lie on the host, and kernels run there."""
    return _PLACE_GUARD(paddle.CPUPlace())


def saved_state_in(content: object) -> Iterator[object]:
    """Yield each dict in a file's content that is an optimizer's `state_dict`."""
    if isinstance(content, dict) and any(_SAVED_NAME.search(str(key)) for key in content):
        yield content
    elif isinstance(content, dict):
        for value in content.values():
            yield from saved_state_in(value)
    elif isinstance(content, list):
        for value in content:
            yield from saved_state_in(value)


# The arguments of those calls


def accumulator_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    """Name the arguments of a call of `ADD_ACCUMULATOR`."""
    return dict(zip(("name", "param", "dtype", "fill_value", "shape", "type", "device"), args, strict=False)) | kwargs


def loading_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    """Name the arguments of a call of `LOAD_INTO`, and have it read its files into host memory if it can."""
    signature = inspect.signature(paddle.distributed.load_state_dict)
    arguments = dict(signature.bind(*args, **kwargs).arguments)
    if "offload" in signature.parameters:
        arguments["offload"] = True
    return arguments


def targets_in(state_dict: object) -> list[Tensor]:
    """List the tensors that `LOAD_INTO` will fill."""
    return list(tensors_in([getattr(leaf, "local_tensor", leaf) for leaf in leaves(state_dict)]))


def gradients_in(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """Find the pairs, or the group, among the arguments of `APPLY_GRADIENTS`."""
    return args[2] if args[2:] else kwargs["params_grads"]


def pairs_in(gradients: Any) -> list[tuple[Tensor, Tensor]]:
    """List the parameters that an update will change, each with its gradient. A group has them in a dict."""
    if isinstance(gradients, dict):
        gradients = gradients.get("params", [])
    return [(parameter, gradient) for parameter, gradient in gradients if gradient is not None]


def pair_in(gradient: Any) -> tuple[Tensor, Tensor]:
    """Return the parameter and the gradient that `UPDATE_PARAMETER` is called with."""
    parameter, gradient = gradient["params"] if isinstance(gradient, dict) else gradient
    return parameter, gradient


def with_pair(gradient: Any, pair: tuple[Tensor, Tensor]) -> object:
    if isinstance(gradient, dict):
        return gradient | {"params": pair}
    return pair


# Whose code touches it


def why_state_stays(optimizer: Optimizer) -> str | None:
    """Say why the state cannot leave the device, if it may be used outside the update of its own parameter."""
    kind = type(optimizer)
    if any(base.__name__ == "LBFGS" for base in kind.__mro__):
        return tr("each step uses all of its history")
    if vars(optimizer).get("_use_fusion_storage"):
        return tr("it is fused into one buffer")
    allowed = {UPDATE_PARAMETER, *_MAKING, *_BOOKKEEPING, *_UPSTREAMS_OFFLOAD}
    others = sorted(_methods_touching_state(kind) - allowed)
    if others:
        return tr("its method {method} uses it outside a parameter's update", method=others[0])
    return None


def is_elementwise(optimizer: Optimizer) -> bool:
    """Tell whether nothing but one of the `ELEMENTWISE_KERNELS` reads the state in an update."""
    kind = type(optimizer)
    paddles = next(base for base in kind.__mro__ if _is_paddles_own(base))
    return paddles.__name__.lower() in _ELEMENTWISE and UPDATE_PARAMETER not in _methods_touching_state(kind)


def makes_state_in_known_code(optimizer: Optimizer) -> bool:
    users = (base for base in type(optimizer).__mro__ if author_of(base) not in KNOWN_AUTHORS)
    return not any(name in vars(base) for base in users for name in _MAKING)


def treats_gradients_apart(optimizer: Optimizer, parameters: Iterable[Tensor]) -> bool:
    """Tell whether a gradient may be clipped and regularised as late as its own parameter's update."""
    added = (base for base in type(optimizer).__mro__ if not _is_paddles_own(base))
    if vars(optimizer).get("_use_multi_tensor") or any(vars(base).keys() & _SEEING_ALL_GRADIENTS for base in added):
        return False
    regularizers = [getattr(owner, "regularizer", None) for owner in parameters]
    regularizers.append(vars(optimizer).get("regularization"))
    known = (types.NoneType, paddle.regularizer.L1Decay, paddle.regularizer.L2Decay)
    return all(type(regularizer) in known for regularizer in regularizers)


def copying_clip(optimizer: Optimizer, gradients: object) -> object:
    """Return this update's clip if it is one of those in `COPY_GRADIENTS`, and no subclass."""
    clip = gradients.get("grad_clip") if isinstance(gradients, dict) else gradient_clip_of(optimizer)
    if type(clip) in (paddle.nn.ClipGradByValue, paddle.nn.ClipGradByNorm):
        return clip
    return None


def copies_gradients(optimizer: Optimizer, gradients: object) -> bool:
    """Tell whether Paddle alone would copy all gradients in an update. Momentum takes its decay out of that way."""
    return bool(copying_clip(optimizer, gradients) or vars(optimizer).get("regularization"))


def is_paddles(optimizer: object) -> bool:
    return isinstance(optimizer, paddle.optimizer.Optimizer) and _ACCUMULATORS.path in vars(optimizer)


def computes_on_device() -> bool:
    """False on a CPU, for a static graph, and while sharding's own offload makes its update on the host."""
    return bool(paddle.in_dynamic_mode()) and paddle.get_device() != "cpu"


def trains_on_device(optimizer: Optimizer) -> bool:
    parameters = list(filter(storage_of, parameters_of(optimizer)))  # sharding stage 3 empties them
    return computes_on_device() and not (parameters and all(map(is_on_host, parameters)))


def _is_paddles_own(kind: type) -> bool:
    return kind.__module__.startswith("paddle.optimizer.")


@functools.cache
def _methods_touching_state(kind: type) -> frozenset[str]:
    """Name those that classes outside `paddle.optimizer` add or override."""
    names = set()
    for base in kind.__mro__:
        if not _is_paddles_own(base):
            for name, method in vars(base).items():
                code = getattr(inspect.unwrap(method), "__code__", None)
                if code and not _STATE_NAMES.isdisjoint(_names_in(code)):
                    names.add(name)
    return frozenset(names)


def _names_in(code: types.CodeType) -> Iterator[object]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # for `getattr`
            yield constant
