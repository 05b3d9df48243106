"""The classifiers and losses of face recognition: weights of unit length, margins, and class centres."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from minicaffe.backends.ops import Array, Shape, identity, product, square
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import need_axes, positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.forks.passes import count_pass
from minicaffe.layers.geometry import WHOLE, Footprint
from minicaffe.layers.losses import item_count
from minicaffe.layers.registry import register, variant
from minicaffe.layers.softmax import SMALLEST_FLOAT, one_hot
from minicaffe.proto.caffe_pb2 import TRAIN, FillerParameter, LayerParameter

HAPPYNEAR = "happynear/caffe-windows"
OPENVINO = "openvinotoolkit/training_toolbox_caffe"


def _lengths(run: Run, rows: Array, eps: float = 0) -> Array:
    return run.xp.sqrt(run.xp.maximum(run.ops.total(square, (1,), rows) + eps, SMALLEST_FLOAT))


def _is_altered(spec: LayerParameter) -> bool:
    return spec.inner_product_param.normalize or len(spec.bottom) > 1


@variant("InnerProduct", HAPPYNEAR, OPENVINO, possible=_is_altered, certain=_is_altered)
class FaceInnerProduct(Layer):
    """With `normalize`, each forward pass first scales the stored weights of each output to length 1. Their
    gradient is that of a plain product.

    A second bottom is the weights, which are not scaled, and a third is the bias.
    """

    bottom_count = (1, 3)
    family = Family.DENSE

    def setup(self) -> None:
        self.settings, self.given = self.spec.inner_product_param, len(self.spec.bottom) - 1
        self.normalizes = self.assigns_weights = self.settings.normalize and not self.given
        self.outputs = 0 if self.given else positive(self, "inner_product_param.num_output")
        if self.settings.transpose:
            message = "transpose cannot be used with normalize, or with weights from a bottom"
            raise self.error("inner_product_param.transpose", message)

    def shapes(self, x: Shape, *given: Shape) -> Shape:
        axis = self.axis(self.settings.axis, x, "inner_product_param.axis")
        if given and (not given[0] or math.prod(given[0][1:]) != math.prod(x[axis:])):
            raise wrong_shape(self, 1, given[0], f"have {math.prod(x[axis:])} weights for each output")
        if len(given) > 1 and math.prod(given[1]) != given[0][0]:
            raise wrong_shape(self, 2, given[1], f"have a bias for each of the {given[0][0]} outputs")
        return *x[:axis], given[0][0] if given else self.outputs

    def params(self, x: Shape, *given: Shape) -> list[Param]:
        outputs, settings = self.shapes(x, *given)[-1], self.settings
        weights = Param((outputs, math.prod(x[settings.axis :])), settings.weight_filler)
        return [weights, Param((outputs,), settings.bias_filler)][len(given) : 1 + settings.bias_term]

    def forward(self, run: Run, x: Array, w: Array, bias: Array | None = None) -> tuple[Array, Any]:
        shapes, lead = (
            [each.shape for each in (x, w, bias) if each is not None],
            x.shape[: self.settings.axis],
        )
        matrix = run.ops.reshape(w, (len(w), math.prod(w.shape[1:])))
        if self.normalizes:
            matrix = run.updates[0] = matrix / _lengths(run, matrix, 1e-6)
        rows = run.ops.reshape(x, (math.prod(lead), matrix.shape[1]))
        y = run.ops.matmul(
            rows, matrix.T, None if bias is None or not self.settings.bias_term else bias.reshape(len(w))
        )
        return y.reshape(*lead, len(w)), (rows, matrix, shapes)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        ops, (rows, matrix, shapes) = run.ops, saved
        dy = ops.reshape(dy, (len(rows), len(matrix)))
        diffs = [
            ops.matmul(dy, matrix),
            ops.matmul(dy.T, rows),
            *[ops.channel_sum(dy)] * self.settings.bias_term,
        ]
        return [ops.reshape(diff, shape) for diff, shape in zip(diffs, shapes)]

    @property
    def weight_filler(self) -> FillerParameter | None:
        return None if self.given else self.settings.weight_filler

    def multiply_adds(self, x: Shape, *given: Shape) -> int:
        return math.prod(x) * self.shapes(x, *given)[-1]

    def to_onnx(self, b: Builder, x: Value, *others: Any) -> Value:
        w, *bias = map(b.value, others)
        w, axis = w.op("Flatten"), self.settings.axis % b.rank
        if self.normalizes:
            w = w / (w.op("ReduceSumSquare", axes=[1]) + 1e-6).op("Sqrt")
        y = x.op("Flatten", axis=axis).op(
            "Gemm", w, *(each.reshape(-1) for each in bias[: self.settings.bias_term]), transB=1
        )
        return y.reshape(x.shape(0, axis), -1)

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return WHOLE


class Labelled(Layer):
    """The bottoms are features and their classes. The blob has a row for each class."""

    bottom_count = (2, 2)
    fixed_bottoms = (1,)
    param_name: ClassVar[str]

    def setup(self) -> None:
        self.settings: Any = getattr(self.spec, self.param_name)
        self.classes = positive(self, f"{self.param_name}.num_output")

    def split(self, x: Shape, labels: Shape) -> tuple[Shape, int]:
        """The axes that count items, and the length of one's features."""
        axis = self.axis(self.settings.axis, x, f"{self.param_name}.axis")
        if math.prod(labels) != math.prod(x[:axis]):
            raise wrong_shape(self, 1, labels, f"have one label for each of the {math.prod(x[:axis])} items")
        return x[:axis], math.prod(x[axis:])

    def rows_and_classes(self, run: Run, x: Array, labels: Array) -> tuple[Array, Array]:
        rows = run.ops.reshape(x, (labels.size, self.split(x.shape, labels.shape)[1]))
        return rows, self.indices(run, run.ops.reshape(labels, (labels.size,)), self.classes, "label")


@register("CenterLoss")
class CenterLoss(Labelled):
    """sum(|x - c|^2) / 2N, where c is the centre of x's class, a row of the blob. From caffe-face.

    The centres' diff is the fork's update rule, and ignores the loss weight: for each class,
    sum(c - x) / (1 + its count in the batch).
    """

    is_loss = True
    family = Family.OUTPUT
    param_name = "center_loss_param"

    def shapes(self, x: Shape, labels: Shape) -> Shape:
        self.split(x, labels)
        return ()

    def params(self, x: Shape, labels: Shape) -> list[Param]:
        return [Param((self.classes, self.split(x, labels)[1]), self.settings.center_filler)]

    def forward(self, run: Run, x: Array, labels: Array, centres: Array) -> tuple[Array, Any]:
        rows, classes = self.rows_and_classes(run, x, labels)
        gaps = rows - run.ops.take(centres, classes)
        return run.ops.squared_norm(gaps) / (2 * item_count(rows)), (gaps, classes, x.shape)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        gaps, classes, shape = saved
        counts = run.ops.scatter_add(run.ops.zeros((len(gaps), 1)) + 1, classes, self.classes)
        pulls = -run.ops.scatter_add(gaps, classes, self.classes) / (counts + 1)
        return [run.ops.reshape(gaps * (dy / item_count(gaps)), shape), None, pulls]


def _margin(xp: Any, c: Array, m: int) -> tuple[Array, Array]:
    """(-1)^k cos(m t) - 2k, where c = cos(t) and k = floor(m t / pi); and its derivative for c."""
    k = sum((c < math.cos(math.pi * j / m)).astype(c.dtype) for j in range(1, m))
    sign, cc = 1 - 2 * (k - 2 * xp.floor(k / 2)), c * c
    if m == 2:
        value, slope = 2 * cc - 1, 4 * c
    elif m == 3:
        value, slope = (4 * cc - 3) * c, 12 * cc - 3
    else:
        value, slope = 8 * cc * (cc - 1) + 1, (32 * cc - 16) * c
    return sign * value - 2 * k, sign * slope


@register("LargeMarginInnerProduct")
class LargeMarginInnerProduct(Labelled):
    """x W', except that the true class scores (lambda |x| |w| cos(t) + |x| |w| psi(m t)) / (1 + lambda).

    t is the angle between x and that class's weights w, m is 1 to 4 by `type`, and psi is a cosine that goes
    on falling. lambda falls with each pass, and is the second top. From the large-margin softmax.
    """

    top_count = (1, 2)
    family = Family.DENSE
    param_name = "largemargin_inner_product_param"

    def shapes(self, x: Shape, labels: Shape) -> list[Shape]:
        return [(*self.split(x, labels)[0], self.classes), (1,)][: len(self.spec.top)]

    def params(self, x: Shape, labels: Shape) -> list[Param]:
        return [Param((self.classes, self.split(x, labels)[1]), self.settings.weight_filler)]

    def forward(self, run: Run, x: Array, labels: Array, w: Array) -> tuple[list[Array], Any]:
        xp, settings = run.xp, self.settings
        passes = count_pass(run) + (settings.iteration + 1)
        blend = xp.maximum(
            settings.base * (1 + settings.gamma * passes) ** -settings.power, settings.lambda_min
        )
        rows, classes = self.rows_and_classes(run, x, labels)
        y, angle = run.ops.matmul(rows, w.T), None
        if settings.type:
            own = run.ops.take(w, classes)
            lengths = _lengths(run, rows), _lengths(run, own)
            both = xp.maximum(lengths[0] * lengths[1], SMALLEST_FLOAT)
            cosine = run.ops.total(product, (1,), rows, own) / both
            psi, slope = _margin(xp, cosine, settings.type + 1)
            y = y + one_hot(run, classes[:, None], self.classes, both * (psi - cosine) / (1 + blend))
            angle = own, *lengths, slope, psi - cosine * slope
        tops = [y.reshape(self.shapes(x.shape, labels.shape)[0]), blend]
        return tops[: len(self.spec.top)], (rows, classes, w, blend, angle, x.shape)

    def margin_grads(self, rows: Array, *angle: Array) -> tuple[Array, Array | None]:
        """The gradients of the margin's term, less those of the plain product, for x and for w."""
        own, length, own_length, slope, rest = angle
        ratio = own_length / length
        return (slope - 1) * own + rest * ratio * rows, (slope - 1) * rows + rest / ratio * own

    def backward(self, run: Run, saved: Any, dy: Array, *_: Array) -> list[Array | None]:
        ops, (rows, classes, w, blend, angle, shape) = run.ops, saved
        dy = ops.reshape(dy, (len(rows), self.classes))
        dx, dw = ops.matmul(dy, w), ops.matmul(dy.T, rows)
        if angle:
            true_diff = ops.total(
                identity, (1,), dy * one_hot(run, classes[:, None], self.classes, 1 / (1 + blend))
            )
            for_x, for_w = self.margin_grads(rows, *angle)
            dx = dx + true_diff * for_x
            dw = dw if for_w is None else dw + ops.scatter_add(true_diff * for_w, classes, self.classes)
        return [ops.reshape(dx, shape), None, dw]

    @property
    def weight_filler(self) -> FillerParameter:
        filler: FillerParameter = self.settings.weight_filler
        return filler

    def multiply_adds(self, x: Shape, labels: Shape) -> int:
        return math.prod(x) * self.classes


@register("MarginInnerProduct")
class MarginInnerProduct(LargeMarginInnerProduct):
    """As LargeMarginInnerProduct, but each pass first scales the stored weights to length 1. From SphereFace.

    The gradients are the fork's: the weights get that of a plain product, and the margin's share of x's is
    rescaled.
    """

    param_name = "margin_inner_product_param"
    assigns_weights = True

    def forward(self, run: Run, x: Array, labels: Array, w: Array) -> tuple[list[Array], Any]:
        unit = run.updates[0] = w / _lengths(run, w)
        return super().forward(run, x, labels, unit)

    def margin_grads(self, rows: Array, *angle: Array) -> tuple[Array, None]:
        own, length, _, along_w, rest = angle
        along_x = rest / length
        norm = (along_w * along_w + along_x * along_x) ** 0.5
        return (along_w / norm - 1) * own + along_x / norm * rows, None


def _is_happynears(spec: LayerParameter) -> bool:
    """With a negative bias, the two forks compute the same."""
    settings = spec.label_specific_add_param
    return (
        settings.HasField("bias_base")
        or len(spec.top) > 1
        or (settings.bias <= 0 and not settings.transform_test)
    )


@variant("LabelSpecificAdd", HAPPYNEAR, "happynear/AMSoftmax", certain=_is_happynears)
class LabelSpecificAdd(Layer):
    """In TRAIN, adds `bias` to the true class's score, if that leaves it above 0. The bottoms are scores and
    labels. A second top gives the bias, which changes with each pass if `bias_base` is given.
    """

    bottom_count = (2, 2)
    top_count = (1, 2)
    fixed_bottoms = (1,)
    family = Family.DENSE

    def setup(self) -> None:
        self.settings, self.applies = self.spec.label_specific_add_param, self.phase == TRAIN
        self.bias = self.settings.bias

    def shapes(self, x: Shape, labels: Shape) -> list[Shape]:
        need_axes(self, 0, x, 2)
        if math.prod(labels) != x[0]:
            raise wrong_shape(self, 1, labels, f"have one label for each of the {x[0]} items")
        return [x, (1,)][: len(self.spec.top)]

    def forward(self, run: Run, x: Array, labels: Array) -> tuple[list[Array], None]:
        settings, bias = self.settings, run.ops.zeros((1,))
        if self.applies:
            bias = bias + self.bias
            if settings.HasField("bias_base"):
                growth = (
                    1 + settings.bias_gamma * (count_pass(run) + settings.iteration)
                ) ** settings.bias_power
                bias = run.xp.minimum(
                    run.xp.maximum(settings.bias_base + growth - 1, settings.bias_min), settings.bias_max
                )
            rows = run.ops.reshape(x, (len(x), math.prod(x.shape[1:])))
            classes = self.indices(run, labels.reshape(len(x), 1), rows.shape[1], "label")
            x = (rows + one_hot(run, classes, rows.shape[1], bias) * (rows > -bias)).reshape(x.shape)
        return [x, bias][: len(self.spec.top)], None

    def backward(self, run: Run, saved: None, dy: Array, *_: Array) -> Array:
        return dy


@variant(
    "LabelSpecificAdd",
    OPENVINO,
    possible=lambda spec: not spec.label_specific_add_param.HasField("bias_base"),
)
class LabelSpecificSubtract(LabelSpecificAdd):
    """Takes away the size of `bias`, whatever its sign, and does so in TEST too if `transform_test`."""

    def setup(self) -> None:
        super().setup()
        self.bias, self.applies = -abs(self.bias), self.applies or self.settings.transform_test
