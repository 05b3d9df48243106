"""A value and its gradient, as scripts see them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.errors import CaffeError, shape_text
from minicaffe.formats.blobs import MAX_AXES, MAX_VALUES
from minicaffe.synced_array import PARAMETER_CHANGES, SyncedArray


class Blob:
    """A value and its gradient. `data` and `diff` are writable arrays, which later passes read and write."""

    def __init__(self, data: SyncedArray, diff: SyncedArray, shape: Shape | None = None) -> None:
        self.data_slot, self.diff_slot = data, diff
        self.own_shape = shape  # if it shares its data with a blob of another shape, as Flatten's top does

    @staticmethod
    def blank(shape: Shape, dtype: np.dtype[Any], is_param: bool = False) -> Blob:
        return Blob(SyncedArray(shape, dtype, is_param), SyncedArray(shape, dtype, is_param))

    @property
    def data(self) -> np.ndarray:
        """The values. The next pass sees what is written here."""
        view = self.data_slot.view()
        return view if self.own_shape is None else view.reshape(self.shape)

    @property
    def diff(self) -> np.ndarray:
        """The gradient of the loss by the values."""
        self._fit_diff()
        return self.diff_slot.view().reshape(self.shape)

    def _fit_diff(self) -> None:
        if math.prod(self.diff_slot.shape) != self.count:
            self.diff_slot.resize(self.shape)

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        shape, own = self.data_slot.shape, self.own_shape
        return own if own is not None and math.prod(own) == math.prod(shape) else shape

    def peek(self) -> np.ndarray:
        """The data, to read at once. Unlike `data`, it costs the next pass nothing."""
        return self.data_slot.peek().reshape(self.shape)

    def copy_data(self) -> np.ndarray:
        values = self.data_slot.copy()
        return values if self.own_shape is None else values.reshape(self.shape)

    def copy_diff(self) -> np.ndarray:
        self._fit_diff()
        return self.diff_slot.copy().reshape(self.shape)

    def write(self, values: Any) -> None:
        """`data[...] = values`, without first fetching what it replaces."""
        if self.own_shape is None:
            self.data_slot.write(values)
        else:
            self.data_slot.write(np.broadcast_to(values, self.shape).reshape(self.data_slot.shape))

    def get(self, ops: Ops) -> Array:
        """The data on a back end."""
        array = self.data_slot.get(ops)
        return array if self.own_shape is None else ops.reshape(ops.materialize(array), self.shape)

    @property
    def count(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def _legacy(self, axis: int) -> int:
        if len(self.shape) > 4:
            message = (
                f"num, channels, height and width need at most 4 axes, but the blob has {len(self.shape)}"
            )
            raise CaffeError(message, help="use blob.shape")
        return (*self.shape, 1, 1, 1, 1)[axis]

    num = property(lambda self: self._legacy(0))
    channels = property(lambda self: self._legacy(1))
    height = property(lambda self: self._legacy(2))
    width = property(lambda self: self._legacy(3))

    def reshape(self, *dims: int) -> None:
        """Take a new shape. After an input's, the next pass reshapes the rest of the net."""
        shape = tuple(map(operator.index, dims))
        check_size("the blob", shape)
        self.resize(shape)

    def resize(self, shape: Shape) -> None:
        if self.own_shape is None or math.prod(shape) != self.count:
            self.data_slot.resize(shape)
        if self.own_shape is not None:
            self.own_shape = shape
        self.diff_slot.resize(self.data_slot.shape if self.diff_slot.is_param else shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the values, and shares nothing with any net."""
        diff = None if self.diff_slot.is_blank else self.copy_diff()
        return _restored, (self.copy_data(), diff, self.data_slot.is_param)

    def __repr__(self) -> str:
        return f"<Blob {self.shape}>"


def _restored(data: np.ndarray, diff: np.ndarray | None, is_param: bool) -> Blob:
    blob = Blob.blank(data.shape, data.dtype, is_param)
    blob.data_slot.write(data)
    if diff is not None:
        blob.diff_slot.write(diff)
    return blob


def _noting_change(method: Any) -> Any:
    @functools.wraps(method)
    def change(*args: Any, **options: Any) -> Any:
        try:
            return method(*args, **options)
        finally:
            PARAMETER_CHANGES.note()

    return change


class BlobVec(list[Blob]):
    """A layer's parameters. A script may put other blobs in their places."""

    __setitem__, __delitem__ = _noting_change(list.__setitem__), _noting_change(list.__delitem__)
    __iadd__, __imul__ = _noting_change(list.__iadd__), _noting_change(list.__imul__)
    append, extend, insert = map(_noting_change, (list.append, list.extend, list.insert))
    clear, pop, remove = map(_noting_change, (list.clear, list.pop, list.remove))
    reverse, sort = _noting_change(list.reverse), _noting_change(list.sort)

    def add_blob(self, *dims: int) -> None:
        """Add a learned blob of zeros."""
        self.append(Blob.blank((0,), np.dtype(np.float32), is_param=True))
        self[-1].reshape(*dims)


def is_within_limits(shape: Shape | None) -> bool:
    """A quick test that most shapes pass. `check_size` judges the others."""
    return not shape or (len(shape) <= MAX_AXES and min(shape) > 0 and math.prod(shape) <= MAX_VALUES)


def check_size(what: str, shape: Shape | None) -> None:
    if shape is None or is_within_limits(shape):
        return
    if len(shape) > MAX_AXES:
        raise CaffeError(f"{what} would have {len(shape)} axes, and the limit is {MAX_AXES}")
    if min(shape, default=0) < 0:
        raise CaffeError(f"{what} would be {shape_text(shape)}, but a dim cannot be negative")
    if math.prod(filter(None, shape)) > MAX_VALUES:
        message = f"{what} would be {shape_text(shape)}, and the limit is {MAX_VALUES:,} values in a blob"
        raise CaffeError(message, help="use a smaller batch, input or layer")
