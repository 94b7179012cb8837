"""What works on the stock trainer works on ours: copies, late patches, the list of callbacks, reruns."""

import copy
import gc
import inspect
import os
import re
import shutil
from unittest import mock

import numpy as np
import psutil
import pytest

from paddle_trainer import StepClock, read_trace
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Layer, MicroBatch, StageEnd, Step
from paddle_trainer.training.adapter import HOOKS
from tests.support import models, stack
from tests.support.training import callback, keep_logs, make_trainer, records, step_logs

SETTINGS = {"off": {"skip_memory_metrics": True}, "traced": {}, "in parts": {"micro_batch_size": 2}}
every_setting = pytest.mark.parametrize("setting", SETTINGS)


def train_a_deep_copy(output_dir, setting):
    original = make_trainer(output_dir, **SETTINGS[setting])
    before = models.weights(original.model)
    twin = copy.deepcopy(original)
    np.random.seed(0)
    twin.train()
    np.testing.assert_equal(models.weights(original.model), before)
    np.random.seed(0)
    original.train()
    return before, models.weights(twin.model), models.weights(original.model)


@every_setting
def test_a_deep_copy_trains_itself(isolated, tmp_path, setting):
    before, twin, original = isolated(train_a_deep_copy, tmp_path, setting)

    assert all((twin[name] != before[name]).any() for name in before)
    np.testing.assert_equal(twin, original)
    runs = [records(path, Step) for path in tmp_path.glob("trace/*")]
    assert list(map(len, runs)) == ([] if setting == "off" else [4, 4])


def predict_with_a_shallow_copy(output_dir, setting):
    original, other, rows = make_trainer(output_dir, **SETTINGS[setting]), models.Mlp(hidden=5), models.mlp_rows()
    before = original.predict(rows).predictions
    twin = copy.copy(original)
    twin.model = twin.model_wrapped = other
    expected = make_trainer(output_dir, other, **SETTINGS[setting]).predict(rows).predictions
    return (twin.predict(rows).predictions, original.predict(rows).predictions), (expected, before)


@every_setting
def test_a_shallow_copy_predicts_with_its_own_model(isolated, tmp_path, setting):
    np.testing.assert_equal(*isolated(predict_with_a_shallow_copy, tmp_path, setting))


def copy_in_a_pass(output_dir, method):
    copies = []

    def copying(self, model, inputs, *args, **kwargs):
        copies.append(copy.deepcopy(model))
        return getattr(stack.Trainer, method)(self, model, inputs)

    copying.__signature__ = inspect.signature(lambda self, model, inputs: None)
    trainer = make_trainer(output_dir, trainer_class=type("Copying", (stack.Trainer,), {method: copying}))
    trainer.train()
    layers = [layer for each in copies for layer in each.sublayers(include_self=True)]
    return len(copies), sum(len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) for layer in layers)


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_model_copied_while_its_layers_are_measured_carries_nothing_of_ours(isolated, tmp_path, method):
    assert isolated(copy_in_a_pass, tmp_path, method) == (4, 0)
    assert [layer.calls for layer in records(tmp_path, Layer)] == [1] * 5


def copy_from_a_callback(output_dir):
    def evaluate_a_copy(state, **_):
        if state.global_step == 2:
            twin = copy.copy(trainer)
            twin.model = twin.model_wrapped = copy.deepcopy(trainer.model)
            twin.args = copy.copy(trainer.args)
            twin.args.trace_dir = str(output_dir / "twin")
            twin.evaluate()

    trainer = make_trainer(output_dir, callbacks=[callback(on_step_end=evaluate_a_copy)])
    trainer.train()


def test_a_copy_made_during_training_has_a_trace_of_its_own(isolated, tmp_path):
    isolated(copy_from_a_callback, tmp_path)

    assert [end.stage for end in records(tmp_path, StageEnd)] == ["init", "train"]
    assert [end.stage for end in records(tmp_path / "twin", StageEnd)] == ["eval"]
    assert len(records(tmp_path, Step)) == 4


def patch_late(output_dir, where):
    calls, events, logs = [], [], []

    class Watch(stack.ours().TrainerCallback):
        def on_compute_loss(self, *_, **__):
            events.append(1)

    class Own(stack.Trainer):
        pass

    trainer = make_trainer(output_dir, trainer_class=Own, callbacks=[Watch(), keep_logs(logs)])
    earlier = trainer.compute_loss
    if where == "restored":
        trainer.compute_loss = earlier
        calls += [1] * 4
    elif where == "instance":
        trainer.compute_loss = mock.Mock(side_effect=lambda *args: (calls.append(1), earlier(*args))[1])
    else:
        owner = {"class": Own, "upstream": stack.StockTrainer}[where]
        plain = owner.compute_loss
        owner.compute_loss = lambda *args: (calls.append(1), plain(*args))[1]
    trainer.train()
    return len(calls), len(events), "backward_time" in step_logs(logs)[-1]


@pytest.mark.parametrize("where", ["class", "upstream", "instance", "restored"])
def test_a_method_patched_after_the_trainer_was_built_runs_and_is_hooked_once(isolated, tmp_path, where):
    assert isolated(patch_late, tmp_path, where) == (4, 4, True)


def set_arguments_late(output_dir):
    trainer = make_trainer(output_dir, skip_memory_metrics=True)
    trainer.args.memory_budget, trainer.args.skip_memory_metrics = "100GiB", False
    traced = trainer.train().metrics
    trainer.args.skip_memory_metrics = True
    return traced, trainer.evaluate()


def test_arguments_set_after_the_trainer_was_built_take_effect(isolated, tmp_path):
    traced, untraced = isolated(set_arguments_late, tmp_path)

    assert [record.reason for record in records(tmp_path, MicroBatch)] == ["budget"]
    assert traced["train_mem_tensor_peak"] > 0
    assert not any("_mem_" in key for key in untraced)


def hooked_methods(output_dir):
    trainer = make_trainer(output_dir, skip_memory_metrics=True)
    found = {name: getattr(trainer, name, None) for name in HOOKS}  # some are of one library alone
    return [name for name, method in found.items() if not (method is None or inspect.ismethod(method))]


def test_with_everything_off_only_the_line_about_the_model_and_a_resume_are_hooked(isolated, tmp_path):
    mending_a_resume = ["_load_flex_checkpoint"] if stack.FORMERS else []  # upstream's fails on one card
    assert isolated(hooked_methods, tmp_path) == ["train", *mending_a_resume]


def callbacks_in_training(output_dir, trainer_class, **arguments):
    def look(*_, **__):
        seen.append([type(each).__name__ for each in trainer.callback_handler.callbacks])

    seen, callbacks = [], [StepClock(), callback(on_step_end=look)]
    trainer = make_trainer(output_dir, trainer_class=getattr(stack, trainer_class), callbacks=callbacks, **arguments)
    trainer.train()
    look()
    return seen


def test_the_list_of_callbacks_is_the_stock_trainers(isolated, tmp_path):
    stock = isolated(callbacks_in_training, tmp_path, "StockTrainer", skip_memory_metrics=True)
    assert isolated(callbacks_in_training, tmp_path, "Trainer") == stock


def run_a_script(output_dir):
    args = stack.arguments(output_dir, skip_memory_metrics=False)
    if output_dir.is_dir() and os.listdir(output_dir) and not args.overwrite_output_dir:  # noqa: PTH208
        return "refused"
    stack.Trainer(models.Mlp(), None, args, models.collate, models.mlp_rows()).train()
    return "trained"


def test_traces_alone_do_not_fail_a_scripts_check_for_an_empty_folder(isolated, tmp_path):
    folder = tmp_path / "output"
    assert [isolated(run_a_script, folder) for _ in range(2)] == ["trained"] * 2
    assert [len(records(path, Step)) for path in folder.glob("trace/*")] == [4, 4]
    (folder / "model_state.pdparams").touch()
    assert isolated(run_a_script, folder) == "refused"


def predict_often(output_dir):
    trainer, rows, collections = make_trainer(output_dir), models.mlp_rows(), []
    gc.disable()
    gc.callbacks.append(lambda phase, info: collections.append(info["generation"]))
    for _ in range(3):
        trainer.predict(rows)
    return collections, [
        file.path for file in psutil.Process().open_files() if "/proc/" in file.path or "trace" in file.path
    ]


def test_a_prediction_runs_no_full_collection_and_leaves_no_file_open(isolated, tmp_path):
    collections, files = isolated(predict_often, tmp_path)

    assert collections and 2 not in collections
    assert files == []
    assert [end.stage for end in records(tmp_path, StageEnd)] == ["init", "test", "test", "test"]


def evaluate_after_the_folder_has_gone(output_dir):
    trainer = make_trainer(output_dir / "output")
    trainer.train()
    shutil.rmtree(output_dir / "output")
    trainer.evaluate()


def test_a_trace_that_was_deleted_between_stages_is_begun_anew(isolated, tmp_path):
    isolated(evaluate_after_the_folder_has_gone, tmp_path)
    assert [end.stage for end in read_trace(tmp_path / "output") if isinstance(end, StageEnd)] == ["eval"]


def look_at_a_method(output_dir):
    trainer = make_trainer(output_dir)
    stock = stack.StockTrainer.training_step.__get__(trainer)
    assert inspect.signature(trainer.training_step) == inspect.signature(stock)
    assert trainer.train == trainer.train
    return trainer.training_step.__name__, trainer.training_step.__self__ is trainer


def test_a_hooked_method_looks_like_the_method(isolated, tmp_path):
    assert isolated(look_at_a_method, tmp_path) == ("training_step", True)


@pytest.mark.usefixtures("faults_only_warn")
def test_each_faulty_line_gets_one_warning(caplog):
    first = harmless(lambda: {}["first"])
    second = harmless(lambda: {}["second"])

    assert [first(), first(), second(), second()] == [None] * 4
    lines = [each.__wrapped__.__code__.co_firstlineno for each in (first, second)]
    assert [int(re.search(r"KeyError at test_drop_in.py:(\d+)", message)[1]) for message in caplog.messages] == lines
