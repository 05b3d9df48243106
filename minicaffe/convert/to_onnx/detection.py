"""Exporters for the layers of SSD, Faster R-CNN and R-FCN."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.convert.to_onnx.builder import END, LOWEST, Builder, Node, Value, exports, unsupported
from minicaffe.proto.caffe_pb2 import PriorBoxParameter


def _grid(b: Builder, cells: Value) -> Value:
    """The (x, y) of each cell of a feature map, row by row."""
    size = cells.shape(2)
    rows, columns = (b.count_to(length) for length in size.split(0, 2))
    planes = (line.op("Expand", size).reshape(-1, 1) for line in (columns, rows.unsqueeze(1)))
    return b.concat(list(planes), 1)


def _moved(b: Builder, boxes: Value, deltas: Value, inclusive: int) -> Value:
    (low, high), (shift, growth) = boxes.split(-1, 2), deltas.split(-1, 2)
    size = high - low + float(inclusive)
    centre, half = low + size * 0.5 + shift * size, growth.op("Exp") * size * 0.5
    return b.concat([centre - half, centre + half], -1)


def _best(b: Builder, scores: Value, limit: int) -> list[Value]:
    """The `limit` highest of each row, or all if it is negative, and their places."""
    return b.ops("TopK", 2, scores, scores.shape(-1).op("Min", END if limit < 0 else limit), axis=-1)


def _suppress(b: Builder, boxes: Value, scores: Value, inclusive: int, *limits: float) -> Value:
    """The (row, place) of each survivor. `limits` are the most to keep, the overlap, and the least score."""
    low, high = boxes.split(-1, 2)
    # ONNX would turn a box with crossed corners round. Caffe's forks give it no area.
    spans = b.concat([low, (high + float(inclusive)).op("Max", low)], -1)
    return b.op("NonMaxSuppression", spans, scores.unsqueeze(1), *([limit] for limit in limits)).take(
        [0, 2], 1
    )


@exports("PriorBox")
def prior_box(b: Builder, node: Node, cells: Value, image: Value) -> Value:
    layer, settings = node.layer, node.spec.prior_box_param
    extent = b.value(
        np.array(layer.image_size, float) if layer.image_size else image.shape().take([3, 2]).floats()
    )
    step = layer.step or extent / cells.shape().take([3, 2]).floats()
    centres = (_grid(b, cells).unsqueeze(1, 2) + layer.offsets) * step
    halves = np.array(layer.sizes)[:, None] / 2
    boxes = b.concat([(centres - halves) / extent, (centres + halves) / extent], -1)
    variances = b.op("Expand", list(settings.variance) or 0.1, boxes.shape())
    return b.concat([boxes.op("Clip", 0.0, 1.0) if settings.clip else boxes, variances], 0).reshape(1, 2, -1)


@exports("DetectionOutput")
def detection_output(
    b: Builder, node: Node, offsets: Value, scores: Value, priors: Value, *image: Value
) -> Value:
    layer, settings = node.layer, node.spec.detection_output_param
    if layer.nms.eta != 1:
        raise unsupported("suppression with an eta below 1", "detection_output_param", "nms_param", "eta")
    items, classes = scores.shape(0, 1), layer.classes
    boxes = _decode(b, node, offsets.reshape(0, -1, layer.locations, 4).transpose(0, 2, 1, 3), priors, *image)

    # Each (image, class) is a row of its best boxes, so that the survivors can be read off in order.
    scores = scores.reshape(0, -1, classes).transpose(0, 2, 1)
    scores = scores + np.where(np.arange(classes) == settings.background_label_id, -math.inf, 0)[:, None]
    scores, places = _best(b, scores, layer.top_k)
    boxes = boxes.op("GatherND", places.reshape(0, layer.locations, -1, 1), batch_dims=2)
    scores, boxes = scores.op("Flatten", axis=2), boxes.reshape(items * classes, -1, 4)
    limits = np.iinfo(np.int32).max, layer.nms.nms_threshold, max(layer.least, LOWEST)
    survivors = _suppress(b, boxes, scores, layer.inclusive, *limits)
    nothing = b.full(-math.inf, scores.shape())
    kept = nothing.op("ScatterND", survivors, scores.op("GatherND", survivors))
    if settings.keep_top_k >= 0:
        best, places = _best(b, kept.reshape(items, -1), settings.keep_top_k)
        kept = nothing.reshape(items, -1).op("ScatterElements", places, best, axis=1).reshape(scores.shape())

    found = (kept > -math.inf).op("NonZero").transpose(1, 0)
    row = found.slice(1, 0, 1)
    columns = [(row / classes).floats(), row.op("Mod", classes).floats()]
    rows = b.concat([*columns, scores.op("GatherND", found).unsqueeze(1), boxes.op("GatherND", found)], 1)
    blanks = b.concat([b.count_to(items).unsqueeze(1), b.full(-1.0, items, 6)], 1)
    blanks = blanks.op("Slice", [0], b.where(found.shape(0, 1) > 0, 0, items))
    return b.concat([rows, blanks], 0).unsqueeze(0, 1)


def _decode(b: Builder, node: Node, offsets: Value, priors: Value, *image: Value) -> Value:
    settings, inclusive = node.spec.detection_output_param, node.layer.inclusive
    priors, variances = priors.take(0).reshape(2, -1, 4).split(0, 2)
    deltas = offsets if settings.variance_encoded_in_target else offsets * variances
    if settings.code_type == PriorBoxParameter.CENTER_SIZE:
        boxes = _moved(b, priors, deltas, inclusive)
    elif settings.code_type == PriorBoxParameter.CORNER_SIZE:
        boxes = priors + deltas * (
            priors.take([2, 3, 2, 3], -1) - priors.take([0, 1, 0, 1], -1) + float(inclusive)
        )
    else:
        boxes = priors + deltas
    if not settings.clip:
        return boxes
    return boxes.op("Max", 0.0).op(
        "Min", image[0].shape().take([3, 2, 3, 2]).floats() - 1.0 if inclusive else 1.0
    )


@exports("Proposal")
def proposal(b: Builder, node: Node, scores: Value, deltas: Value, image: Value) -> list[Value]:
    layer, settings, image = node.layer, node.layer.settings, image.reshape(-1)
    shifts = _grid(b, scores).take([[0, 1, 0, 1]], 1) * float(settings.feat_stride)
    boxes = _moved(b, (shifts + layer.anchors).reshape(-1, 4), deltas.transpose(0, 2, 3, 1).reshape(-1, 4), 1)
    boxes = boxes.op("Max", 0.0).op("Min", image.take([1, 0, 1, 0]) - 1.0)
    low, high = boxes.split(-1, 2)
    scale = image.take([3, 2] if layer.native and math.prod(node.bottom_shapes[2]) > 3 else [2])
    spare = (high - low + 1.0 - scale * float(settings.min_size)).op("ReduceMin", axes=[1], keepdims=0)
    foreground = scores.slice(1, len(layer.anchors)).transpose(0, 2, 3, 1).reshape(1, -1)
    foreground = b.where(spare >= 0.0, foreground, 0.0 if layer.native else -math.inf)
    foreground, places = _best(b, foreground, settings.pre_nms_topn)
    boxes = boxes.take(places)
    kept = _suppress(b, boxes, foreground, 1, settings.post_nms_topn, settings.nms_thresh, LOWEST)
    tops = [boxes.op("GatherND", kept).op("Pad", [0, 1, 0, 0])]
    if len(node.tops) > 1:
        tops.append(foreground.op("GatherND", kept).unsqueeze(*[] if layer.native else [1]))
    return tops


@exports("ROIPooling")
def roi_pooling(b: Builder, node: Node, x: Value, regions: Value) -> Value:
    scale = node.spec.roi_pooling_param.spatial_scale
    return x.op("MaxRoiPool", regions.reshape(-1, 5), pooled_shape=node.layer.size, spatial_scale=scale)


@exports("PSROIPooling")
def psroi_pooling(b: Builder, node: Node, x: Value, regions: Value) -> Value:
    """Each bin's mean, as a product with the weights of its rows and of its columns."""
    layer, bins = node.layer, node.layer.size[0]
    images, corners = regions.reshape(-1, 5).split(1, 2, [1, 4])
    x0, y0, x1, y1 = (corners.op("Sign") * (corners.op("Abs") + 0.5).op("Floor")).split(1, 4)

    def weights(first: Value, last: Value, axis: int) -> Value:
        first, last = first * layer.scale, (last + 1.0) * layer.scale
        cuts = (first + (last - first).op("Max", 0.1) / float(bins) * np.arange(bins + 1.0)).unsqueeze(2)
        pixels = b.count_to(x.shape(axis, axis + 1))
        inside = (pixels >= cuts.slice(1, 0, -1).op("Floor")) & (pixels < cuts.slice(1, 1).op("Ceil"))
        counted = inside.floats()
        return counted / counted.op("ReduceSum", [2]).op("Max", 1.0)

    planes = x.reshape(0, layer.channels, bins, bins, x.shape(2))
    lines = planes.op("Einsum", weights(x0, x1, 3), equation="ncijhw,rjw->rncijh")
    means = lines.op("Einsum", weights(y0, y1, 2), equation="rncijh,rih->rncij")
    return means.op("GatherND", images.ints(), batch_dims=1)
