"""pycaffe's conversions between arrays and messages, and its image preprocessing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from minicaffe.data import datums, decoding, images
from minicaffe.errors import CaffeError, did_you_mean, printable, quoted, shape_text
from minicaffe.formats.blobs import array_to_blob, blob_to_array
from minicaffe.formats.paths import AnyPath
from minicaffe.proto import caffe_pb2


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> np.ndarray:
    """A blob's data or diff, as float64."""
    try:
        return blob_to_array(blob, return_diff).astype(np.float64)
    except CaffeError as error:
        raise ValueError(error.message) from None  # as in pycaffe


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> caffe_pb2.BlobProto:
    """The array, and its gradient if given, as a message of float32 values."""
    return array_to_blob(np.asarray(arr, np.float32), diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    """The arrays as a serialized BlobProtoVector."""
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[np.ndarray]:
    """The arrays of a serialized BlobProtoVector."""
    return [blobproto_to_array(blob) for blob in caffe_pb2.BlobProtoVector.FromString(str).blobs]


def array_to_datum(arr: np.ndarray, label: int | None = None) -> caffe_pb2.Datum:
    """A C x H x W array as a Datum: uint8 as bytes, anything else as floats."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum holds channels x height x width, not {shape_text(arr.shape)}")
    return datums.from_array(arr, None if label is None else int(label))


def datum_to_array(datum: caffe_pb2.Datum) -> np.ndarray:
    """A C x H x W array of uint8 or float64. An encoded image is decoded, to BGR."""
    values = datums.to_array(datum)
    return values.astype(np.uint8 if values.dtype == np.uint8 else np.float64)


def load_image(filename: AnyPath | BinaryIO, color: bool = True) -> np.ndarray:
    """A file or a URL as an H x W x 3 float32 RGB image in [0, 1], or H x W x 1 without `color`.

    As in pycaffe, it keeps all of a deep image's bits, and is not turned by EXIF.
    """
    source = os.fsdecode(filename) if isinstance(filename, str | bytes | os.PathLike) else filename
    with images.naming(getattr(source, "name", source)):
        image = decoding.decode_floats(_content(source) if isinstance(source, str) else source.read())
    if image.shape[2] == 1:
        return image.repeat(3, axis=2) if color else image
    return np.ascontiguousarray(image) if color else image @ np.array([[0.2125], [0.7154], [0.0721]], "f")


def _content(name: str) -> bytes:
    if not name.startswith(("http://", "https://", "ftp://", "file://")):
        return Path(name).read_bytes()
    import http.client
    import urllib.request  # slow to import

    try:
        with urllib.request.urlopen(name, timeout=60) as response:
            return bytes(response.read())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CaffeError(f"cannot fetch the URL: {printable(str(error))}") from None


def refuse_one_image(images: object) -> None:
    """Raise if `images` is a lone H x W x K image, whose rows would be taken for images."""
    if isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype != object:
        message = f"this is one image of {shape_text(images.shape)}, where a list of images is wanted"
        raise CaffeError(message, help="write [image]")


def resize_image(im: np.ndarray, new_dims: Sequence[int], interp_order: int = 1) -> np.ndarray:
    """An H x W x K image at another size, as float32. Order 0 is nearest, 1 linear, and 2 or more cubic.

    As in pycaffe, 1 or 3 channels are resized as scikit-image does it, and any other number as SciPy does.
    """
    image = np.asarray(im, np.float32)
    is_picture = image.ndim == 2 or image.shape[-1] in (1, 3)
    rows, columns = (
        _resampling(old, int(new), interp_order, is_picture) for old, new in zip(image.shape[:2], new_dims)
    )
    resized = np.einsum("yh,hw...,xw->yx...", rows, image, columns, optimize=True)
    return np.ascontiguousarray(resized.clip(image.min(), image.max()))


def _resampling(old: int, new: int, order: int, is_picture: bool) -> np.ndarray:
    """The `new` x `old` matrix that resizes one axis."""
    ratio = old / new
    centres = (np.arange(new) + 0.5) * ratio - 0.5 if is_picture else np.linspace(0, old - 1, new)
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    away = np.abs(taps - centres[:, None])
    if order == 0:
        weights = 1.0 * (taps == np.floor(centres + 0.5)[:, None])
    elif order == 1:
        weights = np.maximum(1 - away, 0)
    else:  # Catmull-Rom
        weights = np.where(
            away < 1, np.polyval([1.5, -2.5, 0, 1], away), np.polyval([-0.5, 2.5, -4, 2], away)
        )
    if is_picture and ratio > 1:  # blur first, against aliasing
        sigma = (ratio - 1) / 2
        reach = np.arange(-int(4 * sigma + 0.5), int(4 * sigma + 0.5) + 1)
        bell = np.exp(-0.5 * (reach / sigma) ** 2)
        taps, weights = taps[..., None] + reach, weights[..., None] * bell / bell.sum()
    period = max(2 * old - 2, 1)  # beyond its ends, the axis is mirrored
    sources = np.minimum(taps % period, -taps % period).astype(int).reshape(new, -1)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], sources), weights.reshape(new, -1))
    return matrix


def oversample(images: Iterable[np.ndarray], crop_dims: Sequence[int]) -> np.ndarray:
    """Ten crops of each H x W x K image: the four corners and the centre, then those five mirrored."""
    refuse_one_image(images)
    height, width = map(int, crop_dims)
    crops = []
    for image in images:
        down, across = image.shape[0] - height, image.shape[1] - width
        if min(down, across) < 0:
            raise ValueError(f"cannot crop {height}x{width} from an image of {shape_text(image.shape[:2])}")
        corners = (0, 0), (0, across), (down, 0), (down, across), (down // 2, across // 2)
        five = [image[y : y + height, x : x + width] for y, x in corners]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Turns H x W x K images into a net's input. `inputs` gives each input blob's N x C x H x W."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Resize, transpose, swap channels, apply `raw_scale`, subtract the mean, apply `input_scale`."""
        size = self._shape(in_)[2:]
        item = np.array(data, np.float32) if data.shape[:2] == size else resize_image(data, size)
        if in_ in self.transpose:
            item = item.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            item = item[list(self.channel_swap[in_])]
        item *= self.raw_scale.get(in_, 1)
        item -= self.mean.get(in_, 0)
        item *= self.input_scale.get(in_, 1)
        return item

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Undo `preprocess`, all but the resizing."""
        axes = len(self._shape(in_)) - 1
        # Only the batch axis goes: a grey image needs its channel axis for the steps below.
        item = data[0] if data.ndim > axes and len(data) == 1 else data
        item = np.array(item, np.result_type(item, np.float32), ndmin=axes)
        item /= self.input_scale.get(in_, 1)
        item += self.mean.get(in_, 0)
        item /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            item = item[np.argsort(self.channel_swap[in_])]
        return item.transpose(np.argsort(self.transpose[in_])) if in_ in self.transpose else item.squeeze()

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """The order of the axes, usually (2, 0, 1)."""
        if len(order) != (axes := len(self._shape(in_)) - 1):
            raise CaffeError(f"the transpose order has {len(order)} axes, but an input item has {axes}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """The order of the channels: (2, 1, 0) turns RGB into BGR."""
        if len(order) != (channels := self._shape(in_)[1]):
            raise CaffeError(f"the channel swap has {len(order)} channels, but the input has {channels}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """A factor applied before the mean: 255 for a model trained on bytes."""
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """A mean of shape C, H x W or C x H x W, in the swapped order and the scaled range."""
        item, values = self._shape(in_)[1:], np.asarray(mean)
        image = values[:, None, None] if values.ndim == 1 else values[None] if values.ndim == 2 else values
        if image.ndim != 3 or len(image) not in ([item[0]] if values.ndim == 1 else [item[0], 1]):
            raise ValueError(f"a mean of shape {shape_text(values.shape)} does not fit {shape_text(item)}")
        if values.ndim > 1 and image.shape[1:] != item[1:]:
            image = resize_image(image.transpose(1, 2, 0), item[1:]).transpose(2, 0, 1)
        self.mean[in_] = image

    def set_input_scale(self, in_: str, scale: float) -> None:
        """A factor applied after the mean."""
        self._shape(in_)
        self.input_scale[in_] = scale

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            cure = did_you_mean(in_, self.inputs) or f"they are {', '.join(map(quoted, self.inputs))}"
            raise CaffeError(f"{quoted(in_)} is not one of the net inputs", help=cure)
        return tuple(self.inputs[in_])
