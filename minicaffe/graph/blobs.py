"""Which blobs are written more than once, and which only show another's data."""

from __future__ import annotations

from collections import Counter

from minicaffe.graph.graph import Graph
from minicaffe.layers.base import Family


class BlobRoles:
    def __init__(self, graph: Graph) -> None:
        writes = Counter(blob for node in graph.nodes for blob in node.top_ids)
        self.in_place = {blob for blob, count in writes.items() if count > 1}
        # Each blob's data is that of its root. A top that is overwritten needs data of its own.
        self.roots = list(range(len(graph.blob_names)))
        self.reshaped: set[int] = set()  # those whose shape is not their root's
        for node in graph.nodes:
            if node.layer.shows_bottom and node.bottom_ids[0] not in node.top_ids:
                for blob in set(node.top_ids) - self.in_place:
                    self.roots[blob] = self.roots[node.bottom_ids[0]]
                    if node.type != "Split" or node.bottom_ids[0] in self.reshaped:
                        self.reshaped.add(blob)
        self.readers = {
            source: (node.index, part) for node in graph.nodes for part, source in enumerate(node.sources)
        }
        self.feeding_steps = _feeding_steps(graph)
        self.outputs = {  # blobs whose last value nobody reads
            blob
            for node in graph.nodes
            for part, blob in enumerate(node.top_ids)
            if (node.index, part) not in self.readers
        }


def _feeding_steps(graph: Graph) -> frozenset[int]:
    """The nodes whose rounding a discontinuous layer, such as Threshold, could turn into a whole step."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        mixes = node.params and node.layer.family in (Family.CONVOLUTION, Family.DENSE)
        if node.layer.is_discontinuous or (node.index in found and not mixes):
            found.update(source for source, _ in node.sources)
    return frozenset(found)
