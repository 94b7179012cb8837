"""A split backbone for a forecast's probes, whose allocations must be the same in number whatever the batch's size.

It runs just two slices, and fills in the other rows. So its results are of no use, but its peak is the real one's.
"""

import contextlib

import paddle

from paddle_trainer.levers.micro_batch.backbone import Backbone
from paddle_trainer.levers.micro_batch.split_call import BatchedCall, Gradients, SplitCall
from paddle_trainer.protocols import Tensor


class SampledBackbone(Backbone):
    """Set `size` to the rows of a slice before each probe. It does not shrink."""

    def __init__(self, *, keeps_gradients: bool) -> None:
        super().__init__(self, keeps_gradients=keeps_gradients)
        self.size: int | None = None

    def attempting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def shrink(self, error: Exception, rows: int) -> bool:
        return False

    def split_call(self, call: BatchedCall, slices: list[range]) -> SplitCall:
        return _TwoSlices(call, slices[:1] * 2)  # only the second finds the gradients there already

    def are_zero(self, gradients: list[Tensor]) -> bool:
        return True  # as they are in training, where the optimizer has cleared them


class _TwoSlices(SplitCall):
    def join(self, pieces: list[Tensor]) -> Tensor:
        first = pieces[0]
        missing = first.shape[0] * self.call.rows // len(self.slices[0]) - first.shape[0]
        return super().join([first, paddle.tile(first[:1], [missing, *[1] * (first.ndim - 1)])])

    def gradients(self, output_gradients: Gradients) -> Gradients:
        # These stand for the inputs' gradients from the slices that are left out, and then for the joined ones.
        of_other_slices = list(map(paddle.zeros_like, self.differentiated_inputs))
        gradients = super().gradients(output_gradients)
        return [*map(paddle.clone, of_other_slices), *gradients[len(of_other_slices) :]]
