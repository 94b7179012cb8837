"""The lever `offload_optimizer_state`."""

import contextlib
from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload


class OptimizerStateLever(Lever):
    """Keeps the optimizer's state on the host. It works on any code, and each update pays for it, so it comes last."""

    setting = "offload_optimizer_state"
    advice = "{settings} keeps the optimizer's state in host memory{saving}."
    has_formula = True
    needs_known_code = False

    def values(self, work: Workload) -> Sequence[Value]:
        if work.trains and work.on_accelerator and not work.layout.offloads_optimizer:
            return [None, True]
        return [None]

    def value_after_oom(self, work: Workload) -> Value:
        return None

    def applied(self, value: int, target: Target) -> Context:
        return contextlib.nullcontext()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        return Saving(0)
