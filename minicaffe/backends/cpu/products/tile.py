"""The innermost loops of every matrix product: tiles of the result, summed in registers.

Shallow products spend their time between tiles, so all that can be is worked out once for a column of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise.finishing import BIAS, SCALE, Finisher
from minicaffe.backends.cpu.products.dot import passes_for, sum_type
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types
from minicaffe.backends.cpu.runtime.emitter import INT32, INT64, LANES, Emitter, emitted

ROWS = 6  # with two registers a row and three for the factors, this fills AVX2's sixteen
WIDEST = 2 * LANES if LANES == 32 else LANES  # of a tile; AVX-512 has the registers for two panels
SHORT = 2  # rows of the tiles that take what is left over
UNROLL = 4
AHEAD = 1024  # bytes
WORD_LINES = 4  # of a coming panel of words, fetched for each UNROLL terms; two tiles then fetch all of it
RESULT, FINISH = 3, 4  # the arguments of `tiles` and of `sparse.strip` that `Ending` reads


def _plus(b: Any, x: Any, y: Any) -> Any:
    return b.add(x, y) if x.type.element == INT32 else b.fadd(x, y)


class Ending:
    """How the sums of `lanes` columns start, and where they go. Only the first `count` exist, or all."""

    def __init__(self, e: Emitter, partial: Any, kind: Any, column: Any, count: Any) -> None:
        b, (p, self.p_rows, self.adds) = e.builder, partial
        self.e, self.count, self.first = e, count, ir.Constant(kind, None)
        self.p = b.gep(b.bitcast(p, kind.element.as_pointer()), [column])
        self.out, self.out_rows, self.finisher = self.p, self.p_rows, None
        if len(e.signature.args[RESULT]):
            self.is_last, c, start, self.out_rows, channel = e.parts(RESULT)
            self.out, self.channel = b.gep(c, [b.add(start, column)]), b.add(channel, column)
            self.finisher = Finisher(e, FINISH, ~(SCALE | BIAS), b.add(start, column))
            self.finisher.load_ahead(kind, self.channel, count)
            self.first = b.select(self.adds, self.first, self.finisher.start(kind, self.channel, count))

    def emit(self, sums: list[Any], rows: list[Any]) -> None:
        """Add the sums of earlier terms. Then store them as such again, or finish them as the result."""
        e, b, kind = self.e, self.e.builder, self.first.type

        def held() -> list[Any]:
            return [b.gep(self.p, [b.load(b.gep(self.p_rows, [row]))]) for row in rows]

        with b.if_then(self.adds, likely=False):
            for pointer, slot in zip(held(), sums):
                b.store(_plus(b, b.load(slot), e.load_some(pointer, self.count, kind.count)), slot)
        values = [b.load(slot) for slot in sums]
        if not self.finisher:
            e.store_some(list(zip(held(), values)), self.count)
            return
        with b.if_else(self.is_last, likely=True) as (last, earlier):
            with last:
                places = [b.load(b.gep(self.out_rows, [row])) for row in rows]
                self.finisher.store(self.out, places, values, self.channel, self.count)
            with earlier:
                e.store_some(list(zip(held(), values)), None)


class _Column:
    """Emits the tiles of `lanes` columns, from `column` on. Only the first `count` exist, or all."""

    def __init__(self, e: Emitter, column: Any, lanes: int, count: Any, is_widest: bool) -> None:
        b, (p, p_rows, self.height, _, adds), (panels, self.pitch, step) = e.builder, e.parts(0), e.parts(2)
        self.e, self.lanes, self.is_widest = e, lanes, is_widest
        self.a, self.a_rows, self.depths, self.depth = e.parts(1)
        self.dtypes = [np.dtype(str(e.signature.args[side][0].dtype)) for side in (1, 2)]
        self.kind, first = ir.VectorType(sum_type(self.dtypes[1]), lanes), b.udiv(column, INT64(LANES))
        self.numbers = [b.add(first, INT64(i)) for i in range(max(lanes // LANES, 1))]
        self.panels = [b.gep(panels, [b.mul(n, step)]) for n in self.numbers]
        self.ending = Ending(e, (p, p_rows, adds), self.kind, column, count)

    def emit(self) -> None:
        """Short tiles come first. Few rows meet weights from memory, which those then fetch for the rest."""
        b, first = self.e.builder, INT64(0)
        if self.is_widest and self.dtypes[1].kind != "f":
            first = b.and_(b.add(b.urem(self.height, INT64(ROWS)), INT64(SHORT - 1)), INT64(-SHORT))
            first = b.select(b.icmp_signed("==", first, INT64(ROWS)), INT64(0), first)
            with cgutils.for_range_slice(b, INT64(0), first, INT64(SHORT)) as (top, _):
                self._tile(top, SHORT, None)
        with cgutils.for_range_slice(b, first, self.height, INT64(ROWS)) as (top, done):
            self._tile(top, ROWS, done)

    def _step(self, k: Any, starts: list[Any], sums: list[Any]) -> None:
        e, b = self.e, self.e.builder
        offset, rows = (
            b.load(b.gep(self.depths, [k])),
            [b.gep(x, [b.mul(k, self.pitch)]) for x in self.panels],
        )
        for row in rows if len(starts) == SHORT else ():
            for line in range(AHEAD, AHEAD + 4 * LANES, 64):
                e.prefetch(b.gep(row, [INT64(line // 4)]))
        vector = e.joined([e.load(row, min(self.lanes, LANES)) for row in rows])
        for dot in passes_for(*self.dtypes):
            for start, slot in zip(starts, sums):
                factor = e.splat(b.load(b.gep(start, [offset])), self.lanes)
                b.store(dot(e, b.load(slot), factor, vector), slot)

    def _fetch_coming(self, turn: Any) -> None:
        b, runs = self.e.builder, self.e.parts(5)
        lines = 1, 1 if self.dtypes[1].kind == "f" else WORD_LINES
        for start, stride, onward, count in zip(runs[::3], runs[1::3], runs[2::3], lines):
            for n in self.numbers:
                place = b.gep(start, [b.add(b.mul(n, onward), b.mul(turn, stride))])
                for line in range(count):
                    self.e.prefetch(b.gep(place, [INT64(16 * line)]))

    def _next_places(self, top: Any) -> list[Any]:
        b, following = self.e.builder, self.e.builder.add(top, INT64(ROWS))
        first = b.select(b.icmp_signed("<", following, self.height), following, top)
        return [b.load(b.gep(self.ending.out_rows, [b.add(first, INT64(r))])) for r in range(ROWS)]

    def _tile(self, top: Any, height: int, done: Any) -> None:
        """`done` counts the whole tiles before a whole one."""
        e, b, ending, lanes = self.e, self.e.builder, self.ending, self.lanes
        rows, turns = [b.add(top, INT64(r)) for r in range(height)], b.udiv(self.depth, INT64(UNROLL))
        starts = [b.gep(self.a, [b.load(b.gep(self.a_rows, [row]))]) for row in rows]
        sums = [cgutils.alloca_once_value(b, ending.first) for _ in rows]
        # Six sums alone would wait for one another, so a narrow tile sums its odd terms apart.
        odd = [cgutils.alloca_once_value(b, self.kind(None)) for _ in rows] if lanes < LANES else sums
        for row in rows if lanes * e.size_of(ending.out) > 64 else ():
            target = b.gep(ending.out, [b.load(b.gep(ending.out_rows, [row]))])
            for line in range(0, lanes, 64 // e.size_of(target)):
                e.prefetch(b.gep(target, [INT64(line)]), to_write=True)
        if ending.finisher and done is not None:
            ending.finisher.fetch_addend(lambda: self._next_places(top), lanes)
        with cgutils.for_range(b, turns) as loop:
            if self.is_widest and done is not None:
                self._fetch_coming(b.add(b.mul(done, turns), loop.index))
            for i in range(UNROLL):
                self._step(b.add(b.mul(loop.index, INT64(UNROLL)), INT64(i)), starts, odd if i % 2 else sums)
        with cgutils.for_range_slice(b, b.mul(turns, INT64(UNROLL)), self.depth, INT64(1)) as (k, _):
            self._step(k, starts, sums)
        for slot, other in zip(sums, odd) if odd is not sums else ():
            b.store(_plus(b, b.load(slot), b.load(other)), slot)
        ending.emit(sums, rows)


@intrinsic
def tiles(_: Any, partial: Any, left: Any, right: Any, result: Any, finish: Any, coming: Any) -> Any:
    """The sums over k of a[a_rows[i] + depths[k]] b[k, j], for a block of rows i and columns j.

    The tables of rows go on for ROWS more, by repeating the last.

    partial: (p, p_rows, height, width, whether to add what p holds)
    left:    (a, a_rows, depths, depth)
    right:   (the first panel of LANES columns, the step between its rows, the step to the next panel)
    result:  (), to leave the sums in p; or (whether these terms are the last, c, the index of column 0 in it,
             c_rows, that column's channel), and then p has room for whole vectors
    finish:  () or the epilogue
    coming:  () or two of (pointer, stride, step): what to fetch meanwhile. Each panel starts a step further
             on, and goes on by the stride for every UNROLL terms.
    """

    def emit(e: Emitter) -> None:
        b, width, whole = e.builder, e.parts(0)[3], INT64(0)
        widest = LANES if left[0].dtype == types.float64 else WIDEST
        if widest > LANES:
            whole = b.and_(width, INT64(-WIDEST))
            with cgutils.for_range_slice(b, INT64(0), whole, INT64(WIDEST)) as (column, _):
                _Column(e, column, WIDEST, None, True).emit()
        with cgutils.for_range_slice(b, whole, width, INT64(LANES)) as (column, _):
            rest = b.sub(width, column)
            with b.if_else(b.icmp_signed(">", rest, INT64(LANES // 2))) as (full, half):
                with full:
                    _Column(e, column, LANES, rest, widest == LANES).emit()
                with half:
                    _Column(e, column, LANES // 2, rest, False).emit()

    return emitted(types.void, (partial, left, right, result, finish, coming), emit)
