"""The kernel of the matrix product C = A B, where A is m x k and B is k x n.

A task is one block of C. It walks along k a block at a time: it finds that block of A and of B, copying
them only where they would be slow to read in place, and multiplies them a register tile at a time.
Blocks are passed round as tuples of pointers and tables of offsets:

    partial (the sums of earlier terms, each row's offset, height, width, whether there are any)
    left    (a, each row's offset, each term's offset, depth)
    right   (the first panel of LANES columns, the step to the next)
    result  (whether these terms are the last, c, the block's index in it, each row's offset, its channel)

Factors are words, as in `dot.py`. The exception is a product of two bfloat16 matrices that are not packed,
whose terms are paired as the blocks are copied.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.cpu.products import sparse
from minicaffe.backends.cpu.products.tile import ROWS, UNROLL, tiles
from minicaffe.backends.cpu.products.words import interleave, pairs_at
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel, subroutine
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, fma, load, move, splat, store, table, total
from minicaffe.backends.cpu.runtime.strided import copy_block, offsets
from minicaffe.backends.cpu.runtime.tasks import claim, workspace

STRIP = 2 * ROWS  # the width in which a transposed A is copied
MOST_ROWS, MOST_DEPTH, MOST_COLUMNS = 384, 1024, 1024  # in one block
ROW_TABLE = MOST_ROWS + ROWS
BLOCK_FLOATS = 1 << 16  # of B, which stays in the second-level cache

# A thread's workspace starts with its copy of B's block. These are the offsets of the rest.
A_COPY = 5 * BLOCK_FLOATS // 2
SPARE = 6 * BLOCK_FLOATS
MASKS = 7 * BLOCK_FLOATS
PARTIAL_SUMS = 8 * BLOCK_FLOATS
ROOM = PARTIAL_SUMS + ROW_TABLE * (MOST_COLUMNS + 2 * LANES)

NEVER, IN_PLACE, BY_COPY = range(3)  # how zeros in A can be skipped
A_BATCH, A_ROWS, A_DEPTH, B_BATCH, B_DEPTH, B_COLUMNS, C_BATCH, C_ROWS = map(np.int64, range(8))  # in `axes`


class Blocking(NamedTuple):
    """How one product is cut up."""

    m: int
    n: int
    k: int
    batches: int
    block_m: int
    block_n: int
    block_k: int
    part_k: int  # terms in each of the partial results that are added up afterwards
    panel_step: int  # 0 unless B is packed
    copies_a: int  # whether A is transposed, and too wide to read where it lies
    by_rows: int  # whether consecutive tasks share rows, and not columns
    skips: int
    a_runs: int  # whether each block of A is one run of memory, which the next block's continues
    b_runs: int  # the same for B; or, if it is packed, whether it will not be in the cache


@inlined
def _is_run(columns: Any, first: int, count: int, width: int) -> bool:
    """Whether there are `count` columns from `first` on, side by side."""
    found = first + count <= width
    for i in range(1, min(count, width - first)):
        found &= columns[first + i] == columns[first] + i
    return found


@subroutine
def _gather(to: Any, pitch: int, source: Any, rows: Any, depth: int, columns: Any, width: int) -> bool:
    """Copy a block into strips that are `pitch` columns wide, with a spare row after each.

    Gives whether the full strips are finite, if they are LANES wide.
    """
    zeros, is_finite = splat(to, 0), True
    steps, whole = table(MOST_DEPTH), table(MOST_COLUMNS)
    for k in range(depth):
        steps[k] = k * pitch
    for j in range(0, width, pitch):
        whole[j] = _is_run(columns, j, pitch, width)
        if not whole[j]:
            copy_block(
                at(to, j * (depth + 1)), steps, source, rows, depth, at(columns, j), min(pitch, width - j)
            )
            if pitch == LANES <= width - j:
                is_finite &= sparse.is_finite(at(to, j * (depth + 1)), depth * LANES)
    for near in range(0, depth, 8):  # a few rows at a time, each from end to end
        for j in range(0, width, pitch):
            if whole[j]:
                strip, start = at(to, j * (depth + 1)), at(source, columns[j])
                for k in range(near, min(depth, near + 8)):
                    if pitch == LANES:
                        values = load(start, rows[k], LANES)
                        store(strip, k * LANES, LANES, values)
                        zeros = fma(values, 0, zeros)
                    else:
                        move(at(strip, k * STRIP), at(start, rows[k]), STRIP)
    return is_finite and bool(total(zeros) == 0)


@subroutine
def _gather_pairs(to: Any, pitch: int, block: Any, spare: Any) -> None:
    """The same, with each two rows as one of words. Columns that lie apart go through `spare` first."""
    source, rows, depth, columns, width = block
    steps, whole, words = table(MOST_DEPTH), table(MOST_COLUMNS), (depth + 1) // 2
    for k in range(depth):
        steps[k] = k * LANES
    for j in range(0, width, pitch):
        whole[j] = _is_run(columns, j, pitch, width)
        if not whole[j]:
            copy_block(spare, steps, source, rows, depth, at(columns, j), min(pitch, width - j))
            for k in range(0, depth, 2):
                _pair(at(to, j * (words + 1) + k // 2 * pitch), pitch, at(spare, k * LANES), LANES, depth - k)
    for near in range(0, depth, 8):
        for j in range(0, width, pitch):
            if whole[j]:
                strip, start = at(to, j * (words + 1)), at(source, columns[j])
                for k in range(near, min(depth, near + 8), 2):
                    step = rows[min(k + 1, depth - 1)] - rows[k]
                    _pair(at(strip, k // 2 * pitch), pitch, at(start, rows[k]), step, depth - k)


@inlined
def _pair(to: Any, pitch: int, source: Any, step: int, rows: int) -> None:
    if pitch == LANES:
        interleave(to, source, step, rows, LANES, LANES)
    else:
        interleave(to, source, step, rows, STRIP, STRIP)


@subroutine
def _dense(partial: Any, left: Any, right: Any, result: Any, finish: Any, coming: Any, first: int) -> None:
    """One block of the product, from column `first` on. Meanwhile it fetches what is `coming`.

    coming: (the next A, its size, the next B, its size for each panel, the step from panel to panel)
    """
    (p, p_rows, height, width, adds), depth, (panels, step) = partial, left[3], right
    (is_last, c, start, c_rows, channel), (a_next, a_size, b_next, b_size, b_step) = result, coming
    turns, skipped = max(depth // UNROLL, 1) * ((height + ROWS - 1) // ROWS), first // LANES
    a_each, b_each = min(-(-a_size * LANES // (width * turns)), 32), min(-(-b_size // turns), 32)
    tiles(
        (at(p, first), p_rows, height, width - first, adds),
        left,
        (at(panels, skipped * step), LANES, step),
        (is_last, c, start + first, c_rows, channel + first),
        finish,
        (a_next, a_each, turns * a_each, at(b_next, skipped * b_step), b_each, b_step),
    )


@subroutine
def _sparse(partial: Any, left: Any, right: Any, result: Any, finish: Any, coming: Any, room: Any) -> None:
    """The same, for the block's whole strips. Each row of `left` must be consecutive in memory."""
    (p, p_rows, height, width, adds), (a, a_rows, _, depth), (panels, step) = partial, left, right
    (is_last, c, start, c_rows, channel), (a_next, a_size, b_next, b_size, b_step) = result, coming
    strips, turns = width // sparse.WIDTH, height * ((depth + sparse.CHUNK - 1) // sparse.CHUNK)
    a_each, b_each, (masks, spare) = a_size // (strips * turns), b_size // turns, room
    sparse.mark(masks, a, a_rows, height, depth)
    for strip in range(strips):
        j, b = strip * sparse.WIDTH, at(b_next, 4 * strip * b_step)
        b_runs = b, b_each, at(b, b_step), b_each, at(b, 2 * b_step), b_each, at(b, 3 * b_step), b_each
        sparse.strip(
            (at(p, j), p_rows, height, adds, spare),
            (a, a_rows, masks, depth),
            (at(panels, j // LANES * step), step),
            (is_last, c, start + j, c_rows, channel + j),
            finish,
            (at(a_next, strip * turns * a_each), a_each) + b_runs,
        )


@inlined
def _locate_task(task: int, cut: Any) -> tuple[int, int, int, int]:
    """Its partial result, its matrix in the batch, and its block's first row and column."""
    down, across = (cut.m + cut.block_m - 1) // cut.block_m, (cut.n + cut.block_n - 1) // cut.block_n
    part, rest = divmod(task, down * across * cut.batches)
    row_block, rest = divmod(rest, across * cut.batches) if cut.by_rows else (rest % down, rest // down)
    return part, rest // across, row_block * cut.block_m, rest % across * cut.block_n


@inlined
def _offset(axes: Any, axis: int, position: int) -> int:
    found = table(1)
    offsets(found, axes, axis, position, np.int64(1))
    return found[0]


@inlined
def _row_offsets(rows: Any, axes: Any, axis: int, first: int, height: int) -> None:
    offsets(rows, axes, axis, first, height)
    for i in range(height, height + ROWS):  # a tile that hangs over the edge repeats the last row
        rows[i] = rows[height - 1]


@inlined
def _copy_as_rows(to: Any, to_rows: Any, left: Any, height: int) -> None:
    """Copy a block of A so that each row is consecutive, as skipping zeros needs."""
    a, a_rows, depths, depth = left
    for i in range(height + ROWS):
        to_rows[i] = min(i, height - 1) * (depth + 16)
    copy_block(to, to_rows, a, a_rows, height, depths, depth)


@inlined
def _strip_rows(rows: Any, height: int, depth: int) -> None:
    """Where the rows of a transposed A start, once it is in strips of STRIP rows, still transposed."""
    for i in range(height + ROWS):
        row = min(i, height - 1)
        rows[i] = (row - row % STRIP) * (depth + 1) + row % STRIP


@inlined
def _next_right(b: Any, right: Any, axes: Any, cut: Any, block: Any, near: int, depth: int) -> Any:
    """What to fetch of the next block of B: its start, its size for each panel, and the panels' step."""
    batch, row, column, height, width = block
    size = cut.b_runs * depth * LANES
    if not cut.panel_step:
        return at(b, _offset(axes, B_BATCH, batch) + (near + depth) * cut.n), size, depth * LANES
    # Of the row blocks that share the panels, only one fetches the next.
    if near + depth < cut.k:
        return at(right[0], depth * LANES), size * (row == 0), cut.panel_step
    later_batches, next_column = divmod(column + width, cut.n)
    start = _offset(axes, B_BATCH, batch + later_batches) + next_column // LANES * cut.panel_step
    return at(b, start), size * (row + height == cut.m), cut.panel_step


@functools.cache
def multiplier(may_copy: bool, pairs: bool) -> Any:
    """The kernel. Unless it `may_copy` blocks and skip zeros, or `pairs` terms, B must be packed."""

    def multiply_blocks(
        queue: int, a: Any, b: Any, c: Any, survey: Any, axes: Any, sizes: Any, finish: Any
    ) -> None:
        """`survey` is of B, if that is packed. It has the type of the floats."""
        cut, scratch = Blocking(*sizes), workspace(queue, survey)
        a_rows, c_rows, p_rows, a_depths = (
            table(ROW_TABLE),
            table(ROW_TABLE),
            table(ROW_TABLE),
            table(MOST_DEPTH),
        )
        p_pitch = (cut.block_n + LANES - 1) // LANES * LANES + 16
        if may_copy or pairs:
            copy_rows, b_depths, b_columns = table(ROW_TABLE), table(MOST_DEPTH), table(MOST_COLUMNS)
            row_depths, strip_depths = table(MOST_DEPTH), table(MOST_DEPTH)  # in the two kinds of copy
            for i in range(cut.block_k):
                row_depths[i], strip_depths[i] = i, i * STRIP
        if may_copy:
            skips = cut.skips and sparse.is_finite(at(survey, 0), len(survey))

        for task in claim(queue):
            part, batch, row, column = _locate_task(task, cut)
            height, width = min(cut.block_m, cut.m - row), min(cut.block_n, cut.n - column)
            _row_offsets(a_rows, axes, A_ROWS, row, height)
            _row_offsets(c_rows, axes, C_ROWS, row, height)
            for i in range(height + ROWS):  # skipping zeros leaves no sums beyond the last row
                p_rows[i] = min(i, height - 1) * p_pitch
            if may_copy or pairs:
                offsets(b_columns, axes, B_COLUMNS, column, 0 if cut.panel_step else width)
            a_matrix, b_matrix = at(a, _offset(axes, A_BATCH, batch)), at(b, _offset(axes, B_BATCH, batch))
            start = _offset(axes, C_BATCH, batch) + part * cut.batches * cut.m * cut.n + column

            first, last = part * cut.part_k, min(cut.k, (part + 1) * cut.part_k)
            for near in range(first, last, cut.block_k):
                depth = min(cut.block_k, last - near)
                offsets(a_depths, axes, A_DEPTH, near, depth)
                partial = at(scratch, PARTIAL_SUMS), p_rows, height, width, near > first
                result = near + depth == last, at(c, 0), start, c_rows, batch * cut.n + column
                if pairs:
                    b_pairs, a_pairs = pairs_at(scratch, 0), pairs_at(scratch, A_COPY)
                    spare, words = at(workspace(queue, a), 2 * SPARE), (depth + 1) // 2
                    offsets(b_depths, axes, B_DEPTH, near, depth)
                    _gather_pairs(
                        b_pairs, np.int64(LANES), (b_matrix, b_depths, depth, b_columns, width), spare
                    )
                    _gather_pairs(
                        a_pairs, np.int64(STRIP), (a_matrix, a_depths, depth, a_rows, height), spare
                    )
                    _strip_rows(copy_rows, height, words)
                    factors = (a_pairs, copy_rows, strip_depths, words), (b_pairs, (words + 1) * LANES)
                    a_size, b_size = cut.a_runs * height * depth, cut.b_runs * depth * LANES
                    next_a = pairs_at(a_matrix, a_rows[0] + a_depths[0] + a_size), a_size // 2
                    next_b = pairs_at(b_matrix, (near + depth) * cut.n), b_size // 2, words * LANES
                    _dense(partial, *factors, result, finish, next_a + next_b, np.int64(0))
                    continue

                left = a_matrix, a_rows, a_depths, depth
                right = at(b_matrix, column // LANES * cut.panel_step + near * LANES), cut.panel_step
                a_size, skipping = cut.a_runs * height * depth, np.int64(0)  # the columns that skip zeros
                coming = (at(a_matrix, a_rows[0] + a_depths[0] + a_size), a_size) + _next_right(
                    b, right, axes, cut, (batch, row, column, height, width), near, depth
                )
                if may_copy:
                    a_copy = at(scratch, A_COPY)
                    if skips and height >= sparse.FEWEST_ROWS and width >= sparse.WIDTH:
                        pays = sparse.pays(a_matrix, a_rows, height, a_depths, depth)
                        skipping = pays * (width - width % sparse.WIDTH)
                    if skipping and cut.skips == IN_PLACE:
                        left = at(a_matrix, near), a_rows, row_depths, depth
                    elif skipping:
                        _copy_as_rows(a_copy, copy_rows, left, height)
                        left = a_copy, copy_rows, row_depths, depth
                    elif cut.copies_a:
                        _gather(a_copy, np.int64(STRIP), a_matrix, a_depths, depth, a_rows, height)
                        _strip_rows(copy_rows, height, depth)
                        left = a_copy, copy_rows, strip_depths, depth
                    if not cut.panel_step:
                        offsets(b_depths, axes, B_DEPTH, near, depth)
                        skipping *= _gather(
                            scratch, np.int64(LANES), b_matrix, b_depths, depth, b_columns, width
                        )
                        right = scratch, (depth + 1) * LANES
                    if skipping:
                        room = at(workspace(queue, axes), MASKS), at(scratch, SPARE)
                        _sparse(partial, left, right, result, finish, coming, room)
                if skipping < width:
                    _dense(partial, left, right, result, finish, coming, skipping)

    return kernel(multiply_blocks)
