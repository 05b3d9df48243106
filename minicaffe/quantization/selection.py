"""Choosing what stays in float32, by how far each rounding moves the net's outputs."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from minicaffe.convert.comparing import Arrays
from minicaffe.convert.draft import Step
from minicaffe.quantization.probe import observe
from minicaffe.quantization.wiring import Wiring

T = TypeVar("T", bound=Hashable)
_ENOUGH = 1 << 24  # output values to judge by; a net that gives maps has that many in a few items


class Drift:
    """How far a blob has moved: the deviation of its errors, over that of its values."""

    def __init__(self) -> None:
        self._count, self._sum, self._squares, self._errors = 0, 0.0, 0.0, 0.0

    def add(self, found: np.ndarray, wanted: np.ndarray) -> None:
        finite = np.isfinite(wanted)  # a mask may hold infinities by design
        found, wanted = found[finite].astype(float), wanted[finite].astype(float)
        self._count += wanted.size
        self._sum += wanted.sum()
        self._squares += np.square(wanted).sum()
        self._errors += np.square(found - wanted).sum()

    @property
    def error(self) -> float:
        spread = self._squares - self._sum**2 / max(self._count, 1)
        size = spread if spread > 1e-9 * self._squares else self._squares  # the values may all be one
        if not self._errors:
            return 0.0
        return math.sqrt(self._errors / size) if size and math.isfinite(self._errors) else math.inf


class Judge:
    """Compares forms of a net with the one in float32."""

    def __init__(self, wiring: Wiring, batches: Sequence[Arrays], fork: str | None) -> None:
        self._ends, self._fork, self._wanted, held = wiring.ends, fork, [], 0
        for seen in observe(wiring.steps, wiring.ends, batches, fork):
            self._wanted.append(seen)
            if (held := held + sum(x.size for x in seen.values())) >= _ENOUGH:
                break
        self._batches = batches[: len(self._wanted)]

    def error(self, steps: Sequence[Step], batches: int | None = None) -> float:
        """Of the output that moves the most, on the first so many `batches`."""
        drifts = {end: Drift() for end in self._ends}
        for found, wanted in zip(
            observe(steps, self._ends, self._batches[:batches], self._fork), self._wanted
        ):
            for end, drift in drifts.items():
                drift.add(found[end], wanted[end])
        return max((drift.error for drift in drifts.values()), default=0)


def worst(
    roundings: Sequence[T], together: Callable[[list[T]], float], alone: Callable[[T], float], limit: float
) -> dict[T, float]:
    """The fewest of the most harmful `roundings` without which the rest, `together`, stay within `limit`.

    Each comes with the error that it causes `alone`.
    """
    if limit == math.inf or together(list(roundings)) <= limit:
        return {}
    errors = {each: alone(each) for each in roundings}
    order = sorted(roundings, key=errors.__getitem__, reverse=True)
    count = bisect.bisect_left(range(len(order)), True, 1, key=lambda n: together(order[n:]) <= limit)
    return {each: errors[each] for each in order[:count]}
