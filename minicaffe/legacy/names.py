"""Names that libraries have removed, restored where they can mean exactly what they meant."""

from __future__ import annotations

import collections
import collections.abc
import functools
import gc
import math
import operator
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

# Each of these was another name for something that NumPy still has.
_NUMPY_SYNONYMS = {
    "bool_": "bool8",
    "clongdouble": "clongfloat longcomplex",
    "complex128": "cfloat complex_",
    "complex64": "singlecomplex",
    "bytes_": "bytes0 string_",
    "float64": "float_",
    "intp": "int0",
    "longdouble": "longfloat",
    "object_": "object0",
    "str_": "str0 unicode_",
    "uintp": "uint0",
    "void": "void0",
    "inf": "Inf Infinity PINF infty",
    "nan": "NAN NaN",
    "all": "alltrue",
    "any": "sometrue",
    "asmatrix": "mat",
    "cumprod": "cumproduct",
    "ndim": "rank",
    "prod": "product",
    "round": "round_",
    "trapezoid": "trapz",
    "vstack": "row_stack",
}


def restore_standard_library() -> None:
    _add(time, clock=time.perf_counter if sys.platform == "win32" else time.process_time)
    _add(
        collections,
        **{name: getattr(collections.abc, name) for name in collections.abc.__all__ if name != "ByteString"},
    )


def restore_pillow(image: Any) -> None:
    _add(image, ANTIALIAS=image.LANCZOS, CUBIC=image.BICUBIC, LINEAR=image.BILINEAR)


def restore_scipy(scipy: Any) -> None:
    from minicaffe.legacy import scipy_misc

    vars(scipy).setdefault("misc", sys.modules.setdefault("scipy.misc", scipy_misc))


def restore_yaml(yaml: Any) -> None:
    """The loader may be left out again. It is the one that PyYAML 5 took then, which runs no code."""
    for load in yaml.load, yaml.load_all:
        load.__defaults__ = load.__defaults__ or (yaml.FullLoader,)


def restore_numpy(np: Any) -> None:
    def asfarray(a: Any, dtype: Any = float) -> Any:
        return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)

    def in1d(ar1: Any, ar2: Any, *options: Any, **keywords: Any) -> Any:
        return np.isin(ar1, ar2, *options, **keywords).ravel()

    def itemset(array: Any, *arguments: Any) -> None:
        *index, value = arguments
        place = index[0] if len(index) == 1 else tuple(index) or 0
        (array if isinstance(place, tuple) else array.flat)[place] = value

    public = {old: getattr(np, new) for new, olds in _NUMPY_SYNONYMS.items() for old in olds.split()}
    public |= {"NINF": -math.inf, "NZERO": -0.0, "PZERO": 0.0, "asfarray": asfarray, "in1d": in1d}
    public |= {"asscalar": operator.methodcaller("item"), "msort": functools.partial(np.sort, axis=0)}
    public |= {name: getattr(np.exceptions, name) for name in np.exceptions.__all__}
    _add(np, **public)
    np.__all__ += [name for name in public if name not in np.__all__]
    # `from numpy import *` never gave these.
    _add(
        np,
        complex=complex,
        float=float,
        int=int,
        object=object,
        str=str,
        unicode=str,
        math=math,
        warnings=warnings,
    )
    _add(np.lib, pad=np.pad)

    if not hasattr(np.fromstring, "__wrapped__"):
        np.fromstring = _with_binary_mode(np, np.fromstring)
    for kind in np.ndarray, np.generic:
        _add_method(kind, "tostring", lambda array, order="C": array.tobytes(order))
    _add_method(np.ndarray, "ptp", lambda array, *options, **keywords: np.ptp(array, *options, **keywords))
    _add_method(np.ndarray, "itemset", itemset)


def _with_binary_mode(np: Any, parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "", **keywords: Any) -> Any:
        if sep:
            return parse(string, dtype, count, sep=sep, **keywords)
        return np.frombuffer(string.encode() if isinstance(string, str) else string, dtype, count).copy()

    return fromstring


def _add(module: Any, **names: Any) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)


def _add_method(kind: type, name: str, method: Callable[..., Any]) -> None:
    """A built-in type refuses new attributes, so this writes to its dictionary and tells the interpreter."""
    import ctypes

    (members,) = gc.get_referents(vars(kind))
    members[name] = method
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
