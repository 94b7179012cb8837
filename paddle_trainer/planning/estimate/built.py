"""What comes of building a job's model, be it from its class or from its parts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paddle_trainer.planning.estimate.files import ConfigError, with_advice
from paddle_trainer.protocols import PaddleLayer


class UnusableClassError(ConfigError):
    """The model's class is not installed, or cannot be built here."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(with_advice(cause, advice) if advice else cause)
        self.cause = cause


class IgnoredKeyError(UnusableClassError):
    """The class would build another model than the config's."""


class BuiltModel(NamedTuple):
    model: PaddleLayer  # with its adapters
    settings: Mapping[str, Any]  # those that it read from its config, with their values
    has_tensor_parallel: bool = True
    has_pipeline: bool = True
