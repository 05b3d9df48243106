"""Local response normalisation across channels, one pixel at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.simd import at, fma, load, store
from minicaffe.backends.cpu.runtime.strided import channels_first, head, pixels
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.epilogue import float_type
from minicaffe.backends.rules import sqrt

PIXELS = 8  # at a time, so that a stage's stores have landed before the next reads across them


@kernel
def _lrn(queue: int, x: Any, dy: Any, out: Any, sizes: Any, constants: Any) -> None:
    """With s = k + alpha sum(x^2): y = x s^-beta, and dx = dy s^-beta - 2 alpha beta x sum(dy y / s)."""
    scratch, alpha, beta, k = workspace(queue, constants), constants[0], constants[1], constants[2]
    rows, each, channels, size, room = sizes
    squares, ratios = at(scratch, 0), at(scratch, PIXELS * room)
    for c in range(2 * PIXELS * room):
        scratch[c] = 0
    for task in claim(queue):
        end = min(rows, (task + 1) * each)
        for first in range(task * each, end, PIXELS):
            for stage in range(3 if len(dy) else 2):
                terms = squares if stage == 1 else ratios
                for pixel in range(min(PIXELS, end - first)):
                    for c in range(0, channels, LANES):
                        place, slot, lanes = (first + pixel) * channels + c, pixel * room + c, channels - c
                        value = load(x, place, lanes)
                        if stage == 0:
                            store(squares, slot + size // 2, LANES, value * value)
                            continue
                        total = load(terms, slot, LANES)
                        for i in range(1, size):
                            total += load(terms, slot + i, LANES)
                        if stage == 2:
                            store(
                                out,
                                place,
                                lanes,
                                fma(value * total, -2 * alpha * beta, load(out, place, lanes)),
                            )
                            continue
                        inverse = 1 / fma(total, alpha, k)
                        root = sqrt(inverse)
                        power = root * sqrt(root) if beta == 0.75 else inverse**beta
                        if len(dy):
                            passed = load(dy, place, lanes) * power
                            store(out, place, lanes, passed)
                            store(ratios, slot + size // 2, lanes, passed * value * inverse)
                        else:
                            store(out, place, lanes, value * power)


def lrn(x: np.ndarray, dy: np.ndarray | None, size: int, alpha: float, beta: float, k: float) -> np.ndarray:
    """The result, or given `dy`, the gradient."""
    x = pixels(x)
    out, channels = memory.empty(x.shape, x.dtype), x.shape[-1]
    if x.size:
        rows, room = x.size // channels, channels + size + LANES
        each = threads.rows_to_share(rows, 4 * channels)
        arrays = (head(x), head(x)[:0] if dy is None else head(pixels(dy)), head(out))
        sizes = (rows, each, channels, size, room)
        threads.run(
            _lrn,
            -(-rows // each),
            *arrays,
            sizes,
            np.array([alpha, beta, k], float_type(x.dtype)),
            room=2 * PIXELS * room,
        )
    return channels_first(out)
