"""Single passes over memory: arithmetic with a coefficient for each channel, sums by channel, dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.finishing import Finisher, constant, finish_for
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, fma, load, prefetch, select, splat, store
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, contiguous, head, pitch_of
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import NOTHING, Epilogue, float_type
from minicaffe.backends.ops import Gate

FEW = 1 << 14  # values, for which it does not pay to repeat the coefficients
TOGETHER = 4  # rows that share each load of a coefficient
BAND = 8  # rows summed in registers


@intrinsic
def _blend_rows(_: Any, arrays: Any, rows: Any, terms: Any, leak: Any, finish: Any) -> Any:
    """out = finish(a p' + b q + c), where p' is p, times `leak` wherever (gate_scale q + gate_shift) <= 0.

    arrays: (p, q, out)
    rows:   (the first of TOGETHER rows, 1 or else 0 to repeat it, their width, and the three arrays' pitches)
    terms:  (a, b, c, gate_scale, gate_shift, whether to use any, whether to use b and the gate's)
    """

    def emit(e: Emitter) -> None:
        b, (p, q, out), (first, step, width, *pitches) = e.builder, e.parts(0), e.parts(1)
        *coefficients, is_affine, has_q = e.parts(2)
        numbers = [b.add(first, b.mul(step, INT64(i))) for i in range(TOGETHER)]
        leaks = e.splat(e.cast(3, terms[0].dtype))
        one, zero = (ir.Constant(leaks.type, [n] * LANES) for n in (1.0, 0.0))

        def vectors(j: Any, count: Any) -> None:
            p_at, q_at, out_at = ([b.add(b.mul(n, pitch), j) for n in numbers] for pitch in pitches)

            def loaded(array: Any, places: list[Any]) -> list[Any]:
                return [e.widened(e.load_some(b.gep(array, [place]), count)) for place in places]

            slots = [cgutils.alloca_once_value(b, value) for value in loaded(p, p_at)]
            with b.if_then(is_affine):
                [[a], [c]] = (loaded(coefficients[i], [j]) for i in (0, 2))
                with b.if_else(has_q) as (both, alone):
                    with both:
                        [[factor], [scale], [shift]] = (loaded(coefficients[i], [j]) for i in (1, 3, 4))
                        for slot, other in zip(slots, loaded(q, q_at)):
                            is_open = b.fcmp_ordered(">", e.math("fmuladd", scale, other, shift), zero)
                            gated = b.fmul(b.load(slot), b.select(is_open, one, leaks))
                            b.store(e.math("fmuladd", a, gated, e.math("fmuladd", factor, other, c)), slot)
                    with alone:
                        for slot in slots:
                            b.store(e.math("fmuladd", a, b.load(slot), c), slot)
            Finisher(e, 4).store(out, out_at, [b.load(slot) for slot in slots], j, count)

        e.for_vectors(width, LANES, vectors)

    return emitted(types.void, (arrays, rows, terms, leak, finish), emit)


@kernel
def _blend(queue: int, arrays: Any, terms: Any, sizes: Any, leak: float, finish: Any) -> None:
    count, each, width, p_pitch, q_pitch, out_pitch = sizes
    whole = count // width  # a short row may follow
    for task in claim(queue):
        row, end = task * each, min((count + width - 1) // width, (task + 1) * each)
        while row < end:
            step = np.int64(row + TOGETHER <= min(end, whole))
            rows = row, step, min(width, count - row * width), p_pitch, q_pitch, out_pitch
            _blend_rows(arrays, rows, terms, leak, finish)
            row += 1 + (TOGETHER - 1) * step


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


def _rows(x: np.ndarray) -> np.ndarray:
    return contiguous(channels_last(x) if x.ndim > 2 else x)


def _like(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return channels_first(rows) if x.ndim > 2 else rows


def _folds(x: np.ndarray, channels: int) -> int:
    """How many pixels to treat as one, so that a few channels fill whole vectors."""
    return LANES // math.gcd(LANES, channels) if channels < 4 * LANES and x.size > FEW else 1


def _repeated(terms: tuple[np.ndarray, ...], folds: int) -> tuple[np.ndarray, ...]:
    made = {id(term): term for term in terms}
    for key, term in made.items():
        made[key] = contiguous(term if folds == 1 else np.broadcast_to(term, (folds, len(term)))).ravel()
    return tuple(made[id(term)] for term in terms)


def _pitched(x: np.ndarray) -> tuple[np.ndarray, int]:
    """Channels-last, and the step from one pixel to the next. Only what has no such step is copied."""
    rows = channels_last(x) if x.ndim > 2 else x
    return (rows, pitch) if (pitch := pitch_of(rows)) else (contiguous(rows), rows.shape[-1])


def blend(
    p: np.ndarray,
    q: np.ndarray | None,
    terms: tuple[np.ndarray | float, ...],
    leak: float = 1,
    epilogue: Epilogue = NOTHING,
    bias: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """What `_blend_rows` gives, for no terms, or a and c, or all five.

    Each is a number, or one for each channel. An `out` must be in C order, as the others must then be.
    """
    dtype, addend, grid = float_type(p.dtype), epilogue.addend, epilogue.input_grid
    vectors = [x for x in (*terms, bias, epilogue.slope) if isinstance(x, np.ndarray)]
    given = [x for x in (p, q, addend) if x is not None]
    is_flat = not (vectors or epilogue.into) and (p.ndim < 2 or all(x.flags.c_contiguous for x in given))
    if is_flat:
        rows, channels = [contiguous(x) for x in given], 1
        pitches = [1] * 3
    else:
        (first, p_pitch), (second, q_pitch) = _pitched(p), _pitched(p if q is None else q)
        rows, channels = (
            [first, *[second] * (q is not None), *([] if addend is None else [_rows(addend)])],
            p.shape[1],
        )
        pitches = [p_pitch, q_pitch, epilogue.into[0].shape[1] if epilogue.into else channels]
    out = finishing.result(rows[0].shape, dtype, epilogue) if out is None else out
    if p.size:
        width = channels
        if pitches == [channels] * 3:
            width = channels * _folds(p, channels) if vectors else LANES
            pitches = [width] * 3

        def spread(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return None if x is None else constant(x, width, dtype)
            return _repeated((x,), width // channels)[0]

        spreads = list(map(spread, terms)) or [constant(0, 0, dtype)] * 2
        five = spreads if len(spreads) == 5 else [spreads[0], *[spreads[1]] * 4]
        scaling = grid and (constant(-grid.zero_point, width, np.dtype(np.int32)), spread(grid.scale))
        if isinstance(epilogue.slope, np.ndarray):
            epilogue = epilogue._replace(slope=spread(epilogue.slope))
        finish = finish_for(epilogue, out, width, spread(bias), scaling, None if addend is None else rows[-1])
        count = -(-p.size // width)
        each = -(-threads.rows_to_share(count, width) // TOGETHER) * TOGETHER
        arrays = head(rows[0]), head(rows[q is not None]), head(out)
        settings = (*five, bool(terms), q is not None), (p.size, each, width, *pitches), float(leak), finish
        threads.run(_blend, -(-count // each), arrays, *settings)
    return out if is_flat else _like(p, out)


def finished(x: np.ndarray, epilogue: Epilogue, bias: np.ndarray | None = None) -> np.ndarray:
    """The epilogue as a pass of its own."""
    return x if epilogue is NOTHING and bias is None else blend(x, None, (), 1, epilogue, bias)


def sums(
    p: np.ndarray, q: np.ndarray, p_centre: np.ndarray, q_centre: np.ndarray, gate: Gate | None
) -> np.ndarray:
    """The two rows of sums of `_sums`, over all pixels."""
    width, dtype = p.shape[1], float_type(p.dtype)
    if not p.size:
        return np.zeros((2, width), dtype)
    p, q = (_rows(p),) * 2 if p is q else (_rows(p), _rows(q))
    terms = (p_centre, q_centre, *(gate[:2] if gate else (p_centre, p_centre)))
    folds = _folds(p, width) if p.size // width % _folds(p, width) == 0 else 1
    rows, width = p.size // (width * folds), width * folds
    each = max(min(threads.rows_per_task(rows, width), BAND * terms_per_part(rows // BAND)), 4 * BAND)
    parts = memory.empty((-(-rows // each), 2, width), dtype)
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
        each = threads.rows_to_share(x.size, 1)
        settings = (x.size, each, key, int(ratio * 2**32), np.full(1, scale, x.dtype))
        threads.run(_dropout, -(-x.size // each), head(rows), head(out), *settings)
    return _like(x, out)
