"""Times each of the user's callbacks, without touching the trainer's list of them."""

import functools
import time
from collections.abc import Iterator

from paddle_trainer.authorship import KNOWN_AUTHORS, Author, author_of
from paddle_trainer.protocols import Call, CallbackHandler
from paddle_trainer.session.session import Session
from paddle_trainer.units import MILLISECOND

_WORTH_A_RECORD = MILLISECOND
_AROUND_STEPS = ("on_train_begin", "on_train_end")


class _HandlerProxy:
    """Has a copy of a handler's attributes, and finds its methods on the handler itself."""

    _handler: CallbackHandler

    def __getattr__(self, name: str) -> object:
        return getattr(self._handler, name)


class CallbackClock:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._running: object = None

    def call_event(
        self, call: Call, handler: CallbackHandler, event: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Run upstream's own loop over the callbacks, on a proxy whose list is a generator that times each."""
        if not _is_watched(event, type(handler), *map(type, handler.callbacks)):
            return call(handler, event, *args, **kwargs)
        if self._session.phase in ("data", "optimizer") or event == "on_optimizer_begin":  # after the all-reduce
            self._session.enter("other")
        proxy = _HandlerProxy()
        vars(proxy).update(vars(handler), _handler=handler, callbacks=self._timed(handler, proxy, event))
        try:
            return call(proxy, event, *args, **kwargs)
        except BaseException:
            self._session.fail_in_callback(_name(self._running, event))
            raise

    def _timed(self, handler: CallbackHandler, proxy: _HandlerProxy, event: str) -> Iterator[object]:
        for callback in handler.callbacks:
            vars(proxy).update(vars(handler))  # the one before may have replaced the optimizer, say
            outer, self._running, started = self._running, callback, time.perf_counter_ns()
            yield callback
            self._running = outer
            wall = time.perf_counter_ns() - started
            if wall > _WORTH_A_RECORD and _is_users(type(callback), event):
                self._session.charge_callback(_name(callback, event), wall, among_steps=event not in _AROUND_STEPS)


@functools.lru_cache(maxsize=256)
def _is_watched(event: str, handler: type, *callbacks: type) -> bool:
    """Whether a callback of the user's has this event. A handler of the user's own might not take a proxy."""
    return author_of(handler) is Author.UPSTREAM and any(_is_users(kind, event) for kind in callbacks)


def _is_users(callback: type, event: str) -> bool:
    method = getattr(callback, event, None)
    return method is not None and author_of(method) not in KNOWN_AUTHORS


def _name(callback: object, event: str) -> str:
    return f"{type(callback).__name__}.{event}"
