"""Each fast path against a naive float64 oracle, on random shapes and memory orders."""

import naive
import numpy as np
import pytest
from naive import assert_close

from minicaffe.backends import rules
from minicaffe.backends.cpu.convolution import costs, few_outputs, winograd
from minicaffe.backends.cpu.convolution import dispatch as convolution
from minicaffe.backends.cpu.convolution.padding import padded
from minicaffe.backends.cpu.elementwise.finishing import finish_for
from minicaffe.backends.cpu.elementwise.indexing import take_along
from minicaffe.backends.cpu.ops import CpuOps
from minicaffe.backends.cpu.products import gemm
from minicaffe.backends.cpu.runtime import memory, strided
from minicaffe.backends.epilogue import Epilogue
from minicaffe.backends.ops import Gate, Window

ops = CpuOps(np.dtype(np.float32))
seeds = pytest.mark.parametrize("seed", range(25))


def normal(rng, *shape):
    """Random values in a random memory order."""
    order = rng.permutation(len(shape)) if rng.random() < 0.7 else np.arange(len(shape))
    return rng.standard_normal([shape[i] for i in order], np.float32).transpose(np.argsort(order))


def draw(rng, low, high, count):
    return tuple(map(int, rng.integers(low, high + 1, count)))


def check_convolution(rng, images, inputs, outputs, groups, size, window):
    x = normal(rng, images, groups * inputs, *size)
    w = rng.standard_normal((groups * outputs, inputs, *window.kernel), np.float32)
    dy, bias = normal(rng, images, len(w), *window.positions(size)), normal(rng, len(w))
    if rng.random() < 0.5:  # as after a ReLU
        x[x < 0.3], dy[dy < 0.3] = 0, 0
    y, dx, dw = naive.convolution(x, w, dy, window, groups)
    cache = {}
    assert_close(ops.convolve(x, w, window, groups, cache=cache), y, 2e-5)
    y += bias.reshape(-1, *[1] * len(size))
    assert_close(
        ops.convolve(x, w, window, groups, bias, epilogue=Epilogue(slope=0.25), cache=cache),
        np.maximum(y, 0.25 * y),
        2e-5,
    )
    assert_close(ops.convolve_input_grad(dy, w, size, window, groups, cache=cache), dx, 2e-5)
    assert_close(ops.convolve_weight_grad(x, dy, window, groups), dw, 2e-5)
    bias = normal(rng, x.shape[1])  # as in Deconvolution
    dx += bias.reshape(-1, *[1] * len(size))
    found = ops.convolve_input_grad(
        dy, w, size, window, groups, bias, epilogue=Epilogue(slope=0.25), cache=cache
    )
    assert_close(found, np.maximum(dx, 0.25 * dx), 2e-5)


def random_window(rng, rank):
    window = Window(
        draw(rng, 1, 4, rank), draw(rng, 1, 3, rank), draw(rng, 0, 3, rank), draw(rng, 1, 2, rank)
    )
    return tuple(e + int(rng.integers(0, 24 // rank)) for e in window.extent), window


@pytest.mark.parametrize("seed", range(60))
def test_convolution_of_any_rank(seed):
    rng = np.random.default_rng(seed)
    counts = *draw(rng, 1, 3, 1), *draw(rng, 1, 90, 2), *draw(rng, 1, 2, 1)
    check_convolution(rng, *counts, *random_window(rng, (1, 2, 2, 3)[seed % 4]))


@seeds
def test_pointwise_convolution(seed):
    rng = np.random.default_rng(seed)
    window = Window((1, 1), draw(rng, 1, 2, 1) * 2, (0, 0), (1, 1))
    check_convolution(rng, 3, *draw(rng, 20, 300, 2), 1, draw(rng, 1, 30, 2), window)


@seeds
def test_depthwise_convolution(seed):
    rng = np.random.default_rng(seed)
    check_convolution(rng, 2, 1, 1 + seed % 2 * (seed % 5), *draw(rng, 2, 70, 1), *random_window(rng, 2))


@seeds
def test_convolution_with_fewer_places_than_outputs(seed):
    rng = np.random.default_rng(seed)
    kernel = draw(rng, 1, 1 + 3 * (seed % 3), 1 + seed % 2)
    window = Window(kernel, draw(rng, 1, 2, len(kernel)), (0,) * len(kernel), (1,) * len(kernel))
    size = tuple(k + extra for k, extra in zip(kernel, draw(rng, 0, 4, 2)))
    check_convolution(rng, 2, *draw(rng, 1, 40, 1), *draw(rng, 50, 200, 1), 1 + seed % 4 // 3, size, window)


@seeds
def test_convolution_with_few_outputs(seed):
    rng = np.random.default_rng(seed)
    outputs, kernel, stride, pad = 1 + seed % 4, draw(rng, 3, 6, 2), draw(rng, 1, 2, 2), draw(rng, 0, 3, 2)
    window, width = Window(kernel, stride, pad, (1 + seed % 2, 1)), 2 * int(rng.integers(6, 20))
    size = 12, (width - 1) * stride[1] + kernel[1] - 2 * pad[1] + seed % stride[1]
    assert few_outputs.pixels_together(window, 11, outputs, window.positions(size), False) > 1
    check_convolution(rng, 2, 11, outputs, 1, size, window)


@seeds
def test_convolution_in_narrow_groups(seed):
    rng = np.random.default_rng(seed)
    check_convolution(rng, 2, *draw(rng, 1, 5, 2), *draw(rng, 2, 24, 1), *random_window(rng, 1 + seed % 2))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("r, m", [(r, m) for r, tiles in costs.TILES.items() for m in tiles])
def test_winograd(r, m, seed, monkeypatch):
    rng = np.random.default_rng([seed, r, m])
    monkeypatch.setattr(convolution, "choose_tile", lambda *_, **__: m)
    stride, groups = ((1, 1), (1, 2), (3, 1))[seed % 3]
    kernel = r * stride - int(rng.integers(stride))
    window = Window((kernel,) * 2, (stride,) * 2, draw(rng, 0, kernel, 2), (1, 1))
    inputs, outputs = draw(rng, 16, 50, 2)
    check_convolution(rng, 2, inputs // stride, outputs, groups, draw(rng, kernel, kernel + 20, 2), window)


@pytest.mark.parametrize("seed", range(12))
def test_winograd_on_many_small_images(seed, monkeypatch):
    """Their input gradient is summed from overlapping tiles."""
    rng = np.random.default_rng(seed)
    (r, m), stride = ((5, 4), (3, 2), (4, 4))[seed % 3], 1 + (seed % 4 == 0)
    monkeypatch.setattr(convolution, "choose_tile", lambda *_, **__: m)
    window = Window((r * stride,) * 2, (stride,) * 2, draw(rng, 0, 1, 2), (1, 1))
    size = tuple(stride * (m * int(rng.integers(1, 3)) + r - 1) - 2 * p + stride - 1 for p in window.pad)
    check_convolution(rng, 97, *draw(rng, 16, 40, 2), 1 + (seed % 4 == 1), size, window)


@seeds
def test_winograd_sums_a_small_weight_gradient_in_parts(seed):
    rng, kernel = np.random.default_rng(seed), 3 + seed % 3
    window, size = Window((kernel,) * 2, (1, 1), draw(rng, 0, 2, 2), (1, 1)), draw(rng, 25, 40, 2)
    (inputs, outputs), groups = draw(rng, 24, 44, 2), 1 + seed % 4
    assert winograd.sums_in_cache(inputs, outputs)
    assert convolution.choose_tile(5, window.positions(size), window, inputs, outputs, groups, True) == 4
    check_convolution(rng, 5, inputs, outputs, groups, size, window)


def test_winograd_in_several_chunks():
    window, size = Window((3, 3), (1, 1), (1, 1), (1, 1)), (90, 101)
    assert convolution.choose_tile(3, size, window, 64, 80, 1)
    check_convolution(np.random.default_rng(0), 3, 64, 80, 1, size, window)


@seeds
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    m, k, n = (int(2 ** rng.uniform(0, 11)) for _ in range(3))
    a, b, bias = normal(rng, m, k), normal(rng, k, n), normal(rng, n)
    wanted = a.astype(np.float64) @ b
    assert_close(ops.matmul(a, b), wanted, 1e-5)
    assert_close(
        ops.matmul(a, b, bias, seed % 2 == 1, epilogue=Epilogue(slope=0.0)),
        np.maximum(wanted + bias, 0),
        1e-5,
    )


@pytest.mark.parametrize("rows", range(1, 17))
def test_a_few_rows_meet_weights_where_they_lie(rows):
    rng = np.random.default_rng(rows)
    x, w = (
        normal(rng, rows, 1024 + 17000 // rows),
        rng.standard_normal((37 + rows, 1024 + 17000 // rows), np.float32),
    )
    assert_close(ops.matmul(x, w.T), x.astype(np.float64) @ w.T, 1e-5)


@seeds
def test_copy_between_memory_orders(seed):
    rng = np.random.default_rng(seed)
    shape = draw(rng, 1, (20000, 300, 50, 20, 11)[seed % 5], seed % 5 + 1)
    source, target = normal(rng, *shape)[::-1], normal(rng, *shape)
    strided.copy(target, source)
    assert np.array_equal(target, source)


@pytest.mark.parametrize("dtype", [np.float32, np.uint16, np.uint8])
@pytest.mark.parametrize("planes", [2, 3, 4])
def test_a_few_planes_are_interleaved(planes, dtype):
    for rows, run in (1, 70001), (300, 58), (700, 9), (400, 16):  # as in a channel shuffle
        source = (
            np.random.default_rng(run).integers(256, size=(rows, planes, run)).astype(dtype).swapaxes(1, 2)
        )
        assert np.array_equal(strided.copied(source), source)
    source = (
        np.random.default_rng(0).integers(256, size=(2, planes, 37, 43)).astype(dtype).transpose(0, 2, 3, 1)
    )
    assert np.array_equal(padded(source, (1, 2), (39, 46)), np.pad(source, [(0, 0), (1, 1), (2, 1), (0, 0)]))


@seeds
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    kernel = draw(rng, 1, 4, 2)
    window = Window(kernel, draw(rng, 1, 3, 2), tuple(int(rng.integers(k)) for k in kernel), (1, 1))
    x = normal(rng, 2, *draw(rng, 1, 40, 1), *draw(rng, 4, 9, 2)).round()  # with ties
    size = window.positions(x.shape[2:])
    dy = normal(rng, *x.shape[:2], *size)
    y, winners = ops.max_pool(x, window, size)
    for found, wanted in zip(
        (y, ops.max_pool_grad(dy, winners, window, x.shape[2:])), naive.pooling(x, dy, window)
    ):
        assert_close(found, wanted, 1e-6)
    factors = rng.random(size) if seed % 2 else np.full(size, 0.25)
    found = ops.sum_pool(x, window, factors), ops.sum_pool_grad(dy, window, factors, x.shape[2:])
    for one, wanted in zip(found, naive.pooling(x, dy, window, factors)):
        assert_close(one, wanted, 1e-6)


@pytest.mark.parametrize("size", [(12, 12), (29, 14)])
def test_global_pooling_of_a_large_image(size):
    x, window = normal(np.random.default_rng(0), 2, 37, *size), Window(size, (3, 2), (0, 0), (1, 1))
    assert_close(ops.sum_pool(x, window, np.full((1, 1), 0.5)), x.sum((2, 3), float, keepdims=True) / 2, 2e-6)


@seeds
def test_taking_along_an_axis(seed):
    rng = np.random.default_rng(seed)
    x, index = normal(rng, *draw(rng, 16, 20, 4)), rng.integers(-3, 25, 31)
    for axis in memory.order_of(x)[:-1]:
        assert np.array_equal(take_along(x, index, axis), x.take(index, axis, mode="clip"))


@pytest.mark.parametrize("shape", [(3, 24, 30, 30), (2, 40, 21, 21), (5, 130, 7), (1, 16, 1, 1)])
def test_an_affine_map_with_scales_for_each_item(shape):
    rng, trailing = np.random.default_rng(0), (..., *[None] * (len(shape) - 2))
    x, scales, shift = normal(rng, *shape), normal(rng, *shape[:2]), normal(rng, shape[1])
    assert_close(ops.affine(x, scales, shift), x * scales[trailing].astype(float) + shift[trailing], 1e-6)


@seeds
def test_lrn(seed):
    rng = np.random.default_rng(seed)
    shape = (2, *draw(rng, 1, 100, 1), *draw(rng, 1, 12, 2))
    x, dy = normal(rng, *shape), normal(rng, *shape)
    settings = (2 * int(rng.integers(5)) + 1, 0.3, (0.75, 0.6)[seed % 2], 1.5)
    y, dx = naive.lrn(x, dy, *settings)
    assert_close(ops.lrn(x, *settings), y, 1e-6)
    assert_close(ops.lrn_grad(dy, x, *settings), dx, 1e-6)


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 21, 32, 33, 100, 1000, 9000])
@pytest.mark.parametrize("is_last", [True, False])
def test_softmax(classes, is_last):
    x = np.random.default_rng(classes).normal(-200, 5, (3, 5, 7, classes)).astype(np.float32)
    x[0, 0, 0, -1], x[0, 0, 1, 0], x[0, 0, 2, -1] = np.nan, np.inf, 1e30
    x[0, 0, 3, 1:] = -np.inf
    x = np.moveaxis(x, -1, 1) if is_last else np.moveaxis(x, -1, 1).copy()
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(1, keepdims=True).astype(np.float64))
    np.testing.assert_allclose(
        ops.softmax(x, 1), powers / powers.sum(1, keepdims=True), rtol=2e-6, atol=1e-30
    )


@seeds
def test_channel_arithmetic(seed):
    rng = np.random.default_rng(seed)
    shape = (3, *draw(rng, 1, 90, 1), *draw(rng, 2, 25, seed % 4))
    x, dy = normal(rng, *shape), normal(rng, *shape)
    a, b, c, d, e = (normal(rng, shape[1]) for _ in range(5))
    others = (0, *range(2, x.ndim))

    def spread(v):
        return v.reshape(-1, *[1] * (x.ndim - 2)).astype(np.float64)

    z = spread(d) * x + spread(e)
    dz, gate = np.where(z > 0, dy, 0.5 * dy), Gate(d, e, 0.5)
    assert_close(ops.affine(x, d, e, epilogue=Epilogue(slope=0.5)), np.maximum(z, 0.5 * z), 1e-6)
    assert_close(ops.affine_grad(dy, x, a, b, c, gate), spread(a) * dz + spread(b) * x + spread(c), 1e-6)
    assert_close(
        ops.affine_grad_sums(dy, x, a, gate), [dz.sum(others), (dz * (x - spread(a))).sum(others)], 1e-5
    )
    assert_close(ops.channel_sum(x), x.sum(others, np.float64), 1e-5)
    assert_close(ops.add(x, dy, Epilogue(slope=0.0)), np.maximum(x + dy, 0), 1e-6)
    assert_close(ops.rectify_grad(dy, x, 0.5), np.where(x > 0, dy, 0.5 * dy), 1e-6)
    far = x + 1000  # where a one-pass variance round zero would fail
    mean, variance = ops.moments(far)
    assert_close(mean, far.mean(others, np.float64), 1e-6)
    assert_close(variance, far.var(others, np.float64), 1e-5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rule", rules.HISTORY_LENGTH)
def test_update_kernel_follows_the_rule(rule, fused):
    rng = np.random.default_rng(rule)
    rows, depth, columns = *draw(rng, 200, 300, 1), *draw(rng, 1, 200, 1), *draw(rng, 400, 900, 1)
    a, b, w = normal(rng, rows, depth), normal(rng, depth, columns), normal(rng, rows, columns).copy()
    history = [rng.random(w.shape, np.float32) for _ in range(rules.HISTORY_LENGTH[rule])]
    settings = rules.Update(rule, rule % 2 == 1, 0.5, 0.1, 0.3, 0.9, 0.95, 1e-3)
    change, *new_history = rules.step(settings, w, a.astype(np.float64) @ b, history[0], history[-1])
    wanted = [w - change, change, *new_history[: len(history)]]
    gradient = ops.weight_grad(a, b) if fused else ops.matmul(a, b)
    assert isinstance(gradient, np.ndarray) != fused
    scale = np.array(settings.gradient_scale, np.float32)
    assert_close(ops.update(settings, np.ones(2), scale, w, gradient, history), wanted, 1e-5)


def test_winograd_gives_the_same_bits_in_stages_as_in_one_kernel(monkeypatch):
    rng, window = np.random.default_rng(0), Window((3, 3), (1, 1), (1, 1), (1, 1))
    x, w = normal(rng, 3, 70, 90, 101), rng.standard_normal((48, 70, 3, 3), np.float32)
    together = ops.convolve(x, w, window, 1)
    monkeypatch.setattr(winograd, "SMALL_WEIGHTS", 0)
    assert np.array_equal(ops.convolve(x, w, window, 1), together)


def rectified(rng, *shape):
    """Some rows and some columns are much sparser than others."""
    density = rng.uniform(0, 0.6) * rng.uniform(0, 1.5, (shape[0], 1)) * rng.uniform(0.5, 1.5, shape[1])
    x = normal(rng, *shape)
    x[rng.random(shape) > density] = 0
    return x


@seeds
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_skipping_zeros_changes_no_bit_of_a_product(seed, dtype):
    rng = np.random.default_rng(seed)
    m, k, n = (int(2 ** rng.uniform(low, 11)) for low in (3.5, 0, 6))
    a = rectified(rng, m, k).astype(dtype)
    b, bias, before = (rng.standard_normal(shape, dtype) for shape in ((k, n), n, (m, n)))
    right = gemm.pack(gemm.Matrices(b)) if seed % 2 else gemm.Matrices(b)
    product = a.astype(np.float64) @ b
    for options, wanted in (
        ({}, product),
        ({"add": True}, product + before),
        (
            {"finish": finish_for(Epilogue(slope=0.5), before, n, bias)},
            np.maximum(product + bias, (product + bias) / 2),
        ),
    ):
        skipping, whole = before.copy(), before.copy()
        gemm.multiply(gemm.Matrices(a), right, gemm.Matrices(skipping), **options)
        gemm.multiply(gemm.Matrices(a), right, gemm.Matrices(whole), **options, has_zeros=False)
        assert_close(skipping, wanted, 1e-5)
        assert np.array_equal(skipping, whole)


@seeds
def test_a_fused_update_skips_zeros(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = *draw(rng, 200, 300, 1), *draw(rng, 1, 256, 1), *draw(rng, 400, 13000, 1)
    a, b, w = rectified(rng, rows, depth), normal(rng, depth, columns), np.zeros((rows, columns), np.float32)
    settings = rules.Update(rules.SGD, False, 1, 0, 1, 0, 0, 0)
    change = ops.update(settings, np.ones(2), np.ones((), np.float32), w, ops.weight_grad(a, b), [w.copy()])[
        1
    ]
    assert_close(change, a.astype(np.float64) @ b, 1e-5)
