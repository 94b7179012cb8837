"""The one place that patches Paddle.

A function is wrapped once, when the first subscriber comes, and is put back when the last one leaves. A subscriber's
hook is called as `hook(call, *args, **kwargs)` and makes the call itself. The latest subscriber is the outermost.
"""

import contextlib
import enum
import functools
import operator
import pkgutil
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call


class Role(enum.Enum):
    """What a subscriber is for, which says when it is muted."""

    TRACING = enum.auto()  # follows the program's steps, as a `Tracer` and the hooks on a trainer's methods do
    FITTING = enum.auto()  # changes or watches a pass for a lever or a forecast


_muted: ContextVar[tuple[Role, ...]] = ContextVar("muted", default=())


@contextlib.contextmanager
def muted(role: Role) -> Iterator[None]:
    """Inside, subscribers of this role are not called.

    A probe mutes `TRACING`, since it is no step of the program's. A callback or a lever's own work in the middle of a
    pass mutes `FITTING`, since it is no part of that pass.
    """
    token = _muted.set((*_muted.get(), role))
    try:
        yield
    finally:
        _muted.reset(token)


def is_muted(role: Role) -> bool:
    return role in _muted.get()


class Subscriber:
    """Follows the calls that one thread makes, so a loader's thread is left alone.

    One with no role is never muted. A measurement has none, since memory is used whatever the work is for.
    """

    def __init__(self, role: Role | None, thread: threading.Thread | None = None) -> None:
        self.is_in_a_call = False  # set it to miss the calls that are made inside another
        self._thread = thread.ident if thread else threading.get_ident()
        self._role = role
        self._wrappers: list[_Wrapper] = []

    def is_listening(self) -> bool:
        return not self.is_in_a_call and self._thread == threading.get_ident() and self._role not in _muted.get()

    def subscribe(self, owner: object, name: str, hook: Call) -> None:
        """Name a class rather than its instance: a copy of the instance would take the patch along."""
        wrapper = _wrapper_of(owner, name)
        wrapper.add(_Subscription(self, hook))
        self._wrappers.append(wrapper)

    def close(self) -> None:
        self._thread = None  # someone may have kept a call to make later
        while self._wrappers:
            self._wrappers.pop().remove(self)


class _ThreadsFlag(threading.local):
    is_set = False


class EveryThreadSubscriber(Subscriber):
    """Follows the calls of all threads. Each has an `is_in_a_call` of its own."""

    def __init__(self, role: Role | None) -> None:
        self._in_a_call = _ThreadsFlag()
        super().__init__(role)

    def _set_in_a_call(self, value: bool) -> None:
        self._in_a_call.is_set = value

    # Every layer's call reads it, and `attrgetter` is native.
    is_in_a_call = property(operator.attrgetter("_in_a_call.is_set"), _set_in_a_call)

    def is_listening(self) -> bool:
        return not self._in_a_call.is_set and self._thread is not None and self._role not in _muted.get()


class EntryPoint:
    """One or more of Paddle's functions that others may subscribe to, each given as a `PrivateName`'s path.

    If they are `optional`, as where the supported versions differ, those that are missing are left out.
    """

    def __init__(self, *paths: str, feature: Phrase | str, optional: bool = False) -> None:
        self._functions = [PrivateName(path, feature) for path in paths]
        self._optional = optional

    @functools.cached_property
    def _places(self) -> list[tuple[object, str]]:
        places = []
        for function in self._functions:
            if function.exists or not self._optional:
                function.value  # noqa: B018  It raises if the function is missing.
                owner, _, name = function.path.replace(":", ".").rpartition(".")
                places.append((pkgutil.resolve_name(function.path[: len(owner)]), name))
        return places

    def add(self, subscriber: Subscriber, hook: Call) -> None:
        for owner, name in self._places:
            subscriber.subscribe(owner, name, hook)

    @contextlib.contextmanager
    def subscribed(self, hook: Call, *, always: bool = False, outermost: bool = False) -> Iterator[None]:
        """Inside, this thread's calls go through `hook`, unless `FITTING` is muted and it is not `always`.

        With `outermost`, a call that is made inside another does not.
        """
        subscriber = Subscriber(None if always else Role.FITTING)

        def outermost_hook(call: Call, /, *args: object, **kwargs: object) -> object:
            subscriber.is_in_a_call = True
            try:
                return hook(call, *args, **kwargs)
            finally:
                subscriber.is_in_a_call = False

        with contextlib.closing(subscriber):
            self.add(subscriber, outermost_hook if outermost else hook)
            yield


@contextlib.contextmanager
def intercepted(owner: object, name: str, hook: Call, *, always: bool = False) -> Iterator[None]:
    """Subscribe to a function whose owner is known only at run time. For use in this package alone."""
    with contextlib.closing(Subscriber(None if always else Role.FITTING)) as subscriber:
        subscriber.subscribe(owner, name, hook)
        yield


class _Subscription(NamedTuple):
    subscriber: Subscriber
    hook: Call


class _Wrapper:
    """Takes the place of one function, and sends each call through the subscribers' hooks."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner = owner
        self.name = name
        self.original: Call = getattr(owner, name)
        self.call = self.original
        self.subscriptions: list[_Subscription] = []
        self._replaced = vars(owner).get(name)  # None if the owner inherits it
        self.patch = self._make_patch()
        setattr(owner, name, self.patch)

    def _make_patch(self) -> object:
        is_static = isinstance(self._replaced, staticmethod)
        if isinstance(self.owner, type) and not is_static:
            return _CallMethod(self) if self.name == "__call__" else _Method(self)

        @functools.wraps(self.original)
        def function(*args: object, **kwargs: object) -> object:
            return self.call(*args, **kwargs)

        if isinstance(self.owner, ModuleType):  # pickle looks a function up in the module that it claims
            function.__module__ = self.owner.__name__
        return staticmethod(function) if is_static else function

    @property
    def is_in_place(self) -> bool:
        """False if someone else has patched over it, or taken it away."""
        return vars(self.owner).get(self.name) is self.patch

    def add(self, subscription: _Subscription) -> None:
        self.subscriptions = [*self.subscriptions, subscription]
        self.call = _through(subscription, self.call)

    def remove(self, subscriber: Subscriber) -> None:
        staying = [each for each in self.subscriptions if each.subscriber is not subscriber]
        call = self.original
        for subscription in staying:
            call = _through(subscription, call)
        self.subscriptions, self.call = staying, call
        if not _keepers:
            self.unwrap_if_idle()

    def unwrap_if_idle(self) -> None:
        if not self.subscriptions and self.is_in_place:
            _wrappers.pop((id(self.owner), self.name), None)
            if self._replaced is None:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self._replaced)


_wrappers: dict[tuple[int, str], _Wrapper] = {}
_keepers: list[None] = []  # one for each open block of `keeping_wrappers`


@contextlib.contextmanager
def keeping_wrappers() -> Iterator[None]:
    """Inside, a function stays wrapped after its last subscriber has left. It is for those that come for each pass."""
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        if not _keepers:
            for wrapper in list(_wrappers.values()):
                wrapper.unwrap_if_idle()


def _wrapper_of(owner: object, name: str) -> _Wrapper:
    wrapper = _wrappers.get((id(owner), name))
    if wrapper is None or not wrapper.is_in_place:
        wrapper = _wrappers[id(owner), name] = _Wrapper(owner, name)
    return wrapper


def _through(subscription: _Subscription, call: Call) -> Call:
    is_listening, hook = subscription.subscriber.is_listening, subscription.hook

    def hooked(*args: object, **kwargs: object) -> object:
        if is_listening():
            return hook(call, *args, **kwargs)
        return call(*args, **kwargs)

    return hooked


class _Method:
    """A wrapped method that pickles by its name. dill would copy a function whole, with the subscribers in it."""

    def __init__(self, wrapper: _Wrapper) -> None:
        functools.update_wrapper(self, wrapper.original)
        self._wrapper = wrapper

    def __get__(self, instance: object, kind: type | None = None) -> Call:
        if instance is None:
            return self
        return MethodType(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._wrapper.call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper.original, name)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._wrapper.owner, self._wrapper.name)


class _CallMethod(_Method):
    """Steps aside while nobody listens, so that a layer inside a layer takes no more time or stack than without us."""

    def __get__(self, instance: object, kind: type | None = None) -> Call:
        if instance is None:
            return self
        for subscriber, _ in self._wrapper.subscriptions:
            if not subscriber.is_in_a_call and subscriber.is_listening():  # the first test is the quicker
                return MethodType(self, instance)
        return MethodType(self._wrapper.original, instance)
