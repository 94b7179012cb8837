"""The test device can lag behind the host, fail for good, and count the host's waits, as the GPU tests need."""

import signal
import time

import numpy as np
import pytest

from tests.support import device, models, stack
from tests.support.ranks import run_ranks


def reduce_with_a_late_peer(passed):
    import paddle
    import paddle.distributed as dist

    device.make_asynchronous()
    dist.init_parallel_env()
    value = paddle.to_tensor([1.0 + dist.get_rank()])
    dist.all_reduce(value)  # The first collective makes the communicator, for which the ranks do meet.
    while dist.get_rank() == 1 and not passed.exists():
        time.sleep(0.01)
    gathered = [paddle.empty([1]), paddle.empty([1])]
    dist.all_gather(gathered, value)
    dist.all_reduce(value)
    passed.touch()
    return (value * 2).item(), [part.item() for part in gathered]


def test_a_rank_passes_a_collective_that_its_peer_has_not_reached(start_on_device, tmp_path):
    assert run_ranks(start_on_device, reduce_with_a_late_peer, tmp_path / "passed") == [(12, [3, 3])] * 2


def swap_in_a_group():
    import paddle
    import paddle.distributed as dist

    device.make_asynchronous()
    dist.init_parallel_env()
    peer = 1 - dist.get_rank()
    mine, theirs = paddle.full([4], float(dist.get_rank() + 1)), paddle.zeros([4])
    dist.barrier()
    time.sleep(0.1 * peer)
    for task in dist.batch_isend_irecv([dist.P2POp(dist.irecv, theirs, peer), dist.P2POp(dist.isend, mine, peer)]):
        task.wait()
    return theirs.tolist()


def test_ranks_that_both_receive_first_swap_their_tensors(start_on_device):
    assert run_ranks(start_on_device, swap_in_a_group) == [[2] * 4, [1] * 4]


def copy_behind_long_work():
    import paddle

    device.make_asynchronous()
    source, event = paddle.to_tensor(np.arange(4.0), place="cpu"), paddle.device.Event()
    place = paddle.empty([1]).place
    device.keep_busy(1)
    before = device.waits()
    copy = source._copy_to(place, False)
    event.record()
    assert not event.query()
    assert device.waits() == before
    assert copy.tolist() == [0, 1, 2, 3]
    assert event.query()
    assert device.waits().blocking_copies == before.blocking_copies + 1


def test_a_copy_returns_at_once_and_a_read_waits_for_it(on_device):
    on_device(copy_behind_long_work)


def train(is_asynchronous, **settings):
    if is_asynchronous:
        device.make_asynchronous()
    arguments = stack.stock_arguments("output", max_steps=3, **settings)
    trainer = stack.StockTrainer(
        models.Mlp(), args=arguments, train_dataset=models.mlp_rows(), data_collator=models.collate
    )
    return trainer.train().training_loss


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("settings", [{}, {"sharding": "stage2"}], ids=["data parallel", "sharded"])
def test_ranks_train_to_the_same_loss_when_asynchronous(start_on_device, settings):
    expected = run_ranks(start_on_device, train, False, **settings)
    assert run_ranks(start_on_device, train, True, **settings) == expected


def use_after_a_trap():
    import paddle

    kept, freed = paddle.ones([4]), paddle.empty([1 << 20])
    device.trap()
    for use in (kept.numpy, kept.exp, kept.cos, paddle.device.synchronize):
        with pytest.raises(OSError, match="CustomDevice"):
            use()
    del freed
    print("only cached so far")
    paddle.device.empty_cache()


def test_after_a_trap_calls_fail_and_freeing_aborts(start_on_device):
    child = start_on_device(use_after_a_trap)
    assert child.wait() == -signal.SIGABRT, child.output
    assert "only cached so far" in child.stdout
