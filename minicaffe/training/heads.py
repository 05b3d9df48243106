"""Finding the layer that gives a net's class scores, and replacing it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from minicaffe.proto.caffe_pb2 import LayerParameter

_READERS = ("Softmax", "SoftmaxWithLoss", "HingeLoss")
_KEEP_CLASSES = (
    "Pooling",
    "Flatten",
    "ReLU",
    "Dropout",
    "Interp",
    "Upsample",
)  # as after NiN's last convolution
NEW_RATE = 10  # lr_mult: a new classifier has further to go than the layers below it


def classifier(layers: Sequence[LayerParameter], ends_anyhow: bool) -> LayerParameter | None:
    """The one layer whose outputs are the classes. With `ends_anyhow`, a last InnerProduct counts too."""
    scores = {layer.bottom[0] for layer in layers if layer.type in _READERS and layer.bottom}
    if not scores and ends_anyhow and layers and layers[-1].type == "InnerProduct":
        return layers[-1]
    if len(scores) != 1:
        return None
    for layer in reversed(layers):
        if scores.intersection(layer.top) and layer.type not in _READERS:
            if layer.type not in _KEEP_CLASSES:
                is_plain = layer.type == "InnerProduct" or (
                    layer.type == "Convolution" and layer.convolution_param.group == 1
                )
                return layer if is_plain else None
            scores = set(layer.bottom[:1])
    return None


def _settings(head: LayerParameter) -> Any:
    return head.inner_product_param if head.type == "InnerProduct" else head.convolution_param


def outputs(head: LayerParameter) -> int:
    return int(_settings(head).num_output)


def replace(head: LayerParameter, name: str, classes: int) -> None:
    """Under another name it takes no stored weights. Its top keeps its name."""
    settings = _settings(head)
    settings.num_output = classes
    head.ClearField("blobs")
    if name != head.name:
        head.name = name
        settings.ClearField("bias_filler")
        settings.ClearField("weight_filler")
        settings.weight_filler.type, settings.weight_filler.std = "gaussian", 0.01
        del head.param[:]
        for _ in range(1 + settings.bias_term):
            head.param.add(lr_mult=NEW_RATE)
