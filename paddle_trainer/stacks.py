"""The stacks that train. None of them does after a plain install, so each needs a few pins.

setup.py makes the extras from this table, and `installation` explains a broken environment with it. setup.py runs
this file before anything is installed, so it imports only the standard library.
"""

from typing import NamedTuple


class Pin(NamedTuple):
    """A requirement that upstream does not state, and what goes wrong without it."""

    requirement: str
    symptom: str
    # The pin matters only beside this release of another package.
    only_with: str | None = None
    breaks_import: bool = True


class Stack(NamedTuple):
    paddle_version: str
    trainer: str
    pins: tuple[Pin, ...]

    def requirements(self, paddle: str = "paddlepaddle") -> list[str]:
        return [f"{paddle}=={self.paddle_version}", self.trainer, *(pin.requirement for pin in self.pins)]


_SETUPTOOLS = Pin("setuptools", "Paddle imports it without requiring it")
_PADDLENLP = (
    _SETUPTOOLS,
    Pin("aistudio-sdk==0.2.6", "PaddleNLP imports a function that later releases removed", "aistudio-sdk>=0.3"),
    Pin("pyarrow<21", "`datasets` uses a class that later releases removed", "datasets<2.15"),
    Pin("protobuf<7", "VisualDL, the default logger, crashes in train()", "visualdl<3", breaks_import=False),
)

MAIN = Stack(
    "3.3.1",
    "paddlenlp==3.0.0b4",
    (
        *_PADDLENLP,
        Pin("pip", "PaddleNLP's dependencies import it without requiring it"),
        Pin("paddle2onnx==1.3.1; python_version >= '3.12'", "later releases have no wheel for this Python"),
    ),
)

OLDER = Stack(
    "2.6.2",
    "paddlenlp==2.8.1",
    (
        *_PADDLENLP,
        Pin("numpy<2", "Paddle 2 was built for NumPy 1"),
        Pin("huggingface_hub<1", "PaddleNLP 2 imports names that later releases removed"),
        Pin("datasets<5.1", "later releases need a newer pyarrow"),
    ),
)

FORMERS = Stack(
    "3.3.1",
    "paddleformers==1.2.0",
    (_SETUPTOOLS, Pin("pyarrow<22", "later releases need NumPy 2, which PaddleFormers does not allow")),
)
