"""Changes how a model runs, for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle_trainer.compat.patching import EntryPoint

_DROPOUT = EntryPoint("paddle._C_ops:dropout", feature="splitting a batch into micro-batches")


def without_dropout() -> contextlib.AbstractContextManager[None]:
    """Turn dropout off at the operator, where that also catches a function that was imported by name."""

    def kept(dropout: Callable[..., Any], values: Any, seed: Any, rate: Any, is_test: bool, *more: Any) -> Any:
        return dropout(values, seed, rate, True, *more)

    return _DROPOUT.subscribed(kept)


@contextlib.contextmanager
def set_on_all(owners: list[Any], name: str, value: bool) -> Iterator[None]:
    """Set a flag on each of the owners, and put it back afterwards."""
    changed = [owner for owner in owners if getattr(owner, name) != value]
    try:
        for owner in changed:
            setattr(owner, name, value)
        yield
    finally:
        for owner in changed:
            setattr(owner, name, not value)
