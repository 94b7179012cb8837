"""Recognises the models that are called, and sets up what measures each."""

import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any

import paddle

from paddle_trainer.capture.parameters import model_name, parameter_bytes
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import inference
from paddle_trainer.compat.device import Device, paddles_device
from paddle_trainer.compat.inference import InputHandles
from paddle_trainer.nesting import ARRAYS, leaves
from paddle_trainer.session.calls.predictors import Buffers, PredictorTotals, Shapes
from paddle_trainer.session.calls.probe import CallProbe
from paddle_trainer.trace.vocabulary import is_field_name

Args = tuple[Any, ...]

MOST_MODELS = 32
_MOST_INPUTS = 16
_MOST_LEAVES = 256  # a list of token ids may be long, and has no array
_LONGEST_NAME = 32
_HOST = Device("cpu")


class CalledModel:
    """One predictor, layer or compiled function. Its `totals` are shared with all other copies of the same model."""

    def __init__(self, totals: PredictorTotals, accelerators: list[Device], inputs: InputHandles | None) -> None:
        self.totals = totals
        self.inputs = inputs
        self.is_native = inputs is not None
        self.buffers = Buffers() if self.is_native else None
        self.accelerators = accelerators
        self.item_sizes: list[int] = []  # of its inputs, as last seen
        self.last_shapes: Shapes = ()
        self.last_size = 0
        self.reference: weakref.ref[Any] | None = None
        self._make_probes()

    def _make_probes(self) -> None:
        recorders = [get_recorder(device) for device in (*self.accelerators, _HOST)]
        self.probe = CallProbe(recorders)
        self.close_probe = CallProbe(recorders, reads_heap=True)

    def narrow_to(self, device: Device) -> None:
        """Stop reading, and waiting for, the accelerators that it does not run on."""
        own = [each for each in self.accelerators if each == device]
        if own != self.accelerators:
            self.accelerators = own
            self._make_probes()

    def shapes_of(self, args: Args, kwargs: dict[str, Any]) -> Shapes:
        """`args` begin with the model. A predictor that is run with no others has its inputs in its handles."""
        if self.inputs and len(args) == 1 and not kwargs:
            return self.inputs.shapes()
        return tuple([tuple(array.shape) for array in _arrays_in(args, kwargs)])

    def read_item_sizes(self, args: Args, kwargs: dict[str, Any]) -> None:
        if self.inputs and len(args) == 1 and not kwargs:
            self.item_sizes = self.inputs.item_sizes()
        else:
            arrays = _arrays_in(args, kwargs)
            # The call itself makes a tensor of a numpy array.
            self.item_sizes = [each.element_size() if paddle.is_tensor(each) else 0 for each in arrays]

    def input_bytes(self, shapes: Shapes) -> int:
        return sum([math.prod(shape) * size for shape, size in zip(shapes, self.item_sizes, strict=False)])


def _arrays_in(args: Args, kwargs: dict[str, Any]) -> list[Any]:
    if len(args) == 2 and not kwargs and isinstance(args[1], ARRAYS):
        return [args[1]]
    found = itertools.islice(leaves((args[1:], kwargs)), _MOST_LEAVES)
    return [leaf for leaf in found if isinstance(leaf, ARRAYS)][:_MOST_INPUTS]


class CalledModels:
    """The models that have been called, for as long as the program keeps them. Their totals stay."""

    def __init__(self) -> None:
        self.living: dict[int, CalledModel] = {}  # by identity
        self.totals: dict[Hashable, PredictorTotals] = {}  # by what tells models apart
        self._unknown_origins = itertools.count()

    def add_predictor(self, predictor: Any) -> CalledModel:
        origin, accelerators = inference.origin_of(predictor), inference.accelerators_in_use()
        inputs = InputHandles(predictor, _MOST_INPUTS)
        key: Hashable = origin.path if origin and origin.path else next(self._unknown_origins)
        totals = self._totals_of(key, (origin and origin.name) or "predictor", is_layer=False)
        totals.input_names = [name if is_field_name(name) else "" for name in inputs.names]
        totals.uses_onednn = origin is None or origin.uses_onednn
        for device in accelerators:
            get_recorder(device).stop_counting_retries()
        return self._keep(predictor, CalledModel(totals, accelerators, inputs))

    def add_layer(self, layer: Any) -> CalledModel:
        """It may also be a function that `to_static` has compiled."""
        if isinstance(layer, paddle.nn.Layer):
            origin = inference.origin_of(layer)
            name, size = (origin and origin.name) or model_name(layer), parameter_bytes(layer)
        else:
            name, size = str(getattr(layer, "__name__", "function")), 0
        totals = self._totals_of((name, size), name, is_layer=True)
        totals.uses_onednn = inference.layers_use_onednn()
        device = paddles_device()
        return self._keep(layer, CalledModel(totals, [] if device.is_cpu else [device], None))

    def _totals_of(self, key: Hashable, name: str, *, is_layer: bool) -> PredictorTotals:
        if key not in self.totals and len(self.totals) >= MOST_MODELS - 1:
            key, name = None, "all others"  # no message: a name in the trace
        if key not in self.totals:
            self.totals = self.totals | {key: PredictorTotals(self._unique(name), is_layer=is_layer)}
        return self.totals[key]

    def _unique(self, name: str) -> str:
        name = name.encode(errors="replace").decode()[:_LONGEST_NAME]
        taken = {totals.name for totals in self.totals.values()}
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    def _keep(self, model: object, called: CalledModel) -> CalledModel:
        called.reference = weakref.ref(model, functools.partial(self.living.pop, id(model)))
        self.living[id(model)] = called
        return called

    def forget_layers(self) -> None:
        self.totals = {key: totals for key, totals in self.totals.items() if not totals.is_layer}
        for identity, called in list(self.living.items()):
            if not called.is_native:
                self.living.pop(identity, None)

    def copies(self) -> Counter[str]:
        """Count the living copies of each model, by its name."""
        return Counter(called.totals.name for called in list(self.living.values()))
