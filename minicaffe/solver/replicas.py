"""A solver's train net on each of this process's devices."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from minicaffe import log
from minicaffe.backends import devices
from minicaffe.backends.devices import choice
from minicaffe.backends.jax import hosts
from minicaffe.backends.jax.mesh import DeviceMesh, OneDevice
from minicaffe.backends.jax.runtime import explained
from minicaffe.engine.engine import Engine
from minicaffe.errors import CaffeError
from minicaffe.net import Net
from minicaffe.program.ir import PARAM, PARAM_DIFF, Address

if TYPE_CHECKING:
    from minicaffe.solver.solver import Solver


class ReplicaSet:
    """The solver's train net on this process's first device, and a copy on each of the others."""

    @staticmethod
    def chosen_ops() -> list[Any]:
        return [devices.current(np.dtype(np.float32), device) for device in range(len(choice.numbers))]

    def __init__(self, solver: Solver) -> None:
        self.solver, self.nets, self.ops = solver, [solver.net], self.chosen_ops()
        self.mesh = OneDevice([self.ops[0].device])
        if choice.replicas > 1:
            self._add_replicas()

    def _add_replicas(self) -> None:
        solver, graph = self.solver, self.solver.net.graph
        for node in graph.nodes:
            if node.type in ("Input", "MemoryData"):
                message = f"{node.type} has one batch, so it cannot feed several GPUs"
                raise graph.blame(node, CaffeError(message, help="use a layer that reads files, or --data"))
        with log.only(logging.ERROR):  # the first net has said it all
            for device in range(1, len(self.ops)):
                with devices.as_replica(device):
                    net = Net(*solver._nets[0], seed=graph.seed)
                net.engine.device, net.is_reviewed = device, True
                self.nets.append(net)
        if choice.hosts > 1:
            hosts.require_same(len(self.ops), "their number of GPUs", "give each rank as many")
            params = [blob.data_slot for _, _, blob in solver.net.parameters.learnable]
            for param, values in zip(params, hosts.from_first([param.peek() for param in params])):
                param.write(values)  # a Python layer may have drawn its own
        with explained():
            mesh = self.mesh = DeviceMesh([ops.device for ops in self.ops])
        self._average = mesh.compile(lambda _, __, own: ((mesh.mean(own[0]), mesh.gather(own[1])), None))

    def prepare(self) -> None:
        """Before some iterations: the solver may have been restored since the last."""
        if choice.hosts > 1:
            cure = "resume every rank from the same snapshot, in a folder that all can read"
            hosts.require_same(self.solver.iter, "their iteration", cure)
        for device, net in enumerate(self.nets[1:], 1):
            with devices.as_replica(device):
                net.graph.reseed(self.solver.net.graph.seed)

    def engines(self) -> Iterator[Engine]:
        """Each device's, at the same point in the data. While it is in hand, layers see its rank."""
        first = self.nets[0].engine
        if choice.replicas == 1:
            yield first
            return
        position = first.position
        for net in self.nets:
            if (engine := net.engine) is not first:
                engine.position = position._replace(carried=engine.state.carried)
            with devices.as_replica(engine.device):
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
        solver, first = self.solver, self.nets[0].engine
        if choice.replicas == 1:
            return solver._gradients(solver.net)
        learnable = solver.net.parameters.learnable
        averaged = [Address(PARAM_DIFF, node.index, i) for node, i, _ in learnable if node.lr_mults[i]]
        averaged += [Address(PARAM, node.index, i) for node, i, _ in learnable if not node.params[i].learned]
        for net, ops in zip(self.nets[1:], self.ops[1:]):
            net.clear_param_diffs()
            for (_, _, ours), (_, _, theirs) in zip(learnable, net.parameters.learnable):
                theirs.data_slot.set(ops, jax.device_put(ours.data_slot.get(self.ops[0]), ops.device))
        own, votes = [], self.take_votes()
        for engine in self.engines():
            loss = solver._gradients(self.nets[engine.device])
            arrays = {address: engine.state.at(address).get(self.ops[engine.device]) for address in averaged}
            own.append((arrays, np.array([loss, *votes], np.float32)))
        with explained():
            (means, report), _ = self._average(None, None, self.mesh.join(own))
            report = np.asarray(report)
        for address, x in means.items():
            first.state.at(address).set(self.ops[0], self.ops[0].materialize(x))
        self.act_on(*report[:, 1:].T)
        return float(report[:, 0].mean())
