"""Where a function comes from, and whether the user has put one of their own in the place of a library's."""

import functools
import inspect
import itertools
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterator, Mapping

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

LIBRARY = re.compile(r"(paddle|paddlenlp|paddleformers|paddle_trainer)\b")
_PLUMBING = re.compile(r"(builtins|abc|typing|collections|contextlib|functools|decorator|numpy)\b")
_ALWAYS_USED = (
    *("paddle", "paddle._C_ops", "paddle.tensor", "paddle.linalg"),
    *("paddle.nn", "paddle.nn.functional", "paddle.incubate.nn.functional"),
)


def home_of(function: object) -> str:
    """The module that holds its code. `functools.wraps` can fake `__module__`, but not this."""
    if isinstance(function, StaticFunction):
        return home_of(function.dygraph_function)
    if isinstance(function, functools.partial):
        return home_of(function.func)
    if isinstance(function, type):
        return function.__module__
    if inner := getattr(function, "__func__", None):
        return home_of(inner)
    home: str = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    is_decorator = _PLUMBING.match(home) or home.startswith(("paddle.base.", "paddle.utils.", "paddle_trainer."))
    return home_of(function.__wrapped__) if is_decorator and hasattr(function, "__wrapped__") else home


def is_library(code: object) -> bool:
    """Whether a function, or a layer's own forward, is Paddle's or upstream's."""
    return bool(LIBRARY.match(home_of(getattr(code, "forward", code))))


def is_foreign(value: object) -> bool:
    """Whether it is something to call, and comes from neither of them."""
    if not callable(value) or isinstance(value, paddle.nn.Layer):
        return False
    home = home_of(value)
    return not (LIBRARY.match(home) or _PLUMBING.match(home))


def replaced_function(kinds: tuple[type, ...]) -> str | None:
    """The name of one that these classes of layers could call, if there is any."""
    for namespace in _namespaces_of(kinds):
        for name in namespace.replaced():
            if not namespace.is_module or name in _names_used_by(kinds):
                return f"{namespace.name}.{name}"
    return None


class _Namespace:
    """A module, a class or a registry of a library, into which the user may have put a function."""

    def __init__(self, name: str, members: Mapping[str, object], *, is_module: bool) -> None:
        self.name = name
        self.members = members
        self.is_module = is_module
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
        if not self.is_module:
            return is_foreign(value.fget if isinstance(value, property) else value)
        return is_foreign(value) and not _has_imported_from(self.name, home_of(value))


@functools.cache
def _has_imported_from(module: str, home: str) -> bool:
    """Whether a library's module holds a function of `home` by its own doing. The user's code may be installed too."""
    package = home.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package != "unittest"
    return bool(re.search(rf"^\s*(from|import) {re.escape(package)}\b", _source_of(module), re.MULTILINE))


@functools.cache
def _namespace(owner: types.ModuleType | type) -> _Namespace:
    return _Namespace(owner.__name__, vars(owner), is_module=not isinstance(owner, type))


def _registries_in(modules: set[str]) -> list[_Namespace]:
    """PaddleFormers looks its attention up in `ALL_ATTENTION_FUNCTIONS` at each call, and lets users add their own."""
    members = (pair for module in modules for pair in list(vars(sys.modules[module]).items()))
    found = {name: value for name, value in members if name.endswith("_FUNCTIONS") and isinstance(value, Mapping)}
    return [_Namespace(name, registry, is_module=False) for name, registry in found.items()]


@functools.cache
def _namespaces_of(kinds: tuple[type, ...]) -> list[_Namespace]:
    """These classes and their modules, with the libraries' modules that those draw on and the layers that they name."""
    classes = {base for kind in kinds for base in kind.__mro__ if LIBRARY.match(base.__module__)}
    own = {base.__module__ for base in classes}
    registries = _registries_in(own)
    members = [value for name in own for value in list(vars(sys.modules[name]).values())]
    members += [function for registry in registries for function in registry.members.values()]
    used = {value.__name__ for value in members if type(value) is types.ModuleType}
    used |= {home_of(value) for value in members if type(value) is types.FunctionType}
    modules = [sys.modules[name] for name in (*own, *used, *_ALWAYS_USED) if _may_see_samples(name)]
    classes |= _layers_named_in([name for name in own if not name.startswith("paddle.")])
    return [*map(_namespace, dict.fromkeys([*modules, *classes, paddle.Tensor])), *registries]


def _layers_named_in(modules: list[str]) -> set[type]:
    """Upstream's code makes some in the middle of a pass, such as a loss. Paddle's own does not."""
    words = {word for module in modules for word in re.findall(r"\w+", _source_of(module))}
    scopes = [*(vars(sys.modules[module]) for module in modules), vars(paddle.nn)]
    named = (scope[word] for scope in scopes for word in words & scope.keys())
    return {each for each in named if type(each) is type and issubclass(each, paddle.nn.Layer)}


def _source_of(module: str) -> str:
    return "".join(linecache.getlines(getattr(sys.modules[module], "__file__", None) or ""))


def _may_see_samples(module: str) -> bool:
    return bool(LIBRARY.match(module)) and not module.startswith(("paddle.amp", "paddle.device"))


@functools.cache
def _names_used_by(kinds: tuple[type, ...]) -> set[str]:
    """By the libraries' code in those namespaces. A function that none of it names is not called."""
    members = (value for namespace in _namespaces_of(kinds) for value in list(namespace.members.values()))
    functions = (inspect.unwrap(each) for each in members if type(each) is types.FunctionType and is_library(each))
    return {name for function in functions for name in names_in(getattr(function, "__code__", None))}


def names_in(value: object) -> Iterator[str]:
    """Keywords are among a function's constants."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | types.CodeType):
        for each in value if isinstance(value, tuple) else (*value.co_names, *value.co_consts):
            yield from names_in(each)
