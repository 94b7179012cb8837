"""Where Paddle's loader leaves its batches."""

from paddle_trainer.compat.device import Device


def keeps_batches_on_host(loader: object, device: Device) -> bool:
    """Whether arrays reach the device only in the step that uses them. On CUDA they wait in pinned memory."""
    if device.is_cpu:
        return False
    if device.is_cuda and getattr(loader, "pin_memory", False):
        return True
    places = getattr(loader, "places", None) or ()
    return any(str(place) == "Place(cpu)" for place in places)
