"""Pooling, alone and as a pyramid."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Array, Shape, Window, identity
from minicaffe.errors import shape_text
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import LOWEST, Builder, Value, unsupported
from minicaffe.layers.geometry import WHOLE, Footprint, per_axis
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN, LayerParameter, PoolingParameter

MAX, AVE, STOCHASTIC = PoolingParameter.MAX, PoolingParameter.AVE, PoolingParameter.STOCHASTIC
LONG_SUM = 1024  # terms


class Pool(NamedTuple):
    """One method over the windows of an image of one size."""

    method: int
    window: Window
    size: Shape
    round_up: bool = True
    trims: bool = True  # drop a last window that begins in the padding

    @property
    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a Pool is a plain value)
    def output_size(self) -> Shape:
        lengths = []
        for n, k, s, p in zip(self.size, *self.window[:3]):
            length = (math.ceil if self.round_up else math.floor)((n + 2 * p - k) / s) + 1
            lengths.append(length - (self.trims and any(self.window.pad) and (length - 1) * s >= n + p))
        return tuple(lengths)

    def starts(self) -> list[np.ndarray]:
        return [
            np.arange(n) * s - p for n, s, p in zip(self.output_size, self.window.stride, self.window.pad)
        ]

    def forward(self, run: Run, x: Array, phase: int) -> tuple[Array, Array | None]:
        """The result, and for MAX and STOCHASTIC, each winner's place in its window."""
        if self.method == MAX:
            return run.ops.max_pool(x, self.window, self.output_size)
        if self.method == AVE:
            return self._sums(run, x, _shares(self)), None
        xp, ones = run.xp, np.ones(self.output_size)
        total = self._sums(run, x, ones)
        if phase != TRAIN:
            squares = self._sums(run, x * x, ones)
            return xp.where(total > 0, squares / xp.where(total > 0, total, 1), 0), None
        # The winner is the first tap at which the running sum passes a random share of the total.
        (kh, kw), (sh, sw), (height, width) = self.window.kernel, self.window.stride, self.output_size
        x = xp.pad(x, ((0, 0), (0, 0), (0, height * sh + kh), (0, width * sw + kw)))
        taps = xp.stack([x[:, :, i::sh, j::sw][:, :, :height, :width] for i, j in np.ndindex(kh, kw)])
        winners = (taps.cumsum(axis=0) > run.ops.uniform(run.key, total.shape) * total).argmax(axis=0)
        return xp.take_along_axis(taps, winners[None], 0)[0], winners.astype(x.dtype)

    def _sums(self, run: Run, x: Array, factors: np.ndarray) -> Array:
        """Each window's sum times its factor. A large window's is added in parts, or it would drift."""
        (height, width), (down, across), (top, left) = self.window[:3]
        if height * width <= LONG_SUM:
            return run.ops.sum_pool(x, self.window, factors)
        if self.window.kernel == self.size and not (top or left):
            return run.ops.total(identity, (2, 3), x) * float(factors.flat[0])
        rows = Window((1, width), (1, across), (0, left), (1, 1))
        sums = run.ops.sum_pool(x, rows, np.ones((self.size[0], factors.shape[1])))
        return run.ops.sum_pool(sums, Window((height, 1), (down, 1), (top, 0), (1, 1)), factors)

    def backward(self, run: Run, winners: Array | None, dy: Array) -> Array | None:
        if self.method == AVE:
            return run.ops.sum_pool_grad(dy, self.window, _shares(self), self.size)
        return None if winners is None else run.ops.max_pool_grad(dy, winners, self.window, self.size)


@functools.lru_cache(maxsize=256)
def _shares(pool: Pool) -> np.ndarray:
    """1 / each window's area. Padding counts, but not the overhang that comes from rounding up."""
    spans = zip(pool.starts(), pool.window.kernel, pool.size, pool.window.pad)
    return 1 / np.outer(*(np.clip(n + p - starts, 1, k) for starts, k, n, p in spans))


class VolumePool(NamedTuple):
    """Pooling over three axes: of each plane, and then along the first axis."""

    planes: Pool
    depth: Pool

    @staticmethod
    def of(pool: Pool) -> VolumePool:
        planes = pool._replace(window=Window(*(part[1:] for part in pool.window)), size=pool.size[1:])
        window = Window(*((part[0], rest) for part, rest in zip(pool.window, (1, 1, 0, 1))))
        return VolumePool(
            planes, pool._replace(window=window, size=(pool.size[0], math.prod(planes.output_size)))
        )

    @property
    def output_size(self) -> Shape:
        return self.depth.output_size[0], *self.planes.output_size

    def forward(self, run: Run, x: Array, phase: int) -> tuple[Array, Any]:
        (items, channels, depth), swap = x.shape[:3], run.xp.swapaxes
        y, first = self.planes.forward(
            run, run.ops.reshape(swap(x, 1, 2), (items * depth, channels, *x.shape[3:])), phase
        )
        y, second = self.depth.forward(
            run, swap(run.ops.reshape(y, (items, depth, channels, self.depth.size[1])), 1, 2), phase
        )
        return run.ops.reshape(y, (items, channels, *self.output_size)), (first, second)

    def backward(self, run: Run, winners: Any, dy: Array) -> Array:
        (items, channels), depth, swap = dy.shape[:2], self.depth.size[0], run.xp.swapaxes
        dy = self.depth.backward(
            run, winners[1], run.ops.reshape(dy, (items, channels, *self.depth.output_size))
        )
        dy = run.ops.reshape(swap(dy, 1, 2), (items * depth, channels, *self.planes.output_size))
        dx = self.planes.backward(run, winners[0], dy)
        return swap(run.ops.reshape(dx, (items, depth, channels, *self.planes.size)), 1, 2)


class Pooled(Layer):
    family = Family.POOLING

    def checked(self, pool: Pool, field: str) -> Pool:
        kernel, pad, size = pool.window.kernel, pool.window.pad, pool.size
        if min(*size, *kernel) < 1 or min(pool.output_size) < 1:
            message = f"a {shape_text(kernel)} window leaves nothing of a {shape_text(size)} image"
            raise self.error(field, message, "use a larger input, or a smaller kernel")
        if any(p >= k for p, k in zip(pad, kernel)):
            raise self.error(
                field, f"the pad ({shape_text(pad)}) must be less than the kernel ({shape_text(kernel)})"
            )
        if pool.method == STOCHASTIC and any(pad):
            raise self.error(field, "STOCHASTIC pooling cannot be padded")
        if any((m - 1) * s - p >= n for m, s, p, n in zip(pool.output_size, pool.window.stride, pad, size)):
            message = "the last window lies wholly outside the image, so it gives 0 (AVE) or -3.4e38 (MAX)"
            self.warn(field, message, "set round_mode: FLOOR")
        return pool


@register("Pooling")
class Pooling(Pooled):
    """The maximum (MAX) or mean (AVE) of each window, or a draw weighted by the values (STOCHASTIC).

    An axis of size n becomes (n + 2 `pad` - kernel) / `stride` + 1, rounded up unless `round_mode` is FLOOR.
    MAX may have a second top: where each winner is in its plane.

    As in the video forks, the bottom may be N x C x D x H x W, and `kernel_size`, `stride` and `pad` may each
    be given for every axis.
    """

    top_count = (1, 2)
    allows_bfloat16 = True
    trims = True

    def setup(self) -> None:
        settings = self.settings = self.spec.pooling_param
        self.method = settings.pool
        self.kernel, self.stride, self.pad = map(self._sizes, ("kernel_size", "stride", "pad"))
        if settings.global_pooling and (any(self.kernel + self.pad) or set(self.stride) != {1}):
            raise self.error("pooling_param.global_pooling", "global pooling takes no kernel, pad or stride")
        if not settings.global_pooling and min(self.kernel) < 1:
            raise self.error(
                "pooling_param", "the kernel has no size", "set kernel_size, or global_pooling: true"
            )
        if min(self.stride) < 1 or min(self.pad) < 0:
            raise self.error("pooling_param.stride", "stride must be at least 1, and pad cannot be negative")
        if len(self.spec.top) > 1 and settings.pool != MAX:
            raise self.error("top.1", "only MAX pooling has a second top")
        self.round_up = settings.ceil_mode and settings.round_mode == PoolingParameter.CEIL

    def _sizes(self, name: str) -> Shape:
        settings, short = self.spec.pooling_param, name.removesuffix("_size")
        given = [side for side in (f"{short}_h", f"{short}_w") if settings.HasField(side)]
        if len(given) == 1 or (given and settings.HasField(name)):
            raise self.error(
                f"pooling_param.{given[0]}", f"give either {name}, or both {short}_h and {short}_w"
            )
        return per_axis(settings, name) or (int(name == "stride"),)

    def window(self, x: Shape) -> Window:
        rank = len(x) - 2
        parts = x[2:] if self.settings.global_pooling else self.kernel, self.stride, self.pad, (1,)
        if any(len(part) not in (1, rank) for part in parts):
            raise wrong_shape(
                self, 0, x, f"have {max(map(len, parts))} axes after its channels, as the window has"
            )
        return Window(*(part * (rank // len(part)) for part in parts))

    def pool(self, x: Shape) -> Pool | VolumePool:
        pool = Pool(self.method, self.window(x), x[2:], self.round_up, self.trims)
        return VolumePool.of(pool) if len(x) == 5 else pool

    def shapes(self, x: Shape) -> list[Shape]:
        if len(x) != 5:
            need_images(self, 0, x)
        elif len(self.spec.top) > 1 or self.method == STOCHASTIC:
            raise wrong_shape(self, 0, x, "have 4 axes for a second top, or for STOCHASTIC pooling")
        pool = self.pool(x)
        for stage in pool if isinstance(pool, VolumePool) else [pool]:
            self.checked(stage, "pooling_param")
        return [(*x[:2], *pool.output_size)] * len(self.spec.top)

    def forward(self, run: Run, x: Array) -> tuple[list[Array], Any]:
        pool = self.pool(x.shape)
        y, winners = pool.forward(run, x, self.phase)
        if len(self.spec.top) == 1 or winners is None or isinstance(pool, VolumePool):
            return [y], (pool, winners)
        rows, columns = np.divmod(np.arange(math.prod(pool.window.kernel)), pool.window.kernel[1])
        tops, lefts = pool.starts()
        in_window = run.ops.take(
            run.ops.asarray(rows * x.shape[3] + columns), run.xp.maximum(winners, 0).astype(run.xp.int32)
        )
        places = in_window + run.ops.asarray(tops[:, None] * x.shape[3] + lefts)
        return [y, run.xp.where(winners < 0, -1, places)], (pool, winners)

    def backward(self, run: Run, saved: Any, dy: Array, *_: Array) -> Array | None:
        pool, winners = saved
        return pool.backward(run, winners, dy)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return WHOLE if spec.pooling_param.global_pooling else Footprint.read(spec.pooling_param)

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        return [PoolingParameter.PoolMethod.Name(spec.pooling_param.pool), *cls.footprint(spec).words()]

    def to_onnx(self, b: Builder, x: Value) -> Value | list[Value]:
        settings = self.spec.pooling_param
        if len(self.spec.top) == 2:
            if settings.global_pooling:
                raise unsupported("the mask of global pooling", "top")
            y, places = self._onnx_max_pool(x, 2)
            return [
                y,
                places.op("Mod", x.shape(2).op("ReduceProd")).floats(),
            ]  # ONNX counts through all planes
        if self.method == MAX:
            return x.op("GlobalMaxPool") if settings.global_pooling else self._onnx_max_pool(x, 1)
        if self.method == AVE:
            return self._onnx_average_pool(x)
        total = self._onnx_average_pool(x)  # STOCHASTIC, as TEST computes it
        return b.where(total > 0.0, self._onnx_average_pool(x * x) / total, 0.0)

    def _onnx_window(self, b: Builder) -> tuple[dict[str, list[int]], np.ndarray, np.ndarray]:
        """Kernel and strides; the pad; and the far ends' pad with which rounding down gives Caffe's size.

        Runtimes disagree about ONNX's own `ceil_mode`, and this holds for every input size.
        """
        kernel, stride, pad, _ = np.array(self.window(b.bottom_shapes[0]))
        far = pad + (stride - 1) * self.round_up
        window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
        return window, pad, np.minimum(far, kernel - 1) if pad.any() and self.trims else far

    def _onnx_max_pool(self, x: Value, outputs: int) -> list[Value]:
        window, pad, far = self._onnx_window(x.builder)
        if (far >= window["kernel_shape"]).any():  # a window may hold only padding, which ONNX forbids
            if outputs > 1:
                raise unsupported("the mask of pooling whose stride exceeds its kernel", "top")
            x, far = x.op("Pad", [0, 0, *pad, 0, 0, *far], LOWEST), pad * 0
            pad = far
        return x.builder.ops("MaxPool", outputs, x, pads=pad.tolist() + far.tolist(), **window)

    def _onnx_average_pool(self, x: Value) -> Value:
        if self.spec.pooling_param.global_pooling:
            return x.op("GlobalAveragePool")
        window, pad, far = self._onnx_window(x.builder)
        if (far == pad).all():
            return x.op("AveragePool", pads=pad.tolist() * 2, count_include_pad=1, **window)
        # Caffe's divisor counts the declared padding, but not the overhang from rounding up.
        padded = x.op("Pad", [0, 0, *pad] * 2) if pad.any() else x
        overhang = np.minimum(far - pad, np.array(window["kernel_shape"]) - 1)
        return padded.op("AveragePool", pads=[0] * len(pad) + overhang.tolist(), **window)


@register("SPP")
class SPP(Pooled):
    """Spatial pyramid pooling: level l pools to 2^l x 2^l bins, and the levels are flattened and joined."""

    def setup(self) -> None:
        self.levels = positive(self, "spp_param.pyramid_height")

    def pools(self, x: Shape) -> list[Pool]:
        pools = []
        for level in range(self.levels):
            kernel = tuple(-(-n >> level) for n in x[2:])
            pad = tuple(((k << level) - n + 1) // 2 for k, n in zip(kernel, x[2:]))
            pool = Pool(self.spec.spp_param.pool, Window(kernel, kernel, pad, (1, 1)), x[2:])
            pools.append(self.checked(pool, "spp_param.pyramid_height"))
        return pools

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        bins = sum(math.prod(pool.output_size) for pool in self.pools(x))
        return (*x[:2], 1, 1) if self.levels == 1 else (x[0], x[1] * bins)

    def forward(self, run: Run, x: Array) -> tuple[Array, Any]:
        levels = [(pool, *pool.forward(run, x, self.phase)) for pool in self.pools(x.shape)]
        rows = [run.ops.reshape(y, (len(y), math.prod(y.shape[1:]))) for _, y, _ in levels]
        return run.ops.concatenate(rows, 1).reshape(self.shapes(x.shape)), levels

    def backward(self, run: Run, levels: Any, dy: Array) -> Array | None:
        ends = np.cumsum([math.prod(y.shape[1:]) for _, y, _ in levels])
        parts = run.xp.split(dy, ends[:-1].tolist(), axis=1)
        dxs = [pool.backward(run, won, part.reshape(y.shape)) for (pool, y, won), part in zip(levels, parts)]
        return None if dxs[0] is None else functools.reduce(run.ops.add, dxs)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return WHOLE
