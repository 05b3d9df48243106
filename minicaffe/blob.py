"""The arrays that callers see, kept in step with the back end's only when someone looks."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape
from minicaffe.errors import CaffeError, shape_text
from minicaffe.formats.blobs import MAX_AXES, MAX_VALUES

_clock = itertools.count(1)


class Slot:
    """One array with two sides: the engine's value, and the C-ordered buffer that callers' views write to.

    The buffer is made when first asked for. While a view of it is alive, it is read before each use and
    written after each change. A `direct` slot, as parameters have, computes on the buffer itself.
    """

    before_change: Callable[[], object] | None = None  # of something that depends on the present contents

    def __init__(self, shape: Shape, dtype: np.dtype[Any], direct: bool = False, fill: float = 0.0) -> None:
        self.shape, self.dtype, self.direct, self.fill = shape, dtype, direct, fill
        self.version = next(_clock)  # changes whenever the contents may have
        self.identity = self.version  # changes when the engine's array is replaced
        self._value: Array | None = None
        self._ops: Ops | None = None  # whose value it is
        self._make: Callable[[], Array] | None = None  # gives the value, if it was put off
        self._buffer: np.ndarray | None = None  # flat, and perhaps longer than the shape needs
        self._host: np.ndarray | None = None  # the buffer in shape, while it holds the contents
        self._lease: Callable[[], np.ndarray | None] = _nothing  # the base of all views
        self._lent = False  # a view may have been written to since the last `get`

    @property
    def is_blank(self) -> bool:
        """Whether nothing was ever put here, so that it holds `fill`."""
        return self._value is None and self._host is None and self._make is None

    @property
    def is_watched(self) -> bool:
        return self._lease() is not None

    @property
    def is_lent(self) -> bool:
        """Whether a caller may have written to it since the engine last read it."""
        return self._lent

    def peek(self) -> np.ndarray:
        """The contents, to read at once. They may be the engine's own memory."""
        if self._host is not None:
            return self._host
        self._realise()
        if self._value is None or self._ops is None:
            return np.full(self.shape, self.fill, self.dtype) if self._value is None else self._value
        self._value = self._ops.evaluate(self._value)
        return np.asarray(self._value)

    def take(self) -> np.ndarray:
        """Like `peek`, for the engine when it keeps a copy of its own."""
        if self._lent and self._host is not None:
            self._value, self._lent = None, self.is_watched
        return self.peek()

    def copy(self) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        self._copy_to(result)
        return result

    def expect_change(self) -> None:
        if self.before_change is not None:
            self.before_change()
            self.before_change = None

    def view(self) -> np.ndarray:
        """A writable array that stays live."""
        self.expect_change()
        self._expose()
        base = self._lease()
        if base is None:
            assert self._buffer is not None
            base = np.frombuffer(self._buffer.data, self.dtype)  # NumPy makes this the base of its views
            self._lease = weakref.ref(base)
        self._lent, self.version = True, next(_clock)
        return base[: math.prod(self.shape)].reshape(self.shape)

    def write(self, values: Any) -> None:
        """Copy `values` in, with NumPy's broadcasting."""
        self.expect_change()
        if self._host is None:
            self._claim_buffer()
        assert self._host is not None
        self._host[...] = values
        self._make, self._lent, self.version = None, True, next(_clock)
        if self._value is not self._host:
            self._value = None

    def resize(self, shape: Shape) -> None:
        """As in Caffe, the flat contents stay unless they outgrow the buffer."""
        if shape == self.shape:
            return
        room = math.prod(self.shape) if self._buffer is None else len(self._buffer)
        keeps = math.prod(shape) <= room and not self.is_blank and not self.fill
        if keeps:
            self._expose()
        self.shape, self._value, self._make, self._host = shape, None, None, None
        self.version = self.identity = next(_clock)
        if keeps:
            self._claim_buffer()
        else:
            self.clear()

    def get(self, ops: Ops, evaluated: bool = True) -> Array:
        """The engine's value. It must not be written to."""
        if self._lent or self._ops is not ops or self._value is None:
            self._take_in(ops)
        if evaluated:
            self._value = ops.evaluate(self._value)
        return self._value

    def set(self, ops: Ops, value: Array, shape: Shape | None = None) -> None:
        """Hold `value`, which the slot does not copy unless a view is alive."""
        self.version = next(_clock)
        if value is self._host:  # updated where it lay
            return
        self.shape = value.shape if shape is None else shape
        self._value, self._ops, self._make, self._host, self._lent = value, ops, None, None, False
        self.identity = self.version
        if self.is_watched:
            self._expose()
            self._lent = True
        else:
            self._buffer = None

    def add(self, ops: Ops, gradient: Array) -> None:
        self.set(ops, ops.add(self.get(ops), ops.reshape(ops.evaluate(gradient), self.shape)))

    def holds(self, value: Array) -> bool:
        """Whether the contents are `value` itself, with no buffer that a caller may have changed."""
        return value is self._value and self._host is None

    def refresh(self, ops: Ops, value: Array, shape: Shape) -> None:
        """Like `set`, for a `value` that may be the one held, written anew."""
        if value is self._value and self._host is None:
            self.version = next(_clock)
        else:
            self.set(ops, value, shape)

    def defer(self, ops: Ops | None, make: Callable[[], Array], shape: Shape) -> None:
        """Hold what `make` gives, and call it only if someone looks. With no `ops`, it gives a host array."""
        self.shape, self._value, self._host, self._ops, self._make = shape, None, None, ops, make
        self.version = self.identity = next(_clock)
        self._lent = self.is_watched
        if self._lent:
            self._expose()

    def clear(self) -> None:
        self._value = self._make = self._host = None
        self.version = self.identity = next(_clock)
        if self.is_watched:
            self._expose()
        else:
            self._buffer, self._lent = None, False

    def _realise(self) -> None:
        if self._make is not None:
            self._value, self._make = self._make(), None

    def _copy_to(self, target: np.ndarray) -> None:
        self._realise()
        if self._host is None and self._value is not None and self._ops is not None:
            self._ops.copy_to_host(self._value, target)
        else:
            target[...] = self.fill if self.is_blank else self.peek()

    def _claim_buffer(self) -> None:
        count = math.prod(self.shape)
        if self._buffer is None or len(self._buffer) < count:
            self._buffer, self._lease = _aligned_zeros(count, self.dtype), _nothing
        self._host = self._buffer[:count].reshape(self.shape)

    def _expose(self) -> None:
        if self._host is None:
            self._claim_buffer()
            host, self._host = self._host, None
            assert host is not None
            self._copy_to(host)
            self._host = host
            if self.direct:  # one copy is enough
                self._value = None

    def _take_in(self, ops: Ops) -> None:
        self._realise()
        if self._value is not None and self._ops is ops and (self._host is None or self._is_unchanged()):
            self._lent = self.is_watched
            return
        if self.is_blank and not self.direct:
            value = (
                ops.asarray(np.full(self.shape, self.fill, self.dtype))
                if self.fill
                else ops.zeros(self.shape)
            )
        else:
            self._expose()
            assert self._host is not None
            value = ops.asarray(self._host) if self.direct else ops.from_host(self._host)
        self.version = next(_clock)
        if value is not self._value:
            self.identity = self.version
        self._value, self._ops, self._lent = value, ops, self.is_watched

    def _is_unchanged(self) -> bool:
        assert self._host is not None
        if self.direct:
            return False
        bits = f"u{self.dtype.itemsize}"  # so that NaN equals itself
        value, host = np.asarray(self._value, self.dtype).view(bits), self._host.view(bits)
        return np.array_equal(value.flat[:8], host.flat[:8]) and np.array_equal(value, host)


def _nothing() -> None:
    return None


def _aligned_zeros(count: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Starting on a cache line, since kernels read and write parameters where they lie."""
    raw = np.zeros(count + 16, dtype)
    start = -raw.ctypes.data % 64 // dtype.itemsize
    return raw[start : start + count]


class Blob:
    """A value and its gradient. `data` and `diff` are writable arrays, which later passes read and write."""

    def __init__(self, data: Slot, diff: Slot, shape: Shape | None = None) -> None:
        self.data_slot, self.diff_slot = data, diff
        self._own_shape = shape  # of a shared parameter whose owner shapes it otherwise

    @staticmethod
    def blank(shape: Shape, dtype: np.dtype[Any], direct: bool = False) -> Blob:
        return Blob(Slot(shape, dtype, direct), Slot(shape, dtype, direct))

    @property
    def data(self) -> np.ndarray:
        return self.data_slot.view().reshape(self.shape)

    @property
    def diff(self) -> np.ndarray:
        self.diff_slot.resize(self.data_slot.shape)
        return self.diff_slot.view().reshape(self.shape)

    @property
    def shape(self) -> Shape:
        return self._own_shape or self.data_slot.shape

    @property
    def count(self) -> int:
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
        shape = tuple(map(operator.index, dims))
        check_size("the blob", shape)
        self._own_shape = None
        self.data_slot.resize(shape)
        self.diff_slot.resize(shape)

    def __repr__(self) -> str:
        return f"<Blob {self.shape}>"


class BlobVec(list[Blob]):
    """A layer's parameters."""

    def add_blob(self, *dims: int) -> None:
        """Add a learned blob of zeros."""
        self.append(Blob.blank((0,), np.dtype(np.float32), direct=True))
        self[-1].reshape(*dims)


def check_size(what: str, shape: Shape | None) -> None:
    if shape is None:
        return
    if len(shape) > MAX_AXES:
        raise CaffeError(f"{what} would have {len(shape)} axes, and the limit is {MAX_AXES}")
    if min(shape, default=0) < 0:
        raise CaffeError(f"{what} would be {shape_text(shape)}, but a dim cannot be negative")
    if math.prod(filter(None, shape)) > MAX_VALUES:
        message = f"{what} would be {shape_text(shape)}, and the limit is {MAX_VALUES:,} values in a blob"
        raise CaffeError(message, help="use a smaller batch, input or layer")
