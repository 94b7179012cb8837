"""`PaddleAdapter`: translates Paddle's own calls for a session, in a program that tells us nothing."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.capture.census import Tally
from paddle_trainer.capture.layers import LayerProfile
from paddle_trainer.compat import errors
from paddle_trainer.compat.device import current_device
from paddle_trainer.log import harmless
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, Layer, Optimizer, Tensor
from paddle_trainer.session.discovery import FoundProgram, Living, parameters_of
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import Setup

Use = tuple[int, bool, bool]  # a model's identity, whether it is in training mode, and whether gradients are on
_EVALUATING = ("eval", "test")


class PaddleAdapter:
    """The hooks of a `Calls`. Each tells the loop what comes, makes the call, and tells it what has been."""

    def __init__(self, program: FoundProgram) -> None:
        self.loop = Loop(program)

    def building(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self.loop.begin_setting_up()
        return self._run(call, args, kwargs)

    def starting_loader(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self.loop.begin_loading(None)
        iterator = self._run(call, args, kwargs)
        self.loop.end_loading(None, None)
        return iterator

    def loading(self, call: Call, iterator: object, /) -> object:
        self.loop.begin_loading(iterator)
        try:
            batch = self._run(call, (iterator,), {})
        except StopIteration:
            self.loop.end_epoch()
            raise
        self.loop.end_loading(iterator, batch)
        return batch

    def calling_layer(self, call: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        return self._call_model(layer, LayerProfile.call, call, (layer, *args), kwargs)

    def calling_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        return self._call_model(None, LayerProfile.call_compiled, call, args, kwargs)

    def _call_model(
        self, layer: Layer | None, measured: Call, call: Call, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        loop = self.loop
        earlier = loop.profile
        if not loop.begin_call(layer, (*args[1:], kwargs) if args[1:] else kwargs):
            return self._run(call, args, kwargs)
        if loop.profile not in (None, earlier):  # its own patches came too late for this call
            call, args = measured, (loop.profile, call, *args)
        outputs = self._run(call, args, kwargs)
        loop.end_call(outputs)
        return outputs

    def running_backward(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self.loop.begin_backward()
        result = self._run(call, args, kwargs)
        self.loop.end_backward()
        return result

    def making_optimizer(self, call: Call, optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        result = call(optimizer, *args, **kwargs)
        self.loop.add_optimizer(optimizer)
        return result

    def stepping(self, call: Call, optimizer: Optimizer, /, *args: object, **kwargs: object) -> object:
        return self._update(optimizer, call, (optimizer, *args), kwargs)

    def stepping_scaled(self, call: Call, scaler: object, /, *args: Any, **kwargs: Any) -> object:
        """After an overflow the scaler skips the optimizer, and it is a step all the same."""
        return self._update(args[0] if args else kwargs.get("optimizer"), call, (scaler, *args), kwargs)

    def _update(self, optimizer: Any, call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        self.loop.begin_update(optimizer)
        try:
            result = self._run(call, args, kwargs)
        finally:
            self.loop.updates -= 1
        self.loop.end_update()
        return result

    def saving(self, call: Call, /, *args: object, **kwargs: object) -> object:
        with self.loop.apart("save"):
            return self._run(call, args, kwargs)

    def _run(self, call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, StopIteration):
                self.loop.interrupt(error)
            raise


def _needs_post_mortem(error: BaseException) -> bool:
    return errors.cause_of(error)[0] in ("out_of_memory", "worker_died")


class _Uses:
    """Tells a call for training from one for evaluation, before it runs.

    A teacher runs without gradients, and some programs train in evaluation mode. So the first step shows what belongs.
    """

    def __init__(self, program: FoundProgram) -> None:
        self.since_backward: dict[int, Use] = {}
        self._program = program
        self._in_training: set[Use] | None = None  # until the first backward

    def is_training(self, layer: Layer | None) -> bool:
        """None is a compiled function."""
        has_gradients = paddle.is_grad_enabled()
        use = self.since_backward[id(layer)] = (id(layer), layer is None or layer.training, has_gradients)
        if self._in_training is not None:
            return all(use) or use in self._in_training
        if not self._program.optimizers.all():
            return False
        return has_gradients or (layer is not None and not self._program.is_the_only_one_trained(layer))

    def led_to_backward(self) -> None:
        self._in_training = (self._in_training or set()).union(self.since_backward.values())
        self.since_backward.clear()


class _Turns:
    """A step ends when each optimizer has had its turn. One that misses its turn is not waited for again."""

    def __init__(self) -> None:
        self.taken: Living[Optimizer] = Living()
        self._awaited: Living[Optimizer] = Living()

    def expect(self, optimizer: Optimizer) -> None:
        """It replaces an earlier one of the same parameters."""
        own = set(map(id, parameters_of(optimizer)))
        others = (other for other in self._awaited.all() if own.isdisjoint(map(id, parameters_of(other))))
        self._awaited = Living([*others, optimizer])

    def give_up_waiting(self) -> None:
        self._awaited = Living(self.taken.all())

    @property
    def are_over(self) -> bool:
        return all(optimizer in self.taken for optimizer in self._awaited.all())


class Loop:
    """A pass runs from a model's first call to the end of backward. Evaluation lasts until its loader is spent, or
    until a call for training."""

    def __init__(self, program: FoundProgram) -> None:
        self.program, self.session = program, Session(program)
        self.updates = 0  # in progress, one inside another
        self.has_failed = False
        self._uses, self._turns = _Uses(program), _Turns()
        self._training, self._evaluation = contextlib.ExitStack(), contextlib.ExitStack()
        self._has_searched = self._has_calls = self._prediction_failed = False
        self._is_fed = self._is_prediction_fed = False  # a loader gave a batch to this step, or the last prediction
        self._phase_before_loading = "other"
        self._batches: dict[int, tuple[object, Any]] = {}  # loaded and not yet used, with their iterators, by data set
        self._first_called: int | None = None  # in this step
        self._outputs: list[weakref.ref[Tensor]] = []  # of the last call
        self._setup: Setup | None = None

    @property
    def has_begun(self) -> bool:
        return self._has_searched

    @property
    def profile(self) -> LayerProfile | None:
        return self.session.layers.profile if self.session.layers else None

    # Stages

    @harmless
    def begin_setting_up(self) -> None:
        """Not sooner: the counters touch the device, and a launcher imports Paddle too."""
        if not (self.session.stages or self._has_searched):
            self.session.begin_stage("init")

    def _search(self) -> None:
        if not self._has_searched:
            self._has_searched = True
            self.program.search()
            for optimizer in self.program.optimizers.all():
                self._turns.expect(optimizer)

    def _end_setting_up(self, *, is_last: bool = False) -> None:
        """Its trace is only for a post-mortem. The run's own has the right model and device in its header."""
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
            self._rest()

    def _evaluate(self) -> None:
        if self.session.stage in _EVALUATING:
            return
        self._end_setting_up()
        self._end_pass()
        self._evaluation.callback(self._forget_wait_for_evaluation)
        self._evaluation.enter_context(self.session.apart("eval"))
        is_trained = "train" in self.session.stages or self.program.optimizers.all()
        self._evaluation.enter_context(self._stage("eval" if is_trained else "test"))

    def _forget_wait_for_evaluation(self) -> None:
        """Its first batch was loaded before anything showed what it was for."""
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
        """The program may catch it and go on. If it exits instead, we would not hear why, so these are recorded now."""
        if _needs_post_mortem(error):
            self.fail(error)
            self._prediction_failed = self.session.stage in _EVALUATING
        self.session.abandon_pass()

    def fail(self, error: BaseException) -> None:
        if _needs_post_mortem(errors.telling(error)):
            self.has_failed = True
            if not self.session.stages:
                self.session.begin_stage("init")
        if self.session.stage == "init":
            self.program.search()
            self._describe()
        self.session.fail(error)

    def end(self) -> None:
        """A program that only set things up leaves no trace, unless that is where it died."""
        self._end_evaluation()
        self._training.close()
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
    def begin_loading(self, iterator: Any) -> None:
        if iterator is not None:
            self._batches.pop(id(iterator._dataset), None)
        if session := self._open_session():
            self._phase_before_loading = session.phase if session.in_pass else "other"
            session.enter("data", self._step_in_progress())

    def _open_session(self) -> Session | None:
        self.begin_setting_up()
        return self.session if self.session.stages else None

    def _step_in_progress(self) -> int:
        return self.program.finished_steps + (self.session.stage == "train")

    @harmless
    def end_loading(self, iterator: Any, batch: object) -> None:
        if iterator is not None:
            self._batches[id(iterator._dataset)] = batch, (iterator._num_workers, iterator._batch_sampler)
        if self.session.stages:
            self.session.enter(self._phase_before_loading)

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
    def begin_call(self, layer: Layer | None, inputs: object) -> bool:
        """Whether it is a model's."""
        self._search()
        if layer is not None and not self.program.notice(layer):
            return False
        self._has_calls = True
        if not self._uses.is_training(layer):
            self._begin_prediction(inputs)
            return True
        if self.session.stage in _EVALUATING:
            self._uses.since_backward.clear()
        if self._batches:
            self._end_pass()
            if self._turns.taken.all() and not self.updates:
                self._end_step_without_waiting()
        if not self.session.in_pass:
            self._begin_pass("forward", id(layer), inputs)
        return True

    def _begin_pass(self, phase: str, called: int | None, inputs: object) -> None:
        session = self.session
        self._train()
        if session.step != (step := self._step_in_progress()):
            session.enter(session.phase, step)
        self._first_called = self._first_called or called
        batches = self._take_batches(for_training=True)
        # Without a loader, a further pass is a new batch if it begins as the first did, and no optimizer has stepped.
        self._is_fed |= bool(batches)
        is_new = not (self._is_fed or self._turns.taken.all()) and called is not None and called == self._first_called
        for batch in batches or ([inputs] if is_new else []):
            session.count_batch(batch)
        session.begin_pass(phase, inputs if session.batch is None else session.batch, set_aside=batches[:-1])
        session.continue_activations(self._left_by_last_call(), from_earlier_passes=not batches and not is_new)

    def _begin_prediction(self, inputs: object) -> None:
        if self._prediction_failed:  # the program has caught that, and a new stage says so
            self._end_evaluation()
        self._evaluate()
        if paddle.is_grad_enabled():
            self._note(evaluates_with_gradients=True)
        batches = self._take_batches(for_training=False)
        self._is_prediction_fed = bool(batches)
        if batches:
            self.session.hold_batch(batches[-1])
        self.session.sample_workers(now=False)
        self.session.begin_prediction(batches[-1] if batches else inputs)
        self.session.continue_activations(self._left_by_last_call(), from_earlier_passes=False)

    def _take_batches(self, *, for_training: bool) -> list[object]:
        loaded, self._batches = list(self._batches.values()), {}
        if loaded and (for_training or not self.program.finished_steps):
            workers, sampler = loaded[-1][1]
            self._note(num_workers=workers, batch_size=getattr(sampler, "batch_size", None))
        return [batch for batch, _ in loaded]

    def _left_by_last_call(self) -> int:
        """A loop's variable holds the last outputs until the next replace them."""
        alive = [tensor for reference in self._outputs if (tensor := reference()) is not None]
        return Tally(current_device()).add(tensor for tensor in alive if not tensor.persistable) if alive else 0

    @harmless
    def end_call(self, outputs: object) -> None:
        self._outputs = list(map(weakref.ref, tensors_in(outputs)))
        if self.session.stage in _EVALUATING:
            self.session.end_prediction()

    @harmless
    def begin_backward(self) -> None:
        self._search()
        self._uses.led_to_backward()
        if self.session.in_pass:
            self.session.enter("backward")
        elif self.session.stage in _EVALUATING:  # so that was none
            batch = self.session.batch
            self._is_fed |= self._is_prediction_fed
            self._note(evaluates_with_gradients=None)
            self._train()
            self.session.count_batch(batch)
            self._begin_pass("backward", None, batch)
        else:
            self._begin_pass("backward", None, None)

    @harmless
    def end_backward(self) -> None:
        self._end_pass()
        if self.updates:
            self.session.enter("optimizer")
        elif not any(isinstance(each, paddle.optimizer.Optimizer) for each in self.program.optimizers.all()):
            # The program updates its weights by hand, or with an optimizer whose steps we cannot hear.
            self._end_step()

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
            self._search()
            self._train()
            self._end_pass()
            self.program.optimizers.add(optimizer)
            if optimizer in self._turns.taken:
                self._end_step_without_waiting()
            self.session.enter("optimizer", self._step_in_progress())
        self._turns.taken.add(optimizer)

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
        self._turns.give_up_waiting()
        self._end_step()

    def _end_step(self) -> None:
        self.program.finished_steps += 1
        self.session.end_step()
        self._turns.taken, self._first_called = Living(), None
        if self.program.finished_steps == 1:
            self._describe()
        self._rest()
        self._is_fed &= self.program.has_unlike_passes  # a generator may take a step of its own, on the same batch

    def _rest(self) -> None:
        """Without a loader, all that comes before the model's next call is taken for making its batch."""
        if self._has_calls and not (self._is_fed or self._batches):
            self.session.enter("data", self._step_in_progress())
