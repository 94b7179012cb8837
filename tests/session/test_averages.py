"""A moving average of the weights is a part of its own, and no other copy of them is."""

import copy
import sys
import types

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from tests.session import loops
from tests.support import device, models, stack
from tests.support.training import make_trainer

pytestmark = stack.needs_peak_reset

WIDTH = 256
WEIGHT_BYTES = 4 * ((192 + 1) * WIDTH + 3 * (WIDTH + 1) * WIDTH + (WIDTH + 1) * 3)


def clones(model):
    return [weight.detach().clone() for weight in model.parameters()]


def frozen_copy(model):
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.stop_gradient = True
    return other


def blend(old, new, decay=0.99):
    return decay * old.detach() + (1 - decay) * new.detach()


# Each generator keeps a copy, and is resumed after each step. No name in it says what the copy is.


def dict_that_starts_from_zero(model, state):
    """As PaddleDetection's."""
    state.kept = {name: paddle.zeros_like(weight) for name, weight in model.state_dict().items()}
    while True:
        yield
        for name, weight in model.state_dict().items():
            state.kept[name] = blend(state.kept[name], weight, 0.9998)


def copy_of_the_model(model, state):
    """As PaddleSeg's and PaddleClas's. A mean teacher is also called."""
    state.kept = frozen_copy(model)
    while True:
        yield
        for old, new in zip(state.kept.parameters(), model.parameters(), strict=True):
            old.set_value(blend(old, new))


def list_made_anew_from_step_5(model, state):
    yield from range(5)
    state.kept = clones(model)
    while True:
        yield
        state.kept = list(map(blend, state.kept, model.parameters()))


def moved_every_tenth_step(model, state):
    state.kept = clones(model)
    while True:
        yield from range(10)
        for old, new in zip(state.kept, model.parameters(), strict=True):
            paddle.assign(blend(old, new), old)


def teacher(model, state):
    state.kept = frozen_copy(model)
    while True:
        yield


def snapshot(model, state):
    while True:
        state.kept = clones(model)
        yield


def sum_of_gradients(model, state):
    state.kept = [paddle.zeros_like(weight) for weight in model.parameters()]
    while True:
        yield
        state.kept = [old + weight.grad for old, weight in zip(state.kept, model.parameters(), strict=True)]


def average_of_gradients(model, state):
    state.grad_ema = [paddle.zeros_like(weight) for weight in model.parameters()]
    while True:
        yield
        state.grad_ema = [blend(old, new.grad) for old, new in zip(state.grad_ema, model.parameters(), strict=True)]


class Engine:
    pass


def train_beside(keeper):
    from paddle_trainer import Tracer

    model, state = loops.Net(WIDTH), Engine()
    optimizer, steps = loops.adam(model), keeper(model, state)
    next(steps)
    with Tracer():
        for _ in range(13):
            model(paddle.randn([512, 3, 8, 8])).square().mean().backward()
            optimizer.step()
            next(steps)
            optimizer.clear_grad()
    return summarize("trace").breakdown


@pytest.mark.parametrize(
    "keeper", [dict_that_starts_from_zero, copy_of_the_model, list_made_anew_from_step_5, moved_every_tenth_step]
)
def test_a_moving_average_is_a_part_of_its_own_whatever_its_name(isolated, keeper):
    parts = isolated(train_beside, keeper)
    assert parts.ema == parts.parameters == WEIGHT_BYTES
    assert abs(parts.other) < 0.02 * WEIGHT_BYTES


@pytest.mark.parametrize("keeper", [teacher, snapshot, sum_of_gradients, average_of_gradients])
def test_no_other_copy_is_taken_for_one(isolated, keeper):
    parts = isolated(train_beside, keeper)
    assert parts.ema == 0 and parts.parameters + parts.other >= 2 * WEIGHT_BYTES


def count_blocking_copies(keeper):
    device.make_asynchronous()
    return train_beside(keeper).ema, device.waits().blocking_copies


def no_copy(model, state):
    frozen_copy(model)  # that alone waits for the device
    while True:
        yield


@device.needs_plugin
def test_on_a_device_its_values_are_read_without_waiting(on_device):
    ema, _ = on_device(count_blocking_copies, dict_that_starts_from_zero)
    assert ema == pytest.approx(WEIGHT_BYTES, rel=0.01)
    assert on_device(count_blocking_copies, teacher) == on_device(count_blocking_copies, no_copy)


class ModelEMA:
    def __init__(self, model):
        self.state_dict = dict(enumerate(clones(model)))
        self.state_dict["frozen"] = model.head.bias  # it is not averaged, and is no copy


def take_one_step():
    from paddle_trainer import Tracer

    toolkit = sys.modules["toolkit"] = types.ModuleType("toolkit")
    vars(toolkit).update({f"Block{number}": type("Block", (), {}) for number in range(6000)}, __file__="toolkit.py")
    model = loops.Net(WIDTH)
    optimizer, _average = loops.adam(model), ModelEMA(model)
    with Tracer():
        loops.update(optimizer, model(paddle.ones([512, 3, 8, 8])).mean())


def test_one_that_is_named_so_counts_before_it_has_moved_among_a_toolkits_many_classes(isolated, tmp_path, capsys):
    isolated(take_one_step)
    assert summarize(tmp_path / "trace").breakdown.ema == WEIGHT_BYTES
    capsys.readouterr()
    main(["summary", str(tmp_path / "trace")])
    assert "\nema " in capsys.readouterr().out


def train_with_a_callback_and_a_reference():
    class Smooth(stack.TrainerCallback):
        kept = None

        def on_step_end(self, args, state, control, model, **_):
            self.kept = list(map(blend, self.kept or clones(model), model.parameters()))

    model = models.Mlp(hidden=4096)
    trainer = make_trainer("out", model, callbacks=[Smooth()], max_steps=6, learning_rate=1e-3)
    trainer.ref_model = frozen_copy(model)
    trainer.train()
    return summarize("out").breakdown


def test_a_callbacks_average_is_told_from_the_trainers_reference_model(isolated):
    parts = isolated(train_with_a_callback_and_a_reference)
    size = 4 * (17 * 4096 + 4097 * 3)
    assert (parts.ema, parts.parameters) == (size, 2 * size)
