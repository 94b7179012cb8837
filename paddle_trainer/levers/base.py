"""What every lever has. A new one subclasses `Lever`, and is added to `LEVERS`.

Advice reads the list on machines that have no Paddle. So a lever imports its mechanism inside the method that uses it.
"""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paddle_trainer.layout import Layout
from paddle_trainer.levers.pricing import Effort, Saving, StepMemory, Workload
from paddle_trainer.log import logger
from paddle_trainer.protocols import PaddleLayer, UpstreamTrainer

Value = int | None  # of a lever's argument. None, 0 and False all mean that the lever is off.
Context = contextlib.AbstractContextManager[object]


@dataclass(frozen=True)
class Target:
    """What a lever is applied to. A bare model is enough; a running job fills in the rest."""

    model: PaddleLayer
    trainer: UpstreamTrainer | None = None
    user_code: str | None = None  # names the user's own code in the step, if there is any
    has_room_for: Callable[[int], bool] = lambda size: True  # so many more bytes, once all activations have left
    offloading: Callable[[], Context] = contextlib.nullcontext  # holds a pass under the job's memory limit
    offload_state: Callable[[], bool] = lambda: False  # moves the optimizer's state to the host, for good
    warn: Callable[[str], None] = logger.warning


class Precaution(NamedTuple):
    """A value without which a batch is sure not to fit."""

    value: int
    reason: str  # a sentence for the log


class Lever(abc.ABC):
    """One way to lower a step's peak. It has no state, and is set by one argument."""

    setting: str  # the argument's name
    advice: str  # one sentence, with places for {settings} and {saving}
    off: Value = None  # how the argument reads when the lever is not used
    is_lighter_when_smaller = False
    is_forecast = True  # whether probes see what it saves, so that a budget can pick it ahead
    has_formula = False  # whether one set of probes forecasts all its values. If not, each value is probed.
    needs_known_code = True  # if so, it is chosen for the user only while none of their code runs in the step
    rearranges = True  # if not, it only moves bytes, and changes no operator
    is_last_resort = False  # if so, it is on for any pass that could not be run again with a lighter choice
    replaces: str | None = None  # the setting whose place it takes, once that is at its end
    shrinks_a_block = False  # whether it makes the tensors of one sample in one block smaller

    # What a lever must define

    @abc.abstractmethod
    def values(self, work: Workload) -> Sequence[Value]:
        """List the values that may be chosen for the user, from the fastest to the lightest.

        The first changes nothing. It is the only one where the lever cannot apply.
        """

    @abc.abstractmethod
    def applied(self, value: int, target: Target) -> Context:
        """Return a context that applies the lever to the forward and backward passes inside it."""

    @abc.abstractmethod
    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        """Return its price in bytes: what going to this value takes off the peak."""

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        """Return its price in time: what it adds to a pass whose allocations show the `plain` effort."""
        return Effort()

    # Where it applies

    def stands_aside(self, layout: Layout) -> bool:
        """Tell whether offloading takes its place, even if the user has asked for it.

        PaddleFleet's layers free their inputs and write gradients themselves, and no test can run them.
        """
        return self.rearranges and layout.fleet_model

    def check(self, value: int, trainer: UpstreamTrainer) -> None:  # noqa: B027
        """Raise, with the reason, if the user has asked for a value that is sure not to work."""

    def has_effect(self, *, trains: bool, needs_logits: bool) -> bool:
        """Tell whether it does anything for this kind of pass. Evaluation keeps no activations."""
        return trains

    def may_change(self, asked: Value) -> bool:
        """Tell whether it may be set for a user who gave the argument as `asked`."""
        return asked is None

    def is_refusal(self, error: Exception) -> bool:
        """Tell whether an error from a pass means that the lever does not work on this job."""
        return False

    # Which value comes next

    def value_after_oom(self, work: Workload) -> Value:
        """Return the value to retry with after an OOM, or None if there is no lighter one."""
        in_use = self.lightness(work.in_use.get(self.setting))
        for value in self.values(work)[1:]:
            if self.lightness(value) > in_use:
                return value
        return None

    def is_next_value_cheap(self, work: Workload) -> bool:
        """Tell whether `value_after_oom` costs next to no time. Such moves are tried first."""
        return False

    def precaution(self, work: Workload, target: Target) -> Precaution | None:
        """Return what a batch needs that could not be run again after an OOM."""
        return None

    def equally_fast(self, value: int, values: Sequence[Value]) -> Sequence[int]:
        """List the heavier values that take the same time as this one of `values`, the nearest first."""
        return ()

    def next_value(self, work: Workload) -> Value:
        """Return the value that advice names, or None if the lever cannot apply or is at its end."""
        return self.value_after_oom(work)

    def lightest_value(self, work: Workload) -> Value:
        """Return the value that advice names when nothing tells how much is too much."""
        return self.next_value(work)

    def lightness(self, value: Value) -> float:
        """Return a key that sorts values from off to the lightest."""
        if not value:
            return 0
        if self.is_lighter_when_smaller:
            return 1 / value
        return value
