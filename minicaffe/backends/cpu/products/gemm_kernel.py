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
from minicaffe.backends.cpu.products.tile import ROWS, UNROLL, WORD_LINES, tiles
from minicaffe.backends.cpu.products.words import interleave, pairs_at
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel, subroutine
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, fma, load, move, splat, store, table, total
from minicaffe.backends.cpu.runtime.strided import copy_block, count_up, offsets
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
    turns, skipped = max(depth // UNROLL, 1) * max((height + 1) // ROWS, 1), first // LANES
    a_each, b_each = min(-(-a_size * LANES // (width * turns)), 32), min(-(-b_size // turns), 16 * WORD_LINES)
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
    count_up(at(rows, height), rows[height - 1], 0, ROWS)  # a tile over the edge repeats the last row


@inlined
def _as_rows(to: Any, tables: Any, left: Any, height: int) -> Any:
    """A copy of a block of A in which each row is consecutive, as skipping zeros needs."""
    (rows, depths), (a, a_rows, a_depths, depth) = tables, left
    for i in range(height + ROWS):
        rows[i] = min(i, height - 1) * (depth + 16)
    copy_block(to, rows, a, a_rows, height, a_depths, depth)
    count_up(depths, 0, 1, depth)
    return to, rows, depths, depth


@inlined
def _in_strips(a: Any, tables: Any, height: int, depth: int) -> Any:
    """A block of A that has been copied into strips of STRIP rows, which are transposed."""
    rows, depths = tables
    for i in range(height + ROWS):
        row = min(i, height - 1)
        rows[i] = (row - row % STRIP) * (depth + 1) + row % STRIP
    count_up(depths, 0, STRIP, depth)
    return a, rows, depths, depth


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


@subroutine
def _paired(partial: Any, left: Any, block: Any, result: Any, finish: Any, coming: Any, scratch: Any) -> None:
    """One block of a product of two bfloat16 matrices. `block` is B's, as `_gather_pairs` takes it."""
    (a, a_rows, a_depths, depth), height, (floats, halves) = left, partial[2], scratch
    b_pairs, a_pairs, words = pairs_at(floats, 0), pairs_at(floats, A_COPY), (depth + 1) // 2
    _gather_pairs(b_pairs, np.int64(LANES), block, at(halves, 2 * SPARE))
    _gather_pairs(a_pairs, np.int64(STRIP), (a, a_depths, depth, a_rows, height), at(halves, 2 * SPARE))
    strips = _in_strips(a_pairs, (table(ROW_TABLE), table(MOST_DEPTH)), height, words)
    a_next, a_size, b_next, b_size, b_step = coming
    in_words = pairs_at(a_next, 0), a_size // 2, pairs_at(b_next, 0), b_size // 2, b_step // 2
    _dense(partial, strips, (b_pairs, (words + 1) * LANES), result, finish, in_words, np.int64(0))


@inlined
def _copied(partial: Any, left: Any, right: Any, block: Any, ending: Any, choices: Any, scratch: Any) -> None:
    """One block of a product of floats, which are first copied if that is quicker. `block` is B's."""
    (a, a_rows, a_depths, depth), (height, width), (floats, masks) = left, partial[2:4], scratch
    (skips, copies_a, is_packed), tables = choices, (table(ROW_TABLE), table(MOST_DEPTH))
    skipping = np.int64(0)  # the columns for which zeros are skipped
    if skips and height >= sparse.FEWEST_ROWS and width >= sparse.WIDTH:
        skipping = sparse.pays(a, a_rows, height, a_depths, depth) * (width - width % sparse.WIDTH)
    if skipping and skips == IN_PLACE:
        count_up(tables[1], 0, 1, depth)
        left = at(a, a_depths[0]), a_rows, tables[1], depth
    elif skipping:
        left = _as_rows(at(floats, A_COPY), tables, left, height)
    elif copies_a:
        _gather(at(floats, A_COPY), np.int64(STRIP), a, a_depths, depth, a_rows, height)
        left = _in_strips(at(floats, A_COPY), tables, height, depth)
    if not is_packed:
        skipping *= _gather(floats, np.int64(LANES), *block)
        right = floats, (depth + 1) * LANES
    if skipping:
        _sparse(partial, left, right, *ending, (at(masks, MASKS), at(floats, SPARE)))
    if skipping < width:
        _dense(partial, left, right, *ending, skipping)


@functools.cache
def multiplier(may_copy: bool, pairs: bool) -> Any:
    """The kernel. Unless it `may_copy` blocks and skip zeros, or `pairs` terms, B must be packed."""

    def multiply_blocks(
        queue: int, a: Any, b: Any, c: Any, survey: Any, axes: Any, sizes: Any, finish: Any
    ) -> None:
        """`survey` is of B, if that is packed. It has the type of the floats."""
        cut, floats = Blocking(*sizes), workspace(queue, survey)
        a_rows, c_rows, p_rows = table(ROW_TABLE), table(ROW_TABLE), table(ROW_TABLE)
        a_depths, b_depths, b_columns = table(MOST_DEPTH), table(MOST_DEPTH), table(MOST_COLUMNS)
        p_pitch = (cut.block_n + LANES - 1) // LANES * LANES + 16
        if may_copy:
            skips = cut.skips if cut.skips and sparse.is_finite(at(survey, 0), len(survey)) else NEVER

        for task in claim(queue):
            part, batch, row, column = _locate_task(task, cut)
            height, width = min(cut.block_m, cut.m - row), min(cut.block_n, cut.n - column)
            _row_offsets(a_rows, axes, A_ROWS, row, height)
            _row_offsets(c_rows, axes, C_ROWS, row, height)
            count_up(p_rows, 0, p_pitch, height)
            count_up(at(p_rows, height), p_rows[height - 1], 0, ROWS)  # skipping zeros leaves no sums there
            if not cut.panel_step:
                offsets(b_columns, axes, B_COLUMNS, column, width)
            a_matrix, b_matrix = at(a, _offset(axes, A_BATCH, batch)), at(b, _offset(axes, B_BATCH, batch))
            start = _offset(axes, C_BATCH, batch) + part * cut.batches * cut.m * cut.n + column

            first, last = part * cut.part_k, min(cut.k, (part + 1) * cut.part_k)
            for near in range(first, last, cut.block_k):
                depth = min(cut.block_k, last - near)
                offsets(a_depths, axes, A_DEPTH, near, depth)
                if not cut.panel_step:
                    offsets(b_depths, axes, B_DEPTH, near, depth)
                partial = at(floats, PARTIAL_SUMS), p_rows, height, width, near > first
                left, block = (
                    (a_matrix, a_rows, a_depths, depth),
                    (b_matrix, b_depths, depth, b_columns, width),
                )
                right = at(b_matrix, column // LANES * cut.panel_step + near * LANES), cut.panel_step
                result = near + depth == last, at(c, 0), start, c_rows, batch * cut.n + column
                a_size = cut.a_runs * height * depth
                coming = (at(a_matrix, a_rows[0] + a_depths[0] + a_size), a_size) + _next_right(
                    b, right, axes, cut, (batch, row, column, height, width), near, depth
                )
                if pairs:
                    _paired(partial, left, block, result, finish, coming, (floats, workspace(queue, a)))
                elif may_copy:
                    choices, scratch = (
                        (skips, cut.copies_a, cut.panel_step > 0),
                        (floats, workspace(queue, axes)),
                    )
                    _copied(partial, left, right, block, (result, finish, coming), choices, scratch)
                else:
                    _dense(partial, left, right, result, finish, coming, np.int64(0))

    return kernel(multiply_blocks)
