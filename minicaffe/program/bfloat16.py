"""Mixed precision on the CPU: which values of a trace are read as bfloat16.

Convolutions round both factors, and sum in float32. What follows from a convolution is also read rounded by
the ops that take the most time in memory. This follows data flow alone. Every value is still there in
float32, and is computed if someone wants it; otherwise the cast joins the epilogue of the op before it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from minicaffe.backends.epilogue import BFLOAT16
from minicaffe.program.ir import Op, Value

MOST_TAPS = 256  # whose numbers bfloat16 holds exactly, as the winners of max pooling need

# For each kind of op, how many of its first arguments are images or their diffs.
_CONVOLUTIONS = {"convolve": 1, "convolve_input_grad": 1, "convolve_weight_grad": 2}
_GIVE_FLOATS = {
    **dict.fromkeys(("affine", "moments", "channel_sum", "sum_pool", "sum_pool_grad"), 1),
    **dict.fromkeys(("add", "affine_grad", "affine_grad_sums", "rectify_grad"), 2),
}
_KEEP_TYPE = {"max_pool": 1, "max_pool_grad": 2, "lrn": 1, "lrn_grad": 2, "concatenate": 1, "subsample": 1}
_ACTIVATIONS = ("rectify", "elementwise")


def _images(op: Op, count: int) -> list[Any]:
    return list(op.args[0] if op.kind == "concatenate" else op.args[:count])


def _is_rounded(op: Op, features: Mapping[Value, int]) -> bool:
    """Whether `op` reads bfloat16."""
    count = _CONVOLUTIONS.get(op.kind) or _GIVE_FLOATS.get(op.kind) or _KEEP_TYPE.get(op.kind)
    if not (count and op.origin.allows_bfloat16) or op.outputs[0].params:
        return False
    images = _images(op, count)
    if not all(type(x) is Value and x.size for x in images):
        return False
    if op.kind in _CONVOLUTIONS:
        return op.args[-1] is not True  # unless it must be exact
    if op.kind.startswith("max_pool") and math.prod(op.args[count].kernel) > MOST_TAPS:
        return False
    return (all if op.kind == "concatenate" else any)(x in features for x in images)


def _features(producers: Mapping[Value, Op]) -> dict[Value, int]:
    """The images that come from rounded convolutions, numbered in their order."""
    features: dict[Value, int] = {}
    for value, op in producers.items():
        is_activation = op.kind in _ACTIVATIONS and op.inputs and op.inputs[0] in features
        is_image = len(value.shape) > 2 and op.kind != "convolve_weight_grad" and value.dtype.kind == "f"
        if is_image and (is_activation or _is_rounded(op, features)):
            features[value] = len(features)
    return features


def round_operands(ops: Sequence[Op], producers: Mapping[Value, Op], rounds_dense: bool) -> list[Op]:
    """`producers` has those of earlier traces too. With `rounds_dense`, InnerProduct's factors round too."""
    features, result = _features(producers), list[Op]()
    narrow: dict[Value, Value] = {}
    widened: set[Value] = set()  # the values that are no more exact than their narrow forms

    def rounded(x: Value, reader: Op) -> Value:
        if x not in narrow:
            narrow[x] = Value(x.shape, BFLOAT16, None, x.params)
            result.append(Op("cast", (x, BFLOAT16), (narrow[x],), reader.origin))
        return narrow[x]

    for op in ops:
        args, outputs = list(op.args), op.outputs
        if op.kind == "matmul" and rounds_dense and op.origin.allows_bfloat16 and _is_by_weights(op):
            args[0] = rounded(args[0], op)
        elif op.kind == "rectify" and args[0] in widened:
            args[0] = narrow[args[0]]
        elif not _is_rounded(op, features):
            result.append(op)
            continue
        elif op.kind == "concatenate":
            args[0] = [rounded(x, op) for x in args[0]]
        elif op.kind in _GIVE_FLOATS:
            # The later term of a sum stays in registers, if its op has an epilogue.
            latest = max(args, key=lambda x: features.get(x, -1)) if op.kind == "add" else None
            for i, x in enumerate(args[: _GIVE_FLOATS[op.kind]]):
                if x in features and (x is not latest or x in widened):
                    args[i] = rounded(x, op)
        else:
            count = (_CONVOLUTIONS | _KEEP_TYPE)[op.kind]
            args[:count] = [rounded(x, op) for x in args[:count]]
        if op.kind in _KEEP_TYPE:
            outputs = tuple(Value(value.shape, BFLOAT16) for value in outputs)
        result.append(Op(op.kind, tuple(args), outputs, op.origin))
        for value, short in zip(op.outputs, outputs) if op.kind in _KEEP_TYPE else ():
            result.append(Op("cast", (short, value.dtype), (value,), op.origin))
            narrow[value] = short
            widened.add(value)
    return result


def _is_by_weights(op: Op) -> bool:
    a, b = op.args[:2]
    return type(a) is Value and type(b) is Value and bool(a.size and b.size and b.params and not a.params)
