"""Kernels for images on their way into a net. They run on the threads that fetch data, outside the pool."""

from __future__ import annotations

from typing import Any

import numpy as np

from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel
from minicaffe.backends.cpu.runtime.simd import at
from minicaffe.backends.cpu.runtime.strided import head
from minicaffe.backends.ops import Shape


@inlined
def _subtract_row(source: Any, step: int, means: Any, to: Any, width: int, mirror: bool, scale: Any) -> None:
    if mirror:
        for x in range(width):
            to[width - 1 - x] = (np.float32(source[x * step]) - means[x]) * scale
    else:
        for x in range(width):
            to[x] = (np.float32(source[x * step]) - means[x]) * scale


@kernel
def _subtract(
    image: Any, strides: Any, mean: Any, mean_strides: Any, out: Any, mirror: bool, scale: Any
) -> None:
    channels, height, width = out.shape
    for c in range(channels):
        for y in range(height):
            source, to = at(image, c * strides[0] + y * strides[1]), at(out, (c * height + y) * width)
            means = at(mean, c * mean_strides[0] + y * mean_strides[1])
            if strides[2] == 1:  # constants let the loop be vectorised
                _subtract_row(source, 1, means, to, width, mirror, scale)
            elif strides[2] == 3:
                _subtract_row(source, 3, means, to, width, mirror, scale)
            else:
                _subtract_row(source, strides[2], means, to, width, mirror, scale)


def empty(shape: Shape) -> np.ndarray:
    """Room for a batch. The system would take as long to clear new pages as it takes to fill them."""
    return memory.empty(shape, np.dtype(np.float32))


def _steps(x: np.ndarray) -> tuple[int, ...]:
    return tuple([stride // x.itemsize for stride in x.strides])


def subtract_mean(
    image: np.ndarray, mean: np.ndarray, out: np.ndarray, mirror: bool, scale: np.float32
) -> None:
    """out = (image - mean) scale, on three axes. `out` and each row of `mean` must be contiguous."""
    image = image if image.dtype == np.uint8 else np.require(image, np.float32, "A")
    _subtract(head(image), _steps(image), head(mean), _steps(mean), out, mirror, scale)


@kernel
def _resize(image: Any, strides: Any, down: Any, across: Any, lines: Any, out: Any) -> None:
    planes, height, width = out.shape
    for plane in range(planes):
        for y in range(height):
            for side in range(2):
                source, line = (
                    at(image, plane * strides[0] + down[side, y] * strides[1]),
                    at(lines, side * width),
                )
                for x in range(width):
                    left, right = source[across[0, x] * strides[2]], source[across[1, x] * strides[2]]
                    line[x] = (left * across[2, x] + right * across[3, x]) >> 4
            to, above, below = at(out, (plane * height + y) * width), down[2, y], down[3, y]
            for x in range(width):
                to[x] = ((lines[x] * above >> 16) + (lines[width + x] * below >> 16) + 2) >> 2


def resize(planes: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Blend bytes in OpenCV's fixed point. Each new row or column has two sources, and then their weights."""
    out = np.empty((len(planes), down.shape[1], across.shape[1]), np.uint8)
    _resize(head(planes), _steps(planes), down, across, np.empty(2 * out.shape[2], np.int32), out)
    return out


@kernel
def _filter(image: Any, rows: Any, down: Any, columns: Any, across: Any, line: Any, out: Any) -> None:
    planes, height, width = out.shape
    for plane in range(planes):
        for y in range(height):
            line.fill(0)
            for tap in range(rows.shape[1]):
                source, weight = image[plane, rows[y, tap]], down[y, tap]
                for x in range(len(line)):
                    line[x] += weight * np.float32(source[x])
            for x in range(width):
                total = np.float32(0.5)
                for tap in range(columns.shape[1]):
                    total += across[x, tap] * line[columns[x, tap]]
                out[plane, y, x] = np.int32(min(max(total, np.float32(0)), np.float32(255)))


def filtered(image: np.ndarray, down: tuple[np.ndarray, ...], across: tuple[np.ndarray, ...]) -> np.ndarray:
    """Resize bytes. Each axis has, for each new pixel, a row of old ones and a row of their weights."""
    out = np.empty((len(image), len(down[0]), len(across[0])), np.uint8)
    _filter(
        np.require(image, requirements=["C", "W"]), *down, *across, np.empty(image.shape[2], np.float32), out
    )
    return out


@inlined
def _byte(value: Any) -> Any:
    return np.rint(min(max(value, np.float32(0)), np.float32(255)))


@inlined
def _level(hue: Any, turn: float, value: Any, chroma: Any) -> Any:
    """One channel of a colour whose hue is in sixths of the circle."""
    k = hue + np.float32(turn)
    k = k - np.float32(6) if k >= 6 else k
    return np.rint(value - chroma * min(max(min(k, np.float32(4) - k), np.float32(0)), np.float32(1)))


@kernel
def _recolour(blues: Any, greens: Any, reds: Any, saturation: Any, hue: Any) -> None:
    f = np.float32
    for index in range(len(blues)):
        b, g, r = f(blues[index]), f(greens[index]), f(reds[index])
        value = max(b, max(g, r))
        spread = value - min(b, min(g, r))
        sixths = g - b if value == r else b - r + f(2) * spread if value == g else r - g + f(4) * spread
        h = np.rint(sixths * f(30) / max(spread, f(1)))
        h = _byte((h + f(180) if h < 0 else h) + hue) / f(30)
        h = h - f(6) if h >= 6 else h
        chroma = value * _byte(np.rint(spread * f(255) / max(value, f(1))) * saturation) / f(255)
        blues[index] = np.int32(_level(h, 1, value, chroma))
        greens[index] = np.int32(_level(h, 3, value, chroma))
        reds[index] = np.int32(_level(h, 5, value, chroma))


def recolour(planes: np.ndarray, saturation: float, hue: float) -> None:
    """Scale the saturation of contiguous BGR bytes and add to their hue, which runs to 180 as in OpenCV."""
    _recolour(*planes.reshape(3, -1), np.float32(saturation), np.float32(hue))


@kernel
def _brighten(values: Any, shift: Any, gain: Any) -> None:
    for index in range(len(values)):
        values[index] = np.int32(_byte(_byte(np.float32(values[index]) + shift) * gain))


def brighten(planes: np.ndarray, shift: float, gain: float) -> None:
    """Add `shift` to contiguous bytes, and then multiply them by `gain`."""
    _brighten(planes.reshape(-1), np.float32(shift), np.float32(gain))
