"""QuantizeLinear and DequantizeLinear, and checking a net that has them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper

from minicaffe import int8
from minicaffe.convert import comparing, runtime
from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Converted
from minicaffe.convert.from_onnx.call import Call, Tensor, operator
from minicaffe.layers.quantize import grid_of
from minicaffe.net import Net

_SIGNED_OFFSET = 128  # a Quantize layer's levels are unsigned


def _grid(call: Call) -> tuple[float, int]:
    """The scale and the zero point."""
    scale, zero_point = call.constant(1), call.constant(2) if call.has(2) else np.zeros(1)
    if scale.size != 1:
        raise call.unsupported("several scales for one blob")
    return float(scale.item()), int(zero_point.item())


@operator("QuantizeLinear")
def quantize(call: Call) -> Tensor:
    """A Quantize layer dequantizes too. That is undone only if some operator wants the integers."""
    scope, x, name = call.scope, call.tensor(), call.node.output[0]
    declared = helper.tensor_dtype_to_np_dtype(call.get("output_dtype", 0) or TensorProto.UINT8)
    kind = (call.constant(2).dtype if call.has(2) else declared).name
    if kind not in ("uint8", "int8"):
        raise call.unsupported(f"a result of type {kind}")
    scale, zero_point = _grid(call)
    settings = {"scale": scale, "zero_point": zero_point + _SIGNED_OFFSET * (kind == "int8")}
    scope.roundings[name] = y = x.like(call.layer("Quantize", x.value, quantize_param=settings))
    if scope.readers[name] > scope.dequantizers[name]:
        return x.like(call.linear(y.value, 1 / scale, zero_point))
    scope.grids[name] = scale, zero_point
    return y


@operator("DequantizeLinear")
def dequantize(call: Call) -> Tensor:
    x, (scale, zero_point) = call.tensor(), _grid(call)
    applied_scale, applied_zero_point = call.scope.grids.get(call.node.input[0], (1, 0))
    return x.like(call.linear(x.value, scale / applied_scale, (applied_zero_point - zero_point) * scale))


def without_roundings(model: Converted) -> Converted:
    net = copy.deepcopy(model.net)
    for layer in net.layer:
        if layer.type == "Quantize":
            layer.type = "Power"
            layer.ClearField("quantize_param")
    return model._replace(net=net)


def runtime_levels(model: onnx.ModelProto, roundings: Mapping[str, Tensor], inputs: Arrays) -> Arrays:
    """For the top of each Quantize layer, the levels from 0 to 255 that ONNX Runtime chooses."""
    opened, known = copy.deepcopy(model), {output.name for output in model.graph.output}
    made = [name for node in model.graph.node for name in node.output if name in roundings]
    opened.graph.output.extend(helper.make_empty_tensor_value_info(x) for x in made if x not in known)
    results, levels = next(runtime.run(opened, [inputs], optimize=False)), {}
    for name in made:
        (value, order), q = roundings[name], results[name]
        unsigned = q.astype(np.int32) + _SIGNED_OFFSET * (q.dtype == np.int8)
        levels[value.name] = unsigned.transpose(np.argsort(order))
    return levels


def forward_with_ties(net: Net, inputs: Arrays, blobs: Iterable[str], levels: Arrays) -> Arrays:
    """A pass in which a value halfway between two levels goes to the one in `levels`.

    Otherwise one such tie would cause others in every later layer, and hide any small fault.
    """
    comparing.fill(net, inputs)
    net.reshape()
    start = 0
    for node in net.graph.nodes:
        if node.type == "Quantize" and node.tops[0] in levels:
            net.forward_range(start, node.index)
            exact, (scale, zero_point) = (
                net.blobs[node.bottoms[0]].data,
                grid_of(node.layer, "quantize_param"),
            )
            below, above = int8.either_side(exact, scale, zero_point)
            theirs = int8.dequantize(levels[node.tops[0]], np.float32(scale), zero_point)
            net.blobs[node.tops[0]].data[...] = theirs.clip(below, above)
            start = node.index + 1
    if start < len(net.layers):
        net.forward_range(start, len(net.layers) - 1)
    return {name: np.array(net.blobs[name].data) for name in blobs}
