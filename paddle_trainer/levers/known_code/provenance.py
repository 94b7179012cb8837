"""Finds the user's code in a trainer and its layers. Only Paddle's and upstream's may run again or in parts."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_trainer.authorship import Author, author_of, is_known_module, module_of
from paddle_trainer.compat.layer_state import GRADIENT_HOOK, forward_hooks_of, has_sublayers, tree
from paddle_trainer.language import tr
from paddle_trainer.levers.known_code.families import mixing_among
from paddle_trainer.levers.known_code.replacements import is_known_code, is_users_callable, names_in, replaced_function
from paddle_trainer.objects import Walker, closure_of
from paddle_trainer.protocols import Call, PaddleLayer, Tensor, UpstreamTrainer

_PLAIN_TRAINERS = re.compile(r"paddle(nlp|formers)\.(trainer\.trainer(_seq2seq)?|.*\.sft_trainer)")
_KEEP_THE_GRAPH = {"retain_graph", "create_graph"}
_DISTRIBUTED = "paddle.distributed"


def unknown_code(trainer: UpstreamTrainer, step: str, model: PaddleLayer | None = None) -> str | None:
    """Say what keeps the trainer's method `step` from running again or in parts, if anything. It is handed `model`."""
    for method in ("compute_loss", step):
        if not is_plain(trainer, method):
            return tr("{trainer} has its own {method}", trainer=type(trainer).__name__, method=method)
    for method in _methods_run_by(type(trainer), step):
        if is_users_callable(getattr(trainer, method, None)):
            if method == "criterion":
                return tr("the criterion is your own code")
            return tr("{trainer} has its own {method}", trainer=type(trainer).__name__, method=method)
    return obstacle_among(layers_of(trainer, model), training=step == "training_step")


def is_plain(trainer: UpstreamTrainer, method: str) -> bool:
    """Tell whether a method is that of upstream's Trainer, and not an override, such as `DPOTrainer`'s."""
    return bool(_PLAIN_TRAINERS.fullmatch(module_of(getattr(trainer, method))))


@functools.cache
def _methods_run_by(trainer_class: type, step: str) -> list[str]:
    """List `step`, and all that upstream's versions of it call on the trainer."""

    def called_by(name: str) -> list[str]:
        called = []
        for base in trainer_class.__mro__:
            method = vars(base).get(name)
            if isinstance(method, types.FunctionType) and is_known_code(method):
                called += re.findall(r"self\.(\w+)\(", inspect.getsource(method))
        return called

    return list(Walker(identity=str).walk([step, "compute_loss", "criterion"], called_by))


def layers_of(trainer: UpstreamTrainer, other: PaddleLayer | None = None) -> list[PaddleLayer]:
    """List the layers of a trainer's model, its wrappers and its criterion, and of another model if one is given."""
    layers: dict[int, PaddleLayer] = {}
    for root in (trainer.model, trainer.model_wrapped, trainer.criterion, other):
        if isinstance(root, paddle.nn.Layer) and id(root) not in layers:
            layers |= {id(layer): layer for layer in tree(root)}
    return list(layers.values())


def obstacle_among(layers: list[PaddleLayer], *, training: bool) -> str | None:
    """Say what keeps these layers from running in parts, if anything."""
    return users_code_in(layers) or mixing_among(layers, training=training)


def users_code_in(layers: Iterable[PaddleLayer]) -> str | None:
    """Name the first piece of the user's code that running these layers could reach, if there is any."""
    classes: dict[type, None] = {}
    for layer in layers:
        name = type(layer).__name__
        if not is_known_module(type(layer).__module__):
            return tr("{name} is your own code", name=name)
        if any(map(_is_users_hook, forward_hooks_of(layer))):
            return tr("{name} has a forward hook", name=name)
        for attribute, value in vars(layer).items():
            if callable(value) and is_users_callable(value):  # few are callable, and this runs for each batch
                path = f"{name}.{attribute}"
                return tr("{name} is your own code", name=path)
        classes[type(layer)] = None
    replaced = replaced_function(tuple(classes))
    if replaced:
        return tr("{name} has been replaced", name=replaced)
    return None


def _is_users_hook(hook: object) -> bool:
    """Tell whether a hook counts as the user's. Most of Paddle's do, since they keep state, as spectral norm's does."""
    return author_of(hook) not in (Author.UPSTREAM, Author.OURS) and not module_of(hook).startswith(_DISTRIBUTED)


def on_users_gradient_hook(listener: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Inside, call `listener` whenever the user's code puts a gradient hook on a parameter."""

    def register(call: Call, tensor: Tensor, hook: object) -> object:
        if tensor.persistable and _is_users_hook(hook):
            listener()
        return call(tensor, hook)

    return GRADIENT_HOOK.subscribed(register, always=True)


def has_listener(trainer: UpstreamTrainer, *events: str) -> bool:
    """Tell whether a callback of the user's runs at one of these events."""
    callbacks = trainer.callback_handler.callbacks
    return any(is_users_callable(getattr(callback, event, None)) for callback in callbacks for event in events)


def may_keep_its_graph(trainer: UpstreamTrainer) -> bool:
    """Tell whether the user's code asks, somewhere in a training step, for a graph that outlives its backward pass."""
    layers = layers_of(trainer)
    members: list[Any] = [getattr(trainer, name, None) for name in _methods_run_by(type(trainer), "training_step")]
    for kind in {base for owner in (trainer, *layers) for base in type(owner).__mro__}:
        if not is_known_module(kind.__module__):
            members += vars(kind).values()
    for layer in layers:
        members += filter(callable, vars(layer).values())
    functions = Walker().walk(filter(_is_users_function, members), _users_functions_named_by)
    return any(names_in(function.__code__) & _KEEP_THE_GRAPH for function in functions)


def _is_users_function(value: Any) -> bool:
    return isinstance(getattr(value, "__code__", None), types.CodeType) and is_users_callable(value)


def _users_functions_named_by(function: Any) -> list[Any]:
    values = [function.__globals__.get(name) for name in names_in(function.__code__)]
    values += [value for _, value in closure_of(function)]
    return list(filter(_is_users_function, values))


def has_parts(trainer: UpstreamTrainer) -> bool:
    """Tell whether micro-batches would split anything: the whole step, or a backbone inside it."""
    if hasattr(trainer, "micro_batch_weight") or not unknown_code(trainer, "training_step"):
        return True
    layers = tree(trainer.model)
    if trainer.criterion is None and is_plain(trainer, "compute_loss"):
        del layers[0]  # the model itself computes the loss
    return any(is_backbone(layer) and not obstacle_among(tree(layer), training=True) for layer in layers)


def is_backbone(layer: PaddleLayer) -> bool:
    """Tell whether a layer of Paddle's or upstream's is worth splitting. A single layer has no activations inside."""
    module = type(layer).__module__
    if not is_known_module(module) or module.startswith(_DISTRIBUTED):
        return False
    can_be_called = type(layer).forward is not paddle.nn.Layer.forward
    return can_be_called and has_sublayers(layer)


def is_base_model(layer: PaddleLayer) -> bool:
    """Tell whether a layer is what upstream calls a base model: one without a head, such as `BertModel`."""
    return isinstance(layer, getattr(type(layer), "base_model_class", None) or ())
