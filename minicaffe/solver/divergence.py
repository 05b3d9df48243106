"""Finding where NaN or infinity came from."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.errors import CaffeError, quoted
from minicaffe.graph import Node
from minicaffe.net import Net

# Weights can go bad without the loss showing it, as under MAX pooling.
WEIGHT_CHECK_INTERVAL = 200


class Diverged(CaffeError):
    """Training met NaN or infinity. Earlier snapshots are untouched."""


def _is_finite(values: Any) -> bool:
    values = np.asarray(values)
    return math.isfinite(values.min(initial=0)) and math.isfinite(values.max(initial=0))


def _error(net: Net, node: Node, what: str, iteration: int) -> CaffeError:
    cure = (
        "lower base_lr, or set clip_gradients, and check how the data is scaled"
        if node.bottoms
        else "check the data"
    )
    message = f"training has diverged: {what} first held NaN or infinity, at iteration {iteration}"
    return net.graph.blame(node, Diverged(message, help=cure))


def check_weights(net: Net, iteration: int) -> None:
    for node, place, blob in net.parameters.learnable:
        if not _is_finite(blob.peek()):
            raise _error(net, node, f"its blob {place}", iteration)


def explain_loss(net: Net, iteration: int) -> CaffeError:
    """The error for a loss that is not finite, which names the first layer that was not."""
    state, nodes = net.engine.state, net.graph.nodes
    for node in nodes:
        for place, blob in enumerate(state.params[node.index]):
            # BatchNorm's statistics follow from its bottom, which has been looked at.
            if node.params[place].learned and not _is_finite(blob.peek()):
                return _error(net, node, f"its blob {place}", iteration)
        for name, top in zip(node.tops, net.engine.tops_of(node)):
            if not _is_finite(top):
                return _error(net, node, f"its top {quoted(name)}", iteration)
    return _error(net, next(node for node in nodes if any(node.loss_weights)), "its weighted loss", iteration)
