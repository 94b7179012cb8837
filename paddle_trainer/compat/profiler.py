"""Lists each allocation and free with Paddle's profiler, whose tree of results is not documented."""

import time
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from paddle import profiler

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.private import PrivateAttribute, PrivateSymbol
from paddle_trainer.language import Phrase

_FEATURE = Phrase("forecasting memory")
_NATIVE_PROFILER = PrivateAttribute("profiler", _FEATURE)
_RESULT = PrivateAttribute("profiler_result", _FEATURE)
_CALLEES = PrivateAttribute("children_node", _FEATURE)
_MEMORY_EVENTS = PrivateAttribute("mem_node", _FEATURE)
_IS_RECORDING = PrivateSymbol(
    "_ZN12paddle_flags37FLAGS_enable_host_event_recorder_hookE",
    _FEATURE,
    on_windows="?FLAGS_enable_host_event_recorder_hook@paddle_flags@@3_NA",
)

_MARK = "paddle_trainer mark"  # no message: the name of an event
_CALLS_OF_CONTEXT = 3
_SECONDS_TO_FINISH_WRITING = 0.001  # an event takes microseconds
_START = attrgetter("start_ns")
_ROOT = 0  # the number of the thread itself, whose callees are its steps


class ProfiledChange(NamedTuple):
    """An allocation or a free. Times are in nanoseconds."""

    time: int
    address: int
    size: int  # negative for a free
    operator: str
    call: int  # which call of the operator this is, as a number that the call has in every pass
    call_ends: int


class Profile(NamedTuple):
    """What happened on one device, in the thread that started the profiler. Each list is in order of time."""

    changes: list[ProfiledChange]
    mark_times: list[int]
    backward_times: list[int]  # at which a backward pass began


class AllocationProfiler:
    """Profiles once. Paddle allows one profiler at a time, so check `is_available` before `start`.

    As it starts and as it stops, Paddle frees each thread's buffer of events, and takes no lock. An operator that ends
    just then in another thread, such as a loader's, would corrupt the heap. So recording is off at both moments.
    """

    def __init__(self) -> None:
        self._is_recording = _IS_RECORDING.value
        self._profiler = profiler.Profiler(
            targets=[profiler.ProfilerTarget.CPU],
            scheduler=lambda step: profiler.ProfilerState.RECORD if step else profiler.ProfilerState.READY,
            profile_memory=True,
            on_trace_ready=lambda _: None,
        )

    @property
    def is_available(self) -> bool:
        return _NATIVE_PROFILER.of(self._profiler) is not None

    def start(self) -> None:
        self._profiler.start()  # by the schedule, this only gets ready
        self._pause_recording()
        self._profiler.step()  # this starts it
        self._is_recording.value = True
        self._profiler.step()  # this begins the step by which `read` knows our thread

    def stop(self) -> None:
        self._profiler.step()  # ends that step while it can still be recorded
        self._pause_recording()
        self._profiler.stop()

    def _pause_recording(self) -> None:
        self._is_recording.value = False
        time.sleep(_SECONDS_TO_FINISH_WRITING)

    def close(self) -> None:
        """Make way for the next profiler, even if a traceback keeps this object alive."""
        _NATIVE_PROFILER.set(self._profiler, None)

    def read(self, device: Device) -> Profile:
        changes, mark_times, backward_times = [], [], []
        place = f"Place({device})"
        begins_backward: dict[str, bool] = {}  # by name, since a call's type is slow to read
        for node, name, number in _numbered_calls(_RESULT.of(self._profiler)):
            if name == _MARK:
                mark_times.append(node.start_ns)
            if name not in begins_backward:
                begins_backward[name] = node.type == profiler.TracerEventType.Backward
            if begins_backward[name]:
                backward_times.append(node.start_ns)
            for event in _MEMORY_EVENTS.of(node):
                size = event.increase_bytes
                if size and event.place == place and not _is_of_the_cache(event.type):
                    changes.append(ProfiledChange(event.timestamp_ns, event.addr, size, name, number, node.end_ns))
        changes.sort(key=lambda change: change.time)
        return Profile(changes, sorted(mark_times), sorted(backward_times))


def mark_time() -> None:
    """Add this moment to the running profiler's `mark_times`."""
    with profiler.RecordEvent(_MARK):
        pass


def is_kernel(operator: str) -> bool:
    """Tell whether the profiler gives this name to a kernel, and not to the code that prepares for one."""
    return operator.endswith(" compute")


@cache
def _is_of_the_cache(event_type: Any) -> bool:
    """Tell whether the allocator has taken or returned a chunk."""
    return bool(event_type.name.startswith("Reserved"))


def _numbered_calls(result: Any) -> list[tuple[Any, str, int]]:
    """List the calls of the profiling thread, with their names and numbers. A loader's thread has a tree of its own.

    A call is known by its caller and by the few calls before it, and is counted only among its like. So a loop over the
    samples, as in DPO's criterion, does not change the numbers of the calls that come after it.
    """
    roots = [root for root in result.get_data().values() if any(map(_is_step, _CALLEES.of(root)))]
    calls = [(root, root.name, _ROOT) for root in roots]
    for caller, _, number in calls:  # the list grows
        callees = _CALLEES.of(caller)
        if not callees:
            continue
        context: tuple[str, ...] = ()
        seen: dict[tuple[str, ...], int] = {}
        for node in sorted(callees, key=_START):
            name = node.name
            if not (number == _ROOT and _is_step(node)):  # a step's name has a number in it
                context = (*context[-_CALLS_OF_CONTEXT:], name)
            seen[context] = seen.get(context, 0) + 1
            calls.append((node, name, hash((number, context, seen[context]))))
    return calls


def _is_step(node: Any) -> bool:
    return bool(node.type == profiler.TracerEventType.ProfileStep)
