"""Where a rank may wait for the others."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from paddle_trainer.compat.communication import calls_that_wait
from paddle_trainer.compat.patching import Subscriber
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.protocols import Call, Tensor
from paddle_trainer.runtime.signals import native_callback

_REGISTER_BACKWARD_HOOK = PrivateName("paddle:Tensor._register_backward_hook", "finding a slow rank")


@contextlib.contextmanager
def around_waits(hook: Call) -> Iterator[None]:
    """Inside, each call that can wait for another rank goes through `hook`."""
    with contextlib.closing(Subscriber(None)) as subscriber:
        for owner, name in calls_that_wait():
            subscriber.subscribe(owner, name, hook)
        yield


def after_gradient_is_stored(parameter: Tensor, method: Callable[[], None]) -> None:
    """Call a method after `DataParallel`'s own hook. Paddle cannot remove such a hook, so it keeps no object alive."""
    reference = weakref.WeakMethod(method)

    @native_callback
    def hook() -> None:
        alive = reference()
        if alive:
            alive()

    _REGISTER_BACKWARD_HOOK(parameter, hook)
