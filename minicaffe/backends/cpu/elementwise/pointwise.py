"""Single passes over memory: arithmetic with a coefficient for each channel, sums by channel, dropout."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.simd import LANES, at, fma, load, prefetch, rectify, select, splat, store
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.ops import Gate, Slope

RUN = 1024  # the row length, where channels do not matter
BAND = 8  # rows summed in registers


@kernel
def _blend(queue: int, p: Any, q: Any, out: Any, terms: Any, sizes: Any, leak: float) -> None:
    """out = relu(a p' + b q + c), where p' is p, times `leak` wherever (gate_scale q + gate_shift) <= 0."""
    count, each, width = sizes
    a, b, c, gate_scale, gate_shift, slopes = terms
    for task in claim(queue):
        for row in range(task * each * width, min(count, (task + 1) * each * width), width):
            for j in range(0, min(width, count - row), LANES):
                lanes = min(width, count - row) - j
                value, result = load(p, row + j, lanes), load(c, j, lanes)
                if len(q):
                    other = load(q, row + j, lanes)
                    result = fma(load(b, j, lanes), other, result)
                    if leak != 1:
                        gate = fma(load(gate_scale, j, lanes), other, load(gate_shift, j, lanes))
                        value = select(gate > 0, value, value * leak)
                result = fma(load(a, j, lanes), value, result)
                store(out, row + j, lanes, rectify(result, load(slopes, j, lanes)) if len(slopes) else result)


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
    each = threads.rows_per_task(-(-out.size // LANES), len(parts) * LANES) * LANES
    threads.run(_add_rows, -(-out.size // each), head(parts), head(out), len(parts), out.size, each)
    return out


@functools.lru_cache(maxsize=1024)
def constant(value: float, count: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.full(count, value, dtype)


def slopes_for(slope: Slope, channels: int, dtype: np.dtype[Any]) -> np.ndarray:
    """As kernels take it: one for each channel, or none for no ReLU."""
    if isinstance(slope, np.ndarray):
        return contiguous(slope)
    return constant(0, 0, dtype) if slope is None else constant(slope, channels, dtype)


def _rows(x: np.ndarray) -> np.ndarray:
    return contiguous(channels_last(x) if x.ndim > 2 else x)


def _like(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return channels_first(rows) if x.ndim > 2 else rows


def _folds(x: np.ndarray, channels: int) -> int:
    """How many pixels to treat as one, so that a few channels fill whole vectors."""
    return LANES // math.gcd(LANES, channels) if channels < 4 * LANES and x.size > 16 * RUN else 1


def _repeated(terms: tuple[np.ndarray, ...], folds: int) -> tuple[np.ndarray, ...]:
    made = {id(term): term for term in terms}
    for key, term in made.items():
        made[key] = contiguous(term if folds == 1 else np.broadcast_to(term, (folds, len(term)))).ravel()
    return tuple(made[id(term)] for term in terms)


def _run_blend(
    p: np.ndarray,
    q: np.ndarray | None,
    terms: tuple[np.ndarray, ...],
    leak: float,
    out: np.ndarray | None = None,
) -> np.ndarray:
    out, width = memory.empty(p.shape, p.dtype) if out is None else out, len(terms[0])
    if p.size:
        rows = -(-p.size // width)
        each = threads.rows_per_task(rows, width)
        arrays = (head(p), terms[0][:0] if q is None else head(q), head(out))
        threads.run(_blend, -(-rows // each), *arrays, terms, (p.size, each, width), float(leak))
    return out


def combine(
    p: np.ndarray,
    q: np.ndarray | None,
    add: bool,
    leak: float,
    slope: Slope,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """relu(p' + q) or relu(p'), where p' is p, times `leak` wherever q <= 0. `out` needs C order."""
    by_channel = isinstance(slope, np.ndarray)
    width = len(slope) if by_channel else RUN
    zero, one = constant(0, width, p.dtype), constant(1, width, p.dtype)
    terms = (one, one if add else zero, zero, one, zero, slopes_for(slope, width, p.dtype))
    if by_channel:
        return _like(
            p,
            _run_blend(_rows(p), q if q is None else _rows(q), _repeated(terms, _folds(p, width)), leak, out),
        )
    if p.flags.c_contiguous and (q is None or q.flags.c_contiguous):
        return _run_blend(p, q, terms, leak, out)
    return _like(p, _run_blend(_rows(p), None if q is None else _rows(q), terms, leak))


def blend(
    p: np.ndarray,
    q: np.ndarray | None,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    gate: Gate | None,
    slope: Slope,
) -> np.ndarray:
    terms = (a, b, c, *(gate[:2] if gate else (a, a)), slopes_for(slope, len(a), p.dtype))
    terms, leak = _repeated(terms, _folds(p, len(a))), gate.slope if gate else 1
    return _like(p, _run_blend(_rows(p), None if q is None else _rows(q), terms, leak))


def sums(
    p: np.ndarray, q: np.ndarray, p_centre: np.ndarray, q_centre: np.ndarray, gate: Gate | None
) -> np.ndarray:
    """The two rows of sums of `_sums`, over all pixels."""
    width = p.shape[1]
    if not p.size:
        return np.zeros((2, width), p.dtype)
    p, q = (_rows(p),) * 2 if p is q else (_rows(p), _rows(q))
    terms = (p_centre, q_centre, *(gate[:2] if gate else (p_centre, p_centre)))
    folds = _folds(p, width) if p.size // width % _folds(p, width) == 0 else 1
    rows, width = p.size // (width * folds), width * folds
    each = max(min(threads.rows_per_task(rows, width), BAND * terms_per_part(rows // BAND)), 4 * BAND)
    parts = memory.empty((-(-rows // each), 2, width), p.dtype)
    leak = float(gate.slope) if gate else 1.0
    threads.run(
        _sums, len(parts), head(p), head(q), head(parts), _repeated(terms, folds), (p.size, each, width), leak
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
    rows = _rows(x)  # always channels-last, so that the mask does not depend on how `x` is stored
    out = memory.empty(rows.shape, x.dtype)
    if x.size:
        each = threads.rows_per_task(x.size, 1)
        settings = (x.size, each, key, int(ratio * 2**32), np.full(1, scale, x.dtype))
        threads.run(_dropout, -(-x.size // each), head(rows), head(out), *settings)
    return _like(x, out)
