"""Charges the tensors of one forward pass to the source lines that made them."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from inspect import CO_OPTIMIZED, currentframe
from types import CodeType, FrameType
from typing import Any, NamedTuple

from paddle_trainer.authorship import PLUMBING_AUTHORS, author_of_frame
from paddle_trainer.capture.census import allocation_of
from paddle_trainer.capture.meter import Meter, MeterSpan
from paddle_trainer.capture.source import code_of_lines
from paddle_trainer.capture.variables import drop_copied_locals, reads_own_locals, variables_of
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.tensors import MemoryRange, ReleaseWatch
from paddle_trainer.language import Phrase
from paddle_trainer.log import harmless
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import Walker, few_values_of
from paddle_trainer.trace import stored_words
from paddle_trainer.trace.records import Line
from paddle_trainer.trace.wrappers import is_wrapper
from paddle_trainer.units import SECOND

_MOST_ITEMS = 16  # of a tuple, list or dict, among which tensors are sought
_MAX_DEPTH = 2  # of such containers
_MOST_LINES = 1000
_MONITORING_TOOLS = 6
_LONGEST = 10 * SECOND  # that following the lines may take


class _RunningLine(NamedTuple):
    code: CodeType
    number: int
    layer: str


class LineProfile:
    """Charges each change of the live bytes to the line that was running.

    That alone would charge `x = f(x)` nothing, and the line before it for a tensor that is gone. So the tensors in each
    frame's variables are watched, and one that is freed is credited to the line that made it.
    """

    def __init__(
        self, meter: Meter, device: Device, count_live: Callable[[], int], running_layer: Callable[[], str]
    ) -> None:
        """`count_live` gives the bytes that may be activations, and `running_layer` the name of a layer."""
        self.overhead = 0  # nanoseconds
        self.peak = 0
        self.obstacle: Phrase | None = None  # why lines are not measured
        self._meter = meter
        self._device = device
        self._count_live = count_live
        self._running_layer = running_layer
        self._held: Counter[_RunningLine] = Counter()
        self._held_at_peak: Counter[_RunningLine] = Counter()
        self._line: _RunningLine | None = None
        self._layer_of_frame: dict[int, str] = {}
        self._maker_of_address: dict[int, _RunningLine] = {}
        self._watched = ReleaseWatch("_paddle_trainer_line")
        self._being_released: MemoryRange | None = None
        self._level: MeterSpan | None = None  # open while lines are followed
        self._live = 0
        self._unclaimed = 0  # bytes that the current line has allocated, and no watched tensor explains
        self._last_rise: tuple[_RunningLine, int] | None = None  # the latest line that kept more bytes, and how many

    def start(self) -> None:
        """Follow the lines of the running frames, and of those that they call."""
        if self._level is None and _is_traced_already():
            self.obstacle = stored_words.NO_LINES_UNDER_DEBUGGER
        if self._level or self.obstacle:
            return
        self._level = self._meter.open()
        self._live = self._count_live()
        self._line = None
        for frame in _followed_frames(currentframe()):
            self._layer_of_frame.setdefault(id(frame), self._running_layer())
            self._watch_variables(frame)
            frame.f_trace = self._trace
        self._move_to(currentframe())
        sys.settrace(self._trace)

    def stop(self) -> None:
        if self._level is None:
            return
        if sys.gettrace() == self._trace:
            sys.settrace(None)
        else:  # Python also stops tracing when a signal's handler raises in it
            self.obstacle = self.obstacle or stored_words.NO_LINES_AFTER_INTERRUPTION
        self._charge()
        level, self._level = self._level, None
        self._meter.close(level)
        for frame in _followed_frames(currentframe()):
            if frame.f_trace == self._trace:
                frame.f_trace = None
                drop_copied_locals(frame)

    def close(self) -> None:
        self.stop()
        self._watched.close()

    def discount(self, size: int) -> None:
        """Take bytes that turn out to be no activations from the line that holds most."""
        for line, _ in self._held.most_common(1):
            self._held[line] -= size

    def _trace(self, frame: FrameType, event: str, value: object) -> Any:
        """Receive an event of `sys.settrace`."""
        if self._level is None or (event == "call" and not _is_followed(frame)):
            return None
        self._follow(frame, event, value)
        # Python now writes its copy of the variables back. A stale one would undo what another thread, or a signal's
        # handler, has assigned to a shared variable meanwhile. No call may come after this, since they could run in it.
        if frame.f_code.co_flags & CO_OPTIMIZED:
            _ = frame.f_locals
        return self._trace

    @harmless
    def _follow(self, frame: FrameType, event: str, value: object) -> None:
        started = time.perf_counter_ns()
        self._charge()
        self._watch_variables(frame)
        if event == "call":
            self._layer_of_frame[id(frame)] = self._running_layer()
        if event == "return":
            self._watch_tensors_in([value])
            self._move_to(frame.f_back)
        else:
            self._move_to(frame)
        self._unclaimed = 0
        self.overhead += time.perf_counter_ns() - started
        if self.overhead > _LONGEST:
            self.obstacle = stored_words.NO_LINES_IN_LONG_PASS
            sys.settrace(None)

    def _move_to(self, innermost: FrameType | None) -> None:
        """Make the line of the innermost followed frame the current one."""
        frame = next(_followed_frames(innermost), None)
        if frame is None:
            self._line = None
        else:
            self._line = _RunningLine(frame.f_code, frame.f_lineno or 0, self._layer_of_frame.get(id(frame), ""))

    def _charge(self) -> None:
        """Charge the current line with what has changed since the last charge."""
        if self._level is None:
            return
        self._credit_release()
        end, peak = self._meter.restart(self._level)
        live_before = self._live
        self._live = self._count_live()
        if self._line is None:
            return
        change = self._live - live_before
        temporaries = peak - end
        self._held[self._line] += change
        self._unclaimed += max(change + temporaries, 0)
        if change > 0:
            self._last_rise = self._line, change
        if peak > self.peak:
            self.peak = peak
            self._held_at_peak = self._held.copy()
            self._held_at_peak[self._line] += temporaries

    def _watch_variables(self, frame: FrameType) -> None:
        self._watch_tensors_in(list(variables_of(frame).values()))

    def _watch_tensors_in(self, values: list[Any]) -> None:
        for value in Walker().walk(values, partial(few_values_of, most=_MOST_ITEMS), max_depth=_MAX_DEPTH):
            if not is_tensor(value) or value in self._watched or value.persistable:
                continue
            memory = allocation_of(value, self._device)
            self._find_maker(memory)
            self._watched.add(value, before=partial(self._before_release, memory), after=self._credit_release)

    def _find_maker(self, memory: MemoryRange) -> None:
        """Note the line that made a tensor that is new to us. A view has none, nor has one older than the pass."""
        if self._line and 0 < memory.size <= self._unclaimed:
            self._maker_of_address[memory.address] = self._line
            self._unclaimed -= memory.size
        elif self._last_rise and 0 < memory.size <= self._last_rise[1]:
            # A statement of several lines assigns its result some lines after it has made it.
            self._maker_of_address.setdefault(memory.address, self._last_rise[0])
        self._last_rise = None

    def _before_release(self, memory: MemoryRange) -> None:
        if self._level:
            self._charge()
            self._being_released = memory

    def _credit_release(self) -> None:
        """Credit a released tensor to the line that made it, unless the graph still holds its memory."""
        memory, self._being_released = self._being_released, None
        if self._level and memory and 0 < memory.size <= self._live - self._count_live():
            self._live -= memory.size
            maker = self._maker_of_address.pop(memory.address, None)
            if maker:
                self._held[maker] -= memory.size

    def lines(self, *, at_peak: bool) -> list[Line]:
        """List the lines that held memory at the highest moment, or else at the end. The largest come first."""
        held = _without_debts(self._held_at_peak if at_peak else self._held)
        largest = [(line, size) for line, size in held.most_common(_MOST_LINES) if size > 0]
        numbers: defaultdict[str, set[int]] = defaultdict(set)  # by file
        for line, _ in largest:
            numbers[line.code.co_filename].add(line.number)
        texts = {file: code_of_lines(file, of_file) for file, of_file in numbers.items()}
        return [
            Line(
                file=code.co_filename,
                line=number,
                function=code.co_name,
                text=texts[code.co_filename][number],
                layer=layer,
                bytes=size,
            )
            for (code, number, layer), size in largest
        ]


def _without_debts(held: Counter[_RunningLine]) -> Counter[_RunningLine]:
    """Let a line that freed what we did not see being made pay with the lines before it, the latest first."""
    settled: Counter[_RunningLine] = Counter()
    for line, size in held.items():
        settled[line] = max(size, 0)
        debt = -size
        for earlier in reversed(settled):
            if debt <= 0:
                break
            paid = min(debt, settled[earlier])
            settled[earlier] -= paid
            debt -= paid
    return settled


def _is_traced_already() -> bool:
    if sys.gettrace() or sys.getprofile():
        return True
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12
    return monitoring is not None and any(map(monitoring.get_tool, range(_MONITORING_TOOLS)))


def _is_followed(frame: FrameType) -> bool:
    """Tell whether a function's lines are charged with what they allocate. If not, its caller's line is."""
    code = frame.f_code
    if author_of_frame(frame) in PLUMBING_AUTHORS or is_wrapper(code):
        return False
    return not (reads_own_locals(code) or _has_namesakes(code))


def _has_namesakes(code: CodeType) -> bool:
    """Tell whether a comprehension's variable is named like a closure's. Python 3.12's tracing would mix them up."""
    return any(name in code.co_varnames or name in code.co_cellvars for name in code.co_freevars)


def _followed_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames whose lines are charged, from this one outwards."""
    while frame:
        if _is_followed(frame):
            yield frame
        frame = frame.f_back
