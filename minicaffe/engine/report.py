"""What a net says about itself in the log."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends import limits
from minicaffe.engine.state import NetState
from minicaffe.errors import CaffeError
from minicaffe.graph import Graph, Node
from minicaffe.graph.params import lacks_filler, zero_weights_warning
from minicaffe.log import logger
from minicaffe.proto.caffe_pb2 import TRAIN
from minicaffe.synced_array import SyncedArray


def log_structure(graph: Graph) -> None:
    """Caffe's account of building a net, which log parsers read."""
    size = 0
    for node in graph.nodes:
        logger.info("Creating Layer %s", node.name)
        for name in node.bottoms:
            logger.info("%s <- %s", node.name, name)
        for name, blob in zip(node.tops, node.top_ids):
            logger.info("%s -> %s%s", node.name, name, " (in-place)" if blob in node.bottom_ids else "")
        logger.info("Setting up %s", node.name)
        for shape, weight in zip(node.top_shapes, node.loss_weights):
            logger.info("Top shape: %s(%d)", "".join(f"{n} " for n in shape), math.prod(shape))
            if weight:
                logger.info("    with loss weight %g", weight)
            size += 4 * math.prod(shape)
        logger.info("Memory required for data: %d", size)
    for node in reversed(graph.nodes):
        logger.info(
            "%s %s backward computation.", node.name, "needs" if node.runs_backward else "does not need"
        )
    for name in graph.outputs:
        logger.info("This network produces output %s", name)
    logger.info("Network initialization done.")


def log_warning(warning: CaffeError) -> None:
    logger.warning("%s", warning.render("warning"), stacklevel=2)


def review(state: NetState) -> None:
    """Say, once for each kind, what is suspect in the weights that a net is about to run with."""
    graph = state.graph
    found: dict[str, list[tuple[Node, CaffeError]]] = {}
    for node, blobs in zip(graph.nodes, state.params):
        known = len(node.layer.warnings)
        node.layer.review(*(blob.data_slot.peek for blob in blobs))
        if (
            graph.phase == TRAIN
            and graph.has_loss
            and lacks_filler(node)
            and not blobs[0].data_slot.peek().any()
        ):
            node.layer.warnings.append(zero_weights_warning())
        for warning in node.layer.warnings[known:]:
            found.setdefault(warning.message, []).append((node, warning))
    for (node, warning), *others in found.values():
        warning.message += f" (and so with {len(others)} more)" if others else ""
        log_warning(graph.blame(node, warning))


def check_memory(graph: Graph, itemsize: int) -> None:
    """Refuse a net whose blobs and weights alone exceed the memory allowed, before allocating any."""
    if (allowed := limits.memory()) is None:
        return
    sizes = {
        blob: shape
        for node in graph.nodes
        if node.type != "Split"
        for blob, shape in zip(node.top_ids, node.top_shapes)
    }
    weights = {owner: param.shape for node in graph.nodes for owner, param in zip(node.owners, node.params)}
    needed = itemsize * sum(map(math.prod, [*sizes.values(), *weights.values()]))
    if needed > allowed:
        message = (
            f"the net needs at least {needed / 2**30:.1f} GiB, "
            f"and this machine or container has {allowed / 2**30:.1f} GiB"
        )
        raise CaffeError(message, help="use a smaller batch or input; iter_size keeps the effective batch")


def _magnitude(synced: SyncedArray) -> float:
    values = synced.peek()
    return float(np.abs(values).mean()) if values.size else 0.0


def log_forward(state: NetState, node: Node) -> None:
    for name, blob in zip(node.tops, node.top_ids):
        logger.info(
            "    [Forward] Layer %s, top blob %s data: %g",
            node.name,
            name,
            _magnitude(state.blobs[blob].data_slot),
        )
    for place, param in enumerate(state.params[node.index]):
        logger.info(
            "    [Forward] Layer %s, param blob %d data: %g", node.name, place, _magnitude(param.data_slot)
        )


def log_backward(state: NetState, node: Node) -> None:
    inputs = [(f"bottom blob {name}", state.blobs[blob]) for name, blob in zip(node.bottoms, node.bottom_ids)]
    inputs += [(f"param blob {place}", blob) for place, blob in enumerate(state.params[node.index])]
    for (label, blob), needed in zip(inputs, node.needs):
        if needed:
            logger.info("    [Backward] Layer %s, %s diff: %g", node.name, label, _magnitude(blob.diff_slot))
