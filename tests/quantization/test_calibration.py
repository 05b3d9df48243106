"""Where the roundings go, and what each part of calibration gains."""

import math

import numpy as np
import pytest
from int8_nets import MIXED, build, conv, dense, error, forward, layer, noise, source
from numpy.testing import assert_allclose, assert_array_equal

from minicaffe import CaffeError
from minicaffe.quantization import quantize_all, quantize_net
from minicaffe.quantization.ranges import Histogram


def specs(model):
    return {spec.name: spec for spec in model.net.layer}


def nearest(weights):
    steps = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / 127
    return np.rint(weights / steps) * steps


def test_each_blob_that_a_product_reads_is_rounded_once_after_its_activation():
    net, x = build(MIXED), noise(64, 3, 8, 8)
    before = [blob.data.copy() for blobs in net.params.values() for blob in blobs]
    result = quantize_net(net, [{"data": x}], math.inf)
    names = """data data_int8 stem stem_ReLU stem_int8 inner inner_ReLU inner_int8 branch sum sum_ReLU
        sum_int8 depthwise depthwise_ReLU6 depthwise_int8 left left_ReLU right right_HardSwish both pool
        pool_int8 fc prob"""
    layers = specs(result.model)
    assert list(layers) == names.split()
    assert [x.top for x in layers.values() if x.type == "Quantize" and x.top != x.bottom] == [["data_int8"]]
    assert [layers[f"{name}_int8"].quantize_param.zero_point for name in ("stem", "inner", "sum")] == [0] * 3
    assert (len(result.layers), result.share, result.judged) == (7, 1, ["fc"])
    other = noise(16, 3, 8, 8, seed=1)
    assert 0 < error(forward(result.model.load(), other, "fc"), forward(net, other, "fc")) < 0.04
    for blob, values in zip((blob for blobs in net.params.values() for blob in blobs), before, strict=True):
        assert_array_equal(blob.data, values)


def test_a_range_gives_up_outliers_where_that_lowers_the_error():
    # For a Laplace distribution the squared error is 2 exp(-a) + (2 a / 255)^2 / 12, which is least at 9.9.
    values = np.random.default_rng(0).laplace(size=(16, 1 << 18))
    histogram = Histogram(-40, 40, len(values))
    for part in values:
        histogram.add(part)
    scale, zero_point = histogram.best_grid()
    assert scale * 255 / 2 == pytest.approx(9.9, rel=0.1) and abs(zero_point - 128) < 12


def test_pixels_keep_their_own_levels():
    x = np.random.default_rng(0).exponential(30, (8, 1, 16, 16)).clip(0, 255).round().astype(np.float32)
    x[0, 0, 0, 0] = 255
    grid = specs(quantize_all(build(source(1, 16, 16) + conv("c", "data")), [{"data": x}]))["data_int8"]
    assert (grid.quantize_param.scale, grid.quantize_param.zero_point) == (1, 0)


def test_samples_of_zeros_and_filters_of_zeros_give_a_finite_net():
    net = build(source(2, 4, 4) + conv("a", "data", then="ReLU") + conv("b", "a"))
    net.params["b"][0].data[0], net.params["b"][1].data[...] = 0, 3
    x = np.zeros((2, 2, 4, 4), np.float32)
    assert_allclose(forward(quantize_all(net, [{"data": x}]).load(), x, "b"), 3, rtol=0.01)


def test_biases_make_up_for_the_mean_of_the_errors():
    net, x = build(source(400) + dense("fc", "data")), noise(200, 400) * 0.1 + 3
    weights = net.params["fc"][0].data
    weights[...], weights[:, 0] = 0.4, 127  # rounding loses all but the first, and so 480 of each sum
    gaps = forward(quantize_all(net, [{"data": x}]).load(), x, "fc") - forward(net, x, "fc")
    assert np.abs(gaps.mean(0)).max() < 0.02


@pytest.mark.parametrize("activation", ["ReLU", "ReLU6", "PReLU"])
def test_a_faint_channel_survives_before_a_depthwise_layer(activation):
    net = build(source(2, 8, 8) + conv("a", "data", 2, then=activation) + conv("b", "a", 4, more="group: 2"))
    net.params["a"][0].data[1] /= 200  # it would have about one level of the 256
    net.params["b"][0].data[2:] *= 200
    x = noise(32, 2, 8, 8)
    assert error(forward(quantize_all(net, [{"data": x}]).load(), x, "b"), forward(net, x, "b")) < 0.025


@pytest.mark.parametrize("more", ["", "stride: 2 dilation: 2 group: 3"])
def test_rounding_errors_cancel_on_a_smooth_picture(more):
    text = source(3, 12, 12) + conv("c", "data", 12, 5, more)
    net, plain, tuned = build(text), build(text), build(text)
    x = noise(64, 3, 1, 1) + 0.02 * noise(64, 3, 12, 12, seed=1)
    plain.params["c"][0].data[...] = nearest(net.params["c"][0].data)
    weights = quantize_all(net, [{"data": x}]).load().params["c"][0].data
    assert_allclose(weights, nearest(weights), atol=1e-6)
    tuned.params["c"][0].data[...] = weights
    wanted = forward(net, x, "c")
    assert error(forward(tuned, x, "c"), wanted) < 0.75 * error(forward(plain, x, "c"), wanted)


def test_a_max_pool_keeps_the_grid_of_its_bottom():
    text = source(2, 8, 8) + conv("a", "data") + conv("b", "a")
    text += layer("Pooling", "p", "a", "pooling_param { kernel_size: 4 stride: 4 }") + conv("c", "p")
    layers = specs(quantize_all(build(text), [{"data": noise(8, 2, 8, 8)}]))
    assert layers["p_int8"].quantize_param == layers["a_int8"].quantize_param


def frail():
    """Its layer "b" reads faint values beside loud ones, which it ignores."""
    net = build(source(6) + dense("a", "data", 6) + dense("b", "a", 6) + dense("c", "b") + dense("d", "a"))
    net.params["a"][0].data[0] *= 1000
    net.params["b"][0].data[:, 0] = 0
    return net, noise(64, 6)


def test_the_layer_that_suffers_stays_in_float32_and_reads_exact_values():
    net, x = frail()
    result = quantize_net(net, [{"data": x}])
    assert (list(result.kept), result.layers) == (["b"], ["a", "c", "d"]) and result.kept["b"] > 0.5
    layers = specs(result.model)
    assert (layers["b"].bottom, layers["d"].bottom) == (["a"], ["a_int8"])
    assert result.share == pytest.approx((36 + 30 + 30) / (36 + 36 + 30 + 30))
    assert error(forward(result.model.load(), x, "c"), forward(net, x, "c")) < 0.03
    assert error(forward(quantize_all(net, [{"data": x}]).load(), x, "c"), forward(net, x, "c")) > 0.3


def test_a_net_is_judged_by_what_its_last_layer_picks_from():
    net = build(source(6) + dense("fc", "data") + layer("Softmax", "p", "fc") + layer("ArgMax", "best", "p"))
    result = quantize_net(net, [{"data": noise(32, 6)}], keep=[])
    assert (result.judged, result.model.outputs) == (["fc"], ["best"])


def test_layers_that_share_weights_each_get_their_own():
    tied = 'param { name: "w" } param { name: "b" } inner_product_param'
    text = (source(5) + dense("a", "data") + dense("b", "a")).replace("inner_product_param", tied)
    net, x = build(text), noise(32, 5)
    quantized = quantize_net(net, [{"data": x}], keep=["a"]).model.load()
    assert_array_equal(quantized.params["a"][0].data, net.params["a"][0].data)
    assert error(forward(quantized, x, "b"), forward(net, x, "b")) < 0.02


@pytest.mark.parametrize(
    "batches, options, fault",
    [
        ([], {}, "no samples"),
        ([noise(2, 6)], {}, 'a dict with an array for each of the net\'s inputs: "data"'),
        ([{"data": noise(2, 7)}], {}, 'layer "a"'),
        ([{"data": noise(2, 6) * np.nan}], {}, 'the blob "data" holds NaN'),
        ([{"data": noise(9, 6)}], {"keep": ["aa"]}, 'no layer "aa"'),
        ([{"data": noise(9, 6)}], {"keep": ["data"]}, "no weights to keep"),
        (
            [{"data": noise(9, 6)}],
            {"keep": list("abcd")},
            "no Convolution or InnerProduct to quantize, but those",
        ),
        ([{"data": noise(9, 6)}], {"tolerance": math.nan}, "must be above 0"),
        ([{"data": noise(9, 6)}], {"tolerance": 1e-9}, "every layer by itself"),
    ],
)
def test_faults_are_named(batches, options, fault):
    with pytest.raises(CaffeError, match=fault):
        quantize_net(frail()[0], batches, **options)
