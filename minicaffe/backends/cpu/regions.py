"""Detectors' kernels: suppressing boxes, and pooling regions.

`bins` are each region's image, and the start and stop of its bins' rows and columns, all within the features.
"""

from __future__ import annotations

import numpy as np

from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import load, select, splat, store
from minicaffe.backends.cpu.runtime.strided import channels_first, pixels
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.ops import Array, Shape

Bins = tuple[Array, Array, Array]


def suppress(boxes: Array, groups: Array, overlap: float, inclusive: int, eta: float, limit: int) -> Array:
    """Greedy non-maximum suppression in each run of equal `groups`: the first `limit` survivors' indices."""
    kept = np.empty(min(limit, len(boxes)), np.intp)
    settings = map(boxes.dtype.type, (overlap, inclusive, eta))
    rivals = np.empty((5, len(kept)), boxes.dtype)
    return kept[: _suppress(np.ascontiguousarray(boxes), groups, *settings, rivals, kept)]


@kernel
def _suppress(
    boxes: Array, groups: Array, overlap: float, inclusive: float, eta: float, rivals: Array, kept: Array
) -> int:
    # This group's survivors lie a coordinate to a row, so that the inner loop runs on vectors.
    x0s, y0s, x1s, y1s, areas = rivals[0], rivals[1], rivals[2], rivals[3], rivals[4]
    count, in_group, allowed = 0, 0, overlap
    for index in range(len(boxes)):
        if count == len(kept):
            break
        if index and groups[index] != groups[index - 1]:
            in_group, allowed = 0, overlap
        x0, y0, x1, y1 = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        area, beaten = (x1 - x0 + inclusive) * (y1 - y0 + inclusive), False
        for k in range(in_group):
            width = min(x1, x1s[k]) - max(x0, x0s[k]) + inclusive
            height = min(y1, y1s[k]) - max(y0, y0s[k]) + inclusive
            shared = width * height
            beaten |= (width > 0) & (height > 0) & (shared / (area + areas[k] - shared) > allowed)
        if not beaten:
            x0s[in_group], y0s[in_group], x1s[in_group], y1s[in_group] = x0, y0, x1, y1
            areas[in_group], kept[count] = area, index
            count, in_group = count + 1, in_group + 1
            if allowed > 0.5:
                allowed *= eta
    return count


def max_pool(x: Array, bins: Bins, top: Shape) -> Array:
    y = memory.empty((top[0], *top[2:], top[1]), x.dtype)
    threads.run(_max_pool, len(y), pixels(x), *bins, y)
    return channels_first(y)


@kernel
def _max_pool(queue: int, x: Array, images: Array, rows: Array, columns: Array, y: Array) -> None:
    channels = x.shape[3]
    for region in claim(queue):
        for i, j in np.ndindex(y.shape[1:3]):
            down, across, image = rows[region, i], columns[region, j], x[images[region]]
            start = -np.inf if down[0] < down[1] and across[0] < across[1] else 0.0
            for c in range(0, channels, LANES):
                best = splat(x, start)
                for row in range(down[0], down[1]):
                    for column in range(across[0], across[1]):
                        value = load(image[row, column], c, channels - c)
                        best = select(value > best, value, best)
                store(y[region, i, j], c, channels - c, best)


def max_pool_grad(dy: Array, x: Array, bins: Bins) -> Array:
    """Finds the maxima again, which spares inference the cost of recording them."""
    dx = np.zeros((len(x), x.shape[2] * x.shape[3], x.shape[1]), x.dtype)
    _max_pool_grad(
        pixels(x), *bins, pixels(dy), np.empty(x.shape[1], x.dtype), np.empty(x.shape[1], np.int32), dx
    )
    return channels_first(dx.reshape(len(x), *x.shape[2:], x.shape[1]))


@kernel
def _max_pool_grad(
    x: Array, images: Array, rows: Array, columns: Array, dy: Array, best: Array, places: Array, dx: Array
) -> None:
    for region, i, j in np.ndindex(dy.shape[:3]):
        down, across = rows[region, i], columns[region, j]
        best.fill(-np.inf)
        places.fill(-1)
        for row in range(down[0], down[1]):
            for column in range(across[0], across[1]):
                pixel, place = x[images[region], row, column], np.int32(row * x.shape[2] + column)
                for c in range(len(best)):
                    places[c] = place if pixel[c] > best[c] else places[c]
                    best[c] = max(best[c], pixel[c])
        for c in range(len(best)):
            if places[c] >= 0:
                dx[images[region], places[c], c] += dy[region, i, j, c]


def sensitive_pool(x: Array, bins: Bins, top: Shape) -> Array:
    """Output (c, i, j) is the mean of its own channel over bin (i, j)."""
    y = np.empty((top[0], *top[2:], top[1]), x.dtype)
    by_bin = x.reshape(len(x), *top[1:], *x.shape[2:]).transpose(0, 2, 3, 4, 5, 1)
    _sensitive_pool(np.ascontiguousarray(by_bin), *bins, y, False)
    return channels_first(y)


def sensitive_pool_grad(dy: Array, x: Array, bins: Bins) -> Array:
    by_bin = np.zeros((len(x), *dy.shape[2:], *x.shape[2:], dy.shape[1]), x.dtype)
    _sensitive_pool(by_bin, *bins, np.array(pixels(dy)), True)
    return by_bin.transpose(0, 5, 1, 2, 3, 4).reshape(x.shape)


@kernel
def _sensitive_pool(x: Array, images: Array, rows: Array, columns: Array, y: Array, backward: bool) -> None:
    for i, j, region in np.ndindex(y.shape[1], y.shape[2], len(y)):
        down, across, means = rows[region, i], columns[region, j], y[region, i, j]
        share = x.dtype.type(1 / max((down[1] - down[0]) * (across[1] - across[0]), 1))
        if not backward:
            means.fill(0)
        for row in range(down[0], down[1]):
            for column in range(across[0], across[1]):
                pixel = x[images[region], i, j, row, column]
                source, target = (means, pixel) if backward else (pixel, means)
                for c in range(len(means)):
                    target[c] += share * source[c]
