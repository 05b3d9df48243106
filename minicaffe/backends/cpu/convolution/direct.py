"""Convolution as one matrix product over a view of the image's patches.

Images are channels-last. Weights are groups x kernel... x inputs x outputs, in any memory order.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np

from minicaffe.backends.cpu.convolution.padding import padded
from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.finishing import Scaling
from minicaffe.backends.cpu.products.gemm import Matrices, Panels, multiply, pack
from minicaffe.backends.cpu.products.sparse import WIDTH
from minicaffe.backends.cpu.products.words import as_words
from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.recording import cached
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, clear, contiguous
from minicaffe.backends.epilogue import Epilogue, float_type
from minicaffe.backends.ops import Cache, Shape, Window

FEW_PLACES = 256  # in a batch, with which rearranging the weights costs about as much as using them
FEW_PLANES = 4  # of an image whose channels come first, that are read as they lie


def _patches(
    x: np.ndarray, first: Shape, kernel: Shape, stride: Shape, step: Shape, size: Shape, groups: int
) -> np.ndarray:
    """`x`, which has no gaps, as groups x N x size... x kernel... x channels. NumPy checks the bounds."""
    image, *spatial, item = x.strides
    channels = x.shape[-1] // groups
    shape = (groups, len(x), *size, *kernel, channels)
    moves = [n * s for steps in (stride, step) for n, s in zip(steps, spatial)]
    start, whole = (
        sum(n * s for n, s in zip(first, spatial)),
        x if x.flags.c_contiguous else channels_first(x),
    )
    return np.ndarray(shape, x.dtype, whole.data, start, (channels * item, image, *moves, item))


def _padded_patches(
    x: np.ndarray, window: Window, size: Shape, groups: int, outside: int = 0, keeps_planes: bool = False
) -> np.ndarray:
    reach = zip(x.shape[1:], size, window.stride, window.extent, window.pad)
    sides = tuple(max(n + p, (m - 1) * s + e) for n, m, s, e, p in reach)
    is_planar = x.strides[-2] == x.itemsize and (len(x) == 1 or x.strides[0] == x.shape[-1] * x.strides[-1])
    if keeps_planes and is_planar and 1 < x.shape[-1] <= FEW_PLANES:
        planes = padded(channels_first(x).reshape(-1, *x.shape[1:-1], 1), window.pad, sides, outside)
        x = channels_last(planes.reshape(len(x), x.shape[-1], *sides))
    else:
        x = padded(x, window.pad, sides, outside)
    return _patches(x, (0,) * len(size), window.kernel, window.stride, window.dilation, size, groups)


def _factors(x: np.ndarray, groups: int) -> np.ndarray:
    """Narrow numbers as words, of which each group has its own."""
    if x.dtype.kind == "f":
        return x
    words = as_words(x.reshape(*x.shape[:-1], groups, -1) if groups > 1 else x, -1)
    return words if groups == 1 else contiguous(words).reshape(*x.shape[:-1], -1)


def by_group(y: np.ndarray, groups: int) -> np.ndarray:
    """... x C as groups x ... x C / groups."""
    split = y.reshape(*y.shape[:-1], groups, -1)
    return split.transpose(y.ndim - 1, *range(y.ndim - 1), y.ndim)


def panels_for(w: np.ndarray, is_narrow: bool) -> Panels:
    return pack(Matrices(as_words(w, -2) if is_narrow else w, 1, w.ndim - 2))


def forward(
    x: np.ndarray,
    panels: Panels,
    outputs: int,
    window: Window,
    size: Shape,
    bias: np.ndarray | None,
    epilogue: Epilogue,
    scaling: Scaling | None = None,
) -> np.ndarray:
    groups, rank = len(panels.view), len(size)
    outside = 0x01010101 * epilogue.input_grid.zero_point if epilogue.input_grid else 0
    patches = _padded_patches(_factors(x, groups), window, size, groups, outside, keeps_planes=True)
    y = finishing.result((len(x), *size, outputs), x.dtype, epilogue)
    finish = finishing.finish_for(epilogue, y, outputs, bias, scaling)
    multiply(Matrices(patches, 1, rank + 1), panels, Matrices(by_group(y, groups), 1, rank + 1), finish)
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


def has_gaps(window: Window, size: Shape) -> bool:
    """Whether some inputs meet no tap of the kernel."""
    return any(len(_phases(n, k, s, p, d)) < min(s, n) for n, k, s, p, d in zip(size, *window))


def input_grad(
    dy: np.ndarray,
    w: np.ndarray,
    window: Window,
    size: Shape,
    cache: Cache | None,
    bias: np.ndarray | None,
    epilogue: Epilogue,
) -> np.ndarray:
    """At a stride above 1, the epilogue can have no addend. Where there are gaps, there can be no bias."""
    groups, rank, is_narrow = len(w), len(size), dy.dtype.kind != "f"
    axes = [_phases(*geometry) for geometry in zip(size, *window)]
    dx = finishing.result((len(dy), *size, groups * w.shape[-2]), dy.dtype, epilogue)
    if has_gaps(window, size):
        clear(dx)
    if not all(axes):
        return dx
    step = tuple(d // math.gcd(s, d) for s, d in zip(window.stride, window.dilation))
    before = tuple(max(0, -min(phase[4] for phase in phases)) for phases in axes)
    ends = (max(first + n + (k - 1) * d for _, _, n, k, first in phases) for phases, d in zip(axes, step))
    dy = padded(
        _factors(dy, groups), before, tuple(b + max(end, n) for b, end, n in zip(before, ends, dy.shape[1:]))
    )
    if is_narrow:
        w = cached(cache, "input words", functools.partial(as_words, w, -1))
    finish = finishing.finish_for(epilogue, dx, dx.shape[-1], bias)
    packs = is_narrow or math.prod(window.kernel) > 1 or math.prod(dy.shape[:-1]) > FEW_PLACES
    for phase in itertools.product(*axes):
        inputs, taps, count, kernel, first = zip(*phase)
        name = ("direct input", is_narrow, *(part.start for part in taps))
        weights = Matrices(w[(slice(None), *taps)].swapaxes(-1, -2), 1, rank + 1)
        right = cached(cache, name, functools.partial(pack, weights)) if packs else weights
        start = tuple(b + f for b, f in zip(before, first))
        patches = _patches(dy, start, kernel, (1,) * rank, step, count, groups)
        out = by_group(dx, groups)[(slice(None), slice(None), *inputs)]
        multiply(Matrices(patches, 1, rank + 1), right, Matrices(out, 1, rank + 1), finish)
    return dx


def weight_grad(x: np.ndarray, dy: np.ndarray, window: Window, groups: int) -> np.ndarray:
    size = dy.shape[1:-1]
    rank, inputs, outputs = len(size), x.shape[-1] // groups, dy.shape[-1] // groups
    patches, dy = _padded_patches(x, window, size, groups), by_group(dy, groups)
    dtype = float_type(x.dtype)
    places, taps = range(1, rank + 2), range(rank + 2, patches.ndim)
    # This way round the result is in Caffe's order; the other way skips the zeros that a ReLU left in x.
    is_dense = math.prod(window.kernel) == 1 and inputs >= 32 and (outputs < WIDTH or x.dtype != dtype)
    if is_dense or math.prod(dy.shape[1:-1]) <= min(outputs, FEW_PLACES):
        dw = memory.empty((groups, outputs, inputs, *window.kernel), dtype)
        columns = Matrices(np.moveaxis(patches, -1, rank + 2), 1, rank + 1)
        multiply(Matrices(dy.transpose(0, rank + 2, *places), 1), columns, Matrices(dw, 1))
        return dw.transpose(0, *range(3, dw.ndim), 2, 1)
    dw = memory.empty((groups, *window.kernel, inputs, outputs), dtype)
    transposed = Matrices(patches.transpose(0, *taps, *places), 1, rank + 1)
    multiply(transposed, Matrices(dy, 1, rank + 1), Matrices(dw, 1, rank + 1))
    return dw
