"""The forks' layers that move values about."""

from __future__ import annotations

from operator import attrgetter

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.errors import shape_text
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.checks import need_axes, need_images, positive, wrong_shape
from minicaffe.layers.crop import Crop, Cropping, Region
from minicaffe.layers.exporting import END, Builder, Value
from minicaffe.layers.geometry import Footprint
from minicaffe.layers.registry import register, variant
from minicaffe.proto.caffe_pb2 import LayerParameter


@register("Permute")
class Permute(Layer):
    """A transpose: axis i of the top is axis `order`[i] of the bottom. The rest follow in order. From SSD."""

    def order(self, rank: int) -> list[int]:
        listed = list(self.spec.permute_param.order)
        for index, axis in enumerate(listed):
            if axis >= rank or axis in listed[:index]:
                fault = f"out of range for a bottom with {rank} axes" if axis >= rank else "listed twice"
                raise self.error(f"permute_param.order.{index}", f"axis {axis} is {fault}")
        return listed + [axis for axis in range(rank) if axis not in listed]

    def shapes(self, x: Shape) -> Shape:
        return tuple(x[axis] for axis in self.order(len(x)))

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return x.transpose(self.order(x.ndim)), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return dy.transpose(np.argsort(self.order(dy.ndim)).tolist())

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.transpose(*self.order(b.rank))


@register("ShuffleChannel")
class ShuffleChannel(Layer):
    """Interleaves `group` runs of channels: channel k of run g becomes channel k `group` + g.

    From ShuffleNet.
    """

    keeps_positions = True

    def setup(self) -> None:
        self.group = positive(self, "shuffle_channel_param.group")

    def shapes(self, x: Shape) -> Shape:
        need_axes(self, 0, x, 2)
        if x[1] % self.group:
            raise wrong_shape(self, 0, x, f"have channels that divide into {self.group} groups")
        return x

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return _interleave(run, x, self.group), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return _interleave(run, dy, max(dy.shape[1] // self.group, 1))

    def to_onnx(self, b: Builder, x: Value) -> Value:
        group, channels = self.spec.shuffle_channel_param.group, b.bottom_shapes[0][1]
        return x.reshape(0, group, channels // group, -1).transpose(0, 2, 1, 3).reshape(x.shape())


def _interleave(run: Run, x: Array, runs: int) -> Array:
    # Along the last axis, so that the result is channels-last, as the next convolution wants it.
    pixels = run.xp.moveaxis(x, 1, -1)
    apart = run.ops.reshape(pixels, (*pixels.shape[:-1], runs, x.shape[1] // runs))
    return run.xp.moveaxis(run.ops.reshape(run.xp.swapaxes(apart, -1, -2), pixels.shape), -1, 1)


@register("CropCenter")
class CropCenter(Cropping):
    """Removes `crop_size`[i] entries from both ends of axis i. From waifu2x."""

    def region(self, x: Shape) -> Region:
        margins = self.spec.crop_center_param.crop_size
        if len(margins) != len(x):
            message = f"the bottom has {len(x)} axes and needs a crop_size for each, got {len(margins)}"
            raise self.error("crop_center_param.crop_size", message)
        if any(2 * margin > size for margin, size in zip(margins, x)):
            raise wrong_shape(self, 0, x, f"be large enough to lose {list(margins)} from both ends")
        return tuple(slice(margin, size - margin) for margin, size in zip(margins, x))

    def to_onnx(self, b: Builder, x: Value) -> Value:
        margins = list(self.spec.crop_center_param.crop_size)
        return x.op("Slice", margins, [-margin or END for margin in margins])


@register("Transpose")
class Transpose(Permute):
    """Axis i of the top is axis `dim`[i] of the bottom. From CTPN."""

    def order(self, rank: int) -> list[int]:
        listed = list(self.spec.transpose_param.dim)
        if sorted(listed) != list(range(rank)):
            raise self.error("transpose_param.dim", f"dim must name each of the bottom's {rank} axes once")
        return listed


class Reversing(Layer):
    """Its own gradient."""

    def axes(self, x: Shape) -> Shape:
        raise NotImplementedError

    def shapes(self, x: Shape) -> Shape:
        self.axes(x)
        return x

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        axes = self.axes(x.shape)
        return x[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim))], None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return self.forward(run, dy)[0]

    def to_onnx(self, b: Builder, x: Value) -> Value:
        for axis in self.axes(b.bottom_shapes[0]):
            x = x.slice(axis, -1, -END, -1)
        return x


@register("Flip")
class Flip(Reversing):
    """Mirrors the columns if `flip_width`, and the rows if `flip_height`. From happynear's fork."""

    def axes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return (2,) * self.spec.flip_param.flip_height + (3,) * self.spec.flip_param.flip_width


@register("Reverse")
class Reverse(Reversing):
    """Reverses `axis`. From CTPN."""

    def axes(self, x: Shape) -> Shape:
        return (self.axis(self.spec.reverse_param.axis, x, "reverse_param.axis"),)


class Regrouping(Layer):
    """Each item is reshaped, transposed, and reshaped again."""

    family = Family.POOLING

    def plan(self, x: Shape) -> tuple[Shape, Shape, Shape]:
        """For an item of this shape: its first new shape, the order of those axes, and its last shape."""
        raise NotImplementedError

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return x[0], *self.plan(x[1:])[2]

    def forward(self, run: Run, x: Array) -> tuple[Array, Shape]:
        split, order, item = self.plan(x.shape[1:])
        moved = run.ops.reshape(x, (len(x), *split)).transpose(0, *(axis + 1 for axis in order))
        return run.ops.reshape(moved, (len(x), *item)), x.shape

    def backward(self, run: Run, shape: Shape, dy: Array) -> Array:
        split, order, _ = self.plan(shape[1:])
        moved = run.ops.reshape(dy, (len(dy), *(split[axis] for axis in order)))
        return run.ops.reshape(
            moved.transpose(0, *(order.index(axis) + 1 for axis in range(len(order)))), shape
        )


@register("Reorg")
class Reorg(Regrouping):
    """Darknet's shuffle, for YOLOv2: C x H x W becomes C s^2 x H / s x W / s, where s is `stride`.

    It is not space-to-depth, which orders the values otherwise. With `reverse` the top is C / s^2 x H s x W
    s. The gradient is the true one; the fork's is always zero.
    """

    exports_any_size = False

    def setup(self) -> None:
        self.stride = positive(self, "reorg_param.stride")

    def plan(self, x: Shape) -> tuple[Shape, Shape, Shape]:
        (channels, height, width), s = x, self.stride
        fewer, spare = divmod(channels, s * s)
        if spare or not (self.spec.reorg_param.reverse or height % s == width % s == 0):
            message = (
                f"an item of {shape_text(x)} does not divide by a stride of {s}, and its channels by {s * s}"
            )
            raise self.error("reorg_param.stride", message)
        if self.spec.reorg_param.reverse:
            return (s, s, fewer, height, width), (2, 3, 0, 4, 1), (fewer, height * s, width * s)
        return (fewer, height, s, width, s), (2, 4, 0, 1, 3), (channels * s * s, height // s, width // s)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        split, order, item = self.plan(b.bottom_shapes[0][1:])
        return x.reshape(0, *split).transpose(0, *(axis + 1 for axis in order)).reshape(0, *item)


@register("Tiling")
class Tiling(Regrouping):
    """A pixel shuffle: channel (c s + i) s + j at (y, x) goes to channel c at (y s + i, x s + j), where s is
    `tile_dim`. From VPGNet.
    """

    field = "tiling_param.tile_dim"

    def setup(self) -> None:
        self.side = positive(self, self.field)

    def plan(self, x: Shape) -> tuple[Shape, Shape, Shape]:
        (channels, height, width), s = x, self.side
        fewer, spare = divmod(channels, s * s)
        if spare:
            raise self.error(
                self.field, f"the bottom's {channels} channels do not divide into tiles of {s}x{s}"
            )
        return (fewer, s, s, height, width), (0, 3, 1, 4, 2), (fewer, height * s, width * s)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        side = (attrgetter(cls.field)(spec),)
        return Footprint(kernel=side, stride=side, transposed=True)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("DepthToSpace", blocksize=self.side, mode="CRD")


def _shuffles(spec: LayerParameter) -> bool:
    return spec.reshape_param.pixelshuffler > 1


@variant("Reshape", "ShenghaiRong/caffe_srgan", "intel/caffe", possible=_shuffles, certain=_shuffles)
class PixelShuffler(Tiling):
    """With a `pixelshuffler` above 1: the pixel shuffle of Tiling, by that factor."""

    field = "reshape_param.pixelshuffler"


@register("AutoCrop")
class AutoCrop(Crop):
    """Crops the first bottom to the second, at the offsets that line them up on the image. From RCF."""


@register("Padding")
class Padding(Layer):
    """Adds `pad_beg` and `pad_end` rows and columns of zeros, or removes them if negative. From DeepLab."""

    def setup(self) -> None:
        self.ends = self.spec.padding_param.pad_beg, self.spec.padding_param.pad_end
        if self.ends[0] * self.ends[1] < 0:
            raise self.error("padding_param", "pad_beg and pad_end must have the same sign")

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        if min(x[2:]) + sum(self.ends) < 1:
            raise wrong_shape(self, 0, x, "have something left after pad_beg and pad_end")
        return *x[:2], *(size + sum(self.ends) for size in x[2:])

    def _padded(self, run: Run, x: Array, before: int, after: int) -> Array:
        shape = (*x.shape[:2], *(size + before + after for size in x.shape[2:]))
        inner = (slice(abs(before), abs(before) + min(pair)) for pair in zip(x.shape[2:], shape[2:]))
        region = (slice(None), slice(None), *inner)
        return run.ops.pad_into(x, shape, region) if before + after > 0 else x[region]

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return self._padded(run, x, *self.ends), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return self._padded(run, dy, -self.ends[0], -self.ends[1])

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return Footprint(pad=(spec.padding_param.pad_beg,))

    def to_onnx(self, b: Builder, x: Value) -> Value:
        before, after = self.ends
        return x.op("Pad", [0, 0, before, before, 0, 0, after, after])
