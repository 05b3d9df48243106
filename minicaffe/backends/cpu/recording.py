"""Noting the calls that the primitives make, so that they can be made again with no Python in between.

Every write to an array inside a primitive that a forward pass uses must go through `perform`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minicaffe.backends.cpu import memory

Calls = list[tuple[Callable[..., Any], tuple[Any, ...]]]


class _Current(threading.local):
    calls: Calls | None = None


_current = _Current()


def perform(function: Callable[..., Any], *arguments: Any) -> None:
    """Call `function`, for its effect on the arrays among `arguments`."""
    if _current.calls is not None:
        kept = tuple(memory.unleased(x) if isinstance(x, np.ndarray) else x for x in arguments)
        _current.calls.append((function, kept))
    function(*arguments)


class Recorder:
    """Recorded calls have their own memory, which their temporary arrays share as they did at first."""

    def __init__(self) -> None:
        self.stock = memory.Stock()

    @contextlib.contextmanager
    def into(self, calls: Calls) -> Iterator[None]:
        _current.calls, memory.source.stock = calls, self.stock
        try:
            yield
        finally:
            _current.calls = None
            del memory.source.stock
