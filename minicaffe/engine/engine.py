"""Forward and backward passes over a range of layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe import backends, seeds
from minicaffe.backends.devices import choice
from minicaffe.backends.ops import Array, Ops
from minicaffe.blob import Blob
from minicaffe.engine.eager import EagerLayer, eager_layer
from minicaffe.engine.locks import NetLock
from minicaffe.engine.purity import is_traceable
from minicaffe.engine.segment import Segment
from minicaffe.engine.state import CallCounts, NetState
from minicaffe.executors import executor_for
from minicaffe.executors.base import Executor
from minicaffe.graph import Graph, Node, wiring
from minicaffe.program.lower import Needs

Part = Segment | EagerLayer


class Position(NamedTuple):
    """Where a net is in its data and its random numbers."""

    seed: int
    origins: Sequence[int]  # the counts from which random numbers are numbered
    counts: Sequence[int]  # of each layer's forward calls
    carried: dict[int, list[Array]]  # the states of recurrent layers


@dataclasses.dataclass
class Schedule:
    """The parts that each range of layers is cut into, and the segments among them."""

    tick: Callable[..., None] | None = None  # to be called after each layer
    segments: dict[tuple[int, int], Segment] = dataclasses.field(default_factory=dict)
    parts: dict[Any, list[Part]] = dataclasses.field(default_factory=dict)


class Engine:
    """Cuts a range into segments, which run as programs, and the layers between them, which run eagerly."""

    device = 0  # which of the chosen GPUs it runs on

    def __init__(self, graph: Graph, params: Sequence[Sequence[Blob]], dtype: np.dtype[Any]) -> None:
        self.graph, self.state, self.lock = graph, NetState(graph, params, dtype), NetLock()
        self.needs = _hashable(node.needs for node in graph.nodes)
        self.eager = {n.index: eager_layer(self.state, n) for n in graph.nodes if not is_traceable(n, dtype)}
        # Eager layers only bring data, so that both passes can be one program.
        self.is_one_program = len(self.eager) < len(graph.nodes) and not any(
            node.bottoms or node.params or _runs_backward(node, self.needs)
            for node in (layer.node for layer in self.eager.values())
        )
        self.schedule = Schedule()
        self._executors: dict[Any, Executor] = {}
        self._wider_needs: dict[frozenset[int], Needs] = {}
        self._seed_epoch = seeds.epoch()

    @functools.cached_property
    def _host_ops(self) -> Ops:
        return backends.host(self.state.dtype)

    def executor(self) -> Executor:
        """For the back end and the settings that are chosen now."""
        ops = backends.current(self.state.dtype, self.device) if choice.gpu else self._host_ops
        key = ops, choice.is_plain, choice.precision, choice.winograd
        if (executor := self._executors.get(key)) is None:
            executor = self._executors[key] = executor_for(*key[:3])
        if self._seed_epoch != seeds.epoch():
            self.position = self.position._replace(seed=seeds.next_seed(), origins=self.state.counts.all())
        return executor

    @property
    def position(self) -> Position:
        state = self.state
        return Position(state.seed, state.origins, state.counts.all(), state.carried)

    @position.setter
    def position(self, position: Position) -> None:
        state = self.state
        state.origins, state.counts = list(map(int, position.origins)), CallCounts(position.counts)
        state.seed, state.carried, self._seed_epoch = position.seed, position.carried, seeds.epoch()

    # Cutting ranges

    def _segment(self, nodes: Sequence[Node]) -> list[Part]:
        if all(node.layer.keeps_tops and not any(node.loss_weights) for node in nodes):
            return []  # Input layers have nothing to do
        key, segments = (nodes[0].index, nodes[-1].index), self.schedule.segments
        if key not in segments:
            segments[key] = Segment(self.state, nodes, self.schedule.tick)
        return [segments[key]]

    def _cut(self, first: int, last: int, cuts: Callable[[Node], bool]) -> list[Part]:
        parts: list[Part] = []
        run: list[Node] = []
        for node in self.graph.nodes[first : last + 1]:
            if node.index not in self.eager:
                run.append(node)
            elif cuts(node):
                parts, run = [*parts, *self._segment(run), self.eager[node.index]], []
        return parts + self._segment(run)

    def forward_parts(self, first: int, last: int) -> list[Part]:
        if (parts := self.schedule.parts.get((first, last))) is None:
            # Layers that only bring data run first, if that keeps the order among eager layers.
            sources: list[Part] = []
            for layer in (self.eager[index] for index in range(first, last + 1) if index in self.eager):
                if layer.node.bottoms:
                    break
                sources.append(layer)
            rest = self._cut(first, last, lambda node: self.eager[node.index] not in sources)
            parts = self.schedule.parts[first, last] = sources + rest
        return parts

    def _backward_parts(self, first: int, last: int, needs: Needs) -> list[Part]:
        if (parts := self.schedule.parts.get(key := (first, last, needs))) is None:
            parts = self.schedule.parts[key] = [
                part
                for part in self._cut(first, last, lambda node: _runs_backward(node, needs))[::-1]
                if isinstance(part, EagerLayer) or any(any(needs[node.index]) for node in part.nodes)
            ]
        return parts

    # Passes

    def forward(self, first: int, last: int, training: bool = False, needs: Needs | None = None) -> float:
        """Run those layers, and give their loss. In `training`, an update will follow.

        Given `needs`, a net that `is_one_program` runs backward too.
        """
        executor, tick, loss = self.executor(), self.schedule.tick, 0.0
        for part in self.forward_parts(first, last):
            if isinstance(part, Segment):
                loss += part.forward(executor, training, needs)
            else:
                loss += float(part.forward(executor.ops))
                if tick:
                    tick((part.node.index, "", False))
        return loss

    def backward(self, start: int, end: int, training: bool = False, wanted: Collection[int] = ()) -> None:
        """Run layers `start` down to `end`. The `wanted` blobs get a diff in any case."""
        executor, needs = self.executor(), self._needs_for(frozenset(wanted)) if wanted else self.needs
        for part in self._backward_parts(end, start, needs):
            if isinstance(part, Segment):
                self._backward_segment(part, executor, needs, training)
            else:
                part.backward(executor.ops, needs)
                if self.schedule.tick:
                    self.schedule.tick((part.node.index, "", True))

    def _backward_segment(self, segment: Segment, executor: Executor, needs: Needs, training: bool) -> None:
        """On the back end that each layer's forward call ran on, where its masks and saved values are."""
        if len(self._executors) == 1:
            segment.backward(executor, needs, training)
            return
        theirs = {record.plan.executor.ops: record.plan.executor for record in segment.records()}
        if len(theirs) > 1:
            for node in reversed(segment.nodes):
                for part in self._backward_parts(node.index, node.index, needs):
                    assert isinstance(part, Segment)
                    self._backward_segment(part, executor, needs, training)
        else:
            segment.backward(
                executor if executor.ops in theirs else next(iter(theirs.values()), executor), needs, training
            )

    def _needs_for(self, wanted: frozenset[int]) -> Needs:
        if wanted not in self._wider_needs:
            wider = _hashable(wiring.needs_for(self.graph.nodes, wanted))
            self._wider_needs[wanted] = self.needs if wider == self.needs else wider
        return self._wider_needs[wanted]

    def tops_of(self, node: Node) -> list[np.ndarray]:
        """As the node last gave them, though later layers may have worked on their blobs in place."""
        state = self.state
        record = state.latest[node.index]
        if record and node.index in record.plan.trace.calls:
            values = [top.value for top in record.plan.trace.calls[node.index].tops]
            return list(map(np.asarray, record.execution.fetch_all(values, keeps=False)))
        tops = []
        for part, blob in enumerate(node.top_ids):
            reader, bottom = state.roles.readers.get((node.index, part), (node.index, 0))
            if (
                blob in state.roles.in_place
                and (record := state.latest[reader])
                and reader in record.plan.trace.calls
            ):
                tops.append(
                    np.asarray(record.execution.fetch(record.plan.trace.calls[reader].bottoms[bottom].value))
                )
            else:
                tops.append(state.blobs[blob].peek())
        return tops


class _Needs(tuple[tuple[bool, ...], ...]):
    """Part of a key in every backward pass, so it is hashed by its identity."""

    __hash__ = object.__hash__


def _hashable(needs: Any) -> Needs:
    return _Needs(map(tuple, needs))


def _runs_backward(node: Node, needs: Needs) -> bool:
    """A Python layer may want the call for its own purposes."""
    return any(needs[node.index]) or (node.runs_backward and node.layer.script is not None)
