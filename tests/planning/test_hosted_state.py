"""Forecasts and budgets with the optimizer's state on the host, against Paddle's own counter."""

import gc
import logging
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_trainer.nesting import leaves
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.planning import estimates
from tests.planning.common import CLAIMED, counted_peak, llama_trainer, rows_of_each_pass
from tests.support import device, models, stack
from tests.support.modes import PRECISIONS

OURS = {"offload_optimizer_state": True}
UPSTREAMS = {"tensorwise_offload_optimizer" if stack.FORMERS else "offload_optim": True}
ONLY_ROWS = {"loss_chunk_size": 0, "recompute_layers": 0, "offload_activations": False}
# 4.2 MiB of weights, and little else
WIDE = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 500,
}

pytestmark = pytest.mark.skipif(stack.OLD_PADDLE, reason="the plug-in lacks Paddle 2's kernels")


def let_upstream_know_the_device():
    """It would take a plug-in that it has no name for to be the CPU, and never bring the state back itself."""
    module = "trainer.utils.sharding_io" if stack.FORMERS else "trainer.trainer"
    stack.upstream(module).get_env_device = paddle.get_device


def wide_trainer(optimizer=None, batch=1, **arguments):
    let_upstream_know_the_device()
    model, extras = models.llama(**WIDE), {}
    if optimizer:
        schedule = paddle.optimizer.lr.StepDecay(0.01, 1000)
        made = getattr(paddle.optimizer, optimizer)(schedule, parameters=model.parameters())
        extras = {"optimizers": (made, schedule)}
    return llama_trainer(models.causal_rows(4 * batch, 32), model, batch=batch, extras=extras, **arguments)


def planned(**arguments):
    plan = wide_trainer(**arguments).plan_memory()
    return plan.peak(), plan.state_on_host


def trained(**arguments):
    """The peak, and the bytes of state that end up on the host."""
    trainer = wide_trainer(**arguments)
    trainer.train()
    tensors = [each for each in leaves(trainer.optimizer.state_dict()) if isinstance(each, paddle.Tensor)]
    on_host = [each for each in tensors if each.place.is_cpu_place() and each.size > 1]
    return counted_peak(), sum(int(each.size) * each.element_size() for each in on_host)


@pytest.mark.parametrize(
    "arguments",
    [OURS, OURS | PRECISIONS["bf16-O2"], OURS | {"optimizer": "Lamb"}, UPSTREAMS, UPSTREAMS | PRECISIONS["bf16-O2"]],
    ids=",".join,
)
def test_a_plan_gives_the_peak_and_what_the_host_holds(on_device, arguments):
    assert on_device(planned, **arguments) == pytest.approx(on_device(trained, **arguments), rel=CLAIMED)


def real_peak(config, arguments):
    let_upstream_know_the_device()
    return estimates.real_peak(config, arguments)


@pytest.mark.parametrize("arguments", [OURS | PRECISIONS["bf16-O2"], UPSTREAMS], ids=["ours", "upstream's"])
def test_an_estimate_gives_the_peak(isolated, on_device, arguments):
    config = estimates.SMALL["Llama"] | {"num_hidden_layers": 3, "vocab_size": 1000}
    arguments = arguments | {"per_device_train_batch_size": 2, "max_length": 32}
    found = isolated(estimates.for_the_test_device, config, arguments)
    assert found["peak_bytes"] == pytest.approx(on_device(real_peak, config, arguments), rel=CLAIMED)
    assert found["offloaded"] == {"optimizer": found["parameters"] * (12 if "bf16" in arguments else 8)}


def train_on(capacity, **arguments):
    said = cases.messages(logging.INFO)
    device.set_device_capacity(capacity)
    trainer = wide_trainer(**arguments)
    passes = rows_of_each_pass(trainer)
    try:
        trainer.train()
    except (RuntimeError, MemoryError, OSError) as error:
        return {"error": str(error), "passes": len(passes), "log": "\n".join(said)}
    return {"weights": models.weights(trainer.model), "log": "\n".join(said)}


def test_a_budget_offloads_the_state_only_if_it_must(on_device):
    stock = on_device(train_on, 64 * MIB)
    tight, roomy = (on_device(train_on, size * MIB, memory_budget="100%") for size in (15, 21))
    assert re.search(r"with offload_optimizer_state=True. Forecast", tight["log"])
    assert "Out of memory" not in tight["log"]
    assert "Forecast" in roomy["log"] and "host" not in roomy["log"]
    np.testing.assert_equal(tight["weights"], stock["weights"])


def test_false_forbids_it_and_the_refusal_names_it(on_device):
    found = on_device(train_on, 15 * MIB, memory_budget="100%", offload_optimizer_state=False)
    assert re.search(r"before any batch.*offload_optimizer_state=True frees 8\.\d MiB", found["error"])
    assert found["passes"] <= 1


def test_upstreams_switch_works_beside_a_budget(on_device):
    found = on_device(train_on, 19 * MIB, batch=32, memory_budget="100%", **ONLY_ROWS, **UPSTREAMS)
    assert "Forecast" in found["log"] and "Out of memory" not in found["log"]
    size = int(re.search(r"micro-batches of (\d+)", found["log"])[1])
    assert size < 32 and "offload_" not in found["log"]
    np.testing.assert_equal(found["weights"], on_device(train_on, 64 * MIB, batch=32, micro_batch_size=size)["weights"])


def test_weights_and_gradients_that_cannot_fit_are_refused_with_no_retry(on_device):
    found = on_device(train_on, 7 * MIB, memory_budget="100%")
    assert re.search(r"needs \d\.\d MiB before any batch, with the optimizer's state on the host", found["error"])
    assert "Trying again" not in found["log"]


def resume_on(capacity, checkpoint=None):
    said = cases.messages(logging.INFO)
    device.set_device_capacity(capacity)
    gc.disable()  # the loaded state must go without a collection
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    trainer = wide_trainer(memory_budget="100%", **ONLY_ROWS, **saving)
    trainer.train(resume_from_checkpoint=checkpoint)
    return Path(trainer.args.output_dir, "checkpoint-1").resolve(), "\n".join(said)


@pytest.mark.slow
def test_state_that_a_checkpoint_has_loaded_counts_once(on_device):
    checkpoint, _ = on_device(resume_on, 64 * MIB)
    _, log = on_device(resume_on, 24 * MIB, str(checkpoint))
    assert "Forecast" in log and "host" not in log
    _, log = on_device(resume_on, 15 * MIB, str(checkpoint))
    assert "offload_optimizer_state=True. Forecast" in log
