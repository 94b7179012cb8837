"""The device that this process trains on, and the calls that read its allocator."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle.base import core

from paddle_trainer.units import MIB


@dataclass(frozen=True)
class Counter:
    """One of Paddle's byte counters. Any call may raise on a build that lacks it."""

    current: Callable[[], int]
    peak: Callable[[], int]
    reset_peak: Callable[[], None]


def _missing() -> None:
    raise NotImplementedError


def _counter(owner: object, names: tuple[str, str, str], *arguments: object) -> Counter:
    calls = [partial(getattr(owner, name), *arguments) if hasattr(owner, name) else _missing for name in names]
    return Counter(*calls)  # type: ignore[arg-type]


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

    def allocated(self) -> Counter:
        return self._counter("allocated")

    def reserved(self) -> Counter:
        return self._counter("reserved")

    def _counter(self, what: str) -> Counter:
        if self.is_cuda:
            # Not `reset_peak_memory_stats`: it ignores its device, and leaves the reserved peak alone.
            names = (f"memory_{what}", f"max_memory_{what}", f"reset_max_memory_{what}")
            return _counter(paddle.device.cuda, names, self.index)
        stat = "host_memory_stat" if self.is_cpu else "device_memory_stat"
        names = (f"{stat}_current_value", f"{stat}_peak_value", f"{stat}_reset_peak_value")
        return _counter(core, names, what.capitalize(), self.index)

    def synchronize(self) -> None:
        if not self.is_cpu:
            paddle.device.synchronize(str(self))

    def empty_cache(self) -> None:
        if self.is_cuda:
            paddle.device.cuda.empty_cache()
        elif not self.is_cpu and hasattr(paddle.device, "empty_cache"):
            paddle.device.empty_cache()

    def holds(self, tensor: paddle.Tensor) -> bool:
        place = tensor.place
        return bool(place.is_cpu_place()) if self.is_cpu else not (place.is_cpu_place() or place.is_cuda_pinned_place())

    def name(self) -> str | None:
        return getattr(self._properties(), "name", None) or None

    def capacity(self) -> int | None:
        """What Paddle may use of it. None for a CPU, and for a device that does not tell."""
        total = getattr(self._properties(), "total_memory", 0)
        allowed = (read_flag("FLAGS_gpu_memory_limit_mb") or 0) * MIB if self.is_cuda else 0
        return min((size for size in (total, allowed) if size), default=None)

    def _properties(self) -> object:
        with contextlib.suppress(Exception):  # each build fails in its own way
            if self.is_cuda:
                return paddle.device.cuda.get_device_properties(self.index)
            if not self.is_cpu:
                return core.get_device_properties(self.kind, self.index)  # the public call refuses plug-ins
        return None


def read_flag(name: str) -> Any:
    """None for a flag that this build lacks."""
    try:
        return paddle.get_flags(name)[name]
    except (ValueError, RuntimeError):
        return None


def current_device() -> Device:
    kind, _, index = paddle.get_device().partition(":")
    if kind == "gpu" and paddle.device.cuda.device_count() == 0:
        return Device("cpu")
    return Device(kind, int(index or 0))
