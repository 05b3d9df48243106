"""One matrix product for every layer.

Each operand is a NumPy view whose axes fall into three runs: batch, rows, columns. The kernel looks rows
and columns up in tables of offsets, so a transposed matrix or a convolution's patches cost no copy.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minicaffe.backends import thread_count
from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel
from minicaffe.backends.cpu.simd import (
    INT64,
    LANES,
    Emitter,
    at,
    emitted,
    load,
    prefetch,
    rectify,
    store,
    table,
)
from minicaffe.backends.cpu.strided import Axis, copy, copy_block, encode, head, length, merged, offsets
from minicaffe.backends.cpu.threads import claim
from minicaffe.backends.ops import Shape

ROWS = 6  # of the register tile: with two registers a row, it fills all sixteen of AVX2's
MOST_ROWS, MOST_DEPTH, MOST_COLUMNS = 384, 1024, 1024  # in one block
ROW_TABLE = MOST_ROWS + 2 * ROWS
BLOCK_FLOATS = 1 << 16  # of B, which stays in the second-level cache
TASK_WORK = 1 << 18  # multiplications that are worth a task

A_BATCH, A_ROWS, A_DEPTH, B_BATCH, B_DEPTH, B_COLUMNS, C_BATCH, C_ROWS = map(np.int64, range(8))


class Matrices(NamedTuple):
    """A stack of matrices. The axes of `view` after those for the batch and the rows are the columns."""

    view: np.ndarray
    batch_axes: int = 0
    row_axes: int = 1


class Panels(NamedTuple):
    """Right-hand matrices, cut into the panels that the kernel reads: batch... x panel x row x LANES."""

    view: np.ndarray


def pack(b: Matrices) -> Panels:
    """Cut up matrices whose columns are the last axis alone."""
    view, lead = b.view, b.batch_axes
    whole, rest = divmod(view.shape[-1], LANES)
    out = memory.empty((*view.shape[:lead], whole + (rest > 0), *view.shape[lead:-1], LANES), view.dtype)
    target = out.transpose(*range(lead), *range(lead + 1, out.ndim - 1), lead, out.ndim - 1)
    copy(target[..., :whole, :], view[..., : whole * LANES].reshape(*view.shape[:-1], whole, LANES))
    if rest:
        target[..., whole, :] = 0
        copy(target[..., whole, :rest], view[..., whole * LANES :])
    return Panels(out.reshape(*out.shape[: lead + 1], -1, LANES))


@intrinsic
def tile(_: Any, out: Any, a: Any, rows: Any, depths: Any, depth: Any, b: Any, width: Any, ahead: Any) -> Any:
    """out[r, j] = sum over k of a[rows[r] + depths[k]] b[k, j], for ROWS rows and one panel, in registers.

    Meanwhile it fetches the two rows of `a` that `ahead` lists.
    """

    def emit(e: Emitter) -> None:
        b = e.builder
        starts = [e.pointer(1, b.load(e.pointer(2, INT64(r)))) for r in range(ROWS)]
        coming = [e.pointer(1, b.load(e.pointer(7, INT64(r)))) for r in range(2)]

        def product(lanes: int) -> None:
            kind = ir.VectorType(starts[0].type.pointee, lanes)
            sums = [cgutils.alloca_once_value(b, ir.Constant(kind, None)) for _ in starts]

            def step(k: Any) -> Any:
                offset, row = b.load(e.pointer(3, k)), e.load(e.pointer(5, b.mul(k, INT64(LANES))), lanes)
                for start, slot in zip(starts, sums):
                    factor = e.splat(b.load(b.gep(start, [offset])), lanes)
                    b.store(e.math("fmuladd", factor, row, b.load(slot)), slot)
                return offset

            bulk = b.and_(e.integer(4), INT64(-8))
            with cgutils.for_range_slice(b, INT64(0), bulk, INT64(8)) as (k, _):
                offset = [step(b.add(k, INT64(i))) for i in range(8)][-1]
                for start in coming:
                    e.prefetch(b.gep(start, [offset]))
            with cgutils.for_range_slice(b, bulk, e.integer(4), INT64(1)) as (k, _):
                step(k)
            for r, slot in enumerate(sums):
                e.store(e.pointer(0, INT64(r * LANES)), b.load(slot))

        with b.if_else(b.icmp_signed(">", e.integer(6), INT64(LANES // 2))) as (wide, narrow):
            with wide:
                product(LANES)
            with narrow:
                product(LANES // 2)

    return emitted(types.void, (out, a, rows, depths, depth, b, width, ahead), emit)


@kernel
def _multiply(
    queue: Any,
    scratch: Any,
    a: Any,
    b: Any,
    c: Any,
    bias: Any,
    axes: Any,
    sizes: Any,
    slope: float,
    add: bool,
) -> None:
    m, n, k, block_m, block_n, block_k = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
    part_k, part_step, panel_step, copies_a = sizes[6], sizes[7], sizes[8], sizes[9]
    a_rows, c_rows = table(ROW_TABLE), table(MOST_ROWS)
    a_depths, b_depths, steps = table(MOST_DEPTH), table(MOST_DEPTH), table(MOST_DEPTH)
    b_columns, copied_rows, starts = table(MOST_COLUMNS), table(ROW_TABLE), table(3)
    sums, b_block = at(scratch, 0), at(scratch, ROWS * LANES)
    a_block = at(b_block, 2 * BLOCK_FLOATS)
    for i in range(block_k):
        steps[i] = i * LANES
    down, across, parts = (
        (m + block_m - 1) // block_m,
        (n + block_n - 1) // block_n,
        (k + part_k - 1) // part_k,
    )
    one, room = np.int64(1), (block_k + 1) * LANES
    for task in claim(queue):
        top, left = task % down * block_m, task // down % across * block_n
        part, batch = task // (down * across) % parts, task // (down * across * parts)
        height, width = min(block_m, m - top), min(block_n, n - left)
        offsets(starts, axes, A_BATCH, batch, one)
        offsets(at(starts, 1), axes, B_BATCH, batch, one)
        offsets(at(starts, 2), axes, C_BATCH, batch, one)
        offsets(a_rows, axes, A_ROWS, top, height)
        offsets(c_rows, axes, C_ROWS, top, height)
        for i in range(height + 2 * ROWS):  # a tile that hangs over the edge repeats the last row
            row = min(i, height - 1)
            a_rows[i] = a_rows[row]
            copied_rows[i] = row // LANES * room + row % LANES
        if not panel_step:
            offsets(b_columns, axes, B_COLUMNS, left, width)
        out = at(c, starts[2] + part * part_step + left)
        first, last = part * part_k, min(k, (part + 1) * part_k)
        for near in range(first, last, block_k):
            depth = min(block_k, last - near)
            offsets(a_depths, axes, A_DEPTH, near, depth)
            source, rows, depths = at(a, starts[0]), a_rows, a_depths
            if copies_a:
                for i in range(0, height, LANES):
                    to = at(a_block, i // LANES * room)
                    copy_block(to, steps, source, a_depths, depth, at(a_rows, i), min(LANES, height - i))
                source, rows, depths = a_block, copied_rows, steps
            if panel_step:
                panels, step = at(b, starts[1] + left // LANES * panel_step + near * LANES), panel_step
            else:
                offsets(b_depths, axes, B_DEPTH, near, depth)
                for j in range(0, width, LANES):
                    to = at(b_block, j // LANES * room)
                    copy_block(
                        to, steps, at(b, starts[1]), b_depths, depth, at(b_columns, j), min(LANES, width - j)
                    )
                panels, step = b_block, room
            adds, finishes = add or near > first, near + depth == k
            for i in range(0, height, ROWS):
                count, ahead = min(ROWS, height - i), 0
                for j in range(0, width, LANES):
                    for r in range(count):
                        prefetch(out, c_rows[i + r] + j)
                    panel = at(panels, j // LANES * step)
                    tile(
                        sums, source, at(rows, i), depths, depth, panel, width - j, at(rows, i + ROWS + ahead)
                    )
                    ahead = min(ahead + 2, ROWS - 2)
                    for r in range(count):
                        value = load(sums, r * LANES, LANES)
                        if adds:
                            value += load(out, c_rows[i + r] + j, width - j)
                        if finishes and len(bias):
                            value += load(bias, batch * n + left + j, width - j)
                        if finishes and slope != 1:
                            value = rectify(value, slope)
                        store(out, c_rows[i + r] + j, width - j, value)


Layout = tuple[Shape, Shape, int, int]  # a view's shape and strides, and how its axes are shared out


def _axes(layout: Layout, itemsize: int) -> list[Axis]:
    shape, strides, batch, rows = layout
    levels = [(n, stride // itemsize) for n, stride in zip(shape, strides)]
    return [merged(part) for part in (levels[:batch], levels[batch : batch + rows], levels[batch + rows :])]


def _even(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal blocks of at most `most`, in whole units."""
    units, most_units = -(-total // unit), max(most // unit, 1)
    return -(-units // -(-units // most_units)) * unit


class _Plan(NamedTuple):
    tasks: int
    parts: int
    axes: np.ndarray
    sizes: np.ndarray


@functools.lru_cache(maxsize=4096)
def _plan(
    a: Layout, b: Layout, c: Layout, itemsize: int, packed: bool, divisible: bool, workers: int
) -> _Plan:
    """Cut the product into tasks. Only the depth's cuts affect rounding, and they ignore `workers`."""
    (a_batch, a_rows, a_depth), (c_batch, c_rows, c_columns) = _axes(a, itemsize), _axes(c, itemsize)
    b_batch, b_depth, b_columns = _axes(b, itemsize)
    batch, m, n, k = length(c_batch), length(c_rows), length(c_columns), length(a_depth)
    b_size = (length(b_columns) // LANES, n) if packed else (length(b_depth), length(b_columns))
    assert c_columns == [(n, 1)] and (length(a_batch), length(b_batch)) == (batch, batch)
    assert length(a_rows) == m and b_size == (k, n) and (not packed or length(b_depth) * LANES >= n)
    # Walking down a column of a wide matrix would use a few cache sets and one value of each line.
    copies_a = abs(a_depth[-1][1]) >= 64 and a_rows[-1][1] == 1 and a_rows[-1][0] >= LANES
    parts = 1
    if divisible:  # a small result of long sums, as weight gradients are, is summed in parts
        parts = max(1, min(16 // (batch * -(-m // 192) * -(-n // 256)), k // 512))
    part_k = -(-k // parts)
    parts = -(-k // part_k)
    block_k = _even(part_k, 256 if copies_a or not packed else min(MOST_DEPTH, max(512, BLOCK_FLOATS // n)))
    block_n = _even(n, min(MOST_COLUMNS, BLOCK_FLOATS // block_k), LANES)
    block_m = _even(m, MOST_ROWS if copies_a or not packed else 192, ROWS)

    def tasks() -> int:
        return batch * parts * -(-m // block_m) * -(-n // block_n)

    while workers > 1 and tasks() < 6 * workers and block_m * block_n * part_k > 2 * TASK_WORK:
        if block_n > 2 * LANES and block_n > block_m:
            block_n = _even(n, block_n // 2 + LANES - 1, LANES)
        elif block_m > 2 * ROWS:
            block_m = _even(m, block_m // 2 + ROWS - 1, ROWS)
        else:
            break
    panel_step = b[1][b[2]] // itemsize if packed else 0
    sizes = [m, n, k, block_m, block_n, block_k, part_k, batch * m * n, panel_step, copies_a]
    axes = encode([a_batch, a_rows, a_depth, b_batch, b_depth, b_columns, c_batch, c_rows])
    return _Plan(tasks(), parts, axes, np.array(sizes, np.int64))


def multiply(
    a: Matrices,
    b: Matrices | Panels,
    c: Matrices,
    bias: np.ndarray | None = None,
    slope: float | None = None,
    add: bool = False,
) -> None:
    """c = relu(a b + bias), or with `add`, c += a b. The columns of `c` must be consecutive in memory."""
    out = c.view
    if not out.size:
        return
    if not a.view.size:
        out[...] = out if add else 0
        return
    packed = isinstance(b, Panels)
    plan = _plan(
        (a.view.shape, a.view.strides, a.batch_axes, a.row_axes),
        (b.view.shape, b.view.strides, *((b.view.ndim - 3, 1) if packed else b[1:])),
        (out.shape, out.strides, c.batch_axes, c.row_axes),
        out.itemsize,
        packed,
        bias is None and slope is None and not add and out.flags.c_contiguous,
        thread_count(),
    )
    parts = out if plan.parts == 1 else memory.empty((plan.parts, *out.shape), out.dtype)
    first = head(parts)
    epilogue = (
        first[:0] if bias is None else bias,
        plan.axes,
        plan.sizes,
        1.0 if slope is None else slope,
        add,
    )
    threads.run(_multiply, plan.tasks, head(a.view), head(b.view), first, *epilogue)
    if plan.parts > 1:
        parts.sum(axis=0, out=out)
