"""Runs an exported model in ONNX Runtime against the net that it came from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx

from minicaffe.backends import thread_count
from minicaffe.backends.ops import Shape
from minicaffe.convert.to_onnx.builder import describe
from minicaffe.convert.to_onnx.model import Exported
from minicaffe.errors import CaffeError, printable, quoted, shape_text
from minicaffe.graph import Graph, Node
from minicaffe.net import Net

TOLERANCE = 1e-4
Arrays = dict[str, np.ndarray]


class Agreement(NamedTuple):
    """The largest relative errors on one input."""

    shapes: dict[str, Shape]
    outputs: float
    layers: float  # of any one layer, given the bottoms that it has in the model


def verify(net: Net, exported: Exported, trials: list[dict[str, Shape]]) -> list[Agreement]:
    """Compare on a random input of each of these shapes, and raise at the first layer that differs.

    It is the layers that decide. Outputs can agree by being empty or saturated; and they can differ though
    every layer is right, when a tie in a pooling mask or between two boxes magnifies a rounding error.
    """
    samples = [sample(net.graph, shapes) for shapes in trials]
    errors = []
    for inputs, found in zip(samples, run(exported.model, samples)):
        _set(net, inputs)
        wanted = net.forward(exported.outputs)
        errors.append(max(difference(found[name], wanted[blob]) for blob, name in exported.outputs.items()))
    outputs = exported.model.graph.output  # extended for a while, since a copy would double the weights
    hidden = {name for tops in exported.tops for name in tops} - {*trials[0], *exported.outputs.values()}
    outputs.extend(describe(name, None) for name in hidden)
    opened = run(exported.model, samples)
    layers = [_by_layer(net, exported, inputs | next(opened)) for inputs in samples]
    del outputs[len(exported.outputs) :]
    return list(map(Agreement, trials, errors, layers))


def run(model: onnx.ModelProto, samples: list[Arrays]) -> Iterator[Arrays]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    options.enable_cpu_mem_arena = False  # it would keep a second copy of every blob
    options.log_severity_level = 4  # its errors come as exceptions too
    names = [output.name for output in model.graph.output]
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        for inputs in samples:
            yield dict(zip(names, session.run(names, inputs)))
    except Exception as error:  # its exceptions have no common base; their text names the layer
        raise CaffeError(f"ONNX Runtime cannot run the model: {printable(str(error))}") from None


def _by_layer(net: Net, exported: Exported, values: Arrays) -> float:
    blobs: Arrays = {}
    worst = 0.0
    for index, (node, names) in enumerate(zip(net.graph.nodes, exported.tops)):
        tops = {top: values[name] for top, name in zip(node.tops, names)}
        if node.type not in ("Input", "Split"):
            _set(net, {name: blobs[name] for name in node.bottoms})
            net._forward(index, index)
            for top, found in tops.items():
                worst = max(worst, _check(net.graph, node, top, found, net.blobs[top].data))
        blobs |= tops
    return worst


def _check(graph: Graph, node: Node, top: str, found: np.ndarray, wanted: np.ndarray) -> float:
    if node.layer.is_random and found.shape == wanted.shape:  # the two draw different masks
        found, wanted = found * (wanted != 0), wanted * (found != 0)
    error = difference(found, wanted)
    if error < TOLERANCE:
        return error
    fault = f"differs by {error:.3g}"
    if found.shape != wanted.shape:
        fault = f"is {shape_text(found.shape)}, not {shape_text(wanted.shape)}"
    message = f"this is the first layer that ONNX Runtime computes differently: {quoted(top)} {fault}"
    raise graph.blame(node, CaffeError(message, help="--no-check writes the model all the same"))


def difference(found: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the error, relative to that of `wanted`. Equal infinities and NaNs agree."""
    if found.shape != wanted.shape:
        return math.inf
    with np.errstate(all="ignore"):
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    if error < TOLERANCE:  # the rest is slower, and needed only for zeros and for huge or special values
        return float(error)
    finite = np.isfinite(found) & np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    found, wanted = found[finite].astype(float), wanted[finite].astype(float)
    return float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-30))


def _set(net: Net, arrays: Arrays) -> None:
    for name, array in arrays.items():
        net.blobs[name].reshape(*array.shape)
        net.blobs[name].data[...] = array


def sample(graph: Graph, shapes: dict[str, Shape]) -> Arrays:
    """Random inputs, each of the kind that the layers reading it expect."""
    random = np.random.default_rng(0)
    inputs: Arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    first = next(iter(shapes.values()))
    origins = {name: name for name in shapes}
    for node in graph.nodes:
        for position, name in enumerate(map(origins.get, node.bottoms)):
            if name is None:
                continue
            if node.type in ("Split", "Reshape", "Flatten"):
                origins |= dict.fromkeys(node.tops, name)
            elif (values := node.layer.sample(random, position, shapes[name], first)) is not None:
                inputs[name] = values
    return {name: np.asarray(values, np.float32) for name, values in inputs.items()}
