"""Writing a new database."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from minicaffe.data.leveldb import manifest, tables
from minicaffe.data.leveldb.coding import stored_key
from minicaffe.formats.paths import sync

LAST_LEVEL = 6  # which LevelDB never compacts. Its tables must not overlap, while those of level 0 may


class Writer:
    """Fills an empty folder, which is a database after `finish`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tables: list[manifest.Table] = []
        self._highest = b""

    def add(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """Write one table. A key that comes again takes its new value."""
        number = len(self._tables) + 1  # of the file, and of all the writes in it
        entries = sorted((key, -(number << 8 | 1), value) for key, value in dict(records).items())
        if not entries:
            return
        with open(self._folder / f"{number:06d}.ldb", "xb") as file:
            tables.write(file, entries)
            sync(file)
            size = file.tell()
        first, last = entries[0], entries[-1]
        level = LAST_LEVEL if first[0] > self._highest else 0
        self._tables.append(manifest.Table(level, number, size, stored_key(first), stored_key(last)))
        self._highest = max(self._highest, last[0])

    def finish(self) -> None:
        manifest.write(self._folder, self._tables, last_write=len(self._tables))
