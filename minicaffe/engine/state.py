"""All that a net holds between passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.blob import Blob
from minicaffe.graph import Graph, Node
from minicaffe.graph.blobs import BlobRoles
from minicaffe.program.ir import DATA, DIFF, PARAM, PARAM_DIFF, Address
from minicaffe.program.trace import WeightOps
from minicaffe.synced_array import SyncedArray


class CallCounts:
    """How often each node has run forward. Passes that repeat are added to each node's only when asked."""

    def __init__(self, counts: Iterable[int]) -> None:
        self._tally: tuple[list[int], frozenset[int], int] = list(map(int, counts)), frozenset(), 0

    def of(self, node: int) -> int:
        counts, repeated, times = self._tally
        return counts[node] + times * (node in repeated)

    def all(self) -> list[int]:
        counts, repeated, times = self._tally
        counts = counts.copy()
        for node in repeated:
            counts[node] += times
        return counts

    def add_call(self, node: int) -> None:
        self._tally[0][node] += 1

    def add_pass(self, nodes: frozenset[int]) -> None:
        counts, repeated, times = self._tally
        self._tally = (counts, nodes, times + 1) if nodes is repeated else (self.all(), nodes, 1)


class NetState:
    def __init__(self, graph: Graph, params: Sequence[Sequence[Blob]], dtype: np.dtype[Any]) -> None:
        self.graph, self.roles, self.params, self.dtype = graph, BlobRoles(graph), params, dtype
        self.blobs = self._make_blobs()
        self.owners = self._find_owners()
        self.weight_ops = WeightOps()
        self.seed = graph.seed
        self.counts = CallCounts([0] * len(graph.nodes))
        self.origins = [0] * len(graph.nodes)  # random numbers are counted from here
        self.carried: dict[int, list[Array]] = {}  # the states of recurrent layers
        self.writers: dict[int, int] = {}  # the node whose top each in-place blob now holds
        self.latest: list[Any] = [None] * len(graph.nodes)  # the pass in which each traced node last ran
        self.last_plan: Any = None  # of the very last of those
        self.replay: Any = None  # of that pass, if it can be played again

    def _make_blobs(self) -> list[Blob]:
        blobs: dict[int, Blob] = {}
        for node in self.graph.nodes:
            for part, (index, shape) in enumerate(zip(node.top_ids, node.top_shapes)):
                blob = blobs.setdefault(index, Blob.blank(shape, self.dtype))
                blob.data_slot = blobs[self.roles.roots[index]].data_slot
                if index in self.roles.reshaped:
                    blob.own_shape = shape
                if node.layer.top_fills and np.ndim(values := node.layer.top_fills[part]):
                    blob.write(values)
                elif node.layer.top_fills:
                    blob.data_slot.fill = values
                if (node.index, part) not in self.graph.read:
                    blob.diff_slot.fill = node.loss_weights[part]
        return list(blobs.values())

    def _find_owners(self) -> list[list[tuple[int, int]]]:
        firsts: dict[tuple[SyncedArray, SyncedArray], tuple[int, int]] = {}
        return [
            [
                firsts.setdefault((blob.data_slot, blob.diff_slot), (node, part))
                for part, blob in enumerate(own)
            ]
            for node, own in enumerate(self.params)
        ]

    def relink(self) -> None:
        """Some parameter has another array now. If that changes which are shared, all count as changed."""
        if (owners := self._find_owners()) != self.owners:
            self.owners = owners
            for blob in (blob for own in self.params for blob in own):
                blob.data_slot.touch()

    def clear_param_diffs(self) -> None:
        for own in self.params:
            for blob in own:
                if not blob.diff_slot.is_blank:
                    blob.diff_slot.clear()

    def at(self, address: Address) -> SyncedArray:
        kind, index, part = address
        blob = self.blobs[index] if kind in (DATA, DIFF) else self.params[index][part]
        return blob.data_slot if kind in (DATA, PARAM) else blob.diff_slot

    def diff(self, blob: int, shape: Shape, ops: Ops) -> Array:
        synced = self.blobs[blob].diff_slot
        synced.resize(shape)
        return synced.get(ops)

    def key(self, node: int, ops: Ops) -> np.ndarray:
        """For the node's coming forward call."""
        return ops.key(self.seed, node, self.counts.of(node) - self.origins[node])

    def is_hidden(self, node: Node, part: int) -> bool:
        """Whether a bottom has been overwritten in place, so that its blob no longer shows it."""
        source = node.sources[part][0]
        return self.writers.get(node.bottom_ids[part], source) != source

    def label(self, address: Address) -> str:
        kind, index, part = address
        if kind in (DATA, DIFF):
            return f"{kind} of {self.graph.blob_names[index]}"
        return f"{kind} {part} of {self.graph.nodes[index].name}" if kind in (PARAM, PARAM_DIFF) else kind
