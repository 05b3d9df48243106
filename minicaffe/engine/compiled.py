"""Passes as compiled programs. Host layers cut a net into several.

A program gives only the blobs that are sure to be wanted, so that XLA can fuse or free the others. Its inputs
are kept, and if someone looks at one of those others, it runs again and gives them all.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from minicaffe.backends.jax.runtime import explained
from minicaffe.backends.ops import Array
from minicaffe.engine.engine import Engine
from minicaffe.engine.stepper import Record
from minicaffe.engine.tracing import BLOBS, Address, Inputs, Outcome, Plan, Traced, refusal, slot_at
from minicaffe.layers.base import Run


class Program:
    def __init__(self, engine: Engine, plan: Plan) -> None:
        ops: Any = engine.ops
        self.ops, self.plan = ops, plan
        self.was_looked_into = False  # since its latest launch; if so, it probably will be again

        def run(inputs: Inputs, everything: bool) -> Outcome:
            return Traced(engine, ops, inputs).run(plan, everything)

        self.run = jax.jit(run, static_argnums=1, in_shardings=ops.sharding, out_shardings=ops.sharding)

    def launch(self, inputs: Inputs) -> Launch:
        everything, self.was_looked_into = self.was_looked_into, False
        return Launch(self, inputs, self.run(inputs, everything))


class Launch:
    """One call of a program."""

    def __init__(self, program: Program, inputs: Inputs, outcome: Outcome) -> None:
        self.program, self.inputs, self.outcome = program, inputs, outcome
        self._marks: list[tuple[Address, int, int | None]] = []

    def _look(self, address: Address) -> Array:
        self.program.was_looked_into = True
        if address not in self.outcome.arrays:
            with explained():
                self.outcome.arrays.update(self.program.run(self.inputs, True).arrays)
        return self.outcome.arrays[address]

    def show(self, engine: Engine) -> None:
        """Put the results in the engine's slots."""
        ops, plan = self.program.ops, self.program.plan
        for address, shape in self.outcome.facts.written.items():
            slot = slot_at(engine, address)
            if shape is None:
                slot.clear()
            elif address in plan.kept or address[1] != BLOBS:
                slot.set(ops, self.outcome.arrays[address])
            else:
                slot.defer(ops, functools.partial(self._look, address), shape)

    def record(self, engine: Engine, counts: Sequence[int]) -> None:
        """Leave what a forward pass leaves, for a backward pass. `counts` are those from before it."""
        ops, plan = self.program.ops, self.program.plan
        for node, shapes in zip(plan.nodes, self.outcome.facts.shapes):
            index, state = node.index, self.inputs.states.get(node.index)
            node.bottom_shapes, node.top_shapes, node.params = shapes
            key = ops.key(engine.seed, index, counts[index] - engine.origins[index])
            engine._records[index] = Record(Run(ops, key, counts[index], {}, state), state, [])
            for blob in node.top_ids:
                engine.writers[blob] = index
        self._marks = [
            (address, slot_at(engine, address).identity, _writer(engine, address))
            for address in (*plan.weights, *plan.bottoms, *plan.tops)
        ]

    def is_fresh(self, engine: Engine) -> bool:
        """Whether all that it read and wrote is as it was, apart from the work of later in-place layers."""
        for address, identity, writer in self._marks:
            slot = slot_at(engine, address)
            if (_writer(engine, address) or 0) > (writer or 0):
                continue
            if slot.is_lent:
                slot.get(engine.ops)
            if slot.identity != identity:
                return False
        return self.program.ops is engine.ops


def _writer(engine: Engine, address: Address) -> int | None:
    return engine.writers[address[2]] if address[1] == BLOBS else None


def advance(engine: Engine, plan: Plan, states: dict[int, list[Array]]) -> None:
    """Count a forward pass."""
    for node in plan.nodes:
        engine.counts[node.index] += 1
    for index, state in states.items():
        engine.states[index] = state


class Passes:
    """An engine's programs, and the latest forward launch of each node."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._programs: dict[Any, Program] = {}
        self.launches: list[Launch | None] = [None] * len(engine.graph.nodes)

    def program(self, forward: range, backward: range = range(0), whole: bool = False) -> Program:
        key = self.engine.ops, forward, backward, whole
        if key not in self._programs:
            self._programs[key] = Program(self.engine, Plan(self.engine, forward, backward, whole))
        return self._programs[key]

    def forward(self, start: int, end: int, once: bool) -> Array | float:
        engine, losses = self.engine, []
        with explained():
            for on_host, run in itertools.groupby(
                engine.graph.nodes[start : end + 1], lambda n: n.layer.on_host
            ):
                nodes = list(run)
                if on_host:
                    losses += [engine.forward_step(node, once) for node in nodes]
                else:
                    losses.append(self._forward(range(nodes[0].index, nodes[-1].index + 1)))
            return sum(map(float, losses))

    def _forward(self, indices: range) -> Array:
        engine, program = self.engine, self.program(indices)
        launch = self._checked(program.launch(program.plan.inputs(engine)))
        launch.record(engine, engine.counts)
        advance(engine, program.plan, launch.outcome.states)
        self.launches[indices.start : indices.stop] = [launch] * len(indices)
        return launch.outcome.loss

    def _checked(self, launch: Launch) -> Launch:
        facts = launch.outcome.facts
        if facts.checks and (error := refusal(self.engine, facts, np.asarray(launch.outcome.verdicts))):
            raise error
        launch.show(self.engine)
        return launch

    def backward(self, start: int, end: int, once: bool) -> None:
        """Each program repeats its forward pass. Where blobs have changed since, layers run one by one."""
        engine, nodes = self.engine, self.engine.graph.nodes
        for launch, run in itertools.groupby(range(start, end - 1, -1), self.launches.__getitem__):
            first, *others = run
            indices = range(first, first - len(others) - 1, -1)
            if not any(nodes[index].runs_backward for index in indices):
                continue
            with explained():
                if launch and launch.is_fresh(engine):
                    program, ahead = self.program(launch.program.plan.forward, indices), launch.inputs
                    arrays = {address: ahead.arrays[address] for address in program.plan.bottoms}
                    inputs = ahead._replace(arrays=arrays | program.plan.given_diffs(engine))
                    self._checked(program.launch(inputs))
                    continue
                with jax.default_matmul_precision("highest"):
                    for step in engine.backward_steps(indices[0], indices[-1]):
                        engine.backward_step(step, once)
