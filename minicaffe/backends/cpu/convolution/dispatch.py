"""Which algorithm computes a convolution. Wherever that could change a bit, shapes alone decide."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution import direct, few_outputs, windows, winograd
from minicaffe.backends.cpu.convolution.costs import choose_tile, is_square, pays_in_integers
from minicaffe.backends.cpu.convolution.padding import padded
from minicaffe.backends.cpu.convolution.repair import MOST_AXES, repair
from minicaffe.backends.cpu.convolution.toom_cook import LINE, WHOLE_TILE
from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.blend import finished
from minicaffe.backends.cpu.elementwise.pointwise import add_up
from minicaffe.backends.cpu.products import integers
from minicaffe.backends.cpu.products.gemm import Panels
from minicaffe.backends.cpu.products.words import as_words
from minicaffe.backends.cpu.runtime.recording import cached
from minicaffe.backends.cpu.runtime.strided import (
    channels_first,
    channels_last,
    contiguous,
    copied,
    copy,
    pixels,
    zeros,
)
from minicaffe.backends.devices import choice
from minicaffe.backends.epilogue import BFLOAT16, BYTES, NOTHING, Epilogue, float_type
from minicaffe.backends.ops import Cache, Shape, Window

Shaped = Any  # an array, or whatever has its shape and type

MOST_COPIES = 4  # outputs of a group with one input, up to which it counts as depthwise
MOST_TAPS = 1 << 13  # of a depthwise kernel, which adds them one by one


def _fold(x: np.ndarray, pad: Shape, size: Shape, s: int) -> np.ndarray:
    """Each s x s block of pixels as one pixel, which turns a stride of s into a stride of 1."""
    blocks = padded(x, pad, (size[0] * s, size[1] * s)).reshape(len(x), size[0], s, size[1], -1)
    return contiguous(blocks.swapaxes(2, 3)).reshape(len(x), *size, -1)


def _unfold(x: np.ndarray, pad: Shape, size: Shape, s: int) -> np.ndarray:
    images, height, width, _ = x.shape
    blocks = contiguous(x.reshape(images, height, width, s, -1).swapaxes(2, 3))
    return padded(blocks.reshape(images, height * s, width * s, -1)[:, pad[0] :, pad[1] :], (0, 0), size)


def _folded_weights(w: np.ndarray, s: int, cache: Cache | None) -> np.ndarray:
    def fold() -> np.ndarray:
        k, r = w.shape[1], -(-w.shape[1] // s)
        return _fold(contiguous(w).reshape(1, k, k, -1), (0, 0), (r, r), s).reshape(1, r, r, -1, w.shape[-1])

    return cached(cache, "blocks", fold)


def _folded_size(size: Shape, window: Window) -> Shape:
    return tuple(n + -(-k // s) - 1 for n, k, s in zip(size, window.kernel, window.stride))


def _by_group(weights: np.ndarray, groups: int) -> np.ndarray:
    """Caffe's outputs x inputs x kernel... as groups x kernel... x inputs x outputs."""
    split = weights.reshape(groups, -1, *weights.shape[1:])
    return split.transpose(0, *range(3, split.ndim), 2, 1)


@functools.lru_cache(maxsize=1024)
def _sharers(groups: int, inputs: int, outputs: int, kernel: Shape) -> int:
    """How many narrow groups to treat as one that fills a vector, with zeros between their weights."""
    counts = (n for n in range(1, LINE + 1) if groups % n == 0 and n * max(inputs, outputs) <= LINE)
    return (
        1
        if len(kernel) > MOST_AXES or _is_depthwise(inputs, outputs, kernel, groups)
        else max(counts, default=1)
    )


def _own_weights(joined: np.ndarray, groups: int, sharers: int) -> np.ndarray:
    """A writable view of each group's own part of contiguous `joined` weights."""
    split = joined.reshape(groups // sharers, sharers, len(joined) // groups, sharers, -1)
    return np.einsum("gsosi->gsoi", split)


def _joined(weights: np.ndarray, groups: int, cache: Cache | None) -> tuple[np.ndarray, int]:
    outputs, inputs, *kernel = weights.shape
    if (sharers := _sharers(groups, inputs, outputs // groups, tuple(kernel))) == 1:
        return weights, groups

    def join() -> np.ndarray:
        joined = zeros((outputs, sharers * inputs, *kernel), weights.dtype)
        own = _own_weights(joined, groups, sharers)
        copy(own, contiguous(weights).reshape(own.shape))
        return joined

    return cached(cache, "joined", join), groups // sharers


def _is_depthwise(inputs: int, outputs: int, kernel: Shape, groups: int) -> bool:
    is_small = len(kernel) == 2 and math.prod(kernel) <= MOST_TAPS
    return inputs == 1 and outputs <= MOST_COPIES and is_small and groups > 1


def _repeated(x: np.ndarray, copies: int) -> np.ndarray:
    """Each channel of a depthwise input, once for each output that it has."""
    spread = x if copies == 1 else np.broadcast_to(x[..., None], (*x.shape, copies))
    return contiguous(spread).reshape(*x.shape[:-1], -1)


def _depthwise_weights(weights: np.ndarray, in_words: bool, cache: Cache | None) -> np.ndarray:
    def arrange() -> np.ndarray:
        taps = contiguous(weights[:, 0].transpose(1, 2, 0))
        return contiguous(as_words(taps, 0)) if in_words else taps

    return cached(cache, ("depthwise", in_words), arrange)


def _tile(x: Shaped, size: Shape, window: Window, shape: Shape, for_weights: bool = False) -> int:
    """`shape` is that of the weights, by group."""
    if not choice.winograd:
        return 0
    if x.dtype == BYTES:
        return WHOLE_TILE * pays_in_integers(x.shape[0], size, window, *shape[-2:], shape[0])
    return choose_tile(x.shape[0], size, window, *shape[-2:], shape[0], for_weights, x.dtype == BFLOAT16)


def is_direct(x: Shaped, weights: Shaped, window: Window, groups: int) -> bool:
    """Whether `forward` does without Winograd's algorithm."""
    outputs, inputs = weights.shape[0] // groups, weights.shape[1]
    if _is_depthwise(inputs, outputs, window.kernel, groups):
        return True
    n = _sharers(groups, inputs, outputs, window.kernel)
    return not _tile(x, window.positions(x.shape[2:]), window, (groups // n, n * inputs, n * outputs))


def _hides_infinity(epilogue: Epilogue) -> bool:
    return bool(epilogue.bounds or epilogue.hard_swish or epilogue.grid)


def _split(epilogue: Epilogue, must_wait: bool) -> tuple[Epilogue, Epilogue]:
    """What the kernel does, and what is left for a pass afterwards."""
    return (NOTHING, epilogue) if must_wait else (epilogue, NOTHING)


def _forward_in_integers(
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    size: Shape,
    groups: int,
    cache: Cache | None,
    bias: np.ndarray | None,
    epilogue: Epilogue,
    stays_direct: bool,
) -> np.ndarray:
    copies = len(weights) // groups
    assert epilogue.input_grid
    if _is_depthwise(weights.shape[1], copies, window.kernel, groups):
        arrange = functools.partial(_depthwise_weights, in_words=True, cache=None)
        taps, scaling = integers.prepared(weights, epilogue.input_grid, arrange, cache)
        return windows.weighted_sum(_repeated(x, copies), taps, window, size, False, bias, epilogue, scaling)

    together = few_outputs.pixels_together(window, weights.shape[1], copies, size, True) if groups == 1 else 1

    def packed(whole: np.ndarray) -> Panels:
        w = _by_group(*_joined(whole, groups, None))
        return direct.panels_for(few_outputs.widened_weights(w, window, together), True)

    def transformed(whole: np.ndarray) -> Panels | None:
        signed = whole.view(np.int8)
        is_exact = winograd.is_exact_for(signed.reshape(len(signed), -1))
        return winograd.transformed_bytes(_by_group(signed, groups)) if is_exact else None

    # Both ways give the same bits, so it may matter whether the weights are steady, and what they are.
    if not stays_direct and cache is not None and _tile(x, size, window, (groups, weights.shape[1], copies)):
        u, scaling = integers.prepared(weights, epilogue.input_grid, transformed, cache, "transformed")
        if u:
            return winograd.forward_in_integers(x, u, len(weights), window.pad, size, bias, epilogue, scaling)
    panels, scaling = integers.prepared(weights, epilogue.input_grid, packed, cache, ("packed", together))
    return few_outputs.forward(x, panels, len(weights), window, size, together, bias, epilogue, scaling)


def forward(
    x: np.ndarray,
    weights: np.ndarray,
    window: Window,
    groups: int,
    cache: Cache | None,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
    exact: bool = False,
    size: Shape = (),
) -> np.ndarray:
    """If it must be `exact`, as a sum of whole numbers or of zeros can be, Winograd's is not used."""
    size, x = size or window.positions(x.shape[2:]), channels_last(x)
    if not len(x):
        return channels_first(finishing.result((0, *size, len(weights)), x.dtype, epilogue))
    if epilogue.input_grid:
        y = _forward_in_integers(x, weights, window, size, groups, cache, bias, epilogue, exact)
        return channels_first(y)
    joined, count = _joined(weights, groups, cache)
    w = _by_group(joined, count)
    inputs, outputs = w.shape[-2:]
    if _is_depthwise(inputs, outputs, window.kernel, count):
        x, taps = _repeated(x, outputs), _depthwise_weights(joined, x.dtype == BFLOAT16, cache)
        return channels_first(windows.weighted_sum(x, taps, window, size, False, bias, epilogue))
    m = 0 if exact else _tile(x, size, window, w.shape)
    together = (
        few_outputs.pixels_together(window, inputs, outputs, size, False) if groups == 1 and not m else 1
    )
    needs_repair = bool(m) or count != groups or together > 1
    epilogue, rest = _split(epilogue, needs_repair and _hides_infinity(epilogue))
    if m:
        source, pad, s = x, window.pad, window.stride[0]
        if s > 1:
            source, pad = _fold(x, pad, _folded_size(size, window), s), (0, 0)
            w = _folded_weights(w, s, cache)
        y = winograd.forward(source, w, pad, size, m, cache, bias, epilogue)
    else:

        def packed() -> Panels:
            return direct.panels_for(few_outputs.widened_weights(w, window, together), x.dtype == BFLOAT16)

        panels = cached(cache, ("direct", x.dtype, together), packed)
        y = few_outputs.forward(x, panels, len(weights), window, size, together, bias, epilogue)
    if needs_repair:
        repair(y, x, weights, window, groups, count, m or 1, bias=bias, epilogue=epilogue)
    return finished(channels_first(y), rest)


def input_grad(
    dy: np.ndarray,
    weights: np.ndarray,
    size: Shape,
    window: Window,
    groups: int,
    cache: Cache | None,
    bias: np.ndarray | None = None,
    epilogue: Epilogue = NOTHING,
    exact: bool = False,
) -> np.ndarray:
    joined, count = _joined(weights, groups, cache)
    w, dy = _by_group(joined, count), channels_last(dy)
    inputs, outputs = w.shape[-2:]
    if not len(dy):
        return channels_first(finishing.result((0, *size, count * inputs), dy.dtype, epilogue))
    if _is_depthwise(inputs, outputs, window.kernel, count):
        epilogue, rest = _split(epilogue, outputs > 1)
        taps = _depthwise_weights(joined, dy.dtype == BFLOAT16 and max(window.stride) == 1, cache)
        dx = windows.weighted_sum(
            contiguous(dy), taps, window, size, True, None if outputs > 1 else bias, epilogue
        )
        if outputs > 1:
            dx = add_up(contiguous(np.moveaxis(dx.reshape(*dx.shape[:-1], count, outputs), -1, 0)))
        return finished(channels_first(dx), rest, bias if outputs > 1 else None)
    m, s = 0 if exact else _tile(dy, dy.shape[1:-1], window, w.shape), window.stride[0]
    is_narrow = is_square(window) and count == 1 and inputs < LINE  # too few to fill a vector
    folds = s > 1 and (m > 0 or is_narrow)
    overlaps = bool(m) and winograd.overlaps(dy.shape[:3], size, m)
    is_late = folds or overlaps or (bias is not None and direct.has_gaps(window, size))
    bias, late_bias = (None, bias) if is_late else (bias, None)
    takes_addend = max(window.stride) == 1 or epilogue.addend is None
    epilogue, rest = _split(epilogue, is_late or _hides_infinity(epilogue) or not takes_addend)
    if folds:
        w, covered = _folded_weights(w, s, cache), _folded_size(dy.shape[1:-1], window)
        if m:
            dx = winograd.input_grad(dy, w, (0, 0), covered, m, cache, None, epilogue)
        else:
            unit = Window(w.shape[1:3], (1, 1), (0, 0), (1, 1))
            dx = direct.input_grad(dy, w, unit, covered, cache, None, epilogue)
        dx = _unfold(dx, window.pad, size, s)
    elif m:
        dx = winograd.input_grad(dy, w, window.pad, size, m, cache, bias, epilogue)
    else:
        dx = direct.input_grad(dy, w, window, size, cache, bias, epilogue)
    if m or folds or count != groups:
        tile = m if m and not (folds or overlaps) else 1
        repair(dx, dy, weights, window, groups, count, tile, True, bias, epilogue)
    return finished(channels_first(dx), rest, late_bias)


def weight_grad(x: np.ndarray, dy: np.ndarray, window: Window, groups: int) -> np.ndarray:
    if (sharers := _sharers(groups, x.shape[1] // groups, dy.shape[1] // groups, window.kernel)) > 1:
        own = _own_weights(_weight_grad(x, dy, window, groups // sharers), groups, sharers)
        return copied(own).reshape(dy.shape[1], -1, *window.kernel)
    return _weight_grad(x, dy, window, groups)


def _weight_grad(x: np.ndarray, dy: np.ndarray, window: Window, groups: int) -> np.ndarray:
    x, dy = channels_last(x), pixels(dy)
    size, inputs, outputs = dy.shape[1:-1], x.shape[-1] // groups, dy.shape[-1] // groups
    shape = (groups * outputs, inputs, *window.kernel)
    if not len(x):
        return np.zeros(shape, float_type(x.dtype))
    if _is_depthwise(inputs, outputs, window.kernel, groups):
        taps = windows.weight_grad(_repeated(x, outputs), dy, window)
        return contiguous(taps.transpose(2, 0, 1)).reshape(shape)
    if m := _tile(x, size, window, (groups, inputs, outputs), True):
        k, s = window.kernel[0], window.stride[0]
        if s == 1:
            dw = winograd.weight_grad(x, dy, k, window.pad, m, groups)
        else:
            r = -(-k // s)
            dw = winograd.weight_grad(
                _fold(x, window.pad, _folded_size(size, window), s), dy, r, (0, 0), m, 1
            )
            dw = _unfold(contiguous(dw).reshape(1, r, r, -1), (0, 0), window.kernel, s)
            dw = dw.reshape(1, k, k, inputs, outputs)
    else:
        dw = direct.weight_grad(x, dy, window, groups)
    return contiguous(dw.transpose(0, dw.ndim - 1, dw.ndim - 2, *range(1, dw.ndim - 2))).reshape(shape)
