"""What NCCL, gloo and the ranks' store raise. NCCL's texts follow Paddle's macros, which are alike in 2.6 and 3."""

import os
import signal

import paddle
import pytest

from paddle_trainer.compat import errors
from paddle_trainer.units import MIB
from tests.support.device import set_device_capacity
from tests.support.ranks import start_ranks

SOURCE = "/paddle/paddle/phi/core/distributed/nccl_comm_context.cc"
DETAILS = " (run with NCCL_DEBUG=INFO for details)"
REMOTE = "remote process exited or there was a network error"
SHARED_MEMORY = " Detail: No space left on device\nPlease try one of the following solutions:"


def checked(text, library="NCCL"):
    """As NCCL_CHECK and CUDA_CHECK raise it."""
    return OSError(f"(External) Failed, {library} error {SOURCE}:58 '{text}'\n (at {SOURCE}:58)\n")


def enforced(code, text, detail=""):
    """As PADDLE_ENFORCE_GPU_SUCCESS raises it."""
    return OSError(f"(External) NCCL error({code}), {text}. {detail}\n  [Hint: Please search.] (at {SOURCE}:58)\n")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (checked(REMOTE), "peer_lost"),
        (checked("unhandled system error"), "peer_lost"),
        (checked(f"unhandled system error{DETAILS}"), "peer_lost"),
        (enforced(6, REMOTE), "peer_lost"),
        (enforced(2, f"unhandled system error{DETAILS}"), "peer_lost"),
        (enforced(2, f"unhandled system error{DETAILS}", SHARED_MEMORY), "error"),
        (checked("invalid usage (run with NCCL_DEBUG=WARN for details)"), "error"),
        (checked("out of memory", "cuda"), "out_of_memory"),
        (checked("an illegal memory access was encountered", "cuda"), "error"),
        (ValueError("(InvalidArgument) TCP send error. Details: Broken pipe.\n"), "peer_lost"),
        (RuntimeError("[/paddle/third_party/gloo/gloo/transport/tcp/pair.cc:584] TIMEOUT self_rank = 1"), "peer_lost"),
        (ConnectionResetError(104, "Connection reset by peer"), "error"),  # a download's, not a rank's
    ],
)
def test_the_cause_is_read_from_the_text(error, cause):
    assert errors.cause_of(error) == (cause, None)
    assert errors.ran_out_on_device(error) == (cause == "out_of_memory")


def causes_as_the_device_fills(error):
    set_device_capacity(64 * MIB)
    roomy = errors.cause_of(error)[0]
    held = paddle.ones([60 * MIB // 4])
    return roomy, errors.cause_of(error)[0], bool(held.size)


@pytest.mark.parametrize("error", [checked(f"unhandled cuda error{DETAILS}"), enforced(1, "unhandled cuda error")])
def test_a_cuda_failure_inside_nccl_is_a_lack_of_memory_only_on_a_full_device(on_device, error):
    assert on_device(causes_as_the_device_fills, error)[:2] == ("error", "out_of_memory")
    assert errors.ran_out_on_device(error)
    assert not errors.is_out_of_memory(error)  # the communicator is broken, so no step may be redone


def outlive_rank_0():
    paddle.distributed.init_parallel_env()
    paddle.distributed.all_reduce(paddle.ones([1]))
    if paddle.distributed.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    store, causes = paddle.distributed.collective._default_store, []
    for call in (lambda: paddle.distributed.all_reduce(paddle.ones([1])), lambda: store.get("never set")):
        with pytest.raises(Exception) as raised:  # noqa: PT011  the class differs between releases
            call()
        causes.append((errors.cause_of(raised.value)[0], str(raised.value)))
    return causes


def test_gloo_and_the_store_tell_of_a_rank_that_died(start_child):
    causes = start_ranks(start_child, outlive_rank_0)[1].result()
    assert [cause for cause, _ in causes] == ["peer_lost", "peer_lost"], causes
