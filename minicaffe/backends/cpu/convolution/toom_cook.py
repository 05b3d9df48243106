"""The transforms of Winograd's convolution, emitted for one tile with their constants in place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import polynomial

from minicaffe.backends.cpu.elementwise.finishing import ADD, BIAS, RECTIFY, Finisher
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.emitter import INT64, LANES, Emitter, emitted, float_element

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would cost too much precision
LINE = 16  # channels transformed at once, and so the fewest that an image may have
AHEAD = 2  # vectors that are fetched early, since the processor cannot follow so many streams by itself
INPUT, OUTPUT, OUTPUT_GRAD, WEIGHTS, WEIGHT_GRAD, INPUT_GRAD = range(6)
TO_IMAGE = (OUTPUT, WEIGHT_GRAD, INPUT_GRAD)  # the last adds to the image, since its tiles overlap
WHOLE_TILE = 4  # the tile size for bytes, and a kernel of 3
LARGEST_WHOLE = 2**25 - 1  # of a sum of bytes that those tiles give exactly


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


def matrix_for(role: int, m: int, r: int) -> np.ndarray:
    a, g, b = _matrices(m, r)
    return (b, a, a.T, g, g.T, b.T)[role]


def whole_matrix_for(role: int) -> np.ndarray:
    """Scaled to integers, so that transformed bytes fit in 16 bits. Results come out 576 times too large."""
    last = np.array([1, 1, 1, 1, 1, 4])  # moved from the weights, where it would not fit
    scale = {INPUT: 1, WEIGHTS: 24 / last[:, None], OUTPUT: last}[role]
    return np.asarray(np.rint(matrix_for(role, WHOLE_TILE, 3) * scale), np.int64)


def _emit_product(e: Emitter, matrix: np.ndarray, values: list[Any]) -> list[Any]:
    """`matrix` times a column of vectors. Points come in pairs p and -p, so rows share their partial sums."""
    b, kind = e.builder, values[0].type
    is_whole = isinstance(kind.element, ir.IntType)
    add, subtract, multiply = (b.add, b.sub, b.mul) if is_whole else (b.fadd, b.fsub, b.fmul)

    def combine(terms: list[tuple[float, Any]]) -> Any:
        terms = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
        total = None
        for factor, value in terms:
            constant = kind([(int if is_whole else float)(factor)] * kind.count)
            if total is None:
                total = multiply(constant, value)
            elif is_whole:
                total = add(total, multiply(constant, value))
            else:
                total = e.math("fmuladd", constant, value, total)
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
            results += [add(even, odd), subtract(*(even, odd)[:: mirrored[0]])]
    return results


@intrinsic(prefer_literal=True)
def locate(_: Any, places: Any, side: Any, corner: Any, geometry: Any, outside: Any) -> Any:
    """Write where each pixel of a tile starts in the image. Those past its edge are at `outside`.

    corner: the tile's image, first row and first column. A row is written as eight places.
    """

    def emit(e: Emitter) -> None:
        b, count, (image, top, left) = e.builder, side.literal_value, e.parts(2)
        height, width, _, pitch, *_, flip = e.parts(3)
        flips, kind = cgutils.is_not_null(b, flip), ir.VectorType(INT64, 8)
        up, down = ir.Constant(kind, list(range(8))), ir.Constant(kind, [count - 1 - j for j in range(8)])
        columns = b.add(e.splat(left, 8), b.select(flips, down, up))
        offsets, is_within = (
            b.mul(columns, e.splat(pitch, 8)),
            b.icmp_unsigned("<", columns, e.splat(width, 8)),
        )
        for i in range(count):
            y = b.add(top, b.select(flips, INT64(count - 1 - i), INT64(i)))
            start = e.splat(b.mul(b.add(b.mul(image, height), y), b.mul(width, pitch)), 8)
            is_inside = b.and_(is_within, e.splat(b.icmp_unsigned("<", y, height), 8))
            e.store(
                e.pointer(0, INT64(i * count)),
                b.select(is_inside, b.add(start, offsets), e.splat(e.integer(4), 8)),
            )

    return emitted(types.void, (places, side, corner, geometry, outside), emit)


def side_of(role: int, m: int, r: int) -> int:
    """Of a tile in the image."""
    return int(matrix_for(role, m, r).shape[role not in TO_IMAGE])


class _Transform:
    """Emits M t M' for one tile: first along its rows, and then down its columns. See `transform`."""

    def __init__(self, e: Emitter, role: int, m: int, r: int) -> None:
        self.e, self.role, self.m, self.to_image = e, role, m, role in TO_IMAGE
        self.image, self.places, self.channels, self.pitch, self.outside = e.parts(3)
        self.first, self.step, self.tile_step = e.parts(4)
        self.is_whole = getattr(e.signature.args[4][0].dtype, "signed", False)
        self.matrix = whole_matrix_for(role) if self.is_whole else matrix_for(role, m, r)
        element = self.first.type.pointee if self.is_whole else float_element(self.first)
        self.kind = ir.VectorType(element, LANES if self.is_whole else LINE)

    def emit(self) -> None:
        b, (rows, columns), lanes = self.e.builder, self.matrix.shape, self.kind.count
        half_done, last = (
            cgutils.alloca_once(b, self.kind, size=rows * columns),
            b.sub(self.channels, INT64(lanes)),
        )

        def index(i: Any, width: int, j: Any) -> Any:
            return b.add(b.mul(i, INT64(width)), j)

        with cgutils.for_range_slice(b, INT64(0), self.channels, INT64(lanes)) as (self.lead, _):
            # The last vector overlaps the one before.
            self.c = b.select(b.icmp_signed("<", self.lead, last), self.lead, last)
            with cgutils.for_range(b, INT64(columns)) as loop:
                line = [self._read(index(loop.index, columns, INT64(j))) for j in range(columns)]
                for j, value in enumerate(_emit_product(self.e, self.matrix, line)):
                    b.store(value, b.gep(half_done, [index(INT64(j), columns, loop.index)]))
            with cgutils.for_range(b, INT64(rows)) as loop:
                line = [
                    b.load(b.gep(half_done, [index(loop.index, columns, INT64(i))])) for i in range(columns)
                ]
                numbers = [index(INT64(i), rows, loop.index) for i in range(rows)]
                write = self._finish if self.role == OUTPUT else self._write
                write(numbers, _emit_product(self.e, self.matrix, line))

    def _address(self, n: Any, in_image: bool) -> Any:
        """Of pixel or plane `n`. It also fetches a later vector, of this tile or the next."""
        b, ahead = self.e.builder, INT64(AHEAD * self.kind.count)
        offset = b.load(b.gep(self.places, [n])) if in_image else b.mul(n, self.step)
        place = b.gep(self.image if in_image else self.first, [b.add(offset, self.c)])
        onward = b.sub(b.mul(self.pitch, INT64(self.m)) if in_image else self.tile_step, self.channels)
        wraps = b.icmp_signed(">=", b.add(self.lead, ahead), self.channels)
        later = b.gep(place, [b.add(b.select(wraps, onward, INT64(0)), ahead)])
        self.e.prefetch(later, to_write=in_image == self.to_image)
        return place

    def _read(self, n: Any) -> Any:
        stored = self.e.load(self._address(n, not self.to_image), self.kind.count)
        return self.e.builder.zext(stored, self.kind) if self.is_whole else self.e.widened(stored)

    def _write(self, numbers: list[Any], values: list[Any]) -> None:
        e, b = self.e, self.e.builder
        for target, value in zip([self._address(n, self.to_image) for n in numbers], values):
            if self.role == INPUT_GRAD:
                old = e.load(target, LINE)
                value = b.select(e.first_lanes(b.sub(self.lead, self.c), LINE), old, b.fadd(old, value))
            e.store(target, e.narrowed(value, target.type.pointee))

    def _finish(self, numbers: list[Any], values: list[Any]) -> None:
        b, pixels = (
            self.e.builder,
            [self.e.builder.load(self.e.builder.gep(self.places, [n])) for n in numbers],
        )
        finisher = Finisher(self.e, 5, -1 if self.is_whole else BIAS | ADD | RECTIFY)
        for n in numbers:
            self._address(n, True)
        if self.is_whole:  # divide by 9, which is exact modulo 2 ** 32, and then by 64
            ninth, six = (self.kind([n] * self.kind.count) for n in (pow(9, -1, 2**32), 6))
            offsets = finisher.start(self.kind, self.c, None)
            values = [b.add(b.ashr(b.mul(x, ninth), six), offsets) for x in values]
        inside = [b.select(b.icmp_signed("==", pixel, self.outside), INT64(0), pixel) for pixel in pixels]
        own, addends = ([b.add(pixel, self.c) for pixel in some] for some in (pixels, inside))
        finisher.store(self.image, own, values, self.c, None, addends)


@intrinsic(prefer_literal=True)
def transform(_: Any, role: Any, m: Any, r: Any, pixels: Any, planes: Any, finish: Any) -> Any:
    """M t M' for every channel of one tile t, from pixels to planes or back.

    pixels: (image, what `locate` wrote, channels, the step to the next pixel, what `locate` took for outside)
    planes: (the first, the step to the next, the step to the next tile's)
    finish: for OUTPUT, the epilogue, which for floats goes no further than the ReLU

    Planes of signed integers are for an image of bytes, which must have LANES channels or more.
    """
    form = role.literal_value, m.literal_value, r.literal_value
    return emitted(types.void, (role, m, r, pixels, planes, finish), lambda e: _Transform(e, *form).emit())
