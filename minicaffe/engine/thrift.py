"""Training without keeping every blob's diff, which would take as much memory as the blobs themselves.

Each diff is freed once backward has used it. If someone does read one after the step, the pass is run again
on the side, from the same batch and masks, with the weights as they were: the present ones plus the update.
From then on the net keeps its diffs.
"""

from __future__ import annotations

import functools
import math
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
            for step in twin.backward_steps(len(nodes) - 1, 0):
                if not nodes_of(step)[0].layer.on_host:
                    twin.backward_step(step, once=True)
            self.diffs = [blob.diff_slot.get(ops) for blob in twin.blobs]
        return self.diffs


class Thrift:
    """A solver calls `before_forward` and `backward` for each batch, and then `after_update`."""

    def __init__(self, engine: Engine) -> None:
        graph, self._engine = engine.graph, engine
        hosted = [node for node in graph.nodes if node.layer.on_host]
        large = sum(math.prod(shape or ()) for shape in graph.shapes.values()) >= WORTHWHILE
        # A user's layer cannot be run twice, unless all that it does is bring data.
        self._possible = large and not any(node.bottoms or node.params for node in hosted)
        self._inner = {index for node in graph.nodes for index in node.bottom_ids} - {
            index
            for node in graph.nodes
            for place, index in enumerate(node.top_ids)
            if (node.index, place) not in graph.read
        }
        self._past: _PastStep | None = None
        self._guarded: list[Slot] = []

    def before_forward(self) -> None:
        if self._past is not None and self._past.diffs is not None:
            self._possible = False
        for slot in self._guarded:
            slot.before_change = None
        self._past, self._guarded = None, []
        self._before = list(self._engine.counts), list(self._engine.states)

    def backward(self) -> bool:
        """Run the whole backward pass, or give False if this net or its caller needs the usual one."""
        engine = self._engine
        if not self._possible or engine.ops.compiles:
            return False
        if any(blob.data_slot.is_watched for own in engine.params for blob in own):
            return False
        past = self._past = _PastStep(engine, *self._before)
        for index, blob in enumerate(engine.blobs):
            if index not in self._inner and not blob.diff_slot.is_blank:
                past.seeds[index] = blob.diff_slot.get(engine.ops)
        with engine.running():
            for step in engine.backward_steps(len(engine.graph.nodes) - 1, 0):
                engine.backward_step(step, once=True)
                node = nodes_of(step)[0]
                for index in self._inner.intersection(node.top_ids).difference(node.bottom_ids):
                    slot = engine.blobs[index].diff_slot
                    if not (slot.is_blank or slot.is_watched):
                        slot.defer(engine.ops, functools.partial(past.diff, index), slot.shape)
        return True

    def after_update(self) -> None:
        if self._past is None:
            return
        for node, own in zip(self._engine.graph.nodes, self._engine.params):
            for owner, blob in zip(node.owners, own):
                if not blob.diff_slot.is_blank:
                    self._past.updates[owner] = blob.diff_slot.get(self._engine.ops)
                blob.data_slot.before_change = self._past.rebuild
                self._guarded.append(blob.data_slot)
