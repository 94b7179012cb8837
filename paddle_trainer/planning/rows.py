"""Takes the samples for probes from a batch in hand or, for `plan_memory`, from copies of a trainer's data."""

import heapq
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.loaders import DEFAULT_COLLATE, keeps_batches_on_host
from paddle_trainer.compat.random_state import preserved_random_state
from paddle_trainer.language import tr
from paddle_trainer.levers.micro_batch.splitting import Splitter
from paddle_trainer.log import logger
from paddle_trainer.nesting import ARRAYS, children, leaves, on_host, rebuild, tensors_in, with_tensors
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.copies import copy_of_data, is_read_once
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.planning.samples import Collate, Samples
from paddle_trainer.planning.shortening import evenly_spaced
from paddle_trainer.protocols import Batch, UpstreamTrainer

_MOST_READ = 10_000
_MOST_PEEKED = 64
_MOST_KEPT = 16


def samples_of(batch: Batch) -> Samples:
    """Take samples from a batch, without running the data set or the collator."""
    tensors = list(tensors_in(batch))
    splitter = Splitter(with_tensors(batch, map(on_host, tensors)))
    wait_on_host = not any(map(current_device().holds, tensors))
    return Samples(range(min(splitter.rows, _MOST_KEPT)), splitter.take, splitter.rows, wait_on_host=wait_on_host)


def training_samples(trainer: UpstreamTrainer) -> tuple[Samples, list[str]]:
    """Take samples from the training data. Also return notes on what was not read."""
    if trainer.train_dataset is None:
        raise PlanningError(tr("Probes are made from the training data, and this trainer has no train_dataset."))
    loader = trainer.get_train_dataloader()
    collate = _collator(loader, trainer)
    notes = []
    if isinstance(trainer.train_dataset, paddle.io.IterableDataset):
        dataset = _peek(trainer)
        notes.append(
            tr("The data is iterable: its length is the longest of the first {read} samples.", read=len(dataset))
        )
    else:
        # The loader's data set has lost the columns that the model does not take.
        dataset = copy_of_data(getattr(loader, "dataset", trainer.train_dataset))
        if len(dataset) > _MOST_READ:
            notes.append(
                tr(
                    "The length is the longest of {read:,} samples, out of {total:,}.",
                    read=_MOST_READ,
                    total=len(dataset),
                )
            )
    if len(dataset) == 0:
        raise PlanningError(tr("Probes are made from the training data, and it has no samples."))
    samples = _samples_from(dataset, collate, trainer.args.per_device_train_batch_size, loader)
    if samples.length is None:
        return samples, []
    if samples.packs:
        notes.append(
            tr("The collator packs a batch into one row, which micro-batches cannot split. Each counts as the longest.")
        )
    return samples, notes


def evaluation_data(trainer: UpstreamTrainer, dataset: object) -> tuple[Samples, list[Shape]]:
    """Take samples from data for evaluation. Also return every batch's shape: one long batch pads all predictions."""
    if isinstance(dataset, paddle.io.IterableDataset):
        raise PlanningError(tr("its data is iterable"))
    loader = trainer.get_eval_dataloader(dataset)
    collate = _collator(loader, trainer)
    rows = copy_of_data(loader.dataset)
    samples = _samples_from(rows, collate, trainer.args.per_device_eval_batch_size, loader)

    def shape_of(indices: list[int]) -> Shape:
        if samples.length is None:
            return Shape(len(indices), 1)
        return samples.shape_of(collate([rows[index] for index in indices]), len(indices))

    return samples, [shape_of(indices) for indices in loader.batch_sampler]


def _samples_from(dataset: Sequence[object], collate: Collate, batch_size: int, loader: object) -> Samples:
    longest = _longest_among(_spread_over(dataset))
    wait_on_host = keeps_batches_on_host(loader, current_device())
    return Samples(longest, collate, batch_size, all_rows=_spread_over(dataset), wait_on_host=wait_on_host)


def _collator(loader: object, trainer: UpstreamTrainer) -> Collate:
    collate = copy_of_data(getattr(loader, "collate_fn", trainer.data_collator) or DEFAULT_COLLATE.value)
    return lambda rows: collate([_copy_for_collator(row) for row in rows])


def _copy_for_collator(row: object) -> object:
    """A collator may pop a sample's fields, or pad them in place."""
    pairs = children(row)
    if pairs is None:
        return row
    fields = [field for _, field in pairs]
    for index, field in enumerate(fields):
        if isinstance(field, list | dict | np.ndarray):
            fields[index] = field.copy()
    return rebuild(row, fields)


def _spread_over(dataset: Sequence[object]) -> Iterator[object]:
    """Yield all samples of a small data set, and evenly spaced ones of a large one."""
    for index in evenly_spaced(min(len(dataset), _MOST_READ), among=len(dataset)).tolist():
        yield dataset[index]


class _RankedSample(NamedTuple):
    length: int
    earliness: int  # breaks ties, so that samples themselves are never compared
    sample: object


def _longest_among(rows: Iterable[object]) -> list[object]:
    """List the longest few samples, and the longest in each field."""
    overall: list[_RankedSample] = []
    by_field: dict[int, _RankedSample] = {}
    for index, row in enumerate(rows):
        lengths = [_length_of(field) for _, field in children(row) or [(0, row)]]
        heapq.heappush(overall, _RankedSample(sum(lengths), -index, row))
        if len(overall) > _MOST_KEPT:
            heapq.heappop(overall)
        for field, length in enumerate(lengths):
            if field not in by_field or length > by_field[field].length:
                by_field[field] = _RankedSample(length, -index, row)
    chosen = [*sorted(overall, reverse=True), *by_field.values()]
    return list({each.earliness: each.sample for each in chosen}.values())


def _length_of(field: object) -> int:
    if isinstance(field, Sized) and getattr(field, "ndim", 1) > 0:
        return len(field)
    return 0


def _peek(trainer: UpstreamTrainer) -> list[object]:
    """Read the first samples of iterable data. If that uses them up, the trainer gets data that yields them again."""
    dataset = trainer.train_dataset
    has_workers = trainer.args.dataloader_num_workers > 0
    if not is_read_once(dataset):
        first_copy, second_copy = copy_of_data(dataset), copy_of_data(dataset)
    elif has_workers:
        raise PlanningError(
            tr(
                "This iterable data can be read only once, so planning cannot read it before the loader's workers "
                "do. Open its source inside __iter__, or set dataloader_num_workers=0."
            )
        )
    else:
        first_copy, second_copy = dataset, ()
    with preserved_random_state():
        stream = iter(first_copy)
        rows = list(itertools.islice(stream, _MOST_PEEKED))
    with preserved_random_state():
        again = list(itertools.islice(second_copy, 1))
    if not rows or (again and _contents(again[0]) == _contents(rows[0])):
        return rows
    if has_workers:  # each would go on from where this process stopped, in place of reading its own share
        logger.warning(
            tr(
                "This iterable data gives other samples each time. If reading uses them up, training will miss the "
                "{read} that planning has read. With dataloader_num_workers=0 it would get them back.",
                read=len(rows + again),
            )
        )
    else:
        trainer.train_dataset = _ResumedDataset(dataset, itertools.chain(rows + again, stream))
    return rows


def _contents(row: object) -> list[bytes]:
    """Return what can be compared with `==`, whatever arrays the sample holds."""
    contents = []
    for leaf in leaves(row):
        if isinstance(leaf, ARRAYS):
            contents.append(np.asarray(leaf).tobytes())
        else:
            contents.append(pickle.dumps(leaf))
    return contents


class _ResumedDataset(paddle.io.IterableDataset):  # type: ignore[misc]
    """Iterable data whose next pass has already begun."""

    def __init__(self, dataset: Iterable[object], begun: Iterator[object]) -> None:
        self._dataset = dataset
        self._next_pass: Iterable[object] = begun

    def __iter__(self) -> Iterator[object]:
        # A generator, because the loader makes iterators that it never reads.
        this_pass, self._next_pass = self._next_pass, self._dataset
        yield from this_pass

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)
