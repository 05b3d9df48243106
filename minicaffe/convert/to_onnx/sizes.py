"""Which axes of a net's inputs may vary, found by trying other shapes on its graph."""

from __future__ import annotations

import copy
import itertools

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError
from minicaffe.graph import Graph

Axis = tuple[str, int]  # of a blob
# What to add to a height or width. The last exceeds any net's stride, so it shows in every feature map.
GROWTHS = (5, 32, 64, 256)
MOST_GROUPS = 64  # of axes to try for one


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self._graph = copy.copy(graph)  # inference changes the nodes
        self._graph.nodes = list(map(copy.copy, graph.nodes))
        self._params = [node.params for node in graph.nodes]
        self._first_sizes = self._fixed_sizes()
        self._shapes: dict[str, Shape] = graph.shapes  # type: ignore[assignment]
        self._inputs = {name: self._shapes[name] for name in graph.inputs}
        self._dims: dict[Axis, str | None] = {}  # those that vary, with their names
        self._growths: dict[Axis, int] = {}  # the least that works
        recurrent = any(node.layer.takes_sequences for node in graph.nodes)
        for axis, word in enumerate(("steps", "batch") if recurrent else ("batch", "", "height", "width")):
            if word:
                self._free(axis, word)
        unsized: set[str] = set()
        for node in graph.nodes:
            if node.layer.sized_by_values or not unsized.isdisjoint(node.bottoms):
                unsized.update(node.tops)
        self._dims |= {(name, axis): None for name in unsized for axis in range(len(self._shapes[name]))}

    def declared(self, blob: str) -> list[int | str | None]:
        """The blob's shape, with a name or None for each axis that varies."""
        return [self._dims.get((blob, axis), size) for axis, size in enumerate(self._shapes[blob])]

    def trials(self) -> list[dict[str, Shape]]:
        """The inputs' shapes for a test: at batch 1 if they allow it, and then with each free axis grown."""
        batches = [axis for axis in self._growths if str(self._dims[axis]).endswith("batch")]
        shrunk = {(name, axis): 1 - self._inputs[name][axis] for name, axis in batches}
        if not self._infer(self._grown(shrunk)):
            shrunk = {}
        other = self._grown({axis: growth + shrunk.get(axis, 0) for axis, growth in self._growths.items()})
        return [self._grown(shrunk), *([other] if self._growths and self._infer(other) else [])]

    def _free(self, axis: int, word: str) -> None:
        """Let `axis` of each input vary, if it can: alone, or with equally long axes of the later inputs."""
        spatial = word in ("height", "width")
        names = [name for name, shape in self._inputs.items() if len(shape) > (3 if spatial else axis)]
        for index, name in enumerate(names):
            if (name, axis) in self._growths:
                continue
            # In a recurrent net, a static input has its batch on axis 0 and the rest on axis 1.
            partners = [
                (other, place)
                for other in names[index + 1 :]
                for place in ([axis] if spatial else range(axis + 1))
                if self._inputs[other][place] == self._inputs[name][axis]
            ]
            counts = 0, *range(len(partners), 0, -1)
            groups = (group for count in counts for group in itertools.combinations(partners, count))
            for group in itertools.islice(groups, MOST_GROUPS):
                label = f"{name}_{word}" if index else word
                if self._try([(name, axis), *group], label, GROWTHS if spatial else (1,)):
                    break

    def _try(self, axes: list[Axis], label: str, growths: tuple[int, ...]) -> bool:
        def grow(growth: int) -> dict[str, Shape] | None:
            return self._infer(self._grown(dict.fromkeys(axes, growth)))

        if not (shapes := grow(growths[-1])):
            return False
        self._growths |= dict.fromkeys(axes, next(filter(grow, growths[:-1]), growths[-1]))
        size = self._inputs[axes[0][0]][axes[0][1]]
        for blob, shape in shapes.items():
            for place, sizes in enumerate(zip(self._shapes[blob], shape)):
                if sizes[0] != sizes[1]:
                    # Only counts are sure to stay equal: a height may be rounded on its way.
                    counted = sizes == (size, size + 1) and (blob, place) not in self._dims
                    self._dims[blob, place] = label if counted or (blob, place) in axes else None
        return True

    def _grown(self, growths: dict[Axis, int]) -> dict[str, Shape]:
        return {
            name: tuple(size + growths.get((name, axis), 0) for axis, size in enumerate(shape))
            for name, shape in self._inputs.items()
        }

    def _infer(self, inputs: dict[str, Shape]) -> dict[str, Shape] | None:
        """Every blob's shape, if the net can take these inputs with the weights that it has."""
        try:
            self._graph.infer(inputs)
        except CaffeError:
            return None
        if self._fixed_sizes() != self._first_sizes:
            return None
        return self._graph.shapes if [node.params for node in self._graph.nodes] == self._params else None  # type: ignore[return-value]

    def _fixed_sizes(self) -> list[Shape]:
        nodes = (node for node in self._graph.nodes if not node.layer.exports_any_size)
        return [shape[1:] for node in nodes for shape in node.bottom_shapes]
