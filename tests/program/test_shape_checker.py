"""No op enters a program with extents that would take its kernel outside an array."""

import numpy as np
import pytest

from minicaffe import CaffeError
from minicaffe.backends.ops import Window
from minicaffe.program.ir import DATA, Address, Origin, Program
from minicaffe.program.trace import Tracer, WeightOps

WINDOW = Window((3, 3), (1, 1), (0, 0), (1, 1))
X, W, Y = [2, 4, 8, 8], [6, 4, 3, 3], [2, 6, 6, 6]

# A list stands for an array of that shape. Each row: good arguments, the result, and wrong ones by position.
CALLS = {
    "matmul": ([[2, 3], [3, 5], [5]], (2, 5), [(0, [2, 3, 1]), (1, [4, 5]), (2, [4])]),
    "convolve": (
        [X, W, WINDOW, 1, [6]],
        (2, 6, 6, 6),
        [(0, [2, 3, 8, 8]), (0, [2, 4, 2, 8]), (0, [2, 4, 8]), (1, [6, 4, 5, 5]), (3, 2), (4, [4])],
    ),
    "convolve_input_grad": (
        [Y, W, (8, 8), WINDOW, 1, [4]],
        (2, 4, 8, 8),
        [(0, [2, 5, 6, 6]), (2, (7, 8)), (5, [6])],
    ),
    "convolve_weight_grad": ([X, Y, WINDOW, 1], (6, 4, 3, 3), [(0, [1, 4, 8, 8]), (1, [2, 6, 6, 7])]),
    "max_pool_grad": ([Y, Y, WINDOW, (8, 8)], (2, 6, 8, 8), [(1, [1, 6, 6, 6]), (3, (8,))]),
    "affine": ([X, [4], [4]], (2, 4, 8, 8), [(0, [4]), (1, [3]), (1, [3, 4]), (2, [4, 1])]),
    "affine_grad": ([X, X, [4], [4], [4], None], (2, 4, 8, 8), [(0, [1, 4, 8, 8]), (4, [5])]),
    "add": ([X, X], (2, 4, 8, 8), [(1, [1, 4, 8, 8])]),
    "rectify": ([X, [4]], (2, 4, 8, 8), [(1, [8])]),
    "rectify_grad": ([X, X, 0.0], (2, 4, 8, 8), [(0, Y)]),
    "lrn_grad": ([X, X, 5, 1.0, 0.75, 1.0], (2, 4, 8, 8), [(1, Y)]),
    "pick": ([[5, 3], [5]], (5,), [(0, [5, 0]), (0, [15]), (1, [6])]),
    "pick_grad": ([[5], [5], 3], (5, 3), [(0, [4]), (1, [5, 1]), (2, -1)]),
    "top_places": ([[5, 3], 2], (5, 2), [(0, [15]), (1, 4), (1, 0)]),
    "scatter_add": ([[5, 3], [5], 7], (7, 3), [(1, [6])]),
    "reshape": ([X, (2, -1)], (2, 256), [(1, (3, -1)), (1, (2, 255)), (1, (0, -1))]),
    "elementwise": ([lambda xp, a, b: a * b, X, [4, 1, 1]], (2, 4, 8, 8), [(2, [4])]),
    "accumulate": ([W, W], (6, 4, 3, 3), [(1, [6, 36])]),
}


def new_tracer():
    return Tracer(np.dtype(np.float32), WeightOps(), {})


def call(tracer, kind, args):
    given = [tracer.input(Address(DATA, i), tuple(x)) if type(x) is list else x for i, x in enumerate(args)]
    return getattr(tracer, kind)(*given)


@pytest.mark.parametrize("kind", CALLS)
def test_wrong_extents_are_refused(kind):
    args, shape, faults = CALLS[kind]
    tracer = new_tracer()
    for position, wrong in faults:
        with pytest.raises(CaffeError, match=f"{kind} cannot take arrays of these shapes"):
            call(tracer, kind, [*args[:position], wrong, *args[position + 1 :]])
    assert not tracer.ops
    assert call(tracer, kind, args).shape == shape


def test_a_program_prints_its_inputs_ops_and_shapes():
    tracer = new_tracer()
    tracer.origin = Origin(0, "conv1")
    y = call(tracer, "convolve", [X, W, WINDOW._replace(stride=(2, 2)), 1])
    assert Program(tracer.ops, [y.value]).text().splitlines() == [
        "%0 = data 0 : f32[2,4,8,8]",
        "%1 = data 1 : f32[6,4,3,3]",
        "%2 = convolve(%0, %1, kernel 3x3 stride 2x2, 1) : f32[2,6,3,3]  # conv1",
        "return %2",
    ]
