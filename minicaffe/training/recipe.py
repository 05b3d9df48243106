"""What the fine-tuning flags write into a net: frozen layers, augmentation, balance and label smoothing."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.formats.document import Document
from minicaffe.graph import Graph, Node
from minicaffe.layers.data import Transformed
from minicaffe.layers.feed import Feed
from minicaffe.proto.caffe_pb2 import AugmentationParameter, LayerParameter, NetState
from minicaffe.training import nets
from minicaffe.training.completion import Completed
from minicaffe.training.options import AUGMENTATIONS, BACKBONE, Options

# For a fine-tuned classifier that came without a loss.
DEFAULT_AUGMENTATION = ["flip"]
DEFAULT_SMOOTHING = 0.1
IMBALANCE = 3  # the ratio of the largest class to the smallest that is reported


def apply(done: Completed, options: Options, state: NetState) -> None:
    """Change `done.net`, as it is in the training `state`, and add to the notes."""
    suggests = done.fine_tunes and done.added_loss
    smoothing = DEFAULT_SMOOTHING if suggests and options.label_smoothing is None else options.label_smoothing
    if not (done.supply or options.freeze or options.augment or options.balance or smoothing is not None):
        return
    net = done.net = done.net.moved(copy.deepcopy(done.net.message), {})
    graph = nets.outline(net, state)
    if graph.errors:  # the solver will report them
        return
    source = next((node for node in graph.nodes if isinstance(node.layer, Transformed)), None)
    if options.freeze:
        done.notes.append(_freeze(net, graph, options.freeze))
    is_suited = (
        source and _takes_pictures(source) and not _layer(net, source).transform_param.HasField("mirror")
    )
    if kinds := options.augment or (DEFAULT_AUGMENTATION if suggests and is_suited else []):
        if source is None:
            cure = "it needs --data with images, or a Data or ImageData layer"
            raise CaffeError("this net's data layer cannot be augmented", help=cure)
        if isinstance(source.layer, Feed) and source.layer.has_maps and "flip" in kinds:
            raise CaffeError("flip would move the pixels, but not the maps of labels that go with them")
        done.notes += _augment(_layer(net, source), kinds)
    losses = [_layer(net, node) for node in graph.nodes if node.type == "SoftmaxWithLoss"]
    if not losses and (smoothing or options.balance == "weights"):
        raise CaffeError(
            "label smoothing and class weights need a SoftmaxWithLoss layer, and the net has none"
        )
    for loss in losses if smoothing is not None else ():
        loss.loss_param.label_smoothing = smoothing or 0
    if smoothing:
        done.notes.append(f"Smoothed the labels by {smoothing:g}.")
    done.notes += _balance(net, graph, source, options.balance)


def _layer(net: Document, node: Node) -> LayerParameter:
    layer: LayerParameter = net.message.layer[node.origin]
    return layer


def _takes_pictures(source: Node) -> bool:
    layer = source.layer
    return isinstance(layer, Feed) and layer.takes_pictures and not layer.has_maps


def _freeze(net: Document, graph: Graph, last: str) -> str:
    """Up to the last layer whose name is `last`, or begins with it and a separator."""
    nodes = [node for node in graph.nodes if node.origin is not None]
    weighted = [place for place, node in enumerate(nodes) if node.layer.weight_filler is not None]
    named = [
        place
        for place, node in enumerate(nodes)
        if node.name.startswith(last) and not node.name[len(last) :][:1].isalnum()
    ]
    if not named and (last != BACKBONE or not weighted):
        cure = did_you_mean(last, [node.name for node in nodes]) or "minicaffe summary lists the layers"
        raise CaffeError(f"--freeze: the net has no layer {quoted(last)}", help=cure)
    end = named[-1] + 1 if named else weighted[-1]
    while end < len(nodes) and nodes[end].tops and nodes[end].tops == nodes[end].bottoms:  # its BatchNorm
        end += 1
    if not any(node.params for node in nodes[end:]):
        raise CaffeError(f"--freeze {last} leaves nothing to train", help="name an earlier layer")
    frozen = [node for node in nodes[:end] if node.params]
    for node in frozen:
        layer = _layer(net, node)
        for place in range(len(node.params)):
            param = layer.param[place] if place < len(layer.param) else layer.param.add()
            param.lr_mult = param.decay_mult = 0
        if node.type == "BatchNorm":
            layer.batch_norm_param.use_global_stats = True
    return f"Froze the {len(frozen)} layers with weights up to {quoted(nodes[end - 1].name)}."


def _augment(layer: LayerParameter, kinds: Sequence[str]) -> list[str]:
    transform, param = layer.transform_param, AugmentationParameter()
    amounts = {}
    for name, _, amount in (kind.partition("=") for kind in kinds if kind != "none"):
        amounts[name] = float(amount) if amount else AUGMENTATIONS[name]
    if "crop" in amounts:
        param.min_area, param.max_aspect = amounts["crop"], 4 / 3
    if "rotate" in amounts:
        param.rotation = amounts["rotate"]
    if "color" in amounts:
        param.brightness = param.contrast = param.saturation = amounts["color"]
        param.hue = amounts["color"] / 10
    if "erase" in amounts:
        param.erasing = amounts["erase"]
    if layer.HasField("transform_param"):
        transform.ClearField("mirror")
        transform.ClearField("augment_param")
    if "flip" in amounts:
        transform.mirror = True
    if param.ListFields():
        transform.augment_param.CopyFrom(param)
    return [f"Augmenting by {', '.join(kinds)}; --augment changes that."] if amounts else []


def _balance(net: Document, graph: Graph, source: Node | None, way: str | None) -> list[str]:
    feed = source.layer if source and isinstance(source.layer, Feed) else None
    counts = feed.class_counts() if feed else np.empty(0)
    if not (source and feed and len(counts) > 1):
        if way not in (None, "none"):
            raise CaffeError("--balance needs --data whose items each have one class")
        return []
    if way:
        _layer(net, source).feed_param.balanced = way == "sampling"
    for node in graph.nodes if way else ():
        if node.type == "SoftmaxWithLoss":
            param, classes = _layer(net, node).loss_param, node.bottom_shapes[0][node.spec.softmax_param.axis]
            param.ClearField("weight_by_label_freqs")
            param.ClearField("class_weighting")
            if way == "weights":  # their mean over the items is 1
                shares = np.pad(counts, (0, max(classes - len(counts), 0))) * np.count_nonzero(counts)
                param.weight_by_label_freqs = True
                param.class_weighting.extend(
                    np.where(shares, counts.sum() / np.maximum(shares, 1), 0).tolist()
                )
    names = list(feed.param.class_name) or list(map(str, range(len(counts))))
    present = np.flatnonzero(counts)
    rare, common = present[counts[present].argmin()], counts.argmax()
    notes = []
    if empty := [quoted(name) for name, count in zip(feed.param.class_name, counts) if not count]:
        notes.append(
            f"There is nothing to train on for {', '.join(empty[:10])}{', ...' * (len(empty) > 10)}."
        )
    if counts[common] >= IMBALANCE * counts[rare]:
        cures = {
            "sampling": "Every class is drawn equally often.",
            "weights": "The loss weighs every class alike.",
        }
        cure = cures.get(way or "", "--balance sampling or --balance weights makes up for that.")
        sizes = " and ".join(f"{quoted(names[each])} has {counts[each]:,} items" for each in (rare, common))
        notes.append(f"The classes are imbalanced: {sizes}. {cure}")
    return notes
