"""The one thread pool."""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np

from minicaffe.backends import thread_count
from minicaffe.backends.cpu.memory import aligned
from minicaffe.backends.cpu.recording import perform
from minicaffe.backends.cpu.tasks import LINE, RANK, SCRATCH, SIZE, TASKS, serve

WORKSPACE = 1 << 19  # floats that a kernel may use without asking
GRAIN = 1 << 14  # elements of light work that are worth a task


class _Team:
    """A caller and `size - 1` workers."""

    def __init__(self, size: int) -> None:
        self.size, self.room, self.retired = size, 0, False
        self.table = aligned((size + 1) * LINE * 8).view(np.int64).reshape(-1, LINE)
        self.table[...] = 0
        self.table[0, SIZE], self.table[1:, RANK] = size, range(size)
        self.job, self.queue = self.table[0].data, self.table[1].ctypes.data
        self.asleep: list[threading.Lock] = []
        for row in self.table[2:]:
            serve.compile("(int64,)")  # here, since a fork while a worker compiled would leave Numba locked
            threading.Thread(
                target=self._work, args=(row.ctypes.data,), daemon=True, name="minicaffe"
            ).start()

    def _work(self, queue: int) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while not self.retired:
            serve(queue)
            self.asleep.append(alarm)
            alarm.acquire()

    def run(self, function: Any, tasks: int, arguments: tuple[Any, ...], room: int) -> None:
        if room > self.room:
            self.workspaces = [aligned(8 * max(room, WORKSPACE)) for _ in range(self.size)]
            self.table[1:, SCRATCH] = [memory.ctypes.data for memory in self.workspaces]
            self.room = max(room, WORKSPACE)
        self.job[TASKS] = tasks
        if self.asleep:
            self.wake()
        function(self.queue, *arguments)

    def wake(self) -> None:
        while self.asleep:
            self.asleep.pop().release()


class _Alone(threading.local):
    def __init__(self) -> None:
        self.team = _Team(1)


def run(function: Any, tasks: int, *arguments: Any, room: int = WORKSPACE) -> None:
    """Call the kernel `function(queue, *arguments)` on as many threads as help, each with `room` floats."""
    perform(_launch, function, tasks, room, *arguments)


def _launch(function: Any, tasks: int, room: int, *arguments: Any) -> None:
    global _pool
    # A second caller does not wait for the pool: it works alone.
    if tasks > 1 and (size := thread_count()) > 1 and _owner.acquire(False):
        try:
            if _pool.size != size:
                _pool.retired = True
                _pool.wake()
                _pool = _Team(size)
            _pool.run(function, tasks, arguments, room)
        finally:
            _owner.release()
    elif tasks:
        _alone.team.run(function, tasks, arguments, room)


def rows_per_task(rows: int, row_size: int) -> int:
    """How to cut up light work. It ignores the thread count, so that sums always come out the same."""
    return max(1, GRAIN // max(row_size, 1), -(-rows // 64))


def _restart() -> None:
    global _pool, _owner
    _pool, _owner = _Team(1), threading.Lock()


_alone = _Alone()
_pool, _owner = _Team(1), threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
