"""Works out what batch, or what size of image, fits after a program with no Trainer has run out of memory.

The pass died part-way and is not run again. So each figure here is an upper bound on what it needed, not a forecast.
"""

import math

from msgspec.structs import astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS
from paddle_trainer.analysis.headroom import ceiling
from paddle_trainer.trace.records import Breakdown, Failure

ROOM_FOR_AN_OPERATOR = 4  # times the request that failed: its argument, its result and the gradients of both
_GAPS_ON_A_DEVICE, _GAPS_ON_THE_HOST = 1.5, 2  # what an allocator may need for each byte of tensors
_UNSEEN_PART = 4 / 3  # a pass that is unlike the earlier ones may have more to come than its next operator
_STEM = 0.02  # of the parameters. It may be cheaper than any later layer.
_HEAD = 0.125  # of the parameters. At the image's full size it may take as much as all that came before.
_REST_OF_AN_EVALUATION = 2  # times what it had taken, in case training's figures do not scale, as with attention
# Evaluation's peak, in times one layer's output. A convolution on a CPU first copies its input nine times.
_WIDENING, _WIDENING_ON_A_CPU = 14, 40
_BYTES_FOR_A_LOGIT = 20  # five copies: resized, transposed, normalised, its gradient, and the last step's
_STATES_FOR_A_WEIGHT = {"SGD": 0, "Momentum": 1}  # any other optimizer counts as Adam
_ADAMS_STATES = 2
_SINGLE_PRECISION = 4  # bytes
_SIDE_STEP = 32  # backbones halve an image five times
_IMAGE_DIMENSIONS = 4


def samples_that_train(digest: Digest, failure: Failure) -> float:
    """Return how many samples surely fit in a step, in the unit of the batch size. 0 if nothing tells."""
    if not (failure.shape and failure.parts):
        return 0
    room = _room(digest, failure, failure.parts)
    needed = _needed_to_train(digest, failure, _in_pass(failure.parts), failure.shape)
    room -= _state_to_come(digest, failure.parts)
    if not needed or room <= 0:
        return 0
    return failure.shape[0] * room / (_gaps(failure) * needed) / growth_to_come(digest, failure.shape)


def samples_that_evaluate(digest: Digest, failure: Failure) -> float:
    """Return how many samples like those that failed surely fit in evaluation. It may be a fraction of one."""
    if not (failure.shape and failure.parts):
        return 0
    room = _room(digest, failure, failure.parts)
    taken = _in_pass(failure.parts) + (failure.requested or 0)
    needed = _needed_to_evaluate(digest, taken, failure.shape)
    if failure.shape[0] == 1:  # a sliding window leaves the whole image where it is
        room -= failure.parts.inputs
    return failure.shape[0] * max(room, 0) / max(needed, 1)


def growth_to_come(digest: Digest, shape: tuple[int, ...]) -> float:
    """Return how many times larger than in this batch a sample may get, as under a random resize."""
    size, highest = image_size(shape), digest.steps.highest
    growth = 1.0
    if highest and highest.shape:
        growth = math.prod(highest.shape[1:]) / max(math.prod(shape[1:]), 1)
    declared = digest.argument("largest_image_pixels")
    if size and "first_bs" in digest.header.arguments:  # each scale has a batch size of its own
        return declared / math.prod(size)
    if size:
        growth = max(growth, declared / math.prod(size))
    return max(growth, 1)


def image_size(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Return the height and width in a batch of images, whether its channels come first or last."""
    if not shape or len(shape) != _IMAGE_DIMENSIONS or not all(shape):
        return None
    return shape[2:] if shape[1] <= shape[3] else shape[1:3]


def scaled_size(size: tuple[int, ...], share_of_pixels: float) -> list[int] | None:
    """Scale an image down to this share of its pixels, in multiples of 32. None if a side would vanish."""
    sides = [int(side * math.sqrt(share_of_pixels)) // _SIDE_STEP * _SIDE_STEP for side in size]
    return sides if all(sides) else None


def _in_pass(parts: Breakdown) -> int:
    return sum(getattr(parts, part) for part in BATCH_PARTS)


def _room(digest: Digest, failure: Failure, parts: Breakdown) -> float:
    """Return what the limit left for the pass. It had what it took, and could not have its request besides."""
    taken = _in_pass(parts)
    most = ceiling(digest.room.limits, on_device=failure.on_device)
    in_use = sum(astuple(parts)) if failure.on_device else failure.rss
    if most is None or in_use is None:
        return taken
    return taken + min(max(most - in_use, 0), failure.requested or 0)


def _gaps(failure: Failure) -> float:
    return _GAPS_ON_A_DEVICE if failure.on_device else _GAPS_ON_THE_HOST


def _needed_to_train(digest: Digest, failure: Failure, taken: float, shape: tuple[int, ...]) -> float | None:
    """Return the most tensors that the whole pass needs, or None if it had hardly begun."""
    request = failure.requested or 0
    with_operator = taken + ROOM_FOR_AN_OPERATOR * request
    measured = _measured_need(digest, shape)
    if failure.phase == "backward":  # all activations had been made
        return max(with_operator, measured or 0)
    if measured:
        return _UNSEEN_PART * max(with_operator, measured)
    done = failure.share_done
    if done is None or done <= _STEM:
        return None
    times = 1 / (done - _STEM) + min((1 - done) / _HEAD, 1)
    logits = digest.argument("logit_channels") * shape[0] * math.prod(image_size(shape) or [0])
    return max(with_operator, times * (taken + request)) + _BYTES_FOR_A_LOGIT * logits


def _needed_to_evaluate(digest: Digest, taken: float, shape: tuple[int, ...]) -> float:
    """Go by training, if there was any: a pass that keeps no graph needs less, and only a few outputs at a time."""
    widening = _WIDENING_ON_A_CPU if digest.header.device == "cpu" else _WIDENING
    in_training = _measured_need(digest, shape)
    if not in_training:
        return widening * taken
    needed = _GAPS_ON_A_DEVICE * in_training
    model = digest.layers.get("")
    if model and model.shape and image_size(shape) and not digest.argument("evaluates_with_gradients"):
        largest = max(layer.output_bytes / max(layer.calls, 1) for layer in digest.layers.values())
        needed = min(needed, widening * largest * math.prod(shape) / max(math.prod(model.shape), 1))
    return max(needed, _REST_OF_AN_EVALUATION * taken)


def _measured_need(digest: Digest, shape: tuple[int, ...]) -> float | None:
    """Return what a training pass on this batch needs, going by the steps that finished."""
    step = digest.steps.highest
    if not (step and step.shape and step.live):
        return None
    in_pass = max(digest.steps.phase_peak("forward"), digest.steps.phase_peak("backward")) - step.live
    parts = digest.failure and digest.failure.parts
    if digest.steps.count == 1 and parts:  # its forward pass ran before the gradients and the state were made
        in_pass = digest.steps.phase_peak("forward") - (step.live - parts.gradients - parts.optimizer)
    return max(in_pass, 0) * math.prod(shape) / max(math.prod(step.shape), 1)


def _state_to_come(digest: Digest, parts: Breakdown) -> float:
    """Return the gradients and the optimizer's state that the first step had yet to make."""
    if digest.steps.count:
        return 0
    model = digest.header.model
    gradients = model.parameter_bytes * model.trainable_parameters / max(model.parameters, 1)
    states = _STATES_FOR_A_WEIGHT.get(str(digest.header.arguments.get("optimizer")), _ADAMS_STATES)
    single = _SINGLE_PRECISION * model.trainable_parameters
    master_weights = single if gradients < single else 0
    return max(gradients + states * single + master_weights - parts.gradients - parts.optimizer, 0)
