"""Short vectors and raw pointers for kernels, so that nothing rests on the compiler's vectoriser.

A vector holds LANES floats, which is two of the host's registers. Arithmetic operators work on vectors,
and spread a scalar over the lanes. Functions that take `memory` accept an array or a pointer, count in
elements from its start, and check no bounds: the Python callers derive every extent from real arrays.
"""

from __future__ import annotations

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from minicaffe.backends import rules
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types, with_numba
from minicaffe.backends.cpu.runtime.deferred import extending
from minicaffe.backends.cpu.runtime.machine_code import features

_FEATURES = features()
LANES = 32 if "+avx512f" in _FEATURES else 16
LARGE_CACHE = "+avxvnni" in _FEATURES  # which came with first-level caches of 48 KB, up from 32
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")

INT32, INT64 = ir.IntType(32), ir.IntType(64)


@with_numba
def _vector_class() -> Any:
    class VectorType(types.Type):
        def __init__(self, dtype: Any) -> None:
            self.dtype = dtype
            super().__init__(f"Vector({dtype})")

    @extending.register_model(VectorType)
    class Model(extending.models.PrimitiveModel):
        def __init__(self, manager: Any, vector: VectorType) -> None:
            element = (
                ir.IntType(1) if vector.dtype == types.boolean else manager[vector.dtype].get_value_type()
            )
            super().__init__(manager, vector, ir.VectorType(element, LANES))

    return VectorType


def Vector(dtype: Any) -> Any:
    """Numba's type for LANES values of `dtype`."""
    return _vector_class()(dtype)


def is_vector(kind: Any) -> bool:
    return isinstance(kind, _vector_class())


class Emitter:
    """Writes the LLVM instructions of one intrinsic call."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.signature, self.values = context, builder, signature, values

    def integer(self, argument: int) -> Any:
        return self.cast(argument, types.int64)

    def cast(self, argument: int, to: Any) -> Any:
        return self.context.cast(self.builder, self.values[argument], self.signature.args[argument], to)

    def pointer(self, argument: int, index: Any = None) -> Any:
        kind, value = self.signature.args[argument], self.values[argument]
        if isinstance(kind, types.Array):
            value = self.context.make_array(kind)(self.context, self.builder, value).data
        return value if index is None else self.builder.gep(value, [index])

    def vector(self, argument: int, dtype: Any) -> Any:
        if is_vector(self.signature.args[argument]):
            return self.values[argument]
        return self.splat(self.cast(argument, dtype))

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, INT32(0))
        return self.builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(INT32, lanes), None))

    def load(self, pointer: Any, lanes: int = LANES) -> Any:
        kind = ir.VectorType(pointer.type.pointee, lanes)
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=4)

    def store(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=4)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def math(self, name: str, *vectors: Any) -> Any:
        return self.call(f"llvm.{name}.{_suffix(vectors[0].type)}", vectors[0].type, *vectors)

    def prefetch(self, pointer: Any, to_write: bool = False) -> None:
        address = self.builder.bitcast(pointer, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, INT32(int(to_write)), INT32(3), INT32(1))

    def first_lanes(self, count: Any, lanes: int) -> Any:
        numbers = ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes)))
        return self.builder.icmp_signed("<", numbers, self.splat(self.builder.trunc(count, INT32), lanes))

    def load_some(self, pointer: Any, count: Any, lanes: int = LANES) -> Any:
        b, kind = self.builder, ir.VectorType(pointer.type.pointee, lanes)
        result = cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed(">=", count, INT64(lanes)), likely=True) as (whole, part):
            with whole:
                b.store(self.load(pointer, lanes), result)
            with part:
                masked = (pointer, INT32(4), self.first_lanes(count, lanes), ir.Constant(kind, None))
                b.store(self.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *masked), result)
        return b.load(result)

    def store_some(self, stores: list[tuple[Any, Any]], count: Any) -> None:
        """Write the first `count` lanes of each vector to its pointer. Masked stores are slow on AMD."""
        b, lanes = self.builder, stores[0][1].type.count
        with b.if_else(b.icmp_signed(">=", count, INT64(lanes)), likely=True) as (whole, part):
            with whole:
                for pointer, value in stores:
                    self.store(pointer, value)
            with part:
                start, rest = INT64(0), [value for _, value in stores]
                while lanes := lanes // 2:  # a piece for each bit of the count
                    taken = b.and_(count, INT64(lanes))
                    takes, halves = (
                        b.icmp_signed("!=", taken, INT64(0)),
                        [self.halves(value) for value in rest],
                    )
                    with b.if_then(takes):
                        for (pointer, _), (low, _) in zip(stores, halves):
                            self.store(b.gep(pointer, [start]), low)
                    start, rest = b.add(start, taken), [b.select(takes, high, low) for low, high in halves]

    def halves(self, vector: Any) -> tuple[Any, Any]:
        half = vector.type.count // 2
        low, high = (ir.Constant(ir.VectorType(INT32, half), list(range(i, i + half))) for i in (0, half))
        return self.builder.shuffle_vector(vector, vector, low), self.builder.shuffle_vector(
            vector, vector, high
        )


def _suffix(vector: Any) -> str:
    return f"v{vector.count}f{32 if vector.element == ir.FloatType() else 64}"


def emitted(result: Any, arguments: tuple[Any, ...], emit: Callable[[Emitter], Any]) -> Any:
    """The signature and code generator that `intrinsic` expects."""
    return result(*arguments), lambda *call: emit(Emitter(*call))


def _float_vector(*operands: Any) -> Any:
    return next((x for x in operands if is_vector(x) and x.dtype != types.boolean), None)


def _define(function: Any, emit: Callable[..., Any], arity: int = 2, compares: bool = False) -> None:
    """Teach Numba `function` for vectors, and for a vector with a scalar."""

    def result(*operands: Any) -> Any:
        vector = _float_vector(*operands)
        return Vector(types.boolean) if vector and compares else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        e = Emitter(context, builder, signature, values)
        vector: Any = _float_vector(*signature.args)
        return emit(e, *(e.vector(i, vector.dtype) for i in range(arity)))

    vectors = _vector_class()
    if arity == 1:
        extending.type_callable(function)(lambda context: lambda x: result(x))
        extending.lower_builtin(function, vectors)(lower)
        return
    extending.type_callable(function)(lambda context: lambda x, y: result(x, y))
    for operands in ((vectors, vectors), (vectors, types.Number), (types.Number, vectors)):
        extending.lower_builtin(function, *operands)(lower)


def _sign(e: Emitter, x: Any) -> Any:
    zero, one = ir.Constant(x.type, None), ir.Constant(x.type, [1.0] * LANES)
    return e.builder.select(e.builder.fcmp_ordered("==", x, zero), zero, e.math("copysign", one, x))


@with_numba
def _define_operators() -> None:
    for adding in (operator.add, operator.iadd):
        _define(adding, lambda e, x, y: e.builder.fadd(x, y, flags=["contract"]))
    _define(operator.sub, lambda e, x, y: e.builder.fsub(x, y, flags=["contract"]))
    _define(operator.mul, lambda e, x, y: e.builder.fmul(x, y, flags=["contract"]))
    _define(operator.truediv, lambda e, x, y: e.builder.fdiv(x, y))
    _define(operator.pow, lambda e, x, y: e.math("pow", x, y))
    _define(operator.gt, lambda e, x, y: e.builder.fcmp_ordered(">", x, y), compares=True)
    _define(operator.eq, lambda e, x, y: e.builder.fcmp_ordered("==", x, y), compares=True)
    _define(rules.sqrt, lambda e, x: e.math("sqrt", x), arity=1)
    _define(rules.sign, _sign, arity=1)


@intrinsic
def at(_: Any, memory: Any, index: Any) -> Any:
    """A pointer to `memory[index]`."""
    return emitted(types.CPointer(memory.dtype), (memory, index), lambda e: e.pointer(0, e.integer(1)))


@intrinsic
def distance(_: Any, start: Any, end: Any) -> Any:
    """The index at which `end` is found, counting from `start`."""

    def emit(e: Emitter) -> Any:
        first, last = (e.builder.ptrtoint(e.pointer(i), INT64) for i in range(2))
        return e.builder.sdiv(e.builder.sub(last, first), INT64(start.dtype.bitwidth // 8))

    return emitted(types.int64, (start, end), emit)


@intrinsic(prefer_literal=True)
def table(_: Any, length: Any) -> Any:
    """Room on the stack for a constant number of integers."""
    return emitted(
        types.CPointer(types.int64),
        (length,),
        lambda e: cgutils.alloca_once(e.builder, INT64, size=length.literal_value),
    )


@intrinsic
def splat(_: Any, memory: Any, scalar: Any) -> Any:
    """`scalar` in every lane, at the precision of `memory`."""
    return emitted(Vector(memory.dtype), (memory, scalar), lambda e: e.vector(1, memory.dtype))


@intrinsic
def load(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """The vector at `index`. Lanes from `count` on are zero, and their memory is not touched."""
    return emitted(
        Vector(memory.dtype),
        (memory, index, count),
        lambda e: e.load_some(e.pointer(0, e.integer(1)), e.integer(2)),
    )


@intrinsic
def store(_: Any, memory: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write `vector` at `index`, but no more than `count` lanes of it. `count` must be positive."""

    def emit(e: Emitter) -> None:
        e.store_some([(e.pointer(0, e.integer(1)), e.vector(3, memory.dtype))], e.integer(2))

    return emitted(types.void, (memory, index, count, vector), emit)


@intrinsic(prefer_literal=True)
def move(_: Any, to: Any, source: Any, count: Any) -> Any:
    """Copy a constant number of values."""
    return emitted(
        types.void,
        (to, source, count),
        lambda e: e.store(e.pointer(0), e.load(e.pointer(1), count.literal_value)),
    )


@intrinsic(prefer_literal=True)
def prefetch(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """Start fetching a constant number of values into the cache. Any address is safe."""

    def emit(e: Emitter) -> None:
        for line in range(0, count.literal_value, 16):
            e.prefetch(e.pointer(0, e.builder.add(e.integer(1), INT64(line))))

    return emitted(types.void, (memory, index, count), emit)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c."""
    vector: Any = _float_vector(a, b, c)
    return emitted(
        vector, (a, b, c), lambda e: e.math("fmuladd", *(e.vector(i, vector.dtype) for i in range(3)))
    )


@intrinsic
def select(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    vector: Any = _float_vector(yes, no)

    def emit(e: Emitter) -> Any:
        return e.builder.select(e.values[0], e.vector(1, vector.dtype), e.vector(2, vector.dtype))

    return emitted(vector, (mask, yes, no), emit)


def emit_rectify(e: Emitter, x: Any, slope: Any) -> Any:
    """max(x, 0) + slope min(x, 0), which keeps NaN and never gives -0."""
    zero = ir.Constant(x.type, None)
    above = e.builder.select(e.builder.fcmp_ordered("<", x, zero), zero, x)
    below = e.builder.select(e.builder.fcmp_ordered("<", x, zero), x, zero)
    return e.math("fmuladd", below, slope, above)


@intrinsic
def rectify(_: Any, x: Any, slope: Any) -> Any:
    return emitted(x, (x, slope), lambda e: emit_rectify(e, e.values[0], e.vector(1, x.dtype)))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, added pairwise."""

    def emit(e: Emitter) -> Any:
        value = e.values[0]
        while value.type.count > 1:
            value = e.builder.fadd(*e.halves(value))
        return e.builder.extract_element(value, INT32(0))

    return emitted(vector.dtype, (vector,), emit)
