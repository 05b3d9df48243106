"""The kernels of Winograd's convolution.

Only the transforms are compiled for each size of tile and of window. The kernels call them by address, so
that each further size costs little to compile.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution.toom_cook import LINE, locate, transform
from minicaffe.backends.cpu.elementwise.finishing import Finish
from minicaffe.backends.cpu.products.gemm import UNCUT_DEPTH
from minicaffe.backends.cpu.products.tile import ROWS, tile
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.indirect import call_kernel, own_address
from minicaffe.backends.cpu.runtime.simd import at, distance, table
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.ops import Shape

MOST_TILES = 4 * ROWS  # at a time, in a task that does all three stages


@functools.cache
def _transformer(role: int, m: int, r: int) -> Any:
    def transform_tiles(image: Any, planes: Any, geometry: Any, source: Any, target: Any, finish: Any) -> Any:
        """source: (the first channel, how many, the place for pixels outside, the first tile, how many)
        target: (where the first tile's planes start, the step to the next plane, the step to the next tile)
        """
        (channel, channels, outside, first, count), (start, step, tile_step) = source, target
        places = table(64)
        pixels = at(image, channel), places, channels, geometry[3], outside - channel
        for t in range(count):
            locate(places, first + t, geometry, pixels[4])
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
        blank[c] = 0
    for task in claim(queue):
        source = 0, geometry[2], distance(image, blank), first + task * each, min(each, count - task * each)
        call_kernel(
            address, (image, planes, geometry, source, (task * each * tile_step, step, tile_step), finish)
        )


@kernel
def convolve(queue: int, x: Any, y: Any, u: Any, x_is: Any, y_is: Any, sizes: Any, finish: Any) -> None:
    """All three stages for a few tiles at a time, so that these never leave one core's cache."""
    to_planes, to_image, planes, count, each, groups, group_step, plane_step, panel_step = sizes
    inputs, outputs = x_is[2], y_is[2]
    depth, width = inputs // groups, outputs // groups
    v_step, p_step = planes * inputs + LINE, planes * outputs + LINE
    blank, spare = workspace(queue, x), at(workspace(queue, y), 2 * inputs)
    v = at(workspace(queue, u), (2 * inputs + outputs) // LINE * LINE + LINE)
    products = at(v, each * v_step)
    v_rows, p_rows, depths = table(ROWS), table(ROWS), table(UNCUT_DEPTH)
    for c in range(inputs):
        blank[c] = 0
    for c in range(depth):
        depths[c] = c
    for task in claim(queue):
        tiles = min(each, count - task * each)
        source = 0, inputs, distance(x, blank), task * each, tiles
        call_kernel(to_planes, (x, u, x_is, source, (distance(u, v), inputs, v_step), ()))
        for part in range(planes * groups):
            weights = at(u, part % groups * group_step + part // groups * plane_step)
            for i in range(0, tiles, ROWS):
                for t in range(ROWS):
                    v_rows[t], p_rows[t] = min(i + t, tiles - 1) * v_step, min(i + t, tiles - 1) * p_step
                for j in range(0, width, LANES):
                    tile(
                        (at(products, part * width + j), p_rows, width - j, False),
                        (at(v, part * depth), v_rows, depths, depth),
                        (at(weights, j // LANES * panel_step), LANES),
                        (),
                        (),
                        (),
                    )
        source = 0, outputs, distance(y, spare), task * each, tiles
        call_kernel(to_image, (y, u, y_is, source, (distance(u, products), outputs, p_step), finish))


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
    p = at(v, MOST_TILES * v_step)
    v_rows, du_rows, depths = table(ROWS), table(ROWS), table(MOST_TILES)
    for c in range(max(depth, width)):
        blank[c] = 0
    for t in range(MOST_TILES):
        depths[t] = t * v_step
    for task in claim(queue):
        part, first_plane = task // spans, task % spans * span
        first, group, sums = part // groups * each, part % groups, at(du, part * depth * du_step)
        for near in range(first, min(count, first + each), MOST_TILES):
            tiles = min(MOST_TILES, min(count, first + each) - near)
            if spans == 1:
                source = group * depth, depth, distance(x, blank), near, tiles
                call_kernel(of_x, (x, du, x_is, source, (distance(du, v), depth, v_step), ()))
                source = group * width, width, distance(dy, blank), near, tiles
                call_kernel(of_dy, (dy, du, dy_is, source, (distance(du, p), width, p_step), ()))
            else:
                v, p = (
                    at(staged[0], near * v_step + group * depth),
                    at(staged[1], near * p_step + group * width),
                )
            for plane in range(first_plane, first_plane + span):
                for i in range(0, depth, ROWS):
                    for c in range(ROWS):
                        v_rows[c], du_rows[c] = min(i + c, depth - 1), min(i + c, depth - 1) * du_step
                    for j in range(0, width, LANES):
                        tile(
                            (at(sums, plane * width + j), du_rows, width - j, near > first),
                            (at(v, plane * v_plane), v_rows, depths, tiles),
                            (at(p, plane * p_plane + j), p_step),
                            (),
                            (),
                            (),
                        )
