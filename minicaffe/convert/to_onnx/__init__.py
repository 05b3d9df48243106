"""Export to ONNX."""

from __future__ import annotations

import json
from pathlib import Path

import onnx
from onnx import helper

from minicaffe.backends.ops import Shape
from minicaffe.convert.comparing import TOLERANCE
from minicaffe.convert.to_onnx import preparing, storing
from minicaffe.convert.to_onnx.builder import GraphBuilder
from minicaffe.convert.to_onnx.checking import Agreement, verify, verify_half
from minicaffe.convert.to_onnx.model import Exported, build
from minicaffe.convert.to_onnx.sizes import Sizes
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.layers.exporting import Value
from minicaffe.layers.quantize import refuse_quantized
from minicaffe.net import Net

__all__ = ["TOLERANCE", "export"]


def export(
    net: Net,
    path: PathLike,
    check: bool = True,
    steps: Preprocessing | None = None,
    prepare: bool = False,
    half: bool = False,
) -> tuple[Exported, list[Agreement]]:
    """Write a TEST net as a model. With `check`, only if ONNX Runtime agrees with the net.

    `steps` go into its metadata, and with `prepare` into its graph too. With `half` it computes in float16.
    """
    if half:
        refuse_quantized((node.spec for node in net.graph.nodes), "exported in float16")
    with atomic_write(path) as file:
        sizes = Sizes(net.graph)
        declared = {name: tuple(net.blobs[name].shape) for name in net.inputs}
        exported = build(net, sizes)
        agreements = verify(net, exported, sizes.trials()) if check else []
        if half:
            exported.model, exported.external = storing.halved(exported.bare, exported.constants)
            if check:
                agreements = [verify_half(net, exported, agreements[0], preparing.spread(steps))]
        for name, shape in declared.items():  # the check tried others
            net.blobs[name].reshape(*shape)
        net.reshape()
        notes = preparing.metadata(steps, prepare) if steps else {}
        notes["input_shapes"] = json.dumps(declared)
        if prepare:
            _put_in_front(exported.model, steps, declared)
        helper.set_model_props(exported.model, notes)
        if exported.external:
            storing.save_external(exported.model, exported.external, Path(path))
        file.write(exported.model.SerializeToString())
    return exported, agreements


def _put_in_front(model: onnx.ModelProto, steps: Preprocessing | None, declared: dict[str, Shape]) -> None:
    if steps is None or len(declared) != 1:
        raise CaffeError("only the preprocessing of a net with one input of images can be built in")
    ((name, shape),), graph, b = declared.items(), model.graph, GraphBuilder()
    b.scope = "preprocessing"
    taken = {each for node in graph.node for each in (*node.input, *node.output)}
    image = next(each for each in ("image", "image_bytes", b.fresh("image").name) if each not in taken)
    preparing.prepared(b, Value(b, image), steps, shape[1:])
    b.nodes[-1].output[0] = name
    for node in reversed(b.nodes):
        graph.node.insert(0, node)
    storing.attach(model, b.constants)
    batch = graph.input[0].type.tensor_type.shape.dim[0]
    dims = [batch.dim_param or batch.dim_value, "image_height", "image_width", 3]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(image, onnx.TensorProto.UINT8, dims))
