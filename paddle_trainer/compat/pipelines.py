"""Reads a pipeline's stage, and follows the forward and backward steps that it takes in turn."""

import contextlib
from collections.abc import Iterator

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.protocols import Call, PaddleLayer

_FEATURE = "following a pipeline"
_STAGE = PrivateAttribute("_stage_id", _FEATURE)
_STAGE_COUNT = PrivateAttribute("_num_stages", _FEATURE)
_FORWARD_STEP = PrivateAttribute("_forward_step", _FEATURE)
_BACKWARD_STEP = PrivateAttribute("_backward_step", _FEATURE)


def stage_of(pipeline: PaddleLayer) -> int:
    return int(_STAGE.of(pipeline))


def stage_count_of(pipeline: PaddleLayer) -> int:
    return int(_STAGE_COUNT.of(pipeline))


@contextlib.contextmanager
def around_pipeline_steps(wrapper: PaddleLayer, *, forward: Call, backward: Call) -> Iterator[None]:
    """Inside, each micro-batch's forward step goes through one hook, and its backward step through the other."""
    with contextlib.ExitStack() as stack:
        for step, hook in ((_FORWARD_STEP, forward), (_BACKWARD_STEP, backward)):
            step.of(wrapper)  # it raises if the method is missing
            stack.enter_context(intercepted(type(wrapper), step.path, hook))
        yield
