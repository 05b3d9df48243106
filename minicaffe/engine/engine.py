"""Forward and backward passes over a range of nodes."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from minicaffe import backends, seeds
from minicaffe.backends.ops import Array, Ops
from minicaffe.blob import Blob
from minicaffe.engine.fusion import MISSING, Chain, Normalized, Step, nodes_of
from minicaffe.engine.stepper import Record, Stepper, as_list
from minicaffe.errors import CaffeError
from minicaffe.graph import Graph, Node
from minicaffe.graph.node import Version
from minicaffe.layers.base import Run

if TYPE_CHECKING:
    from minicaffe.engine.compiled import Passes
    from minicaffe.engine.repeat import Repeater


class Engine(Stepper):
    """Picks the back end and the way to run each pass, and runs layers backward."""

    place = 0  # which of the chosen GPUs it runs on

    def __init__(self, graph: Graph, params: list[list[Blob]], dtype: np.dtype[Any]) -> None:
        super().__init__(graph, params, dtype)
        self._repeaters: dict[tuple[bool, frozenset[int]], Repeater] = {}
        self._repeating: Repeater | None = None

    def running(self) -> AbstractContextManager[None]:
        """The context of every pass."""
        if (ops := backends.current(self.dtype, self.place)) is not self.ops:
            self.break_routine()
            self.ops, self.states = ops, [state and list(map(ops.asarray, state)) for state in self.states]
        if self._seed_epoch != seeds.epoch():
            self.resume(seeds.next_seed(), list(self.counts), self.counts, self.states)
        return np.errstate(all="ignore")  # a solver reports NaN once, with its layer

    @functools.cached_property
    def compiled(self) -> Passes:
        from minicaffe.engine.compiled import Passes  # it imports JAX

        return Passes(self)

    def twin(self, ops: Ops) -> Engine:
        """An engine on `ops` that starts where this one is. It shares only the blobs with it."""
        twin = copy.copy(self)
        twin.ops, twin._caches, twin._repeaters, twin._repeating = ops, {}, {}, None
        twin.counts, twin.writers, twin.states = list(self.counts), list(self.writers), list(self.states)
        twin._records = [record and copy.copy(record) for record in self._records]
        return twin

    def resume(self, seed: int, origins: list[int], counts: list[int], states: list[Any]) -> None:
        self.break_routine()
        self.seed, self.origins, self.counts, self.states = seed, origins, counts, states
        self._seed_epoch = seeds.epoch()

    def repeater(self, training: bool = False, freed: frozenset[int] = frozenset()) -> Repeater:
        """What runs whole passes of one kind on the CPU."""
        if (repeater := self._repeaters.get((training, freed))) is None:
            from minicaffe.engine.repeat import Repeater  # it imports Numba

            repeater = self._repeaters[training, freed] = Repeater(self, training, freed)
        if repeater is not self._repeating:
            self.break_routine()
            self._repeating = repeater
        return repeater

    def break_routine(self) -> None:
        """Note that something is about to happen other than the usual pass."""
        if self._repeating:
            self._repeating.drop()
            self._repeating = None

    def forward(self, start: int, end: int, once: bool = False) -> Array | float:
        """Run nodes `start` to `end`, and give their loss. With `once`, keep nothing derived from weights."""
        with self.running():
            if self.ops.compiles:
                return self.compiled.forward(start, end, once)
            if not once and end - start + 1 == len(self.graph.nodes):
                return self.repeater().forward(self)
            self.break_routine()
            return self.forward_range(start, end, once)

    # Running a node again, when backward wants what was never kept or has gone stale

    def _is_hidden(self, node: Node, place: int) -> bool:
        blob = node.bottom_ids[place]
        return blob in self._overwritten and self.writers[blob] not in (None, node.sources[place][0])

    def _is_fresh(self, node: Node, record: Record) -> bool:
        for place, (slot, identity) in enumerate(zip(self._input_slots(node), record.inputs)):
            if identity and not (place < len(node.bottoms) and self._is_hidden(node, place)):
                slot.get(self.ops)
                if slot.identity != identity:
                    return False
        return record.run.ops is self.ops

    def replay(self, last: Node) -> dict[Version, Array]:
        """Run `last` as it ran before, after the nodes whose overwritten values it read. Give all tops."""
        wanted, pending = {last.index}, [last]
        while pending:
            node = pending.pop()
            for place, (source, _) in enumerate(node.sources):
                if self._is_hidden(node, place) and source not in wanted and not node.layer.on_host:
                    wanted.add(source)
                    pending.append(self.graph.nodes[source])
        values: dict[Version, Array] = {}
        for node in (self.graph.nodes[index] for index in sorted(wanted)):
            old = self._records[node.index]
            if node.layer.on_host:
                tops = old.tops if old else ()
            else:
                params, pairs = self._params(node), zip(node.sources, node.bottom_ids)
                bottoms = [
                    values[v] if v in values else self.blobs[b].data_slot.get(self.ops) for v, b in pairs
                ]
                self._accept(node, [x.shape for x in bottoms], params)
                record = self._records[node.index] = self._new_record(node, {})
                if old:
                    count = old.run.count - self.origins[node.index]
                    record.run.key = (
                        old.run.key if old.run.ops is self.ops else self.ops.key(self.seed, node.index, count)
                    )
                    record.run.count, record.run.state, record.state = old.run.count, old.state, old.state
                tops, record.saved = self._call_forward(node, record.run, bottoms + params)
            values.update(((node.index, place), top) for place, top in enumerate(tops))
        return values

    # Backward

    def backward_steps(self, start: int, end: int) -> Iterator[Step]:
        while start >= end:
            chain = self._chain_ends.get(start)
            if chain and chain.has_backward and chain.nodes[0].index >= end and self._can_fuse(chain):
                yield chain
                start -= len(chain.nodes)
                continue
            if self.graph.nodes[start].runs_backward:
                yield self.graph.nodes[start]
            start -= 1

    def _can_fuse(self, chain: Chain) -> bool:
        first = self._records[chain.nodes[0].index]
        for node in chain.nodes:
            record = self._records[node.index]
            if not (first and record and record.fused is not None and record.fused is first.fused):
                return False
            if not (
                node.runs_backward and (node.needs[0] or record is first) and self._is_fresh(node, record)
            ):
                return False
        last = chain.nodes[-1]
        slot = self.blobs[last.top_ids[0]].data_slot
        edited = record and self._shown_top(last) is not None and slot.identity != record.top
        return not (edited or any(last.loss_weights))

    def _shown_top(self, node: Node) -> Array | None:
        """The top of a layer that `saves_top`, as its blob has it now: a script may have masked units."""
        if not node.layer.saves_top or self.writers[node.top_ids[0]] != node.index:
            return None
        slot = self.blobs[node.top_ids[0]].data_slot
        return slot.get(self.ops) if slot.shape == node.top_shapes[0] else None

    def backward(self, start: int, end: int, once: bool = False) -> None:
        """Run nodes `start` down to `end`. With `once`, free what forward saved as soon as it is used."""
        with self.running():
            if self.ops.compiles:
                self.compiled.backward(start, end, once)
                return
            if once or start - end + 1 < len(self.graph.nodes):
                self.break_routine()
            elif self.repeater().backward(self):
                return
            for step in self.backward_steps(start, end):
                self.backward_step(step, once)

    def backward_all(self, once: bool, freed: Collection[int] = ()) -> None:
        """The whole pass of a self-contained net. The diffs of the `freed` blobs go once they are used."""
        for step in self.backward_steps(len(self.graph.nodes) - 1, 0):
            node = nodes_of(step)[0]
            if node.layer.on_host:
                continue
            self.backward_step(step, once)
            for index in node.top_ids if freed else ():
                if index in freed and index not in node.bottom_ids:
                    self.blobs[index].diff_slot.clear()

    def backward_step(self, step: Step, once: bool = False) -> None:
        nodes = nodes_of(step)
        try:
            if isinstance(step, Normalized):
                self._backward_chain(step, once)
            else:
                self._backward_node(nodes[0], once)
        except CaffeError as error:
            raise self.graph.blame(nodes[0], error) from error.__cause__
        for node in nodes:
            if once and not node.layer.on_host and (record := self._records[node.index]):
                record.saved, record.fused = MISSING, None

    def _backward_chain(self, chain: Normalized, once: bool) -> None:
        first, top = chain.nodes[0], self.blobs[chain.nodes[0].top_ids[0]]
        record = self._records[first.index]
        assert record
        dx, dparams, top_diff = chain.backward(record.run, record.fused, self._diff(top))
        if not (first.needs[0] and first.bottom_ids == first.top_ids):
            if once:
                top.diff_slot.defer(self.ops, top_diff, top.shape)
            else:  # it must outlast the arrays of this forward pass
                top.diff_slot.set(self.ops, top_diff())
        for node, diffs in zip(chain.nodes, dparams):
            self._give_diffs(node, [dx, *diffs], bottoms=node is first)

    def _backward_node(self, node: Node, once: bool) -> None:
        if not any(node.needs) and node.type != "Python":
            return
        record = self._records[node.index]
        if node.layer.on_host:
            record = record or Record(Run(backends.host(self.dtype), None, 0, {}), None, [], None)
        elif record and record.run.ops is self.ops and (top := self._shown_top(node)) is not None:
            record.saved = top
        elif not record or record.saved is MISSING or not self._is_fresh(node, record):
            self.replay(node)
            record = self._records[node.index]
        assert record
        dys = self._top_diffs(node)
        run = dataclasses.replace(record.run, needs=node.needs, cache=self._cache(node, [node], once))
        diffs = as_list(
            node.layer.backward(run, record.saved, *(map(np.asarray, dys) if node.layer.on_host else dys))
        )
        if node.layer.on_host:
            diffs = [None if diff is None else self.ops.asarray(diff) for diff in diffs]
        self._give_diffs(node, diffs)

    def _top_diffs(self, node: Node) -> list[Array]:
        dys: list[Array] = []
        for place, (index, weight) in enumerate(zip(node.top_ids, node.loss_weights)):
            slot = self.blobs[index].diff_slot
            if node.type == "Split" and slot.is_blank and not weight and (dys or place < len(node.tops) - 1):
                continue  # no need to add zeros
            shape, record = node.top_shapes[place], self._records[node.index]
            if record and record.tops:  # a host layer's tops may be smaller than declared
                shape = record.tops[place].shape
            elif index not in self._overwritten or shape is None:
                shape = self.blobs[index].data_slot.shape
            slot.resize(shape)
            dy = self.ops.zeros(shape) if (node.index, place) in self._severed else slot.get(self.ops)
            dys.append(dy + weight if weight and (node.index, place) in self.graph.read else dy)
        return dys

    def _give_diffs(self, node: Node, diffs: list[Array | None], bottoms: bool = True) -> None:
        ops, count = self.ops, len(node.bottoms)
        for place, needed in enumerate(node.needs):
            diff = diffs[place] if place < len(diffs) else None
            if not needed or (place < count and not bottoms):
                continue
            if place < count:
                slot = self.blobs[node.bottom_ids[place]].diff_slot
                slot.clear() if diff is None else slot.set(ops, diff)
            elif diff is not None:
                blob = self.params[node.index][place - count]
                slot, shape = blob.diff_slot, blob.data_slot.shape
                slot.resize(shape)
                if blob.shape != shape:
                    diff = ops.reshape(ops.evaluate(diff), shape)
                slot.set(ops, diff, shape) if slot.is_blank else slot.add(ops, diff)

    def finish(self, node: Node) -> None:
        """Do whatever work the back end has put off for `node`, so that it can be timed."""
        for blob in self.params[node.index]:
            if not blob.diff_slot.is_blank:
                blob.diff_slot.get(self.ops)
        self.ops.wait()

    def drop_diffs(self) -> None:
        """Free the diffs that the next backward pass will replace, unless someone is watching them."""
        for node in self.graph.nodes:
            for index, needed in zip(node.bottom_ids, node.needs):
                slot = self.blobs[index].diff_slot
                if needed and index not in self.outputs and not slot.is_watched:
                    slot.clear()
