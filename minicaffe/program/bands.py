"""A pass that runs a chain of layers a band at a time, so that their wide blobs stay in the cache.

A band is a few images, or some rows of a large one. Depthwise and pointwise convolutions gain most, since
they do little arithmetic for each value. No bit of any result changes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from minicaffe.backends import thread_count
from minicaffe.backends.ops import Window
from minicaffe.program.ir import Op, Origin, Program, Value
from minicaffe.program.passes import count_uses

LARGE = 6 << 20  # bytes of a blob that would not stay in the last-level cache
BAND = 1 << 20  # bytes of a chain's widest blob, for each thread
FEWEST_ROWS = 16  # of a band, which computes again the rows that it shares with the next
MOST_OVERLAPS = 2  # windows in a chain that is cut into rows
NARROWEST = 4  # times smaller than the widest blob; a band of less would not repay reading the weights again


def _bytes(x: Value) -> int:
    return x.size * x.dtype.itemsize


def _window(op: Op) -> Window:
    window: Window = op.args[2 if op.kind == "convolve" else 1]
    return window


def _can_be_cut(op: Op, is_direct: Callable[[Op], bool]) -> bool:
    if op.kind not in ("convolve", "max_pool_values") or type(op.args[0]) is not Value:
        return False
    x, [y], window = op.args[0], op.outputs, _window(op)
    if len(x.shape) != 4 or y.params:
        return False
    last = (y.shape[2] - 1) * window.stride[0] - window.pad[0]
    meets_image = window.pad[0] < window.extent[0] and last < x.shape[2]  # each of its rows does
    return meets_image and (op.kind != "convolve" or is_direct(op))


def _cut(chain: list[Op]) -> Iterator[list[Op]]:
    """Into chains that suit one size of band, at the narrowest blobs."""
    if len(chain) > 1:
        sizes = [_bytes(op.outputs[0]) for op in chain[:-1]]
        is_in_rows = max(sizes) > LARGE * chain[0].outputs[0].shape[0]
        overlaps = sum(_window(op).extent[0] > _window(op).stride[0] for op in chain[1:])
        if NARROWEST * min(sizes) < max(sizes) or (is_in_rows and overlaps > MOST_OVERLAPS):
            middle = min(range(len(sizes)), key=lambda i: (sizes[i], abs(2 * i - len(sizes)))) + 1
            yield from _cut(chain[:middle])
            yield from _cut(chain[middle:])
        else:
            yield chain


def _bands(chain: Sequence[Op]) -> Iterator[tuple[range, range]]:
    """The images and the rows of the result."""
    images, _, height, _ = chain[-1].outputs[0].shape
    widest = max((op.outputs[0] for op in chain[:-1]), key=_bytes)
    image_bytes, band_bytes = _bytes(widest) // images, BAND * max(thread_count(), 2)
    together, parts = max(band_bytes // image_bytes, 1), 1
    if image_bytes > LARGE:
        parts = max(min(math.ceil(image_bytes / band_bytes), widest.shape[2] // FEWEST_ROWS), 1)
    each = math.ceil(height / parts)
    for first in range(0, images, together):
        for top in range(0, height, each):
            yield range(first, min(first + together, images)), range(top, min(top + each, height))


def _in_bands(chain: Sequence[Op]) -> list[Op]:
    last, ops, parts = chain[-1], list[Op](), list[Value]()
    [result] = last.outputs
    whole, first_channel = last.epilogue.into or (Value(result.shape, result.dtype), 0)
    if not last.epilogue.into:
        ops.append(Op("empty_images", (whole.shape, whole.dtype), (whole,), chain[0].origin))

    def like(x: Value, images: range, rows: range) -> Value:
        return Value((len(images), x.shape[1], len(rows), x.shape[3]), x.dtype)

    def band(x: Value, images: range, rows: range, origin: Origin) -> Value:
        ops.append(Op("band", (x, images, rows), (like(x, images, rows),), origin))
        return ops[-1].outputs[0]

    for images, rows in _bands(chain):
        spans, pads = (
            [rows],
            list[int](),
        )  # the rows that each op reads, and how many more it wants above them
        for op in reversed(chain):
            window, wanted = _window(op), spans[0]
            top, bottom = (row * window.stride[0] - window.pad[0] for row in (wanted[0], wanted[-1]))
            spans.insert(0, range(max(top, 0), min(bottom + window.extent[0], op.args[0].shape[2])))
            pads.insert(0, max(-top, 0))
        x = band(chain[0].args[0], images, spans[0], chain[0].origin)
        for op, pad, own in zip(chain, pads, spans[1:]):
            window, epilogue, y = _window(op), op.epilogue, like(op.outputs[0], images, own)
            window = window._replace(pad=(pad, window.pad[1]))
            if epilogue.addend is not None:
                epilogue = epilogue._replace(addend=band(epilogue.addend, images, own, op.origin))
            if op is last:
                epilogue = epilogue._replace(into=(band(whole, images, own, op.origin), first_channel))
            if op.kind == "convolve":  # as `exact`, it stays direct
                args = (x, op.args[1], window, *op.args[3:5], True, y.shape[2:])
            else:
                args = (x, window, y.shape[2:])
            ops.append(Op(op.kind, args, (x := y,), op.origin, epilogue))
        parts.append(x)
    return [*ops, Op("assembled", (whole, first_channel, parts), (result,), last.origin)]


def run_in_bands(program: Program, is_direct: Callable[[Op], bool]) -> Program:
    """`is_direct` tells the convolutions whose sums have one order however the image is cut up."""
    if not any(op.kind == "convolve" and _bytes(op.outputs[0]) > LARGE for op in program.ops):
        return program
    uses, chains = count_uses(program), dict[Value, list[Op]]()  # by their results
    for op in program.ops:
        if _can_be_cut(op, is_direct):
            x = op.args[0]
            before = chains.get(x, []) if uses[x] == 1 and _bytes(x) > LARGE else []
            if before and not before[-1].epilogue.into:
                chains[op.outputs[0]] = [*chains.pop(x), op]
            else:
                chains[op.outputs[0]] = [op]
    long = {chain[-1]: chain for whole in chains.values() for chain in _cut(whole)}
    waiting = {op for chain in long.values() for op in chain[:-1]}
    ops = [
        part
        for op in program.ops
        if op not in waiting
        for part in (_in_bands(long[op]) if op in long else [op])
    ]
    return Program(ops, program.outputs)
