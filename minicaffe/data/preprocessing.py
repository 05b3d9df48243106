"""How images and arrays become a net's input. Training stores this, so that prediction does the same."""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import framing, images
from minicaffe.data.datasets import reshaped
from minicaffe.data.transform import Transform
from minicaffe.errors import CaffeError, quoted, shape_text
from minicaffe.formats.blobs import read_blob, write_blob
from minicaffe.formats.paths import atomic_write, read_text
from minicaffe.proto.caffe_pb2 import TransformationParameter

FILE = "preprocessing.json"
MEAN_FILE = "preprocessing.binaryproto"


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The steps, in order. One that is None or 0 is left out."""

    channels: int | None = 3  # to decode to; None for the file's own
    order: str | None = "BGR"  # or "RGB"; None if the training data did not tell
    size: Shape | None = None  # height and width
    shape: Shape | None = None  # of the input, to which `images.fit` brings an image
    crop: int | Shape = 0  # a side, or a height and a width
    mean: np.ndarray | None = None  # an image, or one value for each channel
    scale: float = 1.0
    trained_on: str | None = None  # "pixels", or other "numbers"; None if this is not training's record
    classes: tuple[str, ...] = ()
    mean_file: Path | None = None  # where `mean` was read from
    crop_fraction: float = 0  # if not 0, resizing keeps the proportions, and takes this much of the centre
    std: np.ndarray | None = None  # divides, after the mean: one value, or one for each channel

    def __str__(self) -> str:
        is_grey = self.channels == 1 or (self.shape or ())[:-2] == (1,)
        steps = ["grey" if is_grey else self.order or "colour"]
        steps += [f"resized to {shape_text(size)}" for size in [self.size] if size]
        if self.shape and self.shape[1:] != self.size:
            steps.append(f"brought to {shape_text(self.shape)}")
        if self.crop_fraction:
            steps.append(f"from the central {self.crop_fraction * 100:.3g}% of the shorter side")
        if self.crop:
            steps.append(f"cropped to {self.crop if isinstance(self.crop, int) else shape_text(self.crop)}")
        if self.mean is not None:
            values = "a mean image" if self.mean.ndim > 1 else " ".join(f"{value:g}" for value in self.mean)
            steps.append(f"less {values}")
        if self.std is not None:
            steps.append(f"over {' '.join(f'{value:g}' for value in self.std)}")
        return ", ".join([*steps, *[f"times {self.scale:g}"] * (self.std is None or self.scale != 1)])

    @property
    def crop_sides(self) -> Shape:
        return (self.crop, self.crop) if isinstance(self.crop, int) else self.crop

    @cached_property
    def transform(self) -> Transform:
        std = None if self.std is None else self.std.tolist()
        param = TransformationParameter(scale=self.scale, std_value=std)
        self.write_crop(param)
        transform = Transform(param, False, Path())
        transform.mean = self.mean
        return transform

    def write_crop(self, param: TransformationParameter) -> None:
        if not isinstance(self.crop, int):
            param.crop_h, param.crop_w = self.crop
        elif self.crop:
            param.crop_size = self.crop

    def refuse_unknown_images(self) -> None:
        if self.trained_on == "numbers":
            cure = "give .npy arrays like those, or say how with --scale, and --mean and --rgb if need be"
            raise CaffeError(
                "the net was trained on arrays, which do not tell how to prepare an image", help=cure
            )
        if self.order is None and self.channels != 1:
            cure = "say which with --rgb or --bgr; Pillow and most data sets give RGB, and OpenCV BGR"
            raise CaffeError(
                "the net was trained on arrays, which do not tell their channel order", help=cure
            )

    def image(self, path: Path) -> np.ndarray:
        """The input for an image file, as a batch of one."""
        pixels = images.load(path, self.channels)
        if self.order == "RGB" and len(pixels) >= 3:
            pixels = pixels[[2, 1, 0, 3][: len(pixels)]]
        return self._pixels(pixels[None])

    def _pixels(self, batch: np.ndarray) -> np.ndarray:
        if self.size and (self.shape or not self.crop_fraction):
            batch = images.resize(batch, *self.size)
        if self.crop_fraction and (size := self.shape[1:] if self.shape else self.size):
            batch = np.stack([framing.centre(pixels, size, self.crop_fraction) for pixels in batch])
        return self.transform(images.fit(batch, self.shape) if self.shape else batch)

    def undone(self, values: np.ndarray) -> np.ndarray:
        """One input of the net as an image again, in BGR. Numbers that were never pixels are stretched."""
        if self.trained_on == "pixels":
            mean = self.transform.mean_for(values.shape)
            pixels = values / self.transform.gain(values.shape) + (0 if mean is None else mean)
        else:
            pixels = (values - values.min()) * (255 / (np.ptp(values) or 1))
        pixels = np.rint(np.nan_to_num(pixels)).clip(0, 255).astype(np.uint8)
        return pixels if self.order == "BGR" and self.trained_on == "pixels" else pixels[::-1]

    def items(self, array: np.ndarray, declared: Shape, name: str) -> np.ndarray:
        """A view of `array` with an axis for its items, be they one or many, for an input of `declared`."""
        if array.dtype.kind not in "biuf" or not array.size:
            raise CaffeError(f"{quoted(name)} holds no numbers")
        for shape in (self._stored(declared), declared):
            for batch in (array, array[None]):
                if batch.ndim and math.prod(batch.shape[1:]) == math.prod(shape):
                    return reshaped(batch, shape, quoted(name))
        if self._are_pixels(array) and 2 <= array.ndim <= 4:
            if array.ndim == 3:
                array = array[None] if {array.shape[0], array.shape[2]} & {1, 3, 4} else array[:, None]
            array = array[None, None] if array.ndim == 2 else array
            return array if array.shape[1] in (1, 3, 4) else array.transpose(0, 3, 1, 2)
        if array.ndim == len(declared) + 1 > 2 and array.shape[1] == declared[0]:  # the net may take any size
            return array
        message = (
            f"{quoted(name)} is {shape_text(array.shape)}, but the net takes items of {shape_text(declared)}"
        )
        raise CaffeError(message, help="give one item, or several along the first axis")

    def array(self, batch: np.ndarray, name: str) -> np.ndarray:
        """The input for some of `items`. Bytes are images, with their channels in the net's order."""
        if self._are_pixels(batch) and batch.ndim == 4 and batch.shape[1] in (1, 3, 4):
            return self._pixels(images.with_channels(batch, self.channels) if self.channels else batch)
        if self.trained_on == "pixels" and batch.dtype.kind == "f":
            self.refuse_raw_pixels(batch, name)
            batch = batch.astype(np.float32)
        else:
            batch = self.transform(batch)
        return (
            reshaped(batch, self.shape, quoted(name))
            if self.shape and self.trained_on and not self.crop
            else batch
        )

    def _are_pixels(self, array: np.ndarray) -> bool:
        return array.dtype == np.uint8 and self.trained_on != "numbers"

    def _stored(self, declared: Shape) -> Shape:
        return (self.channels or declared[0], *self.size) if self.size else self.shape or declared

    def refuse_raw_pixels(self, batch: np.ndarray, name: str) -> None:
        """Floats are taken as the finished input, so they must lie where training's inputs lay."""
        mean = np.zeros(1) if self.mean is None else self.mean
        scale = self.scale / (1 if self.std is None else self.std.min())
        low, high = sorted((-mean.max() * scale, (255 - mean.min()) * scale))
        slack = (high - low) / 10
        if batch.min() < low - slack or batch.max() > high + slack:
            message = (
                f"{quoted(name)} holds floats from {batch.min():g} to {batch.max():g}, which go in as they"
            )
            message += f" are, but training's inputs were from {low + 0:g} to {high:g}"
            raise CaffeError(message, help="if they are pixels, give them as uint8")

    def save(self, folder: Path) -> None:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["mean_file"]
        for name in "crop_fraction", "std":
            if not np.any(fields[name]):
                del fields[name]
        if self.mean is not None and self.mean.ndim > 1:
            write_blob(folder / MEAN_FILE, self.mean)
            fields["mean"] = MEAN_FILE
        with atomic_write(folder / FILE) as file:
            file.write(json.dumps(fields, indent=1, default=np.ndarray.tolist).encode() + b"\n")

    @classmethod
    def load(cls, folder: Path) -> Preprocessing:
        try:
            fields = json.loads(read_text(folder / FILE))
            mean = fields.pop("mean")
            if isinstance(mean, str):
                fields["mean_file"] = (folder / mean).absolute()
                mean = read_blob(folder / mean)
            elif mean is not None:
                mean = np.array(mean, np.float32)
            if "std" in fields:
                fields["std"] = np.array(fields["std"], np.float32)
            fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
            return cls(mean=mean, **fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CaffeError(f"{quoted(folder / FILE)} is damaged: {error}") from None
