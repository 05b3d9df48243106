"""Arrays whose memory is used again once nothing refers to them.

Fresh pages from the system cost more than most of the kernels that would fill them.
"""

from __future__ import annotations

import bisect
import math
import os
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

SMALLEST = 1 << 15  # below this, malloc already does well
SLACK = 1.5  # a block may be this much larger than the array in it
PATIENCE = 20_000  # blocks that are not wanted in this many requests go back to the system


def aligned(size: int) -> np.ndarray:
    """`size` bytes that start on a cache line."""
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


class Stock:
    """With a `parent`, it takes its blocks from there for good, and serves small arrays too."""

    def __init__(self, parent: Stock | None = None) -> None:
        self.parent, self.smallest = parent, 1 if parent else SMALLEST
        self.lock = threading.Lock()
        self.returned: deque[_Block] = deque()
        self.free: list[_Block] = []  # sorted
        self.requests = 0
        self.held = self.lent = self.most_lent = 0  # bytes

    def take(self, size: int) -> _Block:
        with self.lock:
            self.requests += 1
            while self.returned:
                block = self.returned.popleft()
                self.lent -= block.size
                bisect.insort(self.free, block)
            index = bisect.bisect_left(self.free, (size,))
            if index < len(self.free) and self.free[index].size <= size * SLACK:
                size, _, address, memory = self.free.pop(index)
            elif self.parent:
                size, _, address, memory = self.parent.give_up(size)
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

    def give_up(self, size: int) -> _Block:
        block = self.take(size)
        with self.lock:
            self.lent, self.held = self.lent - block.size, self.held - block.size
        return block

    def _make_room(self, size: int) -> None:
        """When shapes keep changing, drop the stalest blocks, so that the stock stays near the peak need."""
        excess = self.held + size - SLACK * max(self.most_lent, self.lent + size) - (32 << 20)
        if excess > 0:
            by_age = sorted(self.free, key=lambda block: block.recency)
            while excess > 0 and by_age:
                excess -= by_age.pop().size
            self._keep(sorted(by_age))

    def _keep(self, blocks: list[_Block]) -> None:
        self.free = blocks
        self.held = self.lent + sum(block.size for block in blocks)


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
    stock = common


source = _Source()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=common.lock.acquire, after_in_parent=common.lock.release, after_in_child=common.lock.release
    )
