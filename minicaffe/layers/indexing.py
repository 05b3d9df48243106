"""Layers that pick rows by the values of another blob."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import MANY, Family, Layer, Param, Run
from minicaffe.layers.checks import positive, wrong_shape
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter


def take_grad(run: Run, dy: Array, index: Array, count: int) -> Array:
    """The gradient of `x[index]`, for an `x` of `count` items."""
    item = dy.shape[index.ndim :]
    rows = run.ops.reshape(dy, (index.size, math.prod(item)))
    return run.ops.scatter_add(rows, index.reshape(index.size), count).reshape(count, *item)


@register("Embed")
class Embed(Layer):
    """y = W[x] + b: each index in the bottom becomes a vector of `num_output` values, on a new last axis.

    The blobs are W, with `input_dim` rows, and b if `bias_term`.
    """

    fixed_bottoms = (0,)
    family = Family.DENSE

    def setup(self) -> None:
        self.width = positive(self, "embed_param.num_output")
        self.rows = positive(self, "embed_param.input_dim")

    def shapes(self, x: Shape) -> Shape:
        return (*x, self.width)

    def params(self, x: Shape) -> list[Param]:
        settings = self.spec.embed_param
        bias = [Param((self.width,), settings.bias_filler)] if settings.bias_term else []
        return [Param((self.rows, self.width), settings.weight_filler), *bias]

    def forward(self, run: Run, x: Array, weights: Array, bias: Array | None = None) -> tuple[Array, Array]:
        index = self.indices(run, x, self.rows, "index")
        y = run.ops.take(weights, index)
        return y if bias is None else y + bias, index

    def backward(self, run: Run, index: Array, dy: Array) -> list[Array]:
        diffs = [None, take_grad(run, dy, index, self.rows) if run.needs[1] else None]
        if self.spec.embed_param.bias_term:
            diffs.append(run.ops.channel_sum(run.ops.reshape(dy, (math.prod(index.shape), self.width))))
        return diffs

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        return random.integers(self.rows, size=shape)

    @property
    def weight_filler(self) -> FillerParameter:
        return self.spec.embed_param.weight_filler

    def to_onnx(self, b: Builder, x: Value, weights: np.ndarray, bias: np.ndarray | None = None) -> Value:
        return b.op("Gather", weights if bias is None else weights + bias, x.ints())


@register("BatchReindex")
class BatchReindex(Layer):
    """y[i] = x[index[i]], for the bottoms x and index. An item may be taken many times or never."""

    bottom_count = (2, 2)
    fixed_bottoms = (1,)

    def shapes(self, x: Shape, index: Shape) -> Shape:
        if not x or (x[0] == 0 and index != (0,)):
            raise wrong_shape(self, 0, x, "hold items to choose from")
        if len(index) != 1:
            raise wrong_shape(self, 1, index, "have one axis")
        return index + x[1:]

    def forward(self, run: Run, x: Array, values: Array) -> tuple[Array, tuple[Array, int]]:
        index = self.indices(run, values, x.shape[0], "index")
        return run.ops.take(x, index), (index, x.shape[0])

    def backward(self, run: Run, saved: tuple[Array, int], dy: Array) -> list[Array]:
        return [take_grad(run, dy, *saved)]

    def to_onnx(self, b: Builder, x: Value, index: Value) -> Value:
        return x.take(index.ints())

    def sample(
        self, random: np.random.Generator, bottom: int, shape: Shape, image: Shape
    ) -> np.ndarray | None:
        return random.integers(image[0], size=shape) if bottom == 1 else None


@register("Filter")
class Filter(Layer):
    """Each top holds those items of its bottom for which the last bottom, the selector, is not 0."""

    bottom_count = (2, MANY)
    top_count = (1, MANY)
    on_host = True
    sized_by_values = is_discontinuous = True

    def setup(self) -> None:
        filtered = len(self.spec.bottom) - 1
        self.fixed_bottoms = (filtered,)
        if len(self.spec.top) != filtered:
            message = f"each bottom but the selector needs a top: {filtered}, not {len(self.spec.top)}"
            raise self.error("top", message)

    def shapes(self, *bottoms: Shape) -> list[Shape]:
        *filtered, selector = bottoms
        if not selector or math.prod(selector[1:]) != 1:
            raise wrong_shape(self, len(filtered), selector, "have one value for each item")
        for index, shape in enumerate(filtered):
            if shape[:1] != selector[:1]:
                raise wrong_shape(self, index, shape, f"have {selector[0]} items, as the selector does")
        return filtered

    def forward(self, run: Run, *bottoms: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        chosen = bottoms[-1].ravel() != 0
        return [x[chosen] for x in bottoms[:-1]], chosen

    def backward(self, run: Run, chosen: np.ndarray, *top_diffs: np.ndarray) -> list[np.ndarray]:
        diffs = [np.zeros_like(dy, shape=chosen.shape + dy.shape[1:]) for dy in top_diffs]
        for dx, dy in zip(diffs, top_diffs):
            dx[chosen] = dy
        return diffs

    def to_onnx(self, b: Builder, *bottoms: Value) -> list[Value]:
        chosen = bottoms[-1].reshape(-1).op("Abs") > 0.0
        return [x.op("Compress", chosen, axis=0) for x in bottoms[:-1]]
