"""ONNX's reductions and normalisations. The defaults given here are ONNX's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minicaffe.convert.draft import Value
from minicaffe.convert.from_onnx.arithmetic import add, multiply, power, subtract
from minicaffe.convert.from_onnx.call import Call, Tensor, operator

_MOMENTUM = 0.9


# Reductions


def mean(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.like(call.reduce(x.value, [x.order[axis] for axis in axes]))


def summed(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.like(call.linear(mean(call, x, axes).value, math.prod(x.shape[axis] for axis in axes)))


@operator("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceSumSquare")
def reduce(call: Call) -> Tensor | Value:
    x, kind = call.tensor(), call.operator.removeprefix("Reduce")
    axes = [call.axis(axis, x) for axis in call.setting(1, "axes", [])]
    if not axes and not call.get("noop_with_empty_axes", 0):
        axes = list(range(len(x.shape)))
    if kind in ("Max", "Min"):
        sign = 1 if kind == "Max" else -1
        y = x.like(
            call.linear(call.reduce(call.linear(x.value, sign), [x.order[a] for a in axes], "MAX"), sign)
        )
    elif kind == "Mean":
        y = mean(call, x, axes)
    else:
        if kind != "Sum":
            x = x.like(call.layer("AbsVal", x.value)) if kind == "L1" else power(call, x, 2)
        y = power(call, summed(call, x, axes), 0.5 if kind == "L2" else 1)
    return _kept(call, y, axes)


def _kept(call: Call, y: Tensor, axes: Sequence[int]) -> Tensor | Value:
    if call.get("keepdims", 1):
        return y
    return call.reshape(call.plain(y), [size for axis, size in enumerate(y.shape) if axis not in axes])


@operator("ArgMax")
def argmax(call: Call) -> Tensor | Value:
    x = call.tensor()
    axis = call.axis(call.get("axis", 0), x)
    along, last, value = x.order[axis], x.shape[axis] - 1, x.value
    # Of equal values, Caffe takes the last.
    if first := not call.get("select_last_index", 0):
        value = call.take(value, along, range(last, -1, -1))
    y = call.layer("ArgMax", value, argmax_param={"axis": along})
    return _kept(call, x.like(call.linear(y, -1, last) if first else y), [axis])


# Normalisations


@operator("Softmax", "LogSoftmax")
def softmax(call: Call) -> Tensor | Value:
    x = call.tensor()
    shape, axis = x.shape, call.axis(call.get("axis", -1 if call.opset >= 13 else 1), x)
    if flattened := call.opset < 13 and math.prod(shape[axis + 1 :]) > 1:
        x = Tensor.of(call.reshape(call.plain(x), (*shape[:axis], math.prod(shape[axis:]))))
    if call.operator == "Softmax":
        settings = None if x.order[axis] == 1 else {"axis": x.order[axis]}
        y = x.like(call.layer("Softmax", x.value, softmax_param=settings))
    else:  # the logarithm of a Softmax would be -inf for every unlikely class
        y = subtract(call, x, x.like(call.reduce(x.value, [x.order[axis]], "MAX")))
        sums = summed(call, y.like(call.layer("Exp", y.value)), [axis])
        y = subtract(call, y, sums.like(call.layer("Log", sums.value)))
    return call.reshape(y.value, shape) if flattened else y


@operator("BatchNormalization")
def batch_norm(call: Call) -> Value:
    momentum = call.get("momentum", _MOMENTUM)
    momentum = momentum if 0.5 <= momentum < 1 else _MOMENTUM  # inference graphs hold all sorts
    # Caffe keeps decaying sums and their total weight. At this weight they go on at the same rate.
    weight = round(1 / (1 - momentum), 3)
    settings = {"eps": call.get("epsilon", 1e-5), "moving_average_fraction": momentum}
    statistics = [call.constant(3).astype(float) * weight, call.constant(4).astype(float) * weight, weight]
    y = call.layer("BatchNorm", call.input(), blobs=statistics, batch_norm_param=settings)
    return call.layer("Scale", y, blobs=[call.weight(1), call.weight(2)], scale_param={"bias_term": True})


def _standardised(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Spelled out, since Caffe's MVN has its epsilon outside the root."""
    centred = subtract(call, x, mean(call, x, axes))
    variance = add(call, mean(call, power(call, centred, 2), axes), np.array(call.get("epsilon", 1e-5)))
    return multiply(call, centred, power(call, variance, -0.5))


def _affine(call: Call, x: Tensor, trailing_axes: int = 0) -> Tensor:
    for index, (apply, neutral) in enumerate(((multiply, 1), (add, 0)), 1):
        if call.has(index):
            values = call.constant(index)
            stored = call.node.input[index] not in call.scope.makers
            if stored or (values != neutral).any():
                x = apply(call, x, values.reshape(values.shape + (1,) * trailing_axes), True)
    return x


@operator("LayerNormalization")
def layer_norm(call: Call) -> Tensor:
    x = call.tensor()
    return _affine(call, _standardised(call, x, range(call.axis(call.get("axis", -1), x), len(x.shape))))


@operator("InstanceNormalization")
def instance_norm(call: Call) -> Tensor:
    x = call.tensor()
    return _affine(call, _standardised(call, x, range(2, len(x.shape))), len(x.shape) - 2)


@operator("GroupNormalization")
def group_norm(call: Call) -> Tensor:
    x, groups = call.input(), call.get("num_groups")
    grouped = call.reshape(x, (x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])))
    y = _standardised(call, Tensor.of(grouped), (2, 3))
    if call.opset < 21:  # its scale was for each group
        return Tensor.of(call.reshape(_affine(call, y, 2).value, x.shape))
    return _affine(call, Tensor.of(call.reshape(y.value, x.shape)), len(x.shape) - 2)


@operator("LpNormalization")
def lp_norm(call: Call) -> Tensor:
    x, p = call.tensor(), call.get("p", 2)
    sizes = power(call, x, 2) if p == 2 else x.like(call.layer("AbsVal", x.value))
    sums = add(call, summed(call, sizes, [call.axis(call.get("axis", -1), x)]), np.array(1e-30))
    return multiply(call, x, power(call, sums, -1 / p))


@operator("LRN")
def lrn(call: Call) -> Value:
    settings = {"alpha": call.get("alpha", 1e-4), "beta": call.get("beta", 0.75), "k": call.get("bias", 1.0)}
    return call.layer("LRN", call.input(), lrn_param={"local_size": call.get("size"), **settings})
