"""Where offloaded tensors wait: in host memory or, if the host is the device, in a file."""

import io
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from paddle_trainer.compat.storage import bytes_of, copy_on_host, raw_bytes
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.protocols import Tensor
from paddle_trainer.runtime.descriptors import OwnFile
from paddle_trainer.units import format_bytes

Fetch = Callable[[Tensor], object]  # fills a flat tensor with what was stored. Dropping it frees the space.

_HOST_SPARE = 0.05  # of the host's limit, left for the loader and for Python


class HostStore:
    """Keeps tensors in host memory. It raises before the host's limit, where the kernel would kill the process."""

    def put(self, flat: Tensor) -> Fetch:
        limit = host_limits()[0]
        used = limit.taken + resident_bytes()
        if used + bytes_of(flat) > (1 - _HOST_SPARE) * limit.bytes:
            raise MemoryError(
                f"Out of memory error on CPU: the host has no room for {format_bytes(bytes_of(flat))} more of "
                f"offloaded activations. {format_bytes(used)} is in use, and its limit ({limit.kind}) is "
                f"{format_bytes(limit.bytes)}. Give the job more host memory, set recompute_layers, or use a smaller "
                "batch."
            )
        copy = copy_on_host(flat)
        return lambda target: target.copy_(copy, True)


class FileStore:
    """Keeps tensors in a file with no name, which the system deletes when the process ends, however that happens."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._length = 0
        self._gaps: defaultdict[int, list[int]] = defaultdict(list)  # by size. Passes repeat theirs.

    @cached_property
    def _own_file(self) -> OwnFile:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder, buffering=0) as temporary:
            file = OwnFile(os.dup(temporary.fileno()))
        weakref.finalize(self, file.close)
        return file

    def put(self, flat: Tensor) -> Fetch:
        size = bytes_of(flat)
        start = self._length
        if self._gaps[size]:
            start = self._gaps[size].pop()
        try:
            self._transfer(io.FileIO.write, flat, start)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot offload activations to a file in {self._folder}, after {format_bytes(self._length)}: "
                f"{error.strerror}. Make room on that disk, choose another output_dir, or use a smaller batch.",
            ) from None
        self._length = max(self._length, start + size)

        def fetch(target: Tensor) -> None:
            self._transfer(io.FileIO.readinto, target, start)

        weakref.finalize(fetch, self._gaps[size].append, start)
        return fetch

    def _transfer(self, move: Callable[[io.FileIO, memoryview], int | None], flat: Tensor, start: int) -> None:
        """Write or read all of a tensor. One system call moves at most 2 GiB."""
        if not self._own_file.is_open:
            raise RuntimeError("The program has closed the descriptor of the file of offloaded activations.")
        file = io.FileIO(self._own_file.number, "r+", closefd=False)
        left = raw_bytes(flat)
        file.seek(start)
        while left:
            count = move(file, left)
            if not count:
                raise OSError("The file of offloaded activations has been cut short.")
            left = left[count:]


Store = HostStore | FileStore
