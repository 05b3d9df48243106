"""Iterations on the CPU that repeat the last: its two tapes are played, with no Python for each parameter.

An ordinary iteration clears the diffs, points them at its gradients, and then at its update. The next finds
everything where it left it, so here only the values change, and the versions once the run is over.
"""

from __future__ import annotations

import math
import operator
import time
from typing import TYPE_CHECKING

from minicaffe.engine.eager import DataSource
from minicaffe.engine.replay import Replay
from minicaffe.engine.segment import Segment
from minicaffe.errors import CaffeError
from minicaffe.solver import divergence, settings
from minicaffe.synced_array import PARAMETER_CHANGES, SyncedArray, condition

if TYPE_CHECKING:
    from minicaffe.solver.solver import Solver

LONGEST_RUN = 1e-3  # seconds, after which other threads get a turn at the nets

_has_live_view = operator.attrgetter("has_live_view")


def of_last_iteration(solver: Solver) -> Playback | None:
    """If the one that has just ended can be played again."""
    net, engine = solver.net, solver.net.engine
    if not engine.is_one_program or solver._callbacks or net.is_observed or solver.param.iter_size > 1:
        return None
    *sources, segment = engine.forward_parts(0, len(net.layers) - 1)
    if not (isinstance(segment, Segment) and solver._optimizer.last_update.transaction.can_repeat):
        return None
    own = [source for source in sources if isinstance(source, DataSource)]  # a script's could do anything
    arrays = _parameter_arrays(solver)
    if len(own) < len(sources) or any(map(_has_live_view, arrays)) or not all(x.is_param for x in arrays):
        return None
    replay = segment.start_replay(stores=False)
    return Playback(solver, own, segment, replay, arrays) if replay else None


def quiet_until(solver: Solver, end: int) -> int:
    """The first iteration that logs, or that must wait for a test, a snapshot, a check or an observer."""
    param, now = solver.param, solver._iter
    step_down = settings.next_step_down(param, now, solver._rate_step)
    if step_down == now or solver._is_due(param.display):
        return now
    if solver.observers or end == now + 1:
        return now + 1
    intervals = param.display, param.test_interval, param.snapshot, divergence.WEIGHT_CHECK_INTERVAL
    return int(min(end, step_down, *((now // every + 1) * every for every in intervals if every > 0)))


def _parameter_arrays(solver: Solver) -> list[SyncedArray]:
    blobs = [blob for own in solver.net.engine.state.params for blob in own]
    return [*(x.data_slot for x in blobs), *(x.diff_slot for x in blobs), *solver._optimizer.history]


class Playback:
    """It is given its solver in each call, so that a solver is freed as soon as it is dropped."""

    def __init__(
        self,
        solver: Solver,
        sources: list[DataSource],
        segment: Segment,
        replay: Replay,
        arrays: list[SyncedArray],
    ) -> None:
        self._sources, self._segment, self._replay, self._arrays = sources, segment, replay, arrays
        self._update, self._constants = solver._optimizer.last_update, solver._optimizer.constants()
        self._statistics = list(map(replay.state.at, replay.plan.assigned))
        self._note_parameters()

    def _note_parameters(self) -> None:
        self._checked, self._conditions = PARAMETER_CHANGES.latest, list(map(condition, self._arrays))

    def _parameters_are_untouched(self, solver: Solver) -> bool:
        if (latest := PARAMETER_CHANGES.latest) != self._checked:
            if list(map(condition, _parameter_arrays(solver))) != self._conditions:
                return False
            self._checked = latest
        return True

    def is_valid(self, solver: Solver) -> bool:
        net, replay = solver.net, self._replay
        return (
            replay.state.replay is replay
            and not (solver._callbacks or net.is_observed)
            and net.engine.executor() is replay.plan.executor
            and solver._optimizer.constants() == self._constants
            and self._parameters_are_untouched(solver)
        )

    def run(self, solver: Solver, stop: int, rate: float) -> float:
        """One iteration at that `rate`, and perhaps more, up to `stop`. Gives the last one's loss."""
        transaction, optimizer = self._update.transaction, solver._optimizer
        first, checkpoint = solver._iter, solver._checkpoints.take()
        if solver._checkpoints.has_statistics:  # which would have to be saved for each
            stop = first + 1
        rate_varies = stop > first + 1 and not settings.is_stepwise(solver.param, first)
        ops, deadline, begun = self._replay.plan.executor.ops, time.perf_counter() + LONGEST_RUN, first - 1
        sets_each_rate, norm = rate_varies or optimizer.corrects_rate, self._update.norm
        optimizer.set_rates(rate, first)
        try:
            for iteration in range(first, stop):
                transaction.prepare_again()
                begun = iteration
                for source in self._sources:
                    source.forward(ops)
                if (loss := self._replay.run()) is None:
                    return self._finish_otherwise(solver)
                if not math.isfinite(loss):
                    raise divergence.explain_loss(solver.net, iteration)
                solver._losses.append(loss)
                if sets_each_rate:
                    optimizer.set_rates(solver.lr if rate_varies else rate, iteration)
                transaction.commit()
                solver._iter = iteration + 1
                if norm and (outputs := transaction.outputs):
                    optimizer.log_clipping(float(outputs[norm]))
                is_wanted_back = solver._stop_wanted or solver._snapshot_wanted
                if (
                    is_wanted_back
                    or PARAMETER_CHANGES.latest != self._checked
                    or time.perf_counter() > deadline
                ):
                    break
            is_untouched = self._parameters_are_untouched(solver)
            self._touch_parameters()
            if is_untouched:
                self._note_parameters()
        except BaseException as error:
            self._touch_parameters()
            if transaction.outputs is not None:
                solver._iter = begun + 1
            elif solver._iter == begun:
                solver._checkpoints.go_back(checkpoint, isinstance(error, CaffeError), begun - first)
            raise
        assert loss is not None
        return loss

    def _touch_parameters(self) -> None:
        """As a pass and an update do. It may be interrupted, and done again."""
        if self._statistics:
            for synced in self._statistics:
                synced.touch()
            self._segment.binding.restamp()
            self._replay.record.param_stamps = self._segment.binding.stamps
        for synced, _ in self._update.targets:
            synced.touch()

    def _finish_otherwise(self, solver: Solver) -> float:
        """The iteration whose batch has been brought, and needs another plan."""
        engine = solver.net.engine
        self._touch_parameters()
        engine.state.clear_param_diffs()
        loss = self._segment.forward(engine.executor(), True, engine.needs)
        if not math.isfinite(loss):
            raise divergence.explain_loss(solver.net, solver._iter)
        solver._losses.append(loss)
        solver.apply_update()
        return loss
