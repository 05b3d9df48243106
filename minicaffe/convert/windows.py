"""Padding, pooling and resizing in forms that every Caffe has.

Much of it is done by convolutions with fixed weights, since those are what every compiler takes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.convert.builder import Builder
from minicaffe.convert.draft import Value

Widths = Sequence[tuple[int, int]]  # before and after, for each spatial axis
LOWEST = float(np.finfo(np.float32).min)


def per_axis(**settings: tuple[Sequence[int], int | None]) -> dict[str, Any]:
    """Convolution's repeated fields from (values, default): left out, or given once, where they can be."""
    return {
        name: list(values[:1] if len(set(values)) == 1 else values)
        for name, (values, default) in settings.items()
        if set(values) != {default}
    }


def fixed_convolution(
    b: Builder,
    x: Value,
    weights: np.ndarray,
    stride: Sequence[int] = (1,),
    pad: Sequence[int] = (0,),
    group: int = 1,
    transposed: bool = False,
) -> Value:
    settings = per_axis(kernel_size=(weights.shape[2:], None), stride=(stride, 1), pad=(pad, 0))
    settings.update(num_output=weights.shape[1] * group if transposed else len(weights), bias_term=False)
    if group != 1:
        settings["group"] = group
    kind = "Deconvolution" if transposed else "Convolution"
    return b.layer(kind, x, blobs=[weights], convolution_param=settings)


def depthwise(b: Builder, x: Value, kernel: np.ndarray, **settings: Any) -> Value:
    """The same fixed `kernel` on every channel."""
    weights = np.broadcast_to(kernel, (x.shape[1], 1, *kernel.shape))
    return fixed_convolution(b, x, weights, group=x.shape[1], **settings)


def zero_pad(b: Builder, x: Value, widths: Widths) -> Value:
    """A negative width cuts. It is one layer, which takes images of any size."""
    if not np.any(widths):
        return x
    pad = [max(before, after, 0) for before, after in widths]
    kernel = np.zeros([2 * p - before - after + 1 for p, (before, after) in zip(pad, widths)])
    kernel[tuple(p - before for p, (before, _) in zip(pad, widths))] = 1
    return depthwise(b, x, kernel, pad=pad)


def pool(
    b: Builder,
    x: Value,
    method: str,
    kernel: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    counts: Sequence[int],
    divisors: np.ndarray | None = None,
    can_floor: bool = True,
    means_floor: bool = False,
) -> Value:
    """`counts` windows along each axis, of which the first starts `before` places outside the image.

    AVE divides each window's sum by its entry in `divisors`. Where both ways of rounding would do,
    `means_floor` says which also suits other sizes.
    """
    axes = list(zip(x.shape[2:], kernel, stride, before, counts))
    floor = can_floor and all((n + 2 * p - k) // s + 1 == count for n, k, s, p, count in axes)
    if floor and not means_floor:
        floor = any(_count(n, k, s, p) != count for n, k, s, p, count in axes)
    # Caffe pads both ends alike. More padding makes more windows, and the spare ones are cut off afterwards.
    skips = [
        next(m for m in range(k + c + 1) if _count(n, k, s, p + m * s) - m >= c) for n, k, s, p, c in axes
    ]
    pad = [p + m * s for p, m, s in zip(before, skips, stride)]
    if any(p >= k for p, k in zip(pad, kernel)):
        widths = [(p, (c - 1) * s + k - p - n) for n, k, s, p, c in axes]
        x = b.pad(x, [(0, 0)] * 2 + widths, "constant", LOWEST) if method == "MAX" else zero_pad(b, x, widths)
        return pool(b, x, method, kernel, stride, (0, 0), counts, divisors, can_floor)
    settings = pooling_window(kernel, stride, pad) | {"pool": method}
    if floor and max(stride) > 1:
        settings["round_mode"] = "FLOOR"
    y = b.layer("Pooling", x, pooling_param=settings)
    y = zero_pad(b, y, [(-m, c + m - size) for m, c, size in zip(skips, counts, y.shape[2:])])
    if divisors is None:
        return y
    own = areas(x.shape[2:], kernel, stride, before, counts, list(zip(pad, pad)))
    return y if np.array_equal(own, divisors) else b.with_constant("Scale", y, own / divisors)


def _count(size: int, kernel: int, stride: int, pad: int) -> int:
    """Of windows, as Caffe rounds; none lies wholly beyond the image, unless the padding is too wide."""
    count = math.ceil((size + 2 * pad - kernel) / stride) + 1
    return count - (pad < kernel and (count - 1) * stride >= size + pad)


def areas(
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    counts: Sequence[int],
    counted: Widths,
) -> np.ndarray:
    """How much of each window lies in the image or in its `counted` padding."""
    lengths = []
    for n, k, s, p, count, (near, far) in zip(size, kernel, stride, before, counts, counted):
        starts = np.arange(count) * s - p
        lengths.append(np.maximum(np.minimum(starts + k, n + far) - np.maximum(starts, -near), 1))
    return np.outer(*lengths)


def pooling_window(kernel: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, (height, width), default in (("kernel", kernel, None), ("stride", stride, 1), ("pad", pad, 0)):
        if height != width:
            settings |= {f"{name}_h": height, f"{name}_w": width}
        elif height != default:
            settings[name.replace("kernel", "kernel_size")] = height
    return settings


def repeat(b: Builder, x: Value, factors: Sequence[int]) -> Value:
    """Each pixel becomes a block."""
    return depthwise(b, x, np.ones(factors), stride=factors, transposed=True)


def bilinear(size: int, new_size: int, align_corners: bool) -> np.ndarray:
    """The matrix, `new_size` x `size`, that resizes one axis."""
    places = (np.arange(new_size) + 0.5) * size / new_size - 0.5
    places = np.linspace(0, size - 1, new_size) if align_corners else places.clip(0, size - 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(size)), 0)


def resample(b: Builder, x: Value, rows: np.ndarray, columns: np.ndarray) -> Value:
    """rows @ x @ columns.T, in each plane."""
    (items, channels, height, width), matrices = x.shape, (rows, columns)
    factors = [len(matrix) // matrix.shape[1] for matrix in matrices]
    if (height, width) == (1, 1):
        return depthwise(b, x, rows @ columns.T, transposed=True)
    if all(f and same(m, bilinear(m.shape[1], m.shape[1] * f, False)) for m, f in zip(matrices, factors)):
        taps = [1 - np.abs(np.arange(2 * f - f % 2) - (2 * f - f % 2 - 1) / 2) / f for f in factors]
        x = b.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
        pad = [f + f // 2 for f in factors]
        return depthwise(b, x, np.outer(*taps), stride=factors, pad=pad, transposed=True)
    if not same(columns, np.eye(width)):
        settings = {"num_output": len(columns), "axis": 3, "bias_term": False}
        x = b.layer("InnerProduct", x, blobs=[columns], inner_product_param=settings)
    if not same(rows, np.eye(height)):  # the rows become channels
        x = b.reshape(x, (items * channels, height, 1, len(columns)))
        x = fixed_convolution(b, x, rows[:, :, None, None])
    return b.reshape(x, (items, channels, len(rows), len(columns)))


def same(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two resizing matrices differ only by float32's rounding of the places."""
    return a.shape == b.shape and np.allclose(a, b, 0, 2e-7 * max(a.shape))


def pixel_shuffle(b: Builder, x: Value, block: int) -> Value:
    """Each run of `block` ^ 2 channels becomes a block of pixels."""
    channels, places = x.shape[1] // block**2, np.eye(block**2).reshape(-1, 1, block, block)
    weights = np.tile(places, (channels, 1, 1, 1))
    return fixed_convolution(b, x, weights, [block], group=channels, transposed=True)


def pixel_unshuffle(b: Builder, x: Value, block: int) -> Value:
    weights = np.tile(np.eye(block**2).reshape(-1, 1, block, block), (x.shape[1], 1, 1, 1))
    return fixed_convolution(b, x, weights, [block], group=x.shape[1])


def swap_axes(b: Builder, x: Value, outer: int, first: int, second: int) -> Value:
    """See `x` as outer x first x second x the rest, and swap the middle two. The caller reshapes it."""
    inner = math.prod(x.shape) // (outer * first * second)
    count = min(first, second)
    identity = np.eye(count).reshape(count, 1, count, 1)
    if first < second:  # spread the channels along the height
        x = b.reshape(x, (outer, first, second, inner))
        return fixed_convolution(b, x, identity, (count, 1), transposed=True)
    return fixed_convolution(b, b.reshape(x, (outer, 1, first * second, inner)), identity, (count, 1))
