"""Weighs Pillow's images, whose pixels lie in a native object of a class that it does not publish."""

import sys
from typing import Any

from paddle_trainer.objects import class_name

_BYTES_BY_MODE = {"1": 1, "L": 1, "P": 1, "I;16": 2}
_USUAL_BYTES = 4  # of a pixel: RGB is padded


def is_picture(value: object) -> bool:
    """Tell whether a value is one of Pillow's images, without importing Pillow."""
    module = sys.modules.get("PIL.Image")
    kind = module and vars(module).get("Image")  # another thread may be importing it
    return isinstance(kind, type) and type.__subclasscheck__(kind, type(value))


def pixel_bytes(value: Any) -> int:
    """Weigh the object that holds an image's pixels. Any other value has none."""
    if class_name(value) != "ImagingCore":
        return 0
    width, height = value.size
    return int(width * height * _BYTES_BY_MODE.get(value.mode, _USUAL_BYTES))
