"""The range that a blob's 256 levels should cover."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minicaffe import int8

_BINS = 8192
_MOST_COUNTED = 1 << 22  # of the values in all the batches
_SHARES = 0.96 ** np.arange(80)  # of the whole range, that are tried


class Grid(NamedTuple):
    """The values (q - zero_point) * scale, for q from 0 to 255."""

    scale: float
    zero_point: int

    @classmethod
    def over(cls, low: float, high: float) -> Grid:
        """`low` <= 0 <= `high`. Zero is always on the grid, since padding and ReLU need it exact."""
        scale = (high - low) / int8.LARGEST_BYTE
        scale = float(np.float32(scale if scale > 2 * int8.SMALLEST_STEP else 1))
        return cls(scale, round(-low / scale))

    def serves_for(self, other: Grid) -> bool:
        """Whether it covers nearly all that `other` does, with steps at most twice as long."""
        own, wanted = ((np.array([0, int8.LARGEST_BYTE]) - x.zero_point) * x.scale for x in (self, other))
        return self.scale <= 2 * other.scale and bool((abs(own) >= 0.9 * abs(wanted)).all())


class Histogram:
    """Of values between two bounds. One beyond them counts as if it lay on the bound."""

    def __init__(self, low: float, high: float, batches: int) -> None:
        self.low, self.high = min(low, 0.0), max(high, 0.0)
        self.width = max((self.high - self.low) / _BINS, int8.SMALLEST_STEP)
        self.counts = np.zeros(_BINS)
        self._most, self._random = -(-_MOST_COUNTED // batches), np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        values, weight = values.ravel(), max(values.size / self._most, 1)
        if weight > 1:
            values = values[self._random.integers(values.size, size=self._most)]
        places = (values[values != 0] - self.low) / self.width  # zeros have no error on any grid
        self.counts += weight * np.bincount(places.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS)

    def best_grid(self) -> Grid:
        """The one with the least squared error: clipping a few outliers buys finer steps for the rest."""
        [filled] = self.counts.nonzero()
        centres, counts = self.low + (filled + 0.5) * self.width, self.counts[filled]

        def error(low: float, high: float) -> float:
            return float((np.square(int8.nearest(centres, *Grid.over(low, high)) - centres) * counts).sum())

        low, high = self.low, self.high
        for _ in range(2 if low and high else 1):  # each end in turn
            high = min(np.unique(self.high * _SHARES)[::-1].tolist(), key=lambda end: error(low, end))
            low = min(np.unique(self.low * _SHARES).tolist(), key=lambda end: error(end, high))
        return Grid.over(low, high)
