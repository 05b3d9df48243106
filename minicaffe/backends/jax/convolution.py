"""Convolution and its gradients, in forms that cuDNN accepts and that do little needless work.

Axes stay in Caffe's order. XLA chooses the memory order, with channels last where cuDNN prefers that.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from minicaffe.backends.jax.windows import padding, transposed
from minicaffe.backends.ops import Array, Shape, Window

MOST_AXES = 3  # cuDNN's limit on spatial axes; beyond it XLA aborts the process
MOST_WASTE = 4  # the factor of needless work that is cheaper than moving the phases of a stride


def convolve(x: Array, weights: Array, window: Window, groups: int, precision: lax.Precision) -> Array:
    size = x.shape[2:]
    if len(size) > MOST_AXES:
        return _convolve_unrolled(x, weights, window, groups, precision)
    return lax.conv_general_dilated(
        x,
        weights,
        window.stride,
        padding(window, size, window.positions(size)),
        rhs_dilation=window.dilation,
        feature_group_count=groups,
        precision=precision,
    )


def input_grad(
    dy: Array, weights: Array, size: Shape, window: Window, groups: int, precision: lax.Precision
) -> Array:
    """The gradient for an input whose spatial axes are `size`, which is also Deconvolution's forward pass.

    XLA writes it as a convolution of `dy` with zeros between its values. cuDNN skips those zeros, but XLA
    does not ask it to if there are groups, or if the kernel is larger than `dy`.
    """
    multiplies_zeros = groups > 1 or any(k > n for k, n in zip(window.kernel, dy.shape[2:]))
    form = _convolve_phases if multiplies_zeros and math.prod(_phases(window)) > MOST_WASTE else convolve
    shape = (len(dy), weights.shape[1] * groups, *size)
    return transposed(lambda x: form(x, weights, window, groups, precision), shape, dy)


def weight_grad(x: Array, dy: Array, window: Window, groups: int, precision: lax.Precision) -> Array:
    shape = (dy.shape[1], x.shape[1] // groups, *window.kernel)
    return transposed(lambda weights: convolve(x, weights, window, groups, precision), shape, dy)


def _pad(x: Array, edges: list[tuple[int, int]]) -> Array:
    """Zeros around the first spatial axes. A negative edge crops."""
    edges = [(0, 0), (0, 0), *edges, *[(0, 0)] * (x.ndim - 2 - len(edges))]
    return lax.pad(x, x.dtype.type(0), [(before, after, 0) for before, after in edges])


def _convolve_unrolled(
    x: Array, weights: Array, window: Window, groups: int, precision: lax.Precision
) -> Array:
    """One spatial axis fewer: the first one's positions join the batch, and its taps join the channels."""
    size, positions = x.shape[2:], window.positions(x.shape[2:])
    count, stride, dilation = positions[0], window.stride[0], window.dilation[0]
    padded = _pad(x, padding(window, size, positions)[:1])
    starts = range(0, window.extent[0], dilation)
    taps = [lax.slice_in_dim(padded, at, at + (count - 1) * stride + 1, stride, axis=2) for at in starts]
    channels = weights.shape[1] * len(taps)
    y = convolve(
        jnp.moveaxis(jnp.stack(taps, 2), 3, 1).reshape(len(x) * count, groups * channels, *size[1:]),
        weights.reshape(len(weights), channels, *window.kernel[1:]),
        Window(*(values[1:] for values in window)),
        groups,
        precision,
    )
    return jnp.moveaxis(y.reshape(len(x), count, *y.shape[1:]), 1, 2)


def _phases(window: Window) -> Shape:
    return tuple(s if d == 1 else 1 for s, d in zip(window.stride, window.dilation))


def _space_to_depth(x: Array, blocks: Shape) -> Array:
    counts = [n // b for n, b in zip(x.shape[2:], blocks)]
    split = x.reshape(*x.shape[:2], *(n for pair in zip(counts, blocks) for n in pair))
    moved = split.transpose(0, 1, *range(3, split.ndim, 2), *range(2, split.ndim, 2))
    return moved.reshape(len(x), x.shape[1] * math.prod(blocks), *counts)


def _convolve_phases(
    x: Array, weights: Array, window: Window, groups: int, precision: lax.Precision
) -> Array:
    """The same convolution at stride 1: each phase of the stride is a channel of the input and the kernel."""
    size, phases = x.shape[2:], _phases(window)
    kernel = tuple(-(-k // p) for k, p in zip(window.kernel, phases))
    stride = tuple(s // p for s, p in zip(window.stride, phases))
    small = Window(kernel, stride, (0,) * len(size), window.dilation)
    seen = [((m - 1) * s + e) * p for m, s, e, p in zip(window.positions(size), stride, small.extent, phases)]
    x = _pad(x, [(pad, total - pad - n) for pad, total, n in zip(window.pad, seen, size)])
    weights = _pad(weights, [(0, -k % p) for k, p in zip(window.kernel, phases)])
    return convolve(_space_to_depth(x, phases), _space_to_depth(weights, phases), small, groups, precision)
