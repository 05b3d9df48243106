"""Questions about a net's message, and small changes to it, that training needs before the net is built."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from minicaffe.errors import CaffeError, MissingData
from minicaffe.formats.document import Document
from minicaffe.formats.paths import resolve
from minicaffe.graph import Graph
from minicaffe.graph.wiring import is_included
from minicaffe.inspection.summary import summarize, totals
from minicaffe.layers.base import Source
from minicaffe.layers.registry import layer_class, layer_type_list
from minicaffe.proto.caffe_pb2 import LayerParameter, NetState


def layers_in(net: Document, state: NetState) -> list[LayerParameter]:
    state = NetState(phase=state.phase, level=state.level, stage=[*net.message.state.stage, *state.stage])
    return [layer for layer in net.message.layer if is_included(layer, state)]


def is_loss(layer: LayerParameter) -> bool:
    if layer.loss_weight:
        return any(layer.loss_weight)
    return layer.type in layer_type_list() and layer_class(layer.type).is_loss


def is_judge(layer: LayerParameter) -> bool:
    """Whether the layer compares its first bottom with the truth in its others."""
    return layer.type in ("Accuracy", "DetectionEvaluate") or layer.type.endswith("Loss") or is_loss(layer)


def is_source(layer: LayerParameter) -> bool:
    return not layer.bottom and layer.type != "Parameter"


def fragment_input(layers: Sequence[LayerParameter]) -> str | None:
    """The first bottom of layers that were pasted without any that brings data in. Else None."""
    if any(map(is_source, layers)):
        return None
    return next((bottom for layer in layers for bottom in layer.bottom), None)


def outline(net: Document, state: NetState) -> Graph:
    """The net's wiring and shapes, as far as they can be known without running any of it."""
    return Graph(net, state.phase, state.level, list(state.stage), static=True)


def intake(graph: Graph) -> tuple[int, int | None]:
    """The net's batch size, and how many items its data has, if that can be known."""
    for node in graph.nodes:
        if is_source(node.spec) and node.top_shapes and node.top_shapes[0]:
            return max(node.top_shapes[0][0], 1), node.layer.item_count() if isinstance(
                node.layer, Source
            ) else None
    return 64, None


def step_flops(graph: Graph) -> int:
    """Of one training step, whose backward pass costs two forward ones. 0 if it cannot be known."""
    return 3 * (totals(summarize(graph))["flops"] or 0)


def unused_name(net: Any, wanted: str) -> str:
    taken = {name for layer in net.layer for name in (layer.name, *layer.top, *layer.bottom)}
    names = itertools.chain([wanted], (f"{wanted}{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def with_batch_size(net: Document, state: NetState, size: int) -> Document:
    """`net`, with that many items in each batch that enters it in `state`."""
    changed = net.moved(copy.deepcopy(net.message), {})
    found = False
    for layer in filter(is_source, layers_in(changed, state)):
        for shape in layer.input_param.shape:
            shape.dim[:1], found = [size], True
        for param in _messages_of(layer):
            if hasattr(param, "batch_size"):
                param.batch_size, found = size, True
    if not found:
        message = "--batch-size cannot be applied, because no data layer of this net has a batch_size"
        raise CaffeError(message, help="change the size in the net file")
    return changed


def anchored(net: Document) -> Any:
    """The net's message with absolute paths to its data, so that it works from another folder."""
    message = copy.deepcopy(net.message)
    for param in itertools.chain.from_iterable(map(_messages_of, message.layer)):
        for name in "source", "mean_file", "root_folder", "label_map_file", "name_size_file":
            if path := getattr(param, name, ""):
                with suppress(MissingData):
                    # Caffe joins a root folder to a file's name without adding a slash.
                    setattr(param, name, f"{resolve(path, net.folder).absolute()}{'/' * path.endswith('/')}")
    return message


def _messages_of(layer: LayerParameter) -> Iterator[Any]:
    return (value for field, value in layer.ListFields() if field.name.endswith("_param"))
