"""Times each of the user's callbacks, without touching the trainer's list of them."""

import functools
import time
from collections.abc import Iterator

from paddle_trainer.installation import TRAINERS
from paddle_trainer.protocols import Call, CallbackHandler
from paddle_trainer.session.session import Session
from paddle_trainer.units import MILLISECOND

_WORTH_A_RECORD = MILLISECOND
_AROUND_STEPS = ("on_train_begin", "on_train_end")
_NOT_THE_USERS = (*TRAINERS, "paddle_trainer")


class _StandIn:
    _handler: CallbackHandler

    def __getattr__(self, name: str) -> object:
        return getattr(self._handler, name)


class CallbackClock:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._running: object = None

    def call_event(self, call: Call, handler: CallbackHandler, event: str, *args: object, **kwargs: object) -> object:
        """Upstream's own loop runs, on a stand-in for the handler whose callbacks come from a generator."""
        if not _is_watched(event, type(handler), *map(type, handler.callbacks)):
            return call(handler, event, *args, **kwargs)
        if self._session.phase in ("data", "optimizer") or event == "on_optimizer_begin":  # after the all-reduce
            self._session.enter("other")
        stand_in = _StandIn()
        vars(stand_in).update(vars(handler), _handler=handler, callbacks=self._timed(handler, stand_in, event))
        try:
            return call(stand_in, event, *args, **kwargs)
        except BaseException:
            self._session.fail_in_callback(_name(self._running, event))
            raise

    def _timed(self, handler: CallbackHandler, stand_in: _StandIn, event: str) -> Iterator[object]:
        for callback in handler.callbacks:
            vars(stand_in).update(vars(handler))  # the one before may have replaced the optimizer, say
            outer, self._running, started = self._running, callback, time.perf_counter_ns()
            yield callback
            self._running = outer
            if (wall := time.perf_counter_ns() - started) > _WORTH_A_RECORD and _is_users(type(callback), event):
                self._session.charge_callback(_name(callback, event), wall, among_steps=event not in _AROUND_STEPS)


@functools.lru_cache(maxsize=256)
def _is_watched(event: str, handler: type, *callbacks: type) -> bool:
    """A handler of the user's own might not take a stand-in."""
    return handler.__module__.partition(".")[0] in TRAINERS and any(_is_users(kind, event) for kind in callbacks)


def _is_users(callback: type, event: str) -> bool:
    home = getattr(getattr(callback, event, None), "__module__", None)
    return bool(home) and str(home).partition(".")[0] not in _NOT_THE_USERS


def _name(callback: object, event: str) -> str:
    return f"{type(callback).__name__}.{event}"
