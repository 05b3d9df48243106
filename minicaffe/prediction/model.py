"""Finding a model's net, weights, preprocessing and class names."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minicaffe.backends.ops import Shape
from minicaffe.data.lists import lines_of
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.data.tables import read_npy
from minicaffe.data.transform import Transform
from minicaffe.errors import CaffeError, quoted
from minicaffe.formats.blobs import read_blob
from minicaffe.formats.document import Document
from minicaffe.formats.paths import PathLike
from minicaffe.formats.prototxt import read_net
from minicaffe.graph import Graph
from minicaffe.layers.data import preprocessing_of
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter, NetState
from minicaffe.training import nets
from minicaffe.training.deploy import deploy_net
from minicaffe.training.folder import RunFolder

DEPLOY = "deploy.prototxt"


def find(
    model: PathLike, weights: PathLike | None, read: Callable[[Path], Document] = read_net
) -> tuple[Document, PathLike, Preprocessing | None]:
    """The net to run, its weights, and the preprocessing of its training if that is known."""
    path = Path(model)
    if path.is_dir():
        run = RunFolder(path)
        if not run.is_run:
            cure = "give the folder that minicaffe train wrote, or a net and its weights"
            raise CaffeError(f"the folder {quoted(path)} does not hold a training run", help=cure)
        return read(run.file(DEPLOY)), weights or run.newest_weights(), Preprocessing.load(path)
    net = read(path)
    if weights is None:
        raise CaffeError(
            f"no weights were given for {quoted(path)}", help="name its .caffemodel file after it"
        )
    recorded = _recorded(path, Path(weights))
    layers = nets.layers_in(net, NetState(phase=TEST))
    if any(nets.is_judge(x) or (nets.is_source(x) and x.type not in ("Input", "DummyData")) for x in layers):
        net, recorded = _deployed(net, recorded)
    return net, weights, recorded or _noted(layers, net.folder)


def _noted(layers: list[LayerParameter], folder: Path) -> Preprocessing | None:
    """The mean and scale that a deploy net's Input layer may carry."""
    for layer in layers:
        if layer.type == "Input" and layer.HasField("transform_param"):
            transform = Transform(layer.transform_param, False, folder)
            return Preprocessing(mean=transform.mean, scale=float(transform.scale))
    return None


def _recorded(net: Path, weights: Path) -> Preprocessing | None:
    """Of the run that wrote the weights or the net, if they still lie in its folder."""
    run = RunFolder(weights.parent)
    if not (run.is_run and weights.name.startswith(f"{run.record.snapshot_prefix}_iter_")):
        run = RunFolder(net.parent)
        if not (run.is_run and net == run.file(DEPLOY)):
            return None
    return Preprocessing.load(run.path)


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
    return Document(message, net.path), recorded


def preprocessing(
    recorded: Preprocessing | None,
    declared: Shape,
    size: int | Sequence[int] | None = None,
    crop: int | None = None,
    order: str | None = None,
    mean: PathLike | ArrayLike | None = None,
    scale: float | None = None,
) -> Preprocessing:
    """Training's steps, or else those of Caffe's data layers, with the given ones in their place."""
    channels = declared[0] if len(declared) == 3 and declared[0] in (1, 3) else 3
    given: dict[str, Any] = {"crop": crop, "order": order and order.upper(), "scale": scale}
    given["mean"] = None if mean is None else _mean(mean)
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("order", "BGR") not in ("BGR", "RGB"):
        raise CaffeError(f'order must be "BGR" or "RGB", not {quoted(order)}')
    if size is not None:
        sides = np.ravel(size).tolist()
        if sides != [0] and (len(sides) not in (1, 2) or min(sides) < 1):
            raise CaffeError("size must be a side, or a height and a width, or 0 to keep each image's own")
        given |= {"size": (sides[0], sides[-1]) if sides[0] else None, "shape": None}
    known = recorded or Preprocessing()
    if known.trained_on is None or (known.trained_on == "numbers" and scale is not None):
        own: dict[str, Any] = {
            "channels": channels,
            "shape": None if crop else declared,
            "trained_on": None,
            "order": "BGR",
        }
        return dataclasses.replace(known, **own | given)
    steps = dataclasses.replace(known, **given)
    told = dataclasses.replace(known, order=known.order or steps.order)
    if known.trained_on == "pixels" and (
        str(steps) != str(told) or _listed(steps.mean) != _listed(known.mean)
    ):
        logger.warning("The flags depart from training, whose images were %s.", known)
    return steps


def _listed(mean: np.ndarray | None) -> list[float]:
    return [] if mean is None else mean.ravel().tolist()


def _mean(mean: PathLike | ArrayLike) -> np.ndarray:
    if isinstance(mean, str | os.PathLike):
        mean = read_npy(Path(mean)) if Path(mean).suffix == ".npy" else read_blob(mean)
    values = np.array(mean, np.float32)
    if values.ndim < 2:
        return values.ravel()
    if any(size != 1 for size in values.shape[:-3]):
        raise CaffeError("the mean must be one image, of channels x height x width")
    return values.reshape((1, *values.shape)[-3:])


def class_names(labels: PathLike | Sequence[str], count: int) -> Sequence[str]:
    """One name for each of `count` classes, from a file with one on each line."""
    if isinstance(labels, str | os.PathLike):
        where, names = quoted(labels), [line for _, line in lines_of(Path(labels))]
        if len(names) != count:  # "#" may be a class too, where the net reads text
            names = [name for name in names if not name.startswith("#")]
    else:
        where, names = "labels", list(labels)
    if count and len(names) != count:
        cure = "give one name on each line, in the order of the classes, a detector's background among them"
        raise CaffeError(f"{where} has {len(names)} names, but the net has {count} classes", help=cure)
    return names
