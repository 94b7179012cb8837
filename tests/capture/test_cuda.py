"""The thin CUDA layer, on fakes whose signatures come from the installed Paddle and nvidia-ml-py."""

import os
from types import SimpleNamespace
from unittest import mock

import paddle
import pytest

from paddle_trainer.capture import card, meter, timers
from paddle_trainer.compat.device import Counter, Device, current_device
from paddle_trainer.units import GIB, MIB
from tests.support import stack
from tests.support.training import keep_logs, make_trainer, step_logs, tensor_of

CARD = 3


def pretend_cuda(cards=4):
    """Card 3 is current. Its counters are the real ones of the plug-in device, and any other card is an error."""
    core, cuda = paddle.base.core, paddle.device.cuda

    def on_card(function):
        def checked(stat, device):
            assert device == CARD, f"{function.__name__} was asked about card {device}"
            return function(stat, 0)

        return checked

    def properties(device):
        assert device == CARD
        return SimpleNamespace(name="Fake card", total_memory=2 * GIB)

    for name in (f"device_memory_stat_{call}_value" for call in ("current", "peak", "reset_peak")):
        setattr(core.libpaddle, name, on_card(getattr(core.libpaddle, name)))
    cuda.extract_cuda_device_id = lambda device, op_name: CARD if device is None else device
    cuda.get_device_properties = mock.create_autospec(cuda.get_device_properties, side_effect=properties)
    cuda.device_count = mock.create_autospec(cuda.device_count, return_value=cards)
    cuda.empty_cache = mock.create_autospec(cuda.empty_cache)
    paddle.device.synchronize = mock.create_autospec(paddle.device.synchronize)
    paddle.get_device = lambda: f"gpu:{CARD}"


def monitor_on_cuda():
    from paddle_trainer import GPUMemoryMonitor

    pretend_cuda()
    with GPUMemoryMonitor() as monitor:
        tensor_of(64)
        monitor.reset_peak_stats()
        tensor_of(8)
    return monitor.get_peak_stats()


def test_the_cuda_calls_are_asked_about_the_current_card(on_device):
    stats = on_device(monitor_on_cuda)

    assert (stats.device, stats.name, stats.capacity, stats.exact) == ("gpu:3", "Fake card", 2 * GIB, True)
    assert stats.allocated == pytest.approx(8 * MIB, abs=1024)
    assert stats.reserved >= stats.allocated


def train_on_cuda(output_dir):
    logs = []
    trainer = make_trainer(output_dir, callbacks=[keep_logs(logs)])
    tensor_of(64)
    pretend_cuda()
    stack.upstream("trainer.trainer").is_paddle_cuda_available = lambda: True
    trainer.train()
    return step_logs(logs)[-1]


@stack.needs_paddlenlp
def test_upstreams_cuda_log_keys_keep_their_lifetime_values(on_device, tmp_path):
    logs = on_device(train_on_cuda, tmp_path)

    assert logs["gpu_max_memory_allocated"] == 64
    assert logs["gpu_max_memory_reserved"] >= 64


def limits_on_an_xpu():
    from paddle_trainer.capture.recorder import get_recorder

    core, xpu = paddle.base.core, paddle.device.xpu
    kept = tensor_of(64)  # noqa: F841
    ours = core.device_memory_stat_current_value("Reserved", 0)
    core.is_compiled_with_xpu = lambda: True
    xpu.extract_xpu_device_id = lambda device, op_name: device
    core.get_xpu_device_total_memory = {0: 32 * GIB}.__getitem__
    core.get_xpu_device_used_memory = {0: ours + GIB}.__getitem__
    recorder = get_recorder()
    recorder.device = Device("xpu")
    return recorder.limits()[0]


def test_an_xpu_has_a_capacity_of_which_others_may_hold_a_part(on_device):
    limit = on_device(limits_on_an_xpu)
    assert (limit.kind, limit.bytes) == ("device", 32 * GIB)
    assert limit.taken == pytest.approx(GIB, abs=MIB)


def test_an_xpu_that_does_not_answer_has_no_capacity(isolated):
    assert isolated(Device("xpu").capacity) is None


def device_without_a_card():
    paddle.get_device = lambda: "gpu:0"
    paddle.device.cuda.device_count = mock.create_autospec(paddle.device.cuda.device_count, return_value=0)
    return current_device()


def test_a_gpu_build_without_a_card_falls_back_to_the_cpu(isolated):
    assert isolated(device_without_a_card) == Device("cpu")


def test_cuda_calls_that_raise_are_unavailable_not_zero(isolated):
    assert isolated(meter.open_gauges, Device("gpu")) == (None, None)


@pytest.mark.parametrize(("answer", "works"), [(2.1, True), (0, False)])
def test_events_are_used_only_if_they_tell_the_time(answer, works):
    event = mock.create_autospec(paddle.device.Event)
    event.return_value.elapsed_time.return_value = answer
    with mock.patch.object(paddle.device, "Event", event):
        assert isinstance(timers.open_timer(Device("gpu")), timers.EventTimer) == works


@pytest.fixture
def nvml(monkeypatch):
    """Three cards. Card n uses n + 1 GiB, of which we hold half a GiB and another process n GiB."""
    real = pytest.importorskip("pynvml")

    def processes(handle):
        held = {os.getpid(): GIB // 2, 1: handle * GIB}
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in held.items()]

    def no_mig(handle):
        raise real.NVMLError(real.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlDeviceGetMigMode": no_mig,
        "nvmlDeviceGetHandleByUUID": lambda uuid: 2,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{'abc'[handle] * 8}",
        "nvmlDeviceGetName": lambda handle: "Fake card",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=8 * GIB, used=(handle + 1) * GIB),
        "nvmlDeviceGetComputeRunningProcesses": processes,
        "nvmlDeviceGetGraphicsRunningProcesses": lambda handle: [],
    }
    calls = {name: mock.create_autospec(getattr(real, name), side_effect=answer) for name, answer in answers.items()}
    fake = SimpleNamespace(NVMLError=real.NVMLError, **calls)
    monkeypatch.setattr(card, "_nvml", lambda: fake)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fake


@pytest.mark.parametrize(
    ("visible", "index", "physical"),
    [
        (None, 1, 1),
        ("2,0", 0, 2),
        ("2, 0", 1, 0),
        ("GPU-cc,GPU-bbbbbbbb", 1, 1),
        ("1", 1, None),
        ("", 0, None),
        ("7", 0, None),
    ],
)
def test_the_card_is_found_through_cuda_visible_devices(nvml, monkeypatch, visible, index, physical):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    expected = None if physical is None else card.CardUse(8 * GIB, (physical + 1) * GIB, GIB // 2, physical * GIB)
    assert card.read_card(Device("gpu", index)) == expected


def test_unlike_cards_are_matched_only_in_bus_order(nvml, monkeypatch):
    nvml.nvmlDeviceGetName.side_effect = str
    assert card.read_card(Device("gpu", 1)) is None
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert card.read_card(Device("gpu", 1)).used == 2 * GIB


def test_other_processes_are_unknown_where_the_driver_does_not_list_ours(nvml):
    nvml.nvmlDeviceGetComputeRunningProcesses.side_effect = lambda handle: [SimpleNamespace(pid=1, usedGpuMemory=GIB)]
    assert card.read_card(Device("gpu")) == card.CardUse(8 * GIB, GIB, None, None)


def test_under_windowss_wddm_only_the_whole_card_is_known(nvml):
    ours = SimpleNamespace(pid=os.getpid(), usedGpuMemory=None)
    nvml.nvmlDeviceGetComputeRunningProcesses.side_effect = lambda handle: [ours]
    assert card.read_card(Device("gpu")) == card.CardUse(8 * GIB, GIB, None, None)


def test_a_sliced_card_is_read_only_through_the_name_of_a_slice(nvml, monkeypatch):
    nvml.nvmlDeviceGetMigMode.side_effect = lambda handle: [1, 1]
    assert card.read_card(Device("gpu")) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cccc")
    assert card.read_card(Device("gpu")).used == 3 * GIB


def room_on_a_shared_card():
    """Of 2 GiB + 100 MiB, the driver keeps 100, our context takes 300 and another process 200."""
    from paddle_trainer.capture import recorder
    from paddle_trainer.planning import margin

    pretend_cuda()
    kept = tensor_of(64)  # noqa: F841
    recorder.get_recorder().release_cache()
    ours = 300 * MIB + recorder.get_recorder().reserved_bytes()
    use = card.CardUse(2 * GIB + 100 * MIB, 100 * MIB + ours + 200 * MIB, ours, 200 * MIB)
    margin.read_card = recorder.read_card = lambda device: use
    room = margin.measure_room()
    return room.overhead, room.available


def test_the_drivers_own_memory_is_not_taken_for_our_context(on_device):
    assert on_device(room_on_a_shared_card) == (300 * MIB, 2 * GIB - 200 * MIB)


def test_an_older_pynvml_that_answers_in_bytes_costs_only_the_cards_figures(nvml, monkeypatch):
    nvml.nvmlDeviceGetUUID.side_effect = lambda handle: b"GPU-aaaaaaaa"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa")
    assert card.read_card(Device("gpu")) is None


@pytest.mark.parametrize(("resets", "fall", "retries"), [(True, MIB, 1), (False, MIB, 0), (False, GIB // 2, 1)])
def test_what_paddle_2_forgets_of_an_ended_thread_is_no_retry(resets, fall, retries):
    counter = Counter(current=iter([GIB, GIB - fall]).__next__, peak=lambda: GIB, reset_peak=lambda: None)
    gauge = meter.ReservedGauge(counter, resets=resets, earlier_peak=GIB)
    gauge.falls_are_retries = True
    gauge.take()
    gauge.take()
    assert gauge.retries == retries


@pytest.mark.parametrize(
    ("error", "visible", "used"),
    [
        ("NO_PERMISSION", "0", 1),
        ("NO_PERMISSION", "1", 3),
        ("GPU_IS_LOST", "0", 1),
        ("GPU_IS_LOST", "GPU-cc", 3),
        ("GPU_IS_LOST", "1", None),
    ],
)
def test_a_card_that_does_not_open_hides_no_other(nvml, monkeypatch, error, visible, used):
    def open_card(index):
        if index == 1:
            raise nvml.NVMLError(getattr(pytest.importorskip("pynvml"), f"NVML_ERROR_{error}"))
        return index

    nvml.nvmlDeviceGetHandleByIndex.side_effect = open_card
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    use = card.read_card(Device("gpu"))
    assert (use and use.used) == (used and used * GIB)


def test_the_utilisation_is_that_of_our_card_where_the_driver_tells_it(nvml):
    assert card.Utilisation(Device("gpu", 2)).read() is None
    nvml.nvmlDeviceGetUtilizationRates = lambda handle: SimpleNamespace(gpu=40 + handle)
    assert card.Utilisation(Device("gpu", 2)).read() == 42
