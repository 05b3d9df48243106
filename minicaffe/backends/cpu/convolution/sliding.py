"""The kernel for windows that keep channels apart: weighted sums, their weights' gradient, and maxima.

A step is one register of channels for a group of pixels in a row. It takes the taps of a window's row a run
at a time, and loads each source of that run once for all the pixels that read it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise.finishing import Finisher
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import BYTE, INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at
from minicaffe.backends.cpu.runtime.tasks import claim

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


@intrinsic(prefer_literal=True)
def _slide(_: Any, mode: Any, group: Any, run: Any, step: Any, arrays: Any, way: Any, finish: Any) -> Any:
    """All the channels of one group of pixels.

    arrays: (x, y, weights, a pixel that stands for those outside x). A gradient reads y and adds to weights.
    way:    (where the image starts in x and in y, its row's and its group's entries in the tables of taps,
            the channels, the step from one tap's weights to the next's, how far ahead to fetch x and y)
    """
    pattern, job = Pattern(*(n.literal_value for n in (group, run, step))), mode.literal_value

    def emit(e: Emitter) -> None:
        b, (x, y, weights, blank) = e.builder, e.parts(4)
        x_image, y_image, down, across, channels, tap_step, x_ahead, y_ahead = e.parts(5)
        is_raw = job == MAXIMUM and x.type.pointee == BYTE
        lanes = 2 * LANES if is_raw else LANES // 2
        kind = ir.VectorType(BYTE if is_raw else weights.type.pointee, lanes)

        def entry(table: Any, index: int) -> Any:
            return b.load(b.gep(table, [INT64(index)]))

        def is_there(offset: Any) -> Any:
            return b.icmp_signed(">=", offset, INT64(0))

        row = b.add(y_image, entry(down, 1))
        columns = [entry(across, 1 + p) for p in range(pattern.group)]
        # A pixel past the end of the row is written where the first is, before that one.
        places = [b.add(row, b.select(is_there(column), column, columns[0])) for column in columns]

        def vectors(c: Any, count: Any) -> None:
            def read(start: Any) -> Any:
                values = e.load_some(start, count, lanes)
                return values if is_raw else e.widened(values)

            first = ir.Constant(kind, [LOWEST] * lanes if job == MAXIMUM and not is_raw else None)
            targets = [b.add(place, c) for place in places]
            slots = [
                cgutils.alloca_once_value(b, read(b.gep(y, [target])) if job == WEIGHT_GRAD else first)
                for target in targets
            ]
            for target in targets:
                e.prefetch(b.gep(y, [b.add(target, y_ahead)]), to_write=job != WEIGHT_GRAD)
            own_x, own_blank = b.gep(x, [b.add(x_image, c)]), b.gep(blank, [c])
            ahead = b.gep(
                own_x,
                [b.add(x_ahead, b.load(b.gep(down, [b.add(b.shl(entry(down, 0), INT64(1)), INT64(1))])))],
            )
            for s in range(pattern.group * pattern.step):
                e.prefetch(b.gep(ahead, [entry(across, 2 + pattern.span + s)]))
            with cgutils.for_range(b, entry(down, 0)) as rows, cgutils.for_range(b, entry(across, 0)) as runs:
                line = b.gep(down, [b.mul(b.add(rows.index, INT64(1)), INT64(2))])
                taps = b.gep(across, [b.mul(b.add(runs.index, INT64(1)), INT64(1 + pattern.span))])
                start = b.add(b.add(entry(line, 0), entry(taps, 0)), c)
                own = [b.gep(weights, [b.add(start, b.mul(tap_step, INT64(r)))]) for r in range(pattern.run)]
                factors = [] if job == MAXIMUM else list(map(read, own))
                for s in range(pattern.span):
                    offset = b.add(entry(line, 1), entry(taps, 1 + s))
                    value = read(b.select(is_there(offset), b.gep(own_x, [offset]), own_blank))
                    for p, slot in enumerate(slots):
                        if 0 <= (r := s - p * pattern.step) < pattern.run:
                            held = b.load(slot)
                            if job == SUM:
                                b.store(e.math("fmuladd", factors[r], value, held), slot)
                            elif job == MAXIMUM:
                                compare = b.icmp_unsigned if is_raw else b.fcmp_ordered
                                b.store(b.select(compare(">", value, held), value, held), slot)
                            else:
                                more = e.math("fmuladd", held, value, factors[r])
                                factors[r] = b.select(e.splat(is_there(columns[p]), lanes), more, factors[r])
                if job == WEIGHT_GRAD:
                    e.store_some(list(zip(own, factors)), count)
            values = [b.load(slot) for slot in reversed(slots)]
            if job == SUM:
                Finisher(e, 6).store(y, targets[::-1], values, c, count)
            elif job == MAXIMUM:
                starts = [b.gep(y, [target]) for target in reversed(targets)]
                e.store_some(
                    [(start, e.narrowed(v, y.type.pointee)) for start, v in zip(starts, values)], count
                )

        e.for_vectors(channels, lanes, vectors)

    return emitted(types.void, (mode, group, run, step, arrays, way, finish), emit)


@functools.cache
def slider(mode: int, group: int, run: int, step: int) -> Any:
    def slide(
        queue: int, x: Any, y: Any, weights: Any, blank: Any, ys: Any, xs: Any, sizes: Any, finish: Any
    ) -> None:
        """For the gradient, each task has `room` of its own in `weights`."""
        rows, each, x_size, y_size, room = sizes[:5]
        for task in claim(queue):
            own = at(weights, task * room)
            for c in range(room):
                own[c] = 0
            for row in range(task * each, min(rows, (task + 1) * each)):
                image, down = row // len(ys), at(ys, row % len(ys) * ys.shape[1] * 2)
                for block in range(len(xs)):
                    way = image * x_size, image * y_size, down, at(xs, block * xs.shape[1] * xs.shape[2])
                    _slide(mode, group, run, step, (x, y, own, blank), way + sizes[5:], finish)

    return kernel(slide)
