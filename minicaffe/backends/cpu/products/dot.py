"""The instruction that a product is summed with, for each type of factor.

Every factor is a word of four bytes or more, so that one kernel serves for all. A word's terms follow one
another in the sum. Sums of integers are exact on every processor, modulo 2 ** 32.

    left     right    each word holds
    float    float    one float
    PAIRS    PAIRS    two bfloat16 numbers
    QUADS    QUADS    four bytes, unsigned on the left and signed on the right
    PAIRS    QUADS    two signed 16-bit integers, on a processor that HAS_SHORT_DOT
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.runtime.emitter import BYTE, FEATURES, HALF, HAS_BFLOAT16, INT32, BFloat, Emitter

PAIRS, QUADS = np.dtype(np.uint32), np.dtype(np.int32)

_X86_BITS = 512 if "+avx512bw" in FEATURES else 256 if "+avx2" in FEATURES else 0
_HAS_VNNI = ("+avx512vnni" if _X86_BITS == 512 else "+avxvnni") in FEATURES
HAS_SHORT_DOT = _X86_BITS > 0
# ARM's dot product takes no mixed signs, so the left bytes are lowered by this much, which callers undo.
BYTE_SHIFT = 128 if "+dotprod" in FEATURES else 0

Dot = Callable[[Emitter, Any, Any, Any], Any]  # the sums, and the left and right vectors of words


def passes_for(left: np.dtype[Any], right: np.dtype[Any]) -> list[Dot]:
    """What must be added to the sums for each pair of words. All of a tile's rows take one pass at a time."""
    if right == PAIRS:
        return [_bfloat16] if HAS_BFLOAT16 else [_half_of(True), _half_of(False)]
    if left == PAIRS:
        return [_vnni("vpdpwssd") if _HAS_VNNI else _shorts]
    if left == QUADS:
        return (
            [_vnni("vpdpbusd")]
            if _HAS_VNNI
            else [_sdot]
            if BYTE_SHIFT
            else [_two_bytes_of(0), _two_bytes_of(8)]
        )
    return [lambda e, sums, left, right: e.math("fmuladd", left, right, sums)]


def sum_type(right: np.dtype[Any]) -> Any:
    return INT32 if right == QUADS else ir.DoubleType() if right == np.float64 else ir.FloatType()


def _all(kind: Any, value: int) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _bfloat16(e: Emitter, sums: Any, left: Any, right: Any) -> Any:
    def dot(total: Any, *factors: Any) -> Any:
        pairs = [e.builder.bitcast(x, ir.VectorType(BFloat(), 2 * x.type.count)) for x in factors]
        return e.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.type.count}", total.type, total, *pairs)

    return e.by_register(dot, 16, sums, left, right)


def _half_of(is_upper: bool) -> Dot:
    """The same arithmetic without the instruction."""

    def dot(e: Emitter, sums: Any, *factors: Any) -> Any:
        b = e.builder
        bits = [
            b.and_(x, _all(x.type, -1 << 16)) if is_upper else b.shl(x, _all(x.type, 16)) for x in factors
        ]
        return e.math("fmuladd", *(b.bitcast(x, sums.type) for x in bits), sums)

    return dot


def _vnni(instruction: str) -> Dot:
    def dot(e: Emitter, *vectors: Any) -> Any:
        def once(total: Any, *factors: Any) -> Any:
            name = f"llvm.x86.avx512.{instruction}.{32 * total.type.count}"
            return e.call(name, total.type, total, *factors)

        return e.by_register(once, _X86_BITS // 32, *vectors)

    return dot


def _pmaddwd(e: Emitter, x: Any, y: Any) -> Any:
    """For one register of 16-bit integers: the sum of each two neighbouring products."""
    name = {32: "avx512.pmaddw.d.512", 16: "avx2.pmadd.wd", 8: "sse2.pmadd.wd"}[x.type.count]
    return e.call(f"llvm.x86.{name}", ir.VectorType(INT32, x.type.count // 2), x, y)


def _shorts(e: Emitter, sums: Any, *factors: Any) -> Any:
    halves = (e.builder.bitcast(x, ir.VectorType(HALF, 2 * x.type.count)) for x in factors)
    return e.builder.add(sums, e.by_register(lambda x, y: _pmaddwd(e, x, y), _X86_BITS // 16, *halves))


def _sdot(e: Emitter, sums: Any, left: Any, right: Any) -> Any:
    def dot(total: Any, *factors: Any) -> Any:
        quads = [e.builder.bitcast(x, ir.VectorType(BYTE, 16)) for x in factors]
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *quads)

    return e.by_register(dot, 4, sums, e.builder.xor(left, _all(left.type, 0x80808080 - 2**32)), right)


def _two_bytes_of(shift: int) -> Dot:
    """Every other byte, widened to 16 bits first. x86's own product of bytes would saturate."""

    def dot(e: Emitter, sums: Any, left: Any, right: Any) -> Any:
        b = e.builder

        def products(x: Any, y: Any) -> Any:
            kind, halves = x.type, ir.VectorType(HALF, 2 * x.type.count)
            x = b.and_(b.lshr(b.bitcast(x, halves), _all(halves, shift)), _all(halves, 255))
            y = b.ashr(b.shl(b.bitcast(y, halves), _all(halves, 8 - shift)), _all(halves, 8))
            if _X86_BITS:
                return _pmaddwd(e, x, y)
            both = b.bitcast(b.mul(x, y), kind)  # each fits in 16 bits
            return b.add(b.ashr(b.shl(both, _all(kind, 16)), _all(kind, 16)), b.ashr(both, _all(kind, 16)))

        return b.add(sums, e.by_register(products, _X86_BITS // 32 or 4, left, right))

    return dot
