"""Element-wise formulas in the kernel, against the same formulas in NumPy's float64."""

import numpy as np
import pytest
import sketch

from minicaffe.backends.cpu.elementwise import formula
from minicaffe.backends.cpu.ops import CpuOps
from minicaffe.backends.ops import product_plus

ops = CpuOps(np.dtype(np.float32))
EDGES = [0, -0.0, 1e-20, 0.25, -0.25, 6, 88.7, 88.8, -87, 200, -200, np.inf, -np.inf, np.nan]
X = np.concatenate([np.linspace(-87, 88, 20001), np.linspace(-1, 1, 20001), EDGES]).astype(np.float32)
FORMULAS = {
    "exp": lambda xp, x: xp.exp(x),
    "tanh": lambda xp, x: xp.tanh(x),
    "log": lambda xp, x: xp.log(x),
    "trunc": lambda xp, x: xp.trunc(x),
    "clip": lambda xp, x: xp.clip(x, -1, 6),
    "abs": lambda xp, x: xp.abs(-x),
    "comparisons": lambda xp, x: (x <= 0) * 1.0 + (x < 0.25) * 2.0 + (x == 6) * 4.0,
    "quotient": lambda xp, x: 3 / x,
}


@pytest.mark.parametrize("function", FORMULAS.values(), ids=FORMULAS)
def test_each_value_is_right_to_a_few_roundings(function):
    assert formula.translate(function, 1)
    with np.errstate(all="ignore"):
        wanted = function(np, X.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(ops.elementwise(function, X), wanted, rtol=1e-6, atol=1e-37)


def test_logarithms_of_every_magnitude():
    x = np.arange(1, 0x7F800000, 9973, dtype=np.int32).view(np.float32)  # from the smallest denormal up
    np.testing.assert_allclose(ops.elementwise(FORMULAS["log"], x), np.log(x.astype(np.float64)), rtol=3e-7)


@pytest.mark.parametrize(
    "kind, settings",
    [
        *((kind, "") for kind in ("Sigmoid", "TanH", "ELU", "BNLL", "AbsVal", "Swish", "Exp", "ReLU6")),
        ("ReLU6", "relu6_param { negative_slope: 0.1 }"),
        ("Clip", "clip_param { min: -1 max: 2 }"),
        ("Log", "log_param { shift: 40 }"),
        *(("Power", f"power_param {{ power: {power} shift: 40 }}") for power in (0, 1, 3, -2, 0.5)),
    ],
)
def test_large_activations(kind, settings):
    shape = (3, 19, 21, 23)
    layers = f"in Input > x {sketch.shaped(shape)}\n s Scale x > s\n it {kind} s > y {settings}"
    x, dy = 4 * np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    single, double = (sketch.net(layers, dtype=dtype) for dtype in ("float32", "float64"))
    for run in (lambda net: net.forward(x=x)["y"], lambda net: net.backward(y=dy)["x"]):
        np.testing.assert_allclose(run(single), run(double), rtol=1e-5, atol=2e-5)


def operands(rng):
    """Three arrays that broadcast, in any memory order and with any steps."""
    rank = rng.integers(5)
    shape = [int(2 ** rng.uniform(0, 20 / rank)) for _ in range(rank)]
    arrays = []
    for _ in range(3):
        own = [n if rng.random() < 0.7 else 1 for n in shape][rng.integers(rank + 1) * rng.integers(2) :]
        order, steps = rng.permutation(len(own)), rng.choice([1, 1, 1, 1, 2, -1], len(own))
        x = rng.standard_normal([own[i] * abs(steps[i]) for i in order], np.float32)
        arrays.append(
            np.asarray(x).transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
        )
    return arrays


@pytest.mark.parametrize("seed", range(150))
def test_broadcasting_and_folding(seed):
    rng = np.random.default_rng(seed)
    a, b, c = operands(rng)
    wanted = a.astype(np.float64) * b + c
    np.testing.assert_allclose(ops.elementwise(product_plus, a, b, c), wanted, atol=1e-5)
    axes = tuple(axis for axis in range(wanted.ndim) if rng.random() < 0.5)
    found, scale = ops.total(product_plus, axes, a, b, c), (abs(a * b) + abs(c)).sum(axes, keepdims=True)
    assert found.shape == scale.shape
    assert (abs(found - wanted.sum(axes, keepdims=True)) <= 1e-5 * scale).all()
    a[a > 3] = np.nan
    for axis in range(a.ndim):
        np.testing.assert_array_equal(ops.largest(a, axis), a.max(axis, keepdims=True), strict=True)
