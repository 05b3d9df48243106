"""Putting neighbouring terms of a sum into one word: two bfloat16 numbers, or four bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir

from minicaffe.backends.cpu.elementwise.blend import finished
from minicaffe.backends.cpu.products.dot import PAIRS, QUADS
from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import BYTE, HALF, INT32, INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.simd import at
from minicaffe.backends.cpu.runtime.strided import contiguous, copy, head, zeros
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import BFLOAT16, BYTES, Epilogue

SPAN = 4096  # the most of a row in one task


@intrinsic(prefer_literal=True)
def interleave(_: Any, to: Any, source: Any, step: Any, rows: Any, count: Any, lanes: Any) -> Any:
    """Write `count` words, at most the constant `lanes`, each from a column of the first rows of `source`.

    Those are `step` apart. If there are too few `rows`, zeros fill the words. Floats are rounded.
    """

    def emit(e: Emitter) -> None:
        b, width = e.builder, lanes.literal_value
        element, kind = BYTE if e.pointer(1).type.pointee == BYTE else HALF, ir.VectorType(INT32, width)
        total = cgutils.alloca_once_value(b, ir.Constant(kind, None))
        # Whole vectors of other lengths than a power of two are only ever asked for.
        some = None if width & (width - 1) else e.integer(4)
        for row in range(32 // element.width):
            with b.if_then(b.icmp_signed("<", INT64(row), e.integer(3)), likely=True):
                terms = e.load_some(e.pointer(1, b.mul(e.integer(2), INT64(row))), some, width)
                bits = b.zext(e.narrowed(terms, element), kind)
                b.store(
                    b.or_(b.load(total), b.shl(bits, ir.Constant(kind, [row * element.width] * width))), total
                )
        e.store_some([(e.pointer(0), b.load(total))], some)

    return emitted(types.void, (to, source, step, rows, count, lanes), emit)


@intrinsic
def pairs_at(_: Any, memory: Any, index: Any) -> Any:
    """A pointer to words of two bfloat16 numbers, where `memory[index]` is."""
    return emitted(
        types.CPointer(types.uint32),
        (memory, index),
        lambda e: e.builder.bitcast(e.pointer(0, e.integer(1)), INT32.as_pointer()),
    )


@kernel
def _interleave_rows(queue: int, to: Any, source: Any, sizes: Any) -> None:
    count, each, words, terms, rows, width = sizes
    spans = (width + SPAN - 1) // SPAN
    for task in claim(queue):
        top, left = task // spans * each, task % spans * SPAN
        for line in range(top, min(count, top + each)):
            first = line % words * terms
            start = at(source, (line // words * rows + first) * width)
            for j in range(left, min(width, left + SPAN), LANES):
                interleave(at(to, line * width + j), at(start, j), width, rows - first, width - j, LANES)


def as_words(x: np.ndarray, axis: int) -> np.ndarray:
    """`x` with `axis` a half or a quarter as long, in the same memory order. Floats become bfloat16."""
    stored, word = (BYTES, QUADS) if x.dtype == BYTES else (BFLOAT16, PAIRS)
    order, terms = memory.order_of(x), word.itemsize // stored.itemsize
    x, place = contiguous(x.transpose(order)), order.index(axis % x.ndim)
    outer, rows, width = math.prod(x.shape[:place]), x.shape[place], math.prod(x.shape[place + 1 :])
    words = -(-rows // terms)
    if width > 1:
        out, each = memory.empty((outer, words, width), word), threads.rows_per_task(outer * words, width)
        tasks = -(-outer * words // each) * -(-width // SPAN)
        threads.run(
            _interleave_rows, tasks, head(out), head(x), (outer * words, each, words, terms, rows, width)
        )
    else:
        out = (x if x.dtype == stored else finished(x, Epilogue(dtype=stored))).reshape(outer, rows)
        if rows % terms:
            out, short = zeros((outer, words * terms), stored), out
            copy(out[:, :rows], short)
    shaped = out.view(word).reshape(*x.shape[:place], words, *x.shape[place + 1 :])
    return shaped.transpose(sorted(range(x.ndim), key=order.__getitem__))
