"""Memory planned by liveness.

One run of a program notes when each array is made and when it dies. From that, arrays that are never alive
together get the same offsets in one scratch buffer, which the next run uses.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.cpu.runtime import memory

LINE = 64  # bytes
SURVIVES = -1  # the offset of an array that outlives the run


class Lifetimes(NamedTuple):
    sizes: list[int]  # of each array, in the order in which they were made
    ends: list[int | None]  # how many had been made when each died


class Placement(NamedTuple):
    lifetimes: Lifetimes
    offsets: list[int]
    size: int  # of the scratch buffer


def place(lifetimes: Lifetimes) -> Placement:
    """The largest first, each in the lowest gap between those that it is alive with."""
    mortal = [index for index, end in enumerate(lifetimes.ends) if end is not None]
    mortal.sort(key=lambda index: -lifetimes.sizes[index])
    births, deaths = np.array(mortal), np.array([lifetimes.ends[index] for index in mortal])
    starts, stops = np.zeros((2, len(mortal)), np.int64)
    offsets = [SURVIVES] * len(lifetimes.sizes)
    for done, index in enumerate(mortal):
        size, offset = -(-lifetimes.sizes[index] // LINE) * LINE, 0
        [rivals] = ((births[:done] < deaths[done]) & (deaths[:done] > index)).nonzero()
        for start, stop in sorted(zip(starts[rivals].tolist(), stops[rivals].tolist())):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        offsets[index], starts[done], stops[done] = offset, offset, offset + size
    return Placement(lifetimes, offsets, int(stops.max(initial=0)))


class Meter:
    """Takes arrays from the pool, and notes their lifetimes."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._ends: list[int | None] = []
        self._watchers: list[weakref.ref[np.ndarray]] = []

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        array = self._make(shape, dtype, size)  # NumPy makes it the base of all its views
        self._watchers.append(weakref.ref(array, functools.partial(self._end, len(self._sizes))))
        self._sizes.append(size)
        self._ends.append(None)
        return array

    def _make(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        return memory.pool.empty(shape, dtype, size)

    def _end(self, index: int, _: object) -> None:
        self._ends[index] = len(self._sizes)

    def finish(self) -> Lifetimes:
        self._watchers.clear()
        return Lifetimes(self._sizes, self._ends)


class Arena(Meter):
    """Puts arrays where a placement says. If the run departs from that, the rest come from the pool."""

    def __init__(self, placement: Placement, scratch: np.ndarray) -> None:
        super().__init__()
        self.placement, self.scratch, self.is_on_plan = placement, scratch, True
        self._address = scratch.ctypes.data
        self._due: dict[int, list[int]] = {}  # those that must be dead before each is made
        for index, end in enumerate(placement.lifetimes.ends):
            if end is not None:
                self._due.setdefault(end, []).append(index)

    def _verify(self, size: int | None) -> None:
        index, sizes = len(self._sizes), self.placement.lifetimes.sizes
        is_expected = size == (sizes[index] if index < len(sizes) else None)
        self.is_on_plan &= is_expected and all(self._ends[i] is not None for i in self._due.get(index, ()))

    def _make(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        self._verify(size)
        if not self.is_on_plan or (offset := self.placement.offsets[len(self._sizes)]) == SURVIVES:
            return memory.lasting.empty(shape, dtype, size)
        interface = {"shape": shape, "typestr": dtype.str, "data": (self._address + offset, False)}
        return np.asarray(_Placed(interface, self.scratch))

    def finish(self) -> Lifetimes:
        self._verify(None)
        return super().finish()


class _Placed:
    """The base of an array in a scratch buffer."""

    def __init__(self, interface: dict[str, Any], scratch: np.ndarray) -> None:
        self.__array_interface__, self.scratch = interface, scratch


def unwatched(array: np.ndarray) -> np.ndarray:
    """`array`, in a form that can be kept without making it live longer."""
    base: Any = array
    while isinstance(base, np.ndarray | memoryview | memory.Alias):
        base = base.obj if isinstance(base, memoryview) else base.base
    return np.asarray(memory.Alias(array, base.scratch)) if isinstance(base, _Placed) else array
