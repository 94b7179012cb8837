"""Sums up each model's calls, in memory that does not grow with their number."""

import itertools
import math
import statistics
from collections import Counter, deque

from paddle_trainer.analysis.usual_shapes import UsualShapes
from paddle_trainer.compat.device import Device
from paddle_trainer.protocols import Shape
from paddle_trainer.session.calls.probe import CallReading, CounterReading
from paddle_trainer.trace.records import ModelCall, Predictor, SizedCall, Spread, UnusualField

Shapes = tuple[Shape, ...]  # one for each input

MOST_SHAPES = 10_000
_RECENT_CALLS = 64  # that say what is usual
_RECENT_SHAPES = 5  # that say what a new shape adds
_BUCKETS_PER_E = 100  # so that a time is known to half a percent
_MOST_STRETCHES = 16
_MOST_SIZES = 32
_FINEST_CLASSES = 64  # of sizes, for each doubling


def count_elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


class _CallTimes:
    """A histogram of durations, with buckets that widen in proportion."""

    def __init__(self) -> None:
        self.total = self._slowest = 0
        self._fastest = 1 << 62
        self._counts: Counter[int] = Counter()
        self._totals_so_far = [0]  # at the start, and at the end of each stretch of calls
        self._stretch = self._left_of_stretch = 1

    def add(self, wall: int, *, is_typical: bool) -> None:
        self.total += wall
        if is_typical:
            self._fastest, self._slowest = min(self._fastest, wall), max(self._slowest, wall)
            self._counts[round(_BUCKETS_PER_E * math.log(wall or 1))] += 1
        self._left_of_stretch -= 1
        if not self._left_of_stretch:
            self._end_stretch()

    def _end_stretch(self) -> None:
        self._totals_so_far.append(self.total)
        if len(self._totals_so_far) > _MOST_STRETCHES:
            self._totals_so_far = self._totals_so_far[::2]
            self._stretch *= 2
        self._left_of_stretch = self._stretch

    def stretches(self) -> list[int]:
        """Return the mean time in each. Their scatter is the noise that a comparison of two runs must allow for."""
        return [(after - before) // self._stretch for before, after in itertools.pairwise(self._totals_so_far)]

    def spread(self) -> Spread | None:
        buckets = sorted(self._counts)
        if not buckets:
            return None
        so_far = list(itertools.accumulate(self._counts[bucket] for bucket in buckets))

        def percentile(share: float) -> int:
            bucket = next(bucket for bucket, count in zip(buckets, so_far, strict=True) if count >= share * so_far[-1])
            return min(max(round(math.exp(bucket / _BUCKETS_PER_E)), self._fastest), self._slowest)

        return Spread(self._fastest, percentile(0.5), percentile(0.9), percentile(0.99), self._slowest)


class NeedBySize:
    """The call that needed most in each class of input sizes. The classes widen, so that there are never many."""

    def __init__(self) -> None:
        self._widenings = 0
        self._calls: dict[int, SizedCall] = {}

    def add(self, call: ModelCall, need: int) -> None:
        elements = count_elements(call.shapes)
        size_class = int(_FINEST_CLASSES * math.log2(elements or 1)) >> self._widenings
        kept = self._calls.get(size_class)
        if not elements or (kept and kept.bytes >= need):
            return
        self._calls[size_class] = SizedCall(elements, max(call.shapes, key=math.prod), call.number, need)
        while len(self._calls) > _MOST_SIZES:
            self._widenings += 1
            neediest_last = sorted(self._calls.items(), key=lambda item: (item[1].bytes, -item[1].number))
            self._calls = {narrow >> 1: each for narrow, each in neediest_last}

    def calls(self) -> list[SizedCall]:
        return sorted(self._calls.values(), key=lambda call: call.elements)


class Buffers:
    """The tensors that one predictor keeps between calls. A larger input only has to add to them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.kept: Counter[Device] = Counter()
        self._largest_input = 0

    def reused(self, counters: list[CounterReading], input_size: int) -> Counter[Device]:
        """Return what a call had beforehand, if its input is the largest so far. No other call makes them grow."""
        if input_size <= self._largest_input:
            return Counter()
        self._largest_input = input_size
        reused = Counter({each.device: min(self.kept[each.device], each.start) for each in counters})
        for counter in counters:
            self.kept[counter.device] = max(reused[counter.device] + counter.end - counter.start, 0)
        return reused


class PredictorTotals:
    """All calls of one model, whichever copy of it made them."""

    def __init__(self, name: str, *, is_layer: bool) -> None:
        self.name = name
        self.is_layer = is_layer
        self.input_names: list[str] = []  # empty where one is unknown, or may be the user's text
        self.uses_onednn = False
        # A call reads and writes these as it begins. A race between threads only changes how closely it is measured.
        self.numbers = itertools.count(1)
        self.next_close_call = self.largest_size = self.usual_size = 0
        self.next_close_shape = 0.0
        self.device: Device | None = None  # once a call has shown it
        self.calls = 0
        self.shapes: set[int] = set()  # their hashes
        self.kept_by_shapes = 0  # host memory outside tensors that calls with a new shape have left behind
        self.kept_by_repeats = 0  # likewise for all other calls
        self.last_need = 0
        self._usual = UsualShapes()
        self._last_shapes: Shapes = ()
        self._last_named: dict[str, Shape] = {}
        self._overlapped = self._failed = self._new_shapes = 0
        self._times = _CallTimes()
        self._recent: deque[Shapes] = deque(maxlen=_RECENT_CALLS)
        self._peak: ModelCall | None = None
        self._by_size = NeedBySize()
        self._buffers: Buffers | None = None  # of the copy that was called last
        # The heap is read around few calls, and the median of the latest stands for all. A cache grows with
        # most new shapes, and buffers only with the largest.
        self._growth = {is_new: deque([0], maxlen=_RECENT_SHAPES) for is_new in (True, False)}
        self._usual_growth = {True: 0, False: 0}

    @property
    def distinct_shapes(self) -> int:
        """Past `MOST_SHAPES`, a shape that comes twice counts twice."""
        return self._new_shapes

    def add(
        self, call: ModelCall, reading: CallReading, input_bytes: int, buffers: Buffers | None, *, is_slowed: bool
    ) -> None:
        """A call that `is_slowed` by tracing counts towards the total time, and not towards the spread."""
        is_new = self._count(call)
        self._times.add(reading.wall, is_typical=not is_slowed)
        self._overlapped += reading.overlaps
        self._recent.append(call.shapes)
        self._usual.add(self._named(call.shapes))
        if reading.owns_counters:
            self._add_memory(call, reading.counters, input_bytes, buffers)
        if self.calls > 1:  # the first sets up much that has nothing to do with its shape
            has_shape_cache = self.uses_onednn or (self.device is not None and not self.device.is_cpu)
            self._add_growth(reading, is_new=is_new and has_shape_cache)
        else:
            self.usual_size = count_elements(call.shapes)

    def add_failure(self, call: ModelCall) -> None:
        self._failed += 1
        self._count(call)

    def _named(self, shapes: Shapes) -> dict[str, Shape]:
        if shapes != self._last_shapes:
            names = itertools.chain(self.input_names, itertools.repeat(""))
            numbered = enumerate(zip(names, shapes, strict=False), 1)
            # no message: a name that goes into the trace
            # no message: a name in the trace
            self._last_named = {name or f"input {number}": shape for number, (name, shape) in numbered}
            self._last_shapes = shapes
        return self._last_named

    def unusual(self, shapes: Shapes) -> UnusualField | None:
        return self._usual.unusual(self._named(shapes))

    def _count(self, call: ModelCall) -> bool:
        """Count a call, and say whether its shapes are new."""
        self.calls += 1
        key = hash(call.shapes)
        is_new = key not in self.shapes
        self._new_shapes += is_new
        if is_new and len(self.shapes) < MOST_SHAPES:
            self.shapes.add(key)
        return is_new

    def _add_growth(self, reading: CallReading, *, is_new: bool) -> None:
        if reading.native_growth is not None and reading.owns_counters:
            self._growth[is_new].append(reading.native_growth)
            self._usual_growth[is_new] = statistics.median_low(self._growth[is_new])
        growth = self._usual_growth[is_new]
        if is_new:  # a leak in every call is no part of the cache
            leak = max(self._usual_growth[False], 0)
            self.kept_by_shapes += growth - leak
            self.kept_by_repeats += leak
        else:
            self.kept_by_repeats += growth

    def _add_memory(
        self, call: ModelCall, counters: list[CounterReading], input_bytes: int, buffers: Buffers | None
    ) -> None:
        reused = buffers.reused(counters, input_bytes) if buffers else Counter()
        needs = {each.device: reused[each.device] + each.peak - each.start for each in counters if each.peak}
        if self.device is None:
            self.device = next((device for device, need in needs.items() if need), None)
        if self.device not in needs:
            return
        self._buffers = buffers
        self.last_need = needs[self.device]
        if self.is_layer or not self.device.is_plug_in:  # a plug-in's predictor copies its inputs during the call
            self.last_need += input_bytes
        # Buffers that were freed late may have been counted twice. No call needs more than all tensors together.
        peak = next(each.peak for each in counters if each.peak and each.device == self.device)
        self.last_need = min(self.last_need, peak)
        self._by_size.add(call, self.last_need)
        if self._peak is None or self.last_need > (self._peak.bytes or 0):
            self._peak = ModelCall(number=call.number, shapes=call.shapes, bytes=self.last_need, rss=call.rss)

    def record(self, *, copies: int) -> Predictor:
        usual: Shapes = ()
        if self._recent:
            usual = sorted(self._recent, key=count_elements)[(len(self._recent) - 1) // 2]
            self.usual_size = count_elements(usual)
        return Predictor(
            name=self.name,
            is_layer=self.is_layer,
            device=str(self.device) if self.device else None,
            copies=copies,
            buffers=self._buffers.kept[self.device] if self._buffers and self.device else 0,
            calls=self.calls,
            overlapped=self._overlapped,
            failed=self._failed,
            distinct_shapes=len(self.shapes),
            has_more_shapes=self._new_shapes > len(self.shapes),
            uses_onednn=self.uses_onednn and (self.device is None or self.device.is_cpu),
            usual_shapes=usual,
            wall=self._times.total,
            spread=self._times.spread(),
            stretches=self._times.stretches(),
            peak=self._peak,
            unusual=self.unusual(self._peak.shapes) if self._peak else None,
            by_size=self._by_size.calls(),
        )
