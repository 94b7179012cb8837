"""Open files of ours, in a program that may close every descriptor and reuse its number."""

import functools
import os
import sys
import threading
from pathlib import Path

from paddle_trainer.runtime.threads import OWN_SIGNAL, when_forked

if sys.platform != "win32":
    import fcntl
    import resource

STANDARD_ERROR = 2
_USUAL_LIMIT = 1024
_LEFT_TO_US = 128
_USUAL_KERNEL_FILE = 4096  # bytes


def file_behind_standard_error() -> str:
    """A name for it, which changes if the program closes or redirects it."""
    try:
        status = os.fstat(STANDARD_ERROR)
    except OSError:
        return "none"
    return f"{status.st_dev}:{status.st_ino}"


def moved_up(number: int) -> int:
    """Give an open file a high number. The system hands out the lowest, so the program's files do not get there."""
    if sys.platform == "win32":
        return number
    highest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _USUAL_LIMIT)
    try:
        high = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, max(highest - _LEFT_TO_US, highest // 2))
    except OSError:  # they are all taken
        return number
    os.close(number)
    return high


_owners: dict[int, "OwnFile"] = {}  # by number, the last of ours to get it


class OwnFile:
    """Takes over an open descriptor, and can tell whether its `number` is still that file's."""

    def __init__(self, number: int) -> None:
        self.number = moved_up(number)
        _owners[self.number] = self
        if sys.platform == "linux":
            # The mark is the signal for O_ASYNC, which is off. To compare inodes would flush a file on NFS.
            fcntl.fcntl(self.number, fcntl.F_SETSIG, OWN_SIGNAL)
            self._read_mark = functools.partial(fcntl.fcntl, self.number, fcntl.F_GETSIG)
        else:
            self._read_mark = lambda: os.fstat(self.number).st_ino
        self._mark = self._read_mark()

    @property
    def is_open(self) -> bool:
        try:
            return self._read_mark() == self._mark and _owners[self.number] is self
        except OSError:
            return False

    def close(self) -> None:
        if self.is_open:
            os.close(self.number)


class Descriptor:
    """A file that is opened again if the program has closed it. Ask for its `number` before each use."""

    def __init__(self, path: Path, flags: int, offset: int | None = None) -> None:
        """Without an offset, it starts at the file's end."""
        self._path, self._offset = path, offset
        self._flags = flags & ~(os.O_CREAT | os.O_EXCL)
        self._reopening = threading.RLock()
        self._file = self._open(flags)

    def _open(self, flags: int) -> OwnFile:
        file = OwnFile(os.open(self._path, flags | getattr(os, "O_BINARY", 0), 0o666))
        if self._offset is None:
            os.lseek(file.number, 0, os.SEEK_END)
        else:
            os.lseek(file.number, self._offset, os.SEEK_SET)
        return file

    @property
    def is_open(self) -> bool:
        return self._file.is_open

    def number(self) -> int:
        if not self._file.is_open:
            with self._reopening:
                if not self._file.is_open:
                    self._file = self._open(self._flags)
        return self._file.number

    def close(self) -> None:
        self._file.close()


class _KernelFiles:
    """Files of /proc and /sys, which stay open while a thread of ours may read them. To open one each time would take
    a low number, which the program could close and reuse before that thread closes it."""

    def __init__(self) -> None:
        self._files: dict[Path, Descriptor] = {}
        self._readers: set[object] = set()

    def keep_open_for(self, reader: object) -> None:
        self._readers.add(reader)

    def release(self, reader: object) -> None:
        self._readers.discard(reader)
        if not self._readers:
            self.close()

    def close(self) -> None:
        self._readers.clear()
        while self._files:
            self._files.popitem()[1].close()

    def read(self, path: Path) -> str:
        """Empty if it cannot be read."""
        try:
            if not self._readers:
                return path.read_text(errors="replace")
            if path not in self._files:
                self._files[path] = Descriptor(path, os.O_RDONLY, 0)
            return _read_at_once(self._files[path].number()).decode(errors="replace")
        except OSError:
            return ""


def _read_at_once(descriptor: int) -> bytes:
    """One read gives the figures of one moment. Its buffer starts small, since memory may have just run out."""
    size = _USUAL_KERNEL_FILE
    while True:
        content = os.pread(descriptor, size, 0)
        if len(content) < size:
            return content
        size *= 4


kernel_files = _KernelFiles()
when_forked(kernel_files.close)  # those under /proc/self are the parent's
