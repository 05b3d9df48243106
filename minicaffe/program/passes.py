"""Passes: pure functions from a program to a program. None changes a bit of any result."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

from minicaffe.backends.epilogue import NOTHING
from minicaffe.program import numpy_ops, shapes
from minicaffe.program.formulas import OPERANDS, Formula, expression
from minicaffe.program.ir import EFFECTS, WRITES, Address, Loop, Op, Program, Value


def eliminate_dead_code(
    ops: Sequence[Op], outputs: Iterable[Value], known: Container[Value] = (), effects: bool = True
) -> Program:
    """The ops that it takes to give `outputs`, starting from the `known` values."""
    outputs = list(dict.fromkeys(outputs))
    wanted, live = {value for value in outputs if value not in known}, []
    for op in reversed(ops):
        if effects if op.kind in EFFECTS else not wanted.isdisjoint(op.outputs):
            live.append(op)
            wanted.update([value for value in op.inputs if value not in known] if known else op.inputs)
    return Program(live[::-1], outputs)


def write_last(program: Program) -> Program:
    """Nothing is written in place until all has been read, and every check has passed."""
    return Program(sorted(program.ops, key=lambda op: op.kind in WRITES), program.outputs)


def split_preparation(
    program: Program, changing: frozenset[Address], given: Container[Value]
) -> tuple[Program, Program]:
    """What depends only on parameters that are not `changing`, and the rest."""
    ahead: list[Op] = []
    rest: list[Op] = []
    late: set[Value] = set()
    for op in program.ops:
        params = op.outputs[0].params if op.outputs else None
        if params and params.isdisjoint(changing) and not any(v in given or v in late for v in op.inputs):
            ahead.append(op)
        else:
            rest.append(op)
            late.update(op.outputs if params else ())
    main = Program(rest, program.outputs)
    steady = [v for v in main.inputs if v.params and v.params.isdisjoint(changing) and v not in given]
    return Program(ahead, steady), main


def _replaced(op: Op, kind: str, args: Sequence[Any], outputs: Sequence[Value]) -> Op:
    shapes.require(shapes.result_shapes(kind, args) == [value.shape for value in outputs])
    return Op(kind, tuple(args), tuple(outputs), op.origin)


def count_uses(program: Program) -> Counter[Value]:
    return Counter(itertools.chain(program.outputs, *[op.inputs for op in program.ops]))


def _fuse(program: Program, join: Callable[[Op, Op], Op | None], kinds: Container[str]) -> Program:
    """Offer `join` each op of those `kinds`, with each op that makes a value for it alone."""
    uses, ops = count_uses(program), dict[Op, None]()
    producers: dict[Value, Op] = {}
    for op in program.ops:
        for value in dict.fromkeys(op.inputs) if op.kind in kinds else ():
            first = producers.get(value)
            if first and uses[value] == op.inputs.count(value) and (joined := join(first, op)):
                del ops[first]
                uses.subtract([*first.inputs, *op.inputs])
                uses.update(joined.inputs)
                op = joined
        ops[op] = None
        if len(op.outputs) == 1:
            producers[op.outputs[0]] = op
    return Program(list(ops), program.outputs)


def fuse_elementwise(program: Program, has_kernel: Callable[[Formula, Sequence[Any]], bool]) -> Program:
    """Formulas that feed one another become one, where the back end has a kernel for all three."""

    def join(first: Op, second: Op) -> Op | None:
        [inner] = first.outputs
        if first.kind != "elementwise" or inner.shape != second.outputs[0].shape:
            return None  # broadcasting would compute it many times
        arrays: list[Any] = []

        def operand(array: Any) -> Any:
            if not any(array is known for known in arrays):
                arrays.append(array)
            return OPERANDS[min([array is known for known in arrays].index(True), len(OPERANDS) - 1)]

        def term(array: Any) -> Any:
            return (
                expression(first.args[0], *map(operand, first.args[1:])) if array is inner else operand(array)
            )

        formula = expression(second.args[0], *map(term, second.args[1:]))
        parts = (formula, arrays), (first.args[0], first.args[1:]), (second.args[0], second.args[1:])
        if len(arrays) > len(OPERANDS) or not all(itertools.starmap(has_kernel, parts)):
            return None
        return _replaced(second, "elementwise", (formula, *arrays), second.outputs)

    ops = [_with_body(op, functools.partial(fuse_elementwise, has_kernel=has_kernel)) for op in program.ops]
    return _fuse(Program(ops, program.outputs), join, ("elementwise",))


def _with_body(op: Op, change: Callable[[Program], Program]) -> Op:
    if op.kind != "scan":
        return op
    loop, *rest = op.args
    body = change(eliminate_dead_code(*loop.body))._replace(outputs=loop.body.outputs)
    return Op("scan", (Loop(body, loop.parameters), *rest), op.outputs, op.origin)


def drop_winners(program: Program) -> Program:
    """Max pooling need not say where each maximum was, if no gradient asks."""
    uses = count_uses(program)
    ops = [
        _replaced(op, "max_pool_values", op.args, op.outputs[:1])
        if op.kind == "max_pool" and not uses[op.outputs[1]]
        else op
        for op in program.ops
    ]
    return Program(ops, program.outputs)


def defer_weight_grads(program: Program, gradients: Collection[Value]) -> Program:
    """A product that is only one of these `gradients` may be left for the update, and never stored."""
    uses = count_uses(program)

    def is_only_a_gradient(op: Op) -> bool:
        return op.outputs[0] in gradients and uses[op.outputs[0]] == 1

    def is_plain_product(op: Op) -> bool:
        return op.kind == "matmul" and op.args[2] is None and op.epilogue is NOTHING

    def join(product: Op, reshape: Op) -> Op | None:
        if not (is_plain_product(product) and is_only_a_gradient(reshape)):
            return None
        return _replaced(
            product, "weight_grad", (*product.args[:2], reshape.outputs[0].shape), reshape.outputs
        )

    ops = [
        _replaced(op, "weight_grad", op.args[:2], op.outputs)
        if is_plain_product(op) and is_only_a_gradient(op)
        else op
        for op in _fuse(program, join, ("reshape",)).ops
    ]
    return Program(ops, program.outputs)


def insert_ticks(program: Program, tick: Callable[..., None]) -> Program:
    """Call `tick(origin)` after each layer's run of ops."""
    ops: list[Op] = []
    for origin, run in itertools.groupby(program.ops, lambda op: op.origin):
        ops += [*run, Op("tick", (functools.partial(tick, origin),), (), origin)]
    return Program(ops, program.outputs)


def viewed(op: Op) -> Value | None:
    """The value whose memory this op's results may share."""
    is_view = op.kind == "reshape" or (op.kind == "numpy" and op.args[0] in numpy_ops.MAY_BE_VIEWS)
    return op.inputs[0] if is_view and op.inputs else None
