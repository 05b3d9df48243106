"""The fully connected layer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array, Shape
from minicaffe.layers.base import Family, Layer, Param, Run
from minicaffe.layers.checks import positive
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.geometry import WHOLE, Footprint
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import FillerParameter, LayerParameter


@register("InnerProduct")
class InnerProduct(Layer):
    """y = x W' + b, where the axes of x from `axis` on count as one, of size K.

    W is `num_output` x K, or K x `num_output` with `transpose`. With `int8_weights` it is rounded first;
    after a Quantize layer, the products are then of integers.
    """

    family = Family.DENSE
    allows_bfloat16 = True

    def setup(self) -> None:
        self.settings = self.spec.inner_product_param
        self.outputs = positive(self, "inner_product_param.num_output")
        self.transposed = self.settings.transpose

    def shapes(self, x: Shape) -> Shape:
        return *x[: self.axis(self.settings.axis, x, "inner_product_param.axis")], self.outputs

    def params(self, x: Shape) -> list[Param]:
        shape = (self.outputs, math.prod(x[self.settings.axis :]))
        weights = Param(shape[::-1] if self.transposed else shape, self.settings.weight_filler)
        return [weights, Param((self.outputs,), self.settings.bias_filler)][: 1 + self.settings.bias_term]

    def forward(self, run: Run, x: Array, w: Array, bias: Array | None = None) -> tuple[Array, Any]:
        lead, matrix = x.shape[: self.settings.axis], w if self.transposed else w.T
        if self.spec.inner_product_param.int8_weights:
            matrix = run.ops.round_weights(matrix, 1)
        rows = run.ops.reshape(x, (math.prod(lead), len(matrix)))
        return run.ops.matmul(rows, matrix, bias).reshape(*lead, self.outputs), (rows, matrix, x.shape)

    def backward(self, run: Run, saved: Any, dy: Array) -> list[Array | None]:
        ops, (rows, matrix, shape) = run.ops, saved
        dy = ops.reshape(dy, (len(rows), self.outputs))
        factors = (rows.T, dy) if self.transposed else (dy.T, rows)
        return [
            ops.matmul(dy, matrix.T).reshape(shape) if run.needs[0] else None,
            ops.weight_grad(*factors) if run.needs[1] else None,
            ops.channel_sum(dy) if any(run.needs[2:]) else None,
        ]

    @property
    def weight_filler(self) -> FillerParameter:
        return self.settings.weight_filler

    @classmethod
    def footprint(cls, spec: LayerParameter) -> Footprint:
        return WHOLE

    def multiply_adds(self, x: Shape) -> int:
        return math.prod(x) * self.outputs

    def to_onnx(self, b: Builder, x: Value, *params: np.ndarray) -> Value:
        settings, rank = self.spec.inner_product_param, b.rank
        axis = settings.axis % rank
        rows = x if (axis, rank) == (1, 2) else b.rearranged(x, "Flatten", axis=axis)
        stored = b.int8_params(rows, int(settings.transpose), *params) if settings.int8_weights else params
        y = rows.op("Gemm", *stored, transB=int(not settings.transpose))
        return y if axis == 1 else y.reshape(x.shape(0, axis), settings.num_output)
