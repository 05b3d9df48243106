"""Making sure that whatever a pass did not keep can be rebuilt exactly, after its parameters have changed.

For that, each product needs its result kept, or else a copy of its weights. The smaller is chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Number

import numpy as np

from minicaffe.program import passes
from minicaffe.program.ir import DATA, DIFF, Address, Op, Origin, Program, Value
from minicaffe.program.lower import Trace
from minicaffe.program.tensor import Tensor
from minicaffe.trees import flattened

LARGE = 1 << 20  # steady weights are copied only if they do change, so smaller ones are not worth sparing
_PRODUCTS = frozenset({"convolve", "convolve_input_grad", "matmul", "scan", "take"})
_PLAIN = (Tensor, np.ndarray, Number, np.bool_, str, slice, range, type(None))
_COPIES = Origin(-1, "the parameters as they were")


def protect(
    trace: Trace,
    program: Program,
    optimize: Callable[[Program], Program],
    changing: frozenset[Address],
    assigns: bool,
) -> tuple[Program, Collection[Value]]:
    """The optimized program with those results kept, and the parameters that a rebuild may still read."""
    readable: set[Value] = set()
    if small := _small_results(program, changing):
        readable = set(_readable(trace))
        # Before fusion, which could put a value that someone may read out of reach of the one that is kept.
        program = _also_giving(program, [value for value in small if value in readable and changing])
    program = optimize(program)
    if not (small or assigns):
        return program, trace.params
    kept = _small_results(program, changing)
    rebuild = passes.eliminate_dead_code(trace.ops, readable or _readable(trace), set(kept), False)
    return _also_giving(program, kept), dict.fromkeys(v for v in rebuild.inputs if v in trace.params)


def copy_params(program: Program, params: Sequence[Value]) -> tuple[Program, dict[Value, Value]]:
    """The program, made to give a copy of each."""
    copies = {value: Value(value.shape, value.dtype) for value in params}
    ops = [Op("copy", (value,), (copy,), _COPIES) for value, copy in copies.items()]
    return Program([*program.ops, *ops], [*program.outputs, *copies.values()]), copies


def _also_giving(program: Program, values: Sequence[Value]) -> Program:
    return Program(program.ops, list(dict.fromkeys([*program.outputs, *values])))


def _small_results(program: Program, changing: frozenset[Address]) -> list[Value]:
    found: list[Value] = []
    for op in program.ops:
        if op.kind in _PRODUCTS and not op.outputs[0].params:
            for weights in op.inputs:
                if weights.params and (weights.size > LARGE or not weights.params.isdisjoint(changing)):
                    found += op.outputs * (weights.size > sum(value.size for value in op.outputs))
    return found


def _readable(trace: Trace) -> Iterator[Value]:
    """The blobs, and what a backward pass may ask for."""
    yield from (value for address, value in trace.results.items() if value and address.kind in (DATA, DIFF))
    for node, call in trace.calls.items():
        saved = flattened(call.saved)
        if all(isinstance(item, _PLAIN) for item in saved):
            values = [item.value for item in saved if isinstance(item, Tensor)]
        else:  # an object that might hold anything
            values = [value for op in trace.ops if op.origin.node == node for value in op.outputs]
        # A layer whose parameters have changed runs again, from its bottoms, unless it changed them itself.
        values += [x.value for x in call.bottoms] * bool(call.params)
        yield from (value for value in values if not value.params or call.updates)
