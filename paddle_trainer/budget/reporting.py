"""Says once what a budget does and what that costs, and gives an open trace the figures of each pass."""

import logging
import time

import paddle

from paddle_trainer.budget.limit import ProgramCap
from paddle_trainer.language import Phrase
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.log import logger
from paddle_trainer.session.tracer import open_session
from paddle_trainer.trace.records import Offload

_said: set[str] = set()  # by the whole process, which may open a budget for each step


def say_once(topic: str, level: int, message: Phrase) -> None:
    if topic not in _said:
        _said.add(topic)
        if paddle.distributed.get_world_size() > 1:
            message = Phrase("Rank {rank}: {message}", rank=paddle.distributed.get_rank(), message=message)
        logger.log(level, "%s", message.say())


class BudgetLog:
    def __init__(self) -> None:
        self._pass_began = 0

    def begin(self, limit: ProgramCap) -> None:
        self._pass_began = time.perf_counter_ns()
        size = limit.ceiling.bytes
        message = Phrase(
            "Keeping this process within {size:bytes}. Nothing moves until that is nearly full.", size=size
        )
        if not limit.device.is_cpu:
            message = Phrase(
                "Keeping this process on {device} within {size:bytes}. Nothing moves until that is nearly full.",
                device=str(limit.device),
                size=size,
            )
        say_once("begin", logging.INFO, message)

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
            place = Phrase("a file in {folder}", folder=limit.folder) if limit.device.is_cpu else Phrase("the host")
            message = Phrase(
                "Memory is nearly full: offloaded {size:bytes} of activations to {place}. That took {time:duration} of "
                "a pass of {whole:duration}, and changes no result.",
                size=activations.moved_bytes,
                place=place,
                time=activations.nanoseconds,
                whole=self._pass_began - began,
            )
            say_once("activations", logging.INFO, message)
        if state_bytes:
            message = Phrase(
                "Copying {size:bytes} of the optimizer's state took {time:duration} of an update.",
                size=state_bytes,
                time=state_time,
            )
            say_once("state", logging.INFO, message)
