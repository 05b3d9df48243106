"""One run of a program, from which the values that it did not keep can be rebuilt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from minicaffe.backends.ops import Array, Ops
from minicaffe.executors.base import Executor
from minicaffe.program import passes
from minicaffe.program.interpreter import Arrays
from minicaffe.program.ir import DATA, DIFF, Value
from minicaffe.program.lower import Trace
from minicaffe.synced_array import Snapshot


class Execution:
    """The source of a pass's blobs. It owns all that a rebuild reads: its copies of the inputs, the values
    that were kept, and the parameters as they were. What is rebuilt joins `keep`, for later passes."""

    __slots__ = ("__weakref__", "arrays", "executor", "keep", "ops", "params", "rebuilt", "trace")

    def __init__(
        self,
        trace: Trace,
        executor: Executor,
        arrays: Arrays,
        params: Mapping[Value, Snapshot | Value],  # a value is a copy that the program made
        keep: set[Any],
    ) -> None:
        self.trace, self.executor, self.arrays, self.params, self.keep = trace, executor, arrays, params, keep
        self.ops: Ops | None = executor.ops
        self.rebuilt: Arrays = {}

    def fetch(self, value: Value) -> Array:
        array = self.arrays.get(value)
        return self.fetch_all([value])[0] if array is None else array

    def fetch_all(self, values: Iterable[Value], keeps: bool = True) -> list[Array]:
        if missing := [value for value in values if value not in self.arrays]:
            if keeps:
                self.keep.update(
                    self.trace.names[v] for v in missing if v in self.trace.names and not v.params
                )
            if missing := [value for value in missing if value not in self.rebuilt]:
                self._rebuild(missing)
        return [self.arrays[value] if value in self.arrays else self.rebuilt[value] for value in values]

    def _rebuild(self, wanted: list[Value]) -> None:
        known = self.arrays | self.rebuilt
        for value, past in self.params.items():
            known[value] = past.array if isinstance(past, Snapshot) else self.arrays[past]
        # Someone who reads a second blob will probably read them all, and a GPU compiles for each request.
        if self.rebuilt or self.executor.ops.compiles:
            blobs = (v for address, v in self.trace.results.items() if v and address.kind in (DATA, DIFF))
            made = passes.eliminate_dead_code(self.trace.ops, wanted, known, effects=False).ops
            on_the_way = {value for op in made for value in op.outputs}
            wanted += [value for value in blobs if value in on_the_way or self.executor.ops.compiles]
        program = passes.eliminate_dead_code(self.trace.ops, wanted, known, effects=False)
        arrays = self.executor.evaluate(self.executor.optimize(program), known)
        self.rebuilt.update((value, arrays[value]) for value in wanted)
