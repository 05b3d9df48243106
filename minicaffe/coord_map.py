"""Where one NetSpec top lies on another, and the Crop that aligns them, as FCN's nets use it.

A map is (axis, a, b): on the axes after `axis`, output coordinate = a * input coordinate + b.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from minicaffe.graph.coordinates import CoordMap, footprint_of, map_of
from minicaffe.layers.convolution import Sliding
from minicaffe.layers.geometry import Footprint
from minicaffe.layers.registry import known_class, layer_type_list
from minicaffe.net_spec import Function, Top, assign_proto, layers
from minicaffe.proto.caffe_pb2 import LayerParameter

# Scripts append their own types.
PASS_THROUGH_LAYERS = [name for name in layer_type_list() if known_class(name).keeps_positions]

Map = tuple[int | None, Any, Any]


class UndefinedMapException(Exception):
    """The layer's outputs have no place on its inputs."""


class AxisMismatchException(Exception):
    """Two maps disagree on which axes are spatial."""


def conv_params(fn: Function) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The channel axis, stride, dilated kernel size and pad."""
    settings = _spec(fn).convolution_param
    window = Footprint.read(settings)
    return settings.axis, np.array(window.stride), window.extent, np.array(window.pad)


def crop_params(fn: Function) -> tuple[int, np.ndarray]:
    """The first cropped axis, and the offsets."""
    settings = _spec(fn).crop_param
    return settings.axis, np.array(settings.offset or 0, int, ndmin=1)


def _spec(fn: Function) -> LayerParameter:
    """The geometry of `fn`. Any window is read as a convolution's, which may have any number of axes."""
    spec = LayerParameter(type=fn.type_name)
    settings = dict(fn.params)
    for nested in ("convolution_param", "pooling_param", "crop_param", "concat_param"):
        settings |= fn.params.get(nested, {})
    if fn.type_name == "Pooling":
        spec.pooling_param.global_pooling = settings.get("global_pooling", False)
        spec.type = "Pooling" if spec.pooling_param.global_pooling else "Convolution"
    windowed = issubclass(known_class(spec.type), Sliding)
    message = (
        spec.convolution_param if windowed else spec.crop_param if spec.type == "Crop" else spec.concat_param
    )
    for name in settings.keys() & message.DESCRIPTOR.fields_by_name.keys():
        assign_proto(message, name, settings[name])
    return spec


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    found = CoordMap() if fn.type_name in PASS_THROUGH_LAYERS else map_of(footprint_of(_spec(fn)))
    if found is None:
        raise UndefinedMapException(f"a {fn.type_name} layer has no coordinate map")
    return found


def compose(base_map: Map, next_map: Map) -> Map:
    """`base_map` applied to the result of `next_map`."""
    if len({base_map[0], next_map[0]} - {None}) > 1:
        raise AxisMismatchException(f"one map has axis {base_map[0]} and the other {next_map[0]}")
    axis, a, b = CoordMap(*base_map).after(CoordMap(*next_map))
    return axis, a * np.ones_like(b), b


def inverse(coord_map: Map) -> Map:
    return CoordMap(*coord_map).inverse()


def _ancestors(top: Top) -> Iterator[tuple[Top, Map]]:
    """`top` and all that it can be traced back to, nearest first, each with its map to `top`."""
    maps: dict[Top, Map] = {top: CoordMap()}
    queue = deque([top])
    while queue:
        later = queue.popleft()
        yield later, maps[later]
        try:
            step = coord_map(later.fn)
        except UndefinedMapException:
            continue
        for bottom in later.fn.inputs[:1] if later.fn.type_name == "Crop" else later.fn.inputs:
            if bottom not in maps:
                maps[bottom] = compose(maps[later], step)
                queue.append(bottom)


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    """The map from one top's coordinates to another's, through an ancestor that they share."""
    onto_from = dict(_ancestors(top_from))
    for ancestor, onto_to in _ancestors(top_to):
        if ancestor in onto_from:
            return compose(onto_to, inverse(onto_from[ancestor]))
    raise RuntimeError("the two tops have no common ancestor that is joined to both by spatial layers")


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer that cuts from `top_from` the part that lies on `top_to`."""
    axis, a, b = coord_map_from_to(top_from, top_to)
    offsets = np.array(-np.round(b), int, ndmin=1)
    # AssertionError is what pycaffe raises.
    if not np.allclose(a, 1):
        raise AssertionError(f"cannot crop: the tops differ in scale (a = {a})")
    if not np.allclose(b, -offsets) or (offsets < 0).any():
        raise AssertionError(f"cannot crop: the offset is negative or fractional (b = {b})")
    settings = {"axis": 2 if axis is None else axis + 1, "offset": offsets.tolist()}
    cropped: Top = layers.Crop(top_from, top_to, crop_param=settings)
    return cropped
