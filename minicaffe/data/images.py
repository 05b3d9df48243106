"""Images as Caffe's OpenCV gives them: uint8, channels x height x width, in BGR order."""

from __future__ import annotations

import io
import math
import os
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, MissingData, printable, quoted, shape_text
from minicaffe.formats.paths import reporting

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's names for the formats that OpenCV reads. It knows others, some of which start outside programs.
FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jp2": "JPEG2000", ".jpeg": "JPEG", ".jpg": "JPEG", ".jfif": "JPEG",
    ".pbm": "PPM", ".pgm": "PPM", ".png": "PNG", ".pnm": "PPM", ".ppm": "PPM", ".tif": "TIFF",
    ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_READABLE = tuple(dict.fromkeys(("JPEG", "PNG", *FORMATS.values())))
_SUFFIXES = tuple(FORMATS)


def images_under(folder: str | Path) -> list[str]:
    """The image files at any depth below `folder`, sorted, less hidden ones.

    They are strings, because making and sorting a Path for each takes much longer than the search.
    """
    found = []
    with reporting("read", folder):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                found += images_under(entry.path)
            elif entry.name.lower().endswith(_SUFFIXES):
                found.append(entry.path)
    return found


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def load(path: Path, channels: int | None = 3) -> np.ndarray:
    try:
        return decode(path.read_bytes(), channels)
    except FileNotFoundError:
        raise MissingData(f"there is no image {quoted(path)}") from None
    except OSError as error:
        raise CaffeError(f"cannot read the image {quoted(path)}: {error.strerror}") from None
    except CaffeError as error:
        raise CaffeError(f"{quoted(path)}: {error.message}") from None


def decode(content: bytes, channels: int | None = 3) -> np.ndarray:
    """A file's pixels, with 1 or 3 channels. None keeps its own 1, 3 or 4, and ignores EXIF rotation."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_READABLE)
        kind = image.format
        if channels == 1:
            image.draft("L", None)  # a JPEG's grey is its luma plane
        image.load()
        if channels:
            ImageOps.exif_transpose(image, in_place=True)
        pixels = _planes(image, keep_alpha=channels is None)
    except UnidentifiedImageError:
        cause = f"it is not one of {', '.join(_READABLE)}" if content else "it is empty"
        raise CaffeError(f"cannot decode the image: {cause}") from None
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        raise CaffeError(f"cannot decode the image: {printable(str(error))}") from None
    if channels == 1 and kind == "PNG" and len(pixels) == 3:
        return _png_grey(pixels, image.info)
    return with_channels(pixels, channels) if channels else pixels


def _png_grey(pixels: np.ndarray, info: dict[Any, Any]) -> np.ndarray:
    """libpng's own conversion, which mixes in linear light if the file states its gamma."""
    weights = (3737, 19234, 9797)
    is_srgb = "srgb" in info or b"sRGB" in (info.get("icc_profile") or b"")
    gamma = 1 / 2.2 if is_srgb else info.get("gamma") or 1
    if abs(gamma - 1) < 0.05:
        return _weighted(pixels, weights, 15, rounded=False)
    to_light, back = (np.rint((np.arange(256) / 255) ** g * 255).astype(np.uint8) for g in (1 / gamma, gamma))
    return np.where((pixels == pixels[0]).all(0), pixels[0], back[_weighted(to_light[pixels], weights, 15)])


def _planes(image: Image, keep_alpha: bool) -> np.ndarray:
    if image.mode.startswith("I"):
        return (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)[None]
    if image.mode in ("1", "L"):
        return np.asarray(image if image.mode == "L" else image.convert("L"))[None]
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, and Caffe's are bytes")
    if image.mode == "CMYK":
        ink = np.asarray(image).transpose(2, 0, 1).astype(np.int32)
        white = 255 - ink[3]
        return (white - (ink[2::-1] * white >> 8)).astype(np.uint8)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    planes = np.asarray(image if image.mode == mode else image.convert(mode)).transpose(2, 0, 1)
    return planes[[2, 1, 0, 3]] if keep_alpha and mode == "RGBA" else planes[2::-1]


def to_pillow(pixels: np.ndarray) -> Image:
    from PIL import Image

    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[2::-1].transpose(1, 2, 0))


def encode(pixels: np.ndarray, suffix: str) -> bytes:
    """`pixels` as the content of a file whose name ends in `suffix`, a key of FORMATS."""
    file = io.BytesIO()
    to_pillow(pixels).save(file, FORMATS[suffix], quality=95, lossless=True)  # OpenCV's defaults
    return file.getvalue()


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Grey, BGR or BGRA images as grey or BGR."""
    if images.shape[-3] == 1:
        return np.broadcast_to(images, (*images.shape[:-3], channels, *images.shape[-2:]))
    return _weighted(images, (1868, 9617, 4899), 14) if channels == 1 else images[..., :3, :, :]


def _weighted(images: np.ndarray, weights: Shape, bits: int, rounded: bool = True) -> np.ndarray:
    blue, green, red = (images[..., c : c + 1, :, :] * np.int32(weight) for c, weight in enumerate(weights))
    return ((blue + green + red + (rounded << (bits - 1))) >> bits).astype(np.uint8)


def resize(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize the last two axes exactly as OpenCV's INTER_LINEAR does, which for uint8 is in fixed point."""
    if images.shape[-2:] == (height, width):
        return images
    from minicaffe.backends.cpu import pictures  # Numba is slow to import

    down, across = _taps(images.shape[-2], height, False), _taps(images.shape[-1], width, True)
    planes = images.reshape(-1, *images.shape[-2:])
    return pictures.resize(planes, down, across).reshape(*images.shape[:-2], height, width)


@lru_cache(maxsize=256)
def _taps(old: int, new: int, across: bool) -> np.ndarray:
    """The two source pixels of each new one, and their weights out of 2048."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    if across:  # at the top and bottom OpenCV blends the edge row with itself, which rounds differently
        centres = centres.clip(0, old - 1)
    first = np.floor(centres)
    share = centres - first
    pixels = np.stack([first, first + 1]).clip(0, old - 1)
    return np.array([*pixels, np.rint((1 - share) * 2048), np.rint(share * 2048)], np.int32)


def is_image_shape(shape: Shape) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 1


def fit(images: np.ndarray, shape: Shape) -> np.ndarray:
    """Make each image an item of `shape`. The images are the last three axes.

    An image's shape is met by resizing. Any other takes the pixels in order: in colour or grey if
    that makes as many, and otherwise those of the smallest grey square that has enough.
    """
    batch, own, count = images.shape[:-3], images.shape[-3:], math.prod(shape)
    if own == shape:
        return images
    if own[0] not in (1, 3, 4) and math.prod(own) != count:
        raise CaffeError(f"cannot fit an image of {shape_text(own)} to an input of {shape_text(shape)}")
    if len(shape) == 2 and is_image_shape((1, *shape)):
        return fit(images, (1, *shape)).reshape(batch + shape)
    if is_image_shape(shape) and own[0] in (1, 3, 4):
        # Fewer channels are quicker to resize.
        images = images if own[0] == 1 else with_channels(images, shape[0])
        return with_channels(resize(images, *shape[1:]), shape[0])
    if math.prod(own) != count:
        images = with_channels(images, 1)
        if math.prod(own[1:]) != count:
            side = math.isqrt(count - 1) + 1
            images = resize(images, side, side)
    return images.reshape(*batch, -1)[..., :count].reshape(batch + shape)
