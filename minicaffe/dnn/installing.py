"""Giving OpenCV its Caffe reader back."""

from __future__ import annotations

import functools
from typing import Any

from minicaffe.dnn import custom, models, reading, shrinking
from minicaffe.dnn.net import Net
from minicaffe.imports import when_imported

MODELS = "Model", "ClassificationModel", "DetectionModel", "KeypointsModel", "SegmentationModel"


def install(replace: bool = False) -> None:
    """Make `cv2.dnn` run Caffe models with minicaffe, now or as soon as OpenCV is imported.

    Other formats stay with OpenCV. So does Caffe's in a version that still reads it, unless `replace`.
    """
    when_imported("cv2", _patch if replace else _patch_if_lacking)


def _patch_if_lacking(cv2: Any) -> None:
    if not hasattr(getattr(cv2, "dnn", None), "readNetFromCaffe"):
        _patch(cv2)


def _patch(cv2: Any) -> None:
    dnn: Any = getattr(cv2, "dnn", None)
    if dnn is None or getattr(dnn, "readNetFromCaffe", None) is reading.readNetFromCaffe:
        return
    dnn.readNetFromCaffe, dnn.shrinkCaffeModel = reading.readNetFromCaffe, shrinking.shrinkCaffeModel
    vars(dnn).setdefault("DNN_BACKEND_HALIDE", 1)  # gone too, and OpenCV's samples name it
    dnn.readNet = _either_reader(dnn.readNet)
    for name in filter(functools.partial(hasattr, dnn), MODELS):
        setattr(dnn, name, _either_model(getattr(dnn, name), getattr(models, name)))
        setattr(cv2, f"dnn_{name}", getattr(dnn, name))
    cv2.dnn_registerLayer = _both(cv2.dnn_registerLayer, custom.registerLayer)
    cv2.dnn_unregisterLayer = _both(cv2.dnn_unregisterLayer, custom.unregisterLayer)


def _either_reader(theirs: Any) -> Any:
    @functools.wraps(theirs)
    def readNet(*arguments: Any, **keywords: Any) -> Any:
        is_caffe = reading.caffe_files(*arguments, **keywords)
        return (reading.readNet if is_caffe else theirs)(*arguments, **keywords)

    return readNet


def _both(theirs: Any, ours: Any) -> Any:
    @functools.wraps(theirs)
    def call(*arguments: Any, **keywords: Any) -> None:
        theirs(*arguments, **keywords)
        ours(*arguments, *(keywords[name] for name in ("type", "class") if name in keywords))

    return call


def _either_model(theirs: Any, ours: type[models.Model]) -> type:
    """A class that makes our model for a Caffe net, and OpenCV's for any other net or for a subclass."""

    class Chooser(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            if cls is not either:
                return super().__call__(*arguments, **keywords)
            is_ours = any(isinstance(value, Net) for value in (*arguments, *keywords.values()))
            return (ours if is_ours or reading.caffe_files(*arguments, **keywords) else theirs)(
                *arguments, **keywords
            )

        def __instancecheck__(cls, instance: object) -> bool:
            return (
                isinstance(instance, (ours, theirs)) if cls is either else super().__instancecheck__(instance)
            )

    either = Chooser(theirs.__name__, (theirs,), {"__module__": theirs.__module__, "__doc__": theirs.__doc__})
    return either
