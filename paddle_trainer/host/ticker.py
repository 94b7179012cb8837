"""A background thread that sleeps between calls."""

import threading
from collections.abc import Callable

from paddle_trainer.log import harmless


class Ticker:
    def __init__(self, name: str, seconds: float, tick: Callable[[], object]) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(seconds, harmless(tick)), name=f"paddle-trainer-{name}", daemon=True
        )
        self._thread.start()

    def _run(self, seconds: float, tick: Callable[[], object]) -> None:
        while not self._stopping.wait(seconds):
            tick()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()
