"""Leaks in a bare loop, and the growth that only looks like one."""

import collections
import functools
import gc
import multiprocessing
import queue
import signal
import sys
import time
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.reader import read_trace
from paddle_trainer.trace.records import Workers
from paddle_trainer.units import KIB, MIB
from tests.analysis.helpers import alarms, finding, logged
from tests.session import loops
from tests.support import device, models, stack

pytestmark = stack.needs_peak_reset
WIDTH = 32


def mebibytes(count):
    return paddle.ones([round(count * 256), 1024])


def array(count):
    return np.ones(round(count * MIB), np.uint8)


class Rows(paddle.io.Dataset):
    """Batches of 4, each `longer` than the last."""

    def __init__(self, steps, longer):
        self.steps, self.longer = steps, longer

    def __len__(self):
        return 4 * self.steps

    def __getitem__(self, index):
        return np.ones([64 + index // 4 * self.longer, WIDTH], np.float32)


def train(after_step, steps, longer=0, workers=None, epochs=1):
    """With `workers` None there is no loader."""
    from paddle_trainer import Tracer

    device.return_freed_memory()
    model = paddle.nn.Sequential(paddle.nn.Linear(WIDTH, 64), paddle.nn.Tanh(), paddle.nn.Linear(64, 256))
    optimizer, rows = loops.adam(model), Rows(steps, longer)
    with Tracer():
        for _ in range(epochs):
            if workers is None:
                batches = (paddle.to_tensor(np.stack([rows[4 * step]] * 4)) for step in range(steps))
            else:
                batches = paddle.io.DataLoader(rows, batch_size=4, num_workers=workers)
            for step, batch in enumerate(batches):
                outputs = model(batch)
                loops.update(optimizer, outputs.mean())
                after_step(step)
    return summarize("trace")


def nothing(_):
    pass


def assert_no_leak(summary, log):
    assert "memory_growth" not in alarms(summary), finding(summary, "memory_growth").message
    assert "memory_growth" not in log


@pytest.mark.parametrize(
    ("where", "workers"), [("isolated", None), ("isolated", 0), ("isolated", 2), ("on_device", 0)], ids=str
)
def test_ever_longer_batches_are_no_leak(request, capsys, where, workers):
    summary = request.getfixturevalue(where)(train, nothing, 40, 96, workers)
    assert_no_leak(summary, capsys.readouterr().err)


class ManyFields(Rows):
    def __getitem__(self, index):
        return [super().__getitem__(index)] * 16


def train_on_many_fields():
    from paddle_trainer import Tracer

    model = paddle.nn.Linear(WIDTH, 1)
    optimizer = loops.adam(model)
    with Tracer():
        for fields in paddle.io.DataLoader(ManyFields(40, 32), batch_size=4):
            loops.update(optimizer, model(fields[0]).mean())
            time.sleep(0.01)  # so that the loader is as far ahead as it may be
    return summarize("trace")


def test_the_batches_that_a_loader_holds_ahead_count_with_all_their_fields(isolated, capsys):
    assert_no_leak(isolated(train_on_many_fields), capsys.readouterr().err)


def leak_beside_longer_batches(make, size):
    kept = []
    return train(lambda _: kept.append(make(size)), 40, longer=96)


@pytest.mark.parametrize(("make", "size", "memory"), [(mebibytes, 0.125, "tensors"), (array, 3, "process")])
def test_a_leak_beside_ever_longer_batches_is_found_with_its_own_rate(isolated, make, size, memory):
    evidence = finding(isolated(leak_beside_longer_batches, make, size), "memory_growth").evidence
    assert evidence["memory"] == memory and evidence["holders"][0].path.endswith(":kept")
    assert evidence["bytes_per_step"] == pytest.approx(size * MIB, rel=0.1)


class Replay:
    def __init__(self, capacity):
        self.capacity, self.items = capacity, []

    def add(self, step):
        self.items[step % self.capacity : step % self.capacity + 1] = [mebibytes(0.5)]


def a_deque(size):
    last = collections.deque(maxlen=size)
    return lambda _: last.append(mebibytes(0.5))


def a_deque_of_arrays(size):
    last = collections.deque(maxlen=size)
    return lambda _: last.append(array(2))


def a_deque_of_graphs(size):
    last, weight = collections.deque(maxlen=size), paddle.create_parameter([1], "float32")
    return lambda _: last.append((mebibytes(0.25) * weight).exp().mean())


def a_cache(size):
    return functools.lru_cache(size)(lambda _: {"table": mebibytes(0.5)})


def a_queue(size):
    waiting = queue.Queue(size)
    return lambda _: waiting.full() or waiting.put(mebibytes(0.5))


def a_replay_buffer(size):
    return Replay(size).add


def a_trimmed_list(size):
    last = []

    def add(_):
        last.append(mebibytes(0.5))
        del last[:-size]

    return add


def fill(buffer, size, steps, capacity=None, longer=0):
    if capacity:
        device.set_device_capacity(capacity)
    return train(buffer(size), steps, longer)


@pytest.mark.parametrize("buffer", [a_deque, a_deque_of_arrays, a_deque_of_graphs, a_cache, a_queue, a_replay_buffer])
def test_a_buffer_that_declares_its_size_is_no_leak_even_while_it_fills(isolated, capsys, buffer):
    assert_no_leak(isolated(fill, buffer, 100, 50), capsys.readouterr().err)


@pytest.mark.parametrize(
    ("buffer", "size", "steps", "longer"),
    [(a_deque, 100, 104, 0), (a_trimmed_list, 100, 112, 0), (a_trimmed_list, 30, 60, 32)],
)
def test_a_full_buffer_is_no_leak(isolated, capsys, buffer, size, steps, longer):
    assert_no_leak(isolated(fill, buffer, size, steps, None, longer), capsys.readouterr().err)


def test_a_buffer_that_will_not_fit_is_warned_of_and_a_smaller_one_is_not(on_device, capsys):
    found = finding(on_device(fill, a_deque, 1000, 40, 100 * MIB), "memory_growth")
    assert "fewer than 1,000 items" in found.advice and logged(capsys.readouterr().err, "memory_growth")
    assert_no_leak(on_device(fill, a_deque, 100, 40, 100 * MIB), capsys.readouterr().err)


def leak_beside_a_buffer():
    kept, add = [], a_deque(100)
    return train(lambda step: (add(step), kept.append(mebibytes(1 / 32))), 50)


def test_a_small_leak_beside_a_filling_buffer_is_found(isolated):
    evidence = finding(isolated(leak_beside_a_buffer), "memory_growth").evidence
    assert [holder.path.rpartition(":")[2] for holder in evidence["holders"]] == ["kept"]
    assert evidence["bytes_per_step"] == pytest.approx(32 * KIB, rel=0.1)


def fill_and_tell(steps):
    device.set_device_capacity(100 * MIB)
    add = a_trimmed_list(40)
    return train(lambda step: (add(step), step == 99 and print("step 100", file=sys.stderr)), steps)


@pytest.mark.parametrize("steps", [52, 110])
def test_a_warning_that_proves_false_is_withdrawn(on_device, capsys, steps):
    summary = on_device(fill_and_tell, steps)
    lines = capsys.readouterr().err.partition("step 100\n")[0].splitlines()
    warning, withdrawal = (line for line in lines if "memory_growth" in line)
    assert "Tensors grew" in warning and "withdrawn" in withdrawal
    assert "memory_growth" not in alarms(summary)


def leak_in_a_function_that_returns():
    from paddle_trainer import Tracer

    def main():
        model, kept = loops.Net(), []
        optimizer = loops.adam(model)
        for _ in range(30):
            loops.update(optimizer, model(paddle.ones([2, 192])).mean())
            kept.append(mebibytes(1))

    with mock.patch.object(gc, "collect", wraps=gc.collect) as collect, Tracer():
        main()
        full_collections = collect.call_args_list.count(mock.call())
    return summarize("trace"), full_collections


def test_a_leak_that_ends_with_its_function_stands_and_needs_no_collection(isolated, capsys):
    summary, full_collections = isolated(leak_in_a_function_that_returns)
    assert finding(summary, "memory_growth").evidence["holders"][0].path.endswith("main:kept")
    log = capsys.readouterr().err
    assert len(logged(log, "memory_growth")) == 1 and "withdrawn" not in log
    assert full_collections == 0


class Handlers(paddle.io.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return np.array([has_a_handler()])


def has_a_handler():
    return signal.getsignal(signal.SIGURG) != signal.SIG_DFL


def ask_children_for_their_handlers():
    train(nothing, 2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        in_a_pool = pool.apply(has_a_handler)
    [in_a_worker] = paddle.io.DataLoader(Handlers(), num_workers=1)
    return in_a_pool, bool(in_a_worker.item())


def test_only_a_loaders_workers_get_a_signal_handler(isolated):
    assert isolated(ask_children_for_their_handlers) == (False, True)


def train_on_an_unnamed_loader():
    from paddle_trainer import Tracer

    model = models.Mlp()
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    with Tracer("trace"):
        for batch in paddle.io.DataLoader(models.mlp_rows(), batch_size=4, collate_fn=models.collate, num_workers=2):
            model(**batch)[0].backward()
            optimizer.step()


def test_the_workers_of_a_loader_that_no_variable_holds_are_measured(isolated, tmp_path):
    isolated(train_on_an_unnamed_loader)
    assert {record.count for record in read_trace(tmp_path / "trace") if isinstance(record, Workers)} >= {2}
