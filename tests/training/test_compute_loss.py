import copy

import paddle
import pytest

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.units import MIB
from tests.support import models, stack
from tests.support.training import callback, keep_logs, make_trainer, step_logs

ROWS, HIDDEN = 256, 4096  # 4 MiB for the ReLU's output, which backward needs


def watch_losses(output_dir, form, **arguments):
    seen, logs = [], []

    class Watch(stack.ours().TrainerCallback):
        def on_compute_loss(self, args, state, control, inputs, loss, is_training, **kwargs):
            seen.append({"keys": sorted(inputs), "loss": loss, "training": is_training, "live": live()})

    class Overriding(stack.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            labels = inputs.pop("labels")
            logits = model(**inputs)
            loss = paddle.nn.functional.cross_entropy(logits, labels)
            return (loss, (loss, logits)) if return_outputs else loss

    live, idle = get_recorder().live_bytes, []
    trainer = make_trainer(
        output_dir,
        models.Mlp(hidden=HIDDEN),
        models.mlp_rows(ROWS),
        trainer_class=Overriding if form == "subclass" else None,
        extras={"criterion": paddle.nn.CrossEntropyLoss()} if form == "criterion" else {},
        callbacks=[keep_logs(logs), Watch(), callback(on_step_begin=lambda *_, **__: idle.append(live()))],
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=ROWS // 2,
        **arguments,
    )
    if form == "instance":
        replaced = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: replaced(*args, **kwargs)  # noqa: PLW0108
    trainer.train()
    trainer.evaluate()
    return [event | {"loss": float(event["loss"])} for event in seen], idle, step_logs(logs)


@pytest.mark.parametrize("skip_memory_metrics", [True, False])
@pytest.mark.parametrize("form", ["criterion", "subclass", "instance"])
def test_it_fires_once_a_pass_with_labels_live_activations_and_a_loss_that_pins_nothing(
    isolated, tmp_path, form, skip_memory_metrics
):
    seen, idle, logs = isolated(watch_losses, tmp_path, form, skip_memory_metrics=skip_memory_metrics)

    assert [event["training"] for event in seen] == [True] * 4 + [False] * 2
    assert all(event["keys"] == ["features", "labels"] for event in seen)
    assert [event["loss"] for event in seen[:4]] == pytest.approx([entry["loss"] for entry in logs])
    assert seen[3]["live"] - idle[3] == pytest.approx(4 * MIB, rel=0.02)
    assert idle[3] - idle[1] < 0.1 * MIB


def stop_from_the_event(output_dir):
    class Stop(stack.TrainerCallback):
        def on_compute_loss(self, args, state, control, **kwargs):
            returned = copy.copy(control)
            returned.should_training_stop = state.global_step == 1
            return returned

    return make_trainer(output_dir, callbacks=[Stop()], skip_memory_metrics=True).train().global_step


def test_the_returned_control_is_honoured(isolated, tmp_path):
    assert isolated(stop_from_the_event, tmp_path) == 2
