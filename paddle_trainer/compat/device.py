"""The device that this process trains on, and the calls that read its allocator."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import paddle

from paddle_trainer.compat.capacity import plug_in_capacity
from paddle_trainer.compat.private import PrivateName, PrivateSymbol
from paddle_trainer.language import Phrase
from paddle_trainer.log import FeatureOffError, harmless
from paddle_trainer.protocols import Call, Tensor
from paddle_trainer.units import MIB

# What Paddle raises for a driver's error. After one in a kernel, every call on the device raises it, and giving memory
# back to the device aborts the process.
DeviceError = OSError
# Each build has its own way to say that it cannot do something.
PADDLE_ERRORS = (AssertionError, AttributeError, MemoryError, OSError, RuntimeError, SystemError, TypeError, ValueError)

_COUNTING = Phrase("counting the memory of tensors")
_EXTENSION = PrivateName("paddle.base:libpaddle", _COUNTING)  # `core` has its names too, and Paddle calls them there
_CORE = PrivateName("paddle.base:core", Phrase("keeping Paddle's own peaks and the count of retries right"))
_DEVICE_PROPERTIES = PrivateName(
    "paddle.base.core:get_device_properties", Phrase("reading a plug-in device's capacity")
)
_DYNAMIC_MODE = PrivateName("paddle.base.dygraph:guard", Phrase("a budget for a static graph"))
_IS_CAPTURING = PrivateName("paddle.base.core:is_cuda_graph_capturing", Phrase("leaving CUDA graphs alone"))
# Python can set this flag only through the environment, at the start. The allocator reads it at each free.
_FREE_IDLE_CHUNK = PrivateSymbol(
    "_ZN12paddle_flags21FLAGS_free_idle_chunkE",
    Phrase("turning the allocator's cache off"),
    on_windows="?FLAGS_free_idle_chunk@paddle_flags@@3_NA",
)

_earlier_flags: list[bool] = []
_predictors_device: list["Device"] = []


@dataclass(frozen=True)
class Counter:
    """One of Paddle's byte counters. Any call may raise on a build that lacks it."""

    current: Callable[[], int]
    peak: Callable[[], int]
    reset_peak: Callable[[], None]


def _cannot_reset(*_: object) -> NoReturn:
    raise NotImplementedError


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "gpu", "xpu", or a plug-in's name
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.is_cpu else f"{self.kind}:{self.index}"

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.kind == "gpu"

    @property
    def is_plug_in(self) -> bool:
        return self.kind not in ("cpu", "gpu", "xpu")

    def allocated(self) -> Counter:
        return self._counter("Allocated")

    def reserved(self) -> Counter:
        return self._counter("Reserved")

    def _counter(self, stat: str) -> Counter:
        """Take the calls from the extension module itself, where `answer_for_peak` has not replaced them."""
        prefix = "host_memory_stat" if self.is_cpu else "device_memory_stat"
        extension = _EXTENSION.value
        try:
            current = getattr(extension, f"{prefix}_current_value")
            peak = getattr(extension, f"{prefix}_peak_value")
        except AttributeError as error:
            raise FeatureOffError(_COUNTING, f"{prefix}_current_value") from error
        reset = getattr(extension, f"{prefix}_reset_peak_value", _cannot_reset)  # Paddle 2 has none
        return Counter(*(partial(call, stat, self.index) for call in (current, peak, reset)))

    @harmless
    def answer_for_peak(self, stat: str, read: Callable[[], int], reset: Callable[[], None]) -> None:
        """From now on, answer the program's calls of `max_memory_allocated` and its kin, in any spelling or thread."""
        core = _CORE.value

        def answer(ours: Callable[[], object], theirs: Call, *asked: object) -> object:
            return ours() if asked == (stat, self.index) else theirs(*asked)

        for name, ours in (("device_memory_stat_peak_value", read), ("device_memory_stat_reset_peak_value", reset)):
            setattr(core, name, partial(answer, ours, getattr(core, name)))

    def synchronize(self) -> None:
        if not self.is_cpu:
            paddle.device.synchronize(str(self))

    def wait(self) -> bool:
        """Wait for all queued work, and say whether the device still works. The program will meet an error itself."""
        try:
            self.synchronize()
        except DeviceError:
            return False
        return True

    def wait_for_compute(self) -> None:
        """Like `wait`, but not for transfers: a pipeline's peer may send only after this rank's next move."""
        if not self.is_cpu and not (self.is_cuda and _IS_CAPTURING.exists and _IS_CAPTURING()):
            with contextlib.suppress(DeviceError):
                paddle.device.current_stream(str(self)).synchronize()

    def zeros(self, size: int) -> object:
        """Make a tensor of so many bytes here, whichever device and mode Paddle is set to."""
        with in_dynamic_mode():
            if self == paddles_device():  # a kernel does not wait for the device, as a copy does
                return paddle.zeros([size // 4], "float32")
            return paddle.to_tensor(np.zeros(size // 4, "float32"), place=str(self))

    def empty_cache(self) -> None:
        if self.is_cuda:
            paddle.device.cuda.empty_cache()
        elif not self.is_cpu and hasattr(paddle.device, "empty_cache"):
            paddle.device.empty_cache()

    def holds(self, tensor: Tensor) -> bool:
        return is_on_host(tensor) == self.is_cpu

    def name(self) -> str | None:
        return getattr(self._properties(), "name", None) or None

    def capacity(self) -> int | None:
        """What Paddle may use of it. None for a CPU, and for a device that does not tell."""
        total = self._xpu_memory("total") or getattr(self._properties(), "total_memory", 0)
        if not (total or self.is_cpu or self.is_cuda):
            total = plug_in_capacity(self.kind, self.index)
        allowed = (read_flag("FLAGS_gpu_memory_limit_mb") or 0) * MIB if self.is_cuda else 0
        return min((size for size in (total, allowed) if size), default=None)

    def used(self) -> int | None:
        """By all processes, where Paddle itself can tell. A CUDA card is read through `card`."""
        return self._xpu_memory("used")

    def _xpu_memory(self, what: str) -> int | None:
        if self.kind == "xpu":
            with contextlib.suppress(*PADDLE_ERRORS):  # Paddle 2 lacks the calls, and the driver may refuse
                return int(getattr(paddle.device.xpu, f"memory_{what}")(self.index))
        return None

    def _properties(self) -> object:
        with contextlib.suppress(*PADDLE_ERRORS):
            if self.is_cuda:
                return paddle.device.cuda.get_device_properties(self.index)
            if not self.is_cpu:
                return _DEVICE_PROPERTIES(self.kind, self.index)  # the public call refuses plug-ins
        return None


def is_on_host(tensor: Tensor) -> bool:
    return bool(tensor.place.is_cpu_place()) or is_pinned(tensor)


def is_pinned(tensor: Tensor) -> bool:
    """In page-locked host memory, where a loader leaves its batches for a GPU or an XPU."""
    place = tensor.place
    return bool(place.is_cuda_pinned_place() or (hasattr(place, "is_xpu_pinned_place") and place.is_xpu_pinned_place()))


def has_passed(event: Any) -> bool:
    """Whether the device has got to an event. One that has failed never will."""
    try:
        return bool(event.query())
    except DeviceError:
        return False


@harmless
def around_empty_cache(around: Callable[[], contextlib.ContextDecorator]) -> None:
    """From now on, put a context around each of the program's calls of `empty_cache`, in any spelling or thread."""
    core = _CORE.value
    for name in ("cuda_empty_cache", "xpu_empty_cache", "device_empty_cache"):
        if hasattr(core, name):
            setattr(core, name, around()(getattr(core, name)))


def read_flag(name: str) -> Any:
    """None for a flag that this build lacks."""
    try:
        return paddle.get_flags(name)[name]
    except (ValueError, RuntimeError):
        return None


def is_caching() -> bool:
    """False inside `not_caching`."""
    return not _earlier_flags


def can_stop_caching() -> bool:
    return _FREE_IDLE_CHUNK.exists


@contextlib.contextmanager
def not_caching() -> Iterator[None]:
    """Inside, the allocator gives a chunk back to the device as soon as it is empty."""
    flag = _FREE_IDLE_CHUNK.value
    _earlier_flags.append(flag.value)
    flag.value = True
    try:
        yield
    finally:
        flag.value = _earlier_flags.pop()  # right even if two of these do not end in order


def in_dynamic_mode() -> contextlib.AbstractContextManager[object]:
    """Inside, operators run at once, even in a program that builds a static graph."""
    if paddle.in_dynamic_mode():
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[object] = _DYNAMIC_MODE()
    return guard


def current_device() -> Device:
    """Return the device that the process works on."""
    return _predictors_device[-1] if _predictors_device else paddles_device()


@contextlib.contextmanager
def working_on(device: Device) -> Iterator[None]:
    """For a process that only runs predictors, which choose their own device. To touch another would set it up."""
    _predictors_device.append(device)
    try:
        yield
    finally:
        _predictors_device.pop()


def paddles_device() -> Device:
    """Return the device that Paddle is set to."""
    kind, _, index = paddle.get_device().partition(":")
    if kind == "gpu" and paddle.device.cuda.device_count() == 0:
        return Device("cpu")
    return Device(kind, int(index or 0))
