"""Softmax where each position's classes lie side by side, as they do after a product."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.interpreter import exp
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, load, select, splat, store, swapped, total
from minicaffe.backends.cpu.runtime.strided import head
from minicaffe.backends.cpu.runtime.tasks import claim, workspace

SHORT = 8  # classes, below which a row is not worth a vector
LONGEST = 1 << 13  # classes. A row is one thread's work, and each lane adds its terms one by one
BLOCK = 2048  # values that go through all three stages together


@kernel
def _softmax(queue: int, x: Any, out: Any, rows: int, each: int, classes: int) -> None:
    lanes, whole, step = workspace(queue, x), classes - classes % LANES, max(BLOCK // classes, 1)
    for task in claim(queue):
        end = min(rows, (task + 1) * each)
        for first in range(task * each, end, step):
            source, y = at(x, first * classes), at(out, first * classes)
            count = min(step, end - first) * classes
            if classes == 2:  # as every detector has
                for j in range(0, count, LANES):
                    pairs = load(source, j, count - j)
                    powers = exp(pairs - select(pairs > swapped(pairs), pairs, swapped(pairs)))
                    store(y, j, count - j, powers / (powers + swapped(powers)))
                continue
            for row in range(0, count, classes):
                largest = source[row]
                if whole:
                    most = splat(x, largest)
                    for j in range(row, row + whole, LANES):
                        value = load(source, j, LANES)
                        most = select(value > most, value, most)
                    store(lanes, 0, LANES, most)
                    for j in range(LANES):
                        largest = max(largest, lanes[j])
                for j in range(row + whole, row + classes):
                    largest = max(largest, source[j])
                if classes < SHORT:
                    for j in range(row, row + classes):
                        y[j] = source[j] - largest
                else:
                    for j in range(0, classes, LANES):
                        store(y, row + j, classes - j, load(source, row + j, classes - j) - largest)
            for j in range(0, count, LANES):
                store(y, j, count - j, exp(load(y, j, count - j)))
            for row in range(0, count, classes):
                if classes < SHORT:
                    divisor = y[row]
                    for j in range(row + 1, row + classes):
                        divisor += y[j]
                    for j in range(row, row + classes):
                        y[j] /= divisor
                else:
                    sums = splat(x, 0)
                    for j in range(0, classes, LANES):
                        sums += load(y, row + j, classes - j)
                    divisor = total(sums)
                    for j in range(0, classes, LANES):
                        store(y, row + j, classes - j, load(y, row + j, classes - j) / divisor)


def softmax(x: np.ndarray, axis: int) -> np.ndarray | None:
    """None if the kernel cannot take `x` as it lies."""
    rows, classes = x.transpose(*range(axis), *range(axis + 1, x.ndim), axis), x.shape[axis]
    if not (x.size and x.dtype == np.float32 and rows.flags.c_contiguous and classes <= LONGEST):
        return None
    out, count = memory.empty(rows.shape, x.dtype), x.size // classes
    each = threads.rows_to_share(count, 4 * classes)
    threads.run(_softmax, -(-count // each), head(rows), head(out), count, each, classes)
    return out.transpose(*range(axis), x.ndim - 1, *range(axis, x.ndim - 1))
