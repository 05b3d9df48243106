"""BlobProto to array and back, with the values moved as bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minicaffe import int8
from minicaffe.errors import CaffeError, shape_text
from minicaffe.formats import binary, wire
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.proto.caffe_pb2 import BlobProto, BlobShape

MAX_AXES = 32
MAX_VALUES = (1 << 31) - 1

_LEGACY_SHAPE = (1, 2, 3, 4)
_DATA, _DIFF, _SHAPE, _DOUBLE_DATA, _DOUBLE_DIFF = 5, 6, 7, 8, 9
_UNPACKED = {_DATA: wire.FIXED32, _DIFF: wire.FIXED32, _DOUBLE_DATA: wire.FIXED64, _DOUBLE_DIFF: wire.FIXED64}
_RAW_TYPE, _RAW_DATA = 10, 12  # NVIDIA's and OpenCV's, for half precision
_INT8_DATA, _INT8_STEP, _INT8_AXIS = 2000, 2001, 2002
_FLOAT16 = 2
_RAW_TYPES = {0: "<f8", 1: "<f4", _FLOAT16: "<f2", 3: "<i4", 4: "<u4"}


def read_blob(path: PathLike) -> np.ndarray:
    """The array in a `.binaryproto` file."""
    with binary.opened(path, binary.BLOB) as content:
        assert content is not None
        return decode(content, outermost=True).copy()


def write_blob(path: PathLike, array: np.ndarray, legacy: bool = False) -> None:
    """With `legacy`, the shape is padded on the left to num, channels, height and width."""
    with atomic_write(path) as file:
        file.writelines(encode(array, legacy=legacy))


def blob_to_array(blob: BlobProto, diff: bool = False) -> np.ndarray:
    try:
        return decode(memoryview(blob.SerializeToString()), diff=diff).copy()
    except wire.Damaged as fault:
        raise CaffeError(str(fault)) from None


def array_to_blob(array: np.ndarray, diff: np.ndarray | None = None) -> BlobProto:
    return BlobProto.FromString(b"".join(encode(array, diff)))


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES:
        raise wire.Damaged(f"a blob has {len(shape)} axes, over the limit of {MAX_AXES}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_VALUES:
        raise wire.Damaged(
            f"a blob of shape {shape_text(shape)} is outside the limit of {MAX_VALUES:,} values"
        )


def as_floats(array: np.ndarray) -> np.ndarray:
    """Doubles stay doubles, and all else becomes float32."""
    return array.astype("<f8" if array.dtype.itemsize == 8 else "<f4", copy=False)


def decode(view: memoryview, outermost: bool = False, diff: bool = False) -> np.ndarray:
    """A serialised BlobProto's values: if they are floats or doubles, a read-only view of its bytes."""
    numbers: dict[int, int] = {}
    payloads: dict[int, memoryview] = {}
    for number, kind, value in wire.fields(view, outermost):
        unpacked = _UNPACKED.get(number) == kind
        if unpacked or (kind == wire.BYTES and number in payloads and _DATA <= number <= _DOUBLE_DIFF):
            # A writer may give a field in pieces, which protobuf joins.
            return decode(memoryview(BlobProto.FromString(bytes(view)).SerializeToString()), diff=diff)
        if kind == wire.VARINT:
            numbers[number] = wire.integer(value)
        elif kind == wire.BYTES:
            payloads[number] = value

    double, single = (_DOUBLE_DIFF, _DIFF) if diff else (_DOUBLE_DATA, _DATA)
    choices = [(double, "<f8"), (single, "<f4")]
    if not diff:
        choices.append((_RAW_DATA, _RAW_TYPES.get(numbers.get(_RAW_TYPE, 0), "")))
        choices.append((_INT8_DATA, "i1"))
    payload, dtype = next(((payloads[n], dtype) for n, dtype in choices if payloads.get(n)), (b"", "<f4"))
    if not dtype or len(payload) % np.dtype(dtype).itemsize:
        raise wire.Damaged("a blob's values are not of a known type")
    values = np.frombuffer(payload, dtype)

    if any(number in numbers for number in _LEGACY_SHAPE):
        shape = [numbers.get(number, 0) for number in _LEGACY_SHAPE]
    else:
        shape = list(BlobShape.FromString(bytes(payloads.get(_SHAPE, b""))).dim)
    check_shape(shape)
    absent = [BlobProto.DESCRIPTOR.fields_by_number[n].name for n in _LEGACY_SHAPE if n not in numbers]
    if values.size and 0 < len(absent) < len(_LEGACY_SHAPE):
        raise wire.Damaged(f"a blob's shape has no {' or '.join(absent)}; its writer must set all four")
    if values.size != math.prod(shape):
        raise wire.Damaged(f"a blob whose shape is {shape_text(shape)} holds {values.size:,} values")
    if dtype == "i1":
        return _scaled(values.reshape(shape), payloads.get(_INT8_STEP, b""), numbers.get(_INT8_AXIS, 0))
    return as_floats(values.reshape(shape))


def _scaled(multiples: np.ndarray, steps: wire.Piece, axis: int) -> np.ndarray:
    if not 0 <= axis < multiples.ndim or len(steps) != 4 * multiples.shape[axis]:
        raise wire.Damaged("a blob of int8 values does not have a step for each channel")
    with np.errstate(all="ignore"):
        return multiples * np.frombuffer(steps, "<f4").reshape(-1, *[1] * (multiples.ndim - axis - 1))


def encode_int8(data: np.ndarray, axis: int) -> list[wire.Piece] | None:
    """Rounded weights as bytes, with a step for each place along `axis`. None if that would change them."""
    with np.errstate(all="ignore"):
        multiples, steps = int8.split_weights(np, data, axis)
        if data.dtype != np.float32 or not np.array_equal(multiples * steps, data):
            return None
    blob = BlobProto(shape=BlobShape(dim=data.shape), int8_step=steps.ravel().tolist(), int8_axis=axis)
    return [blob.SerializeToString(), *wire.nested(_INT8_DATA, [multiples.astype(np.int8).tobytes()])]


def encode(data: np.ndarray, diff: np.ndarray | None = None, legacy: bool = False) -> list[wire.Piece]:
    """The pieces of a serialised BlobProto, in the order that protobuf writes them."""
    data = as_floats(np.asarray(data))
    double = data.dtype.itemsize == 8
    values: list[wire.Piece] = []
    for number, array in zip((_DOUBLE_DATA, _DOUBLE_DIFF) if double else (_DATA, _DIFF), (data, diff)):
        if array is not None and data.size:
            values += wire.nested(number, [np.ascontiguousarray(array, data.dtype).ravel().data.cast("B")])
    if legacy:
        if data.ndim > 4:
            raise CaffeError(f"the legacy blob format has 4 axes, too few for {shape_text(data.shape)}")
        num, channels, height, width = (1, 1, 1, 1, *data.shape)[-4:]
        return [
            BlobProto(num=num, channels=channels, height=height, width=width).SerializeToString(),
            *values,
        ]
    shape = wire.nested(_SHAPE, [BlobShape(dim=data.shape).SerializeToString()]) if data.ndim else []
    return shape + values if double else values + shape


def encode_half(data: np.ndarray) -> list[wire.Piece]:
    """The same in half precision, in the fields that NVIDIA's fork and OpenCV add."""
    shape = wire.nested(_SHAPE, [BlobShape(dim=data.shape).SerializeToString()])
    kind = wire.varint(_RAW_TYPE << 3 | wire.VARINT) + wire.varint(_FLOAT16)
    return [*shape, kind, *wire.nested(_RAW_DATA, [data.astype(_RAW_TYPES[_FLOAT16]).tobytes()])]
