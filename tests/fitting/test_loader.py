"""`MicroBatchLoader`."""

import itertools

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer import MicroBatchLoader
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.support import models


class Stream(paddle.io.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def steps(dataset, world_size, epochs, *sizes, **options):
    """Each global batch as the samples of all ranks, with the count of consumed samples after it."""
    loaders = [
        MicroBatchLoader(dataset, *sizes, list, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for _ in range(epochs):
        for batches in zip(*loaders, strict=True):
            parts = [part for batch in batches for part in batch]
            assert all(0 < len(part) <= sizes[1] for part in parts)
            assert sum(weight for batch in batches for weight in batch.weights) == pytest.approx(world_size)
            yield sorted(itertools.chain(*parts)), loaders[0].consumed_samples


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    count=st.integers(1, 30),
    sizes=st.tuples(st.integers(3, 9), st.integers(1, 4)),
    world_sizes=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    kind=st.sampled_from(["ordered", "shuffled", "stream"]),
    drop_last=st.booleans(),
    stop=st.integers(0, 30),
)
def test_no_sample_is_lost_or_repeated_even_over_a_resume(count, sizes, world_sizes, kind, drop_last, stop):
    dataset = Stream(count) if kind == "stream" else range(count)
    options = {"shuffle": kind == "shuffled", "drop_last": drop_last}
    run = list(steps(dataset, world_sizes[0], 3, *sizes, **options))
    length = len(run) // 3
    for epoch in range(3):
        seen = [sample for samples, _ in run[epoch * length : (epoch + 1) * length] for sample in samples]
        assert len(seen) == len(set(seen)) == count - drop_last * (count % sizes[0])
    if kind != "stream":
        assert len(MicroBatchLoader(dataset, *sizes, **options)) == length
    if run:
        stop %= len(run)
        resumed = list(steps(dataset, world_sizes[1], 4, *sizes, consumed_samples=run[stop][1], **options))
        assert resumed[: len(run) - stop - 1] == run[stop + 1 :]


def test_the_order_follows_the_seed_and_the_epoch():
    first, second, third, fourth = (
        samples
        for seed in (0, 1)
        for samples, _ in itertools.islice(steps(range(99), 1, 2, 50, 9, shuffle=True, seed=seed), 0, 4, 2)
    )
    assert len({tuple(samples) for samples in (first, second, third, fourth)}) == 4


@pytest.mark.parametrize("dataset", [range(10), Stream(10)])
def test_iteration_goes_on_after_a_break(dataset):
    loader = MicroBatchLoader(dataset, 4, 4, list)
    assert next(iter(loader)).samples == [[0, 1, 2, 3]]
    assert [batch.samples for batch in loader] == [[[4, 5, 6, 7]], [[8, 9]]]
    assert (loader.epoch, loader.consumed_samples) == (1, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batch_size": 0}, "micro_batch_size must be"),
        ({"world_size": 5}, "global_batch_size must be a whole number, 5 or more"),
        ({"world_size": 2, "rank": 2}, "rank must be below"),
        ({"consumed_samples": -1}, "consumed_samples must be"),
        ({"dataset": Stream(3), "shuffle": True}, "leave out shuffle"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MicroBatchLoader(**{"dataset": range(9), "global_batch_size": 4, "micro_batch_size": 2} | options)


def load(workers):
    rows = models.classification_rows(7, shortest=2)
    loader = MicroBatchLoader(rows, 5, 2, models.collate, shuffle=True, num_workers=workers)
    return [
        (part["input_ids"].numpy().tolist(), max(len(sample["input_ids"]) for sample in samples))
        for batch in loader
        for part, samples in zip(batch, batch.samples, strict=True)
    ]


def test_each_micro_batch_is_padded_to_its_own_longest_row_with_or_without_workers(isolated):
    parts = isolated(load, 0)
    assert [(len(ids), len(ids[0])) for ids, _ in parts] == [
        (n, w) for n, (_, w) in zip([2, 2, 1, 2], parts, strict=True)
    ]
    assert len({width for _, width in parts}) > 1
    assert isolated(load, 2) == parts


def bytes_while_stepping():
    recorder, found = get_recorder(), []
    before = recorder.live_bytes()
    for batch in MicroBatchLoader([np.ones(MIB, "uint8")] * 16, 8, 2):
        found += [recorder.live_bytes() - before for _ in batch]
    return found


def test_one_micro_batch_is_on_the_device_at_a_time(on_device):
    assert on_device(bytes_while_stepping) == pytest.approx([2 * MIB] * 8, rel=0.01)


def gradients():
    found = []
    for size in (7, 3):
        model = models.Mlp()
        [batch] = MicroBatchLoader(models.mlp_rows(7), 8, size)
        for inputs, weight in zip(batch, batch.weights, strict=True):
            (weight * model(**inputs)[0]).backward()
        found.append(cases.flat(parameter.grad for parameter in model.parameters()))
    return found


def test_the_weights_give_the_whole_gradient(isolated):
    assert cases.distance(*isolated(gradients)) < 1e-6
