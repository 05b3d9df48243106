"""Programs under `jax.jit`, where XLA fuses them and plans their memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from minicaffe.backends.jax.ops import to_float32
from minicaffe.backends.jax.runtime import explained
from minicaffe.backends.ops import Array, Ops
from minicaffe.executors.base import Executable, Executor, Transaction
from minicaffe.program.interpreter import Arrays, Interpreter
from minicaffe.program.ir import Op, Program, Value
from minicaffe.trees import mapped


class JaxInterpreter(Interpreter):
    """Checks cannot raise while values are unknown, so each leaves a row: whether it failed, and on what."""

    def __init__(self, ops: Any) -> None:
        super().__init__(ops)
        self._by_precision = ops, ops.allowing_bfloat16()
        self._rows: list[Array] = []

    def call(self, op: Op, args: list[Any], options: dict[str, Any]) -> Any:
        self.ops = self._by_precision[op.origin.allows_bfloat16]
        if self._by_precision[1] is not self.ops:
            args = mapped(_widened, jax.Array, args)
        if op.kind != "check":
            return super().call(op, args, options)
        bad, values = map(jnp.ravel, args[:2])
        self._rows.append(
            jnp.stack([bad.any(), to_float32(values)[bad.argmax()]]) if bad.size else jnp.zeros(2)
        )
        return None

    def outputs(self, program: Program, arrays: Arrays) -> tuple[list[Array], Array]:
        """And the checks' results."""
        self._rows = []
        with jax.default_matmul_precision("highest"):  # for layers that multiply through `xp`
            self.run(program, arrays)
        return [arrays[value] for value in program.outputs], jnp.stack(self._rows) if self._rows else _NO_ROWS


_NO_ROWS = np.zeros((0, 2), np.float32)


def _widened(x: Array) -> Array:
    return to_float32(x) if x.dtype == jnp.bfloat16 else x


def first_failed_check(program: Program, check_results: np.ndarray) -> Exception | None:
    checks = (op for op in program.ops if op.kind == "check")
    failures = (op.args[2](value) for op, (failed, value) in zip(checks, check_results.tolist()) if failed)
    return next(failures, None)


class JaxExecutor(Executor):
    def __init__(self, ops: Ops, is_plain: bool) -> None:
        super().__init__(ops, is_plain)
        self._rebuilds = functools.lru_cache(maxsize=16)(functools.partial(_jitted, ops, is_plain))

    def evaluate(self, program: Program, arrays: Arrays) -> Arrays:
        inputs = tuple(program.inputs)
        function = self._rebuilds(tuple(program.ops), tuple(program.outputs), inputs)
        with explained():
            outputs, _ = function([self.ops.materialize(arrays[value]) for value in inputs])
        return arrays | dict(zip(program.outputs, outputs))

    def compile(
        self, program: Program, copied: Sequence[Value], pinned: Sequence[Value], steady: Collection[Value]
    ) -> Executable:
        return JaxExecutable(self, program, copied, pinned)

    def transaction(self, program: Program) -> Transaction:
        return JaxTransaction(self, program)


def _jitted(
    ops: Any, is_plain: bool, steps: Sequence[Op], outputs: Sequence[Value], inputs: Sequence[Value]
) -> Callable[[list[Array]], tuple[list[Array], Array]]:
    def run(arrays: list[Array]) -> tuple[list[Array], Array]:
        return JaxInterpreter(ops).outputs(Program(steps, outputs), dict(zip(inputs, arrays)))

    return run if is_plain else jax.jit(run, in_shardings=ops.sharding, out_shardings=ops.sharding)


class JaxExecutable(Executable):
    def __init__(
        self, executor: JaxExecutor, program: Program, copied: Sequence[Value], pinned: Sequence[Value]
    ) -> None:
        super().__init__(program, copied, pinned)
        self._ops, self._inputs = executor.ops, list[Array]()
        self.function = _jitted(executor.ops, executor.is_plain, *program, [*copied, *pinned])

    def stage(self, copied: Sequence[Array], stamps: Sequence[int], pinned: Sequence[Array]) -> Arrays:
        self._inputs = list(map(self._ops.materialize, [*copied, *pinned]))  # they never change
        return dict(zip(self.copied, self._inputs))

    def run(self, arrays: Arrays) -> None:
        inputs, self._inputs = self._inputs, []
        with explained():
            outputs, check_results = self.function(inputs)
            if len(check_results) and (error := first_failed_check(self.program, np.asarray(check_results))):
                raise error
        arrays.update(zip(self.program.outputs, outputs))


class JaxTransaction(Transaction):
    """Nothing is donated, since a diff may be the history."""

    def __init__(self, executor: JaxExecutor, program: Program) -> None:
        super().__init__(program)
        self._executable = JaxExecutable(executor, program, (), self.inputs)
        self._results: Arrays = {}
        self._is_committed = False

    def prepare(self, inputs: Sequence[Array]) -> None:
        self._is_committed = False
        self._results = self._executable.stage((), (), inputs)
        self._executable.run(self._results)

    def commit(self) -> None:
        self._is_committed = True

    @property
    def outputs(self) -> Arrays | None:
        return self._results if self._is_committed else None
