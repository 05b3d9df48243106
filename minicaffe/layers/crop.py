"""Layers that keep a box out of a blob."""

from __future__ import annotations

from typing import Any

from minicaffe.backends.ops import Array, Shape
from minicaffe.errors import quoted, shape_text
from minicaffe.layers.base import Layer, Run
from minicaffe.layers.checks import need_axes, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.geometry import Footprint
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import LayerParameter

Region = tuple[slice, ...]


class Cropping(Layer):
    """The part of the first bottom that `region` names."""

    def region(self, *bottoms: Any, **_: Any) -> Region:
        raise NotImplementedError

    def shapes(self, *bottoms: Shape) -> Shape:
        return tuple(span.stop - span.start for span in self.region(*bottoms))

    def forward(self, run: Run, *bottoms: Array) -> tuple[Array, tuple[Shape, Region]]:
        region = self.region(*(bottom.shape for bottom in bottoms))
        return bottoms[0][region], (bottoms[0].shape, region)

    def backward(self, run: Run, saved: tuple[Shape, Region], dy: Array) -> list[Array]:
        return [run.ops.pad_into(dy, *saved)]


@register("Crop")
class Crop(Cropping):
    """Crops the first bottom to the size of the second, on the axes from `axis` on.

    There is one `offset` for all those axes, one for each, or none, which means 0. The old type `CROP`
    computes its offsets from the layers below, so that the two bottoms line up.
    """

    bottom_count = (2, 2)

    def setup(self) -> None:
        if self.spec.crop_param.computed_offset:  # the graph clears it once it has written the offsets in
            message = "the offsets cannot be computed: no crop lines the two bottoms up"
            cure = (
                "they must come from one blob, at one scale; or give crop_param { offset } in a modern layer"
            )
            raise self.error("type", message, cure)

    def region(self, x: Shape, like: Shape) -> Region:
        axis = self.axis(self.spec.crop_param.axis, x, "crop_param.axis")
        need_axes(self, 1, like, len(x))
        offsets, count = list(self.spec.crop_param.offset) or [0], len(x) - axis
        if len(offsets) not in (1, count):
            message = f"there are {len(offsets)} offsets for {count} cropped axes"
            raise self.error("crop_param.offset", message, "give one for all, or one for each")
        starts = [0] * axis + offsets * (count // len(offsets))
        region = tuple(slice(start, start + size) for start, size in zip(starts, x[:axis] + like[axis:]))
        for index, span in enumerate(region):
            if span.stop > x[index]:
                reference = f"{quoted(self.spec.bottom[1])} ({shape_text(like)})"
                wanted = f"be large enough on axis {index} to hold {reference} at offset {span.start}"
                raise wrong_shape(self, 0, x, wanted)
        return region

    def to_onnx(self, b: Builder, x: Value, like: Value) -> Value:
        region = self.region(*b.bottom_shapes)
        axis = self.spec.crop_param.axis % len(region)
        starts = [span.start for span in region[axis:]]
        return x.op("Slice", starts, like.shape(axis) + starts, list(range(axis, len(region))))

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        offsets = spec.crop_param.offset or [0]
        return Footprint(spec.crop_param.axis - 1, pad=tuple(-offset for offset in offsets), bottoms=1)
