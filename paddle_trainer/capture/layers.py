"""Measures every layer during one forward and backward pass."""

import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_trainer.capture.census import Tally, tensors_in
from paddle_trainer.capture.meter import Level, Meter
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import EXACT, Layer

_PROBE = "_paddle_trainer_probe"


def is_static(model: paddle.nn.Layer) -> bool:
    return any(isinstance(layer.forward, StaticFunction) for layer in model.sublayers(include_self=True))


def _is_pipeline(model: paddle.nn.Layer) -> bool:
    """Auto parallel has no class for it, but puts each stage's parameters on a mesh of their own."""
    meshes = {tuple(parameter.process_mesh.process_ids) for parameter in model.parameters() if parameter.is_dist()}
    layers = model.sublayers(include_self=True)
    return len(meshes) > 1 or any(isinstance(layer, PipelineLayer) and layer._num_stages > 1 for layer in layers)


def obstacle_to_hooks(model: paddle.nn.Layer) -> str | None:
    """Why hooks on this model's layers would do harm or give wrong figures, if they would."""
    if is_static(model):
        return "under to_static, which would compile the hooks into the program"
    if _is_pipeline(model):
        return "under pipeline parallel, where waiting for the device in the middle of a pass could block the ranks"
    if any(hasattr(parameter, "fw_storage") for parameter in model.parameters()):
        return "under sharding stage 3, whose gathered parameters would pass for activations"
    return None


@dataclass(eq=False)
class _Account:
    """What one layer itself, without its sublayers, has been charged."""

    name: str
    type: str
    parameter_bytes: int
    children: list["_Account"] = field(default_factory=list)
    calls: int = 0
    activations: int = 0
    time: int = 0
    backward_peak: int | None = None
    unsettled: int = 0  # bytes of outputs that may have been freed without our seeing it

    def tree(self) -> Iterator["_Account"]:
        yield self
        for child in self.children:
            yield from child.tree()


class _Finalizer:
    """Kept in a tensor's attributes, which Paddle releases just after the tensor's memory."""

    def __init__(self, after_release: Callable[[], object]) -> None:
        self._after_release = after_release

    def __del__(self) -> None:
        self._after_release()


class LayerProfile:
    """Hooks every layer from its creation until `close`.

    Forward: each change of the live bytes between two hooks is charged to the layer that was running. An output that
    is freed later, as logits are, is credited to the layer that made it.

    Backward: layers have no hooks there, but tensors do. The gradient of a tensor arrives just before the code that
    made it is differentiated, so each stretch between two arrivals belongs to that tensor's maker.
    """

    def __init__(self, model: paddle.nn.Layer, recorder: Recorder, meter: Meter) -> None:
        self._recorder = recorder
        self._meter = meter
        self._in_forward = True
        self._stretch: tuple[_Account, Level] | None = None
        self._known: dict[int, weakref.ref[paddle.Tensor]] = {}
        self._handles: list[Any] = []
        self._root = self._hook_layers(model)
        self._running = [self._root]
        self._live = recorder.tensor_count()
        self._since = time.perf_counter_ns()

    def _hook_layers(self, model: paddle.nn.Layer) -> _Account:
        tally = Tally(self._recorder.device)
        accounts: dict[str, _Account] = {}
        layers = dict(model.named_sublayers(include_self=True))
        for name, layer in layers.items():
            size = tally.add(layer._parameters.values())  # PaddleNLP's prompt templates override `parameters`
            account = accounts[name] = _Account(name, type(layer).__name__, size)
            if name:
                parent = name.rpartition(".")[0]
                while parent not in accounts:  # a layer's own name may hold dots
                    parent = parent.rpartition(".")[0]
                accounts[parent].children.append(account)
        for name, layer in layers.items():  # only now, so that a fault above leaves no hook behind
            self._handles.append(layer.register_forward_pre_hook(partial(self._enter, accounts[name])))
            self._handles.append(layer.register_forward_post_hook(partial(self._leave, accounts[name])))
        return accounts[""]

    @harmless
    def _enter(self, account: _Account, layer: paddle.nn.Layer, inputs: object) -> None:
        self._charge()
        self._claim(inputs, self._running[-1])
        self._running.append(account)
        if self._in_forward:
            account.calls += 1
        else:  # recompute runs the layer again
            self._begin_stretch(account)
        self._since = time.perf_counter_ns()

    @harmless
    def _leave(self, account: _Account, layer: paddle.nn.Layer, inputs: object, outputs: object) -> None:
        self._charge()
        self._claim(outputs, account)
        while len(self._running) > 1 and self._running.pop() is not account:
            pass  # a sublayer raised, and its caller went on
        if not self._in_forward:
            self._begin_stretch(self._running[-1])
        self._since = time.perf_counter_ns()

    def _charge(self) -> None:
        if self._in_forward:
            self._recorder.device.synchronize()
            account, now = self._running[-1], time.perf_counter_ns()
            account.time += now - self._since
            account.activations += self._change()
            self._since = now

    def _change(self) -> int:
        before, self._live = self._live, self._recorder.tensor_count()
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
                if hasattr(tensor, "__dict__"):  # not before Paddle 3
                    setattr(tensor, _PROBE, _Finalizer(partial(self._after_release, maker, size)))

    def _before_release(self, identity: int, _: object) -> None:
        self._known.pop(identity, None)
        if self._in_forward:
            self._running[-1].activations += self._change()

    def _after_release(self, maker: _Account, size: int) -> None:
        if self._in_forward:
            freed = -self._change()
            credited = max(min(freed, size, maker.activations), 0)
            maker.activations -= credited
            maker.unsettled -= credited
            self._running[-1].activations -= freed - credited

    @harmless
    def _arrive(self, maker: _Account, gradient: paddle.Tensor) -> None:
        self.end_forward()
        self._begin_stretch(maker)

    def end_forward(self) -> None:
        if self._in_forward:
            self._charge()
            self._in_forward = False
            self._begin_stretch(self._root)

    def _begin_stretch(self, account: _Account) -> None:
        self._end_stretch()
        # A kept graph may fire a tensor's hook after `close`. And without a reset, a stretch's peak is unknown.
        if self._handles and self._recorder.tensor_quality == EXACT:
            self._stretch = account, self._meter.open()

    def _end_stretch(self) -> None:
        if self._stretch:
            (account, level), self._stretch = self._stretch, None
            self._meter.close(level)
            account.backward_peak = max(account.backward_peak or 0, level.peak)

    def close(self) -> None:
        self._in_forward = False
        while self._handles:
            self._handles.pop().remove()
        self._end_stretch()
        for reference in list(self._known.values()):
            getattr(reference(), "__dict__", {}).pop(_PROBE, None)
        self._known.clear()

    def records(self, step: int) -> list[Layer]:
        _settle(self._root)
        return [_record(account, step) for account in self._root.tree()]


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


def _record(account: _Account, step: int) -> Layer:
    tree = list(account.tree())
    return Layer(
        step=step,
        name=account.name,
        type=account.type,
        calls=account.calls,
        own_activations=account.activations,
        activations=sum(part.activations for part in tree),
        parameter_bytes=sum(part.parameter_bytes for part in tree),
        forward_time=sum(part.time for part in tree),
        backward_peak=max((part.backward_peak for part in tree if part.backward_peak is not None), default=None),
    )
