"""The device's copy of a batch that the loader has left in pinned memory, as it does on CUDA.

No device counter includes the batch itself. Its copy is made once the pass has begun, and would pass for activations.
"""

from collections.abc import Sequence

from paddle_trainer.capture.census import Tally
from paddle_trainer.compat.device import Device, is_pinned
from paddle_trainer.compat.storage import bytes_of, storage_of
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Tensor


class PinnedBatch:
    """The tensors that were pinned as a pass began.

    A Trainer copies them all before it calls the model. In any other loop, the first operator that takes one moves it
    to the device in place.
    """

    def __init__(self, tensors: Sequence[Tensor], device: Device) -> None:
        self._tensors = tensors
        self._device = device

    def moved_bytes(self) -> int:
        if not self._tensors:
            return 0
        return Tally(self._device).add(self._tensors)

    def copied_bytes(self) -> int:
        """Those of the tensors that are still pinned, if the program copies its batches. It does unless some moved."""
        if self.moved_bytes():
            return 0
        return sum(map(bytes_of, self._tensors))


NOT_PINNED = PinnedBatch((), Device("cpu"))


def find_pinned(batch: object, device: Device) -> PinnedBatch:
    if device.is_cpu:
        return NOT_PINNED
    pinned = [tensor for tensor in tensors_in(batch) if storage_of(tensor) and is_pinned(tensor)]
    return PinnedBatch(pinned, device)
