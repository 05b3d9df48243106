"""Short vectors and raw pointers for kernels, so that nothing rests on the compiler's vectoriser.

A vector holds LANES floats, which is two of the host's registers. Arithmetic operators work on vectors,
and spread a scalar over the lanes. Functions that take `memory` accept an array or a pointer, count in
elements from its start, and check no bounds: the Python callers derive every extent from real arrays.
Memory of `uint16` holds bfloat16 numbers, which are loaded as floats and rounded when they are stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from minicaffe.backends import rules
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, types, with_numba
from minicaffe.backends.cpu.runtime.deferred import extending
from minicaffe.backends.cpu.runtime.emitter import INT32, INT64, LANES, Emitter, emitted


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


def _vector_for(memory: Any) -> Any:
    return Vector(memory.dtype if isinstance(memory.dtype, types.Float) else types.float32)


def is_vector(kind: Any) -> bool:
    return isinstance(kind, _vector_class())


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
    kind = _vector_for(memory)
    return emitted(kind, (memory, scalar), lambda e: e.vector(1, kind.dtype))


@intrinsic
def load(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """The vector at `index`. Lanes from `count` on are zero, and their memory is not touched."""
    return emitted(
        _vector_for(memory),
        (memory, index, count),
        lambda e: e.widened(e.load_some(e.pointer(0, e.integer(1)), e.integer(2))),
    )


@intrinsic
def scalar(_: Any, memory: Any, index: Any) -> Any:
    """`memory[index]` as a float."""
    return emitted(
        _vector_for(memory).dtype,
        (memory, index),
        lambda e: e.builder.extract_element(e.widened(e.load(e.pointer(0, e.integer(1)), 1)), INT32(0)),
    )


@intrinsic
def store(_: Any, memory: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write `vector` at `index`, but no more than `count` lanes of it. `count` must be positive."""

    def emit(e: Emitter) -> None:
        target, values = e.pointer(0, e.integer(1)), e.vector(3, _vector_for(memory).dtype)
        e.store_some([(target, e.narrowed(values, target.type.pointee))], e.integer(2))

    return emitted(types.void, (memory, index, count, vector), emit)


@intrinsic(prefer_literal=True)
def move(_: Any, to: Any, source: Any, count: Any) -> Any:
    """Copy `count` values as they are."""

    def emit(e: Emitter) -> None:
        def vectors(start: Any, some: Any) -> None:
            e.store_some([(e.pointer(0, start), e.load_some(e.pointer(1, start), some))], some)

        if isinstance(count, types.Literal):
            e.store(e.pointer(0), e.load(e.pointer(1), count.literal_value))
        else:
            e.for_vectors(e.integer(2), LANES, vectors)

    return emitted(types.void, (to, source, count), emit)


@intrinsic
def fill(_: Any, to: Any, source: Any, count: Any) -> Any:
    """Write the first value of `source` that many times."""

    def emit(e: Emitter) -> None:
        values = e.splat(e.builder.load(e.pointer(1)))
        e.for_vectors(
            e.integer(2), LANES, lambda start, some: e.store_some([(e.pointer(0, start), values)], some)
        )

    return emitted(types.void, (to, source, count), emit)


@intrinsic(prefer_literal=True)
def prefetch(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """Start fetching a constant number of values into the cache. Any address is safe."""

    def emit(e: Emitter) -> None:
        for line in range(0, count.literal_value, 64 // e.size_of(e.pointer(0))):
            e.prefetch(e.pointer(0, e.builder.add(e.integer(1), INT64(line))))

    return emitted(types.void, (memory, index, count), emit)


@intrinsic
def prefetch_run(_: Any, memory: Any, index: Any, count: Any) -> Any:
    """The same, for any number."""

    def emit(e: Emitter) -> None:
        start = e.pointer(0, e.integer(1))
        with cgutils.for_range_slice(e.builder, INT64(0), e.integer(2), INT64(64 // e.size_of(start))) as (
            i,
            _,
        ):
            e.prefetch(e.builder.gep(start, [i]))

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
    return e.builder.select(e.builder.fcmp_ordered("<=", x, zero), e.math("fmuladd", x, slope, zero), x)


@intrinsic
def swapped(_: Any, vector: Any) -> Any:
    """Each even lane changed with the next."""
    order = ir.Constant(ir.VectorType(INT32, LANES), [lane ^ 1 for lane in range(LANES)])
    return emitted(vector, (vector,), lambda e: e.builder.shuffle_vector(e.values[0], e.values[0], order))


def emit_total(e: Emitter, value: Any) -> Any:
    """The sum of the lanes, added pairwise."""
    while value.type.count > 1:
        value = e.builder.fadd(*e.halves(value))
    return e.builder.extract_element(value, INT32(0))


@intrinsic
def total(_: Any, vector: Any) -> Any:
    return emitted(vector.dtype, (vector,), lambda e: emit_total(e, e.values[0]))
