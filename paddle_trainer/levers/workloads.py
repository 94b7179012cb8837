"""Describes a live model to the levers. Advice makes the same description from a trace."""

import math
from collections.abc import Iterator

from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.layer_state import own_parameters
from paddle_trainer.layout import Layout
from paddle_trainer.levers.chunked_blocks.blocks import block_config
from paddle_trainer.levers.chunked_loss.head import find_head
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.protocols import PaddleLayer, Tensor
from paddle_trainer.trace.records import Model


def workload_of(model: PaddleLayer, layout: Layout | None = None, *, can_chunk: bool = True) -> Workload:
    """Describe a training pass of one sample with no lever on. `Workload.of_batch` gives it a size."""
    head = find_head(model)
    blocks = repeated_blocks(model)
    words, width, trains_head = 0, 1, False
    if head:
        words, width, trains_head = head.words, head.width, head.trains
    described = Model(
        name=type(model).__name__,
        parameters=0,  # no lever's price depends on these
        trainable_parameters=0,
        parameter_bytes=0,
        blocks=list(blocks),
        words=words,
        can_chunk=can_chunk,
        config=block_config(model),
    )
    return Workload(
        model=described,
        layout=layout or Layout.read({}, world_size=1),
        trains=True,
        shape=None,
        samples=1,
        in_use={},
        splitting="weights",
        needs_logits=False,
        recomputes_every_block=False,
        on_accelerator=not current_device().is_cpu,
        width=width,
        trains_head=trains_head,
        block_weights=[sum(math.prod(weight.shape) for weight in matrices_of(block)) for block in blocks.values()],
    )


def matrices_of(model: PaddleLayer) -> Iterator[Tensor]:
    """Yield the weights that each token is multiplied by. An embedding's table counts only where a head has it too."""
    for layer in model.sublayers(include_self=True):
        if "Embedding" not in type(layer).__name__:
            yield from (weight for weight in own_parameters(layer) if weight.ndim == 2)
