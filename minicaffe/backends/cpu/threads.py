"""The one thread pool.

A job is a kernel and a number of tasks. The caller and the workers all run the kernel. Each has its own run
of task numbers, so that it meets the same images in layer after layer, and then helps with the others' runs.
Between jobs the workers spin briefly, since waking a thread costs as much as a small layer.
"""

from __future__ import annotations

import contextlib
import functools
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

NEXT, END, LINK, RUNS = range(4)  # the fields of a run of tasks; the links form a ring
JOB, BUSY = 0, 8  # the open job's number or 0, and how many workers are in it
LINE = 16  # integers that keep two runs out of each other's cache lines
SPINS = 30_000  # about a millisecond
SCRATCH = 1 << 19  # floats that a kernel may use without asking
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
    own = builder.bitcast(values[0], INT64.as_pointer())
    current, task = cgutils.alloca_once_value(builder, own), cgutils.alloca_once_value(builder, INT64(-1))

    def field(run: Any, index: int) -> Any:
        return builder.load(builder.gep(run, [INT64(index)]))

    with cgutils.for_range(builder, field(own, RUNS)) as loop:
        run = builder.load(current)
        claimed = builder.atomic_rmw("add", run, INT64(1), "monotonic")
        with builder.if_then(builder.icmp_signed("<", claimed, field(run, END))):
            builder.store(claimed, task)
            loop.do_break()
        builder.store(builder.gep(run, [field(run, LINK)]), current)
    result.set_valid(builder.icmp_signed(">=", builder.load(task), INT64(0)))
    result.yield_(builder.load(task))


@functools.lru_cache(maxsize=4096)
def _runs(tasks: int, count: int) -> np.ndarray:
    runs = np.zeros((count, LINE), np.int64)
    bounds = -(-tasks * np.arange(count + 1) // count)
    runs[:, NEXT], runs[:, END], runs[:, LINK], runs[:, RUNS] = bounds[:-1], bounds[1:], LINE, count
    runs[-1, LINK] = LINE * (1 - count)
    return runs


@kernel
def _await_job(control: Any, callers_run: Any, finished: int, busy: bool) -> int:
    """Leave the job in hand, and join the next. Gives its number, or 0 if none came."""
    if busy:
        _add(control, BUSY, -1)
    for _ in range(SPINS):
        job = _poll(control, JOB)
        # Once the caller has claimed a task it is inside the kernel, and the GIL is free.
        if job and job != finished and _poll(callers_run, NEXT):
            _add(control, BUSY, 1)
            if _add(control, JOB, 0) == job:
                return int(job)
            _add(control, BUSY, -1)
    return 0


@kernel
def _close(control: Any) -> bool:
    """Let nobody else join the job, and tell whether those in it have left."""
    _add(control, JOB, -control[JOB])
    spins = 0
    while spins < SPINS and _poll(control, BUSY) > 0:
        spins += 1
    return spins < SPINS


class _Workspace(threading.local):
    def __init__(self) -> None:
        self.run = _runs(0, 1)[0].copy()
        self.scratches: dict[Any, np.ndarray] = {}


class _Pool:
    def __init__(self, size: int) -> None:
        self.size, self.jobs, self.retired = size, 0, False
        self.control = np.zeros(2 * BUSY, np.int64)
        self.runs = aligned(size * LINE * 8).view(np.int64).reshape(size, LINE)
        self.callers_run = self.runs[0]
        self.job: Any = None
        self.asleep: list[threading.Lock] = []
        for number in range(1, size):
            threading.Thread(
                target=self._serve, args=(self.runs[number],), daemon=True, name="minicaffe"
            ).start()

    def share(self, job: Any, tasks: int) -> None:
        self.job, self.jobs = job, self.jobs + 1
        self.runs[...] = _runs(tasks, self.size)
        try:
            self.control[JOB] = self.jobs
            self.wake()
            _execute(self.callers_run, *job)
        finally:
            while not _close(self.control):
                time.sleep(1e-5)
            self.job = None

    def wake(self) -> None:
        while self.asleep:
            self.asleep.pop().release()

    def _serve(self, run: np.ndarray) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        job = latest = 0
        while job or not self.retired:
            if job := _await_job(self.control, self.callers_run, latest, job > 0):
                latest = job
                # Without memory for its scratch, a worker leaves its tasks to the others.
                with contextlib.suppress(MemoryError):
                    _execute(run, *self.job)
            elif not self.retired:
                self.asleep.append(alarm)
                alarm.acquire()


def _execute(run: np.ndarray, function: Any, length: int, arguments: tuple[Any, ...]) -> None:
    scratches, dtype = _workspace.scratches, arguments[0].dtype
    scratch = scratches.get(dtype)
    if scratch is None or len(scratch) < length:
        scratch = scratches[dtype] = aligned(max(length, SCRATCH) * dtype.itemsize).view(dtype)
    function(run, scratch, *arguments)


def run(function: Any, tasks: int, *arguments: Any, scratch: int = SCRATCH) -> None:
    """Call `function(queue, scratch, *arguments)` on as many threads as help.

    `scratch` is each thread's own, with the type of the first argument.
    """
    global _pool
    # A second caller does not wait for the pool: it works alone.
    if tasks > 1 and (size := thread_count()) > 1 and _owner.acquire(blocking=False):
        try:
            if _pool.size != size:
                _pool.retired = True
                _pool.wake()
                _pool = _Pool(size)
            _pool.share((function, scratch, arguments), tasks)
        finally:
            _owner.release()
    elif tasks:
        own = _workspace.run
        own[NEXT], own[END] = 0, tasks
        _execute(own, function, scratch, arguments)


def rows_per_task(rows: int, row_size: int) -> int:
    """How to cut up light work. It ignores the thread count, so that sums always come out the same."""
    return max(1, GRAIN // max(row_size, 1), -(-rows // 64))


def _restart() -> None:
    global _pool, _owner
    _pool, _owner = _Pool(1), threading.Lock()


_workspace = _Workspace()
_pool, _owner = _Pool(1), threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
