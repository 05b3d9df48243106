"""A whole net as an ONNX model."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import onnx
from onnx import helper

from minicaffe.convert.comparing import Arrays
from minicaffe.convert.to_onnx.builder import OPSET, GraphBuilder, describe
from minicaffe.convert.to_onnx.sizes import Sizes
from minicaffe.convert.to_onnx.storing import attach
from minicaffe.errors import CaffeError
from minicaffe.layers.base import as_list
from minicaffe.layers.exporting import Value
from minicaffe.layers.quantize import grid_of
from minicaffe.net import Net


@dataclass
class Exported:
    model: onnx.ModelProto
    outputs: dict[str, str]  # the model's name for each of the net's
    tops: list[list[str]]  # the model's names for each layer's tops
    external: Arrays  # the constants that are too large to be in the model
    bare: onnx.ModelProto  # the model without any constants
    constants: Arrays


def build(net: Net, sizes: Sizes) -> Exported:
    graph, b = net.graph, GraphBuilder()
    silenced = [name for node in graph.nodes if node.type == "Silence" for name in node.bottoms]
    results = graph.outputs or silenced
    if not graph.inputs or not results:
        raise CaffeError(
            "the net needs an input and an output to be exported", help="give its deploy prototxt"
        )
    net.require_weights()
    blobs = {name: Value(b, name) for name in graph.inputs}
    tops = []
    for node, layer in zip(graph.nodes, net.layers):
        if node.type != "Input":
            b.scope, b.bottom_shapes = node.name, node.bottom_shapes
            inputs = [blobs[name] for name in node.bottoms] + [param.data for param in layer.blobs]
            try:
                made = as_list(node.layer.to_onnx(b, *inputs))
                if node.spec.HasField("onnx_rounding"):
                    made = [b.rounded(top, *grid_of(node.layer, "onnx_rounding")) for top in made]
            except CaffeError as error:
                raise graph.blame(node, error) from None
            blobs |= zip(node.tops, made)
        tops.append([blobs[name].name for name in node.tops])

    # A blob's last value takes its name, unless an input has that already.
    outputs = {name: f"{name}_out" if name in graph.inputs else name for name in results}
    names = {name: name for name in graph.inputs}
    for blob, name in outputs.items():
        if blobs[blob].name in names:
            blobs[blob] = blobs[blob].op("Identity")
        names[blobs[blob].name] = name
    for blob, value in blobs.items():
        if blob not in graph.inputs and blob not in outputs:
            names.setdefault(value.name, blob)
    for onnx_node in b.nodes:
        for ends in onnx_node.input, onnx_node.output:
            ends[:] = [names.get(name, name) for name in ends]

    body = helper.make_graph(
        b.nodes,
        graph.name or "net",
        [describe(name, sizes.declared(name)) for name in graph.inputs],
        [describe(name, sizes.declared(blob)) for blob, name in outputs.items()],
    )
    bare = helper.make_model_gen_version(
        body, producer_name="minicaffe", opset_imports=[helper.make_opsetid("", OPSET)]
    )
    model, tops = copy.deepcopy(bare), [[names.get(name, name) for name in layer] for layer in tops]
    return Exported(model, outputs, tops, attach(model, b.constants), bare, b.constants)
