"""Reading LMDB and LevelDB databases, without writing to their folders or keeping others out."""

from __future__ import annotations

import mmap
import os
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

from minicaffe.data.lmdb_file import Tree
from minicaffe.data.order import MIXED_RUNS
from minicaffe.errors import CaffeError, MissingData, printable, quoted
from minicaffe.formats.paths import reporting
from minicaffe.formats.wire import Damaged, Truncated

READ_AHEAD = 1 << 20  # bytes
KEPT_BYTES = 64 << 20  # a database that is no larger is read only in its first epoch
MOST_MARKS = 1 << 16  # keys kept for finding a record by its number
_AGAIN = "copy or make it again"

# From the first key that is not below the one given: the keys, or with `True` the (key, value) pairs.
Scan = Callable[[bytes, bool], Iterator[Any]]


def backend_of(path: Path) -> str | None:
    if (path / "data.mdb").is_file():
        return "lmdb"
    return "leveldb" if (path / "CURRENT").is_file() else None


def open_database(path: Path) -> Database:
    """The database in the folder `path`. Its files tell which kind it is."""
    if not path.exists():
        raise MissingData(f"cannot find the database {quoted(path)}")
    backend = backend_of(path)
    if backend is None:
        cure = "name the folder that holds data.mdb, or CURRENT; minicaffe convert-imageset makes one"
        raise CaffeError(f"{quoted(path)} is not an LMDB or LevelDB database", help=cure)
    return Lmdb(path) if backend == "lmdb" else LevelDb(path)


class Database(ABC):
    """Records in key order, numbered from 0."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._position = 0  # of the first record in `_ahead`, counting on through every pass
        self._ahead: list[bytes] = []
        self._next_key = b""  # where reading goes on after `_ahead`
        self._runs: dict[int, list[bytes]] = {}
        self._kept: dict[bytes, tuple[list[bytes], bytes | None]] = {}  # chunks, by their first key
        self._room = KEPT_BYTES

    @abstractmethod
    def _scanning(self) -> AbstractContextManager[Scan]: ...

    def __len__(self) -> int:
        return self._index[0]

    def first(self) -> tuple[bytes, bytes]:
        with self._scanning() as scan:
            pair = next(scan(b"", True), None)
        if pair is None:
            raise CaffeError(f"the database {quoted(self.path)} has no records")
        return pair

    def chunks(self) -> Iterator[list[bytes]]:
        """Every record once, a few at a time."""
        key: bytes | None = b""
        while key is not None:
            records, key = self._chunk(key)
            yield records

    def read_on(self, position: int, count: int) -> list[bytes]:
        """`count` records from `position` of the endless repetition. Going straight on needs no index."""
        if position != self._position:
            number = position % len(self)
            with self._scanning() as scan:
                self._next_key = self._key(scan, number)
            self._position, self._ahead = position, []
        while len(self._ahead) < count:
            records, key = self._kept.get(self._next_key) or self._keep(self._next_key)
            self._ahead += records
            self._next_key = key or b""
        records = self._ahead[:count]
        del self._ahead[:count]
        self._position += count
        return records

    def _keep(self, key: bytes) -> tuple[list[bytes], bytes | None]:
        chunk = self._kept[key] = self._chunk(key)
        self._room -= sum(map(sys.getsizeof, chunk[0]))
        if self._room < 0:
            self._kept.clear()
        return chunk

    def pick(self, numbers: Sequence[int]) -> list[bytes]:
        """Those records. Small ones are read a run at a time, and the latest runs are kept."""
        length, runs = self.run_length, self._runs
        if missing := sorted({number // length for number in numbers if number // length not in runs}):
            len(self)  # indexing scans too, so it must come first
            with self._scanning() as scan:
                for run in missing:
                    pairs = scan(self._key(scan, run * length), True)
                    runs[run] = [record for _, record in islice(pairs, length)]
        records = [runs[number // length][number % length] for number in numbers]
        for run in list(islice(runs, max(0, len(runs) - (3 * MIXED_RUNS if length > 1 else 0)))):
            del runs[run]
        return records

    def _chunk(self, key: bytes) -> tuple[list[bytes], bytes | None]:
        """Some records from `key` on, and the key after them."""
        count = self.chunk_length
        with self._scanning() as scan:
            pairs = list(islice(scan(key, True), count + 1))
        if not pairs:
            raise CaffeError(f"the database {quoted(self.path)} lost records while it was being read")
        return [record for _, record in pairs[:count]], pairs[count][0] if len(pairs) > count else None

    @cached_property
    def chunk_length(self) -> int:
        return max(1, READ_AHEAD // max(len(self.first()[1]), 256))

    @cached_property
    def run_length(self) -> int:
        return max(1, self.chunk_length // 64)

    def _key(self, scan: Scan, number: int) -> bytes:
        _, stride, marks = self._index
        key = marks[number // stride]
        return next(islice(scan(key, False), number % stride, None)) if number % stride else key

    @cached_property
    def _index(self) -> tuple[int, int, list[bytes]]:
        """The number of records, a stride, and the keys at that stride."""
        count, stride, marks, key = 0, 1, [], b""
        while True:
            with self._scanning() as scan:
                keys = list(islice(scan(key, False), 8193))
            marks += keys[:8192][-count % stride :: stride]
            count += len(keys[:8192])
            if len(marks) > MOST_MARKS:
                stride, marks = 2 * stride, marks[::2]
            if len(keys) <= 8192:
                return count, stride, marks
            key = keys[-1]


class Lmdb(Database):
    """It is mapped only while records are copied out, which bounds the pages that stay in memory."""

    @contextmanager
    def _scanning(self) -> Iterator[Scan]:
        try:
            with (
                reporting("read the LMDB", self.path),
                open(self.path / "data.mdb", "rb", buffering=0) as file,
            ):
                if not os.fstat(file.fileno()).st_size:
                    raise Truncated
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    yield Tree(content, file).scan
        except (Truncated, struct.error):
            raise CaffeError(f"the LMDB {quoted(self.path)} is cut short", help=_AGAIN) from None
        except Damaged as error:
            raise CaffeError(f"cannot read the LMDB {quoted(self.path)}: {error}", help=_AGAIN) from None


class LevelDb(Database):
    """Its own library would lock and rewrite the folder on opening it."""

    def __init__(self, path: Path) -> None:
        from minicaffe.data.leveldb import Reader

        super().__init__(path)
        with self._reporting():
            self._items = Reader(self.path).items

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with reporting("read the LevelDB", self.path):
                yield
        except (Damaged, struct.error) as error:
            message = f"cannot read the LevelDB {quoted(self.path)}: {printable(str(error))}"
            raise CaffeError(message, help=_AGAIN) from None

    @contextmanager
    def _scanning(self) -> Iterator[Scan]:
        with self._reporting():
            yield lambda key, values: self._items(key) if values else map(itemgetter(0), self._items(key))
