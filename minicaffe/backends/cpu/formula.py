"""Element-wise formulas in one pass over memory, on every thread.

A formula written for NumPy is run once on symbols, which gives a short program. One kernel interprets that
for a few hundred values at a time, so a new formula needs no compiling.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from minicaffe.backends.cpu import memory, threads
from minicaffe.backends.cpu.compiler import kernel, routine
from minicaffe.backends.cpu.simd import (
    INT32,
    LANES,
    Emitter,
    at,
    distance,
    emitted,
    fma,
    load,
    select,
    splat,
    store,
    table,
)
from minicaffe.backends.cpu.strided import head
from minicaffe.backends.cpu.tasks import claim, workspace
from minicaffe.backends.rules import sign

RUN = 256  # values at a time
LONGEST = 64  # of a program, with its inputs and constants
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves a whole number in the low bits
ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, GREATER, EQUAL, SIGN, EXP, TANH, INPUT, CONSTANT = range(
    13
)


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2 ** n, given n + ROUNDER."""

    def emit(e: Emitter) -> Any:
        b, bits = e.builder, e.builder.bitcast(e.values[0], ir.VectorType(INT32, LANES))
        return b.bitcast(b.shl(b.add(bits, e.splat(INT32(127))), e.splat(INT32(23))), e.values[0].type)

    return emitted(shifted, (shifted,), emit)


def _exp(x: Any) -> Any:
    x = select(x > 89, 89, select(-104 > x, -104, x))  # noqa: SIM300 (vectors have no <)
    n = fma(x, 1 / math.log(2), ROUNDER) - ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))  # x - n log 2, with log 2 in two parts
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    half = fma(n, 0.5, ROUNDER)  # 2 ** n itself may be out of range
    return (
        fma(fma(fma(series, r, 0.5), r, 1), r, 1)
        * _power_of_two(half)
        * _power_of_two(n - (half - ROUNDER) + ROUNDER)
    )


routine(_exp, inline="always")


@kernel
def _interpret(
    queue: int, out: Any, inputs: Any, program: Any, constants: Any, count: int, each: int
) -> None:
    slots, places, last = workspace(queue, out), table(LONGEST), len(program) - 1
    for i in range(len(program)):
        places[i] = i * RUN
        for j in range(RUN if program[i, 0] == CONSTANT else 0):
            slots[i * RUN + j] = constants[i]
    for task in claim(queue):
        for start in range(task * each, min(count, (task + 1) * each), RUN):
            length = min(RUN, count - start)
            places[last] = distance(slots, out) + start
            for i in range(len(program)):
                code, to = program[i, 0], at(slots, places[i])
                if code == INPUT:
                    places[i] = distance(slots, inputs[program[i, 1]]) + start
                left, right = at(slots, places[program[i, 1]]), at(slots, places[program[i, 2]])
                for j in range(0, length if code < INPUT else 0, LANES):
                    a, b = load(left, j, length - j), load(right, j, length - j)
                    if code == ADD:
                        value = a + b
                    elif code == SUBTRACT:
                        value = a - b
                    elif code == MULTIPLY:
                        value = a * b
                    elif code == DIVIDE:
                        value = a / b
                    elif code == MAXIMUM:
                        value = select(a == a, select(a > b, a, b), a)  # NaN in either comes through
                    elif code == MINIMUM:
                        value = select(a == a, select(b > a, a, b), a)
                    elif code == GREATER:
                        value = select(a > b, splat(out, 1), 0)
                    elif code == EQUAL:
                        value = select(a == b, splat(out, 1), 0)
                    elif code == SIGN:
                        value = sign(a)
                    else:
                        value = _exp(a if code == EXP else a + a)
                        if code == TANH:  # near 0 the quotient would cancel, so a series takes over
                            s = a * a
                            series = fma(fma(fma(fma(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3), s, 1)
                            value = select(s > 0.0625, 1 - 2 / (value + 1), a * series)
                    store(to, j, length - j, value)


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """The result of one line of a program. A line is an operation and two earlier lines, or a constant."""

    def __init__(self, lines: list[tuple[int, int, int, float]], *line: Any) -> None:
        self.lines, self.index = lines, len(lines)
        lines.append(line)

    def apply(self, code: int, *operands: Any) -> _Symbol:
        known = [
            x if isinstance(x, _Symbol) else _Symbol(self.lines, CONSTANT, 0, 0, float(x)) for x in operands
        ]
        return _Symbol(self.lines, code, known[0].index, known[-1].index, 0.0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *x: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc in _CODES:
            return self.apply(_CODES[ufunc], *x)
        return _COMPOSED[ufunc](*x) if ufunc in _COMPOSED else NotImplemented

    def __array_function__(self, function: Any, types: Any, x: Any, options: Any) -> Any:
        return np.minimum(np.maximum(x[0], x[1]), x[2]) if function is np.clip else NotImplemented


_CODES: dict[Any, int] = {
    np.add: ADD, np.subtract: SUBTRACT, np.multiply: MULTIPLY, np.divide: DIVIDE, np.maximum: MAXIMUM,
    np.minimum: MINIMUM, np.greater: GREATER, np.equal: EQUAL, np.sign: SIGN, np.exp: EXP, np.tanh: TANH,
}  # fmt: skip
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.negative: lambda x: x * -1,
    np.absolute: lambda x: np.sign(x) * x,
    np.less: lambda x, y: np.greater(y, x),
    np.less_equal: lambda x, y: np.greater(y, x) + np.equal(x, y),
}


@functools.lru_cache(maxsize=1024)
def translate(formula: Callable[..., Any], arity: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The program and its constants, or None if the formula uses something that the kernel lacks."""
    lines: list[tuple[int, int, int, float]] = []
    try:
        result = formula(np, *(_Symbol(lines, INPUT, i, 0, 0.0) for i in range(arity)))
    except TypeError:
        return None
    if not (isinstance(result, _Symbol) and arity <= result.index < LONGEST):
        return None
    rows = np.array(lines[: result.index + 1])
    return np.ascontiguousarray(rows[:, :3], np.int64), rows[:, 3].astype(np.float32)


def evaluate(program: tuple[np.ndarray, np.ndarray], inputs: list[np.ndarray]) -> np.ndarray:
    """Run a program on up to three contiguous float32 arrays of one shape."""
    out = memory.empty(inputs[0].shape, inputs[0].dtype)
    each = threads.rows_per_task(-(-out.size // RUN), RUN) * RUN
    three = tuple(map(head, (inputs * 3)[:3]))
    threads.run(_interpret, -(-out.size // each), head(out), three, *program, out.size, each)
    return out
