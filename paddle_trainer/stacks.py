"""The stacks that train, and how they differ. None of them trains after a plain install, so each needs a few pins.

setup.py makes the extras from these, and `installation` explains a broken environment with them. setup.py runs this
file before anything is installed, so it imports only the standard library.
"""

from typing import NamedTuple


class PinnedStack(NamedTuple):
    """A Paddle and a trainer that train together, given the pins."""

    paddle_version: str
    trainer: str
    pins: tuple[str, ...]

    def requirements(self, paddle: str = "paddlepaddle") -> list[str]:
        return [f"{paddle}=={self.paddle_version}", self.trainer, *self.pins]


# These are imported without being required.
UNDECLARED_BY_PADDLE: tuple[str, ...] = ("setuptools",)
UNDECLARED_BY_TRAINERS: tuple[str, ...] = (*UNDECLARED_BY_PADDLE, "pip")
_PADDLENLP = (*UNDECLARED_BY_TRAINERS, "aistudio-sdk==0.2.6", "pyarrow<21", "protobuf<7")

# On Python 3.12 a later paddle2onnx needs a package that has no wheel, and takes many minutes to compile.
MAIN = PinnedStack("3.3.1", "paddlenlp==3.0.0b4", (*_PADDLENLP, "paddle2onnx==1.3.1; python_version >= '3.12'"))
OLDER = PinnedStack("2.6.2", "paddlenlp==2.8.1", (*_PADDLENLP, "numpy<2", "huggingface_hub<1", "datasets<5.1"))
FORMERS = PinnedStack("3.3.1", "paddleformers==1.2.0", (*UNDECLARED_BY_TRAINERS, "pyarrow<22"))
