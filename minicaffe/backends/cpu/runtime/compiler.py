"""Turning Python functions into kernels, compiled once and kept on disk.

Numba is imported only when there is something to compile. So modules with kernels take `intrinsic`, `types`
and `cgutils` from here, and use the last two only inside functions.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from minicaffe.backends.cpu.runtime import kernel_cache, machine_code, signatures, sources
from minicaffe.backends.cpu.runtime.deferred import cgutils, types, with_numba
from minicaffe.backends.cpu.runtime.machine_code import ObjectCode
from minicaffe.backends.cpu.runtime.variants import Variant, interrupt_deferred, load_codegen
from minicaffe.log import HEADLINE, logger

__all__ = ["cgutils", "compact", "inlined", "intrinsic", "kernel", "subroutine", "types", "with_numba"]


class _Current(threading.local):
    foresee: Callable[[], list[Variant]] | None = None  # gives the kernels that this thread will soon call
    noted: list[Variant] | None = None  # in a rehearsal, those that it has called


current = _Current()


class Kernel:
    """A function that is compiled for each kind of arguments on first use, and runs without the GIL."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._entries: list[Callable[[tuple[Any, ...]], Any]] = []
        sources.digest(function.__module__)  # is kept from now, as files may change while the process runs

    def __call__(self, *arguments: Any) -> Any:
        if (noted := current.noted) is not None:
            noted.append(Variant(self.function, signatures.tuple_kind(arguments)))
            return 0
        for entry in self._entries:
            if (result := entry(arguments)) is not NotImplemented:
                return result
        return self.load(*arguments)(arguments)

    def load(self, *arguments: Any) -> Callable[[tuple[Any, ...]], Any]:
        """Be ready for such arguments."""
        address = _address(Variant(self.function, signatures.tuple_kind(arguments)))
        entry = machine_code.builtin(self.function.__name__, address, tuple(signatures.classes(arguments)))
        self._entries.append(entry)
        return entry


def _address(variant: Variant) -> int:
    with _lock:
        if not _is_loaded(variant):
            foreseen = []
            if current.foresee and _compile_pool().capacity():
                foresee, current.foresee = current.foresee, list
                foreseen = foresee()
            load_all([variant, *foreseen])
        return _addresses[variant]


def load_all(variants: list[Variant]) -> None:
    """Those that are not on disk are compiled side by side."""
    with _lock:
        if missing := [variant for variant in dict.fromkeys(variants) if not _is_loaded(variant)]:
            _begin_compiling()
        for variant, code in _compile_pool().pool.compile(missing) if len(missing) > 1 else ():
            _keep(variant, code)
        for variant in missing:
            if variant not in _addresses:
                with interrupt_deferred():
                    _keep(variant, variant.compile())


def _is_loaded(variant: Variant) -> bool:
    """Whether it is in memory, once the disk has been tried."""
    if variant not in _addresses and (code := kernel_cache.read(variant.symbol)):
        _link(variant, code)
    return variant in _addresses


def _keep(variant: Variant, code: ObjectCode) -> None:
    with interrupt_deferred():
        kernel_cache.write(code)
        _link(variant, code)


def _link(variant: Variant, code: ObjectCode) -> None:
    with interrupt_deferred():
        if machine_code.unresolved(code):  # it may call functions that Numba brings
            load_codegen().catch_up()
        _addresses[variant] = machine_code.link(code)


def _compile_pool() -> Any:
    from minicaffe.backends.cpu.runtime import compile_pool  # which a warm start does without

    return compile_pool


@functools.cache
def _begin_compiling() -> None:
    text = "Compiling kernels for this processor. Later runs will find them in %s"
    logger.info(text, kernel_cache.folders()[0], extra=HEADLINE)
    _compile_pool().pool.start(1)  # the first kernel is seldom the last, and a helper is slow to start


def kernel(function: Callable[..., Any]) -> Any:
    return Kernel(function)


def subroutine(function: Callable[..., Any], style: str = "") -> Any:
    """Let kernels call `function`."""
    with_numba(lambda: load_codegen().declare_subroutine(function, style))
    return function


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine that is written into each caller, as one that takes or gives vectors had better be."""
    return subroutine(function, "inlined")


def compact(function: Callable[..., Any]) -> Any:
    """A subroutine whose loops are short. They are not unrolled, which spares each caller's compile time."""
    return subroutine(function, "compact")


def intrinsic(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Numba's decorator of that name, for a function that emits LLVM's instructions."""
    if function is None:
        return functools.partial(intrinsic, **options)
    with_numba(lambda: load_codegen().declare_intrinsic(function, options))
    return function


def _restart() -> None:
    global _lock
    _lock = threading.RLock()


_addresses: dict[Variant, int] = {}  # of the wrappers that are loaded
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
