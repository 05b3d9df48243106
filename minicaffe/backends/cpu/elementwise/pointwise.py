"""Single passes over memory: sums by channel, sums of partial results, and dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.blend import folds_for, repeated, rows_of, shaped_like
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, fma, load, prefetch, select, splat, store
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import float_type
from minicaffe.backends.ops import Gate

BAND = 8  # rows summed in registers


@kernel
def _sums(queue: int, p: Any, q: Any, sums: Any, terms: Any, sizes: Any, leak: float) -> None:
    """For each task and column, the sums of d and of d (q - q_centre), where d = p' - p_centre."""
    count, each, width = sizes
    p_centre, q_centre, gate_scale, gate_shift = terms
    for task in claim(queue):
        start, end = task * each * width, min(count, (task + 1) * each * width)
        first, second = at(sums, 2 * task * width), at(sums, (2 * task + 1) * width)
        for band in range(start, end, BAND * width):
            ahead = band + BAND * width
            for j in range(0, width, LANES):
                lanes = width - j
                plain = weighted = splat(p, 0)
                p_mid, q_mid = load(p_centre, j, lanes), load(q_centre, j, lanes)
                scale, shift = load(gate_scale, j, lanes), load(gate_shift, j, lanes)
                for place in range(band + j, min(end, band + BAND * width), width):
                    prefetch(p, ahead, LANES)  # in the order of memory, which is the quick one
                    prefetch(q, ahead, LANES)
                    ahead += LANES
                    value, other = load(p, place, lanes), load(q, place, lanes)
                    if leak != 1:
                        value = select(fma(scale, other, shift) > 0, value, value * leak)
                    plain += value - p_mid
                    weighted = fma(value - p_mid, other - q_mid, weighted)
                if band > start:
                    plain += load(first, j, lanes)
                    weighted += load(second, j, lanes)
                store(first, j, lanes, plain)
                store(second, j, lanes, weighted)


@kernel
def _add_rows(queue: int, parts: Any, out: Any, rows: int, width: int, each: int) -> None:
    for task in claim(queue):
        for j in range(task * each, min(width, (task + 1) * each), LANES):
            total = load(parts, j, width - j)
            for i in range(1, rows):
                total += load(parts, i * width + j, width - j)
            store(out, j, width - j, total)


def terms_per_part(terms: int) -> int:
    """The most terms of a long sum to add one by one. Rounding grows with that, and with the parts' count."""
    return max(1024, math.isqrt(terms))


def add_up(parts: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """The sum along axis 0, for contiguous arrays."""
    out = memory.empty(parts.shape[1:], parts.dtype) if out is None else out
    each = threads.rows_to_share(-(-out.size // LANES), len(parts) * LANES) * LANES
    threads.run(_add_rows, -(-out.size // each), head(parts), head(out), len(parts), out.size, each)
    return out


def sums(
    p: np.ndarray, q: np.ndarray, p_centre: np.ndarray, q_centre: np.ndarray, gate: Gate | None
) -> np.ndarray:
    """The two rows of sums of `_sums`, over all pixels."""
    width, dtype = p.shape[1], float_type(p.dtype)
    if not p.size:
        return np.zeros((2, width), dtype)
    p, q = (rows_of(p),) * 2 if p is q else (rows_of(p), rows_of(q))
    terms = (p_centre, q_centre, *(gate[:2] if gate else (p_centre, p_centre)))
    folds = folds_for(p, width, LANES)
    folds = 1 if p.size // width % folds else folds
    rows, width = p.size // (width * folds), width * folds
    each = max(min(threads.rows_per_task(rows, width), BAND * terms_per_part(rows // BAND)), 4 * BAND)
    parts = memory.empty((-(-rows // each), 2, width), dtype)
    leak = float(gate.slope) if gate else 1.0
    threads.run(
        _sums,
        len(parts),
        head(p),
        head(q),
        head(parts),
        tuple(repeated(terms, folds)),
        (p.size, each, width),
        leak,
    )
    total = parts[0] if len(parts) == 1 else add_up(parts)
    return total if folds == 1 else add_up(contiguous(total.reshape(2, folds, -1).swapaxes(0, 1)))


@kernel
def _dropout(queue: int, x: Any, out: Any, count: int, each: int, keys: Any, least: int, scale: Any) -> None:
    for task in claim(queue):
        source, target, factor, key = at(x, task * each), at(out, task * each), scale[0], keys[0]
        for i in range(min(each, count - task * each)):
            # Two keyed rounds of a 32-bit mixer, so that no stream is a shifted copy of another.
            bits = np.uint32(task * each + i + key)
            bits = np.uint32(np.uint32(bits ^ bits >> 16) * np.uint32(0x21F0AAAD))
            bits = np.uint32(np.uint32(bits ^ bits >> 15) * np.uint32(0x735A2D97))
            bits = np.uint32(bits ^ bits >> 15 ^ np.uint32(key >> 31))
            bits = np.uint32(np.uint32(bits ^ bits >> 16) * np.uint32(0x7FEB352D))
            bits = np.uint32(np.uint32(bits ^ bits >> 15) * np.uint32(0x846CA68B))
            target[i] = source[i] * (factor if bits >= np.uint32(least) else factor - factor)


def dropout(x: np.ndarray, key: np.ndarray, ratio: float, scale: float) -> np.ndarray:
    rows = rows_of(x)  # always channels-last, so that the mask does not depend on how `x` is stored
    out = memory.empty(rows.shape, x.dtype)
    if x.size:
        each = threads.rows_to_share(x.size, 1)
        settings = (x.size, each, key, int(ratio * 2**32), np.full(1, scale, x.dtype))
        threads.run(_dropout, -(-x.size // each), head(rows), head(out), *settings)
    return shaped_like(x, out)
