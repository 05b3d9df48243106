"""Products that skip the zeros of the left matrix, of which a ReLU leaves half or more and dropout adds.

The terms that remain are added in the order that `tiles` uses, so the two give the same bits. Zero times
infinity or NaN is NaN, so nothing may be skipped unless the right matrix is finite.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.products.tile import Ending
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, subroutine, types
from minicaffe.backends.cpu.runtime.emitter import INT64, LANES, LARGE_CACHE, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, fma, load, splat, total
from minicaffe.backends.cpu.runtime.strided import head
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import float_type

# Terms that one mask covers. That many rows of a strip stay in the first-level cache.
CHUNK = 64 if LARGE_CACHE else 1024 // LANES
WIDTH = 4 * LANES  # of a strip
DENSEST = 0.65 if CHUNK == 64 else 0.55  # the share of terms at which skipping still gains
FEWEST_ROWS = 12  # that share each fetch of a strip
SAMPLE = 64


@intrinsic
def _nonzero(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """A bit for each lane that `load` would not find zero."""

    def emit(e: Emitter) -> Any:
        b, values = e.builder, e.load_some(e.pointer(0, e.integer(1)), e.integer(2))
        found = b.fcmp_unordered("!=", values, ir.Constant(values.type, None))
        return b.zext(b.bitcast(found, ir.IntType(LANES)), INT64)

    return emitted(types.int64, (memory, index, count), emit)


@subroutine
def is_finite(values: Any, count: int) -> bool:
    """Zero times anything else is NaN."""
    z0 = z1 = z2 = z3 = splat(values, 0)
    for i in range(0, count - WIDTH + 1, WIDTH):
        z0, z1 = fma(load(values, i, LANES), 0, z0), fma(load(values, i + LANES, LANES), 0, z1)
        z2, z3 = (
            fma(load(values, i + 2 * LANES, LANES), 0, z2),
            fma(load(values, i + 3 * LANES, LANES), 0, z3),
        )
    for i in range(count - count % WIDTH, count, LANES):
        z0 = fma(load(values, i, count - i), 0, z0)
    return bool(total(z0 + z1 + z2 + z3) == 0)


@kernel
def _survey(queue: int, values: Any, found: Any, count: int, each: int) -> None:
    for task in claim(queue):
        found[task] = 0 if is_finite(at(values, task * each), min(each, count - task * each)) else np.nan


def survey(values: np.ndarray) -> np.ndarray:
    """A few numbers that are all finite if the contiguous `values` are."""
    each = 4 * threads.rows_per_task(values.size // 4, 1)
    found = memory.empty((-(-values.size // each),), float_type(values.dtype))
    if values.size:
        threads.run(_survey, len(found), head(values), found, values.size, each)
    return found


@subroutine
def pays(a: Any, rows: Any, height: int, depths: Any, depth: int) -> bool:
    """Whether a sample of a block has enough zeros. A wrong guess costs only time."""
    terms = 0
    for i in range(SAMPLE):
        terms += a[rows[i * height // SAMPLE] + depths[i * 37 % SAMPLE * depth // SAMPLE]] != 0
    return terms <= DENSEST * SAMPLE


@subroutine
def mark(masks: Any, a: Any, rows: Any, height: int, depth: int) -> None:
    """Write a mask for each chunk of each row, in which the terms that are not zero have a bit."""
    for i in range(height):
        for near in range(0, depth, CHUNK):
            bits = 0
            for k in range(near, min(depth, near + CHUNK), LANES):
                bits |= _nonzero(a, rows[i] + k, depth - k) << (k - near)
            masks[near // CHUNK * height + i] = bits


@intrinsic
def strip(_: Any, partial: Any, left: Any, right: Any, result: Any, finish: Any, coming: Any) -> Any:
    """What `tiles` does, for WIDTH columns and any number of rows. Two more entries of each table are read.

    partial: (p, p_rows, height, whether to add what p holds, room for that many rows of sums)
    left:    (a, a_rows, what `mark` wrote, depth)
    right:   (the first of four panels, the step to the next)
    result, finish: as for `tiles`
    coming:  (pointer, count, ...); for each chunk of each row it fetches `count` more values from each
    """

    def emit(e: Emitter) -> None:
        b = e.builder
        (p, p_rows, height, adds, room), (a, a_rows, masks, depth), (panels, step), runs = map(
            e.parts, (0, 1, 2, 5)
        )
        ending = Ending(e, (p, p_rows, adds), ir.VectorType(a.type.pointee, WIDTH), INT64(0), None)
        sums = [cgutils.alloca_once(b, ir.VectorType(a.type.pointee, LANES)) for _ in range(4)]
        bits = cgutils.alloca_once(b, INT64)
        origin = b.bitcast(cgutils.alloca_once_value(b, ending.first), a.type)

        def row(start: Any, offsets: Any, i: Any, ahead: int = 0) -> Any:
            return b.gep(start, [b.load(b.gep(offsets, [b.add(i, INT64(ahead))]))])

        def vectors(start: Any) -> list[Any]:
            return [b.gep(start, [INT64(j)]) for j in range(0, WIDTH, LANES)]

        def fetch(start: Any, count: int) -> None:
            for line in range(0, count, 16):
                e.prefetch(b.gep(start, [INT64(line)]))

        def add_terms(factors: Any, chunk: list[Any]) -> None:
            loop, done = b.append_basic_block(), b.append_basic_block()
            b.cbranch(cgutils.is_not_null(b, b.load(bits)), loop, done)
            b.position_at_end(loop)
            k = b.cttz(b.load(bits), cgutils.true_bit)
            b.store(b.and_(b.load(bits), b.sub(b.load(bits), INT64(1))), bits)
            factor = e.splat(b.load(b.gep(factors, [k])))
            for panel, slot in zip(chunk, sums):
                values = e.load(b.gep(panel, [b.mul(k, INT64(LANES))]))
                b.store(e.math("fmuladd", factor, values, b.load(slot)), slot)
            b.cbranch(cgutils.is_not_null(b, b.load(bits)), loop, done)
            b.position_at_end(done)

        with cgutils.for_range_slice(b, INT64(0), depth, INT64(CHUNK)) as (near, number):
            later, last = cgutils.is_not_null(b, near), b.icmp_signed(">=", b.add(near, INT64(CHUNK)), depth)
            chunk = [
                b.gep(panels, [b.add(b.mul(near, INT64(LANES)), b.mul(step, INT64(p)))]) for p in range(4)
            ]
            factors = b.gep(a, [near])
            with cgutils.for_range(b, height) as loop:
                i = loop.index
                turn, own = b.add(b.mul(number, height), i), b.gep(room, [b.mul(i, INT64(WIDTH))])
                fetch(row(factors, a_rows, i, 2), CHUNK)
                with b.if_then(last):
                    fetch(row(ending.out, ending.out_rows, i, 2), WIDTH)
                for start, count in zip(runs[::2], runs[1::2]):
                    with cgutils.for_range_slice(b, INT64(0), count, INT64(16)) as (line, _):
                        e.prefetch(b.gep(start, [b.add(b.mul(turn, count), line)]))
                for start, slot in zip(vectors(b.select(later, own, origin)), sums):
                    b.store(e.load(start), slot)
                b.store(b.load(b.gep(masks, [turn])), bits)
                add_terms(row(factors, a_rows, i), chunk)
                whole = e.joined([b.load(slot) for slot in sums])
                with b.if_else(last) as (ends, goes_on):
                    with ends:
                        slot = cgutils.alloca_once_value(b, whole)
                        ending.emit([slot], [i])
                    with goes_on:
                        e.store(own, whole)

    return emitted(types.void, (partial, left, right, result, finish, coming), emit)
