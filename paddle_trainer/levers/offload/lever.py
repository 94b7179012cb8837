"""The lever `offload_activations`."""

from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload


class OffloadLever(Lever):
    """Moves the tensors that are saved for backward off the device, when that is nearly full.

    It works on any code, and costs nothing while a batch fits. So it is also on whenever no lighter choice is left.
    """

    setting = "offload_activations"
    advice = "{settings} moves activations off the device when it is nearly full{saving}."
    is_forecast = False  # a probe is too small to fill the device
    needs_known_code = False
    is_last_resort = True
    replaces = "recompute_layers"  # a block's replay needs room of its own

    def values(self, work: Workload) -> Sequence[Value]:
        if work.trains:
            return [None, True]
        return [None]

    def applied(self, value: int, target: Target) -> Context:
        return target.offloading()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        return Saving(memory.body)

    def may_change(self, asked: Value) -> bool:
        return asked is not False

    def value_after_oom(self, work: Workload) -> Value:
        return self.values(work)[-1]

    def next_value(self, work: Workload) -> Value:
        """Copies block, so any other lever is faster, and is advised instead."""
        return None
