"""Measures every layer during one forward and backward pass."""

import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import paddle

from paddle_trainer.capture.census import Tally
from paddle_trainer.capture.layer_accounts import LayerAccount, open_accounts
from paddle_trainer.capture.lines import LineProfile
from paddle_trainer.capture.meter import Meter, MeterSpan
from paddle_trainer.capture.pinned import NOT_PINNED, PinnedBatch
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.entry_points import COMPILED_CALL, GRAD, LAYER_CALL, creates_graph
from paddle_trainer.compat.parallel import gathered_parameters, gradients_of, is_stage_3, is_static, shard_of
from paddle_trainer.compat.pipelines import is_pipeline
from paddle_trainer.compat.tensors import ReleaseWatch, has_graph
from paddle_trainer.language import Phrase
from paddle_trainer.log import harmless, logger
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, PaddleLayer, Shape, Tensor
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.runtime.signals import native_callback
from paddle_trainer.trace import records, stored_words
from paddle_trainer.trace.records import EXACT, AnyRecord

_MORE_FRAMES_FOR_EACH = 3  # of the program's, since here every call of a layer is wrapped


class MeasuredProgram(Protocol):
    """What a program tells about its model, so that its layers can be measured."""

    @property
    def model(self) -> PaddleLayer: ...
    @property
    def wrapper(self) -> PaddleLayer:
        """The model as the loop calls it."""

    @property
    def layer_step(self) -> int:
        """The step to measure, counting from 1, or 0 for none."""

    @property
    def has_unlike_passes(self) -> bool:
        """Whether a step's passes differ, as a GAN's do. Then each is measured, and the largest counts."""


class LayerStep:
    """Chooses the pass to measure: the first of its step that has a backward.

    An earlier one may only set its batch aside, or embed it.
    """

    def __init__(self, program: MeasuredProgram, recorder: Recorder, add: Callable[[AnyRecord], object]) -> None:
        self.due: int | None = None
        self.profile: LayerProfile | None = None
        self._program = program
        self._recorder = recorder
        self._add = add
        self._most_activations: int | None = None  # of the passes that were measured

    def schedule(self, finished_steps: int, last_step: int | None) -> None:
        """Set the step to measure as training begins. A run that is too short for it has its last step measured."""
        if not self._program.layer_step:
            return
        self.due = finished_steps + self._program.layer_step
        if last_step is not None:
            self.due = min(self.due, last_step)

    @harmless
    def begin_if_due(self, step: int, pinned: PinnedBatch = NOT_PINNED, *, in_stages: bool = False) -> None:
        if self.due is None or step < self.due:
            return
        due, self.due = self.due, None  # a fault here must not come again at every pass
        model, meter = self._program.model, self._recorder.tensors
        obstacle = obstacle_to_hooks(model, in_stages=in_stages)
        if obstacle:
            self._explain(obstacle)
        elif meter is None:
            self._explain(stored_words.NO_LAYERS_WITHOUT_COUNTERS)
        else:
            wrapper = self._program.wrapper
            self.profile = LayerProfile(model, wrapper, self._recorder, meter, pinned, in_stages=in_stages)
            self.due = due

    def _explain(self, reason: Phrase) -> None:
        self._add(stored_words.note_of("layers", reason))
        if paddle.distributed.get_rank() == 0:
            logger.info(reason.say())

    @harmless
    def finish(self, step: int, shape: Shape | None) -> None:
        """End the measured pass, and write its records if it is the largest so far."""
        profile = self.profile
        self.abandon()
        if profile is None or not profile.can_be_differentiated:
            return
        if profile.has_met_offloading:
            self.due = None
            self._explain(stored_words.NO_LAYERS_WHILE_OFFLOADING)
            return
        if not self._program.has_unlike_passes:
            self.due = None
        layers = profile.records(step, shape)
        if self._most_activations is None or layers[0].activations > self._most_activations:
            self._most_activations = layers[0].activations
            for record in layers:
                self._add(record)
            self._add(profile.lines(step))

    def end_step(self, step: int) -> None:
        if self.due is None or step < self.due:
            return
        self.due = None
        if self._most_activations is None:  # as when a compiled program runs in the model's place
            self._explain(stored_words.NO_LAYERS_CALLED)

    @harmless
    def abandon(self) -> None:
        """Drop a pass that failed. If training goes on, the next one is measured."""
        profile, self.profile = self.profile, None
        if profile:
            profile.close()


def obstacle_to_hooks(model: PaddleLayer, *, in_stages: bool = False) -> Phrase | None:
    """Say why hooks on this model's layers would do harm or give wrong figures, if they would.

    `in_stages` says that we are told where each micro-batch of a pipeline begins and ends.
    """
    if is_static(model):
        return stored_words.NO_LAYERS_UNDER_TO_STATIC
    if is_pipeline(model) and not in_stages:
        return stored_words.NO_LAYERS_IN_MIXED_SCHEDULE
    return None


class _GatheredWeights:
    """Counts what sharding stage 3 adds to the parameters as it gathers them. Those bytes are no activations."""

    def __init__(self, wrapper: PaddleLayer, device: Device) -> None:
        self._wrapper = wrapper
        self._device = device
        self._by_name: dict[str, Tensor] = {}
        if is_stage_3(wrapper):
            self._by_name = {parameter.name: parameter for parameter in wrapper.parameters()}
        self._shard_bytes = {name: self._size(shard_of(parameter)) for name, parameter in self._by_name.items()}

    def _size(self, *tensors: Tensor | None) -> int:
        return Tally(self._device).add(tensors)

    def bytes(self) -> int:
        total = 0
        for name, whole in gathered_parameters(self._wrapper).items():
            if name in self._by_name:  # Paddle keeps one table for all the models of a process
                total += self._size(whole, shard_of(self._by_name[name])) - self._shard_bytes[name]
        return total


class _BackwardStretch(NamedTuple):
    """The time between the arrivals of two gradients."""

    account: LayerAccount
    level: MeterSpan


class _HighestMoment:
    """Remembers what each layer held when the tensors were at their highest."""

    def __init__(self, meter: Meter, accounts: list[LayerAccount]) -> None:
        self._meter = meter
        self._accounts = accounts
        self._level = meter.open()
        self._peak = 0
        self._held: dict[LayerAccount, tuple[int, int]] = {}

    def check(self, running: LayerAccount) -> None:
        """Call it once `running` has been charged. What has come and gone since the last call was its own."""
        end, peak = self._meter.restart(self._level)
        if peak > self._peak:
            self._peak = peak
            self._held = {account: (account.activations, account.uncredited) for account in self._accounts}
            self._held[running] = running.activations + peak - end, running.uncredited

    def go_back(self) -> None:
        self._meter.close(self._level)
        for account, (activations, uncredited) in self._held.items():
            account.activations, account.uncredited = activations, uncredited


class LayerProfile:
    """Follows every call of a layer from its creation until `close`. Nothing is put on the model, which may be copied.

    Forward: each change of the live bytes between two hooks is charged to the layer that was running. An output that
    is freed later, as logits are, is credited to the layer that made it.

    Backward: layers have no hooks there, but tensors do. The gradient of a tensor arrives just before the code that
    made it is differentiated, so each stretch between two arrivals belongs to that tensor's maker.
    """

    def __init__(
        self,
        model: PaddleLayer,
        wrapper: PaddleLayer,
        recorder: Recorder,
        meter: Meter,
        pinned: PinnedBatch,
        *,
        in_stages: bool,
        predicts: bool = False,
    ) -> None:
        """`wrapper` is the model as the trainer calls it. With `in_stages`, nothing is measured until `resume_*`.

        A pass that `predicts` has no backward, and keeps little to its end. It is described at its highest moment.
        """
        self.can_be_differentiated = False
        self._earlier_offloads = recorder.offloads
        self._model = model
        self._recorder = recorder
        self._meter = meter
        self._pinned = pinned
        self._wait = recorder.device.wait_for_compute if in_stages else recorder.device.wait
        self._gathered = _GatheredWeights(wrapper, recorder.device)
        self._in_forward = not in_stages
        self._paused = in_stages
        self._earlier_gradients: int | None = None  # their bytes, until the first layer runs
        if not in_stages:
            self._earlier_gradients = self._gradient_bytes()
        self._stretch: _BackwardStretch | None = None
        self._claimed = ReleaseWatch("_paddle_trainer_layer")
        self._chunks: set[object] = set()
        self._accounts = open_accounts(model, recorder.device)
        self._root = self._accounts[id(model)]
        self._running = [self._root]
        self._live = self._count_live()
        self._highest = _HighestMoment(meter, list(self._accounts.values())) if predicts else None
        self._lines = LineProfile(meter, recorder.device, self._count_live, lambda: self._running[-1].name)
        self._since = self._now()
        self._is_closed = False
        self._is_in_gradient_penalty = False
        self._subscriptions = contextlib.ExitStack()
        self._stack_room = contextlib.ExitStack()
        self._stack_room.enter_context(MoreRecursion(_MORE_FRAMES_FOR_EACH * sys.getrecursionlimit()))
        self._follow_calls()

    @property
    def has_met_offloading(self) -> bool:
        """Then the counter has fallen for tensors that are still alive, and layers would be charged too little."""
        return self._recorder.offloads > self._earlier_offloads

    @property
    def has_figures(self) -> bool:
        if self.has_met_offloading:
            return False
        if self._highest:
            return any(account.calls for account in self._accounts.values())
        return self.can_be_differentiated

    def _follow_calls(self) -> None:
        self._subscriptions.enter_context(LAYER_CALL.subscribed(self.call, always=True))
        self._subscriptions.enter_context(COMPILED_CALL.subscribed(self.call_compiled, always=True))
        self._subscriptions.enter_context(GRAD.subscribed(self._call_grad, always=True))
        self._subscriptions.callback(self._lines.stop)
        if self._in_forward:
            self._lines.start()

    def _now(self) -> int:
        return time.perf_counter_ns() - self._lines.overhead

    def call_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """Run a `to_static` function without our hooks, which it would compile, and fail. Its caller is charged."""
        self._subscriptions.close()
        try:
            return call(*args, **kwargs)
        finally:
            if not self._is_closed:
                self._follow_calls()

    def _call_grad(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """Run `paddle.grad`. If it creates a graph, the gradients that arrive in it do not end forward."""
        before = self._is_in_gradient_penalty
        self._is_in_gradient_penalty = before or creates_graph(args)
        try:
            return call(*args, **kwargs)
        finally:
            self._is_in_gradient_penalty = before

    def _count_live(self) -> int:
        """Count the live bytes that may be activations."""
        return self._recorder.tensor_count() - self._gathered.bytes() - self._pinned.moved_bytes()

    def _gradient_bytes(self) -> int:
        return Tally(self._recorder.device).add(gradients_of(self._model.parameters()))

    def call(self, call: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        """Run a layer between its two hooks."""
        account = self._accounts.get(id(layer))
        if account is None or self._paused:
            return call(layer, *args, **kwargs)
        self._enter(account, args)
        outputs = call(layer, *args, **kwargs)
        self._leave(account, outputs)
        return outputs

    @harmless
    def _enter(self, account: LayerAccount, inputs: object) -> None:
        self._charge()
        if self._earlier_gradients is not None:
            self._discount_preparation(self._gradient_bytes() - self._earlier_gradients)
            self._earlier_gradients = None
        self.can_be_differentiated |= paddle.is_grad_enabled()
        self._claim(inputs, self._running[-1])
        self._running.append(account)
        if self._in_forward:
            account.calls += 1
        else:  # recompute runs the layer again
            account.reruns += 1
            self._begin_stretch(account)
        self._since = self._now()

    def _discount_preparation(self, new_gradients: int) -> None:
        """Discount what comes before the first layer: sharding stage 2's gradient buffers, a pinned batch's copy."""
        copies = min(self._pinned.copied_bytes(), max(self._root.activations - new_gradients, 0))
        for size in sorted((new_gradients, copies), reverse=True):  # each is taken from the line that holds most
            self._root.activations -= size
            self._lines.discount(size)

    @harmless
    def _leave(self, account: LayerAccount, outputs: object) -> None:
        self._charge()
        self._claim(outputs, account)
        while len(self._running) > 1 and self._running.pop() is not account:
            pass  # a sublayer raised, and its caller went on
        if self._in_forward:
            account.output_bytes += Tally(self._recorder.device).add_elements(islice(tensors_in(outputs), 1))
        else:
            self._begin_stretch(self._running[-1])
        self._since = self._now()

    def _charge(self) -> None:
        """Charge the running layer with the time and the bytes since the last charge."""
        if self._in_forward:
            self._wait()
            account, now = self._running[-1], self._now()
            account.time += now - self._since
            self._charge_bytes()
            self._since = now

    def _charge_bytes(self) -> None:
        self._running[-1].activations += self._change()
        if self._highest:
            self._highest.check(self._running[-1])

    def _change(self) -> int:
        before, self._live = self._live, self._count_live()
        return self._live - before

    def _claim(self, values: object, maker: LayerAccount) -> None:
        """Note `maker` as the layer that made those of these tensors that are new."""
        for tensor in tensors_in(values):
            if tensor in self._claimed or tensor.persistable:
                continue
            if has_graph(tensor):
                # The hook goes when the graph does. Its handle is dropped, because it would keep the tensor alive.
                tensor.register_hook(partial(self._on_gradient, maker))
            after_release = None
            if self._in_forward:
                size = Tally(self._recorder.device).add([tensor])
                maker.uncredited += size
                after_release = partial(self._after_release, maker, size)
            self._claimed.add(tensor, self._before_release, after_release)

    def _before_release(self) -> None:
        if self._in_forward:
            self._charge_bytes()

    def _after_release(self, maker: LayerAccount, size: int) -> None:
        if self._in_forward:
            freed = -self._change()
            credited = maker.credit(min(freed, size))
            self._running[-1].activations -= freed - credited

    @native_callback
    @harmless
    def _on_gradient(self, maker: LayerAccount, gradient: Tensor) -> None:
        if not self._is_in_gradient_penalty:
            self.end_forward()
            self._begin_stretch(maker)

    def end_forward(self) -> None:
        if self._in_forward:
            self._lines.stop()
            self._charge()
            self._in_forward = False
            self._begin_stretch(self._root)

    @harmless
    def resume_forward(self, received: object, chunk: object) -> None:
        """Measure a micro-batch of a pipeline's stage, if it is the first through this chunk of layers.

        The stage keeps what it `received` for backward, as it does activations.
        """
        if chunk in self._chunks or not paddle.is_grad_enabled():
            return
        self._chunks.add(chunk)
        self._wait()
        self._in_forward, self._paused = True, False
        self._root.calls = 1  # a schedule calls `forward` itself, which fires no hook
        self._root.activations += Tally(self._recorder.device).add(tensors_in(received))
        self._live = self._count_live()
        self._since = self._now()
        self._lines.start()

    @harmless
    def resume_backward(self) -> None:
        self._paused = False
        self._begin_stretch(self._root)

    @harmless
    def pause(self) -> None:
        self._lines.stop()
        self._charge()
        self._end_stretch()
        self._in_forward, self._paused = False, True

    def _begin_stretch(self, account: LayerAccount) -> None:
        self._end_stretch()
        # A kept graph may fire a tensor's hook after `close`. And without a reset, a stretch's peak is unknown.
        if not (self._is_closed or self._highest) and self._recorder.tensor_quality == EXACT:
            self._stretch = _BackwardStretch(account, self._meter.open())

    def _end_stretch(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch:
            self._meter.close(stretch.level)
            stretch.account.backward_peak = max(stretch.account.backward_peak or 0, stretch.level.peak)

    def close(self) -> None:
        """If forward has raised, the layers keep what they hold now. This does not wait for the device."""
        was_in_forward, self._in_forward, self._is_closed = self._in_forward, False, True
        self._subscriptions.close()
        self._stack_room.close()
        if was_in_forward:
            self._charge_bytes()
        if self._highest:
            self._highest.go_back()
        self._lines.close()
        self._end_stretch()
        self._claimed.close()
        self._pinned = NOT_PINNED  # hooks on a graph may keep this profile for longer than the loop keeps its batch

    def lines(self, step: int) -> AnyRecord:
        """Describe the lines at forward's highest moment if the pass peaks there, and else as backward begins."""
        if self._lines.obstacle:
            return stored_words.note_of("lines", self._lines.obstacle)
        in_backward = max(account.backward_peak or 0 for account in self._root.tree())
        at_peak = self._highest is not None or 0 < in_backward < self._lines.peak
        return records.Lines(step=step, at_peak=at_peak, lines=self._lines.lines(at_peak=at_peak))

    def records(self, step: int, shape: Shape | None) -> list[records.Layer]:
        """Describe every layer, the model first."""
        self._root.settle()
        return [account.record(step, shape) for account in self._root.tree()]
