"""Tells watchers of each tensor that is about to be written in place.

Paddle's in-place operators end in an underscore, and write their first argument. One with many arguments, such as an
optimizer's or batch norm's, may write any.
"""

import functools
from collections.abc import Callable

import paddle
from paddle import _C_ops

from paddle_trainer.protocols import Call, Tensor

Watcher = Callable[[Tensor], None]

_FEW_ARGUMENTS = 6
_METHODS = ("set_value", "__setitem__", "copy_", "zero_", "_share_buffer_to")
_WRITE_SECOND = ("assign_out_", "_share_buffer_to")


@functools.cache
def _writers() -> list[tuple[object, str]]:
    operators = [name for name in dir(_C_ops) if name.endswith("_") and not name.endswith("__")]
    return [(_C_ops, name) for name in (*operators, "batch_norm")] + [(paddle.Tensor, name) for name in _METHODS]


class _WriteBarrier:
    """Paddle is patched only while there is a watcher. That is once a step, for which `replaced` is too slow."""

    def __init__(self) -> None:
        self._watchers: list[Watcher] = []
        self._patches: list[tuple[object, str, object, object]] = []  # where, what was there, and ours

    def open(self, watcher: Watcher) -> None:
        if not self._watchers:
            for owner, name in _writers():
                self._patch(owner, name, self._guarded(getattr(owner, name), int(name in _WRITE_SECOND)))
            data = paddle.Tensor.data
            self._patch(paddle.Tensor, "data", property(data.__get__, self._guarded(data.__set__, 0)))
        self._watchers.append(watcher)

    def close(self, watcher: Watcher) -> None:
        self._watchers.remove(watcher)
        while self._patches and not self._watchers:
            owner, name, original, guarded = self._patches.pop()
            if getattr(owner, name) is guarded:  # or someone has patched over it
                setattr(owner, name, original)

    def _patch(self, owner: object, name: str, guarded: object) -> None:
        self._patches.append((owner, name, getattr(owner, name), guarded))
        setattr(owner, name, guarded)

    def _guarded(self, write: Call, index: int) -> Call:
        def guarded(*args: object, **kwargs: object) -> object:
            for target in args[index : None if len(args) > _FEW_ARGUMENTS else index + 1]:
                if isinstance(target, paddle.Tensor):
                    for watcher in self._watchers:
                        watcher(target)
            return write(*args, **kwargs)

        return guarded


barrier = _WriteBarrier()
