"""The kernels of Winograd's convolution, each compiled for one size of tile and of window."""

from __future__ import annotations

import functools
from typing import Any

from minicaffe.backends.cpu.convolution.toom_cook import INPUT, LINE, OUTPUT_GRAD, locate, transform
from minicaffe.backends.cpu.products.gemm import UNCUT_DEPTH
from minicaffe.backends.cpu.products.tile import ROWS, tile
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, distance, table
from minicaffe.backends.cpu.runtime.tasks import claim, workspace

MOST_TILES = 4 * ROWS  # at a time, in a task that does all three stages


@functools.cache
def transformer(m: int, r: int) -> Any:
    """One stage, between an image and planes in memory."""

    def stage(queue: int, image: Any, planes: Any, geometry: Any, sizes: Any, finish: Any) -> None:
        role, first, count, each, tile_step, step = sizes
        places, blank = table(64), workspace(queue, image)
        for c in range(geometry[2]):
            blank[c] = 0
        pixels = at(image, 0), places, geometry[2], geometry[3], distance(image, blank)
        for task in claim(queue):
            for t in range(task * each, min(count, (task + 1) * each)):
                locate(places, first + t, geometry, pixels[4])
                transform(role, m, r, pixels, (at(planes, t * tile_step), step, tile_step), finish)

    stage.__qualname__ = f"stage_{m}_{r}"  # Numba names symbols and cache files by it
    return kernel(stage)


@functools.cache
def convolver(first: int, last: int, m: int, r: int) -> Any:
    """All three stages for a few tiles at a time, so that these never leave one core's cache."""
    side = m + r - 1

    def convolve(queue: int, x: Any, y: Any, u: Any, x_is: Any, y_is: Any, sizes: Any, finish: Any) -> None:
        count, each, groups, group_step, plane_step, panel_step = sizes
        inputs, outputs = x_is[2], y_is[2]
        depth, width, planes = inputs // groups, outputs // groups, side * side
        v_step, p_step = planes * inputs + LINE, planes * outputs + LINE
        blank, spare = workspace(queue, x), at(workspace(queue, y), 2 * inputs)
        v = at(workspace(queue, u), (2 * inputs + outputs) // LINE * LINE + LINE)
        products = at(v, each * v_step)
        places, v_rows, p_rows, depths = table(64), table(ROWS), table(ROWS), table(UNCUT_DEPTH)
        for c in range(inputs):
            blank[c] = 0
        for c in range(depth):
            depths[c] = c
        x_pixels = at(x, 0), places, inputs, x_is[3], distance(x, blank)
        y_pixels = at(y, 0), places, outputs, y_is[3], distance(y, spare)
        for task in claim(queue):
            tiles = min(each, count - task * each)
            for t in range(tiles):
                locate(places, task * each + t, x_is, x_pixels[4])
                transform(first, m, r, x_pixels, (at(v, t * v_step), inputs, v_step), ())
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
            for t in range(tiles):
                locate(places, task * each + t, y_is, y_pixels[4])
                transform(last, m, r, y_pixels, (at(products, t * p_step), outputs, p_step), finish)

    convolve.__qualname__ = f"convolve_{first}_{m}_{r}"
    return kernel(convolve)


@functools.cache
def correlator(m: int, r: int) -> Any:
    """The same for the weights' gradient. A task sums one group over a run of tiles."""
    planes = (m + r - 1) ** 2

    def correlate(queue: int, x: Any, dy: Any, du: Any, x_is: Any, dy_is: Any, sizes: Any) -> None:
        count, each, groups = sizes
        depth, width = x_is[2] // groups, dy_is[2] // groups
        v_step, p_step = planes * depth + LINE, planes * width + LINE
        blank = workspace(queue, x)
        v = at(workspace(queue, du), max(depth, width) // LINE * LINE + LINE)
        p = at(v, MOST_TILES * v_step)
        places, v_rows, du_rows, depths = table(64), table(ROWS), table(ROWS), table(MOST_TILES)
        for c in range(max(depth, width)):
            blank[c] = 0
        for t in range(MOST_TILES):
            depths[t] = t * v_step
        for task in claim(queue):
            first, group = task // groups * each, task % groups
            own_x, own_dy = at(x, group * depth), at(dy, group * width)
            sums = at(du, task * depth * p_step)
            for near in range(first, min(count, first + each), MOST_TILES):
                tiles = min(MOST_TILES, min(count, first + each) - near)
                for t in range(tiles):
                    locate(places, near + t, x_is, distance(own_x, blank))
                    pixels = own_x, places, depth, x_is[3], 0
                    transform(INPUT, m, r, pixels, (at(v, t * v_step), depth, v_step), ())
                    locate(places, near + t, dy_is, distance(own_dy, blank))
                    pixels = own_dy, places, width, dy_is[3], 0
                    transform(OUTPUT_GRAD, m, r, pixels, (at(p, t * p_step), width, p_step), ())
                for plane in range(planes):
                    for i in range(0, depth, ROWS):
                        for c in range(ROWS):
                            v_rows[c], du_rows[c] = min(i + c, depth - 1), min(i + c, depth - 1) * p_step
                        for j in range(0, width, LANES):
                            tile(
                                (at(sums, plane * width + j), du_rows, width - j, near > first),
                                (at(v, plane * depth), v_rows, depths, tiles),
                                (at(p, plane * width + j), p_step),
                                (),
                                (),
                                (),
                            )

    correlate.__qualname__ = f"correlate_{m}_{r}"
    return kernel(correlate)
