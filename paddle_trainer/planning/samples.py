"""Makes the probes' batches from a user's own samples: as the collator made them, or shortened where that is safe."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat.attention import MASK_ALIGNMENT
from paddle_trainer.language import tr
from paddle_trainer.nesting import ARRAYS, Path, leaves_by_path, map_leaves
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.planning.shortening import Shortening, evenly_spaced
from paddle_trainer.protocols import Batch

Collate = Callable[[list[Any]], Batch]

_SHORTEST_RESIZED = 8
_MASKED_POSITIONS: Path = ("masked_positions",)
_FOR_EACH_MASKED_POSITION = (_MASKED_POSITIONS, ("masked_lm_labels",), ("masked_lm_weights",), ("labels",))


class _Axis(NamedTuple):
    field: Path
    number: int


class _AxisGrowth(NamedTuple):
    size: int  # at its longest, and for one row if it adds up
    is_sequence: bool  # it is as long as the tokens in every batch
    adds_up: bool  # over the rows, as the first axis usually does

    def at(self, shape: Shape) -> int:
        size = self.size
        if self.is_sequence:
            size = shape.length
        if self.adds_up:
            size *= shape.rows
        return size


class _Collated(NamedTuple):
    """The shape of a batch that is made of copies of one sample."""

    sample: object
    sizes: dict[_Axis, int]
    length: int

    @classmethod
    def of(cls, sample: object, batch: object) -> "_Collated":
        sizes: dict[_Axis, int] = {}
        for field, array in _arrays(batch).items():
            sizes |= {_Axis(field, number): size for number, size in enumerate(array.shape)}
        return cls(sample, sizes, sequence_length(batch) or 0)


class Samples:
    """Samples to make batches of any shape from.

    It learns how each axis grows by collating each sample alone, and then a whole batch of the longest. `all_rows` are
    read only if their lengths turn out to matter. The loader's batches may `wait_on_host`.
    """

    def __init__(
        self,
        rows: Sequence[object],
        collate: Collate,
        batch_size: int = 2,
        *,
        all_rows: Iterable[object] = (),
        wait_on_host: bool = False,
    ) -> None:
        self.batch_size = batch_size
        self.wait_on_host = wait_on_host
        self.is_attention_aligned: bool | None = None  # None unless the length decides which kernel it takes
        self.least_rows = 1  # in a probe
        self._collate = collate
        self._all_rows = itertools.chain(rows, all_rows)

        alone = [_Collated.of(row, collate([row])) for row in rows]
        longest = max(alone, key=lambda collated: (collated.length, sum(collated.sizes.values())))
        copies = max(batch_size, 2)
        batch = collate([longest.sample] * copies)
        whole = _Collated.of(longest.sample, batch)
        adding_up = [axis for axis, size in whole.sizes.items() if size > longest.sizes.get(axis, size)]
        # Axes that add up must be the same in each sample, for a probe's sizes to follow from its shape.
        self._usable = [
            each for each in alone if all(each.sizes.get(axis) == longest.sizes[axis] for axis in adding_up)
        ]
        self._turns = itertools.cycle(range(len(self._usable)))
        self._growth: dict[_Axis, _AxisGrowth] = {}
        for axis, whole_size in whole.sizes.items():
            size = max(each.sizes.get(axis, 0) for each in self._usable)
            if axis in adding_up:
                size = math.ceil(whole_size / copies)
            follows_length = all(each.sizes.get(axis, each.length) == each.length for each in (*alone, whole))
            self._growth[axis] = _AxisGrowth(size, axis.number > 0 and follows_length, axis in adding_up)
        self._longest_in_each_axis = self._lacking_from([])

        arrays = _arrays(batch)
        self.are_tensors = any(isinstance(array, paddle.Tensor) for array in arrays.values())
        self._item_bytes = {field: item_bytes(array) for field, array in arrays.items()}
        self._tokens = _tokens(arrays)
        first_field = self._tokens or next((field for field, array in arrays.items() if array.ndim), ())
        self._row_growth = self._growth.get(_Axis(first_field, 0), _AxisGrowth(1, is_sequence=False, adds_up=True))
        batch_rows = whole.sizes.get(_Axis(first_field, 0), 0)
        if self._row_growth.adds_up and batch_rows % copies:
            raise PlanningError(
                tr(
                    "The collator packs {samples} samples into {rows}, so a batch's shape does not follow from its "
                    "size. Pack the samples in the data set, as zero_padding does.",
                    samples=copies,
                    rows=batch_rows,
                )
            )

        self._token_growth: _AxisGrowth | None = None
        self.length: int | None = None  # of the longest sample; None for data that is no sequence
        self.longest_probe = 0  # 0 if the samples are not shortened
        self.why_not_resized = tr("its samples are too short to shorten")
        if self._tokens is not None:
            self._token_growth = self._growth[_Axis(self._tokens, arrays[self._tokens].ndim - 1)]
            self.length = self._token_growth.size
            if self.length >= _SHORTEST_RESIZED:
                self.longest_probe = self.length

    @property
    def can_resize(self) -> bool:
        return self.longest_probe > 0

    @property
    def packs(self) -> bool:
        """Whether the collator joins the samples into one row."""
        return not self._row_growth.adds_up

    @property
    def fewest_rows(self) -> int:
        """How many samples a probe needs, to be as long as the longest in every field."""
        return max(len(self._longest_in_each_axis), self.least_rows)

    def rows_in(self, batch_rows: int) -> int | None:
        """Return how many samples make so many rows of a batch, rounded up. None if the collator packs them."""
        if self.packs:
            return None
        return math.ceil(batch_rows / self._row_growth.size)

    def shape_of(self, batch: object, rows: int) -> Shape:
        """Return the shape of a batch that the collator has made from so many samples."""
        length = sequence_length(batch) or 1
        if self._token_growth and self._token_growth.adds_up:
            length = math.ceil(length / rows)
        return Shape(rows, length)

    def keep_length(self, reason: str) -> None:
        """Stop shortening the samples."""
        self.longest_probe = 0
        self.why_not_resized = reason

    def probe_up_to(self, length: int) -> None:
        """Cap the probes' length, as ranks with different samples must in order to run the same probes."""
        self.longest_probe = min(self.longest_probe, length)

    def align_attention(self, probes: Iterable[Shape]) -> bool:
        """Decide whether attention may take its kernel for multiples of 8, since all batches and these probes do."""
        if self.is_attention_aligned is None:
            of_samples = (sequence_length(self._collate([row])) or 0 for row in self._all_rows)
            lengths = itertools.chain((shape.length for shape in probes), of_samples)
            self.is_attention_aligned = not any(length % MASK_ALIGNMENT for length in lengths)
        return self.is_attention_aligned

    def bytes_of(self, shape: Shape) -> int:
        sizes = dict(self._item_bytes)
        for axis, growth in self._growth.items():
            sizes[axis.field] *= growth.at(shape)
        return sum(sizes.values())

    def batch(self, shape: Shape) -> Any:
        """Make a batch on the device. Each call takes the next samples, so that probes differ as real batches do."""
        chosen = list(itertools.islice(self._turns, shape.rows))
        if self._lacking_from(chosen):
            chosen[-len(self._longest_in_each_axis) :] = self._longest_in_each_axis
        batch = self._collate([self._usable[index].sample for index in chosen])
        fields = leaves_by_path(batch)
        if self.can_resize:
            fields = self._shortened(fields, shape)
        on_device = {field: paddle.to_tensor(value) for field, value in fields.items() if isinstance(value, ARRAYS)}
        values = iter((fields | on_device).values())
        return map_leaves(lambda _: next(values), batch)

    def _lacking_from(self, chosen: list[int]) -> list[int]:
        """List the samples to add to these, for each padded axis to reach its longest."""
        added: list[int] = []
        for axis, growth in self._growth.items():
            if growth.adds_up:
                continue
            reaching = [index for index, each in enumerate(self._usable) if each.sizes.get(axis, 0) == growth.size]
            if not set(reaching) & {*chosen, *added}:
                added.append(reaching[0])
        return added

    def _shortened(self, fields: dict[Path, Any], shape: Shape) -> dict[Path, Any]:
        assert self._tokens is not None and self._token_growth is not None
        fields = fields | {field: np.asarray(value) for field, value in fields.items() if isinstance(value, ARRAYS)}
        shortening = Shortening(fields, self._tokens, self._token_growth.at(shape))
        shortened = {field: shortening.apply(field, self._sequence_axes(field)) for field in fields}
        masked_growth = self._growth.get(_Axis(_MASKED_POSITIONS, 0))
        if masked_growth:
            shortened |= self._with_masked_positions(shortened, masked_growth.at(shape))
        return shortened

    def _with_masked_positions(self, fields: dict[Path, Any], count: int) -> dict[Path, Any]:
        """Masking is random. So each probe is given as many positions as a batch of the longest samples has."""
        found = len(fields[_MASKED_POSITIONS])
        resized = {}
        for field in _FOR_EACH_MASKED_POSITION:
            value = fields.get(field, 0)
            if found and np.ndim(value) and len(value) == found and 1 not in self._sequence_axes(field):
                resized[field] = value[evenly_spaced(count, among=found)]
        return resized

    def _sequence_axes(self, field: Path) -> list[int]:
        return [axis.number for axis, growth in self._growth.items() if axis.field == field and growth.is_sequence]


def sequence_length(batch: object) -> int | None:
    """Return the length of a batch's tokens, or None if it has none."""
    arrays = _arrays(batch)
    tokens = _tokens(arrays)
    if tokens is None:
        return None
    return int(arrays[tokens].shape[-1])


def item_bytes(array: Any) -> int:
    if isinstance(array, np.ndarray):
        return array.itemsize
    return int(array.element_size())


def _arrays(batch: object) -> dict[Path, Any]:
    return {field: value for field, value in leaves_by_path(batch).items() if isinstance(value, ARRAYS)}


def _tokens(arrays: Mapping[Path, Any]) -> Path | None:
    """Find `input_ids`, or else the first matrix of integers."""
    matrices = [field for field, array in arrays.items() if array.ndim > 1 and "int" in str(array.dtype).lower()]
    named = [field for field in matrices if field and str(field[-1]).endswith("input_ids")]
    if ("input_ids",) in named:
        return ("input_ids",)
    return next(iter(named or matrices), None)
