"""The kernels that go by index, against plain Python."""

import numpy as np
import pytest

from minicaffe.backends.cpu.ops import CpuOps

SHAPES = [(0, 3), (1, 1), (7, 2), (300, 67), (5, 1000)]


def case(shape, dtype):
    rng = np.random.default_rng(0)
    rows = rng.integers(-20, 20, shape[::-1]).astype(dtype).T  # with many ties, and not in C order
    return CpuOps(np.dtype(dtype)), rows, rng.integers(shape[1], size=shape[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES)
def test_picking_and_its_gradient(shape, dtype):
    ops, rows, classes = case(shape, dtype)
    assert ops.pick(rows, classes.astype(dtype)).tolist() == [row[c] for row, c in zip(rows, classes)]
    for dy in (rows[:, 0], np.array(3, dtype)):
        wanted = np.eye(shape[1], dtype=dtype)[classes] * dy.reshape(-1, 1)
        np.testing.assert_array_equal(ops.pick_grad(dy, classes.astype(dtype), shape[1]), wanted, strict=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_taking_rows(shape):
    ops, rows, classes = case(shape, np.float32)
    for index in (classes.astype(np.int32), np.stack([classes, classes[::-1]]).astype(np.int32).T):
        np.testing.assert_array_equal(ops.take(rows.T, index), rows.T[index], strict=True)


@pytest.mark.parametrize("count", [1, 2, 5, 32, 33, 67])
def test_the_later_of_equals_wins_and_nan_is_largest(count):
    ops, rows, _ = case((300, 67), np.float32)
    rows[rows == 19], rows[rows == -20] = np.nan, -np.inf
    keys = np.nan_to_num(rows, nan=99).tolist()
    wanted = [sorted(range(67), key=lambda j, row=row: (row[j], j), reverse=True)[:count] for row in keys]
    assert ops.top_places(rows, count).tolist() == wanted
