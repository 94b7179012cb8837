"""The optimizer's state on the host, in loops with no Trainer. The truth is the same loop without us."""

import contextlib
import logging
import threading

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer

from paddle_trainer.compat.device import current_device, is_on_host
from paddle_trainer.host.limits import Limit
from paddle_trainer.levers.optimizer_state import pieces
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.nesting import tensors_in
from paddle_trainer.units import MIB
from tests.fitting.cases import messages
from tests.support import device

WORDS, WIDTH = 2003, 67  # the embedding's state comes in several pieces, and the last is odd


class Words(nn.Layer):
    def __init__(self, words=WORDS, width=WIDTH, layers=2, sparse=False):
        super().__init__()
        self.embedding = nn.Embedding(words, width, sparse=sparse)
        self.body = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))

    def forward(self, step):
        ids = np.random.default_rng(step).integers(0, self.embedding.weight.shape[0], [2, 300])
        return self.body(self.embedding(paddle.to_tensor(ids))).astype("float32").square().mean() * 100


class Decaying(optimizer.AdamW):
    """Leaves the state to Paddle's code."""

    def _append_optimize_op(self, block, param_and_grad):
        param_and_grad[0].scale_(0.99)
        return super()._append_optimize_op(block, param_and_grad)


class Normalised(optimizer.Optimizer):
    """Its update of one element depends on all the others, and it puts a new tensor in the place of its state."""

    def _create_accumulators(self, block, parameters):
        for parameter in parameters:
            self._add_accumulator("average", parameter, fill_value=0.1)

    def _append_optimize_op(self, block, param_and_grad):
        parameter, gradient = param_and_grad
        old = self._get_accumulator("average", parameter)
        average = self._accumulators["average"][parameter.name] = 0.5 * old + gradient
        average.name = old.name
        parameter.subtract_(0.01 * average / average.abs().max())


class Meddling(optimizer.Momentum):
    def step(self):
        super().step()
        for velocity in self._accumulators["velocity"].values():
            velocity.scale_(0.5)


class ClipTwice(nn.ClipGradByValue):
    def _dygraph_clip(self, pairs):
        return nn.ClipGradByGlobalNorm(1e-3)(nn.ClipGradByValue(1e-3)(pairs))


def plain(kind, **settings):
    return lambda parameters: kind(learning_rate=0.01, parameters=parameters, **settings)


def grouped(kind, **settings):
    def make(parameters):
        groups = [{"params": parameters[:2], "learning_rate": 0.5}, {"params": parameters[2:], "weight_decay": 0.1}]
        return plain(kind, **settings)(groups)

    return make


def optimizers():
    names = ["Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Lamb", "Momentum", "NAdam", "RAdam", "RMSProp"]
    return {name: plain(getattr(optimizer, name)) for name in [*names, "Rprop"]} | {
        "amsgrad": plain(optimizer.AdamW, amsgrad=True),
        "centered": plain(optimizer.RMSProp, centered=True, momentum=0.9),
        "groups": grouped(optimizer.AdamW, grad_clip=nn.ClipGradByNorm(0.01)),
        "groups with decay": grouped(optimizer.Momentum, weight_decay=paddle.regularizer.L1Decay(0.01)),
        "multi-tensor Adam": plain(optimizer.Adam, use_multi_tensor=True, weight_decay=0.1),
        "multi-tensor groups": grouped(optimizer.Momentum, use_multi_tensor=True),
        "global norm": plain(optimizer.AdamW, grad_clip=nn.ClipGradByGlobalNorm(0.01)),
        "value and decay": plain(optimizer.Adam, grad_clip=nn.ClipGradByValue(1e-4), weight_decay=0.1),
        "a user's clip": plain(optimizer.AdamW, grad_clip=ClipTwice(1)),
        "listed twice": lambda parameters: plain(optimizer.Adam, weight_decay=0.1)(parameters[:1] + parameters),
        "sparse": plain(optimizer.Adam),
        "a subclass": plain(Decaying),
        "a user's own": plain(Normalised),
        "Lars": lambda parameters: paddle.incubate.optimizer.LarsMomentumOptimizer(0.1, 0.9, parameter_list=parameters),
        "LookAhead": lambda parameters: paddle.incubate.LookAhead(plain(optimizer.Adam)(parameters), k=2),
    }


def always():
    return StateOffloader(lambda size: True)


def arrays(value):
    return [tensor.numpy().tobytes() for tensor in tensors_in(value)]


def bytes_on_device(adam):
    tensors = [tensor for tensor in tensors_in(adam.state_dict()) if tensor.size > 1 and not is_on_host(tensor)]
    return sum(int(tensor.size) * tensor.element_size() for tensor in tensors)


def run(model, adam, steps, between=lambda: None):
    for step in steps:
        loss = model(step)
        between()
        loss.backward()
        if step % 2:
            adam.minimize(loss)
        else:
            adam.step()
        adam.clear_grad()


def outcome(model, adam):
    return arrays(model.parameters()), list(adam.state_dict()), arrays(adam.state_dict())


@contextlib.contextmanager
def fresh(offloader=None):
    paddle.seed(0)
    with paddle.utils.unique_name.guard(), offloader.following() if offloader else contextlib.nullcontext():
        yield


def differing_optimizers(is_asynchronous):
    if is_asynchronous:
        device.make_asynchronous()

    def train(name, make, offloader):
        with fresh(offloader):
            model = Words(sparse=name == "sparse")
            adam = make(model.parameters())
            run(model, adam, [0, 2, 4] if "groups" in name else range(3))  # Paddle's `minimize` takes no groups
            return outcome(model, adam), bytes_on_device(adam)

    problems = {}
    for name, make in optimizers().items():
        offloader = always()
        (expected, size), (found, left) = train(name, make, None), train(name, make, offloader)
        if found != expected or left or offloader.take_moved()[0] < 3 * size:
            problems[name] = found == expected, left
    return problems


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_each_optimizer_gives_the_same_bits_with_no_state_on_the_device(on_device, is_asynchronous):
    assert on_device(differing_optimizers, is_asynchronous) == {}


def train_with_loss_scaling(offloads, dtype, master_grad):
    with fresh(always() if offloads else None):
        model = Words()
        adam = plain(optimizer.AdamW, grad_clip=nn.ClipGradByGlobalNorm(1.0))(model.parameters())
        model, adam = paddle.amp.decorate(model, adam, level="O2", dtype=dtype, master_grad=master_grad)
        scaler = paddle.amp.GradScaler(init_loss_scaling=64)
        for step in range(5):
            with paddle.amp.auto_cast(level="O2", dtype=dtype):
                loss = model(step) * (np.inf if step in (0, 3) and dtype == "float16" else 1)
            scaler.scale(loss).backward()
            scaler.step(adam)
            scaler.update()
            adam.clear_grad(set_to_zero=False)
        assert np.isfinite(model.embedding.weight.astype("float32").numpy()).all()
        return outcome(model, adam), len(adam.state_dict()["master_weights"]), bytes_on_device(adam)


@pytest.mark.parametrize(("dtype", "master_grad"), [("float16", False), ("float16", True), ("bfloat16", True)])
def test_master_weights_and_skipped_steps_give_the_same_bits(on_device, dtype, master_grad):
    expected, masters, size = on_device(train_with_loss_scaling, False, dtype, master_grad)
    assert masters == 5 and size > 0
    assert on_device(train_with_loss_scaling, True, dtype, master_grad) == (expected, masters, 0)


def rise_in_updates(name, offloads):
    """In embeddings, which are a third of the weights. The first update makes the state."""
    counter = current_device().allocated()
    with fresh(always() if offloads else None):
        model = Words(4096, 512, layers=16)
        adam = {
            "global norm": optimizers()["global norm"],
            "a subclass": optimizers()["a subclass"],
            "by value": plain(optimizer.AdamW, grad_clip=nn.ClipGradByValue(1e-4)),
            "multi-tensor": plain(optimizer.Momentum, use_multi_tensor=True),
        }[name](model.parameters())
        model(0).backward()
        before = counter.current()
        counter.reset_peak()
        adam.step()
        adam.step()
        return (counter.peak() - before) / (8 * MIB)


@pytest.mark.parametrize(
    ("name", "stock", "ours"),
    [
        ("global norm", 6, 1),
        ("a subclass", 6, 1),
        ("by value", 9, 2),
        ("multi-tensor", 3, 1.67),  # this kernel falls back to the CPU, which copies two pieces
    ],
)
def test_a_large_embeddings_state_comes_in_pieces_and_a_clip_copies_one_gradient_at_a_time(
    on_device, name, stock, ours
):
    assert on_device(rise_in_updates, name, False) >= stock
    assert on_device(rise_in_updates, name, True) <= ours + 0.02


def train_two_models(how):
    """As a GAN does. One optimizer is older than the block, and both go on after it, one of them in another thread."""
    asked = []
    offloader = StateOffloader(lambda size: asked.append(size) or (how == "second" and len(asked) == 2))
    moves = []

    def move_out():
        if how == "in forward":
            moves.append(offloader.move_out())

    with fresh():
        first, second = Words(), Words(layers=1)
        older = plain(optimizer.AdamW)(first.parameters())
        with offloader.following() if how else contextlib.nullcontext():
            younger = plain(optimizer.Momentum)(second.parameters())
            run(first, older, range(2))
            run(second, younger, range(2))
            run(first, older, range(2, 4), move_out)
        left = bytes_on_device(older), bytes_on_device(younger)
        run(first, older, range(4, 6))
        second(0).backward()
        thread = threading.Thread(target=lambda: (device.select(current_device().kind), younger.step()))
        thread.start()
        thread.join()
        return [outcome(first, older), outcome(second, younger)], asked, moves, left


def test_it_asks_once_for_each_optimizer_and_moves_all_state_when_told(on_device):
    expected, _, _, sizes = on_device(train_two_models, None)
    found, asked, _, left = on_device(train_two_models, "never")
    assert found == expected and left == sizes
    assert asked == pytest.approx(sizes, abs=100)  # the counters
    assert on_device(train_two_models, "second") == (expected, asked, [], (0, 0))
    assert on_device(train_two_models, "in forward") == (expected, asked, [True, False], (0, 0))


def save_or_resume(path, offloads, resumes, is_nested):
    device.make_asynchronous()
    counter = current_device().allocated()
    with fresh(always() if offloads else None):
        model = Words(4096, 256, layers=8)
        schedule = optimizer.lr.StepDecay(0.01, step_size=10)
        adam = optimizer.AdamW(schedule if is_nested else 0.01, parameters=model.parameters())
        if is_nested:
            model, adam = paddle.amp.decorate(model, adam, level="O2", dtype="bfloat16")
        if not resumes:
            run(model, adam, range(1))
            model(1).backward()
            device.keep_busy(0.1)
            adam.step()
            paddle.save({"epoch": 1, "optimizer": adam.state_dict()} if is_nested else adam.state_dict(), str(path))
            return path.read_bytes()
        model(0).backward()
        before = counter.current()
        counter.reset_peak()
        for _ in range(2):  # before it has state of its own, and after
            adam.set_state_dict(paddle.load(str(path))["optimizer"] if is_nested else paddle.load(str(path)))
            adam.step()
        return outcome(model, adam), counter.peak() - before


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_checkpoint_is_the_stock_one_and_is_never_whole_on_the_device(on_device, tmp_path, is_nested):
    path = tmp_path / "state.pdopt"
    assert on_device(save_or_resume, path, False, False, is_nested) == on_device(
        save_or_resume, path, True, False, is_nested
    )
    expected, stock_rise = on_device(save_or_resume, path, False, True, is_nested)
    found, rise = on_device(save_or_resume, path, True, True, is_nested)
    assert found == expected
    assert rise < 4.1 * MIB and stock_rise > 12 * MIB


def load_inside_and_train_outside(path, offloads):
    """The file is read while the state must leave, and given to an optimizer that nobody follows."""
    with fresh():
        model = Words()
        model, adam = paddle.amp.decorate(model, plain(optimizer.AdamW)(model.parameters()), "O2", "bfloat16")
        if not path.exists():
            run(model, adam, range(1))
            return paddle.save(adam.state_dict(), str(path))
        with always().following() if offloads else contextlib.nullcontext():
            loaded = paddle.load(str(path))
        adam.set_state_dict(loaded)
        run(model, adam, range(3))
        return outcome(model, adam), bytes_on_device(adam)


def test_state_that_was_loaded_to_the_host_serves_an_optimizer_that_keeps_its_own_on_the_device(on_device, tmp_path):
    path = tmp_path / "state.pdopt"
    on_device(load_inside_and_train_outside, path, False)
    assert on_device(load_inside_and_train_outside, path, True) == on_device(load_inside_and_train_outside, path, False)


def train_what_cannot_move(offloads):
    said = messages(logging.WARNING)
    with fresh(always() if offloads else None):
        model = Words()
        adam = plain(Meddling)(model.parameters())
        run(model, adam, [0, 2, 4])
        lbfgs = optimizer.LBFGS(0.01, max_iter=2, parameters=model.body.parameters())

        def closure():
            lbfgs.clear_grad()
            loss = model(0)
            loss.backward()
            return loss

        lbfgs.step(closure)
        return outcome(model, adam), bytes_on_device(adam), said


def test_what_cannot_move_stays_and_the_log_says_why(on_device):
    *expected, _ = on_device(train_what_cannot_move, False)
    *found, said = on_device(train_what_cannot_move, True)
    assert found == expected
    assert said == [
        "The state of Meddling stays on the device: its method step uses it outside a parameter's update.",
        "The state of LBFGS stays on the device: each step uses all of its history.",
    ]


def train_on_a_full_host():
    pieces.host_limits = lambda: [Limit(kind="cgroup", bytes=pieces.resident_bytes(), taken=0)]
    with fresh(always()):
        model = Words()
        run(model, plain(optimizer.AdamW)(model.parameters()), range(1))


def test_a_full_host_raises_and_names_its_limit(on_device):
    with pytest.raises(MemoryError, match=r"no room for .* of the optimizer's state.*\(cgroup\)"):
        on_device(train_on_a_full_host)


def train_on_a_cpu():
    offloader = StateOffloader(lambda size: pytest.fail("it has asked"))
    with fresh(offloader):
        model = Words()
        run(model, plain(optimizer.AdamW)(model.parameters()), range(2))
        return offloader.move_out(), offloader.take_moved()


def test_on_a_cpu_it_does_nothing(isolated):
    assert isolated(train_on_a_cpu) == (False, (0, 0))
