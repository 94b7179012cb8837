"""A new lever is one class and one entry in `LEVERS`. Budgets, recovery from OOM and advice then use it."""

import logging
import subprocess
import sys

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.compat.checkpointing import recompute_set
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever
from paddle_trainer.trace.records import MicroBatch
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.fitting import cases
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.training import records

OTHERS_FORBIDDEN = {"loss_chunk_size": 0, "recompute_layers": 0, "offload_activations": False}
TOO_SMALL = 8 * MIB


class CheckpointAllLever(Lever):
    """Turns on upstream's own gradient checkpointing. Nothing in the package knows of this lever."""

    setting = "checkpoint_all"
    advice = "{settings} keeps only the blocks' inputs{saving}."

    def values(self, work):
        return [None, True] if work.trains and work.model.blocks else [None]

    def applied(self, value, target):
        return recompute_set(target.model, True)

    def saving(self, value, work, memory):
        return memory.saving(lambda moment: moment.fixed + moment.growing - moment.recomputable)


def train(output_dir, *, has_lever, capacity=None, **arguments):
    if has_lever:
        LEVERS.append(CheckpointAllLever())
    logged = cases.messages(logging.INFO)
    case = {"model": models.llama(num_hidden_layers=6), "rows": models.causal_rows(2, 256)}
    settings = {"per_device_train_batch_size": 1, "max_steps": 2, "skip_memory_metrics": False}
    trainer = cases.build(output_dir, case, **settings | arguments)
    if capacity:
        paddle.device.empty_cache()
        set_device_capacity(capacity)
    return cases.train(trainer) | {"logged": "\n".join(logged)}


@stack.needs_paddlenlp_3
def test_a_budget_recovery_and_advice_use_a_lever_that_is_only_in_the_list(on_device, tmp_path):
    expected = on_device(train, tmp_path / "roomy", has_lever=False)
    tight = {"capacity": TOO_SMALL, **OTHERS_FORBIDDEN}
    with pytest.raises((MemoryError, OSError), match="nothing left to try"):
        on_device(train, tmp_path / "without", has_lever=False, auto_micro_batch=True, **tight)

    for reason, arguments in (("out_of_memory", {"auto_micro_batch": True}), ("budget", {"memory_budget": "100%"})):
        found = on_device(train, tmp_path / reason, has_lever=True, **arguments, **tight)
        cases.assert_same_training(found, expected)
        assert "checkpoint_all=True" in found["logged"]
        [record] = records(tmp_path / reason, MicroBatch)
        assert (record.reason, record.other_settings) == (reason, {"checkpoint_all": 1})

    LEVERS.append(CheckpointAllLever())
    try:
        advice = finding(summarize(tmp_path / "roomy"), "dominant_part").advice
    finally:
        LEVERS.pop()
    assert "checkpoint_all=True keeps only the blocks' inputs" in advice


def test_the_list_is_read_without_paddle():
    program = "import sys, paddle_trainer.levers.choice; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
