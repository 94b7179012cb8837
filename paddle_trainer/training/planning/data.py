"""Takes the rows for probes from a trainer's data."""

from functools import partial
from typing import Any

from paddle.io.dataloader.collate import default_collate_fn

from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.rows import MOST_ROWS_READ, fresh, longest_rows, peek, spread_over, twin_if_possible
from paddle_trainer.planning.samples import Collate, Samples, sequence_length


def training_samples(trainer: Any) -> tuple[Samples, list[str]]:
    """With notes on what was not read."""
    if trainer.train_dataset is None:
        raise PlanningError("Probes are made from the training data, and this trainer has no train_dataset.")
    loader = trainer.get_train_dataloader()
    collate = _collator(loader, trainer)
    notes = []
    if trainer._is_iterable_dataset(trainer.train_dataset):
        replace = partial(setattr, trainer, "train_dataset")
        rows = peek(trainer.train_dataset, replace, has_workers=trainer.args.dataloader_num_workers > 0)
        notes.append(f"The data is iterable: its length is the longest of the first {len(rows)} rows.")
    else:
        # The loader's data set has lost the columns that the model does not take.
        dataset = twin_if_possible(getattr(loader, "dataset", trainer.train_dataset))
        rows = longest_rows(spread_over(dataset))
        if len(dataset) > MOST_ROWS_READ:
            notes.append(f"The length is the longest of {MOST_ROWS_READ:,} rows, out of {len(dataset):,}.")
    if not rows:
        raise PlanningError("Probes are made from the training data, and it has no rows.")
    samples = Samples(longest_rows(rows), collate)
    return samples, notes if samples.length else []


def evaluation_data(trainer: Any, dataset: Any) -> tuple[Samples, list[Shape]]:
    """With the shape of every batch: one long batch pads all predictions to its length."""
    if trainer._is_iterable_dataset(dataset):
        raise PlanningError("its data is iterable")
    loader = trainer.get_eval_dataloader(dataset)
    collate, dataset = _collator(loader, trainer), twin_if_possible(loader.dataset)
    samples = Samples(longest_rows(spread_over(dataset)), collate)

    def length(indices: list[int]) -> int:
        return (samples.length and sequence_length(collate([dataset[index] for index in indices]))) or 1

    return samples, [Shape(len(indices), length(indices)) for indices in loader.batch_sampler]


def _collator(loader: Any, trainer: Any) -> Collate:
    collate = twin_if_possible(getattr(loader, "collate_fn", trainer.data_collator) or default_collate_fn)
    return lambda rows: collate([fresh(row) for row in rows])
