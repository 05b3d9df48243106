"""The tape: the calls that a program's primitives make, noted so that they can be made again at once.

Inside a primitive, whatever reads its arguments' values must go through `threads.run`, `perform` or `derive`.
Anything else that it computes is taken for a constant, and so must not lie in `memory.empty`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.cpu.runtime.arena import unwatched
from minicaffe.backends.ops import Cache
from minicaffe.trees import leaves, mapped

T = TypeVar("T")
PAGE = 256  # integers; more than any kernel's arguments take
TASKS = 2  # where a noted call has its number of tasks


class Tape:
    """On a `dry` tape, kernels are noted but do not run."""

    def __init__(self, dry: bool = False) -> None:
        # A function and its arguments, or else None and the two addresses between which kernels are written.
        self.calls: list[tuple[Callable[..., Any] | None, Any]] = []
        self.dry, self.room, self.is_shared = dry, 0, False
        self.may_warn = False  # whether NumPy computes in one of the calls
        self.page = np.zeros(PAGE, np.int64)  # where a kernel writes down how it was called
        self.page_address = self.page.ctypes.data
        self._words: list[int] = []
        self._kept: list[Any] = []  # what the words point to

    def finish(self) -> None:
        self._kept.append(words := np.array(self._words, np.int64))
        for function, span in self.calls:
            if function is None:
                span[:] = [words.ctypes.data + 8 * index for index in span]

    def note(self, function: Callable[..., Any], *arguments: Any, may_warn: bool = True) -> None:
        self.calls.append((function, mapped(unwatched, np.ndarray, arguments)))
        self.may_warn |= may_warn

    def note_kernel(self, arguments: tuple[Any, ...], tasks: int, room: int) -> None:
        if not self.calls or self.calls[-1][0] is not None:
            self.calls.append((None, [len(self._words), 0]))
        self.page[TASKS] = tasks
        self._words += self.page[: self.page[0]].tolist()
        self.calls[-1][1][1] = len(self._words)
        self._kept += map(unwatched, leaves(np.ndarray, arguments))
        self.room, self.is_shared = max(self.room, room), self.is_shared or tasks > 1


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


def using(allocator: memory.Allocator, tape: Tape | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with those. A context manager could be left open by Ctrl-C, and a dry tape with it."""
    before = current.tape, memory.current.allocator
    try:
        current.tape, memory.current.allocator = tape, allocator
        with np.errstate(all="ignore"):  # a solver reports NaN once, with its layer
            return function(*arguments)
    finally:
        current.tape, memory.current.allocator = before


def cached(cache: Cache | None, name: Hashable, make: Callable[[], T]) -> T:
    """Something made from weights alone. They come with a `cache` if they are standing still."""
    if cache is None:
        return make()
    if name not in cache:
        cache[name] = using(memory.lasting, None, make)
    result: T = cache[name]
    return result


def perform(function: Callable[..., Any], *arguments: Any, may_warn: bool = True) -> None:
    """Call `function`, for its effect on the arrays among `arguments`."""
    if tape := current.tape:
        tape.note(function, *arguments, may_warn=may_warn)
    if not (tape and tape.dry):
        function(*arguments)


def _refill(kept: np.ndarray, function: Callable[..., Any], *arguments: Any) -> None:
    kept[...] = function(*arguments)


def _refill_each(kept: list[np.ndarray], function: Callable[..., Any], *arguments: Any) -> None:
    for array, values in zip(kept, function(*arguments)):
        array[...] = values


def _planned(values: np.ndarray) -> np.ndarray:
    """NumPy's result, moved to where the memory plan has it, unless it is too small to matter."""
    if values.nbytes < memory.SMALLEST and values.flags.writeable:
        return values
    array = memory.like(values)
    array[...] = values
    return array


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` gives: one array or several, which are all new or all views of its arguments."""
    result = function(*arguments)
    several = isinstance(result, list | tuple)
    parts = list(map(np.asarray, result)) if several else [np.asarray(result)]
    if memory.current.allocator is not memory.pool and not _are_views(parts, arguments):
        parts = list(map(_planned, parts))
        if (tape := current.tape) and several:
            tape.note(_refill_each, parts, function, *arguments)
        elif tape and isinstance(function, np.ufunc):
            tape.note(functools.partial(function, out=unwatched(parts[0])), *arguments)
        elif tape:
            tape.note(_refill, *parts, function, *arguments)
    return parts if several else parts[0]


def _are_views(parts: list[np.ndarray], arguments: tuple[Any, ...]) -> bool:
    given = leaves(np.ndarray, arguments)
    return all(not part.size or any(np.may_share_memory(part, x) for x in given) for part in parts)
