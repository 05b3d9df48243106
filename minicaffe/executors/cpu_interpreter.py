"""The interpreter for the CPU, which has all of a program's kernels compiled at once."""

from __future__ import annotations

import copy

from minicaffe.backends.cpu.runtime.rehearsal import foreseeing
from minicaffe.program.interpreter import Arrays, Interpreter
from minicaffe.program.ir import Program


class CpuInterpreter(Interpreter):
    def run(self, program: Program, arrays: Arrays) -> Arrays:
        inputs = dict(arrays)

        def stand_in() -> None:
            other = copy.copy(self)
            other.caches = {value: {} for value in self.caches}  # a rehearsal packs no real weights
            other.run(program, dict(inputs))

        return foreseeing(stand_in, super().run, program, arrays)
