"""OpenCV's view of a net."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

import minicaffe.net
from minicaffe.backends.ops import Shape
from minicaffe.dnn.failures import raises_opencv_errors
from minicaffe.dnn.layer import Layer
from minicaffe.dnn.loading import Loader
from minicaffe.dnn.numbering import INPUTS, Numbering, type_of
from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.graph import Node

Arrays = tuple[np.ndarray, ...]
InputShapes = Sequence[int] | Sequence[Sequence[int]] | np.ndarray  # the first input's, or each one's
FLOAT_SIZE = 4


class Net:
    """A Caffe net with the methods of `cv2.dnn.Net`. `readNetFromCaffe` makes one."""

    def __init__(self, loader: Loader) -> None:
        self._loader: Loader | None = loader
        self._numbering: Numbering | None = None
        self._inputs: dict[str, np.ndarray] = {}
        self._shapes: dict[str, Shape] = {}  # from `setInputShape`
        self._nanoseconds = 0
        self._shares: dict[Shape, np.ndarray] = {}  # of a pass's time, by the inputs' orders of magnitude
        if not loader.awaits_registration:
            self._layers()  # so that a fault in the files is found now

    @raises_opencv_errors
    def _layers(self, settle: bool = False) -> Numbering:
        """Registering a class rebuilds the net, until a pass or a look at its weights has settled it."""
        if self._loader:
            net = self._loader.net()
            if self._numbering is None or self._numbering.net is not net:
                self._numbering = Numbering(net)
            self._loader = None if settle else self._loader
        assert self._numbering
        return self._numbering

    @property
    def net(self) -> minicaffe.net.Net:
        """The minicaffe net underneath."""
        return self._layers(settle=True).net

    # Passes

    @raises_opencv_errors
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Give an input, by default the first, the value (blob - mean) * scalefactor, of any shape."""
        values = np.array(blob.get() if type(blob).__name__ == "UMat" else blob, np.float32)
        if scalefactor != 1 or np.any(mean):
            # A mean is one of OpenCV's scalars: up to four channels, with zeros for those not given.
            for channel, value in zip(range(values.shape[1]), np.atleast_1d(mean)):
                values[:, channel] -= value
            values *= scalefactor
        self._inputs[self._input_named(name)] = values

    @raises_opencv_errors
    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """The shape that `Model` and the queries take for an input that they are not told of."""
        self._shapes[self._input_named(inputName)] = tuple(map(int, shape))

    def _input_named(self, name: str) -> str:
        inputs = self._layers().net.inputs
        if not inputs:
            raise CaffeError(
                "the net has no inputs", help="use its deploy prototxt, which has an Input layer"
            )
        if name and name not in inputs:
            raise CaffeError(f"the net has no input {quoted(name)}", help=did_you_mean(name, inputs))
        return name or inputs[0]

    @overload
    def forward(self, outputName: str | None = "") -> np.ndarray: ...
    @overload
    def forward(self, outBlobNames: Sequence[str], outputBlobs: Any = None) -> Arrays: ...
    @overload
    def forward(self, outputBlobs: Sequence[np.ndarray] | None, outputName: str) -> Arrays: ...

    @raises_opencv_errors
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """The output of the named layer, by default the last. For several names, a tuple of theirs; and
        with `outputBlobs`, whose arrays are not written to, a tuple of all of one layer's outputs."""
        if len(arguments) > 2 or keywords.keys() - {"outputName", "outBlobNames", "outputBlobs"}:
            raise TypeError("forward takes outputName or outBlobNames, and outputBlobs")
        given = [value for value in (*arguments, *keywords.values()) if value is not None]
        lists = [value for value in given if not isinstance(value, str)]
        if names := next((list(x) for x in lists if len(x) and isinstance(next(iter(x)), str)), None):
            return tuple(outputs[0] for outputs in self._run(names, count=1))
        name = next((value for value in given if isinstance(value, str)), "") or self._layers().names[-1]
        if lists or len(arguments) + len(keywords) > 1 or "outputBlobs" in keywords:
            return self._run([name])[0]
        return self._run([name], count=1)[0][0]

    @raises_opencv_errors
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[Arrays, ...]:
        """All the outputs of each named layer."""
        return self._run(outBlobNames)

    def _run(self, names: Sequence[str], count: int | None = None) -> tuple[Arrays, ...]:
        """The first `count` outputs of each name. The pass pauses where a later layer would overwrite one."""
        layers, started = self._layers(settle=True), time.perf_counter_ns()
        wanted = [(node, blobs[:count]) for node, blobs in map(layers.outputs, names)]
        last = max((node.index for node, _ in wanted), default=-1)
        self._feed()
        results, done = {}, -1
        for place in sorted(range(len(wanted)), key=lambda place: _due(layers, *wanted[place], last)):
            node, blobs = wanted[place]
            if (due := _due(layers, node, blobs, last)) > done:
                layers.net.forward_range(done + 1, done := due)
            results[place] = tuple(_result(layers.net, node, blob) for blob in blobs)
        self._nanoseconds = time.perf_counter_ns() - started
        return tuple(results[place] for place in range(len(wanted)))

    def _feed(self) -> None:
        """Before every pass, since an in-place layer may have changed an input."""
        net = self.net
        for name in net.inputs:
            if name not in self._inputs:
                raise CaffeError(f"input {quoted(name)} has no value", help="call setInput first")
            net.blobs[name].reshape(*self._inputs[name].shape)
            net.blobs[name].write(self._inputs[name])

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last pass's time in nanoseconds, and each layer's part of it. A fused layer's part is zero.

        The parts are in the proportions of a timed pass, which is made once for inputs of about this size.
        """
        nodes = self._layers().nodes.values()
        if not self._nanoseconds:
            return 0, np.zeros(len(nodes))
        size = tuple(values.size.bit_length() for values in self._inputs.values())
        if size not in self._shares:
            for _ in range(2):  # the first may compile
                self._feed()
                rows = self.net.time_layers(1, backward=False)
            seconds = np.array([rows[node.index][1] for node in nodes])
            self._shares[size] = seconds / (seconds.sum() or 1)
        return self._nanoseconds, self._nanoseconds * self._shares[size]

    # Layers

    def empty(self) -> bool:
        return not self._layers().nodes

    def getLayerNames(self) -> tuple[str, ...]:
        return self._layers().names[1:]

    def getLayerId(self, layer: str) -> int:
        """The id of the layer with this name, or -1."""
        names = self._layers().names
        return names.index(layer) if layer in names else -1

    @raises_opencv_errors
    def getLayer(self, layerId: int | str = 0, *, layerName: str | None = None) -> Layer:
        layers = self._layers()
        name = layers.name(layerId if layerName is None else layerName)
        if name == INPUTS:
            return Layer(name, "", [], layers.net.inputs)
        node = layers.nodes[name]
        return Layer(name, type_of(node), self.net.layers[node.index].blobs if node.params else [])

    @raises_opencv_errors
    def getParam(
        self, layer: int | str = 0, numParam: int = 0, *, layerName: str | None = None
    ) -> np.ndarray:
        found = self.getLayer(layer, layerName=layerName)
        return found.blobs[_param_index(found, numParam)]

    @raises_opencv_errors
    def setParam(
        self, layer: int | str = 0, numParam: int = 0, blob: Any = None, *, layerName: str | None = None
    ) -> None:
        found = self.getLayer(layer, layerName=layerName)
        blobs = found.blobs
        blobs[_param_index(found, numParam)] = blob
        found.blobs = blobs

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted(set(self._types())))

    def getLayersCount(self, layerType: str) -> int:
        return self._types().count(layerType)

    def _types(self) -> list[str]:
        return ["__NetInputLayer__", *map(type_of, self._layers().nodes.values())]

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        layers = self._layers()
        ends = {layers.writers[blob] for blob in layers.net.outputs}
        return tuple(name for name, node in layers.nodes.items() if node in ends or not node.tops)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array([self.getLayerId(name) for name in self.getUnconnectedOutLayersNames()], np.int32)

    def dump(self) -> str:
        """The layers and their connections, in Graphviz's language."""
        layers, lines = self._layers(), []
        makers = dict.fromkeys(layers.net.inputs, INPUTS)
        names = {node: name for name, node in layers.nodes.items()}
        for node in layers.net.graph.nodes:
            below = [makers[blob] for blob in node.bottoms]
            if name := names.get(node):
                lines.append(f"{_dot(name)} [shape=box label={_dot(name + chr(10) + type_of(node))}]")
                lines += [f"{_dot(maker)} -> {_dot(name)}" for maker in below]
            makers |= dict.fromkeys(node.tops, name or (*below, INPUTS)[0])
        return "".join(["digraph G {\n", *(f"\t{line}\n" for line in lines), "}\n"])

    @raises_opencv_errors
    def dumpToFile(self, path: PathLike) -> None:
        with atomic_write(path) as file:
            file.write(self.dump().encode())

    # Sizes

    def declared_shapes(self) -> dict[str, Shape]:
        """Each input's shape in the prototxt, unless `setInputShape` has given another."""
        inputs = (node for node in self._layers().net.graph.nodes if node.type == "Input")
        shapes: dict[str, Any] = {top: x for node in inputs for top, x in zip(node.tops, node.layer.shapes())}
        return shapes | self._shapes

    @raises_opencv_errors
    def _sized(self, *arguments: Any, **keywords: Any) -> tuple[list[Shape], list[Node], bool]:
        """Work out all shapes for `([layerId,] shapes)`. Gives the inputs' shapes, the layers that are
        meant, and whether layer 0 is meant too."""
        given = [
            *arguments,
            *(keywords[name] for name in sorted(keywords)),
        ]  # layerId comes before netInput...
        if len(given) not in (1, 2):
            raise TypeError("give netInputShape or netInputShapes, after an optional layerId")
        layers, listed = self._layers(), given[-1]
        listed = [listed] if len(listed) and np.ndim(listed[0]) == 0 else listed
        shapes = self.declared_shapes()
        shapes |= {name: tuple(map(int, shape)) for name, shape in zip(layers.net.inputs, listed)}
        for name, shape in shapes.items():
            layers.net.blobs[name].reshape(*shape)
        layers.net.reshape()
        names = layers.names if len(given) == 1 else [layers.name(given[0])]
        return (
            list(shapes.values()),
            [layers.nodes[name] for name in names if name != INPUTS],
            INPUTS in names,
        )

    def getLayersShapes(self, *shapes: InputShapes, **keywords: InputShapes) -> tuple[np.ndarray, Any, Any]:
        """For inputs of these shapes: the layers' ids, their inputs' shapes, and their outputs'."""
        inputs, nodes, _ = self._sized(*shapes, **keywords)
        sides = [node.bottom_shapes for node in nodes], [node.top_shapes for node in nodes]
        bottoms, tops = (
            tuple(tuple(np.array(shape, np.int32) for shape in row) for row in [inputs, *side])
            for side in sides
        )
        return np.arange(len(nodes) + 1, dtype=np.int32), bottoms, tops

    def getFLOPS(self, *arguments: Any, **keywords: Any) -> int:
        """`getFLOPS([layerId,] shapes)`: two for each multiply-add, as `minicaffe summary` counts them."""
        nodes = self._sized(*arguments, **keywords)[1]
        return sum(2 * node.layer.multiply_adds(*node.bottom_shapes) for node in nodes)

    def getMemoryConsumption(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """`getMemoryConsumption([layerId,] shapes)`: the bytes of the weights, and of all the outputs."""
        inputs, nodes, has_inputs = self._sized(*arguments, **keywords)
        weights = [param.shape for node in nodes for param in node.params]
        blobs = [shape for node in nodes for shape in node.top_shapes] + inputs * has_inputs
        return FLOAT_SIZE * sum(map(math.prod, weights)), FLOAT_SIZE * sum(map(math.prod, blobs))

    # Tuning, which minicaffe does for itself

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted and ignored: `minicaffe.set_mode_gpu()` chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Accepted and ignored, like `setPreferableBackend`."""

    def setHalideScheduler(self, scheduler: str) -> None:
        """Accepted and ignored."""

    def enableFusion(self, fusion: bool) -> None:
        """Accepted and ignored: any layer's output can be asked for."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Accepted and ignored: minicaffe's own switch is for the whole process."""


def _due(layers: Numbering, node: Node, blobs: list[str], last: int) -> int:
    """The layer after which these outputs of `node` are read, in a pass that ends at `last`."""
    return last if all(layers.writers[blob] is node for blob in blobs) else node.index


def _result(net: minicaffe.net.Net, node: Node, blob: str) -> np.ndarray:
    values = net.blobs[blob].copy_data()
    if node.type != "DetectionOutput":
        return values
    # OpenCV gives `keep_top_k` rows for each image: its best first. The spare ones come last, and are zero.
    rows = values[0, 0][values[0, 0, :, 1] >= 0]
    rows = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
    room = node.spec.detection_output_param.keep_top_k * net.blobs[node.bottoms[0]].num
    return np.pad(rows, [(0, max(room - len(rows), 0)), (0, 0)])[None, None]


def _param_index(layer: Layer, index: int) -> int:
    if not 0 <= index < len(layer.blobs):
        raise CaffeError(f"it has {len(layer.blobs)} blobs, so no blob {index}", layer=layer.name)
    return index


def _dot(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
