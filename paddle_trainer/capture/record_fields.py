"""Finds the large values in a long container's records, as when a data set keeps each decoded image in its own.

Such a container gains no item, and a small sample misses the few records that are filled. So all of them are looked at.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from paddle_trainer.capture.holder_paths import ANY_ITEM, SHORTEST_TEXT
from paddle_trainer.compat.pictures import is_picture
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import attributes_of, container_base, few_values_of, items_of, length_of, values_of

_LEAST_RECORDS = 32
_MOST_RECORDS = 65_536  # that are looked at, in one container
_MOST_FIELDS = 64  # of one record. One with more is a table.
_MOST_LARGE_FIELDS = 8  # of all the records together. With more, their keys are data.
_LEAST_ELEMENTS = 1024  # of a tensor
_VALUES_LOOKED_AT = 4  # of a container in a field
_NESTING = (dict, list, tuple)
# By identity, since a metaclass may define how classes compare.
_NUMBERS = set(map(id, (int, float, bool, type(None))))
_TEXTS = set(map(id, (str, bytes, bytearray)))


class FilledField(NamedTuple):
    """The large values that records have under one key."""

    path: str  # from the container on, such as `[*]["image"]`
    values: list[Any]
    filled: int  # the records that have one. They are more than the `values` if the records were sampled.
    records: int


def records_to_look_at(container: object) -> int:
    """Count the items that `filled_fields` would go through. It is 0 for a container too short to be a data set."""
    length = length_of(container)
    return min(length, _MOST_RECORDS) if length >= _LEAST_RECORDS else 0


def filled_fields(container: object) -> list[FilledField]:
    """List the fields that hold large values. Items that are large themselves count as the field `[*]`."""
    total = length_of(container)
    records = values_of(container, _MOST_RECORDS)
    by_path: defaultdict[str, list[Any]] = defaultdict(list)
    for record in records:
        if _is_large(record):
            by_path[ANY_ITEM].append(record)
        elif _may_hold_large(record):
            for name, value in _fields_of(record):
                if _is_or_holds_large(value):
                    by_path[ANY_ITEM + name].append(value)
    if len(by_path) > _MOST_LARGE_FIELDS:
        return []
    return [
        FilledField(path, values, round(len(values) * total / len(records)), total) for path, values in by_path.items()
    ]


def _may_hold_large(record: object) -> bool:
    """Rule a record out without naming its fields, which takes several times as long."""
    if length_of(record) > _MOST_FIELDS:
        return False
    for held in gc.get_referents(record):
        if type(held) is dict and len(held) <= _MOST_FIELDS:  # it may be an instance's attributes
            if any(map(_is_or_holds_large, values_of(held))):
                return True
        elif _is_or_holds_large(held):
            return True
    return False


def _fields_of(record: Any) -> Iterator[tuple[str, Any]]:
    base = container_base(record)
    if base is None:
        yield from ((f".{name}", value) for name, value in attributes_of(record) if type(name) is str)
    elif base is dict:
        for key, value in items_of(record):
            is_name = type(key) is str and key.isidentifier()
            yield (f'["{key}"]' if is_name else ANY_ITEM), value
    elif base in (list, tuple):
        values = values_of(record)
        is_a_series = base is list and len({id(type(value)) for value in values}) == 1  # its positions mean nothing
        if not is_a_series:
            yield from ((f"[{position}]", value) for position, value in enumerate(values))


def _is_or_holds_large(value: Any) -> bool:
    if id(type(value)) in _NUMBERS:
        return False
    if issubclass(type(value), _NESTING):
        return any(map(_is_large, few_values_of(value, _VALUES_LOOKED_AT)))
    return _is_large(value)


def _is_large(value: Any) -> bool:
    kind = type(value)
    if id(kind) in _TEXTS:
        return len(value) >= SHORTEST_TEXT
    if issubclass(kind, np.ndarray):
        return bool(np.ndarray.nbytes.__get__(value) >= SHORTEST_TEXT)
    if is_tensor(value):
        return bool(value.size >= _LEAST_ELEMENTS)
    return is_picture(value)
