"""Image files as OpenCV gives them to Caffe's data layers, and as scikit-image gives them to pycaffe."""

from __future__ import annotations

import contextlib
import importlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.data.decoding import metadata, pillow, png_stack, pnm
from minicaffe.errors import CaffeError, printable

# How each format starts, and Pillow's name for it.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "Jpeg"),
    "PNG": (rb"\x89PNG", "Png"),
    "BMP": (rb"BM", "Bmp"),
    "GIF": (rb"GIF8", "Gif"),
    "JPEG 2000": (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "Jpeg2K"),
    "PNM": (rb"P[1-6]\s", "Ppm"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "Tiff"),
    "WebP": (rb"RIFF.{4}WEBP", "WebP"),
}
_SIGNATURES = re.compile(b"|".join(b"(%s)" % start for start, _ in _FORMATS.values()), re.S)
_STRIPS = {"JPEG": metadata.strip_jpeg, "PNG": metadata.strip_png}

# The shares of blue, green and red in grey, and the bits of their sum, in OpenCV's three routines.
_GREY, _CONVERTED_GREY, _PNG_GREY = (
    ((1868, 9617, 4899), 14),
    ((3735, 19235, 9798), 15),
    ((3737, 19234, 9797), 15),
)


class Stored(NamedTuple):
    """A file's samples, H x W x C in their own type: grey, RGB, RGBA, or else inks."""

    samples: np.ndarray
    format: str
    turn: int = 1  # EXIF's orientation
    gamma: float = 1.0
    is_cmyk: bool = False
    needs_alpha_applied: bool = False


def decode(content: bytes, channels: int | None = 3) -> np.ndarray:
    """C x H x W bytes, grey or BGR. With no `channels` it keeps its own 1, 3 or 4, and is not turned."""
    with _blaming_file():
        stored = _read(content, wants_grey=channels == 1)
        return _planes(stored, channels)


def decode_stack(contents: Sequence[bytes], channels: int | None = 3) -> np.ndarray | None:
    """`decode` of each, as N x C x H x W, if they are small PNG files of one kind. That is much quicker."""
    if len(contents) < 2 or (stacked := png_stack.stack(contents)) is None:
        return None
    try:
        planes = _planes(_read(stacked[0])._replace(gamma=stacked[1]), channels)
    except Exception:  # `decode` will say which file is at fault
        return None
    return planes.reshape(len(planes), len(contents), -1, planes.shape[2]).swapaxes(0, 1)[:, :, 1:]


def upright_size(content: bytes) -> tuple[int, int]:
    """The height and width that `decode` gives. Of a JPEG or PNG file, no pixels are decoded."""
    with _blaming_file():
        kind = _kind(content)
        if kind in _STRIPS:
            image, turn, _ = _opened(content, kind)
            return image.size if 5 <= turn <= 8 else image.size[::-1]
    _, height, width = decode(content, 1).shape
    return height, width


def _planes(stored: Stored, channels: int | None) -> np.ndarray:
    samples = _as_bytes(stored)
    if channels or stored.format == "TIFF":
        samples = metadata.upright(samples, stored.turn)
    planes = samples.transpose(2, 0, 1)
    if not channels and len(planes) == 4:
        return planes[[2, 1, 0, 3]]
    planes = planes[2::-1]
    if channels == 1 and len(planes) == 3 and stored.format == "PNG":
        return _png_grey(planes, stored.gamma)
    if channels == 1 and len(planes) == 3 and stored.format in ("WebP", "JPEG 2000"):
        return _weighted(planes, *_CONVERTED_GREY)
    return with_channels(planes, channels) if channels else planes


def decode_floats(content: bytes) -> np.ndarray:
    """H x W x 1 or 3, in RGB order and not turned. Whole numbers of any depth are brought to [0, 1]."""
    with _blaming_file():
        stored = _read(content)
    samples = stored.samples
    if stored.is_cmyk:
        samples = np.rint((255 - samples[..., :3]) / 255 * (255 - samples[..., 3:])).astype(np.uint8)
    floats = samples[..., :3].astype(np.float32)
    if samples.dtype.kind == "i":  # to [-1, 1]
        return (floats + 0.5) / np.float32(np.iinfo(samples.dtype).max + 0.5)
    return floats / np.float32(np.iinfo(samples.dtype).max) if samples.dtype.kind == "u" else floats


@contextlib.contextmanager
def _blaming_file() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file
        cause = "there is not enough memory" if isinstance(error, MemoryError) else printable(str(error))
        raise CaffeError(f"cannot decode the image: {cause}") from None


def _kind(content: bytes) -> str:
    if not (found := _SIGNATURES.match(content)):
        raise ValueError(f"it is not one of {', '.join(_FORMATS)}" if content else "it is empty")
    return list(_FORMATS)[(found.lastindex or 1) - 1]


def _opened(content: bytes, kind: str) -> tuple[Any, int, float]:
    """Pillow's image, not yet decoded, with its EXIF orientation and its gamma."""
    content, exif, gamma = _STRIPS.get(kind, metadata.Stripped)(content)
    image = pillow.opened(content, _FORMATS[kind][1])
    return image, metadata.orientation(exif or image.info.get("exif", b"")), gamma


def _read(content: bytes, wants_grey: bool = False) -> Stored:
    kind = _kind(content)
    if kind == "PNM" and content[1:2] not in b"14":
        return Stored(pnm.read(content), kind)
    if kind == "TIFF":
        return _read_tiff(content)
    if kind == "JPEG 2000" and _is_deep_colour(content):  # Pillow would turn white into black
        raise ValueError("it is JPEG 2000 with over 8 bits of colour; save it as PNG or TIFF")
    image, turn, gamma = _opened(content, kind)
    if wants_grey:
        image.draft("L", None)  # a JPEG's grey is its luma plane
    samples = _gif_samples(image) if kind == "GIF" else _samples(image)
    return Stored(samples, kind, turn, gamma, image.mode == "CMYK")


def _is_deep_colour(jpeg2000: bytes) -> bool:
    size = jpeg2000[jpeg2000.find(b"\xff\x4f\xff\x51") + 40 :][
        :3
    ]  # the channels, and the first's bits less 1
    return len(size) == 3 and size[1] > 1 and size[2] & 0x7F > 7


def _read_tiff(content: bytes) -> Stored:
    from minicaffe.data.decoding import tiff  # it imports Pillow

    tags = tiff.read_tags(content)
    turn = tags.get(metadata.ORIENTATION)
    turn = turn if isinstance(turn, int) else 1
    if tiff.is_plain(tags):
        pillow.check_size(tags[tiff.IMAGEWIDTH], tags[tiff.IMAGELENGTH])
        return Stored(
            tiff.read(content, tags), "TIFF", turn, needs_alpha_applied=tiff.needs_alpha_applied(tags)
        )
    image = pillow.opened(content, "Tiff")
    applied = image.getexif().get(metadata.ORIENTATION, 1)  # Pillow turns it while loading, even by XMP
    samples = metadata.upright(_samples(image), {6: 8, 8: 6}.get(applied, applied))
    return Stored(samples, "TIFF", turn, is_cmyk=image.mode == "CMYK")


def _samples(image: Any) -> np.ndarray:
    image.load()
    if image.mode.startswith("I"):
        return np.asarray(image).clip(0, 65535).astype(np.uint16)[..., None]
    mode = "RGBA" if image.has_transparency_data else "RGB"
    mode = {"1": "L", "L": "L", "F": "F", "CMYK": "CMYK"}.get(image.mode, mode)
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _gif_samples(image: Any) -> np.ndarray:
    """Always colour. Where it is clear, the background shows."""
    samples = np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    background = (image.getpalette() or [])[3 * image.info.get("background", 0) :][:3]
    if samples.shape[2] == 4 and background:
        samples[samples[..., 3] == 0, :3] = background
    return samples


def _as_bytes(stored: Stored) -> np.ndarray:
    """With the rounding of the library that OpenCV uses for the format."""
    samples, is_tiff = stored.samples, stored.format == "TIFF"
    if samples.dtype.kind == "f" or samples.itemsize > 2:
        raise ValueError(f"its pixels are {samples.dtype} numbers, and Caffe's data layers take 8 or 16 bits")
    samples = samples.view(f"u{samples.itemsize}")
    if samples.itemsize == 2:
        is_rounded = is_tiff and samples.shape[2] > 1
        samples = ((samples + np.uint32(128)) // 257 if is_rounded else samples >> 8).astype(np.uint8)
    if stored.is_cmyk:
        ink, white = samples[..., :3].astype(np.int32), 255 - samples[..., 3:]
        if not is_tiff:
            return (white - (ink * white >> 8)).astype(np.uint8)
        return np.dstack([(255 - ink) * white // 255, np.full_like(white, 255)]).astype(np.uint8)
    if stored.needs_alpha_applied:
        colours = (samples[..., :3] * samples[..., 3:].astype(np.uint16) + 127) // 255
        return np.dstack([colours.astype(np.uint8), samples[..., 3:]])
    return samples


def _png_grey(pixels: np.ndarray, gamma: float) -> np.ndarray:
    """libpng's own conversion, which mixes in linear light if the file states its gamma."""
    if abs(gamma - 1) < 0.05:
        return _weighted(pixels, *_PNG_GREY, rounded=False)
    to_light, back = (np.rint((np.arange(256) / 255) ** g * 255).astype(np.uint8) for g in (1 / gamma, gamma))
    return np.where((pixels == pixels[0]).all(0), pixels[0], back[_weighted(to_light[pixels], *_PNG_GREY)])


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Grey, BGR or BGRA images as grey or BGR."""
    if images.shape[-3] == 1:
        return np.broadcast_to(images, (*images.shape[:-3], channels, *images.shape[-2:]))
    return _weighted(images, *_GREY) if channels == 1 else images[..., :3, :, :]


def _weighted(images: np.ndarray, weights: tuple[int, ...], bits: int, rounded: bool = True) -> np.ndarray:
    blue, green, red = (images[..., c : c + 1, :, :] * np.int32(weight) for c, weight in enumerate(weights))
    return ((blue + green + red + (rounded << (bits - 1))) >> bits).astype(np.uint8)
