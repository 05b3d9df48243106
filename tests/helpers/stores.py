"""Small data sets for tests, written with the stores' own libraries, and data layers built on their own."""

import gzip
import struct

import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

from minicaffe.layers.base import Context, Run
from minicaffe.layers.registry import layer_class
from minicaffe.proto.caffe_pb2 import TEST, Datum, LayerParameter


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def raw_records(items, labels=None):
    labels = range(len(items)) if labels is None else labels
    return [
        Datum(
            channels=x.shape[0], height=x.shape[1], width=x.shape[2], data=x.tobytes(), label=y
        ).SerializeToString()
        for x, y in zip(items, labels)
    ]


def write_database(path, records, backend="lmdb"):
    pairs = [(b"%08d_image" % number, record) for number, record in enumerate(records)]
    if backend == "lmdb":
        with (
            lmdb.open(str(path), map_size=1 << 28, sync=False) as store,
            store.begin(write=True) as transaction,
        ):
            transaction.cursor().putmulti(pairs)
    else:
        with pytest.importorskip("plyvel").DB(str(path), create_if_missing=True) as store:
            for pair in pairs:
                store.put(*pair)
            store.compact_range(start=b"0", stop=b"9")
    return path


def read_database(path, backend="lmdb"):
    if backend == "lmdb":
        with lmdb.open(str(path), readonly=True) as store, store.begin() as transaction:
            pairs = list(transaction.cursor())
    else:
        with pytest.importorskip("plyvel").DB(str(path)) as store:
            pairs = list(store)
    return {key.decode(): Datum.FromString(record) for key, record in pairs}


def write_image(path, planes):
    """Save grey or BGR planes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(planes[0] if len(planes) == 1 else planes[::-1].transpose(1, 2, 0)).save(path)
    return path


def write_idx(path, array):
    content = (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    )
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def source(spec, phase=TEST, seed=1):
    """A data layer from its message, or from prototxt, in which the tops default to data and label."""
    if isinstance(spec, str):
        spec = text_format.Parse(spec, LayerParameter())
        spec.top.extend([] if spec.top or spec.bottom else ["data", "label"])
    return layer_class(spec.type)(spec, Context(phase, seed=seed))


def batch(layer, number, *bottoms):
    return layer.forward(Run(None, None, number), *bottoms)[0]
