"""OpenCV as old scripts knew it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe import dnn


class Index(np.int32):
    """A number that is also its own first element."""

    def __getitem__(self, key: Any) -> Any:
        return np.int32(self) if key in (0, -1) else np.asarray(self)[key]


class Indices(np.ndarray):
    """Until 4.5.4 OpenCV gave indices as a column, so old scripts write `i[0]` where new ones write `i`."""

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Index(found) if type(found) is np.int32 else found

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays and numbers."""
        return np.asarray(array)[()]


def restore(cv2: Any) -> None:
    dnn.install()
    dnn.Net.getUnconnectedOutLayers = _giving_indices(dnn.Net.getUnconnectedOutLayers)  # type: ignore[method-assign]
    if hasattr(getattr(cv2, "dnn", None), "NMSBoxes"):
        cv2.dnn.NMSBoxes = _giving_indices(cv2.dnn.NMSBoxes)


def _giving_indices(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        found = function(*arguments, **keywords)
        return found.view(Indices) if isinstance(found, np.ndarray) else found  # none is an empty tuple

    return call
