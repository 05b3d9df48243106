"""A segment's last pass again, when nothing has changed but the values of its inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from minicaffe.engine.plan import Pass
from minicaffe.engine.state import NetState
from minicaffe.program.ir import DATA, KEYS, PARAM_DIFF, STATE
from minicaffe.synced_array import SyncedArray


def can_replay(state: NetState, record: Pass) -> bool:
    plan = record.plan
    return (
        plan.executable.can_replay(record.execution.arrays)
        and not plan.states
        and not any(
            kind == STATE or (kind == DATA and state.blobs[index].own_shape is not None)
            for kind, index, _ in plan.reads
        )
    )


class Replay:
    """It leaves the net's record of that pass in place, and so is valid only while that is the latest.

    Its user must know that the parameters are where they were, and that the steady ones are unchanged. Unless
    it `stores` statistics and gradients in their blobs, that is left to its user too.
    """

    def __init__(self, state: NetState, record: Pass, nodes: frozenset[int], stores: bool = True) -> None:
        plan, arrays = record.plan, record.execution.arrays
        self.plan = plan
        self.state, self.record, self._nodes = state, record, nodes  # of which it counts a forward call
        self.backward: tuple[Hashable, Replay] | None = None  # the pass that follows this one, by its key
        self._inputs = [
            (index, state.at(address), value.shape)
            for index, (address, value) in enumerate(zip(plan.reads, plan.copied))
            if address.kind != KEYS
        ]
        self._keys = [index for index, address in enumerate(plan.reads) if address.kind == KEYS]
        self._loss = None if plan.loss is None else arrays[plan.loss]
        totals = {value.address for value in plan.pinned}
        # Each place that it stores to, with the array that it writes in place, if it does.
        self._targets = [
            (address, None if address.kind == PARAM_DIFF and address not in totals else arrays[value])
            for address, value in (plan.to_params if stores else ())
        ]

    def _targets_are_ready(self) -> bool:
        at, ops = self.state.at, self.plan.executor.ops
        for address, array in self._targets:
            synced = at(address)
            if synced.is_blank != (array is None) or not (array is None or synced.writable(ops) is array):
                return False
        return True

    def run(self) -> float | None:
        """Gives the loss, or None if the pass needs another plan or another tape."""
        plan, execution, stamps = self.plan, self.record.execution, self.record.input_stamps
        executable, ops = plan.executable, plan.executor.ops
        if len(plan.keep) != plan.kept_names or not executable.can_replay(execution.arrays):
            return None
        if self._targets and not self._targets_are_ready():
            return None
        news = []  # all are read before any is replaced, since one may have to be rebuilt
        watched: Sequence[SyncedArray] = ()
        for index, synced, shape in self._inputs:
            if synced.version != stamps[index]:
                if synced.shape != shape:
                    return None
                news.append((index, synced.stamp, synced.get(ops)))
        try:
            for index, stamp, array in news:
                if not executable.restage(index, array, stamp):
                    return None
                stamps[index] = stamp
            for index in self._keys:
                executable.restage(index, plan.keys(self.state, ops), stamps[index])
            if execution.rebuilt:
                execution.rebuilt = {}
            watched = plan.show(execution, False)
            executable.run(execution.arrays)
            if self._targets:
                plan.store(self.state, self.record)
        except BaseException:
            plan.abandon(self.state, execution)
            raise
        finally:
            for synced in watched:
                synced.update_view()
        if self._nodes:
            self.state.counts.add_pass(self._nodes)
        return 0.0 if self._loss is None else float(self._loss)
