"""Measures every layer during one forward and backward pass."""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Protocol

import paddle

from paddle_trainer.capture.census import Tally
from paddle_trainer.capture.lines import LineProfile
from paddle_trainer.capture.meter import Level, Meter
from paddle_trainer.capture.pinned import NOT_PINNED, PinnedBatch
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.entry_points import COMPILED_CALL, GRAD, LAYER_CALL, creates_graph
from paddle_trainer.compat.parallel import (
    gathered_parameters,
    gradients_of,
    is_pipeline,
    is_stage_3,
    is_static,
    shard_of,
    weights_of,
)
from paddle_trainer.compat.tensors import after_release, forget_release
from paddle_trainer.log import harmless, logger
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, Layer, Shape, Tensor
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.runtime.signals import native_callback
from paddle_trainer.trace import records
from paddle_trainer.trace.records import EXACT, AnyRecord, Note

_MORE_FRAMES_FOR_EACH = 3  # of the program's, since here every call of a layer is wrapped
_PROBE = "_paddle_trainer_probe"


class Measured(Protocol):
    @property
    def model(self) -> Layer: ...
    @property
    def wrapper(self) -> Layer:
        """The model as the loop calls it."""

    @property
    def layer_step(self) -> int:
        """Counting from 1, or 0 for none."""

    @property
    def has_unlike_passes(self) -> bool:
        """As with a generator and a discriminator. Then each is measured, and the largest counts."""


class LayerStep:
    """Chooses the pass: its step's first with a backward. An earlier one may only set its batch aside, or embed it."""

    def __init__(self, program: Measured, recorder: Recorder, add: Callable[[AnyRecord], object]) -> None:
        self.due: int | None = None
        self.profile: LayerProfile | None = None
        self._program = program
        self._recorder = recorder
        self._add = add
        self._most: int | None = None  # activations of a measured pass

    def schedule(self, finished_steps: int, last_step: int | None) -> None:
        if self._program.layer_step:
            due = finished_steps + self._program.layer_step
            self.due = due if last_step is None else min(due, last_step)

    @harmless
    def begin_if_due(self, step: int, pinned: PinnedBatch = NOT_PINNED, *, in_stages: bool = False) -> None:
        if self.due is None or step < self.due:
            return
        due, self.due = self.due, None  # a fault here must not come again at every pass
        model, meter = self._program.model, self._recorder.tensors
        if obstacle := obstacle_to_hooks(model, in_stages=in_stages):
            self._step_aside(f"Layers are not measured {obstacle}.")
        elif meter is None:
            self._step_aside("Layers are not measured, because Paddle does not count this device's memory.")
        else:
            wrapper = self._program.wrapper
            self.profile = LayerProfile(model, wrapper, self._recorder, meter, pinned, in_stages=in_stages)
            self.due = due

    def _step_aside(self, message: str) -> None:
        self._add(Note(topic="layers", message=message))
        if paddle.distributed.get_rank() == 0:
            logger.info(message)

    @harmless
    def finish(self, step: int, shape: Shape | None) -> None:
        profile = self.profile
        self.abandon()
        if profile and profile.can_be_differentiated:
            self.due = self.due if self._program.has_unlike_passes else None
            layers = profile.records(step, shape)
            if self._most is None or layers[0].activations > self._most:
                self._most = layers[0].activations
                for record in layers:
                    self._add(record)
                self._add(profile.lines(step))

    def end_step(self, step: int) -> None:
        if self.due is None or step < self.due:
            return
        self.due = None
        if self._most is None:  # as when a compiled program runs in the model's place
            self._step_aside("Layers are not measured, because the step called none of the model's with gradients on.")

    @harmless
    def abandon(self) -> None:
        """The pass failed. If training goes on, the next one is measured."""
        profile, self.profile = self.profile, None
        if profile:
            profile.close()


def obstacle_to_hooks(model: Layer, *, in_stages: bool = False) -> str | None:
    """Why hooks on this model's layers would do harm or give wrong figures, if they would.

    `in_stages` says that we are told where each micro-batch of a pipeline begins and ends.
    """
    if is_static(model):
        return "under to_static, which would compile the hooks into the program"
    if is_pipeline(model) and not in_stages:
        return "under a pipeline parallel schedule that mixes forward and backward"
    return None


class _Gathering:
    """What sharding stage 3 adds to the parameters' bytes as it gathers and frees them. Those are no activations."""

    def __init__(self, wrapper: Layer, device: Device) -> None:
        self._wrapper = wrapper
        self._device = device
        parameters = wrapper.parameters() if is_stage_3(wrapper) else []
        self._shards = {parameter.name: (parameter, self._size(shard_of(parameter))) for parameter in parameters}

    def _size(self, *tensors: Tensor | None) -> int:
        return Tally(self._device).add(tensors)

    def bytes(self) -> int:
        total = 0
        for name, whole in gathered_parameters(self._wrapper).items():
            if name in self._shards:  # Paddle keeps one table for all the models of a process
                parameter, shard = self._shards[name]
                total += self._size(whole, shard_of(parameter)) - shard
        return total


@dataclass(eq=False)
class _Account:
    """What one layer itself, without its sublayers, has been charged."""

    name: str
    type: str
    parameter_bytes: int
    trained_bytes: int
    children: list["_Account"] = field(default_factory=list)
    calls: int = 0
    reruns: int = 0
    output_bytes: int = 0
    activations: int = 0
    time: int = 0
    backward_peak: int | None = None
    unsettled: int = 0  # bytes of outputs that may have been freed without our seeing it

    def tree(self) -> Iterator["_Account"]:
        yield self
        for child in self.children:
            yield from child.tree()


class LayerProfile:
    """Follows every call of a layer from its creation until `close`. Nothing is put on the model, which may be copied.

    Forward: each change of the live bytes between two hooks is charged to the layer that was running. An output that
    is freed later, as logits are, is credited to the layer that made it.

    Backward: layers have no hooks there, but tensors do. The gradient of a tensor arrives just before the code that
    made it is differentiated, so each stretch between two arrivals belongs to that tensor's maker.
    """

    def __init__(
        self, model: Layer, wrapper: Layer, recorder: Recorder, meter: Meter, pinned: PinnedBatch, *, in_stages: bool
    ) -> None:
        """`wrapper` is the model as the trainer calls it. With `in_stages`, nothing is measured until `resume_*`."""
        self.can_be_differentiated = False
        self._model = model
        self._recorder = recorder
        self._meter = meter
        self._pinned = pinned
        self._wait = recorder.device.wait_for_compute if in_stages else recorder.device.wait
        self._gathering = _Gathering(wrapper, recorder.device)
        self._in_forward, self._paused = not in_stages, in_stages
        self._earlier_gradients = None if in_stages else self._gradient_bytes()
        self._stretch: tuple[_Account, Level] | None = None
        self._known: dict[int, weakref.ref[Tensor]] = {}
        self._chunks: set[object] = set()
        self._accounts = self._open_accounts(model)
        self._root = self._accounts[id(model)]
        self._running = [self._root]
        self._live = self._count()
        self._lines = LineProfile(meter, recorder.device, self._count, lambda: self._running[-1].name)
        self._since = self._now()
        self._is_closed = self._is_deriving = False
        self._patches, self._stack_room = contextlib.ExitStack(), contextlib.ExitStack()
        self._stack_room.enter_context(MoreRecursion(_MORE_FRAMES_FOR_EACH * sys.getrecursionlimit()))
        self._follow_calls()

    def _follow_calls(self) -> None:
        self._patches.enter_context(LAYER_CALL.subscribed(self.call, always=True))
        self._patches.enter_context(COMPILED_CALL.subscribed(self.call_compiled, always=True))
        self._patches.enter_context(GRAD.subscribed(self._derive, always=True))
        self._patches.callback(self._lines.stop)
        if self._in_forward:
            self._lines.start()

    def _now(self) -> int:
        return time.perf_counter_ns() - self._lines.spent

    def call_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """`to_static` would compile our hooks into the program, and fail. So its caller is charged for it."""
        self._patches.close()
        try:
            return call(*args, **kwargs)
        finally:
            if not self._is_closed:
                self._follow_calls()

    def _derive(self, call: Call, /, *args: object, **kwargs: object) -> object:
        before, self._is_deriving = self._is_deriving, self._is_deriving or creates_graph(args)
        try:
            return call(*args, **kwargs)
        finally:
            self._is_deriving = before

    def _count(self) -> int:
        return self._recorder.tensor_count() - self._gathering.bytes() - self._pinned.moved_bytes()

    def _gradient_bytes(self) -> int:
        return Tally(self._recorder.device).add(gradients_of(self._model.parameters()))

    def _open_accounts(self, model: Layer) -> dict[int, _Account]:
        tally = Tally(self._recorder.device)
        accounts: dict[str, _Account] = {}
        layers = dict(model.named_sublayers(include_self=True))
        for name, layer in layers.items():
            # Not `parameters()`, which PaddleNLP's prompt templates override.
            own = [each for each in layer._parameters.values() if each is not None]
            size = tally.add_elements(weights_of(own))
            trained = Tally(self._recorder.device).add_elements(
                weights_of(each for each in own if not each.stop_gradient)
            )
            account = accounts[name] = _Account(name, type(layer).__name__, size, trained)
            if name:
                parent = name.rpartition(".")[0]
                while parent not in accounts:  # a layer's own name may hold dots
                    parent = parent.rpartition(".")[0]
                accounts[parent].children.append(account)
        return {id(layer): accounts[name] for name, layer in layers.items()}

    def call(self, call: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        account = self._accounts.get(id(layer))
        if account is None or self._paused:
            return call(layer, *args, **kwargs)
        self._enter(account, args)
        outputs = call(layer, *args, **kwargs)
        self._leave(account, outputs)
        return outputs

    @harmless
    def _enter(self, account: _Account, inputs: object) -> None:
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
        """Before the first layer, stage 2's wrapper makes its gradient buffers, and a Trainer copies a pinned batch."""
        copies = min(self._pinned.copied_bytes(), max(self._root.activations - new_gradients, 0))
        for size in sorted((new_gradients, copies), reverse=True):  # each is taken from the line that holds most
            self._root.activations -= size
            self._lines.discount(size)

    @harmless
    def _leave(self, account: _Account, outputs: object) -> None:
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
        if self._in_forward:
            self._wait()
            account, now = self._running[-1], self._now()
            account.time += now - self._since
            account.activations += self._change()
            self._since = now

    def _change(self) -> int:
        before, self._live = self._live, self._count()
        return self._live - before

    def _claim(self, values: object, maker: _Account) -> None:
        for tensor in tensors_in(values):
            if id(tensor) in self._known or tensor.persistable:
                continue
            self._known[id(tensor)] = weakref.ref(tensor, partial(self._before_release, id(tensor)))
            if not tensor.stop_gradient and not tensor.is_leaf:
                # The hook goes when the graph does. Its handle is dropped, because it would keep the tensor alive.
                tensor.register_hook(partial(self._arrive, maker))
            if self._in_forward:
                size = Tally(self._recorder.device).add([tensor])
                maker.unsettled += size
                after_release(tensor, _PROBE, partial(self._after_release, maker, size))

    @native_callback
    def _before_release(self, identity: int, _: object) -> None:
        self._known.pop(identity, None)
        if self._in_forward:
            self._running[-1].activations += self._change()

    @native_callback
    def _after_release(self, maker: _Account, size: int) -> None:
        if self._in_forward:
            freed = -self._change()
            credited = max(min(freed, size, maker.activations), 0)
            maker.activations -= credited
            maker.unsettled -= credited
            self._running[-1].activations -= freed - credited

    @native_callback
    @harmless
    def _arrive(self, maker: _Account, gradient: Tensor) -> None:
        if not self._is_deriving:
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
        """A pipeline's stage runs a micro-batch. The first is followed through each of the rank's chunks of layers.

        The stage keeps what it `received` for backward, as it does activations.
        """
        if chunk in self._chunks or not paddle.is_grad_enabled():
            return
        self._chunks.add(chunk)
        self._wait()
        self._in_forward, self._paused = True, False
        self._root.calls = 1  # a schedule calls `forward` itself, which fires no hook
        self._root.activations += Tally(self._recorder.device).add(tensors_in(received))
        self._live = self._count()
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

    def _begin_stretch(self, account: _Account) -> None:
        self._end_stretch()
        # A kept graph may fire a tensor's hook after `close`. And without a reset, a stretch's peak is unknown.
        if not self._is_closed and self._recorder.tensor_quality == EXACT:
            self._stretch = account, self._meter.open()

    def _end_stretch(self) -> None:
        if self._stretch:
            (account, level), self._stretch = self._stretch, None
            self._meter.close(level)
            account.backward_peak = max(account.backward_peak or 0, level.peak)

    def close(self) -> None:
        self._in_forward, self._is_closed = False, True
        self._patches.close()
        self._stack_room.close()
        self._lines.close()
        self._end_stretch()
        for reference in list(self._known.values()):
            forget_release(reference(), _PROBE)
        self._known.clear()
        self._pinned = NOT_PINNED  # hooks on a graph may keep this profile for longer than the loop keeps its batch

    def lines(self, step: int) -> AnyRecord:
        """Those of forward's highest moment if the pass peaks there, and else those that backward begins with."""
        if self._lines.obstacle:
            return Note(topic="lines", message=f"Lines are not measured {self._lines.obstacle}.")
        in_backward = max(account.backward_peak or 0 for account in self._root.tree())
        at_peak = 0 < in_backward < self._lines.peak
        return records.Lines(step=step, at_peak=at_peak, lines=self._lines.lines(at_peak=at_peak))

    def records(self, step: int, shape: Shape | None) -> list[records.Layer]:
        _settle(self._root)
        return [_record(account, step, None if account.name else shape) for account in self._root.tree()]


def _settle(account: _Account) -> None:
    """A layer that freed more than it made was the last holder of a view of its sublayers' outputs."""
    for child in account.children:
        _settle(child)
    if account.activations < 0:
        for maker in sorted(account.tree(), key=lambda maker: -min(maker.unsettled, maker.activations)):
            moved = max(min(-account.activations, maker.unsettled, maker.activations), 0)
            maker.activations -= moved
            maker.unsettled -= moved
            account.activations += moved


def _record(account: _Account, step: int, shape: Shape | None) -> records.Layer:
    tree = list(account.tree())
    return records.Layer(
        step=step,
        name=account.name,
        type=account.type,
        calls=account.calls,
        own_activations=account.activations,
        activations=sum(part.activations for part in tree),
        parameter_bytes=sum(part.parameter_bytes for part in tree),
        forward_time=sum(part.time for part in tree),
        backward_peak=max((part.backward_peak for part in tree if part.backward_peak is not None), default=None),
        output_bytes=account.output_bytes,
        own_trained_bytes=account.trained_bytes,
        reruns=account.reruns,
        shape=shape,
    )
