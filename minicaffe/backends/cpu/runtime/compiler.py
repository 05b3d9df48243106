"""Turning Python functions into kernels, compiled once and kept on disk."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numba
from numba.extending import register_jitable

from minicaffe.backends.cpu.runtime.kernel_cache import KernelCache

# Kernels allocate nothing, so they need no reference counting, and they never divide by zero.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, to run without the GIL."""
    compiled: Any = numba.njit(nogil=True, **_OPTIONS)(function)
    compiled._cache = KernelCache(function)
    compiled.compile = _interrupt_deferred()(compiled.compile)
    return compiled


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Act on Ctrl-C afterwards: inside, LLVM's callbacks would swallow it, or Numba be left half set up."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *event: received.append(event))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for event in received[:1]:
            handler(*event)


def subroutine(function: Callable[..., Any], **options: Any) -> Any:
    """Let kernels call `function`."""
    return register_jitable(**_OPTIONS, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine that is written into each caller, as one that takes or gives vectors had better be."""
    return subroutine(function, forceinline=True)
