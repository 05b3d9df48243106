"""Quantize, int8 weights and their files, against hand calculation."""

import numpy as np
import pytest
from int8_nets import build, conv, forward, layer, noise, source
from layer_nets import one_layer_text, run_layer, top_of
from numpy.testing import assert_allclose, assert_array_equal

import minicaffe
from minicaffe import CaffeError
from minicaffe.formats.prototxt import parse_net
from minicaffe.formats.weights import read_weights
from minicaffe.proto.caffe_pb2 import NetParameter

GRID = "quantize_param { scale: 0.5 zero_point: 4 }"  # from -2 to 125.5
X = [-np.inf, -2.3, -2.2, -0.75, -0.25, 0, 0.26, 0.75, 1.25, 125.7, 125.8, 1e30]
# Steps of 1 and 1/4, and a filter of zeros.
WEIGHTS = np.array([[127, -2.4, 0.6], [0.3, -31.75, 0.1], [0, 0, 0]], np.float32)
ROUNDED = np.array([[127, -2, 1], [0.25, -31.75, 0], [0, 0, 0]], np.float32)
PRODUCTS = {
    "dense": ("InnerProduct", "inner_product_param { num_output: 3 %s }", (3, 3), lambda w: w),
    "transposed": (
        "InnerProduct",
        "inner_product_param { num_output: 3 transpose: true %s }",
        (3, 3),
        np.transpose,
    ),
    "convolution": (
        "Convolution",
        "convolution_param { num_output: 3 kernel_size: 1 %s }",
        (3, 3, 1, 1),
        lambda w: w[..., None, None],
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_go_to_the_nearest_step_with_ties_to_even(dtype):
    wanted = [-2, -2, -2, -1, 0, 0, 0.5, 1, 1, 125.5, 125.5, 125.5]
    assert_array_equal(top_of("Quantize", GRID, X, dtype=dtype), np.array(wanted, dtype), strict=True)


def test_the_gradient_passes_where_nothing_was_clipped():
    net = run_layer("Quantize", GRID, X, first="y0")
    found = net.backward(y0=np.full(len(X), 3))["x0"]
    assert found.tolist() == [0, 0, 3, 3, 3, 3, 3, 3, 3, 3, 0, 0]


def test_later_passes_follow_their_inputs():
    net = run_layer("Quantize", GRID, np.zeros(3), phase=minicaffe.TEST)
    for step in range(5):
        assert net.forward(x0=np.full(3, step + 0.4))["y0"].tolist() == [step + 0.5] * 3


def test_a_wide_float_product_of_a_sparse_blob_is_rounded_too():
    text = source(200, 8, 8) + conv("c", "data", 160, 1) + layer("Quantize", "q", "c", GRID)
    net, x = build(text), np.maximum(np.rint(noise(2, 200, 8, 8) - 1), 0)
    weights = net.params["c"][0].data[..., 0, 0] = np.rint(3 * noise(160, 200, seed=1))  # the sums are exact
    for _ in range(3):
        assert_array_equal(forward(net, x, "q"), np.einsum("oc,nchw->nohw", weights, x).clip(-2, 125.5))


@pytest.mark.parametrize("kind, settings, shape, arranged", PRODUCTS.values(), ids=list(PRODUCTS))
def test_weights_are_rounded_by_output_and_their_gradient_passes(kind, settings, shape, arranged):
    blobs = [arranged(WEIGHTS), [0.1, 0.2, 0.3]]
    net = run_layer(kind, settings % "int8_weights: true", np.eye(3).reshape(shape), blobs=blobs)
    assert_allclose(net.blobs["y0"].data.reshape(3, 3), ROUNDED.T + blobs[1], rtol=1e-6)
    dy = np.arange(9.0).reshape(3, 3)
    assert_allclose(net.backward(y0=dy.reshape(shape))["x0"].reshape(3, 3), dy @ ROUNDED)
    assert_allclose(net.params["layer"][0].diff, arranged(dy.T))


@pytest.mark.parametrize("kind, settings, shape, arranged", PRODUCTS.values(), ids=list(PRODUCTS))
@pytest.mark.parametrize(
    "flag, values, is_small", [(True, ROUNDED, True), (True, WEIGHTS, False), (False, ROUNDED, False)]
)
def test_weights_are_saved_as_bytes_only_where_nothing_is_lost(
    tmp_path, kind, settings, shape, arranged, flag, values, is_small
):
    net = run_layer(kind, settings % ("int8_weights: true" * flag), np.zeros(shape), blobs=[arranged(values)])
    net.save(path := tmp_path / "w.caffemodel")
    assert_array_equal(read_weights(path)[-1].blobs[0], arranged(values), strict=True)
    blob = NetParameter.FromString(path.read_bytes()).layer[-1].blobs[0]
    assert len(blob.data) == (0 if is_small else 9)
    if is_small:
        whole = arranged(np.array([[127, -2, 1], [1, -127, 0], [0, 0, 0]], np.int8))
        assert (blob.int8_data, blob.int8_step[:2]) == (whole.tobytes(), [1, 0.25])


@pytest.mark.parametrize(
    "fields, fault",
    [
        ({"int8_data": b"abcdef", "int8_step": [1, 2, 3]}, "a step for each channel"),
        ({"int8_data": b"abcdef", "int8_step": [1, 2], "int8_axis": 2}, "a step for each channel"),
        ({"int8_data": b"abcde", "int8_step": [1, 2]}, "holds 5 values"),
    ],
)
def test_a_damaged_blob_is_named(tmp_path, fields, fault):
    net = NetParameter(layer=[{"name": "fc", "blobs": [{"shape": {"dim": [2, 3]}, **fields}]}])
    (path := tmp_path / "w.caffemodel").write_bytes(net.SerializeToString())
    with pytest.raises(CaffeError, match=f'in layer "fc".*{fault}'):
        read_weights(path)


@pytest.mark.parametrize(
    "kind, settings, fault",
    [
        ("Quantize", "", "scale must be finite and at least"),
        ("Quantize", "quantize_param { scale: inf }", "got inf"),
        ("Quantize", "quantize_param { scale: nan }", "got nan"),
        ("Quantize", "quantize_param { scale: 1 zero_point: 256 }", "from 0 to 255, got 256"),
        (
            "Deconvolution",
            "convolution_param { num_output: 1 kernel_size: 1 int8_weights: true }",
            "cannot have",
        ),
    ],
)
def test_bad_settings_are_refused(kind, settings, fault):
    with pytest.raises(CaffeError, match=fault):
        minicaffe.Net(parse_net(one_layer_text(kind, settings, [(1, 1, 2, 2)])))
