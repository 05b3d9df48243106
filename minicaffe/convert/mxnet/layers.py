"""MXNet's neural-network operators as Caffe layers. The defaults given here are MXNet's."""

from __future__ import annotations

import math
from typing import Any

from minicaffe.convert.builder import RANDOM
from minicaffe.convert.draft import Value
from minicaffe.convert.mxnet.call import Call, Stored, operator
from minicaffe.convert.windows import per_axis, pooling_window
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.mxnet import Node
from minicaffe.log import logger

_ONES = {"value": 1}


def _channels_first(call: Call) -> None:
    if not call.text("layout", "NC").startswith("NC"):
        raise call.unsupported(f"layout {call.text('layout')}")


@operator("Convolution", "Deconvolution")
def convolution(call: Call) -> Value:
    _channels_first(call)
    x, kernel, transposed = call.input(), call.sizes("kernel"), call.op == "deconvolution"
    if not kernel or len(kernel) != len(x.shape) - 2:
        raise CaffeError(
            f"a kernel of {len(kernel)} axes needs an input of {len(kernel) + 2}", help="check --shape"
        )
    stride, dilation = (call.sizes(name, [1] * len(kernel)) for name in ("stride", "dilate"))
    pad, extra = (call.sizes(name, [0] * len(kernel)) for name in ("pad", "adj"))
    if any(target := call.sizes("target_shape", [])):
        sizes = zip(x.shape[2:], kernel, stride, dilation, target, strict=True)
        surplus = [s * (n - 1) + d * (k - 1) + 1 - wanted for n, k, s, d, wanted in sizes]
        pad, extra = [(n + 1) // 2 for n in surplus], [n % 2 for n in surplus]
    # `adj` keeps rows at the far end only: keep them at both ends, and cut the near ones.
    if any(kept > cropped for kept, cropped in zip(extra, pad)):
        raise call.unsupported("adj larger than pad")
    pad = [cropped - kept for cropped, kept in zip(pad, extra)]
    settings = per_axis(kernel_size=(kernel, None), stride=(stride, 1), pad=(pad, 0), dilation=(dilation, 1))
    if call.whole("num_group", 1) != 1:
        settings["group"] = call.whole("num_group")
    blobs = _weights(call, settings, call.whole("num_filter"), no_bias=transposed)
    y = call.layer(call.op.capitalize(), x, blobs=blobs, convolution_param=settings)
    for axis, rows in enumerate(extra, 2):
        y = call.cut(y, axis, rows, y.shape[axis])
    return y


def _weights(call: Call, settings: dict[str, Any], outputs: int, no_bias: bool = False) -> list[Stored]:
    """The weight and the bias, whose settings are added to `settings`."""
    settings.update(num_output=outputs, weight_filler=RANDOM)
    if call.flag("no_bias", no_bias):
        settings["bias_term"] = False
        return [call.weight(1)]
    return [call.weight(1), call.weight(2)]


@operator("FullyConnected")
def fully_connected(call: Call) -> Value:
    settings: dict[str, Any] = {} if call.flag("flatten", True) else {"axis": -1}
    blobs = _weights(call, settings, call.whole("num_hidden"))
    return call.layer("InnerProduct", call.input(), blobs=blobs, inner_product_param=settings)


@operator("Embedding")
def embedding(call: Call) -> Value:
    settings = {"input_dim": call.whole("input_dim"), "bias_term": False}
    blobs = _weights(call, settings, call.whole("output_dim"), no_bias=True)
    return call.layer("Embed", call.input(), blobs=blobs, embed_param=settings)


@operator("UpSampling")
def up_sampling(call: Call) -> Value:
    x, scale, nearest = call.input(), call.whole("scale"), call.text("sample_type") == "nearest"
    if nearest and len(call.sources) > 1:
        raise call.unsupported("several inputs")
    channels = x.shape[call.axis(1, x)]
    kernel, pad = (scale, 0) if nearest else (2 * scale - scale % 2, scale // 2)
    settings = per_axis(kernel_size=([kernel], None), stride=([scale], 1), pad=([pad], 0))
    filler = _ONES if nearest else {"type": "bilinear"}
    settings.update(num_output=channels, group=channels, bias_term=False, weight_filler=filler)
    return call.layer(
        "Deconvolution", x, blobs=[1 if nearest else call.weight(1)], convolution_param=settings
    )


def global_pool(call: Call, x: Value, method: str = "AVE") -> Value:
    return call.layer("Pooling", x, pooling_param={"pool": method, "global_pooling": True})


@operator("Pooling")
def pooling(call: Call) -> Value:
    _channels_first(call)
    x, kind = call.input(), call.text("pool_type", "max")
    if kind not in ("max", "avg", "sum") or len(x.shape) not in (3, 4):
        raise call.unsupported(f"pool_type {kind} over {len(x.shape) - 2} axes")
    axes, method = len(x.shape) - 2, "MAX" if kind == "max" else "AVE"
    if axes == 1:  # Caffe pools over two
        x = call.layer("Reshape", x, reshape_param={"shape": {"dim": [0, 0, -1, 1]}})
    if call.flag("global_pool"):
        y, area = global_pool(call, x, method), math.prod(x.shape[2:])
    else:
        kernel = (call.sizes("kernel", [0] * axes) + [1])[:2]
        stride, pad = (call.sizes("stride", [1] * axes) + [1])[:2], (call.sizes("pad", [0] * axes) + [0])[:2]
        y, area = _windows(call, x, kind, kernel, stride, pad), math.prod(kernel)
    if kind == "sum":
        y = call.power(y, scale=area)
    return call.layer("Flatten", y, flatten_param={"axis": 2}) if axes == 1 else y


def _windows(call: Call, x: Value, kind: str, kernel: list[int], stride: list[int], pad: list[int]) -> Value:
    convention = call.text("pooling_convention", "valid")
    if convention not in ("valid", "full"):
        raise call.unsupported(f"pooling_convention {convention}")
    settings = pooling_window(kernel, stride, pad) | {"pool": "MAX" if kind == "max" else "AVE"}
    if convention == "valid" and max(stride) > 1:
        settings["round_mode"] = "FLOOR"
    y = call.layer("Pooling", x, pooling_param=settings)

    rounding = math.floor if convention == "valid" else math.ceil
    for size, pooled, k, s, p in zip(x.shape[2:], y.shape[2:], kernel, stride, pad):
        steps = (size + 2 * p - k) / s
        if steps < 0:
            raise CaffeError(f"a window of {k} is larger than the input's {size}", help="check --shape")
        if rounding(steps) * s >= size + p or pooled != rounding(steps) + 1:
            raise call.unsupported(f"a last window that lies wholly outside an input of size {size}")
        if kind == "sum" and rounding(steps) > steps:
            raise call.unsupported("sums over windows that overhang")
    if kind == "avg" and any(pad) and not call.flag("count_include_pad", True):
        # Caffe counts the padding. Pooling ones gives the share of each window that is not padding.
        share = call.layer("Pooling", call.power(x, scale=0, shift=1), pooling_param=settings)
        return call.broadcast("Scale", y, call.power(share, power=-1))
    return y


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(call: Call) -> Value:
    if set(call.sizes("output_size", [])) - {1}:
        raise call.unsupported("an output_size other than 1")
    return global_pool(call, call.input())


@operator("LRN")
def lrn(call: Call) -> Value:
    settings = {
        "alpha": call.real("alpha", 1e-4),
        "beta": call.real("beta", 0.75),
        "k": call.real("knorm", 2),
    }
    return call.layer("LRN", call.input(), lrn_param={"local_size": call.whole("nsize"), **settings})


@operator("BatchNorm", "CuDNNBatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(call: Call) -> Value:
    x, momentum = call.input(), call.real("momentum", 0.9)
    if call.axis(call.whole("axis", 1), x) != 1:
        raise call.unsupported(f"axis {call.whole('axis')}")
    # Caffe keeps decaying sums and their total weight. At this weight they go on at MXNet's rate.
    total = 1 / (1 - momentum) if 0 <= momentum < 1 else 1
    if len(call.sources) == 3:  # up to MXNet 0.8 the statistics were not inputs
        mean, var = (
            Stored(Node("null", f"{call.node.name}_moving_{n}", {}, []), total) for n in ("mean", "var")
        )
    else:
        mean, var = call.weight(3, total), call.weight(4, total)
    settings = {"eps": call.real("eps", 1e-3), "moving_average_fraction": momentum}
    if call.flag("use_global_stats"):
        settings["use_global_stats"] = True
    y = call.layer("BatchNorm", x, blobs=[mean, var, total], batch_norm_param=settings)
    gamma = 1 if call.flag("fix_gamma", True) else call.weight(1)  # if fixed, whatever the file holds
    return call.layer("Scale", y, blobs=[gamma, call.weight(2)], scale_param={"bias_term": True})


@operator("InstanceNorm")
def instance_norm(call: Call) -> Value:
    """Spelled out, since Caffe's MVN has its epsilon outside the root."""
    x = call.input()
    centred = call.broadcast("Bias", x, call.power(global_pool(call, x), scale=-1))
    variance = global_pool(call, call.power(centred, power=2))
    y = call.broadcast("Scale", centred, call.power(variance, shift=call.real("eps", 1e-3), power=-0.5))
    return call.layer("Scale", y, blobs=[call.weight(1), call.weight(2)], scale_param={"bias_term": True})


@operator("L2Normalization")
def l2_normalization(call: Call) -> Value:
    mode = call.text("mode", "instance")
    if mode not in ("instance", "channel"):
        raise call.unsupported(f"mode {mode}")
    settings = {"across_spatial": mode == "instance", "eps": call.real("eps", 1e-10), "scale_filler": _ONES}
    return call.layer("Normalize", call.input(), blobs=[1], norm_param=settings)


@operator("Activation", "relu", "sigmoid", "tanh", "softsign", "LogisticRegressionOutput")
def activation(call: Call) -> Value:
    x, kind = call.input(), call.text("act_type") if call.op == "activation" else call.op
    if kind == "softsign":
        return call.broadcast("Scale", x, call.power(call.layer("AbsVal", x), shift=1, power=-1))
    types = {"relu": "ReLU", "tanh": "TanH", "softrelu": "BNLL"}
    types |= dict.fromkeys(("sigmoid", "logisticregressionoutput"), "Sigmoid")
    if kind not in types:
        raise call.unsupported(f"act_type {kind}")
    return call.layer(types[kind], x)


@operator("LeakyReLU")
def leaky_relu(call: Call) -> Value:
    x, slope = call.input(), call.real("slope", 0.25)
    match kind := call.text("act_type", "leaky"):
        case "leaky":
            return call.layer("ReLU", x, relu_param={"negative_slope": slope})
        case "rrelu":  # as at inference
            slope = (call.real("lower_bound", 0.125) + call.real("upper_bound", 0.334)) / 2
            return call.layer("ReLU", x, relu_param={"negative_slope": slope})
        case "prelu":
            gamma = call.weight(1)
            shared = {"channel_shared": True} if call.stored_size(gamma) == 1 else None
            return call.layer("PReLU", x, blobs=[gamma], prelu_param=shared)
        case "elu":
            return call.layer("ELU", x, elu_param={"alpha": slope})
        case "selu":
            return call.power(call.layer("ELU", x, elu_param={"alpha": 1.6732632}), scale=1.050701)
    raise call.unsupported(f"act_type {kind}")


@operator("Dropout")
def dropout(call: Call) -> Value:
    always = call.text("mode", "training") == "always"
    if call.has("axes"):
        if always:
            raise call.unsupported("axes and mode always")
        logger.warning(
            f"In training, {quoted(call.node.name)} will drop single values: Caffe's Dropout has no axes"
        )
    settings = {"dropout_ratio": call.real("p", 0.5)}
    return call.layer("Dropout", call.input(), dropout_param=settings, phase="TRAIN" if always else None)


def _softmax(call: Call, x: Value, axis: int) -> Value:
    axis = call.axis(axis, x)
    return call.layer("Softmax", x, softmax_param=None if axis == 1 else {"axis": axis})


@operator("SoftmaxOutput")
def softmax_output(call: Call) -> Value:
    x = call.input()
    if call.flag("preserve_shape") and not call.flag("multi_output"):
        return _softmax(call, x, -1)
    if call.flag("multi_output") or math.prod(x.shape[2:]) == 1:
        return _softmax(call, x, 1)
    return call.reshape(_softmax(call, call.layer("Flatten", x), 1), x.shape)


@operator("SoftmaxActivation")
def softmax_activation(call: Call) -> Value:
    return _softmax(call, call.input(), 1 if call.text("mode", "instance") == "channel" else -1)


@operator("softmax", "log_softmax")
def softmax(call: Call) -> Value:
    x, temperature = call.input(), call.real("temperature", 1)
    if call.flag("use_length"):
        raise call.unsupported("use_length")
    y = _softmax(
        call, x if temperature == 1 else call.power(x, scale=1 / temperature), call.whole("axis", -1)
    )
    return call.layer("Log", y) if call.op == "logsoftmax" else y
