"""From layers to ops, by Caffe's rules for blobs: names, in-place layers, loss weights and sums of diffs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from minicaffe.backends.ops import Ops, Shape, product
from minicaffe.errors import CaffeError, shape_text
from minicaffe.graph import Graph, Node
from minicaffe.graph.blobs import BlobRoles
from minicaffe.layers.base import Run, as_list
from minicaffe.program import passes
from minicaffe.program.ir import DATA, DIFF, KEYS, LOSS, PARAM, PARAM_DIFF, STATE, Address, Op, Origin, Value
from minicaffe.program.tensor import Tensor, Untraceable
from minicaffe.program.trace import Tracer

Needs = Sequence[Sequence[bool]]  # for each node: which of its inputs want a diff
Owners = Sequence[Sequence[tuple[int, int]]]  # for each parameter of each node: the first that has its array
_KEY = np.dtype(np.uint64)  # for show: each back end has its own kind
# A net is traced again for each new shape, and these take three times as long to make as to look up.
_address, _origin = functools.cache(Address), functools.lru_cache(maxsize=1 << 14)(Origin)


@dataclasses.dataclass(slots=True)
class LayerCall:
    """One layer's forward call, as its backward call finds it."""

    bottoms: list[Tensor]
    params: list[Tensor]
    tops: list[Tensor]
    saved: Any
    updates: bool  # whether it gave some of its parameters new values
    key: Any
    state: list[Tensor] | None  # from before the call


class Edits(NamedTuple):
    """What has changed since each node ran forward."""

    bottoms: frozenset[tuple[int, int]] = frozenset()  # a node and a blob
    params: frozenset[int] = frozenset()  # nodes
    tops: frozenset[int] = frozenset()  # nodes whose backward reads their top


@dataclasses.dataclass(eq=False)
class Trace:
    """All that a pass could compute. A program is the part of it that is wanted."""

    ops: list[Op]
    producers: dict[Value, Op]
    inputs: dict[Address, Tensor]  # apart from the parameters
    results: dict[Address, Value | None]  # what it leaves at each address; None for a diff of zeros
    calls: dict[int, LayerCall]
    views: dict[int, Shape]  # of the blobs that show another's data in a shape of their own
    random_nodes: list[int]  # those whose keys it reads, in order

    @functools.cached_property
    def params(self) -> dict[Value, None]:
        return dict.fromkeys(x.value for call in self.calls.values() for x in call.params if x.value.address)

    def has(self, value: Value) -> bool:
        given = self.inputs.get(value.address) if value.address else None
        return value in self.producers or value in self.params or (given is not None and given.value is value)

    @functools.cached_property
    def names(self) -> dict[Value, tuple[Any, int]]:
        """Names that hold in other traces too: each value's layer and kind of op, and a number."""
        counts: dict[tuple[Origin, str], int] = {}
        names = {}
        for op in self.ops:
            maker = op.origin, op.kind
            for value in op.outputs:
                counts[maker] = number = counts.get(maker, 0) + 1
                names[value] = maker, number
        return names


def is_severed(roles: BlobRoles, needs: Needs, node: Node, part: int) -> bool:
    """Whether a top's reader passes nothing back, while its blob holds the diff of an in-place layer."""
    reader = roles.readers.get((node.index, part))
    return node.top_ids[part] in roles.in_place and reader is not None and not needs[reader[0]][reader[1]]


class _TracedRun(Run):
    """Its key becomes an input of the program only if the layer asks for it."""

    __slots__ = ("make_key",)
    make_key: Callable[[], Tensor]

    def __getattr__(self, name: str) -> Any:
        if name != "key":
            raise AttributeError(name)
        self.key = self.make_key()
        return self.key


class _Blaming(functools.partial[CaffeError]):
    """Adds a layer's name and position to an error, and as a context, to those that are raised within."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, CaffeError):
            raise self(error) from error.__cause__
        if isinstance(error, Untraceable):
            refusal = CaffeError("it looks at its arrays' values", help="set is_pure = False in its class")
            raise self(refusal) from error


class Lowering:
    """Traces layers one after another. `shapes` has those of the blobs, parameters and states it reads."""

    def __init__(
        self, graph: Graph, roles: BlobRoles, owners: Owners, tracer: Tracer, shapes: Mapping[Address, Shape]
    ) -> None:
        self.graph, self.roles, self.owners, self.tracer, self.shapes = graph, roles, owners, tracer, shapes
        self._inputs: dict[Address, Tensor] = {}
        self.trace = Trace(tracer.ops, tracer.producers, self._inputs, {}, {}, {}, [])
        self._blobs: dict[int, Tensor] = {}  # the latest value of each
        self._diffs: dict[int, Tensor | None] = {}
        self._statistics: dict[Address, Tensor] = {}  # new values of parameters
        self._gradients: dict[Address, tuple[Tensor, Origin]] = {}
        self._foreign: set[Value] = set()  # what earlier programs made

    def _input(self, address: Address, shape: Shape | None = None) -> Tensor:
        if address not in self._inputs:
            self._inputs[address] = self.tracer.input(
                address, self.shapes[address] if shape is None else shape
            )
        return self._inputs[address]

    def _blob(self, index: int) -> Tensor:
        return self._blobs[index] if index in self._blobs else self._input(_address(DATA, index))

    def _param(self, node: Node, part: int, is_edited: bool) -> Tensor:
        address, tracer = _address(PARAM, *self.owners[node.index][part]), self.tracer
        if address in self._statistics:
            return self._statistics[address]
        return Tensor(tracer.weight_ops.param(address, self.shapes[address], tracer.dtype, is_edited))

    def _key(self, node: Node) -> Tensor:
        self.trace.random_nodes.append(node.index)
        if (address := Address(KEYS)) not in self._inputs:
            self._inputs[address] = self.tracer.input(address, (), _KEY)
        args = self._inputs[address].value, len(self.trace.random_nodes) - 1
        return Tensor(self.tracer.append("key", args, [((), _KEY)])[0])

    def _within(self, node: Node, is_backward: bool) -> _Blaming:
        allows_bfloat16 = node.layer.allows_bfloat16 and not any(node.loss_weights)
        self.tracer.origin = _origin(node.index, node.name, is_backward, allows_bfloat16)
        self.tracer.blame = blaming = _Blaming(self.graph.blame, node)
        return blaming

    def _owned(self, x: Any) -> Tensor:
        """`x` as a blob may hold it: in no memory that belongs to a parameter or to another program."""
        if type(x) is Tensor and x.dtype != self.tracer.dtype:  # kernels take one type
            x = x.astype(self.tracer.dtype)
        root = value = self.tracer.value(x)
        while (op := self.tracer.producers.get(root)) and (base := passes.viewed(op)):
            root = base
        if (root.params and root.address) or root in self._foreign:
            return cast(Tensor, self.tracer.copy(value))
        return x if type(x) is Tensor else Tensor(value)

    # Forward

    def forward(self, nodes: Iterable[Node], exact: Collection[int] = ()) -> None:
        """The layers in `exact` must not use Winograd's algorithm."""
        losses: list[Any] = []
        for node in nodes:
            with self._within(node, False):
                if not node.layer.keeps_tops:
                    self.tracer.exact = node.index in exact
                    self._run_forward(node)
                    self.tracer.exact = False
                if any(node.loss_weights):
                    losses += self._losses(node)
        results = self.trace.results
        if losses:
            results[Address(LOSS)] = functools.reduce(np.add, losses).value
        for address, new in self._statistics.items():
            old = self.tracer.input(address, new.shape).value
            [results[address]] = self.tracer.add_op("assign", old, new.value)

    def _run_forward(self, node: Node) -> None:
        state, index, trace = list[Tensor](), node.index, self.trace
        while (address := _address(STATE, index, len(state))) in self.shapes:
            state.append(self._input(address))
        run = self._call(node, list(map(self._blob, node.bottom_ids)), state or None)
        for part, array in enumerate(run.state or ()):
            trace.results[Address(STATE, index, part)] = self.tracer.value(array)
        for part, array in run.updates.items():
            address = Address(PARAM, *self.owners[index][part])
            self._statistics[address] = self.tracer.reshape(
                Tensor(self.tracer.value(array)), self.shapes[address]
            )
        for blob, top in zip(node.top_ids, trace.calls[index].tops):
            self._blobs[blob] = top
            if self.roles.roots[blob] == blob:
                trace.results[_address(DATA, blob)] = top.value
            elif blob in self.roles.reshaped:
                trace.views[blob] = top.shape
        if len(node.tops) > 1:
            self.tracer.fanned_out.update(top.value for top in trace.calls[index].tops)

    def _call(
        self, node: Node, bottoms: list[Tensor], state: Any, key: Any = None, is_edited: bool = False
    ) -> Run:
        params = [self._param(node, part, is_edited) for part in range(len(node.params))]
        held = [x.shape for x in params]
        top_shapes, param_shapes = node.infer([x.shape for x in bottoms], held)
        run = _TracedRun(cast(Ops, self.tracer), key, 0, state)
        if key is None:
            del run.key
            run.make_key = functools.partial(self._key, node)
        shaped = params if param_shapes == held else map(self.tracer.reshape, params, param_shapes)
        tops, saved = node.layer.forward(run, *bottoms, *shaped)
        tops = list(map(self._owned, as_list(tops)))
        if [top.shape for top in tops] != top_shapes:
            gave, said = (" and ".join(map(shape_text, s)) for s in ([x.shape for x in tops], top_shapes))
            raise CaffeError(f"its forward gave {gave}, but its shapes said {said}")
        if self.trace.random_nodes[-1:] == [node.index]:
            key = run.key
        self.trace.calls[node.index] = LayerCall(bottoms, params, tops, saved, bool(run.updates), key, state)
        return run

    def _losses(self, node: Node) -> Iterator[Tensor]:
        for part, (blob, weight) in enumerate(zip(node.top_ids, node.loss_weights)):
            if weight:
                top, tracer = self._blob(blob), self.tracer
                # An output's diff is its weight, and a caller may change it there.
                is_output = (node.index, part) not in self.graph.read
                factor = (
                    self._input(Address(DIFF, blob), top.shape) if is_output else tracer.dtype.type(weight)
                )
                if top.ndim:
                    yield tracer.reshape(tracer.total(product, tuple(range(top.ndim)), top, factor), ())
                else:
                    yield top * factor

    # Backward

    def resume(
        self,
        nodes: Iterable[Node],
        earlier: Mapping[int, Trace],
        edits: Edits,
    ) -> None:
        """Take up the `earlier` forward pass of each node. One whose inputs were edited since runs again."""
        for trace in dict.fromkeys(earlier.values()):
            self.tracer.inherit(trace.producers)
            self._foreign.update(value for value in trace.producers if not value.params)
            self._foreign.update(x.value for x in trace.inputs.values())
        for node in nodes:
            index = node.index
            call = earlier[index].calls.get(index) if index in earlier else None
            edited = [(index, blob) in edits.bottoms for blob in node.bottom_ids]
            with self._within(node, True):
                if call is None:
                    self._call(node, list(map(self._blob, node.bottom_ids)), None, None, True)
                elif any(edited) or index in edits.params:
                    pairs = zip(node.bottom_ids, edited, call.bottoms)
                    bottoms = [self._blob(blob) if is_edited else old for blob, is_edited, old in pairs]
                    self._call(node, bottoms, call.state, call.key, index in edits.params)
                else:
                    self.trace.calls[index] = call
            call = self.trace.calls[index]
            if index in edits.tops:
                shown = self._blob(node.top_ids[0])  # a script may have masked some units
                if shown.shape == call.tops[0].shape:
                    self.trace.calls[index] = dataclasses.replace(call, saved=shown)

    def backward(self, nodes: Iterable[Node], needs: Needs, accumulating: Collection[Address]) -> None:
        """`nodes` run last first. Gradients are added to the parameters' diffs that are `accumulating`."""
        for node in nodes:
            with self._within(node, True):
                call, wanted = self.trace.calls[node.index], needs[node.index]
                run = Run(cast(Ops, self.tracer), call.key, 0, call.state, wanted)
                diffs = as_list(node.layer.backward(run, call.saved, *self._top_diffs(node, call, needs)))
                for part, diff in enumerate([*diffs, *[None] * len(wanted)][: len(wanted)]):
                    if wanted[part]:
                        self._give_diff(node, call, part, diff)
        results = self.trace.results
        results.update(
            (Address(DIFF, blob), None if x is None else x.value) for blob, x in self._diffs.items()
        )
        for address, (gradient, origin) in self._gradients.items():
            self.tracer.origin = origin
            if address in accumulating:
                gradient = self.tracer.accumulate(self._input(address, gradient.shape), gradient)
            results[address] = gradient.value

    def _top_diffs(self, node: Node, call: LayerCall, needs: Needs) -> list[Tensor]:
        dys: list[Tensor] = []
        for part, (blob, top, weight) in enumerate(zip(node.top_ids, call.tops, node.loss_weights)):
            if is_severed(self.roles, needs, node, part):
                dy = None
            else:
                dy = self._diffs[blob] if blob in self._diffs else self._input(Address(DIFF, blob), top.shape)
            if dy is None and node.type == "Split" and not weight and (dys or part < len(node.tops) - 1):
                continue  # no need to add zeros
            dy = self.tracer.zeros(top.shape) if dy is None else dy
            if dy.shape != top.shape:
                message = (
                    f"its top is {shape_text(top.shape)}, but the next layer's bottom {shape_text(dy.shape)}"
                )
                raise CaffeError(message, help="after a blob is reshaped, run forward before backward")
            dys.append(dy + weight if weight and (node.index, part) in self.graph.read else dy)
        return dys

    def _give_diff(self, node: Node, call: LayerCall, part: int, diff: Any) -> None:
        diff, count = None if diff is None else self._owned(diff), len(node.bottoms)
        if part < count:
            if diff is not None and diff.shape != (shape := call.bottoms[part].shape):
                message = f"its backward gave {shape_text(diff.shape)} for a bottom of {shape_text(shape)}"
                raise CaffeError(message)
            self._diffs[node.bottom_ids[part]] = diff
        elif diff is not None:
            owner = self.owners[node.index][part - count]
            address, diff = (
                Address(PARAM_DIFF, *owner),
                self.tracer.reshape(diff, self.shapes[Address(PARAM, *owner)]),
            )
            if address in self._gradients:
                diff = self.tracer.add(self._gradients[address][0], diff)
            self._gradients[address] = diff, self.tracer.origin
