"""Arguments reach a kernel as they are, and only one that was compiled for their kind."""

import pickle
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from minicaffe.backends.cpu.runtime.compiler import kernel, subroutine


class Line(NamedTuple):
    slope: float
    offset: int


@kernel
def last(x):
    return x.flat[x.size - 1] + 1000 * x.ndim


@kernel
def plus_one(x):
    return x + 1


@subroutine
def scaled(x, factor=10):
    return x * factor


@kernel
def mixed(pair, line, missing, flag):
    (x, index), total = pair, scaled(line.offset) + scaled(factor=line.slope, x=2)
    if missing is None:
        total += x[index]
    return -total if flag else total


@kernel
def count(step):
    return len(range(0, 10, step))


def test_one_kernel_tells_arrays_apart():
    x = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    fixed = x.copy()
    fixed.flags.writeable = False
    copied = pickle.loads(pickle.dumps(x))  # whose dtype is another object
    arrays = x, x[:, ::2], x.T[:3], x[::-1], x[0], x.astype(np.int32), x.astype(np.uint8), fixed, copied
    for array in arrays * 2:
        assert last(array) == int(array.ravel()[-1]) + 1000 * array.ndim


def test_scalars_keep_their_values():
    values = (
        2**62,
        -5,
        0.5,
        True,
        np.int64(-7),
        np.float32(0.25),
        np.float64(1e300),
        np.uint8(200),
        np.int8(-9),
    )
    for value in values * 2:
        assert plus_one(value) == np.asarray(value).item() + 1


def test_tuples_none_and_defaults():
    x = np.array([1.0, 2.0, 4.0])
    assert mixed((x, 2), Line(0.25, 3), None, False) == 34.5
    assert mixed((x, 1), Line(0.25, 3), None, np.True_) == -32.5


@pytest.mark.parametrize(
    "function, value, error",
    [
        (last, np.ones(1, np.dtype(np.float32).newbyteorder()), TypeError),
        (last, [1.0], TypeError),
        (plus_one, 2**70, OverflowError),
        (count, 0, RuntimeError),
    ],
)
def test_what_a_kernel_cannot_take_is_an_error(function, value, error):
    assert last(np.ones(1, np.float32)) == 1001
    with pytest.raises(error):
        function(value)


def test_a_call_keeps_no_reference():
    x = np.ones(3)
    last(x)
    before = sys.getrefcount(x)
    for _ in range(10):
        last(x)
    assert sys.getrefcount(x) == before


def test_a_warm_start_does_without_numba():
    script = """
import importlib, pkgutil, sys
import numpy as np
from minicaffe.backends import cpu
for module in pkgutil.walk_packages(cpu.__path__, "minicaffe.backends.cpu."):
    if not module.name.endswith((".codegen", ".wrapper")):
        importlib.import_module(module.name)
values = np.array([10, 20], np.uint8)
cpu.pictures.brighten(values, 5, 2)
print(*values, "numba" in sys.modules)
"""
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True) for _ in range(2)]
    assert runs[1].stdout == "30 50 False\n", runs[1].stderr
