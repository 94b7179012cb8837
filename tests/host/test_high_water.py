"""The process's own peak stays true, although tracing resets the kernel's mark."""

import resource
from pathlib import Path

import pytest

from paddle_trainer.units import KIB, MIB


def kernels_mark():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * KIB


def spike_and_then_measure(stages):
    unwrapped = resource.getrusage
    from paddle_trainer import TrainerMemoryTracker
    from paddle_trainer.host import high_water

    high_water._REST_PER_SECOND_OF_WORK = 0
    len(b"x" * (300 * MIB))
    before = kernels_mark()
    for _ in range(stages):
        with TrainerMemoryTracker(stage="eval") as tracker:
            inside = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
    return before, inside, kernels_mark(), unwrapped(resource.RUSAGE_SELF).ru_maxrss * KIB, tracker.metrics


def test_the_mark_is_put_back_after_each_stage_and_the_stages_peak_is_its_own(isolated):
    before, *figures, metrics = isolated(spike_and_then_measure, 30)
    assert figures == pytest.approx([before] * 3, abs=4 * MIB)
    assert metrics["eval_cpu_peak_exact"] and metrics["eval_mem_cpu_peak"] < before - 250 * MIB
