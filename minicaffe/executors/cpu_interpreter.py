"""The interpreter for the CPU, which has all of a program's kernels compiled at once."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from minicaffe.backends.cpu.elementwise.indexing import take_along
from minicaffe.backends.cpu.runtime.rehearsal import foreseeing
from minicaffe.program.interpreter import Arrays, Interpreter
from minicaffe.program.ir import Op, Program


class CpuInterpreter(Interpreter):
    def run(self, program: Program, arrays: Arrays) -> Arrays:
        inputs = dict(arrays)

        def stand_in() -> None:
            other = copy.copy(self)
            other.caches = {value: {} for value in self.caches}  # a rehearsal packs no real weights
            other.run(program, dict(inputs))

        return foreseeing(stand_in, super().run, program, arrays)

    def call(self, op: Op, args: list[Any], options: dict[str, Any]) -> Any:
        """NumPy's `take` has a kernel here, since its own is slow on channels-last images."""
        if op.kind == "numpy" and args[0] == "take" and len(args) == 4:
            named, index = dict(args[1]), op.args[3]
            is_constant = type(index) is np.ndarray and index.ndim == 1 and index.dtype.kind == "i"
            if is_constant and named.get("mode") == "clip" and named.get("axis") is not None:
                result = take_along(args[2], index, named["axis"])
                if result is not None:
                    return result
        return super().call(op, args, options)
