"""A copy of the model that is made in the middle of a step is a plain model, with weights of its own."""

import contextlib
import copy

import numpy as np
import paddle
import pytest

from tests.fitting import cases
from tests.support import models, stack


def copying_trainer(where, copies):
    def keep_copy(model):
        made = copy.deepcopy(model)
        for parameter in made.parameters():
            parameter.set_value(paddle.zeros_like(parameter))
        hooks = [hook for layer in made.sublayers(include_self=True) for hook in layer._forward_post_hooks.values()]
        with paddle.no_grad():
            logits = made(paddle.ones([cases.BATCH, 3], "int64"))[0]
        print("copy", not hooks, not np.array(logits).any(), file=copies, flush=True)

    def compute_loss(self, model, *args, **kwargs):
        keep_copy(model)
        return stack.Trainer.compute_loss(self, model, *args, **kwargs)

    def training_step(self, model, inputs):
        keep_copy(model)
        return stack.Trainer.training_step(self, model, inputs)

    def on_compute_loss(self, *args, model, **kwargs):
        keep_copy(model)

    if where == "on_compute_loss":
        return {"callbacks": [type("Copying", (stack.ours().TrainerCallback,), {where: on_compute_loss})()]}
    return {"trainer_class": type("Copying", (stack.Trainer,), {where: locals()[where]})}


def train(output_dir, where, **arguments):
    model, said = models.llama(), cases.messages(20)
    path = output_dir / "copies"
    with path.open("w") as copies:
        case = {"model": model, "rows": cases.uneven_rows(), **copying_trainer(where, copies)}
        trainer = cases.build(output_dir, case, **arguments)
        result = cases.train(trainer)
    return result, set(path.read_text().splitlines()), "\n".join(said)


@pytest.mark.parametrize(
    ("where", "way"),
    [
        ("compute_loss", "runs in parts"),
        ("training_step", "runs in parts"),
        ("on_compute_loss", "upstream's own"),
    ],
)
def test_a_copy_has_no_hooks_of_ours_and_runs_its_own_weights(isolated, tmp_path, where, way):
    expected, _, _ = isolated(train, tmp_path, where)
    found, copies, said = isolated(train, tmp_path, where, micro_batch_size=2)
    assert way in said
    assert copies == {"copy True True"}
    cases.assert_same_training(found, expected)


def write_inside_another_patch():
    from paddle_trainer.compat.patching import intercepted
    from paddle_trainer.compat.write_barrier import barrier

    heard, watched = [], []
    for patch in (contextlib.nullcontext(), intercepted(paddle.Tensor, "__setitem__", lambda *_: heard.append(1))):
        with patch:
            barrier.open(watched.append)
            paddle.zeros([2])[0] = 1
            barrier.close(watched.append)
            paddle.zeros([2])[0] = 1
    paddle.zeros([2])[0] = 1
    return len(heard), len(watched)


def test_watching_writes_leaves_other_patches_in_force(isolated):
    assert isolated(write_inside_another_patch) == (2, 2)
