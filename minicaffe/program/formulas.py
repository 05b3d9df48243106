"""Element-wise formulas as data, so that two can be joined into one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minicaffe.backends.ops import Array

Formula = Callable[..., Array]  # (xp, *arrays)
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "greater": ">", "less": "<"}


@dataclass(frozen=True, slots=True)
class Operand:
    """One of a formula's arrays."""

    index: int

    def __call__(self, xp: Any, *arrays: Array) -> Array:
        return arrays[self.index]


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """A function of `xp` by its name, or another formula, applied to terms. Make one with `expression`."""

    function: str | Formula
    terms: tuple[Expression | Operand | float, ...]

    def __call__(self, xp: Any, *arrays: Array) -> Array:
        values = [term(xp, *arrays) if callable(term) else term for term in self.terms]
        if isinstance(self.function, str):
            return getattr(xp, self.function)(*values)
        return self.function(xp, *values)

    def __str__(self) -> str:
        return _text(self, "abc")


def _text(term: Any, names: Sequence[str]) -> str:
    if isinstance(term, Operand):
        return names[term.index]
    if not isinstance(term, Expression):
        return f"{term:g}"
    function, terms = term.function, [_text(part, names) for part in term.terms]
    if isinstance(function, Expression):
        return _text(function, terms)
    if isinstance(function, str) and function in _SIGNS:
        return f"({f' {_SIGNS[function]} '.join(terms)})"
    return f"{getattr(function, '__qualname__', function)}({', '.join(terms)})"


OPERANDS = tuple(map(Operand, range(3)))


@functools.lru_cache(maxsize=4096, typed=True)
def expression(function: str | Formula, *terms: Any) -> Expression:
    """Equal expressions are one object, by which back ends look up what they made of it."""
    return Expression(function, terms)


def as_float(xp: Any, truth: Array, like: Array) -> Array:
    """A comparison's result as 1 or 0."""
    return truth.astype(like.dtype)


@functools.lru_cache(maxsize=4096)
def trial(formula: Formula, *dtypes: np.dtype[Any]) -> tuple[np.dtype[Any], int | None]:
    """The type of a formula's result, and which of its arrays that is, if it just gives one back."""
    arrays = [np.ones(1, dtype) for dtype in dtypes]
    with np.errstate(all="ignore"):
        result = formula(np, *arrays)
    return np.result_type(result), next((i for i, array in enumerate(arrays) if array is result), None)
