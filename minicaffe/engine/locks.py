"""One thread at a time in a net; and while weights are written, in every net that shares them."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
GIVE_WAY = 1e-4  # seconds. A thread that calls in a loop would otherwise starve those that wait

_all: weakref.WeakSet[NetLock] = weakref.WeakSet()


class NetLock:
    """It is held by calling through it, since only a `with` on the lock itself is safe from Ctrl-C."""

    def __init__(self) -> None:
        self._sharers = [weakref.ref(self)]  # one list for them all, in the order in which they are taken
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self._lock, self._waiting = threading.RLock(), set[int]()
        self._owner = 0

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._owner == (me := threading.get_ident()):
            return function(*args)
        if self._waiting:
            time.sleep(GIVE_WAY)
        try:
            self._waiting.add(me)
            with self._lock:
                try:
                    self._waiting.discard(me)
                    self._owner = me
                    return function(*args)
                finally:
                    self._owner = 0
        finally:
            self._waiting.discard(me)

    def run_with_sharers(self, function: Callable[..., T], *args: Any) -> T:
        for sharer in self._sharers:
            if lock := sharer():
                function = functools.partial(lock.run, function)
        return function(*args)

    def share_with(self, other: NetLock) -> None:
        if other._sharers is not self._sharers:
            locks = [lock for sharer in self._sharers + other._sharers if (lock := sharer())]
            sharers = [weakref.ref(lock) for lock in sorted(locks, key=id)]
            for lock in locks:
                lock._sharers = sharers


def _reset_all() -> None:
    """The threads that held them do not exist in a forked child."""
    for lock in _all:
        if lock._owner != threading.get_ident():
            lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
