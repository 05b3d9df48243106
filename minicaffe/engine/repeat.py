"""Whole passes on the CPU, as routines. Layers that are not pure run as usual, between them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minicaffe.backends.cpu.noted import plain
from minicaffe.backends.cpu.runtime.recording import Unrecordable
from minicaffe.backends.ops import Array
from minicaffe.blob import Blob, Slot
from minicaffe.engine.fusion import Step, nodes_of
from minicaffe.engine.routine import CONSTANT, COPIED, PINNED, Habit, Outdated, Routine
from minicaffe.engine.stepper import Record
from minicaffe.errors import CaffeError
from minicaffe.graph import Node

if TYPE_CHECKING:
    from minicaffe.engine.engine import Engine

SETTLED = 3  # passes in a row after which weights are expected to go on changing, or standing still


class _OnDemand(dict[int, Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __missing__(self, index: int) -> Any:
        return self.setdefault(index, self.make(index))


def _runs_alone(step: Step) -> bool:
    return not nodes_of(step)[0].layer.is_pure


def _steady_caches(engine: Engine, moving: Collection[Slot]) -> dict[Step, Any]:
    """Copies of what was derived from weights that a routine takes for constants."""
    return {
        step: (versions, dict(cache))
        for step, (versions, cache) in engine._caches.items()
        if not any(blob.data_slot in moving for node in nodes_of(step) for blob in engine.params[node.index])
    }


class _Stretch:
    """Consecutive steps, all of pure layers. In `training`, their backward pass goes with them."""

    def __init__(self, engine: Engine, steps: Sequence[Step], training: bool, freed: Collection[int]) -> None:
        self.steps, self.training, self.freed = steps, training, freed
        self.nodes = [node for step in steps for node in nodes_of(step)]
        self.indices = [node.index for node in self.nodes]
        self._loss_diffs = {
            engine.blobs[index].diff_slot
            for node in self.nodes
            if any(node.loss_weights)
            for index in node.top_ids
        }
        # The last node to write each blob that has several writers.
        self._writers = {
            index: node.index for node in self.nodes for index in node.top_ids if index in engine._overwritten
        }
        self.habit = Habit()
        self._moving: Collection[Slot] = ()
        self._changes = 0  # passes in a row that found new weights
        self.twin: Engine | None = None  # what the routine was recorded on, if backward may want it
        self.back: Routine | None = None
        self._backs = 0  # how many were recorded
        self.states: dict[int, tuple[list[Array], list[Array]]] = {}  # of recurrent layers: before, after

    def work(self, engine: Engine) -> Array | float:
        if self.training:
            engine.drop_diffs()
        loss: Array | float = 0.0
        for step in self.steps:
            loss = loss + engine.forward_step(step, self.training)
            if self.training:
                engine.release_summands(step)
        if self.training:
            engine.backward_all(True, self.freed)
        return loss

    def run(self, engine: Engine) -> Array | float:
        if self._changes and self.habit.routine and self.habit.routine.still_plays >= SETTLED:
            self.drop()
        for index, (before, _) in self.states.items():
            for array, values in zip(before, engine.states[index]):
                array[...] = values
        if not (routine := self.habit.run(functools.partial(self._record, engine))):
            self._forget()
            return self.work(engine)
        counts = engine.counts
        for index in self.indices:
            counts[index] += 1
        for index, writer in self._writers.items():
            engine.writers[index] = writer
        for index, (_, after) in self.states.items():
            engine.states[index] = [array.copy() for array in after]
        return routine.result

    def drop(self) -> None:
        self.habit.drop()
        self._forget()

    def _forget(self) -> None:
        self.twin, self.back, self._backs, self.states = None, None, 0, {}

    def backward(self, engine: Engine) -> bool:
        """Follow the routine with its backward pass, unless a caller has changed what that depends on."""
        routine, forward_twin = self.habit.routine, self.twin
        if not (routine and forward_twin and routine.is_intact(self._loss_diffs)):
            return False

        def work(back: Routine) -> None:
            twin = forward_twin.twin(back.ops)
            twin._caches = _steady_caches(engine, self._moving)
            for index in self.indices:
                node = engine.graph.nodes[index]
                pairs = [(twin.blobs[i], engine.blobs[i]) for i in node.bottom_ids + node.top_ids]
                for blob, real in [*pairs, *zip(twin.params[index], engine.params[index])]:
                    blob.diff_slot = back.slot(real.diff_slot)
            twin.backward_all(False)

        # The first pass may find the parameters' diffs blank, and the rest add to them: hence two tries.
        with contextlib.suppress(Unrecordable, CaffeError):
            with contextlib.suppress(Outdated):
                if self.back:
                    self.back.play()
                    return True
            if self._backs < 2:
                self.back, self._backs = Routine(engine.ops, work, follows=routine), self._backs + 1
                return True
        return False

    def _ways(self, engine: Engine) -> dict[Slot, int]:
        """How to read each parameter that cannot be taken for a constant."""
        updated = {
            engine.params[index][place].data_slot: COPIED
            for index in self.indices
            if (record := engine._records[index])
            for place in record.run.updates
        }
        moving, news = {}, False
        for step in self.steps:
            slots = [blob.data_slot for node in nodes_of(step) for blob in engine.params[node.index]]
            versions = [-1 if slot.is_lent else slot.version for slot in slots]
            always = self.training or not updated.keys().isdisjoint(slots)
            if always or engine._caches.get(step, [[]])[0] != versions:
                moving.update(dict.fromkeys(slots, PINNED))
                news |= not always
        # Such weights are packed in every playback, which one change alone does not justify.
        self._changes = self._changes + 1 if news else 0
        if 0 < self._changes < SETTLED:
            raise Outdated
        return moving | updated

    def _record(self, engine: Engine) -> Routine:
        ways = self._moving = self._ways(engine)
        states = {i: [np.array(x) for x in engine.states[i]] for i in self.indices if engine.states[i]}
        self._make_room(engine)
        twin: Any = engine.twin(engine.ops)

        def work(routine: Routine) -> Array | float:
            def param(real: Blob) -> Blob:
                return routine.blob(real, ways.get(real.data_slot, CONSTANT))

            twin.ops = routine.ops
            twin.blobs = _OnDemand(lambda index: routine.blob(engine.blobs[index]))
            twin.params = _OnDemand(lambda index: list(map(param, engine.params[index])))
            twin._caches = _steady_caches(engine, ways)
            for index, arrays in states.items():
                twin.states[index] = list(map(routine.variable, arrays))
            for node, record in zip(engine.graph.nodes, twin._records) if engine.is_self_contained else ():
                if record and record.tops:  # a batch that layers will overwrite, and backward may want
                    record.tops = [twin.blobs[index].data_slot.get(twin.ops) for index in node.top_ids]
            loss = self.work(twin)
            if any(x.shape != y.shape for i in states for x, y in zip(states[i], twin.states[i])):
                raise Outdated
            twin.blobs, twin.params = dict(twin.blobs), dict(twin.params)
            return loss

        routine = Routine(engine.ops, work)
        self.twin = twin if engine.is_self_contained and not self.training else None
        self.states = {index: (arrays, plain(twin.states[index])) for index, arrays in states.items()}
        for index in self.indices:  # enough to run the node again, should anything want what it saved
            run = dataclasses.replace(twin._records[index].run, ops=engine.ops, state=None)
            engine._records[index] = Record(run, states.get(index), [])
        return routine

    def _make_room(self, engine: Engine) -> None:
        """Let go of the last pass's arrays, so that the routine can have their memory."""
        read: set[Any] = set()
        written: set[Any] = set()
        for node in self.nodes:
            read.update({engine.blobs[index].data_slot for index in node.bottom_ids} - written)
            written.update(engine.blobs[index].data_slot for index in node.top_ids)
            if record := engine._records[node.index]:
                engine._records[node.index] = Record(record.run, record.state, [])
        for slot in written - read:
            if not slot.is_watched:
                slot.clear()
        if self.training:
            engine.drop_diffs()


class Repeater:
    """One kind of pass over and over: forward, with or without backward, or else `training` steps."""

    def __init__(self, engine: Engine, training: bool, freed: Collection[int]) -> None:
        steps = list(engine.forward_steps(0, len(engine.graph.nodes) - 1))
        if engine.is_self_contained:
            steps.sort(key=lambda step: not _runs_alone(step))
        self._parts: list[Node | _Stretch] = []
        for alone, group in itertools.groupby(steps, _runs_alone):
            run = list(group)
            self._parts += (
                [nodes_of(step)[0] for step in run] if alone else [_Stretch(engine, run, training, freed)]
            )
        self._stretches = [part for part in self._parts if isinstance(part, _Stretch)]
        # After its first pass an Input layer has nothing to do, unless its blobs are overwritten or weighed.
        self._later_parts = [
            part
            for part in self._parts
            if isinstance(part, _Stretch)
            or part.type != "Input"
            or any(part.loss_weights)
            or not engine._overwritten.isdisjoint(part.top_ids)
        ]

    def forward(self, engine: Engine, before_stretch: Callable[[], None] | None = None) -> Array | float:
        loss: Array | float = 0.0
        for part in self._parts:
            if isinstance(part, _Stretch):
                if before_stretch:
                    before_stretch()
                loss = loss + part.run(engine)
            else:
                loss = loss + engine.forward_step(part)
        self._parts = self._later_parts
        return loss

    def backward(self, engine: Engine) -> bool:
        """Run the whole backward pass after a forward one, or give False if it must be done as usual."""
        if engine.is_self_contained and self._stretches and self._stretches[0].backward(engine):
            return True
        for stretch in self._stretches:
            if stretch.habit.routine or not engine.is_self_contained:
                stretch.drop()
        return False

    def drop(self) -> None:
        for stretch in self._stretches:
            stretch.drop()
