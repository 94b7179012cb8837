"""`TrainerMemoryTracker` used alone."""

import mmap
import resource
import time

import psutil
import pytest

from paddle_trainer import TrainerMemoryTracker
from paddle_trainer.host import resident
from paddle_trainer.units import MIB
from tests.support import stack
from tests.support.threads import count_our_threads
from tests.support.training import tensor_of


def spike_holding_the_gil(mebibytes=256):
    """Repeating bytes is one C call, so no Python thread can look while it lasts."""
    return len(b"x" * (mebibytes * MIB))


def catch_spikes():
    tracker, seen = TrainerMemoryTracker(), []
    # So that no later spike is the highest of the process's life.
    highest = psutil.Process().memory_info().rss + spike_holding_the_gil(400)
    for _ in range(20):
        with tracker:
            spike_holding_the_gil()
        seen.append(tracker.metrics["train_mem_cpu_peaked_delta"])
    return seen, highest, tracker.metrics


def test_a_spike_made_while_the_gil_is_held_is_caught_every_time(isolated):
    seen, highest, metrics = isolated(catch_spikes)

    assert metrics["train_cpu_peak_exact"] == 1
    assert seen == pytest.approx([256 * MIB] * 20, rel=0.02)
    assert metrics["cpu_mem_lifetime_peak"] == pytest.approx(highest, abs=3 * MIB)
    assert metrics["train_mem_cpu_peak"] < highest - 100 * MIB


def hold_a_block(*, sandboxed):
    if sandboxed:  # as under gVisor: the write succeeds and resets nothing
        resident.KernelResident._reset = lambda _: None
    spike_holding_the_gil(300)
    lifetime_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with TrainerMemoryTracker(reset_rss_peak=sandboxed) as tracker:
        threads = count_our_threads()
        with mmap.mmap(-1, 100 * MIB) as block:
            block[:: mmap.PAGESIZE] = b"x" * (100 * MIB // mmap.PAGESIZE)
            time.sleep(0.5)
    assert (threads, count_our_threads()) == (1, 0)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss == lifetime_peak
    return tracker.metrics


@pytest.mark.parametrize("sandboxed", [True, False], ids=["self-test fails", "reset turned off"])
def test_the_sampler_takes_over_says_so_and_leaves_the_kernels_peak_alone(isolated, sandboxed):
    metrics = isolated(hold_a_block, sandboxed=sandboxed)

    assert metrics["train_cpu_peak_exact"] == 0
    assert metrics["train_mem_cpu_peaked_delta"] == pytest.approx(100 * MIB, rel=0.05)


class UsedAsUpstreamDoes:
    def __init__(self):
        self.tracker = TrainerMemoryTracker(False)
        self.tracker.start()
        self.weights = tensor_of(8)
        self.tracker.stop_and_update_metrics()

    def train(self, fail=False):
        metrics = {}
        self.tracker.start()
        tensor_of(64 if fail else 32)
        if fail:
            raise KeyError
        self.tracker.stop_and_update_metrics(metrics)
        return metrics

    def evaluate(self):
        metrics = {}
        self.tracker.start()
        tensor_of(2)
        self.tracker.stop_and_update_metrics(metrics)
        return metrics


def use_as_upstream_does():
    user = UsedAsUpstreamDoes()
    results = [user.train(), user.evaluate()]
    with pytest.raises(KeyError):
        user.train(fail=True)
    return [*results, user.train()]


@stack.needs_peak_reset
def test_the_stage_comes_from_the_caller_and_init_is_reported_once(isolated):
    train, evaluate, after_failure = isolated(use_as_upstream_does)

    assert (train["init_mem_tensor_peak"], train["train_mem_tensor_peak"]) == (8 * MIB, 40 * MIB)
    assert train["init_mem_cpu_alloc_delta"] == pytest.approx(8 * MIB, rel=0.05)
    assert train["before_init_mem_cpu"] > 100 * MIB
    assert evaluate["eval_mem_tensor_peak"] == 10 * MIB
    assert not any("init" in key or "gpu" in key or "reserved" in key for key in evaluate)
    assert after_failure["train_mem_tensor_peak"] == 40 * MIB


def test_device_deltas_mean_what_upstreams_do(on_device):
    train, evaluate, _ = on_device(use_as_upstream_does)

    in_mib = {key: round(value / MIB) for key, value in (train | evaluate).items() if "gpu" in key or "reserved" in key}
    assert in_mib == {
        "before_init_mem_gpu": 0,
        "init_mem_gpu_alloc_delta": 8,
        "init_mem_gpu_peaked_delta": 0,
        "init_mem_reserved_peak": 8,
        "train_mem_gpu_alloc_delta": 0,
        "train_mem_gpu_peaked_delta": 32,
        "train_mem_reserved_peak": 40,
        "eval_mem_gpu_alloc_delta": 0,
        "eval_mem_gpu_peaked_delta": 2,
        "eval_mem_reserved_peak": 10,
        "gpu_mem_max_memory_allocated": 40,
        "gpu_mem_max_memory_reserved": 40,
    }


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="only Paddle 2 lacks the reset")
def test_without_a_reset_each_peak_says_whether_it_is_exact(isolated):
    train, evaluate, _ = isolated(use_as_upstream_does)

    assert (train["train_mem_tensor_peak"], train["train_tensor_peak_exact"]) == (40 * MIB, 1)
    assert (evaluate["eval_mem_tensor_peak"], evaluate["eval_tensor_peak_exact"]) == (8 * MIB, 0)


def misuse():
    tracker, metrics = TrainerMemoryTracker(), {}
    with pytest.raises(ValueError, match=r"misuse\(\), which names no stage"):
        tracker.start()
    with pytest.raises(RuntimeError, match=r"call start\(\) first"):
        tracker.stop_and_update_metrics(metrics)
    tracker.start("warmup")
    tracker.stop_and_update_metrics(metrics)
    with TrainerMemoryTracker(skip_memory_metrics=True) as off:
        pass
    return metrics, off.metrics


def test_a_stage_can_be_named_and_misuse_gets_a_clear_error(isolated):
    named, off = isolated(misuse)
    assert named["warmup_mem_cpu_peak"] > 0
    assert off == {}
