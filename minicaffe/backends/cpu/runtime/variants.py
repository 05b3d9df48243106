"""A kernel for one kind of arguments: the unit that is compiled, cached and loaded."""

from __future__ import annotations

import contextlib
import gc
import importlib
import marshal
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

from minicaffe.backends.cpu.runtime import kernel_cache, sources
from minicaffe.backends.cpu.runtime.machine_code import ObjectCode
from minicaffe.backends.cpu.runtime.signatures import TupleKind


class Variant(NamedTuple):
    function: Callable[..., Any]
    signature: TupleKind

    @property
    def symbol(self) -> str:
        """Its name, which stands for all that its code depends on."""
        module, name = self.function.__module__, self.function.__qualname__
        constants = [x for x in self._closure() if isinstance(x, int | float | str | tuple | None)]
        key = module, name, constants, sources.digest(module), self.signature
        return kernel_cache.symbol_for(name.rpartition(".")[2], key)

    def _closure(self) -> list[Any]:
        return [cell.cell_contents for cell in self.function.__closure__ or ()]

    def compile(self) -> ObjectCode:
        with interrupt_deferred(), _collector_paused():
            return load_codegen().compile_kernel(self.function, self.signature, self.symbol)

    def pack(self) -> bytes:
        """For another process. Pickle alone would look the function up by name, and a closure has none."""
        function = self.function
        code = marshal.dumps(function.__code__)
        return pickle.dumps(
            (function.__module__, function.__qualname__, code, self._closure(), self.signature)
        )

    @staticmethod
    def unpack(packed: bytes) -> Variant:
        module, name, code, values, signature = pickle.loads(packed)
        scope = vars(importlib.import_module(module))
        function = FunctionType(marshal.loads(code), scope, closure=tuple(map(CellType, values)))
        function.__qualname__ = name
        return Variant(function, signature)


def load_codegen() -> Any:
    """The module that needs Numba."""
    with interrupt_deferred(), _collector_paused():
        from minicaffe.backends.cpu.runtime import codegen

    return codegen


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
def interrupt_deferred() -> Iterator[None]:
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
