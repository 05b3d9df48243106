"""The kernels of Winograd's convolution.

Only the transforms are compiled for each size of tile and of window. The kernels call them by address, so
that each further size costs little to compile.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution.toom_cook import LINE, locate, side_of, transform
from minicaffe.backends.cpu.elementwise.finishing import Finish
from minicaffe.backends.cpu.products.gemm import UNCUT_DEPTH
from minicaffe.backends.cpu.products.tile import ROWS, tiles
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.indirect import call_kernel, own_address
from minicaffe.backends.cpu.runtime.simd import at, distance, prefetch_run, table
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.ops import Shape

MOST_TILES = 4 * ROWS  # at a time, in a task that does all three stages
TILE_TABLE = MOST_TILES + ROWS
SUMMED_TILES = 64  # at a time, for the weights' gradient
MOST_CACHED = 128 * LANES  # pairs of an input and an output, whose transformed gradient a core can keep
INPUT_TABLE = MOST_CACHED // LINE + ROWS


@functools.cache
def _transformer(role: int, m: int, r: int) -> Any:
    side = side_of(role, m, r)

    def transform_tiles(image: Any, planes: Any, geometry: Any, source: Any, target: Any, finish: Any) -> Any:
        """source: (the first channel, how many, the place for pixels outside, the first tile, how many)
        target: (where the first tile's planes start, the step to the next plane, the step to the next tile)
        """
        (channel, channels, outside, first, count), (start, step, tile_step) = source, target
        places = table(64)
        pixels = at(image, channel), places, channels, geometry[3], outside - channel
        pad_y, pad_x, down, across = geometry[4:8]
        (n, row), column = divmod(first // across, down), first % across
        for t in range(count):
            locate(places, side, (n, row * m - pad_y, column * m - pad_x), geometry, pixels[4])
            # The next row of tiles will want these rows, which are quickest to fetch in the order of memory.
            coming = (n * geometry[0] + row * m - pad_y + side) * geometry[1] * geometry[3]
            prefetch_run(image, coming + column * geometry[9], geometry[9])
            column += 1
            if column == across:
                n, row, column = (n + 1, 0, 0) if row + 1 == down else (n, row + 1, 0)
            transform(role, m, r, pixels, (at(planes, start + t * tile_step), step, tile_step), finish)
        return own_address()

    return kernel(transform_tiles)


def transform_address(
    role: int, m: int, r: int, image: np.ndarray, planes: np.ndarray, geometry: Shape, finish: Finish = ()
) -> int:
    """Of the transform between such arrays. Given no tiles, it does nothing else."""
    address: int = _transformer(role, m, r)(image, planes, geometry, (0,) * 5, (0,) * 3, finish)
    return address


@kernel
def stage(queue: int, image: Any, planes: Any, geometry: Any, sizes: Any, finish: Any) -> None:
    """One transform, between an image and planes in memory."""
    address, first, count, each, tile_step, step = sizes
    blank = workspace(queue, image)
    for c in range(geometry[2]):
        blank[c] = geometry[8]
    for task in claim(queue):
        source = 0, geometry[2], distance(image, blank), first + task * each, min(each, count - task * each)
        call_kernel(
            address, (image, planes, geometry, source, (task * each * tile_step, step, tile_step), finish)
        )


@kernel
def convolve(
    queue: int, x: Any, y: Any, u: Any, kinds: Any, x_is: Any, y_is: Any, sizes: Any, finish: Any
) -> None:
    """All three stages for a few tiles at a time, so that these never leave one core's cache.

    `kinds` are arrays with the types of the transformed tiles, their products, and their words of `terms`.
    """
    to_planes, to_image, terms, planes, count, each, groups, group_step, plane_step, panel_step = sizes
    inputs, outputs = x_is[2], y_is[2]
    depth, width = inputs // terms // groups, outputs // groups
    v_step, p_step = planes * inputs // terms + LINE, planes * outputs + LINE
    blank, spare = workspace(queue, x), at(workspace(queue, y), 2 * inputs)
    start = (2 * inputs + outputs) // LINE * LINE + LINE
    v, products = at(workspace(queue, kinds[2]), start), at(workspace(queue, kinds[1]), start + each * v_step)
    to_v = distance(kinds[0], v), inputs, v_step * terms
    v_rows, p_rows, depths = table(TILE_TABLE), table(TILE_TABLE), table(UNCUT_DEPTH)
    for c in range(inputs):
        blank[c] = x_is[8]
    for c in range(depth):
        depths[c] = c
    for task in claim(queue):
        some = min(each, count - task * each)
        source = 0, inputs, distance(x, blank), task * each, some
        call_kernel(to_planes, (x, kinds[0], x_is, source, to_v, ()))
        for t in range(some + ROWS):
            v_rows[t], p_rows[t] = min(t, some - 1) * v_step, min(t, some - 1) * p_step
        for plane in range(planes):
            for group in range(groups):
                part = plane * groups + group
                tiles(
                    (at(products, part * width), p_rows, some, width, False),
                    (at(v, part * depth), v_rows, depths, depth),
                    (at(u, group * group_step + plane * plane_step), LANES, panel_step),
                    (),
                    (),
                    (),
                )
        source = 0, outputs, distance(y, spare), task * each, some
        call_kernel(
            to_image, (y, kinds[1], y_is, source, (distance(kinds[1], products), outputs, p_step), finish)
        )


@kernel
def correlate(queue: int, x: Any, dy: Any, du: Any, x_is: Any, dy_is: Any, staged: Any, sizes: Any) -> None:
    """The same for the weights' gradient. A task sums one group over a run of tiles, for `span` planes.

    With fewer than all the planes, it does not transform the tiles, but finds them `staged`, as `x` and `dy`.
    """
    of_x, of_dy, planes, span, count, each, groups = sizes
    depth, width, spans = x_is[2] // groups, dy_is[2] // groups, planes // span
    v_plane, p_plane = (depth, width) if spans == 1 else (x_is[2], dy_is[2])
    v_step, p_step, du_step = planes * v_plane + LINE, planes * p_plane + LINE, planes * width + LINE
    blank = workspace(queue, x)
    v = at(workspace(queue, du), max(depth, width) // LINE * LINE + LINE)
    p = at(v, SUMMED_TILES * v_step)
    v_rows, du_rows, depths = table(INPUT_TABLE), table(INPUT_TABLE), table(SUMMED_TILES)
    for c in range(depth + ROWS):
        v_rows[c], du_rows[c] = min(c, depth - 1), min(c, depth - 1) * du_step
    for c in range(max(depth, width)):
        blank[c] = 0
    for t in range(SUMMED_TILES):
        depths[t] = t * v_step
    for task in claim(queue):
        part, first_plane = task // spans, task % spans * span
        first, group, sums = part // groups * each, part % groups, at(du, part * depth * du_step)
        for near in range(first, min(count, first + each), SUMMED_TILES):
            some = min(SUMMED_TILES, min(count, first + each) - near)
            if spans == 1:
                source = group * depth, depth, distance(x, blank), near, some
                call_kernel(of_x, (x, du, x_is, source, (distance(du, v), depth, v_step), ()))
                source = group * width, width, distance(dy, blank), near, some
                call_kernel(of_dy, (dy, du, dy_is, source, (distance(du, p), width, p_step), ()))
            else:
                v, p = (
                    at(staged[0], near * v_step + group * depth),
                    at(staged[1], near * p_step + group * width),
                )
            for plane in range(first_plane, first_plane + span):
                tiles(
                    (at(sums, plane * width), du_rows, depth, width, near > first),
                    (at(v, plane * v_plane), v_rows, depths, some),
                    (at(p, plane * p_plane), p_step, LANES),
                    (),
                    (),
                    (),
                )
