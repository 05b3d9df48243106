"""The arithmetic of eight-bit nets, as in ONNX: blobs are unsigned with a zero point, and weights signed.

`xp` is NumPy, or a module that mirrors it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

LARGEST_BYTE = 255
LARGEST_WEIGHT = 127
CONVOLUTIONS = ("Convolution", "DepthwiseConvolution", "ConvolutionDepthwise")  # that take `int8_weights`
SMALLEST_STEP = 1e-30  # far from the denormal numbers, which kernels flush to zero


def quantize(xp: Any, x: Any, scale: float, zero_point: int) -> Any:
    return xp.clip(xp.rint(x * np.float32(1 / scale)) + zero_point, 0, LARGEST_BYTE).astype(np.uint8)


def dequantize(q: Any, scale: np.floating[Any], zero_point: int) -> Any:
    """The result has the type of `scale`."""
    return (q.astype(scale.dtype) - zero_point) * scale


def nearest(x: np.ndarray, scale: float, zero_point: int) -> np.ndarray:
    """What a Quantize layer gives."""
    rounded: np.ndarray = dequantize(quantize(np, x, scale, zero_point), np.float32(scale), zero_point)
    return rounded


def either_side(x: np.ndarray, scale: float, zero_point: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that `x` may fairly be rounded to. They differ only about halfway."""
    return nearest(x - scale / 100, scale, zero_point), nearest(x + scale / 100, scale, zero_point)


def split_weights(xp: Any, w: Any, axis: int) -> tuple[Any, Any]:
    """Whole numbers from -127 to 127, still as floats; and each channel's step, shaped to multiply them."""
    others = tuple(other for other in range(w.ndim) if other != axis)
    steps = xp.maximum(xp.abs(w).max(axis=others, keepdims=True, initial=0) / LARGEST_WEIGHT, SMALLEST_STEP)
    return xp.rint(w / steps), steps


def round_weights(xp: Any, w: Any, axis: int) -> Any:
    """Rounding the result again changes nothing."""
    multiples, steps = split_weights(xp, w, axis)
    return multiples * steps
