"""The manifest: a log of the changes to the list of tables."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from minicaffe.data.leveldb import logs
from minicaffe.data.leveldb.coding import Cursor, with_length
from minicaffe.errors import quoted
from minicaffe.formats.paths import stored_name, sync
from minicaffe.formats.wire import Damaged, varint

COMPARATOR, LOG, NEXT_FILE, LAST_WRITE, COMPACTED_TO, DROP_TABLE, ADD_TABLE = range(1, 8)
PREVIOUS_LOG = 9
_BYTEWISE = b"leveldb.BytewiseComparator"


class Table(NamedTuple):
    level: int
    number: int
    size: int
    first: bytes  # these two are stored keys, with their tags
    last: bytes


def read(folder: Path) -> tuple[list[Table], list[Path]]:
    """The tables, and the logs whose writes are not yet in one."""
    name = stored_name((folder / "CURRENT").read_bytes().strip())
    if not (name.startswith("MANIFEST-") and name.removeprefix("MANIFEST-").isdecimal()):
        raise Damaged("CURRENT does not name a manifest")
    tables: dict[tuple[int, int], Table] = {}
    numbers: dict[int, int] = {}
    for cursor in map(Cursor, logs.records(folder / name)):
        while cursor:
            tag = cursor.number()
            if tag in (LOG, PREVIOUS_LOG, NEXT_FILE, LAST_WRITE):
                numbers[tag] = cursor.number()
            elif tag == ADD_TABLE:
                table = Table(
                    cursor.number(), cursor.number(), cursor.number(), cursor.string(), cursor.string()
                )
                tables[table.level, table.number] = table
            elif tag == DROP_TABLE:
                tables.pop((cursor.number(), cursor.number()), None)
            elif tag == COMPACTED_TO:
                cursor.number(), cursor.string()
            elif tag != COMPARATOR:
                raise Damaged(f"{name} has a field {tag}, which is not LevelDB's; it may be RocksDB's")
            elif (order := cursor.string()) != _BYTEWISE:
                raise Damaged(f"its keys are in an order of its writer's own, {quoted(stored_name(order))}")
    if LOG not in numbers:
        raise Damaged(f"{name} is incomplete")
    found = {int(path.stem): path for path in folder.glob("*.log") if path.stem.isdecimal()}
    live = [path for n, path in found.items() if n >= numbers[LOG] or n == numbers.get(PREVIOUS_LOG)]
    return list(tables.values()), live


def write(folder: Path, tables: Sequence[Table], last_write: int) -> None:
    """Describe a database that has no logs, and whose tables are numbered from 1."""
    number = len(tables) + 1
    counters = LOG, 0, NEXT_FILE, number + 1, LAST_WRITE, last_write
    fields = [varint(COMPARATOR), with_length(_BYTEWISE), *map(varint, counters)]
    for table in tables:
        fields += map(varint, (ADD_TABLE, table.level, table.number, table.size))
        fields += with_length(table.first), with_length(table.last)
    name = f"MANIFEST-{number:06d}"
    for path, content in (name, logs.encode(b"".join(fields))), ("CURRENT", f"{name}\n".encode()):
        with open(folder / path, "xb") as file:
            file.write(content)
            sync(file)
