"""The training loop."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from minicaffe import seeds
from minicaffe.backends import devices
from minicaffe.engine.checkpoint import Checkpoints
from minicaffe.engine.report import log_warning
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.paths import AnyPath, PathLike, resolve
from minicaffe.formats.prototxt import read_solver
from minicaffe.formats.snapshots import Snapshots, prefix_of, weights_of
from minicaffe.formats.state import Progress, State, read_state
from minicaffe.log import logger
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import SolverParameter
from minicaffe.solver import divergence, playback, settings, signals
from minicaffe.solver.optimizer import Optimizer
from minicaffe.solver.progress import check_solver_type, progress_of, resume
from minicaffe.solver.scores import log_outputs, run_test

if TYPE_CHECKING:
    from minicaffe.solver.accelerated import Accelerated


class Observer(Protocol):
    def on_step(self, solver: Solver, loss: float, rate: float) -> None: ...

    def on_test(self, solver: Solver, index: int, scores: dict[str, np.ndarray]) -> None: ...


class Solver:
    """Trains the net that a solver file names. `net` stands in for that one, if it is given."""

    fixed_type: ClassVar[str | None] = None

    @staticmethod
    def read(solver_file: AnyPath | Document) -> Document:
        return solver_file if isinstance(solver_file, Document) else read_solver(os.fsdecode(solver_file))

    def __init__(self, solver_file: AnyPath | Document, net: Document | None = None) -> None:
        document = self._document = self.read(solver_file)
        param = self.param = document.message
        if self.fixed_type:
            if param.HasField("type") and param.type != self.fixed_type:
                message = f"this is a {quoted(param.type)} solver, but it was given to {type(self).__name__}"
                raise document.error(message, "type", help="use get_solver, which follows the file")
            param.type = self.fixed_type
        for problem in settings.problems(document):
            raise problem
        if param.random_seed >= 0:
            seeds.seed_new_nets(param.random_seed)
        self._seed, self._replicas = devices.agreed(seeds.next_seed()), devices.choice.replicas
        self._nets = settings.nets(document, net)
        with devices.as_replica(0):
            nets = [Net(*choice, seed=seeds.derive(self._seed, i)) for i, choice in enumerate(self._nets)]
        self.net, *self.test_nets = nets
        self._share_weights()
        for test_net in self.test_nets:
            test_net.is_reviewed = True  # its weights are the train net's
            test_net.parameters.expect_from(self.net.parameters, "the train net")
        for path in (part.strip() for listed in param.weights for part in listed.split(",") if part.strip()):
            logger.info("Finetuning from %s", path)
            self._load(resolve(path, document.folder))
        self._checkpoints, self._lock = Checkpoints(self.net.engine), threading.RLock()
        self._optimizer = Optimizer(self.net, param)
        self._snapshots = Snapshots(prefix_of(document), param.snapshot_format == SolverParameter.HDF5)
        self._resumed_from: str | None = None
        self._iter = self._rate_step = 0
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._losses: deque[float] = deque(maxlen=param.average_loss)
        self._last_display = (0, time.perf_counter())
        self._prepared = self._stop_wanted = self._snapshot_wanted = self._policy_checked = False
        self._votes: set[str] = set()  # requests that several ranks must first hear of
        self._accelerated: Accelerated | None = None
        self._playback: playback.Playback | None = None
        self._saved_iter: int | None = None
        self.observers: list[Observer] = []
        self.stopped_early = False
        self.last_snapshot: tuple[Path, Path] | None = None
        logger.info("Solver scaffolding done.")

    def __repr__(self) -> str:
        return f"<{self.param.type} solver of {self.net.graph.name!r} at iteration {self.iter}>"

    def _share_weights(self) -> None:
        for net in self.test_nets:
            net.share_with(self.net)

    def _load(self, path: PathLike) -> None:
        self.net.copy_from(path)
        shared = {id(blob.data_slot) for _, _, blob in self.net.parameters.learnable}
        for net in self.test_nets:
            if any(id(blob.data_slot) not in shared for _, _, blob in net.parameters.learnable):
                net.copy_from(path)

    @property
    def iter(self) -> int:
        """How many iterations have been made."""
        return self._iter

    @property
    def lr(self) -> float:
        """The rate of the coming iteration."""
        if not self._policy_checked:
            for problem in settings.policy_problems(self._document):
                raise problem
            for warning in settings.warnings(self._document):
                log_warning(warning)
            self._policy_checked = True
        return settings.rate(self.param, self._iter, self._next_rate_step())

    def _next_rate_step(self) -> int:
        return settings.rate_step(self.param, self._iter, self._rate_step)

    def add_callback(self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]) -> None:
        """Call one function as each iteration starts, and the other before its update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Make a net use this solver's weights."""
        net.share_with(self.net)

    def request_stop(self) -> None:
        """Stop once the iteration in hand is done. Safe in a signal handler."""
        if devices.choice.hosts > 1:
            self._votes.add("stop")
        else:
            self._stop_wanted = True

    def request_snapshot(self) -> None:
        """Save once the iteration in hand is done. Safe in a signal handler."""
        if devices.choice.hosts > 1:
            self._votes.add("snapshot")
        else:
            self._snapshot_wanted = True

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self._iter % interval == 0

    # Iterations

    def step(self, iterations: int) -> None:
        """Train for so many iterations, with the tests, log lines and snapshots that fall due.

        Ctrl-C or an error leaves it at a whole iteration.
        """
        with self._lock:
            self._step(iterations)

    def _step(self, iterations: int) -> None:
        param, end, lock = self.param, self._iter + iterations, self.net.engine.lock
        self._losses, self.stopped_early = deque(maxlen=param.average_loss), False
        for net in self.test_nets:  # now, and not after hours at the first test
            net.require_weights()
        if param.snapshot > 0:
            self._prepare_snapshots()
        if gpu := self._on_gpu():
            gpu.replicas.prepare()
        try:
            while self._iter < end:
                rate = self.lr
                tests = self._is_due(param.test_interval) and (self._iter > 0 or param.test_initialization)
                if not tests or self.test_all():
                    if gpu and gpu.can_queue():
                        lock.run_with_sharers(gpu.queue, rate, self._iter + 1 == end)
                    else:
                        self._settle()
                        rate = self.lr if tests else rate  # an observer of the test may have changed it
                        self._notify(lock.run_with_sharers(self._advance, gpu, end, rate), rate)
                    if self._is_due(param.snapshot) or self._snapshot_wanted:
                        self.snapshot()
                if self._stop_wanted:
                    self._settle()
                    self._stop_wanted, self.stopped_early = False, True
                    return
        finally:
            self._settle()

    def _on_gpu(self) -> Accelerated | None:
        if (count := devices.choice.replicas) != self._replicas:
            message = f"{count} devices are chosen, but this solver was made for {self._replicas}"
            raise CaffeError(message, help="call set_device and set_mode_gpu before making the solver")
        if not devices.choice.gpu:
            return None
        from minicaffe.solver.accelerated import for_solver  # it imports JAX

        self._accelerated = for_solver(self, self._accelerated)
        return self._accelerated

    def _settle(self) -> None:
        """Wait for the iterations that a GPU has yet to finish, and raise what they would have raised."""
        if self._accelerated:
            self._accelerated.settle()

    def _notify(self, loss: float, rate: float) -> None:
        for observer in self.observers:
            observer.on_step(self, loss, rate)

    def _advance(self, gpu: Accelerated | None, end: int, rate: float) -> float:
        """By one iteration, or by several if nothing falls due among them. Gives the last loss."""
        stop = playback.quiet_until(self, end) if self._playback else 0
        if self._playback and stop > self._iter and self._playback.is_valid(self):
            loss = self._playback.run(self, stop, rate)
        else:
            self._playback = None
            loss = self._iterate(gpu)
            is_overridden = type(self).apply_update is not Solver.apply_update
            self._playback = None if gpu or is_overridden else playback.of_last_iteration(self)
        if self._is_due(divergence.WEIGHT_CHECK_INTERVAL):
            divergence.check_weights(self.net, self._iter)
        return loss

    def _iterate(self, gpu: Accelerated | None) -> float:
        net, iteration, checkpoint = self.net, self._iter, self._checkpoints.take()
        try:
            net.debug_info = self._is_due(self.param.display) and self.param.debug_info
            net.clear_param_diffs()
            for on_start, _ in self._callbacks:
                on_start()
            loss = gpu.replicas.gradients() if gpu else self._gradients(net)
            self._note_loss(loss)
            for _, on_gradients_ready in self._callbacks:
                on_gradients_ready()
            self.apply_update()
        except BaseException as error:
            if self._iter == iteration:  # a batch that was refused would only be refused again
                self._checkpoints.go_back(checkpoint, skips_batch=isinstance(error, CaffeError))
            raise
        return loss

    def _gradients(self, net: Net) -> float:
        """Add an iteration's gradients to `net`'s diffs, and give its loss."""
        total, last, engine = 0.0, len(net.layers) - 1, net.engine
        as_one = engine.is_one_program and not net.is_observed
        if self.param.iter_size > 1:
            self._optimizer.zero_blank_diffs(engine)  # so that one program serves for every batch
        for _ in range(self.param.iter_size):
            if as_one:
                net.check_ready(0, last)
                total += engine.forward(0, last, True, engine.needs)
            else:
                total += net.forward_range(0, last, training=True)
            if not math.isfinite(total):
                raise divergence.explain_loss(net, self._iter)
            if not as_one:
                net.backward_range(last, 0, training=True)
        return total / self.param.iter_size

    def _note_loss(self, loss: float) -> None:
        self._losses.append(loss)
        if self._is_due(self.param.display):
            self._display()

    def apply_update(self) -> None:
        """Update the weights from the diffs that they hold, and count an iteration."""
        self._on_gpu()
        rate, iteration, before, step = self.lr, self._iter, self._rate_step, self._next_rate_step()

        def count() -> None:
            self._iter, self._rate_step = iteration + 1, step

        norm = self.net.engine.lock.run_with_sharers(self._optimizer.apply, rate, iteration, count)
        self._log_update(iteration, rate, step != before, norm)

    def _log_update(self, iteration: int, rate: float, is_new_step: bool, norm: Any) -> None:
        if is_new_step and self.param.lr_policy == "multistep":
            logger.info("MultiStep Status: Iteration %d, step = %d", iteration, self._rate_step)
        if self.param.display > 0 and iteration % self.param.display == 0:
            logger.info("Iteration %d, lr = %g", iteration, rate)
        if norm is not None:
            self._optimizer.log_clipping(float(norm))

    def _smoothed_loss(self) -> float:
        return sum(self._losses) / len(self._losses)

    def _display(self) -> None:
        (before, then), now = self._last_display, time.perf_counter()
        self._last_display = (self._iter, now)
        speed = f"{(self._iter - before) / (now - then):g} iter/s, {now - then:g}s/{self.param.display} iters"
        logger.info("Iteration %d (%s), loss = %g", self._iter, speed, self._smoothed_loss())
        log_outputs("Train", self.net, {name: self.net.blobs[name].peek() for name in self.net.outputs})

    def solve(self, state_file: AnyPath | None = None) -> None:
        """Train to `max_iter`, after restoring `state_file` if it is given."""
        with signals.deferred(self.request_stop) as received:
            try:
                self._solve(state_file)
                if received and self.param.snapshot > 0 and self._saved_iter != self._iter:
                    self.snapshot()
            finally:
                self._snapshots.unlock()

    def _solve(self, state_file: AnyPath | None) -> None:
        param = self.param
        logger.info("Solving %s", self.net.graph.name)
        logger.info("Learning Rate Policy: %s", param.lr_policy)
        if state_file is not None:
            self.restore(state_file)
        if param.snapshot_after_train:
            self._prepare_snapshots()
        self.step(param.max_iter - self._iter)
        if param.snapshot_after_train and self._saved_iter != self._iter:
            self.snapshot()
        if self.stopped_early:
            logger.info("Optimization stopped early.")
            return
        if self._is_due(param.display):
            self._losses.append(self.net.forward_range(0, len(self.net.layers) - 1))
            logger.info("Iteration %d, loss = %g", self._iter, self._smoothed_loss())
        if self._is_due(param.test_interval):
            self.test_all()
        logger.info("Optimization Done.")

    # Tests

    def test_all(self) -> bool:
        """Run every test net. If a stop comes first, wind them back, for a resumed run to test again."""
        self._settle()
        self._share_weights()
        positions, is_done = [net.engine.position for net in self.test_nets], False
        try:
            is_done = all(self._test(index, net) for index, net in enumerate(self.test_nets))
        finally:
            if not is_done:
                logger.info("Test interrupted.")
                for net, position in zip(self.test_nets, positions):
                    net.engine.position = position
        return is_done

    def _test(self, index: int, net: Net) -> bool:
        logger.info("Iteration %d, Testing net (#%d)", self._iter, index)
        if (scores := run_test(net, self.param, index, lambda: self._stop_wanted)) is None:
            return False
        for observer in self.observers:
            observer.on_test(self, index, scores)
        return True

    # Snapshots

    def _prepare_snapshots(self) -> None:
        if devices.choice.rank:
            return
        if not self._prepared:
            self._snapshots.prepare(self._resumed_from)
            self._prepared = True
        self._snapshots.lock()

    def snapshot(self) -> None:
        """Save the weights, and all that an exact resume needs."""
        with self._lock:
            self._snapshot()

    def _snapshot(self) -> None:
        self._settle()
        self._snapshot_wanted = False
        self._prepare_snapshots()
        divergence.check_weights(self.net, self._iter)
        if devices.choice.rank:  # rank 0 saves for all
            return
        nets = [progress_of(net) for net in (self.net, *self.test_nets)]
        history = [array.peek() for array in self._optimizer.history]
        state = State(self._iter, "", self._rate_step, history, Progress(self.param.type, self._seed, nets))
        layers = self.net.parameters.saved(self.param.snapshot_diff)
        self.last_snapshot = self._snapshots.save(self._iter, self.net.graph.name, layers, state)
        self._saved_iter = self._iter

    def restore(self, state_file: Any) -> None:
        """Go on from a `.solverstate` file, ours or Caffe's."""
        with self._lock:
            self.net.engine.lock.run_with_sharers(self._restore, os.fsdecode(state_file))

    def _restore(self, state_file: str) -> None:
        logger.info("Restoring previous solver status from %s", state_file)
        state, source = read_state(state_file), quoted(state_file)
        check_solver_type(state, self.param.type, source)
        self._optimizer.check_history(state.history, source)
        if state.learned_net:
            self._load(weights_of(state_file, state))
        self._optimizer.load_history(state.history)
        self._iter, self._rate_step = state.iter, state.current_step
        self._last_display = (self._iter, time.perf_counter())
        self._prepared, self._resumed_from, self._saved_iter = False, state_file, None
        if state.progress:
            self._seed = state.progress.seed
            for index, (net, progress) in enumerate(zip((self.net, *self.test_nets), state.progress.nets)):
                with devices.as_replica(0):
                    resume(net, seeds.derive(self._seed, index), progress)
