"""Programs on the CPU.

A program's first run measures its memory. The second runs in a planned arena, and is recorded on a tape.
From then on the tape is played, with no Python between one kernel and the next. All three give the same bits.
"""

from __future__ import annotations

import contextlib
import math
import operator
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from minicaffe.backends.cpu.convolution.dispatch import is_direct
from minicaffe.backends.cpu.elementwise.activations import as_epilogue
from minicaffe.backends.cpu.elementwise.formula import has_kernel
from minicaffe.backends.cpu.runtime import arena, memory, threads
from minicaffe.backends.cpu.runtime.recording import Tape, using
from minicaffe.backends.cpu.runtime.strided import clear, copy
from minicaffe.backends.ops import Array, Cache, Ops
from minicaffe.executors.base import Executable, Executor, Transaction
from minicaffe.executors.cpu_interpreter import CpuInterpreter
from minicaffe.program import bands, bfloat16, epilogues, integers, passes
from minicaffe.program.interpreter import PRODUCTS, Arrays
from minicaffe.program.ir import WRITES, Address, Program, Value
from minicaffe.program.lower import Trace
from minicaffe.program.rewrites import mark_inference
from minicaffe.program.strides import move_strides_up, skips_pixels
from minicaffe.synced_array import SMALL, UNSTABLE

LARGE = 1 << 25  # bytes of scratch that are given up, sooner than held beside as many again

_strides = operator.attrgetter("strides")


@np.errstate(all="ignore")
def _play_quietly(tape: Tape) -> None:
    threads.play(tape)


class Scratch:
    """One buffer for the temporary arrays of all a net's tapes, since only one plays at a time."""

    def __init__(self) -> None:
        self.buffer = memory.aligned(0)
        self.users: weakref.WeakSet[Executable] = weakref.WeakSet()

    def reserve(self, size: int) -> np.ndarray:
        if size > len(self.buffer):
            self.give_up_if_large()
            size = size if size > LARGE else 1 << size.bit_length()  # earlier tapes keep their small ones
            memory.pool.shed(size)
            self.buffer = memory.aligned(size)
        return self.buffer

    def give_up_if_large(self) -> None:
        if len(self.buffer) > LARGE:
            self.give_up()

    def give_up(self) -> None:
        for user in list(self.users):
            user.release()
        self.buffer = memory.aligned(0)


class CpuExecutor(Executor):
    def __init__(self, ops: Ops, is_plain: bool, in_bfloat16: bool = False) -> None:
        super().__init__(ops, is_plain)
        self.in_bfloat16 = in_bfloat16
        self.scratch = Scratch()
        self._versions: dict[Address, int] = {}
        self._prepared: weakref.WeakKeyDictionary[Value, Array] = weakref.WeakKeyDictionary()
        self._caches: weakref.WeakKeyDictionary[Value, Cache] = weakref.WeakKeyDictionary()

    def specialize(self, trace: Trace, is_test: bool) -> Trace:
        ops, producers = trace.ops, trace.producers
        if is_test and not self.is_plain:
            ops = mark_inference(ops)
            if any(map(skips_pixels, ops)):
                ops = move_strides_up(ops, producers, filter(None, trace.results.values()))
                producers = producers | {value: op for op in ops for value in op.outputs}
        if self.ops.dtype == np.float32:
            if not self.is_plain and any(op.kind == "quantize" for op in ops):
                ops = integers.use_integers(ops, producers)
            elif self.in_bfloat16:
                ops = bfloat16.round_operands(ops, producers, is_test)
        trace.ops = ops
        return trace

    def optimize(self, program: Program, gradients: Collection[Value] = ()) -> Program:
        if self.is_plain:
            return program
        kinds = {op.kind for op in program.ops}
        if "elementwise" in kinds or "scan" in kinds:  # first, as an activation may be several layers
            program = passes.fuse_elementwise(program, has_kernel)
        if not kinds.isdisjoint(epilogues.STEPS):
            program = epilogues.fuse_epilogues(program, as_epilogue)
        if "max_pool" in kinds:
            program = passes.drop_winners(program)
        if "concatenate" in kinds:
            program = epilogues.concatenate_in_place(program)
        if "convolve" in kinds:
            program = bands.run_in_bands(program, lambda op: is_direct(*op.args[:4]))
        return passes.defer_weight_grads(program, gradients) if gradients else program

    def evaluate(self, program: Program, arrays: Arrays) -> Arrays:
        self.make_room(program)
        return using(memory.pool, None, CpuInterpreter(self.ops).run, program, arrays)

    def make_room(self, program: Program) -> None:
        """For a run that takes its memory from the pool."""
        if len(self.scratch.buffer) > LARGE:
            sizes = (value.size * value.dtype.itemsize for op in program.ops for value in op.outputs)
            if 4 * sum(sizes) > len(self.scratch.buffer):
                self.scratch.give_up()

    def compile(
        self, program: Program, copied: Sequence[Value], pinned: Sequence[Value], steady: Collection[Value]
    ) -> Executable:
        weights = [op.args[1] for op in program.ops if op.kind in PRODUCTS and type(op.args[1]) is Value]
        caches = {value: self._caches.setdefault(value, {}) for value in weights if value in steady}
        return CpuExecutable(self, program, copied, pinned, caches)

    def transaction(self, program: Program) -> Transaction:
        return CpuTransaction(self.ops, program)

    def prepare(self, program: Program, params: Mapping[Address, Array]) -> Arrays:
        arrays = {value: params[value.address] for value in program.outputs if value.address}
        arrays.update((value, self._prepared[value]) for value in program.outputs if value in self._prepared)
        if missing := [value for value in program.outputs if value not in arrays]:
            rest = self.optimize(passes.eliminate_dead_code(program.ops, missing, arrays))
            inputs = {value: params[value.address] for value in rest.inputs if value.address}
            arrays = using(memory.lasting, None, CpuInterpreter(self.ops).run, rest, arrays | inputs)
            self._prepared.update((value, arrays[value]) for value in missing)
        return arrays

    def note_versions(self, versions: Mapping[Address, int]) -> None:
        changed = {address for address, version in versions.items() if self._versions.get(address) != version}
        self._versions.update(versions)
        for store in (self._prepared, self._caches) if changed else ():
            for value in [value for value in store if not changed.isdisjoint(value.params or ())]:
                del store[value]


class CpuExecutable(Executable):
    def __init__(
        self,
        executor: CpuExecutor,
        program: Program,
        copied: Sequence[Value],
        pinned: Sequence[Value],
        caches: Mapping[Value, Cache],
    ) -> None:
        super().__init__(program, copied, pinned)
        self._executor, self._interpreter = executor, CpuInterpreter(executor.ops, caches)
        self._lifetimes: arena.Lifetimes | None = None
        self._placement: arena.Placement | None = None
        self.tape: Tape | None = None
        self._arrays: Arrays = {}  # the tape's own: copied inputs, and outputs
        self._pinned: Sequence[Array] = ()
        self._strides: list[Any] = []  # of the copied inputs, which decide the order of some sums
        self._stamps: list[int] = []
        self._pinned_ids: list[int] = []
        self._repeats = False  # whether a tape of the last run would have served for this one

    def release(self) -> None:
        self.tape, self._arrays, self._pinned, self.held_bytes = None, {}, (), 0

    def stage(self, copied: Sequence[Array], stamps: Sequence[int], pinned: Sequence[Array]) -> Arrays:
        strides = list(map(_strides, copied))
        is_alike = strides == self._strides
        if (
            self.tape
            and is_alike
            and (pinned is self._pinned or all(map(operator.is_, pinned, self._pinned)))
        ):
            for index, stamp in enumerate(stamps):
                if stamp != self._stamps[index] or stamp == UNSTABLE:
                    self.restage(index, copied[index], stamp)
            return self._arrays
        self.release()
        ids = list(map(id, pinned))
        self._repeats = is_alike and (ids == self._pinned_ids or self.pinned_will_stay)
        self._pinned, self._pinned_ids, self._strides, self._stamps = pinned, ids, strides, list(stamps)
        if not is_alike:
            self._lifetimes = self._placement = None
        copies = map(self._executor.ops.copy, copied)
        return using(memory.lasting if self._repeats else memory.pool, None, dict, zip(self.copied, copies))

    def can_replay(self, arrays: Arrays) -> bool:
        return arrays is self._arrays

    def restage(self, index: int, array: Array, stamp: int) -> bool:
        if array.strides != self._strides[index]:
            return False
        own, self._stamps[index] = self._arrays[self.copied[index]], UNSTABLE
        if own.size < SMALL:
            own[...] = array
        else:
            copy(own, array)
        self._stamps[index] = stamp
        return True

    def run(self, arrays: Arrays) -> None:
        if (tape := self.tape) is None:
            self._run_anew(arrays)
        elif tape.may_warn:
            _play_quietly(tape)
        else:
            threads.play(tape)

    def _run_anew(self, arrays: Arrays) -> None:
        pinned, self._pinned = self._pinned, ()
        inputs, scratch = arrays | dict(zip(self.pinned, pinned)), self._executor.scratch
        if (planned := self._planned_arena()) is None:
            results = self._measure(inputs)
        else:
            tape = Tape() if self._repeats else None
            results = self._interpret(self.program, inputs, planned, tape)
            if not planned.is_on_plan:  # some of the results may lie in the scratch buffer
                self._lifetimes = self._placement = None
                scratch.give_up()
            elif tape:
                tape.finish()
                self.tape, self._arrays, self._pinned = tape, arrays, pinned
                self.held_bytes = sum(
                    v.size * v.dtype.itemsize for v in (*self.copied, *self.program.outputs)
                )
                scratch.users.add(self)
        arrays.update((value, results[value]) for value in self.program.outputs)

    def _planned_arena(self) -> arena.Arena | None:
        if self._lifetimes is not None and not self._executor.is_plain:
            self._placement = self._placement or arena.place(self._lifetimes)
            with contextlib.suppress(MemoryError):  # the pool may still find it in pieces
                return arena.Arena(self._placement, self._executor.scratch.reserve(self._placement.size))
        return None

    def _measure(self, inputs: Arrays) -> Arrays:
        self._executor.make_room(self.program)
        try:
            return self._interpret(self.program, dict(inputs), arena.Meter())
        except MemoryError:
            if any(op.kind in WRITES for op in self.program.ops):  # some may have been done
                raise
        self._executor.scratch.give_up()
        memory.pool.shed(math.inf)
        return self._interpret(self.program, inputs, arena.Meter())

    def _interpret(
        self, program: Program, inputs: Arrays, meter: arena.Meter, tape: Tape | None = None
    ) -> Arrays:
        try:
            results = using(meter, tape, self._interpreter.run, program, inputs)
        finally:
            lifetimes = meter.finish()
        if not isinstance(meter, arena.Arena):
            self._lifetimes, self._placement = lifetimes, None
        return results


class CpuTransaction(Transaction):
    """It is recorded without running. Its writes are then one machine-code call, which no signal stops."""

    def __init__(self, ops: Ops, program: Program) -> None:
        super().__init__(program)
        self._interpreter = CpuInterpreter(ops)
        self._tape: Tape | None = None
        self._pending = np.ones(1, ops.dtype).data  # the tape's last kernel clears it
        self._arrays: Arrays = {}
        self._ids: list[int] = []
        self._repeats = False

    def prepare(self, inputs: Sequence[Array]) -> None:
        self._pending[0] = 1
        ids = list(map(id, inputs))
        self._repeats = ids == self._ids
        if self._tape is None or not self._repeats:
            self._tape, self._ids, tape = None, ids, Tape(dry=True)
            using(memory.lasting, tape, self._note_calls, dict(zip(self.inputs, inputs)))
            tape.finish()
            self._tape = tape

    @property
    def can_repeat(self) -> bool:
        return self._tape is not None

    def prepare_again(self) -> None:
        self._pending[0] = 1

    def _note_calls(self, inputs: Arrays) -> None:
        self._arrays = self._interpreter.run(self.program, inputs)
        clear(np.asarray(self._pending))

    def commit(self) -> None:
        assert self._tape is not None
        (_play_quietly if self._tape.may_warn else threads.play)(self._tape)
        if not self._repeats:  # it would only keep the gradients alive through the next pass
            self._tape, self._arrays = None, {value: self._arrays[value] for value in self.program.outputs}

    @property
    def outputs(self) -> Arrays | None:
        return None if self._pending[0] else self._arrays
