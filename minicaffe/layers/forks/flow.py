"""The smaller layers of FlowNet and its successors."""

from __future__ import annotations

import numpy as np

from minicaffe.backends.ops import Array, Shape, product, square
from minicaffe.data.listing import Listing
from minicaffe.errors import CaffeError, quoted
from minicaffe.layers.activations import linear
from minicaffe.layers.base import MANY, Family, Layer, Run
from minicaffe.layers.checks import need_images
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.listed import Listed
from minicaffe.layers.registry import register, variant
from minicaffe.proto.caffe_pb2 import EltwiseParameter, LayerParameter, MeanParameter


def _has_one_bottom(spec: LayerParameter) -> bool:
    return len(spec.bottom) == 1


@variant("Eltwise", "lmb-freiburg/flownet2", possible=_has_one_bottom, certain=_has_one_bottom)
class ScaledCopy(Layer):
    """With one bottom, SUM gives `coeff` x."""

    keeps_positions = True

    def setup(self) -> None:
        settings = self.spec.eltwise_param
        if settings.operation != EltwiseParameter.SUM or len(settings.coeff) > 1:
            raise self.error("eltwise_param", "with one bottom, Eltwise takes only SUM and at most one coeff")
        self.factor = (*settings.coeff, 1.0)[0]

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        return linear(x, self.factor, 0), None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return linear(dy, self.factor, 0)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x * self.factor


@register("Mean")
class Mean(Layer):
    """y = `output_scale` (`input_scale` x + `mean_scale` m), where m is the channel's `value`, or its
    negative for SUBTRACT. Each bottom has its own top. From FlowNet.
    """

    bottom_count = top_count = (1, MANY)
    family = Family.NORMALIZATION
    keeps_positions = True

    def setup(self) -> None:
        settings = self.spec.mean_param
        if not settings.value or not settings.HasField("operation"):
            raise self.error("mean_param", "give an operation, and a value for each channel")
        sign = -1 if settings.operation == MeanParameter.SUBTRACT else 1
        self.gain = settings.output_scale * settings.input_scale
        self.shifts = np.array(settings.value) * (sign * settings.mean_scale * settings.output_scale)

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        for index, shape in enumerate(bottoms):
            need_images(self, index, shape)
        return list(bottoms)

    def _shifts(self, x: Shape) -> np.ndarray:
        return np.resize(self.shifts, (x[1], 1, 1))

    def forward(self, run: Run, *bottoms: Array) -> tuple[list[Array], None]:
        return [x * self.gain + run.ops.asarray(self._shifts(x.shape)) for x in bottoms], None

    def backward(self, run: Run, saved: None, *dys: Array) -> list[Array]:
        return [dy * self.gain for dy in dys]

    def to_onnx(self, b: Builder, *bottoms: Value) -> list[Value]:
        return [x * self.gain + self._shifts(shape) for x, shape in zip(bottoms, b.bottom_shapes)]


@register("ChannelNorm")
class ChannelNorm(Layer):
    """y = sqrt(sum(x^2)) across the channels, as one channel. From FlowNet 2."""

    keeps_positions = True

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return x[0], 1, *x[2:]

    def forward(self, run: Run, x: Array) -> tuple[Array, tuple[Array, Array]]:
        y = run.xp.sqrt(run.ops.total(square, (1,), x))
        return y, (x, y)

    def backward(self, run: Run, saved: tuple[Array, Array], dy: Array) -> Array:
        x, y = saved
        return x * (dy / run.xp.where(y > 0, y, 1))

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return x.op("ReduceL2", axes=[1])


@register("ExpMax")
class ExpMax(Layer):
    """y = exp(x - m), where m is the largest x across the channels. From LiteFlowNet.

    As there, m is taken as a constant in the gradient, which is right once y is divided by its sum.
    """

    family = Family.ACTIVATION
    keeps_positions = True

    def setup(self) -> None:
        if self.spec.exp_param.ListFields():
            raise self.error("exp_param", "ExpMax takes no exp_param")

    def shapes(self, x: Shape) -> Shape:
        need_images(self, 0, x)
        return x

    def forward(self, run: Run, x: Array) -> tuple[Array, Array]:
        y = run.xp.exp(x - run.ops.largest(x, 1))
        return y, y

    def backward(self, run: Run, y: Array, dy: Array) -> Array:
        return run.ops.elementwise(product, y, dy)

    def to_onnx(self, b: Builder, x: Value) -> Value:
        return (x - x.op("ReduceMax", axes=[1])).op("Exp")


@register("FloData")
class FloData(Listed):
    """Flow fields, N x 2 x H x W, from a list of Middlebury .flo files. From liruoteng's FlowNet."""

    param_name = "image_data_param"
    top_count = (1, 1)

    def open_listing(self) -> Listing:
        return Listing(self.source(), self.param.root_folder, self.context.folder, "a path", 1)

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        path = self.listing.file(index)
        content = path.read_bytes()
        width, height = np.frombuffer(content[4:12].ljust(8), "<i4").tolist()
        if content[:4] != b"PIEH" or min(width, height) < 1 or len(content) != 12 + 8 * width * height:
            raise CaffeError(f"{quoted(path)} is not a whole .flo file")
        return [np.frombuffer(content, "<f4", offset=12).reshape(height, width, 2).transpose(2, 0, 1)]
