"""The lever `offload_activations`."""

from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Effort, Saving, StepMemory, Workload

# The room that the cap keeps, and that a forecast must leave it. benchmarks/cap.py checks these.
TEMPORARIES = 4  # tensors as large as the largest, which an operator and its gradient may make before our next turn
SPARE = 0.05  # of the room for tensors
BESIDE_A_CACHE = 2  # times the room that is kept free otherwise
_HOOKS = 1.0  # of an operator's own time, for what it saves. benchmarks/budgets.py checks the picks that follow.


class OffloadLever(Lever):
    """Moves the tensors that are saved for backward off the device, when that is nearly full.

    It works on any code, and costs nothing while a batch fits. So it is also on whenever no lighter choice is left.
    """

    setting = "offload_activations"
    advice = "{settings} moves activations off the device when it is nearly full{saving}."
    is_forecast = False  # a probe is too small to fill the device, so what it saves is calculated
    rearranges = False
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

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        """The copies are not among it, since how much must move depends on the limit."""
        return Effort(operators=_HOOKS * plain.operators)

    def may_change(self, asked: Value) -> bool:
        return asked is not False

    def value_after_oom(self, work: Workload) -> Value:
        return self.values(work)[-1]

    def next_value(self, work: Workload) -> Value:
        """What it saves depends on the limit, so the other levers are advised instead, unless they stand aside."""
        if work.layout.fleet_model and not work.in_use.get(self.setting):
            return self.values(work)[-1]
        return None
