"""`CallAdapter`: subscribes to Paddle Inference, and to the layers that other threads call for prediction."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.compat import entry_points, inference
from paddle_trainer.compat.layer_state import has_parameters
from paddle_trainer.compat.patching import EveryThreadSubscriber, Role
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call
from paddle_trainer.session.calls.tracer import CallTracer


class CallAdapter:
    """Follows each thread's outermost calls. The layers of the thread that makes it are left to `PaddleAdapter`."""

    def __init__(self, calls: CallTracer) -> None:
        self.calls = calls
        self._pauses = 0
        self._predictors = EveryThreadSubscriber(Role.TRACING)
        self._layers = EveryThreadSubscriber(Role.TRACING)
        self._layers.is_in_a_call = True
        for entry_point, subscriber, hook in (
            (inference.PREDICTOR_RUN, self._predictors, self._run_predictor),
            (inference.RELEASE_BUFFERS, self._predictors, self._release_buffers),
            (entry_points.LAYER_CALL, self._layers, self._call_layer),
            (entry_points.COMPILED_CALL, self._layers, self._call_compiled),
        ):
            harmless(entry_point.add)(subscriber, hook)

    def close(self) -> None:
        self._predictors.close()
        self._layers.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Miss the calls of all threads."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def _run_predictor(self, call: Call, /, *args: object, **kwargs: object) -> object:
        opened = None if self._pauses else self.calls.begin(args, kwargs, is_layer=False)
        if opened is None:
            return call(*args, **kwargs)
        return self.calls.make(opened, call, args, kwargs, is_followed=False)

    def _release_buffers(self, call: Call, /, *args: object) -> object:
        self.calls.note_release(args[0])
        return call(*args)

    def _call_layer(self, call: Call, /, *args: Any, **kwargs: object) -> object:
        return self._call_model(call, args, kwargs, is_predicting=bool(self._is_predicting(args[0])))

    def _call_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        return self._call_model(call, args, kwargs, is_predicting=not paddle.is_grad_enabled())

    @harmless
    def _is_predicting(self, layer: Any) -> bool:
        if layer.training and paddle.is_grad_enabled():
            return False
        return self.calls.knows(layer) or has_parameters(layer)

    def _call_model(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_predicting: bool) -> object:
        if not paddle.in_dynamic_mode():  # `to_static` compiles this into the program
            return call(*args, **kwargs)
        self._layers.is_in_a_call = True
        try:
            opened = self.calls.begin(args, kwargs, is_layer=True) if is_predicting and not self._pauses else None
            if opened is None:
                return call(*args, **kwargs)
            return self.calls.make(opened, call, args, kwargs, is_followed=False)
        finally:
            self._layers.is_in_a_call = False
