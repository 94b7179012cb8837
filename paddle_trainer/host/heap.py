"""Reads the C heap, which tells memory that is in use from memory that was freed and that malloc keeps."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from paddle_trainer.units import MIB

_FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
_LEAST_USED = 8 * MIB  # importing Paddle takes more, unless jemalloc or tcmalloc has taken malloc's place
_WRAPS_AT = 1 << 32


class HeapLevel(NamedTuple):
    used: int
    free: int


class HeapGauge:
    """Asks glibc. `read` is native and keeps the GIL. It walks every free block, which can take milliseconds."""

    def __init__(self, read: Callable[[], Any], *, wraps: bool) -> None:
        self.read = read
        self._wraps = wraps
        self._last = HeapLevel(0, 0)

    def level(self, reading: Any) -> HeapLevel:
        level = HeapLevel(used=reading.uordblks + reading.hblkhd, free=reading.fordblks)
        if self._wraps:
            level = self._last = HeapLevel(*map(_nearest, level, self._last))
        return level


def _nearest(wrapped: int, last: int) -> int:
    """Undo the overflow of a 32-bit counter that has moved by less than 2 GiB. Only its changes are ever used."""
    half = _WRAPS_AT // 2
    return last + (wrapped - last + half) % _WRAPS_AT - half


@functools.cache
def open_heap_gauge() -> HeapGauge | None:
    """Return None unless this process allocates with glibc."""
    if sys.platform != "linux":
        return None
    library = ctypes.PyDLL(None)
    for name, counter in (("mallinfo2", ctypes.c_size_t), ("mallinfo", ctypes.c_uint)):  # the first came in glibc 2.33
        if hasattr(library, name):
            read = library[name]
            read.restype = type(name, (ctypes.Structure,), {"_fields_": [(field, counter) for field in _FIELDS]})
            gauge = HeapGauge(read, wraps=counter is ctypes.c_uint)
            return gauge if abs(gauge.level(read()).used) >= _LEAST_USED else None
    return None
