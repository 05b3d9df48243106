"""How kernels walk any NumPy view, and the copy that changes one memory order into another."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.runtime import memory, recording, threads
from minicaffe.backends.cpu.runtime.compiler import compact, intrinsic, kernel, subroutine, types
from minicaffe.backends.cpu.runtime.emitter import INT32, INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, fill, move, table
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.ops import Shape

# Several array axes that act as one: (length, stride in elements) for each, outermost first.
Axis = list[tuple[int, int]]
BLOCK = 256
FEW_COLUMNS = (2, 3, 4)  # as the planes of a colour image are, and the runs of a channel shuffle
_STORED = "".join(np.dtype(name).char for name in ("f4", "f8", "u1", "u2", "u4", "i4"))  # that kernels copy


def merged(levels: Iterable[tuple[int, int]]) -> Axis:
    """The same walk in as few levels as possible."""
    axis: Axis = []
    for length, stride in levels:
        if axis and axis[-1][1] == length * stride:
            axis[-1] = (axis[-1][0] * length, stride)
        elif length != 1:
            axis.append((length, stride))
    return axis or [(1, 1)]


def length(axis: Axis) -> int:
    return axis[0][0] if len(axis) == 1 else math.prod([n for n, _ in axis])


def encode(axes: Sequence[Axis]) -> np.ndarray:
    """A row for each axis, as `offsets` reads it: the number of levels, then each, innermost first."""
    most = max(map(len, axes))
    return np.array([sum(axis[::-1], (len(axis),)) + (0, 0) * (most - len(axis)) for axis in axes], np.int64)


@intrinsic
def count_up(_: Any, out: Any, first: Any, step: Any, count: Any) -> Any:
    """Write `count` integers, each a `step` above the last."""

    def emit(e: Emitter) -> None:
        b, steps = e.builder, e.splat(e.integer(2), 8)
        ramp = b.add(e.splat(e.integer(1), 8), b.mul(steps, ir.Constant(steps.type, list(range(8)))))
        e.for_vectors(
            e.integer(3),
            8,
            lambda i, some: e.store_some(
                [(e.pointer(0, i), b.add(ramp, e.splat(b.mul(i, e.integer(2)), 8)))], some
            ),
        )

    return emitted(types.void, (out, first, step, count), emit)


@compact
def offsets(out: Any, axes: Any, which: int, start: int, count: int) -> None:
    """Write where positions `start` to `start + count` of an axis lie."""
    axis = at(axes, which * axes.shape[1])
    done = 0
    while done < count:
        inner, rest, base = (start + done) % axis[1], (start + done) // axis[1], 0
        for level in range(1, axis[0]):
            base += rest % axis[2 * level + 1] * axis[2 * level + 2]
            rest //= axis[2 * level + 1]
        run = min(axis[1] - inner, count - done)
        count_up(at(out, done), base + inner * axis[2], axis[2], run)
        done += run


@intrinsic
def _evenly_spaced(_: Any, places: Any, step: Any) -> Any:
    """Whether eight offsets are each a `step` further on."""

    def emit(e: Emitter) -> Any:
        b, found = e.builder, e.load(e.pointer(0), 8)
        ramp = b.mul(e.splat(e.integer(1), 8), ir.Constant(found.type, list(range(8))))
        expected = b.add(e.splat(b.load(e.pointer(0)), 8), ramp)
        return b.icmp_signed(
            "==", b.bitcast(b.icmp_signed("==", found, expected), ir.IntType(8)), ir.IntType(8)(-1)
        )

    return emitted(types.boolean, (places, step), emit)


@intrinsic
def _transpose(_: Any, to: Any, to_rows: Any, source: Any, columns: Any) -> Any:
    """to[to_rows[i] + j] = source[i + columns[j]], for i and j below 8."""

    def emit(e: Emitter) -> None:
        b = e.builder
        starts = [e.pointer(2, b.load(e.pointer(3, INT64(j)))) for j in range(8)]
        vectors = [e.load(start, 8) for start in starts]
        for start in starts:
            e.prefetch(b.gep(start, [INT64(48)]))
        for bit in (1, 2, 4):  # exchange each bit of the row number with that bit of the lane number
            for low in (row for row in range(8) if not row & bit):
                pair = vectors[low], vectors[low + bit]
                for row in (low, low + bit):
                    lanes = [(lane & ~bit | row & bit) + (8 if lane & bit else 0) for lane in range(8)]
                    vectors[row] = b.shuffle_vector(*pair, ir.Constant(ir.VectorType(INT32, 8), lanes))
        for i, vector in enumerate(vectors):
            e.store(e.pointer(0, b.load(e.pointer(1, INT64(i)))), vector)

    return emitted(types.void, (to, to_rows, source, columns), emit)


@subroutine
def copy_block(to: Any, to_rows: Any, source: Any, rows: Any, height: int, columns: Any, width: int) -> None:
    """to[to_rows[i] + j] = source[rows[i] + columns[j]]."""
    if (
        width >= 8 and columns[1] != columns[0] + 1 and (height < 8 or not _evenly_spaced(rows, 1))
    ):  # nothing runs on
        for i in range(height):
            target_row, source_row = at(to, to_rows[i]), at(source, rows[i])
            for j in range(width):
                target_row[j] = source_row[columns[j]]
        return
    j = 0
    while j < width:
        run = 1
        while j + run < width and columns[j + run] == columns[j] + run:
            run += 1
        if run >= 8 or j + run == width:
            for i in range(height):
                move(at(to, to_rows[i] + j), at(source, rows[i] + columns[j]), run)
        elif j + 8 <= width:  # no more streams than a cache set has ways
            run = 8
            i = 0
            while i < height:
                if i + 8 <= height and _evenly_spaced(at(rows, i), 1):
                    _transpose(at(to, j), at(to_rows, i), at(source, rows[i]), at(columns, j))
                    i += 8
                else:
                    for lane in range(j, j + 8):
                        to[to_rows[i] + lane] = source[rows[i] + columns[lane]]
                    i += 1
        else:
            run = 1
            for i in range(height):
                to[to_rows[i] + j] = source[rows[i] + columns[j]]
        j += run


@kernel
def _copy(queue: int, to: Any, source: Any, axes: Any, sizes: Any) -> None:
    height, width, band = sizes[0], sizes[1], sizes[2]
    to_rows, rows, columns = table(BLOCK), table(BLOCK), table(BLOCK)
    for task in claim(queue):
        across = (width + sizes[3] - 1) // sizes[3]
        top, left = task // across * band, task % across * sizes[3]
        for j in range(left, min(left + sizes[3], width), BLOCK):
            count = min(BLOCK, width - j)
            offsets(columns, axes, np.int64(2), j, count)
            for i in range(top, min(top + band, height), sizes[4]):
                some = min(sizes[4], height - i, top + band - i)
                offsets(to_rows, axes, np.int64(0), i, some)
                offsets(rows, axes, np.int64(1), i, some)
                copy_block(at(to, j), to_rows, at(source, 0), rows, some, columns, count)


@intrinsic(prefer_literal=True)
def _interleave(_: Any, to: Any, source: Any, count: Any, step: Any, length: Any) -> Any:
    """to[count i + j] = source[i + step j], for i below `length` and j below the constant `count`."""

    def emit(e: Emitter) -> None:
        b, n, lanes = e.builder, count.literal_value, LANES // 2
        order = ir.Constant(
            ir.VectorType(INT32, 4 * lanes), [i // n % lanes + i % n * lanes for i in range(4 * lanes)]
        )

        def vectors(i: Any, some: Any) -> None:
            starts = [e.pointer(1, b.add(i, b.mul(e.integer(3), INT64(j)))) for j in range(n)]
            runs = [e.load_some(start, some, lanes) for start in starts] * 4
            mixed = b.shuffle_vector(e.joined(runs[:2]), e.joined(runs[2:4]), order)
            target = e.pointer(0, b.mul(i, INT64(n)))
            for j, part in enumerate([part for half in e.halves(mixed) for part in e.halves(half)][:n]):
                left = None if some is None else b.sub(b.mul(some, INT64(n)), INT64(j * lanes))
                with (
                    contextlib.nullcontext()
                    if left is None
                    else b.if_then(b.icmp_signed(">", left, INT64(0)))
                ):
                    e.store_some([(b.gep(target, [INT64(j * lanes)]), part)], left)

        e.for_vectors(e.integer(4), lanes, vectors)

    return emitted(types.void, (to, source, count, step, length), emit)


@functools.cache
def _run_copier(count: int) -> Any:
    """The kernel for rows that are consecutive in the target, and `count` interleaved runs in the source."""

    def copy_runs(queue: int, to: Any, source: Any, axes: Any, sizes: Any) -> None:
        height, width, band, span, across, step = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
        to_rows, rows = table(BLOCK), table(BLOCK)
        for task in claim(queue):
            top, left = task // across * band, task % across * span
            for first in range(top, min(top + band, height), BLOCK):
                some = min(BLOCK, height - first, top + band - first)
                offsets(to_rows, axes, np.int64(0), first, some)
                offsets(rows, axes, np.int64(1), first, some)
                for i in range(some):
                    target, start = at(to, to_rows[i] + count * left), at(source, rows[i] + left)
                    _interleave(target, start, count, step, min(span, width - left))

    return kernel(copy_runs)


def _runs_plan(
    rows: list[tuple[int, int, int]], width: int, count: int = 1, step: int = 0
) -> tuple[Any, ...]:
    height, span = math.prod(n for _, _, n in rows), min(width, 2 * threads.GRAIN // count)
    band, across = threads.rows_to_share(height, span * count // 2), -(-width // span)
    axes = encode([merged((n, t) for t, _, n in rows), merged((n, s) for _, s, n in rows)])
    return (
        _run_copier(count),
        -(-height // band) * across,
        axes,
        np.array([height, width, band, span, across, step]),
    )


@functools.lru_cache(maxsize=4096)
def _copy_plan(shape: Shape, to: Shape, source: Shape, itemsize: int) -> tuple[Any, ...]:
    levels = sorted(
        ((t // itemsize, s // itemsize, n) for n, t, s in zip(shape, to, source) if n > 1), reverse=True
    )
    rows, run = levels.copy(), 1
    while rows and rows[-1][:2] == (run, run):
        run *= rows.pop()[2]
    if run >= BLOCK or not rows:
        return _runs_plan(rows, run)
    if len(levels) > 1 and levels[-1][0] == 1 and (count := levels[-1][2]) in FEW_COLUMNS:
        rows, run = levels[:-1], 1
        while rows and rows[-1][:2] == (count * run, run):
            run *= rows.pop()[2]
        if run >= 8:
            return _runs_plan(rows, run, count, levels[-1][1])
    # Columns are consecutive in the target; rows follow the source, so that both are read in whole lines.
    columns: Axis = []
    while levels and levels[-1][0] == length(columns) and length(columns) < 2 * LANES:
        if levels[-1][1] == 1 and length(columns) >= 8:
            break
        _, stride, n = levels.pop()
        columns.insert(0, (n, stride))
    levels.sort(key=lambda level: -abs(level[1]))
    height, width = math.prod(n for _, _, n in levels), length(columns)
    axes = encode(
        [merged((n, t) for t, _, n in levels), merged((n, s) for _, s, n in levels), merged(columns)]
    )
    span = min(width, 16 * BLOCK)
    band = -(-threads.rows_to_share(height, span) // 16) * 16
    tasks = -(-height // band) * -(-width // span)
    return _copy, tasks, axes, np.array([height, width, band, span, 64])


def head(x: np.ndarray) -> np.ndarray:
    """An array that starts where `x` does, and has the one type that kernels are compiled for."""
    flags = x.flags
    first = x.ravel() if flags.c_contiguous else x[(0,) * (x.ndim - 1)][:1]
    if not flags.writeable:  # kernels never write to their inputs, but Numba would compile again
        first = np.asarray(memory.Alias(first, first))
    return first


def pitch_of(x: np.ndarray) -> int:
    """The step from each row along the last axis to the next, if there is one such step. Otherwise 0."""
    if x.flags.c_contiguous:
        return int(x.shape[-1])
    *levels, (count, step) = zip(x.shape, (stride // x.itemsize for stride in x.strides))
    rows = merged(levels)
    return rows[0][1] if len(rows) == 1 and rows[0][1] >= count and (step == 1 or count == 1) else 0


def as_floats(x: np.ndarray) -> np.ndarray:
    """Bits are only moved, so the kernels for floats serve for all words."""
    return x.view(np.float32) if x.itemsize == 4 else x


def _is_small(x: np.ndarray) -> bool:
    """Whether NumPy would be done before a kernel had begun. Played back, the kernel begins sooner."""
    return x.size < (1 if recording.current.tape else 4096)


def copy(to: np.ndarray, source: np.ndarray) -> None:
    """`to[...] = source`, for equal shapes."""
    if not to.size:
        return
    if _is_small(to) or to.dtype != source.dtype or to.dtype.char not in _STORED:
        recording.perform(np.copyto, to, source, "unsafe")
        return
    to, source = as_floats(to), as_floats(source)
    function, tasks, axes, sizes = _copy_plan(to.shape, to.strides, source.strides, to.itemsize)
    threads.run(function, tasks, head(to), head(source), axes, sizes)


def copied(x: np.ndarray) -> np.ndarray:
    result = memory.empty(x.shape, x.dtype)
    copy(result, x)
    return result


def contiguous(x: np.ndarray) -> np.ndarray:
    flags = x.flags
    return x if flags.c_contiguous and flags.writeable else copied(x)


@kernel
def _clear(queue: int, x: Any, value: Any, axes: Any, height: int, width: int, band: int, span: int) -> None:
    row, across = table(1), (width + span - 1) // span
    for task in claim(queue):
        top, left = task // across * band, task % across * span
        for i in range(top, min(top + band, height)):
            offsets(row, axes, np.int64(0), i, np.int64(1))
            fill(at(x, row[0] + left), value, min(span, width - left))


@functools.lru_cache(maxsize=4096)
def _clear_plan(shape: Shape, strides: Shape, itemsize: int) -> tuple[Any, ...]:
    levels = merged(sorted(zip(shape, (s // itemsize for s in strides)), key=lambda level: -level[1]))
    width = levels.pop()[0] if levels[-1][1] == 1 else 1
    height, span = length(levels), min(width, 4 * threads.GRAIN)
    band = threads.rows_to_share(height, max(span // 4, 16))
    return -(-height // band) * -(-width // span), encode([merged(levels)]), height, width, band, span


@functools.lru_cache(maxsize=256)
def with_bits(bits: int, itemsize: int) -> np.ndarray:
    return np.array([bits], f"u{itemsize}")


def clear(x: np.ndarray, bits: int = 0) -> None:
    """Fill `x` with zeros, or with the value that has those `bits`."""
    value = with_bits(bits, x.itemsize).view(x.dtype)
    if _is_small(x):
        x[...] = value[0]
        return
    tasks, *way = _clear_plan(x.shape, x.strides, x.itemsize)
    threads.run(_clear, tasks, head(as_floats(x)), as_floats(value), *way)


def zeros(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    result = memory.empty(shape, dtype)
    clear(result)
    return result


def channels_last(x: np.ndarray) -> np.ndarray:
    """A view of N x C x spatial... as N x spatial... x C."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: np.ndarray) -> np.ndarray:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def pixels(x: np.ndarray) -> np.ndarray:
    """N x C x spatial... as a contiguous N x spatial... x C, which it usually is already."""
    return contiguous(channels_last(x))
