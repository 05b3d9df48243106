"""Tracing: an `Ops` that computes nothing, and writes down what it is asked for."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from minicaffe.backends.ops import Array, Ops, Shape, Window
from minicaffe.errors import CaffeError
from minicaffe.program import formulas, numpy_ops, shapes
from minicaffe.program.formulas import OPERANDS, Expression, as_float, expression
from minicaffe.program.ir import EFFECTS, PARAM, Address, Loop, Op, Origin, Program, Value
from minicaffe.program.tensor import Namespace, Tensor, active
from minicaffe.trees import leaves, mapped

# Given the tracer and a primitive's arguments, a rewrite gives other values for its results, or None.
Rewrite = Callable[..., Sequence[Value] | None]
_COMPARISONS = frozenset({"equal", "greater", "greater_equal", "less", "less_equal", "not_equal"})
_BARE = frozenset({int, float, bool, type(None), Window, np.ndarray})  # arguments with no tensor in them
_NO_ORIGIN = Origin(-1, "")
_LARGEST_KEYED = 1 << 14  # of constants that are compared by their contents


class WeightOps:
    """The ops on a net's parameters alone, which all its traces share, so that each is computed once."""

    def __init__(self) -> None:
        self.ops: weakref.WeakValueDictionary[Any, Op] = weakref.WeakValueDictionary()
        self._params: dict[Any, Value] = {}

    def param(self, address: Address, shape: Shape, dtype: np.dtype[Any], is_edited: bool = False) -> Value:
        """A backward pass may need a parameter both as forward found it, and as it `is_edited` since."""
        if (key := (address, shape, is_edited)) not in self._params:
            self._params[key] = Value(shape, dtype, address, frozenset([address]))
        return self._params[key]


def _value_of(x: Tensor) -> Value:
    return x.value


def _values(tree: Any) -> Any:
    return mapped(_value_of, Tensor, tree)


def _key(arg: Any) -> Any:
    if isinstance(arg, np.ndarray):
        return (arg.shape, arg.dtype, arg.tobytes()) if arg.size <= _LARGEST_KEYED else object()
    if isinstance(arg, list | tuple):
        return tuple(map(_key, arg))
    if isinstance(arg, slice):
        return slice, arg.start, arg.stop, arg.step
    return (type(arg), arg) if isinstance(arg, int | float) else arg


@functools.cache
def _defaults(kind: str) -> tuple[int, tuple[Any, ...]]:
    rule = shapes.RULES[kind]
    return rule.__code__.co_argcount, rule.__defaults__ or ()


class Tracer:
    """Layers call it as `run.ops`, with tensors. Rewrites call `add_op`, with values."""

    xp = Namespace()

    def __init__(
        self, dtype: np.dtype[Any], weight_ops: WeightOps, rewrites: Mapping[str, Sequence[Rewrite]]
    ) -> None:
        self.dtype, self.weight_ops, self.rewrites = dtype, weight_ops, rewrites
        self.ops: list[Op] = []
        self.producers: dict[Value, Op] = {}
        self.fanned_out: set[Value] = set()  # values that several layers read
        self.origin = _NO_ORIGIN
        self.blame: Callable[[CaffeError], CaffeError] = lambda error: error  # adds the layer's position
        self.exact = False  # whether convolutions must avoid Winograd's algorithm

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        before, active.tracer = getattr(active, "tracer", None), self
        try:
            with np.errstate(all="ignore"):  # in the constants that layers work out
                yield
        finally:
            active.tracer = before  # type: ignore[assignment]

    def input(self, address: Address, shape: Shape, dtype: np.dtype[Any] | None = None) -> Tensor:
        if address.kind == PARAM:
            return Tensor(self.weight_ops.param(address, shape, self.dtype))
        return Tensor(Value(shape, self.dtype if dtype is None else dtype, address))

    def inherit(self, producers: Mapping[Value, Op]) -> None:
        """Let rewrites see an earlier trace. Its ops on weights alone can be run again here."""
        self.ops += dict.fromkeys(op for v, op in producers.items() if v.params and v not in self.producers)
        self.producers.update(producers)

    # Ops on values

    def add_op(self, kind: str, *args: Any, dtype: np.dtype[Any] | None = None) -> Sequence[Value]:
        """Check a primitive's arguments, and give its results."""
        found = shapes.result_shapes(kind, args)
        for rewrite in self.rewrites.get(kind, ()):
            if results := rewrite(self, *args):
                return results
        return self.append(kind, args, [(shape, self.dtype if dtype is None else dtype) for shape in found])

    def append(
        self, kind: str, args: tuple[Any, ...], results: Sequence[numpy_ops.Result]
    ) -> Sequence[Value]:
        op = Op(kind, args, (), self.origin)
        params: frozenset[Address] | None = None
        if op.inputs and op.inputs[0].params and kind not in EFFECTS and all(v.params for v in op.inputs):
            key = kind, self.origin.node, _key(args)
            op, params = self.weight_ops.ops.setdefault(key, op), op.inputs[0].params
            if not op.outputs:
                params = frozenset().union(*(value.params or () for value in op.inputs))
        if not op.outputs:
            op.outputs = tuple([Value(shape, dtype, None, params) for shape, dtype in results])
        if not op.outputs or op.outputs[0] not in self.producers:
            self.ops.append(op)
            for value in op.outputs:
                self.producers[value] = op
        return op.outputs

    def made_by(self, kind: str, value: Any) -> Op | None:
        op = self.producers.get(value) if type(value) is Value else None
        return op if op and op.kind == kind else None

    def formula(self, formula: formulas.Formula, *arrays: Any) -> Value:
        """An element-wise op on values and constants."""
        dtype, same = formulas.trial(formula, *[np.result_type(getattr(x, "dtype", x)) for x in arrays])
        if same is not None and type(arrays[same]) is Value:
            result: Value = arrays[same]
            return result
        return self.add_op("elementwise", formula, *arrays, dtype=dtype)[0]

    def reshaped(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self.add_op("reshape", x, shape, dtype=x.dtype)[0]

    def value(self, x: Any) -> Value:
        """What a layer gave, which may be a constant."""
        return x.value if type(x) is Tensor else self.asarray(np.asarray(x)).value

    def _as_number(self, x: Any) -> Any:
        """A comparison that arithmetic reads, made again as 1 or 0, so that the two can share a kernel."""
        op = self.made_by("elementwise", x)
        if op and isinstance(test := op.args[0], Expression) and test.function in _COMPARISONS:
            like = next((i for i, array in enumerate(op.args[1:]) if array.dtype == self.dtype), None)
            if like is not None:
                return self.formula(expression(as_float, test, OPERANDS[like]), *op.args[1:])
        return x

    # What tensors call

    def ufunc(self, function: np.ufunc, operands: tuple[Any, ...]) -> Any:
        if function.nout > 1 or function.signature or any(isinstance(x, list | tuple) for x in operands):
            return self.numpy(function.__name__, operands, {})
        arrays: list[Any] = []
        terms: list[Any] = []
        for x in operands:
            if type(x) in (int, float, bool):
                terms.append(x)
            else:
                terms.append(OPERANDS[len(arrays)])
                arrays.append(x.value if type(x) is Tensor else np.asarray(x))
        if any(x.dtype == self.dtype for x in arrays):
            arrays = [self._as_number(x) if x.dtype.kind == "b" else x for x in arrays]
        return Tensor(self.formula(expression(function.__name__, *terms), *arrays))

    def numpy(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        args, named = mapped(_value_of, Tensor, (args, tuple(options.items())))
        found = numpy_ops.results(name, named, args)
        if isinstance(found, list):
            return list(map(Tensor, self.append("numpy", (name, named, *args), found)))
        if name in (".reshape", ".astype") and found == (args[0].shape, args[0].dtype):
            return Tensor(args[0])
        if (
            name == ".astype"
            and found[1] == self.dtype
            and (number := self._as_number(args[0])) is not args[0]
        ):
            return Tensor(number)
        return Tensor(self.append("numpy", (name, named, *args), [found])[0])

    # The `Ops` interface

    def __getattr__(self, kind: str) -> Any:
        if kind not in shapes.RULES:
            raise AttributeError(kind)
        return functools.partial(self._primitive, kind)

    def _primitive(self, kind: str, *args: Any, **options: Any) -> Any:
        if options:
            bound = inspect.signature(shapes.RULES[kind]).bind(*args, **options)
            bound.apply_defaults()
            args = bound.args
        count, defaults = _defaults(kind)
        args = tuple([x.value if type(x) is Tensor else x if type(x) in _BARE else _values(x) for x in args])
        if len(args) < count:
            args += defaults[len(args) - count :]
        if self.exact and kind in ("convolve", "convolve_input_grad"):
            args = (*args[:-1], True)
        dtype = leaves(Value | np.ndarray, args)[0].dtype if kind in ("concatenate", "take", "copy") else None
        results = self.add_op(kind, *args, dtype=dtype)
        return Tensor(results[0]) if len(results) == 1 else tuple(map(Tensor, results))

    def asarray(self, host: np.ndarray) -> Tensor:
        constant = np.asarray(host, self.dtype)
        return Tensor(self.append("constant", (constant,), [(constant.shape, self.dtype)])[0])

    def zeros(self, shape: Shape) -> Tensor:
        return Tensor(self.add_op("zeros", tuple(shape))[0])

    def reshape(self, x: Array, shape: Shape) -> Array:
        return Tensor(self.reshaped(x.value, tuple(shape))) if type(x) is Tensor else np.reshape(x, shape)

    def check(self, bad: Array, values: Array, error: Callable[[float], CaffeError]) -> None:
        def out_of_range(value: float, blame: Any = self.blame) -> CaffeError:
            return blame(error(value))

        self._primitive("check", bad, values, out_of_range)

    def quantize(self, x: Array, scale: float, zero_point: int) -> Tensor:
        return Tensor(self.add_op("quantize", self.value(x), scale, zero_point, dtype=np.dtype(np.uint8))[0])

    def squared_norm(self, x: Array) -> Array:
        return Ops.squared_norm(cast(Ops, self), x)

    def weight_grad(self, a: Array, b: Array) -> Array:
        return self.matmul(a, b)  # a pass finds out whether it can be put off

    def elementwise(self, formula: formulas.Formula, *arrays: Array) -> Tensor:
        return Tensor(self.formula(formula, *[x.value if type(x) is Tensor else x for x in arrays]))

    def scan(
        self,
        step: Callable[..., tuple[Any, Sequence[Array]]],
        carry: Any,
        xs: Sequence[Array],
        reverse: bool = False,
    ) -> tuple[Any, list[Array]]:
        """The step is traced once, into a program of its own."""
        carry = mapped(self.asarray, np.ndarray, carry)
        firsts, sequences = [x.value for x in leaves(Tensor, [carry])], list(map(self.value, xs))
        befores = [Value(x.shape, x.dtype) for x in firsts]
        items = [Value(x.shape[1:], x.dtype) for x in sequences]
        start = len(self.ops)
        after, ys = step(_refilled(carry, befores), *map(Tensor, items))
        results = [*map(self.value, leaves(Tensor | np.ndarray, [after])), *map(self.value, ys)]
        shapes.require([x.shape for x in results[: len(firsts)]] == [x.shape for x in firsts])
        # What it makes of weights alone stays outside the loop.
        steps = self.ops[start:]
        self.ops[start:] = [op for op in steps if op.outputs and op.outputs[0].params]
        body = Program([op for op in steps if not (op.outputs and op.outputs[0].params)], results)
        own = {*befores, *items}
        captured = [value for value in body.inputs if value not in own]
        loop = Loop(body, (*befores, *items, *captured))
        kinds = [(x.shape, x.dtype) for x in firsts]
        kinds += [((sequences[0].shape[0], *y.shape), y.dtype) for y in results[len(firsts) :]]
        outputs = self.append("scan", (loop, reverse, firsts, sequences, captured), kinds)
        return _refilled(carry, outputs), list(map(Tensor, outputs[len(firsts) :]))


def _refilled(carry: Any, values: Sequence[Value]) -> Any:
    remaining = iter(values)
    return mapped(lambda _: Tensor(next(remaining)), Tensor, carry)
