"""Arrays in npz, HDF5 and IDX files, read by the row. Small ones are held in memory, and large ones never."""

from __future__ import annotations

import gzip
import math
import operator
import os
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats.hdf5 import import_h5py

SMALL = 64 << 20  # bytes
PIECE = 4 << 20
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

Take = Callable[[np.ndarray], np.ndarray]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CaffeError:
        raise
    except (
        OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, SyntaxError, struct.error,
        zlib.error, zipfile.BadZipFile, tokenize.TokenError,
    ) as error:  # fmt: skip
        cause = printable(getattr(error, "strerror", None) or str(error))
        raise CaffeError(
            f"cannot read {quoted(path)}: {cause}", help="is it damaged, or cut short?"
        ) from None


class Table:
    """One array of a file. Nothing but its shape and type is read before `take`."""

    def __init__(
        self, path: Path, name: str, shape: Shape, dtype: np.dtype, opener: Callable[[Table], Take]
    ) -> None:
        self.path, self.name, self.shape, self.dtype = path.absolute(), name, shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._opener = opener

    def __str__(self) -> str:
        return f"the array {quoted(self.name)} of {quoted(self.path)}"

    @property
    def has_rows(self) -> bool:
        return self.dtype.kind in "biuf" and min(self.shape, default=0) > 0

    def take(self, rows: np.ndarray) -> np.ndarray:
        with _reading(self.path):
            return self._take(rows)

    def release(self) -> None:
        """Forget the values, until they are next wanted."""
        self.__dict__.pop("_take", None)

    @cached_property
    def _take(self) -> Take:
        return self._opener(self)

    def in_place(self, file: Path | IO[bytes], offset: int, order: Any = "C") -> Take:
        """Rows of values that lie in `file` as they would in memory."""
        dtype, shape, size = self.dtype, self.shape, self.nbytes // self.shape[0]

        def mapped(rows: np.ndarray) -> np.ndarray:
            return np.asarray(np.memmap(file, dtype, "r", offset, shape, order)[rows])

        def read(rows: np.ndarray) -> np.ndarray:
            """A lasting map would be quicker, but kills the process if its file is cut short."""
            content = np.empty(len(rows) * size, np.uint8)
            descriptor = os.open(file, os.O_RDONLY) if isinstance(file, Path) else os.dup(file.fileno())
            try:
                _read_spans(descriptor, content.data, offset, size, rows)
            finally:
                os.close(descriptor)
            return content.view(dtype).reshape(len(rows), *shape[1:])

        take = read if order == "C" and hasattr(os, "preadv") else mapped
        return _while_unchanged(file, take) if isinstance(file, Path) else take

    def unpacked(self, pieces: Iterable[bytes], order: Any = "C") -> Take:
        """Rows of values that can only be read from start to end."""
        if self.nbytes <= SMALL:
            return np.frombuffer(b"".join(pieces), self.dtype).reshape(self.shape, order=order).__getitem__
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the function that reads it)
        file.writelines(pieces)
        file.flush()
        return self.in_place(file, 0, order)


def _spans(rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first row and the length of each stretch of consecutive rows."""
    starts = [0, *((rows[1:] - rows[:-1] != 1).nonzero()[0] + 1).tolist()][: len(rows)]
    return zip(rows[starts].tolist(), map(operator.sub, [*starts[1:], len(rows)], starts))


def _read_spans(descriptor: int, target: memoryview, offset: int, size: int, rows: np.ndarray) -> None:
    """Fill `target` with those rows, of `size` bytes, of an array that starts at `offset` in the file."""
    done = 0
    for first, length in _spans(rows):
        end, shift = done + length * size, offset + first * size - done
        while done < end:
            if not (count := os.preadv(descriptor, [target[done:end]], done + shift)):
                raise EOFError("it ends early")
            done += count


def _while_unchanged(path: Path, take: Take) -> Take:
    """Rows from a new file would be paired with labels from the old one, or be read from the wrong place."""

    def version() -> tuple[int, int]:
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns

    def checked(rows: np.ndarray) -> np.ndarray:
        try:
            return take(rows)
        finally:
            if version() != first:
                raise _changed(path)

    first = version()
    return checked


def _changed(path: Path) -> CaffeError:
    cure = "give new data another name, or make the net again"
    return CaffeError(f"{quoted(path)} was changed while it was being read", help=cure)


def _pieces(stream: Any, size: int) -> Iterator[bytes]:
    while size:
        piece = stream.read(min(size, PIECE))
        if not piece:
            raise EOFError("it ends early")
        size -= len(piece)
        yield piece
    stream.read(1)  # reaching the end tests the checksum


def equal_rows(tables: list[Table]) -> int:
    """The number of rows, which all must share."""
    for table in tables:
        if not table.has_rows:
            raise CaffeError(f"{table} holds no rows of numbers")
        if table.shape[0] != tables[0].shape[0]:
            message = (
                f"{table} has {table.shape[0]} rows, but {quoted(tables[0].name)} has {tables[0].shape[0]}"
            )
            raise CaffeError(message, help="the first axis of each array must count the items")
    return tables[0].shape[0]


def idx_table(path: Path) -> Table:
    """The array of an MNIST-style IDX file, gzipped or not."""
    with _reading(path):
        with open(path, "rb") as raw:
            packed = raw.read(2) == b"\x1f\x8b"
        reopen: Callable[[], Any] = partial(gzip.open if packed else open, path.absolute(), "rb")
        with reopen() as file:
            zero, kind, axes = struct.unpack(">HBB", file.read(4).ljust(4, b"?"))
            if zero or kind not in _IDX_TYPES or not 0 < axes <= 8:
                raise CaffeError(f"{quoted(path)} is not an IDX file")
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))

    def opener(table: Table) -> Take:
        if table.nbytes > SMALL and not packed:
            return table.in_place(table.path, 4 + 4 * axes)
        with reopen() as file:
            file.seek(4 + 4 * axes)
            return table.unpacked(_pieces(file, table.nbytes))

    table = Table(path, path.name, shape, np.dtype(_IDX_TYPES[kind]), opener)
    if table.nbytes > path.stat().st_size * (1100 if packed else 1):  # deflate packs at most 1032 to 1
        raise CaffeError(f"{quoted(path)} is cut short: its header promises {table.nbytes} bytes")
    return table


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, "r")


def npz_tables(path: Path) -> dict[str, Table]:
    tables = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    shape, _, dtype = _npy_header(file)
                name = member.filename.removesuffix(".npy")
                tables[name] = Table(path, name, shape, dtype, partial(_open_member, member))
    return tables


def _npy_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    npy = np.lib.format
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)


def _open_member(member: zipfile.ZipInfo, table: Table) -> Take:
    with zipfile.ZipFile(table.path) as archive, archive.open(member) as file:
        shape, is_fortran, dtype = _npy_header(file)
        if (shape, dtype) != (table.shape, table.dtype):
            raise _changed(table.path)
        order = "F" if is_fortran else "C"
        if table.nbytes <= SMALL or member.compress_type != zipfile.ZIP_STORED:
            return table.unpacked(_pieces(file, table.nbytes), order)
        # The member follows its 30-byte header, which ends with the lengths of a name and an extra field.
        lengths = np.fromfile(table.path, "<u2", 2, offset=member.header_offset + 26)
        return table.in_place(
            table.path, member.header_offset + 30 + sum(lengths.tolist()) + file.tell(), order
        )


def hdf5_tables(path: Path) -> dict[str, Table]:
    """The datasets at every depth of the file, by their paths."""
    h5py = import_h5py()
    tables = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            tables[name] = Table(path, name, item.shape or (), item.dtype, _open_dataset)

    with _reading(path), h5py.File(path, "r") as file:
        for name in file:  # `visititems` passes over links
            note(name, file.get(name))
        file.visititems(note)
    return tables


def _open_dataset(table: Table) -> Take:
    h5py = import_h5py()
    path, name = table.path, table.name

    def from_chunks(rows: np.ndarray) -> np.ndarray:
        with h5py.File(path, "r") as file:
            dataset = file[name]
            return np.concatenate([dataset[first : first + length] for first, length in _spans(rows)])

    with h5py.File(path, "r") as file:
        dataset = file[name]
        if (dataset.shape, dataset.dtype) != (table.shape, table.dtype):
            raise _changed(path)
        row_bytes = table.nbytes // len(dataset)
        chunk_rows = dataset.chunks[0] if dataset.chunks else 1
        if table.nbytes > SMALL:
            if (offset := dataset.id.get_offset()) is not None:
                return table.in_place(Path(dataset.file.filename).absolute(), offset)
            if (chunk_rows - 1) * row_bytes < 1 << 16:  # a row can be read without unpacking many others
                return _while_unchanged(path, from_chunks)
        step = chunk_rows * max(1, PIECE // (chunk_rows * row_bytes))
        return table.unpacked(dataset[at : at + step].tobytes() for at in range(0, len(dataset), step))
