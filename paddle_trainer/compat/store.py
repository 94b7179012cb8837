"""The job's key-value store, through which ranks reach each other on the host.

It is for what a collective cannot do: to tell ranks that wait in one of a failure, and to agree without waiting.
"""

import contextlib
import itertools
import json
import os
import socket
import threading
import time
from functools import cache
from typing import NamedTuple

import paddle
import psutil

from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.log import harmless

_TCP_STORE = PrivateName("paddle.base.core:TCPStore", Phrase("stopping all ranks when one fails"))
_PADDLES_CONNECTION = PrivateName(
    "paddle.distributed:collective._default_store", Phrase("one name for all ranks' traces")
)

STORE_ERRORS = (OSError, RuntimeError, ValueError)  # the store ends with the first rank's process
_TIMEOUT_SECONDS = 10
_PATIENCE_SECONDS = 2  # for a number that another rank is just writing
_numbers_agreed = itertools.count()


class RankFailure(NamedTuple):
    rank: int
    message: str
    kind: str = ""  # for a reader that raises the same class of error


class JobStore:
    """A connection of our own, which any thread may use."""

    def __init__(self) -> None:
        address, port = _address_of_store()
        earlier = _descriptors_connected_to(port)
        self._client = _TCP_STORE(address, port, False, 0, _TIMEOUT_SECONDS)
        self._lock = threading.Lock()
        # The client writes a request in pieces. Without TCP_NODELAY, each request then waits 40 ms for an ACK.
        for descriptor in _descriptors_connected_to(port) - earlier:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as duplicate:
                duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, and return its total. Adding 0 reads it, and never waits for another rank."""
        with self._lock:
            return int(self._client.add(f"paddle_trainer/{key}", amount))

    def post_failure(self, scope: str, message: str, kind: str = "") -> None:
        """Tell the other ranks that this one has failed."""
        failure = RankFailure(paddle.distributed.get_rank(), message, kind)
        number = self.add(f"{scope}/failures", 1)
        with self._lock:
            self._client.set(f"paddle_trainer/{scope}/failure{number}", json.dumps(failure))

    def failures(self, scope: str) -> list[RankFailure]:
        """List all that have been posted, the earliest first."""
        numbers = range(1, self.add(f"{scope}/failures", 0) + 1)
        with self._lock:
            texts = [self._client.get(f"paddle_trainer/{scope}/failure{number}") for number in numbers]
        return [RankFailure(*json.loads(text)) for text in texts]


@cache
def job_store() -> JobStore:
    return JobStore()


def _address_of_store() -> tuple[str, int]:
    """Look where Paddle itself does."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (address and port):
        endpoint = os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].partition(",")[0]
        address, _, port = endpoint.rpartition(":")
    return address, int(port)


def _descriptors_connected_to(port: int) -> set[int]:
    process = psutil.Process()
    list_connections = getattr(process, "net_connections", None) or process.connections  # psutil 6 renamed it
    try:
        return {each.fd for each in list_connections("tcp") if each.raddr and each.raddr.port == port}
    except (OSError, psutil.Error):
        return set()


@harmless
def first_ranks_number(own: int) -> int:
    """Return the number of whichever rank comes first.

    Tracing calls this and must not wait. So it opens no connection, and takes the one that Paddle already has.
    """
    if paddle.distributed.get_world_size() == 1 or not paddle.distributed.is_initialized():
        return own
    store = _PADDLES_CONNECTION.value
    if store is None:
        return own
    key = f"paddle_trainer/{next(_numbers_agreed)}"
    if store.add(f"{key}/arrivals", 1) == 1:
        return int(store.add(f"{key}/token", own))
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while store.add(f"{key}/token", 0) == 0 and time.monotonic() < deadline:
        time.sleep(0.01)
    return int(store.add(f"{key}/token", 0))
