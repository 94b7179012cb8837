"""Names each array of a batch or of a model's call, and gives its shape.

A name is made of what the code spells out, or of a key that docs/privacy.md lets show. Any other key becomes its
position, as in `<3>`.
"""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from paddle_trainer.compat.parallel import unwrapped
from paddle_trainer.nesting import ARRAYS
from paddle_trainer.protocols import PaddleLayer, Shape
from paddle_trainer.trace.vocabulary import is_field_name

Fields = dict[str, Shape]

_MOST_PARTS = 32  # of a dict or a tuple
_MOST_ROWS = 256  # of a list
_FEWER_INSIDE = 16  # times, for a list in a list
_MAX_DEPTH = 3
_MAPPINGS = (dict, Mapping)  # the first is the quicker to check
_SEQUENCES = (list, tuple)


def fields_of_batch(batch: object) -> Fields:
    return _fields(_parts_of_batch(batch))


def fields_of_call(
    layer: PaddleLayer | None, args: Sequence[object], kwargs: Mapping[str, object], batch: object
) -> Fields:
    """Name what a model is called with, and the rest of the loader's `batch`, if there is one.

    A field keeps its key in the batch. One that has only a position there is named as the parameter of `forward`.
    """
    arguments = _arguments(layer, args, kwargs)
    if batch is None:
        return _fields(arguments)
    parts = _parts_of_batch(batch)
    arguments = {name: value for name, value in arguments.items() if value is not batch}
    first, second = (parts, arguments) if isinstance(batch, _MAPPINGS) else (arguments, parts)
    named = set(map(id, first.values()))
    return _fields(first | {name: value for name, value in second.items() if id(value) not in named})


def _parts_of_batch(batch: object) -> dict[str, object]:
    if isinstance(batch, _MAPPINGS):
        return _by_public_name(batch)
    if isinstance(batch, _SEQUENCES) and len(batch) <= _MOST_PARTS:
        return {f"batch[{index}]": part for index, part in enumerate(batch)}
    return {"batch": batch}


def _by_public_name(mapping: Mapping[Any, object], in_code: tuple[str, ...] = ()) -> dict[str, object]:
    named = {}
    for position, (key, value) in enumerate(islice(mapping.items(), _MOST_PARTS), 1):
        is_public = type(key) is str and (key in in_code or is_field_name(key))
        named[key if is_public else f"<{position}>"] = value
    return named


def _arguments(layer: PaddleLayer | None, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    if len(args) == 1 and not kwargs and isinstance(args[0], _MAPPINGS):  # it is the batch
        return _by_public_name(args[0])
    names: tuple[str, ...] = ()
    if layer is not None:  # a wrapper for several ranks has none of its own
        names = _parameter_names(layer.__class__) or _parameter_names(unwrapped(layer).__class__)
    named = dict(zip(names, args, strict=False))
    for index in range(len(named), min(len(args), _MOST_PARTS)):
        named[f"args[{index}]"] = args[index]
    if kwargs:
        named |= _by_public_name(kwargs, in_code=names)
    return named


@functools.lru_cache(maxsize=64)
def _parameter_names(kind: Any) -> tuple[str, ...]:
    forward = inspect.getattr_static(kind, "forward", None)
    if inspect.isfunction(forward):
        forward = inspect.unwrap(forward)
    if not inspect.isfunction(forward):  # it is compiled
        return ()
    return forward.__code__.co_varnames[1 : forward.__code__.co_argcount]


def _fields(parts: Mapping[str, object], depth: int = 0, most_rows: int = _MOST_ROWS) -> Fields:
    fields: Fields = {}
    for name, value in parts.items():
        if isinstance(value, ARRAYS):
            fields[name] = tuple(value.shape)
        elif depth < _MAX_DEPTH:
            fields |= _fields_inside(name, value, depth + 1, most_rows)
    return fields


def _fields_inside(name: str, value: object, depth: int, most_rows: int) -> Fields:
    if isinstance(value, _MAPPINGS):
        return _fields({f"{name}.{key}": item for key, item in _by_public_name(value).items()}, depth, most_rows)
    if not isinstance(value, _SEQUENCES):
        return {}
    if _holds_samples(value):
        return _fields_of_samples(name, value, depth, most_rows)
    return _fields({f"{name}[{index}]": item for index, item in enumerate(value)}, depth, most_rows)


def _holds_samples(items: Sequence[Any]) -> bool:
    """Tell a list with an item for each sample from one whose items are fields."""
    if len(items) > _MOST_PARTS:
        return True
    if isinstance(items, tuple):
        return False
    return len({len(item.shape) if isinstance(item, ARRAYS) else type(item) for item in items}) == 1


def _fields_of_samples(name: str, samples: Sequence[object], depth: int, most_rows: int) -> Fields:
    """Give the shapes that the samples would have if they were stacked, each as large as the largest."""
    if isinstance(samples[0], int | float | str):
        return {}
    largest: Fields = {}
    for sample in samples[:most_rows]:
        for field, shape in _fields({name: sample}, depth, most_rows // _FEWER_INSIDE).items():
            if field not in largest or math.prod(shape) > math.prod(largest[field]):
                largest[field] = shape
    return {field: (len(samples), *shape) for field, shape in largest.items()}
