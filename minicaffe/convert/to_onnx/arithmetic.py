"""Exporters for the layers that work element by element, or that rearrange values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minicaffe import graph
from minicaffe.convert.to_onnx.builder import END, Builder, Node, Value, exports
from minicaffe.convert.to_onnx.vision import per_channel
from minicaffe.layers.activations import linear
from minicaffe.proto.caffe_pb2 import TRAIN, EltwiseParameter, ReductionParameter

SAME_FUNCTION = {"Sigmoid": "Sigmoid", "TanH": "Tanh", "AbsVal": "Abs", "BNLL": "Softplus"}


@exports(*SAME_FUNCTION)
def function(b: Builder, node: Node, x: Value) -> Value:
    return x.op(SAME_FUNCTION[node.type])


def _rectify(x: Value, slope: float) -> Value:
    return x.op("LeakyRelu", alpha=slope) if slope else x.op("Relu")


@exports("ReLU")
def relu(b: Builder, node: Node, x: Value) -> Value:
    return _rectify(x, node.spec.relu_param.negative_slope)


@exports("ReLU6")
def relu6(b: Builder, node: Node, x: Value) -> Value:
    return _rectify(x, node.layer.slope).op("Min", 6.0) if node.layer.slope else x.op("Clip", 0.0, 6.0)


@exports("PReLU")
def prelu(b: Builder, node: Node, x: Value, slopes: np.ndarray) -> Value:
    return x.op("PRelu", per_channel(node, slopes))


@exports("ELU")
def elu(b: Builder, node: Node, x: Value) -> Value:
    return x.op("Elu", alpha=node.spec.elu_param.alpha)


@exports("Swish")
def swish(b: Builder, node: Node, x: Value) -> Value:
    return x * linear(x, node.layer.beta, 0).op("Sigmoid")


@exports("Clip")
def clip(b: Builder, node: Node, x: Value) -> Value:
    return x.op("Clip", node.layer.low, node.layer.high)


@exports("Threshold")
def threshold(b: Builder, node: Node, x: Value) -> Value:
    return (x > node.spec.threshold_param.threshold).floats()


@exports("Power")
def power(b: Builder, node: Node, x: Value) -> Value:
    base = linear(x, node.layer.scale, node.layer.shift)
    return base if node.layer.power == 1 else base.op("Pow", node.layer.power)


@exports("Exp")
def exp(b: Builder, node: Node, x: Value) -> Value:
    return linear(x, node.layer.scale, node.layer.shift).op("Exp")


@exports("Log")
def log(b: Builder, node: Node, x: Value) -> Value:
    return linear(linear(x, node.layer.scale, node.layer.shift).op("Log"), 1 / node.layer.log_base, 0)


def is_random(node: graph.Node) -> bool:
    return node.type == "Dropout" and (
        node.spec.dropout_param.sample_weights_test or node.layer.phase == TRAIN
    )


@exports("Dropout")
def dropout(b: Builder, node: Node, x: Value) -> Value:
    settings = node.spec.dropout_param
    kept = 1 - settings.dropout_ratio
    if is_random(node):  # runtimes remove ONNX's own Dropout
        return b.where(x.op("RandomUniformLike") < kept, x / kept if settings.scale_train else x, 0.0)
    return x if settings.scale_train else x * kept


@exports("Softmax")
def softmax(b: Builder, node: Node, x: Value) -> Value:
    return x.op("Softmax", axis=node.spec.softmax_param.axis)


@exports("Scale", "Bias")
def scale_or_bias(b: Builder, node: Node, x: Value, *operands: Value | np.ndarray) -> Value:
    rank = len(node.bottom_shapes[0])
    axis = (node.spec.scale_param if node.type == "Scale" else node.spec.bias_param).axis % max(rank, 1)
    own = len(node.bottom_shapes[1] if len(node.bottoms) > 1 else node.params[0].shape)
    trailing = tuple(range(own, rank - axis)) if own else ()
    for op_type, operand in zip(("Mul", "Add") if node.type == "Scale" else ("Add",), operands):
        shaped = (
            operand.unsqueeze(*trailing) if isinstance(operand, Value) else np.expand_dims(operand, trailing)
        )
        x = x.op(op_type, shaped)
    return x


@exports("Eltwise")
def eltwise(b: Builder, node: Node, *bottoms: Value) -> Value:
    settings = node.spec.eltwise_param
    op_type = {EltwiseParameter.SUM: "Add", EltwiseParameter.PROD: "Mul"}.get(settings.operation, "Max")
    if op_type == "Add" and settings.coeff:
        bottoms = tuple(linear(x, coeff, 0) for x, coeff in zip(bottoms, settings.coeff))
    return functools.reduce(functools.partial(b.op, op_type), bottoms)


@exports("Axpy")
def axpy(b: Builder, node: Node, a: Value, x: Value, y: Value) -> Value:
    return a.unsqueeze(*range(len(node.bottom_shapes[0]), len(node.bottom_shapes[1]))) * x + y


@exports("Reduction")
def reduction(b: Builder, node: Node, x: Value) -> Value:
    settings = node.spec.reduction_param
    axes = list(range(len(node.top_shapes[0]), len(node.bottom_shapes[0])))
    if settings.operation == ReductionParameter.SUM:
        y = x.op("ReduceSum", axes, keepdims=0)
    else:
        others = {ReductionParameter.ASUM: "ReduceL1", ReductionParameter.SUMSQ: "ReduceSumSquare"}
        y = x.op(others.get(settings.operation, "ReduceMean"), axes=axes, keepdims=0)
    return linear(y, settings.coeff, 0)


@exports("ArgMax")
def argmax(b: Builder, node: Node, x: Value) -> Value:
    settings, rank = node.spec.argmax_param, len(node.bottom_shapes[0])
    rows, axis = (x, settings.axis % rank) if settings.HasField("axis") else (x.reshape(0, 1, -1), 2)
    # Reversed, because of equal values ONNX takes the first and Caffe the last.
    values, places = b.ops("TopK", 2, rows.slice(axis, -1, -END, -1), [settings.top_k], axis=axis)
    if settings.HasField("axis") and settings.out_max_val:
        return values
    y = (rows.shape(axis, axis + 1) - 1 - places).floats()
    if settings.HasField("axis"):
        return y
    return (b.concat([y, values], 1) if settings.out_max_val else y).unsqueeze(*range(3, rank))


@exports("Split", "Silence")
def split(b: Builder, node: Node, x: Value, *_: Value) -> list[Value]:
    return [x] * len(node.tops)


@exports("Parameter")
def parameter(b: Builder, node: Node, blob: np.ndarray) -> Value:
    return b.op("Identity", blob)


@exports("Concat")
def concat(b: Builder, node: Node, *bottoms: Value) -> Value:
    return b.concat(bottoms, node.layer.along)


@exports("Slice")
def slice_(b: Builder, node: Node, x: Value) -> list[Value]:
    axis, points = node.layer.along, node.layer.points
    if not points:
        return x.split(axis, len(node.tops))
    return [x.slice(axis, start, stop) for start, stop in zip([0, *points], [*points, END])]


def _replace_axes(node: Node, x: Value, start: int, end: int, *sizes: Any) -> Value:
    rest = [x.shape(end)] if end < len(node.bottom_shapes[0]) else []
    return x.reshape(*[0] * start, *sizes, *rest)


@exports("Flatten")
def flatten(b: Builder, node: Node, x: Value) -> Value:
    settings, rank = node.spec.flatten_param, len(node.bottom_shapes[0])
    return _replace_axes(node, x, settings.axis % rank, settings.end_axis % rank + 1, -1)


@exports("Reshape")
def reshape(b: Builder, node: Node, x: Value) -> Value:
    settings, rank = node.spec.reshape_param, len(node.bottom_shapes[0])
    start = settings.axis % (rank + 1)
    end = rank if settings.num_axes == -1 else start + settings.num_axes
    return _replace_axes(node, x, start, end, *settings.shape.dim)


@exports("Permute")
def permute(b: Builder, node: Node, x: Value) -> Value:
    return x.transpose(*node.layer.order(len(node.bottom_shapes[0])))


@exports("ShuffleChannel")
def shuffle_channel(b: Builder, node: Node, x: Value) -> Value:
    group, channels = node.spec.shuffle_channel_param.group, node.bottom_shapes[0][1]
    return x.reshape(0, group, channels // group, -1).transpose(0, 2, 1, 3).reshape(x.shape())


@exports("Tile")
def tile(b: Builder, node: Node, x: Value) -> Value:
    repeats = [1] * len(node.bottom_shapes[0])
    repeats[node.spec.tile_param.axis] = node.spec.tile_param.tiles
    return x.op("Tile", repeats)


@exports("Crop")
def crop(b: Builder, node: Node, x: Value, like: Value) -> Value:
    region = node.layer.region(*node.bottom_shapes)
    axis = node.spec.crop_param.axis % len(region)
    starts = [span.start for span in region[axis:]]
    return x.op("Slice", starts, like.shape(axis) + starts, list(range(axis, len(region))))


@exports("CropCenter")
def crop_center(b: Builder, node: Node, x: Value) -> Value:
    margins = list(node.spec.crop_center_param.crop_size)
    return x.op("Slice", margins, [-margin or END for margin in margins])


@exports("BatchReindex")
def batch_reindex(b: Builder, node: Node, x: Value, index: Value) -> Value:
    return x.take(index.ints())


@exports("Filter")
def filter_(b: Builder, node: Node, *bottoms: Value) -> list[Value]:
    chosen = bottoms[-1].reshape(-1).op("Abs") > 0.0
    return [x.op("Compress", chosen, axis=0) for x in bottoms[:-1]]
