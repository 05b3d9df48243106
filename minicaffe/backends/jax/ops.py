"""The `Ops` interface on JAX."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minicaffe.backends import rules
from minicaffe.backends.jax import convolution, windows
from minicaffe.backends.ops import Array, Gate, Key, Ops, Packed, Shape, Slope, Window


def to_float32(x: Array) -> Array:
    return x.astype(np.float32)


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(*values.shape, *[1] * (x.ndim - 2))


def _other_axes(x: Array) -> Shape:
    return 0, *range(2, x.ndim)


@functools.partial(jax.jit, static_argnames=("size", "mirrors"))
def _unpack(pixels: Array, places: Array, mean: Array, scale: Array, size: Shape, mirrors: bool) -> Array:
    def one(item: Array, place: Array) -> Array:
        def crop(image: Array) -> Array:
            whole = image.shape != item.shape or size == item.shape
            return image if whole else lax.dynamic_slice(image, (0, place[0], place[1]), size)

        centred = to_float32(crop(item)) - crop(mean)
        return (jnp.where(place[2], centred[..., ::-1], centred) if mirrors else centred) * scale

    return jax.vmap(one)(pixels, places)


class JaxOps(Ops):
    """One device, one operation at a time. `replica` is its place among all that train together."""

    xp = jnp
    dtype = np.dtype(np.float32)
    compiles = True

    def __init__(self, device: Any, precision: str, replica: int = 0) -> None:
        self.device, self.precision, self.replica = device, precision, replica
        self.sharding = jax.sharding.make_single_device_sharding(device)
        self._operand = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
        levels = {"float32": lax.Precision.HIGHEST, "tf32": lax.Precision.HIGH}
        self._level = levels.get(precision, lax.Precision.DEFAULT)
        self._product_type: Any = self.dtype  # the other primitives give the type that they get

    def allowing_bfloat16(self) -> JaxOps:
        """The same, for layers whose products may be given in the type that they are computed in."""
        ops = copy.copy(self)
        ops._product_type = self._operand
        return ops

    def asarray(self, host: np.ndarray | Packed) -> Array:
        if isinstance(host, jax.Array):
            return host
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

    def materialize(self, x: Array) -> Array:
        """Of an array that several devices hold, this one's copy."""
        if isinstance(x, jax.core.Tracer) or not isinstance(
            getattr(x, "sharding", None), jax.sharding.NamedSharding
        ):
            return x
        return x.addressable_data(0)

    def tick(self, callback: Callable[[], None]) -> None:
        jax.block_until_ready(jax.live_arrays())
        callback()

    def pad_into(self, x: Array, shape: Shape, region: tuple[slice, ...]) -> Array:
        spans = [part.indices(n) for part, n in zip((*region, *[slice(None)] * len(shape)), shape)]
        if not x.size or any(step < 0 for _, _, step in spans):
            return jnp.zeros(shape, x.dtype).at[region].set(x)
        sizes = zip(spans, shape, x.shape)
        edges = [(start, n - start - (m - 1) * step - 1, step - 1) for (start, _, step), n, m in sizes]
        return lax.pad(x, x.dtype.type(0), edges)

    def scatter_add(self, rows: Array, index: Array, count: int) -> Array:
        return jnp.zeros((count, *rows.shape[1:]), rows.dtype).at[index].add(rows)

    def check(self, bad: Array, values: Array, error: Callable[[float], Exception]) -> None:
        if (found := np.asarray(values)[np.asarray(bad) != 0]).size:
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
        """Threefry's. It is a cipher, so near keys are unrelated."""
        words = (seed & 0xFFFFFFFF) + layer + (self.replica << 20), (seed >> 32) + count
        return np.array([word & 0xFFFFFFFF for word in words], np.uint32)

    def uniform(self, key: Key, shape: Shape) -> Array:
        return jax.random.uniform(jax.random.wrap_key_data(key, impl="threefry2x32"), shape, self.dtype)

    def dropout(self, x: Array, key: Key, ratio: float, scale: float) -> Array:
        return jnp.where(self.uniform(key, x.shape) >= ratio, to_float32(x) * scale, 0).astype(x.dtype)

    def _finish(self, y: Array, bias: Array | None = None) -> Array:
        y = y if bias is None else y + _by_channel(bias, y)
        return y.astype(self._product_type)

    def _product(self, a: Array, b: Array) -> Array:
        return jnp.matmul(*self._operands(a, b), precision=self._level)

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        return self._finish(self._product(a, b), bias)

    def weight_grad(self, a: Array, b: Array) -> Array:
        return to_float32(self._product(a, b))

    def _operands(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.astype(self._operand), b.astype(self._operand)

    def convolve(
        self,
        x: Array,
        weights: Array,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
    ) -> Array:
        y = convolution.convolve(*self._operands(x, weights), window, groups, self._level)
        return self._finish(y, bias)

    def convolve_input_grad(
        self,
        dy: Array,
        weights: Array,
        size: Shape,
        window: Window,
        groups: int,
        bias: Array | None = None,
        exact: bool = False,
    ) -> Array:
        dx = convolution.input_grad(*self._operands(dy, weights), size, window, groups, self._level)
        return self._finish(dx, bias)

    def convolve_weight_grad(self, x: Array, dy: Array, window: Window, groups: int) -> Array:
        return to_float32(convolution.weight_grad(*self._operands(x, dy), window, groups, self._level))

    def max_pool(self, x: Array, window: Window, size: Shape) -> tuple[Array, Array]:
        return windows.max_pool(x, window, size)

    def max_pool_grad(self, dy: Array, winners: Array, window: Window, size: Shape) -> Array:
        return windows.max_pool_grad(dy, winners, window, size)

    def sum_pool(self, x: Array, window: Window, factors: np.ndarray) -> Array:
        return windows.sum_pool(to_float32(x), window, factors).astype(x.dtype)

    def sum_pool_grad(self, dy: Array, window: Window, factors: np.ndarray, size: Shape) -> Array:
        return windows.sum_pool_grad(to_float32(dy), window, factors, size).astype(dy.dtype)

    def lrn(self, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return windows.lrn(to_float32(x), size, alpha, beta, k).astype(x.dtype)

    def lrn_grad(self, dy: Array, x: Array, size: int, alpha: float, beta: float, k: float) -> Array:
        return windows.lrn_grad(to_float32(dy), to_float32(x), size, alpha, beta, k).astype(x.dtype)

    def affine(self, x: Array, scale: Array, shift: Array, centre: Array | None = None) -> Array:
        return (to_float32(x) * _by_channel(scale, x) + _by_channel(shift, x)).astype(x.dtype)

    def moments(self, x: Array) -> tuple[Array, Array]:
        # One pass over x. Measuring from the first item's mean keeps the squares from cancelling.
        axes, x = _other_axes(x), to_float32(x)
        origin = x[:1].mean(axes)
        offsets = x - _by_channel(origin, x)
        mean = offsets.mean(axes)
        return origin + mean, jnp.maximum((offsets * offsets).mean(axes) - mean * mean, 0)

    def channel_sum(self, x: Array) -> Array:
        return to_float32(x).sum(_other_axes(x))

    def _gated(self, dy: Array, x: Array, gate: Gate | None) -> Array:
        if gate is None:
            return to_float32(dy)
        return self.rectify_grad(
            to_float32(dy), self.affine(to_float32(x), gate.scale, gate.shift), gate.slope
        )

    def affine_grad_sums(self, dy: Array, x: Array, centre: Array, gate: Gate | None) -> tuple[Array, Array]:
        dz = self._gated(dy, x, gate)
        return self.channel_sum(dz), self.channel_sum(dz * (x - _by_channel(centre, x)))

    def affine_grad(self, dy: Array, x: Array, a: Array, b: Array, c: Array, gate: Gate | None) -> Array:
        return (_by_channel(a, x) * self._gated(dy, x, gate) + self.affine(to_float32(x), b, c)).astype(
            x.dtype
        )

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def rectify(self, x: Array, slope: Slope) -> Array:
        if not isinstance(slope, int | float):
            return jnp.where(x > 0, x, _by_channel(slope, x) * x)
        return jnp.where(x > 0, x, slope * x) if slope else jnp.maximum(x, 0)

    def rectify_grad(self, dy: Array, x: Array, slope: float) -> Array:
        return jnp.where(x > 0, dy, slope * dy if slope else 0)

    def update(
        self,
        settings: rules.Update,
        rates: Array,
        scale: Array,
        weights: Array,
        gradient: Array,
        history: Sequence[Array],
    ) -> list[Array]:
        decay, rate = rules.scheduled(settings.rule, settings.decay, settings.rate, rates)
        settings = settings._replace(gradient_scale=scale, decay=decay, rate=rate)
        change, *new = rules.step(settings, weights, to_float32(gradient), history[0], history[-1])
        return [weights - change, change, *new[: len(history)]]
