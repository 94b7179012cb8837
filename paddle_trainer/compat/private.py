"""Declares the names of Paddle and of the trainers that are not public, and so may be gone in any release.

Each is looked up when it is first needed. If it is missing, the error names the one feature that needs it. Tracing
then goes on without that feature, and a lever or a forecast refuses to run.
"""

import ctypes
import pkgutil
import sys
from functools import cached_property
from typing import Any

from paddle_trainer.language import Phrase
from paddle_trainer.log import FeatureOffError

declared: list["PrivateName | PrivateAttribute"] = []  # a test takes each away in turn


class PrivateName:
    """A function, class or constant, such as `PrivateName("paddle:Tensor._holder_size", Phrase("the breakdown"))`.

    `path` is a module, a colon, and the attributes that lead to the name. `feature` completes "... is off": a
    phrase, or the name of a setting.
    """

    def __init__(self, path: str, feature: Phrase | str) -> None:
        self.path = path
        self.feature = feature
        declared.append(self)

    @cached_property
    def value(self) -> Any:
        try:
            return self._find()
        except (ImportError, AttributeError, OSError, ValueError) as error:
            raise FeatureOffError(self.feature, self.path.replace(":", ".")) from error

    def _find(self) -> object:
        return pkgutil.resolve_name(self.path)

    @cached_property
    def exists(self) -> bool:
        """Whether it can be found. Ask this of a name that only some of the supported versions have."""
        try:
            self.value  # noqa: B018
        except FeatureOffError:
            return False
        return True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


class PrivateSymbol(PrivateName):
    """A C++ flag that Python cannot set, by its mangled name. Its `value` is a `ctypes.c_bool`."""

    def __init__(self, path: str, feature: Phrase | str, *, on_windows: str) -> None:
        super().__init__(on_windows if sys.platform == "win32" else path, feature)

    def _find(self) -> object:
        if sys.platform == "win32":  # it does not look in the libraries that a library has loaded
            return ctypes.c_bool.in_dll(ctypes.CDLL("phi.dll"), self.path)
        extension = pkgutil.resolve_name("paddle.base:libpaddle")
        return ctypes.c_bool.in_dll(ctypes.CDLL(extension.__file__), self.path)


class PrivateAttribute:
    """An attribute that instances have, such as `PrivateAttribute("_sub_layers", Phrase("the layer table"))`."""

    def __init__(self, path: str, feature: Phrase | str) -> None:
        self.path = path
        self.feature = feature
        declared.append(self)

    def of(self, instance: object) -> Any:
        try:
            return getattr(instance, self.path)
        except AttributeError as error:
            raise FeatureOffError(self.feature, f"{type(instance).__name__}.{self.path}") from error

    def set(self, instance: object, value: object) -> None:
        self.of(instance)  # a new attribute would do nothing, in silence
        setattr(instance, self.path, value)
