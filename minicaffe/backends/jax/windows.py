"""Pooling and LRN, in the forms that XLA fuses into one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minicaffe.backends.ops import Array, Shape, Window

MOST_UNROLLED_TAPS = 25


def transposed(linear: Callable[[Array], Array], shape: Shape, dy: Array) -> Array:
    """The gradient of a `linear` function for an argument of `shape`."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, dy.dtype))(dy)[0]


def padding(window: Window, size: Shape, positions: Shape) -> list[tuple[int, int]]:
    """The window's pad, and more at the far end where the last position overhangs it."""
    spans = zip(size, positions, window.stride, window.extent, window.pad)
    return [(p, max(p, (m - 1) * s + e - n - p)) for n, m, s, e, p in spans]


def _reduce(x: Array, start: Array, combine: Callable[..., Array], window: Window, size: Shape) -> Array:
    edges = [(0, 0), (0, 0), *padding(window, jax.tree.leaves(x)[0].shape[2:], size)]
    y = lax.reduce_window(x, start, combine, (1, 1, *window.kernel), (1, 1, *window.stride), edges)
    return jax.tree.map(lambda part: part[:, :, : size[0], : size[1]], y)


def _corners(window: Window, size: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The first row and column of each window."""
    rows, columns = (np.arange(n, dtype=np.int32) * s - p for n, s, p in zip(size, window.stride, window.pad))
    return rows[:, None], columns


def max_pool(x: Array, window: Window, size: Shape) -> tuple[Array, Array]:
    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        wins = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1])) | jnp.isnan(a[0])
        return lax.select(wins, b[0], a[0]), lax.select(wins, b[1], a[1])

    # With rows as long as the kernel's, places differ as they do within a window, and keep their order there.
    width, (top, left) = window.kernel[1], _corners(window, size)
    places = lax.broadcasted_iota(np.int32, x.shape, 2) * width + lax.broadcasted_iota(np.int32, x.shape, 3)
    y, place = _reduce((x, places), (jnp.finfo(x.dtype).min, np.int32(-1)), better, window, size)
    winners = jnp.where(place < 0, -1, place - top * width - left)
    return y, winners.astype(np.int8 if math.prod(window.kernel) < 128 else np.int32)


def max_pool_grad(dy: Array, winners: Array, window: Window, size: Shape) -> Array:
    if math.prod(window.kernel) > MOST_UNROLLED_TAPS:
        top, left = _corners(window, dy.shape[2:])
        down, across = jnp.divmod(winners.astype(np.int32), window.kernel[1])
        items, channels = (lax.broadcasted_iota(np.int32, dy.shape, axis) for axis in (0, 1))
        dx = jnp.zeros((*dy.shape[:2], *size), dy.dtype)
        return dx.at[items, channels, top + down, left + across].add(jnp.where(winners < 0, 0, dy))

    def share(place: int, offsets: Shape) -> Array:
        """What the windows that were won at one place give back. These fuse, and need no atomic adds."""
        spans = zip(offsets, size, dy.shape[2:], window.stride, window.pad)
        edges = [(i - p, n - (i - p) - (m - 1) * s - 1, s - 1) for i, n, m, s, p in spans]
        return lax.pad(jnp.where(winners == place, dy, 0), dy.dtype.type(0), [(0, 0, 0)] * 2 + edges)

    return functools.reduce(jnp.add, (share(*tap) for tap in enumerate(np.ndindex(window.kernel))))


def sum_pool(x: Array, window: Window, factors: np.ndarray) -> Array:
    return _reduce(x, np.float32(0), lax.add, window, factors.shape) * _factor(factors)


def sum_pool_grad(dy: Array, window: Window, factors: np.ndarray, size: Shape) -> Array:
    shape = (*dy.shape[:2], *size)
    if window.kernel == size and not any(window.pad):
        return jnp.broadcast_to(dy * _factor(factors), shape)
    return transposed(lambda x: sum_pool(x, window, factors), shape, dy)


def _factor(factors: np.ndarray) -> np.ndarray:
    return np.asarray(factors.flat[0] if (factors == factors.flat[0]).all() else factors, np.float32)


def _channel_window_sum(x: Array, size: int) -> Array:
    padded = jnp.pad(x, ((0, 0), (size // 2, size // 2), (0, 0), (0, 0)))
    return functools.reduce(jnp.add, (padded[:, i : i + x.shape[1]] for i in range(size)))


def _lrn_terms(x: Array, size: int, alpha: float, beta: float, k: float) -> tuple[Array, Array]:
    base = k + alpha * _channel_window_sum(x * x, size)
    return base, lax.rsqrt(base * lax.sqrt(base)) if beta == 0.75 else base**-beta


def lrn(x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
    return x * _lrn_terms(x, size, alpha, beta, k)[1]


def lrn_grad(dy: Array, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
    base, factor = _lrn_terms(x, size, alpha, beta, k)
    passed = dy * factor
    return passed - 2 * alpha * beta * x * _channel_window_sum(passed * x / base, size)
