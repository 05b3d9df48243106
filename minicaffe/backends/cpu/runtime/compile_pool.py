"""Compiling on several cores. Numba and LLVM each hold a lock while they work, so this takes processes.

The helpers only save time: what one of them fails to deliver, the caller compiles.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from minicaffe.backends import limits, thread_count
from minicaffe.backends.cpu.runtime.machine_code import ObjectCode
from minicaffe.backends.cpu.runtime.variants import Variant

MOST_HELPERS = 7  # more would only wait for the longest kernel
MEMORY_FOR_A_HELPER = 1 << 30  # of the machine's. It takes a quarter of that
PATIENCE = 3  # seconds for which an idle helper is kept, since one program often follows another
LONGEST_WAIT = 60  # seconds for a helper's kernel

_MAIN = (
    "import gc, pickle, sys; gc.disable(); sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__package__}.compile_helper import serve; serve()"
)


def capacity() -> int:
    """How many helpers there may be. Where Python is embedded, `sys.executable` is some other program."""
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith("python"):
        return 0
    room = (limits.memory() or sys.maxsize) // MEMORY_FOR_A_HELPER
    return min(thread_count() - 1, limits.cores() - 1, room, MOST_HELPERS)


class CompilePool:
    """One thread at a time may use it. Each helper has a thread of its own here, which feeds it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[Variant] = deque()
        self._taken: set[Variant] = set()  # by helpers
        self._done: dict[Variant, ObjectCode] = {}
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._is_broken = False

    def start(self, count: int) -> None:
        """Have that many helpers, if there is room."""
        options: dict[str, Any] = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
            "cwd": Path(sys.executable or "").anchor or None,  # Windows cannot delete a process's folder
        }
        # Away from the terminal, whose signals are for the caller.
        options |= {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
        environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with self._changed, contextlib.suppress(OSError, RuntimeError):  # no more processes, or threads
            path = list(map(os.path.abspath, sys.path))
            while len(self._helpers) < min(count, capacity()) and not self._is_broken:
                helper = subprocess.Popen([sys.executable, "-P", "-c", _MAIN], env=environment, **options)
                self._helpers.append(helper)
                threading.Thread(
                    target=self._feed, args=(helper, path), daemon=True, name="minicaffe"
                ).start()

    def compile(self, variants: Iterable[Variant]) -> Iterable[tuple[Variant, ObjectCode]]:
        """Each variant with its code, as they are finished. Those that helpers failed in are left out."""
        by_length = sorted(variants, key=lambda variant: -len(variant.function.__code__.co_code))
        self.start(len(by_length) - 1)
        with self._changed:
            self._waiting += by_length
        try:
            while (step := self._next_step()) is not None:
                variant, code = step
                yield variant, code or variant.compile()
        finally:
            with self._changed:
                self._waiting.clear()

    def _next_step(self) -> tuple[Variant, ObjectCode | None] | None:
        """A variant that a helper has finished, or else one for the caller to compile."""
        with self._changed:
            self._changed.notify_all()
            if not self._changed.wait_for(
                lambda: self._done or self._waiting or not self._taken, LONGEST_WAIT
            ):
                self.stop()
            if self._done:
                return self._done.popitem()
            return (self._waiting.popleft(), None) if self._waiting else None

    def stop(self) -> None:
        for helper in list(self._helpers):
            helper.kill()

    def _feed(self, helper: Any, path: list[str]) -> None:
        def exchange(message: Any) -> Any:
            pickle.dump(message, helper.stdin)
            helper.stdin.flush()
            return pickle.load(helper.stdout)

        variant = None
        try:
            exchange(path)  # its answer says that it is ready
            while variant := self._take(helper):
                code = exchange(variant.pack())
                with self._changed:
                    if code.symbol == variant.symbol:  # or else the files have changed since we read them
                        self._done[variant] = code
                    self._taken.remove(variant)
                    self._changed.notify_all()
        except Exception:
            with self._changed:
                self._is_broken = True
                self._helpers.remove(helper)
                self._taken -= {variant}
                self._changed.notify_all()
        helper.kill()
        with contextlib.suppress(OSError):
            helper.communicate()

    def _take(self, helper: Any) -> Variant | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, PATIENCE):
                self._helpers.remove(helper)
                return None
            self._taken.add(variant := self._waiting.popleft())
            return variant


def _restart() -> None:
    global pool
    pool = CompilePool()


pool = CompilePool()
atexit.register(lambda: pool.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
