"""Algebra that is applied to each op as it is traced: folding, and BatchNorm's gradient in two passes.

These change rounding. So they follow data flow alone, and never depend on which values are kept. The values
that they go round still exist, and are computed if someone wants them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Gate, Shape, identity, plus, product, product_plus
from minicaffe.program.ir import Op, Value
from minicaffe.program.trace import Rewrite, Tracer

Found = list[Value] | None


def _spreads_over_channels(operand: Any, x: Any) -> bool:
    return len(x.shape) > 1 and operand.shape == (x.shape[1], *[1] * (len(x.shape) - 2))


def _vector(t: Tracer, spread: Any) -> Any:
    if reshape := t.made_by("reshape", spread):
        spread = reshape.args[0]
    return t.reshaped(spread, (spread.size,)) if type(spread) is Value else spread.ravel()


def _sole_source(t: Tracer, kind: str, x: Any) -> Op | None:
    """The op that made `x`, unless another layer reads `x` too, which would mean computing it twice."""
    return t.made_by(kind, x) if type(x) is Value and x not in t.fanned_out else None


def _are_all_but_channels(axes: Shape, x: Any) -> bool:
    return len(x.shape) > 1 and tuple(axes) == (0, *range(2, len(x.shape)))


# Forward


def merge_affine(t: Tracer, formula: Any, *arrays: Any) -> Found:
    """Scale or Bias after BatchNorm is one affine map."""
    if formula not in (product, product_plus, plus) or not (first := _sole_source(t, "affine", arrays[0])):
        return None
    x, scale, shift, _ = first.args
    if not all(_spreads_over_channels(operand, x) for operand in arrays[1:]):
        return None
    vectors = [_vector(t, operand) for operand in arrays[1:]]
    scale = scale if formula is plus else t.formula(product, scale, vectors[0])
    return list(t.add_op("affine", x, scale, t.formula(formula, shift, *vectors), None))


def fold_affine(t: Tracer, x: Any, scale: Any, shift: Any, centre: Any) -> Found:
    """Fixed statistics go into the weights of the convolution before them."""
    return _fold(t, x, product_plus, [scale, shift])


def fold_scale(t: Tracer, formula: Any, *arrays: Any) -> Found:
    """So do a Scale's or a Bias's parameters."""
    x, *operands = arrays
    if formula not in (product, product_plus, plus) or not t.made_by("convolve", x):
        return None
    if not all(_spreads_over_channels(operand, x) for operand in operands):
        return None
    return _fold(t, x, formula, [_vector(t, operand) for operand in operands])


def scale_as_affine(t: Tracer, formula: Any, *arrays: Any) -> Found:
    """Any other Scale of a computed image is an affine map, which takes the next ReLU as its epilogue."""
    x, *operands = arrays
    if formula not in (product, product_plus) or t.origin.is_backward or type(x) is not Value:
        return None
    if len(x.shape) < 3 or x.address or x.params or x.dtype != t.dtype:
        return None
    if not all(getattr(v, "params", None) and _spreads_over_channels(v, x) for v in operands):
        return None
    scale, *shift = (_vector(t, operand) for operand in operands)
    return list(t.add_op("affine", x, scale, *(shift or [np.full(scale.shape, -0.0, t.dtype)]), None))


def gate_as_affine(t: Tracer, formula: Any, *arrays: Any) -> Found:
    """So is squeeze-and-excitation's product, which has a scale for each item and channel."""
    if formula not in (product, product_plus) or t.origin.is_backward:
        return None
    x, gate, *addend = arrays
    if (
        not all(type(v) is Value and v.dtype == t.dtype and v.size for v in arrays)
        or x.address
        or len(x.shape) < 3
    ):
        return None
    if gate.shape != (*x.shape[:2], *[1] * (len(x.shape) - 2)) or any(v.shape != x.shape for v in addend):
        return None
    [y] = t.add_op("affine", x, t.reshaped(gate, x.shape[:2]), np.full(x.shape[1], -0.0, t.dtype), None)
    return list(t.add_op("add", y, *addend)) if addend else [y]


def _fold(t: Tracer, y: Any, formula: Any, vectors: list[Any]) -> Found:
    if not (convolution := _sole_source(t, "convolve", y)):
        return None
    x, weights, window, groups, bias, exact = convolution.args
    if exact or not all(getattr(v, "params", None) for v in (weights, *vectors)):
        return None
    if formula is not plus:
        spread = t.reshaped(vectors[0], (y.shape[1], *[1] * (len(weights.shape) - 1)))
        weights = t.formula(product, weights, spread)
    if bias is not None:
        bias = t.formula(formula, bias, *vectors)
    elif formula is not product:
        bias = vectors[-1]
    layer, t.origin = t.origin, convolution.origin
    folded = t.add_op("convolve", x, weights, window, groups, bias, False)
    t.origin = layer
    return list(folded)


def mark_inference(ops: Sequence[Op]) -> list[Op]:
    """Tell the products by weights that they belong to a TEST net. They may then sum in another order."""
    return [
        Op(op.kind, (*op.args, True), op.outputs, op.origin)
        if op.kind == "matmul" and getattr(op.args[1], "params", None)
        else op
        for op in ops
    ]


# Backward


def _scaled(t: Tracer, dz: Any) -> tuple[Value, Any] | None:
    """If `dz` came back through a Scale, the diff before that and the scales."""
    op = t.made_by("elementwise", dz)
    if op and op.args[0] is product and _spreads_over_channels(op.args[2], op.args[1]):
        return op.args[1], _vector(t, op.args[2])
    return None


def _gated(t: Tracer, dz: Any, x: Any) -> tuple[Value, Gate] | None:
    """If `dz` came back through the ReLU of an affine map of `x`, the diff before that and the gate."""
    if not (back := t.made_by("rectify_grad", dz)):
        return None
    dy, signs, slope = back.args
    if (relu := t.made_by("rectify", signs)) and isinstance(relu.args[1], float) and relu.args[1] >= 0:
        signs = relu.args[0]
    affine = t.made_by("affine", signs)
    if affine and affine.args[0] is x:
        return dy, Gate(affine.args[1], affine.args[2], slope)
    return None


def _recent_sums(t: Tracer, dy: Any) -> Op | None:
    """Sums of `dy` that this layer or the one above has just asked for."""
    relu = t.made_by("rectify_grad", dy)
    for op in t.ops[:-12:-1]:  # those two layers add fewer ops, and a miss costs only speed
        if op.kind == "affine_grad_sums":
            gate = op.args[3]
            return op if (op.args[0] is dy and not gate) or (relu and _has_gate(t, dy, op)) else None
    return None


def _has_gate(t: Tracer, dz: Any, sums: Op) -> bool:
    dy, x, _, gate = sums.args
    found = _gated(t, dz, x)
    return bool(gate and found and found[0] is dy and all(a is b for a, b in zip(found[1], gate)))


def scale_gradient(t: Tracer, formula: Any, axes: Shape, *arrays: Any) -> Found:
    """A Scale's gradients follow from the sums that the BatchNorm below needs anyway."""
    dy = arrays[0]
    if not _are_all_but_channels(axes, dy):
        return None
    shape = (1, dy.shape[1], *[1] * (len(dy.shape) - 2))
    if formula is identity and (sums := _recent_sums(t, dy)):
        return [t.reshaped(sums.outputs[0], shape)]
    if formula is product and (affine := t.made_by("affine", arrays[1])):
        x, gain, _, centre = affine.args
        if centre is not None and x.shape == dy.shape:
            spread = t.add_op("affine_grad_sums", dy, x, centre, None)[1]
            return [t.reshaped(t.formula(product, spread, gain), shape)]
    return None


def simplify_sums(t: Tracer, dz: Any, x: Any, centre: Any, gate: Gate | None) -> Found:
    if gate:
        return None
    if (sums := _recent_sums(t, dz)) and sums.args[1] is x and sums.args[2] is centre:
        return list(sums.outputs)
    if scaled := _scaled(t, dz):
        dy, scales = scaled
        return [
            t.formula(product, part, scales) for part in t.add_op("affine_grad_sums", dy, x, centre, None)
        ]
    if gated := _gated(t, dz, x):
        return list(t.add_op("affine_grad_sums", gated[0], x, centre, gated[1]))
    return None


def simplify_affine_grad(t: Tracer, dz: Any, x: Any, a: Any, b: Any, c: Any, gate: Gate | None) -> Found:
    if gate:
        return None
    if scaled := _scaled(t, dz):
        return list(t.add_op("affine_grad", scaled[0], x, t.formula(product, a, scaled[1]), b, c, None))
    if gated := _gated(t, dz, x):
        return list(t.add_op("affine_grad", gated[0], x, a, b, c, gated[1]))
    return None


def gate_before_unpooling(t: Tracer, dz: Any, signs: Any, slope: float) -> Found:
    """A maximum has its winner's sign, so a ReLU below max pooling can gate the smaller diff."""
    back = t.made_by("max_pool_grad", dz)
    pool = back and t.made_by("max_pool", back.args[1])
    relu = t.made_by("rectify", signs)
    if not (back and pool and pool.args[0] is signs) or slope or (relu and t.made_by("affine", relu.args[0])):
        return None  # after an affine map, the gate costs nothing
    [gated] = t.add_op("rectify_grad", back.args[0], pool.outputs[0], slope)
    return list(t.add_op("max_pool_grad", gated, *back.args[1:]))


def sum_before_unpooling(t: Tracer, dz: Any) -> Found:
    """Every value that passed such a gate has a winner to go to."""
    back = t.made_by("max_pool_grad", dz)
    pool, gate = (
        (t.made_by("max_pool", back.args[1]), t.made_by("rectify_grad", back.args[0]))
        if back
        else (None, None)
    )
    if pool and gate and gate.args[1] is pool.outputs[0] and not gate.args[2]:
        return list(t.add_op("channel_sum", gate.outputs[0]))
    return None


TRAINING: dict[str, list[Rewrite]] = {
    "elementwise": [merge_affine],
    "total": [scale_gradient],
    "affine_grad_sums": [simplify_sums],
    "affine_grad": [simplify_affine_grad],
    "rectify_grad": [gate_before_unpooling],
    "channel_sum": [sum_before_unpooling],
}
# Folding pays only if the convolution's own result is not wanted, and a Scale that learns wants it.
INFERENCE: dict[str, list[Rewrite]] = TRAINING | {
    "elementwise": [merge_affine, fold_scale, scale_as_affine, gate_as_affine],
    "affine": [fold_affine],
}
