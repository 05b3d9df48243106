"""Each layer type as a PyTorch expression. A rule takes the source, the step, and its bottoms' variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from minicaffe.convert.draft import Step
from minicaffe.convert.stock import POOLING_FIELDS, layer_of, normalisation
from minicaffe.convert.to_torch.source import Source, call, number, sizes
from minicaffe.proto.caffe_pb2 import EltwiseParameter, LRNParameter, PoolingParameter, ReductionParameter

# Gives the expression for the top, or for a tuple of the tops; or None for settings that it cannot say.
Rule = Callable[..., str | None]
RULES: dict[str, Rule] = {}
# The fields from outside Caffe 1.0 that the rules take account of.
UNDERSTOOD = (
    *POOLING_FIELDS, "scale_train", "sample_weights_test", "update_global_stats",
    "clip_param", "swish_param", "permute_param", "norm_param", "interp_param", "upsample_param", "bn_param",
    "shuffle_channel_param", "relu6_param", "crop_center_param", "scale_bias", "scale_filler", "bias_filler",
)  # fmt: skip
_FUNCTIONS = {"Sigmoid": "torch.sigmoid", "TanH": "torch.tanh", "AbsVal": "torch.abs", "BNLL": "F.softplus"}
_FUNCTIONS |= {"HardSigmoid": "F.hardsigmoid", "HardSwish": "F.hardswish", "GELU": "F.gelu", "Mish": "F.mish"}


def rule(*types: str) -> Callable[[Rule], Rule]:
    def add(write: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, write))
        return write

    return add


def _rank(step: Step) -> int:
    return len(step.bottoms[0].shape)


def _linear(x: str, scale: float, shift: float) -> str:
    text = x if scale == 1 else f"{x} * {number(scale)}"
    return f"{text} {'-' if shift < 0 else '+'} {number(abs(shift))}" if shift else text


def _slices(spans: dict[int, tuple[object, object]]) -> str:
    """An index, from the start and stop along some axes."""
    pairs = (spans.get(axis, (None, None)) for axis in range(max(spans, default=0) + 1))
    return "[" + ", ".join(f"{start or ''}:{stop or ''}" for start, stop in pairs) + "]"


def _named(step: Step) -> dict[str, np.ndarray]:
    return dict(zip(("weight", "bias"), step.arrays))


# Weights


@rule("Convolution", "Deconvolution", "DepthwiseConvolution", "ConvolutionDepthwise")
def convolution(source: Source, step: Step, *bottoms: str) -> str | None:
    settings, weights, axes = step.spec.convolution_param, step.arrays[0], _rank(step) - 2
    if settings.axis % _rank(step) != 1 or axes not in (1, 2, 3):
        return None
    stride, pad = (
        (getattr(settings, f"{name}_h"), getattr(settings, f"{name}_w"))
        if settings.HasField(f"{name}_h") or settings.HasField(f"{name}_w")
        else list(getattr(settings, name)) or default
        for name, default in (("stride", 1), ("pad", 0))
    )
    inputs, outputs, transposed = (
        step.bottoms[0].shape[1],
        step.tops[0].shape[1],
        step.spec.type == "Deconvolution",
    )
    constructor = call(
        f"nn.Conv{'Transpose' * transposed}{axes}d",
        inputs,
        outputs,
        sizes(weights.shape[2:]),
        stride=(sizes(stride), 1),
        padding=(sizes(pad), 0),
        dilation=(sizes(list(settings.dilation) or 1), 1),
        groups=((outputs if transposed else inputs) // weights.shape[1], 1),
        bias=(len(step.arrays) > 1, True),
    )
    module = source.module(step, constructor, **_named(step))
    return ", ".join(f"{module}({x})" for x in bottoms)


@rule("InnerProduct")
def inner_product(source: Source, step: Step, x: str, *others: str) -> str | None:
    if others:
        return None
    settings, arrays = step.spec.inner_product_param, _named(step)
    if settings.transpose:
        arrays["weight"] = arrays["weight"].T
    constructor = call("nn.Linear", *arrays["weight"].shape[::-1], bias=(settings.bias_term, True))
    axis = settings.axis % _rank(step)
    return (
        f"{source.module(step, constructor, **arrays)}({x}{f'.flatten({axis})' * (axis < _rank(step) - 1)})"
    )


@rule("Embed")
def embed(source: Source, step: Step, x: str) -> str:
    module = source.module(step, call("nn.Embedding", *step.arrays[0].shape), weight=step.arrays[0])
    bias = f" + {source.parameter(step, 1, step.arrays[1], '_bias')}" if step.arrays[1:] else ""
    return f"{module}({x}.long()){bias}"


@rule("Parameter")
def parameter(source: Source, step: Step) -> str:
    return source.parameter(step, 0, step.arrays[0])


@rule("PReLU")
def prelu(source: Source, step: Step, x: str) -> str:
    return f"{source.module(step, f'nn.PReLU({step.arrays[0].size})', weight=step.arrays[0].ravel())}({x})"


@rule("BatchNorm")
def batch_norm(source: Source, step: Step, x: str) -> str | None:
    if len(step.arrays) != 3 or not 2 <= _rank(step) <= 5:
        return bn(source, step, x)
    (means, variances, total), settings = step.arrays, step.spec.batch_norm_param
    momentum = round(1 - settings.moving_average_fraction, 6)
    stored = layer_of(step).frozen
    constructor = call(
        f"nn.BatchNorm{max(_rank(step) - 2, 1)}d",
        means.size,
        eps=(number(settings.eps), "1e-05"),
        momentum=(momentum, 0.1),
        track_running_stats=(stored, True),
        affine=(False, True),
    )
    module = source.module(step, constructor)
    if stored:
        factor, name = 1 / total.item() if total.item() else 0, module.removeprefix("self.")
        source.weights[f"{name}.running_mean"] = means.ravel() * factor
        source.weights[f"{name}.running_var"] = variances.ravel() * factor
        source.weights[f"{name}.num_batches_tracked"] = np.zeros((), np.int64)
    source.norms[step.tops[0]] = module
    return f"{module}({x})"


@rule("BN")
def bn(source: Source, step: Step, x: str) -> str | None:
    if (terms := normalisation(step)) is None:
        return None
    shape = (-1, *[1] * (_rank(step) - 2))
    gain, shift = (
        source.parameter(step, place, terms[place].astype(np.float32).reshape(shape), suffix)
        for place, suffix in enumerate(("_weight", "_bias"))
    )
    return f"{x} * {gain} + {shift}"


@rule("Scale", "Bias")
def scale(source: Source, step: Step, x: str, *other: str) -> str:
    spec, bottom = step.spec, step.bottoms[0]
    axis = (spec.scale_param if spec.type == "Scale" else spec.bias_param).axis % max(_rank(step), 1)
    shape = step.bottoms[1].shape if other else step.arrays[0].shape
    module = source.norms.get(bottom)
    if module and source.readers[bottom] == 1 and len(step.arrays) == 2 and (axis, len(shape)) == (1, 1):
        line = next(place for place, text in enumerate(source.setup) if text.startswith(f"{module} ="))
        source.setup[line] = source.setup[line].replace(", affine=False", "")  # PyTorch has both in one
        for place, (part, array) in enumerate(_named(step).items()):
            source.store(step, place, f"{module.removeprefix('self.')}.{part}", array)
        return x
    trailing = _rank(step) - axis - len(shape) if shape else 0
    operands = [f"{other[0]}[...{', None' * trailing}]" if trailing else other[0]] if other else []
    suffixes = ("_weight", "_bias") if spec.type == "Scale" and not other else ("_bias",)
    for place, (array, suffix) in enumerate(zip(step.arrays, suffixes)):
        operands.append(source.parameter(step, place, array.reshape(shape + (1,) * trailing), suffix))
    return x + "".join(
        f" {sign} {operand}" for sign, operand in zip("*+" if spec.type == "Scale" else "+", operands)
    )


@rule("Normalize")
def normalize(source: Source, step: Step, x: str) -> str | None:
    if len(step.arrays) != 1:
        return None
    settings = step.spec.norm_param
    axes = sizes(range(1, _rank(step) if settings.across_spatial else 2))
    gain = source.parameter(step, 0, step.arrays[0].reshape(-1, *[1] * (_rank(step) - 2)))
    return f"{x} * ({x}.square().sum({axes}, keepdim=True) + {number(settings.eps)}).rsqrt() * {gain}"


# Windows


@rule("Pooling")
def pooling(source: Source, step: Step, x: str) -> str | None:
    settings, layer = step.spec.pooling_param, layer_of(step)
    if settings.pool == PoolingParameter.STOCHASTIC or _rank(step) != 4:
        return None
    is_max, has_mask = settings.pool == PoolingParameter.MAX, len(step.tops) > 1
    if settings.global_pooling:
        return None if has_mask else f"{x}.{'amax' if is_max else 'mean'}((2, 3), keepdim=True)"
    kernel, stride, pad, _ = own = layer.window(step.bottoms[0].shape)
    if any(2 * p > k for p, k in zip(pad, kernel)):  # more than PyTorch's pooling takes
        if has_mask:
            return None
        x, pad = (
            call("F.pad", x, (pad[1], pad[1], pad[0], pad[0]), value=(number(-math.inf) if is_max else 0, 0)),
            0,
        )
    rounds_up = layer.round_up and max(stride) > 1
    window = sizes(kernel), sizes(stride)
    options = {
        "padding": (sizes(pad), 0),
        "ceil_mode": (rounds_up, False),
        "return_indices": (has_mask, False),
    }
    text = call("F.max_pool2d" if is_max else "F.avg_pool2d", x, *window, **options)
    return (
        text
        if pad == own.pad
        else text + _slices({2: (0, step.tops[0].shape[2]), 3: (0, step.tops[0].shape[3])})
    )


@rule("Upsample")
def upsample(source: Source, step: Step, x: str, *mask: str) -> str:
    layer = layer_of(step)
    if not mask:
        return f"F.interpolate({x}, scale_factor={sizes(layer.scale)})"
    grown = (
        f"{x}.shape[{axis}] * {s}{' - 1' * cut}" for axis, s, cut in zip((2, 3), layer.scale, layer.short)
    )
    size = layer.size or f"({', '.join(grown)})"
    return f"F.max_unpool2d({x}, {mask[0]}.long(), {sizes(layer.scale)}, output_size={size})"


@rule("Interp")
def interp(source: Source, step: Step, x: str, *like: str) -> str:
    layer, settings = layer_of(step), step.spec.interp_param
    if settings.pad_beg or settings.pad_end:
        x += _slices(dict.fromkeys((2, 3), (-settings.pad_beg, settings.pad_end)))
    zoomed = f"[(n - 1) // {layer.shrink} * {layer.zoom} + 1 for n in {x}.shape[2:]]"
    size = f"{like[0]}.shape[2:]" if like else layer.size or zoomed
    return f'F.interpolate({x}, {size}, mode="bilinear", align_corners=True)'


@rule("LRN")
def lrn(source: Source, step: Step, x: str) -> str:
    settings = step.spec.lrn_param
    size, alpha, beta = settings.local_size, number(settings.alpha), number(settings.beta)
    if settings.norm_region == LRNParameter.ACROSS_CHANNELS:
        return f"F.local_response_norm({x}, {size}, {alpha}, {beta}, {number(settings.k)})"
    return f"{x} / (F.avg_pool2d({x}.square(), {size}, 1, {size // 2}) * {alpha} + 1) ** {beta}"


@rule("MVN")
def mvn(source: Source, step: Step, x: str) -> str | None:
    settings = step.spec.mvn_param
    if _rank(step) != 4:
        return None
    axes = (1, 2, 3) if settings.across_channels else (2, 3)
    centred = f"{x} - {x}.mean({axes}, keepdim=True)"
    deviation = f"{x}.std({axes}, correction=0, keepdim=True) + {number(settings.eps)}"
    return f"({centred}) / ({deviation})" if settings.normalize_variance else centred


# Element by element


@rule(*_FUNCTIONS)
def function(source: Source, step: Step, x: str) -> str:
    return f"{_FUNCTIONS[step.spec.type]}({x})"


@rule("ReLU", "ReLU6", "ELU", "Swish", "Clip", "Threshold", "Power", "Exp", "Log", "Softmax")
def activation(source: Source, step: Step, x: str) -> str:
    spec, layer = step.spec, layer_of(step)
    match spec.type:
        case "ReLU":
            slope = spec.relu_param.negative_slope
            return f"F.leaky_relu({x}, {number(slope)})" if slope else f"F.relu({x})"
        case "ReLU6":
            return (
                f"F.leaky_relu({x}, {number(layer.slope)}).clamp(max=6)" if layer.slope else f"F.relu6({x})"
            )
        case "ELU":
            return call("F.elu", x, alpha=(number(spec.elu_param.alpha), 1))
        case "Swish":
            return f"F.silu({x})" if layer.beta == 1 else f"{x} * torch.sigmoid({x} * {number(layer.beta)})"
        case "Clip":
            return f"{x}.clamp({number(layer.low)}, {number(layer.high)})"
        case "Threshold":
            return f"({x} > {number(spec.threshold_param.threshold)}).to({x}.dtype)"
        case "Power":
            base = _linear(x, layer.scale, layer.shift)
            return (
                base if layer.power == 1 else f"{base if base == x else f'({base})'} ** {number(layer.power)}"
            )
        case "Exp":
            return f"torch.exp({_linear(x, layer.scale, layer.shift)})"
        case "Log":
            return _linear(f"torch.log({_linear(x, layer.scale, layer.shift)})", 1 / layer.log_base, 0)
    return f"F.softmax({x}, {spec.softmax_param.axis})"


@rule("Dropout")
def dropout(source: Source, step: Step, x: str) -> str:
    ratio = step.spec.dropout_param.dropout_ratio
    dropped = f"F.dropout({x}, {number(ratio)}, {True if layer_of(step).is_random else 'self.training'})"
    return dropped if step.spec.dropout_param.scale_train else _linear(dropped, 1 - ratio, 0)


@rule("Eltwise")
def eltwise(source: Source, step: Step, *bottoms: str) -> str:
    settings = step.spec.eltwise_param
    if settings.operation == EltwiseParameter.MAX:
        return functools.reduce(lambda a, b: f"torch.maximum({a}, {b})", bottoms)
    if settings.operation == EltwiseParameter.PROD:
        return " * ".join(bottoms)
    return " + ".join(_linear(x, coeff, 0) for x, coeff in zip(bottoms, settings.coeff or [1] * len(bottoms)))


@rule("Axpy")
def axpy(source: Source, step: Step, a: str, x: str, y: str) -> str:
    missing = len(step.bottoms[1].shape) - _rank(step)
    gate = f"{a}[...{', None' * missing}]" if missing > 0 else a
    return f"{gate} * {x} + {y}"


@rule("Reduction")
def reduction(source: Source, step: Step, x: str) -> str:
    settings = step.spec.reduction_param
    kinds = {ReductionParameter.ASUM: "abs().sum", ReductionParameter.SUMSQ: "square().sum"}
    method = "mean" if settings.operation == ReductionParameter.MEAN else kinds.get(settings.operation, "sum")
    return _linear(f"{x}.flatten({settings.axis}).{method}(-1)", settings.coeff, 0)


@rule("ArgMax")
def argmax(source: Source, step: Step, x: str) -> str | None:
    settings = step.spec.argmax_param
    if settings.HasField("axis"):
        best = f"{x}.topk({settings.top_k}, {settings.axis})"
        return f"{best}.values" if settings.out_max_val else f"{best}.indices.to({x}.dtype)"
    best = f"{x}.flatten(1).topk({settings.top_k})"
    both = f"torch.stack({best}[::-1], 1)" if settings.out_max_val else f"{best}.indices.to({x}.dtype)"
    return f"{both}.reshape{(-1, *step.tops[0].shape[1:])}"


# Layout


@rule("Split")
def split(source: Source, step: Step, x: str) -> str:
    return ", ".join([x] * len(step.tops))


@rule("Concat")
def concat(source: Source, step: Step, *bottoms: str) -> str:
    return f"torch.cat([{', '.join(bottoms)}], {layer_of(step).along})"


@rule("Slice")
def slice_(source: Source, step: Step, x: str) -> str:
    layer = layer_of(step)
    parts = list(layer.points) or len(step.tops)
    return f"{x}.tensor_split({parts}, {layer.along})" if len(step.tops) > 1 else x


@rule("Flatten")
def flatten(source: Source, step: Step, x: str) -> str:
    settings = step.spec.flatten_param
    return call(f"{x}.flatten", settings.axis, end_dim=(settings.end_axis, -1))


@rule("Reshape")
def reshape(source: Source, step: Step, x: str) -> str:
    settings, rank = step.spec.reshape_param, _rank(step)
    start = settings.axis % (rank + 1)
    end = rank if settings.num_axes == -1 else start + settings.num_axes
    dims = [str(size or f"{x}.shape[{axis}]") for axis, size in enumerate(settings.shape.dim, start)]
    dims = [f"*{x}.shape[:{start}]"] * (start > 0) + dims + [f"*{x}.shape[{end}:]"] * (end < rank)
    return f"{x}.reshape([{', '.join(dims)}])"


@rule("Permute")
def permute(source: Source, step: Step, x: str) -> str:
    return call(f"{x}.permute", *layer_of(step).order(_rank(step)))


@rule("ShuffleChannel")
def shuffle_channel(source: Source, step: Step, x: str) -> str:
    return f"{x}.unflatten(1, ({step.spec.shuffle_channel_param.group}, -1)).transpose(1, 2).flatten(1, 2)"


@rule("Tile")
def tile(source: Source, step: Step, x: str) -> str:
    return f"torch.cat([{x}] * {step.spec.tile_param.tiles}, {step.spec.tile_param.axis})"


@rule("Crop")
def crop(source: Source, step: Step, x: str, like: str) -> str:
    region = layer_of(step).region(*(bottom.shape for bottom in step.bottoms))
    starts = {
        axis: region[axis].start for axis in range(step.spec.crop_param.axis % _rank(step), _rank(step))
    }
    return x + _slices({a: (n, f"{like}.shape[{a}]" + f" + {n}" * bool(n)) for a, n in starts.items()})


@rule("CropCenter")
def crop_center(source: Source, step: Step, x: str) -> str:
    return x + _slices({axis: (n, -n) for axis, n in enumerate(step.spec.crop_center_param.crop_size)})


@rule("BatchReindex")
def batch_reindex(source: Source, step: Step, x: str, index: str) -> str:
    return f"{x}[{index}.long()]"
