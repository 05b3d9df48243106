"""Winograd's convolution F(m x m, r x r), for square kernels at stride 1.

An m x m tile of output takes (m + r - 1) ** 2 multiplications for each pair of channels, not (m r) ** 2:
    y = A' [(G w G') * (B' x B)] A
The element-wise product, summed over channels, is one matrix product for each of its positions ("planes").
Images are channels-last. Weights are groups x r x r x inputs x outputs, in any memory order.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.polynomial import polynomial

from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel
from minicaffe.backends.cpu.gemm import Matrices, Panels, multiply, pack
from minicaffe.backends.cpu.simd import INT64, LANES, Emitter, at, distance, emit_rectify, emitted, table
from minicaffe.backends.cpu.strided import contiguous, head
from minicaffe.backends.cpu.threads import claim
from minicaffe.backends.ops import Cache, Shape

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would cost too much precision
WIDEST = len(POINTS) + 1
LINE = 16  # channels transformed at once, and so the fewest that an image may have
CHUNK_BYTES = 6 << 20  # of transformed tiles at a time, to stay in the last-level cache
INPUT, OUTPUT, OUTPUT_GRAD = range(3)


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
    a, _, b = _matrices(m, r)
    return (b, a, a.T)[role]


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
    _: Any, role: Any, m: Any, r: Any, image: Any, places: Any, planes: Any, step: Any, bias: Any, slope: Any
) -> Any:
    """M t M' for LINE channels of one tile t, between pixels at `places` and planes `step` apart."""
    matrix = _matrix(role.literal_value, m.literal_value, r.literal_value)
    to_image = role.literal_value == OUTPUT
    rows, columns = matrix.shape

    def emit(e: Emitter) -> None:
        b = e.builder
        half_done = cgutils.alloca_once(
            b, ir.VectorType(e.pointer(3).type.pointee, LINE), size=rows * columns
        )

        def index(i: Any, width: int, j: Any) -> Any:
            return b.add(b.mul(i, INT64(width)), j)

        def address(n: Any, in_image: bool) -> Any:
            return e.pointer(3, b.load(e.pointer(4, n))) if in_image else e.pointer(5, b.mul(n, e.integer(6)))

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
                if to_image:
                    value = b.fadd(value, e.load(e.pointer(7), LINE))
                    value = emit_rectify(e, value, e.splat(e.cast(8, image.dtype), LINE))
                e.store(address(index(INT64(i), rows, loop.index), to_image), value)

    return emitted(types.void, (role, m, r, image, places, planes, step, bias, slope), emit)


@functools.cache
def _transformer(role: int, m: int, r: int) -> Any:
    side = m + r - 1 if role == INPUT else m

    def transform(
        queue: Any, scratch: Any, image: Any, planes: Any, bias: Any, sizes: Any, slope: float
    ) -> None:
        height, width, channels, pad_y, pad_x, down, across, first, count, each, tile_step, step = sizes
        places = table(64)
        outside = distance(image, scratch)  # pixels past the edge are read from, or written to, here
        for c in range(channels):
            scratch[c] = 0
        for task in claim(queue):
            for t in range(task * each, min(count, (task + 1) * each)):
                n, top, left = (
                    (first + t) // (down * across),
                    (first + t) // across % down,
                    (first + t) % across,
                )
                for i in range(side):
                    for j in range(side):
                        y, x = top * m - pad_y + i, left * m - pad_x + j
                        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                        places[i * side + j] = (
                            ((n * height + y) * width + x) * channels if inside else outside
                        )
                for lead in range(0, channels, LINE):
                    c = min(lead, channels - LINE)  # the last vector overlaps the one before
                    _transform(
                        role,
                        m,
                        r,
                        at(image, c),
                        places,
                        at(planes, t * tile_step + c),
                        step,
                        at(bias, c),
                        slope,
                    )

    transform.__qualname__ = f"transform_{role}_{m}_{r}"  # Numba names symbols and cache files by it
    return kernel(transform)


class _Tiling:
    """The tiles that cover an output of `size`, taken a chunk at a time."""

    def __init__(self, images: int, size: Shape, m: int, r: int, groups: int, dtype: np.dtype[Any]) -> None:
        self.m, self.r, self.groups, self.dtype = m, r, groups, dtype
        self.planes = (m + r - 1) ** 2
        self.grid = (-(-size[0] // m), -(-size[1] // m))
        self.count = images * self.grid[0] * self.grid[1]

    def chunks(self, inputs: int, outputs: int) -> Iterator[range]:
        # Every chunk reads all the weights, so it must not be short.
        most = max(CHUNK_BYTES // (4 * self.planes * (inputs + outputs)), 192)
        each = -(-self.count // -(-self.count // most) // 6) * 6
        return (range(start, min(start + each, self.count)) for start in range(0, self.count, each))

    def buffer(self, tiles: range, channels: int) -> np.ndarray:
        """groups x planes x tiles x channels. A spare line after each plane spreads them over the cache."""
        store = memory.empty((self.planes, len(tiles) * channels + LINE), self.dtype)
        return store[:, :-LINE].reshape(self.planes, len(tiles), self.groups, -1).transpose(2, 0, 1, 3)

    def transform(
        self,
        role: int,
        image: np.ndarray,
        tiles: range,
        pad: Shape = (0, 0),
        planes: np.ndarray | None = None,
        bias: np.ndarray | None = None,
        slope: float | None = None,
    ) -> np.ndarray:
        channels = image.shape[-1]
        if planes is None:
            planes = self.buffer(tiles, channels)
        each = threads.rows_per_task(len(tiles), self.planes * channels)
        step = planes.strides[1] // planes.itemsize
        sizes = (*image.shape[1:], *pad, *self.grid, tiles.start, len(tiles), each, channels, step)
        arguments = (head(image), head(planes), head(image) if bias is None else bias, sizes)
        function = _transformer(role, self.m, self.r)
        threads.run(
            function, -(-len(tiles) // each), *arguments, 1.0 if slope is None else slope, scratch=channels
        )
        return planes


@functools.cache
def _weight_matrix(m: int, r: int, dtype: np.dtype[Any]) -> np.ndarray:
    """G w G' as one matrix that acts on the flattened w."""
    g = _matrices(m, r)[1]
    return np.kron(g, g).astype(dtype)


def _transform_weights(w: np.ndarray, m: int) -> Panels:
    groups, r, _, inputs, _ = w.shape
    taps = pack(Matrices(w, 1, 3)).view.reshape(groups, -1, r * r, inputs * LANES)
    matrix = _weight_matrix(m, r, w.dtype)
    u = memory.empty((*taps.shape[:2], len(matrix), (inputs + 1) * LANES), w.dtype)[..., :-LANES]
    multiply(
        Matrices(np.broadcast_to(matrix, (*taps.shape[:2], *matrix.shape)), 2),
        Matrices(taps, 2),
        Matrices(u, 2),
    )
    return Panels(u.reshape(*u.shape[:3], inputs, LANES).swapaxes(1, 2))


def forward(
    x: np.ndarray,
    w: np.ndarray,
    pad: Shape,
    size: Shape,
    m: int,
    cache: Cache,
    bias: np.ndarray | None = None,
    slope: float | None = None,
) -> np.ndarray:
    groups, outputs = len(w), len(w) * w.shape[-1]
    if ("winograd", m) not in cache:
        cache["winograd", m] = _transform_weights(w, m)
    x, y = contiguous(x), memory.empty((len(x), *size, outputs), x.dtype)
    bias = np.zeros(outputs, x.dtype) if bias is None else bias
    tiling = _Tiling(len(x), size, m, w.shape[1], groups, x.dtype)
    for tiles in tiling.chunks(x.shape[-1], outputs):
        products = tiling.buffer(tiles, outputs)
        multiply(
            Matrices(tiling.transform(INPUT, x, tiles, pad), 2), cache["winograd", m], Matrices(products, 2)
        )
        tiling.transform(OUTPUT, y, tiles, planes=products, bias=bias, slope=slope)
    return y


def weight_grad(x: np.ndarray, dy: np.ndarray, r: int, pad: Shape, m: int, groups: int) -> np.ndarray:
    """dw = G' [sum over tiles of (B' x B) * (A dy A')] G."""
    x, dy = contiguous(x), contiguous(dy)
    inputs, outputs = x.shape[-1] // groups, dy.shape[-1] // groups
    tiling = _Tiling(len(x), dy.shape[1:3], m, r, groups, x.dtype)
    du = memory.empty((groups, tiling.planes, inputs * outputs + LINE), x.dtype)[..., :-LINE]
    sums = Matrices(du.reshape(groups, tiling.planes, inputs, outputs), 2)
    for tiles in tiling.chunks(x.shape[-1], dy.shape[-1]):
        left = Matrices(tiling.transform(INPUT, x, tiles, pad).swapaxes(2, 3), 2)
        multiply(left, Matrices(tiling.transform(OUTPUT_GRAD, dy, tiles), 2), sums, add=tiles.start > 0)
    dw = memory.empty((groups, r * r, inputs * outputs), x.dtype)
    matrix = _weight_matrix(m, r, x.dtype).T
    multiply(Matrices(np.broadcast_to(matrix, (groups, *matrix.shape)), 1), Matrices(du, 1), Matrices(dw, 1))
    return dw.reshape(groups, r, r, inputs, outputs)
