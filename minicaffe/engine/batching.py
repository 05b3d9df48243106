"""Any number of items through a net whose batch has a fixed size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from minicaffe.errors import CaffeError

Arrays = dict[str, np.ndarray]


def batches(arrays: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """The last is padded with zeros."""
    counts = {len(values) for values in arrays.values()}
    if len(counts) != 1 or 0 in counts:
        raise CaffeError("give one or more arrays by blob name, all with the same number of items")
    for start in range(0, counts.pop(), size):
        parts = {name: np.asarray(values[start : start + size]) for name, values in arrays.items()}
        yield {name: np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)) for name, x in parts.items()}


def joined(results: list[Arrays], given: Mapping[str, Any], size: int) -> Arrays:
    """The batches' results end to end, less the padding's. A scalar gives one value for each batch."""
    padding, whole = -len(next(iter(given.values()))) % size, {}
    for name, first in results[0].items():
        values = np.concatenate([np.atleast_1d(batch[name]) for batch in results])
        whole[name] = values[: len(values) - padding * (len(first) // size)] if first.ndim else values
    return whole
