"""A script that reads or resets Paddle's peaks itself sees the same with tracing as without."""

import importlib

import paddle
import pytest

from paddle_trainer.trace.records import Step
from paddle_trainer.units import KIB, MIB
from tests.support.training import callback, plant, records, tensor_of

SPIKES = [48, 8, 24, 4]  # MiB, in each step's forward


def spelled(module):
    """The CUDA calls cannot name a plug-in device."""
    if module == "paddle.device.cuda":
        paddle.device.cuda.extract_cuda_device_id = lambda device, op_name: 0
    return importlib.import_module(module)


def read_peaks(output_dir, module, resets, traced):
    seen, sizes = [], iter(SPIKES)

    def spike_and_maybe_reset():
        tensor_of(next(sizes))
        if resets == "in forward":
            spelled(module).reset_max_memory_allocated()

    def read(state, **_):
        api = spelled(module)
        seen.append((api.max_memory_allocated(), api.max_memory_reserved()))
        if resets == "after each step":
            paddle.device.empty_cache()
            api.reset_max_memory_allocated()
            api.reset_max_memory_reserved()
        elif resets == "all at once":
            paddle.device.reset_peak_memory_stats()

    tensor_of(32)
    reader = callback(on_train_begin=read, on_step_end=read)
    trainer = plant(output_dir, "forward", spike_and_maybe_reset, callbacks=[reader], skip_memory_metrics=not traced)
    metrics = trainer.train().metrics
    read(None)
    return seen, metrics


@pytest.mark.parametrize(
    ("module", "resets", "expected"),
    [
        ("paddle.device", None, [32, 48, 48, 48, 48, 48]),
        ("paddle.device.cuda", "after each step", [32, *SPIKES, 0]),
        ("paddle.cuda", "all at once", [32, *SPIKES, 0]),
        ("paddle.device.custom_device", "in forward", [32, 0, 0, 0, 0, 0]),
    ],
)
def test_a_script_reads_its_own_peaks_and_its_resets_leave_ours(on_device, tmp_path, module, resets, expected):
    plain, _ = on_device(read_peaks, tmp_path, module, resets, traced=False)
    traced, metrics = on_device(read_peaks, tmp_path, module, resets, traced=True)

    assert [allocated // MIB for allocated, _ in traced] == expected
    for ours, truth in zip(traced, plain, strict=True):
        assert ours == pytest.approx(truth, abs=4 * KIB)
    assert [step.peaks.forward // MIB for step in records(tmp_path, Step)] == SPIKES
    assert metrics["train_mem_tensor_peak"] // MIB == 48
