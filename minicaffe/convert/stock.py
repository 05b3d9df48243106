"""Rewriting a net in the layers and fields of BVLC Caffe 1.0, which is all that many compilers read."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from minicaffe.convert import windows
from minicaffe.convert.builder import Builder, Learned
from minicaffe.convert.draft import Converted, Step, Value
from minicaffe.convert.rewriting import Rewriting
from minicaffe.errors import CaffeError, printable, quoted
from minicaffe.layers.base import Context
from minicaffe.layers.forks.vendor_batch_norm import FiveBlobs
from minicaffe.layers.modern_activations import TAIL_SCALE, TAIL_TERMS
from minicaffe.layers.quantize import refuse_quantized
from minicaffe.layers.registry import described_class, known_class
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter, PoolingParameter

TYPES = frozenset(
    [
        "AbsVal",
        "Accuracy",
        "ArgMax",
        "BNLL",
        "BatchNorm",
        "BatchReindex",
        "Bias",
        "Concat",
        "ContrastiveLoss",
        "Convolution",
        "Crop",
        "Data",
        "Deconvolution",
        "Dropout",
        "DummyData",
        "ELU",
        "Eltwise",
        "Embed",
        "EuclideanLoss",
        "Exp",
        "Filter",
        "Flatten",
        "HDF5Data",
        "HDF5Output",
        "HingeLoss",
        "Im2col",
        "ImageData",
        "InfogainLoss",
        "InnerProduct",
        "Input",
        "LRN",
        "LSTM",
        "LSTMUnit",
        "Log",
        "MVN",
        "MemoryData",
        "MultinomialLogisticLoss",
        "PReLU",
        "Parameter",
        "Pooling",
        "Power",
        "Python",
        "RNN",
        "ReLU",
        "Reduction",
        "Reshape",
        "SPP",
        "Scale",
        "Sigmoid",
        "SigmoidCrossEntropyLoss",
        "Silence",
        "Slice",
        "Softmax",
        "SoftmaxWithLoss",
        "Split",
        "TanH",
        "Threshold",
        "Tile",
        "WindowData",
    ]
)
_LATER_FIELDS = ("round_mode", "clip_param", "swish_param")  # BVLC's, but from after the release
POOLING_FIELDS = ("round_mode", "ceil_mode", "kernel_shape", "stride_shape", "pad_shape")

Form = Callable[..., Value | None]  # takes the builder, the step and its bottoms
_FORMS: dict[str, Form] = {}


def foreign_fields(message: Message) -> Iterator[str]:
    """The fields that are set, but that Caffe 1.0 does not have."""
    for field, value in message.ListFields():
        if field.number >= 1000 or field.name in _LATER_FIELDS:
            yield field.name
        elif field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from foreign_fields(inner)


def to_stock(model: Converted, follow_batch: bool = True) -> Converted:
    rewriting = Rewriting.of(model, follow_batch)
    rewrite(rewriting)
    return rewriting.finish(model.outputs)


def rewrite(rewriting: Rewriting) -> None:
    """Raises for all the layers that have no such form, at once."""
    rewriting.prune()
    refuse_quantized((step.spec for step in rewriting.steps), "written for Caffe 1.0, which has no int8")
    rewriting.apply(_stock_form)
    left: dict[str, list[str]] = {}
    for step in rewriting.steps:
        if fault := _fault(step):
            left.setdefault(fault, []).append(step.spec.name)
    if left:
        cure = "end the net before them with --outputs, and do their work outside it"
        raise CaffeError(listed("these layers have no exact form in Caffe 1.0", left), help=cure)


def listed(heading: str, faults: dict[str, list[str]]) -> str:
    """A line for each kind of fault, with the first of the layers that have it."""
    more = {what: f" and {len(names) - 1} more" * (len(names) > 1) for what, names in faults.items()}
    return "\n".join(
        [f"{heading}:", *(f"  {what} ({quoted(x[0])}{more[what]})" for what, x in faults.items())]
    )


def is_variant(spec: LayerParameter) -> bool:
    """Whether it has a fork's meaning, and not the usual one of its type."""
    return described_class(spec) is not known_class(spec.type)


def _fault(step: Step) -> str:
    spec = step.spec
    if spec.type not in TYPES:
        return printable(spec.type)
    if fields := ", ".join(foreign_fields(spec)):
        return f"{spec.type} with {fields}"
    if spec.type == "Pooling" and len(step.bottoms[0].shape) != 4:
        return "Pooling over three axes"
    return f"a fork's {spec.type}" if is_variant(spec) else ""


def _stock_form(b: Builder, step: Step) -> Sequence[Value] | None:
    if not _fault(step) or step.spec.type not in _FORMS or len(step.tops) != 1:
        return None
    if is_variant(step.spec) and step.spec.type != "BatchNorm":
        return None
    top = _FORMS[step.spec.type](b, step, *step.bottoms)
    return None if top is None else [top]


def _form(*types: str) -> Callable[[Form], Form]:
    def add(form: Form) -> Form:
        _FORMS.update(dict.fromkeys(types, form))
        return form

    return add


def layer_of(step: Step) -> Any:
    """The layer, for the settings that it has worked out."""
    spec = step.spec
    return described_class(spec)(spec, Context(spec.phase if spec.HasField("phase") else TEST, static=True))


# Activations


def _clip(b: Builder, x: Value, low: float, high: float) -> Value:
    if low > windows.LOWEST:
        x = b.layer("ReLU", x) if low == 0 else b.eltwise("MAX", x, b.power(x, scale=0, shift=low))
    if high >= -windows.LOWEST:
        return x
    if high >= 0 and high.is_integer() and high < 1024:  # then the subtractions do not round
        return b.eltwise("SUM", x, b.layer("ReLU", b.linear(x, shift=-high)), coeff=[1, -1])
    return b.linear(b.eltwise("MAX", b.linear(x, -1), b.power(x, scale=0, shift=-high)), -1)


@_form("Clip")
def clip(b: Builder, step: Step, x: Value) -> Value:
    return _clip(b, x, step.spec.clip_param.min, step.spec.clip_param.max)


@_form("ReLU6")
def relu6(b: Builder, step: Step, x: Value) -> Value:
    if slope := layer_of(step).slope:
        return _clip(b, b.layer("ReLU", x, relu_param={"negative_slope": slope}), -math.inf, 6.0)
    return _clip(b, x, 0.0, 6.0)


@_form("HardSigmoid", "HardSwish")
def hard_sigmoid(b: Builder, step: Step, x: Value) -> Value:
    gate = _clip(b, b.linear(x, 1 / 6, 0.5), 0.0, 1.0)
    return gate if step.spec.type == "HardSigmoid" else b.eltwise("PROD", x, gate)


@_form("Swish")
def swish(b: Builder, step: Step, x: Value) -> Value:
    return b.eltwise("PROD", x, b.layer("Sigmoid", b.linear(x, step.spec.swish_param.beta)))


@_form("Mish")
def mish(b: Builder, step: Step, x: Value) -> Value:
    return b.eltwise("PROD", x, b.layer("TanH", b.layer("BNLL", x)))


@_form("GELU")
def gelu(b: Builder, step: Step, x: Value) -> Value:
    size = b.layer("AbsVal", x)
    terms = [b.power(size, scale=TAIL_SCALE, shift=1, power=-n) for n in range(1, len(TAIL_TERMS) + 1)]
    bell = b.layer("Exp", b.power(x, power=2), exp_param={"scale": -0.5})
    tail = b.eltwise("PROD", b.eltwise("SUM", *terms, coeff=TAIL_TERMS), bell, size)
    return b.eltwise("SUM", b.layer("ReLU", x), tail, coeff=[1, -1])


@_form("Dropout")
def dropout(b: Builder, step: Step, x: Value) -> Value | None:
    settings = step.spec.dropout_param
    if layer_of(step).is_random:
        return None
    y = b.layer("Dropout", x, dropout_param={"dropout_ratio": settings.dropout_ratio})
    return y if settings.scale_train else b.linear(y, 1 - settings.dropout_ratio)


# Weights


@_form("DepthwiseConvolution", "ConvolutionDepthwise")
def depthwise(b: Builder, step: Step, x: Value) -> Value:
    settings = copy.deepcopy(step.spec.convolution_param)
    settings.num_output, settings.group = len(step.arrays[0]), x.shape[1] // step.arrays[0].shape[1]
    return b.layer("Convolution", x, blobs=list(map(Learned, step.arrays)), convolution_param=settings)


@_form("BN", "BatchNorm")
def batch_norm(b: Builder, step: Step, x: Value) -> Value | None:
    if (terms := normalisation(step)) is None:
        return None
    return b.layer("Scale", x, blobs=list(map(Learned, terms)), scale_param={"bias_term": True})


def normalisation(step: Step) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and the shift of each channel, for a BatchNorm or BN that uses stored statistics."""
    layer, blobs = layer_of(step), [array.astype(float).ravel() for array in step.arrays]
    if step.spec.type == "BN" and not layer.uses_batch:
        scale, shift, mean, variance = (*blobs, 0, 1 - layer.eps)[:4]
    elif isinstance(layer, FiveBlobs) and layer.frozen:
        scale, shift, mean, variance = (
            blobs[layer.order.index(x)] for x in ("scale", "bias", "mean", "variance")
        )
    elif step.spec.type == "BatchNorm" and len(blobs) == 3 and layer.frozen:
        factor = 1 / blobs[2] if blobs[2].item() else 0
        scale, shift, mean, variance = 1, 0, blobs[0] * factor, blobs[1] * factor
    else:
        return None
    gain = scale / np.sqrt(variance + layer.eps)
    return gain, shift - mean * gain


@_form("Normalize")
def normalize(b: Builder, step: Step, x: Value) -> Value | None:
    settings = step.spec.norm_param
    if list(foreign_fields(step.spec)) not in ([], ["norm_param"]) or len(step.arrays) != 1:
        return None
    axes = range(1, len(x.shape) if settings.across_spatial else 2)
    count, mean = math.prod(x.shape[axis] for axis in axes), b.reduce(b.power(x, power=2), axes)
    y = b.broadcast("Scale", x, b.power(mean, scale=count, shift=settings.eps, power=-0.5))
    return b.with_constant("Scale", y, step.arrays[0].reshape(-1, *[1] * (len(x.shape) - 2)), learned=True)


@_form("Axpy")
def axpy(b: Builder, step: Step, a: Value, x: Value, y: Value) -> Value:
    return b.eltwise("SUM", b.layer("Scale", x, b.reshape(a, x.shape[:2]), scale_param={"axis": 0}), y)


# Sizes and layouts


@_form("Pooling")
def pooling(b: Builder, step: Step, x: Value) -> Value | None:
    settings, layer = step.spec.pooling_param, layer_of(step)
    if not set(POOLING_FIELDS).issuperset(foreign_fields(step.spec)) or len(x.shape) != 4:
        return None
    method, counts = PoolingParameter.PoolMethod.Name(settings.pool), step.tops[0].shape[2:]
    if settings.global_pooling:
        return b.reduce(x, (2, 3), method)
    kernel, stride, pad, _ = layer.window(x.shape)
    return windows.pool(b, x, method, kernel, stride, pad, counts, can_floor=False)


@_form("Upsample")
def upsample(b: Builder, step: Step, x: Value, *mask: Value) -> Value | None:
    return None if mask else windows.repeat(b, x, layer_of(step).scale)


@_form("Interp")
def interp(b: Builder, step: Step, x: Value, *_: Value) -> Value:
    settings = step.spec.interp_param
    x = windows.zero_pad(b, x, [(settings.pad_beg, settings.pad_end)] * 2)
    rows, columns = (windows.bilinear(n, m, True) for n, m in zip(x.shape[2:], step.tops[0].shape[2:]))
    return windows.resample(b, x, rows, columns)


@_form("CropCenter")
def crop_center(b: Builder, step: Step, x: Value) -> Value:
    widths = [(-margin, -margin) for margin in step.spec.crop_center_param.crop_size]
    if len(widths) == len(x.shape) == 4 and not np.any(widths[:2]):
        return windows.zero_pad(b, x, widths[2:])
    return b.pad(x, widths, "constant")


@_form("ShuffleChannel")
def shuffle_channel(b: Builder, step: Step, x: Value) -> Value:
    group = step.spec.shuffle_channel_param.group
    return b.reshape(windows.swap_axes(b, x, x.shape[0], group, x.shape[1] // group), x.shape)


@_form("Permute")
def permute(b: Builder, step: Step, x: Value) -> Value:
    wanted, shape = [axis for axis in layer_of(step).order(len(x.shape)) if x.shape[axis] > 1], x.shape
    order = sorted(wanted)
    for place, axis in enumerate(wanted):  # bring each axis forward, with those that should follow it
        if (start := order.index(axis)) == place:
            continue
        stop = start + 1
        while stop < len(order) and order[stop] == wanted[place + stop - start]:
            stop += 1
        runs = order[:place], order[place:start], order[start:stop]
        x = windows.swap_axes(b, x, *(math.prod(shape[each] for each in run) for run in runs))
        order[place:stop] = runs[2] + runs[1]
    return b.reshape(x, step.tops[0].shape)
