"""Winograd's convolution F(m x m, r x r), for square kernels at stride 1.

An m x m tile of output takes (m + r - 1) ** 2 multiplications for each pair of channels, not (m r) ** 2:
    y = A' [(G w G') * (B' x B)] A
The element-wise product, summed over channels, is one matrix product for each of its positions ("planes").
Images are channels-last. Weights are groups x r x r x inputs x outputs, in any memory order.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import polynomial

from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel
from minicaffe.backends.cpu.gemm import Matrices, Panels, even, multiply, pack
from minicaffe.backends.cpu.simd import INT64, LANES, Emitter, at, distance, emit_rectify, emitted, table
from minicaffe.backends.cpu.strided import contiguous, head
from minicaffe.backends.cpu.tasks import claim, workspace
from minicaffe.backends.ops import Cache, Shape

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would cost too much precision
LINE = 16  # channels transformed at once, and so the fewest that an image may have
AHEAD = 2 * LINE  # the processor cannot follow so many streams by itself
CHUNK_BYTES = 6 << 20  # of transformed tiles at a time, to stay in the last-level cache
INPUT, OUTPUT, OUTPUT_GRAD, WEIGHTS, WEIGHT_GRAD = range(5)
TO_IMAGE = (OUTPUT, WEIGHT_GRAD)


@functools.cache
def _matrices(m: int, r: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A', G and B', by the Toom-Cook construction."""
    points = np.array(POINTS[: m + r - 2], float)

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, j) for j in range(len(points))]
    b = [np.append(polynomial.polyfromroots(roots), 0) for roots in others] + [
        polynomial.polyfromroots(points)
    ]
    scales = [np.prod(point - roots) for point, roots in zip(points, others)] + [1]
    return powers(m).T, powers(r) / np.array(scales)[:, None], np.array(b)


def _matrix(role: int, m: int, r: int) -> np.ndarray:
    a, g, b = _matrices(m, r)
    return (b, a, a.T, g, g.T)[role]


def _emit_product(e: Emitter, matrix: np.ndarray, values: list[Any]) -> list[Any]:
    """`matrix` times a column of vectors. Points come in pairs p and -p, so rows share their partial sums."""

    def combine(terms: list[tuple[float, Any]]) -> Any:
        terms = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
        total = None
        for factor, value in terms:
            constant = ir.Constant(value.type, [float(factor)] * LINE)
            total = (
                e.builder.fmul(constant, value)
                if total is None
                else e.math("fmuladd", constant, value, total)
            )
        return total

    results: list[Any] = []
    signs = (-1.0) ** np.arange(matrix.shape[1])
    while (i := len(results)) < len(matrix):
        terms = list(zip(matrix[i], values))
        mirrored = [
            s for s in (1, -1) if i + 1 < len(matrix) and np.allclose(matrix[i + 1], s * signs * matrix[i])
        ]
        even, odd = (combine(terms[0::2]), combine(terms[1::2])) if mirrored else (None, None)
        if even is None or odd is None:
            results.append(combine(terms))
        else:
            results += [e.builder.fadd(even, odd), e.builder.fsub(*(even, odd)[:: mirrored[0]])]
    return results


@intrinsic(prefer_literal=True)
def _transform(
    _: Any, role: Any, m: Any, r: Any, image: Any, places: Any, planes: Any, steps: Any, bias: Any, slope: Any
) -> Any:
    """M t M' for LINE channels of one tile t, between pixels at `places` and the planes.

    `steps` gives how far apart the planes are, and how far ahead to fetch in the image and in the planes.
    """
    matrix = _matrix(role.literal_value, m.literal_value, r.literal_value)
    to_image = role.literal_value in TO_IMAGE
    rows, columns = matrix.shape

    def emit(e: Emitter) -> None:
        b = e.builder
        step, image_ahead, planes_ahead = cgutils.unpack_tuple(b, e.values[6])
        half_done = cgutils.alloca_once(
            b, ir.VectorType(e.pointer(3).type.pointee, LINE), size=rows * columns
        )

        def index(i: Any, width: int, j: Any) -> Any:
            return b.add(b.mul(i, INT64(width)), j)

        def address(n: Any, in_image: bool) -> Any:
            place = e.pointer(3, b.load(e.pointer(4, n))) if in_image else e.pointer(5, b.mul(n, step))
            e.prefetch(
                b.gep(place, [image_ahead if in_image else planes_ahead]), to_write=in_image == to_image
            )
            return place

        with cgutils.for_range(b, INT64(columns)) as loop:
            line = [
                e.load(address(index(loop.index, columns, INT64(j)), not to_image), LINE)
                for j in range(columns)
            ]
            for j, value in enumerate(_emit_product(e, matrix, line)):
                b.store(value, b.gep(half_done, [index(INT64(j), columns, loop.index)]))
        with cgutils.for_range(b, INT64(rows)) as loop:
            line = [b.load(b.gep(half_done, [index(loop.index, columns, INT64(i))])) for i in range(columns)]
            for i, value in enumerate(_emit_product(e, matrix, line)):
                if role.literal_value == OUTPUT:
                    value = b.fadd(value, e.load(e.pointer(7), LINE))
                    value = emit_rectify(e, value, e.splat(e.cast(8, image.dtype), LINE))
                e.store(address(index(INT64(i), rows, loop.index), to_image), value)

    return emitted(types.void, (role, m, r, image, places, planes, steps, bias, slope), emit)


@functools.cache
def _transformer(role: int, m: int, r: int) -> Any:
    side = _matrix(role, m, r).shape[role not in TO_IMAGE]

    def transform(queue: int, image: Any, planes: Any, bias: Any, sizes: Any, slope: float) -> None:
        height, width, channels, pad_y, pad_x, down, across, first, count, each, tile_step, step, flip = sizes
        places, scratch = table(64), workspace(queue, image)
        outside = distance(image, scratch)  # pixels past the edge are read from, or written to, here
        for c in range(channels):
            scratch[c] = 0
        for task in claim(queue):
            for t in range(task * each, min(count, (task + 1) * each)):
                n, place = divmod(first + t, down * across)
                top, left = place // across * m - pad_y, place % across * m - pad_x
                for i in range(side):
                    for j in range(side):
                        y, x = (top + side - 1 - i, left + side - 1 - j) if flip else (top + i, left + j)
                        pixel = ((n * height + y) * width + x) * channels
                        places[i * side + j] = pixel if 0 <= y < height and 0 <= x < width else outside
                for lead in range(0, channels, LINE):
                    c = min(lead, channels - LINE)  # the last vector overlaps the one before
                    start = at(planes, t * tile_step + c)
                    steps = (step, AHEAD, AHEAD)
                    if lead + AHEAD >= channels:  # on to the next tile
                        steps = (step, AHEAD + (m - 1) * channels, AHEAD + tile_step - channels)
                    _transform(role, m, r, at(image, c), places, start, steps, at(bias, c), slope)

    transform.__qualname__ = f"transform_{role}_{m}_{r}"  # Numba names symbols and cache files by it
    return kernel(transform)


class _Tiling(NamedTuple):
    """Images covered by a `grid` of tiles each. A kernel's weights count as an image with one tile."""

    m: int
    r: int
    groups: int
    grid: Shape = (1, 1)

    @staticmethod
    def of(size: Shape, m: int, r: int, groups: int) -> _Tiling:
        return _Tiling(m, r, groups, (-(-size[0] // m), -(-size[1] // m)))

    @property
    def planes(self) -> int:
        return (self.m + self.r - 1) ** 2

    def chunks(self, images: int, channels: int) -> Iterator[range]:
        count = images * self.grid[0] * self.grid[1]
        # Every chunk reads all the weights, so it must not be short.
        each = even(count, max(CHUNK_BYTES // (4 * self.planes * channels), 96), 12)
        return (range(start, min(start + each, count)) for start in range(0, count, each))

    def buffer(self, count: int, channels: int, dtype: np.dtype[Any], gap: int = 0) -> np.ndarray:
        """groups x planes x tiles x channels. Spare lines spread tiles, and planes, over the cache."""
        step, item = channels + gap, dtype.itemsize
        store = memory.empty((count, self.planes * step + LINE), dtype)
        shape = (self.groups, self.planes, count, channels // self.groups)
        return np.ndarray(shape, dtype, store.data, 0, (shape[3] * item, step * item, store.strides[0], item))

    def transform(
        self,
        role: int,
        image: np.ndarray,
        tiles: range,
        planes: np.ndarray | None = None,
        pad: Shape = (0, 0),
        flip: bool = False,
        bias: np.ndarray | None = None,
        slope: float | None = None,
    ) -> np.ndarray:
        """Move `tiles` between the contiguous `image` and `planes`, which are given back."""
        count, channels, pixels = len(tiles), image.shape[-1], head(image)
        if planes is None:
            planes = self.buffer(count, channels, image.dtype, LINE * (channels >= 256))
        each = threads.rows_per_task(count, self.planes * channels)
        steps = (planes.strides[2] // planes.itemsize, planes.strides[1] // planes.itemsize)
        sizes = (*image.shape[1:], *pad, *self.grid, tiles.start, count, each, *steps, int(flip))
        arguments = (
            pixels,
            head(planes),
            pixels if bias is None else bias,
            sizes,
            1.0 if slope is None else slope,
        )
        threads.run(_transformer(role, self.m, self.r), -(-count // each), *arguments, room=channels)
        return planes


def _transform_weights(w: np.ndarray, m: int, flip: bool) -> Panels:
    groups, r, _, inputs, _ = w.shape
    panels = pack(Matrices(w, 1, 3)).view.reshape(-1, r, r, inputs * LANES)
    u = _Tiling(m, r, 1).transform(WEIGHTS, panels, range(len(panels)), flip=flip)[0]
    return Panels(u.reshape(len(u), groups, -1, inputs, LANES).swapaxes(0, 1))


def forward(
    x: np.ndarray,
    w: np.ndarray,
    pad: Shape,
    size: Shape,
    m: int,
    cache: Cache,
    bias: np.ndarray | None = None,
    slope: float | None = None,
    flip: bool = False,
) -> np.ndarray:
    """With `flip` the kernel is turned half round, as the gradient for the input needs."""
    outputs, name = len(w) * w.shape[-1], ("winograd", m, flip)
    if name not in cache:
        cache[name] = _transform_weights(w, m, flip)
    x, y = contiguous(x), memory.empty((len(x), *size, outputs), x.dtype)
    bias = np.zeros(outputs, x.dtype) if bias is None else bias
    tiling = _Tiling.of(size, m, w.shape[1], len(w))
    for tiles in tiling.chunks(len(x), x.shape[-1] + outputs):
        left, products = (
            tiling.transform(INPUT, x, tiles, pad=pad),
            tiling.buffer(len(tiles), outputs, x.dtype),
        )
        multiply(Matrices(left, 2), cache[name], Matrices(products, 2))
        tiling.transform(OUTPUT, y, tiles, products, bias=bias, slope=slope)
    return y


def weight_grad(x: np.ndarray, dy: np.ndarray, r: int, pad: Shape, m: int, groups: int) -> np.ndarray:
    """dw = G' [sum over tiles of (B' x B) * (A dy A')] G."""
    x, dy = contiguous(x), contiguous(dy)
    inputs, outputs = x.shape[-1] // groups, dy.shape[-1]
    tiling, kernels = _Tiling.of(dy.shape[1:3], m, r, groups), _Tiling(m, r, groups)
    du = kernels.buffer(inputs, outputs, x.dtype)
    for tiles in tiling.chunks(len(x), x.shape[-1] + outputs):
        left, right = tiling.transform(INPUT, x, tiles, pad=pad), tiling.transform(OUTPUT_GRAD, dy, tiles)
        multiply(Matrices(left.swapaxes(2, 3), 2), Matrices(right, 2), Matrices(du, 2), add=tiles.start > 0)
    dw = memory.empty((inputs, r, r, outputs), x.dtype)
    kernels.transform(WEIGHT_GRAD, dw, range(inputs), du)
    return dw.reshape(inputs, r, r, groups, -1).transpose(3, 1, 2, 0, 4)
