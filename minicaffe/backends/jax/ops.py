"""The `Ops` interface on JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minicaffe.backends import rules
from minicaffe.backends.jax import convolution, windows
from minicaffe.backends.ops import Array, Cache, Gate, Key, Ops, Packed, Shape, Window


def wide(x: Array) -> Array:
    return x.astype(np.float32)


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _other_axes(x: Array) -> Shape:
    return 0, *range(2, x.ndim)


@functools.partial(jax.jit, static_argnames=("size", "mirrors"))
def _unpack(pixels: Array, places: Array, mean: Array, scale: Array, size: Shape, mirrors: bool) -> Array:
    def one(item: Array, place: Array) -> Array:
        def crop(image: Array) -> Array:
            whole = image.shape != item.shape or size == item.shape
            return image if whole else lax.dynamic_slice(image, (0, place[0], place[1]), size)

        centred = wide(crop(item)) - crop(mean)
        return (jnp.where(place[2], centred[..., ::-1], centred) if mirrors else centred) * scale

    return jax.vmap(one)(pixels, places)


class JaxOps(Ops):
    """One device, one operation at a time. `replica` is its place among all that train together."""

    xp = jnp
    dtype = np.dtype(np.float32)
    compiles = True
    narrow = False  # whether products may give bfloat16; the other primitives give the type that they get

    def __init__(self, device: Any, precision: str, replica: int = 0) -> None:
        self.device, self.precision, self.replica = device, precision, replica
        self.sharding = jax.sharding.make_single_device_sharding(device)
        self._operand = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
        levels = {"float32": lax.Precision.HIGHEST, "tf32": lax.Precision.HIGH}
        self._level = levels.get(precision, lax.Precision.DEFAULT)

    def asarray(self, host: np.ndarray | Packed) -> Array:
        if not isinstance(host, Packed):
            return self.from_host(host)
        if self.device not in host.means:
            host.means[self.device] = self.from_host(host.mean)
        pixels = jax.device_put(host.pixels, self.sharding)
        return _unpack(pixels, host.places, host.means[self.device], host.scale, host.size, host.mirrors)

    def from_host(self, host: np.ndarray) -> Array:
        # A copy, because the transfer may end after the caller has written to `host` again.
        return jax.device_put(np.array(host, self.dtype), self.sharding)

    def copy_to_host(self, x: Array, host: np.ndarray) -> None:
        host[...] = np.asarray(x)

    def evaluate(self, gradient: Array) -> Array:
        """Of an array that several devices hold, this one's copy."""
        is_shared = isinstance(getattr(gradient, "sharding", None), jax.sharding.NamedSharding)
        return gradient.addressable_data(0) if is_shared else gradient

    def wait(self) -> None:
        jax.block_until_ready(jax.live_arrays())

    def embed(self, x: Array, shape: Shape, region: tuple[slice, ...]) -> Array:
        spans = [part.indices(n) for part, n in zip((*region, *[slice(None)] * len(shape)), shape)]
        if not x.size or any(step < 0 for _, _, step in spans):
            return jnp.zeros(shape, x.dtype).at[region].set(x)
        sizes = zip(spans, shape, x.shape)
        edges = [(start, n - start - (m - 1) * step - 1, step - 1) for (start, _, step), n, m in sizes]
        return lax.pad(x, x.dtype.type(0), edges)

    def scatter_add(self, rows: Array, index: Array, count: int) -> Array:
        return jnp.zeros((count, *rows.shape[1:]), rows.dtype).at[index].add(rows)

    def refuse(self, bad: Array, values: Array, error: Callable[[float], Exception]) -> None:
        if (found := np.asarray(values)[np.asarray(bad)]).size:
            raise error(float(found[0]))

    def scan(
        self,
        step: Callable[..., tuple[Any, Sequence[Array]]],
        carry: Any,
        xs: Sequence[Array],
        reverse: bool = False,
    ) -> tuple[Any, list[Array]]:
        carry, ys = lax.scan(lambda carry, x: step(carry, *x), carry, list(xs), reverse=reverse)
        return carry, list(ys)

    def key(self, seed: int, layer: int, count: int) -> Key:
        return seed, layer, count

    def key_words(self, seed: int, layer: Any, count: Any) -> np.ndarray:
        """Threefry keys, for one layer or an array of them. It is a cipher, so near keys are unrelated."""
        low, high = (seed & 0xFFFFFFFF) + layer + (self.replica << 20), (seed >> 32) + count
        return np.array([low, high]).astype(np.uint32).T

    def _words(self, key: Key) -> Array:
        return self.key_words(*key)

    def uniform(self, key: Key, shape: Shape) -> Array:
        return jax.random.uniform(
            jax.random.wrap_key_data(self._words(key), impl="threefry2x32"), shape, self.dtype
        )

    def dropout(self, x: Array, key: Key, ratio: float, scale: float) -> Array:
        return jnp.where(self.uniform(key, x.shape) >= ratio, wide(x) * scale, 0).astype(x.dtype)

    def _finish(self, y: Array, bias: Array | None = None, slope: float | None = None) -> Array:
        y = y if bias is None else y + _by_channel(bias, y)
        return self._rectified(y, slope).astype(self._operand if self.narrow else self.dtype)

    def _rectified(self, x: Array, slope: float | None) -> Array:
        return x if slope is None else self.rectify(x, slope)

    def _product(self, a: Array, b: Array) -> Array:
        return jnp.matmul(*self._operands(a, b), precision=self._level)

    def matmul(self, a: Array, b: Array, bias: Array | None = None, slope: float | None = None) -> Array:
        return self._finish(self._product(a, b), bias, slope)

    def weight_grad(self, a: Array, b: Array) -> Array:
        return wide(self._product(a, b))

    def _operands(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.astype(self._operand), b.astype(self._operand)

    def convolve(
        self,
        x: Array,
        weights: Array,
        window: Window,
        groups: int,
        cache: Cache,
        bias: Array | None = None,
        slope: float | None = None,
    ) -> Array:
        y = convolution.convolve(*self._operands(x, weights), window, groups, self._level)
        return self._finish(y, bias, slope)

    def convolve_input_grad(
        self, dy: Array, weights: Array, size: Shape, window: Window, groups: int, cache: Cache
    ) -> Array:
        dx = convolution.input_grad(*self._operands(dy, weights), size, window, groups, self._level)
        return self._finish(dx)

    def convolve_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array:
        return wide(convolution.weight_grad(*self._operands(x, dy), window, groups, self._level))

    def max_pool(self, x: Array, window: Window, size: Shape) -> tuple[Array, Array]:
        return windows.max_pool(x, window, size)

    def max_pool_grad(self, dy: Array, winners: Array, window: Window, size: Shape) -> Array:
        return windows.max_pool_grad(dy, winners, window, size)

    def sum_pool(self, x: Array, window: Window, factors: np.ndarray) -> Array:
        return windows.sum_pool(wide(x), window, factors).astype(x.dtype)

    def sum_pool_grad(self, dy: Array, window: Window, factors: np.ndarray, size: Shape) -> Array:
        return windows.sum_pool_grad(wide(dy), window, factors, size).astype(dy.dtype)

    def lrn(self, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return windows.lrn(wide(x), size, alpha, beta, k).astype(x.dtype)

    def lrn_grad(self, dy: Array, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return windows.lrn_grad(wide(dy), wide(x), size, alpha, beta, k).astype(x.dtype)

    def affine(self, x: Array, scale: Array, shift: Array, slope: float | None = None) -> Array:
        return self._rectified(wide(x) * _by_channel(scale, x) + _by_channel(shift, x), slope).astype(x.dtype)

    def moments(self, x: Array) -> tuple[Array, Array]:
        # One pass over x. Measuring from the first item's mean keeps the squares from cancelling.
        axes, x = _other_axes(x), wide(x)
        origin = x[:1].mean(axes)
        offsets = x - _by_channel(origin, x)
        mean = offsets.mean(axes)
        return origin + mean, jnp.maximum((offsets * offsets).mean(axes) - mean * mean, 0)

    def channel_sum(self, x: Array) -> Array:
        return wide(x).sum(_other_axes(x))

    def _gated(self, dy: Array, x: Array, gate: Gate | None) -> Array:
        if gate is None:
            return wide(dy)
        return self.rectify_grad(wide(dy), self.affine(wide(x), gate.scale, gate.shift), gate.slope)

    def affine_grad_sums(self, dy: Array, x: Array, centre: Array, gate: Gate | None) -> tuple[Array, Array]:
        dz = self._gated(dy, x, gate)
        return self.channel_sum(dz), self.channel_sum(dz * (x - _by_channel(centre, x)))

    def affine_grad(self, dy: Array, x: Array, a: Array, b: Array, c: Array, gate: Gate | None) -> Array:
        return (_by_channel(a, x) * self._gated(dy, x, gate) + self.affine(wide(x), b, c)).astype(x.dtype)

    def add(self, a: Array, b: Array, slope: float | None = None) -> Array:
        return self._rectified(a + b, slope)

    def rectify(self, x: Array, slope: float) -> Array:
        return jnp.where(x > 0, x, slope * x) if slope else jnp.maximum(x, 0)

    def rectify_grad(self, dy: Array, x: Array, slope: float) -> Array:
        return jnp.where(x > 0, dy, slope * dy if slope else 0)

    def update(
        self, settings: rules.Update, weights: Array, gradient: Array, history: Sequence[Array]
    ) -> tuple[Array, Array, list[Array]]:
        change, *new = rules.step(settings, weights, wide(gradient), history[0], history[-1])
        return weights - change, change, new[: len(history)]


class TracingOps(JaxOps):
    """The same within a program that is being traced, where no value is known yet."""

    compiles = False

    def __init__(self, ops: JaxOps, keys: Array) -> None:
        super().__init__(ops.device, ops.precision)
        self._keys = keys  # the `key_words` of every layer
        self.errors: list[Callable[[float], Exception]] = []  # of each check that was asked for
        self._verdicts: list[Array] = []

    def from_host(self, host: np.ndarray) -> Array:
        return jnp.asarray(np.array(host, self.dtype))

    def evaluate(self, gradient: Array) -> Array:
        return gradient

    def _words(self, key: Key) -> Array:
        return self._keys[key[1]]

    def refuse(self, bad: Array, values: Array, error: Callable[[float], Exception]) -> None:
        if bad.size:
            self.errors.append(error)
            self._verdicts.append(jnp.stack([bad.any(), wide(values).ravel()[bad.argmax()]]))

    def verdicts(self) -> Array:
        """A row for each of `errors`: whether it is due, and for what value."""
        return jnp.stack(self._verdicts) if self._verdicts else jnp.zeros((0, 2), self.dtype)
