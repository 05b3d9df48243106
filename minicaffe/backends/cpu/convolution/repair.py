"""Keeping NaN and infinity within their receptive field and their group.

Winograd's algorithm spreads one over its tile, and the zeros between joined groups or in a folded kernel turn
one into NaN. So a few results of each tile are looked at afterwards, and a spoilt tile is computed directly.
A NaN among a tile's inputs reaches every channel of the group, in at least one of the tile's corners.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.finishing import ADD, BIAS, RECTIFY, Finisher, constant, finish_for
from minicaffe.backends.cpu.products import sparse
from minicaffe.backends.cpu.runtime import threads
from minicaffe.backends.cpu.runtime.compiler import intrinsic, kernel, subroutine, types
from minicaffe.backends.cpu.runtime.emitter import LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, fma, load, scalar, splat, total
from minicaffe.backends.cpu.runtime.strided import contiguous, head, pitch_of
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.epilogue import NOTHING, Epilogue
from minicaffe.backends.ops import Shape, Window

MOST_AXES = 3


@subroutine
def _gather_patch(patch: Any, x: Any, sources: Any, steps: Any, inputs: int) -> bool:
    """Copy what one result reads, in the order of Caffe's weights. Gives whether it has a NaN."""
    (zs, depth), (ys, height), (xs, width) = sources
    taps, has_nan = depth * height * width, False
    for tap in range(taps):
        z, y, across = zs[tap // (height * width)], ys[tap // width % height], xs[tap % width]
        pixel, is_inside = at(x, z * steps[1] + y * steps[2] + across * steps[3]), min(z, y, across) >= 0
        for c in range(inputs):
            patch[c * taps + tap] = scalar(pixel, c * steps[4]) if is_inside else 0
            has_nan |= patch[c * taps + tap] != patch[c * taps + tap]
    return has_nan


@intrinsic
def _finish_one(_: Any, y: Any, place: Any, value: Any, channel: Any, finish: Any) -> Any:
    def emit(e: Emitter) -> None:
        sums = [e.splat(e.cast(2, finish[-2].dtype), 1)]
        Finisher(e, 4, BIAS | ADD | RECTIFY).store(e.pointer(0), [e.integer(1)], sums, e.integer(3))

    return emitted(types.void, (y, place, value, channel, finish), emit)


@subroutine
def _recomputed(patch: Any, weights: Any, runs: int, run_step: int, length: int) -> Any:
    """One result. Its weights lie in `runs` runs of `length`."""
    sums = splat(patch, 0)
    for run in range(runs):
        own = at(weights, run * run_step)
        for k in range(0, length, LANES):
            sums = fma(load(patch, run * length + k, length - k), load(own, k, length - k), sums)
    return total(sums)


@kernel
def _repair(
    queue: int, x: Any, y: Any, weights: Any, survey: Any, tables: Any, steps: Any, sizes: Any, finish: Any
) -> None:
    bands, each, depth, height, width, channels, pitch, side, joined, inputs, outputs, back = sizes
    zs, ys, xs = tables
    patch, taps = workspace(queue, weights), zs.shape[1] * ys.shape[1] * xs.shape[1]
    output_step, layout = inputs * taps, (np.int64(1), np.int64(0), inputs * taps)
    if back:
        output_step, layout = taps, (inputs, outputs * taps, taps)
    down = (height + side - 1) // side
    if len(survey) and sparse.is_finite(at(survey, 0), len(survey)):
        bands = 0
    for task in claim(queue):
        for band in range(task * each, min(bands, (task + 1) * each)):
            plane, top = band // down, band % down * side
            image, bottom = plane * height * width * pitch, min(top + side, height) - 1
            for left in range(0, width, side):
                right = min(left + side, width) - 1
                for first in range(0, channels, joined):
                    upper = at(y, image + top * width * pitch + first)
                    lower = at(y, image + bottom * width * pitch + first)
                    probe = scalar(upper, left * pitch) + scalar(upper, right * pitch)
                    probe += scalar(lower, left * pitch) + scalar(lower, right * pitch)
                    if probe - probe == 0:
                        continue
                    across = right + 1 - left
                    for item in range((bottom + 1 - top) * across * (joined // outputs)):
                        pixel, group = (
                            item // (joined // outputs),
                            first // outputs + item % (joined // outputs),
                        )
                        row, column = top + pixel // across, left + pixel % across
                        sources = (
                            (at(zs, plane % depth * zs.shape[1]), zs.shape[1]),
                            (at(ys, row * ys.shape[1]), ys.shape[1]),
                            (at(xs, column * xs.shape[1]), xs.shape[1]),
                        )
                        start = at(x, plane // depth * steps[0] + group * inputs * steps[4])
                        has_nan = _gather_patch(patch, start, sources, steps, inputs)
                        for o in range(outputs):
                            own, channel = (
                                at(weights, group * outputs * inputs * taps + o * output_step),
                                group * outputs + o,
                            )
                            value = math.nan if has_nan else _recomputed(patch, own, *layout)
                            _finish_one(
                                y, image + (row * width + column) * pitch + channel, value, channel, finish
                            )


@functools.lru_cache(maxsize=1024)
def _sources(size: Shape, source: Shape, window: Window, back: bool) -> tuple[np.ndarray, ...]:
    """For each of three axes, result and tap: the place that is read, or -1."""
    tables = [np.zeros((1, 1), np.int64)] * (MOST_AXES - len(size))
    for results, places, taps, stride, pad, dilation in zip(size, source, *window):
        position, reach = np.arange(results)[:, None], np.arange(taps) * dilation - pad
        place, rest = np.divmod(position - reach, stride) if back else (position * stride + reach, 0)
        tables.append(np.where((place >= 0) & (place < places) & (rest == 0), place, -1).astype(np.int64))
    return tuple(tables)


def repair(
    y: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    groups: int,
    computed_groups: int,
    tile: int,
    back: bool = False,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
) -> None:
    """Mend `y`, the convolution of `x`; or with `back`, the gradient that a top diff `x` gave.

    Both are channels-last, and `weights` are as Caffe has them. `y` was computed in `computed_groups`
    groups, and in tiles of side `tile`.
    """
    if not (y.size and x.size):
        return
    missing = MOST_AXES - len(window.kernel)
    depth, height, width = (1,) * missing + y.shape[1:-1]
    image, *steps = (step // x.itemsize for step in x.strides)
    channels, inputs, bands = y.shape[-1], x.shape[-1] // groups, len(y) * depth * -(-height // tile)
    each = threads.rows_to_share(bands, 16 * -(-width // tile) * computed_groups)
    sizes = (
        bands,
        each,
        depth,
        height,
        width,
        channels,
        pitch_of(y),
        tile,
        channels // computed_groups,
        inputs,
    )
    # Without tiles, a pass over the smaller array is quicker than a look at each pixel.
    whole = x if back and x.size < y.size else y
    is_surveyed = tile == 1 and whole.flags.c_contiguous
    survey = sparse.survey(whole) if is_surveyed else constant(0, 0, weights.dtype)
    threads.run(
        _repair,
        -(-bands // each),
        head(x),
        head(y),
        head(contiguous(weights)),
        survey,
        _sources(y.shape[1:-1], x.shape[1:-1], window, back),
        (image, *[0] * missing, *steps),
        (*sizes, channels // groups, int(back)),
        finish_for(epilogue, y, channels, bias),
        room=inputs * math.prod(window.kernel),
    )
