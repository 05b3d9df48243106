"""The op that calls NumPy, or what mirrors it: the call itself, and the shapes that it will give."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from minicaffe.backends.ops import Shape
from minicaffe.errors import CaffeError
from minicaffe.program import shapes
from minicaffe.program.ir import Value
from minicaffe.program.tensor import Untraceable, stand_in
from minicaffe.trees import leaves, mapped

Options = Sequence[tuple[str, Any]]
Result = tuple[Shape, np.dtype[Any]]

# A name that starts with a dot is a method.
MAY_BE_VIEWS = frozenset(
    [
        ".__getitem__",
        ".ravel",
        ".reshape",
        ".squeeze",
        ".swapaxes",
        ".transpose",
        ".view",
        "array_split",
        "asarray",
        "ascontiguousarray",
        "atleast_1d",
        "atleast_2d",
        "broadcast_to",
        "diagonal",
        "einsum",
        "expand_dims",
        "flip",
        "moveaxis",
        "ravel",
        "reshape",
        "split",
        "squeeze",
        "swapaxes",
        "transpose",
    ]
)
_BROADCASTING = frozenset({".astype", ".clip", ".copy", "clip", "where"})
_REDUCING = frozenset({"all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"})
# Values would decide the result's shape, or it would not be an array, or an argument would be written to.
_UNTRACEABLE = frozenset(
    [
        "allclose",
        "argwhere",
        "array_equal",
        "bincount",
        "compress",
        "copyto",
        "delete",
        "extract",
        "fill",
        "flatnonzero",
        "item",
        "nonzero",
        "put",
        "put_along_axis",
        "putmask",
        "setdiff1d",
        "tobytes",
        "tolist",
        "trim_zeros",
        "unique",
    ]
)


def call(xp: Any, name: str, options: Options, *args: Any) -> Any:
    if name.startswith("."):  # Python's cache of attributes would keep each new string
        return getattr(args[0], sys.intern(name[1:]))(*args[1:], **dict(options))
    return _function(xp, name)(*args, **dict(options))


@functools.cache
def _function(xp: Any, name: str) -> Any:
    return operator.attrgetter(name)(xp)


def _is_traceable(name: str, options: Options, args: Sequence[Any]) -> bool:
    bare = name.rpartition(".")[2]
    if bare in _UNTRACEABLE or bare == "at" or name in (".sort", ".partition") or "out" in dict(options):
        return False
    if bare == "__getitem__":
        return all(index.dtype.kind != "b" for index in leaves(Value, args[1:]))
    return not ((bare == "where" and len(args) == 1) or (bare == "repeat" and leaves(Value, args[1:])))


def results(name: str, options: Options, args: Sequence[Any]) -> Result | list[Result]:
    """Found by a trial on zeros. For the common calls it takes no time, whatever the arrays' size."""
    if not _is_traceable(name, options, args):
        raise Untraceable
    function = None if name.startswith(".") else _function(np, name)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    with np.errstate(all="ignore"):
        if (is_ufunc or name in _BROADCASTING) and all(not isinstance(x, list | tuple) for x in args):
            arrays = [x for x in args if isinstance(x, Value | np.ndarray)]
            dtype = call(np, name, options, *map(_one_element, args)).dtype
            return shapes.broadcast(*(x.shape for x in arrays)), dtype
        if name.lstrip(".") in _REDUCING and len(args) <= 2 and isinstance(args[0], Value) and args[0].size:
            return _reduced(name, options, *args)
        try:
            found = call(np, name, mapped(stand_in, Value, options), *mapped(stand_in, Value, args))
        except (IndexError, ValueError) as error:
            raise CaffeError(f"{name.strip('._')} cannot take its arrays: {error}") from error
    parts = found if isinstance(found, list | tuple) else [found]
    if not all(isinstance(part, np.ndarray | np.generic) for part in parts):
        raise Untraceable
    return [(part.shape, part.dtype) for part in parts] if parts is found else (found.shape, found.dtype)


def _one_element(x: Any) -> Any:
    return np.zeros((1,) * len(x.shape), x.dtype) if isinstance(x, Value | np.ndarray) else x


def _reduced(name: str, options: Options, x: Value, *axis: Any) -> Result:
    dtype, settings = call(np, name, options, _one_element(x), *axis).dtype, dict(options)
    given = axis[0] if axis else settings.get("axis")
    axes = range(len(x.shape)) if given is None else np.atleast_1d(given) % max(len(x.shape), 1)
    sizes = [(1 if index in axes else n, index not in axes) for index, n in enumerate(x.shape)]
    return tuple(n for n, stays in sizes if stays or settings.get("keepdims")), dtype
