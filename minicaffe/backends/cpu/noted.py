"""The arrays and the `Ops` that layers are given while they are being recorded.

A `Noted` array may hold other values next time, so whatever NumPy does with it goes on the tape. A plain
array is a constant. As under JAX, values may not decide shapes, and letting them out into Python raises.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise import formula
from minicaffe.backends.cpu.runtime.recording import Unrecordable, derive, mapped
from minicaffe.backends.ops import Key, Ops

_SHAPE_ONLY = {np.zeros_like, np.ones_like, np.empty_like, np.shape, np.ndim, np.size, np.result_type}


def plain(tree: Any) -> Any:
    return mapped(operator.attrgetter("array"), Noted, tree)


def noted(tree: Any) -> Any:
    return mapped(Noted, np.ndarray, tree)


def _with_options(function: Callable[..., Any], names: list[str], arguments: Any, values: Any) -> Any:
    return function(*arguments, **dict(zip(names, values)))


def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if "out" in options:
        raise Unrecordable
    arguments, values = plain((arguments, list(options.values())))
    if any(isinstance(value, np.ndarray) for value in values):
        return noted(derive(_with_options, function, list(options), arguments, values))
    return noted(derive(functools.partial(function, **options) if options else function, *arguments))


def _by_kernel(ufunc: np.ufunc, inputs: Any) -> Noted | None:
    """Plain arithmetic, which a kernel repeats sooner than NumPy and on every thread, with the same bits."""
    if ufunc is np.negative:
        ufunc, inputs = np.multiply, (*inputs, -1)
    floats = all(type(x) in (int, float) or getattr(x, "dtype", None) == np.float32 for x in inputs)
    if not (floats and ufunc in formula.EXACT and (result := np.asarray(ufunc(*inputs))).size):
        return None
    arrays = [np.asarray(x, np.float32) for x in inputs]
    return Noted(formula.evaluate(formula.one_step(ufunc), arrays, as_numpy=result))


def _unrecordable(*_: Any, **__: Any) -> Any:
    raise Unrecordable


class Noted(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.ndim, self.size = array.ndim, array.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and (result := _by_kernel(ufunc, plain(inputs))) is not None:
            return result
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in _SHAPE_ONLY:
            return function(*plain(arguments), **options)
        return _call(function, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return Noted(self.array.T)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(np.ndarray, name)):
            raise Unrecordable
        return functools.partial(_call, method, self)

    def __getitem__(self, index: Any) -> Any:
        return _call(operator.getitem, self, index)

    def __pow__(self, power: Any) -> Any:
        return _call(operator.pow, self, power)  # which, unlike `np.power`, knows square roots

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Noted]:
        return (self[index] for index in range(len(self)))

    __array__ = __bool__ = __float__ = __index__ = __int__ = __setitem__ = _unrecordable


class _Advancing:
    """The number of a pass, which goes up each time that the recording is played."""

    def __init__(self, first: int, plays: list[int]) -> None:
        self.first, self.plays = first, plays

    def __int__(self) -> int:
        return self.first + self.plays[0]


class NotedOps:
    """Stands in for the CPU's `Ops`."""

    scan = Ops.scan

    def __init__(self, ops: Ops) -> None:
        self.ops, self.plays = ops, [0]
        self.xp, self.dtype, self.compiles, self.asarray = ops.xp, ops.dtype, ops.compiles, ops.asarray

    def key(self, seed: int, layer: int, count: int) -> Key:
        return seed, layer, _Advancing(count, self.plays)

    def evaluate(self, gradient: Any) -> Any:
        return noted(self.ops.evaluate(plain(gradient))) if isinstance(gradient, tuple) else gradient

    def reshape(self, x: Any, shape: Any) -> Any:
        return x if x.shape == shape else Noted(self.ops.reshape(plain(x), shape))

    def __getattr__(self, name: str) -> Any:
        primitive = getattr(self.ops, name)

        def call(*arguments: Any, **options: Any) -> Any:
            return noted(primitive(*plain(arguments), **{k: plain(v) for k, v in options.items()}))

        return call
