"""The memory that stays from step to step. The optimizer's part is calculated, because a step would change weights."""

import copy
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import paddle

from paddle_trainer.capture.census import take_census
from paddle_trainer.capture.parameters import parameter_bytes
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.planning.errors import PlanningError, in_brief

_WRAPPED = ("_inner_opt", "inner_optimizer")


class Steady(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int
    other: int
    optimizer_scratch: int  # what the optimizer's step adds while it runs

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.other


def measure_steady(model: paddle.nn.Layer, optimizer: Any, alignment: int) -> Steady:
    """Call it after a pass, when exactly the parameters that train have a gradient."""
    return _steady(model, optimizer, with_gradients(model), alignment)


def calculate_steady(model: paddle.nn.Layer, optimizer: Any) -> Steady:
    """Without a pass. It takes every parameter that is not frozen to get a gradient."""
    trained = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    return _steady(model, optimizer, trained, 1)._replace(gradients=parameter_bytes(model, only_trainable=True))


def _steady(model: paddle.nn.Layer, optimizer: Any, trained: list[Any], alignment: int) -> Steady:
    recorder = get_recorder()
    census = take_census(model, optimizer, recorder.device)
    other = max((recorder.live_bytes() or 0) - sum(census), 0)
    inner = _innermost(optimizer)
    state = census.optimizer if has_stepped(optimizer) else state_bytes(inner, trained, alignment)
    return Steady(census.parameters, census.gradients, state, other, census.gradients * _gradient_copies(inner))


def has_stepped(optimizer: Any) -> bool:
    """If so, its state exists and can be measured."""
    return any(getattr(_innermost(optimizer), "_accumulators", {}).values())


def batches_held(loader_workers: int = 0) -> int:
    """The one in use, and those that Paddle's loader has read ahead. It does not count its workers' shared memory."""
    if not get_recorder().device.is_cpu:
        return 3
    return 0 if loader_workers else 6


def with_gradients(model: paddle.nn.Layer) -> list[paddle.Tensor]:
    return [parameter for parameter in model.parameters() if gradient_of(parameter) is not None]


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


def _innermost(optimizer: Any) -> Any:
    inner = next((vars(optimizer)[name] for name in _WRAPPED if name in vars(optimizer)), None)
    return optimizer if inner is None else _innermost(inner)


def state_bytes(optimizer: Any, parameters: list[Any], alignment: int = 1) -> int:
    """Lets a copy of the optimizer set up its state, and notes each request in place of granting it."""
    on_cpu = get_recorder().device.is_cpu
    sizes = []

    def note(name: str, param: Any, dtype: Any = None, fill_value: float = 0, shape: Any = None, **more: Any) -> None:
        if on_cpu or more.get("device") != "cpu":
            item_bytes = paddle.empty([0], dtype or param.dtype).element_size()
            sizes.append(math.ceil(math.prod(shape or param.shape) * item_bytes / alignment) * alignment)

    def note_master_weight(parameter: Any) -> Any:
        master = SimpleNamespace(name=f"{parameter.name}_master", shape=parameter.shape, dtype=paddle.float32)
        note("master", master)
        return master

    try:
        twin = copy.copy(optimizer)
        # It also notes which parameters it has seen, under names that differ between versions.
        vars(twin).update({name: copy.copy(kept) for name, kept in vars(twin).items() if isinstance(kept, set | dict)})
        twin._add_accumulator, twin._create_master_weight = note, note_master_weight
        twin._create_accumulators(paddle.static.default_main_program().global_block(), parameters)
    except Exception as error:
        name = type(optimizer).__name__
        raise PlanningError(f"Cannot tell how much state {name} keeps ({in_brief(error)}).") from error
    return sum(sizes)


def _gradient_copies(optimizer: Any) -> int:
    """Clipping makes new gradients or works in place, depending on its kind and on Paddle's version."""
    clip = getattr(optimizer, "_grad_clip", None)
    if not isinstance(clip, paddle.nn.ClipGradByGlobalNorm | paddle.nn.ClipGradByNorm | paddle.nn.ClipGradByValue):
        return 0
    gradient = paddle.full([2], 1e9)
    [(_, clipped)] = clip([(paddle.ones([2]), gradient)])
    return int(clipped is not gradient)
