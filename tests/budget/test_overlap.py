"""Copies run beside the kernels. On the test device they are late, so one that is not waited for spoils the weights."""

import ctypes
import threading
from collections import Counter
from functools import partial

import paddle
import pytest

from paddle_trainer.compat import link
from paddle_trainer.compat.device import Device, DeviceError
from paddle_trainer.levers.offload import offloader, stores
from paddle_trainer.units import MIB
from tests.budget import loops
from tests.budget.test_memory_budget import assert_identical, run
from tests.support import device

BUDGET = "10MiB"
LINK = 200 * MIB  # a second, so an activation takes over a millisecond


def deep_model(rows=(loops.ROWS,) * 3):
    return loops.train(loops.deep(24), loops.batches(rows))


def over_a_slow_link(program, *, has_another_thread=False, waits=True):
    device.slow_the_link(LINK)
    if has_another_thread:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    if not waits:
        link.Transfer.before_compute = lambda _: None
    return run(program, BUDGET)


@pytest.mark.parametrize(
    ("program", "has_another_thread"),
    [
        (deep_model, False),
        (deep_model, True),
        (loops.gan, False),
        (partial(deep_model, [700, 900, 1024, 64, 1000, 1500]), False),
    ],
)
def test_late_copies_change_no_weight_and_keep_the_budget(on_device, program, has_another_thread):
    found = on_device(over_a_slow_link, program, has_another_thread=has_another_thread)
    assert_identical(found.weights, on_device(run, program).weights)
    assert found.most_taken <= 10 * MIB


@device.needs_plugin
def test_the_comparison_fails_if_kernels_do_not_wait(on_device):
    found = on_device(over_a_slow_link, deep_model, waits=False)
    with pytest.raises(AssertionError):
        assert_identical(found.weights, on_device(run, deep_model).weights)


def count_in_a_late_step():
    counts = Counter()

    def counting(owner, name, kind):
        function = getattr(owner, name)

        def counted(*args):
            counts[kind(*args)] += 1
            return function(*args)

        setattr(owner, name, counted)

    counting(
        offloader._SharedStorage, "arrive", lambda storage: "fetched ahead" if storage.arriving else "fetched late"
    )
    counting(stores, "empty_on_host", lambda *_: "new buffers")
    counting(Device, "wait", lambda _: "waits")
    model, copies = loops.deep(24), []
    optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
    for batch in list(loops.batches([loops.ROWS])) * 4:
        counts.clear()
        copies.append(device.waits().blocking_copies)
        loops.update(optimizer, model(batch).square().mean())
    return counts, device.waits().blocking_copies - copies[-1]


@device.needs_plugin
def test_backward_fetches_ahead_into_a_pool_and_the_host_does_not_wait(on_device):
    counts, blocking_copies = on_device(over_a_slow_link, count_in_a_late_step).weights
    _, stock_blocking_copies = on_device(run, count_in_a_late_step).weights
    assert counts["fetched ahead"] > 40
    assert counts["fetched late"] <= 0.1 * counts["fetched ahead"]
    assert counts["new buffers"] == 0
    assert blocking_copies == stock_blocking_copies  # those of the operators that fall back to the CPU
    assert counts["waits"] <= 0.1 * counts["fetched ahead"]  # only where the cache is given back


def copy_with_a_stand_in_for_the_driver(status):
    """It has the signature of `cuMemcpyAsync`."""
    streams = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
    def copy(target, source, size, stream):
        streams.append(stream)
        ctypes.memmove(target, source, size)
        return status

    source, target = paddle.arange(1000, dtype="float32"), link.empty_on_host([1000], paddle.float32)
    stream = paddle.device.Stream()
    link._copy_with_driver(copy, source, target, stream)
    return target.tolist(), streams == [stream.stream_base.raw_stream]


@device.needs_plugin
def test_cudas_own_copy_gets_the_addresses_the_size_and_the_stream(on_device):
    assert on_device(copy_with_a_stand_in_for_the_driver, 0) == (list(range(1000)), True)
    with pytest.raises(DeviceError, match="error 700"):
        on_device(copy_with_a_stand_in_for_the_driver, 700)
