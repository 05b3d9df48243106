"""Rounding a filter's weights so that their errors cancel.

Neighbouring pixels and channels are much alike, so one weight's error can be made up by those that are not
yet rounded. This is the method of GPTQ (arXiv:2210.17323).
"""

from __future__ import annotations

import math

import numpy as np

from minicaffe import int8
from minicaffe.convert import stock
from minicaffe.convert.draft import Step

_LONGEST_FILTER = 320  # the errors of a longer one average out, and the work grows with its cube
_PATCHES_PER_WEIGHT = 64
_DAMPING = 0.01  # so that inputs which were alike only in the samples cannot cause large corrections


def is_short(convolution: Step) -> bool:
    return 1 < convolution.arrays[0][0].size <= _LONGEST_FILTER


class Patches:
    """The covariance of what a convolution's filters see, for each of its groups."""

    def __init__(self, convolution: Step, batches: int) -> None:
        weights = convolution.arrays[0]
        self._window, self._length = stock.layer_of(convolution).window(weights.ndim - 2), weights[0].size
        self._wanted = math.ceil(_PATCHES_PER_WEIGHT * self._length / batches)  # of each batch
        groups = convolution.bottoms[0].shape[1] // weights.shape[1]
        self._sums, self._products = (np.zeros((groups, self._length, n)) for n in (1, self._length))
        self._count, self._random = 0, np.random.default_rng(0)

    def add(self, x: np.ndarray) -> None:
        window, rank = self._window, x.ndim - 2
        places = (len(x), *window.positions(x.shape[2:]))
        count = min(self._wanted, math.prod(places))
        items, *corners = np.unravel_index(self._random.choice(math.prod(places), count, False), places)
        taps = np.indices(window.kernel).reshape(rank, -1)
        index = [
            corner[:, None] * stride - pad + tap * dilation
            for corner, tap, stride, pad, dilation in zip(corners, taps, *window[1:])
        ]
        inside = np.all([(at >= 0) & (at < size) for at, size in zip(index, x.shape[2:])], axis=0)
        pixels = (items[:, None], *(at * inside for at in index))
        seen = np.moveaxis(x, 1, -1)[pixels] * inside[..., None]  # by patch, tap and channel
        rows = np.ascontiguousarray(seen.T, float).reshape(-1, self._length, count)
        self._sums += rows.sum(2, keepdims=True)
        self._products += rows @ rows.swapaxes(1, 2)
        self._count += count

    def round(self, weights: np.ndarray) -> np.ndarray:
        """`weights` on the grid that `int8.round_weights` has for them."""
        nearest, steps = int8.split_weights(np, weights, 0)
        # Each filter's largest weight sets its step, so that one must stay.
        shape = (len(self._sums), -1, self._length)
        nearest, exact = nearest.reshape(shape), (weights / steps).reshape(shape).astype(float)
        stays = np.arange(self._length) == np.abs(exact).argmax(2)[..., None]
        factor = self._inverse_factor()
        for at in range(self._length):
            whole = np.rint(exact[..., at]).clip(-int8.LARGEST_WEIGHT, int8.LARGEST_WEIGHT)
            whole = np.where(stays[..., at], nearest[..., at], whole)
            errors = (exact[..., at] - whole) / factor[:, at, at, None]
            exact[..., at:] -= errors[..., None] * factor[:, None, at, at:]
            nearest[..., at] = whole
        rounded: np.ndarray = nearest.reshape(weights.shape) * steps
        return rounded

    def _inverse_factor(self) -> np.ndarray:
        """The upper Cholesky factor of the inverse covariance. The mean is left to the bias."""
        covariance = self._products - self._sums * self._sums.swapaxes(1, 2) / max(self._count, 1)
        variances, squares = (np.einsum("gii->g", x) / self._length for x in (covariance, self._products))
        damping = _DAMPING * variances + 1e-6 * squares + (squares == 0)
        covariance += damping[:, None, None] * np.eye(self._length)
        return np.linalg.cholesky(np.linalg.inv(covariance)).swapaxes(1, 2)
