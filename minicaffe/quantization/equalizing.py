"""Bringing a blob's channels to like ranges, since they must share one grid.

A channel can be scaled up in the layer that makes it and down in a depthwise convolution that reads it. That
costs the weights nothing, because each output channel's weights have a step of their own.
"""

from __future__ import annotations

import numpy as np

from minicaffe.convert.draft import Step, Value
from minicaffe.quantization.wiring import Wiring, is_dense, is_depthwise, is_rectifier

Bounds = dict[Value, tuple[np.ndarray, np.ndarray]]  # each channel's least and greatest value

_SCALING = ("ReLU", "PReLU", "Pooling")  # these commute with a positive factor
_HEADROOM = 3  # a channel stays this far below the widest, so that values beyond the samples' still fit
_LARGEST_GAIN = 64


def equalize(wiring: Wiring, products: list[Step], bounds: Bounds) -> None:
    """Change the weights of `products`, and the `bounds` with them. The net's outputs stay as they are."""
    for maker in (step for step in products if not is_dense(step)):
        chain = _scaled_with(wiring, maker.tops[0])
        readers = wiring.readers[chain[-1]]
        is_free = all(x in products and is_depthwise(x) for x in readers)
        if chain[-1] in wiring.outputs or not readers or not is_free:
            continue
        gains = _gains(*bounds[chain[-1]])
        maker.arrays = [array * _along_first_axis(gains, array) for array in maker.arrays]
        for reader in readers:
            weights = reader.arrays[0]
            reader.arrays[0] = weights / _along_first_axis(gains.repeat(len(weights) // len(gains)), weights)
        for value in bounds.keys() & chain:
            bounds[value] = bounds[value][0] * gains, bounds[value][1] * gains


def _scaled_with(wiring: Wiring, value: Value) -> list[Value]:
    """`value`, and those after it whose channels would be scaled as its own are."""
    chain = [value]
    while (step := wiring.sole_reader(chain[-1])) and step.spec.type in _SCALING:
        chain.append(step.tops[0])
    # A ReLU6 commutes too, since no channel is scaled beyond the widest, which is within 6.
    return [*chain, step.tops[0]] if step and is_rectifier(step) else chain


def _gains(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    reach = np.maximum(high, -low)
    ratios = np.divide(reach.max(), reach, out=np.ones_like(reach), where=reach > 0)
    gains: np.ndarray = np.clip(ratios / _HEADROOM, 1, _LARGEST_GAIN)
    return gains


def _along_first_axis(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 1))
