"""`caffe.Detector`: classify windows of images, as R-CNN does."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minicaffe import io
from minicaffe.classifier import ImageModel
from minicaffe.formats.paths import PathLike


class Detector(ImageModel):
    """Warps each window to the net's input, with `context_pad` pixels of its surroundings on every side."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        name = self.inputs[0]
        # The image that preprocessing turns into zeros is the mean.
        self.crop_mean = self.transformer.deprocess(name, np.zeros(self.transformer.inputs[name][1:], "f"))
        self.crop_dims = np.array(self.crop_mean.shape)
        self.context_pad = context_pad

    def detect_windows(
        self, images_windows: Iterable[tuple[PathLike, Iterable[Any]]]
    ) -> list[dict[str, Any]]:
        """Score the (ymin, xmin, ymax, xmax) windows of each file."""
        found, crops = [], []
        for filename, windows in images_windows:
            image = io.load_image(filename, color=self.crop_dims[2] != 1)
            for window in windows:
                found.append({"window": window, "filename": filename})
                crops.append(self.crop(image, window))
        for detection, scores in zip(found, self._scores(crops) if crops else []):
            detection["prediction"] = scores
        return found

    def detect_selective_search(self, image_fnames: Iterable[PathLike]) -> list[dict[str, Any]]:
        """Score the windows that the MATLAB package `selective_search_ijcv_with_python` proposes."""
        search = importlib.import_module("selective_search_ijcv_with_python")
        paths = [os.path.abspath(name) for name in image_fnames]
        return self.detect_windows(zip(paths, search.get_windows(paths, cmd="selective_search_rcnn")))

    def crop(self, im: np.ndarray, window: Sequence[float]) -> np.ndarray:
        """The window's pixels. With context they come at the input's size, on a canvas of the mean."""
        low, high = np.reshape(window, (2, 2)).astype(int)
        if not self.context_pad:
            return im[low[0] : high[0], low[1] : high[1]]
        size = self.crop_dims[:2]
        half = (high - low + 1) / 2
        reach = half * size / (size - 2 * self.context_pad)
        low, high = np.round(low + half - reach), np.round(low + half + reach)
        zoom = size / (high - low + 1)
        y, x = corner = np.round(np.maximum(-low, 0) * zoom).astype(int)
        low, high = np.clip([low, high], 0, im.shape[:2]).astype(int)
        height, width = np.minimum(np.round((high - low + 1) * zoom).astype(int), size - corner)
        canvas = self.crop_mean.copy()
        visible = im[low[0] : high[0], low[1] : high[1]]
        canvas[y : y + height, x : x + width] = io.resize_image(visible, (height, width))
        return canvas
