"""Changes to the colours of byte images, rounded at each step as OpenCV rounds them."""

from __future__ import annotations

import numpy as np


def distorted_colours(
    image: np.ndarray, brightness: float, before: float, saturation: float, hue: float, after: float
) -> np.ndarray:
    """Add `brightness`, multiply by `before`, scale the saturation, add `hue` (of 180), and multiply by
    `after`.
    """
    if (brightness, before, saturation, hue, after) == (0, 1, 1, 0, 1):
        return image
    from minicaffe.backends.cpu import pictures  # Numba is slow to import

    planes = np.array(image, order="C")
    if (brightness, before) != (0, 1):
        pictures.brighten(planes, brightness, before)
    if (saturation, hue) != (1, 0) and len(planes) == 3:
        pictures.recolour(planes, saturation, hue)
    if after != 1:
        pictures.brighten(planes, 0, after)
    return planes
