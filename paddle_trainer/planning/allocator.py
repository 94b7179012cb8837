"""A model of Paddle's caching allocator: what it reserves for a pass, and how a budget lays its cache out."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Requests = list[tuple[int, int]]  # in order: a tensor's number and its size, which is negative when it is freed
_MemoryBlock = tuple[int, int]  # its size and its address. A named tuple would double the time of a replay.

_SPARE_CHUNKS = 3  # for the batches that a loader reads while a pass runs
_SPARE_CHUNK_ALIGNMENT = 512
_CHUNK_SPACING = 1 << 80  # so that blocks of different chunks are never neighbours
_PAGE = 4096
_SIZES_TRIED = 8  # for the arena, within the size of its largest tensor
_PASSES = 2  # the second finds the first one's chunks, and may use them differently


class CacheLayout(NamedTuple):
    """The sizes of the chunks that a budget reserves for a step."""

    small: list[int]  # for tensors no larger than a batch, which is what outlives a pass
    arena: int  # one chunk for all the others
    passes: Sequence[Requests]  # that it is for, the largest first

    @classmethod
    def of(cls, passes: Sequence[Requests], inputs: int, least: int) -> "CacheLayout":
        """Lay a cache out. `inputs` are the bytes of all the batches that are held. The arena has `least` or more."""
        batch = aligned(-(-inputs // _SPARE_CHUNKS), _SPARE_CHUNK_ALIGNMENT)
        small_requests = [(tensor, size) for tensor, size in passes[0] if abs(size) <= batch]
        small = _chunks_for(small_requests) + [batch] * _SPARE_CHUNKS
        arena = least
        for requests in passes:
            large_requests = [(tensor, size) for tensor, size in requests if abs(size) > batch]
            arena = max(arena, arena_for(large_requests))
        layout = cls(small, aligned(arena, _PAGE), passes)
        while not layout._holds_with(layout.arena):
            layout = layout._replace(arena=layout.arena + layout._step)
        return layout

    def arena_within(self, room: int) -> int:
        """Return the arena to reserve in so much room: up to one tensor larger, for what no probe has shown."""
        most = min(self.arena + largest_of(self.passes[0]), room - room % _PAGE)
        for arena in range(most, self.arena, -self._step):
            if self._holds_with(arena):
                return arena
        return min(self.arena, most)

    @property
    def _step(self) -> int:
        return _PAGE * (1 + largest_of(self.passes[0]) // (_SIZES_TRIED * _PAGE))

    def _holds_with(self, arena: int) -> bool:
        """Where an arena ends decides which gap is the best fit, so a larger one can fail where a smaller holds."""
        chunks = [size for size in (*self.small, arena) if size]
        for requests in self.passes:
            allocator = _Allocator(chunks)
            allocator.serve(requests)
            if len(allocator.chunks) != len(chunks):
                return False
        return True


class LayoutMaker:
    """Remembers the last layout, which takes many replays. A pick's is asked for again as soon as it is found."""

    def __init__(self) -> None:
        self._last: tuple[object, CacheLayout] | None = None

    def make(self, passes: Sequence[Requests], inputs: int, least: int) -> CacheLayout:
        question = passes, inputs, least
        if self._last is None or self._last[0] != question:
            self._last = question, CacheLayout.of(passes, inputs, least)
        return self._last[1]


def reserved_by(requests: Requests) -> int:
    """Return the size that an empty cache grows to."""
    return sum(_chunks_for(requests))


def arena_for(requests: Requests) -> int:
    """Return how much of an endless chunk a pass uses. Freed neighbours join, so this is seldom far above its peak."""
    endless = _CHUNK_SPACING // 2
    allocator = _Allocator([endless])
    allocator.serve(requests)
    if allocator.lowest_cut is None:
        return 0
    return _CHUNK_SPACING + endless - allocator.lowest_cut


def largest_of(requests: Requests) -> int:
    return max((size for _, size in requests), default=0)


def aligned(size: int, alignment: int) -> int:
    """Round a size up to a multiple of the alignment."""
    return size + -size % alignment


def _chunks_for(requests: Requests) -> list[int]:
    allocator = _Allocator()
    for _ in range(_PASSES):
        allocator.serve(requests)
    return allocator.chunks


class _Allocator:
    """Takes the smallest free block that is large enough, and splits it. With none, it reserves just that size.

    So one small tensor can hold on to a large chunk, and how often that happens depends on the order of the pass: no
    fixed share of the peak describes it.
    """

    def __init__(self, chunks: Iterable[int] = ()) -> None:
        self.chunks: list[int] = []
        self.lowest_cut: int | None = None  # the address. A block is cut from the upper end of a free one.
        self._free: list[_MemoryBlock] = []  # sorted
        self._free_sizes: dict[int, int] = {}  # by first address
        self._free_starts: dict[int, int] = {}  # by the address after the last
        for size in chunks:
            self._add_free(*self._reserve(size))

    def serve(self, requests: Requests) -> None:
        """Run one pass, and free what it leaves."""
        held: dict[int, _MemoryBlock] = {}
        for tensor, size in requests:
            if size > 0:
                held[tensor] = self._take(size)
            elif tensor in held:
                self._give_back(held.pop(tensor))
        for block in held.values():
            self._give_back(block)

    def _reserve(self, size: int) -> _MemoryBlock:
        self.chunks.append(size)
        return size, len(self.chunks) * _CHUNK_SPACING

    def _take(self, size: int) -> _MemoryBlock:
        index = bisect.bisect_left(self._free, (size, 0))
        if index == len(self._free):
            return self._reserve(size)
        found_size, start = self._free.pop(index)
        del self._free_sizes[start], self._free_starts[start + found_size]
        rest = found_size - size
        address = start + rest
        if rest:
            self._add_free(rest, start)
            if self.lowest_cut is None or address < self.lowest_cut:
                self.lowest_cut = address
        return size, address

    def _give_back(self, block: _MemoryBlock) -> None:
        size, address = block
        if address + size in self._free_sizes:
            size += self._remove_free(address + size)
        if address in self._free_starts:
            address = self._free_starts[address]
            size += self._remove_free(address)
        self._add_free(size, address)

    def _add_free(self, size: int, address: int) -> None:
        bisect.insort(self._free, (size, address))
        self._free_sizes[address] = size
        self._free_starts[address + size] = address

    def _remove_free(self, address: int) -> int:
        """Return its size."""
        size = self._free_sizes.pop(address)
        del self._free_starts[address + size]
        del self._free[bisect.bisect_left(self._free, (size, address))]
        return size
