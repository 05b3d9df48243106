"""Reading a database in key order."""

from __future__ import annotations

import functools
import heapq
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter
from pathlib import Path

from minicaffe.data.leveldb import logs, manifest, tables
from minicaffe.data.leveldb.coding import TAG_SIZE, Entry
from minicaffe.formats.wire import Damaged

KEPT_BYTES = 64 << 20  # of blocks, so that a small database is parsed only in its first epoch
KEPT_INDEXES = 256
_ENTRY_SIZE = 200  # what Python spends on an entry, beside its value


class _Table:
    def __init__(self, folder: Path, table: manifest.Table) -> None:
        self.size, self.first, self.last = table.size, table.first[:-TAG_SIZE], table.last[:-TAG_SIZE]
        self.path = folder / f"{table.number:06d}.sst"  # the name before LevelDB 1.14
        if not self.path.exists():
            self.path = self.path.with_suffix(".ldb")
            if not self.path.exists():
                raise Damaged(f"its table {self.path.name} is missing")
        self.kept: dict[int, list[Entry]] = {}  # blocks, by their offset


class Reader:
    """It writes nothing, takes no lock and holds no file open, so any number may share a database."""

    def __init__(self, folder: Path) -> None:
        listed, live_logs = manifest.read(folder)
        self._logged = sorted(chain.from_iterable(map(logs.entries, live_logs)))
        self._runs = _sorted_runs([_Table(folder, table) for table in listed])
        self._room = KEPT_BYTES
        self._index = functools.lru_cache(KEPT_INDEXES)(_read_index)

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The keys from `start` on, with their newest values."""
        streams: list[Iterator[Entry]] = [chain.from_iterable(self._blocks(run, start)) for run in self._runs]
        if logged := self._logged:
            streams.append(map(logged.__getitem__, range(bisect_left(logged, (start,)), len(logged))))
        latest = None
        for key, tag, value in streams[0] if len(streams) == 1 else heapq.merge(*streams):
            if key != latest:
                latest = key
                if tag & 1:
                    yield key, value

    def _blocks(self, run: list[_Table], start: bytes) -> Iterator[list[Entry]]:
        for table in run[bisect_left(run, start, key=attrgetter("last")) :]:
            try:
                keys, handles = self._index(table)
                with open(table.path, "rb", buffering=1 << 16) as file:
                    for number in range(bisect_left(keys, start), len(keys)):
                        handle = handles[number]
                        block = table.kept.get(handle.offset)
                        if block is None:
                            block = tables.read_block(file, handle)
                            if self._room > 0:
                                table.kept[handle.offset] = block
                                self._room -= sum(len(entry[2]) + _ENTRY_SIZE for entry in block)
                        yield block[bisect_left(block, (start,)) :] if start else block
                        start = b""
            except Damaged as error:
                raise Damaged(f"{table.path.name}: {error}") from None


def _read_index(table: _Table) -> tuple[list[bytes], list[tables.Handle]]:
    with open(table.path, "rb") as file:
        return tables.read_index(file, table.size)


def _sorted_runs(unsorted: list[_Table]) -> list[list[_Table]]:
    """The fewest sequences in which each table's keys follow the last one's. Caffe's tools give one."""
    runs: list[list[_Table]] = []
    for table in sorted(unsorted, key=attrgetter("first")):
        if run := next((run for run in runs if run[-1].last < table.first), None):
            run.append(table)
        else:
            runs.append([table])
    return runs
