"""Checking a converted net against its source, on random inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.graph import Graph
from minicaffe.net import Net

TOLERANCE = 1e-4
Arrays = dict[str, np.ndarray]


def compare(
    found: Arrays,
    source: Callable[[Arrays], Arrays],
    inputs: Arrays,
    whose: str,
    tolerance: float = TOLERANCE,
) -> float:
    """The largest relative error of `found`, against `source` on `inputs`. Raises if it is too large."""
    wanted = source(inputs)
    errors = {name: difference(found[name], wanted[name]) for name in found}
    if suspects := [name for name, error in errors.items() if not error < tolerance]:
        # A net may magnify rounding errors. If so, the source disagrees as much with itself.
        noise = np.random.default_rng(1)
        nudged = source({k: x * noise.normal(1, 1e-6, x.shape).astype(x.dtype) for k, x in inputs.items()})
        for name in suspects:
            fault = f"differs from {whose} by {errors[name]:.3g}"
            if found[name].shape != wanted[name].shape:
                fault = f"is {shape_text(found[name].shape)}, and {whose} is {shape_text(wanted[name].shape)}"
            elif errors[name] < min(10 * difference(nudged[name], wanted[name]), 0.1):
                continue
            raise CaffeError(f"the output {quoted(name)} {fault}", help="--no-check writes it all the same")
    return max(errors.values(), default=0)


def forward(net: Net, inputs: Arrays, blobs: Iterable[str]) -> Arrays:
    fill(net, inputs)
    net.forward()
    return {name: np.array(net.blobs[name].data) for name in blobs}


def fill(net: Net, arrays: Arrays) -> None:
    for name, array in arrays.items():
        net.blobs[name].reshape(*array.shape)
        net.blobs[name].data[...] = array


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
