import random

import paddle
import pytest


def random_pass(seed):
    draw = random.Random(seed)
    alive, requests = [], []
    for tensor in range(60):
        alive.append((tensor, 512 * draw.randrange(1, 2000)))
        requests.append(alive[-1])
        if draw.random() < 0.6:
            freed, size = alive.pop(draw.randrange(len(alive)))
            requests.append((freed, -size))
    return requests


def replay(requests):
    held = {}
    for tensor, size in requests:
        held[tensor] = paddle.empty([size // 4], "float32") if size > 0 else None


def reserve(seed):
    """The same requests, put to the model and to Paddle's allocator."""
    from paddle_trainer.capture.recorder import get_recorder
    from paddle_trainer.planning.allocator import reserved_by

    requests, recorder = random_pass(seed), get_recorder()
    recorder.device.empty_cache()
    span = recorder.open()
    for _ in range(2):
        replay(requests)
    span.close()
    return reserved_by(requests), span.reserved.peak, span.tensors.peak


@pytest.mark.parametrize("seed", [0, 1])
def test_the_model_reserves_what_paddles_allocator_does(on_device, seed):
    modelled, reserved, allocated = on_device(reserve, seed)
    assert reserved > 1.05 * allocated
    assert modelled == pytest.approx(reserved, rel=0.005)


def outgrown_arenas(seeds):
    """On Paddle's allocator: how many passes outgrow what they used of an endless arena, and how many ours."""
    from paddle_trainer.capture.recorder import get_recorder
    from paddle_trainer.planning.allocator import CacheLayout, arena_for

    def outgrows(requests, sizes):
        get_recorder().device.empty_cache()
        replay(enumerate(sizes))
        before = get_recorder().reserved_bytes()
        replay(requests)
        return get_recorder().reserved_bytes() > before

    endless = ours = 0
    for requests in map(random_pass, seeds):
        chunks = CacheLayout.of([requests], inputs=1536, least=0)
        endless += outgrows(requests, [*chunks.small, arena_for(requests)])
        for spare in (0, 100_000, 400_000, 10**9):
            ours += outgrows(requests, [*chunks.small, chunks.arena_within(chunks.arena + spare)])
    return endless, ours


def test_a_pass_stays_within_its_arena_however_much_room_there_is(on_device):
    endless, ours = on_device(outgrown_arenas, range(60))
    assert endless > 0 and ours == 0
