"""What healthy programs are told."""

import re

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from tests.session import loops
from tests.support import models, stack
from tests.support.training import make_trainer

pytestmark = stack.needs_peak_reset


def traced(program):
    from paddle_trainer import Tracer

    with Tracer("out"):
        program()
    return summarize("out")


def prediction():
    model = loops.Net(1024)
    with paddle.no_grad():
        for image, _ in loops.loader():
            model(image)


def data_kept_as_a_tensor():
    images, model = paddle.ones([20_000, 192]), loops.Net()
    optimizer = loops.adam(model)
    for step in range(12):
        loops.update(optimizer, model(images[8 * step : 8 * step + 8] / 255).mean())


def high_level():
    model = paddle.Model(loops.Net(512))
    model.prepare(loops.adam(model), paddle.nn.CrossEntropyLoss())
    model.fit(loops.Images(), loops.Images(), batch_size=8, epochs=4, verbose=0)


def trainer_beside_a_table():
    table = paddle.ones([4096, 1024])
    make_trainer("run", max_steps=12).train()
    return table


def trainer_that_only_evaluates():
    make_trainer("run", models.Mlp(hidden=4096)).evaluate()


@pytest.mark.parametrize(
    "program", [prediction, data_kept_as_a_tensor, high_level, trainer_beside_a_table, trainer_that_only_evaluates]
)
def test_it_is_not_sent_after_a_leak_or_told_to_give_up_its_weights(isolated, capsys, program):
    findings = isolated(traced, program).findings
    assert "dominant_part" in [each.id for each in findings]
    words = " ".join(f"{each.id} {each.advice}" for each in findings)
    assert not re.search("memory_growth|detach|split them|quantized", words), words
    assert not re.search(r"advice *\n", capsys.readouterr().err)
