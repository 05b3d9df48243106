"""What logs, tables and the manifest share."""

from __future__ import annotations

import google_crc32c

from minicaffe.formats.wire import Truncated, read_varint, varint

# A key, minus its tag, and its value. The tag is 256 times the number of the write, plus 1 unless it was a
# deletion. So entries sort as LevelDB stores them: by key, and then the newest first.
Entry = tuple[bytes, int, bytes]

TAG_SIZE = 8  # bytes, at the end of a stored key


def checksum(content: bytes) -> int:
    """CRC-32C, masked as LevelDB stores it."""
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def stored_key(entry: Entry) -> bytes:
    return entry[0] + (-entry[1]).to_bytes(TAG_SIZE, "little")


def with_length(content: bytes) -> bytes:
    return varint(len(content)) + content


class Cursor:
    """Reads numbers and strings in turn."""

    def __init__(self, content: bytes, at: int = 0) -> None:
        self._view, self._at = memoryview(content), at

    def __bool__(self) -> bool:
        return self._at < len(self._view)

    def number(self) -> int:
        value, self._at = read_varint(self._view, self._at)
        return value

    def string(self) -> bytes:
        size = self.number()
        self._at += size
        if self._at > len(self._view):
            raise Truncated("a string is incomplete")
        return bytes(self._view[self._at - size : self._at])
