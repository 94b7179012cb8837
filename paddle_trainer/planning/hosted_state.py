"""Works out what a device holds of the optimizer's state while that lives on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import paddle

from paddle_trainer.compat.optimizers import ParameterShape, state_sizes
from paddle_trainer.levers.choice import OFFLOAD_STATE
from paddle_trainer.levers.optimizer_state.sizes import PIECES_AT_ONCE, piece_bytes
from paddle_trainer.planning.allocator import aligned
from paddle_trainer.protocols import Optimizer
from paddle_trainer.units import FLOAT32_BYTES

_TENSORWISE = "tensorwise_offload_optimizer"
_COUNTER_BYTES = 8  # at most. A tensor of one element stays where it is.


class ParameterState(NamedTuple):
    """The bytes that an optimizer keeps for one parameter."""

    moments: int
    master: int  # the weight in float32
    counters: int

    @classmethod
    def of(
        cls, optimizer: Optimizer, elements: int, dtype: object, *, is_cuda: bool, alignment: int = 1
    ) -> "ParameterState":
        def sizes_for(dtype: object) -> list[int]:
            return state_sizes(optimizer, [ParameterShape("weight@forecast", [elements], dtype)], is_cuda=is_cuda)

        sizes = sizes_for(dtype)
        total = sum(aligned(size, alignment) for size in sizes)
        counters = sum(aligned(size, alignment) for size in sizes if size <= _COUNTER_BYTES)
        master = 0
        if len(sizes) > len(sizes_for(paddle.float32)):
            master = aligned(FLOAT32_BYTES * elements, alignment)
        return cls(max(total - counters - master, 0), master, counters)

    @property
    def movable(self) -> int:
        return self.moments + self.master

    @property
    def total(self) -> int:
        return self.movable + self.counters

    def share(self, ranks: int) -> "ParameterState":
        return ParameterState(math.ceil(self.moments / ranks), math.ceil(self.master / ranks), self.counters)


class HostedState(NamedTuple):
    """In bytes."""

    on_host: int
    on_device: int  # between updates
    in_update: int  # the most that visits the device at one time

    @classmethod
    def of(
        cls, switch: str, states: Sequence[ParameterState], largest_parameter: int, *, is_elementwise: bool = True
    ) -> "HostedState":
        """`switch` is the argument that offloads: `offload_optimizer_state`, or upstream's own."""
        on_host = sum(state.movable for state in states)
        in_update = on_host
        if switch == _TENSORWISE:  # the first update makes all master weights on the device
            in_update = sum(state.master for state in states) + max((state.moments for state in states), default=0)
        elif switch == OFFLOAD_STATE:
            in_update = min(PIECES_AT_ONCE * piece_bytes(largest_parameter), on_host)
            if not is_elementwise:
                in_update = max([in_update, *(state.movable for state in states)])
        return cls(on_host, sum(state.counters for state in states), in_update)
