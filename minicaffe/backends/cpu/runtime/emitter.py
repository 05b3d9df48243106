"""Writing LLVM's instructions for an intrinsic, and what this processor offers them.

In memory, 16-bit integers are bfloat16 numbers, and bytes are unsigned.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from minicaffe.backends.cpu.runtime.compiler import cgutils, types
from minicaffe.backends.cpu.runtime.machine_code import features

FEATURES = frozenset(features().split(","))
LANES = 32 if "+avx512f" in FEATURES else 16
LARGE_CACHE = "+avxvnni" in FEATURES  # which came with first-level caches of 48 KB, up from 32
HAS_BFLOAT16 = "+avx512bf16" in FEATURES
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")

BYTE, HALF, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))


class BFloat(ir.Type):
    """LLVM has the type, but llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


class Emitter:
    """Writes the LLVM instructions of one intrinsic call."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.signature, self.values = context, builder, signature, values

    def integer(self, argument: int) -> Any:
        return self.cast(argument, types.int64)

    def cast(self, argument: int, to: Any) -> Any:
        return self.context.cast(self.builder, self.values[argument], self.signature.args[argument], to)

    def pointer(self, argument: int, index: Any = None) -> Any:
        value = self._plain(self.signature.args[argument], self.values[argument])
        return value if index is None else self.builder.gep(value, [index])

    def parts(self, argument: int) -> list[Any]:
        """The items of a tuple, with a pointer for each array."""
        items = cgutils.unpack_tuple(self.builder, self.values[argument])
        return list(map(self._plain, self.signature.args[argument], items))

    def _plain(self, kind: Any, value: Any) -> Any:
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.builder, value).data
        return value

    def size_of(self, pointer: Any) -> int:
        """The bytes of what it points to."""
        return int(self.context.get_abi_sizeof(pointer.type.pointee))

    def vector(self, argument: int, dtype: Any) -> Any:
        if isinstance(self.values[argument].type, ir.VectorType):
            return self.values[argument]
        return self.splat(self.cast(argument, dtype))

    def splat(self, scalar: Any, lanes: int = LANES) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, INT32(0))
        return self.builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(INT32, lanes), None))

    def load(self, pointer: Any, lanes: int = LANES) -> Any:
        kind = ir.VectorType(pointer.type.pointee, lanes)
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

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
        """The first `count` lanes, and zeros in the rest. A `count` of None means all."""
        if count is None:
            return self.load(pointer, lanes)
        b, kind = self.builder, ir.VectorType(pointer.type.pointee, lanes)
        result = cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed(">=", count, INT64(lanes)), likely=True) as (whole, part):
            with whole:
                b.store(self.load(pointer, lanes), result)
            with part:
                masked = (pointer, INT32(1), self.first_lanes(count, lanes), ir.Constant(kind, None))
                b.store(self.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *masked), result)
        return b.load(result)

    def store_some(self, stores: list[tuple[Any, Any]], count: Any) -> None:
        """Write the first `count` lanes of each vector to its pointer, or all for None."""

        def store_whole() -> None:
            for pointer, value in stores:
                self.store(pointer, value)

        if count is None:
            store_whole()
            return
        b, lanes = self.builder, stores[0][1].type.count
        with b.if_else(b.icmp_signed(">=", count, INT64(lanes)), likely=True) as (whole, part):
            with whole:
                store_whole()
            with part:
                self._store_part(stores, count, lanes)

    def _store_part(self, stores: list[tuple[Any, Any]], count: Any, lanes: int) -> None:
        b = self.builder
        if "+avx512bw" in FEATURES:  # AVX2's masked stores are slow on AMD
            for pointer, value in stores:
                masked = value, pointer, INT32(1), self.first_lanes(count, lanes)
                self.call(f"llvm.masked.store.{_suffix(value.type)}.p0", ir.VoidType(), *masked)
            return
        start, rest = INT64(0), [value for _, value in stores]
        while lanes := lanes // 2:  # a piece for each bit of the count
            taken, halves = b.and_(count, INT64(lanes)), [self.halves(value) for value in rest]
            takes = b.icmp_signed("!=", taken, INT64(0))
            with b.if_then(takes):
                for (pointer, _), (low, _) in zip(stores, halves):
                    self.store(b.gep(pointer, [start]), low)
            start, rest = b.add(start, taken), [b.select(takes, high, low) for low, high in halves]

    def for_vectors(self, length: Any, lanes: int, body: Callable[[Any, Any], None]) -> None:
        """Emit `body(start, None)` for each whole vector in `length`, then `body(start, count)`."""
        b, whole = self.builder, self.builder.and_(length, INT64(-lanes))
        with cgutils.for_range_slice(b, INT64(0), whole, INT64(lanes)) as (start, _):
            body(start, None)
        with b.if_then(b.icmp_signed("<", whole, length)):
            body(whole, b.and_(length, INT64(lanes - 1)))

    def widened(self, stored: Any) -> Any:
        """A vector from memory, as floats."""
        b, lanes = self.builder, stored.type.count
        floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(INT32, lanes)
        if stored.type.element == HALF:
            return b.bitcast(b.shl(b.zext(stored, words), ir.Constant(words, [16] * lanes)), floats)
        return b.sitofp(b.zext(stored, words), floats) if stored.type.element == BYTE else stored

    def narrowed(self, values: Any, element: Any) -> Any:
        """Floats as memory of that `element` holds them. For bytes they must be whole, and in range."""
        b, lanes = self.builder, values.type.count
        kind, words = ir.VectorType(element, lanes), ir.VectorType(INT32, lanes)
        if values.type.element == element:
            return values
        if element == BYTE:
            return b.trunc(b.fptosi(values, words), kind)
        if HAS_BFLOAT16 and lanes % 16 == 0:
            name, bfloats = (
                "cvtneps2bf16" if lanes == 16 else "cvtne2ps2bf16",
                ir.VectorType(BFloat(), min(lanes, 32)),
            )

            def convert(part: Any) -> Any:
                sources = [part] if lanes == 16 else self.halves(part)[::-1]
                rounded = self.call(f"llvm.x86.avx512bf16.{name}.512", bfloats, *sources)
                return b.bitcast(rounded, ir.VectorType(HALF, bfloats.count))

            return self.by_register(convert, bfloats.count, values)
        bits, (one, sixteen, below_half) = (
            b.bitcast(values, words),
            (ir.Constant(words, [n] * lanes) for n in (1, 16, 0x7FFF)),
        )
        to_even = b.add(b.add(bits, below_half), b.and_(b.lshr(bits, sixteen), one))
        nan = ir.Constant(words, [0x7FC00000] * lanes)
        return b.trunc(b.lshr(b.select(b.fcmp_unordered("uno", values, values), nan, to_even), sixteen), kind)

    def by_register(self, function: Callable[..., Any], lanes: int, *vectors: Any) -> Any:
        """Apply a `function` that takes only so many lanes at a time."""
        if vectors[0].type.count <= lanes:
            return function(*vectors)
        return self.joined(
            [self.by_register(function, lanes, *half) for half in zip(*map(self.halves, vectors))]
        )

    def joined(self, parts: Sequence[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        low, high = self.joined(parts[: len(parts) // 2]), self.joined(parts[len(parts) // 2 :])
        lanes = 2 * low.type.count
        return self.builder.shuffle_vector(
            low, high, ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes)))
        )

    def halves(self, vector: Any) -> tuple[Any, Any]:
        half = vector.type.count // 2
        low, high = (ir.Constant(ir.VectorType(INT32, half), list(range(i, i + half))) for i in (0, half))
        return self.builder.shuffle_vector(vector, vector, low), self.builder.shuffle_vector(
            vector, vector, high
        )


def float_element(pointer: Any) -> Any:
    """What the values that it points to are computed in."""
    return ir.FloatType() if isinstance(pointer.type.pointee, ir.IntType) else pointer.type.pointee


def _suffix(vector: Any) -> str:
    element = str(vector.element)
    return f"v{vector.count}" + {"float": "f32", "double": "f64"}.get(element, element)


def emitted(result: Any, arguments: tuple[Any, ...], emit: Callable[[Emitter], Any]) -> Any:
    """The signature and code generator that `intrinsic` expects."""
    return result(*arguments), lambda *call: emit(Emitter(*call))
