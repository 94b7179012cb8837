"""`auto_micro_batch` against real failures: on the plug-in device, and under an rlimit."""

import logging
import resource
import traceback
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture import recorder
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.fitting.controller import Backoff
from paddle_trainer.host.resident import KernelResident, trim_heap
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.trace.records import Failure, Limit, MicroBatch
from paddle_trainer.training import program
from paddle_trainer.training.mixin import adapter_of
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.fitting import cases
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.once import once
from tests.support.training import callback, planted_optimizer, records

BATCH = 8


def unit():
    """An rlimit needs blocks too large for the heap. The device, which copies them, is quicker with small ones."""
    return MIB if paddle.get_device() == "cpu" else MIB // 16


def allocate(units):
    return paddle.empty([max(units * unit() // 4, 1)], "float32")


class Hungry(models.Mlp):
    """Needs so many units for each value in a row's `need`: in forward, and late in backward."""

    def __init__(self, forward=0, backward=0, dropout=0.0):
        super().__init__(dropout=dropout)
        self.needs = forward, backward
        self.passes = []

    def forward(self, features, need, labels=None):
        self.passes.append(len(features))
        forward, backward = (int(need.size) * each for each in self.needs)
        hidden = self.dropout(self.activation(self.hidden(features)))
        allocate(forward)
        if not hidden.stop_gradient:  # by then the head has its gradient
            hidden.register_hook(lambda gradient: allocate(backward).shape and gradient)
        logits = self.head(hidden)
        return logits if labels is None else (paddle.nn.functional.cross_entropy(logits, labels), logits)


def build(output_dir, model, widths, **arguments):
    """A batch for each width."""
    cases.as_if_upstreams()
    rows = models.mlp_rows(BATCH * len(widths)).rows
    rows = [row | {"need": np.zeros(widths[index // BATCH], "float32")} for index, row in enumerate(rows)]
    sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
    arguments = {"learning_rate": 0.01, "skip_memory_metrics": False, **sizes, **arguments}
    return cases.build(output_dir, {"model": model, "rows": models.Rows(rows)}, **arguments)


def limit_memory(units):
    """Leave that much free on the device or, on a CPU, in the address space."""
    if paddle.get_device() == "cpu":
        in_use = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (in_use + int(units * unit()), resource.RLIM_INFINITY))
    else:
        paddle.device.empty_cache()
        set_device_capacity(int(get_recorder().reserved_bytes() + units * unit()))


def limited(units):
    """Not before the first batch, since the loader's thread takes address space too."""
    pending = [units]
    return callback(on_step_begin=lambda *_, **__: pending and limit_memory(pending.pop()))


def changes(output_dir):
    return [(change.stage, change.step, change.size, change.reason) for change in records(output_dir, MicroBatch)]


def half(trainer, part, batch):
    return 0.5


def recover_in_a_window(output_dir, needs):
    """The second batch of the first step fails. Four of its rows fit."""
    arguments = {"widths": [1, 2, 2, 2], "gradient_accumulation_steps": 2, "max_steps": 2}
    declared = {"micro_batch_size": 4, "trainer_class": type("Halves", (stack.Trainer,), {"micro_batch_weight": half})}
    expected = cases.train(build(output_dir / "split", Hungry(*needs, 0.5), **declared, **arguments))
    warned = cases.messages()
    trainer = build(output_dir, Hungry(*needs, 0.5), auto_micro_batch=True, callbacks=[limited(300)], **arguments)
    return cases.train(trainer), expected, changes(output_dir), warned, get_recorder().out_of_memory_errors


@pytest.mark.parametrize("needs", [(24, 0), (0, 24)], ids=["forward", "backward"])
@pytest.mark.parametrize("place", ["isolated", "on_device"])
def test_a_failure_in_a_window_gives_the_run_that_was_split_from_the_start(request, tmp_path, place, needs):
    found, expected, recorded, warned, errors = request.getfixturevalue(place)(recover_in_a_window, tmp_path, needs)
    cases.assert_same_training(found, expected)
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=1e-7)
    assert recorded == [("train", 1, 4, "out_of_memory")]
    assert [line for line in warned if "batch size" in line] == [
        "Out of memory. Trying again with a micro-batch size of 4."
    ]
    assert errors == 1


def fail_after_a_budget_resized_the_window(output_dir):
    def resize(state, **_):
        adapter_of(trainer).fitter._training.start_from(Choice(micro_batch_size=BATCH))

    arguments = {"widths": [1, 2], "gradient_accumulation_steps": 2, "max_steps": 1}
    expected = cases.train(build(output_dir / "split", Hungry(24), micro_batch_size=4, **arguments))
    provenance.has_listener = lambda *_: False
    callbacks = [limited(300), callback(on_substep_end=resize)]
    trainer = build(output_dir, Hungry(24), auto_micro_batch=True, callbacks=callbacks, **arguments)
    return cases.train(trainer), expected, changes(output_dir)


def test_a_new_size_in_the_middle_of_a_window_loses_none_of_its_batches(isolated, tmp_path):
    found, expected, recorded = isolated(fail_after_a_budget_resized_the_window, tmp_path)
    cases.assert_same_training(found, expected)
    assert recorded == [("train", 1, 4, "out_of_memory")]


def wide_mlp():
    """Each of its activations takes 80 units."""
    rows = 80 * unit() // (4 * 8192)
    model = models.Mlp(4, hidden=8192)
    model.activation.forward = lambda values: values * values  # needs more in backward than in forward
    return {"model": model, "rows": models.mlp_rows(rows, 4), "per_device_train_batch_size": rows}


def llama():
    rows = models.causal_rows(BATCH, 128, shortest=64)
    return {"model": models.llama(num_hidden_layers=1), "rows": rows, "per_device_train_batch_size": BATCH}


def train_under(output_dir, case, limit):
    """Also gives the phases in which memory ran out."""
    cases.as_if_upstreams()
    phases, arguments = [], {"max_steps": 1, "skip_memory_metrics": False}
    get_recorder().count_error = lambda error: phases.append(
        "backward" if "backward" in (frame.name for frame in traceback.extract_tb(error.__traceback__)) else "forward"
    )
    paddle.ones([64, 64]) @ paddle.ones([64, 64])  # loads the maths libraries, which abort under a limit
    if limit:
        arguments |= {"auto_micro_batch": True, "callbacks": [limited(limit)]}
    return cases.train(cases.build(output_dir, case(), **arguments)), phases


@pytest.mark.parametrize(
    ("place", "case", "rooms", "expected_phases"),
    [
        ("isolated", wide_mlp, [140, 220], {"forward"}),
        ("on_device", wide_mlp, [140, 220], {"forward", "backward"}),
        ("on_device", llama, [40], {"forward"}),
    ],
)
def test_a_models_own_tensors_run_out_wherever_the_limit_strikes(
    request, tmp_path, place, case, rooms, expected_phases
):
    run, phases = request.getfixturevalue(place), set()
    expected, _ = run(train_under, tmp_path, case, None)
    for limit in rooms:
        found, struck = run(train_under, tmp_path, case, limit)
        cases.assert_same_training(found, expected)
        phases.update(struck)
    assert phases >= expected_phases


def meet_one_long_batch(output_dir):
    said = cases.messages(logging.INFO)
    model = Hungry(forward=4)
    build(output_dir, model, [1, 8, 1, 1, 1], auto_micro_batch=True, max_steps=5, callbacks=[limited(200)]).train()
    return changes(output_dir), model.passes[-2:], sum("micro-batch size" in line for line in said)


def test_one_long_batch_does_not_slow_the_rest(on_device, tmp_path):
    recorded, last_passes, logged = on_device(meet_one_long_batch, tmp_path)
    assert recorded == [("train", 2, 4, "out_of_memory"), ("train", 4, 8, "grown")]
    assert last_passes == [BATCH, BATCH]
    assert logged == 2


def test_a_size_that_keeps_failing_is_tried_ever_less_often():
    backoff, failures = Backoff(), 1
    backoff.failed(width=10)
    for _ in range(100_000):
        if backoff.is_due_after(width=10):
            backoff.failed(width=10)
            failures += 1
    assert 2 <= failures <= 12


def predict(output_dir):
    trainers = [
        build(
            output_dir, Hungry(forward=24), [2, 2], auto_micro_batch=automatic, extras={"compute_metrics": lambda _: {}}
        )
        for automatic in (False, True)
    ]
    expected = trainers[0].predict(trainers[0].eval_dataset)
    limit_memory(300)
    found = trainers[1].predict(trainers[1].eval_dataset)
    return [(result.predictions, result.metrics["test_loss"]) for result in (found, expected)], changes(output_dir)


def test_prediction_recovers(on_device, tmp_path):
    results, recorded = on_device(predict, tmp_path)
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert recorded[0] == ("test", 0, 4, "out_of_memory")


def fail(output_dir, where):
    model = Hungry(forward=400 if where == "forward" else 0)
    extras = {"optimizers": planted_optimizer(model, lambda: allocate(400))} if where == "optimizer" else {}
    before = cases.flat(model.parameters())
    with pytest.raises(MemoryError):
        build(output_dir, model, [1], auto_micro_batch=True, callbacks=[limited(300)], extras=extras).train()
    [failure] = records(output_dir, Failure)
    unchanged = np.array_equal(cases.flat(model.parameters()), before)
    return failure.cause, [size for _, _, size, _ in changes(output_dir)], failure.phase, unchanged


def test_it_stops_when_one_row_does_not_fit(on_device, tmp_path):
    assert on_device(fail, tmp_path, "forward") == ("out_of_memory", [4, 2, 1], "forward", True)
    assert finding(summarize(tmp_path), "out_of_memory").advice.startswith("No setting would save much more")


def test_it_stops_when_the_optimizer_does_not_fit(on_device, tmp_path):
    assert on_device(fail, tmp_path, "optimizer") == ("out_of_memory", [], "optimizer", True)


def train_under_a_limit_that_would_kill(output_dir, loaded_later=0, **arguments):
    """As a cgroup's does. Here nothing enforces it, so only the process's own peak shows that it was kept.

    After the first step, the program keeps `loaded_later` bytes that are no tensor.
    """
    rows = models.causal_rows(2 * BATCH, 512)
    trainer = cases.build(output_dir, {"model": models.llama(num_hidden_layers=6), "rows": rows}, **arguments)
    trainer.model(paddle.ones([1, 64], "int64"))  # loads the maths libraries
    limit = psutil.Process().memory_info().rss + 120 * MIB + loaded_later
    kept = []

    def load(state, **_):
        if loaded_later and state.global_step == 1:
            trim_heap()  # a callback is not watched, so it must find room by itself
            kept.append(b"x" * loaded_later)

    trainer.add_callback(callback(on_step_end=load))
    recorder.host_limits = lambda: [Limit(kind="cgroup", bytes=limit)]
    Path("/proc/self/clear_refs").write_text("5")
    trainer.train()
    return KernelResident().take()[1] / limit


@pytest.mark.parametrize("setting", ["auto_micro_batch", "offload_activations"])
def test_room_is_made_before_the_kernel_would_kill_the_process(isolated, tmp_path, setting):
    assert once("with no setting", lambda: isolated(train_under_a_limit_that_would_kill, tmp_path)) > 1.05
    assert isolated(train_under_a_limit_that_would_kill, tmp_path, **{setting: True}) < 1
    assert isolated(train_under_a_limit_that_would_kill, tmp_path, 400 * MIB, **{setting: True}) < 1


def train_with_little_to_spare(output_dir):
    """The limit leaves room for half as many activations again. Gives the peak's share of it."""
    trainer = cases.build(
        output_dir,
        {"model": models.llama(num_hidden_layers=24), "rows": models.causal_rows(2 * BATCH, 256)},
        auto_micro_batch=True,
        skip_memory_metrics=False,
    )
    ids = paddle.ones([BATCH, 256], "int64")
    trainer.model(ids[:1, :64], labels=ids[:1, :64])[0].backward()  # loads the maths libraries
    trainer.model.clear_gradients()
    trim_heap()
    idle, before = psutil.Process().memory_info().rss, get_recorder().tensor_count()
    outputs = trainer.model(ids, labels=ids)
    limit = idle + (get_recorder().tensor_count() - before) * 3 // 2
    del outputs
    trim_heap()
    recorder.host_limits = lambda: [Limit(kind="cgroup", bytes=limit)]
    trainer.train()
    return summarize(output_dir).peak.rss_bytes / limit


def test_a_batch_that_fits_a_host_is_not_split_for_fear_of_its_heap(isolated, tmp_path):
    assert isolated(train_with_little_to_spare, tmp_path) < 1
    assert not records(tmp_path, MicroBatch)


def fail_in_the_users_backward(output_dir):
    unknown_code = provenance.unknown_code
    model = Hungry(backward=24)
    trainer = build(output_dir, model, [2], auto_micro_batch=True, callbacks=[limited(300)])
    provenance.unknown_code = program.unknown_code = unknown_code
    with pytest.raises((MemoryError, OSError)) as error:
        trainer.train()
    return model.passes, str(error.value)


def test_the_users_code_is_not_run_again_and_the_error_says_why(on_device, tmp_path):
    passes, message = on_device(fail_in_the_users_backward, tmp_path)
    assert passes == [BATCH]
    assert "because Hungry is your own code" in message and "one operator's own tensors" in message


def fail_beside_the_users_optimizer(output_dir):
    """Gives how often its gradients were cleared."""
    model, clearings = Hungry(backward=24), []

    class Counting(paddle.optimizer.AdamW):
        def clear_grad(self, *args, **kwargs):
            clearings.append(1)
            super().clear_grad(*args, **kwargs)

    trainer = build(output_dir, model, [2], auto_micro_batch=True, callbacks=[limited(300)])
    trainer.optimizer = Counting(parameters=model.parameters())
    with pytest.raises((MemoryError, OSError)):
        trainer.train()
    return len(clearings)


def test_a_step_is_not_redone_through_the_users_clear_grad(on_device, tmp_path):
    assert on_device(fail_beside_the_users_optimizer, tmp_path) == 0


def raise_another_error(output_dir):
    model = Hungry()
    model.head.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        build(output_dir, model, [1], auto_micro_batch=True).train()
    return model.passes


def test_other_errors_are_not_retried(isolated, tmp_path):
    assert isolated(raise_another_error, tmp_path) == [BATCH]
