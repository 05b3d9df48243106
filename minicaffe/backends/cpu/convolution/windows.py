"""Windows that keep channels apart: depthwise convolution and pooling. Images are contiguous, channels-last.

Gradients gather too, so no two tasks ever write one place. Borders and strides are worked out beforehand,
for each axis, in a table of taps.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution import sliding
from minicaffe.backends.cpu.convolution.sliding import LOWEST, Pattern
from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.finishing import Finish, Scaling, constant
from minicaffe.backends.cpu.elementwise.pointwise import add_up, terms_per_part
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, load, prefetch, prefetch_run, select, splat, store
from minicaffe.backends.cpu.runtime.strided import head, pitch_of
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import BFLOAT16, BYTES, NOTHING, Epilogue, float_type
from minicaffe.backends.ops import Shape, Window

GROUP = 7  # pixels at a time, which divides the usual sides of images
CACHED_BYTES = 1 << 20  # of an image and its result, beyond which the next row is fetched ahead
AHEAD = 512  # values of the result that are fetched before they are written
MISSING = -(1 << 40)  # still negative when any offset is added
_LOWEST_STORED = {BYTES: 0, BFLOAT16: 0xFF80}


def _pattern(window: Window, width: int, back: bool) -> Pattern:
    taps, stride = window.kernel[1], window.stride[1]
    if width < 3:
        return Pattern()
    if window.dilation[1] > 1 or stride > (1 if back else 2):
        return Pattern(GROUP)
    run = next((n for n in (3, 5) if taps % n == 0), 7 if (taps, stride) == (7, 1) else 1)
    return Pattern(GROUP, run, stride if run > 1 else 1)


@functools.lru_cache(maxsize=1024)
def _taps(axis: Shape, back: bool, pattern: Pattern, in_sets_of: int = 0) -> np.ndarray:
    """For each group of results: [number of runs, positions...], then [first tap, sources...] for each run.

    `axis` is the sizes of the result and the source, and then the window's. A missing position or source is
    -1. Runs with no source are left out, unless they must come `in_sets_of` some number. With `back`,
    results are the window's inputs and sources its outputs, and a run's taps count down.
    """
    (size, source, kernel, stride, pad, dilation), (group, run, step) = axis, pattern
    apart = stride if back else 1  # positions this far apart meet the same taps
    starts = np.concatenate([np.arange(first, size, apart * group) for first in range(min(apart, size))])
    if group == 1:  # rows keep their order, which is the quick one
        starts.sort()
    positions = starts[:, None] + apart * np.arange(group)
    pixel = np.minimum(np.arange(pattern.span) // step, group - 1)  # one that reads each source
    within = np.arange(pattern.span) - pixel * step
    taps = np.arange(0, kernel + -kernel % max(in_sets_of, 1), run)[:, None] + (
        run - 1 - within if back else within
    )
    reach, readers = taps * dilation - pad, positions[:, None, pixel]
    sources, rest = np.divmod(readers - reach, stride) if back else (readers * stride + reach, 0)
    is_inside = (
        (sources >= 0) & (sources < source) & (rest == 0) & ((readers < size) | (run > 1)) & (taps < kernel)
    )
    used = is_inside.any(axis=2) | bool(in_sets_of)
    order = np.argsort(~used, axis=1, kind="stable")[:, : max(used.sum(axis=1).max(), 1), None]
    table = np.zeros((len(starts), 1 + order.shape[1], 1 + pattern.span), np.int64)
    table[:, 0, 0], table[:, 0, 1 : 1 + group] = used.sum(axis=1), np.where(positions < size, positions, -1)
    table[:, 1:, 0] = taps[order[..., 0], 0]
    table[:, 1:, 1:] = np.take_along_axis(np.where(is_inside, sources, -1), order, 1)
    return table


def _as_offsets(table: np.ndarray, units: Shape) -> np.ndarray:
    """Its positions, taps and sources times their `units`, or MISSING."""
    factors = np.full(table.shape[1:], units[2])
    factors[:, 0], factors[0, 0], factors[0, 1:] = units[1], 1, units[0]
    return np.where(table < 0, MISSING, table * factors)


@functools.lru_cache(maxsize=1024)
def _groups(
    axis: Shape, back: bool, pattern: Pattern, units: Shape, in_sets_of: int
) -> tuple[np.ndarray, np.ndarray, Shape]:
    """The table of taps, less each group that is the one before it moved along. Then how many groups each
    entry stands for, and how far they move in the source and in the result."""
    table, stride = _as_offsets(_taps(axis, back, pattern, in_sets_of), units), axis[3]
    steps = (
        pattern.group * units[2] * (1 if back else stride),
        pattern.group * units[0] * (stride if back else 1),
    )
    move = np.zeros_like(table[0])
    move[1:, 1:], move[0, 1 : 1 + pattern.group] = steps
    repeats = (table[1:] == np.where(table[:-1] == MISSING, MISSING, table[:-1] + move)).all(axis=(1, 2))
    firsts = np.flatnonzero(np.append(True, ~repeats))
    padded = table[np.append(firsts, [0] * 4)]  # kernels read past the end, in whole vectors
    return padded[: len(firsts)], np.diff(firsts, append=len(table)), steps


def _axes(x: np.ndarray, y: np.ndarray, window: Window) -> list[Shape]:
    return list(zip(y.shape[1:3], x.shape[1:3], *window))


def _rows_per_task(y: np.ndarray, ys: np.ndarray, are_summed: bool = False) -> int:
    cut = threads.rows_per_task if are_summed else threads.rows_to_share
    return cut(len(y) * y.shape[1], y[0, 0].size * (ys.shape[1] - 1))


def _lanes(mode: int, pattern: Pattern, channels: int, dtype: np.dtype[Any]) -> int:
    """Two registers of channels at a time, if there are enough of both."""
    if mode == sliding.MAXIMUM and dtype == BYTES:
        return 2 * LANES
    has_registers = pattern.group == 1 or (LANES == 32 and pattern.run <= 5)
    if channels <= LANES // 4:
        return LANES // 4
    return LANES if has_registers and channels > LANES // 2 else LANES // 2


def _slide(
    mode: int,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    window: Window,
    back: bool = False,
    outside: float = 0,
    finish: Finish = (),
) -> np.ndarray:
    """Gives the weights; for the gradient, each task's sums."""
    (down, across), channels, pitch = _axes(x, y, window), x.shape[-1], pitch_of(y)
    pattern, height = _pattern(window, y.shape[2], back), window.kernel[0]
    has_words = weights is not None and weights.dtype.kind != "f"
    together = min(4 // x.itemsize, max(height, 2)) if has_words else 1  # rows
    line, y_line = x.shape[2] * channels, y.shape[2] * pitch
    ys = _taps(down, back, Pattern(), together * has_words)
    ys = _as_offsets(ys, (y_line, window.kernel[1] * channels, line))
    xs, repeats, moves = _groups(
        across, back, pattern, (pitch, channels, channels), int(has_words and outside != 0)
    )
    rows, each, room, dtype = len(y) * y.shape[1], _rows_per_task(y, ys), 0, float_type(x.dtype)
    if mode == sliding.WEIGHT_GRAD:
        each = min(_rows_per_task(y, ys, True), -(-2 * terms_per_part(rows * y.shape[2]) // y.shape[2]))
        weights = memory.empty((-(-rows // each), *window.kernel, channels), dtype)
        room = weights[0].size
    elif weights is None:
        weights = constant(0, 0, dtype)
    lanes = _lanes(mode, pattern, channels, x.dtype)
    runs = (
        int((-(-ys[:, 0, 0] // together)).sum() * (repeats @ xs[:, 0, 0])) * -(-channels // lanes)
        if x.nbytes + y.nbytes > CACHED_BYTES
        else 0
    )
    is_fetched = runs and x.shape[1] < 4 * y.shape[1]
    shares = [-(-size // runs) if is_fetched else 0 for size in (x[0].size, y.shape[1] * y_line)]
    steps = -channels if back else channels, *moves, *shares
    sizes = (rows, each, x[0].size, y.shape[1] * y_line, room, line, channels, *steps)
    reach = int(repeats.max()) * moves[0] + channels
    arrays = head(x), head(y), head(weights), constant(outside, 1 << reach.bit_length(), x.dtype)
    slide = sliding.slider(mode, lanes, together, pattern)
    listed = ys.shape[1] * xs.shape[1] * pattern.entry
    threads.run(slide, -(-rows // each), *arrays, ys, xs, repeats, sizes, finish, room=listed)
    return weights


def weighted_sum(
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    size: Shape,
    back: bool,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
    scaling: Scaling | None = None,
) -> np.ndarray:
    """Depthwise convolution with kernel... x C `weights`, or with `back`, its gradient.

    The weights may be words of the kernel's rows, and must be if `x` is bytes.
    """
    y = finishing.result((len(x), *size, x.shape[-1]), x.dtype, epilogue)
    if y.size:
        outside = epilogue.input_grid.zero_point if epilogue.input_grid else 0
        finish = finishing.finish_for(epilogue, y, y.shape[-1], bias, scaling)
        _slide(sliding.SUM, x, y, weights, window, back, outside, finish)
    return y


def weight_grad(x: np.ndarray, dy: np.ndarray, window: Window) -> np.ndarray:
    return add_up(_slide(sliding.WEIGHT_GRAD, x, dy, None, window))


def maxima(x: np.ndarray, window: Window, size: Shape, into: tuple[np.ndarray, int] | None) -> np.ndarray:
    y = finishing.result((len(x), *size, x.shape[-1]), x.dtype, Epilogue(dtype=x.dtype, into=into))
    if y.size:
        _slide(sliding.MAXIMUM, x, y, None, window, outside=_LOWEST_STORED.get(x.dtype, LOWEST))
    return y


@functools.cache
def _max_pooler(back: bool) -> Any:
    def max_pool(queue: int, x: Any, y: Any, winners: Any, ys: Any, xs: Any, sizes: Any) -> None:
        """Forward writes the `winners`. `back` reads them, and `x` and `y` are diffs: top and bottom."""
        rows, each, x_size, y_size, line, channels, share = sizes
        for task in claim(queue):
            for row in range(task * each, min(rows, (task + 1) * each)):
                image, down = row // len(ys), at(ys, row % len(ys) * ys.shape[1] * 2)
                coming = np.int64(0)  # what the next row will read
                for i in range(down[0]):
                    coming = max(coming, image * x_size + down[2 * i + 3] + line)
                for column in range(len(xs)):
                    across = at(xs, column * xs.shape[1] * 2)
                    out = image * y_size + down[1] + across[1]
                    for lead in range(0, channels, LANES):
                        # A whole vector that overlaps the last is quicker than a part.
                        c = max(min(lead, channels - LANES), 0)
                        result, winner, lanes = splat(x, 0.0 if back else LOWEST), splat(x, -1), channels - c
                        if share:
                            prefetch_run(x, coming, share)
                            prefetch(y, out + c + AHEAD, LANES)
                            prefetch(winners, coming if back else out + c + AHEAD, LANES)
                            coming += share
                        for i in range(1, down[0] + 1):
                            for j in range(1, across[0] + 1):
                                place = image * x_size + down[2 * i + 1] + across[2 * j + 1] + c
                                value, tap = load(x, place, lanes), splat(x, down[2 * i] + across[2 * j])
                                if back:
                                    result += select(load(winners, place, lanes) == tap, value, 0)
                                else:
                                    winner = select(value > result, tap, winner)
                                    result = select(value > result, value, result)
                        store(y, out + c, lanes, result)
                        if not back:
                            store(winners, out + c, lanes, winner)

    return kernel(max_pool)


def max_pool(
    x: np.ndarray, window: Window, size: Shape, winners: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The maxima and their places; or, given the places, the gradient for a top diff `x`."""
    back, y = winners is not None, memory.empty((len(x), *size, x.shape[-1]), x.dtype)
    if winners is None:
        winners = memory.empty(y.shape, x.dtype)
    if y.size:
        (down, across), channels, line = _axes(x, y, window), x.shape[3], x[0, 0].size
        ys = _as_offsets(_taps(down, back, Pattern()), (y[0, 0].size, window.kernel[1], line))
        xs = _as_offsets(_taps(across, back, Pattern()), (channels, 1, channels))
        rows, each = len(y) * size[0], _rows_per_task(y, ys)
        new_values = line if back else line * min(window.stride[0], window.kernel[0])  # for each row of y
        share = (x.nbytes + y.nbytes > CACHED_BYTES) * -(-new_values // (size[1] * -(-channels // LANES)))
        sizes = (rows, each, x[0].size, y[0].size, line, channels, share)
        threads.run(_max_pooler(back), -(-rows // each), head(x), head(y), head(winners), ys, xs, sizes)
    return y, winners
