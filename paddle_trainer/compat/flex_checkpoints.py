"""Gets PaddleFormers 1.2 past two errors of its own in resuming, so that the advice after a kill can be followed.

To load a checkpoint in its default format, it reads two things that a job may lack, and then makes no use of them:

| It reads               | Which is missing                                             |
|------------------------|--------------------------------------------------------------|
| Fleet's hybrid group   | On one card, unless PaddleFleet is installed                 |
| `optimizer._inner_opt` | In bf16, under sharding stage 3 or without `amp_master_grad` |

Sharding stage 2 is left to its error. Past that, it would go on without the optimizer's moments, and not say so.
"""

import contextlib
from collections.abc import Iterator

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.language import Phrase
from paddle_trainer.layout import Layout
from paddle_trainer.protocols import Call, UpstreamTrainer

_HYBRID_GROUP = EntryPoint(
    "paddle.distributed.fleet:get_hybrid_communicate_group", feature=Phrase("resuming on one card")
)
_INNER_OPTIMIZER = "_inner_opt"


class FlexResume:
    """A part of the trainer's adapter. While a checkpoint loads, what is missing reads as None."""

    is_on = True

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self._trainer = trainer

    def _load_flex_checkpoint(self, call: Call, *args: object, **kwargs: object) -> object:
        if Layout.of_trainer(self._trainer).sharding_stage == 2:
            return call(*args, **kwargs)
        with _HYBRID_GROUP.subscribed(_group_if_any, always=True), _inner_optimizer_if_any(self._trainer.optimizer):
            return call(*args, **kwargs)


def _group_if_any(call: Call) -> object:
    try:
        return call()
    except AttributeError:  # Fleet was never started.
        return None


@contextlib.contextmanager
def _inner_optimizer_if_any(optimizer: object) -> Iterator[None]:
    """Set it on the class, since one on the instance would pass for an optimizer that this one wraps."""
    if hasattr(optimizer, _INNER_OPTIMIZER):
        yield
        return
    setattr(type(optimizer), _INNER_OPTIMIZER, None)
    try:
        yield
    finally:
        delattr(type(optimizer), _INNER_OPTIMIZER)
