"""Makes upstream's own classes build traced objects, for `paddle-trainer run`.

No name is rebound and no class loses its place. `Trainer(...)`, or any subclass of it, just builds an instance of a
further subclass that has our mixin, and so do the arguments. The hooks wait for the script's own imports, so whatever
it sets up before importing Paddle still takes effect.
"""

import copy
import dataclasses
import functools
import inspect
import operator
import sys
import zlib  # noqa: F401  Paddle 2.6 crashes the process unless zlib is loaded before it.
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from paddle_trainer.installation import TRAINERS


def trace_upstream_trainers() -> None:
    for upstream in TRAINERS:
        register_post_import_hook(_retrofit_trainer, f"{upstream}.trainer.trainer")
        register_post_import_hook(_retrofit_arguments, f"{upstream}.trainer.training_args")
        register_post_import_hook(_retrofit_parser, f"{upstream}.trainer.argparser")


def _retrofit_trainer(module: ModuleType) -> None:
    _build_instead(module.Trainer, _traced_trainer)


def _retrofit_arguments(module: ModuleType) -> None:
    _build_instead(module.TrainingArguments, _traced_arguments)


def _build_instead(base: Any, substitute: Callable[[type], type]) -> None:
    def new(cls: type, /, *_args: object, **_kwargs: object) -> object:
        return object.__new__(substitute(cls))

    new.__wrapped__ = base.__init__  # type: ignore[attr-defined]  # `inspect.signature(base)` looks here first.
    base.__new__ = staticmethod(new)


def _retrofit_parser(module: ModuleType) -> None:
    """Give the parser the traced arguments, so that ours become flags."""
    original = module.PdArgumentParser.__init__

    @functools.wraps(original)
    def initialize(self: Any, dataclass_types: Any, **kwargs: object) -> None:
        given: list[Any] = [dataclass_types] if dataclasses.is_dataclass(dataclass_types) else list(dataclass_types)
        others = [cls for cls in given if not _is_training_arguments(cls)]
        taken = frozenset(field.name for cls in others for field in dataclasses.fields(cls))
        original(self, [cls if cls in others else _traced_arguments(cls, taken) for cls in given], **kwargs)
        if len(others) < len(given):
            # The parser offers a "no_" flag only where the default is True, as it is without us.
            self.add_argument("--no_skip_memory_metrics", action="store_false", dest="skip_memory_metrics")

    module.PdArgumentParser.__init__ = initialize


def _is_training_arguments(cls: type) -> bool:
    modules = (sys.modules.get(f"{upstream}.trainer.training_args") for upstream in TRAINERS)
    return any(module and issubclass(cls, module.TrainingArguments) for module in modules)


@functools.cache
def _traced_trainer(cls: type) -> type:
    from paddle_trainer.training.mixin import TracingMixin

    return cls if issubclass(cls, TracingMixin) else _subclass(cls, TracingMixin, {})


@functools.cache
def _traced_arguments(cls: type, taken: frozenset[str] = frozenset()) -> type:
    """`cls` with our arguments, and tracing on. A name that the script already uses keeps the script's meaning."""
    from paddle_trainer.arguments import TracingArguments

    if "_untraced_class" in vars(cls):
        return cls
    ours = {field.name: field for field in dataclasses.fields(TracingArguments)}
    switch = ours.pop("skip_memory_metrics")
    declared = {field.name: field for field in dataclasses.fields(cls) if field.name in ours}
    attributes = {name: inspect.getattr_static(cls, name) for name in (ours.keys() - declared) & set(dir(cls))}
    withheld = taken.intersection(ours).union(attributes)
    fields: dict[str, Any] = {name: dataclasses.field(default=ours[name].default, init=False) for name in withheld}
    fields |= {name: copy.copy(field) for name, field in declared.items()}
    fields[switch.name] = dataclasses.field(default=False, metadata=switch.metadata)
    types = {field.name: field.type for field in (switch, *ours.values(), *declared.values())}
    namespace = fields | {
        "__annotations__": {name: types[name] for name in fields},
        "__init__": _initializer(cls, ours.keys() - declared),
        "__reduce__": _reduce_to_untraced,
        "_scripts_names": () if issubclass(cls, TracingArguments) else (*withheld, *declared),
        "_untraced_class": cls,
    }
    traced: type = dataclasses.dataclass(init=False, repr=False, eq=False)(_subclass(cls, TracingArguments, namespace))
    for name, attribute in attributes.items():  # such as a property, which our default would hide
        setattr(traced, name, attribute)
    return traced


def _initializer(cls: Any, added: set[str]) -> Callable[..., None]:
    """Takes our arguments too. One that `dataclass` generated would skip an `__init__` that the script wrote."""
    signature = inspect.getfullargspec(cls.__init__)
    takes_the_switch = signature.varkw or "skip_memory_metrics" in signature.args + signature.kwonlyargs

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in added.intersection(kwargs)}
        vars(self).update(given)
        if takes_the_switch:
            cls.__init__(self, *args, **{"skip_memory_metrics": False} | kwargs)
        else:
            cls.__init__(self, *args, **kwargs)
            self.skip_memory_metrics = False
        derived = [name for name in added.intersection(vars(self)) if vars(self)[name] is not given.get(name)]
        if derived:
            self._scripts_names += tuple(derived)

    return initialize


def _subclass(cls: type, mixin: type, namespace: dict[str, Any]) -> type:
    bases = (cls,) if issubclass(cls, mixin) else (mixin, cls)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, bases, names | namespace)


def _reduce_to_untraced(self: Any) -> tuple[object, ...]:
    """Pickle as the script's own class, so that a checkpoint also loads without `paddle-trainer run`."""
    cls = self._untraced_class
    return operator.methodcaller("__new__", cls), (cls,), vars(self)
