import random

import paddle
import pytest


def reserve(seed):
    """The same requests, put to the model and to Paddle's allocator."""
    from paddle_trainer.capture.recorder import get_recorder
    from paddle_trainer.planning.pool import reserved_by

    draw = random.Random(seed)
    alive, requests = [], []
    for tensor in range(60):
        alive.append((tensor, 512 * draw.randrange(1, 2000)))
        requests.append(alive[-1])
        if draw.random() < 0.6:
            freed, size = alive.pop(draw.randrange(len(alive)))
            requests.append((freed, -size))
    recorder = get_recorder()
    recorder.device.empty_cache()
    span = recorder.open()
    for _ in range(2):
        held = {}
        for tensor, size in requests:
            held[tensor] = paddle.empty([size // 4], "float32") if size > 0 else None
    span.close()
    return reserved_by(requests), span.reserved.peak, span.tensors.peak


@pytest.mark.parametrize("seed", [0, 1])
def test_the_model_reserves_what_paddles_allocator_does(on_device, seed):
    modelled, reserved, allocated = on_device(reserve, seed)
    assert reserved > 1.05 * allocated
    assert modelled == pytest.approx(reserved, rel=0.005)
