"""Blobs that the caller fills."""

from __future__ import annotations

from minicaffe.backends.ops import Shape
from minicaffe.layers.base import Run, Source
from minicaffe.layers.registry import register


@register("Input")
class Input(Source):
    """Tops that the caller fills. `shape` is given once for each top, once for all, or not at all."""

    keeps_tops = True

    def shapes(self) -> list[Shape]:
        shapes, count = [tuple(shape.dim) for shape in self.spec.input_param.shape], len(self.spec.top)
        if len(shapes) not in (0, 1, count):
            message = f"there are {len(shapes)} shapes for {count} tops"
            raise self.error("input_param.shape", message, "give one shape, or one for each top")
        return shapes if len(shapes) == count else (shapes or [()]) * count

    def forward(self, run: Run) -> tuple[list[None], None]:
        return [None] * len(self.spec.top), None
