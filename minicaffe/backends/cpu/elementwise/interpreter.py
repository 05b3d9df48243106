"""One kernel for every element-wise formula. It runs a short program on a few hundred values at a time.

The inputs may be strided or broadcast, and the results may be added up along some axes instead of stored.
"""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir

from minicaffe.backends.cpu.runtime.compiler import inlined, intrinsic, kernel, subroutine, types
from minicaffe.backends.cpu.runtime.emitter import INT32, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at, distance, fma, load, select, splat, store, table
from minicaffe.backends.cpu.runtime.strided import offsets
from minicaffe.backends.cpu.runtime.tasks import claim, workspace
from minicaffe.backends.rules import sign, sqrt

RUN = 256  # values at a time
BATCH = 256  # rows whose offsets are looked up together
LONGEST = 64  # of a program, with its inputs and constants
TABLES = 7 * BATCH
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves a whole number in the low bits
ROOT_HALF_BITS = 0x3F3504F3
ADD, SUBTRACT, MULTIPLY, MAXIMUM, MINIMUM, DIVIDE, GREATER, EQUAL, SQRT, SIGN, TRUNC, LOG, EXP, TANH = range(
    14
)
INPUT, CONSTANT, NOTHING = range(14, 17)
OUT, FOLDED = 3, 4  # the rows of `axes`: three inputs and the result, and then the inputs' folded axes


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2 ** n, given n + ROUNDER."""

    def emit(e: Emitter) -> Any:
        b, bits = e.builder, e.builder.bitcast(e.values[0], ir.VectorType(INT32, LANES))
        return b.bitcast(b.shl(b.add(bits, e.splat(INT32(127))), e.splat(INT32(23))), e.values[0].type)

    return emitted(shifted, (shifted,), emit)


@inlined
def exp(x: Any) -> Any:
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


@intrinsic
def _trunc(_: Any, x: Any) -> Any:
    return emitted(x, (x,), lambda e: e.math("trunc", e.values[0]))


@intrinsic
def _split(_: Any, x: Any) -> Any:
    """m and n such that x = m 2 ** n, with m from sqrt(1/2) to sqrt(2). For 0, n is -infinity."""

    def emit(e: Emitter) -> Any:
        b, floats, integers = e.builder, e.values[0].type, ir.VectorType(INT32, LANES)

        def each(number: int) -> Any:
            return ir.Constant(integers, [number] * LANES)

        # By the bits, since the processor is told to take denormal numbers for zero. Theirs count 2 ** -149s.
        bits = b.and_(b.bitcast(e.values[0], integers), each(0x7FFFFFFF))
        is_zero, is_denormal = b.icmp_signed("==", bits, each(0)), b.icmp_signed("<", bits, each(1 << 23))
        bits = b.select(is_denormal, b.bitcast(b.sitofp(bits, floats), integers), bits)
        n = b.ashr(b.sub(bits, each(ROOT_HALF_BITS)), each(23))
        m = b.bitcast(b.sub(bits, b.shl(n, each(23))), floats)
        n = b.sitofp(b.sub(n, b.select(is_denormal, each(149), each(0))), floats)
        n = b.select(is_zero, ir.Constant(floats, [-math.inf] * LANES), n)
        return e.context.make_tuple(b, e.signature.return_type, [m, n])

    return emitted(types.UniTuple(x, 2), (x,), emit)


@inlined
def log(x: Any) -> Any:
    m, n = _split(x)
    f = m - 1
    s = f / (m + 1)  # log m = 2 artanh s = f - s f + 2 s^3 / 3 + ...
    z = s * s
    rest = z * fma(fma(fma(z, 2 / 9, 2 / 7), z, 2 / 5), z, 2 / 3)
    value = fma(n, math.log(2), fma(s, rest - f, f))
    return select(0 > x, math.nan, select(math.inf > x, value, x))  # noqa: SIM300


@inlined
def _maximum(a: Any, b: Any) -> Any:
    return select(a == a, select(a > b, a, b), a)  # NaN in either comes through


@inlined
def _minimum(a: Any, b: Any) -> Any:
    return select(a == a, select(b > a, a, b), a)


@subroutine
def _apply(code: int, to: Any, left: Any, right: Any, length: int, room: int) -> None:
    """`to` has that much `room`. Whole vectors are stored sooner than parts, and read back sooner."""
    whole = length - length % LANES if code <= MINIMUM else 0
    if code == ADD:  # the choice and the count of lanes would take as long as these
        for j in range(0, whole, LANES):
            store(to, j, LANES, load(left, j, LANES) + load(right, j, LANES))
    elif code == SUBTRACT:
        for j in range(0, whole, LANES):
            store(to, j, LANES, load(left, j, LANES) - load(right, j, LANES))
    elif code == MULTIPLY:
        for j in range(0, whole, LANES):
            store(to, j, LANES, load(left, j, LANES) * load(right, j, LANES))
    elif code == MAXIMUM:
        for j in range(0, whole, LANES):
            store(to, j, LANES, _maximum(load(left, j, LANES), load(right, j, LANES)))
    elif code == MINIMUM:
        for j in range(0, whole, LANES):
            store(to, j, LANES, _minimum(load(left, j, LANES), load(right, j, LANES)))
    for j in range(whole, length, LANES):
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
            value = _maximum(a, b)
        elif code == MINIMUM:
            value = _minimum(a, b)
        elif code == GREATER:
            value = select(a > b, splat(to, 1), 0)
        elif code == EQUAL:
            value = select(a == b, splat(to, 1), 0)
        elif code == SQRT:
            value = sqrt(a)
        elif code == SIGN:
            value = sign(a)
        elif code == TRUNC:
            value = _trunc(a)
        elif code == LOG:
            value = log(a)
        else:
            value = exp(a if code == EXP else a + a)
            if code == TANH:  # near 0 the quotient would cancel, so a series takes over
                s = a * a
                series = fma(fma(fma(fma(s, 62 / 2835, -17 / 315), s, 2 / 15), s, -1 / 3), s, 1)
                value = select(s > 0.0625, 1 - 2 / (value + 1), a * series)
        store(to, j, room - j, value)


@subroutine
def _fill(to: Any, value: Any, length: int) -> None:
    for j in range(0, length, LANES):
        store(to, j, LANES, value)


@kernel
def interpret(queue: int, arrays: Any, program: Any, constants: Any, axes: Any, sizes: Any) -> None:
    """Each of `height` results is a row of `width`, folded over `depth` rows and perhaps along itself."""
    height, depth, width, band, span, runs_on, fold = sizes
    out, slots, places, starts = arrays[OUT], workspace(queue, constants), table(LONGEST), table(TABLES)
    last, folded, start_value = len(program) - 1, at(slots, LONGEST * RUN), 0.0 if fold == ADD else -math.inf
    bands, spans, along = (height + band - 1) // band, (width + span - 1) // span, not runs_on >> OUT
    for operand in range(FOLDED + OUT):  # which stays, along an axis of 1
        starts[operand * BATCH] = 0
    for line in range(last + 1):
        places[line] = line * RUN
        _fill(at(slots, line * RUN), constants[line], min(RUN, width) if program[line, 0] == CONSTANT else 0)
    for task in claim(queue):
        top, left, near = task // spans % bands * band, task % spans * span, task // (spans * bands) * BATCH
        terms, end, right = min(BATCH, depth - near), min(height, top + band), min(width, left + span)
        part = (near // BATCH * spans + task % spans) * height if along else near // BATCH * height * width
        for operand in range(OUT if depth > 1 else 0):
            offsets(at(starts, (FOLDED + operand) * BATCH), axes, FOLDED + operand, near, terms)
        for row in range(end - top):
            i = row % BATCH
            for operand in range(FOLDED if i == 0 and height > 1 else 0):
                offsets(at(starts, operand * BATCH), axes, operand, top + row, min(BATCH, end - top - row))
            result = at(out, part + starts[OUT * BATCH + i])
            for start in range(left, right, RUN):
                length = min(RUN, right - start)
                if fold == NOTHING:
                    places[last] = distance(slots, result) + start
                elif start == left or not along:
                    _fill(folded, start_value, length)
                for term in range(terms):
                    for line in range(last + 1):
                        code, first, second = program[line, 0], program[line, 1], program[line, 2]
                        if code < INPUT:
                            _apply(
                                code,
                                at(slots, places[line]),
                                at(slots, places[first]),
                                at(slots, places[second]),
                                length,
                                length if line == last and fold == NOTHING else RUN,
                            )
                        elif code == INPUT:
                            source = at(
                                arrays[first],
                                starts[first * BATCH + i] + starts[(FOLDED + first) * BATCH + term],
                            )
                            if runs_on >> first & 1:
                                places[line] = distance(slots, source) + start
                            else:
                                _fill(at(slots, places[line]), source[0], length)
                    if fold != NOTHING:
                        _apply(fold, folded, folded, at(slots, places[last]), length, length)
                for j in range(0, length if fold != NOTHING and not along else 0, LANES):
                    store(result, start + j, length - j, load(folded, j, LANES))
            if fold != NOTHING and along:
                length = min(RUN, right - left)
                while length > LANES:  # pairwise
                    half = (length + 2 * LANES - 1) // (2 * LANES) * LANES
                    _apply(fold, folded, folded, at(folded, half), length - half, length - half)
                    length = half
                value = folded[0]
                for j in range(1, length):
                    if fold == ADD:
                        value += folded[j]
                    elif not folded[j] <= value and value == value:
                        value = folded[j]
                result[0] = value
