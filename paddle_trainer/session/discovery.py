"""A program with no Trainer, as a session needs it: its models, optimizers and loaders are found among the living."""

import gc
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import paddle
from paddle.optimizer import Optimizer as PaddleOptimizer

from paddle_trainer.arguments import TracingArguments, outer_settings
from paddle_trainer.capture.census import Census, take_census
from paddle_trainer.capture.parameters import get_num_params, model_name, parameter_bytes
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.layer_state import has_parameters, sublayers_of, tree
from paddle_trainer.compat.optimizers import parameters_of
from paddle_trainer.compat.parallel import is_static, unwrapped
from paddle_trainer.compat.pipelines import pipeline_of, stage_of
from paddle_trainer.compat.toolkits import logit_channels, running_toolkits, settings_of_readers
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Optimizer, PaddleLayer
from paddle_trainer.trace.records import Model
from paddle_trainer.trace.settings import for_trace

T = TypeVar("T")


class Living(Generic[T]):
    """Objects in the order of their adding, by identity, for as long as the program keeps them."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._references = {id(item): weakref.ref(item) for item in items}

    def add(self, item: T) -> None:
        if item not in self:
            self._references = {id(each): weakref.ref(each) for each in (*self.all(), item)}

    def __contains__(self, item: object) -> bool:
        reference = self._references.get(id(item))
        return reference is not None and reference() is item

    def all(self) -> list[T]:
        items = []
        for reference in self._references.values():
            item = reference()
            if item is not None:
                items.append(item)
        return items


class _Models(paddle.nn.Layer):  # type: ignore[misc]
    """Holds several models as one. It is made for each use, since it would keep them alive."""

    def __init__(self, models: list[PaddleLayer]) -> None:
        super().__init__()
        names = [type(model).__name__ for model in models]
        for index, (name, model) in enumerate(zip(names, models, strict=True)):
            suffix = f"_{names[:index].count(name)}" if names.count(name) > 1 else ""
            self.add_sublayer(name + suffix, model)


class FoundProgram:
    """The `Program` of a `Tracer`. It learns of models and optimizers as they are used."""

    has_trainer = False
    layer_step = TracingArguments.trace_layer_step
    pad_id = None

    def __init__(
        self,
        trace_dir: Path,
        model: PaddleLayer | None = None,
        optimizer: Optimizer | None = None,
        stall_seconds: float | None = None,
    ) -> None:
        self.trace_dir, self.stall_seconds = trace_dir, stall_seconds
        self.finished_steps = 0
        self.has_workers = False
        self.settings: dict[str, object] = {"trace_stall_seconds": stall_seconds}
        self.optimizers = Living(filter(None, [optimizer]))
        self._given = Living([] if model is None else [model])
        self._roots: Living[PaddleLayer] = Living()  # every model, whether or not it is called
        self._parts: Living[PaddleLayer] = Living()  # they and their layers
        self._called: Living[PaddleLayer] = Living()

    def search(self) -> None:
        """Find the models, optimizers and loaders that exist. Objects are asked only for their type."""
        kinds = (paddle.nn.Layer, PaddleOptimizer, paddle.io.DataLoader)
        found: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        self._add_models([each for each in found if isinstance(each, paddle.nn.Layer) and "training" in vars(each)])
        for each in found:
            if isinstance(each, PaddleOptimizer) and parameters_of(each):
                self.optimizers.add(each)
            elif isinstance(each, paddle.io.DataLoader):
                self.has_workers |= getattr(each, "num_workers", 0) > 0
        loaders = [each for each in found if isinstance(each, paddle.io.DataLoader) and "batch_sampler" in vars(each)]
        self.settings |= settings_of_readers(loaders) or {}

    def _add_models(self, layers: list[PaddleLayer]) -> None:
        layers = [layer for layer in (*self._roots.all(), *layers) if type(layer) is not _Models]
        inner = {id(child) for layer in layers for child in sublayers_of(layer)}
        self._roots = Living(layer for layer in layers if id(layer) not in inner and has_parameters(layer))
        self._parts = Living(part for root in self._roots.all() for part in tree(root) if has_parameters(part))

    def notice(self, layer: PaddleLayer) -> bool:
        """Note that a layer is called, and say whether it is a model or a part of one.

        A criterion or a transform is neither.
        """
        if layer not in self._called:
            if not has_parameters(layer):
                return False
            if layer not in self._parts:
                self._add_models(tree(layer))
            self._called.add(layer)
        return True

    def trained_models(self) -> list[PaddleLayer]:
        """List those that an optimizer updates. Of several that share weights, it takes the one that is called."""
        unclaimed = {id(each) for optimizer in self.optimizers.all() for each in parameters_of(optimizer)}
        trained = []
        for root in sorted(self._roots.all(), key=lambda root: not self._is_called(root)):
            own = unclaimed.intersection(map(id, root.parameters()))
            if own:
                unclaimed -= own
                trained.append(root)
        return trained

    def all_models(self) -> list[PaddleLayer]:
        return self._roots.all()

    def is_the_only_one_trained(self, layer: PaddleLayer) -> bool:
        trained = self.trained_models()
        return len(trained) == 1 and any(part is layer for part in tree(trained[0]))

    def _is_called(self, root: PaddleLayer) -> bool:
        return any(part in self._called for part in tree(root))

    def _at_work(self) -> list[PaddleLayer]:
        trained = self.trained_models()
        helpers = [root for root in self._roots.all() if self._is_called(root) and root not in Living(trained)]
        return self._given.all() or [*trained, *helpers] or self._roots.all()

    @property
    def model(self) -> PaddleLayer:
        models = list(map(unwrapped, self._at_work()))
        return models[0] if len(models) == 1 else _Models(models)

    @property
    def wrapper(self) -> PaddleLayer:
        """The `DataParallel` that has been called, or else the first model that has."""
        return max(self._called.all(), key=lambda layer: isinstance(layer, paddle.DataParallel), default=_NO_MODEL)

    @property
    def pipeline_stage(self) -> int | None:
        return next((stage_of(each) for each in map(pipeline_of, self._roots.all()) if each is not None), None)

    @property
    def has_unlike_passes(self) -> bool:
        return len(self.optimizers.all()) > 1

    def take_census(self, device: Device) -> Census:
        optimizers = self.optimizers.all()
        loose = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        return take_census(_NO_MODEL, optimizers, device, self._roots.all(), loose)

    # no message: a name in the trace
    def describe_model(self) -> Model:
        """Describe the trained models. A teacher takes memory, but is not what the run is known by."""
        models = list(map(unwrapped, self._given.all() or self.trained_models() or self._at_work()))
        together = _Models(models)
        return Model(
            name=" + ".join(map(model_name, models)) or "no model yet",
            parameters=get_num_params(together),
            trainable_parameters=get_num_params(together, only_trainable=True),
            parameter_bytes=parameter_bytes(together),
            can_split=False,
        )

    def describe_arguments(self) -> dict[str, object]:
        names = sorted({type(optimizer).__name__ for optimizer in self.optimizers.all()})
        found = self.settings | outer_settings.as_arguments() | {"optimizer": " + ".join(names) or None}
        if self._has_a_compiled_model():
            found["to_static"] = True
        found["logit_channels"] = sum(filter(None, map(logit_channels, self.trained_models()))) or None
        return for_trace(found)

    @harmless
    def _has_a_compiled_model(self) -> bool:
        return any(map(is_static, self._roots.all()))

    def describe_software(self) -> dict[str, str]:
        return running_toolkits()


_NO_MODEL = _Models([])
