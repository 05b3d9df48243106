"""The one thread pool."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.runtime import compiler, recording
from minicaffe.backends.cpu.runtime.memory import aligned
from minicaffe.backends.cpu.runtime.tasks import AWAKE, LINE, NOTE, RANK, SCRATCH, SIZE, TASKS, repeat, serve

WORKSPACE = 1 << 19  # floats that a kernel may use without asking
GRAIN = 1 << 14  # elements of light work that are worth a task


class ThreadPool:
    """A caller and `size - 1` workers."""

    def __init__(self, size: int) -> None:
        self.size, self.room, self.retired = size, 0, False
        self.table = aligned((size + 1) * LINE * 8).view(np.int64).reshape(-1, LINE)
        self.table[...] = 0
        self.table[0, SIZE], self.table[1:, RANK] = size, range(size)
        self.job = self.table[0].data
        self.queue: int = self.table[1].ctypes.data
        self.asleep: list[threading.Lock] = []
        for row in self.table[2:]:
            serve.load(self.queue)  # here, since a fork while a worker compiled would leave Numba locked
            threading.Thread(
                target=self._work, args=(row.ctypes.data,), daemon=True, name="minicaffe"
            ).start()

    def _work(self, queue: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while not self.retired:
            serve(queue)
            self.asleep.append(alarm)
            if self.job[AWAKE]:  # set just too late for `serve` to see
                self.wake()
            alarm.acquire()

    def prepare(self, room: int, page: int = 0, awake: bool = False) -> int:
        """Give each thread `room` floats and wake it. Gives the caller's queue."""
        self.job[NOTE], self.job[AWAKE] = page, awake
        if room > self.room:
            self.workspaces = [aligned(8 * max(room, WORKSPACE)) for _ in range(self.size)]
            self.table[1:, SCRATCH] = [memory.ctypes.data for memory in self.workspaces]
            self.room = max(room, WORKSPACE)
        if self.asleep:
            self.wake()
        return self.queue

    def wake(self) -> None:
        with contextlib.suppress(IndexError):  # a worker may be doing the same
            while self.asleep:
                self.asleep.pop().release()


class _Alone(threading.local):
    def __init__(self) -> None:
        self.pool = ThreadPool(1)


def _borrow_pool() -> ThreadPool | None:
    """The pool, for one who must then release `_owner`. A second caller does not wait, but works alone."""
    global _pool
    size = thread_count()
    if size == 1 or not _owner.acquire(False):
        return None
    if _pool.size != size or _pool.retired:
        _pool.retired = True
        _pool.wake()
        _pool = ThreadPool(size)
    return _pool


def run(function: Any, tasks: int, *arguments: Any, room: int = WORKSPACE) -> None:
    """Call the kernel `function(queue, *arguments)` on as many threads as help, each with `room` floats."""
    if not tasks:
        return
    if compiler.current.noted is not None:  # a rehearsal, maybe in the midst of a call that has the pool
        function(0, *arguments)
        return
    tape = recording.current.tape
    due = 0 if tape and tape.dry else tasks
    pool = _borrow_pool() if due > 1 else None
    threads = pool or _alone.pool
    try:
        threads.job[TASKS] = due
        function(threads.prepare(room, tape.page_address if tape else 0), *arguments)
    finally:
        if pool:
            _owner.release()
    if tape:
        tape.note_kernel(arguments, tasks, room)


def play(tape: recording.Tape) -> None:
    """Make the calls on `tape` again. Between two kernels there is no Python."""
    own, room = _alone.pool, tape.room
    alone = own.prepare(room) if room > own.room or own.job[NOTE] else own.queue
    pool = _borrow_pool() if tape.is_shared else None
    try:
        shared = pool.prepare(room, 0, True) if pool else alone
        for function, arguments in tape.calls:
            if function is None:
                _repeat()((arguments[0], arguments[1], shared, alone))
            else:
                function(*arguments)
    finally:
        if pool:
            pool.job[AWAKE] = 0
            _owner.release()


@functools.cache
def _repeat() -> Callable[[tuple[int, int, int, int]], None]:
    """Its machine code, which saves a small pass the search for that."""
    entry: Callable[[tuple[int, int, int, int]], None] = repeat.load(0, 0, 0, 0)
    return entry


def rows_per_task(rows: int, row_size: int) -> int:
    """How to cut up light work. It ignores the thread count, so that sums always come out the same."""
    return max(1, GRAIN // max(row_size, 1), -(-rows // 64))


def rows_to_share(rows: int, row_size: int) -> int:
    """The same for work whose result no cut can change. Many threads get smaller tasks, as many for each."""
    each, count = rows_per_task(rows, row_size), thread_count()
    if count <= 2 or not rows:
        return each
    most = max(1, rows * row_size * min(count, 16) // (2 * GRAIN))
    return -(-rows // min(-(-rows // (each * count)) * count, most))


def load_kernels() -> None:
    """Those of the pool itself, which one thread alone would not need."""
    serve.load(0)
    repeat.load(0, 0, 0, 0)


def _restart() -> None:
    global _pool, _owner
    _pool, _owner = ThreadPool(1), threading.RLock()


_alone = _Alone()
_pool, _owner = ThreadPool(1), threading.RLock()  # which a thread gets again if Ctrl-C made it miss a release
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
