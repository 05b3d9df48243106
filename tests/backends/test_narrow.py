"""bfloat16, bytes and epilogues in each kernel, against float64 and against the same steps taken apart."""

import naive
import numpy as np
import pytest
from naive import assert_close, from_bfloat16, to_bfloat16

from minicaffe import int8
from minicaffe.backends.cpu.convolution import dispatch, winograd
from minicaffe.backends.cpu.ops import CpuOps
from minicaffe.backends.cpu.products.dot import HAS_SHORT_DOT
from minicaffe.backends.epilogue import BFLOAT16, BYTES, Epilogue, Grid
from minicaffe.backends.ops import Gate, Window

ops = CpuOps(np.dtype(np.float32))

CONVOLUTIONS = {  # images, a group's inputs and outputs, groups, size, kernel, stride, pad
    "pointwise": (2, 64, 96, 1, (9, 7), 1, 1, 0),
    "odd_channels": (3, 37, 41, 1, (8, 9), 3, 1, 1),
    "first_layer": (2, 3, 20, 1, (33, 40), 7, 2, 3),
    "one_channel": (2, 1, 5, 1, (12, 12), 5, 1, 0),
    "few_outputs": (2, 10, 3, 1, (9, 20), 5, 1, 2),
    "few_outputs_strided": (2, 3, 4, 1, (11, 80), 3, 2, 1),
    "few_pointwise_outputs": (1, 35, 2, 1, (7, 32), 1, 1, 0),
    "strided": (2, 16, 40, 1, (11, 12), 3, 2, 1),
    "skipped_pixels": (2, 32, 24, 1, (9, 10), 1, 2, 0),
    "long_sums": (1, 530, 35, 1, (5, 6), 3, 1, 1),
    "many_places": (3, 34, 66, 1, (23, 21), 1, 1, 0),
    "odd_groups": (2, 19, 18, 3, (7, 8), 2, 1, 1),
    "joined_groups": (2, 4, 4, 16, (9, 10), 3, 2, 1),
    "depthwise": (2, 1, 1, 37, (10, 16), 3, 1, 1),
    "depthwise_strided": (2, 1, 2, 8, (15, 17), 3, 2, 1),
    "three_axes": (2, 6, 7, 1, (4, 5, 6), 2, 1, 1),
}
convolutions = pytest.mark.parametrize("case", CONVOLUTIONS.values(), ids=list(CONVOLUTIONS))


def arranged(x, is_last):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_last else x


def sample(case):
    images, inputs, outputs, groups, size, kernel, stride, pad = case
    rng, window = np.random.default_rng(inputs), Window(*((n,) * len(size) for n in (kernel, stride, pad, 1)))
    shapes = (
        (images, groups * inputs, *size),
        (groups * outputs, inputs, *window.kernel),
        (images, groups * outputs, *window.positions(size)),
        groups * outputs,
    )
    x, w, dy, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return arranged(x, inputs > 3), w, arranged(dy, True), bias, window, groups


def test_floats_round_to_the_nearest_even_bfloat16():
    x = np.float32([1, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -3.140625, np.inf, 3.4e38, np.nan])
    wanted = [1, 1, 1 + 2**-6, 1 + 2**-7, -3.140625, np.inf, np.inf, np.nan]
    for count in 1, 9:
        found = ops.cast(ops.cast(np.tile(x, count), BFLOAT16), np.dtype(np.float32))
        np.testing.assert_array_equal(found, np.tile(wanted, count))


@pytest.mark.parametrize("zero_point", [0, 7, 128, 255])
def test_bytes_round_as_defined(zero_point):
    x = np.float32([*np.arange(-300, 300) / 4, np.inf, -np.inf, 1e30]).reshape(3, -1)
    q = ops.quantize(x, 0.5, zero_point)
    np.testing.assert_array_equal(q, np.clip(np.round(2.0 * x) + zero_point, 0, 255))
    np.testing.assert_array_equal(
        ops.dequantize(q, 0.3, zero_point), (q - np.float32(zero_point)) * np.float32(0.3)
    )


@convolutions
def test_convolution_in_bfloat16(case, monkeypatch):
    """Products of such numbers are exact, so the sums are as good as those of floats."""
    monkeypatch.setattr(dispatch, "choose_tile", lambda *_: 0)
    x, w, dy, _, window, groups = sample(case)
    x, dy, w = to_bfloat16(x), to_bfloat16(dy), from_bfloat16(to_bfloat16(w))
    y, dx, dw = naive.convolution(from_bfloat16(x), w, from_bfloat16(dy), window, groups)
    assert_close(ops.convolve(x, w, window, groups), y, 2e-5)
    assert_close(ops.convolve_input_grad(dy, w, x.shape[2:], window, groups), dx, 2e-5)
    assert_close(ops.convolve_weight_grad(x, dy, window, groups), dw, 2e-5)


@pytest.mark.parametrize("case", [(2, 20, 24, 1, (30, 27), 3, 1, 1), (1, 80, 70, 1, (6, 7), 3, 1, 1)])
def test_winograd_reads_and_writes_bfloat16(case, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_tile", lambda *_: 4)
    x, w, dy, _, window, groups = sample(case)
    x, dy = to_bfloat16(x), to_bfloat16(dy)
    y, dx, dw = naive.convolution(from_bfloat16(x), w, from_bfloat16(dy), window, groups)
    narrow = Epilogue(dtype=BFLOAT16)
    assert_close(from_bfloat16(ops.convolve(x, w, window, groups, epilogue=narrow)), y, 2**-8)
    assert_close(
        from_bfloat16(ops.convolve_input_grad(dy, w, x.shape[2:], window, 1, epilogue=narrow)), dx, 2**-8
    )
    assert_close(ops.convolve_weight_grad(x, dy, window, groups), dw, 2e-5)


@convolutions
@pytest.mark.parametrize("zero_point", [0, 131])
def test_convolution_in_integers(case, zero_point):
    x, w, dy, bias, window, groups = sample(case)
    q = np.clip(x * 150 + 128, 0, 255).astype(
        np.uint8
    )  # many are 255, where x86's own product would saturate
    w = np.clip(w, -1, 1)
    y = naive.convolution((q - float(zero_point)) * 0.25, int8.round_weights(np, w, 0), dy, window, groups)[0]
    found = ops.convolve(q, w, window, groups, bias, epilogue=Epilogue(Grid(0.25, zero_point)))
    assert_close(found, y + bias.reshape(-1, *[1] * (y.ndim - 2)), 1e-6)


WHOLE_TILES = {
    "in_one_kernel": (3, 34, 70, 1, (30, 27), 3, 1, 1),
    "in_stages": (1, 96, 64, 1, (7, 6), 3, 1, 1),
    "long_sums": (1, 1100, 32, 1, (5, 9), 3, 1, 2),
    "groups": (2, 32, 48, 2, (19, 21), 3, 1, 0),
}


@pytest.fixture
def whole_tiles(monkeypatch):
    """Makes Winograd's algorithm the choice for bytes, and lists its calls."""
    if not HAS_SHORT_DOT:
        pytest.skip("this processor multiplies bytes directly")
    calls, forward = [], winograd.forward_in_integers
    monkeypatch.setattr(dispatch, "pays_in_integers", lambda *_: True)
    monkeypatch.setattr(winograd, "forward_in_integers", lambda *args: calls.append(args) or forward(*args))
    return calls


@pytest.mark.parametrize("case", WHOLE_TILES.values(), ids=list(WHOLE_TILES))
def test_winograd_in_integers_gives_the_bits_of_the_direct_product(case, whole_tiles):
    x, w, addend, bias, window, groups = sample(case)
    q, w = np.clip(x * 400 + 128, 0, 255).astype(np.uint8), w**3
    for epilogue in (
        Epilogue(Grid(0.25, 131)),
        Epilogue(Grid(0.01, 0), addend, slope=bias, bounds=(-40, 90), dtype=BYTES, grid=Grid(0.5, 80)),
    ):
        wanted = ops.convolve(q, w, window, groups, bias, exact=True, epilogue=epilogue)
        found = ops.convolve(q, w, window, groups, bias, epilogue=epilogue, cache={})
        np.testing.assert_array_equal(found, wanted)
    assert len(whole_tiles) == 2


@pytest.mark.parametrize("inputs, calls", [(114, 1), (116, 0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_winograd_in_integers_is_left_out_where_a_sum_could_overflow(inputs, calls, sign, whole_tiles):
    """9 x 114 x 127 x 255 is just below 2 ** 25."""
    q, w = np.full((1, inputs, 8, 8), 255, np.uint8), np.full((32, inputs, 3, 3), sign * 127, np.float32)
    window = Window((3, 3), (1, 1), (0, 0), (1, 1))
    found = ops.convolve(q, w, window, 1, epilogue=Epilogue(Grid(1.0, 0)), cache={})
    np.testing.assert_array_equal(found, np.float32(sign * 9 * inputs * 127 * 255))
    assert len(whole_tiles) == calls


@pytest.mark.parametrize("rows, depth, columns", [(1, 4500, 70), (20, 33, 10), (7, 64, 300), (9, 4200, 130)])
@pytest.mark.parametrize("order", "CF")
def test_narrow_matmul(rows, depth, columns, order):
    rng = np.random.default_rng(rows)
    a, b = rng.standard_normal((rows, depth), np.float32), rng.standard_normal((depth, columns), np.float32)
    b, q = np.asarray(b, order=order), rng.integers(256, size=a.shape, dtype=np.uint8)
    wanted = from_bfloat16(to_bfloat16(a)).astype(float) @ from_bfloat16(to_bfloat16(b))
    assert_close(ops.matmul(to_bfloat16(a), b), wanted, 1e-5)
    found = ops.matmul(q, b, epilogue=Epilogue(Grid(0.5, 9)))
    assert_close(found, (q - 9.0) * 0.5 @ int8.round_weights(np, b, 1), 1e-6)


@pytest.mark.parametrize(
    "name", ["many_places", "long_sums", "joined_groups", "depthwise", "winograd", "few_outputs"]
)
def test_an_epilogue_gives_the_bits_of_its_steps(name, monkeypatch):
    monkeypatch.setattr(dispatch, "choose_tile", lambda *_: 4 * (name == "winograd"))
    x, w, addend, bias, window, groups = sample(CONVOLUTIONS.get(name, (2, 20, 24, 1, (30, 27), 3, 1, 1)))
    y, slopes = ops.convolve(x, w, window, groups, bias), bias / 4
    z = np.where(y + addend > 0, y + addend, (y + addend) * slopes[:, None, None])
    swish = np.clip(y * np.float32(1 / 6) + np.float32(0.5), 0, 1) * y
    for epilogue, wanted in (
        (Epilogue(addend=addend, slope=slopes), z),
        (Epilogue(addend=addend, slope=slopes, bounds=(-1, 2)), np.clip(z, -1, 2)),
        (Epilogue(hard_swish=(1 / 6, 0.5, 1, 1)), swish),
    ):
        np.testing.assert_array_equal(ops.convolve(x, w, window, groups, bias, epilogue=epilogue), wanted)
    whole = arranged(np.zeros((len(y), len(w) + 8, *y.shape[2:]), np.float32), True)
    ops.convolve(x, w, window, groups, bias, epilogue=Epilogue(into=(whole, 3)))
    np.testing.assert_array_equal(whole, np.pad(y, [(0, 0), (3, 5), (0, 0), (0, 0)]))


@pytest.mark.parametrize("name", ["pointwise", "depthwise"])
def test_an_epilogue_adds_bytes_and_gives_bytes(name):
    x, w, other, bias, window, groups = sample(CONVOLUTIONS[name])
    q, skip, given = ops.quantize(x, 0.02, 120), ops.quantize(other, 0.03, 99), Epilogue(Grid(0.02, 120))
    total = ops.convolve(q, w, window, groups, bias, epilogue=given) + (skip - np.float32(99)) * np.float32(
        0.03
    )
    for grid in Grid(0.1, 0), Grid(0.1, 33):
        steps = given._replace(addend=skip, addend_grid=Grid(0.03, 99), slope=0.0, dtype=BYTES, grid=grid)
        found = ops.convolve(q, w, window, groups, bias, epilogue=steps)
        np.testing.assert_array_equal(found, int8.quantize(np, np.maximum(total, 0), *grid))


@pytest.mark.parametrize("channels", [5, 70])
def test_windows_and_channel_arithmetic_on_narrow_images(channels):
    rng, window = np.random.default_rng(0), Window((3, 3), (2, 2), (1, 1), (1, 1))
    x, dy = (to_bfloat16(rng.standard_normal((3, channels, 19, 21), np.float32) - 1) for _ in range(2))
    (a, b, c), size = rng.standard_normal((3, channels), np.float32), window.positions(x.shape[2:])
    for name, arguments in (
        ("max_pool_values", (x, window, size)),
        ("sum_pool", (x, window, np.full(size, 0.5))),
        ("affine", (x, a, b)),
        ("affine_grad", (dy, x, a, b, c, Gate(c, a, 0.5))),
        ("affine_grad_sums", (dy, x, a, Gate(c, a, 0.5))),
        ("rectify_grad", (dy, x, 0.25)),
        ("moments", (x,)),
    ):
        floats = [from_bfloat16(given) if given is x or given is dy else given for given in arguments]
        found = np.asarray(getattr(ops, name)(*arguments))
        assert_close(
            from_bfloat16(found) if found.dtype == BFLOAT16 else found, getattr(ops, name)(*floats), 1e-6
        )
    q = rng.integers(256, size=x.shape, dtype=np.uint8)
    wanted = naive.pooling(q.astype(float), np.zeros((3, channels, *size)), window)[0]
    np.testing.assert_array_equal(ops.max_pool_values(q, window, size), wanted)
