"""One matrix product for every layer.

Each operand is a NumPy view whose axes fall into three runs: batch, rows, columns. The kernel looks rows
and columns up in tables of offsets, so a transposed matrix or a convolution's patches cost no copy.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.elementwise.finishing import Finish, constant, finish_for
from minicaffe.backends.cpu.elementwise.pointwise import add_up
from minicaffe.backends.cpu.products import sparse
from minicaffe.backends.cpu.products.dot import PAIRS, QUADS
from minicaffe.backends.cpu.products.gemm_kernel import (
    BLOCK_FLOATS,
    BY_COPY,
    IN_PLACE,
    MOST_COLUMNS,
    MOST_DEPTH,
    MOST_ROWS,
    NEVER,
    ROOM,
    STRIP,
    Blocking,
    multiplier,
)
from minicaffe.backends.cpu.products.tile import ROWS, WIDEST
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.strided import (
    Axis,
    clear,
    copy,
    encode,
    head,
    length,
    merged,
)
from minicaffe.backends.epilogue import BFLOAT16, NOTHING, float_type
from minicaffe.backends.ops import Shape

UNCUT_DEPTH = 512  # with packed panels, sums this long are never cut into blocks
COPIED_DEPTH = 256  # nor, where blocks are copied, are sums this long
TASK_WORK = 1 << 18  # multiplications that are worth a task
PER_COPIED = 12  # multiplications that take as long as copying one value of a block


class Matrices(NamedTuple):
    """A stack of matrices. The axes of `view` after those for the batch and the rows are the columns."""

    view: np.ndarray
    batch_axes: int = 0
    row_axes: int = 1


class Panels(NamedTuple):
    """Right-hand matrices, cut into the panels that the kernel reads: batch... x panel x row x LANES."""

    view: np.ndarray
    survey: np.ndarray | None = None  # see `sparse.survey`; without one, no zero that meets them is skipped


def pack(b: Matrices, meets_zeros: bool = True) -> Panels:
    """Cut up matrices whose columns are the last axis alone."""
    view, lead = b.view, b.batch_axes
    whole, rest = divmod(view.shape[-1], LANES)
    out = memory.empty((*view.shape[:lead], whole + (rest > 0), *view.shape[lead:-1], LANES), view.dtype)
    target = out.transpose(*range(lead), *range(lead + 1, out.ndim - 1), lead, out.ndim - 1)
    copy(target[..., :whole, :], view[..., : whole * LANES].reshape(*view.shape[:-1], whole, LANES))
    if rest:
        clear(target[..., whole, :])
        copy(target[..., whole, :rest], view[..., whole * LANES :])
    is_wide = meets_zeros and view.dtype.kind == "f" and view.shape[-1] >= sparse.WIDTH
    survey = sparse.survey(out) if is_wide else None
    return Panels(out.reshape(*out.shape[: lead + 1], -1, LANES), survey)


Layout = tuple[Shape, Shape, np.dtype[Any], int, int]  # a view's, and how its axes are shared out


def _axes(layout: Layout) -> list[Axis]:
    shape, strides, dtype, batch, rows = layout
    levels = [(n, stride // dtype.itemsize) for n, stride in zip(shape, strides)]
    return [merged(part) for part in (levels[:batch], levels[batch : batch + rows], levels[batch + rows :])]


def even(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal blocks of at most `most`, in whole units."""
    units, most_units = -(-total // unit), max(most // unit, 1)
    return -(-units // -(-units // most_units)) * unit


class _Work(NamedTuple):
    """A product with so few tasks that their sizes decide how long some threads wait for the others."""

    m: int
    n: int
    k: int
    matrices: int
    copies_a: bool
    copies_b: bool
    may_skip: bool

    def level_blocks(self, most_m: int, most_n: int, workers: int) -> tuple[int, int]:
        def sides(total: int, most: int, unit: int) -> list[int]:
            counts = range(fewest := -(-total // most), fewest + 2 * workers)
            return list(dict.fromkeys(min(-(-total // (count * unit)) * unit, most) for count in counts))

        blocks = itertools.product(
            sides(self.m, most_m, STRIP if self.copies_a else ROWS), sides(self.n, most_n, LANES)
        )
        return min(blocks, key=lambda block: self._time(block[0], block[1], workers))

    def _time(self, height: int, width: int, workers: int) -> float:
        """In multiplications. A thread may start late, which costs less if tasks are short."""
        tasks = self.matrices * -(-self.m // height) * -(-self.n // width)
        skipped = self.may_skip * (height >= sparse.FEWEST_ROWS) * (width - width % sparse.WIDTH) * 0.2
        copying = (PER_COPIED if self.copies_b else 4) * width + (PER_COPIED if self.copies_a else 2) * height
        return (-(-tasks // workers) + 0.2) * (
            self.k * (height * (width - skipped) + copying) + TASK_WORK / 8
        )


class _Plan(NamedTuple):
    kernel: Any
    tasks: int
    parts: int
    axes: np.ndarray
    sizes: Shape


@functools.lru_cache(maxsize=4096)
def _plan(
    a: Layout,
    b: Layout,
    c: Layout,
    packed: bool,
    divisible: bool,
    has_zeros: bool,
    workers: int,
) -> _Plan:
    """Cut the product into tasks. Only the depth's cuts affect rounding, and they ignore `workers`."""
    (a_batch, a_rows, a_depth), (c_batch, c_rows, c_columns) = _axes(a), _axes(c)
    b_batch, b_depth, b_columns = _axes(b)
    batch, m, n, k = length(c_batch), length(c_rows), length(c_columns), length(a_depth)
    b_size = (length(b_columns) // LANES, n) if packed else (length(b_depth), length(b_columns))
    assert c_columns == [(n, 1)] and (length(a_batch), length(b_batch)) == (batch, batch)
    assert length(a_rows) == m and b_size == (k, n) and (not packed or length(b_depth) * LANES >= n)
    pairs = a[2] == BFLOAT16
    assert (a[2] == b[2] or (a[2], b[2]) == (PAIRS, QUADS)) and (a[2].kind == "f" or packed != pairs)
    # Walking down a column of a wide matrix would use a few cache sets and one value of each line.
    is_transposed = a[2].kind == "f" and a_rows[-1][1] == 1 and a_rows[-1][0] >= LANES and a_depth[-1][0] > 4
    copies_a = is_transposed and abs(a_depth[-1][1]) * min(n, 1024) >= BLOCK_FLOATS
    skips = NEVER
    if has_zeros and n >= sparse.WIDTH and m >= sparse.FEWEST_ROWS:
        runs = [count for count, step in (a_rows[-1], a_depth[-1]) if step == 1]
        skips = IN_PLACE if a_depth == [(k, 1)] else BY_COPY if max(runs, default=0) >= 16 else NEVER
    unit = sparse.WIDTH if skips else WIDEST
    parts = 1
    if divisible:  # a small result of long sums, as weight gradients are, is summed in parts
        parts = max(1, min(16 // (batch * -(-m // 192) * -(-n // 256)), k // 512))
    part_k = -(-k // parts)
    parts = -(-k // part_k)
    terms = 1 + pairs  # in a word
    copies = copies_a or not packed
    block_k = even(
        part_k,
        COPIED_DEPTH * terms if copies else min(MOST_DEPTH, max(UNCUT_DEPTH, BLOCK_FLOATS // n)),
        terms,
    )
    most_m = MOST_ROWS if copies else 192
    most_n = min(MOST_COLUMNS, (1 if packed else 2 * terms) * BLOCK_FLOATS // block_k // LANES * LANES)
    block_m, block_n = even(m, most_m, STRIP), even(n, most_n, unit)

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
    if workers > 1 and tasks() < 8 * workers and batch * m * n * k > 2 * TASK_WORK:
        work = _Work(
            m, n, part_k, batch * parts, copies_a or pairs or skips == BY_COPY, not packed, bool(skips)
        )
        block_m, block_n = work.level_blocks(most_m, max(most_n, block_n), workers)
    panel_step = b[1][b[3]] // b[2].itemsize if packed else 0
    a_runs = (a_rows == [(m, k)] and block_k == k <= 256) or (a_depth == [(k, m)] and block_m >= m)
    # A few rows are done too soon to fetch the next block meanwhile.
    b_runs = (
        streams and m > (4 * ROWS if a[2].kind == "f" else ROWS)
        if packed
        else b_depth == [(k, n)] and block_n >= n
    )
    choices = map(int, (copies_a, by_rows, skips, a_runs, b_runs))
    sizes = Blocking(m, n, k, batch, block_m, block_n, block_k, part_k, panel_step, *choices)
    axes = encode([a_batch, a_rows, a_depth, b_batch, b_depth, b_columns, c_batch, c_rows])
    return _Plan(multiplier(not pairs and bool(copies or skips), pairs), tasks(), parts, axes, tuple(sizes))


def multiply(
    a: Matrices,
    b: Matrices | Panels,
    c: Matrices,
    finish: Finish | None = None,
    add: bool = False,
    has_zeros: bool = True,
) -> None:
    """c = finish(a b), or with `add`, c += a b. The columns of `c` must be consecutive in memory.

    Only with neither is a long sum shared among tasks, which changes its rounding. A product with a `finish`
    must have some terms. Without `has_zeros`, it does not look for zeros in `a`.
    """
    out = c.view
    if not out.size:
        return
    if not a.view.size:
        if not add:
            clear(out)
        return
    packed, survey = isinstance(b, Panels), b.survey if isinstance(b, Panels) else None
    plan = _plan(
        (a.view.shape, a.view.strides, a.view.dtype, a.batch_axes, a.row_axes),
        (b.view.shape, b.view.strides, b.view.dtype, *((b.view.ndim - 3, 1) if packed else b[1:])),
        (out.shape, out.strides, out.dtype, c.batch_axes, c.row_axes),
        packed,
        finish is None and not add and out.flags.c_contiguous,
        has_zeros and a.view.dtype.kind == "f" and (survey is not None or not packed),
        thread_count(),
    )
    parts = out if plan.parts == 1 else memory.empty((plan.parts, *out.shape), out.dtype)
    survey = constant(0, 0, float_type(out.dtype)) if survey is None else survey
    finish = finish or finish_for(NOTHING, out, 0, addend=out if add else None)
    arrays = head(a.view), head(b.view), head(parts), survey
    threads.run(plan.kernel, plan.tasks, *arrays, plan.axes, plan.sizes, finish, room=ROOM)
    if plan.parts > 1:
        add_up(parts, out)
