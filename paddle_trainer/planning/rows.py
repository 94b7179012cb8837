"""Takes the rows for probes from a batch in hand or, for `plan_memory`, from copies of a trainer's data."""

import heapq
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import partial

import numpy as np
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.loaders import keeps_batches_on_host
from paddle_trainer.compat.random_state import preserved_random_state
from paddle_trainer.levers.micro_batch.splitting import Splitter
from paddle_trainer.log import logger
from paddle_trainer.nesting import ARRAYS, children, is_tensor, leaves, map_leaves, on_host, rebuild, tensors_in
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.copies import copy_of_data, is_read_once
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.planning.samples import Collate, Samples
from paddle_trainer.protocols import Batch, Trainer

_MOST_ROWS_READ = 10_000
_ROWS_PEEKED = 64
_ROWS_KEPT = 16


def samples_of(batch: Batch) -> Samples:
    """Runs neither the data set nor the collator."""
    splitter = Splitter(map_leaves(lambda leaf: on_host(leaf) if is_tensor(leaf) else leaf, batch))
    wait_on_host = not any(map(current_device().holds, tensors_in(batch)))
    return Samples(range(min(splitter.rows, _ROWS_KEPT)), splitter.take, splitter.rows, wait_on_host=wait_on_host)


def training_samples(trainer: Trainer) -> tuple[Samples, list[str]]:
    """With notes on what was not read."""
    if trainer.train_dataset is None:
        raise PlanningError("Probes are made from the training data, and this trainer has no train_dataset.")
    loader = trainer.get_train_dataloader()
    collate = _collator(loader, trainer)
    notes = []
    if trainer._is_iterable_dataset(trainer.train_dataset):
        replace = partial(setattr, trainer, "train_dataset")
        rows = _peek(trainer.train_dataset, replace, has_workers=trainer.args.dataloader_num_workers > 0)
        all_rows = iter(rows)
        notes.append(f"The data is iterable: its length is the longest of the first {len(rows)} samples.")
    else:
        # The loader's data set has lost the columns that the model does not take.
        dataset = copy_of_data(getattr(loader, "dataset", trainer.train_dataset))
        rows, all_rows = _longest_rows(_spread_over(dataset)), _spread_over(dataset)
        if len(dataset) > _MOST_ROWS_READ:
            notes.append(f"The length is the longest of {_MOST_ROWS_READ:,} samples, out of {len(dataset):,}.")
    if not rows:
        raise PlanningError("Probes are made from the training data, and it has no samples.")
    samples = Samples(
        _longest_rows(rows),
        collate,
        trainer.args.per_device_train_batch_size,
        all_rows=all_rows,
        wait_on_host=keeps_batches_on_host(loader, current_device()),
    )
    if samples.packs:
        notes.append(
            "The collator packs a batch into one row, which micro-batches cannot split. Each counts as the longest."
        )
    return samples, notes if samples.length else []


def evaluation_data(trainer: Trainer, dataset: object) -> tuple[Samples, list[Shape]]:
    """With the shape of every batch: one long batch pads all predictions to its length."""
    if trainer._is_iterable_dataset(dataset):
        raise PlanningError("its data is iterable")
    loader = trainer.get_eval_dataloader(dataset)
    collate, dataset = _collator(loader, trainer), copy_of_data(loader.dataset)
    samples = Samples(
        _longest_rows(_spread_over(dataset)),
        collate,
        trainer.args.per_device_eval_batch_size,
        all_rows=_spread_over(dataset),
        wait_on_host=keeps_batches_on_host(loader, current_device()),
    )

    def shape(indices: list[int]) -> Shape:
        if samples.length is None:
            return Shape(len(indices), 1)
        return samples.shape_of(collate([dataset[index] for index in indices]), len(indices))

    return samples, [shape(indices) for indices in loader.batch_sampler]


def _collator(loader: object, trainer: Trainer) -> Collate:
    collate = copy_of_data(getattr(loader, "collate_fn", trainer.data_collator) or default_collate_fn)
    return lambda rows: collate([_fresh(row) for row in rows])


def _spread_over(dataset: Sequence[object]) -> Iterator[object]:
    """All rows of a small data set, and evenly spaced ones of a large one."""
    count = len(dataset)
    indices = np.linspace(0, count - 1, min(count, _MOST_ROWS_READ)).round().astype(int)
    return (dataset[index] for index in indices.tolist())


def _fresh(row: object) -> object:
    """A copy for a collator, which may pop a row's fields or pad them in place."""
    if (pairs := children(row)) is None:
        return row
    return rebuild(row, [field.copy() if isinstance(field, list | dict | np.ndarray) else field for _, field in pairs])


def _field_lengths(row: object) -> list[int]:
    fields = [field for _, field in children(row) or [(0, row)]]
    return [len(field) if isinstance(field, Sized) and getattr(field, "ndim", 1) > 0 else 0 for field in fields]


def _longest_rows(rows: Iterable[object]) -> list[object]:
    """The longest few, and the longest in each field."""
    overall: list[tuple[int, int, object]] = []
    by_field: dict[int, tuple[int, int, object]] = {}
    for index, row in enumerate(rows):
        lengths = _field_lengths(row)
        (heapq.heappush if len(overall) < _ROWS_KEPT else heapq.heappushpop)(overall, (sum(lengths), -index, row))
        for field, length in enumerate(lengths):
            by_field[field] = max(by_field.get(field, (-1, 0, None)), (length, -index, row))
    return list({index: row for _, index, row in (*sorted(overall, reverse=True), *by_field.values())}.values())


def _peek(dataset: Iterable[object], replace: Callable[[object], object], *, has_workers: bool) -> list[object]:
    """The first rows of iterable data. If reading used them up, `replace` gets a data set that yields them again."""
    first, second = (dataset, None) if is_read_once(dataset) else (copy_of_data(dataset), copy_of_data(dataset))
    if second is None and has_workers:
        raise PlanningError(
            "This iterable data can be read only once, so planning cannot look at it before the loader's workers "
            "do. Open its source inside __iter__, or set dataloader_num_workers=0."
        )
    with preserved_random_state():
        stream = iter(first)
        rows = list(itertools.islice(stream, _ROWS_PEEKED))
    with preserved_random_state():
        again = [] if second is None else list(itertools.islice(second, 1))
    if not rows or (again and _contents(again[0]) == _contents(rows[0])):
        return rows
    if has_workers:  # each would go on from where this process stopped, in place of reading its own share
        logger.warning(
            "This iterable data gives other samples each time. If reading uses them up, training will miss the %d that "
            "planning has read. With dataloader_num_workers=0 it would get them back.",
            len(rows + again),
        )
    else:
        replace(_Resumed(dataset, itertools.chain(rows + again, stream)))
    return rows


def _contents(row: object) -> object:
    """Comparable with `==`, whatever arrays it holds."""
    return [np.asarray(leaf).tobytes() if isinstance(leaf, ARRAYS) else pickle.dumps(leaf) for leaf in leaves(row)]


class _Resumed(paddle.io.IterableDataset):  # type: ignore[misc]
    """Iterable data whose next pass has already begun."""

    def __init__(self, dataset: Iterable[object], begun: Iterator[object]) -> None:
        self._dataset = dataset
        self._begun: Iterator[object] | None = begun

    def __iter__(self) -> Iterator[object]:
        # A generator, because the loader makes iterators that it never reads.
        begun, self._begun = self._begun, None
        yield from self._dataset if begun is None else begun

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)
