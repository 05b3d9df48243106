"""Checks of settings and shapes that many layers make."""

from __future__ import annotations

from operator import attrgetter

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.layers.base import Layer


def positive(layer: Layer, field: str) -> int:
    """The whole number at the dotted path `field`, which must be at least 1."""
    value: int = attrgetter(field)(layer.spec)
    if value < 1:
        group, _, name = field.rpartition(".")
        raise layer.error(field, f"{name} must be at least 1, got {value}", f"set {name} in {group}")
    return value


def wrong_shape(layer: Layer, index: int, shape: Shape, wanted: str, help: str | None = None) -> CaffeError:
    """The error for a bottom whose shape does not do what `wanted` says, as in "have 4 axes"."""
    message = f"bottom {quoted(layer.spec.bottom[index])} is {shape_text(shape)}, but must {wanted}"
    return layer.error(f"bottom.{index}", message, help)


def need_images(layer: Layer, index: int, shape: Shape) -> None:
    if len(shape) != 4:
        raise wrong_shape(layer, index, shape, "have 4 axes (N, C, H, W)")


def need_axes(layer: Layer, index: int, shape: Shape, least: int) -> None:
    if len(shape) < least:
        raise wrong_shape(layer, index, shape, f"have at least {least} {'axis' if least == 1 else 'axes'}")
