"""Runs an exported model in ONNX Runtime against the net that it came from."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minicaffe import int8
from minicaffe.backends.ops import Shape
from minicaffe.convert.comparing import TOLERANCE, Arrays, difference, fill, forward, sample
from minicaffe.convert.runtime import run
from minicaffe.convert.to_onnx.builder import describe
from minicaffe.convert.to_onnx.model import Exported
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.weights import int8_axis
from minicaffe.graph import Graph, Node
from minicaffe.layers.base import Family
from minicaffe.layers.quantize import grid_of
from minicaffe.net import Net

HALF_TOLERANCE = 0.05
INT8_TOLERANCE = 0.01  # the model has each bias in whole units of its integer sum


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
    for inputs, found in zip(samples, run(exported.model, samples, exported.external)):
        fill(net, inputs)
        wanted = net.forward(exported.outputs)
        errors.append(max(difference(found[name], wanted[blob]) for blob, name in exported.outputs.items()))
    outputs = exported.model.graph.output  # extended for a while, since a copy would double the weights
    hidden = {name for tops in exported.tops for name in tops} - {*trials[0], *exported.outputs.values()}
    outputs.extend(describe(name, None) for name in hidden)
    opened = run(exported.model, samples, exported.external)
    layers = [_by_layer(net, exported, inputs | next(opened)) for inputs in samples]
    del outputs[len(exported.outputs) :]
    return list(map(Agreement, trials, errors, layers))


def verify_half(net: Net, exported: Exported, full: Agreement, spread: float) -> Agreement:
    """Compare the outputs of a float16 model, on inputs of that deviation. `full` is for float32."""
    inputs = {name: values * np.float32(spread) for name, values in sample(net.graph, full.shapes).items()}
    found, wanted = next(run(exported.model, [inputs], exported.external)), forward(net, inputs, net.blobs)
    cure = "minicaffe optimize may help; or leave out --half, or add --no-check"
    for name, values in wanted.items():  # on a CPU the runtime computes in float32, and would not show this
        if (largest := np.abs(values).max(initial=0)) > np.finfo(np.float16).max:
            raise CaffeError(
                f"the blob {quoted(name)} reaches {largest:.3g}, which overflows in float16", help=cure
            )
    error = max(difference(found[name], wanted[blob]) for blob, name in exported.outputs.items())
    layers = [node.layer for node in net.graph.nodes]
    picks = any(x.sized_by_values or x.is_random or x.spec.type == "ArgMax" for x in layers)
    if not (error < HALF_TOLERANCE or picks):
        raise CaffeError(f"in float16 the outputs differ by {error:.3g}", help=cure)
    return full._replace(outputs=error)


def _by_layer(net: Net, exported: Exported, values: Arrays) -> float:
    blobs: Arrays = {}
    worst = 0.0
    for node, names in zip(net.graph.nodes, exported.tops):
        tops = {top: values[name] for top, name in zip(node.tops, names)}
        if node.type not in ("Input", "Split"):
            bottoms = {name: blobs[name] for name in node.bottoms}
            wanted, sizes = (
                _run_layer(net, node, bottoms),
                functools.partial(_usual_sizes, net, node, bottoms),
            )
            for top, found in tops.items():
                right = _rounded(node, bottoms, wanted[top], found)
                worst = max(worst, _check(net.graph, node, top, found, right, sizes))
        blobs |= tops
    return worst


def _run_layer(net: Net, node: Node, bottoms: Arrays) -> Arrays:
    fill(net, bottoms)
    net.forward_range(node.index, node.index)
    return {top: net.blobs[top].data.copy() for top in node.tops}


def _rounded(node: Node, bottoms: Arrays, wanted: np.ndarray, found: np.ndarray) -> np.ndarray:
    """A top as the model should round it. A value halfway between two steps may go to either."""
    if node.type == "Quantize":
        exact, (scale, zero_point) = bottoms[node.bottoms[0]], grid_of(node.layer, "quantize_param")
    elif node.spec.HasField("onnx_rounding"):
        exact, (scale, zero_point) = wanted, grid_of(node.layer, "onnx_rounding")
    else:
        return wanted
    below, above = int8.either_side(exact, scale, zero_point)
    return found.clip(below, above) if found.shape == exact.shape else below


def _usual_sizes(net: Net, node: Node, bottoms: Arrays) -> dict[str, float]:
    """How large the layer's tops are for random values of its first bottom's size.

    Rounding errors are on that scale, even where these values happen to cancel or saturate.
    """
    for name, values in list(bottoms.items())[:1]:
        size = _size(values)
        if node.layer.family == Family.NORMALIZATION:  # a mean is subtracted, and what is left is magnified
            return dict.fromkeys(node.tops, size)
        with contextlib.suppress(CaffeError):  # they may have to be indices
            noise = size * np.random.default_rng(0).standard_normal(values.shape)
            return {top: _size(x) for top, x in _run_layer(net, node, bottoms | {name: noise}).items()}
    return {}


def _size(values: np.ndarray) -> float:
    """The root of the mean square, or 0 if that is not finite."""
    size = math.sqrt(np.square(values, dtype=float).sum() / max(values.size, 1))
    return size if math.isfinite(size) else 0.0


def _check(
    graph: Graph,
    node: Node,
    top: str,
    found: np.ndarray,
    wanted: np.ndarray,
    sizes: Callable[[], dict[str, float]],
) -> float:
    if node.layer.is_random and found.shape == wanted.shape:  # the two draw different masks
        found, wanted = found * (wanted != 0), wanted * (found != 0)
    error = difference(found, wanted)
    if TOLERANCE <= error < math.inf and (size := sizes().get(top)):
        error = min(error, _size(found - wanted) / size or error)
    if error < (TOLERANCE if int8_axis(node.spec) is None else INT8_TOLERANCE):
        return error
    fault = f"differs by {error:.3g}"
    if found.shape != wanted.shape:
        fault = f"is {shape_text(found.shape)}, not {shape_text(wanted.shape)}"
    message = f"this is the first layer that ONNX Runtime computes differently: {quoted(top)} {fault}"
    raise graph.blame(node, CaffeError(message, help="--no-check writes the model all the same"))
