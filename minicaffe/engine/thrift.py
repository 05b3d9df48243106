"""Training without keeping every blob's diff, which would take as much memory as the blobs themselves.

Each diff is freed once backward has used it. If someone does read one after the step, the pass is run again
on the side, from the same batch and masks, with the weights as they were: the present ones plus the update.
From then on the net keeps its diffs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from minicaffe.backends.ops import Array
from minicaffe.blob import Blob, Slot
from minicaffe.engine.engine import Engine
from minicaffe.engine.fusion import nodes_of

WORTHWHILE = 1 << 24  # values in all of a net's blobs


class _PastStep:
    """All that it takes to work out one pass's diffs again. It holds arrays, and no slot that holds it."""

    def __init__(self, engine: Engine, counts: list[int], states: list[Any]) -> None:
        self.graph, self.ops = engine.graph, engine.ops
        self.place = (engine.seed, list(engine.origins), counts, states)
        self.batches = {node.index: engine.tops_of(node) for node in self.graph.nodes if node.layer.on_host}
        self.weights = [
            [blob.data_slot.get(self.ops).reshape(blob.shape) for blob in own] for own in engine.params
        ]
        self.updates: dict[tuple[int, int], Array] = {}  # by owner
        self.seeds: dict[int, Array] = {}  # the outputs' diffs
        self.diffs: list[Array] | None = None

    def diff(self, index: int) -> Array:
        return self.rebuild()[index]

    def rebuild(self) -> list[Array]:
        if self.diffs is None:
            ops, nodes = self.ops, self.graph.nodes
            params = [[Blob.blank(w.shape, ops.dtype, direct=True) for w in own] for own in self.weights]
            for node, blobs, own in zip(nodes, params, self.weights):
                for owner, blob, w in zip(node.owners, blobs, own):
                    blob.data_slot.set(
                        ops, w + self.updates[owner].reshape(w.shape) if owner in self.updates else w
                    )
            twin = Engine(self.graph, params, ops.dtype)
            twin.ops = ops
            twin.resume(*self.place)
            for step in twin.forward_steps(0, len(nodes) - 1):
                node = nodes_of(step)[0]
                if node.index in self.batches:
                    twin.supply(node, self.batches[node.index])
                else:
                    twin.forward_step(step, once=True)
            for index, seed in self.seeds.items():
                twin.blobs[index].diff_slot.set(ops, seed)
            twin.backward_all(once=True)
            self.diffs = [blob.diff_slot.get(ops) for blob in twin.blobs]
        return self.diffs


class Thrift:
    """A solver calls `run` for each batch of a self-contained net, and then `after_update`."""

    def __init__(self, engine: Engine) -> None:
        graph, self._engine = engine.graph, engine
        self._possible = sum(math.prod(shape or ()) for shape in graph.shapes.values()) >= WORTHWHILE
        self._inner = frozenset(index for node in graph.nodes for index in node.bottom_ids) - engine.outputs
        self._freed = self._inner - {
            index for node in graph.nodes if node.layer.on_host for index in node.top_ids
        }
        self._past: _PastStep | None = None
        self._guarded: list[Slot] = []

    def forget(self) -> None:
        """The last step's diffs are about to be replaced."""
        if self._past is not None and self._past.diffs is not None:
            self._possible = False
        for slot in self._guarded:
            slot.before_change = None
        self._past, self._guarded = None, []

    def run(self) -> Array | float:
        """Run forward and backward, and give the loss."""
        engine = self._engine
        self.forget()
        if not self._possible or any(slot.is_watched for slot in self._slots_at_stake()):
            return engine.repeater(training=True).forward(engine)
        before = list(engine.counts), list(engine.states)

        def note_past() -> None:
            self._past = _PastStep(engine, *before)
            for index, blob in enumerate(engine.blobs):
                if index not in self._inner and not blob.diff_slot.is_blank:
                    self._past.seeds[index] = blob.diff_slot.copy()

        loss = engine.repeater(True, self._freed).forward(engine, note_past)
        for index in self._freed:
            blob = engine.blobs[index]
            if self._past and blob.diff_slot.is_blank:
                blob.diff_slot.defer(engine.ops, functools.partial(self._past.diff, index), blob.shape)
        return loss

    def _slots_at_stake(self) -> Iterator[Slot]:
        yield from (blob.data_slot for own in self._engine.params for blob in own)
        yield from (self._engine.blobs[index].diff_slot for index in self._freed)

    def after_update(self) -> None:
        if self._past is None:
            return
        for node, own in zip(self._engine.graph.nodes, self._engine.params):
            for owner, blob in zip(node.owners, own):
                if not blob.diff_slot.is_blank:
                    self._past.updates[owner] = blob.diff_slot.get(self._engine.ops)
                blob.data_slot.before_change = self._past.rebuild
                self._guarded.append(blob.data_slot)
