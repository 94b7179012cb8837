"""Takes probes through a trainer's own code, set up as `train()` will set it up, and leaves no mark."""

import contextlib
import copy
import gc
import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import paddle

from paddle_trainer.compat.autograd import SavedGradients, is_trained, parameter_alias
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.parallel import drop_gradient_shards
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.random_state import preserved_paddle_random_state, preserved_random_state
from paddle_trainer.fitting.exchange import without_synchronising
from paddle_trainer.fitting.train_step import clear_gradients
from paddle_trainer.layout import Layout
from paddle_trainer.levers.device_errors import followed_by
from paddle_trainer.levers.replay.snapshots import writes_undone
from paddle_trainer.nesting import copied
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.copies import on_a_copy
from paddle_trainer.planning.lockstep import Lockstep
from paddle_trainer.planning.steady import has_stepped, innermost
from paddle_trainer.protocols import Batch, Call, Layer, Optimizer, Tensor, Trainer

_HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
# To recompute, PaddleNLP's layers have a flag. PaddleFormers' models read their configuration.
_LAYER_FLAG = "enable_recompute"
_CONFIGURED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@contextlib.contextmanager
def before_first_batch(trainer: Trainer) -> Iterator[None]:
    """For probes inside `train`, of code that keeps no state. Nothing has a gradient yet."""
    is_sharded = Layout.of_trainer(trainer).sharding_stage > 0  # its gradients lie in buffers that must stay
    with (
        preserved_paddle_random_state(),
        _gradients_kept([] if is_sharded else trainer.model.parameters()),
        followed_by(partial(clear_gradients, trainer) if is_sharded else _nothing),
        without_synchronising(trainer.model_wrapped),
    ):
        yield


@contextlib.contextmanager
def rehearsal(trainer: Trainer) -> Iterator[None]:
    """Inside, the trainer is a copy, with an optimizer that does not step and no callbacks."""
    # The user's code may reach any model of the program.
    parameters = [each for each in gc.get_objects() if issubclass(type(each), paddle.Tensor) and each.persistable]
    with (
        preserved_random_state(),
        on_a_copy(trainer) as tensors,
        writes_undone([*parameters, *tensors]),
        _gradients_kept(list(filter(is_trained, [*parameters, *tensors]))),
    ):
        for name in ("args", "callback_handler", "control", "lr_scheduler"):
            setattr(trainer, name, copy.copy(getattr(trainer, name)))
        trainer.callback_handler.callbacks, trainer.state = [], copy.deepcopy(trainer.state)
        if trainer.optimizer is None:
            trainer.create_optimizer_and_scheduler(num_training_steps=max(trainer.args.max_steps, 1))
        trainer.optimizer = _never_stepping(trainer.optimizer)
        yield


def _never_stepping(optimizer: Optimizer) -> Optimizer:
    """An overridden `training_step` may step the optimizer itself."""
    made = object.__new__(type(optimizer))  # `copy` recurses for ever in the wrappers that forward attributes
    vars(made).update(vars(optimizer), step=_nothing)
    return made


@contextlib.contextmanager
def _gradients_kept(parameters: list[Tensor]) -> Iterator[None]:
    saved, had_gradients_on = SavedGradients(parameters), paddle.is_grad_enabled()
    paddle.set_grad_enabled(True)
    with followed_by(saved.restore):
        try:
            yield
        finally:
            paddle.set_grad_enabled(had_gradients_on)  # a failed backward can leave it off


class ProbeStep:
    """A pipeline and `EmbeddingTrainer` keep batches, and run them at the end of an accumulation. So a probe is given
    to the trainer as often as it takes for backward to run.
    """

    def __init__(self, trainer: Trainer, lockstep: Lockstep) -> None:
        self.batches = 1  # that the trainer holds at once
        self._trainer, self.model, self._lockstep = trainer, trainer.model_wrapped, lockstep
        self._layout = Layout.of_trainer(trainer)
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._counts_steps = "step_control" in inspect.signature(trainer.training_step).parameters
        self._has_run_backward = False

    def __call__(self, batch: Batch) -> None:
        with self._lockstep.one_pass(), BACKWARD.subscribed(self._backward, outermost=True):
            if self._layout.pipeline_degree > 1:
                self._run_pipeline(batch)
            else:
                self._run_until_backward(batch)
        if self._layout.sharding_stage == 3 and self._accumulation == 1:
            drop_gradient_shards(self.model)

    def _run_until_backward(self, batch: Batch) -> None:
        self._has_run_backward = False
        for number in range(self._accumulation):
            self._step(batch, number)
            if self._has_run_backward:
                self.batches = number + 1
                return
        raise PlanningError("No forecast: this trainer's training_step ran no backward pass, so it made no gradient.")

    def _run_pipeline(self, batch: Batch) -> None:
        vars(self._trainer)["_pp_data_buffer"], self.batches = [], self._accumulation
        self._forget_shapes()
        try:
            for number in range(self._accumulation):
                self._step(batch, number)
        finally:
            self._forget_shapes()

    def _step(self, batch: Batch, number: int) -> None:
        control = {"step_control": number} if self._counts_steps else {}
        self._trainer.training_step(self.model, copied(batch), **control)

    def _backward(self, call: Call, *args: object, **kwargs: object) -> object:
        self._has_run_backward = True
        return call(*args, **kwargs)

    def _forget_shapes(self) -> None:
        """Stages tell each other the shape of their first message only. A reference model is a pipeline too."""
        for held in vars(self._trainer).values():
            if isinstance(held, paddle.nn.Layer) and "_p2p_helper" in vars(held):
                held._p2p_helper.clear_meta_cache()


@contextlib.contextmanager
def wrapped_for_training(trainer: Trainer, lockstep: Lockstep) -> Iterator[list[Tensor]]:
    """Sets `model_wrapped` with upstream's own code. Use it inside a rehearsal, which gives back the optimizer.

    The wrappers for sharding, pipelines and master gradients change what a pass allocates, and cannot be taken off a
    parameter again. So they get stand-ins, which share the weights' memory. It yields those that they replace.
    """
    layout, model = Layout.of_trainer(trainer), trainer.model
    with contextlib.ExitStack() as stack:
        originals = []
        if _is_wrapped(trainer):
            if layout.sharding_stage >= 2:  # a probe's gradients would be summed into the real shards
                raise PlanningError(f"Under sharding stage{layout.sharding_stage}, plan before the first train().")
        elif layout.world_size > 1 or layout.precision != "float32":
            originals = model.parameters()
            stand_ins = stack.enter_context(_stand_ins(model))
            trainer.optimizer = _optimizer_of(stand_ins, trainer.optimizer)
            trainer.model_wrapped = _wrap(trainer, lockstep)
            stack.callback(setattr, trainer, "model_wrapped", model)
        if isinstance(trainer.model_wrapped, paddle.DataParallel):  # its exchange is calculated
            stack.enter_context(trainer.model_wrapped.no_sync())
        yield originals


def _is_wrapped(trainer: Trainer) -> bool:
    has_master_gradients = any(hasattr(parameter, "main_grad") for parameter in trainer.model.parameters())
    return trainer.model_wrapped is not trainer.model or has_master_gradients or has_stepped(trainer.optimizer)


def _wrap(trainer: Trainer, lockstep: Lockstep) -> Layer:
    with (
        lockstep.without_broadcasts(),
        intercepted(paddle.distributed.parallel, "sync_params_buffers", _nothing),  # it copies all weights
        intercepted(paddle.DataParallel, "init_reducer", _nothing),  # it communicates where no lockstep sees it
    ):
        model = trainer._wrap_model(trainer.model)
    if flow := vars(model).get("_task_flow"):  # all of stage 3's models share these, by the parameters' names
        flow.full_param, flow.full_grad, flow.use_calc = {}, {}, {}
    vars(trainer.optimizer)["step"] = _nothing
    return model


@contextlib.contextmanager
def _stand_ins(model: Layer) -> Iterator[dict[int, Tensor]]:
    """By the original's id. The layers get new tables of parameters and of hooks, and then their own back."""
    stand_ins = {id(parameter): parameter_alias(parameter) for parameter in model.parameters()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(_hooks_dropped_after(stand_ins.values()))
        for layer in model.sublayers(include_self=True):
            stack.callback(vars(layer).update, {name: vars(layer)[name] for name in ("_parameters", *_HOOKS)})
            vars(layer).update({name: _replaced(vars(layer)[name], stand_ins) for name in ("_parameters", *_HOOKS)})
        yield stand_ins


@contextlib.contextmanager
def _hooks_dropped_after(stand_ins: Iterable[Tensor]) -> Iterator[None]:
    """A gradient's hook refers back to its wrapper from C++, where the garbage collector cannot see the cycle."""
    ours = set(map(id, stand_ins))
    hooks: list[Call] = []

    def register(call: Call, tensor: Tensor, hook: Call) -> object:
        if id(tensor) not in ours:
            return call(tensor, hook)
        hooks.append(hook)
        return call(tensor, partial(_call_listed, hooks, len(hooks) - 1))

    with (
        intercepted(paddle.Tensor, "_register_grad_hook", register),
        intercepted(paddle.Tensor, "_register_backward_hook", register),
    ):
        try:
            yield
        finally:
            hooks.clear()


def _call_listed(hooks: list[Call], number: int, *gradient: Tensor) -> object:
    return hooks[number](*gradient)


def _optimizer_of(stand_ins: dict[int, Tensor], optimizer: Optimizer) -> Optimizer:
    """A copy for the wrappers to change. It cannot update a weight."""
    original = innermost(optimizer)
    made = object.__new__(type(original))
    vars(made).update(_replaced(vars(original), stand_ins), step=_nothing, _apply_optimize=_nothing)
    return made


def _replaced(value: Any, stand_ins: dict[int, Tensor]) -> Any:
    if isinstance(value, list):
        return [_replaced(item, stand_ins) for item in value]
    if isinstance(value, dict):
        made = copy.copy(value)
        made.update({key: _replaced(item, stand_ins) for key, item in value.items()})
        return made
    return copy.copy(value) if isinstance(value, set) else stand_ins.get(id(value), value)


def _nothing(*_: object, **__: object) -> None:
    pass


def _switches(model: Layer) -> Iterator[tuple[object, str, object]]:
    """Of upstream's own recompute: each one's owner, its name, and the value that turns it on."""
    for layer in model.sublayers(include_self=True):
        if _LAYER_FLAG in vars(layer):
            yield layer, _LAYER_FLAG, True
        config = vars(layer).get("config")
        if all(hasattr(config, name) for name in _CONFIGURED):
            yield from ((config, name, value) for name, value in _CONFIGURED.items())


def has_recompute(model: Layer) -> bool:
    return any(_switches(model))


def uses_recompute(model: Layer) -> bool:
    deciding = (_LAYER_FLAG, "recompute_granularity")
    return any(getattr(owner, name) for owner, name, _ in _switches(model) if name in deciding)


@contextlib.contextmanager
def recompute_set(model: Layer, on: bool) -> Iterator[None]:
    switches = [(owner, name, value, getattr(owner, name)) for owner, name, value in _switches(model)]
    for owner, name, value, _ in switches:
        setattr(owner, name, value if on else None)
    try:
        yield
    finally:
        for owner, name, _, before in switches:
            setattr(owner, name, before)
