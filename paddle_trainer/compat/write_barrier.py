"""Tells listeners of each tensor that is about to be written in place.

Paddle's in-place operators end in an underscore, and write their first argument. One with many arguments, such as an
optimizer's or batch norm's, may write any.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import paddle

from paddle_trainer.compat.patching import EntryPoint, Subscriber
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call, Tensor

WriteListener = Callable[[Tensor], None]

_FEATURE = Phrase("noticing writes in place")
_OPERATORS = PrivateName("paddle:_C_ops", _FEATURE)
_OTHER_WRITERS = EntryPoint(
    "paddle._C_ops:batch_norm",
    *(f"paddle:Tensor.{name}" for name in ("set_value", "__setitem__", "copy_", "zero_")),
    feature=_FEATURE,
)
_WRITERS_OF_SECOND = EntryPoint("paddle._C_ops:assign_out_", "paddle:Tensor._share_buffer_to", feature=_FEATURE)
_FEW_ARGUMENTS = 6


@functools.cache
def _in_place_operators() -> list[str]:
    names = [name for name in dir(_OPERATORS.value) if name.endswith("_") and not name.endswith("__")]
    return [name for name in names if name != "assign_out_"]


class _WriteBarrier:
    """Subscribes to some hundreds of functions once, however many listeners there are."""

    def __init__(self) -> None:
        self._listeners: list[WriteListener] = []
        self._subscriptions = contextlib.ExitStack()

    def open(self, listener: WriteListener) -> None:
        if not self._listeners:
            self._subscribe()
        self._listeners.append(listener)

    def close(self, listener: WriteListener) -> None:
        self._listeners.remove(listener)
        if not self._listeners:
            self._subscriptions.close()

    @contextlib.contextmanager
    def listening(self, listener: WriteListener) -> Iterator[None]:
        self.open(listener)
        try:
            yield
        finally:
            self.close(listener)

    def _subscribe(self) -> None:
        with contextlib.ExitStack() as stack:
            subscriber = stack.enter_context(contextlib.closing(Subscriber(role=None)))
            for name in _in_place_operators():
                subscriber.subscribe(_OPERATORS.value, name, self._on_write)
            _OTHER_WRITERS.add(subscriber, self._on_write)
            _WRITERS_OF_SECOND.add(subscriber, self._on_write_of_second)
            # `tensor.data = values` sets a native property, which cannot be subscribed to.
            data = paddle.Tensor.data
            set_data: Call = functools.partial(self._on_write, data.__set__)
            paddle.Tensor.data = property(data.__get__, set_data)
            stack.callback(setattr, paddle.Tensor, "data", data)
            self._subscriptions = stack.pop_all()

    def _on_write(self, write: Call, /, *args: object, **kwargs: object) -> object:
        if len(args) > _FEW_ARGUMENTS:
            self._notify(args)
        else:
            self._notify(args[:1])
        return write(*args, **kwargs)

    def _on_write_of_second(self, write: Call, /, *args: object, **kwargs: object) -> object:
        self._notify(args[1:2])
        return write(*args, **kwargs)

    def _notify(self, targets: tuple[object, ...]) -> None:
        for target in targets:
            if isinstance(target, paddle.Tensor):
                for listener in self._listeners:
                    listener(target)


barrier = _WriteBarrier()
