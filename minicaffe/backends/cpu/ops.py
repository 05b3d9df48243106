"""The `Ops` interface on the CPU."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution import dispatch, patches, windows
from minicaffe.backends.cpu.elementwise import formula, indexing, interpreter, pointwise
from minicaffe.backends.cpu.elementwise.blend import blend, finished
from minicaffe.backends.cpu.elementwise.lrn import lrn
from minicaffe.backends.cpu.elementwise.softmax import softmax
from minicaffe.backends.cpu.products import dense, update
from minicaffe.backends.cpu.products.gemm import Matrices, multiply
from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.recording import derive, perform
from minicaffe.backends.cpu.runtime.strided import channels_first, contiguous, copied, copy, pixels, zeros
from minicaffe.backends.epilogue import BYTES, NOTHING, Epilogue, Grid
from minicaffe.backends.ops import (
    Array,
    Cache,
    Gate,
    Key,
    Ops,
    Shape,
    Slope,
    Window,
    identity,
    product,
    product_plus,
)
from minicaffe.backends.rules import Update

LARGE_WINDOW = 12  # the side from which global pooling sums each row first, in tasks of its own


def _empty_like(x: np.ndarray, shape: Shape, make: Any = memory.empty) -> np.ndarray:
    """A new array that has its channels last if `x` does."""
    if x.ndim > 2 and len(shape) > 2 and x.strides[1] == x.itemsize and not x.flags.c_contiguous:
        return channels_first(make((shape[0], *shape[2:], shape[1]), x.dtype))
    result: np.ndarray = make(shape, x.dtype)
    return result


def _scatter_add(rows: np.ndarray, index: np.ndarray, result: np.ndarray) -> None:
    width = math.prod(rows.shape[1:])
    if width < 256:  # NumPy's quick path wants one axis
        places = index.astype(np.intp)[:, None] * width + np.arange(width)
        np.add.at(result.reshape(-1), places.reshape(-1), rows.reshape(-1))
    else:
        for i, row in zip(index.tolist(), rows):
            result[i] += row
    if len(index) > 1024:  # a sum of more terms would drift, as that of a padding token's gradients can
        for i in np.flatnonzero(np.bincount(index) > 1024):
            result[i] = rows[index == i].sum(axis=0, dtype=np.float64)


def _check(bad: np.ndarray, values: np.ndarray, error: Callable[[float], Exception]) -> None:
    if np.count_nonzero(bad):
        raise error(float(np.asarray(values)[bad != 0].flat[0]))


def _uniform(key: Key, shape: Shape, dtype: Any) -> np.ndarray:
    return np.random.default_rng(tuple(key.tolist())).random(shape, dtype)


def _hashed(key: Key) -> np.ndarray:
    digest = hashlib.blake2b(repr(tuple(key.tolist())).encode(), digest_size=8).digest()
    return np.array([int.from_bytes(digest) >> 1], np.int64)


def _variance(xp: Any, total: Array, squares: Array, share: Array) -> Array:
    return xp.maximum(squares * share - (total * share) * (total * share), 0)


def _gated(a: Any, b: Any, c: Any, gate: Gate | None) -> tuple[tuple[Any, ...], float]:
    return ((a, b, c, gate.scale, gate.shift), gate.slope) if gate else ((a, b, c, a, a), 1)


class CpuOps(Ops):
    """Beyond the interface, it reads bfloat16 and bytes, and most primitives can end with an epilogue."""

    xp = np

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    def asarray(self, host: np.ndarray) -> Array:
        return np.asarray(host, self.dtype)

    def copy_to_host(self, x: Array, host: np.ndarray) -> None:
        copy(host, np.asarray(self.materialize(x)))

    def copy(self, x: Array) -> Array:
        result = memory.like(x := np.asarray(x))
        copy(result, x)
        return result

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return derive(function, *arguments)

    def tick(self, callback: Callable[[], None]) -> None:
        perform(callback)

    def zeros(self, shape: Shape) -> Array:
        return zeros(shape, self.dtype)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x if x.shape == shape else contiguous(np.asarray(x)).reshape(shape)

    def cast(self, x: Array, dtype: np.dtype[Any], epilogue: Epilogue = NOTHING) -> Array:
        """To bfloat16 or back."""
        return finished(x, epilogue._replace(dtype=dtype) if epilogue.dtype is None else epilogue)

    def quantize(self, x: Array, scale: float, zero_point: int) -> Array:
        if self.dtype != np.float32:
            return super().quantize(x, scale, zero_point)
        return finished(x, Epilogue(dtype=BYTES, grid=Grid(scale, zero_point)))

    def dequantize(self, q: Array, scale: float, zero_point: int, epilogue: Epilogue = NOTHING) -> Array:
        if self.dtype != np.float32:
            return super().dequantize(q, scale, zero_point)
        return finished(q, epilogue._replace(input_grid=Grid(scale, zero_point)))

    def empty_images(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """For epilogues to write into."""
        return channels_first(memory.empty((shape[0], *shape[2:], shape[1]), dtype))

    def subsample(self, x: Array, stride: Shape) -> Array:
        return x[:, :, :: stride[0], :: stride[1]]

    def band(self, x: Array, images: range, rows: range) -> Array:
        return x[images.start : images.stop, :, rows.start : rows.stop]

    def assembled(self, whole: Array, first_channel: int, bands: Sequence[Array]) -> Array:
        """The part of `whole` that these were written into."""
        return whole[:, first_channel : first_channel + bands[0].shape[1]]

    def concatenate(self, parts: Sequence[Array], axis: int, epilogue: Epilogue = NOTHING) -> Array:
        """If it goes `into` an array, the parts that were written there already are left alone."""
        first, start = parts[0], 0
        axis %= first.ndim
        length = sum(part.shape[axis] for part in parts)
        if epilogue.into:
            result = epilogue.into[0][:, epilogue.into[1] :][:, :length]
        else:
            result = _empty_like(first, (*first.shape[:axis], length, *first.shape[axis + 1 :]))
        for part in parts:
            target = result[(slice(None),) * axis + (slice(start, start + part.shape[axis]),)]
            if not (epilogue.into and np.may_share_memory(target, part)):
                copy(target, part)
            start += part.shape[axis]
        return result

    def pad_into(self, x: Array, shape: Shape, region: tuple[slice, ...]) -> Array:
        result = _empty_like(x, shape, zeros)
        copy(result[region] if region else result, x)
        return result

    def take(self, rows: Array, index: Array) -> Array:
        if rows.size and rows.dtype == self.dtype:
            return indexing.take(rows, np.asarray(index))
        result = memory.empty((*index.shape, *rows.shape[1:]), rows.dtype)
        perform(np.take, rows, index, 0, result, "clip")
        return result

    def pick(self, rows: Array, classes: Array) -> Array:
        return indexing.pick(rows, classes)

    def pick_grad(self, dy: Array, classes: Array, count: int) -> Array:
        return indexing.pick_grad(np.asarray(dy), classes, count)

    def top_places(self, rows: Array, count: int) -> Array:
        if count > indexing.MOST_PLACES:
            return derive(super().top_places, rows, count)
        return indexing.top_places(rows, count)

    def scatter_add(self, rows: Array, index: Array, count: int) -> Array:
        result = zeros((count, *rows.shape[1:]), self.dtype)
        perform(_scatter_add, rows, index, result)
        return result

    def check(self, bad: Array, values: Array, error: Callable[[float], Exception]) -> None:
        perform(_check, bad, values, error, may_warn=False)

    def key(self, seed: int, layer: int, count: int) -> Key:
        return np.array([seed % 2**63, layer, count], np.int64)

    def uniform(self, key: Key, shape: Shape) -> Array:
        return derive(_uniform, key, shape, self.dtype)

    def dropout(self, x: Array, key: Key, ratio: float, scale: float) -> Array:
        return pointwise.dropout(np.asarray(x), derive(_hashed, key), ratio, scale)

    def matmul(
        self, a: Array, b: Array, bias: Array | None = None, is_inference: bool = False, **options: Any
    ) -> Array:
        """The options are its `epilogue` and its `cache`."""
        return dense.matmul(a, b, bias, is_inference=is_inference, **options)

    def weight_grad(self, a: Array, b: Array, shape: Shape | None = None) -> Array:
        shape = (len(a), b.shape[1]) if shape is None else shape
        if not update.worth_fusing(a, b):
            return self.reshape(self.matmul(a, b), shape)
        # Copies, because a caller's view may be the memory of either; they are small beside the result.
        return update.Product(copied(a), copied(b), shape)

    def materialize(self, x: Array) -> Array:
        if not isinstance(x, update.Product):
            return x
        result = memory.empty(x.shape, self.dtype)
        multiply(Matrices(x.a), Matrices(x.b), Matrices(result.reshape(len(x.a), -1)))
        return result

    def assign(self, target: Array, values: Array) -> Array:
        copy(target, np.asarray(values))
        return target

    def accumulate(self, total: Array, gradient: Array) -> Array:
        if isinstance(gradient, update.Product) and total.shape == gradient.shape:
            rows = total.reshape(len(gradient.a), -1)
            multiply(Matrices(gradient.a), Matrices(gradient.b), Matrices(rows), add=True)
        else:
            term = contiguous(self.reshape(self.materialize(gradient), total.shape))
            blend(total, None, (), epilogue=Epilogue(addend=term), out=total)
        return total

    def convolve(
        self,
        x: Array,
        weights: Array,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
        size: Shape = (),
        epilogue: Epilogue = NOTHING,
        cache: Cache | None = None,
    ) -> Array:
        """Given a `size`, the window's pad comes only before the image, and after it as much as is needed."""
        return dispatch.forward(x, weights, window, groups, cache, bias, epilogue, exact, size)

    def convolve_input_grad(
        self,
        dy: Array,
        weights: Array,
        size: Shape,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
        epilogue: Epilogue = NOTHING,
        cache: Cache | None = None,
    ) -> Array:
        return dispatch.input_grad(dy, weights, size, window, groups, cache, bias, epilogue, exact)

    def convolve_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array:
        return dispatch.weight_grad(x, dy, window, groups)

    def patches(self, x: Array, window: Window) -> Array:
        return patches.patches(x, window)

    def patches_grad(self, rows: Array, shape: Shape, window: Window) -> Array:
        return patches.patches_grad(contiguous(rows), shape, window)

    def max_pool(self, x: Array, window: Window, size: Shape) -> tuple[Array, Array]:
        y, winners = windows.max_pool(pixels(x), window, size)
        return channels_first(y), channels_first(winners)

    def max_pool_values(self, x: Array, window: Window, size: Shape, epilogue: Epilogue = NOTHING) -> Array:
        return channels_first(windows.maxima(pixels(x), window, size, epilogue.into))

    def max_pool_grad(self, dy: Array, winners: Array, window: Window, size: Shape) -> Array:
        return channels_first(windows.max_pool(pixels(dy), window, size, pixels(winners))[0])

    def sum_pool(self, x: Array, window: Window, factors: np.ndarray, epilogue: Epilogue = NOTHING) -> Array:
        (height, width), ones = window.kernel, np.ones((x.shape[2], 1))
        if (
            window.kernel == x.shape[2:]
            and factors.size == 1
            and not any(window.pad)
            and min(height, width) >= LARGE_WINDOW
        ):
            x = self.sum_pool(x, window._replace(kernel=(1, width), stride=(1, 1)), ones)
            window = window._replace(kernel=(height, 1))
        common, rest = self._split(factors, window, x.shape[1])
        now = epilogue if rest is None else NOTHING
        y = windows.weighted_sum(pixels(x), common, window, factors.shape, False, None, now)
        if rest is None:
            return channels_first(y)
        return finished(channels_first(self.elementwise(product, y, rest)), epilogue)

    def sum_pool_grad(
        self, dy: Array, window: Window, factors: np.ndarray, size: Shape, epilogue: Epilogue = NOTHING
    ) -> Array:
        common, rest = self._split(factors, window, dy.shape[1])
        dy = pixels(dy)
        if rest is not None:
            dy = self.elementwise(product, self._floats(dy), rest)
        return channels_first(windows.weighted_sum(dy, common, window, size, True, None, epilogue))

    def _floats(self, x: np.ndarray) -> Array:
        return x if x.dtype == self.dtype else self.cast(x, self.dtype)

    def _split(
        self, factors: np.ndarray, window: Window, channels: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Pooling's factors as a depthwise kernel, and what is left of them if they vary."""
        first = factors.flat[0] if factors.size else 1
        uniform = (factors == first).all()
        taps = np.full((*window.kernel, channels), first if uniform else 1, self.dtype)
        return taps, None if uniform else factors.astype(self.dtype)[..., None]

    def lrn(self, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return lrn(x, None, size, alpha, beta, k)

    def lrn_grad(self, dy: Array, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return lrn(x, dy, size, alpha, beta, k)

    def affine(
        self, x: Array, scale: Array, shift: Array, centre: Array | None = None, epilogue: Epilogue = NOTHING
    ) -> Array:
        return blend(x, None, (scale, shift), 1, epilogue)

    def moments(self, x: Array) -> tuple[Array, Array]:
        if not x.size:
            return np.zeros(x.shape[1], self.dtype), np.zeros(x.shape[1], self.dtype)
        rows = pixels(x).reshape(-1, x.shape[1])
        # Summing round a rough mean keeps the variance accurate in one pass.
        sample = self._floats(rows[:: len(rows) // 16 | 1])
        rough = self.total(product, (0,), sample, np.array(1 / len(sample), self.dtype))[0]
        sums, share = pointwise.sums(rows, rows, rough, rough, None), np.array(1 / len(rows), self.dtype)
        return self.elementwise(product_plus, sums[0], share, rough), self.elementwise(
            _variance, *sums, share
        )

    def channel_sum(self, x: Array) -> Array:
        zero = np.zeros(x.shape[1], self.dtype)
        return pointwise.sums(x, x, zero, zero, None)[0]

    def affine_grad_sums(self, dy: Array, x: Array, centre: Array, gate: Gate | None) -> tuple[Array, Array]:
        plain, weighted = pointwise.sums(dy, x, np.zeros_like(centre), centre, gate)
        return plain, weighted

    def affine_grad(
        self,
        dy: Array,
        x: Array,
        a: Array,
        b: Array,
        c: Array,
        gate: Gate | None,
        epilogue: Epilogue = NOTHING,
    ) -> Array:
        return blend(dy, x, *_gated(a, b, c, gate), epilogue)

    def elementwise(self, function: Callable[..., Array], *arrays: Array) -> Array:
        program = formula.for_arrays(function, arrays)
        if program and len(program[0]) > len(arrays):
            return formula.evaluate(program, list(map(np.asarray, arrays)))
        return derive(function, np, *arrays)

    def total(self, function: Callable[..., Array], axes: Shape, *arrays: Array) -> Array:
        if program := formula.for_arrays(function, arrays):
            return formula.evaluate(program, list(map(np.asarray, arrays)), interpreter.ADD, axes)
        return derive(super().total, function, axes, *arrays)

    def largest(self, x: Array, axis: int) -> Array:
        if program := formula.for_arrays(identity, [x]):
            return formula.evaluate(program, [x], interpreter.MAXIMUM, (axis,))
        return derive(super().largest, x, axis)

    def softmax(self, x: Array, axis: int) -> Array:
        y = softmax(x, axis)
        return super().softmax(x, axis) if y is None else y

    def add(self, a: Array, b: Array, epilogue: Epilogue = NOTHING) -> Array:
        return finished(np.asarray(a), epilogue._replace(addend=np.asarray(b)))

    def rectify(self, x: Array, slope: Slope, epilogue: Epilogue = NOTHING) -> Array:
        return finished(np.asarray(x), epilogue._replace(slope=slope))

    def rectify_grad(self, dy: Array, x: Array, slope: float, epilogue: Epilogue = NOTHING) -> Array:
        return blend(np.asarray(dy), np.asarray(x), (1, 0, 0, 1, 0), slope, epilogue)

    def update(
        self,
        settings: Update,
        rates: Array,
        scale: Array,
        weights: Array,
        gradient: Array,
        history: Sequence[Array],
    ) -> list[Array]:
        gradient = gradient if isinstance(gradient, update.Product) else np.asarray(gradient)
        return [
            weights,
            update.apply(settings, rates, np.asarray(scale), weights, gradient, history),
            *history,
        ]
