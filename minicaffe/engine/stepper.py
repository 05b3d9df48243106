"""A net's arrays, and its forward steps one at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minicaffe import backends, seeds
from minicaffe.backends.ops import Array, Cache, Ops
from minicaffe.blob import Blob, Slot
from minicaffe.engine.fusion import MISSING, Chain, Step, find_chains, nodes_of
from minicaffe.errors import CaffeError, shape_text
from minicaffe.graph import Graph, Node
from minicaffe.layers.base import Run
from minicaffe.layers.eltwise import Eltwise
from minicaffe.layers.python import Python


@dataclasses.dataclass(slots=True)
class Record:
    """What is left of a node's latest forward call."""

    run: Run
    state: Any  # as it was before the call
    inputs: list[int]  # the identity of each
    saved: Any = MISSING
    fused: Any = None  # what its chain saved
    top: int = 0  # the identity of its last top
    tops: Sequence[Array] = ()  # only of nodes that cannot run again, and that are overwritten in place


def _edits(ends: Sequence[tuple[Blob, bool]]) -> list[np.ndarray | None]:
    """What a script may have written. A blob that is overwritten in place counts only if it differs."""
    found = []
    for blob, is_overwritten in ends:
        slot = blob.data_slot
        is_edited = slot.is_lent and not (is_overwritten and slot._value is not None and slot._is_unchanged())
        found.append(slot.peek() if is_edited else None)
    return found


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


class Stepper:
    """Holds a net's blobs, runs its layers forward on `ops`, and keeps a record of each for backward."""

    ops: Ops = None  # type: ignore[assignment]  # of the latest pass

    def __init__(self, graph: Graph, params: list[list[Blob]], dtype: np.dtype[Any]) -> None:
        self.graph, self.params, self.dtype = graph, params, dtype
        nodes = graph.nodes
        writes = Counter(blob for node in nodes for blob in node.top_ids)
        # Values whose reader passes nothing back, in blobs whose diff an in-place layer uses as well.
        self._severed = {
            source
            for node in graph.nodes
            for source, blob, needed in zip(node.sources, node.bottom_ids, node.needs)
            if writes[blob] > 1 and not needed
        }
        self._overwritten = {blob for blob, count in writes.items() if count > 1}
        for node in nodes:  # the tops of a Split that works in place cannot show its bottom
            if node.type == "Split" and node.bottom_ids[0] in node.top_ids:
                self._overwritten.update(node.top_ids)
        self.outputs = {  # blobs whose last value nobody reads, so that their diffs come from outside
            blob
            for node in nodes
            for place, blob in enumerate(node.top_ids)
            if (node.index, place) not in graph.read
        }
        # Other layers only bring data, so that the pure ones can be run again or played back as one.
        self.is_self_contained = all(
            node.layer.is_pure
            or (
                node.layer.on_host
                and not (node.bottoms or node.params or (node.type == "Python" and node.runs_backward))
            )
            for node in nodes
        )
        self.blobs = self._make_blobs()
        for node in nodes:
            if isinstance(node.layer, Python):
                ends = [(self.blobs[i], i in self._overwritten) for i in (*node.bottom_ids, *node.top_ids)]
                node.layer.edits = functools.partial(_edits, ends)
        self.counts = [0] * len(nodes)  # of forward calls
        self.states: list[Any] = [None] * len(nodes)
        self.seed, self.origins = graph.seed, [0] * len(nodes)  # masks are numbered from the origin
        self._seed_epoch = seeds.epoch()
        self._records: list[Record | None] = [None] * len(nodes)
        self.writers: list[int | None] = [None] * len(self.blobs)
        self._caches: dict[Step, tuple[list[int], Cache]] = {}
        self._accepted: list[Any] = [None] * len(nodes)
        self._chains = {chain.nodes[0].index: chain for chain in find_chains(graph)}
        self._chain_ends = {chain.nodes[-1].index: chain for chain in self._chains.values()}

    def _make_blobs(self) -> list[Blob]:
        blobs: dict[int, Blob] = {}
        for node in self.graph.nodes:
            for place, (index, shape) in enumerate(zip(node.top_ids, node.top_shapes)):
                blob = blobs.setdefault(index, Blob.blank(shape, self.dtype))
                if node.type == "Split" and index not in self._overwritten:
                    blob.data_slot = blobs[node.bottom_ids[0]].data_slot
                if node.layer.top_fills and not isinstance(node.layer, Python):
                    blob.data_slot.fill = node.layer.top_fills[place]
                elif node.layer.top_fills and np.ndim(values := node.layer.top_fills[place]):
                    blob.data_slot.write(values)
                if (node.index, place) not in self.graph.read:
                    blob.diff_slot.fill = node.loss_weights[place]
        return list(blobs.values())

    def forward_steps(self, start: int, end: int) -> Iterator[Step]:
        while start <= end:
            chain = self._chains.get(start)
            if chain and chain.nodes[-1].index <= end:
                yield chain
                start += len(chain.nodes)
            else:
                yield self.graph.nodes[start]
                start += 1

    def forward_range(self, start: int, end: int, once: bool = False) -> Array | float:
        return sum((self.forward_step(step, once) for step in self.forward_steps(start, end)), 0.0)

    def forward_step(self, step: Step, once: bool = False) -> Array | float:
        nodes = nodes_of(step)
        node = first = nodes[0]
        bottoms = [self.blobs[blob].data_slot.get(self.ops) for blob in first.bottom_ids]
        params = [self._params(node) for node in nodes]
        cache = self._cache(step, nodes, once)
        try:
            shapes, records = [x.shape for x in bottoms], []
            for node, blobs in zip(nodes, params):
                self._accept(node, shapes, blobs)
                shapes = node.top_shapes
                records.append(self._new_record(node, cache))
            node = first
            if isinstance(step, Chain):
                top, saved = step.forward([record.run for record in records], bottoms, params)
                tops = [top]
            else:
                tops, *saved = self._call_forward(step, records[0].run, bottoms + params[0])
        except CaffeError as error:
            raise self.graph.blame(node, error) from error.__cause__
        for node, record, own in zip(nodes, records, saved):
            record.saved, record.fused = own, saved[-1] if len(saved) > len(nodes) else None
            record.run.cache = {}
            self._commit(node, record)
        return self._store(nodes[-1], records[-1], tops)

    def release_summands(self, step: Step) -> None:
        """Backward has no use for what a sum read. Where BatchNorm made that, it is made again on demand."""
        node = nodes_of(step)[0]
        if not (isinstance(node.layer, Eltwise) and node.layer.is_sum and (own := self._records[node.index])):
            return
        for place, ((source, _), index) in enumerate(zip(node.sources, node.bottom_ids)):
            chain, record = self._chain_ends.get(source), self._records[source]
            if record and record.fused and chain and chain.slope is None and self.writers[index] == source:
                (x, normalization, _), slot = record.fused, self.blobs[index].data_slot
                slot.defer(self.ops, functools.partial(normalization.forward, self.ops, x), slot.shape)
                own.inputs[place] = 0

    def _params(self, node: Node) -> list[Array]:
        ops = self.ops
        return [ops.reshape(blob.data_slot.get(ops), blob.shape) for blob in self.params[node.index]]

    def _cache(self, step: Step, nodes: Sequence[Node], once: bool) -> Cache:
        versions = [blob.data_slot.version for node in nodes for blob in self.params[node.index]]
        if not versions or (once and any(any(node.lr_mults) for node in nodes)):
            self._caches.pop(step, None)
            return {}
        if step not in self._caches or self._caches[step][0] != versions:
            self._caches[step] = versions, {}
        return self._caches[step][1]

    def _accept(self, node: Node, shapes: list[Any], params: list[Array]) -> None:
        """Check shapes that are new to the node. Kernels rely on it to stay within their arrays."""
        if node.layer.script is not None:
            node.bottom_shapes = shapes
            return
        given = (shapes, [param.shape for param in params])
        if given == self._accepted[node.index] and shapes == node.bottom_shapes:
            return
        if shapes != node.bottom_shapes:
            node.accept(shapes)
        check_param_shapes(node, given[1])
        self._accepted[node.index] = given

    def _new_record(self, node: Node, cache: Cache) -> Record:
        index = node.index
        key = self.ops.key(self.seed, index, self.counts[index] - self.origins[index])
        run = Run(self.ops, key, self.counts[index], cache, self.states[index])
        return Record(run, run.state, [slot.identity for slot in self._input_slots(node)])

    def _input_slots(self, node: Node) -> list[Slot]:
        return [
            blob.data_slot for blob in [*(self.blobs[i] for i in node.bottom_ids), *self.params[node.index]]
        ]

    def _call_forward(self, node: Node, run: Run, inputs: list[Array]) -> tuple[list[Array], Any]:
        if not node.layer.on_host:
            tops, saved = node.layer.forward(run, *inputs)
            return as_list(tops), saved
        run.ops = backends.host(self.dtype)
        tops, saved = node.layer.forward(run, *map(np.asarray, inputs))
        return [None if top is None else self.ops.asarray(top) for top in as_list(tops)], saved

    def _commit(self, node: Node, record: Record) -> None:
        index = node.index
        self._records[index], self.states[index] = record, record.run.state
        self.counts[index] += 1
        for place, value in record.run.updates.items():
            slot = self.params[index][place].data_slot
            slot.set(self.ops, value)
            record.inputs[len(node.bottoms) + place] = 0  # backward does not read what forward updates

    def _store(self, node: Node, record: Record, tops: list[Array]) -> Array | float:
        loss: Array | float = 0.0
        for place, (index, top, weight) in enumerate(zip(node.top_ids, tops, node.loss_weights)):
            blob = self.blobs[index]
            self.writers[index] = node.index
            if top is not None and not (node.type == "Split" and index not in self._overwritten):
                blob.data_slot.set(self.ops, top)
            record.top = blob.data_slot.identity
            if weight:
                loss = loss + (blob.data_slot.get(self.ops) * self._loss_weight(node, place)).sum()
        if node.layer.on_host and not self._overwritten.isdisjoint(node.top_ids):
            record.tops = [self.blobs[index].data_slot.get(self.ops) for index in node.top_ids]
            if node.layer.keeps_tops and not self.ops.compiles:  # a routine may write over its own array
                record.tops = list(map(np.array, record.tops))
            node.top_shapes = [top.shape for top in record.tops]  # values may have decided them
        return loss

    def tops_of(self, node: Node) -> list[Array]:
        """What a host layer gave in the latest pass."""
        record = self._records[node.index]
        return list(record and record.tops or [self.blobs[i].data_slot.get(self.ops) for i in node.top_ids])

    def supply(self, node: Node, tops: list[Array]) -> None:
        """Go on as if a host layer had just given `tops`."""
        record = self._records[node.index] = self._new_record(node, {})
        self._store(node, record, tops)

    def _loss_weight(self, node: Node, place: int) -> Array | float:
        """An output's diff is its weight, and a caller may change it there."""
        blob = self.blobs[node.top_ids[place]]
        if (node.index, place) in self.graph.read or blob.diff_slot.is_blank:
            return node.loss_weights[place]
        return self._diff(blob)

    def _diff(self, blob: Blob) -> Array:
        blob.diff_slot.resize(blob.data_slot.shape)
        return blob.diff_slot.get(self.ops)


def check_param_shapes(node: Node, held: list[Any]) -> None:
    for place, (param, shape) in enumerate(zip(node.params, held)):
        if param.shape != shape:
            bottoms = " and ".join(map(shape_text, node.bottom_shapes))
            wanted = shape_text(param.shape)
            message = f"blob {place} is {shape_text(shape)}, but a bottom of {bottoms} needs {wanted}"
            raise CaffeError(message, help="give the net an input of the size that it was built for")
