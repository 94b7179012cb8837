"""Wrappers are passed over for the line that called them."""

import functools
import importlib
import sys
from pathlib import Path

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.frames import frames_of_traceback, users_line
from tests.session import loops
from tests.support import models, stack
from tests.support.training import make_trainer

pytestmark = stack.needs_peak_reset

LIBRARY = """
import paddle

original = paddle.nn.functional.linear

def checked_linear(x, weight, bias=None, name=None):
    is_plain = weight.element_size() > 1
    return original(x, weight, bias) if is_plain else None

class Thin(paddle.nn.Linear):
    def forward(self, x):
        if x.ndim > 8:
            return x
        return super().forward(x)

class Working(paddle.nn.Linear):
    def forward(self, x):
        wide = super().forward(x)
        return wide
"""


def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return result  # noqa: RET504

    return wrapper


class Net(paddle.nn.Layer):
    def __init__(self, kind):
        super().__init__()
        folder = Path("site-packages").absolute()
        folder.mkdir()
        (folder / "library.py").write_text(LIBRARY)
        sys.path.append(str(folder))
        library = importlib.import_module("library")
        self.wide = {"thin": library.Thin, "working": library.Working}.get(kind, paddle.nn.Linear)(8, 4096)
        if kind == "patch":
            paddle.nn.functional.linear = library.checked_linear
        if kind == "decorator":
            self.wide.forward = timed(self.wide.forward)

    def forward(self, features):
        return self.wide(features)


def blamed(kind):
    """For the peak, and for an exception."""
    from paddle_trainer import Tracer

    model = Net(kind)
    optimizer = loops.adam(model)
    with Tracer():
        for _ in range(3):
            loops.update(optimizer, model(paddle.ones([256, 8])).mean())
    with pytest.raises(ValueError, match="InvalidArgument") as raised:
        model(paddle.ones([256, 9]))
    lines = summarize("trace").lines[0], users_line(frames_of_traceback(raised.tb))
    return [(Path(line.file).name, line.function) for line in lines]


@pytest.mark.parametrize("kind", ["patch", "thin", "decorator"])
def test_the_line_that_called_a_wrapper_is_blamed(isolated, kind):
    assert isolated(blamed, kind) == [("test_blamed_lines.py", "forward")] * 2


def test_a_librarys_layer_with_work_of_its_own_is_blamed(isolated):
    assert isolated(blamed, "working") == [("library.py", "forward")] * 2


def lines_of_llama():
    importlib.import_module("paddlenlp.transformers.deepseek_v2.fp8_linear")
    make_trainer("out", models.llama(), models.causal_rows(), max_steps=2).train()
    return {Path(line.file).name for line in summarize("out").lines}


@stack.needs_paddlenlp_3
def test_upstreams_own_patch_of_linear_is_passed_over(isolated):
    files = isolated(lines_of_llama)
    assert "modeling.py" in files and "fp8_linear.py" not in files
