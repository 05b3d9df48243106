"""Opening a file with Pillow, under OpenCV's limit on its size."""

from __future__ import annotations

import importlib
import io
import threading
from typing import Any

MOST_PIXELS = 1 << 30  # Pillow's own limit would refuse a phone's 200-megapixel photograph

_limit_lifted = threading.Lock()


def opened(content: bytes, plugin: str) -> Any:
    """The image, not yet loaded. Only the named plugin sees it: some of Pillow's start outside programs."""
    from PIL import Image

    module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    with _limit_lifted:  # the limit is global, and other code may rely on it
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = getattr(module, f"{plugin}ImageFile")(io.BytesIO(content))
        finally:
            Image.MAX_IMAGE_PIXELS = before
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"it is {width} by {height}, and the limit is {MOST_PIXELS:,} pixels")
