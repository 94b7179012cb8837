"""Notes what a piece of code changes, so that it can be undone.

Nothing is known by name. Whatever can be reached from the roots is watched: attributes, nested containers, closures,
the classes and globals that the user's functions name, arrays, random generators and the values of tensors.
"""

import contextlib
import copy
import functools
import itertools
import operator
import random
import re
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.write_barrier import barrier, storage_of
from paddle_trainer.installation import is_users_module
from paddle_trainer.nesting import copied
from paddle_trainer.protocols import Tensor
from paddle_trainer.units import KIB, MIB

Undo = Callable[[], object]
_Table: TypeAlias = "dict[str, object] | _Names"

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(paddle.float32)})
_MISSING = object()
_SMALL_TENSOR = 16 * KIB  # elements
_SMALL_ARRAY = MIB
_MOST_ITEMS, _MOST_ITEMS_THOROUGH = 1_000, 100_000  # a longer container is data: watched, but not looked into
_ITERATORS = ("builtins", "itertools", "paddle.io")
_STATEFUL_MODULES = re.compile(
    r"paddle\.(amp|metric|nn|optimizer)\b|paddle(nlp|formers)\.(?!data|.*tokeniz)|paddle_trainer\.(nlp|formers)\b"
)
# The loader's thread draws from these two, and works on its data, while the model runs.
_SHARED_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_DATA = (paddle.io.Dataset, paddle.io.DataLoader, paddle.io.Sampler)
_OUTSIDE_A_PASS = frozenset(
    {"callback_handler", "control", "state", "optimizer", "lr_scheduler", "timers"}
    | {"train_dataset", "eval_dataset", "data_collator", "tokenizer", "processing_class"}
)
with paddle.utils.unique_name.guard():
    _LAYER_INTERNALS = frozenset(vars(paddle.nn.Layer())) - {
        "_parameters",
        "_buffers",
        "_sub_layers",
        "_forward_pre_hooks",
        "_forward_post_hooks",
    }


class Changes:
    """Watches during a `with` block. Afterwards, `undo` takes back what the block changed, and nothing else.

    `thorough` is for work that is rare. It also copies large arrays, and small tensors, which some operators
    write without saying so.
    """

    def __init__(self, *roots: object, thorough: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self._roots = roots
        self._thorough = thorough
        self._saved: list[tuple[object, object]] = []
        self._lent: list[tuple[_Table, str, _Lent]] = []
        self._has_iterators = False
        self._rewinds: list[Undo] = []
        self._values: dict[int, tuple[Tensor, NDArray[np.generic]]] = {}
        self._by_storage: dict[int, list[Tensor]] | None = None
        self._undos: list[Undo] = []
        self._added: list[object] = []
        self._thread = threading.get_ident()

    def __enter__(self) -> "Changes":
        self.take_snapshot()
        if self._has_iterators:
            for owner, before in self._saved:
                self._lend_iterators(owner, before)
        if self._thorough:
            for tensor in self.tensors:
                if tensor._is_initialized() and tensor.size <= _SMALL_TENSOR:
                    self._keep_value(tensor)
        barrier.open(self._before_write)
        return self

    def __exit__(self, *_: object) -> None:
        barrier.close(self._before_write)
        for owner, key, lent in self._lent:
            if dict(owner.items()).get(key) is lent:
                owner[key] = lent.source
        self.differs_from_snapshot()
        for owner, key, lent in self._lent:
            if lent.taken:
                self._undos.append(functools.partial(owner.__setitem__, key, itertools.chain(lent.taken, lent.source)))

    def take_snapshot(self) -> None:
        for found in _reachable(self._roots, _MOST_ITEMS_THOROUGH if self._thorough else _MOST_ITEMS):
            self._save(found)
        self._flags = [tensor.stop_gradient for tensor in self.tensors]

    def differs_from_snapshot(self) -> bool:
        """In anything but the values of tensors, iterators and random generators."""
        self._undos.clear()
        for owner, before in self._saved:
            self._compare(owner, before)
        for tensor, flag in zip(self.tensors, self._flags, strict=True):
            if tensor.stop_gradient != flag:
                self._undos.append(functools.partial(setattr, tensor, "stop_gradient", flag))
        return bool(self._undos)

    def undo(self) -> None:
        for undo in (*self._undos, *self._rewinds):
            undo()
        for tensor, value in self._altered_values():
            tensor.set_value(value)

    @property
    def wrote_a_tensor(self) -> bool:
        return any(self._altered_values())

    def kept(self, *kinds: type) -> bool:
        """Whether the block has stored a new value of one of these types."""
        known = set(map(id, self.tensors))
        found = _reachable(self._added, _MOST_ITEMS_THOROUGH, _ATOMS.difference(kinds))
        return any(isinstance(value, kinds) and id(value) not in known for value in found)

    def _altered_values(self) -> Iterator[tuple[Tensor, NDArray[np.generic]]]:
        for tensor, value in self._values.values():
            if tensor._is_initialized() and np.asarray(tensor).tobytes() != value.tobytes():
                yield tensor, value

    def _save(self, found: object) -> None:
        if isinstance(found, dict | _Names):
            self._saved.append((found, dict(found.items())))
        elif isinstance(found, paddle.Tensor):
            self.tensors.append(found)
        elif isinstance(found, list | deque | set | bytearray):
            self._saved.append((found, list(found)))
        elif isinstance(found, np.ndarray):
            if found.flags.writeable and (self._thorough or found.nbytes <= _SMALL_ARRAY):
                self._saved.append((found, found.copy()))
        elif isinstance(found, random.Random | np.random.RandomState | np.random.Generator):
            self._rewinds.append(_generator_undo(found))
        elif _is_one_way(found):
            self._has_iterators = True

    def _lend_iterators(self, owner: Any, before: object) -> None:
        for key, value in before.items() if isinstance(before, dict) else ():
            if _is_one_way(value):
                owner[key] = lent = _Lent(value)
                self._lent.append((owner, key, lent))

    def _compare(self, owner: Any, before: Any) -> None:
        if isinstance(before, dict):
            now = owner if isinstance(owner, dict) else dict(owner.items())
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                self._note_keys(owner, now, before)
        elif isinstance(before, np.ndarray):
            if owner.tobytes() != before.tobytes():
                self._undos.append(functools.partial(np.copyto, owner, before))
                self._added.append(owner)
        elif len(owner) != len(before) or not all(map(operator.is_, owner, before)):
            known = set(map(id, before))
            self._added += [item for item in owner if id(item) not in known]
            self._undos.append(functools.partial(_refill, owner, before))

    def _note_keys(self, owner: _Table, now: dict[str, object], before: dict[str, object]) -> None:
        for key in [*before, *(key for key in now if key not in before)]:
            old, new = before.get(key, _MISSING), now.get(key, _MISSING)
            if old is not new:
                self._added.append(new)
                self._undos.append(functools.partial(_put_back, owner, key, old))

    def _before_write(self, target: Tensor) -> None:
        """Weights are too large to copy beforehand, so a tensor is copied just before its first write."""
        if threading.get_ident() != self._thread:
            return
        if self._by_storage is None:
            self._by_storage = {}
            for tensor in self.tensors:
                self._by_storage.setdefault(storage_of(tensor), []).append(tensor)
        if address := storage_of(target):
            for tensor in self._by_storage.pop(address, ()):
                self._keep_value(tensor)

    def _keep_value(self, tensor: Tensor) -> None:
        if id(tensor) not in self._values and storage_of(tensor):
            self._values[id(tensor)] = tensor, np.array(tensor)  # in host memory, which Paddle does not count


class _Lent:
    """An iterator cannot be wound back. So what is taken from it is noted, to be given out again."""

    def __init__(self, source: Iterator[object]) -> None:
        self.source = source
        self.taken: list[object] = []

    def __iter__(self) -> "_Lent":
        return self

    def __next__(self) -> object:
        item = next(self.source)
        self.taken.append(copied(item))  # a batch's labels may be popped
        return item

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return copy.deepcopy(self.source, memo)

    def __getattr__(self, name: str) -> object:
        return getattr(self.source, name)


def _is_one_way(value: object) -> bool:
    """An iterator of the user's own class is wound back through its attributes."""
    kind = type(value)
    return hasattr(kind, "__next__") and (kind is _Lent or kind.__module__.startswith(_ITERATORS))


@contextlib.contextmanager
def undone(*roots: object, thorough: bool = False) -> Iterator[Changes]:
    changes = Changes(*roots, thorough=thorough)
    try:
        with changes:
            yield changes
    finally:
        changes.undo()


def _refill(owner: Any, items: list[object]) -> None:
    owner.clear()
    (owner.update if isinstance(owner, set) else owner.extend)(items)


def _put_back(owner: _Table, key: str, value: object) -> None:
    if value is _MISSING:
        with contextlib.suppress(KeyError, AttributeError):
            del owner[key]
    else:
        owner[key] = value


def _generator_undo(generator: random.Random | np.random.RandomState | np.random.Generator) -> Undo:
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state())
    return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


class _Names:
    """State that is in no dict of its own, as a mapping: some of a module's globals, a class's attributes, slots."""

    def __init__(self, owner: object, names: Iterable[str] | None = None) -> None:
        self._owner = owner
        self._names = names

    def items(self) -> Iterator[tuple[str, object]]:
        if isinstance(owner := self._owner, dict):
            return ((name, owner[name]) for name in self._names or () if name in owner)
        if self._names is None:
            return ((name, value) for name, value in vars(owner).items() if name not in ("__dict__", "__weakref__"))
        return ((name, getattr(owner, name)) for name in self._names if _is_set(owner, name))

    def __setitem__(self, name: str, value: object) -> None:
        if isinstance(self._owner, dict):
            self._owner[name] = value
        else:
            setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        if isinstance(self._owner, dict):
            del self._owner[name]
        else:
            delattr(self._owner, name)


def _is_set(owner: object, name: str) -> bool:
    try:
        return hasattr(owner, name)
    except ValueError:  # an empty cell
        return False


def _reachable(roots: Iterable[object], most_items: int, atoms: frozenset[type] = _ATOMS) -> Iterator[object]:
    pending = list(roots)
    seen: dict[int, object] = {id(generator): generator for generator in _SHARED_GENERATORS}
    while pending:
        found = pending.pop()
        if type(found) not in atoms and id(found) not in seen:
            seen[id(found)] = found  # kept, so that its id stays its own
            if len(held := _held_by(found)) <= most_items:
                pending += held
            yield found


def _held_by(owner: object) -> Collection[object]:
    if isinstance(owner, dict):
        return _values_to_follow(owner)
    if isinstance(owner, paddle.Tensor):
        return ()
    if isinstance(owner, list | tuple | set | frozenset | deque):
        return owner
    if isinstance(owner, _Names):
        return [value for _, value in owner.items()]
    if isinstance(owner, type):
        return [_Names(owner), *owner.__bases__] if is_users_module(owner.__module__) else ()
    return list(_held_by_code(owner)) if type(owner) in _CODE else _held_by_instance(owner)


def _values_to_follow(mapping: dict[object, object]) -> Collection[object]:
    skipped = (
        _LAYER_INTERNALS if "_sub_layers" in mapping else _OUTSIDE_A_PASS if "callback_handler" in mapping else None
    )
    return [value for key, value in mapping.items() if key not in skipped] if skipped else list(mapping.values())


_CODE: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__wrapped__",),
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def _held_by_code(code: object) -> Iterator[object]:
    yield from (getattr(code, name, None) for name in _CODE[type(code)])
    if isinstance(code, types.FunctionType) and is_users_module(code.__globals__.get("__name__")):
        names = _names_in(code.__code__)
        yield from (vars(code), code.__defaults__, code.__kwdefaults__, _Names(code.__globals__, names))
        yield from (_Names(cell, ["cell_contents"]) for cell in code.__closure__ or ())
        for module in map(code.__globals__.get, names):
            if isinstance(module, types.ModuleType) and is_users_module(module.__name__):
                yield _Names(vars(module), names)


@functools.cache
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _held_by_instance(owner: object) -> Collection[object]:
    """Another library's objects, such as a logger's, have threads and files that must not be wound back."""
    kind: type = type(owner)
    module = kind.__module__
    attributes = getattr(owner, "__dict__", {})
    if module.startswith("paddle.distributed"):  # what it knows of the other ranks stays true
        return [attributes.get("_sub_layers"), attributes.get("_parameters")]
    is_followed = (
        isinstance(owner, paddle.nn.Layer | types.SimpleNamespace)
        or "callback_handler" in attributes
        or _STATEFUL_MODULES.match(module)
        or is_users_module(module)
    )
    if not is_followed or isinstance(owner, _DATA):
        return ()
    return (attributes, kind, _Names(owner, slots)) if (slots := _slots(kind)) else (attributes, kind)


@functools.cache
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
