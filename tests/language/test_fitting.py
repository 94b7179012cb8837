"""A budget, a retry, a refusal and a plan in Chinese: with the English figures, and no Chinese in the trace."""

import logging
import re

import paddle
import pytest
from rich.cells import cell_len

from paddle_trainer import MemoryBudget
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.compat.errors import ran_out_on_device, requested_bytes
from paddle_trainer.language import speaking
from paddle_trainer.levers.recompute.blocks import RecomputeError, recomputing
from paddle_trainer.trace.records import Splitting
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.fitting.test_recovery import Hungry, build, limited
from tests.planning.common import llama_trainer
from tests.support import device, models
from tests.support.training import records

CHINESE = re.compile("[\u3000-\u9fff\uff00-\uffef]")


def figures_in(text):
    text = text.replace("16-bit", "")  # Chinese has a word for it
    return sorted(re.findall(r"\d+(?:\.\d+)?(?: [KMG]iB)?", text))


def assert_translated(chinese, english):
    assert CHINESE.search(chinese) and not CHINESE.search(english)
    assert figures_in(chinese) == figures_in(english) != []


def assert_trace_has_no_chinese(folder):
    found = repr(records(folder, object))
    assert "Header" in found and not CHINESE.search(found)


def train_under_a_budget(language):
    """Return the line that tells of the budget's choice."""
    device.set_device_capacity(8 * MIB)
    said = cases.messages(logging.INFO)
    only_rows = {"loss_chunk_size": 0, "recompute_layers": 0, "offload_activations": False}
    with speaking(language):
        arguments = {"memory_budget": "100%", "max_steps": 1, "skip_memory_metrics": False, **only_rows}
        llama_trainer(**arguments).train()
    [line] = [line for line in said if line.startswith("memory_budget")]
    return line


def test_a_budget_tells_its_choice_in_chinese(on_device, tmp_path):
    english, chinese = (on_device(train_under_a_budget, language) for language in ("en", "zh"))
    # The slowdown comes from timing the device.
    assert_translated(re.sub(r"[\d.]+ 倍", "", chinese), re.sub(r"[\d.]+ times", "", english))
    assert "每个 micro-batch" in chinese
    assert_trace_has_no_chinese(tmp_path / "output")


def retry(folder):
    warned = cases.messages()
    with speaking("zh"):
        cases.train(build(folder, Hungry(24), [2], auto_micro_batch=True, callbacks=[limited(300)], max_steps=1))
    return warned


def test_a_retry_is_logged_in_chinese_and_traced_in_english(on_device, tmp_path):
    assert "显存或内存不足（OOM），调整后重试：micro-batch 大小为 4。" in on_device(retry, tmp_path)
    [splitting] = records(tmp_path, Splitting)
    assert splitting.reason == "each part has a weighted loss of its own, because the loss is upstream's own"
    assert_trace_has_no_chinese(tmp_path)


REFUSED = {
    "weights": lambda: {"rows": models.mlp_rows(16, 1024), "model": models.Mlp(1024, 1280), "memory_budget": "8MiB"},
    "row": lambda: {"rows": models.causal_rows(16, 500), "memory_budget": "4MiB"},
    "lever": lambda: {"recompute_layers": 9},
}


def refuse(job):
    device.set_device_capacity(8 * MIB)
    with speaking("zh"), pytest.raises((RuntimeError, MemoryError, OSError, ValueError)) as raised:
        llama_trainer(skip_memory_metrics=False, **REFUSED[job]()).train()
    return str(raised.value)


@pytest.mark.parametrize("job", REFUSED)
def test_a_refusal_in_chinese_can_be_read_from_its_trace_in_either_language(on_device, tmp_path, job):
    error = on_device(refuse, job)
    assert_trace_has_no_chinese(tmp_path / "output")
    [english] = summarize(tmp_path / "output").findings
    with speaking("zh"):
        [chinese] = summarize(tmp_path / "output").findings
    assert chinese.id == "refused" and chinese.message in error
    assert_translated(chinese.message, english.message)


def print_plan():
    plan = llama_trainer(models.causal_rows(4, 32), batch=2).plan_memory()
    with speaking("zh"):
        chinese = repr(plan)
    return chinese, repr(plan)


def test_a_plans_table_lines_up_in_chinese(isolated):
    chinese, english = isolated(print_plan)
    assert_translated(chinese, english)
    heading, *rows = chinese.split("\n\n")[1].splitlines()
    assert CHINESE.search(heading)
    assert {cell_len(row[: -len(" +")]) for row in rows} == {cell_len(heading)}


def change_an_input_before_backward():
    model = paddle.nn.Sequential(*(paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.Tanh()) for _ in range(2)))
    inputs = paddle.ones([2, 4])
    with speaking("zh"), recomputing(model, 1):
        loss = model(inputs).sum()
        inputs.scale_(2)
        loss.backward()


def test_a_chinese_error_from_inside_backward_keeps_its_class(isolated):
    with pytest.raises(RecomputeError, match=r"^无法重计算 Sequential：它的输入在反向之前被原地修改了。$"):
        isolated(change_an_input_before_backward)


def exceed_a_budget():
    model = paddle.nn.Linear(64, 4096)
    with speaking("zh"), pytest.raises(MemoryError) as raised, MemoryBudget("4MiB"):
        model(paddle.ones([1024, 64]))
    return str(raised.value), ran_out_on_device(raised.value), requested_bytes(raised.value)


def test_a_chinese_oom_is_explained_once_and_a_post_mortem_can_read_it(on_device):
    message, is_on_device, requested = on_device(exceed_a_budget)
    assert message.count("预算在这里无能为力") == 1
    assert (is_on_device, requested) == (True, 16 * MIB)
