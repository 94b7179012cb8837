"""The stage metrics of the real Trainer."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_trainer.log import RAISE_FAULTS
from paddle_trainer.trace.records import Failure, StageEnd
from paddle_trainer.units import GIB, MIB
from tests.support import models, stack
from tests.support.threads import count_our_threads
from tests.support.training import PlantedMlp, callback, keep_logs, make_trainer, plant, records, step_logs, tensor_of


def run_everything(output_dir, *, stock=False, build=models.Mlp, rows=models.mlp_rows, **arguments):
    logs, threads, data = [], set(), rows()
    watch = callback(on_step_end=lambda *_, **__: threads.update(thread.name for thread in threading.enumerate()))
    settings = {"evaluation_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2} | arguments
    trainer = (stack.StockTrainer if stock else stack.Trainer)(
        model=build(dropout=0.3),
        args=(stack.stock_arguments if stock else stack.arguments)(output_dir, **settings),
        train_dataset=data,
        eval_dataset=data,
        data_collator=models.collate,
        callbacks=[keep_logs(logs), watch],
    )
    logs += [trainer.train().metrics, trainer.evaluate(), trainer.predict(data).metrics]
    return {
        "weights": models.weights(trainer.model),
        "keys": [sorted(entry) for entry in logs],
        "threads": {name for name in threads if "_thread_loop" not in name},
        "files": sorted(path.name for path in Path(output_dir).rglob("*")),
        "callbacks": [type(callback).__name__ for callback in trainer.callback_handler.callbacks],
    }


def test_with_tracing_off_nothing_differs_from_the_stock_trainer(isolated, tmp_path):
    ours = isolated(run_everything, tmp_path / "ours")
    np.testing.assert_equal(ours, isolated(run_everything, tmp_path / "stock", stock=True))


@pytest.mark.parametrize("where", ["isolated", "on_device"])
@pytest.mark.parametrize("model", [{}, {"build": models.bert, "rows": models.classification_rows}], ids=["mlp", "bert"])
def test_traced_weights_equal_the_stock_trainers_bit_for_bit(request, tmp_path, where, model):
    run = request.getfixturevalue(where)
    ours = run(run_everything, tmp_path / "ours", skip_memory_metrics=False, **model)

    np.testing.assert_equal(ours["weights"], run(run_everything, tmp_path / "stock", stock=True, **model)["weights"])
    assert ours["threads"] == {"MainThread"}  # and not upstream's, which never sleeps
    for stage, keys in zip(("train", "eval", "test"), ours["keys"][-3:], strict=True):
        assert {
            f"{stage}_mem_{name}" for name in ("cpu_alloc_delta", "cpu_peaked_delta", "cpu_peak", "tensor_peak")
        } <= set(keys)


class Weight(paddle.nn.Layer):
    """4 MiB of weights, and a loss that keeps no activation."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([MIB], dtype="float32")

    def forward(self, features, labels):
        return self.weight.sum(), features


def train_by_hand(output_dir):
    trainer = make_trainer(output_dir, Weight(), max_grad_norm=0.0)
    return trainer.train().metrics | trainer.evaluate()


@stack.needs_peak_reset
def test_tensor_peaks_equal_sizes_worked_out_by_hand(isolated, tmp_path):
    metrics = isolated(train_by_hand, tmp_path)

    assert metrics["init_mem_tensor_peak"] == 4 * MIB
    # The weight, its gradient and Adam's two moments. Backward adds the new gradient before it is accumulated.
    assert metrics["eval_mem_tensor_peak"] == pytest.approx(16 * MIB, rel=0.001)
    assert metrics["train_mem_tensor_peak"] == pytest.approx(20 * MIB, rel=0.001)


def evaluate_in_training(output_dir, training_spike, evaluation_spike):
    logs, events = [], []
    model = PlantedMlp(in_forward=lambda: tensor_of(training_spike if model.training else evaluation_spike))
    watch = callback(on_evaluate=lambda state, metrics, **_: events.append(dict(metrics)))
    trainer = make_trainer(
        output_dir, model, callbacks=[keep_logs(logs), watch], evaluation_strategy="steps", eval_steps=2
    )
    training = trainer.train().metrics
    return (
        training,
        [entry for entry in logs if "eval_loss" in entry],
        list(events),
        step_logs(logs),
        trainer.evaluate(),
    )


@stack.needs_peak_reset
@pytest.mark.parametrize(("training_spike", "evaluation_spike"), [(96, 40), (40, 96)])
def test_every_stage_has_its_own_peak_and_evaluation_counts_toward_trainings(
    isolated, tmp_path, training_spike, evaluation_spike
):
    training, logged, events, steps, later = isolated(evaluate_in_training, tmp_path, training_spike, evaluation_spike)

    assert training["train_mem_tensor_peak"] // MIB == 96
    assert [entry["eval_mem_tensor_peak"] // MIB for entry in (*logged, *events, later)] == [evaluation_spike] * 5
    assert [entry["forward_peak_mib"] for entry in steps] == [training_spike] * 4
    rise = training["train_mem_cpu_peak"] - later["eval_mem_cpu_peak"]
    assert rise == pytest.approx((96 - evaluation_spike) * MIB, abs=5 * MIB)
    assert steps[-1]["cpu_mem_used_peak"] - steps[-1]["cpu_mem_used"] == pytest.approx(96, abs=5)


def spike_once(output_dir):
    logs, sizes = [], iter([64, 1, 1, 1])
    plant(output_dir, "forward", lambda: tensor_of(next(sizes)), callbacks=[keep_logs(logs)]).train()
    return step_logs(logs)[-1]


def test_upstreams_logged_maxima_survive_our_resets(on_device, tmp_path):
    logs = on_device(spike_once, tmp_path)

    assert logs["max_memory_allocated"] == pytest.approx(64 * MIB / GIB, rel=0.001)
    assert logs["max_memory_reserved"] >= logs["max_memory_allocated"] > 100 * logs["current_memory_allocated"]


def free_during_training(output_dir):
    held = [b"x" * (200 * MIB)]
    trainer = make_trainer(output_dir, callbacks=[callback(on_step_end=lambda *_, **__: held.clear())])
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    return metrics, trainer.metrics_format({"eval_mem_cpu_alloc_delta": -4096, "train_mem_cpu_peak": 3 * GIB})


def test_a_stage_that_frees_memory_has_a_negative_delta_that_prints_sensibly(isolated, tmp_path):
    metrics, printed = isolated(free_during_training, tmp_path)

    assert -205 * MIB < metrics["train_mem_cpu_alloc_delta"] < -150 * MIB
    assert metrics["train_mem_cpu_peaked_delta"] >= -metrics["train_mem_cpu_alloc_delta"]
    assert printed == {"eval_mem_cpu_alloc_delta": "-4.0 KiB", "train_mem_cpu_peak": "3.00 GiB"}


def fail_in(output_dir, stage, interrupt):
    own, armed = KeyError("the user's own"), [True]

    def fail(*_, **__):
        if armed and not (stage == "eval in train" and model.training):
            armed.clear()
            tensor_of(50)
            if interrupt:
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait(30)
            raise own

    model = PlantedMlp(in_forward=fail)
    # With the sampler, there is one more thread to leave behind.
    settings = {"trace_reset_rss_peak": False, "evaluation_strategy": "steps", "eval_steps": 2}
    with pytest.raises(KeyboardInterrupt if interrupt else KeyError) as raised:  # noqa: PT012
        trainer = make_trainer(
            output_dir, model, callbacks=[callback(on_init_end=fail)] * (stage == "init"), **settings
        )
        {"eval": trainer.evaluate, "test": lambda: trainer.predict(models.mlp_rows())}.get(stage, trainer.train)()
    assert interrupt or raised.value is own
    assert count_our_threads() == 0
    if stage == "init":
        trainer = make_trainer(output_dir, model)
    return trainer.evaluate(), records(output_dir, Failure), records(output_dir, StageEnd)


@pytest.mark.parametrize("interrupt", [False, True], ids=["exception", "ctrl-c"])
@pytest.mark.parametrize("stage", ["init", "train", "eval", "test", "eval in train"])
def test_after_an_exception_no_thread_is_left_and_the_next_stage_is_measured(isolated, tmp_path, stage, interrupt):
    metrics, failures, ends = isolated(fail_in, tmp_path, stage, interrupt)

    assert 0 < metrics["eval_mem_tensor_peak"] < MIB
    expected = [] if stage == "init" else [(stage.split()[0], "forward", "interrupted" if interrupt else "error")]
    assert [(failure.stage, failure.phase, failure.cause) for failure in failures] == expected
    assert [end.stage for end in ends] == ["init", *([] if stage == "init" else stage.split(" in ")), "eval"]


def evaluate_when_training_ends(output_dir):
    results = []
    last = callback(on_train_end=lambda *_, **__: results.append(trainer.evaluate()))
    trainer = make_trainer(output_dir, callbacks=[last], trace_reset_rss_peak=False)
    trainer.train()
    return results[0], count_our_threads()


def test_a_callback_may_evaluate_after_the_training_stage_has_ended(isolated, tmp_path):
    metrics, threads = isolated(evaluate_when_training_ends, tmp_path)

    assert metrics["eval_mem_tensor_peak"] > 0
    assert threads == 0
    assert [end.stage for end in records(tmp_path, StageEnd)] == ["init", "train", "eval"]


def one_trainer_inside_another(output_dir):
    inner, results = make_trainer(output_dir / "inner", PlantedMlp(in_forward=lambda: tensor_of(10))), []
    sizes = iter([60, 1, 1, 1])
    nested = callback(on_optimizer_begin=lambda *_, **__: results.append(inner.evaluate()["eval_mem_tensor_peak"]))
    outer = plant(output_dir / "outer", "backward", lambda: tensor_of(next(sizes)), callbacks=[nested])
    return outer.train().metrics["train_mem_tensor_peak"], results


@stack.needs_peak_reset
def test_two_trainers_in_one_process_do_not_spoil_each_others_peaks(isolated, tmp_path):
    outer, inner = isolated(one_trainer_inside_another, tmp_path)
    assert (outer // MIB, [peak // MIB for peak in inner]) == (60, [10] * 4)


def train_with_a_fault(output_dir, target):
    from unittest import mock

    with contextlib.ExitStack() as patches:

        def break_it(state, **_):
            if state.global_step == 1:
                patches.enter_context(mock.patch(f"paddle_trainer.{target}", side_effect=PermissionError("planted")))

        trainer = make_trainer(
            output_dir, callbacks=[callback(on_step_end=break_it)], evaluation_strategy="steps", eval_steps=2
        )
        trainer.train()
        trainer.evaluate()
    assert count_our_threads() == 0
    return models.weights(trainer.model)


@pytest.mark.parametrize(
    "target",
    [
        "host.resident.KernelResident.take",
        "capture.meter.TensorGauge.take",
        "trace.writer.TraceWriter._append",
        "trace.writer.TraceWriter.set_position",
        "session.session.batch_shape",
        "capture.process.host_limits",
    ],
)
def test_a_fault_of_our_own_gives_one_warning_and_training_goes_on(isolated, tmp_path, capsys, monkeypatch, target):
    with pytest.raises(PermissionError, match="planted"):  # as it does in every other test
        isolated(train_with_a_fault, tmp_path / "raising", target)
    monkeypatch.setenv(RAISE_FAULTS, "")
    weights = isolated(train_with_a_fault, tmp_path, target)

    assert capsys.readouterr().err.count("Tracing failed") == 1
    np.testing.assert_equal(weights, isolated(train_without_fault, tmp_path))


def train_without_fault(output_dir):
    trainer = make_trainer(output_dir, skip_memory_metrics=True)
    trainer.train()
    return models.weights(trainer.model)
