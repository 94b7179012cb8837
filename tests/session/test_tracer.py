import contextlib
import gc
import os
import signal
import sys
import time
import weakref

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from tests.session import loops
from tests.session.loops import ROWS, STEPS, Net
from tests.support import models, stack
from tests.support.ranks import run_ranks

FORMS = [
    *("plain", "with_workers", "dict_batches", "no_loader", "accumulation", "minimize", "scaled", "scaled_minimize"),
    *("fit", "adversarial", "distillation", "compiled_model", "compiled_whole", "compiled_function"),
    *("in_evaluation_mode", "by_hand", "own_optimizer", "closure", "idle_optimizer"),
    *("awkward_model", "recomputed", "folds", "two_loaders", "direct_forward"),
    *("gradient_penalty", "looking_ahead", "unusual_layers", "streamed", "prefetched", "with_moving_average"),
    *("with_evaluation", "evaluation_in_training_mode", "evaluation_with_gradients"),
]
EVALUATIONS = {"fit": 2, "with_evaluation": 3, "evaluation_in_training_mode": 3, "evaluation_with_gradients": 2}
EVALUATIONS |= {"with_moving_average": 1}


def tracer(*args, **kwargs):
    from paddle_trainer import Tracer

    return Tracer(*args, **kwargs)


def trained(form, is_traced=True, **options):
    paddle.seed(0)
    with tracer() if is_traced else contextlib.nullcontext():
        return list(map(models.weights, getattr(loops, form)(**options)))


def samples(summary):
    return round(summary.steps.samples_per_second * summary.steps.seconds_per_step * summary.steps.count)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_loop_trains_the_same_and_is_followed(isolated, tmp_path, form):
    np.testing.assert_equal(isolated(trained, form), isolated(trained, form, False))
    assert len(list((tmp_path / "trace").iterdir())) == 1
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count, samples(summary)) == ("finished", STEPS, STEPS * ROWS)
    assert summary.time.forward > 0 and summary.time.backward > 0
    assert summary.peak.batch_shape in ((ROWS, 3, 8, 8), (ROWS // 2, 3, 8, 8))
    assert (summary.stages["eval"].runs if "eval" in summary.stages else None) == EVALUATIONS.get(form)
    assert bool(summary.layers) != form.startswith("compiled"), summary.notes
    assert not [finding for finding in summary.findings if finding.id == "memory_growth"]


@pytest.mark.parametrize("form", ["scaled", "scaled_minimize"])
def test_a_step_that_the_scaler_skips_is_a_step(on_device, tmp_path, form):
    np.testing.assert_equal(on_device(trained, form), on_device(trained, form, False))
    assert summarize(tmp_path).steps.count == STEPS


def parameter_bytes(*weights):
    return sum(array.nbytes for each in weights for array in each.values())


@stack.needs_peak_reset
def test_two_models_are_named_counted_and_measured_together(isolated, tmp_path):
    size = parameter_bytes(*isolated(trained, "adversarial"))
    summary = summarize(tmp_path)
    assert sorted(summary.settings.model.name.split(" + ")) == ["Generator", "Net"]
    assert (summary.breakdown.parameters, summary.breakdown.gradients) == (size, size)
    assert summary.breakdown.optimizer == pytest.approx(2 * size, rel=0.01)
    layers = {layer.name: layer.activation_bytes for layer in summary.layers}
    assert layers["Generator"] >= ROWS * 512 * 4 and layers["Net"] > 0  # the generator's pass, which is the last


@stack.needs_peak_reset
def test_an_optimizer_that_never_steps_changes_no_figure(isolated, tmp_path):
    isolated(trained, "plain")
    alone = summarize(tmp_path).breakdown
    isolated(trained, "idle_optimizer")
    parts = summarize(tmp_path).breakdown
    a_batch = ROWS * 3 * 8 * 8 * 4  # which the loader's thread may be making
    assert parts.optimizer == alone.optimizer and parts.activations == pytest.approx(alone.activations, abs=3 * a_batch)


def test_a_teacher_is_parameters_but_not_the_model(isolated, tmp_path):
    size = parameter_bytes(*isolated(trained, "distillation"))
    summary = summarize(tmp_path)
    assert summary.settings.model.parameter_bytes == size
    assert summary.breakdown.parameters > 3 * size


def slow_in_each_phase(has_loader):
    class Slow(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, values):
            time.sleep(0.06)
            return values + 0

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.09)
            return gradient

    class SlowAdam(paddle.optimizer.Adam):
        def step(self):
            time.sleep(0.03)
            super().step()

    def made_by_hand():
        for _ in range(4):
            time.sleep(0.12)
            yield paddle.ones([ROWS, 3, 8, 8]), None

    model = Net()
    optimizer = SlowAdam(parameters=model.parameters())
    with tracer():
        for image, _ in loops.loader(count=4 * ROWS) if has_loader else made_by_hand():
            loops.update(optimizer, Slow.apply(model(image)).mean())
            time.sleep(0.12 * has_loader)
        loops.evaluate(model, delay=0.02)


@pytest.mark.parametrize(("has_loader", "between"), [(True, "other"), (False, "data")])
def test_time_goes_to_the_phase_that_spent_it(isolated, tmp_path, has_loader, between):
    isolated(slow_in_each_phase, has_loader)
    spent = summarize(tmp_path).time
    assert spent.forward >= 4 * 0.06 and spent.backward >= 4 * 0.09 and spent.optimizer >= 4 * 0.03
    assert getattr(spent, between) >= 3 * 0.12


def predict_only():
    model = Net(1024)
    with tracer():
        loops.evaluate(model, 512)
    return parameter_bytes(models.weights(model))


@stack.needs_peak_reset
def test_a_program_that_only_predicts(isolated, tmp_path):
    size = isolated(predict_only)
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count, list(summary.stages)[-1]) == ("finished", 0, "test")
    assert (summary.peak.stage, summary.peak.batch_shape) == ("test", (512, 3, 8, 8))
    assert summary.breakdown.parameters == size


def causal_job(has_trainer):
    model = models.llama(vocab_size=2048, hidden_size=64)
    rows = models.causal_rows(32, 128, vocabulary=2048)
    if has_trainer:
        args = stack.arguments("out", skip_memory_metrics=False, per_device_train_batch_size=8, max_grad_norm=0)
        return stack.Trainer(model, args=args, train_dataset=rows, data_collator=models.collate).train() and None
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    with tracer():
        for batch in paddle.io.DataLoader(rows, batch_size=8, collate_fn=models.collate):
            loss = model(**batch)[0]
            loops.update(optimizer, loss)
    return None


@stack.needs_peak_reset
def test_the_breakdown_is_the_same_as_under_a_trainer(isolated, tmp_path):
    isolated(causal_job, True), isolated(causal_job, False)
    theirs, ours = summarize(tmp_path / "out"), summarize(tmp_path / "trace")
    for part in theirs.breakdown.__struct_fields__:
        expected = pytest.approx(getattr(theirs.breakdown, part), abs=0.01 * theirs.peak.tensor_bytes)
        assert getattr(ours.breakdown, part) == expected, part
    assert ours.steps.tokens_per_second and not ours.steps.samples_per_second
    assert main(["compare", str(tmp_path / "out"), str(tmp_path / "trace")]) == 0
    assert main(["report", str(tmp_path / "trace"), "-o", str(tmp_path / "page.html")]) == 0


def keep_last_outputs():
    model = paddle.nn.Linear(8, 4096)
    optimizer = loops.adam(model)
    with tracer():
        for _ in range(4):
            outputs = model(paddle.ones([256, 8]))
            loops.update(optimizer, outputs.tanh().mean())


@stack.needs_peak_reset
def test_outputs_that_a_loops_variable_holds_are_activations(isolated, tmp_path):
    isolated(keep_last_outputs)
    parts = summarize(tmp_path).breakdown
    assert parts.activations >= 256 * 4096 * 4 and abs(parts.other) < 0.01 * parts.activations


def data_parallel():
    paddle.distributed.init_parallel_env()
    with tracer():
        loops.plain(paddle.DataParallel(Net()))


def test_ranks_form_one_run(start_child, tmp_path):
    run_ranks(start_child, data_parallel)
    summary = summarize(tmp_path)
    assert [rank.steps.count for rank in summary.ranks] == [STEPS, STEPS]
    assert summary.settings.model.name == "Net"
    assert len(list((tmp_path / "trace").iterdir())) == 2


def sharded(level, is_traced):
    paddle.distributed.init_parallel_env()
    paddle.seed(0)
    with tracer() if is_traced else contextlib.nullcontext():
        model = Net(512, dropout=0)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        model, optimizer, _ = paddle.distributed.sharding.group_sharded_parallel(model, optimizer, level)
        losses = []
        for _ in range(4):
            loops.update(optimizer, loss := model(paddle.ones([ROWS, 192])).square().mean())
            losses.append(loss.item())
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_a_sharded_loop_is_explained(start_on_device, tmp_path, level):
    assert run_ranks(start_on_device, sharded, level, True) == run_ranks(start_on_device, sharded, level, False)
    summary = summarize(tmp_path)
    assert (summary.steps.count, summary.settings.model.name) == (4, "Net")
    assert abs(summary.breakdown.other) < 0.02 * summary.peak.tensor_bytes


def keep_every_loss():
    model, losses = Net(1024), []
    optimizer = loops.adam(model)
    with tracer():
        for _ in range(20):
            loops.update(optimizer, model(paddle.ones([64, 192])).mean())
            losses.append(model(paddle.ones([64, 192])).mean())


@stack.needs_peak_reset
def test_a_loops_own_variable_is_named_as_a_holder(isolated, tmp_path):
    isolated(keep_every_loss)
    summary = summarize(tmp_path)
    [leak] = [finding for finding in summary.findings if finding.id == "memory_growth"]
    assert leak.evidence["holders"][0].path == "test_tracer.py:keep_every_loss:losses"
    assert summary.lines[0].file == loops.__file__


def with_a_trainer(is_traced):
    with tracer("outer"):
        model = models.Mlp()
        model(paddle.ones([1, 16]))
        args = stack.arguments("out", skip_memory_metrics=not is_traced)
        trainer = stack.Trainer(model, args=args, train_dataset=models.mlp_rows(), data_collator=models.collate)
        trainer.train()
        model(paddle.ones([1, 16]))


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_trainer_inside_is_counted_once(isolated, tmp_path, is_traced):
    isolated(with_a_trainer, is_traced)
    assert [path.parent.name for path in tmp_path.rglob("*.jsonl")] == ["outer"]
    summary = summarize(tmp_path / "outer")
    assert summary.steps.count == 4
    assert ("max_steps" in summary.settings.arguments) == is_traced


def nested():
    with tracer("outer"):
        with tracer("inner"):
            loops.plain()
        loops.accumulation()


def test_an_inner_tracer_takes_over(isolated, tmp_path):
    isolated(nested)
    assert [summarize(tmp_path / name).steps.count for name in ("inner", "outer")] == [STEPS, STEPS]


def leave_no_mark():
    hooked = lambda: (paddle.nn.Layer.__call__, paddle.optimizer.Adam.step, paddle.save)  # noqa: E731
    before = hooked()
    with tracer():
        model = weakref.ref(loops.plain()[0])
        gc.collect()
        is_freed = model() is None
    return is_freed, hooked() == before


def test_it_keeps_no_model_alive_and_undoes_its_patches(isolated):
    assert isolated(leave_no_mark) == (True, True)


def only_build():
    with tracer():
        Net()


def test_a_block_that_runs_no_model_says_so_and_writes_nothing(isolated, tmp_path, capsys):
    isolated(only_build)
    assert "Nothing was traced" in capsys.readouterr().err
    assert not (tmp_path / "trace").exists()


def end_in_third_step(how):
    class Fails(Net):
        calls = 0

        def forward(self, image):
            self.calls += 1
            if self.calls == 3:
                {
                    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                    "failed": lambda: 1 / 0,
                    "out_of_memory": lambda: paddle.ones([1 << 44]),
                }[how]()
            return super().forward(image)

    with tracer():
        loops.plain(Fails())


@pytest.mark.parametrize("how", ["killed", "failed", "out_of_memory"])
def test_a_post_mortem_names_the_step_and_the_phase(start_child, tmp_path, how):
    child = start_child(end_in_third_step, how)
    child.wait_until(lambda: child.poll() is not None)
    summary = summarize(tmp_path)
    assert (summary.status, summary.last.step, summary.last.phase) == (how, 3, "forward")


def recover():
    model = Net()
    with tracer():
        optimizer = loops.adam(model)
        with contextlib.suppress(MemoryError):
            model(Huge())
        loops.update(optimizer, model(paddle.ones([ROWS, 192])).mean())


class Huge:
    def flatten(self, _):
        return paddle.ones([1 << 44])


def test_a_program_that_recovers_has_finished(isolated, tmp_path):
    isolated(recover)
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count) == ("finished", 1)


def save_each_epoch():
    model = Net()
    with tracer():
        loops.plain(model)
        paddle.save(model.state_dict(), "weights")


def test_saving_is_no_part_of_a_step(isolated, tmp_path):
    isolated(save_each_epoch)
    assert summarize(tmp_path).time_apart.saving > 0


CELL = """
import zlib, paddle
from paddle_trainer import Tracer
model = type("<b>Net", (paddle.nn.Linear,), {})(4, 4)
with Tracer():
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    model(paddle.ones([2, 4])).mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_a_notebook_shows_the_summary_as_html(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    manager, client = start_new_kernel(cwd=tmp_path)
    shown = []
    try:
        client.execute_interactive(CELL, output_hook=lambda message: shown.append(message["content"]), timeout=200)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    [html] = [content["data"]["text/html"] for content in shown if "data" in content]
    assert "Tensors at the peak" in html and "&lt;b&gt;Net" in html
