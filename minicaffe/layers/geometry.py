"""Where a layer's outputs lie on its inputs. Receptive fields and computed crops follow from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import shape_text


def per_axis(settings: Any, name: str) -> Shape:
    """`kernel_size`, `stride`, `pad` or `dilation` as written: no value, one, or one for each axis."""
    known = settings.DESCRIPTOR.fields_by_name
    stem = name.removesuffix("_size")
    if f"{stem}_shape" in known and settings.HasField(f"{stem}_shape"):
        return tuple(getattr(settings, f"{stem}_shape").dim)
    sides = [f"{stem}_{side}" for side in "hw"]
    if sides[0] in known and any(map(settings.HasField, sides)):
        return tuple(getattr(settings, side) for side in sides)
    values = getattr(settings, name, ())
    return (values,) * settings.HasField(name) if isinstance(values, int) else tuple(values)


class Footprint(NamedTuple):
    """The window of inputs that one output sees. Each part has one entry for all axes, or one for each."""

    axis: int | None = 1  # the spatial axes are those after this one; None if the layer does not care
    kernel: Shape = (1,)
    stride: Shape = (1,)
    pad: Shape = (0,)  # negative where the layer crops
    dilation: Shape = (1,)
    transposed: bool = False  # the window is instead that of the outputs which one input reaches
    whole: bool = False  # each output sees all of the image
    bottoms: int | None = None  # how many bottoms are seen, if the later ones only give a size

    @staticmethod
    def read(settings: Any) -> Footprint:
        """From a message with the fields of `convolution_param` or of `pooling_param`, unchecked."""
        defaults = {"kernel_size": 1, "stride": 1, "pad": 0, "dilation": 1}
        kernel, stride, pad, dilation = (per_axis(settings, name) or (n,) for name, n in defaults.items())
        return Footprint(getattr(settings, "axis", 1), kernel, stride, pad, dilation)

    @property
    def extent(self) -> np.ndarray:
        return np.array(self.dilation) * (np.array(self.kernel) - 1) + 1

    def words(self) -> list[str]:
        """For a drawing: "3x3", "stride 2"."""
        if self.whole:
            return ["global"]
        parts = {"stride": (self.stride, 1), "pad": (self.pad, 0), "dilation": (self.dilation, 1)}
        unusual = [f"{name} {shape_text(part)}" for name, (part, usual) in parts.items() if part != (usual,)]
        return [shape_text(self.kernel * 2 if len(self.kernel) == 1 else self.kernel), *unusual]


POINTWISE = Footprint(axis=None)
WHOLE = Footprint(whole=True)
