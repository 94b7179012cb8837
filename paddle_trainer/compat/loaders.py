"""What Paddle's loader does not show in public."""

import inspect
import math
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.patching import EntryPoint, Subscriber
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call

DEFAULT_COLLATE = PrivateName("paddle.io.dataloader.collate:default_collate_fn", Phrase("batching without a collator"))
_FEATURE = Phrase("following a loader's batches")
_DATA_SET = PrivateAttribute("_dataset", _FEATURE)
_WORKERS = PrivateAttribute("_num_workers", _FEATURE)
_BATCH_SAMPLER = PrivateAttribute("_batch_sampler", _FEATURE)
_SIZING = Phrase("sizing the batches in shared memory")
_FLATTEN_IN_WORKER = EntryPoint("paddle.io.dataloader.worker:_flatten_batch", feature=_SIZING)
_BATCHES_AHEAD = PrivateAttribute("_outstanding_capacity", _SIZING)
_USES_SHARED_MEMORY = PrivateAttribute("_use_shared_memory", _SIZING)
_BATCHES_IN_USE = 2  # a loop holds its last batch until the next has taken its place

LoaderSettings = tuple[int, int | None]  # the number of workers, and the batch size


def data_set_of(iterator: object) -> object:
    return _DATA_SET.of(iterator)


def settings_of(iterator: object) -> LoaderSettings:
    return _WORKERS.of(iterator), getattr(_BATCH_SAMPLER.of(iterator), "batch_size", None)


def follow_batches_of_worker(note: Callable[[int, int], object]) -> None:
    """Call it in a new process. In a loader's worker, `note` gets each batch's bytes, and how many are in flight."""
    iterator = _forking_iterator()
    if iterator is None or not _USES_SHARED_MEMORY.of(iterator):
        return
    batches = _BATCHES_AHEAD.of(iterator) + _BATCHES_IN_USE

    @harmless
    def measure(flattened: Any) -> None:
        arrays, _ = flattened
        note(sum(map(_bytes_of_array, arrays)), batches)

    def flatten(call: Call, /, *args: object, **kwargs: object) -> object:
        flattened = call(*args, **kwargs)
        measure(flattened)
        return flattened

    _FLATTEN_IN_WORKER.add(Subscriber(None), flatten)


def _forking_iterator() -> object:
    """Find the iterator that has started this worker, on the parent's stack, which a forked child still has."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_worker_loop":  # it is a worker's own child
            return None
        if frame.f_code.co_name == "_init_workers" and str(frame.f_globals.get("__name__")).startswith("paddle.io."):
            return frame.f_locals.get("self")
    return None


def _bytes_of_array(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return array.nbytes
    return int(math.prod(array.shape) * array.element_size())


def keeps_batches_on_host(loader: object, device: Device) -> bool:
    """Whether arrays reach the device only in the step that uses them. On CUDA they wait in pinned memory."""
    if device.is_cpu:
        return False
    if device.is_cuda and getattr(loader, "pin_memory", False):
        return True
    places = getattr(loader, "places", None) or ()
    return any(str(place) == "Place(cpu)" for place in places)
