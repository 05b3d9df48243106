"""The solver's update, in one pass over the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel, routine
from minicaffe.backends.cpu.gemm import BLOCK_FLOATS, MOST_DEPTH, ROWS, Matrices, pack, tile
from minicaffe.backends.cpu.simd import LANES, at, load, prefetch, splat, store, table
from minicaffe.backends.cpu.strided import contiguous, head
from minicaffe.backends.cpu.threads import claim
from minicaffe.backends.rules import SGD, Update, step

routine(step, inline="always")


class Product(NamedTuple):
    """A weight gradient `a @ b` that is yet to be computed. The update can then do without storing it."""

    a: np.ndarray
    b: np.ndarray


@kernel
def _update(
    queue: Any, scratch: Any, w: Any, h: Any, v: Any, change: Any, a: Any, b: Any, sizes: Any, settings: Any
) -> None:
    """The gradient is `a` if `depth` is 0, and otherwise the product of `a` and the panels `b`."""
    count, width, depth, band, span = sizes
    rule = settings.rule
    # Vectors, so that nothing is converted or spread in the loop.
    scale, decay, rate = splat(w, settings.gradient_scale), splat(w, settings.decay), splat(w, settings.rate)
    momenta = splat(w, settings.momentum), splat(w, settings.momentum2)
    update = Update(rule, settings.l1, scale, decay, rate, momenta[0], momenta[1], splat(w, settings.delta))
    rows, depths = table(ROWS), table(MOST_DEPTH)
    for k in range(depth):
        depths[k] = k
    height, across = (count + width - 1) // width, (width + span - 1) // span
    for task in claim(queue):
        top, left = task // across * band, task % across * span
        right = min(width, left + span)
        for i in range(top, min(height, top + band), ROWS):
            for r in range(ROWS):
                rows[r] = min(i + r, height - 1) * depth
            for j in range(left, right, LANES):
                ahead = 4 * LANES if j + 4 * LANES < right else ROWS * width + 4 * LANES - (right - left)
                if depth:
                    tile(scratch, a, rows, depths, depth, at(b, j * depth), width - j, rows)
                for r in range(min(ROWS, height - i)):
                    place = (i + r) * width + j
                    lanes = min(width - j, count - place)
                    prefetch(w, place + ahead)
                    prefetch(h, place + ahead)
                    gradient = load(scratch, r * LANES, LANES) if depth else load(a, place, lanes)
                    weight = load(w, place, lanes)
                    second = load(v, place, lanes) if len(v) else weight
                    amount, first, second = step(update, weight, gradient, load(h, place, lanes), second)
                    store(w, place, lanes, weight - amount)
                    store(h, place, lanes, first)
                    if len(v):
                        store(v, place, lanes, second)
                    if rule != SGD:
                        store(change, place, lanes, amount)


def worth_fusing(a: np.ndarray, b: np.ndarray) -> bool:
    return 0 < len(b) <= 256 and len(a) * b.shape[1] >= BLOCK_FLOATS


def apply(
    update: Update, weights: np.ndarray, gradient: np.ndarray | Product, history: Sequence[np.ndarray]
) -> np.ndarray:
    """Change `weights` and `history` in place, and give what was subtracted."""
    change = history[0] if update.rule == SGD else memory.empty(weights.shape, weights.dtype)
    if not weights.size:
        return change
    w = head(weights)
    if isinstance(gradient, Product):
        depth, width = gradient.b.shape
        span = min(width, BLOCK_FLOATS // 2 // depth // LANES * LANES)
        factors = (head(contiguous(gradient.a)), head(pack(Matrices(gradient.b)).view))
    else:
        depth, width, span, factors = 0, LANES, LANES, (head(contiguous(gradient)), w)
    height = -(-weights.size // width)
    band = -(-threads.rows_per_task(height, span) // ROWS) * ROWS
    arrays = (w, head(history[0]), head(history[1]) if len(history) > 1 else w[:0], head(change), *factors)
    settings = Update(update.rule, update.l1, *map(float, update[2:]))
    tasks = -(-height // band) * -(-width // span)
    threads.run(_update, tasks, *arrays, (weights.size, width, depth, band, span), settings)
    return change
