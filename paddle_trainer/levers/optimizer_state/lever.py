"""The lever `offload_optimizer_state`."""

import contextlib
from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload


class OptimizerStateLever(Lever):
    """Keeps the optimizer's state on the host. It has no mechanism yet, and so offers no value."""

    setting = "offload_optimizer_state"
    advice = "{settings}{saving}."

    def values(self, work: Workload) -> Sequence[Value]:
        return [None]

    def applied(self, value: int, target: Target) -> Context:
        return contextlib.nullcontext()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        return Saving(0)
