"""`.caffemodel` files, binary and HDF5."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
from google.protobuf.message import DecodeError

from minicaffe import int8
from minicaffe.errors import quoted
from minicaffe.formats import binary, blobs, hdf5, state_dict, wire
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.formats.prototxt import MAX_LAYERS
from minicaffe.formats.upgrade import V0_TYPES, V1_TYPES, upgrade_net
from minicaffe.proto.caffe_pb2 import LayerParameter, NetParameter

MAX_BLOBS = 1000  # in one layer

_LAYER, _V1_LAYER, _V0_LAYER, _INPUT = 100, 2, 1, 3
# In each syntax, the numbers of a layer's name, type and blobs. The forks agree on nothing else.
_NUMBERS = {_LAYER: (1, 2, 7), _V1_LAYER: (4, 5, 6), _V0_LAYER: (1, 2, 50)}


class StoredLayer(NamedTuple):
    name: str
    type: str  # empty if the file does not say, as with HDF5
    blobs: list[np.ndarray | None]  # HDF5 omits tied blobs: they are None, or missing from the end


class SavedLayer(NamedTuple):
    spec: LayerParameter
    data: list[np.ndarray]
    diffs: list[np.ndarray] | None = None
    owned: Sequence[bool] = ()  # false for a blob that is tied to an earlier one


def read_weights(path: PathLike) -> list[StoredLayer]:
    """Every layer of a weights file from any fork or year. The arrays may be read-only and unaligned."""
    if state_dict.is_state_dict(path):
        return [StoredLayer(name, kind, [*arrays]) for name, kind, arrays in state_dict.read_modules(path)]
    with binary.opened(path, binary.WEIGHTS, hdf5=True) as content:
        if content is None:
            return _read_hdf5(path)
        layers = []
        for number, kind, value in wire.fields(content, outermost=True):
            if kind == wire.BYTES and number in (_LAYER, _V1_LAYER):
                layers.append(_decode_layer(value, number))
            if len(layers) > MAX_LAYERS:
                raise wire.Damaged(f"it is over the limit of {MAX_LAYERS:,} layers")
        if not layers:
            raise wire.Damaged("it holds no layers")
        return layers


def read_first_layer(path: PathLike) -> LayerParameter | None:
    """The definition of a binary weights file's first layer, if that is small, as a data layer is."""
    if not os.path.isfile(path):  # a pipe can be read only once
        return None
    with suppress(OSError, wire.Damaged, DecodeError), open(path, "rb") as file:
        for number, kind, value in wire.fields(memoryview(file.read(1 << 20))):
            if (number, kind) == (_LAYER, wire.BYTES):
                return LayerParameter.FromString(bytes(value))
    return None


def _decode_layer(view: memoryview, syntax: int) -> StoredLayer:
    name_at, type_at, blobs_at = _NUMBERS[syntax]
    name = type_name = ""
    arrays: list[np.ndarray | None] = []
    for number, kind, value in wire.fields(view):
        if (syntax, number, kind) == (_V1_LAYER, type_at, wire.VARINT):
            type_name = V1_TYPES.get(wire.integer(value), "")
        elif kind != wire.BYTES:
            continue
        elif (syntax, number) == (_V1_LAYER, _V0_LAYER):
            name, type_name, arrays = _decode_layer(value, _V0_LAYER)
            type_name = V0_TYPES.get(type_name, type_name)
        elif number == name_at:
            name = str(value, "utf-8", "replace")
        elif number == type_at:
            type_name = str(value, "utf-8", "replace")
        elif number == blobs_at:
            try:
                arrays.append(blobs.decode(value))
            except wire.Damaged as fault:
                raise wire.Damaged(f"in layer {quoted(name)}, {fault}") from None
    return StoredLayer(name, type_name, arrays)


def _read_hdf5(path: PathLike) -> list[StoredLayer]:
    with hdf5.reading(path, binary.WEIGHTS) as items:
        layers: dict[str, StoredLayer] = {}
        for key, item in items.items():
            if not key.startswith("data/"):
                continue
            if not hasattr(item, "shape"):  # a group; Caffe nests them where a name holds "/"
                layers[key] = StoredLayer(
                    unquote(key[5:].partition("%%")[0]) if "%%" in key else key[5:], "", []
                )
                continue
            group, _, index = key.rpartition("/")
            if group not in layers or not index.isdecimal() or int(index) >= MAX_BLOBS:
                raise wire.Damaged(f"{quoted(key)} is not a layer's blob")
            arrays = layers[group].blobs
            arrays += [None] * (int(index) + 1 - len(arrays))
            arrays[int(index)] = hdf5.array_of(item)
        return [layers[key] for key in sorted(layers, key=lambda key: key.partition("%%")[2])]


def upgraded_weights(path: PathLike) -> bytes:
    """A binary weights file in the modern syntax. Blobs keep their legacy shapes, as Caffe needs."""
    read_weights(path)  # for its checks
    with binary.opened(path, binary.WEIGHTS) as content:
        assert content is not None
        if all(number not in (_V1_LAYER, _INPUT) for number, _, _ in wire.fields(content)):
            return bytes(content)  # unparsed, since it may hold a fork's fields
        net = NetParameter.FromString(bytes(content))
        try:
            upgrade_net(Document(net, path))
            return net.SerializePartialToString()
        except (ValueError, TypeError):  # protobuf reads such text as bytes, and will not copy it
            raise wire.Damaged("it holds text that is not UTF-8") from None


def write_weights(path: PathLike, name: str, layers: Sequence[SavedLayer], hdf5: bool = False) -> None:
    with atomic_write(path) as file:
        dump_weights(file, name, layers, hdf5)


def dump_weights(file: BinaryIO, name: str, layers: Sequence[SavedLayer], as_hdf5: bool) -> None:
    if as_hdf5:
        _dump_hdf5(file, layers)
        return
    file.write(NetParameter(name=name).SerializeToString())
    for layer in layers:
        spec = LayerParameter()
        spec.CopyFrom(layer.spec)
        spec.ClearField("blobs")
        pieces: list[wire.Piece] = [spec.SerializePartialToString()]
        for index, data in enumerate(layer.data):
            diff = layer.diffs[index] if layer.diffs else None
            axis = int8_axis(spec) if index == 0 and diff is None else None
            small = None if axis is None else blobs.encode_int8(np.asarray(data), axis)
            pieces += wire.nested(_NUMBERS[_LAYER][2], small or blobs.encode(data, diff))
        file.writelines(wire.nested(_LAYER, pieces))


def int8_axis(spec: LayerParameter) -> int | None:
    """If the layer rounds its weights, their axis of output channels."""
    if spec.type == "InnerProduct":
        return int(spec.inner_product_param.transpose) if spec.inner_product_param.int8_weights else None
    return 0 if spec.type in int8.CONVOLUTIONS and spec.convolution_param.int8_weights else None


def _dump_hdf5(file: BinaryIO, layers: Sequence[SavedLayer]) -> None:
    with hdf5.writing(file) as root:
        root.create_group("data")
        taken = {"", "."}
        for index, layer in enumerate(layers):
            key = layer.spec.name
            if key in taken or any(mark in key for mark in ("/", "\0", "%%")):
                # No group can have this name. The suffix keeps layers of one name in their order.
                key = f"{quote(key, safe='')}%%{index:06}"
            taken.add(key)
            group = root.create_group(f"data/{key}")
            for at, data in enumerate(layer.data):
                if not layer.owned or layer.owned[at]:
                    group[str(at)] = blobs.as_floats(np.asarray(data))
            for at, diff in enumerate(layer.diffs or ()):
                root[f"diff/{key}/{at}"] = blobs.as_floats(np.asarray(diff))
