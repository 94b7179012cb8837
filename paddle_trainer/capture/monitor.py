"""`GPUMemoryMonitor`: the recorder's figures for any training loop."""

from dataclasses import dataclass
from types import TracebackType

from paddle_trainer.capture.card import read_card
from paddle_trainer.capture.recorder import CounterSpan, Recorder, get_recorder
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.host.limits import host_limits
from paddle_trainer.language import joined, tr, tr_plural
from paddle_trainer.log import logger
from paddle_trainer.units import format_bytes


def warn_of_retries(device: object, retries: int) -> None:
    logger.warning(
        tr_plural(
            "The allocator on {device} ran short, released its cache and retried at least 1 time (a lower bound: "
            "Paddle has no counter for this). Retries slow training; smaller batches or steadier shapes avoid them.",
            "The allocator on {device} ran short, released its cache and retried at least {count} times (a lower "
            "bound: Paddle has no counter for this). Retries slow training; smaller batches or steadier shapes avoid "
            "them.",
            count=retries,
            device=device,
        )
    )


@dataclass(frozen=True)
class MemoryStats:
    """Sizes are bytes, and a figure that cannot be measured is None. On a CPU, `capacity` is the host's limit."""

    device: str
    name: str | None
    capacity: int | None
    allocated: int | None
    reserved: int | None
    exact: bool  # if not, the peaks are lower bounds
    retries_at_least: int | None
    out_of_memory_errors: int
    card_used: int | None  # by all processes; like the next, always a reading of now
    other_processes: int | None

    @property
    def allocated_percent(self) -> float | None:
        return self._percent(self.allocated)

    @property
    def reserved_percent(self) -> float | None:
        return self._percent(self.reserved)

    def _percent(self, size: int | None) -> float | None:
        return 100 * size / self.capacity if size is not None and self.capacity else None

    def __str__(self) -> str:
        facts = [
            self._size(label, size)
            for label, size in (
                (tr("allocated"), self.allocated),
                (tr("reserved"), self.reserved),
                (tr("whole GPU"), self.card_used),
                (tr("other processes"), self.other_processes),
            )
            if size is not None
        ]
        if not self.exact:
            facts.append(tr("peaks are lower bounds"))
        if self.retries_at_least:
            facts.append(tr("allocator retries: at least {count}", count=self.retries_at_least))
        if self.out_of_memory_errors:
            facts.append(tr("out-of-memory errors: {count}", count=self.out_of_memory_errors))
        title = " ".join(filter(None, (self.device, self.name, self.capacity and f"({format_bytes(self.capacity)})")))  # type: ignore[arg-type]
        return tr("{device}: {facts}", device=title, facts=joined(facts, "commas") or tr("no counters"))

    def _size(self, label: str, size: int) -> str:
        percent = self._percent(size)
        return f"{label} {format_bytes(size)}" + ("" if percent is None else f" ({percent:.1f}%)")


class GPUMemoryMonitor:
    """Watches the device that Paddle is set to when monitoring starts.

    Monitors, trackers and trainers may overlap freely: none of them disturbs another's peak.
    """

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._span: CounterSpan | None = None
        self._final: MemoryStats | None = None
        self._earlier_errors = 0
        self._retries_reported = 0

    def __enter__(self) -> "GPUMemoryMonitor":
        self.start_monitoring()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._span is not None:
            if error is not None:
                self.record_error(error)
            self.stop_monitoring()

    def start_monitoring(self) -> None:
        if self._span is not None:
            raise RuntimeError(tr("The monitor is already running: call stop_monitoring() or reset_peak_stats()"))
        self._recorder = get_recorder()
        self._span = self._recorder.open()
        self._earlier_errors = self._recorder.out_of_memory_errors
        self._retries_reported = 0

    def stop_monitoring(self) -> MemoryStats:
        """Returns the peaks, which `get_peak_stats` also keeps giving until the next start."""
        recorder, span = self._running("stop_monitoring")
        self._span = None
        self._final = self._stats(recorder, span.close(), at_peak=True)
        return self._final

    def reset_peak_stats(self) -> None:
        """Start the peaks and the counts afresh."""
        self._running("reset_peak_stats")
        self.stop_monitoring()
        self.start_monitoring()

    def get_current_stats(self) -> MemoryStats:
        recorder, span = self._running("get_current_stats")
        return self._stats(recorder, span.refresh(), at_peak=False)

    def get_peak_stats(self) -> MemoryStats:
        if self._span is None and self._final is not None:
            return self._final
        recorder, span = self._running("get_peak_stats")
        return self._stats(recorder, span.refresh(), at_peak=True)

    def get_peak_stats_str(self) -> str:
        return tr("Peak on {stats}", stats=self.get_peak_stats())

    def record_error(self, error: BaseException) -> bool:
        """Count an error that your own code caught, if it is one of running out of memory, and say whether it is."""
        recorder, _ = self._running("record_error")
        recorder.count_error(error)
        return is_out_of_memory(error)

    def _running(self, call: str) -> tuple[Recorder, CounterSpan]:
        if self._recorder is None or self._span is None:
            raise RuntimeError(tr("{call}() needs a running monitor: call start_monitoring() first", call=call))
        return self._recorder, self._span

    def _stats(self, recorder: Recorder, span: CounterSpan, *, at_peak: bool) -> MemoryStats:
        device = recorder.device
        if span.retries > self._retries_reported:
            warn_of_retries(device, span.retries)
            self._retries_reported = span.retries
        allocated, reserved = (
            (level.peak if at_peak else level.end) if level else None for level in (span.tensors, span.reserved)
        )
        card = read_card(device)
        return MemoryStats(
            device=str(device),
            name=device.name(),
            capacity=min(limit.bytes for limit in host_limits()) if device.is_cpu else device.capacity(),
            allocated=allocated,
            reserved=reserved,
            exact=not at_peak or span.tensor_peak_is_exact,
            retries_at_least=span.retries if recorder.sees_retries else None,
            out_of_memory_errors=recorder.out_of_memory_errors - self._earlier_errors,
            card_used=card.used if card else None,
            other_processes=card.other_processes if card else None,
        )
