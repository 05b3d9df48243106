"""Dropout."""

from __future__ import annotations

from minicaffe.backends.ops import Array
from minicaffe.layers.base import Family, Layer, Run
from minicaffe.layers.exporting import Builder, Value
from minicaffe.layers.registry import register
from minicaffe.proto.caffe_pb2 import TRAIN, LayerParameter


@register("Dropout")
class Dropout(Layer):
    """In TRAIN, zero each input with probability p = `dropout_ratio`, and scale the rest by 1 / (1 - p).

    In TEST, pass the input through. With `scale_train: false`, TRAIN does not scale and TEST multiplies
    by 1 - p. With `sample_weights_test: true`, TEST draws masks as TRAIN does.
    """

    family = Family.DROPOUT
    keeps_positions = True
    allows_bfloat16 = True

    def setup(self) -> None:
        settings = self.spec.dropout_param
        self.ratio = settings.dropout_ratio
        if not 0 <= self.ratio < 1:
            message = f"dropout_ratio must be in [0, 1), got {self.ratio:g}"
            cure = "it is the share of inputs to drop: 0.5 drops half"
            raise self.error("dropout_param.dropout_ratio", message, cure)
        self.samples = self.phase == TRAIN or settings.sample_weights_test
        self.mean_gain = 1 if settings.scale_train else 1 - self.ratio

    def forward(self, run: Run, x: Array) -> tuple[Array, None]:
        if self.samples and self.ratio:
            return run.ops.dropout(x, run.key, self.ratio, self.mean_gain / (1 - self.ratio)), None
        return x if self.mean_gain == 1 else x * self.mean_gain, None

    def backward(self, run: Run, saved: None, dy: Array) -> Array:
        return self.forward(run, dy)[0]  # the same key gives the same mask

    def to_onnx(self, b: Builder, x: Value) -> Value:
        settings = self.spec.dropout_param
        kept = 1 - settings.dropout_ratio
        if self.samples:  # runtimes remove ONNX's own Dropout
            return b.where(x.op("RandomUniformLike") < kept, x / kept if settings.scale_train else x, 0.0)
        return x if settings.scale_train else x * kept

    @property
    def is_random(self) -> bool:
        return self.samples

    @classmethod
    def details(cls, spec: LayerParameter) -> list[str]:
        return [f"{spec.dropout_param.dropout_ratio:g}"]
