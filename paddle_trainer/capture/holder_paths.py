"""Names the program's objects as their user knows them: `LossHistory.values`, `train.py:CACHE`.

A path starts at a variable, or at the nearest class or function that the user would recognise.
"""

import enum
import functools
import gc
import itertools
import socketserver
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.authorship import PLUMBING_AUTHORS, Author, author_of_file, author_of_module
from paddle_trainer.capture.variables import Scope
from paddle_trainer.compat.layer_state import LAYER_ATTRIBUTE_TABLES, LAYER_PARAMETER_TABLE
from paddle_trainer.installation import TRAINER_MODULES
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import (
    attributes_in_all_threads,
    attributes_of,
    class_attribute,
    class_name,
    closure_of,
    container_base,
    defaults_of,
    items_of,
    length_of,
)
from paddle_trainer.trace.frames import is_plumbing

ANY_ITEM = "[*]"
CACHED_FUNCTION = type(functools.cache(int))
SHORTEST_TEXT = 4096  # that is worth naming

_MOST_ITEMS = 128  # that are followed in one container
_MOST_SUBLAYERS = 1024  # that are followed in one layer
_MOST_NAMED_KEYS = 16  # a larger dict's keys are more likely data
# By identity, since a metaclass may define how classes compare.
_HOLD_NOTHING = set(map(id, (int, float, bool, type(None), types.BuiltinFunctionType, types.ModuleType, property)))
_WRAP_A_FUNCTION = (types.MethodType, functools.partial, staticmethod, classmethod)
_MAY_GROW = (list, dict, deque, set, CACHED_FUNCTION)
_PADDLES_LOOPS = ("_worker_loop", "fit", "evaluate", "predict")
_PROGRAMS_PARTS = ("dataset", "collate_fn", "callbacks")  # as those loops name them
_OUR_NAMES_FOR_A_TRAINER = ("trainer", "_trainer")


class NamedObject(NamedTuple):
    path: str
    value: Any
    weight: float = 1  # how many like it it stands for, if it was reached through a sample of a container


def may_have_programs_objects(code: types.CodeType) -> bool:
    return not is_plumbing(code.co_filename) or code.co_name in _PADDLES_LOOPS or "self" in code.co_varnames[:1]


def is_out_of_reach(scope: Scope) -> bool:
    """Tell whether a function of the user's has variables that could not be read."""
    return scope.variables is None and author_of_file(scope.code.co_filename) is Author.USER


def programs_variables(scopes: Iterable[Scope]) -> list[NamedObject]:
    """List the globals of the user's modules, and the variables of these scopes."""
    of_modules = (NamedObject(f"{home}:{name}", value) for home, name, value in _globals_of_modules(of_user=True))
    return list(filter(_may_hold_memory, itertools.chain(of_modules, *map(_variables_of, scopes))))


def libraries_containers() -> list[NamedObject]:
    """List the globals of all other modules that are containers or caches, and so may grow."""
    found = []
    for home, name, value in _globals_of_modules(of_user=False):
        is_of_running_threads = home == "threading.py"  # they lead to all that the program has
        if issubclass(type(value), _MAY_GROW) and not is_of_running_threads:
            found.append(NamedObject(f"{home}:{name}", value))
    return list(filter(_may_hold_memory, found))


def named_children(parent: NamedObject) -> list[NamedObject]:
    """List what an object holds, as far as that may hold memory. Of a long container it lists a sample."""
    children = list(filter(_may_hold_memory, _children(parent.path, parent.value)))
    if parent.weight == 1:
        return children
    return [NamedObject(path, value, weight * parent.weight) for path, value, weight in children]


def _may_hold_memory(named: NamedObject) -> bool:
    value = named.value
    kind = type(value)
    if kind is str:
        return len(value) >= SHORTEST_TEXT
    if kind is types.FunctionType:
        return bool(value.__closure__ or value.__defaults__ or vars(value))
    if kind is list or kind is dict or kind is deque:  # a later survey must know that it was empty
        return True
    if kind is OrderedDict or kind is container_base(value):  # each layer has a dozen empty ones
        return length_of(value) > 0
    return id(kind) not in _HOLD_NOTHING


def _script_of(main_globals: dict[str, object]) -> str:
    """Python deletes a script's `__file__` before the exit handlers run, and a holder must keep its name."""
    loader = main_globals.get("__loader__")
    if type(loader) is SourceFileLoader:
        return loader.path
    return "__main__"


def _globals_of_modules(*, of_user: bool) -> Iterator[tuple[str, str, Any]]:
    """Yield each global's file, name and value. The libraries have hundreds of thousands."""
    for module in list(sys.modules.values()):
        if type(module) is not types.ModuleType:
            continue
        variables = vars(module)
        module_name = str(variables.get("__name__"))
        author = author_of_module(module_name)
        has_source = module_name == "__main__" or variables.get("__file__")
        if not has_source or author is Author.OURS or (author is Author.USER) != of_user:
            continue
        file = Path(str(variables.get("__file__") or _script_of(variables)))
        home = file.name
        if file.stem == "__init__":
            home = f"{file.parent.name}/{file.name}"
        for name, value in variables.copy().items():
            if not str(name).startswith("__"):
                yield home, name, value


def _variables_of(scope: Scope) -> Iterator[NamedObject]:
    code, variables = scope.code, scope.variables or {}
    if not is_plumbing(code.co_filename):
        home = Path(code.co_filename).name
        if code.co_name != "<module>":
            home += f":{code.co_name}"
        for name, value in variables.items():
            if not name.startswith("__"):
                yield NamedObject(f"{home}:{name}", value)
    else:
        for name, value in variables.items():
            if name in _PROGRAMS_PARTS or (name == "self" and _leads_to_the_program(value)):
                yield NamedObject(name, value)
            elif name == "self" and issubclass(type(value), socketserver.BaseServer):
                yield NamedObject(class_name(value), value)


def _leads_to_the_program(value: object) -> bool:
    """Tell whether an object may hold the program's trainer, or is Paddle's high-level `Model`."""
    return _author_of_class(type(value)) is Author.OURS or class_name(value) == "Model"


def _author_of_class(kind: type) -> Author:
    return author_of_module(str(class_attribute(kind, "__module__")))


def _children(path: str, value: Any) -> Iterator[NamedObject]:
    kind = type(value)
    base = container_base(value)
    if base is not None:
        yield from _items(path, value)
        if kind is not base:
            yield from _attributes(path, value)
    elif kind is types.FunctionType:
        yield from _held_by_function(value)
    elif kind is CACHED_FUNCTION:
        yield NamedObject(f"{path}'s cache", _cached_results(value))
    elif issubclass(kind, _WRAP_A_FUNCTION):
        yield from (NamedObject(path, part) for part in gc.get_referents(value))
    elif issubclass(kind, type):
        yield from _members_of_class(value)
    elif not (
        is_tensor(value) or issubclass(kind, enum.Enum | np.ndarray | paddle.optimizer.Optimizer | types.ModuleType)
    ):
        yield from _attributes(path, value)


def _items(path: str, container: object) -> Iterator[NamedObject]:
    items = items_of(container, _MOST_ITEMS)
    for key, item in items:
        if len(items) <= _MOST_NAMED_KEYS and type(key) is str and key.isidentifier():
            yield NamedObject(f'{path}["{key}"]', item)
        else:
            yield NamedObject(path + ANY_ITEM, item, max(length_of(container) / len(items), 1))


def _attributes(path: str, value: object) -> Iterator[NamedObject]:
    kind = type(value)
    author = _author_of_class(kind)
    is_our_trainer = author is Author.OURS and class_attribute(kind, "__module__") in TRAINER_MODULES.values()
    if author is Author.OURS and not is_our_trainer:
        yield from (NamedObject(path, held) for name, held in attributes_of(value) if name in _OUR_NAMES_FOR_A_TRAINER)
        return
    if is_our_trainer or author not in PLUMBING_AUTHORS:
        path = class_name(value)
        yield NamedObject(path, kind)
    is_layer = issubclass(kind, paddle.nn.Layer)
    for name, held in attributes_of(value) + attributes_in_all_threads(value):
        if is_layer and name in LAYER_ATTRIBUTE_TABLES:
            yield from (NamedObject(f"{path}.{key}", item) for key, item in items_of(held, _MOST_SUBLAYERS))
        elif not (is_layer and name == LAYER_PARAMETER_TABLE):
            yield NamedObject(f"{path}.{name}", held)


def _members_of_class(kind: type) -> Iterator[NamedObject]:
    if _author_of_class(kind) in PLUMBING_AUTHORS:
        return
    path = class_attribute(kind, "__name__")
    for name, member in class_attribute(kind, "__dict__").copy().items():
        if not name.startswith("__"):
            yield NamedObject(f"{path}.{name}", member)
    yield from (NamedObject(path, base) for base in class_attribute(kind, "__bases__"))


def _held_by_function(function: types.FunctionType) -> Iterator[NamedObject]:
    file = function.__code__.co_filename
    if is_plumbing(file):
        return
    outermost_function = function.__qualname__.partition(".<locals>")[0]
    home = f"{Path(file).name}:{outermost_function}"
    for name, value in closure_of(function) + defaults_of(function):
        yield NamedObject(f"{home}:{name}", value)
    for name, value in attributes_of(function):
        yield NamedObject(f"{home}.{name}", value)


def _cached_results(function: Any) -> dict[Any, Any]:
    """Return the results that an `lru_cache` holds. A bounded one hides them in links, so they come in a new dict."""
    held = gc.get_referents(function)
    attributes = vars(function)
    place = max(index for index, each in enumerate(held) if type(each) is dict and each is not attributes)
    cache: dict[Any, Any] = held[place]
    if CACHED_FUNCTION.cache_info(function).maxsize is None:
        return cache
    keys_and_results = [each for each in held[:place] if not _is_class_of_functools(each)]
    return dict(enumerate(keys_and_results[1::2]))


def _is_class_of_functools(value: object) -> bool:
    return type(value) is type and class_attribute(value, "__module__") == "functools"
