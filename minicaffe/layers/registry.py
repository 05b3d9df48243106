"""Layer classes by their prototxt type."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from minicaffe.errors import CaffeError, did_you_mean, quoted
from minicaffe.layers.base import Layer

LayerClass = TypeVar("LayerClass", bound=type[Layer])

_classes: dict[str, type[Layer]] = {}

_SSD_TRAINING = (
    "SSD's fork (weiliu89/caffe)",
    "it only trains or scores: use the deploy net, which ends in DetectionOutput",
)
_YOLO_OUTPUT = (
    "MobileNet-YOLO (eric612/MobileNet-YOLO)",
    "remove the layer, and decode the boxes from the blobs that were its bottoms",
)
_PAIRED_IMAGES = "feed the images and their label maps with two Data layers, HDF5Data or a Python layer"
# Types that public nets use and minicaffe lacks: the fork that defines each, and the way round it.
UNSUPPORTED = {
    "AnnotatedData": _SSD_TRAINING,
    "DenseImageData": ("SegNet's fork (alexgkendall/caffe-segnet)", _PAIRED_IMAGES),
    "DetectionEvaluate": _SSD_TRAINING,
    "ImageLabelmapData": ("HED's fork (s9xie/hed)", _PAIRED_IMAGES),
    "MultiBoxLoss": _SSD_TRAINING,
    "VideoData": (_SSD_TRAINING[0], "use an Input layer, and feed it the frames"),
    "YoloDetectionOutput": _YOLO_OUTPUT,
    "Yolov3DetectionOutput": _YOLO_OUTPUT,
}


def register(name: str) -> Callable[[LayerClass], LayerClass]:
    """Class decorator: build layers with `type: name` from this class."""

    def add(cls: LayerClass) -> LayerClass:
        known = _classes.get(name, cls)
        # The same class may come again, as when a notebook cell is rerun.
        if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
            raise CaffeError(f"layer type {quoted(name)} is already registered, by {known.__module__}")
        _classes[name] = cls
        return cls

    return add


def layer_class(name: str) -> type[Layer]:
    if name not in _classes:
        if name in UNSUPPORTED:
            fork, way_round = UNSUPPORTED[name]
            message = f"layer type {quoted(name)} is defined by {fork}, and minicaffe does not support it"
            raise CaffeError(message, help=way_round, field=("type",))
        cure = did_you_mean(name, _classes) or "minicaffe.layer_type_list() gives the known types"
        message = f"unknown layer type {quoted(name)}" if name else "the layer has no type"
        raise CaffeError(message, help=cure, field=("type",))
    return _classes[name]


def known_class(name: str) -> type[Layer]:
    """For describing a net that may not be valid: an unknown type has the defaults of `Layer`."""
    return _classes.get(name, Layer)


def layer_type_list() -> list[str]:
    return sorted(_classes)
