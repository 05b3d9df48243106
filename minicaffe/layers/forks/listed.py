"""What the forks' data layers share: batches made item by item, and the end of the transform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data.listing import Listing
from minicaffe.data.order import BATCH, generator
from minicaffe.data.prefetch import parallel_map
from minicaffe.errors import CaffeError, shape_text
from minicaffe.formats.blobs import read_blob
from minicaffe.formats.paths import resolve
from minicaffe.layers.base import Layer
from minicaffe.layers.data import FromList


class Listed(FromList):
    """Makes each item of a batch by itself."""

    def open_listing(self) -> Listing:
        raise NotImplementedError

    def item(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        """One item of each top, or of more tops than there are."""
        raise NotImplementedError

    @cached_property
    def listing(self) -> Listing:
        return self.open_listing()

    def item_shapes(self) -> list[Shape]:
        return [part.shape for part in self.item(0, generator(self.context.seed, BATCH))]

    def batch(self, number: int) -> list[np.ndarray]:
        seed, chosen = self.context.seed, self.share(self.order, self.skip, number).tolist()

        def make(place: int) -> list[np.ndarray]:
            return self.item(chosen[place], generator(seed, BATCH, self.own_number(number), place))

        return list(map(stacked, zip(*parallel_map(make, range(len(chosen))))))


def stacked(items: Sequence[np.ndarray]) -> np.ndarray:
    for item in items:
        if item.shape != items[0].shape:
            message = f"one batch holds items of {shape_text(items[0].shape)} and of {shape_text(item.shape)}"
            raise CaffeError(message, help="resize or crop them to one size, or use batch_size: 1")
    return np.stack(items, dtype=np.float32)


class Finishing:
    """The end of `transform_param`, for a layer that crops and mirrors by itself: the mean, and the scale."""

    shared = ("scale", "mirror", "crop_size", "mean_file", "mean_value", "force_color", "force_gray")

    def __init__(self, layer: Layer, own: Sequence[str] = ()) -> None:
        self.layer, self.param = layer, layer.spec.transform_param
        for field, _ in self.param.ListFields():
            if field.name not in (*self.shared, *own):
                raise layer.error(
                    f"transform_param.{field.name}", f"{layer.spec.type} has no use for {field.name}"
                )
        if self.param.mean_file and self.param.mean_value:
            raise layer.error(
                "transform_param.mean_value", "mean_file and mean_value are both given", "keep one of them"
            )

    @cached_property
    def mean_image(self) -> np.ndarray:
        try:
            mean = read_blob(resolve(self.param.mean_file, self.layer.context.folder))
        except CaffeError as error:
            error.field = ("transform_param", "mean_file")
            raise
        return mean.astype(np.float32)

    def channel_means(self, channels: int) -> np.ndarray:
        return self.for_channels("mean_value", channels)

    def for_channels(self, field: str, channels: int) -> np.ndarray:
        """Too few values are repeated, as for a stack of frames."""
        values = np.array(getattr(self.param, field) or [0], np.float32)
        if channels % len(values):
            message = f"there are {len(values)} {field.replace('_', ' ')}s for {channels} channels"
            raise self.layer.error(f"transform_param.{field}", message, "give one, or one for each channel")
        return np.tile(values, channels // len(values))

    def centred(self, item: np.ndarray) -> np.ndarray:
        """An item that has not been cropped, less the mean, times the scale."""
        if not self.param.mean_file:
            mean = self.channel_means(len(item)).reshape(-1, *[1] * (item.ndim - 1))
        elif self.mean_image.size == item.size and self.mean_image.shape[-2:] == item.shape[-2:]:
            mean = self.mean_image.reshape(item.shape)
        else:
            message = (
                f"the mean is {shape_text(self.mean_image.shape)}, but the items are {shape_text(item.shape)}"
            )
            raise self.layer.error("transform_param.mean_file", message, "use mean_value")
        return (item - mean) * np.float32(self.param.scale)

    def window(self, size: Shape, crop: Shape, random: np.random.Generator | None) -> tuple[Any, ...]:
        """Where to crop the last two axes: at random, or else in the centre. An empty crop, or one of 0,
        keeps all.
        """
        if not (crop and all(crop)):
            crop = size
        if crop[0] > size[0] or crop[1] > size[1]:
            message = f"a crop of {shape_text(crop)} does not fit in an image of {shape_text(size)}"
            raise self.layer.error("transform_param.crop_size", message, "resize the images, or crop less")
        starts = (int(random.integers(n - c + 1)) if random else (n - c) // 2 for n, c in zip(size, crop))
        return ..., *(slice(start, start + length) for start, length in zip(starts, crop))

    def mirrors(self, random: np.random.Generator) -> bool:
        return self.param.mirror and random.random() < 0.5
