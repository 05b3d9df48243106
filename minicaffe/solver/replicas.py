"""The parts of an accelerated iteration: a net for each device, and the traced update."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from minicaffe.backends import devices
from minicaffe.backends.devices import choice
from minicaffe.backends.jax import hosts
from minicaffe.backends.jax.runtime import explained
from minicaffe.backends.jax.team import Replicas, Team
from minicaffe.backends.ops import Array
from minicaffe.blob import Slot
from minicaffe.engine.engine import Engine
from minicaffe.engine.tracing import DATA, DIFF, Arrays, Inputs, Traced, slot_at
from minicaffe.errors import CaffeError
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.solver.optimizer import Optimizer

if TYPE_CHECKING:
    from minicaffe.solver.solver import Solver


class Updates:
    """An optimizer's work, as part of a program or as one of its own."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.engine = optimizer, optimizer.engine
        self.places = [(node.index, place) for node, place, _ in optimizer.learnable]
        self._programs: dict[Any, Any] = {}

    def history(self) -> dict[int, Slot]:
        """That of the parameters which move. The first program must see the same as the second."""
        learnable, found = self.optimizer.learnable, {}
        for index, slot in enumerate(self.optimizer.history):
            node, place, blob = learnable[index % len(learnable)]
            if node.lr_mults[place] or not self.optimizer.history[index % len(learnable)].is_blank:
                slot.resize(blob.data_slot.shape)
                found[index] = slot
        return found

    def diffs(self, engine: Engine) -> Arrays:
        slots = {(DIFF, *place): slot_at(engine, (DIFF, *place)) for place in self.places}
        return {address: slot.get(engine.ops) for address, slot in slots.items() if not slot.is_blank}

    def trace(self, twin: Traced, history: dict[int, Array], rates: Array) -> tuple[Arrays, Any, Any, Array]:
        """The new weights and history; each change, or None if it is the history; and the norm."""
        optimizer, ops = copy.copy(self.optimizer), twin.ops
        optimizer.engine = twin
        optimizer.learnable = [(node, i, twin.params[node.index][i]) for node, i, _ in optimizer.learnable]
        optimizer.history = [Slot(slot.shape, slot.dtype) for slot in optimizer.history]
        for index, x in history.items():
            optimizer.history[index].set(ops, x)
        norm = optimizer.apply(rates[0], rates[1])
        history = {index: optimizer.history[index].get(ops) for index in history}
        weights, changes = {}, {}
        for index, (place, (_, _, blob)) in enumerate(zip(self.places, optimizer.learnable)):
            if index in history:
                weights[DATA, *place], change = blob.data_slot.get(ops), blob.diff_slot.get(ops)
                changes[index] = None if change is history[index] else change
        return weights, history, changes, 0.0 if norm is None else norm

    def store(self, weights: Arrays, history: dict[int, Array], changes: dict[int, Array] | None) -> None:
        ops = self.engine.ops
        for address, x in weights.items():
            slot_at(self.engine, address).set(ops, x)
        for index, x in history.items():
            self.optimizer.history[index].set(ops, x)
        for index, (_, _, blob) in enumerate(self.optimizer.learnable if changes is not None else ()):
            if changes and index in changes:
                blob.diff_slot.set(ops, history[index] if changes[index] is None else changes[index])
            else:
                blob.diff_slot.clear()

    def apply(self, step_rate: float, rate: float) -> Array | None:
        """`Optimizer.apply`, compiled. Nothing is donated, since a diff may be the history."""
        engine, ops = self.engine, self.engine.ops
        if (key := (ops, self.optimizer.constants())) not in self._programs:
            self._programs[key] = jax.jit(
                lambda inputs, history, rates: self.trace(Traced(engine, ops, inputs), history, rates)  # type: ignore[arg-type]
            )
        for _, _, blob in self.optimizer.learnable:
            blob.diff_slot.resize(blob.data_slot.shape)
        history = {index: slot.get(ops) for index, slot in self.history().items()}
        weights = {(DATA, *place): slot_at(engine, (DATA, *place)).get(ops) for place in self.places}
        with explained():
            inputs = Inputs(weights, self.diffs(engine), {}, None)
            *results, norm = self._programs[key](inputs, history, np.array([step_rate, rate], np.float32))
        self.store(*results)
        return norm if self.optimizer.settings.clip_gradients >= 0 else None


class Crew:
    """The solver's train net on this process's first device, and a copy on each of the others."""

    @staticmethod
    def chosen_ops() -> list[Any]:
        return [devices.current(np.dtype(np.float32), place) for place in range(len(choice.numbers))]

    def __init__(self, solver: Solver) -> None:
        self.solver, self.nets, self.ops = solver, [solver.net], self.chosen_ops()
        self.team = Team([self.ops[0].device])
        if choice.replicas > 1:
            self._recruit()

    def _recruit(self) -> None:
        solver, graph = self.solver, self.solver.net.graph
        for node in graph.nodes:
            if node.type in ("Input", "MemoryData"):
                message = f"{node.type} has one batch, so it cannot feed several GPUs"
                raise graph.blame(node, CaffeError(message, help="use a layer that reads files, or --data"))
        level = logger.level
        logger.setLevel(logging.ERROR)  # the first net has said it all
        try:
            for place in range(1, len(self.ops)):
                with devices.as_replica(place):
                    net = Net(*solver._nets[0], seed=graph.seed)
                net._engine.place, net._reviewed = place, True
                self.nets.append(net)
        finally:
            logger.setLevel(level)
        if choice.hosts > 1:
            hosts.require_same(len(self.ops), "their number of GPUs", "give each rank as many")
            slots = [blob.data_slot for _, _, blob in solver.net._parameters.learnable]
            for slot, values in zip(slots, hosts.from_first([slot.peek() for slot in slots])):
                slot.write(values)  # a Python layer may have drawn its own
        with explained():
            team = self.team = Replicas([ops.device for ops in self.ops])
        self._average = team.compile(lambda _, __, own: ((team.mean(own[0]), team.gather(own[1])), None))

    def prepare(self) -> None:
        """Before some iterations: the solver may have been restored since the last."""
        if choice.hosts > 1:
            cure = "resume every rank from the same snapshot, in a folder that all can read"
            hosts.require_same(self.solver.iter, "their iteration", cure)
        for place, net in enumerate(self.nets[1:], 1):
            with devices.as_replica(place):
                net.graph.reseed(self.solver.net.graph.seed)

    def engines(self) -> Iterator[Engine]:
        """Each device's, at the same point in the data. While it is in hand, layers see its rank."""
        first = self.nets[0]._engine
        if choice.replicas == 1:
            yield first
            return
        counts = list(first.counts)
        for net in self.nets:
            if (engine := net._engine) is not first:
                engine.resume(first.seed, first.origins, list(counts), engine.states)
            with devices.as_replica(engine.place):
                yield engine

    def take_votes(self) -> list[bool]:
        """Whether this rank has been asked to stop, and to save. All ranks must do so at one iteration."""
        votes, self.solver._votes = self.solver._votes, set()
        return ["stop" in votes, "snapshot" in votes]

    def act_on(self, stops: Iterable[float], saves: Iterable[float]) -> None:
        """Given each device's votes."""
        if any(stops):
            self.solver._stop_wanted = True
        if any(saves):
            self.solver._snapshot_wanted = True

    def gradients(self) -> float:
        """Where an iteration is not one program: each device's passes in turn, and then the mean."""
        solver, first = self.solver, self.nets[0]._engine
        if choice.replicas == 1:
            return solver._gradients(solver.net)
        learnable = solver.net._parameters.learnable
        averaged = [(DIFF, node.index, i) for node, i, _ in learnable if node.lr_mults[i]]
        averaged += [(DATA, node.index, i) for node, i, _ in learnable if not node.params[i].learned]
        for net, ops in zip(self.nets[1:], self.ops[1:]):
            net.clear_param_diffs()
            for (_, _, ours), (_, _, theirs) in zip(learnable, net._parameters.learnable):
                theirs.data_slot.set(ops, jax.device_put(ours.data_slot.get(self.ops[0]), ops.device))
        own, votes = [], self.take_votes()
        for engine in self.engines():
            loss = solver._gradients(self.nets[engine.place])
            arrays = {address: slot_at(engine, address).get(engine.ops) for address in averaged}
            own.append((arrays, np.array([loss, *votes], np.float32)))
        with explained():
            (means, report), _ = self._average(None, None, self.team.join(own))
            report = np.asarray(report)
        for address, x in means.items():
            slot_at(first, address).set(first.ops, first.ops.evaluate(x))
        self.act_on(*report[:, 1:].T)
        return float(report[:, 0].mean())
