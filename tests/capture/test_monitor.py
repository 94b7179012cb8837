import paddle
import psutil
import pytest

from paddle_trainer import GPUMemoryMonitor
from paddle_trainer.units import GIB, MIB
from tests.support import device, stack
from tests.support.device import set_device_capacity
from tests.support.training import callback, keep_logs, make_trainer, plant, step_logs, tensor_of

RETRY_WARNING = "released its cache and retried at least 1 time (a lower bound"


def watch_a_spike():
    with GPUMemoryMonitor() as monitor:
        kept = tensor_of(4)
        tensor_of(16)
        now, peak = monitor.get_current_stats(), monitor.get_peak_stats()
        monitor.reset_peak_stats()
    del kept
    return now, peak, monitor.get_peak_stats(), monitor.get_peak_stats_str()


@stack.needs_peak_reset
def test_on_a_cpu_it_reports_host_tensors_against_the_hosts_limit(isolated):
    now, peak, after_reset, text = isolated(watch_a_spike)

    assert (now.allocated, peak.allocated, after_reset.allocated) == (4 * MIB, 20 * MIB, 4 * MIB)
    assert 0 < peak.capacity <= psutil.virtual_memory().total
    assert (peak.reserved, peak.retries_at_least, peak.card_used) == (None, None, None)
    assert "allocated 4.0 MiB" in text


@device.needs_plugin
def test_on_a_device_it_reports_reserved_bytes_and_shares_of_capacity(on_device):
    now, peak, _, _ = on_device(watch_a_spike)

    assert (peak.device, peak.capacity, peak.retries_at_least) == ("testdev:0", GIB, 0)
    assert peak.allocated_percent == pytest.approx(100 * 20 / 1024, rel=0.001)
    assert now.allocated == pytest.approx(4 * MIB, rel=0.001)
    assert now.reserved == peak.reserved >= peak.allocated


def force_a_retry():
    """Leave 60 MiB cached in two blocks, then ask for 50 MiB in one, of 100."""
    set_device_capacity(100 * MIB)
    blocks = [tensor_of(30), tensor_of(30)]
    del blocks
    tensor_of(50)


def empty_the_cache():
    tensor_of(30)
    paddle.device.empty_cache()


def monitor_retries(action):
    with GPUMemoryMonitor() as monitor:
        action()
    return monitor.get_peak_stats().retries_at_least


def train_with(output_dir, action):
    once = iter([action])
    plant(output_dir, "forward", lambda: [action() for action in once]).train()


@pytest.mark.parametrize(("action", "retries"), [(force_a_retry, 1), (empty_the_cache, 0)])
def test_a_retry_raises_the_warning_and_a_calm_run_does_not(on_device, tmp_path, capsys, action, retries):
    assert on_device(monitor_retries, action) == retries
    assert capsys.readouterr().err.count(RETRY_WARNING) == retries
    on_device(train_with, tmp_path, action)
    assert capsys.readouterr().err.count(RETRY_WARNING) == retries


def run_out_twice():
    with pytest.raises(MemoryError), GPUMemoryMonitor() as monitor:  # noqa: PT012
        with pytest.raises(MemoryError) as caught:
            tensor_of(2048)
        assert monitor.record_error(caught.value) and monitor.record_error(caught.value)
        assert not monitor.record_error(ValueError("something else"))
        tensor_of(2048)
    return monitor.get_peak_stats()


def test_each_out_of_memory_error_is_counted_once(on_device):
    assert on_device(run_out_twice).out_of_memory_errors == 2


def call_in_the_wrong_order():
    monitor = GPUMemoryMonitor()
    for name in ("stop_monitoring", "get_current_stats", "get_peak_stats", "get_peak_stats_str", "reset_peak_stats"):
        with pytest.raises(RuntimeError, match=r"call start_monitoring\(\) first"):
            getattr(monitor, name)()
    monitor.start_monitoring()
    monitor.start_monitoring()


def test_calls_in_the_wrong_order_get_a_clear_error(isolated):
    with pytest.raises(RuntimeError, match="already running"):
        isolated(call_in_the_wrong_order)


def monitor_inside_training(output_dir):
    monitor, logs, peaks = GPUMemoryMonitor(), [], []
    sizes = iter([40, 10, 20, 5])

    def read_and_reset(state, **_):
        peaks.append(monitor.get_peak_stats().allocated)
        monitor.reset_peak_stats()

    watching = callback(on_train_begin=lambda *_, **__: monitor.start_monitoring(), on_optimizer_begin=read_and_reset)
    trainer = plant(output_dir, "forward", lambda: tensor_of(next(sizes)), callbacks=[watching, keep_logs(logs)])
    metrics = trainer.train().metrics
    return peaks, [entry["forward_peak_mib"] for entry in step_logs(logs)], metrics["train_mem_tensor_peak"]


@stack.needs_peak_reset
def test_a_monitor_inside_a_traced_trainer_leaves_both_right(isolated, tmp_path):
    monitored, logged, training_peak = isolated(monitor_inside_training, tmp_path)

    assert [peak // MIB for peak in monitored] == logged == [40, 10, 20, 5]
    assert training_peak // MIB == 40


def monitor_around_untraced_training(output_dir):
    logs = []
    with GPUMemoryMonitor() as monitor:
        tensor_of(64)
        monitor.reset_peak_stats()
        make_trainer(output_dir, callbacks=[keep_logs(logs)], skip_memory_metrics=True).train()
    return step_logs(logs)[-1]["max_memory_allocated"]


def test_a_monitor_does_not_spoil_the_maxima_that_an_untraced_trainer_logs(on_device, tmp_path):
    assert on_device(monitor_around_untraced_training, tmp_path) == pytest.approx(64 / 1024, rel=0.001)
