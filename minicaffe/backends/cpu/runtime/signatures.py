"""What a kernel is specialised by: the kinds of its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_SCALARS = {bool: "bool", int: "int64", float: "float64", type(None): "none"}


class ArrayKind(NamedTuple):
    dtype: str
    ndim: int
    is_contiguous: bool


class TupleKind(NamedTuple):
    named: type | None  # the class, if it has fields
    items: tuple[Kind, ...]


Kind = str | ArrayKind | TupleKind  # a string names a scalar's dtype


def tuple_kind(values: tuple[Any, ...]) -> TupleKind:
    return TupleKind(type(values) if hasattr(values, "_fields") else None, tuple(map(kind_of, values)))


def kind_of(value: Any) -> Kind:
    if isinstance(value, tuple):
        return tuple_kind(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf" or not value.dtype.isnative:
            raise TypeError(f"a kernel cannot take values of type {value.dtype}")
        if isinstance(value, np.generic):
            return value.dtype.name
        return ArrayKind(value.dtype.name, value.ndim, value.flags.c_contiguous)
    for base in type(value).__mro__:
        if base in _SCALARS:
            return _SCALARS[base]
    raise TypeError(f"a kernel cannot take a {type(value).__name__}")


def classes(value: Any) -> Iterator[type]:
    """The classes in `value`, in the order in which a kernel's wrapper checks them."""
    yield type(value)
    if isinstance(value, np.ndarray):
        yield type(value.dtype)
    elif isinstance(value, tuple):
        for item in value:
            yield from classes(item)
