"""An array that callers see, kept in step with the back end's only while someone looks."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape

UNSTABLE = -1  # the stamp of an array that can change at any moment

SMALL = 4096  # values that NumPy copies before a kernel would have begun

_clock = itertools.count(1)
_nothing = type(None)  # to call in place of a weak reference


class Changes:
    """Its `latest` is new whenever any of a group of arrays has changed, which spares a look at each."""

    __slots__ = ("latest",)

    def __init__(self) -> None:
        self.latest = next(_clock)

    def note(self) -> None:
        self.latest = next(_clock)


PARAMETER_CHANGES = Changes()  # of every net's weights, diffs and histories, since any two nets may share
_UNWATCHED = Changes()


class Source(Protocol):
    """Where contents come from until someone wants them on the host."""

    ops: Ops | None  # whose arrays it gives; None for plain NumPy ones

    def fetch(self, key: Any) -> Array: ...


class Held:
    """The source of one array that is already there."""

    __slots__ = ("array", "ops")

    def __init__(self, ops: Ops | None, array: Array) -> None:
        self.ops, self.array = ops, array

    def fetch(self, key: None) -> Array:
        return self.array


class Later:
    """The source of a host array that is made only if it is wanted."""

    ops: Ops | None = None

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self.make = make

    def fetch(self, key: None) -> Array:
        return self.make()


class Snapshot:
    """A parameter as it once was. It is copied only when the parameter is about to change."""

    __slots__ = ("__weakref__", "array")

    def __init__(self, array: Array) -> None:
        self.array = array


class SyncedArray:
    """Contents with two sides: a source, and the C-ordered host buffer that callers' views write to.

    The buffer is made when first asked for. While a view of it is alive, it is read before each pass and
    written after. On the CPU, kernels compute on a parameter's buffer itself.
    """

    __slots__ = (
        *("_buffer", "_host", "_key", "_lease", "_shaped", "_snapshot", "changes"),
        *("dtype", "fill", "host_may_be_dirty", "is_blank", "is_param", "shape", "source", "version"),
    )

    def __init__(self, shape: Shape, dtype: np.dtype[Any], is_param: bool = False, fill: float = 0.0) -> None:
        self.shape, self.dtype, self.is_param, self.fill = shape, dtype, is_param, fill
        self.version = next(_clock)  # changes whenever the contents may have, and is no other array's
        self.changes = PARAMETER_CHANGES if is_param else _UNWATCHED  # told just after `version` changes
        self.is_blank = True  # nothing was put here, so it holds `fill`
        self.source: Source | None = None
        self.host_may_be_dirty = False  # the host side or the shape may differ from the source's
        self._key: Any = None
        self._buffer: np.ndarray | None = None  # flat, and perhaps longer than the shape needs
        self._shaped: np.ndarray | None = None  # the buffer in shape
        self._host: np.ndarray | None = None  # the same, while it holds the contents
        self._lease: Callable[[], np.ndarray | None] = _nothing  # the base of all views
        self._snapshot: Callable[[], Snapshot | None] = _nothing

    @property
    def has_live_view(self) -> bool:
        return self._lease() is not None

    @property
    def stamp(self) -> int:
        """The contents are the same for as long as `version` equals this."""
        return self.version if self._lease() is None else UNSTABLE

    # For callers

    def peek(self) -> np.ndarray:
        """The contents, to read at once. They may be the engine's own memory."""
        if self._host is None and self.source is not None:
            if self.source.ops is not None and (array := self._fetch()).shape == self.shape:
                return np.asarray(array, self.dtype)
            self._expose()
        return np.full(self.shape, self.fill, self.dtype) if self._host is None else self._host

    def copy(self) -> np.ndarray:
        if self._host is None and self.source is not None and self.source.ops is not None:
            array = self.source.fetch(self._key)
            if type(array) is np.ndarray and array.size < SMALL and array.shape == self.shape:
                return array.astype(self.dtype, "C")
        result = np.empty(self.shape, self.dtype)
        self._copy_to(result)
        return result

    def view(self) -> np.ndarray:
        """A writable array that stays live."""
        if self._snapshot is not _nothing:
            self._prepare_change()
        host = self._expose() if self._host is None else self._host
        base = self._lease()
        if base is None:
            assert self._buffer is not None
            base = np.frombuffer(self._buffer.data, self.dtype)  # NumPy makes this the base of its views
            self._lease = weakref.ref(base)
        self.host_may_be_dirty = True
        self.version = self.changes.latest = next(_clock)
        return (base if len(base) == host.size else base[: host.size]).reshape(self.shape)

    def write(self, values: Any) -> None:
        """Copy `values` in, with NumPy's broadcasting."""
        if self._snapshot is not _nothing:
            self._prepare_change()
        host = self._claim_buffer() if self._host is None else self._host
        host[...] = values
        self._host, self.source, self.is_blank = host, None, False
        self.version = self.changes.latest = next(_clock)

    def resize(self, shape: Shape) -> None:
        """As in Caffe, the flat contents stay unless they outgrow the buffer."""
        if shape == self.shape:
            return
        if self.is_blank and self._buffer is None:  # as most diffs are
            self.shape = shape
            self.version = self.changes.latest = next(_clock)
            return
        room = math.prod(self.shape) if self._buffer is None else len(self._buffer)
        self.shape, self.host_may_be_dirty = shape, True
        self.version = self.changes.latest = next(_clock)
        if self.fill or math.prod(shape) > room:
            self.clear()
        elif self._host is not None:
            self._host, self.source = self._claim_buffer(), None

    def clear(self) -> None:
        if self._snapshot is not _nothing:
            self._prepare_change()
        self._host = self.source = None
        self.is_blank, self.host_may_be_dirty = True, False
        self.version = self.changes.latest = next(_clock)
        if self._lease() is not None:
            self.update_view()
        elif not self.is_param:
            self._buffer = self._shaped = None

    # For the engine

    def get(self, ops: Ops) -> Array:
        """The contents on a back end. They may be the host buffer, and must not be written to."""
        if self.host_may_be_dirty:
            self._notice_edits()
        source = self.source
        if (
            source is not None
            and source.ops is ops
            and (array := source.fetch(self._key)).shape == self.shape
        ):
            return array
        host = self._expose() if self._host is None else self._host
        if not ops.compiles:
            return host
        self.source, self._key = Held(ops, array := ops.asarray(host)), None
        return array

    def writable(self, ops: Ops) -> Array:
        """The contents, for a back end that may change them where they lie. `set` must follow."""
        if ops.compiles:
            return self.get(ops)
        if self._snapshot is not _nothing:
            self._prepare_change()
        host, self.source = self._expose() if self._host is None else self._host, None
        return host

    def snapshot(self, ops: Ops) -> Snapshot:
        """The present contents for good, provided that no view is alive."""
        array, snapshot = self.get(ops), self._snapshot()
        if snapshot is None or snapshot.array is not array:
            snapshot = Snapshot(array)
            self._snapshot = weakref.ref(snapshot) if array is self._host else _nothing
            self.changes.note()
        return snapshot

    def set(self, ops: Ops | None, array: Array) -> None:
        """Hold `array`, which is not copied unless a view is alive."""
        if array is self._host:
            self.version = self.changes.latest = next(_clock)
        else:
            self.defer(Held(ops, array), None, array.shape)
            if self._buffer is not None:
                self.update_view()

    def touch(self) -> None:
        """Count as changed."""
        self.version = self.changes.latest = next(_clock)

    def defer(self, source: Source, key: Any, shape: Shape) -> None:
        """Hold what `source.fetch(key)` will give. `update_view` must follow, once it can give that."""
        self.shape, self.source, self._key, self._host = shape, source, key, None
        self.is_blank = self.host_may_be_dirty = False
        self.version = self.changes.latest = next(_clock)
        if self._buffer is not None and not self.is_param and self._lease() is None:
            is_worth_keeping = len(self._buffer) == math.prod(shape) < SMALL  # for the next look
            if not is_worth_keeping:
                self._buffer = self._shaped = None

    def update_view(self) -> None:
        if self._lease() is not None:
            self._expose()
            self.host_may_be_dirty = True

    def comes_from(self, source: Source) -> bool:
        """Whether it still holds what `source` gave."""
        if self.host_may_be_dirty:
            self._notice_edits()
        was_resized = self._host is None and self.host_may_be_dirty
        return self.source is source and not was_resized

    def is_callers(self) -> bool:
        """Whether the contents are what a caller left, and not what the engine gave."""
        if self.host_may_be_dirty:
            self._notice_edits()
        return self.source is None

    def was_edited(self) -> bool:
        """Whether a caller has changed the values through a view since the engine last read them."""
        if not self.host_may_be_dirty or self._host is None:
            return False
        return bool((self._host != self.fill).any()) if self.source is None else self.is_callers()

    def _fetch(self) -> Array:
        assert self.source is not None
        array = self.source.fetch(self._key)
        return array if self.source.ops is None else self.source.ops.materialize(array)

    def _copy_to(self, target: np.ndarray) -> None:
        if self._host is not None or self.source is None:
            target[...] = self.fill if self._host is None else self._host
        elif (array := self._fetch()).shape != self.shape:  # it was resized since
            flat, count = target.reshape(-1), min(array.size, target.size)
            flat[:count], flat[count:] = np.asarray(array).ravel()[:count], 0
        elif self.source.ops is None or (type(array) is np.ndarray and array.size < SMALL):
            target[...] = array
        else:
            self.source.ops.copy_to_host(array, target)

    def _claim_buffer(self) -> np.ndarray:
        if self._shaped is None or self._shaped.shape != self.shape:
            count = math.prod(self.shape)
            if self._buffer is None or len(self._buffer) < count:
                self._buffer, self._lease = _aligned_zeros(count, self.dtype), _nothing
            self._shaped = self._buffer[:count].reshape(self.shape)
        return self._shaped

    def _expose(self) -> np.ndarray:
        if self._host is None:
            self._prepare_change()
            before, host = self._buffer, self._claim_buffer()
            if self._buffer is before or self.fill or not self.is_blank:
                self._copy_to(host)
            if self.is_param or self.host_may_be_dirty:  # one copy is enough, or the source is out of shape
                self.source = None
            self._host, self.is_blank = host, False
            if self.is_param:
                self.changes.note()
        return self._host

    def _prepare_change(self) -> None:
        if (snapshot := self._snapshot()) is not None:
            snapshot.array, self._snapshot = snapshot.array.copy(), _nothing

    def _notice_edits(self) -> None:
        """Keep the source unless the host side differs, so that a mere read changes nothing."""
        if self._host is None:
            return
        if self.source is not None and (self.is_param or not self._matches(self._host)):
            self.source = None
        self.host_may_be_dirty = self.has_live_view

    def _matches(self, host: np.ndarray) -> bool:
        bits = f"u{self.dtype.itemsize}"  # so that NaN equals itself
        theirs, ours = np.asarray(self._fetch(), self.dtype).view(bits), host.view(bits)
        return np.array_equal(theirs.flat[:8], ours.flat[:8]) and np.array_equal(theirs, ours)


# While this is the same for a parameter, a kernel may write to it without asking for `writable` again.
condition = operator.attrgetter("version", "source", "_snapshot")


def _aligned_zeros(count: int, dtype: np.dtype[Any]) -> np.ndarray:
    """Starting on a cache line, since kernels read and write parameters where they lie."""
    raw = np.zeros(count + 16, dtype)
    start = -raw.ctypes.data % 64 // dtype.itemsize
    return raw[start : start + count]
