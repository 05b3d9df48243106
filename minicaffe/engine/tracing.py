"""Running the engine on JAX's tracers, which turns a range of layers into one program."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from minicaffe.backends.jax.ops import JaxOps, TracingOps, wide
from minicaffe.backends.ops import Array, Shape
from minicaffe.blob import Blob, Slot
from minicaffe.engine.engine import Engine
from minicaffe.engine.fusion import Step, nodes_of
from minicaffe.errors import CaffeError
from minicaffe.graph import Node
from minicaffe.layers.base import Run

DATA, DIFF = range(2)
BLOBS = -1
# A slot: its side, then a node and the place of its parameter, or else BLOBS and the index of a blob.
Address = tuple[int, int, int]
Arrays = dict[Address, Array]


def slot_at(engine: Engine, address: Address) -> Slot:
    side, node, place = address
    blob = engine.blobs[place] if node == BLOBS else engine.params[node][place]
    return blob.diff_slot if side == DIFF else blob.data_slot


class Inputs(NamedTuple):
    weights: Arrays
    arrays: Arrays  # the bottoms that come from outside, and the diffs that are not blank
    states: dict[int, list[Array]]
    keys: Array


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Facts:
    """What tracing found out. It is a constant of the program, which gives it back from every call."""

    shapes: list[tuple[Any, Any, Any]]  # each node's bottoms, tops and parameters
    written: dict[Address, Shape | None]  # None where the slot was cleared
    checks: list[tuple[Node, Callable[[float], Exception]]]


class Outcome(NamedTuple):
    loss: Array
    verdicts: Array  # a row for each of the checks
    arrays: Arrays
    states: dict[int, list[Array]]
    facts: Facts


class Plan:
    """The slots that a program reads and writes. It runs `forward`, less any host layers, then `backward`.

    Unless it is a solver's `whole` step, a program that runs backward only repeats that forward pass.
    """

    def __init__(
        self, engine: Engine, forward: range, backward: range = range(0), whole: bool = False
    ) -> None:
        graph = engine.graph
        self.forward, self.backward, self.whole = forward, backward, whole
        self.is_forward = whole or not backward
        self.nodes = [graph.nodes[index] for index in forward if not graph.nodes[index].layer.on_host]
        firsts: dict[Slot, int] = {}  # a Split's tops mostly share their bottom's slot
        homes = [firsts.setdefault(blob.data_slot, index) for index, blob in enumerate(engine.blobs)]

        def data(blobs: Iterable[int]) -> list[Address]:
            return [(DATA, BLOBS, homes[blob]) for blob in blobs]

        self.weights = sorted({(DATA, *owner) for node in self.nodes for owner in node.owners})
        self.bottoms: set[Address] = set()
        self.tops: set[Address] = set()
        for node in self.nodes:
            self.bottoms.update(set(data(node.bottom_ids)) - self.tops)
            self.tops.update(
                data(node.top_ids) if node.type != "Split" else {*data(node.top_ids)} - self.bottoms
            )
        self.diffs: dict[Address, tuple[Node, int] | None] = {}  # those read; of a blob, with whose top it is
        self.written = set(self.tops) if self.is_forward else set()
        self.kept: set[Address] = set()  # sure to be wanted; the rest are made only if someone looks
        if self.is_forward:
            self._plan_losses(graph.read)
            later = (
                [] if whole else [blob for node in graph.nodes[forward.stop :] for blob in node.bottom_ids]
            )
            outputs = [index for index, name in enumerate(graph.blob_names) if name in graph.outputs]
            self.kept.update(data([*later, *outputs, *([] if whole else graph.nodes[forward[-1]].top_ids)]))
        for node in (graph.nodes[index] for index in backward):
            if node.runs_backward and any(node.needs):
                self._plan_backward(node)

    def _plan_losses(self, read: set[tuple[int, int]]) -> None:
        for node in self.nodes:
            for place, (blob, weight) in enumerate(zip(node.top_ids, node.loss_weights)):
                if weight and (node.index, place) not in read:
                    self.diffs[DIFF, BLOBS, blob] = node, place

    def _plan_backward(self, node: Node) -> None:
        for place, blob in enumerate(node.top_ids):
            if (DIFF, BLOBS, blob) not in self.written:
                self.diffs[DIFF, BLOBS, blob] = node, place
        for blob, (source, _), needed in zip(node.bottom_ids, node.sources, node.needs):
            if needed:
                self.written.add((DIFF, BLOBS, blob))
                if source not in self.backward:
                    self.kept.add((DIFF, BLOBS, blob))
        for owner, needed in zip(node.owners, node.needs[len(node.bottoms) :]):
            if needed and not self.whole:
                self.diffs[DIFF, *owner] = None
                self.written.add((DIFF, *owner))
                self.kept.add((DIFF, *owner))

    def given_diffs(self, engine: Engine) -> Arrays:
        found = {}
        for address, top in self.diffs.items():
            if not (slot := slot_at(engine, address)).is_blank:
                is_hidden = top and address[2] in engine._overwritten
                data = slot_at(engine, (DATA, *address[1:]))
                slot.resize(top[0].top_shapes[top[1]] if top and is_hidden else data.shape)
                if not slot.is_blank:
                    found[address] = slot.get(engine.ops)
        return found

    def inputs(self, engine: Engine, weights: Arrays | None = None) -> Inputs:
        """What the engine holds for the forward pass that is to come."""
        ops: Any = engine.ops
        if weights is None:
            weights = {address: slot_at(engine, address).get(ops) for address in self.weights}
        arrays = {address: slot_at(engine, address).get(ops) for address in self.bottoms}
        states = {node.index: state for node in self.nodes if (state := engine.states[node.index])}
        passes = np.subtract(engine.counts, engine.origins)
        keys = ops.key_words(engine.seed, np.arange(len(passes)), passes)
        return Inputs(weights, arrays | self.given_diffs(engine), states, keys)


class Traced(Engine):
    """A stand-in for an engine, which holds `inputs` and nothing else."""

    ops: TracingOps

    def __init__(self, real: Engine, ops: JaxOps, inputs: Inputs) -> None:
        twins: dict[Slot, Slot] = {}

        def twin(slot: Slot) -> Slot:
            return twins.setdefault(slot, Slot(slot.shape, slot.dtype))

        params = [
            [Blob(twin(blob.data_slot), twin(blob.diff_slot), blob._own_shape) for blob in blobs]
            for blobs in real.params
        ]
        super().__init__(real.graph, params, real.dtype)
        self.ops = TracingOps(ops, inputs.keys)
        self._checkers: list[Node] = []
        for address, value in (inputs.weights | inputs.arrays).items():
            slot_at(self, address).set(self.ops, value)
        for index, state in inputs.states.items():
            self.states[index] = state
        # Backward may take a chain apart and run it again, which needs the value that it started from.
        given = {index for side, node, index in inputs.arrays if (side, node) == (DATA, BLOBS)}
        for chains in (self._chains, self._chain_ends):
            for index in [index for index, chain in chains.items() if chain.nodes[0].top_ids[0] in given]:
                del chains[index]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with jax.default_matmul_precision("highest"):  # for layers that multiply through `xp`
            yield

    def run(self, plan: Plan, everything: bool = False) -> Outcome:
        before = {address: slot_at(self, address).version for address in plan.weights}
        loss = self.forward(plan.forward[0], plan.forward[-1])
        updated = {address for address in before if slot_at(self, address).version != before[address]}
        if not plan.is_forward:
            updated = set()
        if plan.backward:
            self.backward(plan.backward[0], plan.backward[-1])
        slots = {address: slot_at(self, address) for address in sorted(plan.written | updated)}
        written = {address: None if slot.is_blank else slot.shape for address, slot in slots.items()}
        arrays = {
            address: wide(slot.get(self.ops))
            for address, slot in slots.items()
            if not slot.is_blank and (everything or address in plan.kept or address in updated)
        }
        shapes = [(node.bottom_shapes, node.top_shapes, node.params) for node in plan.nodes]
        facts = Facts(shapes, written, list(zip(self._checkers, self.ops.errors)))
        states = {node.index: state for node in plan.nodes if (state := self.states[node.index])}
        return Outcome(self.ops.zeros(()) + loss, self.ops.verdicts(), arrays, states, facts)

    def forward_step(self, step: Step, once: bool = False) -> Array | float:
        node = self._enter(step)
        loss = 0.0 if node.layer.on_host else super().forward_step(step, once)
        self._checkers += [node] * (len(self.ops.errors) - len(self._checkers))
        return loss

    def backward_step(self, step: Step, once: bool = False) -> None:
        node = self._enter(step)
        super().backward_step(step, once)
        self._checkers += [node] * (len(self.ops.errors) - len(self._checkers))

    def _enter(self, step: Step) -> Node:
        nodes = nodes_of(step)
        self.ops.narrow = all(node.layer.allows_bfloat16 and not any(node.loss_weights) for node in nodes)
        return nodes[0]

    def _call_forward(self, node: Node, run: Run, inputs: list[Array]) -> tuple[list[Array], Any]:
        self._enter(node)
        return super()._call_forward(node, run, inputs if self.ops.narrow else list(map(wide, inputs)))

    def _top_diffs(self, node: Node) -> list[Array]:
        self._enter(node)
        return [dy if self.ops.narrow else wide(dy) for dy in super()._top_diffs(node)]


def refusal(engine: Engine, facts: Facts, verdicts: np.ndarray) -> Exception | None:
    """The error of the first check that failed."""
    for (node, make), (failed, value) in zip(facts.checks, verdicts.tolist()):
        if failed:
            error = make(value)
            return engine.graph.blame(node, error) if isinstance(error, CaffeError) else error
    return None
