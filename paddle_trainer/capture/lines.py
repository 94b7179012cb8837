"""Charges the tensors of one forward pass to the source lines that made them."""

import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.capture.meter import Level, Meter
from paddle_trainer.capture.objects import drop_copied_locals, is_blamed, reads_own_locals, variables_of
from paddle_trainer.capture.source import Sources
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.tensors import after_release, forget_release
from paddle_trainer.log import harmless
from paddle_trainer.nesting import is_tensor
from paddle_trainer.protocols import Tensor
from paddle_trainer.runtime.signals import native_callback
from paddle_trainer.trace.records import Line
from paddle_trainer.units import SECOND

Place = tuple[CodeType, int, str]  # with the layer that was running
_PROBE = "_paddle_trainer_line"
_MOST_ITEMS = 16  # of a tuple, list or dict, among which tensors are looked for
_MOST_LINES = 1000
_MONITORING_TOOLS = 6
_LONGEST = 10 * SECOND


def _is_traced_already() -> bool:
    monitoring = getattr(sys, "monitoring", None)
    tools = map(monitoring.get_tool, range(_MONITORING_TOOLS)) if monitoring else ()
    return bool(sys.gettrace() or sys.getprofile() or any(tools))


class LineProfile:
    """Each change of the live bytes is charged to the line that was running.

    That alone would charge `x = f(x)` nothing, and the line before it for a tensor that is gone. So the tensors in each
    frame's variables are watched, and one that is freed is credited to the line that made it.
    """

    def __init__(self, meter: Meter, device: Device, count: Callable[[], int], layer: Callable[[], str]) -> None:
        """`count` gives the live bytes that may be activations, and `layer` the name of the one that is running."""
        self.spent = 0  # nanoseconds of our own
        self.peak = 0
        self.obstacle: str | None = None
        self._meter, self._device, self._count, self._layer = meter, device, count, layer
        self._held: Counter[Place] = Counter()
        self._at_peak: Counter[Place] = Counter()
        self._place: Place | None = None
        self._frames: dict[int, str] = {}  # the layers of those that are running
        self._makers: dict[int, Place] = {}  # by address
        self._watched: dict[int, weakref.ref[Tensor]] = {}
        self._level: Level | None = None
        self._live = self._unclaimed = 0
        self._unsettled: tuple[int, int] | None = None  # the address and size of a tensor that is being released

    def start(self) -> None:
        if self._level is None and _is_traced_already():
            self.obstacle = "while a debugger, a profiler or coverage is tracing"
        if self._level or self.obstacle:
            return
        self._level, self._live = self._meter.open(), self._count()
        running = list(_followed(sys._getframe(1)))
        for frame in running:
            self._frames.setdefault(id(frame), self._layer())
            self._place = None
            self._watch_variables(frame)
            frame.f_trace = self._hear
        self._move_to(running[0] if running else None)
        sys.settrace(self._hear)

    def stop(self) -> None:
        if self._level is None:
            return
        if sys.gettrace() == self._hear:
            sys.settrace(None)
        else:  # Python also stops tracing when a signal's handler raises in it
            self.obstacle = self.obstacle or "in a pass that a debugger or a signal has interrupted"
        self._charge()
        level, self._level = self._level, None
        self._meter.close(level)
        for frame in _followed(sys._getframe(1)):
            if frame.f_trace == self._hear:
                frame.f_trace = None
                drop_copied_locals(frame)

    def close(self) -> None:
        self.stop()
        for reference in list(self._watched.values()):
            forget_release(reference(), _PROBE)
        self._watched.clear()

    def discount(self, size: int) -> None:
        """For bytes that turn out to be no activations."""
        for place, _ in self._held.most_common(1):
            self._held[place] -= size

    def _hear(self, frame: FrameType, event: str, value: object) -> Any:
        if self._level is None or (event == "call" and not _is_followed(frame.f_code)):
            return None
        self._follow(frame, event, value)
        # Python now writes its copy of the variables back. A stale one would undo what another thread, or a signal's
        # handler, has assigned to a shared variable meanwhile. No call may come after this, since they could run in it.
        _ = frame.f_locals if frame.f_code.co_flags & CO_OPTIMIZED else None
        return self._hear

    @harmless
    def _follow(self, frame: FrameType, event: str, value: object) -> None:
        started = time.perf_counter_ns()
        self._charge()
        self._watch_variables(frame)
        if event == "call":
            self._frames[id(frame)] = self._layer()
        if event == "return":
            self._watch([value])
        self._unclaimed = 0
        self._move_to(next(_followed(frame.f_back), None) if event == "return" else frame)
        self.spent += time.perf_counter_ns() - started
        if self.spent > _LONGEST:
            self.obstacle = "in a pass that runs too many of them"
            sys.settrace(None)

    def _move_to(self, frame: FrameType | None) -> None:
        self._place = frame and (frame.f_code, frame.f_lineno or 0, self._frames.get(id(frame), ""))

    def _charge(self) -> None:
        if self._level is None:
            return
        self._settle()
        ended, self._level = self._level, self._meter.switch(self._level)
        change = self._change()
        if self._place is None:
            return
        self._held[self._place] += change
        self._unclaimed += max(change + ended.peak - ended.end, 0)
        if ended.peak > self.peak:
            self.peak, self._at_peak = ended.peak, self._held.copy()
            self._at_peak[self._place] += ended.peak - ended.end

    def _change(self) -> int:
        before, self._live = self._live, self._count()
        return self._live - before

    def _watch_variables(self, frame: FrameType) -> None:
        self._watch(list(variables_of(frame).values()))

    def _watch(self, values: Iterable[object]) -> None:
        for tensor in _tensors_among(values):
            if id(tensor) in self._watched or tensor.persistable:
                continue
            address, size = allocation_of(tensor, self._device)
            if self._place and 0 < size <= self._unclaimed:  # or else it is a view, or older than the pass
                self._makers[address] = self._place
                self._unclaimed -= size
            self._watched[id(tensor)] = weakref.ref(tensor, partial(self._before_release, id(tensor), address, size))
            after_release(tensor, _PROBE, self._after_release)

    @native_callback
    def _before_release(self, identity: int, address: int, size: int, _: object) -> None:
        self._watched.pop(identity, None)
        if self._level:
            self._charge()
            self._unsettled = address, size

    @native_callback
    def _after_release(self) -> None:
        self._settle()

    def _settle(self) -> None:
        """The graph may hold a tensor's memory for longer than Python does."""
        unsettled, self._unsettled = self._unsettled, None
        if self._level and unsettled and 0 < (size := unsettled[1]) <= self._live - self._count():
            self._live -= size
            if maker := self._makers.pop(unsettled[0], None):
                self._held[maker] -= size

    def lines(self, *, at_peak: bool) -> list[Line]:
        """Those of the highest moment, or else of the end. The largest come first."""
        held = _without_debts(self._at_peak if at_peak else self._held)
        sources = Sources()
        return [
            Line(
                file=code.co_filename,
                line=number,
                function=code.co_name,
                text=sources.line(code.co_filename, number),
                layer=layer,
                bytes=size,
            )
            for (code, number, layer), size in held.most_common(_MOST_LINES)
            if size > 0
        ]


def _without_debts(held: Counter[Place]) -> Counter[Place]:
    """A line that freed what we did not see being made pays with the lines before it, the latest first."""
    settled: Counter[Place] = Counter()
    for place, size in held.items():
        settled[place] = max(size, 0)
        debt = -size
        for earlier in reversed(settled) if debt > 0 else ():
            paid = min(debt, settled[earlier])
            settled[earlier] -= paid
            debt -= paid
    return settled


def _is_followed(code: CodeType) -> bool:
    return is_blamed(code) and not (reads_own_locals(code) or _has_namesakes(code))


def _has_namesakes(code: CodeType) -> bool:
    """From Python 3.12, a comprehension's variable and a closure's. Tracing would give both the value of one."""
    return any(name in code.co_varnames or name in code.co_cellvars for name in code.co_freevars)


def _followed(frame: FrameType | None) -> Iterator[FrameType]:
    """From this one outwards."""
    while frame:
        if _is_followed(frame.f_code):
            yield frame
        frame = frame.f_back


def _tensors_among(values: Iterable[Any], depth: int = 2) -> Iterator[Tensor]:
    """It calls no method that the program could have overridden."""
    for value in values:
        kind = type(value)
        if is_tensor(value):
            yield value
        elif depth and issubclass(kind, dict):
            yield from _tensors_among(list(islice(dict.values(value), _MOST_ITEMS)), depth - 1)
        elif depth and issubclass(kind, list | tuple):
            items = list.__reversed__(value) if issubclass(kind, list) else tuple.__iter__(value)
            yield from _tensors_among(list(islice(items, _MOST_ITEMS)), depth - 1)
