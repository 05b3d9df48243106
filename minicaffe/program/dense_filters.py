"""Rewrites for training on the CPU: a convolution with many filters and few places, as plain products.

FCN's fc6 has 100 million weights, and uses each a few hundred times at most. Rearranging them for a
convolution's kernels would take longer than that. Its patches are far fewer, so those are copied instead.
"""

from __future__ import annotations

import math
from typing import Any

from minicaffe.backends.ops import Shape, Window
from minicaffe.program.ir import Value
from minicaffe.program.rewrites import Found
from minicaffe.program.tensor import Tensor
from minicaffe.program.trace import Rewrite, Tracer

LEAST_WEIGHTS = 1 << 22
FILTERS_PER_PLACE = 8  # at least


def _pays(y: Shape, weights: Shape, groups: int, *arrays: Any) -> bool:
    places = y[0] * math.prod(y[2:])
    fits = groups == 1 and all(type(array) is Value for array in arrays)
    return fits and math.prod(weights) >= LEAST_WEIGHTS and 0 < places * FILTERS_PER_PLACE <= y[1]


def _filter_rows(t: Tracer, weights: Value) -> Any:
    return t.reshape(Tensor(weights), (weights.shape[0], math.prod(weights.shape[1:])))


def _place_rows(t: Tracer, dy: Value) -> Any:
    return t.reshape(t.xp.moveaxis(Tensor(dy), 1, -1), (dy.size // dy.shape[1], dy.shape[1]))


def convolve(t: Tracer, x: Any, weights: Any, window: Window, groups: int, bias: Any, exact: bool) -> Found:
    items, filters, size = x.shape[0], weights.shape[0], window.positions(x.shape[2:])
    if not _pays((items, filters, *size), weights.shape, groups, x, weights):
        return None
    rows = t.matmul(t.patches(x, window), _filter_rows(t, weights).T, bias)
    return [t.xp.moveaxis(t.reshape(rows, (items, *size, filters)), -1, 1).value]


def convolve_input_grad(
    t: Tracer, dy: Any, weights: Any, size: Shape, window: Window, groups: int, bias: Any, exact: bool
) -> Found:
    if bias is not None or not _pays(dy.shape, weights.shape, groups, dy, weights):
        return None
    rows = t.matmul(_place_rows(t, dy), _filter_rows(t, weights))
    return [t.patches_grad(rows, (dy.shape[0], weights.shape[1], *size), window).value]


def convolve_weight_grad(t: Tracer, x: Any, dy: Any, window: Window, groups: int) -> Found:
    shape = (dy.shape[1], x.shape[1], *window.kernel)
    if not _pays(dy.shape, shape, groups, x, dy):
        return None
    return [t.reshape(t.matmul(_place_rows(t, dy).T, t.patches(x, window)), shape).value]


REWRITES: dict[str, list[Rewrite]] = {
    rewrite.__name__: [rewrite] for rewrite in (convolve, convolve_input_grad, convolve_weight_grad)
}
