"""A split backbone for a forecast's probes, whose allocations must be the same in number whatever the batch's size."""

import contextlib

import paddle

from paddle_trainer.levers.micro_batch.backbone import Backbone
from paddle_trainer.levers.replay.passes import Gradients, LayerCall, Replay, Tensors
from paddle_trainer.levers.replay.sketches import sketch


class SampledBackbone(Backbone):
    def __init__(self, *, keeps_gradients: bool) -> None:
        super().__init__(self, keeps_gradients=keeps_gradients)
        self.size: int | None = None

    def attempting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def shrink(self, error: Exception, rows: int) -> bool:
        return False

    def parts(self, call: LayerCall, size: int) -> list[range]:
        return super().parts(call, size)[:1] * 2  # only the second finds the gradients there already

    def are_zero(self, gradients: Tensors) -> bool:
        return True  # as they are in training, where the optimizer has cleared them

    def replay(self, call: LayerCall, parts: list[range]) -> Replay:
        return _SampledReplay(call, parts)


class _SampledReplay(Replay):
    def _join(self, pieces: Tensors) -> paddle.Tensor:
        first = pieces[0]
        missing = first.shape[0] * self.call.rows // len(self._parts[0]) - first.shape[0]
        return super()._join([first, paddle.tile(first[:1], [missing, *[1] * (first.ndim - 1)])])

    def first_pass(self) -> tuple[object, Tensors]:
        form, outputs = super().first_pass()
        if self._sketches:
            self._sketches = [[sketch(output) for output in outputs if output.is_floating_point()]]  # of all parts
        return form, outputs

    def _sketches_of_replay(self, outputs: Tensors) -> Tensors:
        return []  # `gradients` holds as many as the last part finds

    def _verify(self, replayed: list[Tensors]) -> None:
        """The rows that were filled in would not pass."""

    def gradients(self, cotangents: Gradients) -> Gradients:
        wanted = [each for each in self.call.inputs if not each.stop_gradient]
        of_earlier_parts = list(map(paddle.zeros_like, wanted))
        _replayed_sketches = [paddle.zeros_like(each) for part in self._sketches for each in part]
        found = super().gradients(cotangents)
        return [*map(paddle.clone, of_earlier_parts), *found[len(wanted) :]]
