"""The line behind a peak, the holder of a leak, and what was running at a death."""

import contextlib
import cProfile
import gc
import os
import resource
import signal
import sys
import time
import weakref

import numpy as np
import paddle
import psutil
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding, logged
from tests.support import device, models, planted, stack
from tests.support.once import once
from tests.support.training import callback, make_trainer

pytestmark = stack.needs_peak_reset


@pytest.fixture
def run_planted(isolated, capsys):
    """Gives a case's expected name, its summary and its log, from one run for all tests."""
    return lambda case: once(case, lambda: (*isolated(planted.run, case), capsys.readouterr().err))


@pytest.mark.parametrize("case", planted.LEAKS | planted.PEAKS)
def test_the_planted_holder_or_line_is_named_first(run_planted, case):
    expected, summary, _ = run_planted(case)
    assert planted.named_first(case, summary).startswith(expected), (summary.findings, summary.lines)


@pytest.mark.parametrize("case", planted.HEALTHY)
def test_a_healthy_run_raises_no_alarm(isolated, case):
    _, summary = isolated(planted.run, case)
    assert "memory_growth" not in [each.id for each in summary.findings], summary.findings


def test_copies_are_counted_and_the_advice_is_not_to_detach(run_planted):
    _, summary, log = run_planted("copies_of_a_weight")
    found, width, steps = finding(summary, "memory_growth"), planted.Job(0).width, summary.steps.count
    [holder] = found.evidence["holders"]
    assert (holder.count, holder.bytes) == (steps, steps * 16 * width * 4)
    assert f"a list of {steps} tensors of 16 x {width}" in found.message and "one more each step" in found.message
    assert "detach" not in found.advice and "maxlen" in found.advice  # which `a_bounded_window` follows
    assert ["History.values" in line for line in logged(log, "memory_growth")] == [True]


def test_a_kept_loss_is_charged_with_its_graph(run_planted):
    _, summary, _ = run_planted("losses_with_graphs")
    found = finding(summary, "memory_growth")
    saved_by_relu_and_tanh = 2 * 64 * planted.Job(0).width * 4
    assert found.evidence["holders"][0].bytes == pytest.approx(summary.steps.count * saved_by_relu_and_tanh, rel=0.05)
    assert "item()" in found.advice and "detach()" in found.advice  # which `numbers` and `detached_losses` follow


@pytest.mark.parametrize(("case", "pause"), [("at_each_evaluation", "evaluation"), ("at_each_save", "save")])
def test_a_leak_is_tied_to_its_pause(run_planted, case, pause):
    assert finding(run_planted(case)[1], "memory_growth").evidence["pause"] == pause


def survey_booby_traps():
    from paddle_trainer.session.leaks import LeakSearch

    ran = []

    def trap(*_):
        ran.append(sys._getframe(1).f_code.co_name)
        return 0

    names = ("__getattribute__", "__getattr__", "__len__", "__iter__", "__eq__", "__hash__", "__bool__", "__sizeof__")
    traps = dict.fromkeys((*names, "items", "values"), trap) | {"__dict__": property(trap), "__class__": property(trap)}
    meta = type("Meta", (type,), dict.fromkeys(("__getattribute__", "__hash__", "__eq__"), trap))
    found = [meta("Trap", (base,), dict(traps))() for base in (object, list, dict)]
    list.append(found[1], tensor := paddle.ones([256, 256]))
    records, reference = [], weakref.ref(tensor)
    search = LeakSearch(records.append)
    ran.clear()
    for step in (1, 2):
        list.append(found[1], paddle.ones([256, 256]))
        search.search(step, in_workers=False)
    gc.disable()
    del tensor, found
    return ran, reference() is None, [holder.count for holder in records[0].grown if holder.tensor_bytes]


def test_a_search_runs_none_of_the_programs_code_and_keeps_nothing_alive(isolated):
    assert isolated(survey_booby_traps) == ([], True, [3])


def train_model(name, **arguments):
    rows = models.classification_rows(16, 128) if name == "bert" else models.causal_rows(16, 128)
    make_trainer("out", getattr(models, name)(hidden_size=128), rows, max_steps=2, **arguments).train()


@pytest.mark.parametrize("name", ["llama", "bert", "gpt"])
def test_the_lines_add_up_to_the_activations_and_are_the_models(isolated, tmp_path, name):
    isolated(train_model, name)
    summary = summarize(tmp_path / "out")
    assert sum(line.bytes for line in summary.lines) == pytest.approx(summary.breakdown.activations, rel=0.02)
    assert f"/{stack.UPSTREAM}/transformers/" in summary.lines[0].file and summary.lines[0].text
    attention = "layers.*" if name == "bert" else ".*.self_attn"  # BERT's is Paddle's own, and is charged to its caller
    assert any(attention in layer for line in summary.lines[:5] for layer in line.layers)


def train_with_a_freed_result():
    def activation(hidden):
        # fmt: off
        scratch = paddle.ones([MIB]).reshape(
            [-1]
        )
        # fmt: on
        del scratch
        return (hidden.tile([1, 1, 16 * 1024]).tanh().mean() + hidden).tanh()

    model = models.Mlp()
    model.activation.forward = activation
    make_trainer("out", model).train()


def test_a_statement_of_several_lines_is_not_blamed_for_a_result_that_was_freed(isolated, tmp_path):
    isolated(train_with_a_freed_result)
    lines = summarize(tmp_path / "out").lines
    assert "tile" in lines[0].text and [line for line in lines if "scratch" in line.text and line.bytes > MIB] == []


def train_under(tool):
    lines, profile = [], cProfile.Profile()

    def tracer(frame, event, _):
        if frame.f_code is models.Mlp.forward.__code__:
            lines.append(event)

    profile.enable() if tool == "profiler" else sys.settrace(tracer)
    make_trainer("out").train()
    profile.disable()
    calls = [entry.callcount for entry in profile.getstats() if entry.code is models.Mlp.forward.__code__]
    return len(lines) + sum(calls)


@pytest.mark.parametrize("tool", ["debugger", "profiler"])
def test_a_tool_that_is_tracing_keeps_working(isolated, tmp_path, tool):
    assert isolated(train_under, tool) == 4
    summary = summarize(tmp_path / "out")
    assert summary.layers and not summary.lines and "not measured" in summary.notes["lines"]


def train_with_a_long_loop():
    from paddle_trainer.capture import lines

    lines._LONGEST = 1
    model = models.Mlp()
    model.activation.forward = lambda hidden: hidden * sum(1 for _ in range(1000))
    make_trainer("out", model).train()
    return sys.gettrace()


def test_following_lines_is_given_up_if_it_takes_long(isolated, tmp_path):
    assert isolated(train_with_a_long_loop) is None
    summary = summarize(tmp_path / "out")
    assert summary.layers and not summary.lines and "too many" in summary.notes["lines"]


def train_with_markup():
    source = "def scale(x):\n    return (x * 2).tanh() if x.ndim else x <img> x [bold]  # \x1b[31m \n"
    with open("<b>.py", "w") as file:  # noqa: PTH123
        file.write(source)
    names = {}
    exec(compile(source, os.path.abspath("<b>.py"), "exec"), names)  # noqa: PTH100
    model = models.Mlp(hidden=4096)
    model.activation.forward = names["scale"]
    make_trainer("out", model).train()


def test_source_text_stays_text(isolated, tmp_path, capsys):
    isolated(train_with_markup)
    assert "<b>.py:2" in (shown := capsys.readouterr().err) and "\x1b[31m " not in shown
    assert main(["report", str(tmp_path / "out"), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img&gt; x [bold]" in page and "<img>" not in page


def died(child, folder):
    child.wait()
    summary = summarize(folder / "out")
    assert summary.status == "out_of_memory", child.stderr[-1000:]
    return summary, finding(summary, "out_of_memory")


def validate_in_a_callback(has_gradients):
    class Validate(stack.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            with paddle.set_grad_enabled(has_gradients):
                self.scores = [model(paddle.ones([256, 16])) for _ in range(32 * (state.global_step == 3))]

    device.set_device_capacity(40 * MIB)
    make_trainer("out", models.Mlp(hidden=2048), callbacks=[Validate()]).train()


def test_a_callback_that_runs_out_is_named_and_its_advice_finishes_the_run(start_on_device, on_device, tmp_path):
    summary, found = died(start_on_device(validate_in_a_callback, True), tmp_path)
    assert (summary.last.phase, found.evidence["callback"]) == ("callback", "Validate.on_step_end")
    assert [remedy.id for remedy in found.remedies] == ["no_grad"] and "batch" not in found.message
    on_device(validate_in_a_callback, False)


def slow_callback(every):
    def work(state, **_):
        if state.global_step % every == 0:
            time.sleep(0.2 * (paddle.ones([4096, 1024]).size > 0))

    make_trainer("out", callbacks=[callback(on_step_end=work)], max_steps=10).train()
    return summarize("out")


def test_a_callbacks_time_and_memory_are_its_own(isolated):
    summary = isolated(slow_callback, 1)
    assert finding(summary, "slow_callback").evidence["callback"] == "Planted.on_step_end"
    assert summary.callbacks[0].calls == 10 and summary.time_apart.callbacks >= 2
    assert summary.peak.phase == "callback" and "Planted.on_step_end" in finding(summary, "dominant_part").advice
    assert isolated(slow_callback, 10).callbacks[0].seconds < summary.callbacks[0].seconds / 2


def slow_to_begin_and_end():
    sleep = dict.fromkeys(("on_train_begin", "on_train_end"), lambda *_, **__: time.sleep(0.1))
    make_trainer("out", callbacks=[callback(**sleep)]).train()
    return summarize("out")


def test_callbacks_around_training_are_no_part_of_a_step(isolated):
    summary = isolated(slow_to_begin_and_end)
    assert summary.time_apart.callbacks == 0
    assert [each.name for each in summary.callbacks] == ["Planted.on_train_begin"]  # the stage closes before the end


def long_row_through_a_wrapper():
    class Wrapping(stack.Trainer):
        def compute_loss(self, *args, **kwargs):
            try:
                return super().compute_loss(*args, **kwargs)
            except MemoryError as error:
                raise ValueError("step failed") from error

    class Hoarder(stack.TrainerCallback):
        tables = [paddle.ones([1024, 1024]) for _ in range(3)]  # noqa: RUF012

    rows = models.causal_rows(3, 16).rows + models.causal_rows(1, 512).rows
    rows = models.Rows(row | {"attention_mask": np.ones_like(row["input_ids"])} for row in rows)
    device.set_device_capacity(30 * MIB)
    make_trainer("out", models.llama(), rows, trainer_class=Wrapping, callbacks=[Hoarder()]).train()


def test_a_post_mortem_gives_the_line_the_holders_and_the_long_row(start_on_device, tmp_path):
    summary, found = died(start_on_device(long_row_through_a_wrapper), tmp_path)
    assert summary.status == "out_of_memory" and "llama/" in found.evidence["line"]
    holder = found.evidence["holders"][0]
    assert (holder.path, holder.bytes, holder.count) == ("Hoarder.tables", 12 * MIB, 3)
    assert "of the batch has 512 tokens, and the others about 16" in found.message


def one_large_layer(features=4096, **arguments):
    """Its 40 MiB are too many for malloc to find in its heap."""
    model, rows = models.Mlp(features, hidden=2560), models.mlp_rows(8, features)
    return make_trainer("out", model, rows, **{"save_strategy": "steps", "save_steps": 2, "max_steps": 2} | arguments)


def limit_host(room, filling=[]):  # noqa: B006
    """What is free inside the heap is filled first. A limit on addresses would count the 64 MiB of each new arena."""
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data, resource.RLIM_INFINITY))
    with contextlib.suppress(MemoryError):
        while True:
            filling.append(np.empty(8 * MIB, np.uint8))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))


def load_the_best(is_loaded):
    evaluating = {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": is_loaded}
    trainer = one_large_layer(**evaluating)
    trainer.add_callback(callback(on_epoch_end=lambda *_, **__: limit_host(16 * MIB)))
    trainer.train()


def test_running_out_while_the_best_checkpoint_loads_says_so(start_child, isolated, tmp_path):
    _, found = died(start_child(load_the_best, True), tmp_path)
    assert "while loading the best checkpoint" in found.message and "batch" not in found.advice
    assert "load_best_model_at_end" in found.advice
    isolated(load_the_best, False)


def save_with_little_room(**arguments):
    trainer = one_large_layer(**arguments)
    trainer.add_callback(callback(on_step_end=lambda state, **_: state.global_step == 2 and limit_host(145 * MIB)))
    trainer.train()


def test_the_host_running_out_while_saving_is_not_told_to_use_lora(start_on_device, on_device, tmp_path):
    summary, found = died(start_on_device(save_with_little_room), tmp_path)
    assert (summary.last.phase, found.evidence["memory"]) == ("save", "host") and "LoRA" not in found.advice
    on_device(save_with_little_room, **found.remedies[1].settings)


def resume(capacity=None, checkpoint=None):
    if capacity:
        device.set_device_capacity(capacity)
    with paddle.utils.unique_name.guard():
        one_large_layer(1024, max_steps=4, release_grads=True).train(checkpoint)
    return summarize("out")


def test_a_resumed_run_that_needs_more_than_a_fresh_one_says_so(start_on_device, on_device, tmp_path):
    fresh, resumed = on_device(resume), on_device(resume, None, "out/checkpoint-2")
    assert resumed.time_apart.loading > 0 == fresh.time_apart.loading
    assert resumed.peak.tensor_bytes > 1.1 * fresh.peak.tensor_bytes
    _, found = died(start_on_device(resume, int(1.1 * fresh.peak.tensor_bytes), "out/checkpoint-2"), tmp_path)
    assert "resume" in found.message and "LoRA" not in found.advice


class BusError(models.Rows):
    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGBUS)


def lose_a_worker():
    make_trainer("out", rows=BusError(models.mlp_rows().rows), dataloader_num_workers=1).train()


def test_a_worker_that_dies_of_sigbus_names_shared_memory(start_child, tmp_path):
    start_child(lose_a_worker).wait()
    found = finding(summarize(tmp_path / "out"), "killed")
    assert "worker died of SIGBUS" in found.message and "/dev/shm" in found.advice
