"""Marks tests by what their code names, so that there is no list to keep.

| Marker            | Tests                                                                                           |
|-------------------|-------------------------------------------------------------------------------------------------|
| `device`          | Those that take a device fixture                                                                |
| `without_trainer` | Those of bare loops. Their children have only Paddle, and `make test-formers` leaves them out.  |
| `quick`           | All that start no process and, from each file, the first that forks a child                     |
"""

import inspect
from functools import partial
from types import CodeType

_DEVICE_FIXTURES = {"on_device", "start_on_device"}
_FORKS = {"start_child", "start_on_device", "getfixturevalue"}
_STARTS_A_PROGRAM = {"run_python", "subprocess", "start_chromium", "isolated_before_import"}

# In these folders, a test that names none of these has a bare loop. If that is wrong, its child says so.
_FOLDERS_OF_BARE_LOOPS = {"budget", "capture", "session"}
_NEEDS_UPSTREAM = {
    *("Trainer", "StockTrainer", "TrainerCallback", "TrainingArguments", "upstream", "ours", "arguments"),
    *("make_trainer", "plant", "callback", "Mode", "llama", "bert", "gpt"),
}


def mark(items):
    files_with_a_quick_child = set()
    for item in items:
        parameters = list(getattr(getattr(item, "callspec", None), "params", {}).values())
        fixtures = {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}
        names = fixtures | _names_reached(item.module, [item.function, *parameters, *_globals(item.module, fixtures)])
        forks, starts_a_program = names & _FORKS, names & _STARTS_A_PROGRAM

        if fixtures & _DEVICE_FIXTURES:
            item.add_marker("device")
        if (
            item.path.parent.name in _FOLDERS_OF_BARE_LOOPS
            and forks
            and not (starts_a_program or names & _NEEDS_UPSTREAM)
        ):
            item.add_marker("without_trainer")

        is_long = starts_a_program or item.get_closest_marker("slow") or item.get_closest_marker("timeout")
        if is_long or (forks and item.path in files_with_a_quick_child):
            continue
        item.add_marker("quick")
        if forks:
            files_with_a_quick_child.add(item.path)


def _names_reached(module, values):
    """The names in these values' code, and in the functions, classes and tables of `module` that they lead to."""
    names, seen, waiting = set(), {}, list(values)
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, CodeType):
                names.update(value.co_names)
            waiting += _parts_of(value, module)
    return names


def _parts_of(value, module):
    if isinstance(value, CodeType):
        return [*value.co_consts, *_globals(module, value.co_names)]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if not callable(value) or getattr(value, "__module__", None) != module.__name__:
        return []
    if isinstance(value, type):
        return list(vars(value).values())
    return [getattr(inspect.unwrap(value), "__code__", None)]


def _globals(module, names):
    return [vars(module)[name] for name in names if name in vars(module)]
