"""Hooks micro-batching into a trainer."""

from typing import Any

from paddle_trainer.training.hooks import Hooks
from paddle_trainer.training.tracing import Tracing


class MicroBatching:
    def __init__(self, trainer: Any, hooks: Hooks, tracing: Tracing | None) -> None:
        self._chosen: tuple[int, str] | None = None

    def set_size(self, size: int, reason: str) -> None:
        """Split at `size` from now on, whatever the arguments say."""
        self._chosen = size, reason
