"""ONNX's operators with weights or windows. The defaults given here are ONNX's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from minicaffe import int8
from minicaffe.convert import windows
from minicaffe.convert.builder import RANDOM, Learned
from minicaffe.convert.draft import Value
from minicaffe.convert.from_onnx.arithmetic import add, multiply
from minicaffe.convert.from_onnx.call import Call, Tensor, operator
from minicaffe.convert.from_onnx.reductions import summed


def _window(call: Call, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """The strides, the dilations, and the extent of the dilated kernel."""
    stride, dilation = (call.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    return stride, dilation, [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]


def _pads(call: Call, totals: Sequence[int], given: bool = False) -> list[tuple[int, int]]:
    """`totals` are what SAME padding comes to."""
    mode = call.get("auto_pad", "NOTSET")
    if mode.startswith("SAME") or given:
        halves = [(total // 2, total - total // 2) for total in totals]
        return halves if mode == "SAME_UPPER" else [pair[::-1] for pair in halves]
    pads = call.get("pads", [0] * 2 * len(totals))
    return list(zip(pads[: len(totals)], pads[len(totals) :], strict=True))


def _sliding_pads(
    call: Call, x: Value, extent: Sequence[int], stride: Sequence[int]
) -> list[tuple[int, int]]:
    axes = zip(x.shape[2:], extent, stride, strict=True)
    return _pads(call, [max((math.ceil(n / s) - 1) * s + k - n, 0) for n, k, s in axes])


def _in_int8(x: Value, weights: Learned, settings: dict[str, Any]) -> Learned:
    """Set `int8_weights`, if `x` is quantized and that rounding leaves the weights as they are."""
    reshaping = x.made_by("Flatten", "Reshape")
    if not (reshaping.bottoms[0] if reshaping else x).made_by("Quantize"):
        return weights
    rounded = int8.round_weights(np, weights.array.astype(np.float32), 0)
    # A channel whose weights are next to nothing may have a coarser step, so that its bias fits an int32.
    if np.abs(rounded - weights.array).max() > 1e-6 * np.abs(rounded).max():
        return weights
    settings["int8_weights"] = True
    return weights._replace(array=rounded)


def _convolve(call: Call, kind: str, x: Value, pad: Sequence[int], outputs: int, biased: bool) -> Value:
    kernel, group = call.constant(1).shape[2:], call.get("group", 1)
    stride, dilation, _ = _window(call, kernel)
    settings = windows.per_axis(
        kernel_size=(kernel, None), stride=(stride, 1), pad=(pad, 0), dilation=(dilation, 1)
    )
    settings |= {"num_output": outputs, "weight_filler": RANDOM} | ({} if group == 1 else {"group": group})
    settings |= {} if biased else {"bias_term": False}
    weights, *bias = (call.weight(i) for i in range(1, 2 + biased))
    if kind == "Convolution":
        weights = _in_int8(x, weights, settings)
    return call.layer(kind, x, blobs=[weights, *bias], convolution_param=settings)


@operator("Conv")
def convolution(call: Call) -> Value:
    x, weights = call.input(), call.constant(1)
    stride, _, extent = _window(call, weights.shape[2:])
    widths = _sliding_pads(call, x, extent, stride)
    if x in call.scope.padded:
        x, earlier = call.scope.padded[x]
        widths = [(a + c, b + d) for (a, b), (c, d) in zip(widths, earlier)]
    # Caffe pads both ends alike, which will do where the far end's padding makes no other windows.
    axes = zip(x.shape[2:], extent, stride, widths)
    if any(a < 0 or (n + 2 * a - k) // s != (n + a + b - k) // s for n, k, s, (a, b) in axes):
        even = [max(min(pair), 0) for pair in widths]
        x = windows.zero_pad(call, x, [(a - p, b - p) for (a, b), p in zip(widths, even)])
        widths = list(zip(even, even))
    return _convolve(call, "Convolution", x, [a for a, _ in widths], len(weights), call.has(2))


@operator("ConvTranspose")
def deconvolution(call: Call) -> Value:
    x, weights = call.input(), call.constant(1)
    stride, _, extent = _window(call, weights.shape[2:])
    extra, given = call.get("output_padding", [0] * len(stride)), call.get("output_shape", None)
    wanted = given[-len(stride) :] if given else [n * s for n, s in zip(x.shape[2:], stride)]
    axes = zip(x.shape[2:], extent, stride, extra, wanted, strict=True)
    cuts = _pads(call, [max(s * (n - 1) + k + e - size, 0) for n, k, s, e, size in axes], bool(given))
    cuts = [(near, far - e) for (near, far), e in zip(cuts, extra)]
    pad, grows = [max(min(pair), 0) for pair in cuts], np.min(cuts) < 0
    outputs = weights.shape[1] * call.get("group", 1)
    y = _convolve(call, "Deconvolution", x, pad, outputs, call.has(2) and not grows)
    y = windows.zero_pad(call, y, [(p - near, p - far) for p, (near, far) in zip(pad, cuts)])
    return call.layer("Bias", y, blobs=[call.weight(2)]) if call.has(2) and grows else y


def _dense(call: Call, x: Tensor, weights: Learned, bias: Learned | None = None) -> Tensor:
    """Along the last axis of `x`. The weights are outputs x inputs."""
    settings: dict[str, Any] = {"num_output": len(weights.array), "weight_filler": RANDOM}
    settings |= {} if bias else {"bias_term": False}
    weights = _in_int8(x.value, weights, settings)
    blobs = [weights, bias] if bias else [weights]
    if len(x.order) == 4 and x.order[3] == 1:  # the channels of an image
        settings["kernel_size"] = [1]
        return x.like(call.layer("Convolution", x.value, blobs=blobs, convolution_param=settings))
    value = call.plain(x)
    if len(x.order) != 2:
        settings["axis"] = -1
    elif (step := value.made_by("Flatten")) and not step.spec.HasField("flatten_param"):
        value = step.bottoms[0]
    return Tensor.of(call.layer("InnerProduct", value, blobs=blobs, inner_product_param=settings))


@operator("Gemm")
def gemm(call: Call) -> Tensor:
    x, stored, alpha = call.tensor(), call.constant(1), call.get("alpha", 1.0)
    x = Tensor(x.value, x.order[::-1]) if call.get("transA", 0) else x
    matrix = stored if call.get("transB", 0) else stored.T
    weights = call.weight(1, None if matrix is stored and alpha == 1 else matrix * alpha)
    if not call.has(2):
        return _dense(call, x, weights)
    if isinstance(bias := call.operand(2), np.ndarray):
        bias = np.asarray(bias * call.get("beta", 1.0))
        if bias.shape[-1:] == (bias.size,) == (len(matrix),):
            return _dense(call, x, weights, Learned(bias))
    else:
        bias = multiply(call, bias, np.array(call.get("beta", 1.0)))
    return add(call, _dense(call, x, weights), bias, learned=True)


@operator("MatMul")
def matmul(call: Call) -> Tensor | Value:
    a, b = call.operand(0), call.operand(1)
    if isinstance(b, np.ndarray) and b.ndim == 2:
        return _dense(call, call.tensor(), Learned(b.T))
    # Caffe has no product of two blobs, so every term is made and then summed.
    left, right = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    shapes = (*a.shape[:-2], *(left or [1]), a.shape[-1], 1), (*b.shape[:-2], 1, a.shape[-1], *(right or [1]))
    factors = [
        x.reshape(shape) if isinstance(x, np.ndarray) else Tensor.of(call.reshape(call.plain(x), shape))
        for x, shape in zip((a, b), shapes)
    ]
    terms = multiply(call, factors[0], factors[1])
    sums = summed(call, terms, [len(terms.shape) - 2])
    return call.reshape(sums.value, terms.shape[:-3] + left + right)


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(call: Call) -> Value:
    x = call.input()
    return call.reduce(x, range(2, len(x.shape)), "MAX" if "Max" in call.operator else "AVE")


@operator("MaxPool", "AveragePool")
def pooling(call: Call) -> Value:
    x, kernel, method = call.input(), call.get("kernel_shape"), "MAX" if "Max" in call.operator else "AVE"
    stride, _, extent = _window(call, kernel)
    if extent != kernel or len(kernel) > 2:
        raise call.unsupported("dilations" if extent != kernel else f"a window of {len(kernel)} axes")
    widths, shape = _sliding_pads(call, x, kernel, stride), x.shape
    if len(kernel) == 1:  # Caffe pools over two axes
        x, kernel, stride, widths = (
            call.reshape(x, (*shape, 1)),
            [*kernel, 1],
            [*stride, 1],
            [*widths, (0, 0)],
        )
    counts = []
    for n, k, s, (near, far) in zip(x.shape[2:], kernel, stride, widths):
        count = (math.ceil if call.get("ceil_mode", 0) else math.floor)((n + near + far - k) / s) + 1
        counts.append(count - (call.get("ceil_mode", 0) and (count - 1) * s >= n + near))
    if min(counts) < 1:
        raise ValueError("the window is larger than the input")
    before, divisors = [near for near, _ in widths], None
    if method == "AVE":
        counted = widths if call.get("count_include_pad", 0) else [(0, 0)] * 2
        divisors = windows.areas(x.shape[2:], kernel, stride, before, counts, counted)
    floors = not call.get("ceil_mode", 0) and all(near == far for near, far in widths)
    y = windows.pool(call, x, method, kernel, stride, before, counts, divisors, means_floor=floors)
    return call.reshape(y, y.shape[: len(shape)])


@operator("Pad")
def pad(call: Call) -> Tensor:
    x, mode, pads = call.tensor(), call.get("mode", "constant"), call.setting(1, "pads")
    fill = np.ravel(call.setting(2, "value", 0.0))[0]
    widths = [(0, 0)] * len(x.shape)
    axes = call.setting(3, "axes", range(len(x.shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[x.order[axis]] = before, after
    if len(widths) < 3 or mode != "constant" or fill or np.any(widths[:2]) or not np.any(widths):
        return x.like(call.pad(x.value, widths, mode, fill))
    y = windows.zero_pad(call, x.value, widths[2:])
    if np.min(widths) >= 0:
        call.scope.padded[y] = x.value, widths[2:]
    return x.like(y)


@operator("Resize", "Upsample")
def resize(call: Call) -> Tensor:
    x = call.tensor()
    if len(x.shape) != 4 or call.get("coordinate_transformation_mode", "") == "tf_crop_and_resize":
        raise call.unsupported("a region, or anything but images")
    matrices = [_resizing(call, x, axis) for axis in range(4)]
    changed = [axis for axis, matrix in enumerate(matrices) if not windows.same(matrix, np.eye(len(matrix)))]
    if any(x.order[axis] < 2 for axis in changed):
        if 0 in changed or {1, 3} <= set(changed):
            raise call.unsupported("a change of the batch or of the channels")
        order = (0, 2, 3, 1) if 1 in changed else (0, 1, 2, 3)
        x = Tensor(call.arranged(x, order), order)
    pair = [matrices[x.order.index(axis)] for axis in (2, 3)]
    factors = [len(matrix) // matrix.shape[1] for matrix in pair]
    if all(windows.same(m, np.eye(m.shape[1]).repeat(f, 0)) for m, f in zip(pair, factors)):
        if factors == [1, 1]:
            return x
        scale = (
            {"scale": factors[0]} if len(set(factors)) == 1 else dict(zip(("scale_h", "scale_w"), factors))
        )
        return x.like(call.layer("Upsample", x.value, upsample_param=scale))
    if all(windows.same(m, windows.bilinear(m.shape[1], len(m), True)) for m in pair):
        return x.like(
            call.layer("Interp", x.value, interp_param={"height": len(pair[0]), "width": len(pair[1])})
        )
    return x.like(windows.resample(call, x.value, *pair))


def _resizing(call: Call, x: Tensor, axis: int) -> np.ndarray:
    """Along one axis, every mode of resizing is a matrix. Resizing the identity gives it."""
    if call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise call.unsupported("keep_aspect_ratio_policy")
    size, old = x.shape[axis], call.opset < 11
    is_sized = not old and call.has(3) and call.constant(3).size > 0
    amounts = call.setting(3 if is_sized else 1 if old else 2, "scales")
    listed = [call.axis(each, x) for each in call.get("axes", range(4))]
    amount = amounts[listed.index(axis)] if axis in listed else None
    if amount in (None, size if is_sized else 1) and axis < 2:
        return np.eye(1)
    amount = amount or (size if is_sized else 1)
    target = np.array([1, size, 1, amount], np.int64) if is_sized else np.array([1, 1, 1, amount], np.float32)
    inputs: dict[str, np.ndarray] = {"x": np.eye(size, dtype=np.float32).reshape(1, size, 1, size)}
    if not old:
        inputs["roi"] = np.empty(0, np.float32)
    inputs |= {"scales": np.empty(0, np.float32), "sizes": target} if is_sized else {"scales": target}
    node = helper.make_node(call.operator, list(inputs), ["y"])
    if call.opset >= 13:  # what is not used must then have no name
        node.input[:] = [name if values.size else "" for name, values in inputs.items()]
    node.attribute.extend(a for a in call.node.attribute if a.name not in ("axes", "scales"))
    if call.opset < 9:
        node.attribute.append(helper.make_attribute("scales", inputs.pop(node.input.pop()).tolist()))
    return call.scope.evaluate(node, list(inputs.values()))[0][0, :, 0].T


@operator("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    x, block = call.input(), call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        x = call.layer("ShuffleChannel", x, shuffle_channel_param={"group": block**2})
    return windows.pixel_shuffle(call, x, block)


@operator("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    x = call.input()
    y = windows.pixel_unshuffle(call, x, call.get("blocksize"))
    return call.layer("ShuffleChannel", y, shuffle_channel_param={"group": x.shape[1]})
