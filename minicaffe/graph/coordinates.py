"""Where a layer's outputs lie on its inputs, worked out from its message alone."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from minicaffe.layers.geometry import Footprint
from minicaffe.layers.registry import described_class
from minicaffe.proto.caffe_pb2 import LayerParameter


class CoordMap(NamedTuple):
    """Output coordinate = `scale` * input coordinate + `shift`, on the axes after `axis` (None: on all).

    Each value is one number, or an array with one entry for each axis.
    """

    axis: int | None = None
    scale: Any = 1
    shift: Any = 0

    def after(self, first: CoordMap) -> CoordMap:
        axis = first.axis if self.axis is None else self.axis
        return CoordMap(axis, self.scale * first.scale, self.scale * first.shift + self.shift)

    def inverse(self) -> CoordMap:
        return CoordMap(self.axis, 1 / self.scale, -self.shift / self.scale)


def footprint_of(spec: LayerParameter) -> Footprint | None:
    return described_class(spec).footprint(spec)


def map_of(footprint: Footprint | None) -> CoordMap | None:
    """The map from a layer's first bottom to its tops, if there is one."""
    if footprint is None or footprint.whole:
        return None
    if footprint.axis is None:
        return CoordMap()
    spread = CoordMap(footprint.axis, np.array(footprint.stride), (footprint.extent - 1) / 2 - footprint.pad)
    return spread if footprint.transposed else spread.inverse()
