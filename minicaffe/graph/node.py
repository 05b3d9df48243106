"""One layer in its place in a net."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from minicaffe.backends.ops import Shape
from minicaffe.blob import check_size, is_within_limits
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.layers.base import Layer, Param
from minicaffe.proto.caffe_pb2 import LayerParameter

Version = tuple[int, int]  # a node's index and which of its tops: one value of a blob


@dataclass(eq=False)
class Node:
    spec: LayerParameter  # with the bottoms renamed for any Split, and the phase filled in
    origin: int | None  # its index among the file's layers; None for an added Split
    index: int = 0
    layer: Layer = None  # type: ignore[assignment]  # only in a static graph with errors can it stay None
    bottoms: list[str] = field(default_factory=list)
    tops: list[str] = field(default_factory=list)
    bottom_ids: list[int] = field(default_factory=list)  # blobs, which in-place layers share
    top_ids: list[int] = field(default_factory=list)
    sources: list[Version] = field(default_factory=list)
    bottom_shapes: list[Any] = field(default_factory=list)  # None where unknown
    top_shapes: list[Any] = field(default_factory=list)
    params: list[Param] = field(default_factory=list)
    owners: list[tuple[int, int]] = field(
        default_factory=list
    )  # the node and place of each blob's first sharer
    lr_mults: list[float] = field(default_factory=list)
    decay_mults: list[float] = field(default_factory=list)
    loss_weights: list[float] = field(default_factory=list)
    runs_backward: bool = False
    needs: list[bool] = field(default_factory=list)  # a diff, for each bottom and then each parameter

    def __post_init__(self) -> None:
        self.name: str = self.spec.name
        self.type: str = self.spec.type

    def accept(self, shapes: list[Shape]) -> None:
        """Take bottoms of these shapes, and work out the tops' and the parameters'."""
        self.top_shapes, self.params = self._shapes_for(shapes)
        self.bottom_shapes = shapes

    def infer(self, shapes: list[Shape], held: list[Shape]) -> tuple[list[Shape], list[Shape]]:
        """The tops' and the parameters' shapes for these bottoms. The parameters must be `held` in theirs."""
        tops, params = (
            (self.top_shapes, self.params) if shapes == self.bottom_shapes else self._shapes_for(shapes)
        )
        wanted_shapes = [param.shape for param in params]
        for part, (param, shape) in enumerate(() if wanted_shapes == held else zip(params, held)):
            is_shared = self.owners[part] != (self.index, part)  # the owner may shape it otherwise
            if param.shape != shape and not (is_shared and math.prod(shape) == math.prod(param.shape)):
                bottoms, wanted = " and ".join(map(shape_text, shapes)), shape_text(param.shape)
                message = f"blob {part} is {shape_text(shape)}, but a bottom of {bottoms} needs {wanted}"
                raise CaffeError(message, help="give the net an input of the size that it was built for")
        return tops, wanted_shapes

    def _shapes_for(self, shapes: list[Shape]) -> tuple[list[Shape], list[Param]]:
        tops = self.layer.shapes(*shapes)
        tops = tops if isinstance(tops, list) else [tops]
        params = self.layer.params(*shapes)
        if len(tops) != len(self.tops):
            raise CaffeError(
                f"it has {len(self.tops)} tops, but with these settings makes {len(tops)}", field=("top",)
            )
        for name, shape in zip(self.tops, tops):
            if not is_within_limits(shape):
                check_size(f"top {quoted(name)}", shape)
        for index, param in enumerate(() if params is self.params else params):
            if not is_within_limits(param.shape):
                check_size(f"blob {index}", param.shape)
        return tops, params
