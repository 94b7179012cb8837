"""Runs a function in several real processes that meet on 127.0.0.1.

    def train(output_dir):  # runs in each rank; making `TrainingArguments` joins them
        ...

    def test_ranks_agree(start_child, tmp_path):
        first, second = run_ranks(start_child, train, tmp_path)

With `start_child` the ranks are on the CPU and use gloo, which has data parallel and sharding stage 1. With
`start_on_device` they are on the device, which has every mode. There are two unless you pass `world_size`.
`start_ranks` gives the running children instead, for ranks that fail or are killed.
"""

import contextlib
import os
import socket

import pytest

from tests.support import device


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _backend(kind, rank):
    """The variables that give a rank its device and its collectives."""
    if kind == "cpu":
        return {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
    if kind == "gpu":
        return {"PADDLE_DISTRI_BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo", "FLAGS_selected_gpus": str(rank)}
    index = 0 if kind == device.NAME else rank  # Each process has a plug-in device of its own.
    return {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": kind, f"FLAGS_selected_{kind}s": str(index)}


def _as_rank(rank, ports, function, args, kwargs):
    import paddle

    kind = paddle.get_device().partition(":")[0]
    if kind == "gpu":
        if paddle.device.cuda.device_count() < len(ports):
            pytest.skip(f"needs {len(ports)} cards")
        paddle.set_device(f"gpu:{rank}")
    endpoints = [f"127.0.0.1:{port}" for port in ports]
    os.environ.update(
        _backend(kind, rank),
        PADDLE_MASTER=endpoints[0],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINERS_NUM=str(len(ports)),
        PADDLE_LOCAL_SIZE=str(len(ports)),
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_RANK_IN_NODE=str(rank),
        FLAGS_stop_check_timeout="60",
    )
    paddle.distributed.parallel._global_parallel_env = None  # Paddle read these variables on import.
    return function(*args, **kwargs)


def start_ranks(start_child, function, /, *args, world_size=2, **kwargs):
    if world_size == 1:
        return [start_child(function, *args, **kwargs)]
    ports = free_ports(world_size)
    return [start_child(_as_rank, rank, ports, function, args, kwargs) for rank in range(world_size)]


def run_ranks(start_child, function, /, *args, world_size=2, **kwargs):
    """Each rank's result. A rank's failure is raised at once, since the others may wait for it for ever."""
    __tracebackhide__ = True
    children = start_ranks(start_child, function, *args, world_size=world_size, **kwargs)

    def failed():
        return [child for child in children if child.poll()]

    for child in children:
        child.wait_until(lambda child=child: child.poll() is not None or failed())
    for child in failed():
        child.result()
    return [child.result() for child in children]
