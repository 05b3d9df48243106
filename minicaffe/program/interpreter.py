"""Running a program op by op on a back end. Every executor does its work through this one loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from minicaffe.backends.epilogue import NOTHING
from minicaffe.backends.ops import Array, Cache, Ops
from minicaffe.errors import CaffeError, shape_text
from minicaffe.program import numpy_ops
from minicaffe.program.ir import Loop, Op, Program, Value
from minicaffe.trees import mapped

Arrays = dict[Value, Array]
# The products that take a cache for their second argument, and the others that decide what is in it.
PRODUCTS = {"convolve": slice(2, 4), "convolve_input_grad": slice(3, 5), "matmul": slice(0)}


class Interpreter:
    """`caches` has one for each product's weights, if they are standing still."""

    def __init__(self, ops: Ops, caches: Mapping[Value, Cache] | None = None) -> None:
        self.ops, self.caches = ops, caches or {}

    def run(self, program: Program, arrays: Arrays) -> Arrays:
        """Add the outputs to `arrays`, which holds the inputs. Other values go after their last use."""
        kept = {*arrays, *program.outputs}
        last_uses = {value: op for op in program.ops for value in (*op.outputs, *op.inputs)}
        for op in program.ops:
            if op.is_flat:
                args = [arrays[arg] if type(arg) is Value else arg for arg in op.args]
            else:
                args = mapped(arrays.__getitem__, Value, list(op.args))
            options = (
                {} if op.epilogue is NOTHING else {"epilogue": mapped(arrays.__getitem__, Value, op.epilogue)}
            )
            results = self.call(op, args, options)
            for value, array in zip(op.outputs, results if _gives_several(op, results) else [results]):
                if array.shape != value.shape and op.kind != "key":
                    message = f"it gave {shape_text(array.shape)} where {shape_text(value.shape)} was traced"
                    raise CaffeError(message, layer=op.origin.name, help="set is_pure = False in its class")
                arrays[value] = array
            args = options = results = array = None  # type: ignore[assignment]
            for value in (*op.inputs, *op.outputs):
                if last_uses[value] is op and value not in kept:
                    arrays.pop(value, None)
        return arrays

    def call(self, op: Op, args: list[Any], options: dict[str, Any]) -> Any:
        kind = op.kind
        if kind == "numpy":
            return self.ops.derive(numpy_ops.call, self.ops.xp, *args)
        if kind == "scan":
            return self._scan(*args)
        if kind == "constant":
            return self.ops.xp.asarray(args[0])
        if kind == "key":
            return args[0][args[1]]
        if kind == "tick":
            return self.ops.tick(*args)
        if kind in PRODUCTS and type(op.args[1]) is Value and op.args[1] in self.caches:
            # Layers may share weights.
            options["cache"] = self.caches[op.args[1]].setdefault(op.args[PRODUCTS[kind]], {})
        return getattr(self.ops, kind)(*args, **options)

    def _scan(
        self,
        loop: Loop,
        reverse: bool,
        carry: Sequence[Array],
        xs: Sequence[Array],
        captured: Sequence[Array],
    ) -> list[Array]:
        def step(before: Sequence[Array], *items: Array) -> tuple[list[Array], list[Array]]:
            arrays = self.run(loop.body, dict(zip(loop.parameters, [*before, *items, *captured])))
            results = [arrays[value] for value in loop.body.outputs]
            return results[: len(carry)], results[len(carry) :]

        last, ys = self.ops.scan(step, list(carry), xs, reverse)
        return [*last, *ys]


def _gives_several(op: Op, results: Any) -> bool:
    return op.kind != "weight_grad" and isinstance(results, list | tuple)
