"""The solver's update, in one pass over the weights."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.products import sparse
from minicaffe.backends.cpu.products.gemm import Matrices, even, pack
from minicaffe.backends.cpu.products.gemm_kernel import BLOCK_FLOATS
from minicaffe.backends.cpu.products.tile import ROWS, UNROLL, WIDEST, tiles
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, load, splat, store, table
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.ops import Shape
from minicaffe.backends.rules import HISTORY_LENGTH, SGD, Update, scheduled, step

inlined(step)
inlined(scheduled)

DEEPEST = 256  # of a product that is fused
GROUP = 4 * ROWS  # rows at a time
GROUP_TABLE, MASKS = GROUP + 2, GROUP * DEEPEST // sparse.CHUNK
SPAN = 12288  # columns at a time; memory is quick only in long runs


class Product(NamedTuple):
    """A weight gradient `a @ b` that is yet to be computed. The update can then do without storing it."""

    a: np.ndarray
    b: np.ndarray
    shape: Shape  # of the weights, which may be filters


@functools.cache
def _updater(rule: int, l1: bool) -> Any:
    """The kernel for one rule. Its gradient is `a` if `depth` is 0, or else `a` times the panels `b`."""
    two_histories = HISTORY_LENGTH[rule] == 2

    def update(queue: int, arrays: Any, sizes: Any, constants: Any, rates: Any) -> None:
        w, h, v, change, a, b, survey, scale = arrays
        scratch = workspace(queue, w)
        count, width, depth, band, span = sizes
        decay, rate = scheduled(rule, constants[0], constants[1], rates)
        # Vectors, so that nothing is converted or spread in the loop.
        momentum, momentum2, delta = splat(w, constants[2]), splat(w, constants[3]), splat(w, constants[4])
        settings = Update(
            rule, l1, splat(w, scale[0]), splat(w, decay), splat(w, rate), momentum, momentum2, delta
        )
        may_skip = len(survey) > 0 and sparse.is_finite(at(survey, 0), len(survey))
        rows, sum_rows, depths = table(GROUP_TABLE), table(GROUP_TABLE), table(DEEPEST)
        stride = ROWS * LANES // max(depth // UNROLL, 1)  # of what a tile fetches
        masks, partial = table(MASKS), at(scratch, GROUP * (span + 16))
        for k in range(depth):
            depths[k] = k
        height, chunks = (count + width - 1) // width, (depth + sparse.CHUNK - 1) // sparse.CHUNK
        bands = (height + band - 1) // band
        for task in claim(queue):
            top, left = task % bands * band, task // bands * span
            wide = min(width - left, span)
            for i in range(top, min(height, top + band), GROUP):
                many = min(GROUP, height - i)
                for r in range(GROUP_TABLE):
                    rows[r], sum_rows[r] = min(i + r, height - 1) * depth, r * (span + 16)
                # The weights and the history are on their way while the gradient is summed.
                ahead, end, done = i * width + left, i * width + left + wide, 0
                if may_skip and sparse.pays(at(a, 0), rows, many, depths, depth):
                    sparse.mark(masks, at(a, 0), rows, many, depth)
                    done = wide - wide % sparse.WIDTH
                for j in range(0, done, sparse.WIDTH):
                    sparse.strip(
                        (at(scratch, j), sum_rows, many, False, partial),
                        (at(a, 0), rows, masks, depth),
                        (at(b, (left + j) * depth), depth * LANES),
                        (),
                        (),
                        (at(w, ahead), sparse.WIDTH // chunks, at(h, ahead), sparse.WIDTH // chunks),
                    )
                    ahead += GROUP * sparse.WIDTH
                    if ahead >= end:
                        ahead, end = end - wide + width, end + width
                for j in range(done, wide if depth else 0, WIDEST):
                    tiles(
                        (at(scratch, j), sum_rows, many, min(WIDEST, wide - j), False),
                        (at(a, 0), rows, depths, depth),
                        (at(b, (left + j) * depth), LANES, depth * LANES),
                        (),
                        (),
                        (at(w, ahead), stride, GROUP * LANES, at(h, ahead), stride, GROUP * LANES),
                    )
                    ahead += GROUP * WIDEST
                    if ahead >= end:
                        ahead, end = end - wide + width, end + width
                for r in range(many):
                    start = (i + r) * width + left
                    gradient = at(scratch, sum_rows[r]) if depth else at(a, start)
                    length = min(wide, count - start)
                    for j in range(0, length, LANES):
                        place, lanes = start + j, length - j
                        weight, first = load(w, place, lanes), load(h, place, lanes)
                        second = load(v, place, lanes) if two_histories else weight
                        amount, first, second = step(
                            settings, weight, load(gradient, j, lanes), first, second
                        )
                        store(w, place, lanes, weight - amount)
                        store(h, place, lanes, first)
                        if two_histories:
                            store(v, place, lanes, second)
                        if rule != SGD:
                            store(change, place, lanes, amount)

    update.__qualname__ = f"update_{rule}_{l1:d}"  # Numba names symbols and cache files by it
    return kernel(update)


def worth_fusing(a: np.ndarray, b: np.ndarray) -> bool:
    return 0 < len(b) <= DEEPEST and len(a) * b.shape[1] >= BLOCK_FLOATS


def apply(
    update: Update,
    rates: np.ndarray,
    scale: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray | Product,
    history: Sequence[np.ndarray],
) -> np.ndarray:
    """Change `weights` and `history` in place, and give what was subtracted."""
    change = history[0] if update.rule == SGD else memory.empty(weights.shape, weights.dtype)
    if not weights.size:
        return change
    w = head(weights)
    if isinstance(gradient, Product):
        depth, width = gradient.b.shape
        span = even(width, SPAN, sparse.WIDTH)
        panels = pack(Matrices(gradient.b))
        factors = (
            head(contiguous(gradient.a)),
            head(panels.view),
            w[:0] if panels.survey is None else panels.survey,
        )
    else:
        # A task has at least GROUP rows, so for many threads small weights get short ones.
        vectors = (
            threads.rows_to_share(-(-weights.size // LANES), LANES) if thread_count() > 2 else 64 * GROUP
        )
        width = span = min(-(-vectors // GROUP), 64) * LANES
        depth, factors = 0, (head(contiguous(gradient)), w, w[:0])
    height = -(-weights.size // width)
    band = -(-threads.rows_to_share(height, span) // GROUP) * GROUP
    arrays = (w, head(history[0]), head(history[1]) if len(history) > 1 else w[:0], head(change), *factors)
    sizes, constants = (weights.size, width, depth, band, span), tuple(map(float, update[3:]))
    tasks = -(-height // band) * -(-width // span)
    threads.run(_updater(update.rule, update.l1), tasks, (*arrays, head(scale)), sizes, constants, rates)
    return change
