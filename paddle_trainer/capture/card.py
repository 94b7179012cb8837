"""The whole CUDA card, other processes included, through the optional nvidia-ml-py."""

import functools
import os
from dataclasses import dataclass
from typing import Any

from paddle_trainer.capture.device import Device
from paddle_trainer.log import logger


@dataclass(frozen=True)
class CardUse:
    total: int
    used: int
    other_processes: int | None  # None where the driver's process ids are not ours, as in most containers


def read_card(device: Device) -> CardUse | None:
    """None without nvidia-ml-py or a driver, and where it is not certain which card this is."""
    nvml = _nvml() if device.is_cuda else None
    if nvml is None:
        return None
    try:
        card = _find_card(nvml, device.index)
        if card is None:
            return None
        memory = nvml.nvmlDeviceGetMemoryInfo(card)
        return CardUse(memory.total, memory.used, _held_by_others(nvml, card))
    except Exception as error:  # older packages that are also imported as pynvml answer in bytes, or lack calls
        logger.debug("Cannot read the card: %s", error)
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
    cards = [nvml.nvmlDeviceGetHandleByIndex(number) for number in range(nvml.nvmlDeviceGetCount())]
    if entry.startswith("GPU-"):  # CUDA takes any unique prefix of a UUID
        matches = [card for card in cards if nvml.nvmlDeviceGetUUID(card).startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    all_alike = len({nvml.nvmlDeviceGetName(card) for card in cards}) == 1
    same_order = all_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return cards[int(entry)] if same_order and entry.isdecimal() and int(entry) < len(cards) else None


def _held_by_others(nvml: Any, card: Any) -> int | None:
    try:
        processes = [
            *nvml.nvmlDeviceGetComputeRunningProcesses(card),
            *nvml.nvmlDeviceGetGraphicsRunningProcesses(card),
        ]
    except nvml.NVMLError:
        return None
    held = {process.pid: process.usedGpuMemory for process in processes}
    if os.getpid() not in held or None in held.values():
        return None
    return int(sum(held.values()) - held[os.getpid()])
