"""The innermost loop of every matrix product: a tile of the result, summed in registers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.simd import INT64, LANES, Emitter, emit_rectify, emitted

ROWS = 6  # with two registers a row and three for the factors, this fills AVX2's sixteen
UNROLL = 8


def emit_finish(e: Emitter, targets: list[Any], sums: list[Any], width: Any, adds: Any, relu: Any) -> None:
    """Add what the targets hold to finished sums, and apply the ReLU. Nothing is stored: rows may repeat."""
    b, kind = e.builder, sums[0].type.pointee
    with b.if_then(adds):
        for target, slot in zip(targets, sums):
            b.store(b.fadd(b.load(slot), e.load_some(target, width, kind.count)), slot)
    slopes, rectifies = relu
    with b.if_then(rectifies):
        leak = e.load_some(slopes, width, kind.count)
        for slot in sums:
            b.store(emit_rectify(e, b.load(slot), leak), slot)


@intrinsic
def tile(_: Any, result: Any, left: Any, right: Any, finish: Any, coming: Any) -> Any:
    """c[c_rows[r] + j] = sum over k of a[a_rows[r] + depths[k]] panel[k, j], for ROWS rows.

    result: (c, c_rows, width), of which at most LANES columns are written
    left:   (a, a_rows, depths, depth)
    right:  (panel, the step between its rows)
    finish: (bias, whether to add it, whether to add what c holds, a ReLU's slopes, whether to apply it)
    coming: () or (offsets, pointers...); every UNROLL steps it fetches the next offset from each pointer
    """

    def emit(e: Emitter) -> None:
        b = e.builder
        (c, c_rows, width), (a, a_rows, depths, depth), (panel, pitch), settings, runs = (
            cgutils.unpack_tuple(b, value) for value in e.values
        )
        bias, biased, adds, *relu = settings

        def row_starts(start: Any, offsets: Any) -> list[Any]:
            return [b.gep(start, [b.load(b.gep(offsets, [INT64(r)]))]) for r in range(ROWS)]

        def product(lanes: int) -> None:
            zero = ir.Constant(ir.VectorType(a.type.pointee, lanes), None)
            sums = [cgutils.alloca_once_value(b, zero) for _ in range(ROWS)]
            with b.if_then(biased):
                first = e.load_some(bias, width, lanes)
                for slot in sums:
                    b.store(first, slot)
            for target in row_starts(c, c_rows):
                for line in range(0, lanes, 16):
                    e.prefetch(b.gep(target, [INT64(line)]), to_write=True)
            starts = row_starts(a, a_rows)

            def step(k: Any) -> None:
                offset, row = b.load(b.gep(depths, [k])), e.load(b.gep(panel, [b.mul(k, pitch)]), lanes)
                for start, slot in zip(starts, sums):
                    factor = e.splat(b.load(b.gep(start, [offset])), lanes)
                    b.store(e.math("fmuladd", factor, row, b.load(slot)), slot)

            with cgutils.for_range(b, b.sdiv(depth, INT64(UNROLL))) as loop:
                for start in runs[1:]:
                    e.prefetch(b.gep(start, [b.load(b.gep(runs[0], [loop.index]))]))
                for i in range(UNROLL):
                    step(b.add(b.mul(loop.index, INT64(UNROLL)), INT64(i)))
            with cgutils.for_range_slice(b, b.and_(depth, INT64(-UNROLL)), depth, INT64(1)) as (k, _):
                step(k)

            targets = row_starts(c, c_rows)
            emit_finish(e, targets, sums, width, adds, relu)
            e.store_some([(target, b.load(slot)) for target, slot in zip(targets, sums)], width)

        with b.if_else(b.icmp_signed(">", width, INT64(LANES // 2))) as (wide, narrow):
            with wide:
                product(LANES)
            with narrow:
                product(LANES // 2)

    return emitted(types.void, (result, left, right, finish, coming), emit)
