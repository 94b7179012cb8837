"""A toolkit with a loop of its own, in an environment with no PaddleNLP: `make test-toolkit`."""

import importlib.util
import re
import sys

import pytest

from paddle_trainer.analysis.summary import summarize
from tests.support.isolation import REPOSITORY
from tests.support.programs import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddleseg"), reason="needs PaddleSeg")
EXAMPLE = REPOSITORY / "examples" / "segment_squares.py"
WEIGHTS = "unet.pdparams"


def test_paddleseg_trains_unchanged(tmp_path):
    import paddle

    assert not importlib.util.find_spec("paddlenlp")
    for name, run in (("plain", ()), ("traced", ("-m", "paddle_trainer", "run"))):
        (tmp_path / name).mkdir()
        finished = run_python(*run, EXAMPLE, cwd=tmp_path / name)
        assert finished.returncode == 0, finished.stderr
    plain, traced = (paddle.load(str(tmp_path / name / WEIGHTS), return_numpy=True) for name in ("plain", "traced"))
    assert all((plain[name] == traced[name]).all() for name in plain)

    summary = summarize(tmp_path / "traced")
    assert (summary.status, summary.steps.count) == ("finished", 8)
    assert (summary.settings.model.name, summary.peak.batch_shape) == ("UNet", (4, 3, 32, 32))
    size = sum(array.nbytes for name, array in traced.items() if not name.startswith("cls."))  # an alias of `conv`
    parts = summary.breakdown
    assert parts.parameters == size
    assert (parts.gradients, parts.optimizer) == pytest.approx((size, size), rel=0.01)  # one velocity for each weight
    assert abs(parts.other) < 0.02 * summary.peak.tensor_bytes
    assert summary.layers[0].activation_bytes == pytest.approx(parts.activations, rel=0.02)


def test_paddleseg_keeps_to_a_budget_with_identical_weights():
    from benchmarks.toolkits.recipes import Segmentation
    from benchmarks.toolkits.runs import train

    recipe = Segmentation("PP-LiteSeg", side=160)
    roomy = train(recipe, batch=16, steps=2)
    budget = roomy.peak - 180  # MiB, of the 350 that its activations take
    ours = train(recipe, batch=16, steps=2, budget=budget)
    assert ours.peak <= budget
    assert ours.weights == roomy.weights


def test_the_first_advice_after_an_oom_is_a_flag_that_finishes_the_run(capsys):
    from benchmarks.toolkits import advice
    from benchmarks.toolkits.recipes import Segmentation

    job = advice.Job(Segmentation("PP-LiteSeg", side=128), batch=24, capacities=())
    assert advice.check(sys.executable, job, mebibytes=200)
    assert re.search(r"'--batch_size': [2-9]", capsys.readouterr().out)
