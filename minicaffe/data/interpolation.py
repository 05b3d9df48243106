"""Resizing byte images in each of OpenCV's five ways."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.data import images


def resized(image: np.ndarray, size: Shape, interpolation: str = "LINEAR") -> np.ndarray:
    """For C x H x W. LINEAR and NEAREST are exact; AREA, CUBIC and LANCZOS4 may be a grey level off."""
    if interpolation == "LINEAR" or image.shape[1:] == size:
        return images.resize(image, *size)
    from minicaffe.backends.cpu import pictures  # Numba is slow to import

    if interpolation == "AREA" and (image.shape[1] < size[0] or image.shape[2] < size[1]):
        interpolation = "ENLARGED_AREA"
    return pictures.filtered(
        image, *(_taps(old, new, interpolation) for old, new in zip(image.shape[1:], size))
    )


@lru_cache(maxsize=4096)
def _taps(old: int, new: int, interpolation: str) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel: some old ones, and their weights."""
    scale, places = 1 / (new / old), np.arange(new)[:, None]
    first = np.floor(places * scale)
    if interpolation == "NEAREST":
        pixels, weights = first, np.ones((new, 1))
    elif interpolation == "ENLARGED_AREA":
        share = np.maximum(places + 1 - (first + 1) * (new / old), 0) % 1
        pixels, weights = first + [0, 1], np.hstack([1 - share, share])
    elif interpolation == "AREA":
        pixels = first + np.arange(int(scale) + 2)
        weights = np.maximum(
            np.minimum(pixels + 1, (places + 1) * scale) - np.maximum(pixels, places * scale), 0
        )
    else:
        reach, centres = 2 if interpolation == "CUBIC" else 4, (places + 0.5) * scale - 0.5
        pixels = np.floor(centres) + np.arange(1 - reach, reach + 1)
        d = np.abs(pixels - centres)
        cubic = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
        weights = cubic if interpolation == "CUBIC" else np.sinc(d) * np.sinc(d / 4)
    weights = weights / weights.sum(axis=1, keepdims=True)
    return pixels.clip(0, old - 1).astype(np.int32), weights.astype(np.float32)
