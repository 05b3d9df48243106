"""Exporters for the layers with weights or windows."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.convert.to_onnx.builder import END, LOWEST, Builder, Node, Value, exports, unsupported
from minicaffe.errors import quoted
from minicaffe.graph.coordinates import window_of
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import LRNParameter, PoolingParameter


@exports("Convolution", "Deconvolution", "DepthwiseConvolution", "ConvolutionDepthwise")
def convolution(b: Builder, node: Node, *inputs: Value | np.ndarray) -> list[Value]:
    settings, rank, count = node.spec.convolution_param, len(node.bottom_shapes[0]), len(node.bottoms)
    if settings.axis % rank != 1 or rank < 3:
        raise unsupported("a convolution of anything but N x C x spatial axes", "convolution_param", "axis")
    _, stride, _, pad = window_of(node.spec)
    strides, pads, dilations = (
        np.broadcast_to(v, rank - 2).tolist() for v in (stride, pad, settings.dilation or 1)
    )
    group = node.bottom_shapes[0][1] if node.type == "ConvolutionDepthwise" else settings.group
    window = {
        "kernel_shape": node.params[0].shape[2:],
        "strides": strides,
        "pads": pads * 2,
        "dilations": dilations,
    }
    op_type = "ConvTranspose" if node.type == "Deconvolution" else "Conv"
    params = [b.value(param) for param in inputs[count:]]
    return [b.op(op_type, x, *params, group=group, **window) for x in inputs[:count]]


@exports("InnerProduct")
def inner_product(b: Builder, node: Node, x: Value, *params: np.ndarray) -> Value:
    settings, rank = node.spec.inner_product_param, len(node.bottom_shapes[0])
    axis = settings.axis % rank
    rows = x if (axis, rank) == (1, 2) else x.op("Flatten", axis=axis)
    y = rows.op("Gemm", *params, transB=int(not settings.transpose))
    return y if axis == 1 else y.reshape(x.shape(0, axis), settings.num_output)


@exports("Embed")
def embed(b: Builder, node: Node, x: Value, weights: np.ndarray, bias: np.ndarray | None = None) -> Value:
    return b.op("Gather", weights if bias is None else weights + bias, x.ints())


@exports("Pooling")
def pooling(b: Builder, node: Node, x: Value) -> Value | list[Value]:
    settings = node.spec.pooling_param
    if len(node.tops) == 2:
        if settings.global_pooling:
            raise unsupported("the mask of global pooling", "top")
        y, places = _max_pool(node, x, 2)
        return [y, places.op("Mod", x.shape(2).op("ReduceProd")).floats()]  # ONNX counts through all planes
    if settings.pool == PoolingParameter.MAX:
        return x.op("GlobalMaxPool") if settings.global_pooling else _max_pool(node, x, 1)
    if settings.pool == PoolingParameter.AVE:
        return _average_pool(node, x)
    total = _average_pool(node, x)  # STOCHASTIC, as TEST computes it
    return b.where(total > 0.0, _average_pool(node, x * x) / total, 0.0)


def _pooling_window(node: Node) -> tuple[dict[str, list[int]], np.ndarray, np.ndarray]:
    """Kernel and strides; the pad; and the pad at the far ends with which rounding down gives Caffe's size.

    Runtimes disagree about ONNX's own `ceil_mode`, and this holds for every input size.
    """
    settings = node.spec.pooling_param
    stride, kernel, pad = (np.broadcast_to(part, 2) for part in window_of(node.spec)[1:])
    far = pad + (stride - 1) * (settings.ceil_mode and settings.round_mode == PoolingParameter.CEIL)
    window = {"kernel_shape": kernel.tolist(), "strides": stride.tolist()}
    return window, pad, np.minimum(far, kernel - 1) if pad.any() else far


def _max_pool(node: Node, x: Value, outputs: int) -> list[Value]:
    window, pad, far = _pooling_window(node)
    if (far >= window["kernel_shape"]).any():  # a window may hold only padding, which ONNX forbids
        if outputs > 1:
            raise unsupported("the mask of pooling whose stride exceeds its kernel", "top")
        x, far = x.op("Pad", [0] * 6 + far.tolist(), LOWEST), pad
    return x.builder.ops("MaxPool", outputs, x, pads=pad.tolist() + far.tolist(), **window)


def _average_pool(node: Node, x: Value) -> Value:
    if node.spec.pooling_param.global_pooling:
        return x.op("GlobalAveragePool")
    window, pad, far = _pooling_window(node)
    if (far == pad).all():
        return x.op("AveragePool", pads=pad.tolist() * 2, count_include_pad=1, **window)
    # Caffe's divisor counts the declared padding, but not the overhang from rounding up.
    padded = x.op("Pad", [0, 0, *pad] * 2) if pad.any() else x
    overhang = np.minimum(far - pad, np.array(window["kernel_shape"]) - 1)
    return padded.op("AveragePool", pads=[0, 0, *overhang.tolist()], **window)


@exports("LRN")
def lrn(b: Builder, node: Node, x: Value) -> Value:
    settings, size = node.spec.lrn_param, node.spec.lrn_param.local_size
    if settings.norm_region == LRNParameter.ACROSS_CHANNELS:
        return x.op("LRN", size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
    power = (x * x).op("AveragePool", kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
    return x * (power * settings.alpha + 1.0).op("Pow", -settings.beta)


def _batch_statistics(node: Node, x: Value) -> tuple[Value, Value]:
    axes = [axis for axis in range(len(node.bottom_shapes[0])) if axis != 1]
    mean = x.op("ReduceMean", axes=axes)
    centred = x - mean
    return mean.reshape(-1), (centred * centred).op("ReduceMean", axes=axes).reshape(-1)


@exports("BatchNorm")
def batch_norm(
    b: Builder, node: Node, x: Value, means: np.ndarray, variances: np.ndarray, count: np.ndarray
) -> Value:
    factor = 1 / count if count.item() else 0
    statistics = (means * factor, variances * factor) if node.layer.frozen else _batch_statistics(node, x)
    identity = np.ones_like(means), np.zeros_like(means)
    return x.op("BatchNormalization", *identity, *statistics, epsilon=node.layer.eps)


@exports("BN")
def bn(b: Builder, node: Node, x: Value, *params: np.ndarray) -> list[Value]:
    scale, shift, *stored = (param.ravel() for param in params)
    if node.layer.uses_batch:
        batch = _batch_statistics(node, x)
        y = x.op("BatchNormalization", scale, shift, *batch, epsilon=node.layer.eps)
        return [y, *(part.reshape(1, -1, 1, 1) for part in batch[: len(node.tops) - 1])]
    if stored:
        return [x.op("BatchNormalization", scale, shift, *stored, epsilon=node.layer.eps)]
    return [x * per_channel(node, scale) + per_channel(node, shift)]


def per_channel(node: Node, values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (len(node.bottom_shapes[0]) - 2))


@exports("Normalize")
def normalize(b: Builder, node: Node, x: Value, scale: np.ndarray) -> Value:
    settings = node.spec.norm_param
    axes = range(1, len(node.bottom_shapes[0])) if settings.across_spatial else [1]
    return x / (x.op("ReduceSumSquare", axes=list(axes)) + settings.eps).op("Sqrt") * per_channel(node, scale)


@exports("MVN")
def mvn(b: Builder, node: Node, x: Value) -> Value:
    settings, rank = node.spec.mvn_param, len(node.bottom_shapes[0])
    axes = list(range(1 if settings.across_channels else 2, max(rank, 4)))
    x = x.unsqueeze(*range(rank, 4))
    y = x - x.op("ReduceMean", axes=axes)
    return (
        y / ((y * y).op("ReduceMean", axes=axes).op("Sqrt") + settings.eps)
        if settings.normalize_variance
        else y
    )


@exports("Interp")
def interp(b: Builder, node: Node, x: Value, like: Value | None = None) -> Value:
    layer, settings = node.layer, node.spec.interp_param
    if settings.pad_beg or settings.pad_end:
        x = x.op("Slice", [-settings.pad_beg] * 2, [settings.pad_end or END] * 2, [2, 3])
    size = like.shape(2) if like else layer.size or (x.shape(2) - 1) / layer.shrink * layer.zoom + 1
    sizes = b.concat([x.shape(0, 2), size], 0)
    return x.op("Resize", None, None, sizes, mode="linear", coordinate_transformation_mode="align_corners")


@exports("Upsample")
def upsample(b: Builder, node: Node, x: Value, mask: Value | None = None) -> Value:
    layer = node.layer
    if mask is None:
        scales = [1.0, 1.0, *layer.scale]
        return x.op("Resize", None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    size = b.value(layer.size or x.shape(2) * layer.scale - layer.short)
    planes = b.full(0.0, x.shape(0, 2), size.op("ReduceProd"))
    filled = planes.op("ScatterElements", mask.reshape(0, 0, -1).ints(), x.reshape(0, 0, -1), axis=2)
    return filled.reshape(0, 0, size)


@exports("LSTM", "RNN")
def recurrent(b: Builder, node: Node, x: Value, cont: Value, *others: Any) -> list[Value]:
    """A loop, since ONNX's own LSTM cannot restart a stream where `cont` is 0."""
    layer, count = node.layer, len(node.bottoms) - 2
    if not layer.exposed:
        message = (
            "In ONNX the state of layer %s starts at zero in every call; expose_hidden makes it an input."
        )
        logger.warning(message, quoted(node.name))
    wx, bias, *later = (np.transpose(param) for param in others[count:])
    drive = x.reshape(0, 0, len(wx)) @ wx + bias
    if layer.statics:
        drive = drive + others[0].op("Flatten") @ later.pop(0)
    wh, *read_out = later

    def step(*inputs: Value) -> list[Value]:
        h, *cell, drive, flag = inputs
        z = (flag * h) @ wh + drive
        if not cell:
            return [z.op("Tanh")] * 2
        *gates, g = z.split(-1, 4)
        i, f, o = (gate.op("Sigmoid") for gate in gates)
        c = f * flag * cell[0] + i * g.op("Tanh")
        h = o * c.op("Tanh")
        return [h, c, h]

    given = [state.take(0) for state in others[layer.statics : count]]
    first = given or [b.full(0.0, x.shape(1, 2), layer.size)] * layer.states
    body = b.body(step, layer.states + 2)
    *last, h = b.ops("Scan", layer.states + 1, *first, drive, cont.unsqueeze(2), body=body, num_scan_inputs=2)
    y = (h @ read_out[0] + read_out[1]).op("Tanh") if read_out else h
    return [y, *(state.unsqueeze(0) for state in last[: layer.exposed])]
