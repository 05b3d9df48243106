"""Export to ONNX."""

from __future__ import annotations

import copy

from minicaffe.convert.to_onnx.checking import TOLERANCE, Agreement, verify
from minicaffe.convert.to_onnx.model import Exported, build
from minicaffe.convert.to_onnx.sizes import Sizes
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.formats.prototxt import read_net
from minicaffe.graph import Graph
from minicaffe.layers.forks.proposal import Proposal
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST

__all__ = ["TOLERANCE", "export", "read_without_python"]


def read_without_python(path: PathLike) -> Document:
    """The net with nothing left for it to import: a Python layer is either built in, or refused."""
    document = read_net(path)
    graph, net = Graph(document, TEST, static=True), copy.deepcopy(document.message)
    for node in graph.nodes:
        if node.type == "Python" and node.origin is not None:
            if not isinstance(node.layer, Proposal):
                raise graph.blame(node, node.layer.onnx_refusal())
            settings = net.layer[node.origin].python_param
            settings.module, settings.layer = Proposal.__module__, Proposal.__name__
    return document.edited(net, list(range(len(net.layer))))


def export(net: Net, path: PathLike, check: bool = True) -> tuple[Exported, list[Agreement]]:
    """Write a TEST net as a model. With `check`, only if ONNX Runtime agrees with the net."""
    with atomic_write(path) as file:
        sizes = Sizes(net.graph)
        exported = build(net, sizes)
        agreements = verify(net, exported, sizes.trials()) if check else []
        file.write(exported.model.SerializeToString())
    return exported, agreements
