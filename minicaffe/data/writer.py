"""Making a new LMDB or LevelDB database."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.formats.paths import PARTIAL, reporting, sync_folder
from minicaffe.proto.caffe_pb2 import Datum

COMMIT_SIZE = 4 << 20  # bytes
LONGEST_KEY = 511  # LMDB's limit. Keys only set the order, which their leading number settles.
_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # keys hold files' names

Commit = Callable[[list[tuple[bytes, bytes]]], None]


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise CaffeError(
            f"{quoted(path)} already exists", help="remove it, or give the new database another name"
        )


@contextmanager
def new_database(path: Path, backend: str) -> Iterator[Callable[[str, Datum], None]]:
    """Gives `put(key, datum)`. The database appears at `path` once it is whole, and never replaces one."""
    refuse_existing(path)
    partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}{PARTIAL}")
    pending: list[tuple[bytes, bytes]] = []
    size = 0

    def put(key: str, datum: Datum) -> None:
        nonlocal size
        pending.append((key.encode(*_NAMES)[:LONGEST_KEY], datum.SerializeToString()))
        size += len(pending[-1][1]) + 200  # with what Python spends on a record
        if size >= COMMIT_SIZE:
            commit(pending)
            pending.clear()
            size = 0

    try:
        with reporting("write", path):
            partial.mkdir(parents=True)
        with (_lmdb if backend == "lmdb" else _leveldb)(partial, path) as commit:
            yield put
            commit(pending)
        with reporting("write", path):
            partial.rename(path)  # which fails if a database has come there meanwhile
        sync_folder(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _lmdb(folder: Path, name: Path) -> Iterator[Commit]:
    import lmdb

    def commit(records: list[tuple[bytes, bytes]]) -> None:
        while True:
            try:
                with store.begin(write=True) as transaction:
                    cursor = transaction.cursor()
                    # Appending fills each page, but takes only keys that come after all the others.
                    if cursor.putmulti(records, append=True)[1] < len(records):
                        cursor.putmulti(records)
                return
            except lmdb.MapFullError:
                store.set_mapsize(2 * store.info()["map_size"])

    try:
        with lmdb.open(str(folder), map_size=1 << 20, sync=False) as store:
            yield commit
            store.sync(True)
    except lmdb.Error as error:
        raise CaffeError(f"cannot write {quoted(name)}: {printable(str(error))}") from None


@contextmanager
def _leveldb(folder: Path, name: Path) -> Iterator[Commit]:
    from minicaffe.data.leveldb import Writer

    def commit(records: list[tuple[bytes, bytes]]) -> None:
        with reporting("write", name):
            writer.add(records)

    writer = Writer(folder)
    yield commit
    with reporting("write", name):
        writer.finish()
