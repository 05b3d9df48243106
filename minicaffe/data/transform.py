"""`transform_param`: crop, mirror, subtract the mean, divide by the deviation, scale."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from minicaffe.backends.ops import Packed, Shape
from minicaffe.data.order import BATCH, generator
from minicaffe.data.tables import read_npy
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.blobs import read_blob
from minicaffe.formats.paths import resolve
from minicaffe.proto.caffe_pb2 import TransformationParameter

Items = np.ndarray | Sequence[np.ndarray]  # a list where their shapes may differ


def _error(field: str, message: str, help: str | None = None) -> CaffeError:
    return CaffeError(message, help=help, field=("transform_param", field))


def read_mean(path: Path) -> np.ndarray:
    """The image in a `.binaryproto` or `.npy` file. The latter may hold just a value for each channel."""
    mean = np.array(read_npy(path) if path.suffix == ".npy" else read_blob(path), np.float32)
    if any(size != 1 for size in mean.shape[:-3]):
        raise CaffeError(f"the mean file {quoted(path)} holds {shape_text(mean.shape)} values, not one image")
    if path.suffix == ".npy" and mean.ndim < 2:
        return mean.ravel()
    return mean.reshape((1, 1, 1, *mean.shape)[-3:])


def crop_of(param: TransformationParameter) -> Shape:
    """The height and the width, under any fork's names for them. Empty if there is no crop."""
    ways = {
        "crop_size": (param.crop_size, param.crop_size),
        "crop_h": (param.crop_h, param.crop_w),
        "crop_height": (param.crop_height, param.crop_width),
    }
    given = {name: sides for name, sides in ways.items() if any(sides)}
    for name, sides in given.items():
        if not all(sides) or len(set(given.values())) > 1:
            raise _error(name, "give either crop_size, or both a height and a width to crop to")
    return next(iter(given.values()), ())


class Transform:
    def __init__(
        self, param: TransformationParameter, random_crop: bool, folder: Path, seed: int = 0
    ) -> None:
        if param.mean_file and param.mean_value:
            raise _error("mean_value", "mean_file and mean_value are both given", "keep one of them")
        if param.force_color and param.force_gray:
            raise _error("force_gray", "force_color and force_gray are both set", "keep one of them")
        for field, _ in param.ListFields():
            if 1000 <= field.number < 2000 and not field.name.startswith("crop_"):
                owner = "AnnotatedData" if field.number < 1100 else "VideoData"
                raise _error(field.name, f"only the {owner} layer has {field.name}")
        if not all(0 < value < np.inf for value in param.std_value):
            raise _error("std_value", "std_value must be above 0")
        self.param, self.folder, self.seed = param, folder, seed
        self.crop, self.mirror, self.scale = crop_of(param), param.mirror, np.float32(param.scale)
        self.random_crop = random_crop and bool(self.crop)
        self.decoded_channels = 3 if param.force_color else 1 if param.force_gray else None
        self._uploaded_means: dict[Shape, dict[Any, Any]] = {}

    @cached_property
    def mean(self) -> np.ndarray | None:
        """The mean image, or one value for each channel with no other axis."""
        if not self.param.mean_file:
            return np.array(self.param.mean_value, np.float32) if self.param.mean_value else None
        try:
            return read_mean(resolve(self.param.mean_file, self.folder))
        except CaffeError as error:
            error.field = ("transform_param", "mean_file")
            raise

    def shape(self, item: Shape) -> Shape:
        """What becomes of an item's shape."""
        self.mean_for(item)
        self.gain(item)
        if not self.crop:
            return item
        if len(item) != 3 or item[1] < self.crop[0] or item[2] < self.crop[1]:
            crop = (
                f"crop_size {self.crop[0]}" if self.param.crop_size else f"a crop of {shape_text(self.crop)}"
            )
            message = f"{crop} does not fit in an item of {shape_text(item)}"
            raise _error("crop_size", message, "resize the images, or lower crop_size")
        return (item[0], *self.crop)

    def gain(self, item: Shape) -> Any:
        """What multiplies an item once the mean is gone: a number, or an array with one for each channel."""
        if not (std := self.param.std_value):
            return self.scale
        if (len(std),) not in ((1,), item[:1]):
            message = f"there are {len(std)} std values for items of {shape_text(item)}"
            raise _error("std_value", message, "give one, or one for each channel")
        return self.scale / np.array(std, np.float32).reshape(-1, *[1] * (len(item) - 1))

    def mean_for(self, item: Shape) -> np.ndarray | None:
        """The mean for items of this shape: of that shape, or else one that broadcasts over their crops."""
        mean = self.mean
        if mean is None:
            return None
        if mean.ndim == 1:
            if (len(mean),) not in ((1,), item[:1]):
                message = f"there are {len(mean)} mean values for items of {shape_text(item)}"
                raise _error("mean_value", message, "give one, or one for each channel")
            return mean.reshape(-1, *[1] * (len(item) - 1))
        if len(item) == 3 and len(mean) == item[0]:
            for size in (item[1:], self.crop or item[1:]):
                if 0 < size[0] <= mean.shape[1] and size[1] <= mean.shape[2]:
                    return centre(mean, *size)
        message = f"the mean image is {shape_text(mean.shape)}, but the items are {shape_text(item)}"
        raise _error(
            "mean_file", message, "make a new one with minicaffe compute-image-mean, or use mean_value"
        )

    def __call__(self, items: Items, number: int = 0) -> np.ndarray:
        """Batch `number`, made from these items, as a new float32 array."""
        if not isinstance(items, np.ndarray) or self.crop or self.mirror:
            return self._one_by_one(items, number)
        batch, mean = items.astype(np.float32, order="C"), self.mean_for(items.shape[1:])
        if mean is not None:
            batch -= mean
        if self.scale != 1 or self.param.std_value:
            batch *= self.gain(items.shape[1:])
        return batch

    def packed(self, items: Items, number: int) -> Packed | np.ndarray:
        """The same, but put off if the items are byte images of one size."""
        item = items[0].shape
        alike = [items[0]] if isinstance(items, np.ndarray) else items
        if len(item) != 3 or any(each.dtype != np.uint8 or each.shape != item for each in alike):
            return self(items, number)
        size, mean, pixels = self.shape(item), self.mean_for(item), np.asarray(items)
        places = np.zeros((len(pixels), 3), np.int32)
        if self.crop or self.mirror:
            for place, (down, across, flip) in zip(places, self._draws(len(pixels), number)):
                corner = [part.start for part in self._window(item, down, across)[1:]] or [0, 0]
                place[:] = *corner, flip < 0.5
        mean = np.zeros(1, np.float32) if mean is None else mean
        means = self._uploaded_means.setdefault(mean.shape, {})
        return Packed(
            pixels, places, size, self.mirror, mean, self.gain(item), means, partial(self, pixels, number)
        )

    def _draws(self, count: int, number: int) -> list[list[float]]:
        """For each item: how far down and across its crop is, and whether it is mirrored."""
        if not (self.mirror or self.random_crop):
            return [[0.0] * 3] * count
        draws: list[list[float]] = generator(self.seed, BATCH, number).random((count, 3)).tolist()
        return draws

    def _one_by_one(self, items: Items, number: int) -> np.ndarray:
        from minicaffe.backends.cpu import pictures  # LLVM is slow to load

        shape = self.shape(items[0].shape)
        if len(shape) != 3:
            raise _error("mirror", f"only images can be mirrored, and the items are {shape_text(shape)}")
        batch = pictures.empty((len(items), *shape))
        own, mean, scale = None, np.empty(0), np.float32(1) if self.param.std_value else self.scale
        for item, target, (down, across, flip) in zip(items, batch, self._draws(len(items), number)):
            if item.shape != own:
                own, mean = item.shape, self._mean_rows(item.shape)
                if self.shape(own) != shape:
                    message = (
                        f"one batch holds items of {shape_text(items[0].shape)} and of {shape_text(own)}"
                    )
                    cure = "resize or crop them to one size, or use batch_size: 1"
                    if own[0] != shape[0]:
                        cure = "set force_color or force_gray in transform_param"
                    raise CaffeError(message, help=cure)
            window = self._window(item.shape, down, across)
            part = mean[window] if mean.shape == own else mean
            pictures.subtract_mean(item[window], part, target, self.mirror and flip < 0.5, scale)
        if self.param.std_value:
            batch *= self.gain(shape)
        return batch

    def _mean_rows(self, item: Shape) -> np.ndarray:
        """The mean in the shape of an item or of its crop, with every row written out."""
        mean, crop = self.mean_for(item), self.shape(item)
        if mean is not None and mean.shape in (item, crop):
            return mean
        return np.broadcast_to(np.zeros(crop[-1], np.float32) + (0 if mean is None else mean), crop)

    def _window(self, item: Shape, down: float, across: float) -> tuple[slice, ...]:
        if not self.crop:
            return ()
        spare_y, spare_x = item[1] - self.crop[0], item[2] - self.crop[1]
        if self.random_crop:
            y, x = int(down * (spare_y + 1)), int(across * (spare_x + 1))
        else:
            y, x = spare_y // 2, spare_x // 2
        return slice(None), slice(y, y + self.crop[0]), slice(x, x + self.crop[1])


def centre(image: np.ndarray, height: int, width: int) -> np.ndarray:
    y, x = (image.shape[-2] - height) // 2, (image.shape[-1] - width) // 2
    return image[..., y : y + height, x : x + width]
