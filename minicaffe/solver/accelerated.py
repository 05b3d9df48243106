"""A solver's iterations in GPU mode.

If the only host layers are sources of data, an iteration is one program: forward, backward, the mean over
devices, and the update. The host queues these ahead, and reads each one's loss and checks `AHEAD` launches
later. From a failed check on, programs change nothing, so the solver can be wound back to that iteration.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from minicaffe.backends.jax.runtime import explained
from minicaffe.backends.ops import Array
from minicaffe.blob import Slot
from minicaffe.engine.compiled import Launch, Program, advance
from minicaffe.engine.engine import Engine
from minicaffe.engine.tracing import DATA, DIFF, Arrays, Inputs, Outcome, Traced, refusal, slot_at
from minicaffe.solver import divergence
from minicaffe.solver.replicas import Crew, Updates

if TYPE_CHECKING:
    from minicaffe.solver.solver import Solver

AHEAD = 8


@dataclasses.dataclass(slots=True)
class Queued:
    """A launch whose report is unread. There are `iter_size` in an iteration, and the last updates."""

    iteration: int
    rate_step: int  # before the iteration
    rate: float
    counts: list[int]  # before the launch
    records: list[Any]  # of the sources
    inputs: Inputs  # of this process's first device, without the weights
    outcome: Outcome  # of all devices
    report: Array  # for each device: the loss, the gradient's norm, two votes, and the verdicts
    is_last: bool
    weights_are_finite: Array | None = None


@jax.jit
def _all_finite(arrays: list[Array]) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in arrays]).all()


def _is_one_program(engine: Engine) -> bool:
    hosted = [node for node in engine.graph.nodes if node.layer.on_host]
    return len(hosted) < len(engine.graph.nodes) and not any(
        node.bottoms
        or node.params
        or node.runs_backward
        or any(node.loss_weights)
        or (node.layer.keeps_tops and not engine._overwritten.isdisjoint(node.top_ids))
        for node in hosted
    )


class Accelerated:
    def __init__(self, solver: Solver) -> None:
        self.solver, self.engine = solver, solver.net._engine
        self.crew, self.updates = Crew(solver), Updates(solver._optimizer)
        self.ops, self.team = self.crew.ops[0], self.crew.team
        self._is_whole = _is_one_program(self.engine)
        self._sources = [node for node in self.engine.graph.nodes if node.layer.on_host]
        self._steps: dict[Any, Any] = {}
        self._queue: deque[Queued] = deque()
        self._place = (0, 0)  # the solver's iteration and rate step, when it is not wound back
        self._halted = self._fresh = self.team.share(self.ops.from_host(np.zeros(())))
        self._weights: Arrays = {}  # as the latest launch found them
        self._held: tuple[list[float], Array] = [], None  # the latest controls
        self._loss = 0.0  # of the iteration that is being read

    @functools.cached_property
    def _program(self) -> Program:
        """Both passes, for a step to trace and for blobs to be made from, if someone looks."""
        every = range(len(self.engine.graph.nodes))
        return self.engine.compiled.program(every, every[::-1], whole=True)

    def can_queue(self) -> bool:
        solver = self.solver
        debugs = solver.param.debug_info and solver._is_due(solver.param.display)
        return self._is_whole and not (debugs or solver._callbacks or any(solver.net._callbacks))

    def _step_function(self, is_last: bool) -> Any:
        def step(shared: Any, history: dict[int, Array], own: Any) -> tuple[Any, Any]:  # the program's name
            return self._trace(is_last, shared, history, own)

        return step

    def _trace(self, is_last: bool, shared: Any, history: dict[int, Array], own: Any) -> tuple[Any, Any]:
        (weights, halted), (inputs, sums, controls), team = shared, own, self.team
        twin = Traced(self.engine, self.ops, inputs._replace(weights=weights, arrays=inputs.arrays | sums))
        outcome = twin.run(self._program.plan)
        statistics = {
            address: outcome.arrays.pop(address) for address in weights if address in outcome.arrays
        }
        for address in statistics:
            del outcome.facts.written[address]
        scalars = {address: x for address, x in outcome.arrays.items() if not x.ndim}
        statistics, scalars = team.mean((statistics, scalars))
        outcome.arrays.update(scalars)
        sums = self.updates.diffs(twin)
        new, new_history, changes, norm = statistics, history, None, 0.0
        if is_last:
            for address, x in (statistics | team.mean(sums)).items():
                slot_at(twin, address).set(twin.ops, x)
            new, new_history, changes, norm = self.updates.trace(twin, history, controls[:2])
            new, sums = statistics | new, {}
        row = [jnp.array([outcome.loss, norm]), controls[2:], outcome.verdicts.ravel()]
        report = team.gather(jnp.concatenate(row))
        halted = (halted > 0) | ~jnp.isfinite(report[:, 0]).all() | report[:, 4::2].any()
        new = {address: jnp.where(halted, weights[address], x) for address, x in new.items()}
        new_history = {index: jnp.where(halted, history[index], x) for index, x in new_history.items()}
        return (new, new_history, changes, halted.astype(np.float32), report), (outcome, sums)

    def queue(self, rate: float, waits: bool) -> None:
        """Start an iteration, and count it. If it `waits` or displays, then settle."""
        solver, sums = self.solver, None
        solver.net._debug_info = False
        solver.net._before_pass(0, len(solver.net.layers) - 1)
        displays, count = solver._is_due(solver.param.display), solver.param.iter_size
        try:
            with explained(), self.engine.running():
                for turn in range(count):
                    sums = self._launch(rate, sums, turn == count - 1)
                if solver._is_due(divergence.WEIGHT_CHECK_INTERVAL):
                    slots = (slot_at(self.engine, address) for address in self._weights)
                    weights = [slot.get(self.ops, evaluated=False) for slot in slots]
                    self._queue[-1].weights_are_finite = _all_finite(weights)
        except BaseException:
            while self._queue and self._queue[-1].iteration == solver._iter:  # it was never whole
                self._queue.pop()
            raise
        self._place = solver._iter + 1, solver._next_rate_step()
        solver._iter, solver._rate_step = self._place
        self._read(0 if waits or displays else max(AHEAD, count))

    def _launch(self, rate: float, sums: Any, is_last: bool) -> Any:
        solver, engine, team, plan = self.solver, self.engine, self.team, self._program.plan
        counts, given = list(engine.counts), []
        for replica in self.crew.engines():
            with replica.running():
                for node in self._sources:
                    replica.forward_step(replica.graph.nodes[node.index])
                given.append(plan.inputs(replica, weights={}))
        controls = self._controls([*solver._optimizer.rates(rate, solver._iter), *self.crew.take_votes()])
        self._weights = {address: self._shared(slot_at(engine, address)) for address in plan.weights}
        history = {index: self._shared(slot) for index, slot in self.updates.history().items() if is_last}
        if (key := (is_last, solver._optimizer.constants())) not in self._steps:
            self._steps[key] = team.compile(self._step_function(is_last))
        own = team.join(given), sums or {}, controls
        shared, (outcome, sums) = self._steps[key]((self._weights, self._halted), history, own)
        weights, history, changes, self._halted, report = shared
        self.updates.store(weights, history, changes)
        report.copy_to_host_async()
        records = [engine._records[node.index] for node in self._sources]
        place = solver._iter, solver._rate_step
        self._queue.append(Queued(*place, rate, counts, records, given[0], outcome, report, is_last))
        for replica in self.crew.engines():
            advance(replica, plan, team.part(outcome.states, replica.place))
        return sums

    def _controls(self, values: list[float]) -> Array:
        """The rates and the votes. While they repeat they stay on the device, which saves a transfer."""
        if values == self._held[0] and isinstance(self._held[1], jax.Array):
            return self._held[1]
        row = np.array(values, np.float32)
        rows = [ops.from_host(row) if values == self._held[0] else row for ops in self.crew.ops]
        self._held = values, self.team.join(rows)
        return self._held[1]

    def _shared(self, slot: Slot) -> Array:
        return self.team.share(slot.get(self.ops, evaluated=False))

    def settle(self) -> None:
        """Wait for all that is queued. The solver and its net then show the latest iteration."""
        self._read(0)

    def _read(self, leave: int) -> None:
        if not self._queue:
            return
        solver = self.solver
        try:
            with explained():
                while len(self._queue) > leave:
                    self._account_for(self._queue.popleft())
        finally:
            solver._iter, solver._rate_step = self._place

    def _account_for(self, queued: Queued) -> None:
        """Log, check and tell the observers, with the solver's count wound back to that iteration."""
        solver, report = self.solver, np.asarray(queued.report)
        losses, norms, stops, saves, *verdicts = report.T.tolist()  # NumPy is slow at so few numbers
        loss = sum(losses) / len(losses)
        if any(map(any, verdicts[::2])) or not math.isfinite(loss):
            raise self._wind_back(queued, report)
        if not self._queue:
            self._show(queued, self._weights)
        self.crew.act_on(stops, saves)
        self._loss += loss
        if not queued.is_last:
            return
        loss, self._loss = self._loss / solver.param.iter_size, 0.0
        solver._iter, solver._rate_step = queued.iteration, queued.rate_step
        solver._note_loss(loss)
        solver._count_update(queued.rate, norms[0] if solver.param.clip_gradients >= 0 else None)
        if queued.weights_are_finite is not None and not queued.weights_are_finite:
            divergence.check_weights(solver.net, solver._iter)
        solver._notify(loss, queued.rate)

    def _show(self, queued: Queued, weights: Arrays) -> None:
        weights = {address: self.ops.evaluate(x) for address, x in weights.items()}
        launch = Launch(
            self._program, queued.inputs._replace(weights=weights), self.team.part(queued.outcome)
        )
        launch.show(self.engine)
        launch.record(self.engine, queued.counts)
        self.engine.compiled.launches[:] = [None] * len(queued.counts)

    def _wind_back(self, queued: Queued, report: np.ndarray) -> Exception:
        """Leave things as the failed pass found and made them, and give its error."""
        engine = self.engine
        self._queue.clear()
        self._place, self._halted, self._loss = (queued.iteration, queued.rate_step), self._fresh, 0.0
        engine.counts = [count + 1 for count in queued.counts]
        for replica in self.crew.engines():
            replica.states = [None] * len(replica.states)
        for index, state in queued.inputs.states.items():
            engine.states[index] = state
        for node, record in zip(self._sources, queued.records):
            engine._records[node.index] = record
        for address, x in queued.inputs.arrays.items():
            if address[0] == DATA:
                slot_at(engine, address).set(self.ops, x)
        for address in self._weights:
            slot_at(engine, (DIFF, *address[1:])).clear()
        self._show(queued, {address: slot_at(engine, address).get(self.ops) for address in self._weights})
        errors = (refusal(engine, queued.outcome.facts, row[4:].reshape(-1, 2)) for row in report)
        return next(filter(None, errors), None) or divergence.explain_loss(self.solver.net, queued.iteration)


def for_solver(solver: Solver, last: Accelerated | None) -> Accelerated:
    """`last`, unless other devices or another precision have been chosen since."""
    if last is None or last.crew.ops != Crew.chosen_ops():
        return Accelerated(solver)
    return last
