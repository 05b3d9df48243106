"""ONNX's element-wise operators. The defaults given here are ONNX's."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import numpy as np
from onnx import helper

from minicaffe.convert.builder import Learned, unscaled
from minicaffe.convert.draft import Step, Value
from minicaffe.convert.from_onnx.call import Call, Operand, Tensor, operator
from minicaffe.proto.caffe_pb2 import LayerParameter

LARGEST = float(np.finfo(np.float32).max)
_LAYERS = {"Relu": "ReLU", "Tanh": "TanH", "Abs": "AbsVal", "Softplus": "BNLL"}
_LAYERS |= {name: name for name in ("Sigmoid", "Exp", "Log", "HardSwish")}
_POWERS = {"Reciprocal": -1, "Sqrt": 0.5}
_GATED = {"Sigmoid": "Swish", "HardSigmoid": "HardSwish"}  # x times the first of x is the second


# Two operands


def _aligned(call: Call, a: Operand, b: Operand) -> tuple[Any, Any, tuple[int, ...]]:
    """Both, laid out as the larger tensor is, which comes first; and that layout."""
    rank = max(len(a.shape), len(b.shape))
    a, b = sorted((a, b), key=lambda x: (isinstance(x, np.ndarray), -math.prod(x.shape)))
    assert isinstance(a, Tensor)
    order = a.order if len(a.order) == rank else tuple(range(rank))
    return call.arranged(a, order), call.arranged(b, order), order


def _number(x: Any, like: Value) -> float | None:
    """The one value of a constant that does not enlarge `like`."""
    if isinstance(x, np.ndarray) and np.broadcast_shapes(x.shape, like.shape) == like.shape:
        return float(x.flat[0]) if x.size == 1 else None
    return None


def _combine(call: Call, kind: str, a: Operand, b: Operand, learned: bool) -> Tensor:
    x, y, order = _aligned(call, a, b)
    if (number := _number(y, x)) is not None and not learned:
        result = call.linear(x, shift=number) if kind == "Bias" else call.linear(x, scale=number)
    elif isinstance(y, np.ndarray):
        result = call.with_constant(kind, x, y, learned)
    elif kind == "Bias":
        result = call.broadcast(kind, x, y)
    elif x is y:
        result = call.power(x, power=2)
    else:
        result = _gated(call, x, y) or _gated(call, y, x) or call.broadcast(kind, x, y)
    return Tensor(result, order)


def add(call: Call, a: Operand, b: Operand, learned: bool = False) -> Tensor:
    return _combine(call, "Bias", a, b, learned)


def multiply(call: Call, a: Operand, b: Operand, learned: bool = False) -> Tensor:
    return _combine(call, "Scale", a, b, learned)


def _gated(call: Call, x: Value, gate: Value) -> Value | None:
    """x times a function of x, where that is one layer: exporters spell SiLU, hard-swish and GELU out."""
    if (step := gate.made_by(*_GATED)) and step.bottoms[0] is x:
        return call.layer(_GATED[step.spec.type], x)
    (x, factor, shift), (gate, gain, offset) = unscaled(x), unscaled(gate)
    if (step := gate.made_by("Erf")) and gain == offset and not shift:
        source, scale, shift = unscaled(step.bottoms[0])
        if source is x and not shift and math.isclose(scale, math.sqrt(0.5), rel_tol=1e-6):
            return call.linear(call.layer("GELU", x), 2 * gain * factor)
    return None


def subtract(call: Call, a: Operand, b: Operand) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape:
        x, y = a.value, call.arranged(b, a.order)
        return a.like(call.eltwise("SUM", x, y, coeff=[1, -1]))
    return add(call, a, np.asarray(-b) if isinstance(b, np.ndarray) else b.like(call.linear(b.value, -1)))


def power(call: Call, x: Tensor, exponent: float) -> Tensor:
    if exponent == 1:
        return x
    value, scale, shift = unscaled(x.value)
    settings = ({} if scale == 1 else {"scale": scale}) | ({"shift": shift} if shift else {})
    return x.like(call.power(value, power=exponent, **settings))


def _is_parameter(call: Call) -> bool:
    """Whether a constant operand was trained. Only its name tells it from a grid or a mean."""
    stored = (name for name, x in zip(call.node.input, call.operands) if isinstance(x, np.ndarray))
    return any(re.search(r"(weight|bias|gamma|beta|layer_scale)$", name) for name in stored)


def _operands(call: Call) -> tuple[Operand, Operand]:
    a, b = call.operand(0), call.operand(1)
    if call.get("broadcast", 0) and (axis := call.get("axis", None)) is not None:  # up to opset 6
        b = call.constant(1).reshape(b.shape + (1,) * (len(a.shape) - axis - len(b.shape)))
    return a, b


@operator("Add")
def plus(call: Call) -> Tensor:
    a, b = _operands(call)
    for name, x, bias in zip(call.node.input, (a, b), (b, a)):
        sole = (
            call.scope.makers.get(name) in ("MatMul", "Conv", "ConvTranspose")
            and call.scope.readers[name] == 1
        )
        if sole and isinstance(x, Tensor) and isinstance(bias, np.ndarray) and _give_bias(call, x, bias):
            return x
    return add(call, a, b, _is_parameter(call))


def _give_bias(call: Call, x: Tensor, bias: np.ndarray) -> bool:
    """Make `bias` that of the layer that made `x`, if it has none and this one fits."""
    step = x.value.made_by("Convolution", "Deconvolution", "InnerProduct")
    if not step or len(step.arrays) != 1 or bias.ndim > len(x.order):
        return False
    dense = step.spec.type == "InnerProduct"
    bias, axis = call.arranged(bias, x.order), -1 if dense else 1
    if not bias.size == bias.shape[axis] == x.value.shape[axis]:
        return False
    (step.spec.inner_product_param if dense else step.spec.convolution_param).ClearField("bias_term")
    step.arrays.append(bias.astype(np.float32).ravel())
    return True


@operator("Sub")
def minus(call: Call) -> Tensor:
    return subtract(call, *_operands(call))


@operator("Mul")
def times(call: Call) -> Tensor:
    return multiply(call, *_operands(call), _is_parameter(call))


@operator("Div")
def divide(call: Call) -> Tensor:
    a, b = _operands(call)
    if isinstance(b, np.ndarray) and b.dtype.kind in "iu":
        raise call.unsupported("integers")
    return multiply(
        call, a, np.asarray(1 / b.astype(float)) if isinstance(b, np.ndarray) else power(call, b, -1)
    )


@operator("Pow")
def raised(call: Call) -> Tensor:
    if (exponent := call.constant(1)).size != 1:
        raise call.unsupported("several exponents")
    return power(call, call.tensor(), exponent.item())


@operator("Sum", "Mean")
def total(call: Call) -> Operand:
    terms = sorted(map(call.operand, range(len(call.operands))), key=lambda x: isinstance(x, np.ndarray))
    y = functools.reduce(functools.partial(add, call), terms)
    return y if call.operator == "Sum" else multiply(call, y, np.array(1 / len(terms)))


@operator("Max", "Min")
def extreme(call: Call) -> Operand:
    sign = 1 if call.operator == "Max" else -1

    def choose(a: Operand, b: Operand) -> Tensor:
        x, y, order = _aligned(call, a, b)
        if (number := _number(y, x)) is not None:
            return Tensor(_clip(call, x, *((number, LARGEST) if sign > 0 else (-LARGEST, number))), order)
        if isinstance(y, np.ndarray):
            y = call.with_constant("Bias", call.power(x, scale=0), y)
        both = (call.expand(call.linear(v, sign), np.broadcast_shapes(x.shape, y.shape)) for v in (x, y))
        return Tensor(call.linear(call.eltwise("MAX", *both), sign), order)

    terms = sorted(map(call.operand, range(len(call.operands))), key=lambda x: isinstance(x, np.ndarray))
    return functools.reduce(choose, terms)


# One operand


@operator("Identity", "Cast", "CastLike")
def identity(call: Call) -> Operand:
    if call.operator == "Cast":
        kind = helper.tensor_dtype_to_np_dtype(call.get("to")).name
    else:
        like = call.operands[-1]
        kind = like.dtype.name if isinstance(like, np.ndarray) else "float32"
    if "float" not in kind and not call.tensor().value.made_by("Input", "ArgMax", "Threshold"):
        raise call.unsupported(f"a result of type {kind}")
    return call.operand()


@operator("Dropout")
def dropout(call: Call) -> Tensor:
    x, ratio = call.tensor(), call.setting(1, "ratio", 0.5)
    return x.like(call.layer("Dropout", x.value, dropout_param={"dropout_ratio": ratio})) if ratio else x


@operator(*_POWERS)
def root(call: Call) -> Tensor:
    return power(call, call.tensor(), _POWERS[call.operator])


@operator("Greater")
def greater(call: Call) -> Tensor:
    x, bound = call.tensor(), call.constant(1)
    if bound.size != 1:
        raise call.unsupported("several thresholds")
    return x.like(call.layer("Threshold", x.value, threshold_param={"threshold": bound.item()}))


@operator(*_LAYERS, "Neg", "LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "Clip")
@operator("Softsign", "Mish", "Swish", "Gelu", "Erf")
def activation(call: Call) -> Tensor:
    x = call.tensor()
    return x.like(_activation(call, x.value))


def _activation(call: Call, x: Value) -> Value:
    match call.operator:
        case "Neg":
            return call.linear(x, -1)
        case "LeakyRelu":
            return call.layer("ReLU", x, relu_param={"negative_slope": call.get("alpha", 0.01)})
        case "Elu":
            return call.layer("ELU", x, elu_param={"alpha": call.get("alpha", 1.0)})
        case "Selu":
            y = call.layer("ELU", x, elu_param={"alpha": call.get("alpha", 1.6732632)})
            return call.linear(y, call.get("gamma", 1.050701))
        case "Celu":
            alpha = call.get("alpha", 1.0)
            return call.linear(call.layer("ELU", call.linear(x, 1 / alpha)), alpha)
        case "HardSigmoid":
            slope, middle = call.get("alpha", 0.2), call.get("beta", 0.5)
            if middle == 0.5 and math.isclose(slope, 1 / 6, rel_tol=1e-6):
                return call.layer("HardSigmoid", x)
            return _clip(call, call.linear(x, slope, middle), 0, 1)
        case "Clip":
            low, high = call.setting(1, "min", -LARGEST), call.setting(2, "max", LARGEST)
            return _clip(call, x, np.ravel(low)[0], np.ravel(high)[0])
        case "Softsign":
            return call.eltwise("PROD", x, call.power(call.layer("AbsVal", x), shift=1, power=-1))
        case "Mish":
            return call.eltwise("PROD", x, call.layer("TanH", call.layer("BNLL", x)))
        case "Swish":
            return call.layer("Swish", x, swish_param={"beta": call.get("alpha", 1.0)})
        case "Gelu" if call.get("approximate", "none") == "tanh":
            inner = call.eltwise("PROD", x, call.linear(call.power(x, power=2), 0.044715, 1))
            return call.eltwise("PROD", x, call.layer("Sigmoid", call.linear(inner, math.sqrt(8 / math.pi))))
        case "Gelu":
            return call.layer("GELU", x)
        case "Erf":  # no layer: unless `_gated` finds that it is part of a GELU, it is refused in the end
            call.steps.append(Step(LayerParameter(type="Erf"), [x], [Value(x.shape, x.batched)]))
            return call.steps[-1].tops[0]
    return call.layer(_LAYERS[call.operator], x)


def _clip(call: Call, x: Value, low: float, high: float) -> Value:
    if low == 0 and high >= LARGEST:
        return call.layer("ReLU", x)
    if (low, high) == (0, 6):
        return call.layer("ReLU6", x)
    return call.layer("Clip", x, clip_param={"min": low, "max": high})


@operator("PRelu")
def prelu(call: Call) -> Tensor:
    x, slopes = call.tensor(), call.constant(1)
    if call.opset < 7:
        slopes = slopes.reshape(-1, *[1] * (len(x.shape) - 2))
    laid_out = call.arranged(slopes, x.order)
    if len(x.shape) > 1 and slopes.size == laid_out.shape[1]:
        shared = {"channel_shared": True} if slopes.size == 1 else None
        return x.like(call.layer("PReLU", x.value, blobs=[Learned(slopes)], prelu_param=shared))
    positive = x.like(call.layer("ReLU", x.value))
    return add(call, positive, multiply(call, subtract(call, x, positive), slopes, learned=True))
