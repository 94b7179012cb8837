"""A model of Paddle's caching allocator, to tell how much of a device a pass loses to gaps.

The allocator takes the smallest free block that is large enough, and splits it. With none, it reserves a new chunk of
just the size asked for. So one small tensor can hold on to a large chunk, and how often that happens depends on the
order of the pass: no fixed share of the peak describes it.
"""

import bisect

Requests = list[tuple[int, int]]  # a tensor's number and its size, which is negative when it is freed

_CHUNK_SPACING = 1 << 80  # so that blocks of different chunks are never neighbours
_PASSES = 2  # the second finds the first one's chunks, and may use them differently


def reserved_by(requests: Requests) -> int:
    """What an empty cache grows to."""
    pool = _Pool()
    for _ in range(_PASSES):
        pool.serve(requests)
    return pool.reserved


class _Pool:
    def __init__(self) -> None:
        self.reserved = 0
        self._chunks = 0
        self._free: list[tuple[int, int]] = []  # size and address, sorted
        self._free_from: dict[int, int] = {}  # sizes, by first address
        self._free_until: dict[int, int] = {}  # and by the address after the last

    def serve(self, requests: Requests) -> None:
        held: dict[int, tuple[int, int]] = {}
        for tensor, size in requests:
            if size > 0:
                held[tensor] = self._take(size), size
            elif tensor in held:
                self._give_back(*held.pop(tensor))
        for block in held.values():
            self._give_back(*block)

    def _take(self, size: int) -> int:
        index = bisect.bisect_left(self._free, (size, 0))
        if index == len(self._free):
            self._chunks += 1
            self.reserved += size
            return self._chunks * _CHUNK_SPACING
        found, address = self._free[index]
        self._remove(address, found)
        if found > size:
            self._add(address, found - size)
        return address + found - size

    def _give_back(self, address: int, size: int) -> None:
        if after := self._free_from.get(address + size):
            self._remove(address + size, after)
            size += after
        if before := self._free_until.get(address):
            self._remove(address - before, before)
            address, size = address - before, size + before
        self._add(address, size)

    def _add(self, address: int, size: int) -> None:
        bisect.insort(self._free, (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _remove(self, address: int, size: int) -> None:
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._free_from[address], self._free_until[address + size]
