"""The transforms of Winograd's convolution, emitted for one tile with their constants in place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import polynomial

from minicaffe.backends.cpu.elementwise.finishing import ADD, BIAS, RECTIFY, Finisher
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.emitter import INT64, Emitter, emitted, float_element

POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would cost too much precision
LINE = 16  # channels transformed at once, and so the fewest that an image may have
AHEAD = 2 * LINE  # the processor cannot follow so many streams by itself
INPUT, OUTPUT, OUTPUT_GRAD, WEIGHTS, WEIGHT_GRAD, INPUT_GRAD = range(6)
TO_IMAGE = (OUTPUT, WEIGHT_GRAD, INPUT_GRAD)  # the last adds to the image, since its tiles overlap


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


@intrinsic(prefer_literal=True)
def transform(_: Any, role: Any, m: Any, r: Any, pixels: Any, planes: Any, finish: Any) -> Any:
    """M t M' for every channel of one tile t, from pixels to planes or back.

    pixels: (image, what `locate` wrote, channels, the step to the next pixel, what `locate` took for outside)
    planes: (the first, the step to the next, the step to the next tile's)
    finish: for OUTPUT, an epilogue that goes no further than the ReLU
    """

    def emit(e: Emitter, role: int) -> None:
        b, matrix, to_image = e.builder, matrix_for(role, m.literal_value, r.literal_value), role in TO_IMAGE
        rows, columns = matrix.shape
        (image, places, channels, pitch, outside), (first, step, tile_step) = e.parts(3), e.parts(4)
        half_done = cgutils.alloca_once(b, ir.VectorType(float_element(first), LINE), size=rows * columns)

        def index(i: Any, width: int, j: Any) -> Any:
            return b.add(b.mul(i, INT64(width)), j)

        with cgutils.for_range_slice(b, INT64(0), channels, INT64(LINE)) as (lead, _):
            last = b.sub(channels, INT64(LINE))
            c = b.select(
                b.icmp_signed("<", lead, last), lead, last
            )  # the last vector overlaps the one before
            wraps = b.icmp_signed(">=", b.add(lead, INT64(AHEAD)), channels)

            def address(n: Any, in_image: bool) -> Any:
                offset = b.load(b.gep(places, [n])) if in_image else b.mul(n, step)
                place = b.gep(image if in_image else first, [b.add(offset, c)])
                onward = b.sub(b.mul(pitch, INT64(m.literal_value)) if in_image else tile_step, channels)
                ahead = b.add(b.select(wraps, onward, INT64(0)), INT64(AHEAD))
                e.prefetch(b.gep(place, [ahead]), to_write=in_image == to_image)
                return place

            with cgutils.for_range(b, INT64(columns)) as loop:
                starts = (address(index(loop.index, columns, INT64(j)), not to_image) for j in range(columns))
                for j, value in enumerate(
                    _emit_product(e, matrix, [e.widened(e.load(start, LINE)) for start in starts])
                ):
                    b.store(value, b.gep(half_done, [index(INT64(j), columns, loop.index)]))
            with cgutils.for_range(b, INT64(rows)) as loop:
                line = [
                    b.load(b.gep(half_done, [index(loop.index, columns, INT64(i))])) for i in range(columns)
                ]
                values = _emit_product(e, matrix, line)
                numbers = [index(INT64(i), rows, loop.index) for i in range(rows)]
                targets = [address(n, to_image) for n in numbers]
                if role == OUTPUT:
                    pixels = [b.load(b.gep(places, [n])) for n in numbers]
                    inside = [
                        b.select(b.icmp_signed("==", pixel, outside), INT64(0), pixel) for pixel in pixels
                    ]
                    own, addends = ([b.add(pixel, c) for pixel in some] for some in (pixels, inside))
                    Finisher(e, 5, BIAS | ADD | RECTIFY).store(image, own, values, c, None, addends)
                for target, value in zip(targets, values) if role != OUTPUT else ():
                    if role == INPUT_GRAD:
                        old = e.load(target, LINE)
                        value = b.select(e.first_lanes(b.sub(lead, c), LINE), old, b.fadd(old, value))
                    e.store(target, e.narrowed(value, target.type.pointee))

    return emitted(types.void, (role, m, r, pixels, planes, finish), lambda e: emit(e, role.literal_value))
