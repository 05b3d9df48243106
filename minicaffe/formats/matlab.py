"""MATLAB's files, of version 5."""

from __future__ import annotations

import struct

import numpy as np

from minicaffe.formats.paths import PathLike, atomic_write

_INT8, _INT32, _UINT32, _SINGLE, _MATRIX = 1, 5, 6, 7, 14
_SINGLE_CLASS = 7


def _element(kind: int, content: bytes) -> bytes:
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)


def write_mat(path: PathLike, name: str, array: np.ndarray) -> None:
    """One variable, of at least two axes, in single precision."""
    parts = [
        _element(_UINT32, struct.pack("<II", _SINGLE_CLASS, 0)),
        _element(_INT32, np.array(array.shape, "<i4").tobytes()),
        _element(_INT8, name.encode()),
        _element(_SINGLE, array.astype("<f4").tobytes(order="F")),
    ]
    with atomic_write(path) as file:
        file.write(b"MATLAB 5.0 MAT-file".ljust(124) + b"\x00\x01IM" + _element(_MATRIX, b"".join(parts)))
