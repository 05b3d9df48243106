"""Products with one large matrix that is used once, as in InnerProduct. It is read where it lies."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu import memory, pointwise, threads
from minicaffe.backends.cpu.compiler import kernel
from minicaffe.backends.cpu.gemm import Matrices, multiply, pack
from minicaffe.backends.cpu.simd import LANES, at, fma, load, splat, total
from minicaffe.backends.cpu.strided import contiguous, head
from minicaffe.backends.cpu.tasks import claim

FEW = LANES // 4  # rows that would leave most of a vector idle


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


def matmul(a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, slope: float | None) -> np.ndarray:
    (rows, depth), columns = a.shape, b.shape[1]
    y = memory.empty((rows, columns), a.dtype)
    if not (b.flags.f_contiguous and rows < columns and a.size):
        multiply(Matrices(a), Matrices(b), Matrices(y), bias, slope)
        return y
    if rows <= FEW:
        each = -(-threads.rows_per_task(columns, depth * rows // 4) // 4) * 4
        arrays = (head(contiguous(a)), head(b), head(y))
        threads.run(_dots, -(-columns // each), *arrays, (rows, columns, depth, each))
    else:  # (b' a')', so that it is the small matrix that gets rearranged
        y = y.reshape(columns, rows)
        multiply(Matrices(b.T), pack(Matrices(a.T)), Matrices(y), has_zeros=False)
        y = contiguous(y.T)
    if bias is None:
        return y if slope is None else pointwise.combine(y, None, False, 1, slope)
    return pointwise.blend(y, None, np.ones_like(bias), bias, bias, None, slope)
