"""Convolution and pooling over time as well as space, as C3D and video-caffe spell them."""

from __future__ import annotations

from typing import Any

from minicaffe.backends.ops import Array, Shape, Window
from minicaffe.layers.base import MANY, Layer, Param, Run
from minicaffe.layers.checks import wrong_shape
from minicaffe.layers.convolution import Convolution
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.geometry import Footprint, per_axis
from minicaffe.layers.pooling import Pooling
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter, PoolingParameter


@register("NdConvolution")
class NdConvolution(Convolution):
    """Convolution, sized by `kernel_shape`, `stride_shape` and `pad_shape`. From video-caffe."""


@register("NdPooling")
class NdPooling(Pooling):
    """Pooling, sized by `kernel_shape`, `stride_shape` and `pad_shape`. From video-caffe."""


def _window(settings: Any) -> Window:
    """C3D has one size for the height and the width, and another for time."""
    defaults = {"kernel_size": 0, "stride": 1, "pad": 0}
    times = settings.kernel_depth, settings.temporal_stride, getattr(settings, "temporal_pad", 0)
    sides = ((*per_axis(settings, name), default)[0] for name, default in defaults.items())
    kernel, stride, pad = ((time, side, side) for time, side in zip(times, sides))
    return Window(kernel, stride, pad, (1, 1, 1))


def _checked_window(layer: Layer, param_name: str) -> Window:
    window = _window(getattr(layer.spec, param_name))
    if min(window.kernel + window.stride) < 1:
        raise layer.error(param_name, "kernel_size, kernel_depth and the strides must be at least 1")
    return window


def _need_clips(layer: Layer, x: Shape) -> None:
    if len(x) != 5:
        raise wrong_shape(layer, 0, x, "have 5 axes (N, C, frames, H, W)")


@register("Convolution3D")
class Convolution3D(Convolution):
    """Convolution of N x C x frames x H x W. From C3D, whose first release calls it `CONVOLUTION3D`, and has
    the same fields in `convolution_param`. The bias is 1 x 1 x 1 x 1 x `num_output`.
    """

    bottom_count = top_count = (1, 1)

    @staticmethod
    def _param_name(spec: LayerParameter) -> str:
        return "convolution_param" if spec.HasField("convolution_param") else "convolution3d_param"

    def setup(self) -> None:
        self.param_name = self._param_name(self.spec)
        super().setup()
        self._windows[3] = _checked_window(self, self.param_name)

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        _need_clips(self, bottoms[0])
        return super().shapes(*bottoms)

    def params(self, x: Shape, *others: Shape) -> list[Param]:
        weights, *bias = super().params(x)
        return [weights, *(each._replace(shape=(1, 1, 1, 1, *each.shape)) for each in bias)]

    def forward(self, run: Run, *inputs: Array, **options: Any) -> tuple[list[Array], Any]:
        return super().forward(run, *inputs[:2], *(bias.reshape(bias.size) for bias in inputs[2:]), **options)

    def backward(self, run: Run, saved: Any, *dys: Array) -> list[Array | None]:
        dx, dw, db = super().backward(run, saved, *dys)
        return [dx, dw, None if db is None else db.reshape(1, 1, 1, 1, db.size)]

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return Footprint(1, *_window(getattr(spec, cls._param_name(spec)))[:3])

    def to_onnx(self, b: Builder, *inputs: Any) -> list[Value]:
        return super().to_onnx(b, *inputs[:2], *(bias.ravel() for bias in inputs[2:]))


@register("Pooling3D")
class Pooling3D(Pooling):
    """MAX or AVE pooling of N x C x frames x H x W, with sizes rounded up. From C3D, whose first release
    calls it `POOLING3D`, and has the same fields in `pooling_param`.
    """

    top_count = (1, 1)
    trims = False

    @staticmethod
    def _param_name(spec: LayerParameter) -> str:
        return "pooling_param" if spec.HasField("pooling_param") else "pooling3d_param"

    def setup(self) -> None:
        name = self._param_name(self.spec)
        self.settings, self.method, self.round_up = (
            self.spec.pooling_param,
            getattr(self.spec, name).pool,
            True,
        )
        self.kernel, self.stride, self.pad, _ = _checked_window(self, name)

    def shapes(self, x: Shape) -> list[Shape]:
        _need_clips(self, x)
        return super().shapes(x)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return Footprint(1, *_window(getattr(spec, cls._param_name(spec)))[:3])

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        method = getattr(spec, cls._param_name(spec)).pool
        return [PoolingParameter.PoolMethod.Name(method), *cls.footprint(spec).words()]


@register("Gather")
class Gather(Layer):
    """Each top is its bottom. In TSN's fork it joins the batches of MPI processes; in one process it does
    this.
    """

    bottom_count = top_count = (1, MANY)
    keeps_positions = True

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        return list(bottoms)

    def forward(self, run: Run, *bottoms: Array) -> tuple[list[Array], None]:
        return list(bottoms), None

    def backward(self, run: Run, saved: None, *dys: Array) -> list[Array]:
        return list(dys)

    def to_onnx(self, b: Builder, *bottoms: Value) -> list[Value]:
        return list(bottoms)
