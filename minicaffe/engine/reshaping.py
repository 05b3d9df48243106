"""`net.reshape()`, which scripts call before every pass, mostly with shapes that they have used before."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from minicaffe.backends.ops import Shape
from minicaffe.engine.state import NetState
from minicaffe.errors import CaffeError

MOST_REMEMBERED = 256

_node_shapes = operator.attrgetter("bottom_shapes", "top_shapes", "params")
_blob_shapes = operator.attrgetter("data_slot.shape", "diff_slot.shape", "own_shape")
_shape = operator.attrgetter("shape")


class _Shapes(NamedTuple):
    nodes: list[tuple[Any, ...]]
    by_name: dict[str, Shape | None]
    blobs: list[Shape]


class Reshaper:
    def __init__(self, state: NetState) -> None:
        self.state, graph = state, state.graph
        self._inputs = [state.blobs[graph.blob_names.index(name)] for name in graph.inputs]
        self._known: dict[tuple[Shape, ...], _Shapes] = {}
        self._left: list[Any] = []  # the blobs' shapes after the last call
        self._asks_scripts = any(node.layer.script is not None for node in graph.nodes)

    def reshape(self) -> None:
        state, graph = self.state, self.state.graph
        if not self._asks_scripts and list(map(_blob_shapes, state.blobs)) == self._left:
            return
        self._left, given = [], tuple(map(_shape, self._inputs))
        if self._asks_scripts or (shapes := self._known.get(given)) is None:
            if len(self._known) == MOST_REMEMBERED:
                self._known.clear()
            shapes = self._known[given] = self._infer(given)
        else:
            graph.shapes = shapes.by_name
            for node, own in zip(graph.nodes, shapes.nodes):
                node.bottom_shapes, node.top_shapes, node.params = own
        for blob, shape in zip(state.blobs, shapes.blobs):
            blob.resize(shape)
        self._left = list(map(_blob_shapes, state.blobs))

    def _infer(self, given: tuple[Shape, ...]) -> _Shapes:
        graph = self.state.graph
        graph.infer(dict(zip(graph.inputs, given)))
        blobs: dict[int, Shape] = {}
        for node, params in zip(graph.nodes, self.state.params):
            try:
                node.infer(node.bottom_shapes, list(map(_shape, params)))
            except CaffeError as error:
                raise graph.blame(node, error) from None
            blobs.update(zip(node.top_ids, node.top_shapes))
        return _Shapes(list(map(_node_shapes, graph.nodes)), graph.shapes, list(blobs.values()))
