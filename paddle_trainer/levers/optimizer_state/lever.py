"""The lever `offload_optimizer_state`."""

import contextlib
from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.optimizer_state.sizes import PIECES_AT_ONCE, adam_bytes, piece_bytes
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload


class OptimizerStateLever(Lever):
    """Keeps the optimizer's state on the host. It works on any code, and each update pays for it, so it comes last."""

    setting = "offload_optimizer_state"
    advice = "{settings} keeps the optimizer's state in host memory{saving}."
    has_formula = True
    rearranges = False
    needs_known_code = False

    def values(self, work: Workload) -> Sequence[Value]:
        if work.trains and work.on_accelerator and not work.layout.offloads_optimizer:
            return [None, True]
        return [None]

    def applied(self, value: int, target: Target) -> Context:
        target.offload_state()
        return contextlib.nullcontext()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        """The state is what rests beside the weights and gradients, and is taken to be no larger than Adam's."""
        gradients = max(moment.unmade_gradients for moment in memory.moments)
        beside = max(memory.resting - work.model.parameter_bytes - gradients, 0)
        state = min(beside, adam_bytes(work.model, work.layout) / work.layout.sharding_degree)
        return Saving(max(state - PIECES_AT_ONCE * piece_bytes(0), 0))  # the smallest pieces that visit

    def value_after_oom(self, work: Workload) -> Value:
        """A move of the other levers is taken back later, and this one never is. So the controller makes it apart."""
        return None

    def next_value(self, work: Workload) -> Value:
        if work.in_use.get(self.setting):
            return None
        return self.values(work)[-1]

    def lightest_value(self, work: Workload) -> Value:
        """It does nothing for a pass, so advice names it only where the state's size is known."""
        return None
