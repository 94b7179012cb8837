"""`Loop`: works out the stages, steps and passes of a program with no Trainer, from the calls that it makes."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.capture.census import Tally
from paddle_trainer.capture.fields import Fields, fields_of_call
from paddle_trainer.compat import errors
from paddle_trainer.compat.device import Device, working_on
from paddle_trainer.compat.loaders import LoaderSettings, data_set_of, settings_of
from paddle_trainer.compat.optimizers import parameters_of
from paddle_trainer.log import harmless
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Optimizer, PaddleLayer, Tensor
from paddle_trainer.session.discovery import FoundProgram, Living
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import Setup

Use = tuple[int, bool, bool]  # a model's identity, whether it is in training mode, and whether gradients are on
_EVALUATING = ("eval", "test")


def _needs_post_mortem(error: BaseException) -> bool:
    return errors.cause_of(error)[0] in ("out_of_memory", "worker_died")


def _is_paddles(optimizer: object) -> bool:
    return isinstance(optimizer, paddle.optimizer.Optimizer)


def _fields(layer: PaddleLayer | None, inputs: Any, batch: object) -> Fields:
    """`inputs` are a call's positional arguments followed by the dict of its keywords, or else that dict alone."""
    if isinstance(inputs, tuple):
        return fields_of_call(layer, inputs[:-1], inputs[-1], batch)
    return fields_of_call(layer, (), inputs, batch)


class _Uses:
    """Tells a call for training from one for evaluation, before it runs.

    A teacher runs without gradients, and some programs train in evaluation mode. So the first step shows what belongs.
    """

    def __init__(self, program: FoundProgram) -> None:
        self.since_backward: dict[int, Use] = {}
        self._program = program
        self._in_training: set[Use] | None = None  # until the first backward

    def is_training(self, layer: PaddleLayer | None) -> bool:
        """Whether this call is for training. None is a compiled function."""
        has_gradients = paddle.is_grad_enabled()
        use = self.since_backward[id(layer)] = (id(layer), layer is None or layer.training, has_gradients)
        if self._in_training is not None:
            return all(use) or use in self._in_training
        if not self._program.optimizers.all():
            return False
        return has_gradients or (layer is not None and not self._program.is_the_only_one_trained(layer))

    def led_to_backward(self) -> None:
        if self._in_training is None:
            self._in_training = set()
        self._in_training.update(self.since_backward.values())
        self.since_backward.clear()


class _Turns:
    """Tells when a step ends: once each optimizer has had its turn. One that misses its turn is not awaited again."""

    def __init__(self) -> None:
        self.taken: set[int] = set()  # the optimizers that have stepped, by identity
        self._awaited: Living[Optimizer] = Living()

    def expect(self, optimizer: Optimizer) -> None:
        """Await this optimizer, in place of any earlier one of the same parameters."""
        own = set(map(id, parameters_of(optimizer)))
        others = (other for other in self._awaited.all() if own.isdisjoint(map(id, parameters_of(other))))
        self._awaited = Living([*others, optimizer])

    def give_up_waiting(self, optimizers: list[Optimizer]) -> None:
        self._awaited = Living(each for each in optimizers if id(each) in self.taken)

    @property
    def are_over(self) -> bool:
        return self.taken.issuperset(map(id, self._awaited.all()))


class Loop:
    """Tells a session where a program is.

    A pass runs from a model's first call to the end of backward. Evaluation lasts until its loader is spent, or until a
    call for training.
    """

    def __init__(self, program: FoundProgram) -> None:
        self.program = program
        self.session = Session(program)
        self.has_begun = False  # whether a model, backward or an optimizer has run
        self.has_failed = False
        self.updates = 0  # in progress, one inside another
        self._uses = _Uses(program)
        self._turns = _Turns()
        self._training = contextlib.ExitStack()
        self._evaluation = contextlib.ExitStack()
        self._serving = contextlib.ExitStack()
        self._is_serving = False
        self._has_called_a_model = False
        self._prediction_failed = False
        self._is_fed = False  # a loader gave a batch to this step
        self._is_prediction_fed = False  # or to the last prediction
        self._phase_before_loading = "other"
        self._batches: dict[int, tuple[object, LoaderSettings]] = {}  # loaded and not yet used, by data set
        self._trained_on: set[int] = set()  # the data sets of the last batches that were used for training
        self._own_batches = self._own_batches_before = 0  # that no loader gave, in this step and in the last
        self._loader_settings: LoaderSettings | None = None  # of the last batch that was used
        self._first_called: int | None = None  # in this step
        self._outputs: list[weakref.ref[Tensor]] = []  # of the last call
        self._setup: Setup | None = None

    # Stages

    @harmless
    def begin_setting_up(self) -> None:
        """Open the stage "init". Not sooner: the counters touch the device, and a launcher imports Paddle too."""
        if not (self.session.stages or self.has_begun):
            self.session.begin_stage("init")

    def _begin(self) -> None:
        """Find the program's models and optimizers, as it first uses one."""
        self.has_begun = True
        if self._is_serving:  # the run's own trace has the right model and device
            self._end_evaluation()
            self._serving.close()
            self.session.discard_run(keeps_folder=True)
        self.program.search()
        for optimizer in self.program.optimizers.all():
            self._turns.expect(optimizer)

    def _end_setting_up(self, *, is_last: bool = False) -> None:
        """End "init" and discard its trace, which is only for a post-mortem. The run's own has the right model."""
        if "init" in self.session.stages:
            self.session.end_stage("init")
            # Another rank may be about to write its own there.
            self.session.discard_run(keeps_folder=not is_last and paddle.distributed.get_world_size() > 1)
            self.has_failed = False

    def _train(self) -> None:
        if self.session.stage == "train":
            return
        self._end_evaluation()
        if "train" not in self.session.stages:
            self._end_setting_up()
            self._training.enter_context(self._stage("train"))
            self._training.enter_context(self.session.training())
            self.session.begin_steps(self.program.finished_steps, None)
            self._await_batch()

    def _evaluate(self) -> None:
        if self.session.stage in _EVALUATING:
            return
        self._end_setting_up()
        self._end_pass()
        self._evaluation.callback(self._forget_wait_for_evaluation)
        self._evaluation.enter_context(self.session.apart("eval"))
        is_trained = "train" in self.session.stages or self.program.optimizers.all()
        self._evaluation.enter_context(self._stage("eval" if is_trained else "test"))

    def begin_serving(self, device: Device) -> None:
        """Open a stage for calls that the loop is not told of: a predictor's, or another thread's."""
        if self.session.stage not in ("", "init"):
            return
        self._end_setting_up()
        if not (self.has_begun or self._is_serving):
            self._is_serving = True
            self._serving.enter_context(working_on(device))
        self._evaluate()

    @property
    def is_only_predicting(self) -> bool:
        """Whether a model's next call would be a prediction that no loader has fed."""
        may_train = self.program.optimizers.all()
        return self.session.stage == "test" and not (self._batches or self._prediction_failed or may_train)

    def _forget_wait_for_evaluation(self) -> None:
        """Take evaluation's first batch out of the step. It was loaded before anything showed what it was for."""
        if not self.session.passes:
            self.session.restart_step()

    def _end_evaluation(self) -> None:
        self._prediction_failed = False
        self._evaluation.close()

    @contextlib.contextmanager
    def _stage(self, stage: str) -> Iterator[None]:
        self.session.begin_stage(stage)
        yield
        self.session.wait_for_device()
        self.session.end_stage(stage)

    @contextlib.contextmanager
    def apart(self, work: str) -> Iterator[None]:
        harmless(self._end_evaluation)()
        with self.session.apart(work):
            yield

    @harmless
    def interrupt(self, error: BaseException) -> None:
        """Note that a call has raised. An OOM is recorded now, since the program may catch it and then exit."""
        if _needs_post_mortem(error):
            self.fail(error)
            self._prediction_failed = self.session.stage in _EVALUATING
        self.session.abandon_pass()

    def fail(self, error: BaseException) -> None:
        if _needs_post_mortem(errors.root_cause(error)):
            self.has_failed = True
            if not self.session.stages:
                self.session.begin_stage("init")
        if self.session.stage == "init":
            self.program.search()
            self._describe()
        self.session.fail(error)

    def end(self) -> None:
        """End all stages. A program that only set things up leaves no trace, unless that is where it died."""
        self._end_evaluation()
        self._training.close()
        self._serving.close()
        if "init" in self.session.stages and self.has_failed:
            self.session.end_stage("init")
        self._end_setting_up(is_last=True)

    def _describe(self) -> None:
        setup = Setup(model=self.program.describe_model(), arguments=self.program.describe_arguments())
        if setup != self._setup and self.session.run:
            self._setup = setup
            self.session.add(setup)

    def _note(self, **settings: object) -> None:
        if not settings.items() <= self.program.settings.items():
            self.program.settings |= settings
            self._describe()

    # Batches

    @harmless
    def begin_loading(self, iterator: object) -> None:
        """Enter the phase "data", as a loader starts or one of its iterators is asked for a batch."""
        session = self.session
        if self._batches and iterator is not None:
            self._batches.pop(id(data_set_of(iterator)), None)
        if session.stage == "eval" and self._is_back_to_training(iterator):
            self._end_evaluation()
        if not session.stages:
            self.begin_setting_up()
        if session.stages:
            self._phase_before_loading = session.phase if session.in_pass else "other"
            session.enter("data", self._step_in_progress())

    def _is_back_to_training(self, iterator: object) -> bool:
        """Tell whether training's loader is asked for a batch, in an evaluation that has no loader to end it."""
        return iterator is not None and not self._is_prediction_fed and id(data_set_of(iterator)) in self._trained_on

    def _step_in_progress(self) -> int:
        return self.program.finished_steps + (self.session.stage == "train")

    @harmless
    def end_loading(self, iterator: object, batch: object) -> None:
        if self.session.stages:
            self.session.enter(self._phase_before_loading)
        if iterator is not None:
            settings = workers, _ = settings_of(iterator)
            self._batches[id(data_set_of(iterator))] = batch, settings
            if workers:  # a search misses a loader that the program keeps in no variable
                self.program.has_workers = True

    @harmless
    def end_epoch(self) -> None:
        self._batches.clear()
        self._uses.since_backward.clear()
        if self.session.stages:
            self.session.end_epoch(self.program.finished_steps, is_exhausted=True)
            self.session.enter(self._phase_before_loading, self.program.finished_steps)
        self._end_evaluation()

    # Passes

    @harmless
    def begin_call(self, layer: PaddleLayer | None, inputs: object) -> bool:
        """Note a call of a layer or a compiled function, and say whether it is a model's."""
        if not self.has_begun:
            self._begin()
        if layer is not None and not self.program.notice(layer):
            return False
        if layer is None:
            self._note(to_static=True)
        self._has_called_a_model = True
        if not self._uses.is_training(layer):
            self._begin_prediction(layer, inputs)
            return True
        if self.session.stage in _EVALUATING:
            self._uses.since_backward.clear()
        if self._batches:
            self._end_pass()
            if self._turns.taken and not self.updates:
                self._end_step_without_waiting()
        if not self.session.in_pass:
            self._begin_pass("forward", layer, inputs)
        return True

    def _begin_pass(self, phase: str, layer: PaddleLayer | None, inputs: object) -> None:
        """A pass that begins in "forward" is a call of `layer`. Any other shows only as its backward begins."""
        session = self.session
        called = id(layer) if phase == "forward" else None
        self._train()
        step = self._step_in_progress()
        if session.step != step:
            session.enter(session.phase, step)
        self._first_called = self._first_called or called
        batches = self._take_batches(for_training=True)
        fields: Fields = {}
        if called is not None:
            fields = _fields(layer, inputs, batches[-1] if batches else None)
        # Without a loader, a further pass is a new batch if it begins as the first did, and no optimizer has stepped.
        self._is_fed |= bool(batches)
        is_new = not (self._is_fed or self._turns.taken) and called is not None and called == self._first_called
        if is_new:
            batches = [inputs]
            self._own_batches += 1
        for batch in batches:
            session.take_batch(batch, fields)
        batch = session.batch
        session.begin_pass(phase, inputs if batch is None else batch, model=called, set_aside=batches[:-1])
        self._continue_activations(from_earlier_passes=not batches)

    def _begin_prediction(self, layer: PaddleLayer | None, inputs: object) -> None:
        if self._prediction_failed:  # the program has caught that, and a new stage says so
            self._end_evaluation()
        self._evaluate()
        if paddle.is_grad_enabled():
            self._note(evaluates_with_gradients=True)
        batches = self._take_batches(for_training=False)
        self._is_prediction_fed = bool(batches)
        fields = _fields(layer, inputs, batches[-1] if batches else None)
        if batches:
            self.session.take_batch(batches[-1], fields)
        self.session.sample_workers(now=False)
        self.session.begin_prediction(batches[-1] if batches else inputs, id(layer), fields)
        self._continue_activations(from_earlier_passes=False)

    def _take_batches(self, *, for_training: bool) -> list[object]:
        if not self._batches:
            return []
        batches, settings = zip(*self._batches.values(), strict=True)
        if for_training:
            self._trained_on = set(self._batches)
        self._batches = {}
        if settings[-1] != self._loader_settings and (for_training or not self.program.finished_steps):
            self._loader_settings = workers, batch_size = settings[-1]
            self._note(num_workers=workers, batch_size=batch_size)
        return list(batches)

    def _continue_activations(self, *, from_earlier_passes: bool) -> None:
        """Count the last call's outputs as activations: a loop's variable holds them until the next replace them."""
        outputs = (reference() for reference in self._outputs)
        alive = [tensor for tensor in outputs if tensor is not None and not tensor.persistable]
        run = self.session.run
        if run:
            left_over = Tally(run.recorder.device).add(alive) if alive else 0
            run.memory.continue_activations(left_over, from_earlier_passes=from_earlier_passes)

    @harmless
    def end_call(self, outputs: object) -> None:
        self._outputs = list(map(weakref.ref, tensors_in(outputs)))
        if self.session.stage in _EVALUATING:
            self.session.end_prediction()

    @harmless
    def begin_backward(self) -> None:
        if not self.has_begun:
            self._begin()
        self._uses.led_to_backward()
        if self.session.in_pass:
            self.session.enter("backward")
        elif self.session.stage in _EVALUATING:  # so that was none
            batch = self.session.batch
            self._is_fed |= self._is_prediction_fed
            self._note(evaluates_with_gradients=None)
            self._train()
            self.session.take_batch(batch)
            self._begin_pass("backward", None, batch)
        else:
            self._begin_pass("backward", None, None)

    @harmless
    def end_backward(self) -> None:
        self._end_pass()
        if self.updates:
            self.session.enter("optimizer")
        elif not any(map(_is_paddles, self.program.optimizers.all())):
            # The program updates its weights by hand, or with an optimizer whose steps we cannot follow.
            self._end_step()
        elif self._own_batches < self._own_batches_before:  # it accumulates gradients, and another batch is due
            self._await_batch()

    def _end_pass(self) -> None:
        if self.session.in_pass:
            self.session.end_pass()

    # Steps

    @harmless
    def add_optimizer(self, optimizer: Optimizer) -> None:
        if parameters_of(optimizer):  # some toolkits make an empty one as they are imported
            self.program.optimizers.add(optimizer)
            self._turns.expect(optimizer)

    @harmless
    def begin_update(self, optimizer: Optimizer) -> None:
        self.updates += 1
        if self.updates == 1:
            if not self.has_begun:
                self._begin()
            self._train()
            self._end_pass()
            self.program.optimizers.add(optimizer)
            if id(optimizer) in self._turns.taken:
                self._end_step_without_waiting()
            self.session.enter("optimizer", self._step_in_progress())
        self._turns.taken.add(id(optimizer))

    @harmless
    def end_update(self) -> None:
        if not self.updates:
            self._end_pass()
            if self._turns.are_over:
                self._end_step()
            else:
                self.session.end_turn()

    def _end_step_without_waiting(self) -> None:
        self._train()
        self._turns.give_up_waiting(self.program.optimizers.all())
        self._end_step()

    def _end_step(self) -> None:
        self.program.finished_steps += 1
        self.session.end_step()
        self._turns.taken.clear()
        self._first_called = None
        self._own_batches_before, self._own_batches = self._own_batches, 0
        if self.program.finished_steps == 1:
            self._describe()
        self._await_batch()
        if not self.program.has_unlike_passes:  # a generator may take a step of its own, on the same batch
            self._is_fed = False

    def _await_batch(self) -> None:
        """Without a loader, take all that comes before the model's next call for the making of its batch."""
        if self._has_called_a_model and not (self._is_fed or self._batches):
            self.session.enter("data", self._step_in_progress())
