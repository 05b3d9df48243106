"""Convolutions whose outputs would fill half a register or less: a few neighbouring pixels act as one.

That pixel has all their outputs, and a window that covers all theirs, with zeros where a tap is not its own.
"""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends.cpu.convolution import direct
from minicaffe.backends.cpu.elementwise.blend import repeated
from minicaffe.backends.cpu.elementwise.finishing import Scaling
from minicaffe.backends.cpu.products.gemm import Panels
from minicaffe.backends.cpu.runtime.emitter import LANES
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, copy, pixels, zeros
from minicaffe.backends.epilogue import Epilogue
from minicaffe.backends.ops import Shape, Window

LEAST_TERMS = 1024  # in a row of pixels. The height may not count, since bands must give the same bits


def pixels_together(window: Window, inputs: int, outputs: int, size: Shape, in_integers: bool) -> int:
    """Floats gain only where windows overlap, since their zeros call for a look at the result afterwards."""
    if len(size) != 2 or window.dilation[1] > 1 or size[1] * inputs * math.prod(window.kernel) < LEAST_TERMS:
        return 1
    if window.kernel[1] < window.stride[1] + (not in_integers):
        return 1
    return max((n for n in range(1, LANES // 2 // outputs + 1) if size[1] % n == 0), default=1)


def _widened(window: Window, together: int) -> Window:
    (height, width), (down, across) = window.kernel, window.stride
    return window._replace(kernel=(height, width + (together - 1) * across), stride=(down, together * across))


def widened_weights(w: np.ndarray, window: Window, together: int) -> np.ndarray:
    """`w` is as `direct` takes it, with one group."""
    if together == 1:
        return w
    wide = zeros((1, *_widened(window, together).kernel, w.shape[-2], together, w.shape[-1]), w.dtype)
    for n in range(together):
        copy(wide[:, :, n * window.stride[1] :, :, n][:, :, : window.kernel[1]], w)
    return wide.reshape(*wide.shape[:-2], -1)


def forward(
    x: np.ndarray,
    panels: Panels,
    outputs: int,
    window: Window,
    size: Shape,
    together: int,
    bias: np.ndarray | None,
    epilogue: Epilogue,
    scaling: Scaling | None = None,
) -> np.ndarray:
    """As `direct.forward`, for the panels of widened weights."""
    if together == 1:
        return direct.forward(x, panels, outputs, window, size, bias, epilogue, scaling)
    shape = len(x), size[0], size[1] // together, together * outputs
    bias, slope, *terms = repeated((bias, epilogue.slope, *(scaling or ())), together)
    addend = None if epilogue.addend is None else channels_first(pixels(epilogue.addend).reshape(shape))
    own = epilogue._replace(slope=slope, addend=addend, into=None)
    scaling = (terms[0], terms[1]) if terms else None
    y = direct.forward(x, panels, shape[-1], _widened(window, together), shape[1:3], bias, own, scaling)
    y = y.reshape(len(x), *size, outputs)
    if not epilogue.into:
        return y
    whole, first = epilogue.into
    copy(part := channels_last(whole)[..., first : first + outputs], y)
    return part
