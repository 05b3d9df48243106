"""Slow data work, on other threads. Quick work stays on the caller's, since handing it over costs more."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from minicaffe.backends import thread_count

T = TypeVar("T")
U = TypeVar("U")

SLOW = 1e-3  # seconds
DEPTH = 2  # batches made ahead
PATIENCE = 200  # batches for which prefetching goes on after they were last found slow

# A thread's wall time counts its waits for the GIL. But Windows adds up its CPU time in ticks of 15.6 ms.
work_time = time.perf_counter if sys.platform == "win32" else time.thread_time


class Prefetcher(Generic[T]):
    """Makes numbered batches before they are asked for. Its thread ends when it is collected."""

    def __init__(self) -> None:
        self._ahead_until = 0
        self._excess = 0.0  # how far recent batches have run over SLOW, in units of it
        self._reset()
        _prefetchers.add(self)

    def _reset(self) -> None:
        self._busy = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "minicaffe-prefetch")  # it starts with its first job
        self._pending: dict[int, Future[T]] = {}

    def get(self, number: int, make: Callable[[int], T]) -> T:
        """`make(number)`. It is passed each time so that this object keeps no hold on its owner."""
        made = self._pending.pop(number, None)
        if made is None:
            for unwanted in self._pending.values():
                unwanted.cancel()
            self._pending.clear()
            batch = self._timed(make, number, time.perf_counter)
        else:
            batch = made.result()
        for coming in range(number + 1, min(number + 1 + DEPTH, self._ahead_until)):
            if coming not in self._pending:
                self._pending[coming] = self._worker.submit(self._timed, make, coming, work_time)
        return batch

    def _timed(self, make: Callable[[int], T], number: int, clock: Callable[[], float]) -> T:
        with self._busy:
            start = clock()
            batch = make(number)
            # One stall may be chance, or a buffer being refilled, so each counts only for so much.
            self._excess = max(0, self._excess + min((clock() - start) / SLOW, 10) - 1)
            if self._excess > 50:
                self._ahead_until, self._excess = number + PATIENCE, 0
            return batch


_prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()
_held: list[Prefetcher] = []


def _before_fork() -> None:
    """Wait for the batches in hand, or the child would inherit half-moved cursors and taken locks."""
    for prefetcher in list(_prefetchers):
        prefetcher._busy.acquire()
        _held.append(prefetcher)


def _in_parent() -> None:
    while _held:
        _held.pop()._busy.release()


def _in_child() -> None:
    while _held:
        _held.pop()._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def parallel_map(work: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """`work` of each item, on several threads if the first proves slow, as decoding a photograph is."""
    start = work_time()
    results = [work(item) for item in items[:1]]
    if work_time() - start < SLOW / 4:
        return results + [work(item) for item in items[1:]]
    with ThreadPoolExecutor(min(thread_count(), 8), "minicaffe-decode") as pool:
        return results + list(pool.map(work, items[1:]))
