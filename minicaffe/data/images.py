"""Images as Caffe's OpenCV gives them: uint8, channels x height x width, in BGR order."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data.decoding import decode, decode_stack, png_stack, with_channels
from minicaffe.errors import CaffeError, MissingData, quoted, shape_text
from minicaffe.formats.paths import reporting

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's names for the formats that OpenCV reads.
FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jp2": "JPEG2000", ".jpeg": "JPEG", ".jpg": "JPEG", ".jfif": "JPEG",
    ".pbm": "PPM", ".pgm": "PPM", ".png": "PNG", ".pnm": "PPM", ".ppm": "PPM", ".tif": "TIFF",
    ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_SUFFIXES = tuple(FORMATS)
_SLASHES, _DRIVE = ("/\\", ":") if os.name == "nt" else ("/", None)
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a pipe would wait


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
    with naming(path):
        return decode(path.read_bytes(), channels)


def load_stack(names: Sequence[str], folders: Sequence[Path], channels: int | None = 3) -> np.ndarray | None:
    """The images as one array, if they are small PNG files of one kind. Else they must be loaded singly.

    Each name is tried in `folders`, in order.
    """
    # Joining paths properly would take as long as reading the files.
    places, contents = [os.path.join(folder, "") for folder in dict.fromkeys(folders)], []
    for name in names:
        if not name.endswith((".png", ".PNG")):
            return None
        content = _small_file(name, [""] if name[0] in _SLASHES or name[1] == _DRIVE else places)
        if not content:
            return None
        contents.append(content)
    return decode_stack(contents, channels)


def _small_file(name: str, places: list[str]) -> bytes:
    """Its first match in `places`, or nothing if that is large or odd. `open` takes thrice as long."""
    for place in places:
        try:
            file = os.open(place + name, _READING)
            try:
                content = os.read(file, png_stack.LARGEST)
            finally:
                os.close(file)
            return content if len(content) < png_stack.LARGEST else b""
        except FileNotFoundError:
            continue
        except (OSError, ValueError):
            break
    return b""


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Put the image's name into the errors of reading and decoding it."""
    try:
        yield
    except FileNotFoundError:
        raise MissingData(f"there is no image {quoted(path)}") from None
    except OSError as error:
        raise CaffeError(f"cannot read the image {quoted(path)}: {error.strerror or error}") from None
    except CaffeError as error:
        raise CaffeError(f"{quoted(path)}: {error.message}") from None


def to_pillow(pixels: np.ndarray) -> Image:
    from PIL import Image

    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels[2::-1].transpose(1, 2, 0))


def encode(pixels: np.ndarray, suffix: str) -> bytes:
    """`pixels` as the content of a file whose name ends in `suffix`, a key of FORMATS."""
    file = io.BytesIO()
    to_pillow(pixels).save(file, FORMATS[suffix], quality=95, lossless=True)  # OpenCV's defaults
    return file.getvalue()


def resize(images: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize the last two axes exactly as OpenCV's INTER_LINEAR does, which for uint8 is in fixed point."""
    if images.shape[-2:] == (height, width):
        return images
    from minicaffe.backends.cpu import pictures  # LLVM is slow to load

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
