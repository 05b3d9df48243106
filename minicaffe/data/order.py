"""Random choices that depend only on a seed and a place in the run, so that any batch can be made afresh."""

from __future__ import annotations

import numpy as np

# What a stream of random numbers is for.
BATCH, EPOCH, ROWS, SKIP = range(4)


def generator(seed: int, purpose: int, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *place])


class Order:
    """An endless sequence of passes over `count` items, each in a new order if `shuffle` is set."""

    def __init__(self, count: int, shuffle: bool, seed: int) -> None:
        self.count, self.shuffle, self.seed = count, shuffle, seed
        self._epoch = -1
        self._permutation = np.empty(0, np.uint32)

    def take(self, start: int, size: int) -> np.ndarray:
        """The items at places `start` to `start + size` of the sequence."""
        parts = []
        while size:
            epoch, first = divmod(start, self.count)
            last = min(first + size, self.count)
            parts.append(self._shuffled(epoch)[first:last] if self.shuffle else np.arange(first, last))
            start, size = start + last - first, size - (last - first)
        return np.concatenate(parts, dtype=np.intp)

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            self._permutation = np.arange(self.count, dtype=np.uint32)
            generator(self.seed, EPOCH, epoch).shuffle(self._permutation)
            self._epoch = epoch
        return self._permutation
