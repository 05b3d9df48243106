"""ONNX's operators that move values about. The defaults given here are ONNX's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minicaffe.convert.draft import Value
from minicaffe.convert.from_onnx.call import Call, Operand, Tensor, operator
from minicaffe.errors import shape_text


@operator("Shape")
def shape_of(call: Call) -> np.ndarray:
    return np.array(call.operand().shape[call.get("start", 0) : call.get("end", None)], np.int64)


@operator("Size")
def size_of(call: Call) -> np.ndarray:
    return np.array(math.prod(call.operand().shape), np.int64)


@operator("Transpose")
def transpose(call: Call) -> Tensor:
    x = call.tensor()
    order = call.get("perm", range(len(x.order))[::-1])
    if sorted(order) != list(range(len(x.order))):
        raise ValueError(f"perm does not suit an input of shape {shape_text(x.shape)}")
    return Tensor(x.value, tuple(x.order[axis] for axis in order))


def _reshaped(call: Call, x: Tensor, shape: Sequence[int]) -> Tensor | Value:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"{shape_text(x.shape)} cannot become {shape_text(shape)}")
    grouped = x.value.made_by("Reshape")
    swaps = x.order == (0, 2, 1, 3, 4) and x.shape[:1] + x.shape[3:] == shape[:1] + shape[2:]
    if grouped and swaps and grouped.bottoms[0].shape == shape:
        settings = {"group": x.value.shape[1]}
        return call.layer("ShuffleChannel", grouped.bottoms[0], shuffle_channel_param=settings)
    value = call.plain(x)
    if len(shape) == 2 < len(value.shape) and shape[0] == value.shape[0]:
        return call.layer("Flatten", value)
    return call.reshape(value, shape)


@operator("Reshape")
def reshape(call: Call) -> Tensor | Value:
    x, codes = call.tensor(), call.setting(1, "shape")
    shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(codes)]
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    return _reshaped(call, x, shape)


@operator("Flatten")
def flatten(call: Call) -> Tensor | Value:
    x, axis = call.tensor(), call.get("axis", 1)
    return _reshaped(call, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(call: Call) -> Tensor | Value:
    x = call.tensor()
    axes = [call.axis(axis, x) for axis in call.setting(1, "axes", [])]
    return _reshaped(call, x, [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)])


@operator("Unsqueeze")
def unsqueeze(call: Call) -> Tensor | Value:
    x, axes = call.tensor(), np.ravel(call.setting(1, "axes")).tolist()
    shape = list(x.shape)
    for axis in sorted(call.axis(axis, x, len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(call, x, shape)


@operator("Concat")
def concat(call: Call) -> Tensor:
    first = next(x for x in call.operands if isinstance(x, Tensor))
    parts = [x for x in call.operands if x is not None and 0 not in x.shape]
    laid_out = (call.arranged(x, first.order) for x in parts)
    values = [call.parameter(x) if isinstance(x, np.ndarray) else x for x in laid_out]
    return first.like(call.concat(values, first.order[call.axis(call.get("axis"), first)]))


@operator("Split")
def split(call: Call) -> list[Tensor]:
    x, count = call.tensor(), len(call.node.output)
    axis = call.axis(call.get("axis", 0), x)
    sizes = call.setting(1, "split", [math.ceil(x.shape[axis] / count)] * count)
    return [x.like(part) for part in call.split(x.value, x.order[axis], np.cumsum(sizes[:-1]).tolist())]


@operator("Slice")
def slice_(call: Call) -> Operand:
    x, starts, stops = call.tensor(), call.setting(1, "starts"), call.setting(2, "ends")
    axes, steps = call.setting(3, "axes", range(len(starts))), call.setting(4, "steps", [1] * len(starts))
    spans = {call.axis(a, x): slice(*span) for a, *span in zip(axes, starts, stops, steps, strict=True)}
    places = [range(size)[spans.get(axis, slice(None))] for axis, size in enumerate(x.shape)]
    if not all(places):
        return np.empty([len(each) for each in places], np.float32)
    value = x.value
    for axis, chosen in zip(x.order, places):
        value = _stepped(call, value, axis, chosen)
    return x.like(value)


def _stepped(call: Call, x: Value, axis: int, places: range) -> Value:
    if places.step < 2 or len(places) < 3:
        return call.take(x, axis, places)
    # Fold the axis into rows of one step each, and take a column.
    length, before, after = len(places) * places.step, x.shape[:axis], x.shape[axis + 1 :]
    start = max(min(places.start, x.shape[axis] - length), places.start - places.step + 1, 0)
    widths = [(0, 0)] * axis + [(-start, start + length - x.shape[axis])]
    rows = call.reshape(call.pad(x, widths, "edge"), (*before, len(places), places.step, *after))
    column = call.cut(rows, axis + 1, places.start - start, places.start - start + 1)
    return call.reshape(column, (*before, len(places), *after))


@operator("Gather")
def gather(call: Call) -> Tensor | Value:
    source = call.operand()
    axis = call.axis(call.get("axis", 0), source)
    if isinstance(source, np.ndarray):
        if (source.ndim, axis) != (2, 0):
            raise call.unsupported("computed indices into anything but the rows of a matrix")
        settings = {"input_dim": len(source), "num_output": source.shape[1], "bias_term": False}
        return call.layer("Embed", call.input(1), blobs=[call.weight(0, source)], embed_param=settings)
    index = call.constant(1)
    y = source.like(call.take(source.value, source.order[axis], np.arange(source.shape[axis])[index.ravel()]))
    return _reshaped(call, y, source.shape[:axis] + index.shape + source.shape[axis + 1 :])


@operator("Expand")
def expand(call: Call) -> Tensor:
    x = call.tensor()
    shape = np.broadcast_shapes(x.shape, tuple(call.constant(1)))
    order = x.order if len(shape) == len(x.order) else tuple(range(len(shape)))
    return Tensor(call.expand(call.arranged(x, order), tuple(shape[a] for a in np.argsort(order))), order)


@operator("Tile")
def tile(call: Call) -> Tensor:
    x = call.tensor()
    value = x.value
    for axis, count in zip(x.order, call.constant(1).tolist(), strict=True):
        value = call.tile(value, axis, count)
    return x.like(value)
