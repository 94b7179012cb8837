"""After an error in a kernel, the program gets its own traceback and exit status, and the trace says that it failed."""

import contextlib
import traceback
from pathlib import Path

import paddle
import pytest

import paddle_trainer
from paddle_trainer import GPUMemoryMonitor, Tracer, TrainerMemoryTracker
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture.tokens import TokenCount
from paddle_trainer.trace.records import Failure
from tests.support import device, like_cuda, models, stack
from tests.support.programs import run_python
from tests.support.ranks import run_ranks
from tests.support.training import PlantedMlp, plant, records, tensor_of

pytestmark = device.needs_plugin
PACKAGE = Path(paddle_trainer.__file__).parent
USING_THE_DEVICE = [PACKAGE / name for name in ("compat/device.py", "compat/host_copy.py", "capture/timers.py")]


def trap_at_call(number):
    """It leaves a chunk in the cache, so that there is something to free."""
    calls = iter(range(1, 1000))

    def count():
        if next(calls) == number:
            tensor_of(8)
            device.trap()

    return count


@contextlib.contextmanager
def the_programs_own_error():
    with pytest.raises(OSError, match="CustomDevice") as raised:
        yield
    assert raised.value.__context__ is None
    files = {Path(frame.filename) for frame in traceback.extract_tb(raised.value.__traceback__)}
    assert files.isdisjoint(USING_THE_DEVICE)


def train_into_a_trap(output_dir, phase, step, has_events=False):
    if has_events:
        like_cuda.time_steps_with_events()
    trainer = plant(output_dir, phase, trap_at_call(step))
    with the_programs_own_error():
        trainer.train()


@pytest.mark.parametrize(
    ("phase", "step", "has_events"),
    [("forward", 1, False), ("forward", 2, True), ("backward", 3, False), ("other", 2, False), ("other", 2, True)],
)
def test_a_trainer_raises_the_devices_error(on_device, tmp_path, phase, step, has_events):
    on_device(train_into_a_trap, tmp_path, phase, step, has_events)
    assert summarize(tmp_path).status == "failed"
    assert [failure.error for failure in records(tmp_path, Failure)] == ["OSError"]


def loop(in_forward=lambda: None, between_steps=lambda: None, optimizer_class=paddle.optimizer.AdamW):
    model = PlantedMlp(in_forward)
    optimizer = optimizer_class(parameters=model.parameters())
    for _ in range(8):
        model(paddle.ones([4, 16])).mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        between_steps()


def loop_into_a_trap(folder, where, has_events):
    if has_events:
        like_cuda.time_steps_with_events()
    with the_programs_own_error(), Tracer(folder):
        loop(**{where: trap_at_call(2)})


@pytest.mark.parametrize("has_events", [False, True], ids=["synchronising", "events"])
@pytest.mark.parametrize("where", ["in_forward", "between_steps"])
def test_a_traced_loop_raises_the_devices_error(on_device, tmp_path, where, has_events):
    on_device(loop_into_a_trap, tmp_path / "trace", where, has_events)
    assert summarize(tmp_path / "trace").status == "failed"


def ranks_into_a_trap(folder):
    paddle.distributed.init_parallel_env()
    with the_programs_own_error(), Tracer(folder):
        loop(between_steps=trap_at_call(5))


def test_ranks_whose_waiting_is_being_timed_raise_the_devices_error(start_on_device, tmp_path):
    run_ranks(start_on_device, ranks_into_a_trap, tmp_path / "trace")


def lagging_ranks_into_a_trap(folder):
    class Lagging(paddle.optimizer.AdamW):
        def step(self):
            super().step()
            device.keep_busy(0.1)

    device.make_asynchronous()
    paddle.distributed.init_parallel_env()
    with the_programs_own_error(), Tracer(folder):
        loop(between_steps=trap_at_call(6), optimizer_class=Lagging)


def test_ranks_whose_device_lags_raise_its_error(start_on_device, tmp_path):
    run_ranks(start_on_device, lagging_ranks_into_a_trap, tmp_path / "trace")


def raise_behind_endless_work(folder, has_trainer):
    """As when a collective has been queued for a rank that never comes."""

    def stall_and_raise():
        device.keep_busy(3600)
        raise KeyError("the program's")

    device.make_asynchronous()
    like_cuda.time_steps_with_events()
    if has_trainer:
        # One batch: with more, Paddle's loader may be copying the next, and would wait for that at the exit.
        trainer = plant(folder, "forward", stall_and_raise, rows=models.mlp_rows(4))
        with pytest.raises(KeyError):
            trainer.train()
    else:
        with pytest.raises(KeyError), Tracer(folder):
            loop(stall_and_raise)


@pytest.mark.parametrize("has_trainer", [True, False], ids=["Trainer", "Tracer"])
def test_an_exception_does_not_wait_for_the_device(start_on_device, tmp_path, has_trainer):
    start_on_device(raise_behind_endless_work, tmp_path, has_trainer).result(timeout=60)


def go_on_after_a_trap(folder):
    kept = tensor_of(1)  # noqa: F841
    with GPUMemoryMonitor() as monitor, TrainerMemoryTracker(), Tracer(folder), contextlib.suppress(OSError):
        loop(trap_at_call(2))
    with TrainerMemoryTracker(stage="eval") as tracker:
        pass
    return monitor.get_peak_stats().allocated, tracker.metrics["eval_mem_tensor_peak"]


def test_a_program_that_catches_the_error_goes_on_and_can_still_measure(on_device, tmp_path):
    assert all(on_device(go_on_after_a_trap, tmp_path / "trace"))


def trap_while_a_mask_is_copied():
    device.make_asynchronous()
    batch = {"input_ids": paddle.ones([4, 16]), "attention_mask": paddle.ones([4, 16])}
    device.keep_busy(1)
    under_way, too_late = TokenCount(None), TokenCount(None)
    under_way.add(batch)
    device.trap()
    too_late.add(batch)
    return under_way.take()[1], too_late.take()[1]


def test_padding_is_unknown_once_the_device_has_failed(on_device):
    assert on_device(trap_while_a_mask_is_copied) == (None, None)


SCRIPT = """
import paddle
from tests.support import device

device.select(device.NAME)
model = paddle.nn.Linear(16, 3)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
batch = paddle.ones([4, 16])
for step in range(4):
    if step == 2:
        paddle.zeros([1 << 21])
        device.trap()
    model(batch).mean().backward()  # the line that fails
    optimizer.step()
"""


@pytest.mark.device
@pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 does not count a plug-in device's memory")
def test_under_run_the_process_ends_with_its_traceback_and_status(device_environment, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    command = ("-m", "paddle_trainer", "run", "--trace-dir", "trace", "job.py")
    done = run_python(*command, cwd=tmp_path, **device_environment)

    assert done.returncode == 1, done.stderr
    assert "the line that fails" in done.stderr and done.stderr.count("Traceback") == 1
    assert summarize(tmp_path / "trace").status == "failed"
