"""TIFF files whose samples Pillow would cut to 8 bits, change by their alpha, or refuse.

Pillow still unpacks them: it is shown the same strips or tiles, described as a grey image of their bytes.
"""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np
from PIL import TiffImagePlugin
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    COMPRESSION,
    EXTRASAMPLES,
    IMAGELENGTH,
    IMAGEWIDTH,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    PREDICTOR,
    ROWSPERSTRIP,
    SAMPLEFORMAT,
    SAMPLESPERPIXEL,
    STRIPBYTECOUNTS,
    STRIPOFFSETS,
    TILEBYTECOUNTS,
    TILELENGTH,
    TILEOFFSETS,
    TILEWIDTH,
)

from minicaffe.data.decoding import pillow

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = range(3)
SEPARATE_PLANES = UNASSOCIATED_ALPHA = 2
DIFFERENCES, FLOAT_DIFFERENCES = 2, 3  # predictors
JPEG = (6, 7)
LONG = 4  # a tag's type
BAND = 1 << 25  # bytes that are unpacked at a time


def read_tags(content: bytes) -> Any:
    """Of the first page."""
    file = io.BytesIO(content)
    tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if content[2] == 43 else 8))  # 43 is BigTIFF
    file.seek(tags.next)
    tags.load(file)
    return tags


def is_plain(tags: Any) -> bool:
    """Whether it is grey or RGB in whole bytes, as `read` needs."""
    bits, colours = set(tags.get(BITSPERSAMPLE, (1,))), tags.get(PHOTOMETRIC_INTERPRETATION)
    is_known = colours in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB) and tags.get(COMPRESSION) not in JPEG
    return is_known and bits in ({8}, {16}, {32}, {64}) and tags.get(TiffImagePlugin.FILLORDER, 1) == 1


def needs_alpha_applied(tags: Any) -> bool:
    """libtiff, through which OpenCV reads, gives colours that are multiplied by their alpha."""
    is_colour = tags.get(PHOTOMETRIC_INTERPRETATION) == RGB
    return is_colour and tags.get(EXTRASAMPLES, ())[:1] == (UNASSOCIATED_ALPHA,)


def read(content: bytes, tags: Any) -> np.ndarray:
    """H x W x C samples in their own type: grey, RGB or RGBA."""
    width, height, count = tags[IMAGEWIDTH], tags[IMAGELENGTH], tags.get(SAMPLESPERPIXEL, 1)
    kind = "uuif"[tags.get(SAMPLEFORMAT, (1,))[0]]
    dtype = np.dtype(f"{'<' if content[:2] == b'II' else '>'}{kind}{tags[BITSPERSAMPLE][0] // 8}")
    planes = count if tags.get(PLANAR_CONFIGURATION) == SEPARATE_PLANES else 1
    run = tags.get(TILEWIDTH, width)  # pixels that a predictor's differences run along
    predictor = tags.get(PREDICTOR, 1) if tags.get(COMPRESSION, 1) != 1 else 1
    parts = []
    for plane in range(planes):
        rows = _unpacked(content, tags, plane, planes, count // planes * dtype.itemsize)
        rows = _undo(predictor, rows.reshape(height, -(-width // run), -1, count // planes), dtype)
        parts.append(rows.reshape(height, -1, count // planes)[:, :width])
    samples = parts[0] if planes == 1 else np.concatenate(parts, axis=2)
    if tags[PHOTOMETRIC_INTERPRETATION] == RGB:
        return samples[..., :4]
    is_inverted = tags[PHOTOMETRIC_INTERPRETATION] == WHITE_IS_ZERO and kind != "f"
    return ~samples[..., :1] if is_inverted else samples[..., :1]


def _undo(predictor: int, runs: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    """The samples in bytes that are given as rows x runs x anything x samples of a pixel."""
    shape, native = (*runs.shape[:2], -1, runs.shape[3]), dtype.newbyteorder("=")
    if predictor == FLOAT_DIFFERENCES:  # of bytes, after all of a run's highest bytes were put first
        by_weight = runs.cumsum(2, np.uint8).reshape(*runs.shape[:2], dtype.itemsize, -1)
        return np.ascontiguousarray(by_weight.swapaxes(2, 3)).view(dtype.newbyteorder(">")).astype(native)
    samples = runs.reshape(-1).view(dtype).astype(native, copy=False).reshape(shape)
    bits = f"u{dtype.itemsize}"
    return samples.view(bits).cumsum(2, bits).view(native) if predictor == DIFFERENCES else samples


def _unpacked(content: bytes, tags: Any, plane: int, planes: int, pixel_size: int) -> np.ndarray:
    """One plane's rows of bytes, as wide as its tiles."""
    height, is_tiled, view = tags[IMAGELENGTH], TILEWIDTH in tags, memoryview(content)
    run = tags.get(TILEWIDTH, tags[IMAGEWIDTH])
    across, down = (
        -(-tags[IMAGEWIDTH] // run),
        tags[TILELENGTH] if is_tiled else min(tags.get(ROWSPERSTRIP, height), height),
    )
    tables = (TILEOFFSETS, TILEBYTECOUNTS) if is_tiled else (STRIPOFFSETS, STRIPBYTECOUNTS)
    offsets, lengths = (np.reshape(tags[tag], (planes, -1))[plane].tolist() for tag in tables)
    chunks = [view[offset : offset + length] for offset, length in zip(offsets, lengths)]
    width, compression = across * run * pixel_size, tags.get(COMPRESSION, 1)
    if compression == 1 and not is_tiled:
        rows = b"".join(chunk[: down * width] for chunk in chunks)
        if len(rows) < height * width:
            raise ValueError("it is truncated")
        return np.frombuffer(rows, np.uint8, height * width)
    fields = {BITSPERSAMPLE: 8, COMPRESSION: compression, PHOTOMETRIC_INTERPRETATION: BLACK_IS_ZERO}
    fields |= {TILEWIDTH: run * pixel_size, TILELENGTH: down} if is_tiled else {ROWSPERSTRIP: down}
    bands, step = [], max(1, BAND // (down * width))
    for first in range(0, -(-height // down), step):
        size = {IMAGEWIDTH: width, IMAGELENGTH: min(step * down, height - first * down)}
        file = _file_of(fields | size, chunks[first * across : (first + step) * across], *tables)
        bands.append(np.asarray(pillow.opened(file, "Tiff")))
    return np.concatenate(bands)


def _file_of(fields: dict[int, int], chunks: list[memoryview], offsets_tag: int, lengths_tag: int) -> bytes:
    """A TIFF file: a header, the chunks, the tables of their offsets and lengths, and a directory."""
    lengths = np.array(list(map(len, chunks)), "<u4")
    offsets, end = (8 + lengths.cumsum() - lengths).astype("<u4"), 8 + int(lengths.sum())
    entries = {tag: (1, value) for tag, value in fields.items()}
    for tag, table in (offsets_tag, offsets), (lengths_tag, lengths):
        entries[tag], end = (len(table), int(table[0]) if len(table) == 1 else end), end + table.nbytes
    directory = [struct.pack("<HHII", tag, LONG, *entries[tag]) for tag in sorted(entries)]
    header, count = struct.pack("<2sHI", b"II", 42, end), struct.pack("<H", len(entries))
    return b"".join([header, *chunks, offsets.tobytes(), lengths.tobytes(), count, *directory, bytes(4)])
