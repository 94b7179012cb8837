"""The checks of memory and time. Each does something of a known size, and compares what is recorded with it."""

import mmap
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import paddle_trainer.capture  # noqa: F401 - first, so that a broken Paddle is explained

# isort: split

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.capture.timers import SLOTS, open_timer
from paddle_trainer.commands.doctor.results import OK, WRONG, CheckResult, judged
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.trace.records import EXACT, SAMPLED, UNAVAILABLE, Phases
from paddle_trainer.units import GIB, MIB, MILLISECOND, SECOND

_TENSOR_BYTES = 32 * MIB
_TENSOR_TOLERANCE = 0.01
_SPIKE_BYTES = 256 * MIB
_SPIKE_TOLERANCE = 0.05  # The kernel counts resident pages in batches, one for each core.
_PHASE = 50 * MILLISECOND
_TIMING_TOLERANCE = 0.1
_TIMING_TRIES = 3  # The system may pause us between two readings of the clock.


class _TimedPhases(NamedTuple):
    measured: Phases  # by the trainer's timer
    busy: int  # nanoseconds, by a clock that waits for the device
    idle: int


def use_device(name: str) -> str:
    """Select the device, if one is named, and describe the one that Paddle computes on."""
    if name:
        paddle.set_device(name)
    device = get_recorder().device
    facts = [tr("computes on {device}", device=str(device))]
    if device.name():
        facts = [tr("computes on {device} ({name})", device=str(device), name=device.name())]
    if device.is_cuda:
        facts.append(tr("CUDA {cuda}, cuDNN {cudnn}", cuda=paddle.version.cuda(), cudnn=paddle.version.cudnn()))
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() == 0:
        facts.append(tr("because this build finds no GPU"))
    return joined(facts, "commas")


def check_live_tensors() -> CheckResult:
    recorder = get_recorder()
    if recorder.tensors is None:
        return _no_counter()
    span = recorder.open()
    tensor = _tensor(_TENSOR_BYTES)
    level = span.close().tensors
    del tensor
    assert level
    return _judge(EXACT, level.end - level.start, _TENSOR_BYTES, _TENSOR_TOLERANCE)


def check_tensor_peak() -> CheckResult:
    """Check a peak that is higher than all before it, and so is exact even where peaks cannot be reset."""
    size = 2 * _TENSOR_BYTES
    rise = _peak_of_passing_tensor(size)
    if rise is None:
        return _no_counter()
    return _judge(EXACT, rise, size, _TENSOR_TOLERANCE)


def check_peak_reset() -> CheckResult:
    size = _TENSOR_BYTES // 2
    _peak_of_passing_tensor(_TENSOR_BYTES)
    rise = _peak_of_passing_tensor(size)
    if rise is None:
        return _no_counter()
    if get_recorder().tensor_quality == SAMPLED and rise <= size:
        return CheckResult(SAMPLED, tr("no reset: a peak below an earlier one is a lower bound"))
    return _judge(EXACT, rise, size, _TENSOR_TOLERANCE)


def check_reserved() -> CheckResult:
    recorder = get_recorder()
    if recorder.device.is_cpu:
        return CheckResult(UNAVAILABLE, tr("a CPU keeps no cache of memory"))
    if recorder.reserved is None:
        return _no_counter()
    span = recorder.open()
    _tensor(_TENSOR_BYTES)
    level = span.close().reserved
    assert level
    detail = tr("{reserved:bytes} reserved for {size:bytes}", reserved=level.peak, size=_TENSOR_BYTES)
    return judged(level.peak >= _TENSOR_BYTES, detail, recorder.reserved_quality)


def check_process_peak() -> CheckResult:
    recorder = get_recorder()
    tightest = host_limits()[0]
    size = min(_SPIKE_BYTES, (tightest.bytes - tightest.taken - resident_bytes()) // 2)
    span = recorder.open(process=True)
    with mmap.mmap(-1, size) as spike:
        for page in range(0, size, mmap.PAGESIZE):
            spike[page] = 1
        if recorder.process.quality == SAMPLED:
            time.sleep(2 * _PHASE / SECOND)  # A sampler promises only to see what lasts.
    level = span.close().process
    if level is None:
        return CheckResult(UNAVAILABLE, tr("this system does not give a process's memory"))
    return _judge(recorder.process.quality, level.peak - level.start, size, _SPIKE_TOLERANCE)


def check_phase_times() -> CheckResult:
    device = get_recorder().device
    work = _lasting_work(device)
    for _ in range(_TIMING_TRIES):
        measured, busy, idle = _time_two_phases(device, work)
        is_right = max(abs(measured.forward - busy), abs(measured.backward - idle)) < _TIMING_TOLERANCE * _PHASE
        if is_right:
            break
    detail = tr("{measured:duration} for {busy:duration} of work", measured=measured.forward, busy=busy)
    return judged(is_right, detail, open_timer(device).quality)


def check_host_limit() -> CheckResult:
    limit, used = host_limits()[0], resident_bytes()
    room = limit.bytes - limit.taken - used
    detail = tr("{limit:bytes} ({kind}), {room:bytes} left", limit=limit.bytes, kind=limit.kind, room=room)
    return judged(0 <= room <= limit.bytes, detail)


def check_device_limit() -> CheckResult:
    """Check that a request above the limit fails, in a way that we recognise. It fails at once, taking nothing."""
    device = get_recorder().device
    capacity = device.capacity()
    if capacity is None and device.is_cpu:
        return CheckResult(UNAVAILABLE, tr("on a CPU the host's limit applies"))
    if capacity is None:
        return CheckResult(UNAVAILABLE, tr("the device does not tell"))
    try:
        paddle.empty([(capacity + min(capacity // 20, GIB)) // 4], dtype="float32")
    except Exception as error:
        if is_out_of_memory(error):
            return CheckResult(OK, tr("{capacity:bytes}, and more is refused", capacity=capacity))
        raise
    if sys.platform == "win32":
        return CheckResult(
            UNAVAILABLE, tr("{capacity:bytes}, beyond which the driver uses host memory", capacity=capacity)
        )
    return CheckResult(WRONG, tr("{capacity:bytes}, but more was granted", capacity=capacity))


def _no_counter() -> CheckResult:
    return CheckResult(UNAVAILABLE, tr("Paddle does not count this device's memory"))


def _tensor(size: int) -> paddle.Tensor:
    return paddle.zeros([size // 4], dtype="float32")


def _peak_of_passing_tensor(size: int) -> int | None:
    span = get_recorder().open()
    _tensor(size)
    level = span.close().tensors
    if level is None:
        return None
    return level.peak - level.start


def _judge(quality: str, measured: int, truth: int, tolerance: float) -> CheckResult:
    detail = tr("{measured:bytes} measured for {truth:bytes}", measured=measured, truth=truth)
    return judged(abs(measured - truth) <= tolerance * truth, detail, quality)


def _lasting_work(device: Device) -> Callable[[], None]:
    """Make a function whose matrix products keep this device busy for about one phase, however fast it is."""
    matrix = paddle.ones([512 if device.is_cpu else 1024] * 2)
    repeats = 1

    def work() -> None:
        for _ in range(repeats):
            paddle.matmul(matrix, matrix)

    work()  # The first product loads a library.
    while True:
        device.synchronize()
        started = time.perf_counter_ns()
        work()
        device.synchronize()
        if time.perf_counter_ns() - started >= _PHASE:
            return work
        repeats *= 2


def _time_two_phases(device: Device, work: Callable[[], None]) -> _TimedPhases:
    """Time a forward phase that is busy and a backward phase that is idle."""
    timer = open_timer(device)
    started = time.perf_counter_ns()
    timer.mark(SLOTS["forward"])
    work()
    timer.mark(SLOTS["backward"])
    device.synchronize()
    worked = time.perf_counter_ns()
    time.sleep(_PHASE / SECOND)
    timer.mark(SLOTS["other"])
    device.synchronize()
    ended = time.perf_counter_ns()
    phases = timer.end_step(1).phases or timer.late_timings()[0].times
    return _TimedPhases(phases, busy=worked - started, idle=ended - worked)


CHECKS = {
    Phrase("live tensors"): check_live_tensors,
    Phrase("tensor peak"): check_tensor_peak,
    Phrase("peak reset"): check_peak_reset,
    Phrase("reserved memory"): check_reserved,
    Phrase("process peak"): check_process_peak,
    Phrase("phase times"): check_phase_times,
    Phrase("host limit"): check_host_limit,
    Phrase("device limit"): check_device_limit,
}
