"""A net's preprocessing as metadata, and as operators in front of the net."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.preprocessing import Preprocessing
from minicaffe.errors import CaffeError, shape_text
from minicaffe.layers.exporting import Builder, Value

_LUMA = np.array([4899, 9617, 1868], np.float32) / (1 << 14)


def metadata(steps: Preprocessing, built_in: bool) -> dict[str, str]:
    entries = {"classes": json.dumps(steps.classes, ensure_ascii=False)} if steps.classes else {}
    takes_images = steps.trained_on != "numbers"
    if not takes_images and steps.mean is None and steps.std is None and steps.scale == 1 and not steps.crop:
        return entries
    fields: dict[str, Any] = {"built_in": built_in, "images": takes_images, "order": steps.order}
    fields["description"] = str(steps) if takes_images else "arrays of numbers"
    fields["size"] = steps.shape[1:] if steps.shape else steps.size
    fields |= {name: getattr(steps, name) for name in ("crop_fraction", "crop", "mean", "std", "scale")}
    return entries | {"preprocessing": json.dumps(fields, default=np.ndarray.tolist)}


def spread(steps: Preprocessing | None) -> float:
    """About how far the net's inputs lie from their mean."""
    if steps is None or steps.trained_on == "numbers":
        return 1
    return 64 * steps.scale / (1 if steps.std is None else float(steps.std.mean()))


def prepared(b: Builder, image: Value, steps: Preprocessing, declared: Shape) -> Value:
    """The net's input, from RGB images of bytes, N x H x W x 3, of any one size."""
    steps.refuse_unknown_images()
    if not images.is_image_shape(declared):
        raise CaffeError(f"the net takes items of {shape_text(declared)}, which are not images")
    x = image.floats().transpose(0, 3, 1, 2)
    if declared[0] == 1:
        x = b.op("Conv", x, _LUMA.reshape(1, 3, 1, 1)).op("Round")
    elif steps.channels == 1:
        x = b.op("Conv", x, np.tile(_LUMA.reshape(1, 3, 1, 1), (3, 1, 1, 1))).op("Round")
    elif steps.order == "BGR":
        x = x.take([2, 1, 0], 1)
    sizes = [size for size in (steps.size, steps.shape and steps.shape[1:]) if size]
    for size in sizes[:-1] if steps.crop_fraction else dict.fromkeys(sizes):
        x = x.op("Resize", None, None, b.sizes(x.shape(0, 2), *size), mode="linear").op("Round")
    if steps.crop_fraction and sizes:
        sides = np.array([int(side / steps.crop_fraction + 1e-3) for side in sizes[-1]], np.float32)
        own = x.shape(2).floats()
        whole = (own * (sides / own).op("ReduceMax") + 1e-3).op("Floor")
        for axis in 1, 0:
            x = _bicubic(
                b, x, axis, own.slice(0, axis, axis + 1), whole.slice(0, axis, axis + 1), sizes[-1][axis]
            )
    if steps.crop:
        sides = np.array(steps.crop_sides, np.int64)
        start = (x.shape(2) - sides) / 2
        x = x.op("Slice", start, start + sides, [2, 3])
    if (mean := steps.transform.mean_for(declared)) is not None:
        x = x - mean
    return x * np.asarray(steps.transform.gain(declared))


def _bicubic(b: Builder, x: Value, axis: int, old: Value, new: Value, kept: int) -> Value:
    """The middle `kept` of `new` rows or columns, as Pillow resizes. Resize cannot antialias in opset 17."""
    step, start = old / new, ((new - float(kept)) / 2.0).op("Round")
    centres = (start + (np.arange(kept)[:, None] + 0.5)) * step
    d = ((b.count_to(x.shape(2 + axis, 3 + axis)) + 0.5 - centres) / step.op("Max", 1.0)).op("Abs")
    weights = b.where(
        d < 1.0, (d * 1.5 - 2.5) * d * d + 1.0, b.where(d < 2.0, ((d - 5.0) * d + 8.0) * d * -0.5 + 2.0, 0.0)
    )
    weights = weights / weights.op("ReduceSum", [1])
    return (x @ weights.transpose(1, 0) if axis else weights @ x).op("Round").op("Clip", 0.0, 255.0)
