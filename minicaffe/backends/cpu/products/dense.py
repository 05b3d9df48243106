"""Products with one large matrix that is used once, as in InnerProduct. Floats are read where they lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.blend import finished
from minicaffe.backends.cpu.products import integers
from minicaffe.backends.cpu.products.gemm import COPIED_DEPTH, Matrices, Panels, even, multiply, pack
from minicaffe.backends.cpu.products.row_dots import row_dots
from minicaffe.backends.cpu.products.words import as_words
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel, subroutine
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.recording import cached
from minicaffe.backends.cpu.runtime.simd import at, fma, load, splat, store
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.epilogue import NOTHING, Epilogue
from minicaffe.backends.ops import Cache

FEW = LANES // 4  # rows that would leave most of a vector idle
MANY = 64  # rows that pay for rearranging the large matrix, after which their zeros can be skipped
LONG = 1024  # terms of a dot product, beside which adding up its lanes costs little
SMALL = 8192  # values of a matrix that is rearranged sooner than two more kernels begin
MOST_PACKED = 1 << 20  # values of steady weights that are worth a second copy
RUN = 1024  # the most of a row that one thread must have to itself; memory is quick only in long runs
TERMS = 256  # that are added one by one; longer sums are added in parts of this many, or they would drift


@subroutine
def _combine(out: Any, pitch: int, x: Any, w: Any, sizes: Any, terms: int, width: int) -> None:
    """Each row of `out` as a weighted sum of `terms` rows of `w`, read four at a time from end to end."""
    rows, columns, depth, _ = sizes
    for k in range(0, terms - 3, 4):
        w0, w1, w2, w3 = (
            at(w, k * columns),
            at(w, (k + 1) * columns),
            at(w, (k + 2) * columns),
            at(w, (k + 3) * columns),
        )
        for i in range(rows):
            own, row = at(x, i * depth + k), at(out, i * pitch)
            f0, f1, f2, f3 = splat(x, own[0]), splat(x, own[1]), splat(x, own[2]), splat(x, own[3])
            for j in range(0, width, LANES):
                lanes = width - j
                s = fma(f1, load(w1, j, lanes), f0 * load(w0, j, lanes))
                s = fma(f3, load(w3, j, lanes), fma(f2, load(w2, j, lanes), s))
                store(row, j, lanes, s + load(row, j, lanes) if k else s)
    for k in range(terms - terms % 4, terms):
        for i in range(rows):
            for j in range(0, width, LANES):
                s = load(w, k * columns + j, width - j) * x[i * depth + k]
                store(out, i * pitch + j, width - j, s + load(out, i * pitch + j, width - j) if k else s)


@kernel
def _combinations(queue: int, x: Any, w: Any, y: Any, sizes: Any) -> None:
    (rows, columns, depth, each), part = sizes, workspace(queue, x)
    for task in claim(queue):
        out, width = at(y, task * each), min(each, columns - task * each)
        for near in range(0, depth, 4 * TERMS):
            factors, terms = (at(x, near), at(w, near * columns + task * each)), min(4 * TERMS, depth - near)
            _combine(part if near else out, each if near else columns, *factors, sizes, terms, width)
            for i in range(rows if near else 0):
                for j in range(0, width, LANES):
                    lanes, place = width - j, i * columns + j
                    store(out, place, lanes, load(out, place, lanes) + load(part, i * each + j, lanes))


def _word_panels(b: np.ndarray) -> Panels:
    return pack(Matrices(as_words(b, 0)))


def _narrow_matmul(
    a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, epilogue: Epilogue, cache: Cache | None
) -> np.ndarray:
    """`a` is bfloat16 or bytes, and `b` is rounded to match."""
    y, scaling = finishing.result((len(a), b.shape[1]), a.dtype, epilogue), None
    if grid := epilogue.input_grid:
        panels, scaling = integers.prepared(b.T, grid, lambda whole: _word_panels(whole.T), cache)
    else:
        panels = cached(cache, "pairs", lambda: _word_panels(b))
    finish = finishing.finish_for(epilogue, y, y.shape[1], bias, scaling)
    multiply(Matrices(as_words(a, 1)), panels, Matrices(y), finish)
    return y


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
    cache: Cache | None = None,
    is_inference: bool = False,
) -> np.ndarray:
    """In inference `b` seldom changes, so packing it pays sooner."""
    if a.dtype.kind != "f":
        return _narrow_matmul(a, b, bias, epilogue, cache)
    (rows, depth), columns = a.shape, b.shape[1]
    by_columns = b.flags.f_contiguous and depth > 1 and (rows <= FEW or b.size > SMALL)
    is_few = a.size and rows < min(columns, MANY) and (by_columns or (rows <= FEW and b.flags.c_contiguous))
    # Whether `b` is steady must change no bit, and packing changes none of sums that are not cut.
    is_kept = (is_inference and rows > 2) or (cache is not None and depth <= COPIED_DEPTH and not is_few)
    packs = is_kept and b.size <= MOST_PACKED
    if (packs or not is_few) and depth and bias is not None:
        y = finishing.result((rows, columns), a.dtype, epilogue)
        right = cached(cache, "panels", lambda: pack(Matrices(b))) if packs else Matrices(b)
        multiply(Matrices(a), right, Matrices(y), finishing.finish_for(epilogue, y, columns, bias))
        return y
    y = memory.empty((rows, columns), a.dtype)
    if not is_few:
        multiply(Matrices(a), Matrices(b), Matrices(y))
    elif by_columns and rows <= (2 * FEW if depth >= LONG else FEW):
        row_dots(a, b.T, y)
    elif rows <= FEW:
        unit = even(columns, RUN, LANES)
        each = -(-threads.rows_per_task(columns, depth * rows // 4) // unit) * unit
        arrays = (head(contiguous(a)), head(b), head(y))
        threads.run(
            _combinations, -(-columns // each), *arrays, (rows, columns, depth, each), room=rows * each
        )
    else:  # (b' a')', so that it is the small matrix that gets rearranged
        y = y.reshape(columns, rows)
        multiply(Matrices(b.T), pack(Matrices(a.T), meets_zeros=False), Matrices(y), has_zeros=False)
        y = contiguous(y.T)
    return finished(y, epilogue, bias)
