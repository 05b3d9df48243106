"""PGM and PPM files. Pillow would stretch their values to the full range, which spoils a map of labels."""

from __future__ import annotations

import re

import numpy as np

_NUMBER = rb"(?:\s|#[^\r\n]*+)++(\d{1,9})"
_HEADER = re.compile(rb"P([2356])" + 3 * _NUMBER + rb"\s")


def read(content: bytes) -> np.ndarray:
    """H x W x 1 or 3 values, of 8 or 16 bits."""
    header = _HEADER.match(content)
    if not header or not 0 < int(header[4]) < 1 << 16:
        raise ValueError("its header is damaged")
    kind, width, height, largest = map(int, header.groups())
    channels, dtype = 3 if kind in (3, 6) else 1, np.dtype("u1" if largest < 256 else ">u2")
    count, body = height * width * channels, memoryview(content)[header.end() :]
    if kind > 3:
        values = np.frombuffer(body[: min(count, len(body) // dtype.itemsize) * dtype.itemsize], dtype)
    else:
        values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.int64).clip(0, largest)
        if largest < 256:  # the one form that OpenCV does stretch
            values = values * 255 // largest
    if not 0 < count == len(values):
        raise ValueError("it is truncated")
    return values.astype(dtype.newbyteorder("=")).reshape(height, width, channels)
