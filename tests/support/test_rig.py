"""The other tests trust this rig, so it is tested too."""

import ctypes
import os
import signal
import time

import psutil
import pytest

from tests.support import device, stack
from tests.support.isolation import REPOSITORY, ChildError, ForkServer, set_device_capacity
from tests.support.programs import run_python

MIB = 1 << 20


def tensor_bytes_after_keeping(size):
    import paddle

    tensor_bytes_after_keeping.kept = paddle.empty([size], "uint8")
    return paddle.base.core.host_memory_stat_peak_value("Allocated", 0)


def test_each_child_starts_with_untouched_counters(isolated):
    assert isolated(tensor_bytes_after_keeping, 8 * MIB) == pytest.approx(8 * MIB, rel=0.01)
    assert isolated(tensor_bytes_after_keeping, size=MIB) == pytest.approx(MIB, rel=0.01)


def add_variables_behind_a_reader():
    """Returns the list that a reader holds, before and after, and the values that C then sees."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    os.environ["ADDED"] = "first"  # The list that a process starts with is never freed.
    held = ctypes.c_void_p.in_dll(libc, "environ").value
    before = ctypes.string_at(held, 64)
    for index in range(500):
        os.environ[f"ADDED_{index}"] = str(index)
    after = ctypes.string_at(held, 64)
    os.environ["ADDED"] = "second"
    del os.environ["ADDED_0"]
    return before, after, [libc.getenv(name) for name in (b"ADDED", b"ADDED_0", b"ADDED_499")]


@pytest.mark.skipif(not stack.FORMERS, reason="only PaddleFormers' jobs need it")
@pytest.mark.usefixtures("device_environment")  # for its compiler
def test_a_new_variable_does_not_free_the_list_that_another_thread_may_be_reading(isolated):
    before, after, values = isolated(add_variables_behind_a_reader)
    assert after == before
    assert values == [b"second", None, b"499"]


def fail_with(error):
    raise error


def test_a_failure_comes_back_with_its_traceback(isolated):
    with pytest.raises(KeyError, match="absent") as raised:
        isolated(fail_with, KeyError("absent"))
    assert "in fail_with" in str(raised.value.__cause__)
    with pytest.raises(ChildError, match="KeyboardInterrupt"):
        isolated(fail_with, KeyboardInterrupt())


def sleep_with_a_worker():
    if worker := os.fork():
        print(worker, "is ready")
    time.sleep(600)


def test_a_killed_child_takes_its_workers_along(start_child):
    child = start_child(sleep_with_a_worker)
    child.wait_for_output("is ready")
    worker = psutil.Process(int(child.stdout.split()[0]))
    with pytest.raises(TimeoutError):
        child.wait(timeout=0.05)
    assert child.wait() == -signal.SIGKILL
    while is_alive(worker):  # pytest's time-out fails the test if the worker stays.
        time.sleep(0.01)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_end_of_a_child_is_noticed_without_a_signal(tmp_path):
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    try:
        server = ForkServer(tmp_path, "cpu", imports="tracer")  # It inherits the mask.
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with server, server.children(tmp_path) as start:
        assert start(time.sleep, 0.1).wait(timeout=30) == 0


def fill_device():
    import paddle

    set_device_capacity(64 * MIB)
    kept = paddle.empty([40 * MIB], "uint8")
    with pytest.raises(MemoryError):
        paddle.empty([40 * MIB], "uint8")
    total = paddle.base.core.get_device_properties("testdev", 0).total_memory
    return str(kept.place), paddle.device.memory_allocated(), total


def test_the_device_has_the_capacity_it_is_given(on_device):
    assert on_device(fill_device) == ("Place(testdev:0)", 40 * MIB, 64 * MIB)


@pytest.mark.slow
@stack.needs_paddlenlp_3
def test_the_device_tests_run_on_a_card_that_is_named(device_environment):
    """The plug-in stands in for the card, and is treated as one: no build, no preloading, no setting of capacity."""
    chosen = ["-m", "device", "-k", "capacity_it_is_given or repeatably and mlp", "-p", "no:cacheprovider", __file__]
    card = device_environment | {"TEST_DEVICE": device.CARD or device.NAME}
    done = run_python("-m", "pytest", *chosen, cwd=REPOSITORY, **card)
    assert "1 passed, 1 skipped" in done.stdout, done.stdout


def losses_of_two_runs(name):
    from tests.support import models

    build, rows = {
        "mlp": (models.Mlp, models.mlp_rows()),
        "bert": (models.bert, models.classification_rows(shortest=4)),
        "gpt": (models.gpt, models.causal_rows(shortest=4)),
        "llama": (models.llama, models.causal_rows(shortest=4)),
        "lora": (lambda: models.llama(lora=True), models.causal_rows()),
    }[name]
    losses = []
    for _ in range(2):
        arguments = stack.stock_arguments("output", max_steps=2)
        trainer = stack.StockTrainer(build(), args=arguments, train_dataset=rows, data_collator=models.collate)
        losses.append(trainer.train().training_loss)
    return losses


@pytest.mark.parametrize("name", ["mlp", "bert", "gpt", "llama", "lora"])
@pytest.mark.parametrize("place", ["isolated", "on_device"])
def test_every_model_trains_repeatably(request, place, name):
    first, second = request.getfixturevalue(place)(losses_of_two_runs, name)
    assert first == second > 0
