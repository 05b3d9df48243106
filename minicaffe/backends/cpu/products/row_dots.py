"""x w' for a few rows of x: dot products along the rows of w, which are read once and where they lie."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.runtime import threads
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, emit_total
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim

COLUMNS = 4  # rows of w at a time
HEIGHTS = (1, 2, 4, 6) if LANES == 32 else (1, 2, 3)  # rows of x at a time, as far as there are registers
FEW = 4  # rows of x, which only wait for memory. The processor's own fetches are then the quickest
TERMS = 1024  # at a time, so that these stay in the first-level cache
MOST_TERMS = 512 * LANES  # at a time for FEW rows; longer sums would drift


@intrinsic(prefer_literal=True)
def _dot_tile(_: Any, height: Any, fetches: Any, arrays: Any, sizes: Any, coming: Any) -> Any:
    """y[i, j] = the dot product of x[i] and w[j], for i below the constant `height` and j below COLUMNS.

    arrays: (x, w, y)
    sizes:  (the last i and j that exist, the terms, the step between rows of x and of w, that of y, whether
            to add what y holds)
    coming: (where to start fetching as many other rows of w, how far to go on for each vector), which
            is used only if the constant `fetches` is true
    """

    def emit(e: Emitter) -> None:
        b, (x, w, y), (last_i, last_j, terms, pitch, y_pitch, adds) = e.builder, e.parts(2), e.parts(3)
        kind, (later, stride) = ir.VectorType(x.type.pointee, LANES // 2), e.parts(4)

        def held_to(count: int, last: Any) -> list[Any]:
            return [b.select(b.icmp_signed("<", INT64(n), last), INT64(n), last) for n in range(count)]

        rows, columns = held_to(height.literal_value, last_i), held_to(COLUMNS, last_j)
        xs, ws = ([b.gep(array, [b.mul(n, pitch)]) for n in ns] for array, ns in ((x, rows), (w, columns)))
        sums = [[cgutils.alloca_once_value(b, kind(None)) for _ in ws] for _ in xs]

        def step(k: Any, count: Any) -> None:
            fetched = b.gep(later, [b.mul(b.udiv(k, INT64(kind.count)), stride)])
            for j in range(COLUMNS if count is None and fetches.literal_value else 0):
                e.prefetch(b.gep(fetched, [b.mul(INT64(j), pitch)]))
            weights = [e.load_some(b.gep(row, [k]), count, kind.count) for row in ws]
            for row, slots in zip(xs, sums):
                values = e.load_some(b.gep(row, [k]), count, kind.count)
                for weight, slot in zip(weights, slots):
                    b.store(e.math("fmuladd", values, weight, b.load(slot)), slot)

        e.for_vectors(terms, kind.count, step)
        places = [b.gep(y, [b.add(b.mul(i, y_pitch), j)]) for i in rows for j in columns]
        totals = [emit_total(e, b.load(slot)) for slots in sums for slot in slots]
        olds = [b.load(place) for place in places]  # all first, since places may repeat
        for place, old, total in zip(places, olds, totals):
            b.store(b.select(adds, b.fadd(old, total), total), place)

    return emitted(types.void, (height, fetches, arrays, sizes, coming), emit)


@functools.cache
def _dotter(height: int, fetches: bool) -> Any:
    def dots(queue: int, x: Any, w: Any, y: Any, sizes: Any) -> None:
        rows, columns, depth, each, most = sizes
        groups = (rows + height - 1) // height
        stride = (LANES // 2 + groups - 1) // groups  # each group fetches its share of the next rows of w
        for task in claim(queue):
            end = min(columns, (task + 1) * each)
            for near in range(0, depth, most):
                terms = min(most, depth - near)
                for j in range(task * each, end, COLUMNS):
                    for i in range(0, rows, height):
                        arrays = at(x, i * depth + near), at(w, j * depth + near), at(y, i * columns + j)
                        later = at(arrays[1], COLUMNS * depth + i // height * (terms // groups))
                        extents = rows - 1 - i, end - 1 - j, terms, depth, columns, near > 0
                        _dot_tile(height, fetches, arrays, extents, (later, stride))

    return kernel(dots)


def row_dots(x: np.ndarray, w: np.ndarray, y: np.ndarray) -> None:
    """y = x w'. Both `w` and `y` are contiguous."""
    (rows, depth), columns = x.shape, len(w)
    height = min(HEIGHTS, key=lambda n: -(-rows // n) * (n + 1))
    each = -(-threads.rows_to_share(columns, depth * rows // 4) // COLUMNS) * COLUMNS
    sizes = rows, columns, depth, each, TERMS if rows > FEW else MOST_TERMS
    dots = _dotter(height, rows > FEW)
    threads.run(dots, -(-columns // each), head(contiguous(x)), head(w), head(y), sizes)
