"""Paddle Inference: its entry points, a predictor's inputs, and the model that a predictor was made of."""

import functools
import traceback
import weakref
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.device import Device, read_flag
from paddle_trainer.compat.patching import EntryPoint, EveryThreadSubscriber
from paddle_trainer.language import Phrase
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call, Shape
from paddle_trainer.runtime.exits import replace_everywhere

_FOLLOWING = Phrase("following Paddle Inference")
PREDICTOR_RUN = EntryPoint("paddle.inference:Predictor.run", feature=_FOLLOWING)
RELEASE_BUFFERS = EntryPoint(
    "paddle.inference:Predictor.try_shrink_memory",
    "paddle.inference:Predictor.clear_intermediate_tensor",
    feature=_FOLLOWING,
)

# The toolkits give every model's file one of these names, and tell models apart by their folders.
_COMMON_NAMES = ("inference", "model", "__model__", "inference_model", "infer", "")
_BYTES_BY_TYPE = {"FLOAT64": 8, "INT64": 8, "FLOAT16": 2, "BFLOAT16": 2, "INT8": 1, "UINT8": 1, "BOOL": 1}


class ModelOrigin(NamedTuple):
    """What a predictor's `Config` said. The predictor itself does not tell."""

    path: str
    uses_onednn: bool

    @property
    def name(self) -> str | None:
        parts = PureWindowsPath(self.path).parts  # it splits at both kinds of slash
        names = [PureWindowsPath(parts[-1]).stem, *reversed(parts[-3:-1])] if parts else []
        return next((name for name in names if name not in _COMMON_NAMES), next(iter(names), None))


_origins: "weakref.WeakKeyDictionary[object, ModelOrigin]" = weakref.WeakKeyDictionary()


def origin_of(model: object) -> ModelOrigin | None:
    """Return where a predictor, or a layer from `paddle.jit.load`, was loaded from."""
    return _origins.get(model) if type(model).__hash__ is object.__hash__ else None


@functools.cache
@harmless
def remember_origins() -> None:
    """From now on, note the model of each predictor as it is made, which is often before tracing begins."""
    original = paddle.inference.create_predictor

    def create_predictor(config: object, /) -> object:
        predictor = original(config)
        _note_origin(predictor, config)
        return predictor

    def make_pool(call: Call, pool: object, config: object, /, *args: object) -> None:
        call(pool, config, *args)
        _note_origin(pool, config)

    def copy(call: Call, source: object, /, *args: object) -> object:
        predictor = call(source, *args)
        if source in _origins:
            _origins[predictor] = _origins[source]
        return predictor

    def load_layer(call: Call, /, *args: object, **kwargs: object) -> object:
        layer = call(*args, **kwargs)
        prefix = args[0] if args else kwargs.get("path")
        _origins[layer] = ModelOrigin(f"{prefix}.json", uses_onednn=False)
        return layer

    replace_everywhere(original, create_predictor)
    subscriber = EveryThreadSubscriber(role=None)
    subscriber.subscribe(paddle.jit, "load", load_layer)
    subscriber.subscribe(paddle.inference.Predictor, "clone", copy)
    subscriber.subscribe(paddle.inference.PredictorPool, "__init__", make_pool)
    if hasattr(paddle.inference.PredictorPool, "retrieve"):
        subscriber.subscribe(paddle.inference.PredictorPool, "retrieve", copy)


@harmless
def _note_origin(made: object, config: Any) -> None:
    path = "" if config.model_from_memory() else config.prog_file() or config.model_dir()
    _origins[made] = ModelOrigin(path, uses_onednn=config.mkldnn_enabled())


def layers_use_onednn() -> bool:
    return bool(read_flag("FLAGS_use_mkldnn") or read_flag("FLAGS_use_onednn"))


class InputHandles:
    """A predictor's inputs. Use it only while that lives. To look a handle up takes far longer than to read it."""

    def __init__(self, predictor: Any, most: int) -> None:
        self.names: list[str] = predictor.get_input_names()[:most]
        self._handles = list(map(predictor.get_input_handle, self.names))

    def shapes(self) -> tuple[Shape, ...]:
        return tuple([tuple(handle.shape()) for handle in self._handles])

    def item_sizes(self) -> list[int]:
        """Return the bytes of one element of each."""
        return [_BYTES_BY_TYPE.get(handle.type().name, 4) for handle in self._handles]


def shape_of_failed_copy(error: BaseException) -> Shape | None:
    """Return the shape of the input if an exception came from `copy_from_cpu`, which has given it to the handle."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is paddle.inference.Tensor.copy_from_cpu.__code__:
            return tuple(frame.f_locals["self"].shape())
    return None


def accelerators_in_use() -> list[Device]:
    """List those that hold tensors. A predictor's device need not be the one that Paddle is set to."""
    places = (name.partition(":") for name in paddle.device.get_available_device())
    devices = (Device(kind, int(index or 0)) for kind, _, index in places)
    return [device for device in devices if not device.is_cpu and device.allocated().current() > 0]
