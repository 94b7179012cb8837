"""The least that a step of training needs, however light its pass. No retry can get below it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from paddle_trainer.analysis.wording import Message, say_to_this_program
from paddle_trainer.capture.census import held_models, take_census
from paddle_trainer.compat import optimizer_state
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.optimizers import has_stepped, innermost, parameters_of
from paddle_trainer.compat.parallel import densely_trained
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.optimizer_state.hosting import is_hosted
from paddle_trainer.levers.optimizer_state.offloader import bytes_to_come
from paddle_trainer.protocols import Tensor, UpstreamTrainer
from paddle_trainer.spelling import spelled
from paddle_trainer.units import FLOAT32_BYTES


class Floor(NamedTuple):
    """In bytes on the device. Until the first update, each weight that is not frozen is taken to get a gradient."""

    room: float
    weights: int
    made_gradients: int
    unmade_gradients: int
    new_gradient: int  # backward makes each gradient anew before it adds it, and this is the largest
    state: int  # with what has yet to be made
    can_state_leave: bool

    @classmethod
    def of(cls, trainer: UpstreamTrainer, room: float, *, can_state_leave: bool) -> "Floor":
        layout = Layout.of_trainer(trainer)
        census = take_census(trainer.model, trainer.optimizer, current_device(), held_models(trainer))
        unmade, new_gradient = 0, 0
        if layout.sharding_stage < 2:  # where ranks share the gradients out, only those that exist count
            trained = densely_trained(trainer.model)
            if trainer.optimizer is None or not has_stepped(trainer.optimizer):
                unmade = max(_gradient_bytes(trained, layout) - census.gradients, 0)
            if not getattr(trainer.args, "release_grads", False):
                new_gradient = max(map(bytes_of, trained), default=0)
        state = census.optimizer + state_to_come(trainer, may_guess=False)
        return cls(room, census.parameters, census.gradients, unmade, new_gradient, state, can_state_leave)

    @property
    def without_state(self) -> int:
        return self.weights + self.made_gradients + self.unmade_gradients + self.new_gradient

    @property
    def fits(self) -> bool:
        return self.without_state + self.state <= self.room

    @property
    def is_hopeless(self) -> bool:
        """Whether it cannot fit, whatever the levers do."""
        if self.can_state_leave:
            return self.without_state > self.room
        return not self.fits

    def explain(self, *, is_forbidden: bool) -> str:
        """Say why a hopeless job is. `is_forbidden` if only the user's argument keeps the state on the device."""
        sizes = {
            Phrase("weights"): self.weights,
            Phrase("gradients of those that are not frozen"): self.made_gradients + self.unmade_gradients,
            Phrase("the largest gradient once more in backward"): self.new_gradient,
        }
        if not self.can_state_leave:
            sizes[Phrase("optimizer state")] = self.state
        remedy = say_to_this_program(Message("needs_less.state"))
        if is_forbidden and self.without_state <= self.room:
            setting = spelled("offload_optimizer_state", True)
            remedy = tr("Set {setting}, which keeps the state in host memory.", setting=setting)
        return tr(
            "No lighter pass can help: a step needs {needed:bytes} before any activation ({parts:commas}), and there "
            "is room for {room:bytes}. {remedy}",
            needed=sum(sizes.values()),
            parts=named_sizes(sizes),
            room=int(self.room),
            remedy=remedy,
        )


def named_sizes(sizes: Mapping[Phrase, int]) -> list[str]:
    """Word each part that takes any memory, as in "weights 2.0 MiB"."""
    return [tr("{name} {size:bytes}", name=name, size=size) for name, size in sizes.items() if size]


def _gradient_bytes(trained: list[Tensor], layout: Layout) -> int:
    if layout.master_gradients:
        return FLOAT32_BYTES * sum(math.prod(parameter.shape) for parameter in trained)
    return sum(map(bytes_of, trained))


def state_to_come(trainer: UpstreamTrainer, *, may_guess: bool) -> int:
    """Count the state that this rank's optimizer has yet to put on the device. The user's own code is not asked."""
    layout, optimizer = Layout.of_trainer(trainer), trainer.optimizer
    if optimizer is None or layout.offloads_optimizer:
        return 0
    optimizer = innermost(optimizer)
    if not optimizer_state.is_paddles(optimizer) or is_hosted(optimizer) or has_stepped(optimizer):
        return 0
    if not (may_guess or optimizer_state.makes_state_in_known_code(optimizer)):
        return 0
    # Each stage of sharding gives the optimizer another kind of list.
    parameters = trainer.model.parameters() if layout.sharding_stage else parameters_of(optimizer)
    trained = [parameter for parameter in parameters if not parameter.stop_gradient]
    return bytes_to_come(optimizer, trained, shards=layout.sharding_degree)
