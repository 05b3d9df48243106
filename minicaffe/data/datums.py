"""The records of Caffe's databases, to arrays and back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from minicaffe.data import images
from minicaffe.data.prefetch import parallel_map
from minicaffe.data.transform import Items
from minicaffe.errors import CaffeError, shape_text
from minicaffe.proto.caffe_pb2 import Datum

_CURE = "each record must be a serialized Datum, as minicaffe convert-imageset writes"


def parse(records: Sequence[bytes]) -> list[Datum]:
    try:
        return list(map(Datum.FromString, records))
    except DecodeError:
        raise CaffeError("a record of the database is damaged, or is not a Datum", help=_CURE) from None


def unpack(records: Sequence[bytes], channels: int | None = None) -> tuple[Items, np.ndarray]:
    """The records' items and labels. Encoded images are decoded to `channels`."""
    datums = parse(records)
    labels = np.array([datum.label for datum in datums], np.float32)
    contents = [datum.data for datum in datums]
    kinds = {(d.encoded, len(content), d.channels, d.height, d.width) for d, content in zip(datums, contents)}
    if len(kinds) == 1 and contents[0] and not datums[0].encoded:  # the usual case, done for all at once
        return np.frombuffer(b"".join(contents), np.uint8).reshape(-1, *to_array(datums[0]).shape), labels
    return parallel_map(lambda datum: to_array(datum, channels), datums), labels


def to_array(datum: Datum, channels: int | None = None) -> np.ndarray:
    if datum.encoded:
        return images.decode(datum.data, channels)
    shape = (datum.channels, datum.height, datum.width)
    content = datum.data
    values = np.frombuffer(content, np.uint8) if content else np.array(datum.float_data, np.float32)
    if min(shape) <= 0 or math.prod(shape) != values.size:
        raise CaffeError(
            f"a record says that it is {shape_text(shape)}, but holds {values.size} values", help=_CURE
        )
    return values.reshape(shape)


def from_array(item: np.ndarray, label: int | None = None) -> Datum:
    """A Datum of a channels x height x width array, which holds bytes if the array does and else floats."""
    channels, height, width = item.shape
    datum = Datum(channels=channels, height=height, width=width, label=label)
    if item.dtype == np.uint8:
        datum.data = item.tobytes()
    else:
        datum.float_data.extend(item.ravel().tolist())
    return datum
