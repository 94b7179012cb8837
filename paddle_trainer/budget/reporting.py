"""Says once what a budget does and what that costs, and gives an open trace the figures of each pass."""

import logging
import time

import paddle

from paddle_trainer.budget.limit import ProgramCap
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.log import logger
from paddle_trainer.session.tracer import open_session
from paddle_trainer.trace.records import Offload
from paddle_trainer.units import format_bytes, format_duration

_said: set[str] = set()  # by the whole process, which may open a budget for each step


def say_once(topic: str, level: int, message: str) -> None:
    if topic not in _said:
        _said.add(topic)
        if paddle.distributed.get_world_size() > 1:
            message = f"Rank {paddle.distributed.get_rank()}: {message}"
        logger.log(level, "%s", message)


class BudgetLog:
    def __init__(self) -> None:
        self._pass_began = 0

    def begin(self, limit: ProgramCap) -> None:
        self._pass_began = time.perf_counter_ns()
        size = format_bytes(limit.ceiling.bytes)
        what = "this process" if limit.device.is_cpu else f"this process on {limit.device}"
        say_once("begin", logging.INFO, f"Keeping {what} within {size}. Nothing moves until that is nearly full.")

    def end_pass(self, limit: ProgramCap, activations: Offloader, state: StateOffloader) -> None:
        began, self._pass_began = self._pass_began, time.perf_counter_ns()
        state_bytes, state_time = state.take_moved()
        if not (activations.moved_bytes or state_bytes):
            return
        session = open_session()
        if session:
            wall = activations.nanoseconds + state_time
            session.add(
                Offload(step=session.step, activations=activations.moved_bytes, wall=wall, optimizer=state_bytes)
            )
        if activations.moved_bytes:
            place = f"a file in {limit.folder}" if limit.device.is_cpu else "the host"
            say_once(
                "activations",
                logging.INFO,
                f"Memory is nearly full: offloaded {format_bytes(activations.moved_bytes)} of activations to {place}. "
                f"That took {format_duration(activations.nanoseconds)} of a pass of "
                f"{format_duration(self._pass_began - began)}, and changes no result.",
            )
        if state_bytes:
            size, duration = format_bytes(state_bytes), format_duration(state_time)
            say_once("state", logging.INFO, f"Copying {size} of the optimizer's state took {duration} of an update.")
