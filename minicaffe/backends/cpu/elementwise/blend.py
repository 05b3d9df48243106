"""One pass over images, with a coefficient for each channel: BatchNorm's map, its gradient, and epilogues."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minicaffe.backends.cpu.elementwise import finishing
from minicaffe.backends.cpu.elementwise.finishing import Finish, Finisher, constant, finish_for
from minicaffe.backends.cpu.runtime import threads
from minicaffe.backends.cpu.runtime.compiler import cgutils, intrinsic, kernel, types
from minicaffe.backends.cpu.runtime.emitter import INT64, LANES, Emitter, emitted
from minicaffe.backends.cpu.runtime.strided import channels_first, channels_last, contiguous, head, pitch_of
from minicaffe.backends.cpu.runtime.tasks import claim
from minicaffe.backends.epilogue import NOTHING, Epilogue, float_type

FEW = 1 << 14  # values, for which it does not pay to repeat the coefficients
STEP = 2 * LANES  # values that share each test of what there is to do
AHEAD = 2048  # bytes
RUN = 1024  # the length of a row, where channels do not matter

Terms = tuple[
    np.ndarray | float, ...
]  # each is a number, or has one for each channel; a may have rows of them


@intrinsic
def _blend_row(_: Any, arrays: Any, row: Any, terms: Any, leak: Any, finish: Any) -> Any:
    """out = finish(a p' + b q + c), where p' is p, times `leak` wherever (gate_scale q + gate_shift) <= 0.

    arrays: (p, q, out)
    row:    (its length, and where it starts in a and in each of those)
    terms:  (a, b, c, gate_scale, gate_shift, whether to use any, whether to use b and the gate's)
    """

    def emit(e: Emitter) -> None:
        b, arrays, (length, a_start, *starts) = e.builder, e.parts(0), e.parts(1)
        p, q, out = (b.gep(array, [start]) for array, start in zip(arrays, starts))
        a, factor, c, gate_scale, gate_shift, is_affine, has_q = e.parts(2)
        a = b.gep(a, [a_start])

        def step(j: Any, lanes: int, count: Any) -> None:
            def read(array: Any) -> Any:
                return e.widened(e.load_some(b.gep(array, [j]), count, lanes))

            slot = cgutils.alloca_once_value(b, value := read(p))
            with b.if_then(is_affine), b.if_else(has_q) as (both, alone):
                with both:
                    other, leaks = read(q), e.splat(e.cast(3, terms[0].dtype), lanes)
                    gate = e.math("fmuladd", read(gate_scale), other, read(gate_shift))
                    gated = b.select(b.fcmp_ordered(">", gate, gate.type(None)), value, b.fmul(value, leaks))
                    b.store(
                        e.math("fmuladd", read(a), gated, e.math("fmuladd", read(factor), other, read(c))),
                        slot,
                    )
                with alone:
                    b.store(e.math("fmuladd", read(a), value, read(c)), slot)
            Finisher(e, 4, origin=starts[2]).store(out, [j], [b.load(slot)], j, count)

        whole = b.and_(length, INT64(-STEP))
        with cgutils.for_range_slice(b, INT64(0), whole, INT64(STEP)) as (j, _):
            for array in p, q, out:
                for line in range(0, STEP, 64 // e.size_of(array)):
                    e.prefetch(
                        b.gep(array, [b.add(j, INT64(line + AHEAD // e.size_of(array)))]), array is out
                    )
            step(j, STEP, None)
        with cgutils.for_range_slice(b, whole, length, INT64(LANES)) as (j, _):
            step(j, LANES, b.sub(length, j))

    return emitted(types.void, (arrays, row, terms, leak, finish), emit)


@kernel
def _blend(queue: int, arrays: Any, terms: Any, sizes: Any, leak: float, finish: Any) -> None:
    count, each, width, rows_per_a, p_pitch, q_pitch, out_pitch = sizes
    for task in claim(queue):
        for i in range(task * each, min((count + width - 1) // width, (task + 1) * each)):
            row = (
                min(width, count - i * width),
                i // rows_per_a * width,
                i * p_pitch,
                i * q_pitch,
                i * out_pitch,
            )
            _blend_row(arrays, row, terms, leak, finish)


def rows_of(x: np.ndarray) -> np.ndarray:
    """Contiguous, with its channels last."""
    return contiguous(_channels_last(x))


def shaped_like(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return channels_first(rows) if x.ndim > 2 else rows


def _channels_last(x: np.ndarray) -> np.ndarray:
    return channels_last(x) if x.ndim > 2 else x


def folds_for(x: np.ndarray, channels: int, lanes: int) -> int:
    """How many pixels to treat as one, so that a few channels fill that many `lanes`."""
    return lanes // math.gcd(lanes, channels) if channels < 4 * LANES and x.size > FEW else 1


def repeated(terms: tuple[Any, ...], folds: int) -> list[Any]:
    """The arrays among them, end to end. One that comes twice is copied once."""
    made = {id(term): term for term in terms}
    for key, term in made.items():
        if isinstance(term, np.ndarray):
            shape = *term.shape[:-1], folds, term.shape[-1]
            made[key] = contiguous(term if folds == 1 else np.broadcast_to(term[..., None, :], shape)).ravel()
    return [made[id(term)] for term in terms]


class _Walk(NamedTuple):
    """The arrays as rows."""

    arrays: tuple[np.ndarray, ...]  # p, q and out
    addend: np.ndarray | None
    width: int
    pitches: tuple[int, ...]


def _walk(p: np.ndarray, q: np.ndarray, by_channel: bool, by_item: bool, epilogue: Epilogue) -> _Walk:
    """Only an array that has no one step from pixel to pixel is copied."""
    addend = None if epilogue.addend is None else rows_of(epilogue.addend)
    sources = [_channels_last(x) for x in ((p,) if q is p else (p, q))]
    sources = [x if pitch_of(x) else contiguous(x) for x in sources]
    arrays = sources[0], sources[-1], finishing.result(sources[0].shape, p.dtype, epilogue)
    width, pitches = p.shape[1], tuple(map(pitch_of, arrays))
    if set(pitches) == {width}:
        folds = math.gcd(folds_for(p, width, STEP), math.prod(p.shape[2:]) * by_item)
        width = width * folds if by_channel else RUN
        pitches = (width,) * 3
    return _Walk(arrays, addend, width, pitches)


def _finish(walk: _Walk, epilogue: Epilogue, bias: Any) -> Finish:
    out, scaling = walk.arrays[2], None
    if grid := epilogue.input_grid:
        offsets = constant(-grid.zero_point, walk.width, np.dtype(np.int32))
        scaling = offsets, constant(grid.scale, walk.width, float_type(out.dtype))
    return finish_for(epilogue, out, walk.width, bias, scaling, walk.addend)


def blend(
    p: np.ndarray,
    q: np.ndarray | None,
    terms: Terms,
    leak: float = 1,
    epilogue: Epilogue = NOTHING,
    bias: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """What `_blend_row` gives, for no terms, or a and c, or all five. An `out` needs all in C order."""
    other, addend, given = p if q is None else q, epilogue.addend, (*terms, bias, epilogue.slope)
    by_channel = any(isinstance(x, np.ndarray) for x in given)
    by_item = isinstance(given[0], np.ndarray) and given[0].ndim == 2
    in_order = p.ndim < 2 or all(x is None or x.flags.c_contiguous for x in (p, q, addend))
    if is_flat := in_order and not (by_channel or epilogue.into):
        out = finishing.result(p.shape, p.dtype, epilogue) if out is None else out
        walk = _Walk(
            (contiguous(p), contiguous(other), out),
            addend if addend is None else contiguous(addend),
            RUN,
            (RUN,) * 3,
        )
    else:
        walk = _walk(p, other, by_channel, by_item, epilogue)
    if p.size:
        *own, bias, slope = repeated(given, walk.width // p.shape[1] if by_channel else 1)
        dtype, rows = float_type(p.dtype), -(-p.size // walk.width)
        own = [x if isinstance(x, np.ndarray) else constant(x, walk.width, dtype) for x in own or (0, 0)]
        five = own if len(own) == 5 else [own[0], *[own[1]] * 4]
        each, finish = (
            threads.rows_to_share(rows, walk.width),
            _finish(walk, epilogue._replace(slope=slope), bias),
        )
        sizes = p.size, each, walk.width, rows // len(p) if by_item else rows, *walk.pitches
        settings = (*five, bool(terms), q is not None), sizes, float(leak)
        threads.run(_blend, -(-rows // each), tuple(map(head, walk.arrays)), *settings, finish)
    return walk.arrays[2] if is_flat else shaped_like(p, walk.arrays[2])


def finished(x: np.ndarray, epilogue: Epilogue, bias: np.ndarray | None = None) -> np.ndarray:
    """The epilogue as a pass of its own."""
    return x if epilogue is NOTHING and bias is None else blend(x, None, (), 1, epilogue, bias)
