"""Computing only the pixels that are read, where a blob's only readers are 1 x 1 convolutions with a stride.

Each stage of the original ResNets ends so. The stride moves up to the convolutions that make the blob, which
may then choose another algorithm. So like the rewrites this follows data flow alone, and the whole blobs are
still there for whoever wants them.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from minicaffe.backends.ops import Shape
from minicaffe.program.ir import Op, Origin, Value
from minicaffe.program.passes import eliminate_dead_code

_KEEP_POSITIONS = frozenset({"add", "affine", "rectify", "elementwise", "quantize", "dequantize"})
_EVERY = (1, 1)


def _pointwise_stride(op: Op) -> Shape | None:
    is_pointwise = op.kind == "convolve" and op.args[2].kernel == _EVERY and not any(op.args[2].pad)
    return op.args[2].stride if is_pointwise and type(op.args[0]) is Value else None


def skips_pixels(op: Op) -> bool:
    return _pointwise_stride(op) not in (None, _EVERY)


def _image_places(op: Op) -> range:
    """Among its arguments."""
    return range(1, len(op.args)) if op.kind == "elementwise" else range(1 + (op.kind == "add"))


def _keeps_positions(op: Op) -> bool:
    images = (op.args[i] for i in _image_places(op))
    return op.kind in _KEEP_POSITIONS and all(
        type(x) is Value and x.shape == op.outputs[0].shape for x in images
    )


def _strides_read(ops: Sequence[Op]) -> dict[Value, Shape]:
    """For each value, the stride at which all its readers read it."""
    found: dict[Value, Shape] = {}
    for op in reversed(ops):
        own, later = _pointwise_stride(op), found.get(op.outputs[0], _EVERY) if op.outputs else _EVERY
        stride = later if own == _EVERY or _keeps_positions(op) else own or _EVERY
        for x in op.inputs:
            found[x] = stride if found.get(x, stride) == stride else _EVERY
    return found


class _Sampler:
    def __init__(self, producers: Mapping[Value, Op], read: Mapping[Value, Shape]) -> None:
        self.producers, self.read, self.ops = producers, read, list[Op]()
        self._sampled: dict[tuple[Value, Shape], Value] = {}

    def is_spared(self, x: Value, stride: Shape) -> bool:
        op = self.producers.get(x)
        if op is None or self.read.get(x) != stride:
            return False
        return _keeps_positions(op) or (op.kind == "convolve" and type(op.args[0]) is Value)

    def sampled(self, x: Value, stride: Shape, origin: Origin) -> Value:
        """The pixels of `x` that are a `stride` apart."""
        if (x, stride) not in self._sampled:
            op, kind, args = self.producers.get(x), "subsample", list[Any]([x, stride])
            if op and (self.is_spared(x, stride) or op.kind == "dequantize"):  # bytes are quicker to copy
                kind, args, origin = op.kind, list(op.args), op.origin
                if kind == "convolve" and _pointwise_stride(op) != _EVERY:
                    args[2] = args[2]._replace(stride=tuple(map(operator.mul, args[2].stride, stride)))
                else:
                    for i in _image_places(op):
                        args[i] = self.sampled(args[i], stride, origin)
            y = Value((*x.shape[:2], *(-(-n // s) for n, s in zip(x.shape[2:], stride))), x.dtype)
            self.ops.append(Op(kind, tuple(args), (y,), origin))
            self._sampled[x, stride] = y
        return self._sampled[x, stride]


def move_strides_up(ops: Sequence[Op], producers: Mapping[Value, Op], blobs: Iterable[Value]) -> list[Op]:
    """An op that none of the `blobs` needs does not count as a reader."""
    sampler = _Sampler(producers, _strides_read(eliminate_dead_code(ops, blobs).ops))
    for op in ops:
        if skips_pixels(op) and sampler.is_spared(op.args[0], op.args[2].stride):
            x, weights, window, *rest = op.args
            args = (
                sampler.sampled(x, window.stride, op.origin),
                weights,
                window._replace(stride=_EVERY),
                *rest,
            )
            op = Op(op.kind, args, op.outputs, op.origin)
        sampler.ops.append(op)
    return sampler.ops
