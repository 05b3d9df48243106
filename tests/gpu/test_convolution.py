"""The forms of convolution that XLA's GPU compiler needs, against the naive oracle."""

import math

import naive
import numpy as np
import pytest

from minicaffe.backends.ops import Window

CASES = {  # name: (groups, size, kernel, stride, pad, dilation)
    "four_axes": (1, (5, 4, 6, 3), (3, 2, 3, 1), (1, 1, 2, 1), (1, 0, 1, 0), (1, 1, 1, 1)),
    "four_axes_dilated": (2, (8, 4, 3, 3), (2, 2, 1, 2), (2, 1, 1, 1), (2, 0, 0, 1), (3, 2, 1, 1)),
    "four_axes_overhanging": (1, (2, 3, 3, 3), (3, 1, 2, 2), (2, 1, 1, 1), (0, 0, 0, 0), (1, 1, 1, 1)),
    "five_axes": (2, (5, 4, 3, 4, 3), (2, 3, 1, 2, 2), (2, 2, 1, 2, 1), (0, 1, 0, 1, 0), (1, 1, 1, 1, 1)),
    "kernel_of_two_strides": (1, (32, 40), (16, 16), (8, 8), (0, 0), (1, 1)),
    "uneven_phases": (1, (21, 17), (9, 7), (4, 3), (4, 1), (1, 1)),
    "grouped_phases": (3, (30, 29), (5, 2), (3, 4), (1, 2), (1, 1)),
    "phases_beside_a_dilated_axis": (2, (19, 15), (7, 3), (5, 2), (2, 1), (1, 2)),
    "overhanging_phases": (1, (7,), (9,), (6,), (0,), (1,)),
}


@pytest.fixture
def ops():
    import jax

    from minicaffe.backends.jax.ops import JaxOps

    return JaxOps(jax.devices()[0], "float32")


def all_three(ops, window, groups):
    return lambda x, w, dy: (
        ops.convolve(x, w, window, groups),
        ops.convolve_input_grad(dy, w, x.shape[2:], window, groups),
        ops.convolve_weight_grad(x, dy, window, groups),
    )


def convolutions(function, *shapes):
    """The convolutions that XLA is given."""
    import jax

    program = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return [op for op in program.eqns if op.primitive.name == "conv_general_dilated"]


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_values_and_gradients(case, ops):
    import jax

    (groups, size, *window), rng = case, np.random.default_rng(0)
    window = Window(*window)
    shapes = (2, 2 * groups, *size), (3 * groups, 2, *window.kernel), (2, 3 * groups, *window.positions(size))
    arrays, function = [rng.standard_normal(s, np.float32) for s in shapes], all_three(ops, window, groups)
    for found, wanted in zip(jax.jit(function)(*arrays), naive.convolution(*arrays, window, groups)):
        naive.assert_close(found, wanted, 2e-5)
    assert [len(op.params["window_strides"]) for op in convolutions(function, *shapes)] == [
        min(len(size), 3)
    ] * 3


@pytest.mark.parametrize("groups", [1, 21])
def test_upsampling_by_32_multiplies_few_zeros(groups, ops):
    window, shapes = Window((64, 64), (32, 32), (0, 0), (1, 1)), [(1, 21, 16, 16), (21, 21 // groups, 64, 64)]
    (op,) = convolutions(lambda x, w: ops.convolve_input_grad(x, w, (544, 544), window, groups), *shapes)
    (y,), kernel = op.outvars, op.invars[1]
    products = y.aval.size * kernel.aval.size // y.aval.shape[1]
    assert op.params["lhs_dilation"] == (1, 1)
    assert products == 17 * 17 * math.prod(shapes[1])  # 16 x 16 would be the least possible
