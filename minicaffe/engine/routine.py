"""Work on slots that is recorded once, and from then on played back into the same arrays.

Between the kernels of a small net, Python takes longer than they do. A recording runs the usual code on
stand-ins for the slots, which find out what it reads and writes. Playback gives the same bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, cast

import numpy as np

from minicaffe.backends.cpu.noted import Noted, NotedOps, noted, plain
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.recording import Tape, Unrecordable, paused
from minicaffe.backends.cpu.runtime.strided import clear, copy
from minicaffe.backends.ops import Array, Ops
from minicaffe.blob import Blob, Slot
from minicaffe.errors import CaffeError

# How a routine reads a slot:
COPIED = 0  # into an array of its own, whenever the slot has changed
PINNED = 1  # where it lies, which must stay the same
CONSTANT = 2  # once; any change outdates the routine

_version = operator.attrgetter("version")


class Outdated(Exception):
    """The slots no longer suit the recording. Nothing has been done."""


class _StandIn(Slot):
    def __init__(self, real: Slot, way: int, ops: Ops, real_ops: Ops) -> None:
        super().__init__(real.shape, real.dtype, fill=real.fill)
        self.real, self.way, self.found_blank = real, way, False
        self.entered: list[Array] = []  # the array that was read
        if not real.is_blank:
            self.defer(ops, functools.partial(_read, real, way, real_ops, self.entered), real.shape)
        self.version = self.first_version = real.version  # so that caches stay valid

    @property
    def is_written(self) -> bool:
        return self.version != self.first_version

    @property
    def is_blank(self) -> bool:
        blank = super().is_blank
        self.found_blank |= blank and not self.is_written
        return blank

    def add(self, ops: Any, gradient: Array) -> None:
        total = self.get(ops)
        if self.way == COPIED and not self.is_written and self.entered[0].flags.c_contiguous:
            ops.add_into(total, gradient)
            self.set(ops, total)
        else:
            super().add(ops, gradient)

    def publisher(self, ops: Ops) -> tuple[Array | None, Callable[[], None]]:
        """The array that this ended with, if any, and a function that leaves the real slot like this one."""
        real, make, value = self.real, self._make, plain(self._value)
        if make is not None:
            return None, functools.partial(real.defer, ops, lambda: plain(make()), self.shape)
        return value, real.clear if value is None else functools.partial(real.refresh, ops, value, self.shape)


def _read(real: Slot, way: int, ops: Ops, entered: list[Array]) -> Array:
    with paused():
        array = real.peek() if way == COPIED else real.get(ops, evaluated=False)
    if way == COPIED:
        values, array = array, memory.like(array, lasting=True)
        array[...] = values
    entered.append(array)
    return array if way == CONSTANT else noted(array)


class Routine:
    """`work` takes the routine, from which it gets its `ops` and its stand-ins."""

    def __init__(self, ops: Ops, work: Callable[[Routine], Any], follows: Routine | None = None) -> None:
        self._real_ops, self._follows = ops, follows
        self.ops: Ops = follows.ops if follows else cast(Ops, NotedOps(ops))
        self._plays = cast(NotedOps, self.ops).plays
        self.still_plays = 0  # since something PINNED last changed
        self._stand_ins: dict[Slot, _StandIn] = {}
        self._tape, self._carrying = Tape(), Tape()
        try:
            with self._tape.recording():
                self.result = plain(work(self))
        except BaseException:
            for each in self._stand_ins.values():
                if each.way == PINNED and each.entered:  # it may have been changed where it lies
                    each.real.set(ops, each.entered[0])
            raise
        stand_ins, self._stand_ins = list(self._stand_ins.values()), {}
        self._blanks = [(each.real, each.real.shape) for each in stand_ins if each.found_blank]
        self._entries = [(each.real, each.way, each.entered[0]) for each in stand_ins if each.entered]
        self._inputs = [slot for slot, _, _ in self._entries]
        outputs = {each.real: each.publisher(ops) for each in stand_ins if each.is_written}
        self._publishers = [publish for _, publish in outputs.values()]
        self._outputs: dict[Slot, Array] = {slot: value for slot, (value, _) in outputs.items()}
        self._carried: list[tuple[Slot, Array]] = []  # read and then written, as running statistics are
        self._doubted: list[int] = []  # the entries that must be looked at, even if nobody touches them
        for index, (slot, way, entry) in enumerate(self._entries):
            if (last := self._outputs.get(slot, entry)) is entry:
                continue
            if way == COPIED and isinstance(last, np.ndarray) and last.shape == entry.shape:
                self._carried.append((slot, entry))
            else:
                self._doubted.append(index)
        with self._carrying.recording():
            for slot, entry in self._carried:
                before = entry.copy()
                copy(entry, self._outputs[slot])
                entry[...] = before
        self._publish()

    def slot(self, real: Slot, way: int = COPIED) -> Slot:
        if real not in self._stand_ins:
            self._stand_ins[real] = _StandIn(real, way, self.ops, self._real_ops)
        return self._stand_ins[real]

    def blob(self, real: Blob, data: int = COPIED, diff: int = COPIED) -> Blob:
        return Blob(self.slot(real.data_slot, data), self.slot(real.diff_slot, diff), real._own_shape)

    @staticmethod
    def variable(array: np.ndarray) -> Array:
        """An input that the caller itself rewrites before each playback."""
        return Noted(array)

    def _publish(self) -> None:
        for publish in self._publishers:
            publish()
        self._stamps = [-1 if slot.is_lent else slot.version for slot in self._inputs]
        for index in self._doubted:
            self._stamps[index] = -1

    def _changed(self) -> list[tuple[Slot, int, Array]]:
        versions = list(map(_version, self._inputs))
        if versions == self._stamps:
            return []
        return [entry for entry, now, then in zip(self._entries, versions, self._stamps) if now != then]

    def is_intact(self, ignored: Collection[Slot]) -> bool:
        """Whether the slots that it read and wrote still hold what its latest run left there."""
        read = [entry for entry in self._changed() if entry[0] not in self._outputs]
        written = [(slot, COPIED, value) for slot, value in self._outputs.items() if not slot.holds(value)]
        return all(
            slot in ignored
            or (way == COPIED and np.array_equal(slot.peek(), array))
            or (way == PINNED and slot.peek() is array)
            for slot, way, array in read + written
        )

    def play(self) -> Any:
        changed = self._changed()
        self.still_plays += 1
        for slot, way, entry in changed:
            if way == PINNED and slot.get(self._real_ops, evaluated=False) is entry:
                self.still_plays = 0
            elif way != COPIED or slot.shape != entry.shape:
                raise Outdated
        for slot, shape in self._blanks:
            if not slot.is_blank or slot.shape != shape:
                raise Outdated
        if self._carried:
            threads.play(self._carrying)
        for slot, way, entry in changed:
            if way == COPIED:
                clear(entry) if slot.is_blank and not slot.fill else copy(entry, slot.take())
        if not self._follows:
            self._plays[0] += 1
        try:
            threads.play(self._tape)
        except BaseException:
            self._abandon()
            raise
        self._publish()
        return self.result

    def _abandon(self) -> None:
        """After half a playback, the outputs' arrays may hold anything. Those that it read are sound."""
        entries = {slot: entry for slot, _, entry in self._entries}
        for slot in self._outputs:
            slot.set(self._real_ops, entries[slot]) if slot in entries else slot.clear()


class Habit:
    """Decides when work is done as usual, when it is recorded, and when it is played back."""

    PAYS_OFF = 16  # playbacks

    def __init__(self) -> None:
        self.routine: Routine | None = None
        self._wait: float = 1  # usual runs before the next recording
        self._patience, self._plays = 1, 0

    def drop(self) -> None:
        """Forget the routine. If it has not paid off, wait longer before making another."""
        if self.routine:
            self._patience = 1 if self._plays >= self.PAYS_OFF else self._patience * 3 // 2 + 1
            self._wait = self._patience
        self.routine, self._plays, self._wait = None, 0, max(self._wait, 1)

    def run(self, record: Callable[[], Routine]) -> Routine | None:
        """The routine that has just done the work, or None if the caller must do it as usual."""
        try:
            if self.routine:
                self.routine.play()
                self._plays += 1
            elif self._wait <= 0:
                self.routine = record()
            else:
                self._wait -= 1
        except Unrecordable:
            self._wait = float("inf")
        except (Outdated, CaffeError):  # the usual run will raise the latter again, and name the layer
            self.drop()
            self._wait -= 1
        except BaseException:
            self.drop()
            raise
        return self.routine
