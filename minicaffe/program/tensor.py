"""The symbolic arrays that layers are given while they are traced, and the `xp` that goes with them."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.program.ir import Value
from minicaffe.trees import leaves

# These look only at their argument's shape and type.
_LIKE = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "full_like": None}
_INQUIRIES = {"shape", "ndim", "size", "result_type"}
_LARGEST_CONSTANT = 1 << 12


class Untraceable(Exception):
    """A layer asked for something that only real arrays can give."""


class Recorder(Protocol):
    def ufunc(self, function: np.ufunc, operands: tuple[Any, ...]) -> Any: ...

    def numpy(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any: ...

    def zeros(self, shape: Shape) -> Any: ...


class _Active(threading.local):
    tracer: Recorder


active = _Active()  # what a layer saved in one trace, it uses again in another


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable


def _operator(function: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: active.tracer.ufunc(function, (other, self))
    return lambda *operands: active.tracer.ufunc(function, operands)


class Tensor:
    """It has an array's operators and methods, and each adds an op to the trace."""

    __slots__ = ("dtype", "shape", "value")
    __array_priority__ = 100

    def __init__(self, value: Value) -> None:
        self.value, self.shape, self.dtype = value, value.shape, value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return active.tracer.numpy(".__getitem__", (self, index), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)):  # strides, flags and the like
            raise Untraceable
        return lambda *args, **options: active.tracer.numpy(f".{name}", (self, *args), options)

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, int | float) and power in (0.5, 1, 2):  # as NumPy has it
            return np.sqrt(self) if power == 0.5 else self * self if power == 2 else self
        return np.power(self, power)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return active.tracer.ufunc(function, operands)
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return active.tracer.numpy(name, operands, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        module = function.__module__.removeprefix("numpy").lstrip(".")
        return _call(f"{module}.{function.__name__}".lstrip("."), function, *args, **options)

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __neg__, __pos__, __abs__ = _operator(np.negative), _operator(np.positive), _operator(np.absolute)
    __invert__, __rpow__ = _operator(np.invert), _operator(np.power, True)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __array__ = __bool__ = __float__ = __index__ = __int__ = __setitem__ = _refuse


def _call(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not leaves(Tensor, (*args, *options.values())):
        return function(*args, **options)
    if name in _INQUIRIES:
        return function(*(stand_in(x) if isinstance(x, Tensor) else x for x in args), **options)
    if name in _LIKE and not leaves(Tensor, (*args[1:], *options.values())):
        like, fill = args[0], _LIKE[name]
        if like.size > _LARGEST_CONSTANT and len(args) == 1 and not options and like.dtype.kind == "f":
            return active.tracer.zeros(like.shape) + fill if fill else active.tracer.zeros(like.shape)
        return function(np.empty(like.shape, like.dtype), *args[1:], **options)
    return active.tracer.numpy(name, args, options)


def stand_in(x: Tensor | Value) -> np.ndarray:
    """Zeros of the same shape and type, which take no memory."""
    return np.ndarray(x.shape, x.dtype, _ZERO, 0, (0,) * len(x.shape))


_ZERO = bytes(16)


class Namespace:
    """NumPy, for arguments that may be tensors. Without any, a call gives a constant at once."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(np, name)
        if callable(found) and not isinstance(found, type | np.ufunc):
            found = functools.partial(_call, name, found)
        setattr(self, name, found)
        return found
