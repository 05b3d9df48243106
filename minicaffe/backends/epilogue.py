"""What a kernel can do to a result while it is still in registers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Slope

BFLOAT16 = np.dtype(np.uint16)  # NumPy lacks the type, so arrays hold its bits
BYTES = np.dtype(np.uint8)


class Grid(NamedTuple):
    """The byte q stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int


class Epilogue(NamedTuple):
    """Steps that follow an op, in this order. Each gives the same bits as it would as an op of its own."""

    input_grid: Grid | None = None  # of the op's first argument, if that is bytes
    addend: Array | None = None  # of the result's shape
    addend_grid: Grid | None = None
    slope: Slope = None
    bounds: tuple[float, float] | None = None
    hard_swish: tuple[float, float, float, float] | None = None  # clip(a x + b, 0, c) d x
    dtype: np.dtype[Any] | None = None  # if narrower than the back end's
    grid: Grid | None = None
    into: tuple[Array, int] | None = None  # a wider array that it is part of, and its first channel there


NOTHING = Epilogue()


def float_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What values that are stored as `dtype` are computed in."""
    return dtype if dtype.kind == "f" else np.dtype(np.float32)
