"""A solver's iterations in GPU mode.

If the only eager layers are sources of data, an iteration is compiled whole: the program of both passes, the
mean over devices, and the update's program. The host queues these ahead, and reads each one's loss and checks
`AHEAD` launches later. From a failed check on they change nothing, so the solver can be wound back to there.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from minicaffe.backends.devices import choice
from minicaffe.backends.jax.runtime import explained
from minicaffe.backends.ops import Array
from minicaffe.engine.checkpoint import Checkpoint
from minicaffe.engine.engine import Position
from minicaffe.engine.execution import Execution
from minicaffe.engine.plan import Pass, Plan, carried_states
from minicaffe.engine.segment import Segment
from minicaffe.engine.state import CallCounts
from minicaffe.executors.jax import JaxInterpreter, first_failed_check
from minicaffe.program.ir import DATA, HISTORY, PARAM, PARAM_DIFF, RATES, SECOND_HISTORY, Address, Value
from minicaffe.solver import divergence
from minicaffe.solver.optimizer import Update
from minicaffe.solver.replicas import ReplicaSet
from minicaffe.synced_array import Snapshot

if TYPE_CHECKING:
    from minicaffe.solver.solver import Solver

AHEAD = 8
_HISTORIES = (HISTORY, SECOND_HISTORY)
Stored = dict[Address, Array]


class Step(NamedTuple):
    """One launch, compiled. There are `iter_size` in an iteration, and the last updates."""

    function: Any
    shown: list[Value]  # the outputs that stay with each device
    weights: list[Address]
    histories: list[Address]


@dataclasses.dataclass(slots=True)
class Queued:
    """A launch whose report is unread."""

    iteration: int
    rate_step: int  # before the iteration
    rate: float
    position: Position  # before the launch
    checkpoint: Checkpoint  # from before the iteration
    plan: Plan
    step: Step
    inputs: list[Array]  # of this process's first device, without the weights
    outputs: list[Array]  # of all devices
    report: Array  # for each device: the loss, the gradient's norm, two votes, and the checks' results
    is_last: bool
    weights_are_finite: Array | None = None


@jax.jit
def _all_finite(arrays: list[Array]) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in arrays]).all()


class Accelerated:
    def __init__(self, solver: Solver) -> None:
        self.solver, self.engine, self.optimizer = solver, solver.net.engine, solver._optimizer
        self.replicas = ReplicaSet(solver)
        self.ops, self.mesh = self.replicas.ops[0], self.replicas.mesh
        sources = [layer.node for layer in self.engine.eager.values()]
        self._is_whole = self.engine.is_one_program and not any(any(node.loss_weights) for node in sources)
        self._compiled = functools.lru_cache(maxsize=64)(self._compile)
        self._queue: deque[Queued] = deque()
        self._progress = (0, 0)  # the solver's iteration and rate step, when it is not wound back
        self._halted = self._running = self.mesh.share(self.ops.from_host(np.zeros(())))
        self._weights: Stored = {}  # as the latest launch found them
        self._launched: Any = None  # the last launch of the iteration in hand, until it is stored
        self._held: tuple[list[float], Array] = [], None  # the latest controls
        self._loss = 0.0  # of the iteration that is being read

    @functools.cached_property
    def _segment(self) -> Segment:
        segment = self.engine.forward_parts(0, len(self.engine.graph.nodes) - 1)[-1]
        assert isinstance(segment, Segment)
        return segment

    def can_queue(self) -> bool:
        solver = self.solver
        solver.net.debug_info = solver.param.debug_info and solver._is_due(solver.param.display)
        return self._is_whole and not (solver._callbacks or solver.net.is_observed or choice.is_plain)

    # Compiling

    def _compile(self, plan: Plan, update: Update | None) -> Step:
        stored = {a: v for a, v in plan.trace.results.items() if v and a.kind in (PARAM, PARAM_DIFF)}
        blobs = {value for address, value in plan.trace.results.items() if address not in stored}
        shown = [value for value in plan.program.outputs if value in blobs or value not in stored.values()]
        addresses = [
            value.address for value in (*plan.trace.params, *(update.transaction.inputs if update else ()))
        ]
        weights = sorted({address for address in addresses if address and address.kind == PARAM})
        histories = [address for address in addresses if address and address.kind in _HISTORIES]

        def step(shared: Any, history: Stored, own: Any) -> tuple[Any, Any]:  # the program's name
            return self._trace(plan, update, stored, shown, shared, history, own)

        return Step(self.mesh.compile(step), shown, weights, histories)

    def _trace(
        self,
        plan: Plan,
        update: Update | None,
        stored: dict[Address, Value],
        shown: list[Value],
        shared: Any,
        history: Stored,
        own: Any,
    ) -> tuple[Any, Any]:
        (weights, halted), (inputs, sums, controls), mesh = shared, own, self.mesh
        arrays = dict(zip(plan.copied, inputs)) | {value: weights[value.address] for value in plan.pinned}
        _, check_results = JaxInterpreter(self.ops).outputs(plan.program, arrays)
        loss = jnp.zeros(()) if plan.loss is None else arrays[plan.loss]
        results = {address: arrays[value] for address, value in stored.items()}
        sums = sums | {a: x + sums[a] if a in sums else x for a, x in results.items() if a.kind == PARAM_DIFF}
        new = mesh.mean({address: x for address, x in results.items() if address.kind == PARAM})
        outputs = [arrays[v] if v.shape or v.dtype.kind != "f" else mesh.mean(arrays[v]) for v in shown]
        changes, norm = {}, 0.0
        if update:
            given = weights | new | history | mesh.mean(sums) | {Address(RATES): controls[:2]}
            arrays = {
                v: given[v.address] if v.address in given else jnp.zeros(v.shape)
                for v in update.transaction.inputs
            }
            JaxInterpreter(self.ops).outputs(update.transaction.program, arrays)
            new |= {a: arrays[v] for a, v in update.results.items() if a.kind != PARAM_DIFF}
            changes = {
                a: arrays[v]
                for a, v in update.results.items()
                if a.kind == PARAM_DIFF and not _is_history(update, a)
            }
            sums, norm = {}, arrays[update.norm] if update.norm else 0.0
        report = mesh.gather(jnp.concatenate([jnp.array([loss, norm]), controls[2:], check_results.ravel()]))
        halted = (halted > 0) | ~jnp.isfinite(report[:, 0]).all() | report[:, 4::2].any()
        new = {address: jnp.where(halted, (weights | history)[address], x) for address, x in new.items()}
        return (new, changes, halted.astype(np.float32), report), (outputs, sums)

    # Launching

    def queue(self, rate: float, waits: bool) -> None:
        """Start an iteration, and count it. If it `waits` or displays, then settle."""
        solver, sums = self.solver, None
        solver.net.check_ready(0, len(solver.net.layers) - 1)
        displays, count = solver._is_due(solver.param.display), solver.param.iter_size
        iteration, progress = solver._iter, (solver._iter + 1, solver._next_rate_step())
        checkpoint, self._launched = solver._checkpoints.take(), None
        try:
            with explained():
                for turn in range(count):
                    sums = self._launch(rate, checkpoint, sums, turn == count - 1)
                self._commit(progress)
        except BaseException:
            if self._launched:  # its history was donated, so there is no way back
                self._commit(progress)
            else:
                while self._queue and self._queue[-1].iteration == iteration:
                    self._queue.pop()
                solver._checkpoints.go_back(checkpoint, skips_batch=False)
            raise
        if iteration % divergence.WEIGHT_CHECK_INTERVAL == 0:
            weights = [self.engine.state.at(address).get(self.ops) for address in self._weights]
            self._queue[-1].weights_are_finite = _all_finite(weights) if weights else None
        self._read(0 if waits or displays else max(AHEAD, count))

    def _launch(self, rate: float, checkpoint: Checkpoint, sums: Any, is_last: bool) -> Any:
        solver, engine, mesh, given = self.solver, self.engine, self.mesh, []
        position = engine.position
        engine.state.clear_param_diffs()
        for replica in self.replicas.engines():
            executor = replica.executor()
            for source in replica.eager.values():
                source.forward(executor.ops)
            if replica is engine:
                plan = self._segment.forward_plan(executor, True, engine.needs)
            given.append(plan.read_inputs(replica.state, executor.ops)[0])
        update = self.optimizer.update(engine.executor()) if is_last else None
        step = self._compiled(plan, update)
        controls = self._controls([*self.optimizer.rates(rate, solver._iter), *self.replicas.take_votes()])
        weights, history = (self._shared(addresses) for addresses in (step.weights, step.histories))
        queued = functools.partial(
            Queued, solver._iter, solver._rate_step, rate, position, checkpoint, plan, step, given[0]
        )
        own = mesh.join(given), sums or {}, controls
        launched = queued, update, weights, step.function((weights, self._halted), history, own)
        if is_last:
            self._launched = launched
        else:
            self._store(*launched)
        return launched[-1][1][1]

    def _commit(self, progress: tuple[int, int]) -> None:
        """It may be interrupted, and done again."""
        self._store(*self._launched)
        self._progress = self.solver._iter, self.solver._rate_step = progress

    def _store(self, queued: Any, update: Update | None, weights: Stored, results: Any) -> None:
        (new, changes, self._halted, report), (outputs, _) = results
        entry, self._weights = queued(outputs, report, update is not None), weights
        for address, x in new.items():
            self.optimizer.at(address).set(self.ops, x)
        for address in update.results if update else ():
            if address.kind == PARAM_DIFF:
                change = changes[address] if address in changes else new[address._replace(kind=HISTORY)]
                self.optimizer.at(address).set(self.ops, change)
        for replica in self.replicas.engines():
            replica.state.counts = CallCounts(count + 1 for count in entry.position.counts)
            if entry.plan.states:
                arrays = dict(zip(entry.step.shown, self.mesh.part(outputs, replica.device)))
                replica.state.carried = carried_states(entry.plan.states, arrays.__getitem__)
        if not self._queue or self._queue[-1].report is not report:
            report.copy_to_host_async()
            self._queue.append(entry)

    def _controls(self, values: list[float]) -> Array:
        """The rates and the votes. While they repeat they stay on the device, which saves a transfer."""
        if values == self._held[0] and isinstance(self._held[1], jax.Array):
            return self._held[1]
        row = np.array(values, np.float32)
        rows = [ops.from_host(row) if values == self._held[0] else row for ops in self.replicas.ops]
        self._held = values, self.mesh.join(rows)
        return self._held[1]

    def _shared(self, addresses: Sequence[Address]) -> Stored:
        return {address: self.mesh.share(self.optimizer.at(address).get(self.ops)) for address in addresses}

    # Reading reports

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
            solver._iter, solver._rate_step = self._progress

    def _account_for(self, queued: Queued) -> None:
        """Log, check and tell the observers, with the solver's count wound back to that iteration."""
        solver, report = self.solver, np.asarray(queued.report)
        losses, norms, stops, saves, *check_results = report.T.tolist()  # NumPy is slow at so few numbers
        loss = sum(losses) / len(losses)
        if any(map(any, check_results[::2])) or not math.isfinite(loss):
            raise self._wind_back(queued, report)
        if not self._queue:
            self._show(queued, self._weights)
        self.replicas.act_on(stops, saves)
        self._loss += loss
        if not queued.is_last:
            return
        loss, self._loss = self._loss / solver.param.iter_size, 0.0
        solver._iter, solver._rate_step = queued.iteration, queued.rate_step
        solver._note_loss(loss)
        solver._iter, solver._rate_step = queued.iteration + 1, solver._next_rate_step()
        norm = norms[0] if solver.param.clip_gradients >= 0 else None
        solver._log_update(queued.iteration, queued.rate, solver._rate_step != queued.rate_step, norm)
        if queued.weights_are_finite is not None and not queued.weights_are_finite:
            divergence.check_weights(solver.net, solver._iter)
        solver._notify(loss, queued.rate)

    def _show(self, queued: Queued, weights: Stored) -> None:
        plan = queued.plan
        arrays = dict(
            zip([*plan.copied, *queued.step.shown], [*queued.inputs, *self.mesh.part(queued.outputs)])
        )
        params = {value: Snapshot(weights[value.address]) for value in plan.trace.params if value.address}
        execution = Execution(plan.trace, plan.executor, arrays, params, plan.keep)
        for synced in plan.show(execution, is_new=True):
            synced.update_view()
        self._segment.remember(Pass(plan, execution, []))

    def _wind_back(self, queued: Queued, report: np.ndarray) -> Exception:
        """Leave things as the failed iteration found them, past its batch, and give its error."""
        state = self.engine.state
        self._queue.clear()
        self._progress, self._halted, self._loss = (queued.iteration, queued.rate_step), self._running, 0.0
        for replica in self.replicas.engines():
            replica.state.carried = {}
        for address, x in zip(queued.plan.reads, queued.inputs):
            if address.kind == DATA:
                state.at(address).set(self.ops, x)
        self._show(queued, {address: state.at(address).get(self.ops) for address in self._weights})
        errors = (first_failed_check(queued.plan.program, row[4:].reshape(-1, 2)) for row in report)
        error = next(filter(None, errors), None) or divergence.explain_loss(self.solver.net, queued.iteration)
        state.counts = CallCounts(count + 1 for count in queued.position.counts)
        self.solver._checkpoints.go_back(queued.checkpoint, skips_batch=True)
        return error


def _is_history(update: Update, diff: Address) -> bool:
    """Whether the change is the history itself, as in SGD, so that one array serves for both."""
    return update.results[diff] is update.results[diff._replace(kind=HISTORY)]


def for_solver(solver: Solver, last: Accelerated | None) -> Accelerated:
    """`last`, unless other devices or another precision have been chosen since."""
    if last is None or last.replicas.ops != ReplicaSet.chosen_ops():
        return Accelerated(solver)
    return last
