"""Many small PNG files as one tall one. Pillow takes far longer to open such a file than to decode it."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

from minicaffe.data.decoding.metadata import strip_png

LARGEST = 1 << 14  # bytes of a file that gains by it
_HEADER = struct.Struct(">16sIIBBxxB")  # how it starts, width, height, bits, kind of colour, interlacing
_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # in a pixel, for each kind of colour
_END = b"\0\0\0\0IEND\xaeB`\x82"


def _chunk(kind: bytes, content: bytes) -> bytes:
    return b"".join(
        [len(content).to_bytes(4), kind, content, zlib.crc32(content, zlib.crc32(kind)).to_bytes(4)]
    )


def _split(content: bytes) -> tuple[bytes, bytes]:
    """All that comes before the pixels; and those, compressed, if nothing but the file's end follows."""
    at, head, parts = 8, b"", []
    while not content.startswith(_END, at):
        length, kind = struct.unpack_from(">I4s", content, at)
        if kind == b"IDAT":
            head = head or content[:at]
            parts.append(content[at + 8 : at + 8 + length])
        elif head:
            return head, b""
        at += length + 12
    return head, b"".join(parts)


def stack(contents: Sequence[bytes]) -> tuple[bytes, float] | None:
    """A file with the pictures one below another, each after a spare row; and their gamma.

    None unless they are whole, and differ only in their pixels and in metadata that does not affect those.
    """
    try:
        first = contents[0]
        start, width, height, bits, colour, is_interlaced = _HEADER.unpack_from(first)
        if start != _START or is_interlaced or len(first) > LARGEST:
            return None
        stripped = strip_png(first)
        head, row = _split(stripped.content)[0], 1 + -(-width * _SAMPLES[colour] * bits // 8)
        if stripped.exif or row * height > 16 * LARGEST:
            return None
        # Most files start with the very bytes that the first does, and have their pixels in one chunk.
        usual = _split(first)[0] if _split(first)[1] else first
        at, size, pictures = len(usual), row * height, [b""]
        for content in contents:
            length = len(content) - at - 24
            if content.startswith(usual + max(length, 0).to_bytes(4) + b"IDAT") and content.endswith(_END):
                packed = content[at + 8 : -16]
            else:
                own = strip_png(content)
                own_head, packed = _split(own.content)
                if (own_head, own[1:]) != (head, stripped[1:]):
                    return None
            if len(content) > LARGEST or len(picture := zlib.decompress(packed, 15, size)) != size:
                return None
            pictures.append(picture)
    except (struct.error, zlib.error, KeyError):
        return None
    if head[12:33] != _chunk(b"IHDR", head[16:29])[4:]:
        return None
    # A picture's first row is filtered against zeros, so the spare row is zeros.
    pixels = zlib.compress(bytes(row).join(pictures), 0)
    header = _chunk(b"IHDR", struct.pack(">II", width, len(contents) * (height + 1)) + head[24:29])
    return b"".join([head[:8], header, head[33:], _chunk(b"IDAT", pixels), _END]), stripped.gamma
