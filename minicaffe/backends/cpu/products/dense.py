"""Products with one large matrix that is used once, as in InnerProduct. It is read where it lies."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise import pointwise
from minicaffe.backends.cpu.products.gemm import Matrices, even, multiply, pack
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.simd import LANES, at, fma, load, splat, store, total
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim

FEW = LANES // 4  # rows that would leave most of a vector idle
MANY = 64  # rows that pay for rearranging the large matrix, after which their zeros can be skipped
SMALL = 8192  # values of a matrix that is rearranged sooner than two more kernels begin
RUN = 1024  # the most of a row that one thread must have to itself; memory is quick only in long runs


@kernel
def _dots(queue: int, x: Any, w: Any, y: Any, sizes: Any) -> None:
    rows, columns, depth, each = sizes
    for task in claim(queue):
        end = min(columns, (task + 1) * each)
        for j in range(task * each, end, 4):
            j1, j2, j3 = min(j + 1, end - 1), min(j + 2, end - 1), min(j + 3, end - 1)
            for i in range(rows):
                s0 = s1 = s2 = s3 = splat(x, 0)
                for k in range(0, depth, LANES):
                    value = load(x, i * depth + k, depth - k)
                    s0 = fma(value, load(w, j * depth + k, depth - k), s0)
                    s1 = fma(value, load(w, j1 * depth + k, depth - k), s1)
                    s2 = fma(value, load(w, j2 * depth + k, depth - k), s2)
                    s3 = fma(value, load(w, j3 * depth + k, depth - k), s3)
                out = at(y, i * columns)
                out[j], out[j1], out[j2], out[j3] = total(s0), total(s1), total(s2), total(s3)


@kernel
def _combinations(queue: int, x: Any, w: Any, y: Any, sizes: Any) -> None:
    """Each row of `y` as a weighted sum of the rows of `w`, which are read four at a time from end to end."""
    rows, columns, depth, each = sizes
    for task in claim(queue):
        end = min(columns, (task + 1) * each)
        for k in range(0, depth, 4):
            k1, k2, k3 = min(k + 1, depth - 1), min(k + 2, depth - 1), min(k + 3, depth - 1)
            for i in range(rows):
                own, out, zero = at(x, i * depth), at(y, i * columns), splat(x, 0)
                f0, f1 = splat(x, own[k]), splat(x, own[k1]) if k1 > k else zero
                f2, f3 = splat(x, own[k2]) if k2 > k1 else zero, splat(x, own[k3]) if k3 > k2 else zero
                for j in range(task * each, end, LANES):
                    lanes = end - j
                    s = fma(f1, load(w, k1 * columns + j, lanes), f0 * load(w, k * columns + j, lanes))
                    s = fma(
                        f3, load(w, k3 * columns + j, lanes), fma(f2, load(w, k2 * columns + j, lanes), s)
                    )
                    store(out, j, lanes, s + load(out, j, lanes) if k else s)


def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, slope: float | None) -> np.ndarray:
    (rows, depth), columns = a.shape, b.shape[1]
    y = memory.empty((rows, columns), a.dtype)
    by_columns = b.flags.f_contiguous and depth > 1 and (rows <= FEW or b.size > SMALL)
    if not (a.size and rows < min(columns, MANY) and (by_columns or (rows <= FEW and b.flags.c_contiguous))):
        multiply(Matrices(a), Matrices(b), Matrices(y), bias, slope)
        return y
    if rows <= FEW:
        unit = 4 if by_columns else even(columns, RUN, LANES)
        each = -(-threads.rows_per_task(columns, depth * rows // 4) // unit) * unit
        arrays = (head(contiguous(a)), head(b), head(y))
        threads.run(
            _dots if by_columns else _combinations, -(-columns // each), *arrays, (rows, columns, depth, each)
        )
    else:  # (b' a')', so that it is the small matrix that gets rearranged
        y = y.reshape(columns, rows)
        multiply(Matrices(b.T), pack(Matrices(a.T)), Matrices(y), has_zeros=False)
        y = contiguous(y.T)
    if bias is None:
        return y if slope is None else pointwise.combine(y, None, False, 1, slope)
    return pointwise.blend(y, None, np.ones_like(bias), bias, bias, None, slope)
