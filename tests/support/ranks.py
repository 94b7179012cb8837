"""Runs a function in two real processes, joined over gloo on 127.0.0.1.

    def train(output_dir):  # runs in each rank; making `TrainingArguments` joins them
        ...

    def test_ranks_agree(start_child, tmp_path):
        first, second = run_ranks(start_child, train, tmp_path)

`start_ranks` gives the running children instead, for ranks that fail or are killed.
"""

import contextlib
import os
import socket

WORLD_SIZE = 2


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _as_rank(rank, ports, function, args, kwargs):
    import paddle

    endpoints = [f"127.0.0.1:{port}" for port in ports]
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        PADDLE_DISTRI_BACKEND="gloo",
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


def start_ranks(start_child, function, /, *args, **kwargs):
    ports = free_ports(WORLD_SIZE)
    return [start_child(_as_rank, rank, ports, function, args, kwargs) for rank in range(WORLD_SIZE)]


def run_ranks(start_child, function, /, *args, **kwargs):
    """Each rank's result."""
    return [child.result() for child in start_ranks(start_child, function, *args, **kwargs)]
