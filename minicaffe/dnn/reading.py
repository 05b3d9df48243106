"""OpenCV's functions that read a net."""

from __future__ import annotations

import os
from typing import Any

from minicaffe.dnn.failures import raises_opencv_errors
from minicaffe.dnn.loading import Loader, Source, is_path
from minicaffe.dnn.net import Net
from minicaffe.errors import CaffeError


@raises_opencv_errors
def readNetFromCaffe(
    prototxt: Source | None = None,
    caffeModel: Source | None = None,
    *,
    bufferProto: Source | None = None,
    bufferModel: Source | None = None,
) -> Net:
    """The net of a definition and its weights. Each is a path, or the file's contents."""
    definition = bufferProto if prototxt is None else prototxt
    if definition is None:
        raise TypeError("readNetFromCaffe needs a prototxt")
    return Net(Loader(definition, bufferModel if caffeModel is None else caffeModel))


@raises_opencv_errors
def readNet(*arguments: Any, **keywords: Any) -> Net:
    """`readNet(model, config="", framework="")`, with the two files in either order; or
    `readNet(framework, bufferModel, bufferConfig)`."""
    files = caffe_files(*arguments, **keywords)
    if files is None:
        cure = (
            'name the files .prototxt and .caffemodel, or give framework="caffe"; OpenCV reads other formats'
        )
        raise CaffeError("this is not known to be a Caffe model", help=cure)
    return readNetFromCaffe(*files)


@raises_opencv_errors
def caffe_files(*arguments: Any, **keywords: Any) -> tuple[Source, Source] | None:
    """The definition and the weights that a call of `readNet` names, or None if they are not Caffe's."""
    if "bufferModel" in keywords or (
        len(arguments) > 1 and not (is_path(arguments[1]) or arguments[1] is None)
    ):
        given = dict(zip(("framework", "bufferModel", "bufferConfig"), arguments)) | keywords
        is_caffe = str(given.get("framework")).lower() == "caffe"
        return (given.get("bufferConfig", b""), given["bufferModel"]) if is_caffe else None
    given = dict(zip(("model", "config", "framework"), arguments)) | keywords
    model, config = (
        given.get(name) or "" if is_path(given.get(name)) else "" for name in ("model", "config")
    )
    first, second = (os.path.splitext(path)[1].lower() for path in (model, config))
    if str(given.get("framework")).lower() != "caffe" and not {first, second} & {".prototxt", ".caffemodel"}:
        return None
    if first == ".caffemodel" and not config:
        raise CaffeError("the weights need their definition", help="give the .prototxt file too")
    is_swapped = first == ".prototxt" or second == ".caffemodel" or not config
    return (model, config) if is_swapped else (config, model)
