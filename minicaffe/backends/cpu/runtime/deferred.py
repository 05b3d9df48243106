"""Putting Numba off. Importing it takes longer than all else in a start whose kernels are on disk."""

from __future__ import annotations

import functools
import importlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_pending: deque[Callable[[], object]] = deque()


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # tools that look through a module's globals ask for these
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self.__name__), attribute)


cgutils: Any = _LazyModule("numba.core.cgutils")
extending: Any = _LazyModule("numba.extending")
imputils: Any = _LazyModule("numba.core.imputils")
types: Any = _LazyModule("numba.core.types")


def with_numba(function: Callable[[], T]) -> Callable[[], T]:
    """Call `function` once, before the next kernel is compiled. Later calls give the same result."""
    _pending.append(once := functools.cache(function))
    return once


def catch_up() -> None:
    while _pending:
        _pending.popleft()()
