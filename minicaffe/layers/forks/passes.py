"""A count of forward passes, for layers that change as training goes on."""

from __future__ import annotations

from minicaffe.backends.ops import Array
from minicaffe.layers.base import Run


def count_pass(run: Run) -> Array:
    """How many passes came before this one. It is kept as the layer's state, so a snapshot has it."""
    earlier = run.ops.zeros((1,)) if run.state is None else run.state[0]
    run.state = [earlier + 1]
    return earlier
