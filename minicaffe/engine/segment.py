"""A run of layers that can be traced, with its programs for each shape and kind of pass."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from minicaffe.backends.ops import Shape
from minicaffe.engine.binding import Binding
from minicaffe.engine.plan import Pass, Plan, Wants
from minicaffe.engine.replay import Replay, can_replay
from minicaffe.engine.state import NetState
from minicaffe.executors.base import Executor
from minicaffe.graph import Node
from minicaffe.program import dense_filters, rewrites
from minicaffe.program.ir import DATA, PARAM_DIFF, STATE, Address, Value
from minicaffe.program.lower import Edits, Lowering, Needs, Trace
from minicaffe.program.trace import Tracer
from minicaffe.proto.caffe_pb2 import TEST

FEW_PLANS = 32  # from then on, a plan is kept only when it is asked for again
MOST_PLANS = 128  # of one kind, in one segment
MOST_HELD_BYTES = 1 << 28  # by those of them that did not run last

_shape = operator.attrgetter("shape")
_is_blank = operator.attrgetter("diff_slot.is_blank")
_NO_EDITS = Edits()


class Request(NamedTuple):
    """What decides a trace, and so the key of its plan."""

    executor: Executor
    layout_epoch: int  # of the parameters' shapes and sharing
    shapes: tuple[Shape, ...]  # of the blobs that it reads
    states: tuple[tuple[Address, Shape], ...] = ()
    exact: frozenset[int] = frozenset()  # the nodes that must not use Winograd's algorithm
    blank_diffs: tuple[bool, ...] = ()  # of the parameters: gradients are added to the others
    needs: Hashable = None
    forward: tuple[Trace | None, ...] = ()  # for a backward pass: that of each node, or one for all
    edits: Edits = _NO_EDITS


class PlanCache:
    """The traces that were used most recently, their plans, and the names of the values to keep."""

    def __init__(self) -> None:
        self.traces: OrderedDict[Request, Trace] = OrderedDict()
        self.plans: dict[Request, Plan] = {}
        self.keep: set[Any] = set()
        self._seen: set[int] = set()  # the hashes of requests that were not kept
        self._steady_epoch = 0
        self._last: Plan | None = None
        self._last_held = 0  # by that plan, when it became the last

    def find(self, request: Request, steady_epoch: int) -> Plan | None:
        if steady_epoch != self._steady_epoch:  # they hold what was made of the old weights
            self.plans, self._last, self._steady_epoch = {}, None, steady_epoch
        plan = self.plans.get(request)
        if plan is None or plan.kept_names != len(self.keep):
            return None
        if plan is not self._last:
            self._use(request, plan)
        return plan

    def add(self, request: Request, plan: Plan) -> Plan:
        if len(self.traces) >= FEW_PLANS and request not in self.traces and self._is_new(request):
            return plan
        if stale := self.plans.get(request):
            stale.executable.release()
        self.traces[request], self.plans[request] = plan.trace, plan
        self._use(request, plan)
        if len(self.traces) > MOST_PLANS:
            self.plans.pop(self.traces.popitem(last=False)[0], None)
        return plan

    def _is_new(self, request: Request) -> bool:
        """Shapes that never come again would push out those that do, and burden the garbage collector."""
        if (key := hash(request)) in self._seen:
            return False
        if len(self._seen) > 16 * MOST_PLANS:
            self._seen.clear()
        self._seen.add(key)
        return True

    def _use(self, request: Request, plan: Plan) -> None:
        self.traces.move_to_end(request)
        if self._last and self._last.executable.held_bytes > self._last_held:
            held = 0
            for other in filter(None, map(self.plans.get, list(self.traces)[-2::-1])):
                held += other.executable.held_bytes
                if held > MOST_HELD_BYTES:
                    other.executable.release()
        self._last, self._last_held = plan, plan.executable.held_bytes


class Segment:
    def __init__(
        self, state: NetState, nodes: Sequence[Node], tick: Callable[..., None] | None = None
    ) -> None:
        self.state, self.nodes, self.tick = state, nodes, tick
        self.binding = Binding(state, nodes)
        self._forward, self._step, self._backward = PlanCache(), PlanCache(), PlanCache()
        self._span = slice(nodes[0].index, nodes[-1].index + 1)
        self._indices = frozenset(node.index for node in nodes)
        self._bottoms = _read_first(nodes)
        self.bottom_blobs = [state.blobs[blob] for blob in self._bottoms]
        roles = state.roles
        self._writers = {b: node.index for node in nodes for b in node.top_ids if b in roles.in_place}
        later = (blob for node in state.graph.nodes[self._span.stop :] for blob in node.bottom_ids)
        wanted = {*roles.outputs, *later, *nodes[-1].top_ids}
        self._wanted = {Address(DATA, roles.roots[blob]) for blob in wanted}
        self._exact = roles.feeding_steps.intersection(self._indices)

    def _lowering(self, request: Request, blobs: Iterable[int]) -> Lowering:
        state, executor = self.state, request.executor
        rules = rewrites.INFERENCE if state.graph.phase == TEST else rewrites.TRAINING
        if executor.is_plain:
            rules = {}
        elif state.graph.phase != TEST and not executor.ops.compiles:
            rules = rules | dense_filters.REWRITES
        shapes = dict(zip((Address(DATA, blob) for blob in blobs), request.shapes))
        shapes |= self.binding.shapes | dict(request.states)
        return Lowering(
            state.graph, state.roles, state.owners, Tracer(state.dtype, state.weight_ops, rules), shapes
        )

    def _blank_diffs(self) -> tuple[bool, ...]:
        return tuple(map(_is_blank, self.binding.blobs()))

    def _accumulating(self, request: Request) -> set[Address]:
        owners, blanks = self.state.owners, zip(self.binding.parts, request.blank_diffs)
        return {Address(PARAM_DIFF, *owners[node.index][part]) for (node, part), blank in blanks if not blank}

    # Forward, alone or as a training step's with backward

    def forward_plan(self, executor: Executor, training: bool = False, needs: Needs | None = None) -> Plan:
        """Given `needs`, the program runs backward too."""
        state, binding = self.state, self.binding
        binding.refresh(state, executor.ops, training)
        states = tuple(self._state_shapes()) if state.carried else ()
        exact = _NO_NODES if executor.ops.compiles else binding.counting_nodes(state, training)
        blanks = self._blank_diffs() if needs else ()
        shapes = tuple(map(_shape, self.bottom_blobs))
        request = Request(executor, binding.layout_epoch, shapes, states, exact, blanks)
        cache = self._step if needs else self._forward
        if plan := cache.find(request, binding.steady_epoch):
            return plan
        if (trace := cache.traces.get(request)) is None:
            lowering = self._lowering(request, self._bottoms)
            with lowering.tracer.tracing():
                lowering.forward(self.nodes, exact | self._exact)
                if needs:
                    lowering.backward(_backward_order(self.nodes, needs), needs, self._accumulating(request))
            trace = executor.specialize(lowering.trace, state.graph.phase == TEST)
        return cache.add(
            request, Plan(state, binding, executor, trace, Wants(self._wanted, cache.keep, (), self.tick))
        )

    def _state_shapes(self) -> Iterable[tuple[Address, Shape]]:
        for node, arrays in self.state.carried.items():
            if self._span.start <= node < self._span.stop:
                yield from ((Address(STATE, node, part), array.shape) for part, array in enumerate(arrays))

    def forward(self, executor: Executor, training: bool = False, needs: Needs | None = None) -> float:
        state, binding = self.state, self.binding
        if (
            (replay := state.replay)
            and replay.plan.binding is binding
            and replay.plan.executor is executor
            and not (training or needs or binding.changing)
            and replay.record.param_stamps is binding.stamps
            and binding.is_current()
            and (loss := replay.run()) is not None
        ):
            return loss
        replay = state.replay = None
        plan = self.forward_plan(executor, training, needs)
        is_repeat = state.last_plan is plan
        arrays = plan.run(state, self.remember)
        state.counts.add_pass(self._indices)
        if is_repeat and not (training or needs or binding.changing):
            self.start_replay(stores=True)
        return 0.0 if plan.loss is None else float(arrays[plan.loss])

    def start_replay(self, stores: bool) -> Replay | None:
        """Of the pass that it has just run."""
        state, record = self.state, self.state.latest[self._span.start]
        replay = state.replay = (
            Replay(state, record, self._indices, stores) if can_replay(state, record) else None
        )
        return replay

    def remember(self, record: Pass) -> None:
        state = self.state
        state.replay, state.last_plan = None, record.plan
        state.latest[self._span] = [record] * (self._span.stop - self._span.start)
        state.writers.update(self._writers)

    # Backward on its own. It keeps every diff, since the forward pass that it read may be replaced.

    def records(self) -> list[Pass]:
        """The forward passes in which its layers last ran."""
        return list(filter(None, dict.fromkeys(self.state.latest[self._span])))

    def backward_plan(self, executor: Executor, needs: Needs, training: bool) -> tuple[Plan, list[Pass]]:
        """And the forward passes that it reads."""
        state, binding = self.state, self.binding
        latest = state.latest[self._span]
        records = self.records()
        edits, blobs = self._edits(records, needs)
        is_one = len(records) == 1 and None not in latest
        traces = (records[0].plan.trace,) if is_one else tuple([x and x.plan.trace for x in latest])
        binding.refresh(state, executor.ops, training)
        shapes = tuple([state.blobs[blob].shape for blob in blobs]) if blobs else ()
        request = Request(
            executor, binding.layout_epoch, shapes, (), _NO_NODES, self._blank_diffs(), needs, traces, edits
        )
        if plan := self._backward.find(request, binding.steady_epoch):
            return plan, records
        if (trace := self._backward.traces.get(request)) is None:
            nodes = _backward_order(self.nodes, needs)
            earlier = {
                node.index: record.plan.trace for node in nodes if (record := state.latest[node.index])
            }
            lowering = self._lowering(request, blobs)
            with lowering.tracer.tracing():
                lowering.resume(nodes[::-1], earlier, edits)
                lowering.backward(nodes, needs, self._accumulating(request))
            trace = executor.specialize(lowering.trace, state.graph.phase == TEST)
        wants = Wants(None, self._backward.keep, self._outdated(records, edits), self.tick)
        return self._backward.add(request, Plan(state, binding, executor, trace, wants)), records

    def _edits(self, records: Sequence[Pass], needs: Needs) -> tuple[Edits, list[int]]:
        """And the blobs that backward must read as they are now."""
        state, changes, is_edited = self.state, {}, None in self.state.latest[self._span]
        for record in records:
            changes[record] = found = record.changed_blobs(), record.changed_params()
            is_edited |= any(found)
        if not is_edited:
            return _NO_EDITS, []
        bottoms, tops, latest = set[tuple[int, int]](), set[int](), state.latest
        params = {n.index for n in self.nodes if latest[n.index] and n.index in changes[latest[n.index]][1]}
        for node in _backward_order(self.nodes, needs):
            if (record := state.latest[node.index]) is None:
                bottoms.update((node.index, blob) for blob in node.bottom_ids)
                continue
            changed = changes[record][0]
            for part, blob in enumerate(node.bottom_ids):
                if state.blobs[blob].data_slot in changed and not state.is_hidden(node, part):
                    bottoms.add((node.index, blob))
            if node.layer.saves_top and state.blobs[top := node.top_ids[0]].data_slot in changed:
                tops.update([node.index] * (state.writers.get(top, node.index) == node.index))
        blobs = {blob for _, blob in bottoms} | {state.graph.nodes[index].top_ids[0] for index in tops}
        return Edits(frozenset(bottoms), frozenset(params), frozenset(tops)), sorted(blobs)

    def _outdated(self, records: Sequence[Pass], edits: Edits) -> set[Value]:
        """What forward made of parameters alone, unless backward has the same ones to make it from."""
        outdated: set[Value] = set()
        for record in records:
            plan, calls = record.plan, record.plan.trace.calls
            nodes = {node.index for node in self.nodes if self.state.latest[node.index] is record}
            same, edited = (
                {x.value.address for node in some if node in calls for x in calls[node].params}
                for some in (nodes, edits.params)
            )
            same -= edited | plan.assigned
            values = [*plan.trace.producers, *plan.trace.params]
            outdated.update(value for value in values if value.params and not value.params <= same)
        return outdated

    def backward(self, executor: Executor, needs: Needs, training: bool = False) -> None:
        state, key = self.state, (self, executor, needs, training)
        if ahead := state.replay:
            known, again = ahead.backward or (None, None)
            if again and known == key and _is_unedited(ahead.record) and again.run() is not None:
                return
            ahead.backward = None
        plan, records = self.backward_plan(executor, needs, training)
        if len(records) == 1:
            execution = records[0].execution
            foreign = execution.fetch_all(plan.foreign)
            is_taped = records[0].plan.executable.can_replay(execution.arrays) and not execution.rebuilt
        else:
            foreign = [_provider(records, value).execution.fetch(value) for value in plan.foreign]
            is_taped = False
        plan.executable.pinned_will_stay, own = is_taped, list[Pass]()
        plan.run(state, own.append, foreign)
        follows = ahead and is_taped and ahead.plan.binding is self.binding and _is_unedited(ahead.record)
        if ahead and follows and can_replay(state, own[0]):
            ahead.backward = key, Replay(state, own[0], _NO_NODES)


_NO_NODES: frozenset[int] = frozenset()


def _is_unedited(record: Pass) -> bool:
    return not (record.changed_blobs() or record.changed_params())


def _provider(records: Sequence[Pass], value: Value) -> Pass:
    return next(record for record in records if record.plan.trace.has(value))


def _backward_order(nodes: Sequence[Node], needs: Needs) -> list[Node]:
    return [node for node in reversed(nodes) if any(needs[node.index])]


def _read_first(nodes: Sequence[Node]) -> list[int]:
    """The blobs whose data comes from outside."""
    read: dict[int, None] = {}
    written: set[int] = set()
    for node in nodes:
        blobs = node.bottom_ids + (node.top_ids if node.layer.keeps_tops and any(node.loss_weights) else [])
        read.update(dict.fromkeys(blob for blob in blobs if blob not in written))
        written.update(() if node.layer.keeps_tops else node.top_ids)
    return list(read)
