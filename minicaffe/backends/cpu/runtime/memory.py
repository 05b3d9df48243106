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
from typing import Any, NamedTuple, Protocol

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


class _Lease:
    """The base of one array and of all its views."""

    __slots__ = ("__array_interface__", "block", "returned")

    def __init__(self, block: _Block, returned: deque[_Block], shape: Any, dtype: np.dtype[Any]) -> None:
        self.block, self.returned = block, returned
        self.__array_interface__ = {"shape": shape, "typestr": dtype.str, "data": (block.address, False)}

    def __del__(self) -> None:
        self.returned.append(self.block)  # takes no lock, since the collector can call this anywhere


class Allocator(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray: ...


class MemoryPool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.returned: deque[_Block] = deque()
        self.free: list[_Block] = []  # sorted
        self.requests = 0
        self.held = self.lent = self.most_lent = self.dropped = 0  # bytes

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        if size < SMALLEST:
            return np.empty(shape, dtype)
        return np.asarray(_Lease(self.take(size), self.returned, shape, dtype))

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
        """Keep the pool near the peak need: very near, unless that has already cost many fresh pages."""
        need = max(self.most_lent, self.lent + size)
        self._drop(self.held + size - need * (SLACK if self.dropped > need else 1) - (32 << 20))

    def shed(self, size: float) -> None:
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


class _Lasting:
    """For arrays that are used many times, of which even small ones are worth starting on a cache line."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        if size < SMALLEST:
            return np.asarray(Alias(block := aligned(size).view(dtype).reshape(shape), block))
        return pool.empty(shape, dtype, size)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return current.allocator.empty(shape, dtype, math.prod(shape) * dtype.itemsize)


def order_of(x: np.ndarray) -> tuple[int, ...]:
    """Its axes, from the outermost in memory."""
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def like(x: np.ndarray) -> np.ndarray:
    """An empty array in the memory order of `x`."""
    if x.flags.c_contiguous:
        return empty(x.shape, x.dtype)
    order = order_of(x)
    flat = empty(tuple(x.shape[axis] for axis in order), x.dtype)
    return flat.transpose(sorted(range(x.ndim), key=order.__getitem__))


class Alias:
    """The base of a writable array on the memory of `array`, which holds on to `base` and nothing else."""

    def __init__(self, array: np.ndarray, base: object) -> None:
        self.base = base
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


pool, lasting = MemoryPool(), _Lasting()


class _Current(threading.local):
    allocator: Allocator = pool


current = _Current()
if hasattr(os, "register_at_fork"):
    # Holding the lock over the fork could stall a batch that the fork waits for. At worst a block is lost.
    os.register_at_fork(after_in_child=lambda: setattr(pool, "lock", threading.Lock()))
