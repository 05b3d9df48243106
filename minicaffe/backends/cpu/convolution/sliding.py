"""The kernel for windows that keep channels apart: weighted sums, their weights' gradient, and maxima.

A step is one vector of channels for a group of pixels in a row. It takes the taps of a window's row a run
at a time, and loads each source of that run once for all the pixels that read it. Weights that are words, as
in `dot.py`, meet several rows at once.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise.finishing import BIAS, SCALE, Finisher
from minicaffe.backends.cpu.products.dot import passes_for, sum_type
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import BYTE, INT32, INT64, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, table
from minicaffe.backends.cpu.runtime.tasks import claim, workspace

SUM, WEIGHT_GRAD, MAXIMUM = range(3)
LOWEST = float(np.finfo(np.float32).min)


class Pattern(NamedTuple):
    """Pixel p of a `group` meets tap r of a `run` at source number p * `step` + r."""

    group: int = 1
    run: int = 1
    step: int = 1

    @property
    def span(self) -> int:
        return (self.group - 1) * self.step + self.run

    @property
    def entry(self) -> int:
        """The length of a run in the list that a kernel makes: its sources' addresses, and its first tap."""
        return -(-(self.span + 1) // 8) * 8


class _Group:
    """Emits the work on one group of pixels. See `_slide` for the arguments."""

    def __init__(self, e: Emitter, mode: int, pattern: Pattern, lanes: int, rows: int) -> None:
        self.e, self.mode, self.pattern, self.lanes, self.rows = e, mode, pattern, lanes, rows
        b, (self.x, self.y, self.weights, blank, self.listed, self.cursors) = e.builder, e.parts(1)
        x_image, y_image, down, across, self.repeats, self.channels, *steps = e.parts(2)
        self.tap_step, self.x_step, self.y_step, *self.shares = steps
        self.dtype = np.dtype(str(e.signature.args[1][2].dtype))  # of the weights
        self.terms = 1 if self.dtype.kind == "f" else 4 // e.size_of(self.x)  # in a word
        self.is_raw = mode == MAXIMUM and self.x.type.pointee == BYTE
        self.kind = ir.VectorType(BYTE if self.is_raw else sum_type(self.dtype), lanes)
        self.size = self._list(b.gep(self.x, [x_image]), blank, down, across)
        row, columns = (
            b.add(y_image, self._at(down, 1)),
            [self._at(across, 1 + p) for p in range(pattern.group)],
        )
        self.exist = [b.icmp_signed(">=", column, INT64(0)) for column in columns]
        # A pixel past the end of the row is written where the first is, before that one.
        self.places = [b.add(row, b.select(*pair, columns[0])) for pair in zip(self.exist, columns)]

    def _at(self, table: Any, index: int) -> Any:
        return self.e.builder.load(self.e.builder.gep(table, [INT64(index)]))

    def _list(self, image: Any, blank: Any, down: Any, across: Any) -> Any:
        """Write an entry for each run of each row. Gives the list's length."""
        e, b, span, length = self.e, self.e.builder, self.pattern.span, self.pattern.entry
        start, outside = (e.splat(b.ptrtoint(pointer, INT64), length) for pointer in (image, blank))
        with cgutils.for_range(b, b.load(across)) as runs, cgutils.for_range(b, b.load(down)) as rows:
            line = b.gep(down, [b.mul(b.add(rows.index, INT64(1)), INT64(2))])
            taps = b.gep(across, [b.mul(b.add(runs.index, INT64(1)), INT64(1 + span))])
            own = b.gep(
                self.listed, [b.mul(b.add(b.mul(runs.index, b.load(down)), rows.index), INT64(length))]
            )
            offsets = b.add(e.load(b.gep(taps, [INT64(1)]), length), e.splat(self._at(line, 1), length))
            addresses = b.add(start, b.mul(offsets, e.splat(INT64(e.size_of(image)), length)))
            e.store(own, b.select(b.icmp_signed(">=", offsets, offsets.type(None)), addresses, outside))
            b.store(b.add(b.udiv(b.load(line), INT64(self.terms)), b.load(taps)), b.gep(own, [INT64(span)]))
        return b.mul(b.mul(b.load(across), b.load(down)), INT64(length))

    def _source(self, entry: Any, number: int, c: Any) -> Any:
        return self.e.builder.gep(self.e.builder.inttoptr(self._at(entry, number), self.x.type), [c])

    def _read(self, start: Any, count: Any) -> Any:
        values = self.e.load_some(start, count, self.lanes)
        return values if self.is_raw else self.e.widened(values)

    def _value(self, entry: Any, number: int, c: Any, count: Any) -> Any:
        """One source; or that of each of the next rows, as words."""
        e, lanes = self.e, self.lanes
        starts = [self._source(entry, number + row * self.pattern.entry, c) for row in range(self.rows)]
        if self.terms == 1:
            return self._read(starts[0], count)
        rows = [e.load_some(start, count, lanes) for start in starts]
        rows += rows[-1:] * (self.terms - len(rows))  # these meet weights of zero
        order = [row * lanes + lane for lane in range(lanes) for row in range(self.terms)]
        halves = e.joined(rows[: self.terms // 2]), e.joined(rows[self.terms // 2 :])
        words = e.builder.shuffle_vector(*halves, ir.Constant(ir.VectorType(INT32, len(order)), order))
        return e.builder.bitcast(words, ir.VectorType(INT32, lanes))

    def _fetch_next_row(self) -> None:
        """A run's share of it, in the order of memory, which is the quick one."""
        e, b = self.e, self.e.builder
        with b.if_then(cgutils.is_not_null(b, self.shares[0])):
            for i, (array, share) in enumerate(zip((self.x, self.y), self.shares)):
                first = self._at(self.cursors, i)
                with cgutils.for_range_slice(
                    b, first, b.add(first, share), INT64(64 // e.size_of(array))
                ) as (line, _):
                    e.prefetch(b.gep(array, [line]), array is self.y and self.mode != WEIGHT_GRAD)
                b.store(b.add(first, share), b.gep(self.cursors, [INT64(i)]))

    def _run(self, entry: Any, slots: list[Any], c: Any, in_x: Any, count: Any) -> None:
        """`slots` hold each pixel's result so far, or for the gradient its diff."""
        e, b, pattern = self.e, self.e.builder, self.pattern
        start = b.gep(self.weights, [b.add(self._at(entry, pattern.span), c)])
        taps = [b.gep(start, [b.mul(self.tap_step, INT64(r))]) for r in range(pattern.run)]
        weights = [] if self.mode == MAXIMUM else [e.load_some(tap, count, self.lanes) for tap in taps]
        for number in range(pattern.span):
            value = self._value(entry, number, in_x, count)
            for p, slot in enumerate(slots):
                if not 0 <= (r := number - p * pattern.step) < pattern.run:
                    continue
                if self.mode == SUM:
                    for dot in passes_for(self.dtype, self.dtype):
                        b.store(dot(e, b.load(slot), value, weights[r]), slot)
                elif self.mode == MAXIMUM:
                    compare = b.icmp_unsigned if self.is_raw else b.fcmp_ordered
                    b.store(b.select(compare(">", value, b.load(slot)), value, b.load(slot)), slot)
                else:
                    more = e.math("fmuladd", b.load(slot), value, weights[r])
                    weights[r] = b.select(e.splat(self.exist[p], self.lanes), more, weights[r])
        if self.mode == WEIGHT_GRAD:
            e.store_some(list(zip(taps, weights)), count)

    def emit(self) -> None:
        with cgutils.for_range(self.e.builder, self.repeats) as loop:
            self.e.for_vectors(self.channels, self.lanes, functools.partial(self._vector, loop.index))

    def _vector(self, repeat: Any, c: Any, count: Any) -> None:
        e, b = self.e, self.e.builder
        in_x, in_y = (b.add(b.mul(repeat, step), c) for step in (self.x_step, self.y_step))
        pointers = [b.gep(b.gep(self.y, [in_y]), [place]) for place in self.places]
        if self.mode == SUM:
            finisher = Finisher(e, 3, ~(SCALE | BIAS), in_y)
            firsts = [finisher.start(self.kind, c, count)] * len(pointers)
        elif self.mode == MAXIMUM:
            firsts = [self.kind(None if self.is_raw else [LOWEST] * self.lanes)] * len(pointers)
        else:
            firsts = [self._read(pointer, count) for pointer in pointers]
        slots = [cgutils.alloca_once_value(b, first) for first in firsts]
        with cgutils.for_range_slice(b, INT64(0), self.size, INT64(self.rows * self.pattern.entry)) as (
            index,
            _,
        ):
            self._fetch_next_row()
            self._run(b.gep(self.listed, [index]), slots, c, in_x, count)
        values = [b.load(slot) for slot in reversed(slots)]
        if self.mode == SUM:
            finisher.store(b.gep(self.y, [in_y]), self.places[::-1], values, c, count)
        elif self.mode == MAXIMUM:
            e.store_some(
                list(zip(pointers[::-1], [e.narrowed(v, self.y.type.pointee) for v in values])), count
            )


@intrinsic(prefer_literal=True)
def _slide(_: Any, form: Any, arrays: Any, way: Any, finish: Any) -> Any:
    """All the channels of one group of pixels, and of the next groups that only repeat it further along.

    form:   the constants that `slider` takes
    arrays: (x, y, weights, a row of pixels for those outside x, room for a list of the window's runs,
            where to go on fetching x and y). A gradient reads y and adds to weights.
    way:    (where the image starts in x and in y, its row's and its group's entries in the tables of taps,
            the groups, the channels, the step between taps' weights, the steps in x and in y
            from one group to the next, how much of x and of y to fetch for each run)
    """

    def emit(e: Emitter) -> None:
        mode, lanes, rows, *pattern = map(int, form.literal_value.split())
        _Group(e, mode, Pattern(*pattern), lanes, rows).emit()

    return emitted(types.void, (form, arrays, way, finish), emit)


@functools.cache
def slider(mode: int, lanes: int, rows: int, pattern: Pattern) -> Any:
    """It takes so many `lanes` of channels at a time, and so many `rows` of the window."""
    form = " ".join(map(str, (mode, lanes, rows, *pattern)))  # Numba keeps a string constant, but not a tuple

    def slide(
        queue: int,
        x: Any,
        y: Any,
        weights: Any,
        blank: Any,
        ys: Any,
        xs: Any,
        repeats: Any,
        sizes: Any,
        finish: Any,
    ) -> None:
        """For the gradient, each task has `room` of its own in `weights`."""
        count, each, x_size, y_size, room = sizes[:5]
        cursors, line = table(2), sizes[5]
        for task in claim(queue):
            own = at(weights, task * room)
            arrays = x, y, own, blank, workspace(queue, xs), cursors
            for c in range(room):
                own[c] = 0
            for row in range(task * each, min(count, (task + 1) * each)):
                image, down = row // len(ys), at(ys, row % len(ys) * ys.shape[1] * 2)
                last = np.int64(0)
                for i in range(down[0]):
                    last = max(last, down[2 * i + 3])
                cursors[0], cursors[1] = (
                    image * x_size + last + line,
                    image * y_size + down[1] + y_size // len(ys),
                )
                for block in range(len(xs)):
                    across = at(xs, block * xs.shape[1] * xs.shape[2])
                    way = image * x_size, image * y_size, down, across, repeats[block]
                    _slide(form, arrays, way + sizes[6:], finish)

    return kernel(slide)
