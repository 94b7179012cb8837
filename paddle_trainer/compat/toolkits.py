"""Recognises the vision toolkits in this process, and reads from their objects what advice needs. It imports none."""

import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.layer_state import own_parameters, setting_of
from paddle_trainer.log import harmless
from paddle_trainer.nesting import leaves
from paddle_trainer.protocols import PaddleLayer


class _Scripts(NamedTuple):
    """How to tell that a toolkit is in charge. A program that only borrows its layers takes none of its keys."""

    name: str  # in a header's `software`
    imported: str  # a module that must be there
    loops: tuple[str, ...] = ()  # and the modules of which one must be running
    main_folder: str | None = None  # or else the folder of the main script


_SCRIPTS = (
    _Scripts("ppocr", "ppocr", ("tools.program", "tools.infer."), "/tools/infer"),
    _Scripts("ppdet", "ppdet", ("ppdet.engine.",)),
    _Scripts("ppdet", "picodet_postprocess", main_folder="/deploy/python"),  # these scripts do without `ppdet`
    _Scripts("paddleseg", "paddleseg", ("paddleseg.core.", "paddleseg.cvlibs.builder"), "/deploy/python"),
    _Scripts("ppcls", "ppcls", ("ppcls.engine.",)),
    _Scripts("ppcls", "paddleclas", main_folder="/deploy/python"),
)
_LIBRARIES = ("paddleocr", "paddleclas", "paddlex")  # which predict for a program of the user's
_SET_BY_PADDLEX = re.compile(r"PADDLE_PDX_PADDLE(OCR|DETECTION|SEG|CLAS)_PATH")  # for the scripts that it launches
_VERSION = re.compile(r"[0-9][0-9a-z.+]{0,23}")
_NO_VERSION = "unknown"  # as for a checkout
_ALGORITHM = re.compile(r"[A-Z][A-Za-z0-9_+-]{1,23}")
_ASSEMBLED_MODELS = ("BaseModel", "DistillationModel", "RecModel")  # one class for whatever a config describes
_WITHOUT_LOGITS_FOR_PIXELS = ("ppcls.", "ppdet.", "ppocr.")
_CONVOLUTIONS = (paddle.nn.Conv2D, paddle.nn.Conv2DTranspose)
_MOST_HEADS = 5  # any further layers of that width are a coincidence


def running_toolkits() -> dict[str, str]:
    """Give the version of each toolkit at work, by its package. Call it from within the toolkit's call of Paddle."""
    return _find_toolkits() or {}


@harmless
def _find_toolkits() -> dict[str, str]:
    names = [name for name in _LIBRARIES if name in sys.modules]
    names += [scripts.name for scripts in _SCRIPTS if scripts.imported in sys.modules and _is_in_charge(scripts)]
    if names and any(map(_SET_BY_PADDLEX.fullmatch, os.environ)):
        names.append("paddlex")
    return {name: _version_of(name) for name in names}


def _is_in_charge(scripts: _Scripts) -> bool:
    main_folder = Path(str(_global_of("__main__", "__file__"))).parent.as_posix()
    if scripts.main_folder and main_folder.endswith(scripts.main_folder):
        return True
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in traceback.walk_stack(innermost))
    return any(str(frame.f_globals.get("__name__")).startswith(scripts.loops) for frame in frames)


def _global_of(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _version_of(package: str) -> str:
    version = str(_global_of(package, "__version__"))
    return version if _VERSION.fullmatch(version) else _NO_VERSION


@harmless
def architecture_of(model: PaddleLayer) -> str | None:
    """Name a model whose class does not tell its architecture: "DB (MobileNetV3)", or "PPYOLOE"."""
    name, parts = type(model).__name__, dict(model.named_children())
    if name == "YOLOv3" and "yolo_head" in parts:
        return type(parts["yolo_head"]).__name__.removesuffix("Head")
    if name not in _ASSEMBLED_MODELS:
        return None
    backbones = [type(layer).__name__ for path, layer in model.named_sublayers() if path.split(".")[-1] == "backbone"]
    if not backbones:
        return None
    if type(model).__module__.startswith("ppocr."):
        name = _ocr_algorithm() or type(parts.get("head", model)).__name__.removesuffix("Head")
    return f"{name} ({', '.join(dict.fromkeys(backbones))})"


def _ocr_algorithm() -> str | None:
    """PaddleOCR's scripts keep their config in a global, and accept only the algorithms of their own list."""
    config = _global_of("__main__", "config")
    if "tools.program" not in sys.modules or not isinstance(config, dict):
        return None
    algorithm = str(config.get("Architecture", {}).get("algorithm"))
    return algorithm if algorithm != "None" and _ALGORITHM.fullmatch(algorithm) else None


@harmless
def logit_channels(model: PaddleLayer) -> int:
    """Count the logits for each pixel, over all heads, of a model that ends in a convolution as segmentation's do."""
    if type(model).__module__.startswith(_WITHOUT_LOGITS_FOR_PIXELS):
        return 0
    weighted = [layer for layer in model.sublayers() if own_parameters(layer)]
    widths = [setting_of(layer, "out_channels") for layer in weighted]
    if not (weighted and isinstance(weighted[-1], _CONVOLUTIONS) and isinstance(widths[-1], int)):
        return 0
    return widths[-1] * min(widths.count(widths[-1]), _MOST_HEADS)


@harmless
def settings_of_readers(loaders: list[paddle.io.DataLoader]) -> dict[str, int]:
    """Read what a toolkit's loaders may yet deliver, since the batch that fails need not be the largest."""
    settings: dict[str, int] = {}
    for loader in loaders:
        settings |= _scales_of(loader)
    in_order = [loader.batch_sampler for loader in loaders if _is_for_evaluation(loader)]
    if in_order:
        settings["eval_batch_size"] = min(sampler.batch_size for sampler in in_order)
    return settings


def _is_for_evaluation(loader: paddle.io.DataLoader) -> bool:
    """PaddleOCR and PaddleClas make that loader before they train."""
    is_theirs = type(loader.dataset).__module__.startswith(("ppocr.", "ppcls."))
    return is_theirs and isinstance(loader.batch_sampler, paddle.io.BatchSampler) and not loader.batch_sampler.shuffle


def _scales_of(loader: paddle.io.DataLoader) -> dict[str, int]:
    """`largest_image_pixels` is for each sample of the batch size, which with a sampler of scales is `first_bs`."""
    sampler = loader.batch_sampler
    scales = _attribute(sampler, "img_batch_pairs")  # two sides and a batch size for each
    if scales:
        first_bs = scales[0][2]
        if type(sampler).__module__.startswith(
            "ppcls."
        ):  # it shuffles them, so take the one that errs on the safe side
            first_bs = min(samples for _, _, samples in scales)
        pixels = max(width * height * samples for width, height, samples in scales)
        return {"first_bs": first_bs, "largest_image_pixels": pixels // first_bs}
    composed = (loader.collate_fn, _attribute(loader.dataset, "transform"))
    side = _longest_varying_side(each for steps in composed for each in _attribute(steps, "transforms_cls") or ())
    return {"largest_image_pixels": side * side} if side else {}


def _longest_varying_side(transforms: Iterable[object]) -> int:
    """PaddleDetection pads a batch of upright and flat images to a square."""
    varying = (each for each in transforms if _attribute(each, "random_size") or _attribute(each, "keep_ratio"))
    sides = leaves([_attribute(each, "target_size") for each in varying])
    return max((side for side in sides if isinstance(side, int)), default=0)


def _attribute(owner: object, name: str) -> Any:
    """Read an attribute without running a property or a `__getattr__` of the program's."""
    try:
        return object.__getattribute__(owner, "__dict__").get(name)
    except AttributeError:
        return None
