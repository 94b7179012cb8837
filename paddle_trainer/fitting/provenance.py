"""Tells Paddle's and upstream's own code, which may run again or in parts, from the user's, which may do anything."""

import contextlib
import functools
import inspect
import itertools
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.tensors import tree
from paddle_trainer.fitting.families import mixing_among
from paddle_trainer.installation import is_users_module
from paddle_trainer.protocols import Call, Layer, Tensor, Trainer

_LIBRARY = re.compile(r"(paddle|paddlenlp|paddleformers|paddle_trainer)\b")
_PLUMBING = re.compile(r"(builtins|abc|typing|collections|contextlib|functools|decorator|numpy)\b")
# Paddle's own hooks, such as that of spectral norm, keep state.
_HARMLESS_HOOKS = re.compile(r"(paddle\.distributed|paddlenlp|paddleformers|paddle_trainer)\b")
_PLAIN_TRAINERS = re.compile(r"paddle(nlp|formers)\.(trainer\.trainer(_seq2seq)?|.*\.sft_trainer)")
_ALWAYS_USED = ("paddle", "paddle._C_ops", "paddle.nn", "paddle.nn.functional", "paddle.tensor")
_KEEP_THE_GRAPH = {"retain_graph", "create_graph"}


def _home(function: object) -> str:
    """The module that holds its code. `functools.wraps` can fake `__module__`, but not this."""
    if isinstance(function, StaticFunction):
        return _home(function.dygraph_function)
    if isinstance(function, functools.partial):
        return _home(function.func)
    if isinstance(function, type):
        return function.__module__
    if inner := getattr(function, "__func__", None):
        return _home(inner)
    home: str = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    is_decorator = _PLUMBING.match(home) or home.startswith(("paddle.base.", "paddle.utils.", "paddle_trainer."))
    return _home(function.__wrapped__) if is_decorator and hasattr(function, "__wrapped__") else home


def is_library(code: object) -> bool:
    """Whether a function, or a layer's own forward, is Paddle's or upstream's."""
    return bool(_LIBRARY.match(_home(getattr(code, "forward", code))))


def _is_foreign(value: object) -> bool:
    """Whether it is something to call, and comes from neither of them."""
    if not callable(value) or isinstance(value, paddle.nn.Layer):
        return False
    home = _home(value)
    return not (_LIBRARY.match(home) or _PLUMBING.match(home))


def is_base_model(layer: Layer) -> bool:
    """Upstream's name for a pretrained model without a head, such as `BertModel`."""
    return isinstance(layer, getattr(type(layer), "base_model_class", None) or ())


def users_code_in(layers: Iterable[Layer]) -> str | None:
    """Names the first piece of the user's code that running these layers could reach, if there is any."""
    kinds: dict[type, None] = {}
    for layer in layers:
        name = type(layer).__name__
        if not _LIBRARY.match(type(layer).__module__):
            return f"{name} is your own code"
        hooks = (*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values())
        if any(map(_is_users_hook, hooks)):
            return f"{name} has a forward hook"
        for attribute, value in vars(layer).items():
            if callable(value) and _is_foreign(value):
                return f"{name}.{attribute} is your own code"
        kinds[type(layer)] = None
    for namespace in _namespaces_of(tuple(kinds)):
        for name in namespace.replaced():
            if namespace.is_class or name in _names_used_by(tuple(kinds)):
                return f"{namespace.name}.{name} has been replaced"
    return None


def _is_users_hook(hook: object) -> bool:
    return not _HARMLESS_HOOKS.match(_home(hook))


class _Namespace:
    """A module or a class of a library, in which the user may have replaced a function."""

    def __init__(self, owner: types.ModuleType | type) -> None:
        self.name = owner.__name__
        self.is_class = isinstance(owner, type)
        self.members: Mapping[str, object] = vars(owner)
        self._harmless: list[object] = []  # by position. The user's are left out.

    def replaced(self) -> list[str]:
        """It runs for each batch, so the members that are the same as before are skipped without a Python loop."""
        values = list(self.members.values())
        is_new = map(operator.is_not, values, itertools.chain(self._harmless, itertools.repeat(None)))
        found = [index for index in itertools.compress(itertools.count(), is_new) if self._is_users(values[index])]
        for index in found:
            values[index] = None
        self._harmless = values
        return [list(self.members)[index] for index in found]

    def _is_users(self, value: object) -> bool:
        if self.is_class:
            return _is_foreign(value.fget if isinstance(value, property) else value)
        # A module also holds what it has imported from other packages.
        return _is_foreign(value) and (is_users_module(_home(value)) or _home(value) == "unittest.mock")


_namespace = functools.cache(_Namespace)


@functools.cache
def _namespaces_of(kinds: tuple[type, ...]) -> list[_Namespace]:
    """These classes and their modules, with the libraries' modules that those draw on and the layers that they name."""
    classes = {base for kind in kinds for base in kind.__mro__ if _LIBRARY.match(base.__module__)}
    own = {base.__module__ for base in classes}
    members = [value for name in own for value in list(vars(sys.modules[name]).values())]
    used = {value.__name__ for value in members if type(value) is types.ModuleType}
    used |= {_home(value) for value in members if type(value) is types.FunctionType}
    modules = [sys.modules[name] for name in (*own, *used, *_ALWAYS_USED) if _may_see_samples(name)]
    named = (*members, *vars(paddle.nn).values())
    classes |= {each for each in named if type(each) is type and issubclass(each, paddle.nn.Layer)}
    return [_namespace(owner) for owner in dict.fromkeys([*modules, *classes, paddle.Tensor])]


def _may_see_samples(module: str) -> bool:
    return bool(_LIBRARY.match(module)) and not module.startswith(("paddle.amp", "paddle.device"))


@functools.cache
def _names_used_by(kinds: tuple[type, ...]) -> set[str]:
    """By the libraries' code in those namespaces. A function that none of it names is not called."""
    members = (value for namespace in _namespaces_of(kinds) for value in list(namespace.members.values()))
    functions = (inspect.unwrap(each) for each in members if type(each) is types.FunctionType and is_library(each))
    return {name for function in functions for name in _names_in(getattr(function, "__code__", None))}


def hearing_of_gradient_hooks(heard: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Calls `heard` when the user's code puts one on a parameter."""

    def register(original: Call, tensor: Tensor, hook: object) -> object:
        if tensor.persistable and _is_users_hook(hook):
            heard()
        return original(tensor, hook)

    return intercepted(paddle.Tensor, "register_hook", register)


def is_plain(trainer: Trainer, method: str) -> bool:
    """Whether this method is that of upstream's Trainer, and not an override, such as `DPOTrainer`'s."""
    return bool(_PLAIN_TRAINERS.fullmatch(_home(getattr(trainer, method))))


@functools.cache
def _methods_run_by(kind: type, step: str) -> list[str]:
    """`step`, and all that upstream's versions of it call on the trainer."""
    names = [step, "compute_loss"]
    for name in names:
        for base in kind.__mro__:
            method = vars(base).get(name)
            if isinstance(method, types.FunctionType) and is_library(method):
                called = re.findall(r"self\.(\w+)\(", inspect.getsource(method))
                names += [each for each in dict.fromkeys(called) if each not in names]
    return names


def unknown_code(trainer: Trainer, step: str) -> str | None:
    """What keeps the trainer's method `step` from being run again or in parts, if anything."""
    for method in ("compute_loss", step):
        if not is_plain(trainer, method):
            return f"{type(trainer).__name__} has its own {method}"
    for method in _methods_run_by(type(trainer), step):
        if _is_foreign(getattr(trainer, method, None)):
            if method == "criterion":
                return "the criterion is your own code"
            return f"{type(trainer).__name__} has its own {method}"
    layers = layers_of(trainer)
    return users_code_in(layers) or mixing_among(layers, training=step == "training_step")


def has_listener(trainer: Trainer, *events: str) -> bool:
    """Whether a callback of the user's runs at one of these events."""
    callbacks = trainer.callback_handler.callbacks
    return any(_is_foreign(getattr(callback, event, None)) for callback in callbacks for event in events)


def may_keep_its_graph(trainer: Trainer) -> bool:
    """Whether the user's code asks, somewhere in a training step, for a graph that outlives its backward pass."""
    functions = [getattr(trainer, name, None) for name in _methods_run_by(type(trainer), "training_step")]
    kinds = {base for owner in (trainer, *layers_of(trainer)) for base in type(owner).__mro__}
    functions += [each for kind in kinds if not _LIBRARY.match(kind.__module__) for each in vars(kind).values()]
    functions += [each for layer in layers_of(trainer) for each in vars(layer).values() if callable(each)]
    seen = set()
    for function in functions:
        code = getattr(function, "__code__", None)
        if isinstance(code, types.CodeType) and code not in seen and _is_foreign(function):
            seen.add(code)
            names = set(_names_in(code))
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


def _names_in(value: object) -> Iterator[str]:
    """Keywords are among a function's constants."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | types.CodeType):
        for each in value if isinstance(value, tuple) else (*value.co_names, *value.co_consts):
            yield from _names_in(each)


def has_parts(trainer: Trainer) -> bool:
    """Whether micro-batches would split anything: the whole step, or a backbone inside it."""
    if hasattr(trainer, "micro_batch_weight") or not unknown_code(trainer, "training_step"):
        return True
    holds_the_loss = trainer.criterion is None and is_plain(trainer, "compute_loss")
    layers = tree(trainer.model)[holds_the_loss:]
    return any(is_backbone(layer) and not obstacle_in(layer, training=True) for layer in layers)


def is_backbone(layer: Layer) -> bool:
    """Whether it is a library's layer that is worth splitting. A single layer has no activations inside it."""
    home = type(layer).__module__
    can_be_called = type(layer).forward is not paddle.nn.Layer.forward
    return bool(layer._sub_layers and _LIBRARY.match(home) and can_be_called) and not home.startswith("paddle.distr")


def obstacle_in(layer: Layer, *, training: bool) -> str | None:
    """What keeps this layer from being run in parts, if anything."""
    layers = tree(layer)
    return users_code_in(layers) or mixing_among(layers, training=training)


def layers_of(trainer: Trainer) -> list[Layer]:
    roots = [root for root in (trainer.model, trainer.criterion) if isinstance(root, paddle.nn.Layer)]
    return [layer for root in roots for layer in tree(root)]
