"""Copying an image into a larger one, with a border round it."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import kernel
from minicaffe.backends.cpu.runtime.simd import at, fill, move
from minicaffe.backends.cpu.runtime.strided import as_floats, clear, contiguous, copy, head, with_bits
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.ops import Shape


@kernel
def _pad_rows(queue: int, to: Any, source: Any, value: Any, sizes: Any) -> None:
    rows, each, height, width, top, left, source_height, length, image_step, row_step = sizes
    for task in claim(queue):
        for row in range(task * each, min(rows, (task + 1) * each)):
            target, y, done = at(to, row * width), row % height - top, 0
            if 0 <= y < source_height:
                fill(target, value, left)
                move(at(target, left), at(source, row // height * image_step + y * row_step), length)
                done = left + length
            fill(at(target, done), value, width - done)


def padded(x: np.ndarray, before: Shape, size: Shape, outside: int = 0) -> np.ndarray:
    """The channels-last `x` within a contiguous array of spatial `size`, at `before`, with zeros round it.

    `outside` can give the bits of another value than zero.
    """
    if size == x.shape[1:-1] and not any(before):
        return contiguous(x)
    result = memory.empty((len(x), *size, x.shape[-1]), x.dtype)
    if x.ndim == 4 and x.size and x[0, 0].flags.c_contiguous and before[1] < size[1]:  # one kernel will do
        channels, rows = x.shape[3], len(x) * size[0]
        each, length = threads.rows_to_share(rows, size[1] * channels), min(x.shape[2], size[1] - before[1])
        sizes = (
            rows,
            each,
            size[0],
            size[1] * channels,
            before[0],
            before[1] * channels,
            x.shape[1],
            length * channels,
        )
        arrays = map(as_floats, (head(result), head(x), with_bits(outside, x.itemsize).view(x.dtype)))
        threads.run(
            _pad_rows, -(-rows // each), *arrays, (*sizes, *(step // x.itemsize for step in x.strides[:2]))
        )
        return result
    inside = result
    for axis, start in enumerate(before, 1):
        lead = (slice(None),) * axis
        end = min(start + x.shape[axis], size[axis - 1])
        clear(inside[(*lead, slice(start))], outside)
        clear(inside[(*lead, slice(end, None))], outside)
        inside, x = inside[(*lead, slice(start, end))], x[(*lead, slice(max(end - start, 0)))]
    copy(inside, x)
    return result
