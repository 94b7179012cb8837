import dataclasses
import re

import pytest

from tests.support import stack
from tests.support.programs import run_python, write_distribution

TRAINING = ("forecast", "chunked loss", "micro-batches", "OOM recovery")


def doctor(*arguments, **options):
    finished = run_python("-m", "paddle_trainer", "doctor", *arguments, **options)
    checks = finished.stdout.partition("\nChecks\n")[2]
    return finished, dict(re.findall(r"^  (\S.*?)  +(\S+)", checks, re.MULTILINE))


def test_a_healthy_cpu_passes():
    finished, verdicts = doctor()
    assert finished.returncode == 0, finished.stdout
    assert verdicts == {
        "Paddle": "ok",
        "live tensors": "exact",
        "tensor peak": "exact",
        "peak reset": "sampled" if stack.OLD_PADDLE else "exact",
        "reserved memory": "unavailable",
        "process peak": "exact",
        "phase times": "exact",
        "host limit": "ok",
        "device limit": "unavailable",
        "PaddleFormers" if stack.FORMERS else "PaddleNLP": "ok",
        **dict.fromkeys(TRAINING, "ok"),
    }
    assert "Known problems\n  none" in finished.stdout


@pytest.mark.parametrize(
    ("source", "explanation"),
    [
        ("import os; print('Illegal instruction', flush=True); os.abort()", r"signal 6.*\n +Illegal instruction"),
        ("import os; os._exit(0)", "exited with status 0"),
        ("raise OSError('libcudart.so.12 is missing')", r"(?s)libcudart.so.12 is missing.*install paddlepaddle=="),
    ],
)
def test_a_paddle_that_cannot_be_imported_still_gets_an_answer(tmp_path, source, explanation):
    write_distribution(tmp_path, "paddlepaddle", "3.3.1", paddle=source)
    finished, verdicts = doctor(first_on_path=[tmp_path], cwd=tmp_path)
    assert finished.returncode == 1
    assert verdicts == {"Paddle": "FAILED"}
    assert re.search(explanation, finished.stdout)
    assert re.search(r"paddlepaddle +3\.3\.1", finished.stdout)
    assert "Traceback" not in finished.stderr


def verdicts_with(fault, *names):
    from paddle_trainer.commands.doctor import measuring, training

    if fault:
        fault(pytest.MonkeyPatch())
    checks = {str(name): check for name, check in (measuring.CHECKS | training.CHECKS).items()}
    return {name: checks[name]().verdict for name in names}


def test_a_healthy_device_passes(on_device):
    expected = {
        "live tensors": "exact",
        "tensor peak": "exact",
        "peak reset": "exact",
        "reserved memory": "exact",
        "phase times": "sampled",
        "device limit": "ok",
        **dict.fromkeys(TRAINING, "ok"),
    }
    assert on_device(verdicts_with, None, *expected) == expected


def count_double(patch):
    from paddle_trainer.compat.device import Device

    true = Device.allocated

    def allocated(device):
        counter = true(device)
        return dataclasses.replace(counter, current=lambda: 2 * counter.current(), peak=lambda: 2 * counter.peak())

    patch.setattr(Device, "allocated", allocated)


def forget_process_peaks(patch):
    from paddle_trainer.host.resident import KernelResident, resident_bytes

    patch.setattr(KernelResident, "works", lambda _: True)
    patch.setattr(KernelResident, "take", lambda _: (resident_bytes(),) * 2)


def blame_the_next_phase(patch):
    from paddle_trainer.capture.timers import HostTimer

    true = HostTimer.mark
    patch.setattr(HostTimer, "mark", lambda timer, slot: true(timer, slot + 1))


def understate_capacity(patch):
    from paddle_trainer.compat.device import Device

    patch.setattr(Device, "capacity", lambda _: 1 << 20)


def forecast_too_little(patch):
    from paddle_trainer.planning.plan import MemoryPlan

    true = MemoryPlan.peak
    patch.setattr(MemoryPlan, "peak", lambda plan: 0.95 * true(plan))


def ignore_the_settings(patch):
    true = stack.TrainingArguments

    def without(*args, loss_chunk_size=None, micro_batch_size=None, **kwargs):
        return true(*args, **kwargs)

    patch.setattr(stack.ours(), "TrainingArguments", without)


def accumulate_instead(patch):
    """As people do by hand, which weighs all parts alike."""
    true = stack.TrainingArguments

    def accumulating(*args, micro_batch_size=None, auto_micro_batch=False, **kwargs):
        halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        return true(*args, **kwargs | (halves if micro_batch_size or auto_micro_batch else {}))

    patch.setattr(stack.ours(), "TrainingArguments", accumulating)


@pytest.mark.parametrize(
    ("fault", "names"),
    [
        (count_double, ["live tensors", "tensor peak"]),
        (forget_process_peaks, ["process peak"]),
        (blame_the_next_phase, ["phase times"]),
        (understate_capacity, ["device limit"]),
        (forecast_too_little, ["forecast"]),
        pytest.param(ignore_the_settings, ["chunked loss", "micro-batches"], marks=stack.needs_peak_reset),
        pytest.param(accumulate_instead, ["micro-batches", "OOM recovery"], marks=stack.needs_paddlenlp),
    ],
)
def test_a_wrong_figure_is_called_wrong(isolated, fault, names):
    assert isolated(verdicts_with, fault, *names) == dict.fromkeys(names, "WRONG")
