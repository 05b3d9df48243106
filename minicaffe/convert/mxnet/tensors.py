"""MXNet's arithmetic and shape operators as Caffe layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from minicaffe.convert.draft import Value
from minicaffe.convert.mxnet.call import Call, operator
from minicaffe.convert.mxnet.layers import global_pool

_POWERS: dict[str, dict[str, float]] = {
    "negative": {"scale": -1},
    "reciprocal": {"power": -1},
    "rsqrt": {"power": -0.5},
    "sqrt": {"power": 0.5},
    "square": {"power": 2},
}


@operator(
    "_copy", "identity", "Cast", "amp_cast", "MakeLoss", "LinearRegressionOutput", "MAERegressionOutput"
)
def identity(call: Call) -> Value:
    if "float" not in call.text("dtype", "float32"):
        raise call.unsupported(f"dtype {call.text('dtype')}")
    return call.input()


@operator("BlockGrad", "stop_gradient")
def block_gradient(call: Call) -> Value:
    return call.layer("Power", call.input(), propagate_down=[False])


@operator("abs", "exp", "log", *_POWERS)
def unary(call: Call) -> Value:
    if call.op in _POWERS:
        return call.power(call.input(), **_POWERS[call.op])
    return call.layer("AbsVal" if call.op == "abs" else call.op.capitalize(), call.input())


@operator(*(f"_{name}_scalar" for name in ("plus", "minus", "rminus", "mul", "div", "rdiv", "power")))
def with_scalar(call: Call) -> Value:
    x, scalar, kind = call.input(), call.real("scalar"), call.op.removesuffix("scalar")
    if kind == "div":
        kind, scalar = "mul", 1 / scalar
    if kind == "rdiv":
        kind, x = "mul", call.power(x, power=-1)
    settings: dict[str, dict[str, float]] = {
        "plus": {"shift": scalar},
        "minus": {"shift": -scalar},
        "rminus": {"scale": -1, "shift": scalar},
        "mul": {"scale": scalar},
        "power": {"power": scalar},
    }
    return call.power(x, **settings[kind])


@operator("clip", "hard_sigmoid", "_maximum_scalar", "_minimum_scalar")
def clip(call: Call) -> Value:
    x = call.input()
    if call.op == "clip":
        low, high = call.real("a_min"), call.real("a_max")
    elif call.op == "hardsigmoid":
        x, low, high = call.power(x, scale=call.real("alpha", 0.2), shift=call.real("beta", 0.5)), 0, 1
    elif call.op == "maximumscalar":
        low, high = call.real("scalar"), math.inf
    else:
        low, high = -math.inf, call.real("scalar")
    return call.layer("Clip", x, clip_param={"min": low, "max": high})


@operator("elemwise_add", "_plus", "_add", "broadcast_add", "broadcast_plus")
def add(call: Call) -> Value:
    return call.broadcast("Bias", call.input(0), call.input(1))


@operator("elemwise_sub", "_minus", "_sub", "broadcast_sub", "broadcast_minus")
def subtract(call: Call) -> Value:
    return call.broadcast("Bias", call.input(0), call.power(call.input(1), scale=-1))


@operator("elemwise_mul", "_mul", "broadcast_mul")
def multiply(call: Call) -> Value:
    return call.broadcast("Scale", call.input(0), call.input(1))


@operator("elemwise_div", "_div", "broadcast_div")
def divide(call: Call) -> Value:
    return call.broadcast("Scale", call.input(0), call.power(call.input(1), power=-1))


@operator("add_n", "ElementWiseSum", "_maximum", "broadcast_maximum")
def combine(call: Call) -> Value:
    first, *rest = call.inputs()
    settings = {"operation": "MAX" if call.op.endswith("maximum") else "SUM"}
    return call.layer("Eltwise", first, *rest, eltwise_param=settings) if rest else first


@operator("mean")
def mean(call: Call) -> Value:
    x = call.input()
    axes = {call.axis(axis, x) for axis in call.sizes("axis", [])}
    if len(x.shape) != 4 or axes != ({0, 1} if call.flag("exclude") else {2, 3}):
        raise call.unsupported("axes other than height and width")
    y = global_pool(call, x)
    return y if call.flag("keepdims") else call.layer("Flatten", y)


@operator("Flatten")
def flatten(call: Call) -> Value:
    return call.layer("Flatten", call.input())


@operator("Concat")
def concat(call: Call) -> Value:
    axis = call.axis(call.whole("dim", 1), call.input())
    return call.layer("Concat", *call.inputs(), concat_param=None if axis == 1 else {"axis": axis})


@operator("SliceChannel", "split")
def split(call: Call) -> list[Value]:
    x, count = call.input(), call.whole("num_outputs")
    axis = call.axis(call.whole("axis", 1), x)
    if count < 1 or x.shape[axis] % count:
        raise ValueError(f"an axis of {x.shape[axis]} does not divide into {count} parts")
    parts = call.layers("Slice", [x], count, (), {"slice_param": {"axis": axis}})
    if call.flag("squeeze_axis"):
        return [call.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return parts


@operator("slice_axis")
def slice_axis(call: Call) -> Value:
    x = call.input()
    axis = call.axis(call.whole("axis"), x)
    start, stop, _ = slice(call.whole("begin", 0), call.whole("end", x.shape[axis])).indices(x.shape[axis])
    return call.cut(x, axis, start, stop)


@operator("Crop")
def crop(call: Call) -> Value:
    if call.node.op != "Crop":
        raise call.unsupported("begin and end")  # in lower case, it is an old name of `slice`
    x, *like = call.inputs()
    size = like[0].shape[2:] if like else call.sizes("h_w", [0, 0])
    offsets = call.sizes("offset", [0, 0])
    if call.flag("center_crop"):
        offsets = [(whole - part) // 2 for whole, part in zip(x.shape[2:], size, strict=True)]
    if like:
        return call.layer("Crop", x, like[0], crop_param={"offset": offsets})
    for axis, (offset, length) in enumerate(zip(offsets, size), 2):
        x = call.cut(x, call.axis(axis, x), offset, offset + length)
    return x


@operator("Pad")
def pad(call: Call) -> Value:
    x, mode = call.input(), call.text("mode")
    if mode not in ("constant", "edge", "reflect"):
        raise call.unsupported(f"mode {mode}")
    widths = call.sizes("pad_width", [0, 0] * len(x.shape))
    return call.pad(x, list(zip(widths[::2], widths[1::2])), mode, call.real("constant_value", 0))


@operator("transpose", "SwapAxis", "swapaxes")
def transpose(call: Call) -> Value:
    x = call.input()
    order = list(range(len(x.shape)))
    if call.op == "transpose":
        order = [call.axis(axis, x) for axis in call.sizes("axes", order[::-1])]
    else:
        one, other = (call.axis(call.whole(name, 0), x) for name in ("dim1", "dim2"))
        order[one], order[other] = other, one
    return call.layer("Permute", x, permute_param={"order": order})


@operator("expand_dims")
def expand_dims(call: Call) -> Value:
    settings = {"shape": {"dim": [1]}, "axis": call.whole("axis"), "num_axes": 0}
    return call.layer("Reshape", call.input(), reshape_param=settings)


@operator("squeeze")
def squeeze(call: Call) -> Value:
    x = call.input()
    axes = [call.axis(axis, x) for axis in call.sizes("axis", [])]
    kept = [size for axis, size in enumerate(x.shape) if (axis not in axes if axes else size != 1)]
    return call.reshape(x, kept or [1])


@operator("Reshape")
def reshape(call: Call) -> Value:
    x = call.input()
    if call.has("shape"):
        codes = call.sizes("shape")
    else:  # the old form, in which 0 is inferred
        codes = [size or -1 for size in call.sizes("target_shape")]
        codes[:1] = [0] if call.flag("keep_highest") else codes[:1]
    if min(codes, default=0) >= -1 and not call.flag("reverse"):  # Caffe's own codes
        return call.layer("Reshape", x, reshape_param={"shape": {"dim": codes}})
    order = -1 if call.flag("reverse") else 1
    shape = _reshaped(x.shape[::order], codes[::order])[::order]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    if x.batched and shape[:1] != list(x.shape[:1]):  # the batch is merged with another axis, or split
        return call.layer("Reshape", x, reshape_param={"shape": {"dim": [-1, *shape[1:]]}})
    return call.reshape(x, shape)


def _reshaped(shape: Sequence[int], codes: Sequence[int]) -> list[int]:
    """0 copies an axis, -2 copies the rest, -3 merges two, and -4 splits one into the next two entries."""
    sizes, pending = list(shape), list(codes)
    result = []
    while pending:
        code = pending.pop(0)
        count = {-2: len(sizes), -3: 2}.get(code, 1)
        taken, sizes = sizes[:count], sizes[count:]
        if code in (0, -3, -4) and len(taken) < count:
            raise ValueError("shape has more entries than the input has axes")
        if code == -4:
            (first, second), pending = pending[:2], pending[2:]
            result += [
                taken[0] // second if first == -1 else first,
                taken[0] // first if second == -1 else second,
            ]
        else:
            result += taken if code in (0, -2) else [math.prod(taken)] if code == -3 else [code]
    return result
