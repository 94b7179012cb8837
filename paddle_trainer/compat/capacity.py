"""The capacity of a plug-in device that has no properties, as all do on Paddle 2 and many on Paddle 3.

Every plug-in tells Paddle its total memory, but Paddle has no call that passes it on to Python.
"""

import ctypes
import functools
import pkgutil

import paddle

from paddle_trainer.compat.private import PrivateName


class _PrivateFunction(PrivateName):
    """A C++ function that returns nothing, by its mangled name."""

    def _find(self) -> object:
        extension = pkgutil.resolve_name("paddle.base:libpaddle")
        function = ctypes.CDLL(extension.__file__)[self.path]
        function.restype = None
        return function


# phi::DeviceManager::MemoryStats(const Place&, size_t* total, size_t* free)
_MEMORY_STATS = _PrivateFunction(
    "_ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_", "reading a plug-in device's capacity"
)


@functools.cache
def plug_in_capacity(kind: str, index: int) -> int:
    """Return the device's bytes, or 0 if it is no plug-in or does not tell."""
    if kind not in (paddle.device.get_all_custom_device_type() or ()) or not _MEMORY_STATS.exists:
        return 0
    place = paddle.CustomPlace(kind, index)
    try:  # A failed device throws, and an exception of C++ that passes through ctypes aborts the process.
        paddle.device.synchronize(place)
    except OSError:
        return 0
    total, free = ctypes.c_size_t(), ctypes.c_size_t()
    _MEMORY_STATS(_native_object(place), ctypes.byref(total), ctypes.byref(free))
    return total.value


def _native_object(bound: object) -> ctypes.c_void_p:
    """Return the address of the C++ object behind one of pybind11's, which keeps it right after Python's header."""
    return ctypes.c_void_p.from_address(id(bound) + object.__basicsize__)
