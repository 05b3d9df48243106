"""Windows that keep channels apart: depthwise convolution and pooling. Images are contiguous, channels-last.

Gradients gather too, so no two tasks ever write one place. Borders and strides are worked out beforehand,
for each axis, in a table of taps.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.pointwise import add_up, slopes_for, terms_per_part
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel, subroutine
from minicaffe.backends.cpu.runtime.simd import (
    LANES,
    at,
    distance,
    fma,
    load,
    prefetch,
    rectify,
    select,
    splat,
    store,
)
from minicaffe.backends.cpu.runtime.strided import head
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.ops import Shape, Slope, Window

SWEEP = 4 * LANES  # what a group writes at each step, and so fetches of the next row
GROUP = 4  # pixels that share each load of a weight


@functools.lru_cache(maxsize=1024)
def _taps(
    size: int, source: int, kernel: int, stride: int, pad: int, dilation: int, back: bool, group: int
) -> np.ndarray:
    """For each `group` of results: [number of taps, positions...], then [tap, sources...] for each tap.

    A missing position or source is -1. With `back`, results are the window's inputs and sources its outputs.
    """
    step = stride if back else 1  # positions this far apart meet the same taps
    starts = np.sort([i for first in range(min(step, size)) for i in range(first, size, step * group)])
    positions = starts[:, None] + step * np.arange(group)
    reach = np.arange(kernel)[:, None] * dilation - pad
    sources, rest = (
        np.divmod(positions[:, None] - reach, stride) if back else (positions[:, None] * stride + reach, 0)
    )
    sources[(sources < 0) | (sources >= source) | (rest != 0) | (positions[:, None] >= size)] = -1
    used = (sources >= 0).any(axis=2)
    order = np.argsort(~used, axis=1, kind="stable")[:, : used.sum(axis=1).max(), None]
    taps = np.concatenate([order, np.take_along_axis(sources, order, 1)], axis=2)
    header = np.column_stack([used.sum(axis=1), np.where(positions < size, positions, -1)])
    return np.ascontiguousarray(np.concatenate([header[:, None], taps], axis=1), np.int64)


def _walk(
    source: np.ndarray, size: Shape, window: Window, back: bool, group: int, most_rows: int = 1 << 62
) -> tuple[int, tuple[Any, ...]]:
    """The number of tasks, and the arguments that tell a kernel its way."""
    images, height, width, channels = source.shape
    ys, xs = (_taps(*axis, back, n) for axis, n in zip(zip(size, (height, width), *window), (1, group)))
    rows = images * size[0]
    each = min(threads.rows_per_task(rows, size[1] * channels * (ys.shape[1] - 1)), most_rows)
    sizes = (rows, each, height, width, *size, channels, window.kernel[1])
    return -(-rows // each), (ys, xs, sizes)


@subroutine
def _list_taps(listed: Any, down: Any, across: Any, image: int, outside: int, sizes: Any) -> int:
    """For each tap of one group of pixels, write where its weight and its sources start. Gives the length."""
    height, width, channels, kernel_width = sizes[2], sizes[3], sizes[6], sizes[7]
    length = 0
    for i in range(1, down[0] + 1):
        line = (image * height + down[2 * i + 1]) * width
        for j in range(1, across[0] + 1):
            tap = at(across, (GROUP + 1) * j)
            listed[length] = (down[2 * i] * kernel_width + tap[0]) * channels
            for p in range(1, GROUP + 1):
                listed[length + p] = (line + tap[p]) * channels if tap[p] >= 0 else outside
            length += GROUP + 1
    return length


@inlined
def _sum_taps(out: Any, source: Any, weights: Any, first: Any, relu: Any, group: Any, lanes: int) -> None:
    """One vector of channels for a group of pixels: its weighted sums."""
    listed, length, places = group
    s0 = s1 = s2 = s3 = first
    for t in range(0, length, GROUP + 1):
        w = load(weights, listed[t], lanes)
        s0 = fma(w, load(source, listed[t + 1], lanes), s0)
        s1 = fma(w, load(source, listed[t + 2], lanes), s1)
        s2 = fma(w, load(source, listed[t + 3], lanes), s2)
        s3 = fma(w, load(source, listed[t + 4], lanes), s3)
    slopes, rectifies = relu
    if rectifies:
        slope = load(slopes, 0, lanes)
        s0, s1, s2, s3 = rectify(s0, slope), rectify(s1, slope), rectify(s2, slope), rectify(s3, slope)
    store(out, places[0], lanes, s0)
    if places[1] >= 0:
        store(out, places[1], lanes, s1)
    if places[2] >= 0:
        store(out, places[2], lanes, s2)
    if places[3] >= 0:
        store(out, places[3], lanes, s3)


@inlined
def _add_to_taps(dy: Any, source: Any, dw: Any, group: Any, lanes: int) -> None:
    """The same pixels' share of the weights' gradient. A missing pixel meets only zeros."""
    listed, length, places = group
    d0, d1 = load(dy, places[0], lanes), load(dy, max(places[1], 0), lanes)
    d2, d3 = load(dy, max(places[2], 0), lanes), load(dy, max(places[3], 0), lanes)
    for t in range(0, length, GROUP + 1):
        s = fma(d0, load(source, listed[t + 1], lanes), load(dw, listed[t], lanes))
        s = fma(d1, load(source, listed[t + 2], lanes), s)
        s = fma(d2, load(source, listed[t + 3], lanes), s)
        store(dw, listed[t], lanes, fma(d3, load(source, listed[t + 4], lanes), s))


@kernel
def _depthwise(
    queue: int, x: Any, y: Any, weights: Any, bias: Any, slopes: Any, room: int, ys: Any, xs: Any, sizes: Any
) -> None:
    """Write `y`. Or, given the `room` that each task has in `weights`, read it as a diff and sum theirs."""
    rows, each, height, width, out_height, out_width, channels, _ = sizes
    zeros, listed = workspace(queue, x), at(workspace(queue, ys), channels)
    for c in range(channels):
        zeros[c] = 0
    # What each step fetches for the next row of results, in whole lines.
    steps = len(xs) * ((channels + LANES - 1) // LANES)
    x_sweep = (height * width * channels // (out_height * steps) + 15) & -16 if height < 4 * out_height else 0
    for task in claim(queue):
        taps = at(weights, task * room)
        for c in range(room):
            taps[c] = 0
        for row in range(task * each, min(rows, (task + 1) * each)):
            n, down = row // out_height, at(ys, row % out_height * ys.shape[1] * 2)
            out = at(y, (n * out_height + down[1]) * out_width * channels)
            x_next = at(
                x,
                (n * height + max(down[min(3, 2 * down[0] + 1)], down[2 * down[0] + 1]) + 1)
                * width
                * channels,
            )
            y_next = at(out, out_width * channels)
            for block in range(len(xs)):
                across = at(xs, block * xs.shape[1] * (GROUP + 1))
                places = (
                    across[1] * channels,
                    across[2] * channels,
                    across[3] * channels,
                    across[4] * channels,
                )
                group = listed, _list_taps(listed, down, across, n, distance(x, zeros), sizes), places
                for c in range(0, channels, LANES):
                    for line in range(0, x_sweep, 16):
                        prefetch(x_next, line, 16)
                    prefetch(y_next, 0, SWEEP)
                    x_next, y_next, lanes = at(x_next, x_sweep), at(y_next, SWEEP), min(channels - c, LANES)
                    if room:
                        _add_to_taps(at(out, c), at(x, c), at(taps, c), group, lanes)
                    else:
                        first = load(bias, c, lanes) if len(bias) else splat(x, 0)
                        _sum_taps(
                            at(out, c),
                            at(x, c),
                            at(taps, c),
                            first,
                            (at(slopes, c), len(slopes) > 0),
                            group,
                            lanes,
                        )


def _room(x: np.ndarray, window: Window) -> int:
    return int(x.shape[-1]) + (GROUP + 1) * window.kernel[0] * window.kernel[1]


def weighted_sum(
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    size: Shape,
    back: bool,
    bias: np.ndarray | None = None,
    slope: Slope = None,
) -> np.ndarray:
    """Depthwise convolution with kernel... x C `weights`, or with `back`, its gradient."""
    y = memory.empty((len(x), *size, x.shape[-1]), x.dtype)
    if y.size:
        tasks, way = _walk(x, size, window, back, GROUP)
        taps = head(weights)
        epilogue = (taps[:0] if bias is None else bias, slopes_for(slope, x.shape[-1], x.dtype))
        threads.run(_depthwise, tasks, head(x), head(y), taps, *epilogue, 0, *way, room=_room(x, window))
    return y


def weight_grad(x: np.ndarray, dy: np.ndarray, window: Window) -> np.ndarray:
    most_rows = -(-2 * terms_per_part(math.prod(dy.shape[:3])) // max(dy.shape[2], 1))
    tasks, way = _walk(x, dy.shape[1:3], window, False, GROUP, most_rows)
    sums = memory.empty((tasks, *window.kernel, x.shape[-1]), x.dtype)
    arrays = (head(x), head(dy), head(sums), head(sums)[:0])
    threads.run(_depthwise, tasks, *arrays, head(sums)[:0], sums[0].size, *way, room=_room(x, window))
    return add_up(sums)


@kernel
def _max_pool(queue: int, x: Any, y: Any, winners: Any, back: bool, ys: Any, xs: Any, sizes: Any) -> None:
    """Forward writes any `winners`. With `back` it reads them, and `x` and `y` are diffs: top and bottom."""
    rows, each, height, width, out_height, out_width, channels, kernel_width = sizes
    for task in claim(queue):
        for row in range(task * each, min(rows, (task + 1) * each)):
            n, down = row // out_height, at(ys, row % out_height * ys.shape[1] * 2)
            for column in range(out_width):
                across = at(xs, column * xs.shape[1] * 2)
                out = ((n * out_height + down[1]) * out_width + across[1]) * channels
                for lead in range(0, channels, LANES):
                    c = max(
                        min(lead, channels - LANES), 0
                    )  # a whole vector that overlaps is quicker than a part
                    lanes = channels - c
                    result, winner = splat(x, 0.0 if back else LOWEST), splat(x, -1)
                    for i in range(1, down[0] + 1):
                        for j in range(1, across[0] + 1):
                            place = (
                                (n * height + down[2 * i + 1]) * width + across[2 * j + 1]
                            ) * channels + c
                            value, tap = (
                                load(x, place, lanes),
                                splat(x, down[2 * i] * kernel_width + across[2 * j]),
                            )
                            if back:
                                result += select(load(winners, place, lanes) == tap, value, 0)
                            else:
                                if len(winners):
                                    winner = select(value > result, tap, winner)
                                result = select(value > result, value, result)
                    store(y, out + c, lanes, result)
                    if len(winners) and not back:
                        store(winners, out + c, lanes, winner)


LOWEST = float(np.finfo(np.float32).min)


def max_pool(
    x: np.ndarray, window: Window, size: Shape, winners: np.ndarray | None = None, finds_winners: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The maxima and their places; or, given the places, the gradient for a top diff `x`."""
    back, y = winners is not None, memory.empty((len(x), *size, x.shape[-1]), x.dtype)
    if winners is None:
        winners = memory.empty(y.shape if finds_winners else (0,), x.dtype)
    if y.size:
        tasks, way = _walk(x, size, window, back, 1)
        threads.run(_max_pool, tasks, head(x), head(y), head(winners), back, *way)
    return y, winners
