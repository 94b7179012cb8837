"""`PaddleAdapter`: subscribes to the calls that every Paddle program makes, and reports each to a `Loop`."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from paddle import in_dynamic_mode

from paddle_trainer.capture.layers import LayerProfile
from paddle_trainer.compat import entry_points
from paddle_trainer.compat.optimizers import OptimizerCalls
from paddle_trainer.compat.patching import Role, Subscriber
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call, PaddleLayer
from paddle_trainer.runtime.recursion import WRAPPERS_FRAMES, add_frames
from paddle_trainer.runtime.signals import with_handlers_allowed, with_handlers_held_back
from paddle_trainer.session.calls.adapter import CallAdapter
from paddle_trainer.session.calls.ended import is_explained
from paddle_trainer.session.calls.tracer import CallTracer
from paddle_trainer.session.loop import Loop

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class PaddleAdapter(Subscriber):
    """Follows the outermost calls of one thread: a layer inside a layer, or in backward, runs bare.

    Each method below tells the loop what comes, makes the program's call, and tells the loop what has been.
    """

    def __init__(self, loop: Loop, thread: threading.Thread) -> None:
        super().__init__(Role.TRACING, thread)
        self._own_thread = thread
        self.others = CallAdapter(CallTracer(loop, thread))
        self.loop, self.calls = loop, self.others.calls
        for entry_point, method in (
            (entry_points.CREATE_PARAMETER, self._build),
            (entry_points.LOAD, self._build),
            (entry_points.SAVE, self._save),
            (entry_points.LOADER_START, self._start_loader),
            (entry_points.LOADER_NEXT, self._load_batch),
            (entry_points.LAYER_CALL, self._call_layer),
            (entry_points.COMPILED_CALL, self._call_compiled),
            (entry_points.BACKWARD, self._run_backward),
            (entry_points.SCALED_STEP, self._step_scaled),
        ):
            harmless(entry_point.add)(self, self._hook(method))
        self._optimizers = OptimizerCalls(
            self, making=self._hook(self._make_optimizer), stepping=self._hook(self._step)
        )

    def report_to(self, loop: Loop) -> None:
        self.loop = loop
        self.calls = self.others.calls = CallTracer(loop, self._own_thread)

    def close(self) -> None:
        super().close()
        self.others.close()

    @contextlib.contextmanager
    def as_one_call(self) -> Iterator[None]:
        """Miss all the calls that the block makes."""
        before = self.is_in_a_call
        self.is_in_a_call = True
        try:
            with self.others.paused():
                yield
        finally:
            self.is_in_a_call = before

    def _hook(self, method: Call) -> Call:
        def hook(call: Call, /, *args: object, **kwargs: object) -> object:
            if not in_dynamic_mode():  # `to_static` compiles this into the program
                return call(*args, **kwargs)
            return with_handlers_held_back(self._follow, method, call, args, kwargs)

        return hook

    def _follow(self, method: Call, call: Call, args: Args, kwargs: Kwargs) -> object:
        lock = self.calls.loop_lock
        if not lock.acquire(blocking=False):  # another thread is opening a stage for its first call
            return with_handlers_allowed(call, *args, **kwargs)
        self.is_in_a_call = True
        add_frames(WRAPPERS_FRAMES)
        try:
            return method(call, args, kwargs)
        except StopIteration:
            raise
        except Exception as error:
            if not is_explained(error):
                self.loop.interrupt(error)
            raise
        finally:
            add_frames(-WRAPPERS_FRAMES)
            self.is_in_a_call = False
            lock.release()

    def _build(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        self.loop.begin_setting_up()
        return with_handlers_allowed(call, *args, **kwargs)

    def _save(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        if self.calls.journal.is_trace_full:
            return with_handlers_allowed(call, *args, **kwargs)
        with self.loop.apart("save"):
            return with_handlers_allowed(call, *args, **kwargs)

    def _start_loader(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        self.loop.begin_loading(None)
        iterator = with_handlers_allowed(call, *args, **kwargs)
        self.loop.end_loading(None, None)
        return iterator

    def _load_batch(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        [iterator] = args
        if self.calls.journal.is_trace_full:  # each epoch would end a stage
            return with_handlers_allowed(call, iterator)
        self.loop.begin_loading(iterator)
        try:
            batch = with_handlers_allowed(call, iterator)
        except StopIteration:
            self.loop.end_epoch()
            raise
        self.loop.end_loading(iterator, batch)
        return batch

    def _call_layer(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        return self._call_model(args[0], LayerProfile.call, call, args, kwargs)

    def _call_compiled(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        return self._call_model(None, LayerProfile.call_compiled, call, args, kwargs)

    def _call_model(self, layer: PaddleLayer | None, measure: Call, call: Call, args: Args, kwargs: Kwargs) -> object:
        """Follow a call. Of a program that only predicts, the loop is told only those that are measured closely."""
        loop, calls, session = self.loop, self.calls, self.loop.session
        is_full = calls.journal.is_trace_full
        call = functools.partial(with_handlers_allowed, call)
        opened = None
        if (loop.is_only_predicting or is_full) and calls.knows(args[0]):
            opened = calls.begin(args, kwargs, is_layer=True)
            if opened and (is_full or not (opened.is_close or opened.is_large)):
                return calls.make(opened, call, args, kwargs, is_followed=False)
        earlier_profile = session.profile
        inputs = (*args[1:], kwargs) if len(args) > 1 else kwargs
        if not loop.begin_call(layer, inputs):
            return call(*args, **kwargs)
        profile = session.profile
        if profile and profile is not earlier_profile:  # it has subscribed too late for this call
            call = functools.partial(measure, profile, call)
        if opened is None and session.stage == "test":
            opened = calls.begin(args, kwargs, is_layer=True)
        if opened:
            opened.is_slowed = profile is not None
        outputs = calls.make(opened, call, args, kwargs, is_followed=True) if opened else call(*args, **kwargs)
        loop.end_call(outputs)
        return outputs

    def _run_backward(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        self.calls.forget_trials()
        self.loop.begin_backward()
        result = with_handlers_allowed(call, *args, **kwargs)
        self.loop.end_backward()
        return result

    def _make_optimizer(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        self._optimizers.follow(type(args[0]))
        result = with_handlers_allowed(call, *args, **kwargs)
        self.loop.add_optimizer(args[0])
        return result

    def _step(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        return self._update(args[0], call, args, kwargs)

    def _step_scaled(self, call: Call, args: Args, kwargs: Kwargs) -> object:
        """After an overflow the scaler skips the optimizer, and it is a step all the same."""
        optimizer = args[1] if len(args) > 1 else kwargs.get("optimizer")
        return self._update(optimizer, call, args, kwargs)

    def _update(self, optimizer: Any, call: Call, args: Args, kwargs: Kwargs) -> object:
        self.is_in_a_call = False  # a closure runs passes inside
        self.calls.forget_trials()
        self.loop.begin_update(optimizer)
        try:
            result = with_handlers_allowed(call, *args, **kwargs)
        finally:
            self.loop.updates -= 1
        self.loop.end_update()
        return result
