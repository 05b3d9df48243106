"""The solver's update as a program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends import rules
from minicaffe.backends.ops import Shape
from minicaffe.program.ir import (
    HISTORY,
    NORM,
    PARAM,
    PARAM_DIFF,
    RATES,
    SECOND_HISTORY,
    Address,
    Origin,
    Value,
)
from minicaffe.program.trace import Tracer, WeightOps


class Learner(NamedTuple):
    """A parameter that the update moves. Its settings' rate and decay are yet to be scheduled."""

    node: int
    part: int
    name: str
    shape: Shape
    settings: rules.Update


def lower_update(
    learners: Sequence[Learner], frozen: Sequence[Learner], dtype: np.dtype[Any], iter_size: int, clip: float
) -> tuple[Tracer, dict[Address, Value]]:
    """The ops, and what they leave at each address. `frozen` parameters count only for clipping."""
    t, results = Tracer(dtype, WeightOps(), {}), {}
    with t.tracing():
        rates, scale = t.input(Address(RATES), (2,), np.dtype(np.float64)), np.array(1 / iter_size, dtype)
        gradients = [t.input(Address(PARAM_DIFF, p.node, p.part), p.shape) for p in (*learners, *frozen)]
        if clip >= 0 and gradients:
            gradients = list(map(t.materialize, gradients))
            norm = np.sqrt(sum(map(t.squared_norm, gradients)))
            scale, results[Address(NORM)] = (
                t.xp.where(norm > clip, clip / norm, 1) * (1 / iter_size),
                norm.value,
            )
        for (node, part, name, shape, settings), gradient in zip(learners, gradients):
            t.origin = Origin(node, name)
            kinds = (HISTORY, SECOND_HISTORY)[: rules.HISTORY_LENGTH[settings.rule]]
            weights, *history = (t.input(Address(kind, node, part), shape) for kind in (PARAM, *kinds))
            weights, change, *history = t.update(settings, rates, scale, weights, gradient, history)
            # As in Caffe, the diff is left holding the change. SGD's is its history.
            change = history[0] if settings.rule == rules.SGD else change
            for kind, new in zip((PARAM, PARAM_DIFF, *kinds), (weights, change, *history)):
                results[Address(kind, node, part)] = new.value
    return t, results
