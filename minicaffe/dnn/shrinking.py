"""Weights files in half precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from minicaffe.dnn.failures import raises_opencv_errors
from minicaffe.errors import CaffeError
from minicaffe.formats import blobs, wire
from minicaffe.formats.paths import PathLike, atomic_write
from minicaffe.formats.weights import read_weights
from minicaffe.proto.caffe_pb2 import LayerParameter, NetParameter

_LAYER = NetParameter.DESCRIPTOR.fields_by_name["layer"].number
_BLOBS = LayerParameter.DESCRIPTOR.fields_by_name["blobs"].number


@raises_opencv_errors
def shrinkCaffeModel(src: PathLike, dst: PathLike, layersTypes: Sequence[str] = ()) -> None:
    """Copy weights, with those of these types (by default Convolution and InnerProduct) in half precision.

    minicaffe and OpenCV 4 read the result, and BVLC Caffe does not.
    """
    types, pieces = layersTypes or ("Convolution", "InnerProduct"), []
    for layer in read_weights(src):
        fields: list[wire.Piece] = [LayerParameter(name=layer.name, type=layer.type).SerializeToString()]
        for array in (array for array in layer.blobs if array is not None):
            if layer.type in types and np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise CaffeError("its weights are too large for half precision", layer=layer.name)
            fields += wire.nested(_BLOBS, (blobs.encode_half if layer.type in types else blobs.encode)(array))
        pieces += wire.nested(_LAYER, fields)
    with atomic_write(dst) as file:
        file.writelines(pieces)
