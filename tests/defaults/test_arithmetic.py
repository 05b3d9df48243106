"""Inputs that are not random: flat, sparse, offset and non-finite ones."""

import naive
import numpy as np
import pytest
import sketch
from runs import run

import minicaffe
from minicaffe.backends.cpu.convolution import dispatch, winograd
from minicaffe.backends.cpu.products import dense, gemm
from minicaffe.backends.epilogue import Epilogue
from minicaffe.backends.ops import Window

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def assert_same_specials(found, wanted):
    """NaN and each infinity in the same places, and the finite values close."""
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(np.where(np.isfinite(found), 0, found), np.where(finite, 0, wanted))
    naive.assert_close(found[finite], wanted[finite], 2e-5)


def spoilt(rng, shape, count):
    values = rng.standard_normal(shape, np.float32)
    values.flat[rng.integers(values.size, size=count)] = rng.choice([np.nan, np.inf, -np.inf], count)
    return values


CONVOLUTIONS = {  # images, a group's inputs and outputs, groups, size, kernel, stride, pad; Winograd's tile
    "tiles_of_2": (2, 16, 16, 1, (11, 14), 3, 1, 1, 2),
    "tiles_of_4": (2, 16, 24, 2, (30, 27), 3, 1, 0, 4),
    "tiles_of_6": (1, 20, 16, 1, (40, 33), 3, 1, 1, 6),
    "kernel_5": (2, 16, 16, 1, (26, 29), 5, 1, 2, 4),
    "overlapping_tiles": (97, 16, 16, 1, (8, 8), 5, 1, 0, 4),
    "folded_stride": (2, 3, 16, 1, (63, 70), 11, 4, 2, 4),
    "folded_without_tiles": (2, 3, 16, 1, (15, 14), 3, 2, 1, 0),
    "few_outputs": (2, 8, 3, 1, (9, 20), 3, 1, 1, 0),
    "joined_groups": (2, 4, 4, 8, (9, 10), 3, 2, 1, 0),
    "joined_groups_in_tiles": (2, 4, 4, 16, (17, 22), 3, 1, 1, 4),
    "joined_groups_on_one_axis": (2, 2, 3, 4, (30,), 3, 1, 1, 0),
    "joined_groups_on_three_axes": (2, 1, 1, 6, (5, 6, 7), 2, 1, 0, 0),
    "groups_on_four_axes": (1, 2, 2, 4, (3, 4, 3, 4), 2, 1, 0, 0),
    "depthwise": (2, 1, 2, 20, (9, 10), 3, 1, 1, 0),
}


@pytest.mark.parametrize("case", CONVOLUTIONS.values(), ids=list(CONVOLUTIONS))
def test_nan_and_infinity_stay_in_their_receptive_field_and_group(case, monkeypatch):
    images, inputs, outputs, groups, size, kernel, stride, pad, tile = case
    monkeypatch.setattr(dispatch, "choose_tile", lambda *_, **__: tile)
    window = Window(*((n,) * len(size) for n in (kernel, stride, pad, 1)))
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = spoilt(rng, (images, groups * inputs, *size), 3 * images)
        dy = spoilt(rng, (images, groups * outputs, *window.positions(size)), 3 * images)
        w = rng.standard_normal((groups * outputs, inputs, *window.kernel), np.float32)
        bias = rng.standard_normal(len(w), np.float32)
        y, dx, _ = naive.convolution(x, w, dy, window, groups)
        y += bias.reshape(-1, *[1] * len(size))
        assert_same_specials(dispatch.forward(x, w, window, groups, {}, bias), y)
        for slope in 0.0, 0.25:
            rectified = np.maximum(y, 0) + slope * np.minimum(y, 0)
            assert_same_specials(
                dispatch.forward(x, w, window, groups, {}, bias, Epilogue(slope=slope)), rectified
            )
        assert_same_specials(dispatch.input_grad(dy, w, size, window, groups, {}), dx)
        bias = rng.standard_normal(x.shape[1], np.float32)
        dx += bias.reshape(-1, *[1] * len(size))
        found = dispatch.input_grad(dy, w, size, window, groups, {}, bias, Epilogue(slope=0.25))
        assert_same_specials(found, np.maximum(dx, 0) + 0.25 * np.minimum(dx, 0))


def test_a_nan_that_comes_in_a_later_pass_is_contained_too():
    net = sketch.net(
        f"in Input > x {sketch.shaped((1, 64, 40, 40))}\n c Convolution x > y {sketch.conv(64, 3)}"
    )
    x = np.ones((1, 64, 40, 40), np.float32)
    for _ in range(4):
        net.forward(x=x)
    x[0, 5, 20, 21] = np.nan
    assert np.argwhere(np.isnan(net.forward(x=x)["y"][0, 0])).tolist() == [
        [row, column] for row in (18, 19, 20) for column in (19, 20, 21)
    ]


@pytest.mark.parametrize("rows", [1, 3, 40, 100])
@pytest.mark.parametrize("form", ["packed", "by_rows", "by_columns"])
def test_zero_times_infinity_is_nan_however_sparse_the_input(rows, form):
    rng = np.random.default_rng(rows)
    a = rng.standard_normal((rows, 301), np.float32) * (rng.random((rows, 301)) < 0.1)
    b = spoilt(rng, (301, 300), 12)
    a[:, -1], b[-1, 7] = 1, np.inf
    found = np.empty((rows, 300), np.float32)
    if form == "packed":
        gemm.multiply(gemm.Matrices(a), gemm.pack(gemm.Matrices(b)), gemm.Matrices(found))
    else:
        found = dense.matmul(a, b if form == "by_rows" else np.asfortranarray(b))
    assert_same_specials(found, (a[:, :, None].astype(float) * b).sum(1))


def test_one_switch_turns_winograd_off(monkeypatch, tmp_path):
    calls, forward = [], winograd._Tiling.transform
    monkeypatch.setattr(winograd._Tiling, "transform", lambda *a, **k: calls.append(1) or forward(*a, **k))
    layers = f"in Input > x {sketch.shaped((1, 64, 40, 40))}\n c Convolution x > y {sketch.conv(64, 3)}"
    (tmp_path / "net.prototxt").write_text(sketch.text(layers))
    run("minicaffe time net.prototxt --iterations 1 --no-winograd")
    x = np.zeros((1, 64, 40, 40), np.float32)
    x[..., ::9, ::9] = 1e3
    minicaffe.set_winograd(False)
    try:
        net = sketch.net(layers)
        y = net.forward(x=x)["y"]
    finally:
        minicaffe.set_winograd(True)
    assert not calls
    np.testing.assert_array_equal(y[0, :, 1, 1], net.params["c"][1].data)  # this window holds only zeros
    sketch.net(layers).forward(x=x)
    assert calls


# Added one by one in float32, a million tenths are 1% off.
TENTH, SIDE = float(np.float32(0.1)), 1024
PLANE, COUNT = (1, 1, SIDE, SIDE), SIDE * SIDE
ONES = "weight_filler { value: 1 }"
SUMS = {  # a layer and its input; then, for tenths in x and ones in y's diff: y, and each parameter's diff
    "global_average": ("Pooling", "pooling_param { pool: AVE global_pooling: true }", PLANE, TENTH, []),
    "global_average_of_a_line": (
        "Pooling", "pooling_param { pool: AVE global_pooling: true }", (1, 2, 1, COUNT), TENTH, [],
    ),
    "big_windows": ("Pooling", "pooling_param { pool: AVE kernel_size: 512 stride: 512 }", PLANE, TENTH, []),
    "pyramid": ("SPP", "spp_param { pool: AVE pyramid_height: 2 }", PLANE, TENTH, []),
    "sum": ("Reduction", "reduction_param { axis: 1 }", (2, COUNT), TENTH * COUNT, []),
    "sum_of_squares": ("Reduction", "reduction_param { operation: SUMSQ }", PLANE, TENTH**2 * COUNT, []),
    "softmax": ("Softmax", "", (1, COUNT, 2), 1 / COUNT, []),
    "dot": ("InnerProduct", f"inner_product_param {{ num_output: 2 {ONES} }}", PLANE, TENTH * COUNT, []),
    "transposed_dot": (
        "InnerProduct", f"inner_product_param {{ num_output: 2 transpose: true {ONES} }}", PLANE,
        TENTH * COUNT, [],
    ),
    "many_rows": (
        "InnerProduct", f"inner_product_param {{ num_output: 2 {ONES} }}", (COUNT, 2), 2 * TENTH,
        [TENTH * TENTH * COUNT, TENTH * COUNT],
    ),
    "convolution": (
        "Convolution", f"convolution_param {{ num_output: 2 kernel_size: 1 {ONES} }}", PLANE, TENTH,
        [TENTH * TENTH * COUNT, TENTH * COUNT],
    ),
    "depthwise": (
        "Convolution", f"convolution_param {{ num_output: 2 group: 2 kernel_size: 1 {ONES} }}",
        (1, 2, SIDE, SIDE), TENTH, [TENTH * TENTH * COUNT, TENTH * COUNT],
    ),
    "huge_depthwise_kernel": (
        "Convolution", f"convolution_param {{ num_output: 2 group: 2 kernel_size: 512 {ONES} }}",
        (1, 2, 512, 512), TENTH * 512 * 512, [],
    ),
    "scale": (
        "Scale", "scale_param { bias_term: true }", (1, 3, SIDE, SIDE), TENTH,
        [TENTH * TENTH * COUNT, TENTH * COUNT],
    ),
    "bias": ("Bias", "", (COUNT, 3), TENTH, [TENTH * COUNT]),
    "normalize": ("Normalize", "", (1, 2, SIDE, SIDE), (2 * COUNT) ** -0.5, []),
}  # fmt: skip


@pytest.mark.parametrize("kind, settings, shape, top, diffs", SUMS.values(), ids=list(SUMS))
def test_long_sums_of_flat_values_do_not_drift(kind, settings, shape, top, diffs):
    net = sketch.net(f"in Input > x {sketch.shaped(shape)}\n it {kind} x > y {settings}")
    y = net.forward(x=np.full(shape, TENTH, np.float32))["y"]
    np.testing.assert_allclose(y, top, rtol=5e-5)
    if diffs:
        net.backward(y=np.full(y.shape, TENTH, np.float32))
    for blob, wanted in zip(net.params.get("it", ()), diffs):
        np.testing.assert_allclose(blob.diff, wanted, rtol=5e-5)


@pytest.mark.parametrize("kind", ["MVN", "BatchNorm"])
@pytest.mark.parametrize("shape", [(1, 3, SIDE, SIDE), (4, 40, 50, 50)])
def test_statistics_survive_a_large_offset(kind, shape):
    """A checkerboard of 999 and 1001 has mean 1000 and variance 1."""
    signs = np.broadcast_to(1 - 2 * (np.indices(shape[2:]).sum(0) % 2), shape)
    net = sketch.net(f"in Input > x {sketch.shaped(shape)}\n it {kind} x > y", minicaffe.TRAIN)
    np.testing.assert_allclose(net.forward(x=1000.0 + signs)["y"], signs, atol=1e-3)


@pytest.mark.parametrize(
    "kind, truth, each",
    [("EuclideanLoss", 0, TENTH**2 / 2), ("SigmoidCrossEntropyLoss", 0, np.log1p(np.exp(TENTH)))],
)
def test_a_loss_over_many_values_does_not_drift(kind, truth, each):
    net = sketch.net(f"in Input > x,t {sketch.shaped((COUNT, 2))}\n it {kind} x,t > y")
    y = net.forward(x=np.full((COUNT, 2), TENTH), t=np.full((COUNT, 2), truth))["y"]
    assert y == pytest.approx(2 * each, rel=5e-5)


@pytest.mark.parametrize("kernel, stride, pad", [(40, 17, 0), (33, 33, 9), (50, 7, 0)])
def test_large_windows_keep_their_places_and_divisors(kernel, stride, pad):
    x = np.random.default_rng(0).standard_normal((2, 3, 50, 71), np.float32)
    settings = f"pooling_param {{ pool: AVE kernel_size: {kernel} stride: {stride} pad: {pad} }}"
    y = sketch.net(f"in Input > x {sketch.shaped(x.shape)}\n it Pooling x > y {settings}").forward(x=x)["y"]
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    for row, column in np.ndindex(y.shape[2:]):
        window = padded[:, :, row * stride :, column * stride :][:, :, :kernel, :kernel]
        np.testing.assert_allclose(y[:, :, row, column], window.mean((2, 3)), atol=1e-6)


def test_the_gradient_of_a_very_common_index_does_not_drift():
    layer = "it Embed x > y embed_param { input_dim: 2 num_output: 3 }"
    net = sketch.net(f"in Input > x {sketch.shaped((COUNT,))}\n{layer}")
    net.forward(x=np.arange(COUNT) < 5)
    net.backward(y=np.full((COUNT, 3), TENTH))
    weights, bias = (blob.diff for blob in net.params["it"])
    np.testing.assert_allclose(weights, TENTH * np.repeat([[COUNT - 5], [5]], 3, axis=1), rtol=5e-5)
    np.testing.assert_allclose(bias, TENTH * COUNT, rtol=5e-5)
