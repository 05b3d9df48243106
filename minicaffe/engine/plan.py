"""A program for one trace and one set of kept values, with the way that it is fed and shown."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Ops
from minicaffe.engine.binding import Binding
from minicaffe.engine.execution import Execution
from minicaffe.engine.state import NetState
from minicaffe.executors.base import Executor
from minicaffe.program import passes, rebuilding
from minicaffe.program.interpreter import Arrays
from minicaffe.program.ir import DATA, DIFF, KEYS, LOSS, PARAM, PARAM_DIFF, STATE, Address, Program, Value
from minicaffe.program.lower import Trace
from minicaffe.synced_array import UNSTABLE, Changes, Snapshot, SyncedArray


class Wants(NamedTuple):
    """What a program must give, besides its loss, states and gradients."""

    blobs: Collection[Address] | None  # None for all
    names: set[Any]  # of values that were read after earlier passes
    given: Collection[Value] = ()  # what a backward pass takes from forward's, and need not compute
    tick: Callable[..., None] | None = None  # to be called after each layer


class Pass:
    """What the engine remembers of a run, so that it can tell later what has been edited since."""

    __slots__ = ("execution", "input_stamps", "param_stamps", "plan")

    def __init__(self, plan: Plan, execution: Execution, input_stamps: list[int]) -> None:
        self.plan, self.execution, self.input_stamps = plan, execution, input_stamps
        self.param_stamps: list[int] = []

    def copy_of(self, synced: SyncedArray) -> Array | None:
        """Its own copy of what an input blob holds now, if it has one."""
        for index, read in self.plan.data_inputs:
            value = self.plan.copied[index]
            if read is synced and (self.input_stamps[index], value.shape) == (synced.version, synced.shape):
                return self.execution.arrays[value]
        return None

    def changed_blobs(self) -> set[SyncedArray]:
        plan, execution = self.plan, self.execution
        changed = {synced for i, synced in plan.data_inputs if synced.version != self.input_stamps[i]}
        for synced in plan.data:
            if (synced.source is not execution or synced.host_may_be_dirty) and not synced.comes_from(
                execution
            ):
                changed.add(synced)
        return changed

    def changed_params(self) -> set[int]:
        """The nodes that have some."""
        binding = self.plan.binding
        if binding.stamps is self.param_stamps and binding.is_current():
            return set()
        versions = binding.versions()
        stamps = self.param_stamps or [UNSTABLE] * len(versions)
        return {node.index for (node, _), now, then in zip(binding.parts, versions, stamps) if now != then}


class Plan:
    def __init__(
        self, state: NetState, binding: Binding, executor: Executor, trace: Trace, wants: Wants
    ) -> None:
        self.binding, self.executor, self.trace, self.keep = binding, executor, trace, wants.names
        self.kept_names = len(wants.names)
        results = {address: value for address, value in trace.results.items() if value}
        self.loss = results.get(Address(LOSS))
        self.assigned = frozenset(address for address in results if address.kind == PARAM)
        self.program, self._snapshots, self._guarded = self._optimized(results, wants)

        inputs = self.program.inputs
        own = {x.value for x in trace.inputs.values()}
        # A rebuild may need an input that the program itself does not.
        read = inputs if wants.blobs is None else [x.value for x in trace.inputs.values()]
        self.copied = [value for value in read if value in own and _address(value).kind != PARAM_DIFF]
        self.reads = list(map(_address, self.copied))
        self._totals = [value for value in inputs if value in own and _address(value).kind == PARAM_DIFF]
        is_given = wants.given.__contains__
        self.foreign = [v for v in inputs if v not in own and (not v.params or is_given(v))]
        self._prepared = self._prepare(state, [v for v in inputs if v.params and not is_given(v)])
        self.pinned = [*self._live, *self._prepared, *self.foreign, *self._totals]
        self.executable = executor.compile(self.program, self.copied, self.pinned, self._prepared)

        kept = {*self.program.outputs, *self.copied}
        blobs = [(state.at(a), v) for a, v in trace.results.items() if a.kind in (DATA, DIFF)]
        self.data = dict.fromkeys(state.at(address) for address in results if address.kind == DATA)
        sources = ((i, state.at(address)) for i, address in enumerate(self.reads) if address.kind == DATA)
        self.data_inputs = [(i, synced) for i, synced in sources if synced not in self.data]
        self._kept = [(synced, value) for synced, value in blobs if value in kept]
        self._lazy = [(synced, value) for synced, value in blobs if value and value not in kept]
        self._lazy_changes, self._lazy_shown = Changes(), UNSTABLE
        self._watched = [synced for synced, _ in self._kept]
        self._cleared = [synced for synced, value in blobs if value is None]
        self._views = [(state.blobs[blob], shape) for blob, shape in trace.views.items()]
        self.to_params = [(a, v) for a, v in results.items() if a.kind in (PARAM, PARAM_DIFF)]
        self.states = [(a, v) for a, v in results.items() if a.kind == STATE]
        self._array_epoch, self._weights = -1, list[Array]()
        self._past: Mapping[Value, Snapshot | Value] = {}
        self._last: Callable[[], Execution | None] = lambda: None

    def _optimized(
        self, results: Mapping[Address, Value], wants: Wants
    ) -> tuple[Program, dict[Value, Value], Collection[Value]]:
        """The program; the copies that it makes of parameters; and all those that a rebuild may read."""
        trace, executor, changing = self.trace, self.executor, self.binding.changing | self.assigned
        keeps_all = wants.blobs is None or executor.is_plain
        blobs = {value for address, value in results.items() if address.kind in (DATA, DIFF)}
        outputs = [
            value
            for address, value in results.items()
            if keeps_all or address.kind not in (DATA, DIFF) or address in (wants.blobs or ())
        ]
        if wants.names:
            outputs += [
                value for value, name in trace.names.items() if name in wants.names and not value.params
            ]
        gradients = set() if wants.tick else _gradients(trace, results) - blobs  # no update will be timed
        program = passes.eliminate_dead_code(trace.ops, outputs, wants.given)
        snapshots: dict[Value, Value] = {}
        guarded: Collection[Value] = ()
        if executor.ops.compiles or wants.blobs is None:  # its parameters never change, or nothing is rebuilt
            program = executor.optimize(program, gradients)
        else:
            optimize = functools.partial(executor.optimize, gradients=gradients)
            program, guarded = rebuilding.protect(trace, program, optimize, changing, bool(self.assigned))
            program, snapshots = rebuilding.copy_params(
                program, [v for v in guarded if v.address in changing]
            )
        program = passes.write_last(program)
        if wants.tick:
            program = passes.insert_ticks(program, wants.tick)
        if not executor.ops.compiles:
            self._ahead, program = passes.split_preparation(program, changing, wants.given)
        return program, snapshots, guarded

    def _prepare(self, state: NetState, weights: list[Value]) -> Arrays:
        """Compute what depends only on steady parameters. The others are `_live`."""
        prepared: Arrays = {}
        if not self.executor.ops.compiles:
            self.executor.note_versions(
                {address: state.at(address).version for address in self.binding.arrays}
            )
            prepared = self.executor.prepare(self._ahead, self.binding.arrays)
        self._live = [value for value in weights if value not in prepared]
        return {value: prepared[value] for value in weights if value in prepared}

    def text(self, state: NetState) -> str:
        ahead = "" if self.executor.ops.compiles or not self._ahead.ops else self._ahead.text(state.label)
        return (
            f"# When the weights have changed\n{ahead}\n\n" if ahead else ""
        ) + f"# Each pass\n{self.program.text(state.label)}"

    # Running

    def read_inputs(self, state: NetState, ops: Ops) -> tuple[list[Array], list[int]]:
        """The arrays that are copied, and their stamps."""
        arrays, stamps = [], []
        for (kind, index, part), value in zip(self.reads, self.copied):
            if kind == DATA:
                blob = state.blobs[index]
                stamps.append(blob.data_slot.stamp)
                arrays.append(blob.get(ops))
            elif kind == DIFF:
                arrays.append(state.diff(index, value.shape, ops))
                stamps.append(state.blobs[index].diff_slot.stamp)
            else:
                stamps.append(UNSTABLE)
                if kind == KEYS:
                    arrays.append(self.keys(state, ops))
                else:
                    arrays.append(ops.asarray(state.carried[index][part]))
        return arrays, stamps

    def keys(self, state: NetState, ops: Ops) -> np.ndarray:
        return np.array([state.key(node, ops) for node in self.trace.random_nodes])

    def _bind_weights(self, state: NetState, ops: Ops) -> None:
        binding = self.binding
        self._weights = [*(binding.arrays[_address(value)] for value in self._live), *self._prepared.values()]
        past: dict[Value, Snapshot | Value] = {}
        for value in self.trace.params:
            if value in self._snapshots:
                past[value] = self._snapshots[value]
            elif value in self._guarded:
                past[value] = state.at(_address(value)).snapshot(ops)
            else:
                past[value] = Snapshot(binding.arrays[_address(value)])
        self._past, self._array_epoch = past, binding.array_epoch

    def run(self, state: NetState, remember: Callable[[Pass], None], foreign: Sequence[Array] = ()) -> Arrays:
        """`remember` is called before the work begins, so that the last pass's memory is free by then."""
        ops = self.executor.ops
        if self._array_epoch != self.binding.array_epoch:
            self._bind_weights(state, ops)
        pinned = self._weights
        if foreign or self._totals:
            pinned = [*pinned, *foreign, *[_total(state, value, ops) for value in self._totals]]
        for address in self.assigned:
            state.at(address).writable(ops)
        copied, stamps = self.read_inputs(state, ops)
        arrays = self.executable.stage(copied, stamps, pinned)
        del copied
        execution = self._last()
        if is_new := execution is None or execution.arrays is not arrays:
            execution = Execution(self.trace, self.executor, arrays, self._past, self.keep)
            self._last = weakref.ref(execution)
        assert execution is not None
        execution.rebuilt = {}
        record, watched = Pass(self, execution, stamps), list[SyncedArray]()
        try:
            watched = self.show(execution, is_new)
            remember(record)
            self.executable.run(arrays)
            self.store(state, record)
        except BaseException:
            self.abandon(state, execution)
            raise
        finally:
            for synced in watched:
                synced.update_view()
        return arrays

    def show(self, execution: Execution, is_new: bool) -> list[SyncedArray]:
        """Make the blobs show `execution`. Gives those that may have a live view."""
        watched = self._watched
        for synced, value in self._kept:
            synced.defer(execution, value, value.shape)
        # The others still point to a tape's execution, which it uses again, unless someone has touched them.
        if is_new or self._lazy_changes.latest != self._lazy_shown:
            changes, self._lazy_shown = self._lazy_changes, UNSTABLE
            for synced, value in self._lazy:
                synced.defer(execution, value, value.shape)
                synced.changes = changes
            if viewed := [synced for synced, _ in self._lazy if synced.has_live_view]:
                watched = watched + viewed
            else:
                self._lazy_shown = changes.latest
        for synced in self._cleared:
            synced.clear()
        for blob, shape in self._views:
            blob.own_shape = shape
        return watched

    def store(self, state: NetState, record: Pass) -> None:
        """Put the statistics, gradients and states that a run gave in their places."""
        ops, arrays = self.executor.ops, record.execution.arrays
        for address, value in self.to_params:
            state.at(address).set(ops, arrays[value])
        if self.assigned and not ops.compiles:
            self.binding.restamp()
        record.param_stamps = self.binding.stamps
        if self.states:
            state.carried = state.carried | carried_states(self.states, lambda value: ops.copy(arrays[value]))

    def abandon(self, state: NetState, execution: Execution) -> None:
        """After a failure only the inputs are sound. A forward pass's blobs can be rebuilt from them."""
        ops, state.replay = self.executor.ops, None
        execution.arrays = {value: execution.arrays[value] for value in self.copied}
        self.executable.release()
        if self.foreign:
            for synced, _ in self._kept:
                synced.clear()
        else:
            execution.params = {
                value: _snapshot(state.at(_address(value)), ops) for value in self.trace.params
            }


def carried_states(
    results: Iterable[tuple[Address, Value]], fetch: Callable[[Value], Array]
) -> dict[int, list[Array]]:
    states: dict[int, list[Array]] = {}
    for address, value in results:
        states.setdefault(address.index, []).append(fetch(value))
    return states


def _address(value: Value) -> Address:
    assert value.address is not None
    return value.address


def _snapshot(synced: SyncedArray, ops: Ops) -> Snapshot:
    return Snapshot(ops.copy(synced.get(ops))) if synced.has_live_view else synced.snapshot(ops)


def _total(state: NetState, value: Value, ops: Ops) -> Array:
    _, node, part = _address(value)
    if (synced := state.params[node][part].diff_slot).shape != value.shape:
        synced.resize(value.shape)
    return synced.writable(ops)


def _gradients(trace: Trace, results: Mapping[Address, Value]) -> set[Value]:
    totals = [value for address, value in results.items() if address.kind == PARAM_DIFF]
    sums = ((value, trace.producers.get(value)) for value in totals)
    return {op.args[1] if op and op.kind == "accumulate" else value for value, op in sums}
