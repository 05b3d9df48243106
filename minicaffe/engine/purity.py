"""Which layers are traced into programs."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from minicaffe.backends.ops import Ops
from minicaffe.graph import Node
from minicaffe.layers.base import Run, as_list
from minicaffe.program.ir import DATA, Address
from minicaffe.program.trace import Tracer, WeightOps


def is_traceable(node: Node, dtype: np.dtype[Any]) -> bool:
    layer = node.layer
    if node.type == "Input":
        return True
    return layer.is_pure and not layer.on_host and (layer.is_built_in or _survives_tracing(node, dtype))


def _survives_tracing(node: Node, dtype: np.dtype[Any]) -> bool:
    """A user's layer may be pure and yet look at values. Then, or if it fails, it is given real arrays."""
    tracer, address = Tracer(dtype, WeightOps(), {}), Address(DATA)
    shapes = [*node.bottom_shapes, *(param.shape for param in node.params)]
    run = Run(cast(Ops, tracer), tracer.input(address, ()), 0, needs=[True] * len(shapes))
    try:
        with tracer.tracing():
            tops, saved = node.layer.forward(run, *(tracer.input(address, shape) for shape in shapes))
            node.layer.backward(run, saved, *(tracer.input(address, top.shape) for top in as_list(tops)))
    except Exception:
        return False
    return True
