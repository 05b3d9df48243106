"""Layers that cannot be traced. They run on real arrays in every pass, and cut the net into segments."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe import backends
from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.blob import Blob
from minicaffe.engine.report import log_warning
from minicaffe.engine.state import NetState
from minicaffe.errors import CaffeError, quoted
from minicaffe.graph import Node
from minicaffe.layers.base import Layer, Run, Source, as_list
from minicaffe.layers.python import Python
from minicaffe.program.lower import Needs, is_severed


@dataclasses.dataclass(slots=True)
class _Call:
    run: Run
    state: Any  # from before the call
    saved: Any
    top_shapes: list[Shape]
    inputs: list[Array]  # kept only if it may have to run again
    stamps: list[int]


class EagerLayer:
    def __init__(self, state: NetState, node: Node) -> None:
        self.state, self.node = state, node
        self._bottoms = [state.blobs[blob] for blob in node.bottom_ids]
        self._tops = [state.blobs[blob] for blob in node.top_ids]
        self._writers = {blob: node.index for blob in node.top_ids if blob in state.roles.in_place}
        self._call: _Call | None = None
        self._guards_tops = isinstance(node.layer, Source) and not node.layer.keeps_tops
        self._seen = [blob.data_slot.version for blob in (*self._bottoms, *self._tops)]
        if isinstance(node.layer, Python):
            node.layer.edits = functools.partial(_edits, [*self._bottoms, *self._tops], self._seen)

    def _inputs(self) -> list[Blob]:
        return [*self._bottoms, *self.state.params[self.node.index]]

    def forward(self, ops: Ops) -> Array | float:
        state, node, index = self.state, self.node, self.node.index
        if self._guards_tops:
            self._warn_of_lost_writes()
        carried = state.carried.get(index)
        run = Run(ops, None if node.layer.on_host else state.key(index, ops), state.counts.of(index), carried)
        if node.layer.on_host:
            run.ops = backends.host(state.dtype)
            run.key = state.key(index, run.ops) if node.bottoms else None
        tops = self._run(run, [blob.get(ops) for blob in self._inputs()])
        for blob, top in zip(self._tops, tops):
            if top is not None:
                blob.data_slot.set(ops, ops.asarray(top) if node.layer.on_host else top)
        for part, values in run.updates.items():
            state.params[index][part].write(np.asarray(values))
        assert self._call is not None
        self._call.top_shapes = [blob.shape for blob in self._tops]
        self._call.stamps = [blob.data_slot.stamp for blob in self._inputs()]
        self._seen[:] = [blob.data_slot.stamp for blob in (*self._bottoms, *self._tops)]
        if run.state is not None:
            state.carried = state.carried | {index: [ops.copy(array) for array in run.state]}
        state.counts.add_call(index)
        state.writers.update(self._writers)
        return sum(self._losses(ops)) if any(node.loss_weights) else 0.0

    def _run(self, run: Run, inputs: list[Array]) -> list[Array]:
        node, layer, carried = self.node, self.node.layer, run.state
        inputs = [self._given(run.ops, array) for array in inputs]
        try:
            if layer.script is None and inputs:  # kernels rely on this to stay within their arrays
                count = len(node.bottoms)
                shapes = [array.shape for array in inputs]
                inputs[count:] = map(
                    run.ops.reshape, inputs[count:], node.infer(shapes[:count], shapes[count:])[1]
                )
            with np.errstate(all="ignore"):
                tops, saved = layer.forward(run, *inputs)
        except CaffeError as error:
            raise self.state.graph.blame(node, error) from error.__cause__
        self._call = _Call(run, carried, saved, [], [] if layer.on_host else inputs, [])
        return [_unshared(top, inputs) for top in as_list(tops)]

    def _given(self, ops: Ops, array: Array) -> Array:
        """In full precision, where the layer runs."""
        array = ops.materialize(array)
        return array.astype(ops.dtype) if ops.compiles else np.asarray(array, ops.dtype)

    def _losses(self, ops: Ops) -> list[Array]:
        state, node, losses = self.state, self.node, []
        for part, (blob, weight) in enumerate(zip(node.top_ids, node.loss_weights)):
            if weight:
                top = state.blobs[blob].get(ops)
                is_output = (node.index, part) not in state.graph.read  # its diff is its weight
                with np.errstate(all="ignore"):
                    losses.append((top * (state.diff(blob, top.shape, ops) if is_output else weight)).sum())
        return losses

    def _warn_of_lost_writes(self) -> None:
        for name, blob in zip(self.node.tops, self._tops):
            if self._guards_tops and blob.data_slot.was_edited():
                self._guards_tops = False
                message = f"it refills blob {quoted(name)} in every pass, so what was written there is lost"
                cure = "use forward(start=...) with the next layer, or a net with an Input layer"
                log_warning(self.state.graph.blame(self.node, CaffeError(message, help=cure)))

    def backward(self, ops: Ops, needs: Needs) -> None:
        state, node, layer = self.state, self.node, self.node.layer
        if not layer.on_host:
            self._catch_up(ops)
        call = self._call
        if call is None and layer.script is None:
            self._run(Run(backends.host(state.dtype), None, 0), [blob.get(ops) for blob in self._inputs()])
            call = self._call
        run = dataclasses.replace(
            call.run if call else Run(backends.host(state.dtype), None, 0), needs=needs[node.index]
        )
        dys = []
        for part, (blob, weight) in enumerate(zip(node.top_ids, node.loss_weights)):
            shape = call.top_shapes[part] if call and call.top_shapes else state.blobs[blob].shape
            dy = (
                ops.zeros(shape)
                if is_severed(state.roles, needs, node, part)
                else state.diff(blob, shape, ops)
            )
            dy = self._given(run.ops, dy)
            dys.append(dy + weight if weight and (node.index, part) in state.graph.read else dy)
        try:
            with np.errstate(all="ignore"):
                diffs = as_list(layer.backward(run, call and call.saved, *dys))
        except CaffeError as error:
            raise state.graph.blame(node, error) from error.__cause__
        for part, (target, needed) in enumerate(zip(self._inputs(), run.needs)):
            diff = diffs[part] if part < len(diffs) else None
            if needed and diff is not None:
                diff = _unshared(run.ops.materialize(diff), dys + (call.inputs if call else []))
                self._give(target, ops, ops.asarray(diff), part >= len(node.bottoms))
            elif needed and part < len(node.bottoms):
                target.diff_slot.clear()

    def _catch_up(self, ops: Ops) -> None:
        """Run forward again, for what it saves, if it has not run here or its inputs have changed since."""
        call, blobs, node = self._call, self._inputs(), self.node
        if call is None:
            self._run(Run(ops, self.state.key(node.index, ops), 0), [blob.get(ops) for blob in blobs])
            return
        inputs, is_edited = list(call.inputs), False
        for part, (blob, stamp) in enumerate(zip(blobs, call.stamps)):
            is_hidden = part < len(node.bottoms) and self.state.is_hidden(node, part)
            if blob.data_slot.version != stamp and not is_hidden:
                inputs[part] = blob.get(call.run.ops)
                is_edited |= inputs[part] is not call.inputs[part] or blob.data_slot.source is None
        if is_edited:
            tops = self._run(dataclasses.replace(call.run, state=call.state, updates={}), inputs)
            assert self._call is not None
            self._call.top_shapes, self._call.stamps = [top.shape for top in tops], call.stamps

    def _give(self, blob: Blob, ops: Ops, diff: Array, accumulates: bool) -> None:
        synced = blob.diff_slot
        if accumulates:
            synced.resize(shape := blob.data_slot.shape)
            diff = ops.reshape(diff, shape)
            diff = diff if synced.is_blank else ops.accumulate(synced.writable(ops), diff)
        synced.set(ops, diff)


@np.errstate(all="ignore")
def _batch(layer: Layer, run: Run) -> Any:
    return layer.forward(run)[0]


class DataSource(EagerLayer):
    """A data layer of our own with no loss, which needs little of what other eager layers do."""

    def forward(self, ops: Ops) -> float:
        state, node = self.state, self.node
        for blob in self._tops:
            if blob.data_slot.host_may_be_dirty and self._guards_tops:
                self._warn_of_lost_writes()
        run = Run(backends.host(state.dtype), None, state.counts.of(node.index))
        try:
            tops = _batch(node.layer, run)
        except CaffeError as error:
            raise state.graph.blame(node, error) from error.__cause__
        for blob, top in zip(self._tops, as_list(tops)):
            if top is not None:
                blob.data_slot.set(ops, ops.asarray(top))
        state.counts.add_call(node.index)
        if self._writers:
            state.writers.update(self._writers)
        return 0.0


def eager_layer(state: NetState, node: Node) -> EagerLayer:
    is_source = isinstance(node.layer, Source) and node.layer.script is None
    only_brings_data = is_source and not (node.bottoms or node.params or any(node.loss_weights))
    return (DataSource if only_brings_data else EagerLayer)(state, node)


def _edits(blobs: Sequence[Blob], stamps: Sequence[int]) -> list[np.ndarray | None]:
    """What a script has left in each blob since it had that stamp."""
    return [
        blob.peek() if blob.data_slot.version != stamp and blob.data_slot.is_callers() else None
        for blob, stamp in zip(blobs, stamps)
    ]


def _unshared(result: Any, inputs: Sequence[Array]) -> Any:
    """A blob may not hold memory that a program or a caller will write to again."""
    if isinstance(result, np.generic | float | int):
        return np.asarray(result)
    if isinstance(result, np.ndarray) and any(
        isinstance(x, np.ndarray) and np.may_share_memory(result, x) for x in inputs
    ):
        return result.copy("K")
    return result
