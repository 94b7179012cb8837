"""Runs `train`, `evaluate` and `predict` as stages that end however the call does."""

from functools import partial
from typing import Any

from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.tracing import Tracing
from paddle_trainer.training.tracker import TrainerMemoryTracker


class StageHooks:
    def __init__(self, hooks: Hooks, tracker: TrainerMemoryTracker, tracing: Tracing) -> None:
        self._tracker = tracker
        self._tracing = tracing
        self._evaluated = False
        for method, stage in (("train", "train"), ("evaluate", "eval"), ("predict", "test")):
            hooks.around(method, partial(self._stage, stage))
        hooks.around("evaluation_loop", self._evaluation_loop)
        hooks.around("log", self._log)

    def _stage(self, stage: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._tracker._holding(stage):
            try:
                result = call(*args, **kwargs)
            except BaseException as error:
                self._tracing.failed(error)
                raise
            finally:
                self._evaluated = False
            # An override that never calls upstream's method has not stopped the stage.
            metrics = getattr(result, "metrics", result)
            self._tracker.stop_and_update_metrics(metrics if isinstance(metrics, dict) else None, stage)
            return result

    def _evaluation_loop(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._evaluated = self._tracker._innermost_stage == "eval"
        return result

    def _log(self, call: Call, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._evaluated:
            # Upstream logs evaluation's metrics before it stops the tracker. Stopping first gets ours into the log.
            self._evaluated = False
            self._tracker.stop_and_update_metrics(logs, "eval")
        return call(logs, *args, **kwargs)
