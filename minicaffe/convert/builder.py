"""Adding layers to a draft, one at a time or as the small compositions that Caffe has no layer for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.convert.draft import Step, Value
from minicaffe.errors import CaffeError, printable, shape_text
from minicaffe.formats.blobs import check_shape
from minicaffe.layers.base import Context
from minicaffe.layers.registry import layer_class
from minicaffe.proto.caffe_pb2 import TEST, LayerParameter

RANDOM = {"type": "msra"}  # a filler for imported layers; with none, a new head would not learn
FROZEN = {"lr_mult": 0, "decay_mult": 0}


class Learned(NamedTuple):
    """A blob that training may change. Layers whose blobs have the same `name` share them."""

    array: np.ndarray
    name: str = ""


class Builder:
    """Collects the layers that stand for one operator, or for one layer of another net."""

    has_weights = True
    shape_cure: str | None = None  # what to try when a layer refuses its bottoms

    def __init__(self, operator: str) -> None:
        self.operator = operator
        self.steps: list[Step] = []

    def unsupported(self, what: str) -> CaffeError:
        return CaffeError(f"{printable(self.operator)} with {printable(what)} has no Caffe form")

    def layer(self, kind: str, *bottoms: Value, blobs: Sequence[Any] = (), **fields: Any) -> Value:
        """Add a layer with one top. Each of `blobs` is `Learned`, or is a constant that is never trained."""
        return self.layers(kind, bottoms, 1, blobs, fields)[0]

    def layers(
        self, kind: str, bottoms: Sequence[Value], tops: int, blobs: Sequence[Any], fields: dict[str, Any]
    ) -> list[Value]:
        spec = LayerParameter(type=kind, bottom=["input"] * len(bottoms), top=["output"] * tops, **fields)
        shapes = [bottom.shape for bottom in bottoms]
        try:
            layer = layer_class(kind)(spec, Context(TEST, static=True))
            result = layer.shapes(*shapes)
        except CaffeError as error:
            given = " and ".join(map(shape_text, shapes))
            raise CaffeError(f"as {kind}, on {given}: {error.message}", help=self.shape_cure) from None
        batched = kind == "Input" or any(bottom.batched for bottom in bottoms)
        results = result if isinstance(result, list) else [result]
        step = Step(spec, bottoms, [Value(shape, batched) for shape in results])
        params = layer.params(*shapes)
        for shape in results + [param.shape for param in params]:
            check_shape(shape)
        for param, blob in zip(params, blobs, strict=True):
            if param.learned:
                spec.param.add(**self.learning(blob))
            if self.has_weights:
                step.arrays.append(self.array(blob, param.shape))
        while spec.param and not spec.param[-1].ListFields():
            del spec.param[-1]
        self.steps.append(step)
        return step.tops

    def learning(self, blob: Any) -> dict[str, Any]:
        """The blob's `param` entry."""
        return ({"name": blob.name} if blob.name else {}) if isinstance(blob, Learned) else FROZEN

    def array(self, blob: Any, shape: Shape) -> np.ndarray:
        values = np.asarray(blob.array if isinstance(blob, Learned) else blob, np.float32)
        return np.broadcast_to(values, shape) if not values.ndim else values.reshape(shape)

    # Arithmetic

    def power(self, x: Value, **settings: float) -> Value:
        """(shift + scale * x) ^ power"""
        return self.layer("Power", x, power_param=settings)

    def linear(self, x: Value, scale: float = 1, shift: float = 0) -> Value:
        """scale * x + shift, merged with one such step before it."""
        x, inner_scale, inner_shift = unscaled(x)
        scale, shift = scale * inner_scale, scale * inner_shift + shift
        settings = ({} if scale == 1 else {"scale": scale}) | ({"shift": shift} if shift else {})
        return self.power(x, **settings) if settings else x

    def eltwise(self, operation: str, *terms: Value, coeff: Sequence[float] = ()) -> Value:
        return self.layer("Eltwise", *terms, eltwise_param={"operation": operation, "coeff": coeff})

    def broadcast(self, kind: str, a: Value, b: Value) -> Value:
        """The sum ("Bias") or the product ("Scale") of two values, with NumPy's broadcasting."""
        if a.shape == b.shape and a.batched == b.batched:
            return self.eltwise("SUM" if kind == "Bias" else "PROD", a, b)
        full = np.broadcast_shapes(a.shape, b.shape)
        large, small = sorted((a, b), key=lambda value: (value.shape != full, not value.batched))
        large = self.expand(large, full)
        padded = (1,) * (len(full) - len(small.shape)) + small.shape
        # Caffe's operand covers a run of axes in full. At batch 1, only its origin tells if axis 0 is one.
        has_batch = small.batched and len(small.shape) == len(full) and padded[0] == full[0]
        real = [axis for axis, size in enumerate(padded) if size != 1 or (axis == 0 and has_batch)]
        start, stop = (real[0], real[-1] + 1) if real else (0, 0)
        small = self.expand(self.reshape(small, padded[start:stop]), full[start:stop])
        fields: dict[str, Any] = {f"{kind.lower()}_param": {"axis": start}}
        return self.layer(kind, large, small, **fields)

    def with_constant(self, kind: str, x: Value, constant: np.ndarray, learned: bool = False) -> Value:
        """The same with an array, which becomes the layer's blob."""
        x = self.expand(x, np.broadcast_shapes(x.shape, constant.shape))
        constant = constant.reshape((1,) * (len(x.shape) - constant.ndim) + constant.shape)
        if constant.ndim and (constant == constant[:1]).all():  # so that the batch size can change
            constant = constant[:1]
        real = [axis for axis, size in enumerate(constant.shape) if size != 1]
        start, stop = (real[0], real[-1] + 1) if real else (0, 0)
        constant = np.broadcast_to(constant.reshape(constant.shape[start:stop]), x.shape[start:stop])
        settings = {"axis": start, "num_axes": stop - start} if (start, stop) != (1, 2) else None
        fields: dict[str, Any] = {f"{kind.lower()}_param": settings}
        return self.layer(kind, x, blobs=[Learned(constant) if learned else constant], **fields)

    def reduce(self, x: Value, axes: Sequence[int], method: str = "AVE") -> Value:
        """The mean ("AVE") or the largest ("MAX") over `axes`, which stay, with a size of 1."""
        if len(x.shape) == 4 and set(axes) == {2, 3}:
            return self.layer("Pooling", x, pooling_param={"pool": method, "global_pooling": True})
        rest = sorted(axis for axis in set(axes) if x.shape[axis] > 1 or (axis == 0 and x.batched))
        while rest:  # a run of neighbouring axes at a time, as the height of an image
            start, stop = rest[0], rest.pop(0) + 1
            while rest[:1] == [stop]:
                stop = rest.pop(0) + 1
            before, length, after = x.shape[:start], math.prod(x.shape[start:stop]), x.shape[stop:]
            image = self.reshape(x, (*(before[:1] or [1]), math.prod(before[1:]), length, math.prod(after)))
            window = {"pool": method, "kernel_h": length, "kernel_w": 1}
            pooled = self.layer("Pooling", image, pooling_param=window)
            x = self.reshape(pooled, before + (1,) * (stop - start) + after)
        return x

    # Moving values

    def parameter(self, array: np.ndarray) -> Value:
        return self.layer("Parameter", blobs=[array], parameter_param={"shape": {"dim": array.shape}})

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` in a given shape, whose axis 0 follows the batch size."""
        if tuple(shape) != x.shape and x.internal and (step := x.made_by("Reshape")):
            x = step.bottoms[0]
        if tuple(shape) == x.shape:
            return x
        dims = list(shape)
        if x.batched and dims:
            dims[0] = 0 if tuple(shape[:1]) == x.shape[:1] else -1
        return self.layer("Reshape", x, reshape_param={"shape": {"dim": dims}})

    def split(self, x: Value, axis: int, points: Sequence[int]) -> list[Value]:
        slicing = {"slice_param": {"axis": axis, "slice_point": points}}
        return self.layers("Slice", [x], len(points) + 1, (), slicing) if points else [x]

    def cut(self, x: Value, axis: int, start: int, stop: int) -> Value:
        """`x` from `start` up to `stop` along an axis."""
        if not 0 <= start < stop <= x.shape[axis]:
            raise ValueError(f"{start}:{stop} is not within axis {axis} of {shape_text(x.shape)}")
        return self.split(x, axis, [point for point in (start, stop) if 0 < point < x.shape[axis]])[start > 0]

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.layer("Concat", *parts, concat_param=None if axis == 1 else {"axis": axis})

    def take(self, x: Value, axis: int, places: Sequence[int]) -> Value:
        """The entries at `places` along an axis: one Slice, and a Concat of its parts."""
        runs = np.split(np.asarray(places), np.flatnonzero(np.diff(places) != 1) + 1)
        spans = [(int(run[0]), int(run[-1]) + 1) for run in runs]
        edges = sorted({0, x.shape[axis], *(edge for span in spans for edge in span)})
        parts = self.split(x, axis, edges[1:-1])
        return self.concat([p for a, b in spans for p in parts[edges.index(a) : edges.index(b)]], axis)

    def tile(self, x: Value, axis: int, count: int) -> Value:
        return x if count == 1 else self.layer("Tile", x, tile_param={"axis": axis, "tiles": count})

    def expand(self, x: Value, shape: Shape) -> Value:
        """`x`, broadcast to `shape`."""
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        for axis, size in enumerate(shape):
            x = self.tile(x, axis, size // x.shape[axis])
        return x

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        """Axis i of the result is axis `order[i]` of `x`."""
        real = [axis for axis in order if x.shape[axis] != 1 or (axis == 0 and x.batched)]
        if real == sorted(real):
            return self.reshape(x, [x.shape[axis] for axis in order])
        return self.layer("Permute", x, permute_param={"order": order})

    def pad(self, x: Value, widths: Sequence[tuple[int, int]], mode: str, fill: float = 0) -> Value:
        """`numpy.pad`, by joining slices. A negative width cuts."""
        for axis, (before, after) in enumerate(widths):
            x = self.cut(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
            before, after, size = max(before, 0), max(after, 0), x.shape[axis]
            if not (before or after):
                continue
            if mode in ("reflect", "wrap"):
                x = self.take(x, axis, np.pad(np.arange(size), (before, after), mode))  # type: ignore[call-overload]
                continue
            ends = []
            for row, count in (0, before), (size - 1, after):
                edge = self.cut(x, axis, row, row + 1) if count else None
                if edge and mode == "constant":
                    edge = self.power(edge, scale=0, shift=fill)
                ends.append([self.tile(edge, axis, count)] if edge else [])
            x = self.concat([*ends[0], x, *ends[1]], axis)
        return x


def unscaled(x: Value) -> tuple[Value, float, float]:
    """The value, scale and shift that `x` is a linear function of. That may be itself, 1 and 0."""
    step = x.made_by("Power")
    if step and step.spec.power_param.power == 1 and not step.spec.propagate_down:
        return step.bottoms[0], step.spec.power_param.scale, step.spec.power_param.shift
    return x, 1, 0
