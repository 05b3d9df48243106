"""Table files: blocks of sorted entries, then a block that indexes them, then a footer."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import BinaryIO, NamedTuple

import cramjam

from minicaffe.data.leveldb.coding import TAG_SIZE, Cursor, Entry, checksum, stored_key
from minicaffe.formats.wire import Damaged, Truncated, read_varint, varint

BLOCK_SIZE = 1 << 14  # bytes, in the tables that are written here
PLAIN, SNAPPY, ZSTD = range(3)
_FOOTER = struct.Struct("<40sQ")  # where the filters and the index are, and the magic number
_MAGIC = 0xDB4775248B80FB57
_TRAILER = struct.Struct("<BI")  # after each block: its compression and its checksum
_TAG = struct.Struct("<Q")


class Handle(NamedTuple):
    """Where a block lies in its file."""

    offset: int
    size: int

    @classmethod
    def read(cls, cursor: Cursor) -> Handle:
        return cls(cursor.number(), cursor.number())

    def encode(self) -> bytes:
        return varint(self.offset) + varint(self.size)


def read_index(file: BinaryIO, size: int) -> tuple[list[bytes], list[Handle]]:
    """For each block of a table of `size` bytes: a key that none of its keys is above, and its handle."""
    if (found := file.seek(0, os.SEEK_END)) < size:
        raise Truncated(f"it has {found:,} of its {size:,} bytes")
    file.seek(size - _FOOTER.size)
    handles, magic = _FOOTER.unpack(file.read(_FOOTER.size))
    cursor = Cursor(handles)
    _, index = Handle.read(cursor), Handle.read(cursor)
    if magic != _MAGIC or sum(index) > size:
        raise Damaged("it does not end as a table does")
    rows = read_block(file, index)
    return [key for key, _, _ in rows], [Handle.read(Cursor(value)) for _, _, value in rows]


def read_block(file: BinaryIO, handle: Handle) -> list[Entry]:
    file.seek(handle.offset)
    stored = file.read(handle.size + 1)
    if checksum(stored) != int.from_bytes(file.read(4), "little"):
        raise Damaged(f"the block at byte {handle.offset:,} fails its checksum")
    if stored[-1] == PLAIN:
        return _parse(stored[:-1])
    if stored[-1] not in (SNAPPY, ZSTD):
        raise Damaged(f"it uses compression {stored[-1]}, which is not LevelDB's")
    decompress = cramjam.snappy.decompress_raw if stored[-1] == SNAPPY else cramjam.zstd.decompress
    try:
        return _parse(bytes(decompress(memoryview(stored)[:-1])))
    except cramjam.DecompressionError as error:
        raise Damaged(str(error)) from None


def _parse(block: bytes) -> list[Entry]:
    """An entry is three lengths, the part of its key that differs from the last one, and its value."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")  # offsets for binary search follow
    entries, key, at = [], b"", 0
    while at < end:
        shared, own, size, high = block[at : at + 4]
        if shared | own | size < 128:
            at += 3
        elif shared | own | high < 128:
            size, at = size - 128 + (high << 7), at + 4
        else:
            view = memoryview(block)
            shared, at = read_varint(view, at)
            own, at = read_varint(view, at)
            size, at = read_varint(view, at)
        key = key[:shared] + block[at : at + own]
        at += own + size
        entries.append((key[:-TAG_SIZE], -_TAG.unpack_from(key, -TAG_SIZE)[0], block[at - size : at]))
    if at != end:
        raise Damaged("an entry overruns its block")
    return entries


def write(file: BinaryIO, entries: Sequence[Entry]) -> None:
    """Write a table of `entries`, which are in order."""
    index = [(*block[-1][:2], _write_block(file, block).encode()) for block in _blocks(entries)]
    filters = _write_block(file, [])
    file.write(_FOOTER.pack(filters.encode() + _write_block(file, index).encode(), _MAGIC))


def _blocks(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    start = size = 0
    for end, (key, _, value) in enumerate(entries, 1):
        size += len(key) + len(value)
        if size >= BLOCK_SIZE or end == len(entries):
            yield entries[start:end]
            start, size = end, 0


def _write_block(file: BinaryIO, entries: Sequence[Entry]) -> Handle:
    """Uncompressed, since some builds of Caffe lack Snappy. Keys are whole, so a search may start at any."""
    rows = [
        b"".join(
            (b"\0", varint(len(entry[0]) + TAG_SIZE), varint(len(entry[2])), stored_key(entry), entry[2])
        )
        for entry in entries
    ]
    offsets = list(accumulate(map(len, rows[:-1]), initial=0))
    plain = b"".join([*rows, struct.pack(f"<{len(offsets) + 1}I", *offsets, len(offsets))])
    handle = Handle(file.tell(), len(plain))
    file.write(plain)
    file.write(_TRAILER.pack(PLAIN, checksum(plain + bytes([PLAIN]))))
    return handle
