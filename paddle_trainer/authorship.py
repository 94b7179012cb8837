"""Says who wrote a file, a module, a class or a function. This is the one rule for what is the user's code."""

import enum
import functools
import re
import sys
import types
from pathlib import Path


class Author(enum.Enum):
    """Who wrote a piece of code."""

    OURS = enum.auto()
    PADDLE = enum.auto()
    UPSTREAM = enum.auto()  # PaddleNLP, PaddleFormers and PaddleFleet
    PYTHON = enum.auto()  # the standard library, and the two packages that Paddle makes its decorators with
    LIBRARY = enum.auto()  # any other installed package, which may be the user's own
    USER = enum.auto()  # a script, a notebook or a checkout


# Fitting runs only their code again or in parts. It treats everyone else's as the user's.
KNOWN_AUTHORS = frozenset((Author.OURS, Author.PADDLE, Author.UPSTREAM))
# Their code runs a program or a model, and is no part of it. So its lines are blamed for nothing.
PLUMBING_AUTHORS = frozenset((Author.OURS, Author.PADDLE, Author.PYTHON))

_AUTHOR_OF_PACKAGE = {
    "paddle_trainer": Author.OURS,
    "paddle": Author.PADDLE,
    "paddlenlp": Author.UPSTREAM,
    "paddleformers": Author.UPSTREAM,
    "paddlefleet": Author.UPSTREAM,
    "paddlefleet_ops": Author.UPSTREAM,
    "decorator": Author.PYTHON,
    "wrapt": Author.PYTHON,
    "__main__": Author.USER,
}
_OUR_FOLDER = f"{Path(__file__).parent.as_posix()}/"
_OUR_PARTS = r"capture|compat|fitting|host|levers|planning|runtime|session|startup|trace|training|log\.py"
_INSTALLED_PACKAGE = re.compile(r".*/(?:site|dist)-packages/(\w*)")
# A user's folder may be named "paddle" too. So a package that is not installed is known by the folder above or below.
_AUTHOR_OF_OTHER_PATH = (
    (re.compile(rf"/paddle_trainer/({_OUR_PARTS})"), Author.OURS),
    (re.compile(r"/python/paddle/"), Author.PADDLE),
    (re.compile(r"/paddle(nlp|formers)/(layers|nn|peft|trainer|transformers|trl|utils)/"), Author.UPSTREAM),
    (re.compile(r"/src/paddlefleet/"), Author.UPSTREAM),
    (re.compile(r"/lib(64)?/python3\.\d+/|^<(frozen|decorator-gen)"), Author.PYTHON),
)
# Python 3.10 spells it "lib", as many projects do a folder of their own. So the module's name decides.
_WINDOWS_LIBRARY = re.compile(r".*\\(?:[Ll]ib|DLLs)\\(\w+)")
_PADDLES_MODELS = "/paddle/vision/models/"
# Functions of these modules keep no state, and call only what they are handed.
_NEUTRAL_MODULES = re.compile(r"(builtins|abc|typing|collections|contextlib|functools|decorator|numpy)\b")
_MODULES_OF_DECORATORS = ("paddle.base.", "paddle.utils.", "paddle_trainer.")
_globals_of_module = vars(types.ModuleType)["__dict__"].__get__  # `getattr` would make a lazy module import


@functools.lru_cache(maxsize=4096)
def author_of_file(file: str) -> Author:
    """Judge a file by its path alone, since a trace may come from another host."""
    return _judge_path(file)


def _judge_path(file: str) -> Author:
    """A post-mortem judges every module, and has no memory for a cache of thousands of paths."""
    path = file.replace("\\", "/")
    if path.startswith(_OUR_FOLDER):
        return Author.OURS
    if _PADDLES_MODELS in path:  # a line of ResNet is as much a model's as a line of BERT is
        return Author.UPSTREAM
    installed = _INSTALLED_PACKAGE.match(path)
    if installed:
        return _AUTHOR_OF_PACKAGE.get(installed[1], Author.LIBRARY)
    for pattern, author in _AUTHOR_OF_OTHER_PATH:
        if pattern.search(path):
            return author
    in_library = _WINDOWS_LIBRARY.match(file)
    if in_library and in_library[1] in sys.stdlib_module_names:
        return Author.PYTHON
    return Author.USER


def author_of_module(name: str) -> Author:
    """Judge a module of this process. Only its name can make it Paddle's or upstream's, wherever its file lies."""
    package = name.partition(".")[0]
    if package in _AUTHOR_OF_PACKAGE:
        return _AUTHOR_OF_PACKAGE[package]
    file = _file_of_module(name) or _file_of_module(package)
    if package in sys.stdlib_module_names and (not file or _judge_path(file) is Author.PYTHON):
        return Author.PYTHON
    if _judge_path(file) is Author.LIBRARY:
        return Author.LIBRARY
    return Author.USER


def _file_of_module(name: str) -> str:
    module = sys.modules.get(name)
    if not issubclass(type(module), types.ModuleType):
        return ""
    return str(_globals_of_module(module).get("__file__") or "")


def author_of_frame(frame: types.FrameType) -> Author:
    """Judge running code. Generated code has no file, as the constructors of named tuples and dataclasses show."""
    file = frame.f_code.co_filename
    if file != "<string>":
        return author_of_file(file)
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("namedtuple_"):
        return Author.PYTHON
    return author_of_module(module)


def author_of(code: object) -> Author:
    """Judge a function, a method, a class or another callable."""
    return author_of_module(module_of(code))


def module_of(code: object) -> str:
    """Name the module that holds a callable's code. `functools.wraps` can fake `__module__`, but not this."""
    if isinstance(code, type):
        return code.__module__
    if isinstance(code, functools.partial):
        return module_of(code.func)
    if type(code).__module__.startswith("paddle.jit.") and hasattr(code, "dygraph_function"):  # from `to_static`
        return module_of(code.dygraph_function)
    function_of_method = getattr(code, "__func__", None)
    if function_of_method:
        return module_of(function_of_method)
    module: str = getattr(code, "__globals__", {}).get("__name__") or type(code).__module__
    only_decorates = _NEUTRAL_MODULES.match(module) or module.startswith(_MODULES_OF_DECORATORS)
    if only_decorates and hasattr(code, "__wrapped__"):
        return module_of(code.__wrapped__)
    return module


def is_known_module(name: str) -> bool:
    """Tell whether a module is Paddle's, upstream's or ours."""
    return _AUTHOR_OF_PACKAGE.get(name.partition(".")[0]) in KNOWN_AUTHORS


def may_be_users(code: object) -> bool:
    """Tell whether fitting must treat a callable as the user's. Another library's counts, and most of Python's."""
    module = module_of(code)
    return not (is_known_module(module) or _NEUTRAL_MODULES.match(module))
