"""Moves state to the host, and brings it to the device for a short while, a piece at a time."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import paddle

from paddle_trainer.compat.device import DeviceError, current_device, is_on_host, is_pinned
from paddle_trainer.compat.link import CopyStream, Transfer, empty_on_host
from paddle_trainer.compat.optimizer_state import elements_of, swap_memory
from paddle_trainer.compat.storage import bytes_of, second_handle
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.language import tr
from paddle_trainer.levers.memory_errors import last_word, memory_error
from paddle_trainer.levers.optimizer_state.sizes import ALIGNMENT
from paddle_trainer.protocols import Tensor

_HOST_SPARE = 0.05  # of the host's limit, left for the loader and for Python


@dataclass
class Traffic:
    """All the state that has visited the device, and the time that the host has spent on its copies."""

    bytes: int = 0
    nanoseconds: int = 0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self.nanoseconds += time.perf_counter_ns() - start


traffic = Traffic()


def check_host_room(size: int) -> None:
    """Raise before the host's limit, where the kernel would kill the process."""
    limit = host_limits()[0]
    used = limit.taken + resident_bytes()
    if used + size > (1 - _HOST_SPARE) * limit.bytes:
        why = tr(
            "the host has no room for {size:bytes} more of the optimizer's state. {used:bytes} is in use, and its "
            "limit ({kind}) is {limit:bytes}. Give the job more host memory, shard the state over several hosts, or "
            "train fewer weights, as LoRA does.",
            size=size,
            used=used,
            kind=limit.kind,
            limit=limit.bytes,
        )
        raise memory_error("CPU", last_word(why))


def move_to_host(tensor: Tensor) -> None:
    """Move a tensor in place, to where the device copies from fastest."""
    if is_pinned(tensor) or (is_on_host(tensor) and not current_device().is_cuda):
        return
    check_host_room(bytes_of(tensor))
    home = empty_on_host(list(tensor.shape), tensor.dtype)
    home.copy_(second_handle(tensor), True)
    swap_memory(tensor, home)


def move_to_device(tensor: Tensor) -> None:
    if is_on_host(tensor):
        copy = paddle.empty(tensor.shape, tensor.dtype)
        copy.copy_(second_handle(tensor), True)
        swap_memory(tensor, copy)


def float32_on_host(parameter: Tensor, piece_bytes: int) -> Tensor:
    """Make a master weight, with only a piece of it on the device at a time."""
    check_host_room(4 * math.prod(parameter.shape))
    master = empty_on_host(list(parameter.shape), paddle.float32)
    for elements in stretches([master], piece_bytes):
        elements_of(master, elements).copy_(elements_of(parameter, elements).astype("float32"), True)
    return master


def stretches(tensors: Sequence[Tensor], piece_bytes: int) -> list[range]:
    """Cut tensors of one shape, so that one stretch of them all takes at most `piece_bytes`."""
    count = math.prod(tensors[0].shape)
    length = piece_bytes // sum(tensor.element_size() for tensor in tensors)
    length = max(length - length % ALIGNMENT, ALIGNMENT)
    return [range(start, min(start + length, count)) for start in range(0, count, length)]


@dataclass(eq=False)
class Piece:
    """State that is on the device at one time: all of one parameter's, or the same stretch of each of its tensors."""

    homes: list[Tensor]  # on the host
    elements: range | None = None  # None for all
    next: "Piece | None" = None  # that is expected
    copies: list[Tensor] = field(default_factory=list)  # on the device
    transfers: list[Transfer] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        return sum(map(bytes_of, self.homes))


class Conveyor:
    """Takes pieces to the device and back. While one is in use, the next arrives and the last one leaves.

    A piece of more than `piece_bytes` has the device to itself.
    """

    def __init__(self, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._stream = CopyStream()
        self._arriving: Piece | None = None
        self._leaving: Piece | None = None

    @contextlib.contextmanager
    def visiting(self, piece: Piece) -> Iterator[list[Tensor]]:
        """Give the piece's copies on the device, and then take what they hold back to the host."""
        with traffic.timing():
            self._arrive(piece)
        try:
            yield piece.copies
        except BaseException:
            with contextlib.suppress(DeviceError):
                self._leave(piece)
            raise
        with traffic.timing():
            self._leave(piece)

    def finish(self) -> None:
        """Wait until all state is back on the host, and free the device's copies."""
        with traffic.timing():
            self._finish()

    def _finish(self) -> None:
        pieces = self._arriving, self._leaving
        self._arriving = self._leaving = None
        for piece in filter(None, pieces):
            _end(piece)

    def _arrive(self, piece: Piece) -> None:
        if piece is not self._arriving:
            self._finish()
            self._fetch(piece)
        self._arriving = None
        for transfer in piece.transfers:
            transfer.before_compute()
        if piece.next and max(piece.bytes, piece.next.bytes) <= self._piece_bytes:
            self._arriving = piece.next
            self._fetch(piece.next)
        traffic.bytes += piece.bytes

    def _fetch(self, piece: Piece) -> None:
        piece.copies = [paddle.empty(home.shape, home.dtype) for home in piece.homes]
        piece.transfers = list(map(self._stream.copy, piece.homes, piece.copies))

    def _leave(self, piece: Piece) -> None:
        piece.transfers += map(self._stream.copy, piece.copies, piece.homes)
        earlier, self._leaving = self._leaving, piece
        if earlier:
            _end(earlier)
        if piece.bytes > self._piece_bytes:
            self._finish()


def _end(piece: Piece) -> None:
    for transfer in piece.transfers:
        transfer.wait()
    piece.copies, piece.transfers = [], []
