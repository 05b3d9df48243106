"""Telling from a layer's code that it can depend on nothing but its arguments and its settings."""

from __future__ import annotations

import dis
import itertools
import math
from types import CodeType, FunctionType

import numpy as np

_BUILTINS = frozenset(
    [
        "abs",
        "all",
        "any",
        "bool",
        "divmod",
        "enumerate",
        "float",
        "int",
        "isinstance",
        "len",
        "list",
        "map",
        "max",
        "min",
        "range",
        "reversed",
        "round",
        "slice",
        "sorted",
        "sum",
        "super",
        "tuple",
        "zip",
    ]
)
_SETTINGS = frozenset({"axis", "error", "indices", "phase", "spec"})  # all that it may ask of `self`
_IMPURE_NAMES = frozenset({"count", "random"})  # as in `run.count` and `np.random`
_IMPURE_INSTRUCTIONS = ("IMPORT_", "STORE_ATTR", "STORE_GLOBAL")


def computes_from_arguments(cls: type, base: type) -> bool:
    """Of a user's subclass of `base`. It errs towards false, which costs only speed."""
    for parent in cls.__mro__[:-1]:
        if parent is base or vars(parent).get("is_built_in"):
            continue
        if "is_pure" in vars(parent):
            if not parent.is_pure:  # type: ignore[attr-defined]
                return False
            continue
        for name, member in vars(parent).items():
            describes = name in vars(base) and name not in ("forward", "backward")
            if isinstance(member, property | staticmethod | classmethod) and not describes:
                return False
            if isinstance(member, FunctionType) and not describes and not _is_self_contained(member, cls):
                return False
    return True


def _is_self_contained(method: FunctionType, cls: type) -> bool:
    defaults = [*(method.__defaults__ or ()), *(method.__kwdefaults__ or {}).values()]
    return (
        set(method.__code__.co_freevars) <= {"__class__"}
        and all(value is None or isinstance(value, int | float | str) for value in defaults)
        and _names_nothing_else(method.__code__, method, cls)
    )


def _names_nothing_else(code: CodeType, method: FunctionType, cls: type) -> bool:
    self_name = method.__code__.co_varnames[:1]
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
        if this.opname.startswith(_IMPURE_INSTRUCTIONS):
            return False
        if this.opname == "LOAD_GLOBAL" and not _is_library(this.argval, method):
            return False
        if ("LOAD_FAST" in this.opname or this.opname == "LOAD_DEREF") and set(self_name) & set(names):
            attribute = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            is_method = isinstance(getattr(cls, attribute or "", None), FunctionType)
            if names[-1:] != self_name or not (is_method or attribute in _SETTINGS):
                return False
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return _IMPURE_NAMES.isdisjoint(code.co_names) and all(_names_nothing_else(c, method, cls) for c in inner)


def _is_library(name: str, method: FunctionType) -> bool:
    if name not in method.__globals__:
        return name in _BUILTINS
    found = method.__globals__[name]
    return found is np or found is math or getattr(found, "__module__", "") == "minicaffe.backends.ops"
