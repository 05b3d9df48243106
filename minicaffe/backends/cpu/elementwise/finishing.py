"""The epilogue inside a kernel: how it is passed in, and the instructions that carry it out.

Kernels call it `finish`. An addend lies as the result does, so one index serves for both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.compiler import cgutils
from minicaffe.backends.cpu.runtime.emitter import BYTE, FEATURES, HALF, INT32, INT64, Emitter
from minicaffe.backends.cpu.runtime.simd import emit_rectify
from minicaffe.backends.cpu.runtime.strided import channels_last, contiguous, head
from minicaffe.backends.epilogue import Epilogue, Grid, float_type
from minicaffe.backends.ops import Shape

SCALE, BIAS, ADD, RECTIFY, CLIP, HARD_SWISH = (1 << bit for bit in range(6))
ADDEND_SCALE, ADDEND_ZERO, LOW, HIGH, INVERSE_SCALE, ZERO, SWISH = range(7)  # in `numbers`; the last has four
_NO_GRID = Grid(1, 0)

Finish = tuple[Any, ...]  # offsets, scales, bias, addend, slopes, numbers, steps
Scaling = tuple[np.ndarray, np.ndarray]  # for each channel: what to add to its integers, and then their scale


@functools.lru_cache(maxsize=1024)
def constant(value: float, count: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.full(count, value, dtype)


@functools.lru_cache(maxsize=4096)
def _numbers(
    addend: Grid | None, bounds: Any, grid: Grid | None, swish: Any, dtype: np.dtype[Any]
) -> np.ndarray:
    scale, zero_point = grid or _NO_GRID
    return np.array(
        [*(addend or _NO_GRID), *(bounds or (0, 0)), np.float32(1 / scale), zero_point, *(swish or ())], dtype
    )


def result(shape: Shape, source: np.dtype[Any], epilogue: Epilogue) -> np.ndarray:
    """Where to write a channels-last result. Only a part of a wider array is not contiguous."""
    if epilogue.into:
        whole, first = epilogue.into
        return channels_last(whole)[..., first : first + shape[-1]]
    return memory.empty(shape, float_type(source) if epilogue.dtype is None else epilogue.dtype)


def finish_for(
    epilogue: Epilogue,
    out: np.ndarray,
    channels: int,
    bias: np.ndarray | None = None,
    scaling: Scaling | None = None,
    addend: np.ndarray | None = None,
) -> Finish:
    """The kernel's argument. `addend` is the epilogue's, if that does not need to be made channels-last."""
    dtype, slope, grid = float_type(out.dtype), epilogue.slope, epilogue.grid
    none = constant(0, 0, dtype)
    if addend is None and epilogue.addend is not None:
        addend = contiguous(channels_last(epilogue.addend))
    if isinstance(slope, np.ndarray):
        slopes = contiguous(slope)
    elif slope is None or (slope == 0 and grid and not (grid.zero_point or epilogue.bounds)):
        slopes = none  # bytes that start at zero rectify by themselves
    else:
        slopes = constant(slope, channels, dtype)
    if scaling and bias is None:
        bias = constant(0, channels, dtype)
    steps = (
        (SCALE if scaling else BIAS * (bias is not None))
        | ADD * (addend is not None)
        | RECTIFY * (slopes is not none)
        | CLIP * bool(epilogue.bounds)
        | HARD_SWISH * bool(epilogue.hard_swish)
    )
    return (
        *(scaling or (constant(0, 0, np.dtype(np.int32)), none)),
        none if bias is None else contiguous(bias),
        constant(0, 0, out.dtype) if addend is None else head(addend),
        slopes,
        _numbers(epilogue.addend_grid, epilogue.bounds, grid, epilogue.hard_swish, dtype),
        steps,
    )


class Finisher:
    """Emits the epilogue that is the intrinsic's `argument`. Only the `possible` steps get code."""

    def __init__(self, e: Emitter, argument: int, possible: int = -1, origin: Any = None) -> None:
        """`origin` is the index from which places count, if it is not 0."""
        self.e, self.possible = e, possible
        self.offsets, self.scales, self.bias, addend, self.slopes, self.numbers, self.steps = e.parts(
            argument
        )
        self.addend = addend if origin is None else e.builder.gep(addend, [origin])
        self._loaded: dict[Any, Any] = {}

    def load_ahead(self, kind: Any, channel: Any, count: Any) -> None:
        """Before a loop that stores the same channels again and again."""
        scaling = [(self.scales, SCALE), (self.bias, SCALE)] * (kind.element == INT32)
        for array, step in (*scaling, (self.slopes, RECTIFY)):
            self._loaded[array] = self._load_for(step, array, channel, count, kind.count)

    def _load_for(self, step: int, array: Any, channel: Any, count: Any, lanes: int) -> Any:
        b = self.e.builder
        slot = cgutils.alloca_once_value(b, ir.Constant(ir.VectorType(array.type.pointee, lanes), None))
        with b.if_then(self._has(step)):
            b.store(self.e.load_some(b.gep(array, [channel]), count, lanes), slot)
        return b.load(slot)

    def start(self, kind: Any, channel: Any, count: Any) -> Any:
        """For a kernel whose sums start from the bias, or from the offsets if they are integers."""
        step, array = (SCALE, self.offsets) if kind.element == INT32 else (BIAS, self.bias)
        return self._load_for(step, array, channel, count, kind.count)

    def fetch_addend(self, places: Callable[[], list[Any]], lanes: int) -> None:
        """Start fetching so many lanes at each of some places, if there is an addend."""
        e, b = self.e, self.e.builder
        with b.if_then(self._has(ADD)):
            for start in [b.gep(self.addend, [place]) for place in places()]:
                for line in range(0, lanes, 64 // e.size_of(start)):
                    e.prefetch(b.gep(start, [INT64(line)]))

    def _has(self, steps: int) -> Any:
        return cgutils.is_not_null(self.e.builder, self.e.builder.and_(self.steps, INT64(steps)))

    def store(
        self,
        out: Any,
        places: Sequence[Any],
        sums: Sequence[Any],
        channel: Any,
        count: Any = None,
        addend_places: Sequence[Any] = (),
    ) -> None:
        """Finish vectors that all start at `channel`, and write the first `count` lanes of each, or all.

        Everything is read before anything is written, so places may repeat, and `out` may be the addend.
        An `out` of 32-bit integers takes the sums as they are.
        """
        e, b, lanes = self.e, self.e.builder, sums[0].type.count
        if out.type.pointee == INT32:
            e.store_some([(b.gep(out, [place]), x) for place, x in zip(places, sums)], count)
            return
        kind = ir.VectorType(self.numbers.type.pointee, lanes)

        def each_channel(array: Any) -> Any:
            return self._loaded.get(array) or e.load_some(b.gep(array, [channel]), count, lanes)

        def number(index: int) -> Any:
            return e.splat(b.load(b.gep(self.numbers, [INT64(index)])), lanes)

        def step(bit: int, change: Callable[[list[Any]], list[Any]]) -> None:
            if self.possible & bit:
                with b.if_then(self._has(bit)):
                    for slot, value in zip(slots, change([b.load(slot) for slot in slots])):
                        b.store(value, slot)

        def scale(xs: Sequence[Any]) -> list[Any]:
            scales, bias = each_channel(self.scales), each_channel(self.bias)
            if is_whole:
                xs = [b.sitofp(x, kind) for x in xs]
            else:
                offsets = b.sitofp(each_channel(self.offsets), kind)
                xs = [b.fadd(x, offsets) for x in xs]
            return [e.math("fmuladd", x, scales, bias) for x in xs]

        def add_bias(xs: list[Any]) -> list[Any]:
            bias = each_channel(self.bias)
            return [b.fadd(x, bias) for x in xs]

        def add(xs: list[Any]) -> list[Any]:
            starts = [b.gep(self.addend, [place]) for place in addend_places or places]
            terms = [e.widened(e.load_some(start, count, lanes)) for start in starts]
            if self.addend.type.pointee == BYTE:
                terms = [b.fmul(b.fsub(q, number(ADDEND_ZERO)), number(ADDEND_SCALE)) for q in terms]
            return list(map(b.fadd, xs, terms))

        def rectify(xs: list[Any]) -> list[Any]:
            slopes = each_channel(self.slopes)
            return [emit_rectify(e, x, slopes) for x in xs]

        def hard_swish(xs: list[Any]) -> list[Any]:
            slope, shift, high, factor = map(number, range(SWISH, SWISH + 4))
            gates = [_clip(e, b.fadd(b.fmul(x, slope), shift), kind(None), high) for x in xs]
            return [b.fmul(b.fmul(gate, factor), x) for gate, x in zip(gates, xs)]

        is_whole = sums[0].type.element == INT32
        slots = [cgutils.alloca_once(b, kind) for _ in sums]
        for slot, value in zip(slots, scale(sums) if is_whole else sums):
            b.store(value, slot)
        if not is_whole:
            step(SCALE, scale)
            step(BIAS, add_bias)
        step(ADD, add)
        step(RECTIFY, rectify)
        with b.if_then(self._has(CLIP | HARD_SWISH), likely=False):
            step(CLIP, lambda xs: [_clip(e, x, number(LOW), number(HIGH)) for x in xs])
            step(HARD_SWISH, hard_swish)
        values = [b.load(slot) for slot in slots]
        if out.type.pointee == BYTE:
            values = _quantized(e, [b.fmul(x, number(INVERSE_SCALE)) for x in values], number(ZERO))
        else:
            values = [e.narrowed(x, out.type.pointee) for x in values]
        e.store_some([(b.gep(out, [place]), x) for place, x in zip(places, values)], count)


def _clip(e: Emitter, x: Any, low: Any, high: Any) -> Any:
    """It keeps NaN."""
    x = e.builder.select(e.builder.fcmp_ordered(">", low, x), low, x)
    return e.builder.select(e.builder.fcmp_ordered("<", high, x), high, x)


def _quantized(e: Emitter, xs: list[Any], zero_point: Any) -> list[Any]:
    """clip(rint(x) + zero_point, 0, 255), and 0 for NaN."""
    if "+avx512bw" not in FEATURES or xs[0].type.count < 32:
        return [_rounded_byte(e, x, zero_point) for x in xs]
    if xs[0].type.count > 64:  # a strip of the product that skips zeros
        return [e.joined(_quantized(e, list(e.halves(x)), zero_point)) for x in xs]
    # Four registers at a time, by the instructions that saturate as they narrow.
    b, (words, halves, bytes_) = e.builder, (ir.VectorType(t, 512 // t.width) for t in (INT32, HALF, BYTE))
    zero = e.splat(b.fptosi(b.extract_element(zero_point, INT32(0)), HALF), 32)

    def whole(x: Any) -> Any:
        most = ir.Constant(x.type, [512.0] * 16)
        arguments = (
            b.select(b.fcmp_ordered("<", most, x), most, x),
            ir.Constant(words, None),
            HALF(-1),
            INT32(4),
        )
        return e.call("llvm.x86.avx512.mask.cvtps2dq.512", words, *arguments)

    pairs = xs if xs[0].type.count == 32 else [half for x in xs for half in e.halves(x)]
    shorts = [e.call("llvm.x86.avx512.packssdw.512", halves, *map(whole, e.halves(x))) for x in pairs]
    shorts = [e.math("sadd.sat", x, zero) for x in shorts]
    order = ir.Constant(
        words, [4 * (i % 4) + i // 4 for i in range(16)]
    )  # packing works within each 16 bytes
    found: list[Any] = []
    for pair in zip(shorts[::2], [*shorts[1::2], shorts[-1]]):
        packed = b.bitcast(e.call("llvm.x86.avx512.packuswb.512", bytes_, *pair), words)
        packed = b.bitcast(b.shuffle_vector(packed, packed, order), bytes_)
        found += e.halves(packed) if pairs is xs else [packed]
    return found[: len(xs)]


def _rounded_byte(e: Emitter, x: Any, zero_point: Any) -> Any:
    b, lanes = e.builder, x.type.count
    low, high = b.fneg(zero_point), b.fsub(ir.Constant(x.type, [255.0] * lanes), zero_point)
    x = b.select(b.fcmp_ordered(">", x, low), x, low)
    x = b.select(b.fcmp_ordered("<", x, high), x, high)
    # Once this is added, the last bits are the rounded integer. Adding the zero point after it is exact.
    x = b.fadd(b.fadd(x, ir.Constant(x.type, [1.5 * 2**23] * lanes)), zero_point)
    return b.trunc(b.bitcast(x, ir.VectorType(INT32, lanes)), ir.VectorType(BYTE, lanes))
