"""The records of Caffe's databases, to arrays and back."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError

from minicaffe.data import images
from minicaffe.data.decoding import decode_stack, png_stack
from minicaffe.data.prefetch import parallel_map
from minicaffe.data.transform import Items
from minicaffe.errors import CaffeError, shape_text
from minicaffe.formats import wire
from minicaffe.proto.caffe_pb2 import Datum

LARGE = 1 << 15  # bytes of an item that costs more to copy than to handle alone
# How protobuf writes the channels, height and width; and how the pixels' field starts.
_SIZES, _DATA = re.compile(rb"\x08%s\x10%s\x18%s" % ((rb"[\x80-\xff]{0,4}[\0-\x7f]",) * 3)), b"\x22"
_CURE = "each record must be a serialized Datum, as minicaffe convert-imageset writes"


def parse(records: Sequence[bytes]) -> list[Datum]:
    try:
        return list(map(Datum.FromString, records))
    except DecodeError:
        raise CaffeError("a record of the database is damaged, or is not a Datum", help=_CURE) from None


def unpack(records: Sequence[bytes], channels: int | None = None) -> tuple[Items, np.ndarray]:
    """The records' items and labels. Encoded images are decoded to `channels`."""
    if alike := _unpack_alike(records):
        return alike
    datums = parse(records)
    labels = np.array([datum.label for datum in datums], np.float32)
    if all(datum.encoded for datum in datums) and len(records[0]) < png_stack.LARGEST:
        stack = decode_stack([datum.data for datum in datums], channels)
        if stack is not None:
            return stack, labels
    return parallel_map(lambda datum: to_array(datum, channels), datums), labels


def _unpack_alike(records: Sequence[bytes]) -> tuple[Items, np.ndarray] | None:
    """The usual case, without parsing each record: one head, raw pixels, and a short tail with the label."""
    sizes = _SIZES.match(records[0])
    if not sizes or not (layout := _layout(sizes[0])):
        return None
    head, shape = layout
    start, end = len(head), len(head) + math.prod(shape)
    labels = [_label(each[end:]) for each in records if each.startswith(head) and 0 <= len(each) - end < 16]
    if len(labels) < len(records) or None in labels:
        return None
    pixels: Items
    if end - start > LARGE:
        pixels = [np.ndarray(shape, np.uint8, record, start) for record in records]
    else:
        joined = b"".join([record[start:end] for record in records])
        pixels = np.frombuffer(joined, np.uint8).reshape(-1, *shape)
    return pixels, np.array(labels, np.float32)


@lru_cache(maxsize=256)
def _layout(sizes: bytes) -> tuple[bytes, tuple[int, int, int]] | None:
    """For a record that starts with these `sizes`: all that comes before its pixels, and their shape."""
    (datum,) = parse([sizes])
    shape = datum.channels, datum.height, datum.width
    return (sizes + _DATA + wire.varint(math.prod(shape)), shape) if min(shape) > 0 else None


@lru_cache(maxsize=4096)
def _label(tail: bytes) -> int | None:
    """None if the tail says anything else."""
    (datum,) = parse([tail])
    others = {field.name for field, _ in datum.ListFields()} - {"label", "encoded"}
    return None if others or datum.encoded else datum.label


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
