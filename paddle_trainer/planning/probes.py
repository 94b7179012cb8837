"""Runs a pass on a few small batches, under any choice of levers, and forecasts it from their recordings."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial

import numpy as np
import paddle

from paddle_trainer.compat.attention import choosing_attention
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.index_checks import OutOfRangeError, indices_checked
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Target
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.chunked_loss.head import chunked_loss
from paddle_trainer.levers.chunked_loss.token_losses import Chunks, Indices
from paddle_trainer.levers.device_errors import caching_after_device_error
from paddle_trainer.levers.micro_batch.sampled_backbone import SampledBackbone
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.nesting import copied
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocations import Recording, record
from paddle_trainer.planning.block_chunks import (
    HALF,
    QUARTER,
    at_any_share,
    blocks_in_two_parts,
    with_only_earlier_results,
)
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.forecast import BLOCK_CHUNK, CHUNK_SHARE, ROWS_OF_A_SAMPLE, TILE, PassForecast, Shape
from paddle_trainer.planning.formula import Formula
from paddle_trainer.planning.growth import fit_formula, fit_recordings
from paddle_trainer.planning.samples import Samples
from paddle_trainer.planning.shortening import CannotShortenError
from paddle_trainer.protocols import Batch, PaddleLayer
from paddle_trainer.units import KIB

Run = Callable[[Batch], object]  # takes a batch through the pass
FitPass = Callable[[Run, Samples], PassForecast]  # probes it

# The levers whose values size tensors. A formula has each one as a dimension, under the name of its setting.
CHUNK = "loss_chunk_size"
_PART = "micro_batch_size"

_SMALL_SAMPLE_BYTES = 4 * KIB
_PAST_A_TILE = TILE + 16
_SMALL_PART = 2  # samples. The other probes have one more.
_SMALL_CHUNK = 2  # tokens
_LARGE_CHUNK = 34


def probe_kind(choice: Choice) -> Choice:
    """Return one choice for all that run the same operators as this one, and so share its probes."""
    any_value = {lever.setting: 1 for lever in choice.levers() if lever.has_formula}
    return choice.with_values(**any_value).forecast_part().without_moving()


def fit_choice(
    choice: Choice, model: PaddleLayer, run: Run, samples: Samples, *, keeps_gradients: bool = False
) -> PassForecast:
    """Probe a pass. Call `under` on the result, with this choice or any other of its `probe_kind`.

    A micro-batch size means that the backbone runs in parts. Accumulation and sharding keep gradients meanwhile.
    """
    fit: FitPass = _fit_pass
    if CHUNK in choice:
        fit = partial(_fit_chunked_loss, model)
    if BLOCK_CHUNK in choice:
        fit = partial(_fit_chunked_blocks, model, fit)
    with levers_without_formulas(choice, model):
        if _PART in choice:
            return _fit_backbone_in_parts(fit, run, samples, keeps_gradients=keeps_gradients)
        return fit(run, samples)


@contextlib.contextmanager
def levers_without_formulas(choice: Choice, model: PaddleLayer) -> Iterator[None]:
    """Apply the levers that are probed just as they run, once for each value."""
    target = Target(model, warn=lambda _: None)  # the real pass will warn
    with contextlib.ExitStack() as stack:
        for lever in reversed(probe_kind(choice).levers()):
            if not lever.has_formula:
                stack.enter_context(lever.applied(choice[lever.setting], target))
        yield


def probe_shapes(samples: Samples) -> list[Shape]:
    """List the shapes of the probes. The last one checks the fit."""
    if samples.can_resize:
        packed_rows = samples.batch_size if samples.packs else 0
        shapes = sequence_shapes(samples.longest_probe, packed_rows)
    elif samples.length is None and samples.rows_in(2) == 2 and samples.bytes_of(Shape(1, 1)) <= _SMALL_SAMPLE_BYTES:
        # A few samples of a narrow model would vanish in the allocator's rounding.
        shapes = [Shape(rows, 1) for rows in (32, 64, 96, 128)]
    else:
        shapes = [Shape(rows, samples.length or 1) for rows in (2, 3, 4)]
    scale = max(math.ceil(samples.fewest_rows / shapes[0].rows), 1)
    return [Shape(shape.rows * scale, shape.length) for shape in shapes]


def sequence_shapes(length: int, packed_rows: int = 0) -> list[Shape]:
    """List the probes for samples of this length. None has one row: kernels take short cuts for an axis of one."""
    row_unit, length_unit = 1, 8
    if length >= 256:
        length_unit = 16
    elif length < 32:  # the model may allow no more
        length_unit = length // 4
        if not packed_rows:  # more rows keep its tensors clear of the allocator's rounding
            row_unit = 4
    shapes = [Shape(rows * row_unit, units * length_unit) for rows, units in ((2, 1), (3, 1), (2, 2), (2, 3))]
    check = Shape(4 * row_unit, 4 * length_unit)
    if length > TILE:  # only past a tile does rounding to whole tiles show
        shapes.append(Shape(2, min(length, _PAST_A_TILE)))
    elif packed_rows * length > TILE:
        rows = max(math.ceil(_PAST_A_TILE / check.length), check.rows + 1)
        shapes.append(Shape(rows, check.length))
    return [*shapes, check]


def _fit_pass(run: Run, samples: Samples) -> PassForecast:
    """Samples that cannot be shortened are probed as the collator made them."""
    while samples.can_resize:
        try:
            with failures_as(CannotShortenError, Phrase("the model takes no shorter samples ({cause})")):
                return _probe_each_shape(run, samples)
        except CannotShortenError as error:
            _prepare_retry(samples, error)
    try:
        return _probe_each_shape(run, samples)
    except OutOfRangeError as error:
        raise PlanningError(
            tr("The model cannot take a probe of the data's own samples: {reason}.", reason=str(error))
        ) from error


def _prepare_retry(samples: Samples, error: CannotShortenError) -> None:
    """Change the probes after a failure, or raise its cause if their length is not to blame."""
    cause = error.__cause__
    if isinstance(cause, Exception):
        if is_out_of_memory(cause) and samples.longest_probe > TILE:  # the longest probe may exceed a real batch
            samples.probe_up_to(TILE)
            return
        if is_out_of_memory(cause) or any(lever.is_refusal(cause) for lever in LEVERS):
            raise cause from None
    samples.keep_length(error.args[0])


def _probe_each_shape(run: Run, samples: Samples) -> PassForecast:
    shapes = probe_shapes(samples)
    with _as_in_real_batches(samples):
        run(samples.batch(shapes[0]))  # a first pass is not steady: it makes the gradients, and fills caches
        recordings = {shape: _record_batch(run, samples.batch(shape)) for shape in shapes}
    return fit_recordings(recordings)


def record_smallest(run: Run, samples: Samples) -> Recording:
    """Record the smallest probe alone."""
    batch = samples.batch(probe_shapes(samples)[0])
    with _as_in_real_batches(samples):
        run(batch)
        return _record_batch(run, batch)


def _record_batch(run: Run, batch: Batch) -> Recording:
    # `compute_loss` pops the labels. It gets a copy, so that no input is freed inside the pass.
    return record(partial(run, copied(batch)))


@contextlib.contextmanager
def _as_in_real_batches(samples: Samples) -> Iterator[None]:
    """Keep a probe's length from putting an index out of range, and from giving attention another kernel."""

    def may_be_aligned() -> bool:
        return samples.length is None or samples.align_attention(probe_shapes(samples))

    with indices_checked(), choosing_attention(may_be_aligned), caching_after_device_error():
        yield


class TwoChunks(Chunks):
    """Runs just two chunks of a loss, so that every probe has the same operators. Further ones would peak no higher."""

    def of_tokens(self, count: int) -> list[range]:
        return [range(min(self.size, count))] * 2

    def of_words(self, words: int, tokens: int, width: int) -> list[range]:
        paddle.empty([self.size, words], "float32")  # the most that the slabs take
        return []


class _ChunksForAnyLabels(TwoChunks):
    """Allocates the most that a batch can, whatever its labels are."""

    guesses = property(lambda _: True, lambda *_: None)

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.most_tokens = [0]  # in any loss of each pass so far

    def counted(self, labels: Indices, ignored: int) -> Indices:
        self.most_tokens[-1] = max(self.most_tokens[-1], len(labels))
        return np.arange(len(labels) - 1)  # one that is ignored makes a copy of the others' hidden states


def _fit_chunked_loss(model: PaddleLayer, run: Run, samples: Samples) -> PassForecast:
    """Probe with tiny chunks. One more pair of probes then shows what grows with a chunk."""
    chunks = _ChunksForAnyLabels(_SMALL_CHUNK)

    def run_chunked(batch: Batch) -> object:
        chunks.most_tokens.append(0)
        with chunked_loss(model, chunks):
            return run(batch)

    fitted = _fit_pass(run_chunked, samples)
    shapes = probe_shapes(samples)
    tokens = dict(zip(shapes, chunks.most_tokens[-len(shapes) :], strict=True))
    if not all(tokens.values()):
        raise PlanningError(tr("the model's logits do not reach a cross-entropy through Paddle's matmul or linear"))
    large_chunk = min(_LARGE_CHUNK, tokens[shapes[-1]] - 2)
    if large_chunk <= _SMALL_CHUNK:
        raise PlanningError(tr("too few tokens have a loss"))

    batch = samples.batch(shapes[-1])
    with _as_in_real_batches(samples):
        small = _record_batch(run_chunked, batch).sizes
        chunks.size = large_chunk
        large = _record_batch(run_chunked, batch).sizes
    slopes: dict[Hashable, Formula] = {}
    for allocation, size in small.items():
        added = large.get(allocation, 0) - size
        if added > 0:
            slopes[allocation] = Formula.of(added / (large_chunk - _SMALL_CHUNK))
    fitted = _growing_with(fitted, CHUNK, _SMALL_CHUNK, slopes)
    fitted.limits = {CHUNK: fit_formula(tokens)}
    return fitted


def _fit_chunked_blocks(model: PaddleLayer, fit: FitPass, run: Run, samples: Samples) -> PassForecast:
    """Probe with each row cut in half. One more pair of probes then shows what follows a chunk's length."""

    def run_cut(share: float, batch: Batch) -> object:
        with blocks_in_two_parts(model, lambda length: round(share * length)):
            return run(batch)

    fitted = fit(partial(run_cut, HALF), samples)
    shape = max(probe_shapes(samples), key=math.prod)
    batch = samples.batch(shape)
    with _as_in_real_batches(samples), contextlib.ExitStack() as stack:
        if CHUNK in fitted.dimensions:  # as in the probes so far
            stack.enter_context(chunked_loss(model, _ChunksForAnyLabels(_SMALL_CHUNK)))
        halved, quartered = (_record_batch(partial(run_cut, share), batch).sizes for share in (HALF, QUARTER))
    probed = {**fitted.dimensions, **shape.dimensions}
    changes = with_only_earlier_results(at_any_share(fitted.changes, halved, quartered), CHUNK_SHARE, probed)
    return fitted.with_changes(changes, {ROWS_OF_A_SAMPLE: max(count_rows(batch) / shape.rows, 1)})


def _fit_backbone_in_parts(fit: FitPass, run: Run, samples: Samples, *, keeps_gradients: bool) -> PassForecast:
    """Probe with parts of two sizes. Each allocation follows the batch's rows, or a part's, or neither.

    The operators repeat for each part, so probes of different sizes would not match. A probe therefore runs just two
    parts, and fills in the other rows.
    """
    backbone = SampledBackbone(keeps_gradients=keeps_gradients)
    samples = copy.copy(samples)
    samples.least_rows = _SMALL_PART + 2  # more than the larger part

    def run_in_parts(size: int, batch: Batch) -> object:
        backbone.size = size
        with backbone.splitting(count_rows(batch)):
            return run(copied(batch))

    small = fit(partial(run_in_parts, _SMALL_PART), samples)
    large = fit(partial(run_in_parts, _SMALL_PART + 1), samples)
    large_sizes = {change.tensor: change.size for change in large.changes}
    slopes = {change.tensor: large_sizes.get(change.tensor, change.size) - change.size for change in small.changes}
    fitted = _growing_with(small, _PART, _SMALL_PART, slopes)
    fitted.error = max(small.error, large.error)
    return fitted


def _growing_with(fitted: PassForecast, setting: str, probed: int, slopes: Mapping[Hashable, Formula]) -> PassForecast:
    """Make a lever a dimension of a pass that was probed at one value. `slopes` are what one more adds to tensors."""
    steps = Formula.of(1, setting) - Formula.of(probed)
    changes = list(fitted.changes)
    for index, change in enumerate(changes):
        if change.tensor in slopes:
            changes[index] = change._replace(size=change.size + slopes[change.tensor] * steps)
    return fitted.with_changes(changes, {setting: probed})
