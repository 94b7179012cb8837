"""`CallTracer`: measures each call of a model that only predicts, in whichever thread it is made."""

import functools
import math
import threading
from collections import deque
from time import perf_counter_ns
from typing import Any

from msgspec import Struct

from paddle_trainer.compat import errors
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.inference import shape_of_failed_copy
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call
from paddle_trainer.session.calls.ended import EndedCall, is_explained
from paddle_trainer.session.calls.journal import CallJournal
from paddle_trainer.session.calls.models import Args, CalledModel, CalledModels
from paddle_trainer.session.calls.predictors import Buffers, PredictorTotals, Shapes, count_elements
from paddle_trainer.session.calls.probe import CallProbe
from paddle_trainer.session.loop import Loop
from paddle_trainer.trace.records import Position

_FIRST_CALLS = 64  # each of these is measured closely, and after them one in every `1 / _CLOSE_SHARE` of those so far
_CLOSE_SHARE = 1 / 16
_LARGE = 1.5  # times the usual input
_LARGER = 1.05  # times the largest so far
_SECONDS_TO_SET_UP = 2
_MOST_WAITING = 128


class OpenCall(Struct, gc=False):
    model: CalledModel
    number: int
    shapes: Shapes
    is_close: bool  # the process's memory is read around it
    is_large: bool
    is_slowed: bool = False  # by measuring its layers


class CallTracer:
    """Any thread may use it. A call leaves its readings in a queue, which whoever has the journal's lock sums up."""

    def __init__(self, loop: Loop, thread: threading.Thread) -> None:
        """`thread` is the one whose calls the loop is told of. It holds `loop_lock` meanwhile."""
        self.loop_lock = threading.RLock()
        self._loop = loop
        self._session = loop.session
        self._own_thread = thread.ident
        self._models = CalledModels()
        self._ended: deque[EndedCall | Buffers] = deque()
        self._setting_up = threading.RLock()
        self._trains = False
        self._announced: OpenCall | None = None
        self._beside_training = CallProbe([])  # there the counters are those of training, and must not be reset
        self.journal = CallJournal(loop.session, self._models, self._ended)

    def knows(self, model: object) -> bool:
        return id(model) in self._models.living

    @harmless
    def begin(self, args: Args, kwargs: dict[str, Any], *, is_layer: bool) -> OpenCall | None:
        """Number a call, and decide how closely to measure it. `args` begin with the model."""
        model = self._models.living.get(id(args[0]))
        if model is None or self._session.stage in ("", "init"):
            model = self._set_up(args[0], is_layer=is_layer)
            if model is None:
                return None
        totals, shapes = model.totals, model.shapes_of(args, kwargs)
        number = next(totals.numbers)
        is_close = number >= totals.next_close_call or perf_counter_ns() >= self.journal.next_reading
        if is_close:
            totals.next_close_call = number + (1 if number < _FIRST_CALLS else int(number * _CLOSE_SHARE))
        if shapes != model.last_shapes:
            model.last_shapes, model.last_size = shapes, count_elements(shapes)
            is_close |= _is_notable(totals, shapes, model.last_size)
        if is_close or not model.item_sizes:
            model.read_item_sizes(args, kwargs)
        return OpenCall(model, number, shapes, is_close, model.last_size > _LARGE * totals.usual_size)

    def _set_up(self, model: object, *, is_layer: bool) -> CalledModel | None:
        if not self._setting_up.acquire(timeout=_SECONDS_TO_SET_UP):
            return None
        try:
            known = self._models.living.get(id(model))
            if known is None:
                known = self._models.add_layer(model) if is_layer else self._models.add_predictor(model)
            self._open_stage(next(iter(known.accelerators), Device("cpu")))
            self.journal.start()
            return known
        finally:
            self._setting_up.release()

    def _open_stage(self, device: Device) -> None:
        """If the loop is busy, that is left to a later call. The calls so far then go into its trace too."""
        if self.loop_lock.acquire(blocking=False):
            try:
                self._loop.begin_serving(device)
            finally:
                self.loop_lock.release()

    def make(self, opened: OpenCall, call: Call, args: Args, kwargs: dict[str, Any], *, is_followed: bool) -> Any:
        """Make the program's call. It `is_followed` if the session has been told of it."""
        model, session = opened.model, self._session
        probe = model.probe
        if "train" in session.stages and threading.get_ident() != self._own_thread:
            probe = self._beside_training
        elif opened.is_close:
            probe = model.close_probe
        if opened.is_close or opened.is_large:
            self._prepare(opened, is_followed=is_followed)
        values: list[Any] = []
        try:
            result = probe.run(functools.partial(call, *args, **kwargs), values, is_native=model.is_native)
        except Exception as error:
            self._end(opened, probe, values, error, is_followed)
            raise
        self._end(opened, probe, values, None, is_followed)
        return result

    @harmless
    def _prepare(self, opened: OpenCall, *, is_followed: bool) -> None:
        if opened.is_close:
            self.journal.prepare(is_large=opened.is_large)
        if opened.is_large and not is_followed:  # the process may not survive it, and no thread can say so meanwhile
            self._announce(opened)

    def _announce(self, opened: OpenCall | None) -> None:
        session = self._session
        run, self._announced = session.run, opened
        if run is None or session.stage != "test":
            return
        if opened is None:
            run.writer.set_position(Position(at=run.now(), stage="test", step=0, phase="other"))
            return
        position = Position(
            at=run.now(),
            stage="test",
            step=0,
            phase="forward",
            shape=max(opened.shapes, key=math.prod, default=None),
            predictor=opened.model.totals.name,
            call=opened.number,
        )
        run.writer.set_position(position)

    @harmless
    def _end(
        self, opened: OpenCall, probe: CallProbe, values: list[Any], error: Exception | None, is_followed: bool
    ) -> None:
        session = self._session
        run = session.run
        # The session would take the peak of a call that it was not told of for that of its open phase.
        phase = run.memory.open_phase if run and not is_followed and session.stage == "test" else None
        probe.finish(values, has_failed=error is not None, apart_from=phase)
        if self._announced is opened:
            self._announce(None)
        rss = self.journal.resident_peak() if opened.is_close else None
        ended = EndedCall(
            opened.model, opened.number, opened.shapes, probe, values, rss, error is not None, opened.is_slowed
        )
        self._ended.append(ended)
        if error is not None and errors.is_out_of_memory(error):
            self.journal.add_out_of_memory(ended, error, is_followed=is_followed)
        elif opened.is_close:
            self.journal.read_level()
        elif len(self._ended) > _MOST_WAITING:
            self.journal.sum_up()

    @harmless
    def note_failure(self, error: BaseException) -> None:
        """Get ready for a post-mortem. An input that did not fit is charged to the predictor that has its shape."""
        self.journal.publish()
        shape = shape_of_failed_copy(error) if errors.is_out_of_memory(error) else None
        if shape is None or is_explained(error):
            return
        for model in list(self._models.living.values()):
            predictor = model.reference() if model.reference else None  # it keeps the handles valid
            shapes = model.inputs.shapes() if model.inputs and predictor else ()
            if shape in shapes:
                ended = EndedCall(model, next(model.totals.numbers), shapes, None, [], None, has_failed=True)
                self._ended.append(ended)
                self.journal.add_out_of_memory(ended, error, is_followed=False)
                return

    def close(self, *, has_failed: bool) -> None:
        """Put the calls into the trace. The program's other threads may go on calling, but open no stage."""
        self.loop_lock.acquire(timeout=_SECONDS_TO_SET_UP)
        self.journal.close(has_failed=has_failed)

    def forget_trials(self) -> None:
        """Training shows that the layers' calls so far were its first passes, or trials before it."""
        if not self._trains:
            self._trains = True
            self.journal.discard_layers()

    def note_release(self, predictor: object) -> None:
        """A predictor has been told to free its buffers."""
        model = self._models.living.get(id(predictor))
        if model and model.buffers:
            self._ended.append(model.buffers)


def _is_notable(totals: PredictorTotals, shapes: Shapes, size: int) -> bool:
    """Tell whether an input is the largest so far, or one of the new shapes that stand for all."""
    is_largest = size > _LARGER * totals.largest_size
    if is_largest:
        totals.largest_size = size
    if hash(shapes) in totals.shapes or totals.distinct_shapes < totals.next_close_shape:
        return is_largest
    totals.next_close_shape = totals.distinct_shapes * (1 + _CLOSE_SHARE)
    return True
