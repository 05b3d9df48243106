"""Random choices that depend only on a seed and a place in the run, so that any batch can be made afresh."""

from __future__ import annotations

import numpy as np

# What a stream of random numbers is for.
BATCH, EPOCH, ROWS, SKIP, AUGMENT, CLASS = range(6)

MIXED_RUNS = 512  # at most this many are being fed at one time


def generator(seed: int, purpose: int, *place: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *place])


class Order:
    """An endless sequence of passes over `count` items, each in a new order if `shuffle` is set.

    For a store that is slow to seek in, `run` neighbours travel together, and are mixed with the items of
    other runs from all over it.
    """

    def __init__(self, count: int, shuffle: bool, seed: int, run: int = 1) -> None:
        self.count, self.shuffle, self.seed, self.run = count, shuffle, seed, run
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
            random = generator(self.seed, EPOCH, epoch)
            items = np.arange(0, self.count, self.run, dtype=np.uint32)
            random.shuffle(items)
            if self.run > 1:
                items = np.add.outer(items, np.arange(self.run, dtype=np.uint32)).ravel()
                items = items[items < self.count]
                for part in np.array_split(items, -(-self.count // (MIXED_RUNS * self.run))):
                    random.shuffle(part)
            self._epoch, self._permutation = epoch, items
        return self._permutation


class BalancedOrder(Order):
    """The classes take turns, in a new order in each round. Each goes through its own items in passes."""

    def __init__(self, labels: np.ndarray, seed: int) -> None:
        self.members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        super().__init__(len(self.members), True, seed)
        seeds = generator(seed, CLASS).integers(1 << 62, size=self.count).tolist()
        self._within = [Order(len(members), True, own) for members, own in zip(self.members, seeds)]

    def take(self, start: int, size: int) -> np.ndarray:
        turns = enumerate(super().take(start, size), start)
        return np.array(
            [self.members[c][self._within[c].take(place // self.count, 1)[0]] for place, c in turns]
        )
