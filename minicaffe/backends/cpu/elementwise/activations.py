"""Recognising the element-wise formulas that an epilogue can compute, whichever layer they come from."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.formula import translate
from minicaffe.backends.epilogue import Epilogue

A, B = 1001, 1002  # these stand for any numbers

_PATTERNS: dict[Callable[..., Any], Callable[..., Epilogue]] = {
    (lambda xp, x: xp.clip(x, A, B)): lambda low, high: Epilogue(bounds=(low, high)),
    (lambda xp, x: xp.clip(x * (1 / 6) + 0.5, 0, 1) * x): lambda: Epilogue(hard_swish=True),
    (lambda xp, x: xp.minimum(xp.maximum(x, 0) + xp.minimum(x, 0) * A, B)): lambda slope, high: Epilogue(
        slope=slope, bounds=(-np.inf, high)
    ),
}


@functools.lru_cache(maxsize=1024)
def as_epilogue(formula: Callable[..., Any]) -> Epilogue | None:
    """For a formula of one array."""
    if program := translate(formula, 1):
        for pattern, make in _PATTERNS.items():
            lines, constants = translate(pattern, 1) or program
            free = constants >= A
            if np.array_equal(program[0], lines) and np.array_equal(program[1][~free], constants[~free]):
                return make(*program[1][free].tolist())
    return None
