"""`cv2.dnn.readNetFromCaffe`, which OpenCV 5 removed. The names are OpenCV's, and OpenCV is not needed."""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minicaffe.net
from minicaffe import log
from minicaffe.errors import CaffeError, did_you_mean, quoted, shape_text
from minicaffe.proto.caffe_pb2 import TEST

Source = str | os.PathLike[str] | bytes | bytearray | np.ndarray  # a path, or the file's contents


def readNetFromCaffe(prototxt: Source, caffeModel: Source = "") -> Net:
    with tempfile.TemporaryDirectory() as scratch, log.only(logging.WARNING):
        definition = _path(prototxt, Path(scratch, "net.prototxt"))
        weights = _path(caffeModel, Path(scratch, "net.caffemodel"))
        return Net(minicaffe.net.Net(definition, TEST, weights=weights or None))


def _path(source: Source, spare: Path) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    spare.write_bytes(bytes(source))
    return str(spare)


class Layer:
    """A layer's `name`, `type` and parameters."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name = name
        self.type: str = layer.type
        self._params = layer.blobs

    @property
    def blobs(self) -> list[np.ndarray]:
        return [param.data.copy() for param in self._params]

    @blobs.setter
    def blobs(self, arrays: Sequence[np.ndarray]) -> None:
        """Axes of length 1 need not match, and parameters left off the end, such as a bias, become zero."""
        given = [np.shape(array) for array in arrays]
        wanted = [tuple(param.shape) for param in self._params]
        if list(map(_squeezed, given)) != list(map(_squeezed, wanted))[: len(given)]:
            found, needed = (", ".join(map(shape_text, shapes)) or "none" for shapes in (given, wanted))
            raise CaffeError(f"was given blobs of {found}, but its own are {needed}", layer=self.name)
        for i, param in enumerate(self._params):
            param.data[...] = np.reshape(arrays[i], wanted[i]) if i < len(arrays) else 0


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [n for n in shape if n != 1]


class Net:
    """OpenCV's view of the minicaffe net `net`. Layer ids count from 1, without Input and Split layers."""

    def __init__(self, net: minicaffe.net.Net) -> None:
        self.net = net
        self._inputs: dict[str, np.ndarray] = {}
        self._nanoseconds = 0
        self._nodes = net.graph.nodes
        self.writers = {top: index for index, node in enumerate(self._nodes) for top in node.tops}  # the last
        self._indices: dict[str, int] = {}  # where each of OpenCV's layers is in `net`
        for index, node in enumerate(self._nodes):
            if node.type != "Input" and not (node.type == "Split" and node.name.endswith("_split")):
                numbered = (f"{node.name}_{n}" if n else node.name for n in itertools.count())
                self._indices[next(name for name in numbered if name not in self._indices)] = index

    def setInput(self, blob: np.ndarray, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Give an input, by default the first, the value (blob - mean) * scalefactor, of any shape."""
        if name and name not in self.net.inputs:
            raise CaffeError(f"the net has no input {quoted(name)}", help=did_you_mean(name, self.net.inputs))
        values = np.array(blob, np.float32)
        if scalefactor != 1 or np.any(mean):
            # A mean is one of OpenCV's scalars: up to four channels, with zeros for those not given.
            for channel, value in zip(range(values.shape[1]), np.atleast_1d(mean)):
                values[:, channel] -= value
            values *= scalefactor
        self._inputs[name or self.net.inputs[0]] = values

    def forward(self, outputName: str | Sequence[str] = "") -> Any:
        """The output of the named layer, by default the last; or a tuple, for several names."""
        if isinstance(outputName, str):
            return self.forward([outputName or next(reversed(self._indices))])[0]
        wanted = [self._source(name) for name in outputName]
        started = time.perf_counter_ns()
        for name in self.net.inputs:  # every time, since an in-place layer may have changed it
            if name not in self._inputs:
                raise CaffeError(f"input {quoted(name)} has no value", help="call setInput first")
            self.net.blobs[name].reshape(*self._inputs[name].shape)
            self.net.blobs[name].data_slot.write(self._inputs[name])
        results, done = {}, -1
        for index, blob in sorted(wanted):
            if index > done:
                self.net._forward(done + 1, done := index)
            results[index, blob] = self._result(index, blob)
        self._nanoseconds = time.perf_counter_ns() - started
        return tuple(results[key] for key in wanted)

    def _source(self, name: str) -> tuple[int, str]:
        """The layer after which a layer's or a blob's name has its value, and the blob that holds it."""
        if name in self._indices:
            node = self._nodes[self._indices[name]]
            return node.index, (node.tops or node.bottoms)[0]  # in OpenCV, Silence passes its bottom on
        if name not in self.writers:
            raise CaffeError(
                f"no layer gives an output {quoted(name)}", help=did_you_mean(name, self._indices)
            )
        return self.writers[name], name

    def _result(self, index: int, blob: str) -> np.ndarray:
        values, node = self.net.blobs[blob].data_slot.copy(), self._nodes[index]
        if node.type != "DetectionOutput":
            return values
        # OpenCV gives `keep_top_k` rows for each image, the spare ones zero.
        rows = values[0, 0][values[0, 0, :, 1] >= 0]
        room = node.spec.detection_output_param.keep_top_k * self.net.blobs[node.bottoms[0]].num
        return np.pad(rows, [(0, max(room - len(rows), 0)), (0, 0)])[None, None]

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._indices)

    def getLayerId(self, layer: str) -> int:
        """The id of the layer with this name, or -1."""
        return self.getLayerNames().index(layer) + 1 if layer in self._indices else -1

    def getLayer(self, layerId: int | str) -> Layer:
        names = dict(enumerate(self._indices, 1))
        name = layerId if isinstance(layerId, str) else names.get(int(layerId))
        if name not in self._indices:
            raise CaffeError(
                f"the net has no layer {quoted(layerId)}", help=did_you_mean(name or "", self._indices)
            )
        return Layer(name, self.net.layers[self._indices[name]])

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        ends = {self.writers[blob] for blob in self.net.outputs}
        return tuple(name for name, i in self._indices.items() if i in ends or not self._nodes[i].tops)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array([self.getLayerId(name) for name in self.getUnconnectedOutLayersNames()], np.int32)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """The last forward's time in nanoseconds. Layers are fused, so their own times read as zero."""
        return self._nanoseconds, np.zeros(len(self._indices))

    def empty(self) -> bool:
        return not self._indices

    def setPreferableBackend(self, backendId: int) -> None:
        """Accepted and ignored: `minicaffe.set_mode_gpu()` chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Accepted and ignored, like `setPreferableBackend`."""
