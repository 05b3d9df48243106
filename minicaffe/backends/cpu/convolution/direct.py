"""Convolution as one matrix product over a view of the image's patches.

Images are channels-last. Weights are groups x kernel... x inputs x outputs, in any memory order.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from minicaffe.backends.cpu.products.gemm import Matrices, multiply, pack
from minicaffe.backends.cpu.products.sparse import WIDTH
from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.recording import cached
from minicaffe.backends.cpu.runtime.strided import padded, zeros
from minicaffe.backends.ops import Cache, Shape, Slope, Window

FEW_PLACES = 256  # in a batch, with which rearranging the weights costs about as much as using them


def _patches(
    x: np.ndarray, first: Shape, kernel: Shape, stride: Shape, step: Shape, size: Shape, groups: int
) -> np.ndarray:
    """The contiguous `x` as groups x N x size... x kernel... x channels. NumPy checks the bounds."""
    image, *spatial, item = x.strides
    channels = x.shape[-1] // groups
    shape = (groups, len(x), *size, *kernel, channels)
    moves = [n * s for steps in (stride, step) for n, s in zip(steps, spatial)]
    start = sum(n * s for n, s in zip(first, spatial))
    return np.ndarray(shape, x.dtype, x.data, start, (channels * item, image, *moves, item))


def _padded_patches(x: np.ndarray, window: Window, size: Shape, groups: int) -> np.ndarray:
    reach = zip(x.shape[1:], size, window.stride, window.extent, window.pad)
    x = padded(x, window.pad, tuple(max(n + p, (m - 1) * s + e) for n, m, s, e, p in reach))
    return _patches(x, (0,) * len(size), window.kernel, window.stride, window.dilation, size, groups)


def by_group(y: np.ndarray, groups: int) -> np.ndarray:
    """... x C as groups x ... x C / groups."""
    split = y.reshape(*y.shape[:-1], groups, -1)
    return split.transpose(y.ndim - 1, *range(y.ndim - 1), y.ndim)


def forward(
    x: np.ndarray,
    w: np.ndarray,
    window: Window,
    size: Shape,
    cache: Cache | None,
    bias: np.ndarray | None,
    slope: Slope,
) -> np.ndarray:
    groups, rank = len(w), len(size)
    panels = cached(cache, "direct", lambda: pack(Matrices(w, 1, rank + 1)))
    y = memory.empty((len(x), *size, groups * w.shape[-1]), x.dtype)
    patches = Matrices(_padded_patches(x, window, size, groups), 1, rank + 1)
    multiply(patches, panels, Matrices(by_group(y, groups), 1, rank + 1), bias, slope)
    return y


def _phases(
    size: int, kernel: int, stride: int, pad: int, dilation: int
) -> list[tuple[slice, slice, int, int, int]]:
    """Along one axis, the inputs that are `stride` apart meet the same taps of the kernel.

    For each such set: its inputs, its taps, how many of each, and the output that the first of both meet.
    """
    found = []
    for start in range(min(stride, size)):
        taps = [t for t in range(kernel) if (start + pad - t * dilation) % stride == 0]
        if taps:
            backwards = slice(taps[-1], None, -stride // math.gcd(stride, dilation))
            output = (start + pad - taps[-1] * dilation) // stride
            found.append(
                (slice(start, None, stride), backwards, len(range(start, size, stride)), len(taps), output)
            )
    return found


def input_grad(dy: np.ndarray, w: np.ndarray, window: Window, size: Shape, cache: Cache | None) -> np.ndarray:
    groups, rank = len(w), len(size)
    axes = [_phases(*geometry) for geometry in zip(size, *window)]
    covered = all(len(phases) == min(s, n) for phases, s, n in zip(axes, window.stride, size))
    dx = (memory.empty if covered else zeros)((len(dy), *size, groups * w.shape[-2]), dy.dtype)
    if not all(axes):
        return dx
    step = tuple(d // math.gcd(s, d) for s, d in zip(window.stride, window.dilation))
    before = tuple(max(0, -min(phase[4] for phase in phases)) for phases in axes)
    ends = (max(first + n + (k - 1) * d for _, _, n, k, first in phases) for phases, d in zip(axes, step))
    dy = padded(dy, before, tuple(b + max(end, n) for b, end, n in zip(before, ends, dy.shape[1:])))
    packs = math.prod(window.kernel) > 1 or math.prod(dy.shape[:-1]) > FEW_PLACES
    for phase in itertools.product(*axes):
        inputs, taps, count, kernel, first = zip(*phase)
        name = ("direct input", *(part.start for part in taps))
        weights = Matrices(w[(slice(None), *taps)].swapaxes(-1, -2), 1, rank + 1)
        right = cached(cache, name, functools.partial(pack, weights)) if packs else weights
        start = tuple(b + f for b, f in zip(before, first))
        patches = _patches(dy, start, kernel, (1,) * rank, step, count, groups)
        out = by_group(dx, groups)[(slice(None), slice(None), *inputs)]
        multiply(Matrices(patches, 1, rank + 1), right, Matrices(out, 1, rank + 1))
    return dx


def weight_grad(x: np.ndarray, dy: np.ndarray, window: Window, groups: int) -> np.ndarray:
    size = dy.shape[1:-1]
    rank, inputs, outputs = len(size), x.shape[-1] // groups, dy.shape[-1] // groups
    patches, dy = _padded_patches(x, window, size, groups), by_group(dy, groups)
    places, taps = range(1, rank + 2), range(rank + 2, patches.ndim)
    # This way round the result is in Caffe's order; the other way skips the zeros that a ReLU left in x.
    is_narrow = math.prod(window.kernel) == 1 and inputs >= 32 and outputs < WIDTH
    if is_narrow or math.prod(dy.shape[1:-1]) <= min(outputs, FEW_PLACES):
        dw = memory.empty((groups, outputs, inputs, *window.kernel), x.dtype)
        columns = Matrices(np.moveaxis(patches, -1, rank + 2), 1, rank + 1)
        multiply(Matrices(dy.transpose(0, rank + 2, *places), 1), columns, Matrices(dw, 1))
        return dw.transpose(0, *range(3, dw.ndim), 2, 1)
    dw = memory.empty((groups, *window.kernel, inputs, outputs), x.dtype)
    transposed = Matrices(patches.transpose(0, *taps, *places), 1, rank + 1)
    multiply(transposed, Matrices(dy, 1, rank + 1), Matrices(dw, 1, rank + 1))
    return dw
