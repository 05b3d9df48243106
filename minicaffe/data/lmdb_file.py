"""Reading an LMDB's `data.mdb`, which is a B+ tree of pages.

py-lmdb lets a process open a database only once, so through it a net and its script would keep each other
out. It also maps pages that a damaged file lacks, and touching one kills the process.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from minicaffe.formats.wire import Damaged, Truncated

MAGIC = 0xBEEFC0DE
HEADERS = {1: 16, 3: 24}  # the size of a page's header in each data format: LMDB 0.9's and 1.0's
BRANCH, LEAF = 1, 2  # page flags
OVERFLOWS = 1  # a node's flag: its value is on pages of its own
BACKWARD_KEYS, REPEATED_KEYS = 0x02 | 0x08, 0x04  # database flags; integer keys compare from the end too
NO_PAGE = (1 << 64) - 1
DEEPEST = 32
LARGE = 1 << 15  # bytes of a value

# Magic, format, page size; the main tree's flags and root; and the transaction that wrote them.
_META = struct.Struct("<II16xI44x4xH34xQ8xQ")
_PAGE_HEADER = struct.Struct("<HH")  # flags, and where the offsets of the nodes end
_NODE = struct.Struct("<IHH")  # the size of the value, flags, the size of the key
_PAGE_NUMBER = struct.Struct("<Q")


class Tree:
    """The main database in `content`, a map of the file, as its latest transaction left it."""

    def __init__(self, content: Any, file: IO[bytes] | None = None) -> None:
        self.content, self.file = content, file
        for version, self.header in HEADERS.items():
            first = _META.unpack_from(content, self.header)
            if first[:2] == (MAGIC, version):
                break
        else:
            raise Damaged("it is not an LMDB file, or is from a 32-bit or big-endian machine")
        self.page_size, self.is_new = first[2], version > 1
        second = _META.unpack_from(content, self.page_size + self.header)
        flags, self.root, _ = max(first[3:], second[3:], key=lambda meta: meta[-1])
        if flags & REPEATED_KEYS:
            raise Damaged("it has several values for a key, which Caffe's databases never do")
        self.direction = -1 if flags & BACKWARD_KEYS else 1

    def scan(self, key: bytes, values: bool) -> Iterator[Any]:
        """From the first key that is not below `key`: the keys, or with `values` the (key, value) pairs."""
        if self.root == NO_PAGE:
            return
        content, unpack, padding = self.content, _NODE.unpack_from, self.is_new
        for page, offsets in self._leaves(self.root, key[:: self.direction], 0):
            for offset in offsets:
                node = page + offset
                size, flags, key_size = unpack(content, node)
                start = node + 8 + key_size
                found = content[node + 8 : start]
                if not values:
                    yield found
                    continue
                start += key_size & padding
                if flags & OVERFLOWS:
                    start = _PAGE_NUMBER.unpack_from(content, start)[0] * self.page_size + self.header
                value = self.read(start, size) if size > LARGE else content[start : start + size]
                if len(value) < size:
                    raise Truncated("a record lies beyond its end")
                yield found, value

    def read(self, start: int, size: int) -> bytes:
        """From the file if there is one, which is quicker than mapping many pages in."""
        if self.file is None or start + size > len(self.content):
            return bytes(self.content[start : start + size])
        self.file.seek(start)
        return self.file.read(size)

    def _leaves(self, page: int, key: bytes, depth: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        """For each leaf under `page`, a place and its nodes' offsets from there, from `key` on."""
        start = page * self.page_size
        if start + self.page_size > len(self.content):
            raise Truncated("a page lies beyond its end")
        flags, end = _PAGE_HEADER.unpack_from(self.content, start + self.header - 6)
        base = self.header if self.is_new else 0  # what offsets count from
        count = (end + base - self.header) // 2
        if depth > DEEPEST or count < 1 or flags & (BRANCH | LEAF) not in (BRANCH, LEAF):
            raise Damaged(f"page {page} is not part of a tree")
        start, offsets = start + base, struct.unpack_from(f"<{count}H", self.content, start + self.header)
        if flags & LEAF:
            first = bisect_left(offsets, key, key=partial(self._key, start)) if key else 0
            yield start, offsets[first:]
            return
        first = bisect_right(offsets, key, 1, key=partial(self._key, start)) - 1  # node 0 has no key
        for offset in offsets[first:]:
            low, high, _ = _NODE.unpack_from(self.content, start + offset)
            yield from self._leaves(high << 32 | low, key, depth + 1)
            key = b""

    def _key(self, start: int, offset: int) -> bytes:
        node = start + offset
        key: bytes = self.content[node + 8 : node + 8 + _NODE.unpack_from(self.content, node)[2]]
        return key[:: self.direction]
