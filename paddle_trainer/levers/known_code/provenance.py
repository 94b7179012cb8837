"""Tells Paddle's and upstream's own code, which may run again or in parts, from the user's, which may do anything."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.tensors import tree
from paddle_trainer.levers.known_code.families import mixing_among
from paddle_trainer.levers.known_code.origins import (
    LIBRARY,
    home_of,
    is_foreign,
    is_library,
    names_in,
    replaced_function,
)
from paddle_trainer.protocols import Call, Layer, Tensor, Trainer

# Paddle's own hooks, such as that of spectral norm, keep state.
_HARMLESS_HOOKS = re.compile(r"(paddle\.distributed|paddlenlp|paddleformers|paddle_trainer)\b")
_PLAIN_TRAINERS = re.compile(r"paddle(nlp|formers)\.(trainer\.trainer(_seq2seq)?|.*\.sft_trainer)")
_KEEP_THE_GRAPH = {"retain_graph", "create_graph"}


def is_base_model(layer: Layer) -> bool:
    """Upstream's name for a pretrained model without a head, such as `BertModel`."""
    return isinstance(layer, getattr(type(layer), "base_model_class", None) or ())


def users_code_in(layers: Iterable[Layer]) -> str | None:
    """Names the first piece of the user's code that running these layers could reach, if there is any."""
    kinds: dict[type, None] = {}
    for layer in layers:
        name = type(layer).__name__
        if not LIBRARY.match(type(layer).__module__):
            return f"{name} is your own code"
        hooks = (*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values())
        if any(map(_is_users_hook, hooks)):
            return f"{name} has a forward hook"
        for attribute, value in vars(layer).items():
            if callable(value) and is_foreign(value):
                return f"{name}.{attribute} is your own code"
        kinds[type(layer)] = None
    replaced = replaced_function(tuple(kinds))
    return f"{replaced} has been replaced" if replaced else None


def _is_users_hook(hook: object) -> bool:
    return not _HARMLESS_HOOKS.match(home_of(hook))


def hearing_of_gradient_hooks(heard: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Calls `heard` when the user's code puts one on a parameter."""

    def register(original: Call, tensor: Tensor, hook: object) -> object:
        if tensor.persistable and _is_users_hook(hook):
            heard()
        return original(tensor, hook)

    return intercepted(paddle.Tensor, "register_hook", register)


def is_plain(trainer: Trainer, method: str) -> bool:
    """Whether this method is that of upstream's Trainer, and not an override, such as `DPOTrainer`'s."""
    return bool(_PLAIN_TRAINERS.fullmatch(home_of(getattr(trainer, method))))


@functools.cache
def _methods_run_by(kind: type, step: str) -> list[str]:
    """`step`, and all that upstream's versions of it call on the trainer."""
    names = [step, "compute_loss", "criterion"]
    for name in names:
        for base in kind.__mro__:
            method = vars(base).get(name)
            if isinstance(method, types.FunctionType) and is_library(method):
                called = re.findall(r"self\.(\w+)\(", inspect.getsource(method))
                names += [each for each in dict.fromkeys(called) if each not in names]
    return names


def unknown_code(trainer: Trainer, step: str, model: Layer | None = None) -> str | None:
    """What keeps the trainer's method `step` from being run again or in parts, if anything. It is handed `model`."""
    for method in ("compute_loss", step):
        if not is_plain(trainer, method):
            return f"{type(trainer).__name__} has its own {method}"
    for method in _methods_run_by(type(trainer), step):
        if is_foreign(getattr(trainer, method, None)):
            if method == "criterion":
                return "the criterion is your own code"
            return f"{type(trainer).__name__} has its own {method}"
    return obstacle_among(layers_of(trainer, model), training=step == "training_step")


def has_listener(trainer: Trainer, *events: str) -> bool:
    """Whether a callback of the user's runs at one of these events."""
    callbacks = trainer.callback_handler.callbacks
    return any(is_foreign(getattr(callback, event, None)) for callback in callbacks for event in events)


def may_keep_its_graph(trainer: Trainer) -> bool:
    """Whether the user's code asks, somewhere in a training step, for a graph that outlives its backward pass."""
    functions = [getattr(trainer, name, None) for name in _methods_run_by(type(trainer), "training_step")]
    kinds = {base for owner in (trainer, *layers_of(trainer)) for base in type(owner).__mro__}
    functions += [each for kind in kinds if not LIBRARY.match(kind.__module__) for each in vars(kind).values()]
    functions += [each for layer in layers_of(trainer) for each in vars(layer).values() if callable(each)]
    seen = set()
    for function in functions:
        code = getattr(function, "__code__", None)
        if isinstance(code, types.CodeType) and code not in seen and is_foreign(function):
            seen.add(code)
            names = set(names_in(code))
            if names & _KEEP_THE_GRAPH:
                return True
            functions += _values_named_by(function, names)
    return False


def _values_named_by(function: Any, names: set[str]) -> list[object]:
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return values


def has_parts(trainer: Trainer) -> bool:
    """Whether micro-batches would split anything: the whole step, or a backbone inside it."""
    if hasattr(trainer, "micro_batch_weight") or not unknown_code(trainer, "training_step"):
        return True
    holds_the_loss = trainer.criterion is None and is_plain(trainer, "compute_loss")
    layers = tree(trainer.model)[holds_the_loss:]
    return any(is_backbone(layer) and not obstacle_among(tree(layer), training=True) for layer in layers)


def is_backbone(layer: Layer) -> bool:
    """Whether it is a library's layer that is worth splitting. A single layer has no activations inside it."""
    home = type(layer).__module__
    can_be_called = type(layer).forward is not paddle.nn.Layer.forward
    return bool(layer._sub_layers and LIBRARY.match(home) and can_be_called) and not home.startswith("paddle.distr")


def obstacle_among(layers: list[Layer], *, training: bool) -> str | None:
    """What keeps these layers from being run in parts, if anything."""
    return users_code_in(layers) or mixing_among(layers, training=training)


def layers_of(trainer: Trainer, other: Layer | None = None) -> list[Layer]:
    """Of its model, whatever is wrapped around that, its criterion, and another model if one is given."""
    layers: dict[int, Layer] = {}
    for root in (trainer.model, trainer.model_wrapped, trainer.criterion, other):
        if isinstance(root, paddle.nn.Layer) and id(root) not in layers:
            layers |= {id(layer): layer for layer in tree(root)}
    return list(layers.values())
