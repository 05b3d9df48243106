"""An image's patches as the rows of a matrix, each in the order of a filter's weights: Caffe's im2col."""

from __future__ import annotations

import itertools

import numpy as np

from minicaffe.backends.cpu.convolution.padding import padded
from minicaffe.backends.cpu.runtime.recording import perform
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, copied, zeros
from minicaffe.backends.ops import Shape, Window


def _padded_size(size: Shape, window: Window) -> Shape:
    reach = zip(size, window.positions(size), window.stride, window.extent, window.pad)
    return tuple(max(n + p, (m - 1) * s + e) for n, m, s, e, p in reach)


def patches(x: np.ndarray, window: Window) -> np.ndarray:
    size, rank = x.shape[2:], x.ndim - 2
    image = padded(channels_last(x), window.pad, _padded_size(size, window))
    item, *spatial, channel = image.strides
    moves = [n * s for steps in (window.stride, window.dilation) for n, s in zip(steps, spatial)]
    shape = (len(x), *window.positions(size), x.shape[1], *window.kernel)
    view = np.ndarray(shape, x.dtype, image.data, 0, (item, *moves[:rank], channel, *moves[rank:]))
    return copied(view).reshape(np.prod(shape[: rank + 1]), -1)


def patches_grad(rows: np.ndarray, shape: Shape, window: Window) -> np.ndarray:
    (items, channels), size, rank = shape[:2], shape[2:], len(shape) - 2
    places, taps = window.positions(size), range(rank + 2, 2 * rank + 2)
    split = rows.reshape(items, *places, channels, *window.kernel)
    by_tap = copied(split.transpose(*taps, *range(rank + 2)))
    image = zeros((items, *_padded_size(size, window), channels), rows.dtype)
    for tap in itertools.product(*map(range, window.kernel)):
        axes = zip(tap, window.dilation, places, window.stride)
        seen = image[:, *(slice(t * d, t * d + (m - 1) * s + 1, s) for t, d, m, s in axes)]
        perform(np.add, seen, by_tap[tap], seen)
    return channels_first(image[:, *(slice(p, p + n) for p, n in zip(window.pad, size))])
