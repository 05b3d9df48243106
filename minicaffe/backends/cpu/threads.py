"""The one thread pool.

A job is a kernel and a number of tasks. The caller and the workers all run the kernel, which takes task
numbers from a shared counter until none is left, so a slow core simply takes fewer. Between jobs the workers
spin briefly, since waking a thread costs as much as a small layer.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.compiler import kernel
from minicaffe.backends.cpu.memory import aligned
from minicaffe.backends.cpu.simd import INT64, ON_X86, Emitter, emitted

LEFT, TASKS, BUSY = range(3)  # the fields of a queue
SPINS = 30_000  # about a millisecond
SCRATCH = 1 << 18  # floats that a kernel may use without asking
GRAIN = 1 << 14  # elements of light work that are worth a task


@intrinsic
def _add(_: Any, queue: Any, field: Any, amount: Any) -> Any:
    """Add atomically, giving the old value."""
    return emitted(
        types.int64,
        (queue, field, amount),
        lambda e: e.builder.atomic_rmw("add", e.pointer(0, e.integer(1)), e.integer(2), "seq_cst"),
    )


@intrinsic
def _poll(_: Any, queue: Any, field: Any) -> Any:
    def emit(e: Emitter) -> Any:
        if ON_X86:
            e.call("llvm.x86.sse2.pause", ir.VoidType())
        return e.builder.load_atomic(e.pointer(0, e.integer(1)), "seq_cst", 8)

    return emitted(types.int64, (queue, field), emit)


class _Claims(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("Claims", types.int64)


register_model(_Claims)(models.OpaqueModel)


@intrinsic
def claim(_: Any, queue: Any) -> Any:
    """Iterate over the numbers of the tasks that this thread gets."""
    return emitted(_Claims(), (queue,), lambda e: e.builder.bitcast(e.pointer(0), cgutils.voidptr_t))


@lower_builtin("iternext", _Claims)
@iternext_impl(RefType.UNTRACKED)
def _next_claim(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    queue = builder.bitcast(values[0], INT64.as_pointer())
    left = builder.atomic_rmw("sub", builder.gep(queue, [INT64(LEFT)]), INT64(1), "seq_cst")
    result.set_valid(builder.icmp_signed(">", left, INT64(0)))
    result.yield_(builder.sub(builder.load(builder.gep(queue, [INT64(TASKS)])), left))


@kernel
def _await_job(queue: Any, was_busy: bool) -> bool:
    if was_busy:
        _add(queue, BUSY, -1)
    for _ in range(SPINS):
        # Once the caller has claimed a task it is inside the kernel, and the GIL is free.
        if 0 < _poll(queue, LEFT) < queue[TASKS]:
            _add(queue, BUSY, 1)
            if _add(queue, LEFT, 0) > 0:
                return True
            _add(queue, BUSY, -1)
    return False


@kernel
def _await_workers(queue: Any) -> bool:
    spins = 0
    while spins < SPINS and _poll(queue, BUSY) > 0:
        spins += 1
    return spins < SPINS


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.queue = np.zeros(3, np.int64)
        self.scratches: dict[Any, np.ndarray] = {}

    def scratch(self, dtype: Any, length: int) -> np.ndarray:
        found = self.scratches.get(dtype)
        if found is None or len(found) < length:
            found = self.scratches[dtype] = aligned(length * dtype.itemsize).view(dtype)
        return found


class _Pool:
    def __init__(self) -> None:
        self.queue = aligned(64).view(np.int64)
        self.queue[:] = 0
        self.job: Any = None
        self.owner = threading.Lock()
        self.workers = 0
        self.asleep: list[threading.Lock] = []

    def share(self, job: Any, tasks: int) -> None:
        queue = self.queue
        while self.workers < thread_count() - 1:
            self.workers += 1
            threading.Thread(target=self._serve, args=(self.workers,), daemon=True, name="minicaffe").start()
        self.job = job
        queue[TASKS] = tasks
        queue[LEFT] = tasks
        while self.asleep:
            self.asleep.pop().release()
        try:
            _execute(queue, *job)
        finally:
            queue[LEFT] = 0
            while queue[BUSY] and not _await_workers(queue):
                time.sleep(1e-5)
            self.job = None

    def _serve(self, number: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        busy = False
        while True:
            if busy := _await_job(self.queue, busy):
                if number < thread_count():
                    _execute(self.queue, *self.job)
                    continue
                busy = _leave(self.queue)
            self.asleep.append(alarm)
            alarm.acquire()


@kernel
def _leave(queue: Any) -> bool:
    _add(queue, BUSY, -1)
    return False


def _execute(queue: np.ndarray, function: Any, length: int, arguments: tuple[Any, ...]) -> None:
    function(queue, _workspace.scratch(arguments[0].dtype, length), *arguments)


def run(function: Any, tasks: int, *arguments: Any, scratch: int = SCRATCH) -> None:
    """Call `function(queue, scratch, *arguments)` on as many threads as help.

    `scratch` is each thread's own, with the type of the first argument.
    """
    pool = _pool
    # A second caller does not wait for the pool: it works alone.
    if tasks > 1 and thread_count() > 1 and pool.owner.acquire(blocking=False):
        try:
            pool.share((function, scratch, arguments), tasks)
        finally:
            pool.owner.release()
    elif tasks:
        queue = _workspace.queue
        queue[LEFT] = queue[TASKS] = tasks
        _execute(queue, function, scratch, arguments)


def rows_per_task(rows: int, row_size: int) -> int:
    """How to cut up light work. It ignores the thread count, so that sums always come out the same."""
    return max(1, GRAIN // max(row_size, 1), -(-rows // 64))


def _restart() -> None:
    global _pool
    _pool = _Pool()


_workspace = _Workspace()
_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
