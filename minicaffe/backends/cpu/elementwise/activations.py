"""Recognising the element-wise formulas that an epilogue can compute, whichever layer they come from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.formula import translate
from minicaffe.backends.cpu.elementwise.interpreter import MULTIPLY
from minicaffe.backends.epilogue import Epilogue

A, B, C = 1001, 1002, 1003  # these stand for any numbers

_PATTERNS: dict[Callable[..., Any], Callable[..., Epilogue]] = {
    (lambda xp, x: xp.clip(x, A, B)): lambda low, high: Epilogue(bounds=(low, high)),
    (lambda xp, x: xp.clip(x * A + B, 0, C) * x): lambda a, b, c: Epilogue(hard_swish=(a, b, c, 1)),
    (lambda xp, x: xp.clip(x + A, 0, B) * C * x): lambda b, c, d: Epilogue(hard_swish=(1, b, c, d)),
    (lambda xp, x: xp.minimum(xp.maximum(x, 0) + xp.minimum(x, 0) * A, B)): lambda slope, high: Epilogue(
        slope=slope, bounds=(-np.inf, high)
    ),
}


def _sorted(lines: np.ndarray) -> list[list[int]]:
    """The factors of each product in one order."""
    return [[code, *(sorted(pair) if code == MULTIPLY else pair)] for code, *pair in lines.tolist()]


@functools.lru_cache(maxsize=1024)
def as_epilogue(formula: Callable[..., Any]) -> Epilogue | None:
    """For a formula of one array."""
    if program := translate(formula, 1):
        for pattern, make in _PATTERNS.items():
            lines, constants = translate(pattern, 1) or program
            free = constants >= A
            if _sorted(program[0]) == _sorted(lines) and np.array_equal(program[1][~free], constants[~free]):
                return make(*program[1][free].tolist())
    return None
