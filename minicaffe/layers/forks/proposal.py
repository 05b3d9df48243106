"""Faster R-CNN's region proposals."""

from __future__ import annotations

import math
import re

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_images, wrong_shape
from minicaffe.layers.exporting import LOWEST, Builder, Value
from minicaffe.layers.forks import boxes, onnx_boxes
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN, ProposalParameter


@register("Proposal")
class Proposal(Layer):
    """Moves anchor boxes by the predicted deltas, and keeps the best that do not overlap. From Faster R-CNN.

    The bottoms, for one image, are scores (1 x 2A x H x W), deltas (1 x 4A x H x W) and the image's
    (height, width, scale). A cell has an anchor for each `ratio` (by default 0.5, 1, 2) and `scale`
    (8, 16, 32). The best `pre_nms_topn` go through suppression, and at most `post_nms_topn` come out, as
    rows of (0, x0, y0, x1, y1). A second top gives their scores.

    It also stands in for the Python layer `rpn.proposal_layer` when that module is absent, and then
    follows that layer's `param_str` and rounding.
    """

    bottom_count = (3, 3)
    top_count = (1, 2)
    on_host = True
    sized_by_values = True

    def setup(self) -> None:
        self.native = self.spec.type != "Python"
        self.settings = settings = self.spec.proposal_param if self.native else self.python_settings()
        ratios, scales = np.array(settings.ratio or (0.5, 1, 2)), np.array(settings.scale or (8, 16, 32))
        counts = settings.feat_stride, settings.base_size, settings.pre_nms_topn, settings.post_nms_topn
        if not all(0 < value < math.inf for value in (*ratios, *scales, *counts)):
            field = "proposal_param" if self.native else "python_param.param_str"
            raise self.error(field, "strides, sizes, ratios, scales and counts must be positive")
        rounded = boxes.round_half_away if self.native else np.round
        widths = rounded(np.sqrt(settings.base_size**2 / ratios))
        sizes = np.stack([widths, rounded(widths * ratios)], -1)[:, None] * scales[:, None]
        centre, reach = (settings.base_size - 1) / 2, (sizes.reshape(-1, 2) - 1) / 2
        self.anchors = np.concatenate([centre - reach, centre + reach], 1)

    def python_settings(self) -> ProposalParameter:
        """The same settings, from a YAML mapping of names to numbers or lists of them."""
        settings = ProposalParameter()
        if self.phase == TRAIN:
            settings.pre_nms_topn, settings.post_nms_topn = 12000, 2000
        _, *parts = re.split(r"""(\w+)['"]?\s*:""", self.spec.python_param.param_str)
        for name, text in zip(parts[::2], parts[1::2]):
            numbers = [float(number) for number in re.findall(r"\d{0,9}\.?\d{1,9}", text)]
            if name == "feat_stride" and len(numbers) == 1 and numbers[0] < 1 << 16:
                settings.feat_stride = int(numbers[0])
            elif name in ("scales", "ratios") and numbers:
                getattr(settings, name[:-1]).extend(numbers)
            else:
                message = f"the built-in proposal layer cannot use {quoted(name)} as given"
                cure = "it reads feat_stride, scales and ratios; for more, put your rpn module on PYTHONPATH"
                raise self.error("python_param.param_str", message, cure)
        return settings

    def shapes(self, scores: Shape, deltas: Shape, image: Shape) -> list[Shape]:
        need_images(self, 0, scores)
        count = len(self.anchors)
        for index, shape, each in (0, scores, 2), (1, deltas, 4):
            if shape != (wanted := (1, each * count, *scores[2:])):
                why = f"the layer takes one image, with {each} channels for each of its {count} anchors"
                raise wrong_shape(self, index, shape, f"be {shape_text(wanted)}", why)
        if math.prod(image) < 3:
            raise wrong_shape(self, 2, image, "hold the image's height, width and scale")
        most = min(self.settings.post_nms_topn, self.settings.pre_nms_topn, count * scores[2] * scores[3])
        tops: list[Shape] = [(most, 5), (most,) if self.native else (most, 1)]
        return tops[: len(self.spec.top)]

    def forward(
        self, run: Run, scores: np.ndarray, deltas: np.ndarray, image: np.ndarray
    ) -> tuple[list[np.ndarray], None]:
        settings, image = self.settings, image.ravel()
        rows, columns = np.indices(scores.shape[2:]).reshape(2, -1, 1) * settings.feat_stride
        anchors = (np.stack([columns, rows, columns, rows], -1) + self.anchors).astype(deltas.dtype)
        corners = boxes.moved(anchors.reshape(-1, 4), np.moveaxis(deltas, 1, -1).reshape(-1, 4), 1)
        corners = corners.clip(0, image[[1, 0, 1, 0]] - 1)
        scale = image[[3, 2]] if self.native and len(image) > 3 else image[2]
        large = (boxes.sides(corners, 1) >= settings.min_size * scale).all(axis=1)
        foreground = np.moveaxis(scores[:, len(self.anchors) :], 1, -1).ravel() * large
        candidates = np.arange(len(large)) if self.native else np.flatnonzero(large)
        best = boxes.ranked(foreground, candidates, settings.pre_nms_topn)
        overlap, limit = settings.nms_thresh, settings.post_nms_topn
        best = best[boxes.kernels().suppress(corners[best], np.zeros_like(best), overlap, 1, 1, limit)]
        tops = [np.pad(corners[best], ((0, 0), (1, 0))), foreground[best if self.native else best[:, None]]]
        return tops[: len(self.spec.top)], None

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        return np.resize([*image[-2:], 1, 1], shape) if bottom == 2 else None

    def to_onnx(self, b: Builder, scores: Value, deltas: Value, image: Value) -> list[Value]:
        settings, image = self.settings, image.reshape(-1)
        shifts = onnx_boxes.grid(b, scores).take([[0, 1, 0, 1]], 1) * float(settings.feat_stride)
        boxes = onnx_boxes.moved(
            b, (shifts + self.anchors).reshape(-1, 4), deltas.transpose(0, 2, 3, 1).reshape(-1, 4), 1
        )
        boxes = boxes.op("Max", 0.0).op("Min", image.take([1, 0, 1, 0]) - 1.0)
        low, high = boxes.split(-1, 2)
        scale = image.take([3, 2] if self.native and math.prod(b.bottom_shapes[2]) > 3 else [2])
        spare = (high - low + 1.0 - scale * float(settings.min_size)).op("ReduceMin", axes=[1], keepdims=0)
        foreground = scores.slice(1, len(self.anchors)).transpose(0, 2, 3, 1).reshape(1, -1)
        foreground = b.where(spare >= 0.0, foreground, 0.0 if self.native else -math.inf)
        foreground, places = onnx_boxes.best(b, foreground, settings.pre_nms_topn)
        boxes = boxes.take(places)
        kept = onnx_boxes.suppress(
            b, boxes, foreground, 1, settings.post_nms_topn, settings.nms_thresh, LOWEST
        )
        tops = [boxes.op("GatherND", kept).op("Pad", [0, 1, 0, 0])]
        if len(self.spec.top) > 1:
            tops.append(foreground.op("GatherND", kept).unsqueeze(*[] if self.native else [1]))
        return tops
