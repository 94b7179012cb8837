"""Finds the functions that the user has put in the place of Paddle's or upstream's."""

import functools
import inspect
import itertools
import linecache
import operator
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_trainer.authorship import Author, author_of_module, is_known_module, may_be_users, module_of
from paddle_trainer.compat.layer_state import NATIVE_OPERATORS
from paddle_trainer.objects import Walker, referents_of

_ALWAYS_USED = (
    *("paddle", "paddle.tensor", "paddle.linalg"),
    *("paddle.nn", "paddle.nn.functional", "paddle.incubate.nn.functional"),
)
_SEE_NO_SAMPLES = ("paddle.amp", "paddle.device")


def is_known_code(code: object) -> bool:
    """Tell whether a function, a class, or a layer's own forward is Paddle's or upstream's."""
    return is_known_module(module_of(getattr(code, "forward", code)))


def is_users_callable(value: object) -> bool:
    """Tell whether a value is a callable of the user's. A layer is judged with the other layers, and not here."""
    return callable(value) and not isinstance(value, paddle.nn.Layer) and may_be_users(value)


def replaced_function(layer_classes: tuple[type, ...]) -> str | None:
    """Name a function that these layers could call and that the user has replaced, if there is one."""
    for namespace in _namespaces_of(layer_classes):
        for name in namespace.users_members():
            if not namespace.is_module or name in _names_used_by(layer_classes):
                return f"{namespace.name}.{name}"
    return None


def names_in(code: object) -> set[str]:
    """Collect the names and strings in compiled code. The keywords of its calls are among them."""
    return {value for value in Walker().walk([code], _parts_of_code) if isinstance(value, str)}


def _parts_of_code(value: object) -> list[Any]:
    if isinstance(value, types.CodeType):
        return [*value.co_names, *referents_of(value)]
    if isinstance(value, tuple):
        return list(value)
    return []


class _Namespace:
    """A module, a class or a registry of Paddle's or upstream's, into which the user may have put a function."""

    def __init__(self, name: str, members: Mapping[str, object], *, is_module: bool) -> None:
        self.name = name
        self.members = members
        self.is_module = is_module
        self._cleared: list[object] = []  # the members at the last check, with None for the user's

    def users_members(self) -> list[str]:
        """Name the members that are the user's code."""
        values = list(self.members.values())
        # This runs for each batch, so the members that are the same as before are skipped without a Python loop.
        has_changed = map(operator.is_not, values, itertools.chain(self._cleared, itertools.repeat(None)))
        found = []
        for index in list(itertools.compress(itertools.count(), has_changed)):
            if self._is_users(values[index]):
                found.append(list(self.members)[index])
                values[index] = None
        self._cleared = values
        return found

    def _is_users(self, value: object) -> bool:
        if self.is_module:
            return is_users_callable(value) and not _imports_by_itself(self.name, module_of(value))
        if isinstance(value, property):
            return is_users_callable(value.fget)
        return is_users_callable(value)


@functools.cache
def _imports_by_itself(module: str, other: str) -> bool:
    """Tell whether a module holds functions of the `other` by its own doing. The user's code may be installed too."""
    package = other.partition(".")[0]
    if package in sys.stdlib_module_names and author_of_module(other) is Author.PYTHON:
        return package != "unittest"  # whose mocks are patches
    return bool(re.search(rf"^\s*(from|import) {re.escape(package)}\b", _source_of(module), re.MULTILINE))


@functools.cache
def _namespace(owner: types.ModuleType | type) -> _Namespace:
    return _Namespace(owner.__name__, vars(owner), is_module=not isinstance(owner, type))


@functools.cache
def _namespaces_of(layer_classes: tuple[type, ...]) -> list[_Namespace]:
    """List these classes and their modules, with the modules that those draw on and the layers that they name."""
    classes = {base for kind in layer_classes for base in kind.__mro__ if is_known_module(base.__module__)}
    homes = {base.__module__ for base in classes}
    registries = _registries_in(homes)
    members = [value for home in homes for value in list(vars(sys.modules[home]).values())]
    members += [function for registry in registries for function in registry.members.values()]
    used = {value.__name__ for value in members if type(value) is types.ModuleType}
    used |= {module_of(value) for value in members if type(value) is types.FunctionType}
    modules = [sys.modules[name] for name in (*homes, *used, *_ALWAYS_USED) if _may_see_samples(name)]
    classes |= _layers_named_in([home for home in homes if author_of_module(home) is not Author.PADDLE])
    owners = dict.fromkeys([*modules, NATIVE_OPERATORS.value, *classes, paddle.Tensor])
    return [*map(_namespace, owners), *registries]


def _may_see_samples(module: str) -> bool:
    return is_known_module(module) and not module.startswith(_SEE_NO_SAMPLES)


def _registries_in(modules: set[str]) -> list[_Namespace]:
    """Find the tables, such as PaddleFormers' `ALL_ATTENTION_FUNCTIONS`, to which users may add their own functions."""
    registries = {}
    for module in modules:
        for name, value in list(vars(sys.modules[module]).items()):
            if name.endswith("_FUNCTIONS") and isinstance(value, Mapping):
                registries[name] = _Namespace(name, value, is_module=False)
    return list(registries.values())


def _layers_named_in(modules: list[str]) -> set[type]:
    """Find the layers that upstream's modules could make in the middle of a pass, such as a loss. Paddle makes none."""
    words = {word for module in modules for word in re.findall(r"\w+", _source_of(module))}
    scopes = [*(vars(sys.modules[module]) for module in modules), vars(paddle.nn)]
    named = [scope[word] for scope in scopes for word in words & scope.keys()]
    return {value for value in named if type(value) is type and issubclass(value, paddle.nn.Layer)}


def _source_of(module: str) -> str:
    return "".join(linecache.getlines(getattr(sys.modules[module], "__file__", None) or ""))


@functools.cache
def _names_used_by(layer_classes: tuple[type, ...]) -> set[str]:
    """Collect the names in the known code that these layers could reach. Only those functions can be called."""
    names: set[str] = set()
    for namespace in _namespaces_of(layer_classes):
        for member in list(namespace.members.values()):
            if type(member) is types.FunctionType and is_known_code(member):
                names |= names_in(getattr(inspect.unwrap(member), "__code__", None))
    return names
