"""Where offloaded tensors wait: in host memory or, if the host is the device, in a file."""

import io
import math
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from paddle_trainer.compat.link import CopyStream, Transfer, empty_on_host
from paddle_trainer.compat.storage import bytes_of, flat_view, raw_bytes
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import resident_bytes, trim_heap
from paddle_trainer.language import tr
from paddle_trainer.levers.memory_errors import last_word, memory_error
from paddle_trainer.protocols import Tensor
from paddle_trainer.runtime.descriptors import OwnFile

_Buffers = defaultdict[tuple[int, object], list[Tensor]]  # by length and type

_HOST_SPARE = 0.05  # of the host's limit, left for the loader and for Python
_SIZE_BITS = 4  # a buffer's size is rounded up to so many binary digits, so that batches of other lengths can reuse it


class Stored(NamedTuple):
    """A flat tensor's copy in a store. Dropping it frees the space."""

    leaving: Transfer
    fetch: Callable[[Tensor], Transfer]  # starts to fill a flat tensor with what was stored


class HostStore:
    """Keeps tensors in a pool of buffers on the host. They are pinned where that exists, which is slow to allocate.

    It raises before the host's limit, where the kernel would kill the process.
    """

    def __init__(self) -> None:
        self._stream = CopyStream()
        self._free: _Buffers = defaultdict(list)
        self._free_since_last_pass: _Buffers = defaultdict(list)

    def begin_pass(self) -> None:
        """Give back the buffers that the last pass has not needed."""
        self._free_since_last_pass, self._free = self._free, defaultdict(list)

    def put(self, flat: Tensor) -> Stored:
        [length] = flat.shape
        buffer = self._take_buffer(_rounded_up(length), flat)
        copy = flat_view(buffer, length)

        def fetch(target: Tensor) -> Transfer:
            return self._stream.copy(copy, target)

        weakref.finalize(fetch, self._give_back, buffer)  # copies run in order, so the next may be queued at once
        return Stored(self._stream.copy(flat, copy), fetch)

    def _take_buffer(self, length: int, like: Tensor) -> Tensor:
        for free in (self._free, self._free_since_last_pass):
            if free[length, like.dtype]:
                return free[length, like.dtype].pop()
        self._make_room(length * like.element_size())
        return empty_on_host([length], like.dtype)

    def _give_back(self, buffer: Tensor) -> None:
        self._free[buffer.shape[0], buffer.dtype].append(buffer)

    def _make_room(self, size: int) -> None:
        limit = host_limits()[0]

        def is_short() -> bool:
            return limit.taken + resident_bytes() + size > (1 - _HOST_SPARE) * limit.bytes

        if is_short():
            self._free.clear()
            self._free_since_last_pass.clear()
            trim_heap()
        if is_short():
            why = tr(
                "the host has no room for {size:bytes} more of offloaded activations. {used:bytes} is in use, and its "
                "limit ({kind}) is {limit:bytes}. Give the job more host memory, set recompute_layers, or use a "
                "smaller batch.",
                size=size,
                used=limit.taken + resident_bytes(),
                kind=limit.kind,
                limit=limit.bytes,
            )
            raise memory_error("CPU", last_word(why))


def _rounded_up(length: int) -> int:
    step = 1 << max(length.bit_length() - _SIZE_BITS, 0)
    return math.ceil(length / step) * step


class FileStore:
    """Keeps tensors in a file with no name, which the system deletes when the process ends, however that happens."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._length = 0
        self._gaps: defaultdict[int, list[int]] = defaultdict(list)  # by size. Passes repeat theirs.
        self._count = 0  # of the tensors that it holds

    def begin_pass(self) -> None:
        """Write over the last pass's tensors. New pages for a file take several times as long to fill."""
        if not self._count:
            self._length = 0
            self._gaps.clear()

    @cached_property
    def _own_file(self) -> OwnFile:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder, buffering=0) as temporary:
            file = OwnFile(os.dup(temporary.fileno()))
        weakref.finalize(self, file.close)
        return file

    def put(self, flat: Tensor) -> Stored:
        size = bytes_of(flat)
        start = self._length
        if self._gaps[size]:
            start = self._gaps[size].pop()
        try:
            self._transfer(io.FileIO.write, flat, start)
        except OSError as error:
            raise OSError(
                error.errno,
                tr(
                    "Cannot offload activations to a file in {folder}, after {size:bytes}: {reason}. Make room on that "
                    "disk, choose another folder, or use a smaller batch.",
                    folder=str(self._folder),
                    size=self._length,
                    reason=error.strerror,
                ),
            ) from None
        self._length = max(self._length, start + size)

        def fetch(target: Tensor) -> Transfer:
            self._transfer(io.FileIO.readinto, target, start)
            return Transfer()

        self._count += 1
        weakref.finalize(fetch, self._give_back, start, size)
        return Stored(Transfer(), fetch)

    def _give_back(self, start: int, size: int) -> None:
        self._gaps[size].append(start)
        self._count -= 1

    def _transfer(self, move: Callable[[io.FileIO, memoryview], int | None], flat: Tensor, start: int) -> None:
        """Write or read all of a tensor. One system call moves at most 2 GiB."""
        if not self._own_file.is_open:
            raise RuntimeError(tr("The program has closed the descriptor of the file of offloaded activations."))
        file = io.FileIO(self._own_file.number, "r+", closefd=False)
        left = raw_bytes(flat)
        file.seek(start)
        while left:
            count = move(file, left)
            if not count:
                raise OSError(tr("The file of offloaded activations has been cut short."))
            left = left[count:]


Store = HostStore | FileStore
