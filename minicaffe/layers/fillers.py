"""First values for parameters."""

from __future__ import annotations

import math

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError, did_you_mean, quoted, shape_text
from minicaffe.proto.caffe_pb2 import FillerParameter

TYPES = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
DETERMINISTIC = ("constant", "bilinear")
PAIRS = 1 << 14  # of normal values that are made at a time, in the cache


def check(filler: FillerParameter, shape: Shape) -> None:
    """Raise if `filler` cannot fill a blob of `shape`. The error's field is within the filler."""
    kind = filler.type
    if kind not in TYPES:
        cure = did_you_mean(kind, TYPES) or f"the types are {', '.join(TYPES)}"
        raise CaffeError(f"unknown filler type {quoted(kind)}", help=cure, field=("type",))
    if filler.sparse != -1 and (kind != "gaussian" or filler.sparse < 0):
        raise CaffeError("sparse is a count of 0 or more, and only for gaussian fillers", field=("sparse",))
    if kind == "gaussian" and not filler.std > 0:
        raise CaffeError(f"std must be above 0, got {filler.std:g}", field=("std",))
    if kind == "uniform" and not filler.min <= filler.max:
        raise CaffeError(f"min ({filler.min:g}) is above max ({filler.max:g})", field=("min",))
    if kind == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
        message = f"the bilinear filler needs 4 axes and a square kernel, but the blob is {shape_text(shape)}"
        raise CaffeError(message, field=("type",))


def _fan(filler: FillerParameter, shape: Shape) -> float:
    fan_in, fan_out = (math.prod(shape) / length for length in (*shape, 1, 1)[:2])
    return (fan_in, fan_out, (fan_in + fan_out) / 2)[filler.variance_norm]


def _bilinear(size: int) -> np.ndarray:
    tent = 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2)
    return np.outer(tent, tent)


def _box_muller(rng: np.random.Generator, values: np.ndarray) -> None:
    """Standard normal values, in a third of NumPy's time. Their last bits may differ between processors."""
    for start in range(0, len(values), 2 * PAIRS):
        part = values[start : start + 2 * PAIRS]
        half = -(-len(part) // 2)
        bits = rng.bit_generator.random_raw(half).view(np.int32).astype(np.float32)
        radius, angle = np.abs(bits[:half]), bits[half:] * np.float32(math.pi / 2**31)
        radius += 0.5
        radius *= 2.0**-31
        np.log(radius, out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        np.multiply(radius, np.cos(angle), out=part[:half])
        np.multiply(radius[: len(part) - half], np.sin(angle[: len(part) - half]), out=part[half:])


def fill(
    filler: FillerParameter, shape: Shape, rng: np.random.Generator, is_data: bool = False
) -> np.ndarray:
    """A seed gives the same weights on any machine. For data, drawn in every pass, speed comes first."""
    check(filler, shape)
    kind, values = filler.type, np.empty(shape, np.float32)
    if kind in DETERMINISTIC or not values.size:
        values[...] = _bilinear(shape[-1]) if kind == "bilinear" else filler.value
    elif kind in ("gaussian", "msra"):
        if is_data and values.size > 4096:
            _box_muller(rng, values.reshape(-1))
        else:
            rng.standard_normal(dtype=np.float32, out=values)
        values *= (
            filler.std if kind == "gaussian" else math.sqrt(2 / _fan(filler, shape) / (1 + filler.alpha**2))
        )
        if kind == "gaussian" and filler.mean:
            values += filler.mean
        if filler.sparse >= 0:
            values *= rng.random(shape, np.float32) < filler.sparse / (*shape, 1)[0]
    elif kind == "positive_unitball":
        rng.random(dtype=np.float32, out=values)
        values /= values.sum(axis=tuple(range(1, len(shape))), keepdims=True)
    else:
        reach = math.sqrt(3 / _fan(filler, shape))
        low, high = (filler.min, filler.max) if kind == "uniform" else (-reach, reach)
        rng.random(dtype=np.float32, out=values)
        values *= high - low
        values += low
    return values
