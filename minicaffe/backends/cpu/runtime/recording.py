"""Noting the calls that the primitives make, so that they can be made again on other values.

Inside a primitive, whatever reads its arguments' values must go through `threads.run`, `perform` or `derive`.
Anything else that it computes is taken for a constant, and so must not lie in `memory.empty`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from minicaffe.backends.cpu.runtime import memory
from minicaffe.backends.ops import Cache

T = TypeVar("T")
PAGE = 256  # integers; more than any kernel's arguments take


class Unrecordable(Exception):
    """Python wanted a value that may be another next time."""


def mapped(change: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """`tree`, with `change` applied to each instance of `kind` in its lists and tuples."""
    if isinstance(tree, kind):
        return change(tree)
    if not isinstance(tree, list | tuple):
        return tree
    items = [mapped(change, kind, item) for item in tree]
    return getattr(tree, "_make", type(tree))(items)


class Tape:
    """Recorded calls have their own memory, which their temporary arrays share as they did at first."""

    def __init__(self) -> None:
        self.calls: list[
            tuple[Callable[..., Any] | None, Any]
        ] = []  # None: the kernels between two addresses
        self.room, self.is_shared = 0, False
        self.page = np.zeros(PAGE, np.int64)  # where a kernel writes down how it was called
        self._words: list[int] = []
        self._kept: list[Any] = []  # what the words point to

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _using(self, memory.Arena()):
            yield
        self._kept.append(words := np.array(self._words, np.int64))
        for function, span in self.calls:
            if function is None:
                span[:] = [words.ctypes.data + 8 * index for index in span]

    def note(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.calls.append((function, mapped(memory.unleased, np.ndarray, arguments)))

    def note_kernel(self, arguments: tuple[Any, ...], room: int, shared: bool) -> None:
        if not self.calls or self.calls[-1][0] is not None:
            self.calls.append((None, [len(self._words), 0]))
        self._words += self.page[: self.page[0]].tolist()
        self.calls[-1][1][1] = len(self._words)
        self._kept.append(mapped(memory.unleased, np.ndarray, arguments))
        self.room, self.is_shared = max(self.room, room), self.is_shared or shared


class _Current(threading.local):
    tape: Tape | None = None


current = _Current()


@contextlib.contextmanager
def _using(tape: Tape | None, stock: memory.Stock | memory.Arena) -> Iterator[None]:
    before = current.tape, memory.source.stock
    current.tape, memory.source.stock = tape, stock
    try:
        yield
    finally:
        current.tape, memory.source.stock = before


def paused() -> contextlib.AbstractContextManager[None]:
    return _using(None, memory.common)


def perform(function: Callable[..., Any], *arguments: Any) -> None:
    """Call `function`, for its effect on the arrays among `arguments`."""
    function(*arguments)
    if current.tape:
        current.tape.note(function, *arguments)


def _refill(kept: np.ndarray, function: Callable[..., Any], *arguments: Any) -> None:
    kept[...] = function(*arguments)


def _refill_each(kept: list[np.ndarray], function: Callable[..., Any], *arguments: Any) -> None:
    for array, values in zip(kept, function(*arguments)):
        array[...] = values


def _kept(values: Any) -> np.ndarray:
    array = memory.like(np.asarray(values))
    array[...] = values
    return array


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` gives: one array or several, which are all new or all views of its arguments."""
    result, tape = function(*arguments), current.tape
    if not tape:
        return result
    several = isinstance(result, list | tuple)
    parts = result if several else [result]
    if not all(isinstance(part, np.ndarray | np.generic) for part in parts):
        raise Unrecordable
    given: list[np.ndarray] = []
    mapped(given.append, np.ndarray, arguments)
    if all(not part.size or any(np.may_share_memory(part, x) for x in given) for part in parts):
        return result
    kept = list(map(_kept, parts))
    if several:
        tape.note(_refill_each, kept, function, *arguments)
    elif isinstance(function, np.ufunc):
        tape.note(functools.partial(function, out=memory.unleased(kept[0])), *arguments)
    else:
        tape.note(_refill, *kept, function, *arguments)
    return kept if several else kept[0]


def cached(cache: Cache | None, name: Hashable, make: Callable[[], T]) -> T:
    """Something made from weights alone. They come with a `cache` if they are standing still."""
    if cache is None:
        return make()
    if name not in cache:
        cache[name] = make()
    result: T = cache[name]
    return result
