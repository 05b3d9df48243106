"""Reading images between their pixels, with gradients for the images and for the positions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from minicaffe.backends.ops import Array, Shape, product, product_plus
from minicaffe.layers.base import Run
from minicaffe.layers.exporting import Value
from minicaffe.layers.indexing import take_grad


class Taps(NamedTuple):
    """Along one axis: the two pixels that each position lies between, their weights, and how those move with
    it.
    """

    pixels: tuple[Array, Array]
    weights: tuple[Array, Array]
    slopes: tuple[Array, Array]


def zero_padded(xp: Any, at: Array, size: int) -> Taps:
    """Pixels beyond the edge count as 0."""
    at = xp.where((at >= -1) & (at < size), at, -2)
    low = xp.floor(at)
    first, second = (((each >= 0) & (each < size)).astype(at.dtype) for each in (low, low + 1))
    below, above = (xp.clip(each, 0, size - 1).astype(xp.int32) for each in (low, low + 1))
    return Taps((below, above), ((low + 1 - at) * first, (at - low) * second), (-first, second))


def clamped(xp: Any, at: Array, size: int, inside: Array, from_left: bool = False) -> Taps:
    """The edge pixels go on outwards, but positions that are not `inside` give 0.

    On a pixel itself, the slope is that to the next one, or `from_left` that from the one before.
    """
    at, counts = xp.clip(xp.where(inside, at, 0), 0, size - 1), inside.astype(at.dtype)
    low = xp.ceil(at) - 1 if from_left else xp.floor(at)
    below, above = (xp.clip(each, 0, size - 1).astype(xp.int32) for each in (low, low + 1))
    weights = (low + 1 - at) * counts, (at - low) * counts
    return Taps((below, above), weights, (-counts, counts))


class Samples(NamedTuple):
    """Bilinear samples. Positions may have any shape; the channels come after its axes."""

    shape: Shape  # of the images
    down: Taps
    across: Taps
    rows: list[Array]  # for each corner: which pixel of all the images
    corners: list[Array]  # and its channels

    @staticmethod
    def take(run: Run, x: Array, image: Array, down: Taps, across: Taps) -> Samples:
        """`image` says which of `x` each position is in."""
        items, channels, height, width = x.shape
        pixels = run.ops.reshape(run.xp.moveaxis(x, 1, -1), (items * height * width, channels))
        rows = [(image * height + row) * width + column for row in down.pixels for column in across.pixels]
        return Samples(x.shape, down, across, rows, [run.ops.take(pixels, each) for each in rows])

    def _weights(self) -> list[Array]:
        return [(a * b)[..., None] for a in self.down.weights for b in self.across.weights]

    def values(self, run: Run) -> Array:
        (first, weight), *others = zip(self.corners, self._weights())
        total = run.ops.elementwise(product, first, weight)
        for corner, weight in others:
            total = run.ops.elementwise(product_plus, corner, weight, total)
        return total

    def image_grad(self, run: Run, dy: Array) -> Array:
        items, channels, height, width = self.shape
        parts = (
            take_grad(run, run.ops.elementwise(product, dy, weight), rows, items * height * width)
            for rows, weight in zip(self.rows, self._weights())
        )
        return run.xp.moveaxis(
            functools.reduce(run.ops.add, parts).reshape(items, height, width, channels), -1, 1
        )

    def position_grads(self, run: Run, dy: Array) -> tuple[Array, Array]:
        """For the rows, and for the columns."""
        dots = [run.ops.total(product, (dy.ndim - 1,), dy, corner)[..., 0] for corner in self.corners]

        def blend(down: Sequence[Array], across: Sequence[Array]) -> Array:
            return sum(dot * a * b for dot, (a, b) in zip(dots, itertools.product(down, across)))

        return blend(self.down.slopes, self.across.weights), blend(self.down.weights, self.across.slopes)


def onnx_samples(x: Value, positions: Value, padding: str) -> Value:
    """`positions` are N x h x w x 2, each a column and a row. `padding` is "zeros" or "border"."""
    grid = (positions * 2.0 + 1.0) / x.shape().take([3, 2]).floats() - 1.0
    return x.op("GridSample", grid, padding_mode=padding)


def onnx_all(flags: Value) -> Value:
    """1 where both flags on the last axis of N x h x w x 2 are true, as N x 1 x h x w."""
    return flags.floats().op("ReduceMin", axes=[3]).transpose(0, 3, 1, 2)
