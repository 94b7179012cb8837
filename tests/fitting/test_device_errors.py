"""After a device error, as a GPU has after an index out of range, the program's own traceback must come through."""

import faulthandler
import signal
import traceback

import paddle
import pytest

from paddle_trainer.compat.device import is_caching
from paddle_trainer.compat.patching import Role, intercepted, is_muted
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.support import device, models

pytestmark = device.needs_plugin


class Trapping(paddle.nn.Layer):
    """Poisons the device in the first call for which `is_due(calls so far)`."""

    def __init__(self, is_due, *, frees_next):
        super().__init__()
        self.linear = paddle.nn.Linear(16, 16)
        self.register_buffer("steps", paddle.zeros([1]))
        # In a closure, since a plan and a replay work on copies of a layer's attributes.
        calls = []
        self.calls = lambda: calls
        self.is_due, self.frees_next = is_due, frees_next

    def forward(self, values):
        self.steps.set_value(paddle.ones([1]))  # something to put back
        self.calls().append("fine")
        if "trapped" in self.calls() or self.is_due(len(self.calls())):
            self.calls().append("trapped")
            the_programs_kernel(values, self.frees_next)
        return self.linear(values)


def the_programs_kernel(values, frees_next):
    scratch = paddle.empty([MIB])
    device.trap()
    if frees_next:
        del scratch
    values.numpy()


class Blocks(paddle.nn.Layer):
    def __init__(self, trapping, copies):
        super().__init__()
        self.copies = copies
        others = (Trapping(lambda _: False, frees_next=False) for _ in range(2))
        self.blocks = paddle.nn.Sequential(trapping, *others)

    def forward(self, features, labels):
        wide = self.blocks(features).tile([1, self.copies])
        for _ in range(12):
            wide = wide.tanh()
        return paddle.nn.functional.cross_entropy(wide[:, :3], labels), wide[:, :3]


def failure_of(action, calls):
    """The functions in the traceback, whether another error was raised on the way, and the calls that met the trap."""
    with pytest.raises(OSError, match="External") as caught:
        action()
    text = "".join(traceback.format_exception(caught.value))
    return "the_programs_kernel" in text, caught.value.__context__, calls.count("trapped")


def run_into_a_trap(output_dir, method, is_due, *, copies=1, is_known=False, frees_next=False, **arguments):
    faulthandler.disable()
    if is_known:
        cases.as_if_upstreams()
    trapping = Trapping(is_due, frees_next=frees_next)
    case = {"model": Blocks(trapping, copies), "rows": models.mlp_rows(70)}
    trainer = cases.build(output_dir, case, max_steps=4, **arguments)
    found = failure_of(getattr(trainer, method), trapping.calls())
    assert is_caching() and not faulthandler.is_enabled()
    return found


def first(calls):
    return True


def second(calls):
    return calls == 2


def third(calls):
    return calls == 3


def in_a_probe(calls):
    return is_muted(Role.TRACING)


def in_evaluation(calls):
    return not paddle.is_grad_enabled()


JOBS = {
    "a budget's first pass": ("train", first, {"memory_budget": "200MiB"}),
    "a budget's later pass": ("train", third, {"memory_budget": "200MiB"}),
    "a budget's probe": ("train", second, {"memory_budget": "200MiB", "is_known": True}),
    "a budget that offloads": ("train", third, {"memory_budget": "70MiB", "copies": 16384}),
    "a replay": ("train", second, {"recompute_layers": 1, "offload_activations": True}),
    "auto_micro_batch": ("train", second, {"auto_micro_batch": True, "is_known": True}),
    "a probe of the loss": ("train", in_a_probe, {"micro_batch_size": 2, "is_known": True}),
    "evaluation": ("evaluate", first, {"auto_micro_batch": True, "is_known": True}),
    "a plan": ("plan_memory", second, {}),
    "a plan of evaluation": ("plan_memory", in_evaluation, {}),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_error_comes_through_and_nothing_is_tried_again(on_device, tmp_path, job):
    method, is_due, arguments = JOBS[job]
    assert on_device(run_into_a_trap, tmp_path, method, is_due, **arguments) == (True, None, 1)


def trap_in_upstreams_model(output_dir, method):
    calls = []

    def kernel(embedding, ids, *more):
        calls.append("trapped")
        the_programs_kernel(ids, frees_next=False)
        return embedding(ids, *more)

    model = models.llama()
    model.lm_head.register_forward_pre_hook(lambda *_: None)  # so that the backbone is split
    trainer = cases.build(output_dir, {"model": model, "rows": cases.uneven_rows()}, micro_batch_size=2)
    with intercepted(paddle._C_ops, "embedding", kernel):  # a plain replacement would count as the user's code
        return failure_of(getattr(trainer, method), calls)


@pytest.mark.parametrize("method", ["train", "plan_memory"])
def test_it_is_not_taken_for_a_model_that_refuses_parts_or_shorter_samples(on_device, tmp_path, method):
    assert on_device(trap_in_upstreams_model, tmp_path, method) == (True, None, 1)


def test_a_free_that_aborts_while_the_cache_is_off_shows_the_programs_stack(start_on_device, tmp_path):
    child = start_on_device(run_into_a_trap, tmp_path, "train", first, frees_next=True, memory_budget="200MiB")
    assert child.wait(timeout=120) == -signal.SIGABRT
    assert "in the_programs_kernel" in child.stderr
