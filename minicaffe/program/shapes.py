"""The checker: for each primitive, the shapes that it accepts and the shapes that it gives.

Kernels trust their arguments, so no op enters a program without passing its rule here. A rule has the
primitive's own signature, and looks only at each array's `shape`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape, Window
from minicaffe.errors import CaffeError, shape_text

Shaped = Any  # a value, or a constant array
RULES: dict[str, Callable[..., list[Shape]]] = {}


def rule(function: Callable[..., list[Shape]]) -> Callable[..., list[Shape]]:
    RULES[function.__name__.removeprefix("_")] = function
    return function


class Mismatch(Exception):
    """A rule's refusal, which `result_shapes` puts into words."""


def result_shapes(kind: str, args: Sequence[Any]) -> list[Shape]:
    try:
        return RULES[kind](*args)
    except (Mismatch, ValueError):  # the second is NumPy's
        given = ", ".join(shape_text(arg.shape) for arg in args if hasattr(arg, "shape"))
        raise CaffeError(f"{kind} cannot take arrays of these shapes: {given}") from None


def require(holds: bool) -> None:
    if not holds:
        raise Mismatch


def _per_channel(x: Shaped, *vectors: Shaped | None) -> None:
    require(len(x.shape) > 1 and all(v is None or v.shape == x.shape[1:2] for v in vectors))


@functools.lru_cache(maxsize=4096)
def broadcast(*shapes: Shape) -> Shape:
    others = set(shapes) - {()}
    return np.broadcast_shapes(*others) if len(others) > 1 else max(shapes, key=len)


@rule
def _zeros(shape: Shape) -> list[Shape]:
    require(min(shape, default=0) >= 0)
    return [tuple(shape)]


@rule
def _reshape(x: Shaped, shape: Shape) -> list[Shape]:
    size = math.prod(x.shape)
    if -1 in shape:
        require(0 not in shape)
        shape = tuple(size // -math.prod(shape) if n == -1 else n for n in shape)
    require(math.prod(shape) == size and min(shape, default=0) >= 0)
    return [tuple(shape)]


@rule
def _concatenate(parts: Sequence[Shaped], axis: int) -> list[Shape]:
    first = parts[0].shape
    require(-len(first) <= axis < len(first))
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    require(all(p.shape == (*before, *p.shape[axis : axis + 1], *after) and p.shape[axis:] for p in parts))
    return [(*before, sum(part.shape[axis] for part in parts), *after)]


@rule
def _pad_into(x: Shaped, shape: Shape, region: tuple[slice, ...]) -> list[Shape]:
    require(np.broadcast_to(0, shape)[region].shape == x.shape)
    return [tuple(shape)]


@rule
def _take(rows: Shaped, index: Shaped) -> list[Shape]:
    return [(*index.shape, *rows.shape[1:])]


@rule
def _pick(rows: Shaped, classes: Shaped) -> list[Shape]:
    require(len(rows.shape) == 2 and classes.shape == rows.shape[:1] and (rows.shape[1] or not rows.shape[0]))
    return [classes.shape]


@rule
def _pick_grad(dy: Shaped, classes: Shaped, count: int) -> list[Shape]:
    require(len(classes.shape) == 1 and dy.shape in (classes.shape, (1,), ()) and count >= 0)
    return [(*classes.shape, count)]


@rule
def _top_places(rows: Shaped, count: int) -> list[Shape]:
    require(len(rows.shape) == 2 and 0 < count <= rows.shape[1])
    return [(rows.shape[0], count)]


@rule
def _scatter_add(rows: Shaped, index: Shaped, count: int) -> list[Shape]:
    require(index.shape == rows.shape[:1])
    return [(count, *rows.shape[1:])]


@rule
def _check(bad: Shaped, values: Shaped, error: Any) -> list[Shape]:
    require(bad.shape == values.shape)
    return []


@rule
def _uniform(key: Shaped, shape: Shape) -> list[Shape]:
    return [tuple(shape)]


@rule
def _dropout(x: Shaped, key: Shaped, ratio: float, scale: float) -> list[Shape]:
    return [x.shape]


@rule
def _matmul(a: Shaped, b: Shaped, bias: Shaped = None) -> list[Shape]:
    require(len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0])
    require(bias is None or bias.shape == b.shape[1:])
    return [(a.shape[0], b.shape[1])]


@rule
def _weight_grad(a: Shaped, b: Shaped, shape: Shape | None = None) -> list[Shape]:
    [product] = _matmul(a, b)
    require(shape is None or math.prod(shape) == math.prod(product))
    return [product if shape is None else shape]


@functools.lru_cache(maxsize=4096)
def _convolved(x: Shape, weights: Shape, window: Window, groups: int) -> Shape:
    require(len(x) == len(weights) > 2 and weights[2:] == window.kernel and groups > 0)
    require(x[1] == weights[1] * groups and weights[0] % groups == 0)
    size = window.positions(x[2:])
    require(min(size) > 0)
    return x[0], weights[0], *size


@rule
def _convolve(
    x: Shaped,
    weights: Shaped,
    window: Window,
    groups: int,
    bias: Shaped = None,
    exact: bool = False,
) -> list[Shape]:
    require(bias is None or bias.shape == weights.shape[:1])
    return [_convolved(x.shape, weights.shape, window, groups)]


@rule
def _convolve_input_grad(
    dy: Shaped,
    weights: Shaped,
    size: Shape,
    window: Window,
    groups: int,
    bias: Shaped = None,
    exact: bool = False,
) -> list[Shape]:
    shape = (dy.shape[0], weights.shape[1] * groups, *size)
    require(bias is None or bias.shape == shape[1:2])
    require(_convolved(shape, weights.shape, window, groups) == dy.shape)
    return [shape]


@rule
def _convolve_weight_grad(x: Shaped, dy: Shaped, window: Window, groups: int) -> list[Shape]:
    shape = (dy.shape[1], x.shape[1] // groups, *window.kernel)
    require(_convolved(x.shape, shape, window, groups) == dy.shape)
    return [shape]


@rule
def _patches(x: Shaped, window: Window) -> list[Shape]:
    items, _, *size = _convolved(x.shape, (1, x.shape[1], *window.kernel), window, 1)
    return [(items * math.prod(size), x.shape[1] * math.prod(window.kernel))]


@rule
def _patches_grad(rows: Shaped, shape: Shape, window: Window) -> list[Shape]:
    require(_patches(np.broadcast_to(0, shape), window) == [rows.shape])
    return [shape]


@rule
def _quantize(x: Shaped, scale: float, zero_point: int) -> list[Shape]:
    require(scale > 0 and 0 <= zero_point <= 255)
    return [x.shape]


@rule
def _dequantize(q: Shaped, scale: float, zero_point: int) -> list[Shape]:
    require(q.dtype == np.uint8)
    return _quantize(q, scale, zero_point)


@rule
def _round_weights(w: Shaped, axis: int) -> list[Shape]:
    require(0 <= axis < len(w.shape))
    return [w.shape]


def _pooled(x: Shaped, window: Window, size: Shape) -> Shape:
    """Windows are clipped to the image, so any size is safe."""
    require(len(x.shape) == 4 and len(size) == len(window.kernel) == 2)
    return *x.shape[:2], *size


@rule
def _max_pool(x: Shaped, window: Window, size: Shape) -> list[Shape]:
    return [_pooled(x, window, size)] * 2


@rule
def _max_pool_values(x: Shaped, window: Window, size: Shape) -> list[Shape]:
    return [_pooled(x, window, size)]


@rule
def _max_pool_grad(dy: Shaped, winners: Shaped, window: Window, size: Shape) -> list[Shape]:
    require(dy.shape == winners.shape)
    return [_pooled(dy, window, size)]


@rule
def _sum_pool(x: Shaped, window: Window, factors: np.ndarray) -> list[Shape]:
    return [_pooled(x, window, factors.shape)]


@rule
def _sum_pool_grad(dy: Shaped, window: Window, factors: np.ndarray, size: Shape) -> list[Shape]:
    require(dy.shape[2:] == factors.shape)
    return [_pooled(dy, window, size)]


@rule
def _lrn(x: Shaped, size: int, alpha: float, beta: float, k: float) -> list[Shape]:
    _per_channel(x)
    return [x.shape]


@rule
def _lrn_grad(dy: Shaped, x: Shaped, size: int, alpha: float, beta: float, k: float) -> list[Shape]:
    require(dy.shape == x.shape)
    return _lrn(x, size, alpha, beta, k)


@rule
def _affine(x: Shaped, scale: Shaped, shift: Shaped, centre: Shaped = None) -> list[Shape]:
    _per_channel(x, None if len(x.shape) > 2 and scale.shape == x.shape[:2] else scale, shift, centre)
    return [x.shape]


@rule
def _moments(x: Shaped) -> list[Shape]:
    return _channel_sum(x) * 2


@rule
def _channel_sum(x: Shaped) -> list[Shape]:
    _per_channel(x)
    return [x.shape[1:2]]


@rule
def _affine_grad_sums(dy: Shaped, x: Shaped, centre: Shaped, gate: Any) -> list[Shape]:
    _affine_grad(dy, x, centre, None, None, gate)
    return [x.shape[1:2]] * 2


@rule
def _affine_grad(dy: Shaped, x: Shaped, a: Shaped, b: Shaped, c: Shaped, gate: Any) -> list[Shape]:
    require(dy.shape == x.shape)
    _per_channel(x, a, b, c, *(gate[:2] if gate else ()))
    return [x.shape]


@rule
def _elementwise(formula: Any, *arrays: Shaped) -> list[Shape]:
    return [broadcast(*[getattr(x, "shape", ()) for x in arrays])]


@rule
def _total(formula: Any, axes: Shape, *arrays: Shaped) -> list[Shape]:
    [shape] = _elementwise(formula, *arrays)
    require(all(0 <= axis < len(shape) for axis in axes))
    return [tuple(1 if axis in axes else n for axis, n in enumerate(shape))]


@rule
def _largest(x: Shaped, axis: int) -> list[Shape]:
    return _total(None, (axis,), x)


@rule
def _softmax(x: Shaped, axis: int) -> list[Shape]:
    require(0 <= axis < len(x.shape))
    return [x.shape]


@rule
def _add(a: Shaped, b: Shaped) -> list[Shape]:
    require(a.shape == b.shape)
    return [a.shape]


@rule
def _rectify(x: Shaped, slope: Shaped) -> list[Shape]:
    require(isinstance(slope, int | float) or (len(x.shape) > 1 and slope.shape == x.shape[1:2]))
    return [x.shape]


@rule
def _rectify_grad(dy: Shaped, x: Shaped, slope: float) -> list[Shape]:
    return _add(dy, x)


@rule
def _copy(x: Shaped) -> list[Shape]:
    return [x.shape]


@rule
def _materialize(gradient: Shaped) -> list[Shape]:
    return [gradient.shape]


@rule
def _assign(target: Shaped, values: Shaped) -> list[Shape]:
    return _add(target, values)


@rule
def _accumulate(total: Shaped, term: Shaped) -> list[Shape]:
    return _add(total, term)


@rule
def _update(
    settings: Any, rates: Shaped, scale: Shaped, weights: Shaped, gradient: Shaped, history: Sequence[Shaped]
) -> list[Shape]:
    require(rates.shape == (2,) and scale.shape == ())
    require(all(x.shape == weights.shape for x in (gradient, *history)))
    return [weights.shape] * (2 + len(history))
