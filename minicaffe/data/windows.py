"""R-CNN's window files: boxes in images, each with a class and its overlap with the truth."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minicaffe.data import images
from minicaffe.errors import CaffeError, Position, quoted
from minicaffe.formats.paths import read_text


class Windows(NamedTuple):
    files: list[str]
    channels: int
    rows: np.ndarray  # image, class, overlap, x1, y1, x2, y2


def read_windows(path: Path) -> Windows:
    lines = read_text(path).split("\n")
    words = ((number, word) for number, line in enumerate(lines, 1) for word in line.split())
    files: list[str] = []
    number, channels, blocks = 1, 3, []

    def take() -> str:
        nonlocal number
        number, word = next(words)
        return word

    try:
        for number, mark in words:  # noqa: B007 (the error cites it)
            if mark != "#":
                raise ValueError
            int(take())
            name = [take()]
            while not (word := take()).isdecimal():  # the path has spaces
                name.append(word)
            channels, _, _, count = int(word), int(take()), int(take()), int(take())
            boxes = [[len(files), *[float(take()) for _ in range(6)]] for _ in range(count)]
            blocks.append(np.array(boxes).clip(-(1 << 24), 1 << 24).astype(np.float32).reshape(-1, 7))
            files.append(" ".join(name))
            if channels not in (1, 3) or not np.isfinite(blocks[-1]).all():
                raise ValueError
    except (ValueError, StopIteration):
        where = Position(str(path), number, 1, len(lines[number - 1]), lines[number - 1])
        cure = "an image is: # index path channels height width N, then N of: class overlap x1 y1 x2 y2"
        raise CaffeError("the window file is malformed or ends early", position=where, help=cure) from None
    if not files:
        raise CaffeError(f"{quoted(path)} lists no images")
    return Windows(files, channels, np.concatenate(blocks))


def warp(
    image: np.ndarray, box: list[int], size: int, pad: int, square: bool, mirror: bool
) -> tuple[np.ndarray, int, int]:
    """The box with its context, stretched to `size`: the part that is in the image, and its top and left."""
    x1, y1, x2, y2 = box
    if pad or square:
        grow = np.float32(size) / np.float32(size - 2 * pad)
        half_w, half_h = (x2 - x1 + 1) / 2, (y2 - y1 + 1) / 2
        x, y = x1 + half_w, y1 + half_h
        if square:
            half_w = half_h = max(half_w, half_h)
        x1, x2, y1, y2 = map(
            _round, (x - half_w * grow, x + half_w * grow, y - half_h * grow, y + half_h * grow)
        )
    part = image[:, max(y1, 0) : max(y2 + 1, 0), max(x1, 0) : max(x2 + 1, 0)]
    if not part.size:
        raise CaffeError(f"the window {' '.join(map(str, box))} is empty, or outside its image")
    scale_x, scale_y = np.float32(size / (x2 - x1 + 1)), np.float32(size / (y2 - y1 + 1))
    top = min(_round(max(0, -y1) * scale_y), size - 1)
    left = min(_round(max(0, x2 + 1 - image.shape[2] if mirror else -x1) * scale_x), size - 1)
    height = min(max(_round(part.shape[1] * scale_y), 1), size - top)
    width = min(max(_round(part.shape[2] * scale_x), 1), size - left)
    return images.resize(part, height, width)[..., :: -1 if mirror else 1], top, left


def _round(value: float | np.floating) -> int:
    """Halves go away from zero, as in C."""
    return int(float(value) + math.copysign(0.5, value))
