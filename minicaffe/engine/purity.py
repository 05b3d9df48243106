"""Which layers are traced into programs."""

from __future__ import annotations

import itertools
from typing import Any, cast

import numpy as np

from minicaffe import backends
from minicaffe.backends.ops import Array, Ops
from minicaffe.graph import Node
from minicaffe.layers.base import Run, as_list
from minicaffe.program.interpreter import Interpreter
from minicaffe.program.ir import DATA, Address
from minicaffe.program.passes import eliminate_dead_code
from minicaffe.program.trace import Tracer, WeightOps


def is_traceable(node: Node, dtype: np.dtype[Any]) -> bool:
    layer = node.layer
    if node.type == "Input":
        return True
    return layer.is_pure and not layer.on_host and (layer.is_built_in or _survives_tracing(node, dtype))


def _survives_tracing(node: Node, dtype: np.dtype[Any]) -> bool:
    """Whether its trace gives what its code gives on real arrays, which it might look at or write into."""
    ops, tracer, random = backends.host(dtype), Tracer(dtype, WeightOps(), {}), np.random.default_rng(0)
    shapes = [*node.bottom_shapes, *(param.shape for param in node.params), *node.top_shapes]
    arrays = [ops.key(0, 0, 0), *(np.asarray(random.uniform(-3, 3, shape), dtype) for shape in shapes)]
    for part in node.layer.fixed_bottoms:  # labels, for which only 0 is sure to be in range
        if part < len(node.bottoms):
            arrays[1 + part][...] = 0
    tensors = [tracer.input(Address(DATA), shape) for shape in [(), *shapes]]
    try:
        with tracer.tracing():
            values = list(map(tracer.value, _both_passes(node, cast(Ops, tracer), *tensors)))
            inputs = {tensor.value: array for tensor, array in zip(tensors, arrays)}
            traced = Interpreter(ops).run(eliminate_dead_code(tracer.ops, values), inputs)
            found = [np.array(ops.materialize(traced[value])) for value in values]
            wanted = list(map(ops.materialize, _both_passes(node, ops, *arrays)))
            return all(itertools.starmap(_agree, zip(found, wanted, strict=True)))
    except Exception:
        return False


def _both_passes(node: Node, ops: Ops, key: Array, *arrays: Array) -> list[Array]:
    """The tops and the gradients, given the inputs and then the tops' diffs."""
    count = len(arrays) - len(node.tops)
    run = Run(ops, key, 0, needs=[True] * count)
    tops, saved = node.layer.forward(run, *arrays[:count])
    gradients = node.layer.backward(run, saved, *arrays[count:])
    return [x for x in (*as_list(tops), *as_list(gradients)) if x is not None]


def _agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    return np.shape(wanted) == found.shape and np.allclose(found, wanted, 1e-4, 1e-5, equal_nan=True)
