"""Weights as bytes, and how the integer sums that they give are turned back into floats."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from minicaffe import int8
from minicaffe.backends.cpu.elementwise.finishing import Scaling
from minicaffe.backends.cpu.products.dot import BYTE_SHIFT
from minicaffe.backends.cpu.runtime.recording import cached, derive
from minicaffe.backends.epilogue import BYTES, Grid
from minicaffe.backends.ops import Cache

T = TypeVar("T")
SLICE = 1 << 22  # weights that are rounded at a time, to bound the temporary arrays


def _split(weights: np.ndarray, scale: float, zero_point: int) -> list[np.ndarray]:
    whole, steps = np.empty(weights.shape, np.int8), np.empty(len(weights), np.float32)
    each = max(SLICE * len(weights) // weights.size, 1)
    for start in range(0, len(weights), each):
        part = slice(start, start + each)
        whole[part], found = int8.split_weights(np, weights[part], 0)
        steps[part] = found.ravel()
    sums = whole.reshape(len(whole), -1).sum(axis=1, dtype=np.int32)
    return [whole.view(BYTES), sums * (BYTE_SHIFT - zero_point), steps * np.float32(scale)]


def prepared(
    weights: np.ndarray,
    grid: Grid,
    arrange: Callable[[np.ndarray], T],
    cache: Cache | None,
    name: Hashable = None,
) -> tuple[T, Scaling]:
    """What `arrange` makes of the bytes of weights whose first axis is the outputs, and the scaling.

    `grid` is that of the bytes that they will multiply.
    """

    def prepare() -> tuple[T, Scaling]:
        whole, offsets, scales = derive(_split, weights, *grid)
        return arrange(whole), (offsets, scales)

    return cached(cache, (name, grid), prepare)
