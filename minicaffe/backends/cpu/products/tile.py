"""The innermost loop of every matrix product: a tile of the result, summed in registers."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise.finishing import SCALE, Finisher
from minicaffe.backends.cpu.products.dot import passes_for, sum_type
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.emitter import INT32, INT64, LANES, Emitter, emitted

ROWS = 6  # with two registers a row and three for the factors, this fills AVX2's sixteen
UNROLL = 8
RESULT, FINISH = 3, 4  # the arguments of `tile` and of `sparse.strip` that `emit_ending` reads


def emit_target(e: Emitter, p: Any, p_rows: Any) -> tuple[Any, Any]:
    """What will be written in the end, and the table of its rows."""
    if not len(e.signature.args[RESULT]):
        return p, p_rows
    _, c, first, c_rows, _ = e.parts(RESULT)
    return e.builder.gep(c, [first]), c_rows


def emit_ending(
    e: Emitter, sums: list[Any], partial: list[Any], rows: list[Any], width: Any, adds: Any
) -> None:
    """Add the `partial` sums of earlier terms. Then store them there again, or finish them as the result.

    `rows` are their numbers in the result's table.
    """
    b, kind = e.builder, sums[0].type.pointee
    partial = [b.bitcast(pointer, kind.element.as_pointer()) for pointer in partial]
    with b.if_then(adds):
        for pointer, slot in zip(partial, sums):
            plus = b.add if kind.element == INT32 else b.fadd
            b.store(plus(b.load(slot), e.load_some(pointer, width, kind.count)), slot)
    values = [b.load(slot) for slot in sums]
    if not len(e.signature.args[RESULT]):
        e.store_some(list(zip(partial, values)), width)
        return
    is_last, c, first, c_rows, channel = e.parts(RESULT)
    with b.if_else(is_last, likely=True) as (last, earlier):
        with last:
            places = [b.add(first, b.load(b.gep(c_rows, [row]))) for row in rows]
            Finisher(e, FINISH, ~SCALE).store(c, places, values, channel, width)
        with earlier:
            e.store_some(list(zip(partial, values)), None)


@intrinsic
def tile(_: Any, partial: Any, left: Any, right: Any, result: Any, finish: Any, coming: Any) -> Any:
    """The sums over k of a[a_rows[r] + depths[k]] panel[k, j], for ROWS rows. Rows may repeat.

    partial: (p, p_rows, width, whether to add what p holds), of which at most LANES columns are used
    left:    (a, a_rows, depths, depth)
    right:   (panel, the step between its rows)
    result:  (), to leave the sums in p; or (whether these terms are the last, c, the index of column 0 in it,
             c_rows, that column's channel), and then p has room for whole vectors
    finish:  () or the epilogue
    coming:  () or (offsets, pointers...); every UNROLL steps it fetches the next offset from each pointer
    """

    def emit(e: Emitter) -> None:
        b, dtype = e.builder, np.dtype(str(left[0].dtype))
        (p, p_rows, width, adds), (a, a_rows, depths, depth), (panel, pitch), runs = map(
            e.parts, (0, 1, 2, 5)
        )

        def row_starts(start: Any, offsets: Any) -> list[Any]:
            return [b.gep(start, [b.load(b.gep(offsets, [INT64(r)]))]) for r in range(ROWS)]

        def product(lanes: int) -> None:
            zero = ir.Constant(ir.VectorType(sum_type(dtype), lanes), None)
            sums = [cgutils.alloca_once_value(b, zero) for _ in range(ROWS)]
            out, out_rows = emit_target(e, p, p_rows)
            for target in row_starts(out, out_rows):
                for line in range(0, lanes, 64 // e.size_of(out)):
                    e.prefetch(b.gep(target, [INT64(line)]), to_write=True)
            starts = row_starts(a, a_rows)

            def step(k: Any) -> None:
                offset, row = b.load(b.gep(depths, [k])), e.load(b.gep(panel, [b.mul(k, pitch)]), lanes)
                for dot in passes_for(dtype):
                    for start, slot in zip(starts, sums):
                        b.store(
                            dot(e, b.load(slot), e.splat(b.load(b.gep(start, [offset])), lanes), row), slot
                        )

            with cgutils.for_range(b, b.sdiv(depth, INT64(UNROLL))) as loop:
                for start in runs[1:]:
                    e.prefetch(b.gep(start, [b.load(b.gep(runs[0], [loop.index]))]))
                for i in range(UNROLL):
                    step(b.add(b.mul(loop.index, INT64(UNROLL)), INT64(i)))
            with cgutils.for_range_slice(b, b.and_(depth, INT64(-UNROLL)), depth, INT64(1)) as (k, _):
                step(k)
            emit_ending(e, sums, row_starts(p, p_rows), list(map(INT64, range(ROWS))), width, adds)

        with b.if_else(b.icmp_signed(">", width, INT64(LANES // 2))) as (wide, narrow):
            with wide:
                product(LANES)
            with narrow:
                product(LANES // 2)

    return emitted(types.void, (partial, left, right, result, finish, coming), emit)
