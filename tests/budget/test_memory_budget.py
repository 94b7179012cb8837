"""`with MemoryBudget(...)` around programs with no Trainer. The device's own count is the truth."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_trainer import MemoryBudget
from paddle_trainer.compat import saved_tensors
from paddle_trainer.units import KIB, MIB
from tests.budget import loops
from tests.support import device
from tests.support.ranks import run_ranks


class Outcome(NamedTuple):
    weights: list
    most_taken: int


def run(program, budget=None, *, capacity=None, recompute_layers=None):
    if capacity:
        device.set_device_capacity(capacity)
    paddle.seed(0)
    with MemoryBudget(budget, recompute_layers) if budget else contextlib.nullcontext():
        weights = program()
    return Outcome(weights, device.most_taken())


def size(count):
    return f"{count // KIB}KiB"


def assert_identical(found, expected):
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isfinite(theirs).all()
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("program", loops.ALL, ids=lambda program: program.__name__)
def test_a_program_keeps_to_half_of_its_memory_with_identical_weights(on_device, program):
    stock = on_device(run, program)
    found = on_device(run, program, size(stock.most_taken // 2))
    assert found.most_taken <= stock.most_taken // 2
    assert_identical(found.weights, stock.weights)


@pytest.mark.parametrize("budget", ["100%", "1GiB"])
@pytest.mark.parametrize("program", [loops.gan, loops.a_late_large_batch], ids=lambda program: program.__name__)
def test_a_device_that_is_too_small_is_its_own_limit(on_device, program, budget):
    stock = on_device(run, program)
    capacity = stock.most_taken // 3
    with pytest.raises((MemoryError, OSError)):
        on_device(run, program, capacity=capacity)
    assert_identical(on_device(run, program, budget, capacity=capacity).weights, stock.weights)


def wide_model(clip=None):
    model = loops.deep(16, width=256)
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters(), grad_clip=clip and clip(0.01))
    return loops.train(model, loops.batches([16] * 3, width=256), optimizer)


@pytest.mark.parametrize("clip", [None, nn.ClipGradByGlobalNorm, nn.ClipGradByNorm])
def test_the_optimizers_state_leaves_if_it_must(on_device, capsys, clip):
    stock = on_device(run, partial(wide_model, clip))
    on_device(run, partial(wide_model, clip), size(2 * stock.most_taken))
    assert "optimizer's state" not in capsys.readouterr().err

    found = on_device(run, partial(wide_model, clip), "12MiB")  # the weights take 4, and all four parts 16
    assert found.most_taken <= 12 * MIB
    assert_identical(found.weights, stock.weights)
    assert capsys.readouterr().err.count("The optimizer's state lives on the host") == 1


def test_it_says_once_what_it_does_and_what_that_costs(on_device, capsys):
    on_device(run, loops.gan, "1GiB")
    [line] = [line for line in capsys.readouterr().err.splitlines() if "INFO]" in line]
    assert "within 1.00 GiB. Nothing moves until" in line

    on_device(run, loops.gan, "6MiB")
    costs = r"offloaded [\d.]+ MiB of activations to the host. That took [\d.]+ \w+ of a pass of [\d.]+ \w+"
    assert len(re.findall(costs, capsys.readouterr().err)) == 1


def one_large_operator():
    model = nn.Sequential(loops.deep(2), nn.Linear(loops.WIDTH, 4096))  # its result takes 16 MiB
    return loops.train(model)


def one_large_image():
    model = nn.Sequential(nn.Conv2D(4, 4, 3, padding=1), nn.Upsample(scale_factor=8), nn.Conv2D(4, 1, 1))
    return loops.train(model, (batch.reshape([16, 4, 32, 32]) for batch in loops.batches()))


@pytest.mark.parametrize("capacity", [None, 8 * MIB])
@pytest.mark.parametrize("program", [one_large_operator, one_large_image], ids=lambda program: program.__name__)
def test_an_operator_that_is_too_large_gets_the_budget_that_would_do(on_device, program, capacity):
    with pytest.raises(MemoryError, match="The memory budget cannot help here") as raised:
        on_device(run, program, "8MiB", capacity=capacity)
    [least] = re.findall(r"a budget of ([\d.]+) MiB", str(raised.value))
    assert on_device(run, program, f"{least}MiB").most_taken <= float(least) * MIB
    with pytest.raises(MemoryError):
        on_device(run, program, f"{float(least) / 3}MiB")


def all_of_a_graph_twice():
    loss = loops.deep()(next(loops.batches())).mean()
    loss.backward(retain_graph=True)


def test_a_retained_graph_is_named_as_the_cause(on_device):
    with pytest.raises(MemoryError, match="Nor can what a backward with retain_graph"):
        on_device(run, all_of_a_graph_twice, "5MiB")


@pytest.mark.parametrize("program", [loops.gan, loops.calling_forward_itself], ids=lambda program: program.__name__)
def test_recompute_layers_lowers_the_peak_with_identical_weights(on_device, capsys, program):
    stock = on_device(run, program)
    found = on_device(run, program, "1GiB", recompute_layers=100)
    assert found.most_taken < 0.6 * stock.most_taken
    assert_identical(found.weights, stock.weights)
    assert "repeated blocks of Sequential" in capsys.readouterr().err


def test_recomputed_blocks_inputs_are_offloaded_too(on_device):
    stock = on_device(run, loops.batch_norm_and_dropout)
    found = on_device(run, loops.batch_norm_and_dropout, "4MiB", recompute_layers=12)
    assert found.most_taken <= 4 * MIB
    assert_identical(found.weights, stock.weights)


def test_recompute_layers_says_so_if_it_finds_no_blocks(on_device, capsys):
    on_device(run, partial(train_new, nn.Linear, loops.WIDTH, 1), "1GiB", recompute_layers=2)
    assert capsys.readouterr().err.count("recompute_layers did nothing") == 1


def train_new(kind, *args):
    return loops.train(kind(*args))


def data_parallel():
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(loops.deep())
    rows = [loops.ROWS // (1 + 7 * paddle.distributed.get_rank())] * loops.STEPS  # so only one rank offloads
    return loops.train(model, loops.batches(rows))


def test_each_rank_keeps_to_the_budget_by_itself(start_on_device):
    stock = run_ranks(start_on_device, run, data_parallel)
    budget = stock[0].most_taken // 2
    for found, expected in zip(run_ranks(start_on_device, run, data_parallel, size(budget)), stock, strict=True):
        assert found.most_taken <= budget
        assert_identical(found.weights, expected.weights)


def inside(budget, program):
    with MemoryBudget(budget):
        return program()


@pytest.mark.parametrize(("outer", "inner"), [("5MiB", "1GiB"), ("1GiB", "5MiB")])
def test_the_tighter_of_two_budgets_holds(on_device, outer, inner):
    assert on_device(run, partial(inside, inner, loops.batch_norm_and_dropout), outer).most_taken <= 5 * MIB


def a_block_for_each_part(budget):
    """Backward comes after the block has ended, and finds its tensors on the host."""
    model = loops.deep()
    optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
    for batch in loops.batches():
        with budget or contextlib.nullcontext():
            loss = model(batch).square().mean()
        loops.update(optimizer, loss)
    return loops.learnt(model)


def test_a_graph_may_outlast_its_block(on_device):
    stock = on_device(run, partial(a_block_for_each_part, None))
    found = on_device(run, partial(a_block_for_each_part, MemoryBudget("5MiB")))
    assert found.most_taken < stock.most_taken / 2
    assert_identical(found.weights, stock.weights)


def opened_without_gradients():
    with paddle.no_grad(), MemoryBudget("5MiB"), paddle.enable_grad():
        return loops.batch_norm_and_dropout()


def test_it_may_be_opened_under_no_grad(on_device):
    assert on_device(run, opened_without_gradients).most_taken <= 5 * MIB


def after_an_error():
    with contextlib.suppress(MemoryError), MemoryBudget("8MiB"):
        one_large_operator()
    paddle.seed(0)
    return loops.batch_norm_and_dropout()


def test_nothing_of_it_is_left_after_its_block(on_device):
    stock = on_device(run, loops.batch_norm_and_dropout)
    found = on_device(run, after_an_error)
    assert found.most_taken > 8 * MIB
    assert_identical(found.weights, stock.weights)


def predictions_with_a_graph():
    """Someone has forgotten `no_grad`."""
    model = loops.deep()
    model.eval()
    return [model(batch).numpy() for batch in loops.batches()]


def test_a_program_that_only_predicts_keeps_to_it(on_device):
    stock = on_device(run, predictions_with_a_graph)
    found = on_device(run, predictions_with_a_graph, "4MiB")
    assert found.most_taken <= 4 * MIB < stock.most_taken / 2
    assert_identical(found.weights, stock.weights)


def compiled(full_graph):
    return loops.train(paddle.jit.to_static(loops.smooth(), full_graph=full_graph))


def static_graph():
    paddle.enable_static()
    hidden = paddle.static.data("rows", [loops.ROWS, loops.WIDTH])
    for _ in range(12):
        hidden = paddle.static.nn.fc(hidden, loops.WIDTH, activation="tanh")
    loss = hidden.mean()
    paddle.optimizer.SGD(0.1).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    rows = np.ones([loops.ROWS, loops.WIDTH], "float32")
    return [executor.run(feed={"rows": rows}, fetch_list=[loss])[0] for _ in range(2)]


def run_on_cpu(program, budget=None):
    paddle.seed(0)
    with MemoryBudget(budget) if budget else contextlib.nullcontext():
        return program()


@pytest.mark.parametrize("program", [partial(compiled, True), partial(compiled, False), static_graph])
def test_a_compiled_graph_is_told_at_once_and_runs_as_it_did(isolated, capsys, program):
    assert_identical(isolated(run_on_cpu, program, "90%"), isolated(run_on_cpu, program))
    assert capsys.readouterr().err.count("The memory budget cannot help inside") == 1


def compiled_with_its_loss():
    model = loops.smooth()
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())

    @paddle.jit.to_static(full_graph=True)
    def loss_of(batch):
        return model(batch).square().mean()

    for batch in loops.batches():
        loops.update(optimizer, loss_of(batch))


@pytest.mark.parametrize("program", [partial(compiled, True), compiled_with_its_loss])
def test_a_compiled_graph_that_exceeds_the_budget_gets_the_one_that_would_do(on_device, program):
    with pytest.raises((MemoryError, OSError), match="The memory budget cannot help") as raised:
        on_device(run, program, "2MiB")
    [least] = re.findall(r"a budget of ([\d.]+) MiB", str(raised.value))
    assert on_device(run, program, f"{least}MiB").most_taken <= float(least) * MIB


@pytest.mark.parametrize(("arguments", "cause"), [(["lots"], "lots"), (["0%"], "0%"), (["1GiB", -1], "recompute")])
def test_a_bad_argument_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        MemoryBudget(*arguments)


def tiny_batches_and_then_large_ones():
    model, hooked = loops.deep(48, width=8), []

    def note_hooks(*_):
        hooked.append(bool(saved_tensors._stack.hooks))

    model[-1].register_forward_post_hook(note_hooks)
    weights = loops.train(model, loops.batches([4, 4, 4, 4, 8192, 4, 4, 8192], width=8))
    return weights, hooked


def test_it_rests_after_small_passes_and_wakes_in_time(on_device):
    stock = on_device(run, tiny_batches_and_then_large_ones)
    found = on_device(run, tiny_batches_and_then_large_ones, "12MiB")
    (weights, hooked), (expected, _) = found.weights, stock.weights
    assert hooked == [True, True, False, False, True, True, False, True]
    assert found.most_taken <= 12 * MIB < stock.most_taken / 3
    assert_identical(weights, expected)


def in_a_thread(program):
    name = paddle.get_device()

    def on_the_same_device():
        paddle.set_device(name)
        return program()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_the_same_device).result()


def test_a_thread_that_trains_is_told_to_open_a_budget_and_then_keeps_to_it(on_device, capsys):
    unfollowed = on_device(run, partial(in_a_thread, loops.batch_norm_and_dropout), "5MiB")
    assert capsys.readouterr().err.count("If that thread trains, open the budget there") == 1

    found = on_device(run, partial(in_a_thread, partial(inside, "90%", loops.batch_norm_and_dropout)), "5MiB")
    assert found.most_taken <= 5 * MIB < unfollowed.most_taken
    assert_identical(found.weights, unfollowed.weights)


def budgets_in_two_threads():
    loops.batch_norm_and_dropout()
    in_a_thread(partial(inside, "90%", loops.gan))


def test_two_threads_cannot_share_it(on_device):
    with pytest.raises(RuntimeError, match="at work in another thread"):
        on_device(run, budgets_in_two_threads, "1GiB")
