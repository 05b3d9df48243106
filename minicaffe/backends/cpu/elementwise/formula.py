"""Element-wise formulas in one pass over memory, on every thread.

A formula written for NumPy is run once on symbols, which gives a short program for `interpret`. So a new
formula needs no compiling.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.cpu.elementwise import interpreter
from minicaffe.backends.cpu.elementwise.interpreter import BATCH, CONSTANT, INPUT, LONGEST, NOTHING, RUN
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.strided import copy, encode, head, merged
from minicaffe.backends.ops import Shape, identity

Program = tuple[np.ndarray, np.ndarray]  # its lines, and their constants
FLOAT32 = np.dtype(np.float32)


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """The result of one line of a program. A line is an operation and two earlier lines, or a constant."""

    dtype = FLOAT32

    def __init__(self, lines: list[tuple[int, int, int, float]], *line: Any) -> None:
        self.lines, self.index = lines, len(lines)
        lines.append(line)

    def apply(self, code: int, *operands: Any) -> _Symbol:
        known = [
            x if isinstance(x, _Symbol) else _Symbol(self.lines, CONSTANT, 0, 0, float(x)) for x in operands
        ]
        return _Symbol(self.lines, code, known[0].index, known[-1].index, 0.0)

    def astype(self, dtype: Any) -> _Symbol:
        if dtype != FLOAT32:
            raise TypeError
        return self  # comparisons give 1 or 0 already

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *x: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc in _CODES:
            return self.apply(_CODES[ufunc], *x)
        return _COMPOSED[ufunc](*x) if ufunc in _COMPOSED else NotImplemented

    def __array_function__(self, function: Any, types: Any, x: Any, options: Any) -> Any:
        return np.minimum(np.maximum(x[0], x[1]), x[2]) if function is np.clip else NotImplemented


_CODES: dict[Any, int] = {
    np.add: interpreter.ADD,
    np.subtract: interpreter.SUBTRACT,
    np.multiply: interpreter.MULTIPLY,
    np.divide: interpreter.DIVIDE,
    np.maximum: interpreter.MAXIMUM,
    np.minimum: interpreter.MINIMUM,
    np.sqrt: interpreter.SQRT,
    np.greater: interpreter.GREATER,
    np.equal: interpreter.EQUAL,
    np.sign: interpreter.SIGN,
    np.trunc: interpreter.TRUNC,
    np.log: interpreter.LOG,
    np.exp: interpreter.EXP,
    np.tanh: interpreter.TANH,
}
_COMPOSED: dict[Any, Callable[..., Any]] = {
    np.negative: lambda x: x * -1,
    np.absolute: lambda x: np.sign(x) * x,
    np.greater_equal: lambda x, y: np.greater(x, y) + np.equal(x, y),
    np.not_equal: lambda x, y: 1 - np.equal(x, y),
    np.square: lambda x: x * x,
    np.less: lambda x, y: np.greater(y, x),
    np.less_equal: lambda x, y: np.greater(y, x) + np.equal(x, y),
}


@functools.lru_cache(maxsize=1024)
def translate(formula: Callable[..., Any], arity: int) -> Program | None:
    """The program and its constants, or None if the formula uses something that the kernel lacks."""
    lines: list[tuple[int, int, int, float]] = []
    try:
        result = formula(np, *(_Symbol(lines, INPUT, i, 0, 0.0) for i in range(arity)))
    except (AttributeError, TypeError):
        return None
    if not (isinstance(result, _Symbol) and result.index < LONGEST):
        return None
    with np.errstate(all="ignore"):
        if np.result_type(formula(np, *[np.ones(1, FLOAT32)] * arity)).kind != "f":  # truth values
            return None
    rows = np.array(lines[: result.index + 1])
    return np.ascontiguousarray(rows[:, :3], np.int64), rows[:, 3].astype(np.float32)


def for_arrays(formula: Callable[..., Any], arrays: Sequence[Any]) -> Program | None:
    """The same, if the kernel can take such arrays and give the formula's type."""
    fits = all(0 not in x.shape and x.dtype == FLOAT32 for x in arrays)
    return translate(formula, len(arrays)) if fits else None


def has_kernel(formula: Callable[..., Any], arrays: Sequence[Any]) -> bool:
    return for_arrays(formula, arrays) is not None


class _Plan(NamedTuple):
    rearranged: list[int]  # the inputs that must first be copied into the result's memory order
    tasks: int = 0
    parts: int = 1
    axes: Any = None
    sizes: Shape = ()


@functools.lru_cache(maxsize=4096)
def _plan(shape: Shape, order: Shape, folded: Shape, layouts: tuple[tuple[Shape, Shape], ...]) -> _Plan:
    """Walk `shape` in the given `order` of axes, which is also the result's in memory."""
    levels: list[tuple[int, list[int]]] = []  # a length, and each input's step and the result's
    kept = 1
    for axis in (axis for axis in order[::-1] if shape[axis] > 1):
        back = axis - len(shape)
        steps = [s[back] // 4 if len(n) >= -back and n[back] > 1 else 0 for n, s in layouts]
        steps += [0] * (interpreter.OUT - len(steps)) + [0 if axis in folded else kept]
        kept *= 1 if axis in folded else shape[axis]
        if levels and steps == [levels[0][0] * step for step in levels[0][1]]:
            levels[0] = levels[0][0] * shape[axis], levels[0][1]
        else:
            levels.insert(0, (shape[axis], steps))
    width, inner = levels.pop() if levels else (1, [1] * 4)
    if rearranged := [index for index, step in enumerate(inner) if step not in (0, 1)]:
        return _Plan(rearranged)
    rows, terms = ([level for level in levels if bool(level[1][-1]) == side] for side in (True, False))
    height, depth = (math.prod(n for n, _ in side) for side in (rows, terms))
    span = min(width, max(threads.GRAIN // min(depth, 16) // RUN, width // (64 * RUN)) * RUN)
    band = threads.rows_to_share(height, (span + 32) * min(depth, BATCH))
    batches, spans = -(-depth // BATCH), -(-width // span)
    axes = encode([merged((n, steps[i]) for n, steps in side) for side in (rows, terms) for i in range(4)])
    sizes = (height, depth, width, band, span, sum(step << index for index, step in enumerate(inner)))
    return _Plan([], batches * -(-height // band) * spans, batches * (1 if inner[-1] else spans), axes, sizes)


def _arranged(shape: Shape, order: Shape) -> np.ndarray:
    flat = memory.empty(tuple(shape[axis] for axis in order), FLOAT32)
    return flat.transpose(sorted(range(len(order)), key=order.__getitem__))


def _is_transposed(x: np.ndarray) -> bool:
    if x.flags.c_contiguous:
        return False
    steps = [abs(step) for step, n in zip(x.strides, x.shape) if n > 1]
    return steps != sorted(steps, reverse=True)


def evaluate(
    program: Program,
    inputs: Sequence[np.ndarray],
    fold: int = NOTHING,
    axes: Shape = (),
) -> np.ndarray:
    """Run a program on up to three float32 arrays that are not empty, and `fold` the result along `axes`."""
    shape = np.broadcast(*inputs).shape
    leaders = (x for x in inputs if x.shape == shape and all(x.strides) and _is_transposed(x))
    leader = next(leaders, None)
    order = tuple(range(len(shape))) if leader is None else memory.order_of(leader)
    inputs = list(inputs)
    while (plan := _plan(shape, order, axes, tuple((x.shape, x.strides) for x in inputs))).rearranged:
        for index in plan.rearranged:
            x = inputs[index][(None,) * (len(shape) - inputs[index].ndim)]
            inputs[index] = _arranged(x.shape, order)
            copy(inputs[index], x)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    parts = _arranged((plan.parts, *kept), (0, *(axis + 1 for axis in order)))
    arrays = tuple(map(head, [*(inputs * 3)[:3], parts]))
    sizes = (*plan.sizes, fold)
    threads.run(interpreter.interpret, plan.tasks, arrays, *program, plan.axes, sizes)
    if plan.parts > 1:
        parts = evaluate(IDENTITY, [parts], fold, (0,))
    return parts[0, ...]


IDENTITY: Any = translate(identity, 1)
