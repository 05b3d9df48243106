"""One matrix product for every layer.

Each operand is a NumPy view whose axes fall into three runs: batch, rows, columns. The kernel looks rows
and columns up in tables of offsets, so a transposed matrix or a convolution's patches cost no copy.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.elementwise.pointwise import add_up
from minicaffe.backends.cpu.products import sparse
from minicaffe.backends.cpu.products.tile import ROWS, tile
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel, subroutine
from minicaffe.backends.cpu.runtime.simd import LANES, at, move, prefetch, table
from minicaffe.backends.cpu.runtime.strided import (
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
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.ops import Shape

STRIP = 2 * ROWS  # the width in which a transposed A is copied
MOST_ROWS, MOST_DEPTH, MOST_COLUMNS = 384, 1024, 1024  # in one block
ROW_TABLE = MOST_ROWS + ROWS
BLOCK_FLOATS = 1 << 16  # of B, which stays in the second-level cache
UNCUT_DEPTH = 512  # with packed panels, sums this long are never cut into blocks
TASK_WORK = 1 << 18  # multiplications that are worth a task
A_PLACE, PARTIAL_PLACE, MASKS_PLACE = (
    5 * BLOCK_FLOATS // 2,
    6 * BLOCK_FLOATS,
    7 * BLOCK_FLOATS,
)  # in the workspace
NEVER, IN_PLACE, BY_COPY = range(3)  # how zeros in A can be skipped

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


@subroutine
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


@subroutine
def _dense(result: Any, left: Any, right: Any, finish: Any, coming: Any, first: int) -> None:
    """One block of the product, from column `first` on. Meanwhile it fetches what is `coming`.

    coming: (the next A, its size, the next B, its size for each panel, the step from panel to panel)
    """
    (c, c_rows, height, width), (a, a_rows, depths, depth), (panels, step) = result, left, right
    (bias, biased, adds, slope), (a_next, a_size, b_next, b_size, b_step) = finish, coming
    down, across = (height + ROWS - 1) // ROWS, (width + LANES - 1) // LANES
    a_each, b_each = (a_size // (down * across) + 15) & -16, (b_size // down + 15) & -16
    for i in range(0, height, ROWS):
        for j in range(first, width, LANES):
            for line in range(0, a_each, 16):
                prefetch(a_next, line, 16)
            for line in range(0, b_each, 16):
                prefetch(b_next, j // LANES * b_step + i // ROWS * b_each + line, 16)
            a_next = at(a_next, a_each)
            tile(
                (at(c, j), at(c_rows, i), width - j),
                (a, at(a_rows, i), depths, depth),
                (at(panels, j // LANES * step), LANES),
                (at(bias, j), biased, adds, slope),
                (),
            )


@subroutine
def _sparse(result: Any, left: Any, right: Any, finish: Any, coming: Any, room: Any) -> None:
    """The same, for the block's whole strips. Each row of `left` must be consecutive in memory."""
    (c, c_rows, height, width), (a, a_rows, _, depth), (panels, step) = result, left, right
    (bias, biased, adds, slope), (a_next, a_size, b_next, b_size, b_step) = finish, coming
    strips, turns = width // sparse.WIDTH, height * ((depth + sparse.CHUNK - 1) // sparse.CHUNK)
    a_each, b_each, (masks, partial) = a_size // (strips * turns), b_size // turns, room
    sparse.mark(masks, a, a_rows, height, depth)
    for strip in range(strips):
        j, b = strip * sparse.WIDTH, at(b_next, 4 * strip * b_step)
        b_runs = b, b_each, at(b, b_step), b_each, at(b, 2 * b_step), b_each, at(b, 3 * b_step), b_each
        sparse.strip(
            (at(c, j), c_rows, height, partial),
            (a, a_rows, masks, depth),
            (at(panels, j // LANES * step), step),
            (at(bias, j), biased, adds, slope),
            (at(a_next, strip * turns * a_each), a_each) + b_runs,
        )


class _Sizes(NamedTuple):
    m: int
    n: int
    k: int
    batches: int
    block_m: int
    block_n: int
    block_k: int
    part_k: int  # of the sums that are added up afterwards
    panel_step: int  # 0 unless B is packed
    copies_a: int
    by_rows: int  # whether consecutive tasks share rows, and not columns
    skips: int
    a_runs: int  # whether each block of A is one run of memory, which the next block's continues
    b_runs: int  # the same for B; or, if it is packed, whether it will not be in the cache


@kernel
def _multiply(
    queue: int, a: Any, b: Any, c: Any, bias: Any, axes: Any, sizes: Any, slope: float, add: bool
) -> None:
    m, n, k, batches, block_m, block_n, block_k, part_k = sizes[:8]
    panel_step, copies_a, by_rows, skips, a_runs, b_runs = sizes[8:]
    a_rows, c_rows, copied_rows = table(ROW_TABLE), table(ROW_TABLE), table(ROW_TABLE)
    a_depths, b_depths, copied_depths = table(MOST_DEPTH), table(MOST_DEPTH), table(MOST_DEPTH)
    counting, b_columns, starts = table(MOST_DEPTH), table(MOST_COLUMNS), table(3)
    b_block, a_block = workspace(queue, a), at(workspace(queue, a), A_PLACE)
    room = at(workspace(queue, axes), MASKS_PLACE), at(b_block, PARTIAL_PLACE)
    for i in range(block_k if copies_a or skips else 0):
        counting[i], copied_depths[i] = i, i * STRIP
    down, across, one = (m + block_m - 1) // block_m, (n + block_n - 1) // block_n, np.int64(1)
    for task in claim(queue):
        part, rest = divmod(task, down * across * batches)
        row_block, rest = divmod(rest, across * batches) if by_rows else (rest % down, rest // down)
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
        a_start, b_start = at(a, starts[0]), at(b, starts[1])
        result = at(c, starts[2] + part * batches * m * n + left), c_rows, height, width
        first, last = part * part_k, min(k, (part + 1) * part_k)
        for near in range(first, last, block_k):
            depth = min(block_k, last - near)
            offsets(a_depths, axes, A_DEPTH, near, depth)
            strips = width // sparse.WIDTH if skips and height >= sparse.FEWEST_ROWS else 0
            if strips and not sparse.pays(a_start, a_rows, height, a_depths, depth):
                strips = 0
            factors = a_start, a_rows, a_depths, depth
            if strips and skips == IN_PLACE:
                factors = at(a_start, near), a_rows, counting, depth
            elif strips:
                for i in range(height + ROWS):
                    copied_rows[i] = min(i, height - 1) * (depth + 16)
                copy_block(a_block, copied_rows, a_start, a_rows, height, a_depths, depth)
                factors = a_block, copied_rows, counting, depth
            elif copies_a:
                _gather(a_block, np.int64(STRIP), a_start, a_depths, depth, a_rows, height)
                for i in range(height + ROWS):
                    row = min(i, height - 1)
                    copied_rows[i] = (row - row % STRIP) * (depth + 1) + row % STRIP
                factors = a_block, copied_rows, copied_depths, depth
            if panel_step:
                panels = at(b_start, left // LANES * panel_step + near * LANES), panel_step
            else:
                offsets(b_depths, axes, B_DEPTH, near, depth)
                _gather(b_block, np.int64(LANES), b_start, b_depths, depth, b_columns, width)
                panels = b_block, (depth + 1) * LANES
            biased, leak = len(bias) > 0 and near == first, slope if near + depth == k else 1.0
            finish = at(bias, batch * n + left), biased, add or near > first, leak
            a_size, b_size = a_runs * height * depth, b_runs * depth * LANES
            b_next, b_step = at(b_start, (near + depth) * n), depth * LANES
            if panel_step:  # of the row blocks that share the panels, one fetches the next
                b_next, b_step = at(panels[0], depth * LANES), panel_step
                if near + depth < k:
                    b_size *= top == 0
                else:
                    b_size *= top + height == m
                    offsets(starts, axes, B_BATCH, batch + (left + width) // n, one)
                    b_next = at(b, starts[0] + (left + width) % n // LANES * panel_step)
            coming = at(a_start, a_rows[0] + a_depths[0] + a_size), a_size, b_next, b_size, b_step
            if strips:
                _sparse(result, factors, panels, finish, coming, room)
            if strips * sparse.WIDTH < width:
                _dense(result, factors, panels, finish, coming, strips * sparse.WIDTH)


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
    sizes: Shape


@functools.lru_cache(maxsize=4096)
def _plan(
    a: Layout,
    b: Layout,
    c: Layout,
    itemsize: int,
    packed: bool,
    divisible: bool,
    has_zeros: bool,
    workers: int,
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
    skips = NEVER
    if has_zeros and n >= sparse.WIDTH and m >= sparse.FEWEST_ROWS:
        runs = [count for count, step in (a_rows[-1], a_depth[-1]) if step == 1]
        skips = IN_PLACE if a_depth == [(k, 1)] else BY_COPY if max(runs, default=0) >= 16 else NEVER
    unit = sparse.WIDTH if skips else LANES
    parts = 1
    if divisible:  # a small result of long sums, as weight gradients are, is summed in parts
        parts = max(1, min(16 // (batch * -(-m // 192) * -(-n // 256)), k // 512))
    part_k = -(-k // parts)
    parts = -(-k // part_k)
    block_k = even(
        part_k, 256 if copies_a or not packed else min(MOST_DEPTH, max(UNCUT_DEPTH, BLOCK_FLOATS // n))
    )
    block_n = even(n, min(MOST_COLUMNS, (1 if packed else 2) * BLOCK_FLOATS // block_k), unit)
    block_m = even(m, MOST_ROWS if copies_a or not packed else 192, STRIP)

    # Each thread keeps to its own images, or else to its own weights: lines move slowly between cores.
    by_rows = packed and m > n
    streams = packed and not by_rows and batch * k * n > BLOCK_FLOATS  # few rows meet weights from memory

    def tasks() -> int:
        return batch * parts * -(-m // block_m) * -(-n // block_n)

    while (
        workers > 1
        and tasks() < (8 if packed else 3) * workers
        and block_m * block_n * part_k > 2 * TASK_WORK
    ):
        # Each block of columns would transpose A again.
        if block_n > max(2 * LANES, unit) and block_n > block_m * (4 if skips == BY_COPY else 1):
            block_n = even(n, block_n // 2 + unit - 1, unit)
        elif block_m > 2 * ROWS and (not streams or tasks() % workers or n % block_n):
            block_m = even(m, block_m // 2 + STRIP - 1, STRIP)
        else:
            break
    panel_step = b[1][b[2]] // itemsize if packed else 0
    a_runs = (a_rows == [(m, k)] and block_k == k <= 256) or (a_depth == [(k, m)] and block_m >= m)
    b_runs = streams if packed else b_depth == [(k, n)] and block_n >= n
    choices = map(int, (copies_a, by_rows, skips, a_runs, b_runs))
    sizes = _Sizes(m, n, k, batch, block_m, block_n, block_k, part_k, panel_step, *choices)
    axes = encode([a_batch, a_rows, a_depth, b_batch, b_depth, b_columns, c_batch, c_rows])
    return _Plan(tasks(), parts, axes, tuple(sizes))


def multiply(
    a: Matrices,
    b: Matrices | Panels,
    c: Matrices,
    bias: np.ndarray | None = None,
    slope: float | None = None,
    add: bool = False,
    has_zeros: bool = True,
) -> None:
    """c = relu(a b + bias), or with `add`, c += a b. The columns of `c` must be consecutive in memory.

    Without `has_zeros`, it does not look for zeros in `a`.
    """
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
        has_zeros,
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
