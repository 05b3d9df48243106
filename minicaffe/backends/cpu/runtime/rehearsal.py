"""Finding all the kernels that a program needs before it runs, so that they can be compiled side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from minicaffe.backends.cpu.runtime import compiler
from minicaffe.backends.cpu.runtime.recording import Tape, using
from minicaffe.backends.cpu.runtime.variants import Variant

T = TypeVar("T")


class _Zeros:
    """No kernel fills these arrays, and what NumPy does with them must be harmless."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> np.ndarray:
        return np.zeros(shape, dtype)


def rehearse(function: Callable[[], object]) -> list[Variant]:
    """The kernels that `function` calls. They do not run, and nothing that is `perform`ed is done."""
    found: list[Variant] = []
    try:
        compiler.current.noted = found
        with contextlib.suppress(Exception):  # the real run will raise it, unless the zeros were to blame
            using(_Zeros(), Tape(dry=True), function)
    finally:
        compiler.current.noted = None
    return found


def foreseeing(stand_in: Callable[[], object], function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`. Should a kernel need compiling, `stand_in` is rehearsed to find the others."""
    if compiler.current.noted is not None:  # a whole pass is rehearsed, and has set a tape of its own
        return using(_Zeros(), Tape(dry=True), function, *arguments)
    if compiler.current.foresee:
        return function(*arguments)
    try:
        compiler.current.foresee = lambda: rehearse(stand_in)
        return function(*arguments)
    finally:
        compiler.current.foresee = None
