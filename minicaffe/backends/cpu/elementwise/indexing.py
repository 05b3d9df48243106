"""Kernels that go by index: taking rows, each row's value for its class, and the places of the largest.

Layers check their indices. Here they are only held within range, so that none can lead outside an array.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minicaffe.backends.cpu.runtime import memory, threads
from minicaffe.backends.cpu.runtime.compiler import inlined, kernel
from minicaffe.backends.cpu.runtime.simd import LANES, at, load, store, table
from minicaffe.backends.cpu.runtime.strided import contiguous, head
from minicaffe.backends.cpu.runtime.tasks import claim

MOST_PLACES = 32  # that are kept in order by insertion; for more, sorting is quicker


@inlined
def _within(index: Any, count: int) -> int:
    return int(index) if 0 <= index < count else 0


def _run(function: Any, rows: int, work: int, arrays: tuple[np.ndarray, ...], *sizes: int) -> None:
    each = threads.rows_per_task(rows, work)
    threads.run(function, -(-rows // each), *map(head, arrays), (rows, each, *sizes))


@kernel
def _take(queue: int, source: Any, index: Any, out: Any, sizes: Any) -> None:
    """The same `picks` rows of each matrix that has `count`."""
    rows, each, picks, count, width = sizes
    for task in claim(queue):
        for i in range(task * each, min(rows, (task + 1) * each)):
            row = at(source, (i // picks * count + _within(index[i % picks], count)) * width)
            to = at(out, i * width)
            for j in range(0, width, LANES):
                store(to, j, width - j, load(row, j, width - j))


def take(rows: np.ndarray, index: np.ndarray) -> np.ndarray:
    """For floating-point rows that are not empty."""
    out, width = memory.empty((*index.shape, *rows.shape[1:]), rows.dtype), math.prod(rows.shape[1:])
    _run(_take, index.size, width, (contiguous(rows), contiguous(index), out), index.size, len(rows), width)
    return out


def take_along(x: np.ndarray, index: np.ndarray, axis: int) -> np.ndarray | None:
    """`np.take` with a flat index that is clipped, in the memory order of `x`; if it moves whole vectors."""
    order = memory.order_of(x)
    x, place = x.transpose(order), order.index(axis % x.ndim)
    outer, count, inner = x.shape[:place], x.shape[place], x.shape[place + 1 :]
    if x.dtype.kind != "f" or not x.size or math.prod(inner) < LANES // 2:
        return None
    out = memory.empty((*outer, len(index), *inner), x.dtype)
    arrays, width = (contiguous(x), index.clip(0, count - 1), out), math.prod(inner)
    _run(_take, math.prod(outer) * len(index), width, arrays, len(index), count, width)
    return out.transpose(np.argsort(order))


@kernel
def _pick(queue: int, x: Any, classes: Any, out: Any, sizes: Any) -> None:
    rows, each, count = sizes
    for task in claim(queue):
        for i in range(task * each, min(rows, (task + 1) * each)):
            out[i] = x[i * count + _within(classes[i], count)]


def pick(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    out = memory.empty(classes.shape, rows.dtype)
    _run(_pick, len(out), 4, (contiguous(rows), contiguous(classes), out), rows.shape[1])
    return out


@kernel
def _pick_grad(queue: int, dy: Any, classes: Any, out: Any, sizes: Any) -> None:
    rows, each, count, step = sizes
    for task in claim(queue):
        first, end = task * each, min(rows, (task + 1) * each)
        for j in range(first * count, end * count, LANES):
            store(out, j, end * count - j, 0)
        for i in range(first, end):
            out[i * count + _within(classes[i], count)] = dy[i * step]


def pick_grad(dy: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    out = memory.empty((len(classes), count), dy.dtype)
    if count:
        arrays = contiguous(dy.reshape(-1)), contiguous(classes), out
        _run(_pick_grad, len(out), count // 4, arrays, count, int(dy.size > 1))
    return out


@inlined
def _beats(a: Any, b: Any) -> bool:
    """NaN is the largest, as it is in a sort."""
    return bool(not a <= b and b == b)


@kernel
def _top_places(queue: int, x: Any, out: Any, sizes: Any) -> None:
    rows, each, size, count = sizes
    best = table(MOST_PLACES)
    for task in claim(queue):
        for i in range(task * each, min(rows, (task + 1) * each)):
            row, found = at(x, i * size), 0
            least = row[0]
            for j in range(size - 1, -1, -1):  # backwards, so that an equal one never gets ahead
                if found < count or _beats(row[j], least):
                    found = min(found + 1, count)
                    rank = found - 1
                    while rank and _beats(row[j], row[best[rank - 1]]):
                        best[rank] = best[rank - 1]
                        rank -= 1
                    best[rank] = j
                    least = row[best[found - 1]]
            for rank in range(count):
                out[i * count + rank] = best[rank]


def top_places(rows: np.ndarray, count: int) -> np.ndarray:
    out = memory.empty((len(rows), count), rows.dtype)
    _run(_top_places, len(rows), 4 * rows.shape[1], (contiguous(rows), out), rows.shape[1], count)
    return out
