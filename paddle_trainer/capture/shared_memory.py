"""Sets the size of /dev/shm against the batches that a loader's workers pass through it.

A worker that overfills it dies of a bus error, often before any batch has arrived. So each worker notes the size of
its batches, in a page that it shares with its parent. That page is not in /dev/shm.
"""

import functools
import mmap
import os
import shutil

from paddle_trainer.compat.loaders import follow_batches_of_worker
from paddle_trainer.log import harmless
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import SharedMemory

_FOLDER = "/dev/shm"
_BATCH_BYTES, _BATCHES = range(2)


class _LargestBatches:
    """The batches of the loader that needs most."""

    def __init__(self) -> None:
        self.figures = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")
        when_forked(self._listen)

    @harmless
    def _listen(self) -> None:
        follow_batches_of_worker(self._note)

    def _note(self, batch_bytes: int, batches: int) -> None:
        if batch_bytes * batches > self.figures[_BATCH_BYTES] * self.figures[_BATCHES]:
            self.figures[_BATCH_BYTES], self.figures[_BATCHES] = batch_bytes, batches


@functools.cache
def watch_workers_batches() -> _LargestBatches:
    """Call it before a loader starts its workers."""
    return _LargestBatches()


@harmless
def describe_shared_memory() -> SharedMemory | None:
    try:
        usage = shutil.disk_usage(_FOLDER)
    except OSError:
        return None
    if not usage.total:  # it is mounted without a limit
        return None
    figures = watch_workers_batches().figures
    ranks = os.environ.get("PADDLE_LOCAL_SIZE", "")  # the launcher sets it
    return SharedMemory(
        bytes=usage.total,
        free=usage.free,
        batch_bytes=figures[_BATCH_BYTES] or None,
        batches=figures[_BATCHES],
        ranks=int(ranks) if ranks.isdecimal() else 1,
    )
