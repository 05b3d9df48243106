"""From a model's files to a minicaffe net, with the registered layers in their places."""

from __future__ import annotations

import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from minicaffe import log
from minicaffe.dnn import custom
from minicaffe.dnn.settings import written_layers
from minicaffe.formats import prototxt
from minicaffe.formats.paths import reporting
from minicaffe.formats.weights import read_weights
from minicaffe.layers.registry import layer_type_list
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST

Source = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | np.ndarray
)  # a path, or the file's contents


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def _as_file(source: str | bytes, name: str) -> Iterator[str]:
    if isinstance(source, str):
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(source)
        yield os.path.join(folder, name)


def _plain(source: Source) -> str | bytes:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else bytes(source)


class Loader:
    """OpenCV makes a net's layers when it is first used, so scripts may register a class after reading.

    This keeps what is needed to build the net again until then.
    """

    def __init__(self, definition: Source, weights: Source | None) -> None:
        with _as_file(_plain(definition), "buffer") as path:
            self._text = prototxt.read_definition(path)
        self._name = path if is_path(definition) else "<buffer>"
        self._layers = written_layers(self._text)
        self._types = {layer.text("type") for layer in self._layers}
        # Of the known types, only HED's Crop is asked about: OpenCV's own layers may not survive it.
        is_bare = (layer.text("type") == "Crop" and not layer.blocks for layer in self._layers)
        self._suspects = self._types - {*layer_type_list(), ""} | ({"Crop"} if any(is_bare) else set())
        self._built: tuple[dict[str, custom.Factory], Net] | None = None
        self.awaits_registration = bool(self._suspects - self._factories().keys())
        self._weights, self._weights_name = "" if weights is None else _plain(weights), "buffer.caffemodel"
        if self._weights and isinstance(self._weights, str) and self.awaits_registration:
            with reporting("open", self._weights):  # now, since the file may be gone by the first use
                file = Path(self._weights)
                self._weights, self._weights_name = file.read_bytes(), file.name

    def net(self) -> Net:
        factories = self._factories()
        if self._built is None or self._built[0] != factories:
            with _as_file(self._weights or "", self._weights_name) as weights, log.only(logging.WARNING):
                self._built = factories, self._build(factories, weights or None)
        return self._built[1]

    def _factories(self) -> dict[str, custom.Factory]:
        found = {
            type: custom.registered(type) or (type in self._suspects and custom.registered_with_opencv(type))
            for type in self._types
        }
        return {type: factory for type, factory in found.items() if factory}

    def _build(self, factories: dict[str, custom.Factory], weights: str | None) -> Net:
        stored: dict[str, list[list[np.ndarray]]] = defaultdict(list)
        for each in read_weights(weights) if factories and weights else ():
            if each.blobs:
                stored[each.name].append([blob for blob in each.blobs if blob is not None])
        instances: list[custom.Instance] = []
        edits = []
        for layer in self._layers:
            namesakes, type = stored[layer.text("name")], layer.text("type")
            arrays = namesakes.pop(0) if namesakes else []
            if type in factories:
                edits += [(field.start, field.end, "") for field in layer.blocks]
                written = next(field for field in layer.fields if field.name == "type")
                edits.append((written.start, written.end, custom.definition(len(instances))))
                blobs = tuple(np.array(x[:, None] if x.ndim == 1 else x, np.float32) for x in arrays)
                script = factories[type](layer.params, blobs)
                instances.append(custom.Instance(type, script, [x.shape for x in arrays]))
        with custom.offering(instances):
            return Net(prototxt.parse_net(_edited(self._text, edits), self._name), TEST, weights=weights)


def _edited(text: str, edits: list[tuple[int, int, str]]) -> str:
    """Lines keep their numbers, for the sake of error messages."""
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + re.sub(r"[^\n]", "", text[start:end]) + text[end:]
    return text
