"""Runs small probes of a pass, and fits the result: whole, with a lever pulled, and in evaluation."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle

from paddle_trainer.compat.attention import choosing_attention
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.levers.chunked_loss.head import UnchunkableError, chunked_loss
from paddle_trainer.levers.chunked_loss.token_losses import Chunks, Indices
from paddle_trainer.levers.device_errors import caching_after_device_error, is_device_error
from paddle_trainer.levers.micro_batch.sampled_backbone import SampledBackbone
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.levers.recompute.blocks import RecomputeError
from paddle_trainer.log import logger
from paddle_trainer.nesting import copied, tensors_in
from paddle_trainer.planning import PlanningError, in_brief
from paddle_trainer.planning.allocations import record
from paddle_trainer.planning.bounds import OutOfRangeError, indices_checked
from paddle_trainer.planning.forecast import TOLERANCE, Shape
from paddle_trainer.planning.growth import BLOCK, FittedPass, Growth
from paddle_trainer.planning.margin import arena_for
from paddle_trainer.planning.samples import CannotShortenError, Samples, sequence_length
from paddle_trainer.protocols import Batch, Layer
from paddle_trainer.units import KIB

Run = Callable[[Batch], object]
Fitted = Callable[[Choice], FittedPass]  # for the choices that run the same operators as the probes did

_SMALL_ROW_BYTES = 4 * KIB
_PAST_A_BLOCK = BLOCK + 16
_SMALLER, _LARGER = 2, 3  # rows in a part
_SMALL_CHUNK, _LARGE_CHUNK = 2, 34  # tokens
_PILES_LOST = 2  # a growing pile never fits the gap that the one before it has left


def sequence_shapes(length: int, packed_rows: int = 0) -> list[Shape]:
    """The last one checks the fit. None has one row: kernels take short cuts for an axis of one."""
    if length < 32:  # the model may allow no more. More rows keep its tensors clear of the allocator's rounding.
        rows, unit = 1 if packed_rows else 4, length // 4
    else:
        rows, unit = 1, 8 if length < 256 else 16
    *fitted, check = (Shape(rows * b, unit * s) for b, s in ((2, 1), (3, 1), (2, 2), (2, 3), (4, 4)))
    if length > BLOCK:  # only past a block does rounding to whole blocks show
        fitted.append(Shape(2, min(length, _PAST_A_BLOCK)))
    elif packed_rows * length > BLOCK:
        fitted.append(Shape(max(math.ceil(_PAST_A_BLOCK / check.length), check.rows + 1), check.length))
    return [*fitted, check]


def probe_shapes(samples: Samples) -> list[Shape]:
    if samples.can_resize:
        shapes = sequence_shapes(samples.longest_probe, samples.batch_size if samples.packs else 0)
    else:
        # A few rows of a narrow model would vanish in the allocator's rounding.
        is_plain = samples.length is None and samples.rows_in(2) == 2
        are_small = is_plain and samples.bytes_of(Shape(1, 1)) <= _SMALL_ROW_BYTES
        shapes = [Shape(rows, samples.length or 1) for rows in ((32, 64, 96, 128) if are_small else (2, 3, 4))]
    scale = max(math.ceil(samples.fewest_rows / shapes[0].rows), 1)
    return [shape._replace(rows=shape.rows * scale) for shape in shapes]


def fit_pass(run: Run, samples: Samples) -> FittedPass:
    """`run` takes a batch through the pass. Rows that cannot be shortened are probed as the collator made them."""
    if samples.can_resize:
        try:
            return _probe(run, samples)
        except CannotShortenError as error:
            samples.keep_length(str(error))
        except Exception as error:
            if is_device_error(error):
                raise
            if is_out_of_memory(error) and samples.longest_probe > BLOCK:  # the longest may exceed a real batch
                samples.probe_up_to(BLOCK)
            elif isinstance(error, PlanningError | UnchunkableError | RecomputeError) or is_out_of_memory(error):
                raise
            else:
                logger.debug("A shortened batch failed", exc_info=error)
                samples.keep_length(f"the model takes no shorter samples ({in_brief(error)})")
        return fit_pass(run, samples)
    try:
        return _probe(run, samples)
    except OutOfRangeError as error:
        raise PlanningError(f"The model cannot take a probe of the data's own samples: {error}.") from error


@contextlib.contextmanager
def _as_in_real_batches(samples: Samples) -> Iterator[None]:
    """Inside, a probe's length can neither put an index out of range nor give attention another kernel."""

    def may_be_aligned() -> bool:
        return samples.length is None or samples.align_attention(probe_shapes(samples))

    with indices_checked(), choosing_attention(may_be_aligned), caching_after_device_error():
        yield


def _probe(run: Run, samples: Samples) -> FittedPass:
    shapes = probe_shapes(samples)
    recordings = {}
    with _as_in_real_batches(samples):
        run(samples.batch(shapes[0]))  # a first pass is not steady: it makes the gradients, and fills caches
        for shape in shapes:
            batch = samples.batch(shape)
            # `compute_loss` pops the labels. It gets a copy, so that no input is freed inside the pass.
            recordings[shape] = record(partial(run, copied(batch)))
    return FittedPass(recordings)


def fit_whole(run: Run, samples: Samples) -> Fitted:
    fitted = fit_pass(run, samples)
    return lambda _: fitted


def fit_chunked(model: Layer, run: Run, samples: Samples) -> Fitted:
    """For any size of the loss's chunks. A probe runs just two, and one more probe shows what grows with them."""
    chunks = _SampledChunks(_SMALL_CHUNK)

    def run_chunked(batch: Batch) -> object:
        chunks.most_tokens.append(0)
        with chunked_loss(model, chunks):
            return run(batch)

    fitted = fit_pass(run_chunked, samples)
    shapes = probe_shapes(samples)
    counts = chunks.most_tokens[-len(shapes) :]
    if not all(counts):
        raise PlanningError("the model's logits do not reach a cross-entropy through Paddle's matmul or linear")
    tokens = Growth(shapes, np.array(counts, dtype=float)[:, None])
    larger = min(_LARGE_CHUNK, counts[-1] - 2)
    if larger <= _SMALL_CHUNK:
        raise PlanningError("too few tokens have a loss")
    batch = samples.batch(shapes[-1])
    with _as_in_real_batches(samples):
        small = record(partial(run_chunked, copied(batch))).sizes
        chunks.size = larger
        large = record(partial(run_chunked, copied(batch))).sizes
    slopes = {
        key: (large[key] - size) / (larger - _SMALL_CHUNK) for key, size in small.items() if large.get(key, 0) > size
    }

    def steps(size: int, shape: Shape) -> int:
        return min(size, int(tokens.at(shape)[0])) - _SMALL_CHUNK

    return lambda choice: fitted.grown(slopes, partial(steps, choice.loss_chunk_size or 1))


class _SampledChunks(Chunks):
    """It allocates the most that a batch can, whatever its labels are."""

    guesses = property(lambda _: True, lambda *_: None)

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.most_tokens: list[int] = []  # in any loss of each pass so far

    def counted(self, labels: Indices, ignored: int) -> Indices:
        self.most_tokens[-1] = max(self.most_tokens[-1], len(labels))
        return np.arange(len(labels) - 1)  # one that is ignored makes a copy of the others' hidden states

    def of_tokens(self, count: int) -> list[range]:
        return [range(min(self.size, count))] * 2

    def of_words(self, words: int, tokens: int, width: int) -> list[range]:
        paddle.empty([self.size, words], "float32")  # the most that the slabs take
        return []


def fit_backbone(fit: Callable[[Run, Samples], Fitted], run: Run, samples: Samples, *, keeps_gradients: bool) -> Fitted:
    """For any size of the backbone's parts. Accumulation and sharding keep gradients while a replay runs.

    Its operators repeat for each part, so probes of different sizes would not match. A probe therefore runs just two
    parts, and fills in the other rows. Each allocation then follows the batch's rows, or the part's, or neither.
    """
    backbone = SampledBackbone(keeps_gradients=keeps_gradients)
    samples = copy.copy(samples)
    samples.least_rows = _LARGER + 1

    def run_split(size: int, batch: Batch) -> object:
        backbone.size = size
        with backbone.splitting(count_rows(batch)):
            return run(copied(batch))

    smaller, larger = (fit(partial(run_split, size), samples) for size in (_SMALLER, _LARGER))
    return lambda choice: smaller(choice).towards(larger(choice), (choice.micro_batch_size or 1) - _SMALLER)


@dataclass(frozen=True)
class Piling:
    """How a trainer keeps predictions."""

    ranks: int  # each gathers the rows of all
    batches_on_device: int | None  # after so many they move to the host
    host_is_device: bool
    batches_held: int  # by the loader


class EvaluationForecast:
    """Its passes, and the predictions that pile up until it ends."""

    def __init__(
        self, fit: Callable[[Run, Samples], Fitted], predict: Callable[[Batch], tuple[object, object]], samples: Samples
    ) -> None:
        """`predict` takes a batch, and returns the model's outputs and the tensors that the trainer keeps of them."""
        seen: dict[tuple[int, int | None], tuple[int, int, int]] = {}

        def run(batch: Batch) -> None:
            key = count_rows(batch), sequence_length(batch)
            outputs, kept = (
                [int(each.size) * each.element_size() for each in tensors_in(part)] for part in predict(batch)
            )
            seen[key] = sum(kept), max(kept, default=0), sum(outputs)

        self._samples = samples
        self._fitted = fit(run, samples)
        shapes = probe_shapes(samples)
        keys = ((count_rows(batch), sequence_length(batch)) for batch in map(samples.batch, shapes))
        self._kept = Growth(shapes, np.array([seen[key] for key in keys], dtype=float))
        self._copies = _copies_made_by_padding()

    def rise(self, choice: Choice, batches: Sequence[Shape], piling: Piling) -> tuple[int, int]:
        """The peak above what was alive before, and the gaps that it can leave in one chunk of a device's memory.

        Fields are joined and moved one by one, so only one is ever there twice.
        """
        if (error := self._fitted(choice).error) > TOLERANCE:
            raise PlanningError(f"it missed a probe by {error:.1%}")
        if not self._samples.can_resize:
            batches = [Shape(rows, self._samples.length or 1) for rows, _ in batches]
        passes = {shape: self._pass_peak(choice, shape) for shape in set(batches)}
        input_bytes = {shape: self._samples.bytes_of(shape) for shape in passes}
        peak = pile = previous = rows = widest = largest_pile = 0
        for index, shape in enumerate(batches):
            inputs = sum(input_bytes[each] for each in batches[index : index + piling.batches_held])
            peak = max(peak, inputs + pile + previous + passes[shape])
            previous, _, _ = self._sizes(shape.rows * piling.ranks, shape.length)
            is_padded = self._sizes(1, shape.length)[0] != self._sizes(1, widest)[0]
            rows, widest = rows + shape.rows * piling.ranks, max(widest, shape.length)
            joined, largest_field, _ = self._sizes(rows, widest)
            if pile:  # joining makes a new pile, padded to the longest row, beside the old one
                padding = is_padded * self._copies * max(pile, previous)
                peak = max(peak, inputs + pile + previous + largest_field + padding)
            pile, previous, largest_pile = joined, previous if pile else 0, max(largest_pile, joined)
            if index + 1 == len(batches) or (index + 1) % (piling.batches_on_device or len(batches)) == 0:
                peak = max(peak, inputs + pile + previous + largest_field * piling.host_is_device)
                pile = previous = rows = widest = 0
        part = self._part(choice, max(passes, key=passes.__getitem__))
        gaps = arena_for(self._fitted(choice).requests(part)) - self._fitted(choice).timeline(part).peak
        return peak, gaps + _PILES_LOST * largest_pile

    def _pass_peak(self, choice: Choice, shape: Shape) -> int:
        part = self._part(choice, shape)
        peak, outputs = self._fitted(choice).timeline(part).peak, self._sizes(*shape)[2]
        if part == shape:
            return peak
        return max(peak + outputs - self._sizes(*part)[2], 2 * outputs)  # the parts' outputs wait, and are joined

    def _part(self, choice: Choice, shape: Shape) -> Shape:
        rows = choice.micro_batch_size and self._samples.rows_in(choice.micro_batch_size)
        return shape._replace(rows=min(rows or shape.rows, shape.rows))

    def _sizes(self, rows: int, length: int) -> list[int]:
        """The bytes that are kept, those of the largest field among them, and those of the model's outputs."""
        return list(map(int, self._kept.at(Shape(rows, length))))


def _copies_made_by_padding() -> int:
    """Writing a pile into a wider one copies it on the way, on some devices."""
    pile = paddle.zeros([64, 63, 16])

    def pad() -> None:
        wider = paddle.zeros([65, 64, 16])
        wider[:64, :63] = pile

    return round(record(pad).peak / int(pile.size * pile.element_size())) - 1
