"""Chooses the probes' shapes, runs them, and fits the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.log import logger
from paddle_trainer.microbatch.nesting import copied
from paddle_trainer.planning.allocations import record
from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.passes import FittedPass
from paddle_trainer.planning.samples import Samples
from paddle_trainer.units import KIB

Run = Callable[[Any], object]

_SMALL_ROW_BYTES = 4 * KIB


def sequence_shapes(length: int) -> list[Shape]:
    """Four to fit, then a larger one to check. None has one row: kernels take short cuts for an axis of one."""
    if length < 32:  # the model may allow no more. More rows keep its tensors clear of the allocator's rounding.
        rows, unit = 4, max(length // 4, 2)
    else:
        rows, unit = 1, 8 if length < 256 else 16
    return [Shape(rows * b, unit * s) for b, s in ((2, 1), (3, 1), (2, 2), (2, 3), (4, 4))]


def probe_shapes(samples: Samples) -> list[Shape]:
    if samples.length and samples.can_resize:
        return sequence_shapes(samples.length)
    # A few rows of a narrow model would vanish in the allocator's rounding.
    are_small = samples.length is None and samples.bytes_of(Shape(1, 1)) <= _SMALL_ROW_BYTES
    return [Shape(rows, samples.length or 1) for rows in ((32, 64, 96, 128) if are_small else (2, 3, 4))]


def fit_pass(run: Run, samples: Samples, on_probe: Callable[[], object] = lambda: None) -> FittedPass:
    """`run` takes a batch through the pass. A model that takes only its data's length is probed at that length."""
    try:
        return _probe(run, samples, on_probe)
    except Exception as error:
        if not samples.can_resize or isinstance(error, PlanningError) or is_out_of_memory(error):
            raise
        logger.debug("A shortened batch failed", exc_info=error)
    samples.can_resize = False
    return _probe(run, samples, on_probe)


def _probe(run: Run, samples: Samples, on_probe: Callable[[], object]) -> FittedPass:
    shapes = probe_shapes(samples)
    run(samples.batch(shapes[0]))  # a first pass is not steady: it makes the gradients, and fills caches
    recordings = {}
    for shape in shapes:
        batch = samples.batch(shape)
        # `compute_loss` pops the labels. It gets a copy, so that no input is freed inside the pass.
        recordings[shape] = record(partial(run, copied(batch)))
        on_probe()
    return FittedPass(recordings)
