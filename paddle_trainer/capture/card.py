"""The whole card, other processes included. For CUDA that takes the optional nvidia-ml-py."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paddle_trainer.compat.device import Device
from paddle_trainer.log import logger

_NO_PERMISSION = 4  # NVML_ERROR_NO_PERMISSION


@dataclass(frozen=True)
class CardUse:
    total: int
    used: int
    # None where the driver's process ids are not ours, as in most containers. The rest of `used` is the driver's own.
    this_process: int | None = None
    other_processes: int | None = None


def read_card(device: Device) -> CardUse | None:
    """Read the whole card. None without nvidia-ml-py or a driver, or if it is not certain which card this is."""
    used, total = device.used(), device.capacity()
    if used is not None and total:
        return CardUse(total, used)
    nvml = _nvml() if device.is_cuda else None
    if nvml is None:
        return None
    with _unless_nvml_fails():
        card = _find_card(nvml, device.index)
        if card is not None:
            memory = nvml.nvmlDeviceGetMemoryInfo(card)
            return CardUse(memory.total, memory.used, *_held_by_processes(nvml, card))
    return None


@contextlib.contextmanager
def _unless_nvml_fails() -> Iterator[None]:
    """Skip the rest of the block on any error: several packages are imported as pynvml, and each fails its own way."""
    try:
        yield
    except Exception:
        logger.debug("NVML failed", exc_info=True)


class Utilisation:
    """The percentage of the last moments in which the card ran a kernel, of any process."""

    def __init__(self, device: Device) -> None:
        self._index = device.index
        self._nvml = _nvml() if device.is_cuda else None
        self._card: Any = None

    def read(self) -> int | None:
        if self._nvml is None:
            return None
        with _unless_nvml_fails():  # as for a slice under MIG, or a card that was not found
            if self._card is None:
                self._card = _find_card(self._nvml, self._index)
            return int(self._nvml.nvmlDeviceGetUtilizationRates(self._card).gpu)
        self._nvml = None
        return None


@functools.cache
def _nvml() -> Any:
    with _unless_nvml_fails():
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


def _find_card(nvml: Any, index: int) -> Any:
    """NVML numbers all cards in bus order. CUDA numbers the visible ones, by default with the fastest first."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = str(index)
    if visible is not None:
        entries = visible.split(",")
        if index >= len(entries):
            return None
        entry = entries[index].strip()
    if entry.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(entry)
    card = _whole_card(nvml, entry)
    return None if card is None or _is_sliced(nvml, card) else card


def _whole_card(nvml: Any, entry: str) -> Any:
    cards, numbered = _open_cards(nvml)
    if entry.startswith("GPU-"):  # CUDA takes any unique prefix of a UUID
        matches = [card for card in cards if nvml.nvmlDeviceGetUUID(card).startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    all_alike = len({nvml.nvmlDeviceGetName(card) for card in cards}) == 1
    same_order = all_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return cards[int(entry)] if same_order and entry.isdecimal() and int(entry) < numbered else None


def _open_cards(nvml: Any) -> tuple[list[Any], int]:
    """Those that open, and how many of the first are sure to have CUDA's numbers.

    CUDA does not count a card that this process may not use. It may or may not count one that fails in another way.
    """
    cards: list[Any] = []
    doubts: list[int] = []
    for number in range(nvml.nvmlDeviceGetCount()):
        try:
            cards.append(nvml.nvmlDeviceGetHandleByIndex(number))
        except nvml.NVMLError as error:
            if error.value != _NO_PERMISSION:
                doubts.append(len(cards))
    return cards, min(doubts, default=len(cards))


def _is_sliced(nvml: Any, card: Any) -> bool:
    """Under MIG this process has one slice, and the card's figures are those of all slices."""
    try:
        return bool(nvml.nvmlDeviceGetMigMode(card)[0])
    except nvml.NVMLError:  # most cards have no MIG
        return False


def _held_by_processes(nvml: Any, card: Any) -> tuple[int | None, int | None]:
    """By this one, and by all others."""
    try:
        processes = [
            *nvml.nvmlDeviceGetComputeRunningProcesses(card),
            *nvml.nvmlDeviceGetGraphicsRunningProcesses(card),
        ]
    except nvml.NVMLError:
        return None, None
    held = {process.pid: process.usedGpuMemory for process in processes}
    if os.getpid() not in held or None in held.values():
        return None, None
    return held.pop(os.getpid()), sum(held.values())
