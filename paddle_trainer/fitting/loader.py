"""`MicroBatchLoader`: global batches as micro-batches, for a training loop of your own."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat.loaders import DEFAULT_COLLATE
from paddle_trainer.language import tr
from paddle_trainer.nesting import map_leaves
from paddle_trainer.quantities import whole_number

Samples = list[Any]  # whatever the data set gives
Collator = Callable[[Samples], object]


class GlobalBatch:
    """This rank's part of a global batch. Iterating collates each micro-batch and moves it to the device, one by one.

    `samples` holds each micro-batch's samples, uncollated. `weights` holds what to multiply each one's loss by, if
    that is a mean over rows and the ranks' gradients are averaged. `size` counts the samples of all ranks.
    """

    def __init__(self, samples: list[Samples], size: int, world_size: int, collate: Collator) -> None:
        self.samples = samples
        self.size = size
        self.weights = [len(part) * world_size / size for part in samples]
        self._collate = collate

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Any]:
        for part in self.samples:
            yield map_leaves(_on_device, self._collate(part))


def _on_device(leaf: object) -> object:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":  # not text or objects
        return paddle.to_tensor(leaf)
    return leaf


class _RankSamples(NamedTuple):
    """This rank's samples of one global batch."""

    samples: Samples
    global_size: int


class MicroBatchLoader:
    """Reads a data set in global batches, each of which is handed out in micro-batches.

    Each iteration goes from where the last one stopped to the end of the epoch.

    To resume, pass the `consumed_samples` of the earlier loader. It counts over all ranks and epochs, so the batch
    sizes and the number of ranks may change.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        micro_batch_size: int,
        collate_fn: Collator | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        consumed_samples: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
    ) -> None:
        self.dataset = dataset
        if world_size is None:
            world_size = paddle.distributed.get_world_size()
        if rank is None:
            rank = paddle.distributed.get_rank()
        self._world_size = whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0)
        self._batch_size = whole_number("global_batch_size", global_batch_size, self._world_size)
        self._micro_batch_size = whole_number("micro_batch_size", micro_batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        self._workers = whole_number("num_workers", num_workers, 0)
        self._collate = collate_fn or DEFAULT_COLLATE.value
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._is_stream = isinstance(dataset, paddle.io.IterableDataset) or not hasattr(dataset, "__getitem__")
        self._consumed = whole_number("consumed_samples", consumed_samples, 0)
        self._epoch = self._epoch_start = 0
        self._stream: Iterator[object] | None = None
        if self._rank >= self._world_size:
            raise ValueError(
                tr("rank must be below world_size ({ranks}), not {rank}", ranks=self._world_size, rank=self._rank)
            )
        if self._is_stream and (shuffle or num_workers):
            raise ValueError(
                tr("An iterable data set is read in order by one process: leave out shuffle and num_workers")
            )
        if not self._is_stream:
            self._find_epoch()

    @property
    def consumed_samples(self) -> int:
        """How many samples all ranks have been handed, with those that `drop_last` left out."""
        return self._consumed

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0. An iterable data set's is known only once iteration has started."""
        return self._epoch

    def __len__(self) -> int:
        """Count the global batches in a full epoch."""
        if self._is_stream:
            raise TypeError(tr("A loader of an iterable data set has no length"))
        full, left = divmod(len(self.dataset), self._batch_size)
        return full + bool(left and not self._drop_last)

    def __iter__(self) -> Iterator[GlobalBatch]:
        shares = self._read_stream() if self._is_stream else self._read_indexed()
        for share in shares:
            parts = list(_chunks(share.samples, self._micro_batch_size))
            yield GlobalBatch(parts, share.global_size, self._world_size, self._collate)

    def _own(self, batch: Iterable[object]) -> Samples:
        return list(batch)[self._rank :: self._world_size]

    def _keeps(self, size: int) -> bool:
        return size == self._batch_size or (size > 0 and not self._drop_last)

    def _find_epoch(self) -> None:
        self._epoch, offset = divmod(self._consumed, max(len(self.dataset), 1))
        self._epoch_start = self._consumed - offset

    def _read_indexed(self) -> Iterator[_RankSamples]:
        count = len(self.dataset)
        order: Any = range(count)
        if self._shuffle:
            order = np.random.default_rng([self._seed, self._epoch]).permutation(count)
        end = self._epoch_start + count
        starts = range(self._consumed - self._epoch_start, count, self._batch_size)
        batches = [order[start : start + self._batch_size] for start in starts]
        batches = [batch for batch in batches if self._keeps(len(batch))]
        if not batches and self._consumed < end:  # all that is left is dropped
            was_under_way = self._consumed > self._epoch_start
            self._consumed = end
            self._find_epoch()
            if was_under_way:
                yield from self._read_indexed()
        for index, samples in enumerate(self._fetch(batches)):
            self._consumed += len(batches[index])
            if index == len(batches) - 1:
                self._consumed = end  # with what is dropped
            self._find_epoch()
            yield _RankSamples(samples, len(batches[index]))

    def _fetch(self, batches: Iterable[Iterable[object]]) -> Iterator[Samples]:
        if not (self._workers and batches):
            return (_read(self.dataset, self._own(batch)) for batch in batches)
        loader = paddle.io.DataLoader(
            _Fetcher(self.dataset, [self._own(batch) for batch in batches]),
            places=paddle.CPUPlace(),
            batch_size=None,
            num_workers=self._workers,
            use_buffer_reader=False,
            use_shared_memory=False,
        )
        return (parcel.samples for _, parcel in loader)

    def _read_stream(self) -> Iterator[_RankSamples]:
        stream = self._stream = self._stream or self._open_stream()
        for batch in _chunks(stream, self._batch_size):
            self._consumed += len(batch)
            if self._keeps(len(batch)):
                yield _RankSamples(self._own(batch), len(batch))
        self._stream = None
        self._epoch += 1
        self._epoch_start = self._consumed

    def _open_stream(self) -> Iterator[object]:
        """Open it past the consumed samples. Its length is unknown, so those are read again, epoch by epoch."""
        while True:
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self._epoch)
            stream = iter(self.dataset)
            skipped = sum(1 for _ in itertools.islice(stream, self._consumed - self._epoch_start))
            following = list(itertools.islice(stream, 1))
            if following or self._consumed == self._epoch_start:
                return itertools.chain(following, stream)
            if not skipped:
                raise ValueError(
                    tr("The data set ends before its {consumed} consumed samples do", consumed=self._consumed)
                )
            self._epoch += 1
            self._epoch_start += skipped


@dataclass
class _Parcel:
    """Hides samples from `DataLoader`, which would make a tensor of every array in them."""

    samples: Samples


class _Fetcher(paddle.io.Dataset):  # type: ignore[misc]
    """Reads in a worker. An item is this rank's samples of one global batch."""

    def __init__(self, dataset: Sequence[object], batches: list[list[int]]) -> None:
        self._dataset = dataset
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> tuple[object, _Parcel]:
        return np.zeros(1), _Parcel(_read(self._dataset, self._batches[number]))  # a batch must hold an array


def _read(dataset: Sequence[object], indices: list[int]) -> Samples:
    return [dataset[int(index)] for index in indices]


def _chunks(items: Iterable[object], size: int) -> Iterator[Samples]:
    iterator = iter(items)
    while True:
        chunk = list(itertools.islice(iterator, size))
        if not chunk:
            return
        yield chunk
