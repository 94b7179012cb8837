"""The whole card, other processes included. For CUDA that takes the optional nvidia-ml-py."""

import functools
import os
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
    """None without nvidia-ml-py or a driver, and where it is not certain which card this is."""
    if (used := device.used()) is not None and (total := device.capacity()):
        return CardUse(total, used)
    nvml = _nvml() if device.is_cuda else None
    if nvml is None:
        return None
    try:
        card = _find_card(nvml, device.index)
        if card is None:
            return None
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        return CardUse(memory.total, memory.used, *_held_by_processes(nvml, card))
    except Exception as error:  # older packages that are also imported as pynvml answer in bytes, or lack calls
        logger.debug("Cannot read the GPU: %s", error)
        return None


class Utilisation:
    """The percentage of the last moments in which the card ran a kernel, of any process."""

    def __init__(self, device: Device) -> None:
        self._index = device.index
        self._nvml = _nvml() if device.is_cuda else None
        self._card: Any = None

    def read(self) -> int | None:
        if self._nvml is None:
            return None
        try:
            self._card = _find_card(self._nvml, self._index) if self._card is None else self._card
            return int(self._nvml.nvmlDeviceGetUtilizationRates(self._card).gpu)
        except Exception as error:  # as for a slice under MIG, or a card that was not found
            logger.debug("Cannot read the GPU's utilisation: %s", error)
            self._nvml = None
            return None


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        logger.debug("nvidia-ml-py is not usable: %s", error)
        return None
    return pynvml


def _find_card(nvml: Any, index: int) -> Any:
    """NVML numbers all cards in bus order. CUDA numbers the visible ones, by default with the fastest first."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in visible.split(",")] if visible is not None else None
    if entries is not None and index >= len(entries):
        return None
    entry = str(index) if entries is None else entries[index]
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
            doubts += [] if error.value == _NO_PERMISSION else [len(cards)]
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
