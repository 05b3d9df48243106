"""Results that Caffe 1.0 cannot record: later and fork layers, and corners. Expected values are by hand."""

import math

import numpy as np
import pytest
from layer_nets import one_layer_text, run_layer, top_of
from numpy.testing import assert_allclose, assert_array_equal

import minicaffe
from minicaffe.formats.prototxt import parse_net

SQUARE = [[[[1, 2], [3, 4]]]]
PAIRS = np.reshape([[3, 0], [4, 2]], (1, 2, 1, 2))

# fmt: off
CASES = {  # name: (type, settings, bottoms, top)
    "clip": ("Clip", "clip_param { min: -1 max: 2 }", [[-3, 0.5, 7]], [-1, 0.5, 2]),
    "swish": ("Swish", "swish_param { beta: 2 }", [[-1e3, 0, math.log(3) / 2]], [0, 0, math.log(3) * 3 / 8]),
    "sigmoid_saturates": ("Sigmoid", "", [[-1e30, 1e30]], [0, 1]),
    "bnll_saturates": ("BNLL", "", [[-1e30, 1e30]], [0, 1e30]),
    "elu_saturates": ("ELU", "", [[-1e30, 1e30]], [-1, 1e30]),
    "relu6": ("ReLU6", "", [[-2, 3, 7]], [0, 3, 6]),
    "relu6_leaky": ("ReLU6", "relu6_param { negative_slope: 0.5 }", [[-2, 3, 7]], [-1, 3, 6]),
    "argmax_with_minus_infinity": ("ArgMax", "argmax_param { top_k: 3 axis: 0 }",
                                   [[-np.inf, 1, -np.inf]], [1, 2, 0]),
    "argmax_of_many_ties": ("ArgMax", "argmax_param { top_k: 20 axis: 0 }",
                            [[1, 0] * 10], [*range(18, -1, -2), *range(19, 0, -2)]),
    "axpy": ("Axpy", "", [[[2, -1]], PAIRS, np.ones((1, 2, 1, 2))], [[[[7, 1]], [[-3, -1]]]]),
    "permute": ("Permute", "permute_param { order: [0, 2, 3, 1] }", [PAIRS], [[[[3, 4], [0, 2]]]]),
    "shuffle": ("ShuffleChannel", "shuffle_channel_param { group: 2 }",
                [[[0, 1, 2, 3, 4, 5]]], [[0, 3, 1, 4, 2, 5]]),
    "crop_center": ("CropCenter", "crop_center_param { crop_size: [0, 1] }", [[[1, 2, 3, 4]]], [[2, 3]]),
    "normalize_item": ("Normalize", "", [SQUARE], np.divide(SQUARE, math.sqrt(30))),
    "normalize_position": ("Normalize", "norm_param { across_spatial: false scale_filler { value: 10 } }",
                           [PAIRS], [[[[6, 0]], [[8, 10]]]]),
    "nearest": ("Upsample", "upsample_param { scale: 2 }", [[[[[1, 2]]]]], [[[[1, 1, 2, 2]] * 2]]),
    "nearest_defaults_to_1": ("Upsample", "", [SQUARE], SQUARE),
    "unpool_keeps_the_last": ("Upsample", "upsample_param { pad_out_h: true pad_out_w: true }",
                              [SQUARE, [[[[4, 2], [4, 8]]]]], [[[[0, 0, 2], [0, 3, 0], [0, 0, 4]]]]),
    "unpool_to_size": ("Upsample", "upsample_param { upsample_h: 1 upsample_w: 3 }",
                       [PAIRS, [[[[2, 0]], [[1, 2]]]]], [[[[0, 0, 3]], [[0, 4, 2]]]]),
    "interp_zoom": ("Interp", "interp_param { zoom_factor: 2 }",
                    [SQUARE], [[[[1, 1.5, 2], [2, 2.5, 3], [3, 3.5, 4]]]]),
    "interp_to_size": ("Interp", "interp_param { height: 1 width: 5 }",
                       [SQUARE], [[[[1, 1.25, 1.5, 1.75, 2]]]]),
    "interp_to_bottom": ("Interp", "", [SQUARE, np.zeros((1, 5, 3, 1))], [[[[1], [2], [3]]]]),
    "interp_crops_and_shrinks": ("Interp", "interp_param { shrink_factor: 2 pad_beg: -1 pad_end: -1 }",
                                 [np.arange(25).reshape(1, 1, 5, 5)], [[[[6, 8], [16, 18]]]]),
    "smooth_l1": ("SmoothL1Loss", "", [[0.5, -3], [0, 0]], (0.125 + 2.5) / 2),
    "smooth_l1_weighted": ("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }",
                           [[[0.1, 1]], [[0, 0]], [[2, 3]], [[10, 1]]], 10 * 0.08 + 2.875),
    "bn_learns_from_the_batch_in_test": ("BN", "phase: TEST bn_param { shift_filler { value: 5 } }",
                                         [[[1], [3]]], [[4], [6]]),
    "bn_inference": ("BN", "bn_param { bn_mode: INFERENCE scale_filler { value: 2 } }", [[[3]]], [[6]]),
}
# fmt: on


@pytest.mark.parametrize("kind, settings, bottoms, top", CASES.values(), ids=list(CASES))
def test_value(kind, settings, bottoms, top):
    found = top_of(kind, settings, *bottoms)
    assert found.shape == np.shape(top)
    assert_allclose(found, top, rtol=1e-6, atol=1e-6)


def input_diff(net):
    net.blobs["y0"].diff[...] = 1
    net.backward()
    return net.blobs["x0"].diff


def test_clip_passes_the_gradient_at_its_bounds():
    net = run_layer("Clip", "clip_param { min: -1 max: 2 }", [-2, -1, 2, 3])
    assert_array_equal(input_diff(net), [0, 1, 1, 0])


def test_mvn_of_a_flat_channel_is_finite():
    net = run_layer("MVN", "", np.ones((1, 1, 2, 2)))
    assert_array_equal([net.blobs["y0"].data, input_diff(net)], 0)


@pytest.mark.parametrize(
    "phase, frozen, top, stored",
    [
        ("TRAIN", False, [-1, 3], [3.5, 7]),
        ("TRAIN", True, [-1, 1 / 3], [4, 9]),
        ("TEST", False, [-1, 1 / 3], [4, 9]),
    ],
)
def test_pspnets_bn_keeps_a_moving_average(phase, frozen, top, stored):
    settings = f"bn_param {{ momentum: 0.75 eps: 0 frozen: {frozen} }}"
    net = run_layer("BN", settings, [[1], [3]], blobs=[2, 1, 4, 9], phase=getattr(minicaffe, phase))
    assert_allclose(net.blobs["y0"].data.ravel(), top, rtol=1e-6)
    assert_allclose([blob.data.item() for blob in net.params["layer"][2:]], stored)


def test_a_sequence_may_come_in_pieces_of_any_length():
    settings = 'recurrent_param { num_output: 3 weight_filler { type: "gaussian" } }'
    x = np.random.default_rng(0).normal(size=(5, 2, 4))
    whole = top_of("LSTM", settings, x, np.ones((5, 2)))
    net = run_layer("LSTM", settings, x[:2], np.ones((2, 2)))
    net.blobs["x0"].reshape(3, 2, 4)
    net.blobs["x1"].reshape(3, 2)
    assert_allclose(net.forward(x0=x[2:], x1=np.ones((3, 2)))["y0"], whole[2:], atol=1e-6)


def test_a_net_runs_on_when_filter_keeps_nothing():
    text = (
        one_layer_text("Filter", "", [(3, 2, 2), (3,)])
        + """
        layer { name: "r" type: "Reshape" bottom: "y0" top: "r" reshape_param { shape { dim: [0, -1] } } }
        layer { name: "fc" type: "InnerProduct" bottom: "r" top: "fc" inner_product_param { num_output: 4 } }
        layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "r" top: "loss" }"""
    )
    net, x = minicaffe.Net(parse_net(text), minicaffe.TRAIN), np.ones((3, 2, 2))
    for selector, loss in ([0, 0, 0], 0), ([1, 0, 1], 2):
        assert net.forward(x0=x, x1=np.array(selector))["loss"] == loss
        assert net.blobs["fc"].data.shape == (sum(selector), 4)
        assert_array_equal(net.backward()["x0"], x * np.reshape(selector, (3, 1, 1)) / 2)


def test_a_split_in_place_keeps_its_other_top():
    text = one_layer_text("Split", "", [(2,)], tops=2, first="y0")
    net = minicaffe.Net(parse_net(text + 'layer { type: "ReLU" bottom: "y0" top: "y0" }'), minicaffe.TEST)
    assert_array_equal(net.forward(x0=np.array([-1, 2]))["y1"], [-1, 2])


def test_no_gradient_passes_an_in_place_layer_that_stops_it():
    text = """
        layer { name: "p" type: "Parameter" top: "p" parameter_param { shape { dim: [1, 2] } } }
        layer { type: "Slice" bottom: "p" top: "a" top: "b" }
        layer { type: "TanH" bottom: "a" top: "a" propagate_down: false loss_weight: 1 }
        layer { type: "TanH" bottom: "b" top: "b" loss_weight: 3 }"""
    net = minicaffe.Net(parse_net(text), minicaffe.TRAIN)
    net.forward()
    net.backward()
    assert_array_equal(net.params["p"][0].diff, [[0, 3]])


def test_an_in_place_layer_does_not_take_its_last_result_for_a_top_diff():
    text = """
        layer { name: "p" type: "Parameter" top: "p" parameter_param { shape { dim: [1, 1, 1] } } }
        layer { type: "DummyData" top: ["z", "cont"]
                dummy_data_param { shape [{ dim: [1, 1, 4] }, { dim: [1, 1] }] data_filler { value: 1 } } }
        layer { type: "LSTMUnit" bottom: ["p", "z", "cont"] top: ["p", "h"] loss_weight: [0, 1] }
        layer { type: "Threshold" bottom: "p" top: "unused" }"""
    net, diffs = minicaffe.Net(parse_net(text), minicaffe.TRAIN), []
    for _ in range(2):
        net.clear_param_diffs()
        net.forward()
        net.backward()
        diffs.append(net.params["p"][0].diff.item())
    gate = 1 / (1 + math.exp(-1))
    assert_allclose(diffs, gate**2 / math.cosh(gate * math.tanh(1)) ** 2, rtol=1e-6)
