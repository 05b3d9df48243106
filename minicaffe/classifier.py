"""`caffe.Classifier`: a net that takes images and gives class scores."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from minicaffe import io
from minicaffe.formats.paths import PathLike
from minicaffe.net import Net
from minicaffe.proto.caffe_pb2 import TEST


class ImageModel(Net):
    """A TEST net with a `transformer` for its first input."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: np.ndarray | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        name = self.inputs[0]
        self.transformer = io.Transformer({name: tuple(self.blobs[name].shape)})
        self.transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _scores(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """The first output for each H x W x K image."""
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(**{name: batch})[self.outputs[0]]


class Classifier(ImageModel):
    """Resizes images to `image_dims`, crops them to the net's input, and classifies them."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.crop_dims = np.array(tuple(self.blobs[self.inputs[0]].shape)[2:])
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Iterable[np.ndarray], oversample: bool = True) -> np.ndarray:
        """N x classes scores: the mean over ten crops, or without `oversample` those of the centre one."""
        io.refuse_one_image(inputs)
        size, crop = tuple(self.image_dims), tuple(self.crop_dims)
        tens = (io.oversample([io.resize_image(image, size)], crop) for image in inputs)
        if not oversample:
            return self._scores(ten[4] for ten in tens)
        scores = self._scores(crop for ten in tens for crop in ten)
        return scores.reshape(len(scores) // 10, 10, -1).mean(1)
