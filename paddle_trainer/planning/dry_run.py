"""Takes probes through a trainer's own code, set up as `train()` will set it up, and leaves the trainer as it was."""

import contextlib
import copy
import gc
import inspect
from collections.abc import Iterator
from functools import partial

import paddle

from paddle_trainer.compat.autograd import SavedGradients, is_trained
from paddle_trainer.compat.dry_wrapping import is_wrapped, wrapped_with_aliases
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.optimizers import never_stepping
from paddle_trainer.compat.parallel import clear_gradients, drop_gradient_shards, without_synchronising
from paddle_trainer.compat.pipelines import forget_pipeline_state
from paddle_trainer.compat.random_state import preserved_paddle_random_state, preserved_random_state
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.device_errors import followed_by
from paddle_trainer.levers.replay.snapshots import writes_undone
from paddle_trainer.nesting import copied
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.copies import on_a_copy
from paddle_trainer.planning.lockstep import Lockstep
from paddle_trainer.protocols import Batch, Call, Tensor, UpstreamTrainer


@contextlib.contextmanager
def before_first_batch(trainer: UpstreamTrainer) -> Iterator[None]:
    """Set up a budget's probes inside `train`. They run only code that keeps no state, and no gradient exists yet."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved_paddle_random_state())
        if Layout.of_trainer(trainer).sharding_stage:  # its gradients lie in buffers that must stay
            stack.enter_context(_gradients_kept([]))
            stack.enter_context(followed_by(partial(clear_gradients, trainer)))
        else:
            stack.enter_context(_gradients_kept(trainer.model.parameters()))
        stack.enter_context(without_synchronising(trainer.model_wrapped))
        yield


@contextlib.contextmanager
def dry_run(trainer: UpstreamTrainer) -> Iterator[None]:
    """Set up the probes of `plan_memory`. Inside, the trainer is a copy with no callbacks, and no optimizer steps."""
    # The user's code may reach any model of the program.
    parameters = [each for each in gc.get_objects() if issubclass(type(each), paddle.Tensor) and each.persistable]
    with (
        preserved_random_state(),
        on_a_copy(trainer) as tensors,
        writes_undone([*parameters, *tensors]),
        _gradients_kept(list(filter(is_trained, [*parameters, *tensors]))),
    ):
        for name in ("args", "callback_handler", "control", "lr_scheduler"):
            setattr(trainer, name, copy.copy(getattr(trainer, name)))
        trainer.callback_handler.callbacks = []
        trainer.state = copy.deepcopy(trainer.state)
        if trainer.optimizer is None:
            trainer.create_optimizer_and_scheduler(num_training_steps=max(trainer.args.max_steps, 1))
        trainer.optimizer = never_stepping(trainer.optimizer)  # an overridden `training_step` may step it
        yield


@contextlib.contextmanager
def wrapped_for_training(trainer: UpstreamTrainer, lockstep: Lockstep) -> Iterator[list[Tensor]]:
    """Wrap the model as `train()` will. Use it inside `dry_run`, which gives the trainer its optimizer back.

    It yields the parameters that are set aside meanwhile, because the wrappers have aliases of them.
    """
    layout = Layout.of_trainer(trainer)
    set_aside = []
    with contextlib.ExitStack() as stack:
        if is_wrapped(trainer):
            if layout.sharding_stage >= 2:  # a probe's gradients would be summed into the real shards
                raise PlanningError(
                    tr("Under sharding stage{stage}, plan before the first train().", stage=layout.sharding_stage)
                )
        elif layout.world_size > 1 or layout.precision != "float32":
            set_aside = trainer.model.parameters()
            with lockstep.without_broadcasts():
                stack.enter_context(wrapped_with_aliases(trainer))
        if isinstance(trainer.model_wrapped, paddle.DataParallel):  # its all-reduce is calculated
            stack.enter_context(trainer.model_wrapped.no_sync())
        yield set_aside


class ProbeStep:
    """Takes one batch through the trainer's `training_step`.

    A pipeline and `EmbeddingTrainer` keep batches, and run them at the end of an accumulation. So the batch is given to
    the trainer as often as it takes for backward to run.
    """

    def __init__(self, trainer: UpstreamTrainer, lockstep: Lockstep) -> None:
        self.model = trainer.model_wrapped
        self.lockstep = lockstep
        self.batches = 1  # that the trainer holds at once
        self._trainer = trainer
        self._layout = Layout.of_trainer(trainer)
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._takes_step_number = "step_control" in inspect.signature(trainer.training_step).parameters
        self._has_run_backward = False

    def __call__(self, batch: Batch) -> None:
        with self.lockstep.one_pass(), BACKWARD.subscribed(self._note_backward, outermost=True):
            if self._layout.pipeline_degree > 1:
                self._run_pipeline(batch)
            else:
                self._run_until_backward(batch)
        if self._layout.sharding_stage == 3 and self._accumulation == 1:
            drop_gradient_shards(self.model)

    def _run_until_backward(self, batch: Batch) -> None:
        self._has_run_backward = False
        for number in range(self._accumulation):
            self._training_step(batch, number)
            if self._has_run_backward:
                self.batches = number + 1
                return
        raise PlanningError(
            tr("No forecast: this trainer's training_step ran no backward pass, so it made no gradient.")
        )

    def _run_pipeline(self, batch: Batch) -> None:
        self.batches = self._accumulation
        forget_pipeline_state(self._trainer)
        try:
            for number in range(self._accumulation):
                self._training_step(batch, number)
        finally:
            forget_pipeline_state(self._trainer)

    def _training_step(self, batch: Batch, number: int) -> None:
        if self._takes_step_number:
            self._trainer.training_step(self.model, copied(batch), step_control=number)
        else:
            self._trainer.training_step(self.model, copied(batch))

    def _note_backward(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self._has_run_backward = True
        return call(*args, **kwargs)


@contextlib.contextmanager
def _gradients_kept(parameters: list[Tensor]) -> Iterator[None]:
    saved = SavedGradients(parameters)
    had_gradients_on = paddle.is_grad_enabled()
    paddle.set_grad_enabled(True)
    with followed_by(saved.restore):
        try:
            yield
        finally:
            paddle.set_grad_enabled(had_gradients_on)  # a failed backward can leave it off
