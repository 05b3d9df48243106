"""Arithmetic on boxes, which are rows of (x0, y0, x1, y1).

`inclusive` is 1 where coordinates count pixels, so that a side is one longer than its ends are apart.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.proto.caffe_pb2 import PriorBoxParameter


def kernels() -> ModuleType:
    from minicaffe.backends.cpu import regions  # Numba is slow to import

    return regions


def sides(boxes: np.ndarray, inclusive: int) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2] + inclusive


def moved(boxes: np.ndarray, deltas: np.ndarray, inclusive: int) -> np.ndarray:
    """Shift each box's centre by (dx, dy) of its own size, and scale it by exp(dw) and exp(dh)."""
    size = sides(boxes, inclusive)
    centre = boxes[:, :2] + size / 2 + deltas[:, :2] * size
    half = np.exp(deltas[:, 2:]) * size / 2
    return np.concatenate([centre - half, centre + half], 1)


def ranked(scores: np.ndarray, candidates: np.ndarray, limit: int) -> np.ndarray:
    """The best `limit` of `candidates` (all, if it is negative), by falling score and then in order."""
    keys = -scores[candidates]
    if 0 < limit < len(keys):  # sorting a few is much quicker than sorting all
        best = keys <= np.partition(keys, limit - 1)[limit - 1]
        candidates, keys = candidates[best], keys[best]
    return candidates[np.argsort(keys, stable=True)[: limit if limit >= 0 else None]]


def round_half_away(x: np.ndarray) -> np.ndarray:
    """Round as C does, where NumPy takes halves to the even neighbour."""
    whole = np.trunc(x)
    return whole + np.trunc((x - whole) * 2)


def random_regions(random: np.random.Generator, shape: Shape, image: Shape) -> np.ndarray:
    """Rows of (0, x0, y0, x1, y1) within an image of this shape."""
    corners = np.sort(random.random((shape[0], 2, 2)), 1) * image[:-3:-1]
    return np.pad(corners.reshape(-1, 4), [(0, 0), (1, 0)]).reshape(shape)


def no_detections(images: int, dtype: np.dtype[Any]) -> np.ndarray:
    """A detector's rows when it finds nothing: each image's index, and then -1s."""
    return np.column_stack([np.arange(images), np.full((images, 6), -1)]).astype(dtype)


def areas(boxes: np.ndarray, inclusive: int = 0) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0] + inclusive) * (boxes[:, 3] - boxes[:, 1] + inclusive)


def intersections(a: np.ndarray, b: np.ndarray, inclusive: int = 0) -> np.ndarray:
    """The shared areas, with a row for each box of `a` and a column for each of `b`."""
    width, height = (
        np.maximum(
            np.minimum(a[:, i + 2, None], b[:, i + 2]) - np.maximum(a[:, i, None], b[:, i]) + inclusive, 0
        )
        for i in (0, 1)
    )
    return width * height


def overlaps(a: np.ndarray, b: np.ndarray, inclusive: int = 0) -> np.ndarray:
    """Intersection over union, likewise."""
    shared = intersections(a, b, inclusive)
    return shared / np.where(shared > 0, areas(a, inclusive)[:, None] + areas(b, inclusive) - shared, 1)


def projected(boxes: np.ndarray, onto: np.ndarray) -> np.ndarray:
    """The boxes as fractions of the box `onto`, and clipped to it."""
    x0, y0, x1, y1 = onto
    return np.clip((boxes - (x0, y0, x0, y0)) / (x1 - x0, y1 - y0, x1 - x0, y1 - y0), 0, 1)


def decoded(deltas: np.ndarray, priors: np.ndarray, code_type: int, inclusive: int = 0) -> np.ndarray:
    """The boxes that SSD's deltas stand for."""
    if code_type == PriorBoxParameter.CENTER_SIZE:
        return moved(priors, deltas, inclusive)
    return priors + (
        deltas * np.tile(sides(priors, inclusive), 2)
        if code_type == PriorBoxParameter.CORNER_SIZE
        else deltas
    )


def encoded(boxes: np.ndarray, priors: np.ndarray, code_type: int) -> np.ndarray:
    """The reverse of `decoded`."""
    moves, size = boxes - priors, sides(priors, 0)
    if code_type == PriorBoxParameter.CENTER_SIZE:
        return np.hstack([(moves[:, :2] + moves[:, 2:]) / 2 / size, np.log(sides(boxes, 0) / size)])
    return moves / np.tile(size, 2) if code_type == PriorBoxParameter.CORNER_SIZE else moves
