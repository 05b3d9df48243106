"""Nested lists and tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

BRANCHES = (list, tuple)


def leaves(kind: Any, tree: Iterable[Any]) -> list[Any]:
    """The instances of `kind` in `tree`."""
    found = []
    for item in tree:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, BRANCHES):
            found += leaves(kind, item)
    return found


def flattened(tree: Any) -> list[Any]:
    """All that is not a list or a tuple."""
    return [leaf for item in tree for leaf in flattened(item)] if isinstance(tree, BRANCHES) else [tree]


def mapped(change: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    """`tree`, with `change` applied to each instance of `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if not isinstance(tree, BRANCHES):
        return tree
    items = [mapped(change, kind, item) for item in tree]
    return getattr(tree, "_make", type(tree))(items)
