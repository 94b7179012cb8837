"""Decides when a trainer's optimizer keeps its state on the host, and takes checkpoints past the device."""

import contextlib
from collections.abc import Callable

from paddle_trainer.arguments import adapting_setting, option
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import optimizer_state
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.optimizers import innermost
from paddle_trainer.fitting.floor import Floor, state_to_come
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.levers.optimizer_state.hosting import is_hosted
from paddle_trainer.levers.optimizer_state.loading import loading_to_host, saving_from_host
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.log import logger
from paddle_trainer.protocols import Call, UpstreamTrainer
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import Offload

_SETTING = "offload_optimizer_state"
_SPARE = 0.05  # of the room, for the allocator's gaps and the lightest pass


class StateOffload:
    """Hooks `offload_optimizer_state` into a trainer. Each hook is named after the trainer's method.

    Unless the user has set it, the state leaves only when it cannot be made on the device, or `move_out` is called.
    It never comes back.
    """

    def __init__(self, trainer: UpstreamTrainer, session: Session, ceiling: Callable[[], Ceiling]) -> None:
        self.is_promised = False  # whether a forecast has found room for this step, with the state where it is
        self._trainer = trainer
        self._session = session
        self._ceiling = ceiling
        self._offloader = StateOffloader(self._must_leave)
        self._first_overhead: int | None = None

    @property
    def is_on(self) -> bool:
        """Also once the state has left, whatever the arguments say since, as checkpoints must go past the device."""
        return self._is_asked_for or self._offloader.is_on

    def move_out(self) -> bool:
        """Keep the state on the host from now on, if that is allowed. Return whether any has left the device."""
        if self._is_hosted or not self._may_leave:
            return False
        if self._trainer.optimizer is not None:
            self._offloader.follow(self._trainer.optimizer)
        return self._offloader.move_out()

    def floor(self) -> Floor:
        """Measure what a step cannot do without."""
        optimizer = self._trainer.optimizer
        can_leave = self._may_leave and not (optimizer and optimizer_state.why_state_stays(innermost(optimizer)))
        return Floor.of(self._trainer, self._room(), can_state_leave=can_leave)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        if not self._is_hosted:  # a new optimizer gets a new decision
            self._offloader = StateOffloader(self._must_leave)
        self.is_promised = False
        self._first_overhead = None
        adapts = adapting_setting(self._trainer.args)
        if adapts:
            self._first_overhead = self._ceiling().overhead
        if option(self._trainer.args, _SETTING):
            self._start()
        try:
            with self._offloader.following() if self._may_leave else contextlib.nullcontext():
                return call(*args, **kwargs)
        except Exception as error:
            if adapts and is_out_of_memory(error):
                self._explain_if_hopeless(error)
            raise

    def _maybe_log_save_evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        """Upstream calls it after each update."""
        size, nanoseconds = self._offloader.take_moved()
        if size:
            step = self._trainer.state.global_step
            self._session.add(Offload(step=step, activations=0, optimizer=size, wall=nanoseconds))
        return call(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, call: Call, *args: object, **kwargs: object) -> object:
        """Decide before a file is read. Only some of upstream's formats go through `paddle.load`."""
        has_checkpoint = any([*args, *kwargs.values()])
        if has_checkpoint and self._may_leave and self._must_load_to_host():
            self.move_out()
        with loading_to_host() if self._is_hosted else contextlib.nullcontext():
            return call(*args, **kwargs)

    def _save_checkpoint(self, call: Call, *args: object, **kwargs: object) -> object:
        with saving_from_host() if self._is_hosted else contextlib.nullcontext():
            return call(*args, **kwargs)

    @property
    def _is_asked_for(self) -> bool:
        args = self._trainer.args
        return bool(option(args, _SETTING) or adapting_setting(args))

    @property
    def _may_leave(self) -> bool:
        return self._is_asked_for and option(self._trainer.args, _SETTING) is not False and self._has_somewhere_to_go

    @property
    def _has_somewhere_to_go(self) -> bool:
        return not (current_device().is_cpu or Layout.of_trainer(self._trainer).offloads_optimizer)

    @property
    def _is_hosted(self) -> bool:
        optimizer = self._trainer.optimizer
        return optimizer is not None and is_hosted(innermost(optimizer))

    def _start(self) -> None:
        switch = Layout.of_trainer(self._trainer).upstream_offload
        if switch:
            logger.warning(
                tr("offload_optimizer_state does nothing beside {switch}, which moves the state itself.", switch=switch)
            )
        elif current_device().is_cpu:
            logger.warning(
                tr("offload_optimizer_state does nothing on a CPU, where the state is in host memory already.")
            )
        self.move_out()

    def _must_load_to_host(self) -> bool:
        return self._offloader.is_leaving_before(state_to_come(self._trainer, may_guess=True))

    def _must_leave(self, size: int) -> bool:
        if self.is_promised:
            return False
        floor = self.floor()
        needed = (get_recorder().live_bytes() or 0) + size + floor.new_gradient
        if not floor.made_gradients:  # a checkpoint is being loaded
            needed += floor.unmade_gradients
        return needed > (1 - _SPARE) * floor.room

    def _room(self) -> float:
        """After a failure, gaps in the heap pass for overhead."""
        ceiling = self._ceiling()
        if self._first_overhead is None:
            return ceiling.bytes - ceiling.overhead
        return ceiling.bytes - min(ceiling.overhead, self._first_overhead)

    def _explain_if_hopeless(self, error: Exception) -> None:
        """Add to the error's message. It keeps its class and its words, which a post-mortem reads."""
        floor = self.floor()
        if floor.is_hopeless:
            is_forbidden = self._has_somewhere_to_go and not self._may_leave
            error.args = (f"{error}\n\n{floor.explain(is_forbidden=is_forbidden)}",)
