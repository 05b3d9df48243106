"""Finding a model's net, weights, preprocessing and class names."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from minicaffe.data.lists import names_in
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike, resolve
from minicaffe.formats.prototxt import read_net
from minicaffe.graph import Graph
from minicaffe.layers.data import preprocessing_of
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST, NetState
from minicaffe.training import nets, preparation
from minicaffe.training.deploy import deploy_net
from minicaffe.training.folder import RunFolder
from minicaffe.training.models import NET, file_meant
from minicaffe.training.pretrained import weights_for

DEPLOY = "deploy.prototxt"


def find(
    model: PathLike,
    weights: PathLike | None,
    read: Callable[[Path], Document] = read_net,
    flags: Collection[str] = (),
    pretrained: bool = False,
) -> tuple[Document, PathLike, Preprocessing | None]:
    """The net to run, its weights, and the preprocessing of its training if that is known."""
    path = Path(model)
    if pretrained or not os.path.exists(path):
        path = file_meant(path, (NET,))
    if path.is_dir():
        run = RunFolder(path)
        if not run.is_run:
            cure = "give the folder that minicaffe train wrote, or a net and its weights"
            raise CaffeError(f"the folder {quoted(path)} does not hold a training run", help=cure)
        return read(run.file(DEPLOY)), weights or run.weights(), Preprocessing.load(path)
    net = read(path)
    if pretrained and weights is None:
        weights = weights_for(net.message.name)
    if weights is None:
        raise CaffeError(
            f"no weights were given for {quoted(path)}", help="name its .caffemodel file after it"
        )
    recorded = preparation.recorded([weights], net, flags)
    layers = nets.layers_in(net, NetState(phase=TEST))
    if any(nets.is_judge(x) or (nets.is_source(x) and x.type not in ("Input", "DummyData")) for x in layers):
        net, recorded = _deployed(net, recorded)
    return net, weights, recorded or preparation.noted(layers, net.folder, flags)


def _deployed(net: Document, recorded: Preprocessing | None) -> tuple[Document, Preprocessing | None]:
    """A training net without its data layers and losses, and what those data layers do."""
    graph = Graph(net, TEST)
    shapes = {
        top: (1, *shape[1:])
        for node in graph.nodes
        if not node.bottoms
        for top, shape in zip(node.tops, node.top_shapes)
    }
    message = deploy_net(graph.name, nets.layers_in(net, NetState(phase=TEST)), shapes)
    if recorded is None and not graph.inputs:
        recorded = preprocessing_of((node.layer for node in graph.nodes), message.layer[0].top[0])
        for file in (x.spec.transform_param.mean_file for x in graph.nodes if not x.bottoms):
            if file and not recorded.mean_file:  # the record in a converted model names the file
                recorded = dataclasses.replace(recorded, mean_file=resolve(file, net.folder).absolute())
    return Document(message, net.path), recorded


def class_scores(net: Net) -> str | None:
    """The output that has a score for each class, if there is one. A Softmax is the likeliest."""
    makers = {top: node for node in net.graph.nodes for top in node.tops if top in net.outputs}
    shapes = {name: tuple(net.blobs[name].shape) for name in makers}
    vectors = [
        name for name, shape in shapes.items() if len(shape) > 1 and math.prod(shape[1:]) == shape[1] > 1
    ]
    vectors.sort(key=lambda name: makers[name].type == "Softmax")
    return vectors[-1] if vectors else None


def class_names(labels: PathLike | Sequence[str], count: int) -> Sequence[str]:
    """One name for each of `count` classes, from a file with one on each line."""
    if isinstance(labels, str | os.PathLike):
        where, names = quoted(labels), names_in(Path(labels), count)
    else:
        where, names = "labels", list(labels)
    if count and len(names) != count:
        cure = "give one name on each line, in the order of the classes, a detector's background among them"
        raise CaffeError(f"{where} has {len(names)} names, but the net has {count} classes", help=cure)
    return names
