"""Bringing pictures of any size to a net's input without distorting them, and augmenting them on the way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images
from minicaffe.data.prefetch import parallel_map
from minicaffe.errors import CaffeError
from minicaffe.proto.caffe_pb2 import AugmentationParameter

if TYPE_CHECKING:
    from PIL.Image import Image

    from minicaffe.data.datasets import Dataset

Box = tuple[float, float, float, float]  # left, top, right, bottom
CACHE_BYTES = 1 << 30  # of decoded pictures, for each data layer
_RANGES = {"min_area": (0.01, 1), "max_aspect": (1, 10), "rotation": (0, 180), "hue": (0, 0.5)}


def check(param: AugmentationParameter) -> None:
    for field, value in param.ListFields():
        least, most = _RANGES.get(field.name, (0, 1))
        if not np.float32(least) <= value <= most:
            message = f"{field.name} must be from {least} to {most}, got {value:g}"
            raise CaffeError(message, field=("transform_param", "augment_param", field.name))


def moves_pixels(param: AugmentationParameter) -> bool:
    return param.min_area < 1 or param.max_aspect > 1 or param.rotation > 0


def centre(pixels: np.ndarray, size: Shape, fraction: float) -> np.ndarray:
    """As timm and torchvision test: resize until `size` is `fraction` of the picture, and cut it out."""
    (height, width), sides = pixels.shape[1:], [int(side / fraction + 1e-3) for side in size]
    zoom = max(sides[0] / height, sides[1] / width)
    whole = tuple(max(int(old * zoom + 1e-6), new) for old, new in zip((height, width), size))
    top, left = (round((length - new) / 2) for length, new in zip(whole, size))
    box = left, top, left + size[1], top + size[0]
    if math.prod(whole) < 64 * math.prod(size):
        return _pixels(_resized(_picture(pixels), whole).crop(box))
    # Of a very long picture, only that part is resized. It rounds a little differently.
    return _pixels(
        _resized(_picture(pixels), size, (box[0] / zoom, box[1] / zoom, box[2] / zoom, box[3] / zoom))
    )


def augment(
    pixels: np.ndarray,
    size: Shape,
    param: AugmentationParameter,
    random: np.random.Generator,
    fraction: float = 0,
) -> np.ndarray:
    """A random variant of a picture, of `size`. With a `fraction`, the picture keeps its proportions."""
    from PIL.Image import Resampling

    if fraction and param.min_area == param.max_aspect == 1:
        picture = _picture(centre(pixels, size, fraction))
    else:
        picture = _resized(
            _picture(pixels), size, _random_box(pixels.shape[1:], size, param, random, fraction)
        )
    if param.rotation:
        angle, grey = (
            random.uniform(-param.rotation, param.rotation),
            (int(np.asarray(picture).mean()),) * len(pixels),
        )
        picture = picture.rotate(angle, Resampling.BILINEAR, fillcolor=grey)
    if param.brightness or param.contrast or param.saturation or param.hue:
        picture = _recoloured(picture, param, random)
    result = _pixels(picture)
    if random.random() < param.erasing:
        area, aspect = random.uniform(0.02, 1 / 3), math.exp(random.uniform(-1.2, 1.2))
        shares = math.sqrt(area * aspect), math.sqrt(area / aspect)
        height, width = (min(math.ceil(side * share), side) for side, share in zip(size, shares))
        top, left = random.integers(size[0] - height + 1), random.integers(size[1] - width + 1)
        result = result.copy()
        result[:, top : top + height, left : left + width] = random.integers(
            256, size=(len(result), height, width)
        )
    return result


def _random_box(
    own: Shape, size: Shape, param: AugmentationParameter, random: np.random.Generator, in_proportion: float
) -> Box:
    zoom = min(own[0] / size[0], own[1] / size[1])
    largest = (size[0] * zoom, size[1] * zoom) if in_proportion else own
    share, stretch = random.uniform(param.min_area, 1), param.max_aspect ** random.uniform(-1, 1)
    height = min(largest[0] * math.sqrt(share / stretch), own[0])
    width = min(largest[1] * math.sqrt(share * stretch), own[1])
    top, left = random.uniform(0, own[0] - height), random.uniform(0, own[1] - width)
    return left, top, left + width, top + height


def _recoloured(picture: Image, param: AugmentationParameter, random: np.random.Generator) -> Image:
    """All four changes are one matrix. Grey is the channels' mean, so their order does not matter."""
    spans = param.brightness, param.contrast, param.saturation
    brightness, contrast, saturation = (random.uniform(1 - span, 1 + span) for span in spans)
    angle = random.uniform(-param.hue, param.hue) * 2 * math.pi
    gain, shift = brightness * contrast, brightness * (1 - contrast) * float(np.asarray(picture).mean())
    if picture.mode == "L":
        return picture.point(np.rint(np.arange(256) * gain + shift).clip(0, 255).astype(int).tolist())
    grey, turn = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.full(3, 3**-0.5))
    matrix = grey + saturation * (math.cos(angle) * (np.eye(3) - grey) + math.sin(angle) * turn)
    return picture.convert("RGB", tuple(np.c_[gain * matrix, np.full(3, shift)].ravel()))


def _picture(pixels: np.ndarray) -> Image:
    """The channels stay in the order that they have."""
    from PIL import Image

    if pixels.dtype != np.uint8 or pixels.ndim != 3 or len(pixels) not in (1, 3):
        message = "only grey or colour images of bytes can be augmented, or cut by crop_fraction"
        raise CaffeError(message, field=("transform_param",))
    planes = [Image.fromarray(plane) for plane in pixels]  # quicker than NumPy's interleaving
    return Image.merge("RGB", planes) if planes[1:] else planes[0]


def _pixels(picture: Image) -> np.ndarray:
    return np.stack([np.asarray(plane) for plane in picture.split()])


def _resized(picture: Image, size: Shape, box: Box | None = None) -> Image:
    from PIL.Image import Resampling

    if box:  # rounding may have taken it outside
        box = box[0], box[1], min(box[2], picture.width), min(box[3], picture.height)
    return picture.resize((size[1], size[0]), Resampling.BICUBIC, box)


class Framer:
    """Makes a Feed layer's items of `shape`. Decoding a photograph is slow, so it keeps small copies."""

    def __init__(
        self, dataset: Dataset, shape: Shape, fraction: float, param: AugmentationParameter | None
    ) -> None:
        self.dataset, self.shape, self.fraction, self.param = dataset, shape, fraction, param
        self._kept: dict[int, np.ndarray] = {}
        self._room = CACHE_BYTES

    def batch(self, numbers: Sequence[int], randoms: Sequence[np.random.Generator]) -> np.ndarray:
        missing = [number for number in dict.fromkeys(numbers) if number not in self._kept]
        fresh = dict(zip(missing, self.dataset.pictures(missing, self._reduced) if missing else ()))
        for number, pixels in fresh.items():
            self._keep(number, pixels)

        def finished(place: int) -> np.ndarray:
            pixels = fresh[numbers[place]] if numbers[place] in fresh else self._kept[numbers[place]]
            if self.param:
                pixels = augment(pixels, self.shape[1:], self.param, randoms[place], self.fraction)
            return images.with_channels(pixels, self.shape[0])

        return np.stack(parallel_map(finished, range(len(numbers))))

    def offer(self, number: int, pixels: np.ndarray) -> None:
        """Take a picture that has been decoded for another purpose."""
        if self._room > 0:
            self._keep(number, self._reduced(pixels))

    def _keep(self, number: int, pixels: np.ndarray) -> None:
        if self._room > 0:
            self._kept[number] = pixels
            self._room -= pixels.nbytes

    def _reduced(self, pixels: np.ndarray) -> np.ndarray:
        """The item; or if it is to be augmented, a copy with the detail that its smallest crop can show."""
        if len(pixels) > 1:
            pixels = images.with_channels(pixels, self.shape[0])
        if not self.param:
            return centre(pixels, self.shape[1:], self.fraction)
        least = min(math.sqrt(self.param.min_area / self.param.max_aspect), self.fraction or 1)
        zoom = max(new / least / old for new, old in zip(self.shape[1:], pixels.shape[1:]))
        if zoom >= 1:
            return np.array(pixels, order="C")
        return _pixels(_resized(_picture(pixels), tuple(math.ceil(side * zoom) for side in pixels.shape[1:])))
