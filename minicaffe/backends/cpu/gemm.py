"""One matrix product for every layer.

Each operand is a NumPy view whose axes fall into three runs: batch, rows, columns. The kernel looks rows
and columns up in tables of offsets, so a transposed matrix or a convolution's patches cost no copy.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel, routine
from minicaffe.backends.cpu.pointwise import add_up
from minicaffe.backends.cpu.simd import LANES, at, move, table
from minicaffe.backends.cpu.strided import (
    Axis,
    clear,
    copy,
    copy_block,
    encode,
    head,
    length,
    merged,
    offsets,
)
from minicaffe.backends.cpu.tasks import claim, workspace
from minicaffe.backends.cpu.tile import ROWS, tile
from minicaffe.backends.ops import Shape

STRIP = 2 * ROWS  # the width in which a transposed A is copied
MOST_ROWS, MOST_DEPTH, MOST_COLUMNS = 384, 1024, 1024  # in one block
ROW_TABLE = MOST_ROWS + ROWS
BLOCK_FLOATS = 1 << 16  # of B, which stays in the second-level cache
UNCUT_DEPTH = 512  # with packed panels, sums this long are never cut into blocks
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
        clear(target[..., whole, :])
        copy(target[..., whole, :rest], view[..., whole * LANES :])
    return Panels(out.reshape(*out.shape[: lead + 1], -1, LANES))


@routine
def _gather(to: Any, pitch: int, source: Any, rows: Any, depth: int, columns: Any, width: int) -> None:
    """Copy a block into strips that are `pitch` columns wide, with a spare row after each."""
    steps, whole = table(MOST_DEPTH), table(MOST_COLUMNS)
    for k in range(depth):
        steps[k] = k * pitch
    for j in range(0, width, pitch):
        whole[j] = j + pitch <= width
        for i in range(1, min(pitch, width - j)):
            whole[j] &= columns[j + i] == columns[j] + i
        if not whole[j]:
            copy_block(
                at(to, j * (depth + 1)), steps, source, rows, depth, at(columns, j), min(pitch, width - j)
            )
    for near in range(0, depth, 8):  # a few rows at a time, each from end to end
        for j in range(0, width, pitch):
            if whole[j]:
                strip, start = at(to, j * (depth + 1)), at(source, columns[j])
                for k in range(near, min(depth, near + 8)):
                    if pitch == LANES:
                        move(at(strip, k * LANES), at(start, rows[k]), LANES)
                    else:
                        move(at(strip, k * STRIP), at(start, rows[k]), STRIP)


@kernel
def _multiply(
    queue: int,
    a: Any,
    b: Any,
    c: Any,
    bias: Any,
    axes: Any,
    sizes: Any,
    slope: float,
    add: bool,
) -> None:
    scratch = workspace(queue, a)
    m, n, k, block_m, block_n, block_k = sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]
    part_k, part_step, panel_step, copies_a = sizes[6], sizes[7], sizes[8], sizes[9]
    a_rows, c_rows, copied_rows = table(ROW_TABLE), table(ROW_TABLE), table(ROW_TABLE)
    a_depths, b_depths, copied_depths = table(MOST_DEPTH), table(MOST_DEPTH), table(MOST_DEPTH)
    b_columns, starts = table(MOST_COLUMNS), table(3)
    b_block, a_block = at(scratch, 0), at(scratch, 3 * BLOCK_FLOATS)
    for i in range(block_k if copies_a else 0):
        copied_depths[i] = i * STRIP
    down, across = (m + block_m - 1) // block_m, (n + block_n - 1) // block_n
    batches, one = sizes[10], np.int64(1)
    for task in claim(queue):
        part, rest = divmod(task, down * across * batches)
        row_block, rest = divmod(rest, across * batches) if sizes[11] else (rest % down, rest // down)
        batch, top, left = rest // across, row_block * block_m, rest % across * block_n
        height, width = min(block_m, m - top), min(block_n, n - left)
        offsets(starts, axes, A_BATCH, batch, one)
        offsets(at(starts, 1), axes, B_BATCH, batch, one)
        offsets(at(starts, 2), axes, C_BATCH, batch, one)
        offsets(a_rows, axes, A_ROWS, top, height)
        offsets(c_rows, axes, C_ROWS, top, height)
        for i in range(height, height + ROWS):  # a tile that hangs over the edge repeats the last row
            a_rows[i], c_rows[i] = a_rows[height - 1], c_rows[height - 1]
        if not panel_step:
            offsets(b_columns, axes, B_COLUMNS, left, width)
        a_start, b_start, out = at(a, starts[0]), at(b, starts[1]), at(c, starts[2] + part * part_step + left)
        first, last = part * part_k, min(k, (part + 1) * part_k)
        for near in range(first, last, block_k):
            depth = min(block_k, last - near)
            offsets(a_depths, axes, A_DEPTH, near, depth)
            source, rows, depths = a_start, a_rows, a_depths
            if copies_a:
                _gather(a_block, np.int64(STRIP), a_start, a_depths, depth, a_rows, height)
                for i in range(height + ROWS):
                    row = min(i, height - 1)
                    copied_rows[i] = (row - row % STRIP) * (depth + 1) + row % STRIP
                source, rows, depths = a_block, copied_rows, copied_depths
            if panel_step:
                panels, step = at(b_start, left // LANES * panel_step + near * LANES), panel_step
            else:
                offsets(b_depths, axes, B_DEPTH, near, depth)
                _gather(b_block, np.int64(LANES), b_start, b_depths, depth, b_columns, width)
                panels, step = b_block, (depth + 1) * LANES
            biased, adds, leak = (
                len(bias) > 0 and near == first,
                add or near > first,
                slope if near + depth == k else 1.0,
            )
            for i in range(0, height, ROWS):
                for j in range(0, width, LANES):
                    tile(
                        (at(out, j), at(c_rows, i), width - j),
                        (source, at(rows, i), depths, depth),
                        at(panels, j // LANES * step),
                        (at(bias, batch * n + left + j), biased, adds, leak),
                        (),
                    )


Layout = tuple[Shape, Shape, int, int]  # a view's shape and strides, and how its axes are shared out


def _axes(layout: Layout, itemsize: int) -> list[Axis]:
    shape, strides, batch, rows = layout
    levels = [(n, stride // itemsize) for n, stride in zip(shape, strides)]
    return [merged(part) for part in (levels[:batch], levels[batch : batch + rows], levels[batch + rows :])]


def even(total: int, most: int, unit: int = 1) -> int:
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
    copies_a = (
        abs(a_depth[-1][1]) * min(n, 1024) >= BLOCK_FLOATS and a_rows[-1][1] == 1 and a_rows[-1][0] >= LANES
    )
    parts = 1
    if divisible:  # a small result of long sums, as weight gradients are, is summed in parts
        parts = max(1, min(16 // (batch * -(-m // 192) * -(-n // 256)), k // 512))
    part_k = -(-k // parts)
    parts = -(-k // part_k)
    block_k = even(
        part_k, 256 if copies_a or not packed else min(MOST_DEPTH, max(UNCUT_DEPTH, BLOCK_FLOATS // n))
    )
    block_n = even(n, min(MOST_COLUMNS, (1 if packed else 2) * BLOCK_FLOATS // block_k), LANES)
    block_m = even(m, MOST_ROWS if copies_a or not packed else 192, STRIP)

    # Each thread keeps to its own images, or else to its own weights: lines move slowly between cores.
    by_rows = packed and m > n

    def tasks() -> int:
        return batch * parts * -(-m // block_m) * -(-n // block_n)

    while (
        workers > 1
        and tasks() < (16 if packed else 6) * workers
        and block_m * block_n * part_k > 2 * TASK_WORK
    ):
        if block_n > 2 * LANES and block_n > block_m:
            block_n = even(n, block_n // 2 + LANES - 1, LANES)
        elif block_m > 2 * ROWS:
            block_m = even(m, block_m // 2 + STRIP - 1, STRIP)
        else:
            break
    panel_step = b[1][b[2]] // itemsize if packed else 0
    sizes = [m, n, k, block_m, block_n, block_k, part_k, batch * m * n, panel_step, copies_a, batch, by_rows]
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
        if not add:
            clear(out)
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
        add_up(parts, out)
