"""Passes that move work into the epilogues of the ops before it. They change no bit of any result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from minicaffe.backends.epilogue import BFLOAT16, BYTES, NOTHING, Epilogue, Grid
from minicaffe.program.formulas import Formula
from minicaffe.program.ir import Op, Program, Value
from minicaffe.program.passes import count_uses, eliminate_dead_code

Activations = Callable[[Formula], Epilogue | None]  # the steps that give a formula's bits, if any do

_PLACES = {name: place for place, name in enumerate(Epilogue._fields)}
# The ops that have an epilogue. Some are one of its steps themselves, and only later ones can join them.
_HOSTS = {
    **dict.fromkeys(("convolve", "convolve_input_grad", "matmul", "sum_pool", "sum_pool_grad"), -1),
    **dict.fromkeys(("affine", "affine_grad", "rectify_grad", "cast"), -1),
    "dequantize": _PLACES["input_grid"],
    "add": _PLACES["addend_grid"],
    "rectify": _PLACES["slope"],
}
STEPS = frozenset({"add", "rectify", "elementwise", "cast", "quantize"})
_WRITE_PARTS = frozenset({"convolve", "affine", "max_pool_values"})
_GIVE_CHANNELS_LAST = _WRITE_PARTS | {"max_pool", "sum_pool"}
_READ_PARTS = frozenset({"affine", "affine_grad", "rectify_grad", "cast", "quantize"})  # with no copy


def _settings(epilogue: Epilogue) -> dict[str, Any]:
    return {name: x for name, x in zip(Epilogue._fields, epilogue) if x is not None}


def _as_step(op: Op, x: Value, activations: Activations) -> dict[str, Any]:
    """The settings with which an epilogue does to `x` what `op` does."""
    if op.kind == "add":
        other = op.args[op.args[0] is x]
        return {"addend": other} if type(other) is Value else {}
    if op.kind == "elementwise":
        return _settings(activations(op.args[0]) or NOTHING) if len(op.args) == 2 and x.dtype == "f4" else {}
    if op.args[0] is not x:
        return {}
    if op.kind == "rectify":
        return {"slope": op.args[1]}
    if op.kind == "quantize":
        return {"dtype": BYTES, "grid": Grid(*op.args[1:])} if x.dtype == "f4" else {}
    return {"dtype": BFLOAT16} if op.args[1] == BFLOAT16 else {}


def fuse_epilogues(program: Program, activations: Activations) -> Program:
    """Residual sums, activations and casts go into the store of the op that makes a value for them alone."""
    uses, ops = count_uses(program), list[Op | None]()
    hosts: dict[Value, tuple[int, int]] = {}  # where each value's op is, and the last step that it has
    dequantized: dict[Value, Op] = {}
    for op in program.ops:
        candidates = [x for x in op.inputs if x in hosts and uses[x] == 1] if op.kind in STEPS else []
        # Of a sum's terms, the one that is more than a conversion; then the later one.
        for x in sorted(candidates, key=lambda x: (x in dequantized, -hosts[x][0])):
            index, reached = hosts[x]
            step, first = _as_step(op, x, activations), ops[index]
            assert first is not None
            is_prepared = x.params and not op.outputs[0].params  # and would then be computed in each pass
            if not step or _PLACES[next(iter(step))] <= reached or is_prepared:
                continue
            if "addend" in step and (source := dequantized.get(step["addend"])):
                step = {"addend": source.args[0], "addend_grid": Grid(*source.args[1:])}
            joined = Op(first.kind, first.args, op.outputs, first.origin, first.epilogue._replace(**step))
            if len(op.inputs) > 1:  # it must wait for the other
                ops[index], index = None, len(ops)
                ops.append(None)
            ops[index] = joined
            if "dtype" not in step:
                hosts[op.outputs[0]] = index, max(map(_PLACES.__getitem__, step))
            break
        else:
            if op.kind in _HOSTS and op.outputs[0].dtype.kind == "f":
                hosts[op.outputs[0]] = len(ops), _HOSTS[op.kind]
            if op.kind == "dequantize" and op.outputs[0].dtype == "f4":
                dequantized[op.outputs[0]] = op
            ops.append(op)
    left = [op for op in ops if op]
    return Program(eliminate_dead_code(left, program.outputs).ops if dequantized else left, program.outputs)


def concatenate_in_place(program: Program) -> Program:
    """Ops write their channels straight into the result of the Concat that joins them."""
    producers = {op.outputs[0]: op for op in program.ops if op.outputs}
    others = count_uses(Program([op for op in program.ops if op.kind not in _READ_PARTS], program.outputs))

    def is_channels_last(x: Any) -> bool:
        """Only then does Concat give that order anyway."""
        while (op := producers.get(x) if type(x) is Value else None) and op.kind == "concatenate":
            x = op.args[0][0]
        return op is not None and op.kind in _GIVE_CHANNELS_LAST and x.shape[1] > 1

    def joins_channels(op: Op) -> bool:
        shape = op.outputs[0].shape
        return len(shape) > 2 and op.args[1] % len(shape) == 1 and is_channels_last(op.args[0][0])

    def can_be_placed(x: Any) -> bool:
        op = producers.get(x) if type(x) is Value else None
        if op is None or others[x] != 1 or x.params or op.epilogue.addend is not None:
            return False
        return joins_channels(op) if op.kind == "concatenate" else op.kind in _WRITE_PARTS

    places: dict[Value, tuple[Value, int]] = {}
    for op in reversed(program.ops):
        if op.kind == "concatenate" and joins_channels(op) and any(map(can_be_placed, op.args[0])):
            [result] = op.outputs
            whole, first = places.setdefault(result, (Value(result.shape, result.dtype), 0))
            for part in op.args[0]:
                if can_be_placed(part):
                    places[part] = whole, first
                first += part.shape[1]
    ops, made = list[Op](), set[Value]()
    for op in program.ops:
        if place := places.get(op.outputs[0]) if op.outputs else None:
            if (whole := place[0]) not in made:
                made.add(whole)
                ops.append(Op("empty_images", (whole.shape, whole.dtype), (whole,), op.origin))
            op = Op(op.kind, op.args, op.outputs, op.origin, op.epilogue._replace(into=place))
        ops.append(op)
    return Program(ops, program.outputs)
