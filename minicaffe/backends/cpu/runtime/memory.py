"""Arrays whose memory is used again once nothing refers to them.

Fresh pages from the system cost more than most of the kernels that would fill them.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import os
import sys
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

SMALLEST = 1 << 15  # below this, malloc already does well
MAPPED = 1 << 20
LARGEST_REGION = 1 << 29
SLACK = 1.5  # a block may be this much larger than the array in it
PATIENCE = 20_000  # blocks that are not wanted in this many requests go back to the system


def aligned(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line."""
    # malloc would keep a large block from the system once it was freed. Windows' does not, and there
    # a private mapping counts against the commit limit twice: for its pages, and for copies of them all.
    if size >= MAPPED and sys.platform != "win32":
        try:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"Unable to allocate {size / 2**20:,.0f} MiB") from error
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size]


class _Block(NamedTuple):
    """Blocks sort by size, and then the most recently lent first, which is likeliest to be in the cache."""

    size: int
    recency: int  # minus the number of the request that last took it
    address: int
    memory: np.ndarray

    @property
    def edges(self) -> list[tuple[int, int]]:
        """Where it starts and ends. Two allocations may touch, but a block can keep only one alive."""
        return [(id(self.memory), self.address + offset) for offset in (0, self.size)]


class _Lease:
    """The base of one array and of all its views."""

    __slots__ = ("__array_interface__", "block", "returned")

    def __init__(self, block: _Block, returned: deque[_Block], shape: Any, dtype: np.dtype[Any]) -> None:
        self.block, self.returned = block, returned
        self.__array_interface__ = {"shape": shape, "typestr": dtype.str, "data": (block.address, False)}

    def __del__(self) -> None:
        self.returned.append(self.block)  # takes no lock, since the collector can call this anywhere


class Stock:
    smallest = SMALLEST

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.returned: deque[_Block] = deque()
        self.free: list[_Block] = []  # sorted
        self.requests = 0
        self.held = self.lent = self.most_lent = self.dropped = 0  # bytes

    def take(self, size: int) -> _Block:
        with self.lock:
            self.requests += 1
            self._collect()
            index = bisect.bisect_left(self.free, (size,))
            if index < len(self.free) and self.free[index].size <= size * SLACK:
                size, _, address, memory = self.free.pop(index)
            else:
                self._make_room(size)
                memory = aligned(size)
                address, self.held = memory.ctypes.data, self.held + size
            self.lent += size
            if self.lent > self.most_lent:
                self.most_lent = self.lent
            if self.requests % PATIENCE == 0:
                self._keep([block for block in self.free if self.requests + block.recency < PATIENCE])
            return _Block(size, -self.requests, address, memory)

    def _make_room(self, size: int) -> None:
        """Keep the stock near the peak need: very near, unless that has already cost many fresh pages."""
        need = max(self.most_lent, self.lent + size)
        self._drop(self.held + size - need * (SLACK if self.dropped > need else 1) - (32 << 20))

    def shed(self, size: int) -> None:
        with self.lock:
            self._collect()
            self._drop(size)

    def _drop(self, size: float) -> None:
        """Give that many bytes of the stalest free blocks back to the system."""
        if size > 0:
            by_age, before = sorted(self.free, key=lambda block: block.recency), self.held
            while size > 0 and by_age:
                size -= by_age.pop().size
            self._keep(sorted(by_age))
            self.dropped += before - self.held

    def _collect(self) -> None:
        while self.returned:
            block = self.returned.popleft()
            self.lent -= block.size
            bisect.insort(self.free, block)

    def _keep(self, blocks: list[_Block]) -> None:
        self.free = blocks
        self.held = self.lent + sum(block.size for block in blocks)


class Arena:
    """The memory of one recording, which keeps it all. Gaps are split and joined, so little is wasted."""

    smallest = 1

    def __init__(self) -> None:
        self.returned: deque[_Block] = deque()
        self._gaps: list[_Block] = []  # sorted
        self._edges: dict[tuple[int, int], _Block] = {}  # the gaps, by each of their edges
        self._size = 1 << 16

    def take(self, size: int) -> _Block:
        while self.returned:
            self._free(self.returned.popleft())
        size += -size % 64
        index = bisect.bisect_left(self._gaps, (size,))
        if index < len(self._gaps):
            gap = self._claim(self._gaps[index])
        else:  # the system lends only the pages that are touched
            region = aligned(max(size, min(self._size, LARGEST_REGION)))
            gap, self._size = _Block(len(region), 0, region.ctypes.data, region), self._size + len(region)
            common.shed(len(region))
        if gap.size > size:
            self._free(gap._replace(size=gap.size - size, address=gap.address + size))
        return gap._replace(size=size)

    def _claim(self, gap: _Block) -> _Block:
        for edge in gap.edges:
            del self._edges[edge]
        return self._gaps.pop(bisect.bisect_left(self._gaps, gap[:3]))

    def _free(self, block: _Block) -> None:
        for edge in block.edges:
            if edge in self._edges:
                gap = self._claim(self._edges[edge])
                block = gap._replace(size=block.size + gap.size, address=min(block.address, gap.address))
        self._edges.update(dict.fromkeys(block.edges, block))
        bisect.insort(self._gaps, block)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    stock = source.stock
    if size < stock.smallest:
        return np.empty(shape, dtype)
    return np.asarray(_Lease(stock.take(size), stock.returned, shape, dtype))


def order_of(x: np.ndarray) -> tuple[int, ...]:
    """Its axes, from the outermost in memory."""
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def like(x: np.ndarray, lasting: bool = False) -> np.ndarray:
    """An empty array in the memory order of `x`. If it is `lasting`, it shares memory with no earlier one."""
    order = order_of(x)
    flat = aligned(x.nbytes).view(x.dtype) if lasting else empty((x.size,), x.dtype)
    return flat.reshape([x.shape[axis] for axis in order]).transpose(np.argsort(order))


class Alias:
    """The base of a writable array on the memory of `array`, which holds on to `keep` and nothing else."""

    def __init__(self, array: np.ndarray, keep: object) -> None:
        self.keep = keep
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def unleased(array: np.ndarray) -> np.ndarray:
    """`array`, without stopping the current stock from using its block again."""
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    if isinstance(base, _Lease) and base.returned is source.stock.returned:
        return np.asarray(Alias(array, base.block))
    return array


common = Stock()


class _Source(threading.local):
    stock: Stock | Arena = common


source = _Source()
if hasattr(os, "register_at_fork"):
    # Holding the lock over the fork could stall a batch that the fork waits for. At worst a block is lost.
    os.register_at_fork(after_in_child=lambda: setattr(common, "lock", threading.Lock()))
