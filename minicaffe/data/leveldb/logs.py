"""Log files: records cut into fragments, none of which crosses the edge of a 32 KiB block."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

from minicaffe.data.leveldb.coding import Cursor, Entry, checksum
from minicaffe.errors import quoted
from minicaffe.formats.wire import Damaged
from minicaffe.log import logger

BLOCK_SIZE = 1 << 15
WHOLE, FIRST, MIDDLE, LAST = range(1, 5)
_FRAGMENT = struct.Struct("<IHB")  # its checksum, length and kind
_BATCH = struct.Struct("<QI")  # the number of its first write, and the count of writes


def records(path: Path) -> Iterator[bytes]:
    """As in LevelDB, an unfinished last record is left out: its writer died, or is still at work."""
    parts: list[bytes] = []
    for kind, fragment in _fragments(path):
        if kind is None:
            parts.append(fragment)
        elif kind in (WHOLE, FIRST) and not any(parts):
            parts = [fragment]
        elif kind in (MIDDLE, LAST) and parts:
            parts.append(fragment)
        else:
            raise Damaged(f"{path.name} lacks a part of a record")
        if kind in (WHOLE, LAST):
            yield b"".join(parts)
            parts = []
    if parts:
        logger.warning("%s ends in the middle of a write, which is left out", quoted(path))


def _fragments(path: Path) -> Iterator[tuple[int | None, bytes]]:
    """Each fragment's kind and content. The kind is None if the file ends within it."""
    with open(path, "rb") as file:
        while block := file.read(BLOCK_SIZE):
            at = 0
            while at + _FRAGMENT.size <= len(block):
                crc, length, kind = _FRAGMENT.unpack_from(block, at)
                if not (kind or length):  # room that the writer set aside
                    break
                start, at = at + _FRAGMENT.size, at + _FRAGMENT.size + length
                if len(block) < at <= BLOCK_SIZE:
                    yield None, block[start:]
                elif checksum(block[start - 1 : at]) == crc:
                    yield kind, block[start:at]
                else:
                    raise Damaged(f"{path.name} fails its checksum")


def entries(path: Path) -> Iterator[Entry]:
    """The writes in a log, each of whose records is a batch of them."""
    for record in records(path):
        first, count = _BATCH.unpack_from(record)
        cursor = Cursor(record, _BATCH.size)
        for number in range(first, first + count):
            has_value, key = cursor.number(), cursor.string()
            yield key, -(number << 8 | has_value), cursor.string() if has_value else b""


def encode(record: bytes) -> bytes:
    """A log that holds one record."""
    room, pieces = BLOCK_SIZE - _FRAGMENT.size, []
    for start in range(0, len(record), room):
        fragment, is_last = record[start : start + room], start + room >= len(record)
        kind = (LAST if is_last else MIDDLE) if start else (WHOLE if is_last else FIRST)
        pieces += [_FRAGMENT.pack(checksum(bytes([kind]) + fragment), len(fragment), kind), fragment]
    return b"".join(pieces)
