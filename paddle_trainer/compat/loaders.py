"""What Paddle's loader does not show in public."""

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.private import PrivateAttribute, PrivateName

DEFAULT_COLLATE = PrivateName("paddle.io.dataloader.collate:default_collate_fn", "batching without a collator")
_FEATURE = "following a loader's batches"
_DATA_SET = PrivateAttribute("_dataset", _FEATURE)
_WORKERS = PrivateAttribute("_num_workers", _FEATURE)
_BATCH_SAMPLER = PrivateAttribute("_batch_sampler", _FEATURE)

LoaderSettings = tuple[int, int | None]  # the number of workers, and the batch size


def data_set_of(iterator: object) -> object:
    return _DATA_SET.of(iterator)


def settings_of(iterator: object) -> LoaderSettings:
    return _WORKERS.of(iterator), getattr(_BATCH_SAMPLER.of(iterator), "batch_size", None)


def keeps_batches_on_host(loader: object, device: Device) -> bool:
    """Whether arrays reach the device only in the step that uses them. On CUDA they wait in pinned memory."""
    if device.is_cpu:
        return False
    if device.is_cuda and getattr(loader, "pin_memory", False):
        return True
    places = getattr(loader, "places", None) or ()
    return any(str(place) == "Place(cpu)" for place in places)
