"""Layers that change an image's height and width."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape, Window
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_images, positive, wrong_shape
from minicaffe.layers.exporting import END, Builder, Value
from minicaffe.layers.indexing import take_grad
from minicaffe.layers.registry import register


@register("Interp")
class Interp(Layer):
    """Bilinear resizing, with the corners aligned. From PSPNet.

    `pad_beg` and `pad_end`, which cannot be positive, first crop each side to a length n. It then becomes
    (n - 1) / `shrink_factor` + 1, or (n - 1) `zoom_factor` + 1, or `height` and `width`, or both factors
    in turn: the first of these whose fields are given. A second bottom gives the size if no field does.
    """

    bottom_count = (1, 2)
    family = Family.POOLING

    def setup(self) -> None:
        self.settings = settings = self.spec.interp_param
        for name in "pad_beg", "pad_end":
            if getattr(settings, name) > 0:
                raise self.error(f"interp_param.{name}", f"{name} can only crop, so it cannot be positive")
        self.shrink = positive(self, "interp_param.shrink_factor")
        self.zoom = positive(self, "interp_param.zoom_factor")
        factors = settings.HasField("shrink_factor") + settings.HasField("zoom_factor")
        self.size = None
        if factors != 1 and settings.HasField("height") and settings.HasField("width"):
            self.size = positive(self, "interp_param.height"), positive(self, "interp_param.width")
        if bool(factors or self.size) == (len(self.spec.bottom) == 2):
            cure = "give zoom_factor, shrink_factor, height and width, or else a second bottom"
            raise self.error("interp_param", "the top's size must be given in exactly one way", cure)

    def region(self, x: Shape) -> tuple[slice, ...]:
        spans = (slice(-self.settings.pad_beg, size + self.settings.pad_end) for size in x[2:])
        return slice(None), slice(None), *spans

    def shapes(self, x: Shape, like: Shape | None = None) -> Shape:
        need_images(self, 0, x)
        lengths = [span.stop - span.start for span in self.region(x)[2:]]
        if min(lengths) < 1:
            raise wrong_shape(self, 0, x, "have something left after pad_beg and pad_end")
        if like is not None:
            need_images(self, 1, like)
            return x[:2] + like[2:]
        return x[:2] + (self.size or tuple((n - 1) // self.shrink * self.zoom + 1 for n in lengths))

    def forward(self, run: Run, x: Array, *like: Array) -> tuple[Array, tuple[Shape, Shape]]:
        top = self.shapes(x.shape, *(bottom.shape for bottom in like))
        y = cropped = x[self.region(x.shape)]
        for axis in 3, 2:  # the larger pass then moves whole rows
            low, high, share = _neighbours(run, y.shape[axis], top[axis], 3 - axis)
            start = run.xp.take(y, low, axis=axis, mode="clip")
            y = (run.xp.take(y, high, axis=axis, mode="clip") - start) * share + start
        return y, (x.shape, cropped.shape)

    def backward(self, run: Run, saved: tuple[Shape, Shape], dy: Array) -> list[Array]:
        shape, cropped = saved
        for axis in 2, 3:
            low, high, share = _neighbours(run, cropped[axis], dy.shape[axis], 3)
            rows = run.xp.moveaxis(dy, axis, 0)
            upper = rows * share
            rows = take_grad(run, rows - upper, low, cropped[axis])
            dy = run.xp.moveaxis(rows + take_grad(run, upper, high, cropped[axis]), 0, axis)
        return [dy if shape == cropped else run.ops.pad_into(dy, shape, self.region(shape))]

    def to_onnx(self, b: Builder, x: Value, like: Value | None = None) -> Value:
        settings = self.spec.interp_param
        if settings.pad_beg or settings.pad_end:
            x = x.op("Slice", [-settings.pad_beg] * 2, [settings.pad_end or END] * 2, [2, 3])
        size = like.shape(2) if like else self.size or (x.shape(2) - 1) / self.shrink * self.zoom + 1
        sizes = b.concat([x.shape(0, 2), size], 0)
        return x.op(
            "Resize", None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners"
        )


def _neighbours(run: Run, size: int, new_size: int, trailing_axes: int) -> tuple[Array, Array, Array]:
    """The two inputs that each output lies between, and the second one's share."""
    places = np.linspace(0, size - 1, new_size)
    low = places.astype(np.int32)
    share = (places - low).astype(run.ops.dtype).reshape(new_size, *(1,) * trailing_axes)
    return low, np.minimum(low + 1, size - 1), share


@register("Upsample")
class Upsample(Layer):
    """With one bottom, y[i, j] = x[i / `scale`, j / `scale`], rounding down. From MobileNet-YOLO.

    With two it undoes MAX Pooling, as in SegNet: each value goes to the place that the second bottom, the
    pooling mask, names, and the rest are 0. The top is `upsample_h` x `upsample_w`, or else larger by
    `scale` (or `scale_h` and `scale_w`), less one where `pad_out_h` or `pad_out_w` is set.
    """

    bottom_count = (1, 2)
    fixed_bottoms = (1,)
    family = Family.POOLING

    def setup(self) -> None:
        self.settings = settings = self.spec.upsample_param
        self.on_host = self.unpools = len(self.spec.bottom) == 2
        scale = positive(self, "upsample_param.scale") if settings.HasField("scale") else 1 + self.unpools
        self.scale, self.size = self.pair("scale") or (scale, scale), self.pair("upsample")
        self.short = settings.pad_out_h, settings.pad_out_w
        if not self.unpools and (self.size or any(self.short)):
            message = "upsample_h, upsample_w and pad_out are for un-pooling"
            raise self.error("upsample_param", message, "give the pooling mask as a second bottom")
        if any(short and scale != 2 for short, scale in zip(self.short, self.scale)):
            raise self.error("upsample_param", "pad_out_h and pad_out_w need a scale of 2")

    def pair(self, name: str) -> Shape:
        if not (self.settings.HasField(f"{name}_h") or self.settings.HasField(f"{name}_w")):
            return ()
        return tuple(positive(self, f"upsample_param.{name}_{side}") for side in "hw")

    def shapes(self, x: Shape, mask: Shape | None = None) -> Shape:
        need_images(self, 0, x)
        if mask is not None and mask != x:
            raise wrong_shape(self, 1, mask, f"match {quoted(self.spec.bottom[0])} ({shape_text(x)})")
        return x[:2] + self.top_size(x[2:])

    def top_size(self, size: Shape) -> Shape:
        return self.size or tuple(n * s - cut for n, s, cut in zip(size, self.scale, self.short))

    def onnx_size(self, b: Builder, x: Value) -> Any:
        return self.size or x.shape(2) * self.scale - self.short

    def blocks(self, run: Run, size: Shape) -> tuple[Window, np.ndarray]:
        """The pooling that sums each block of copies."""
        return Window(self.scale, self.scale, (0, 0), (1, 1)), np.ones(size, run.ops.dtype)

    def forward(self, run: Run, x: Array, mask: Array | None = None) -> tuple[Array, Any]:
        top = self.shapes(x.shape)
        if mask is None:
            return run.ops.sum_pool_grad(x, *self.blocks(run, x.shape[2:]), top[2:]), x.shape[2:]
        # Channels-last, as pooling and convolution have them.
        items, channels, plane = *top[:2], math.prod(top[2:])
        places = np.moveaxis(self.indices(run, mask, plane, "pooling index"), 1, -1).astype(np.intp)
        places *= channels
        places += np.arange(items).reshape(-1, 1, 1, 1) * (plane * channels) + np.arange(channels)
        y = np.zeros((items, *top[2:], channels), x.dtype)
        y.put(places, np.moveaxis(x, 1, -1))
        return np.moveaxis(y, -1, 1), places

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array]:
        if not self.unpools:
            return [run.ops.sum_pool(dy, *self.blocks(run, saved))]
        # Overlapping windows may name one place twice. Only the last value reached the top.
        order, writers = (
            np.arange(saved.size, dtype=np.int32).reshape(saved.shape),
            np.empty(dy.size, np.int32),
        )
        writers.put(saved, order)
        return [np.moveaxis(np.moveaxis(dy, 1, -1).take(saved) * (writers.take(saved) == order), -1, 1)]

    def to_onnx(self, b: Builder, x: Value, mask: Value | None = None) -> Value:
        if mask is None:
            scales = [1.0, 1.0, *self.scale]
            return x.op(
                "Resize", None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        size = b.value(self.onnx_size(b, x))
        planes = b.full(0.0, x.shape(0, 2), size.op("ReduceProd"))
        filled = planes.op("ScatterElements", mask.reshape(0, 0, -1).ints(), x.reshape(0, 0, -1), axis=2)
        return filled.reshape(0, 0, size)
