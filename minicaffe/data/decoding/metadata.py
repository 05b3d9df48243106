"""Taking what a decoder needs out of a file's metadata, and dropping the rest.

Pillow parses all of it, and gives up on good pixels over an odd tag. OpenCV passes over what it cannot read.
"""

from __future__ import annotations

import struct
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np

ORIENTATION = 0x112
_JFIF, _EXIF, _ADOBE, _LAST_APPLICATION, _COMMENT, _SCAN = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE, 0xDA
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


class Stripped(NamedTuple):
    content: bytes
    exif: bytes = b""
    gamma: float = 1.0


def strip_jpeg(content: bytes) -> Stripped:
    """JFIF's and Adobe's segments stay, since they say which colour space the pixels are in."""
    kept, exif, at = [content[:2]], b"", 2
    while (at := content.find(b"\xff", at)) >= 0 and at + 4 <= len(content):
        marker = content[at + 1]
        if marker == _SCAN:
            return Stripped(b"".join([*kept, memoryview(content)[at:]]), exif)
        if marker < 0xC0 or marker == 0xFF or 0xD0 <= marker <= 0xD9:  # padding, or a marker with no length
            at += 1
            continue
        segment = content[at : at + 2 + max(int.from_bytes(content[at + 2 : at + 4]), 2)]
        at += len(segment)
        if marker == _EXIF and segment[4:10] == b"Exif\0\0":
            exif = exif or segment[10:]
        is_metadata = _JFIF <= marker <= _LAST_APPLICATION or marker == _COMMENT
        if not is_metadata or (marker in (_JFIF, _ADOBE) and len(segment) >= 16):
            kept.append(segment)
    return Stripped(content)


def strip_png(content: bytes) -> Stripped:
    view, at = memoryview(content), 8
    kept, others = [view[:8]], {}
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        chunk = view[at : at + length + 12]
        at += len(chunk)
        if kind in _PIXEL_CHUNKS:
            kept.append(chunk)
        elif zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            others[kind] = bytes(chunk[8:-4])
    if sum(map(len, kept)) == len(content):
        return Stripped(content)
    return Stripped(b"".join(kept), others.get(b"eXIf", b""), _gamma(others))


def _gamma(chunks: dict[bytes, bytes]) -> float:
    profile = b""
    with suppress(zlib.error):
        profile = zlib.decompressobj().decompress(chunks.get(b"iCCP", b"").partition(b"\0")[2][1:], 1 << 16)
    if len(chunks.get(b"sRGB", b"")) == 1 or b"sRGB" in profile:
        return 1 / 2.2
    stated = chunks.get(b"gAMA", b"")
    return (len(stated) == 4 and int.from_bytes(stated) / 100_000) or 1.0


def orientation(exif: bytes) -> int:
    """EXIF's number for how the picture is turned, or 1. No other tag is looked at."""
    exif = exif.removeprefix(b"Exif\0\0")
    with suppress(struct.error, KeyError):
        order = {b"II": "<", b"MM": ">"}[exif[:2]]
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        for entry in range(struct.unpack_from(f"{order}H", exif, start)[0]):
            tag, value = struct.unpack_from(f"{order}H6xH", exif, start + 2 + 12 * entry)
            if tag == ORIENTATION:
                return int(value)
    return 1


def upright(samples: np.ndarray, turn: int) -> np.ndarray:
    """An H x W x C image that is stored with EXIF's orientation `turn`, as it is meant to be seen."""
    if 5 <= turn <= 8:
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
