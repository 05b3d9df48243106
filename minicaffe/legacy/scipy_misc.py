"""The image functions that `scipy.misc` had until SciPy 1.3, with their habit of stretching to 0-255."""

from __future__ import annotations

from typing import Any

import numpy as np

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "cubic": 3}  # Pillow's numbers


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> np.ndarray:
    """Map `cmin` to `cmax`, by default the data's own range, onto `low` to `high`. Bytes stay as they are."""
    if data.dtype == np.uint8:
        return data
    cmin, cmax = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
    if cmax < cmin or not 0 <= low <= high <= 255:
        raise ValueError("cmin must not be above cmax, and low and high must be in order, from 0 to 255")
    factor = (high - low) / float((cmax - cmin) or 1)
    return (((data - cmin) * factor + low).clip(low, high) + 0.5).astype(np.uint8)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    pal: Any = None,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    from PIL import Image

    values = np.asarray(arr)
    if values.ndim == 3:
        counts = [count for count in (3, 4) if count in values.shape]
        axis = values.shape.index(counts[0]) if channel_axis is None and counts else channel_axis
        if axis is None or values.shape[axis] not in (3, 4):
            raise ValueError("an image must have 3 or 4 channels")
        pixels = np.moveaxis(bytescale(values, cmin, cmax, high, low), axis, 2)
        return Image.frombytes(mode or "RGBA"[: pixels.shape[2]], pixels.shape[1::-1], pixels.tobytes())
    if values.ndim != 2 or mode not in (None, "L", "P", "F"):
        raise ValueError("an image must have 3 axes, or 2 and the mode L, P or F")
    if mode == "F":
        return Image.fromarray(values.astype(np.float32))
    image = Image.fromarray(np.ascontiguousarray(bytescale(values, cmin, cmax, high, low)))
    if pal is not None or mode == "P":
        image.putpalette(np.asarray(np.arange(256).repeat(3) if pal is None else pal, np.uint8).tobytes())
    return image


def fromimage(im: Any, flatten: bool = False, mode: str | None = None) -> np.ndarray:
    if mode is None and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    image = im.convert(mode) if mode not in (None, im.mode) else im
    return np.array(image.convert("F") if flatten else image.convert("L") if image.mode == "1" else image)


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> np.ndarray:
    from PIL import Image

    with Image.open(name) as image:
        return fromimage(image, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> np.ndarray:
    """`size` is a percentage if it is an integer, a factor if it is a float, or else the height and width."""
    image = toimage(arr, mode=mode)
    if np.ndim(size) == 0:
        factor = size / 100 if isinstance(size, int | np.integer) else size
        size = int(image.height * factor), int(image.width * factor)
    return fromimage(image.resize((size[1], size[0]), _FILTERS[interp]))
