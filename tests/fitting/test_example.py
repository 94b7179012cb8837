"""examples/pretrain_bert.py."""

import re

import pytest

from tests.examples.test_scripts import run_example
from tests.support import stack

pytestmark = stack.needs_paddlenlp


def test_it_learns_the_same_in_micro_batches_as_whole(isolated, capsys):
    losses = []
    for size in (5, 16):
        options = f"--global_batch_size 16 --micro_batch_size {size} --max_steps 4 --dropout 0"
        isolated(run_example, "pretrain_bert", *options.split())
        losses.append([float(loss) for loss in re.findall(r"masked words ([\d.]+)", capsys.readouterr().out)])
    assert losses[0] == pytest.approx(losses[1], abs=1.5e-4)  # they are printed with four decimals
    assert losses[0][-1] < losses[0][0] - 0.3
