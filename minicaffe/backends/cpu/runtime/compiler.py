"""Turning Python functions into kernels, compiled once and kept on disk.

Numba is imported only when there is something to compile. So modules with kernels take `intrinsic`, `types`
and `cgutils` from here, and use the last two only inside functions.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from minicaffe.backends.cpu.runtime import kernel_cache, machine_code, signatures, sources
from minicaffe.backends.cpu.runtime.deferred import cgutils, types, with_numba
from minicaffe.backends.cpu.runtime.machine_code import ObjectCode
from minicaffe.log import HEADLINE, logger

__all__ = ["cgutils", "inlined", "intrinsic", "kernel", "subroutine", "types", "with_numba"]


class Kernel:
    """A function that is compiled for each kind of arguments on first use, and runs without the GIL."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._sources = sources.digest(function.__module__)  # now, as files may change while the process runs
        self._addresses: dict[signatures.Kind, int] = {}
        self._entries: list[Callable[[tuple[Any, ...]], Any]] = []

    def __call__(self, *arguments: Any) -> Any:
        for entry in self._entries:
            if (result := entry(arguments)) is not NotImplemented:
                return result
        return self.load(*arguments)(arguments)

    def load(self, *arguments: Any) -> Callable[[tuple[Any, ...]], Any]:
        """Be ready for such arguments."""
        signature = signatures.kind_of(arguments)
        with _interrupt_deferred(), _lock:
            if signature not in self._addresses:
                self._addresses[signature] = machine_code.link(self._object_code(signature))
            classes = tuple(signatures.classes(arguments))
            entry = machine_code.builtin(self.function.__name__, self._addresses[signature], classes)
            self._entries.append(entry)
        return entry

    def _object_code(self, signature: Any) -> ObjectCode:
        function = self.function
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        constants = [value for value in cells if isinstance(value, int | float | str | tuple | None)]
        key = function.__module__, function.__qualname__, constants, self._sources, signature
        symbol = kernel_cache.symbol_for(function.__qualname__.rpartition(".")[2], key)
        code = kernel_cache.read(symbol)
        if code is None or machine_code.unresolved(code):  # Numba has some functions of its own
            _announce()
            with _collector_paused():
                code = _codegen().compile_kernel(function, signature, symbol)
            kernel_cache.write(code)
        return code


def kernel(function: Callable[..., Any]) -> Any:
    return Kernel(function)


def subroutine(function: Callable[..., Any], is_inlined: bool = False) -> Any:
    """Let kernels call `function`."""
    with_numba(lambda: _codegen().declare_subroutine(function, is_inlined))
    return function


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine that is written into each caller, as one that takes or gives vectors had better be."""
    return subroutine(function, is_inlined=True)


def intrinsic(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Numba's decorator of that name, for a function that emits LLVM's instructions."""
    if function is None:
        return functools.partial(intrinsic, **options)
    with_numba(lambda: _codegen().declare_intrinsic(function, options))
    return function


def _codegen() -> Any:
    from minicaffe.backends.cpu.runtime import codegen

    return codegen


@functools.cache
def _announce() -> None:
    text = "Compiling kernels for this processor. Later runs will find them in %s"
    logger.info(text, kernel_cache.folders()[0], extra=HEADLINE)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba makes millions of objects, and looking through them again and again takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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


def _restart() -> None:
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
