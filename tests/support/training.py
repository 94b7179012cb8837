"""Short ways to build a traced trainer, plant something in a phase, and read the result. For use inside a child."""

import paddle

from paddle_trainer import read_trace
from paddle_trainer.trace.reader import find_run
from paddle_trainer.units import MIB
from tests.support import models, stack


def make_trainer(output_dir, model=None, rows=None, *, trainer_class=None, callbacks=(), extras=None, **arguments):
    """A traced trainer, on the MLP unless given a model. `extras` go to the trainer and keywords to its arguments."""
    rows = models.mlp_rows() if rows is None else rows
    return (trainer_class or stack.Trainer)(
        model=models.Mlp() if model is None else model,
        args=stack.arguments(output_dir, **{"skip_memory_metrics": False} | arguments),
        callbacks=list(callbacks),
        **{"train_dataset": rows, "eval_dataset": rows, "data_collator": models.collate} | (extras or {}),
    )


def callback(**events):
    """A stock callback from functions of the trainer's state and the event's keywords."""

    def method(function):
        def on_event(self, args, state, control, **kwargs):
            function(state, **kwargs)

        return on_event

    return type("Planted", (stack.TrainerCallback,), {name: method(function) for name, function in events.items()})()


def keep_logs(into):
    return callback(on_log=lambda state, logs, **_: into.append(dict(logs)))


def step_logs(logs):
    return [entry for entry in logs if "loss" in entry]


def tensor_of(mebibytes):
    return paddle.zeros([mebibytes * MIB // 4], dtype="float32")


def records(folder, kind):
    return [record for record in read_trace(folder) if isinstance(record, kind)]


def records_by_rank(folder, kind):
    traces = sorted(find_run(folder), key=lambda trace: trace.header.rank)
    return [records(trace.path, kind) for trace in traces]


class PlantedMlp(models.Mlp):
    """Calls `in_forward` in the middle of each forward pass, and `in_backward` in the middle of each backward."""

    def __init__(self, in_forward=None, in_backward=None):
        super().__init__()
        if in_forward:
            self.activation.register_forward_post_hook(lambda *_: _discarding(in_forward))
        if in_backward:
            self.head.weight.register_hook(lambda _: _discarding(in_backward))


def _discarding(function):
    function()


def planted_optimizer(model, in_step):
    """The `optimizers` of a trainer whose optimizer calls `in_step` in each step."""

    class Planted(paddle.optimizer.AdamW if stack.FORMERS else paddle.optimizer.SGD):  # PaddleFormers cannot save SGD
        def step(self):
            in_step()
            super().step()

    schedule = paddle.optimizer.lr.StepDecay(0.01, step_size=1000)
    return Planted(schedule, parameters=model.parameters()), schedule


def plant(output_dir, phase, action, **keywords):
    """A trainer that calls `action` in one phase of each step, or between steps for "other"."""

    def only_in(name):
        return action if phase == name else lambda: None

    model = PlantedMlp(only_in("forward"), only_in("backward"))
    extras = {"optimizers": planted_optimizer(model, only_in("optimizer"))}
    between = callback(on_step_end=lambda *_, **__: only_in("other")())
    callbacks = [between, *keywords.pop("callbacks", ())]
    return make_trainer(output_dir, model, extras=extras, callbacks=callbacks, **keywords)
