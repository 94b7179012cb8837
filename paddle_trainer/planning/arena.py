"""Keeps a device's cache as a budget's margin assumes it to be."""

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.device import PADDLE_ERRORS
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.levers.device_errors import CachingOff
from paddle_trainer.planning.allocator import CacheLayout
from paddle_trainer.units import FLOAT32_BYTES

_SPARE = 0.02  # of the limit, for what is allocated beside the chunks


class Arena:
    """Lays a device's cache out, so that a step's large tensors share one chunk and nothing else is in it.

    Left alone, the allocator reserves a chunk for each large tensor. A small one that outlives the step, such as the
    next batch, is then cut from a large chunk that happens to be free, and the rest of that chunk is lost.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._recorder = get_recorder()
        self._uncached = CachingOff(self._recorder)
        self.is_whole = True  # False if a tensor that pins an earlier chunk has left too little room for it
        self._has_run_a_pass = False
        self._laid_out: tuple[CacheLayout, int | None] | None = None  # with the bytes that were then reserved
        self._stop_caching()  # the first pass makes the gradients, and whatever a model keeps

    def close(self) -> None:
        self._uncached.stop()
        self._recorder.release_cache()

    def _stop_caching(self) -> None:
        """Give each tensor a chunk of its own, so that those that stay pin nothing. That is slow."""
        self._uncached.start()
        self._recorder.release_cache()

    def after_pass(self, *, will_grow: bool) -> None:
        """Note that a pass has run. Memory `will_grow` if the optimizer has yet to make its state."""
        self._has_run_a_pass = True
        if will_grow:
            self.do_without()

    def do_without(self) -> None:
        """Give up the cache until the next `lay_out`. A pass then has no gaps."""
        if not self._uncached.is_started:
            self._stop_caching()
        self._laid_out = None
        self.is_whole = True

    def lay_out(self, chunks: CacheLayout | None) -> None:
        """Reserve the chunks, unless they are still as they were left. They are None if there is no forecast."""
        recorder = self._recorder
        if not self._has_run_a_pass or self._laid_out == (chunks, recorder.reserved_bytes()):
            return
        self._uncached.stop()
        if chunks or self._laid_out:
            recorder.release_cache()
        self._laid_out = None
        if chunks:
            self._reserve(chunks)
            self._laid_out = chunks, recorder.reserved_bytes()

    def _reserve(self, chunks: CacheLayout) -> None:
        try:
            with self._recorder.unrecorded():
                held = [paddle.empty([size // FLOAT32_BYTES], "float32") for size in chunks.small]
                left = self._limit - (self._recorder.reserved_bytes() or 0)
                self.is_whole = left >= chunks.arena * (1 - _SPARE)
                room = max(left - round(_SPARE * self._limit), min(left, chunks.arena))
                size = chunks.arena_within(room)
                if size > 0 and self.is_whole:
                    held.append(paddle.empty([size // FLOAT32_BYTES], "float32"))
                held.clear()
        except PADDLE_ERRORS as error:  # another process has taken the room. The pass may yet find enough.
            if not is_out_of_memory(error):
                raise
