"""Nets in bfloat16 and in integers on the CPU."""

import logging
import re

import numpy as np
import pytest
import sketch
from naive import assert_close, from_bfloat16, to_bfloat16
from sketch import MIXED, conv, dense, shaped

import minicaffe
from minicaffe import TEST, TRAIN
from minicaffe.backends import devices
from minicaffe.backends.cpu.runtime import emitter
from minicaffe.program import bands
from minicaffe.quantization import quantize_all

BRANCHES = f"""
    in Input > x {shaped((2, 3, 20, 20))}
    a Convolution x > a {conv(24, 3, "pad: 1")}
    ra ReLU a > a
    p Pooling a > p pooling_param {{ kernel_size: 2 stride: 2 }}
    d Convolution p > d {conv(24, 3, "pad: 1 group: 24")}
    rd ReLU6 d > d
    b Convolution d > b {conv(24, 1)}
    sum Eltwise p,b > sum
    rs ReLU sum > sum
    e Convolution sum > e {conv(10, 1)}
    he HardSwish e > e
    f Convolution sum > f {conv(7, 3, "pad: 1")}
    both Concat e,f > both
    y InnerProduct both > y {dense(5)}"""

CHAINS = f"""
    in Input > x {shaped((3, 3, 45, 41))}
    a Convolution x > a {conv(16, 3, "pad: 1")}
    p Pooling a > p pooling_param {{ kernel_size: 3 stride: 2 }}
    wide Convolution p > wide {conv(24, 1)}
    r ReLU wide > wide
    d Convolution wide > d {conv(24, 3, "pad: 2 dilation: 2 group: 24")}
    narrow Convolution d > narrow {conv(16, 1)}
    sum Eltwise p,narrow > sum
    e Convolution sum > e {conv(20, 1)}
    f Convolution e > f {conv(20, 5, "pad: 2 stride: 2 group: 20")}
    g Convolution sum > g {conv(4, 1, "stride: 2")}
    both Concat g,f > both"""


@pytest.fixture
def bfloat16(monkeypatch):
    """A processor that lacks the instructions does the same arithmetic with others."""
    monkeypatch.setattr("minicaffe.executors.cpu_can_use_bfloat16", lambda: True)
    minicaffe.set_precision("bfloat16")
    yield
    minicaffe.set_precision("float32")


def each_pass(net):
    """Each op's kind and the type of its result."""
    return re.findall(r"^%.* = (\w+)\(.* : (\w+)\[", net.program_text().split("# Each pass")[1], re.MULTILINE)


def fed(layers, phase=TEST):
    net = sketch.net(layers, phase)
    sketch.feed(net)
    return net


def quantized(layers=BRANCHES):
    net = fed(layers)
    x = net.blobs["x"].copy_data()
    net = quantize_all(net, [{"x": x}]).load()
    net.blobs["x"].write(x)
    return net


def test_a_product_rounds_its_factors_and_nothing_else(bfloat16):
    net = fed(f"in Input > x {shaped((2, 5, 3, 3))}\n y Convolution x > y {conv(4, 1)}")
    x, w, bias = (blob.copy_data() for blob in (net.blobs["x"], *net.params["y"]))
    factors = (from_bfloat16(to_bfloat16(values)).astype(float) for values in (x, w[..., 0, 0]))
    assert_close(net.forward()["y"], np.einsum("nchw,kc->nkhw", *factors) + bias[:, None, None], 1e-6)
    np.testing.assert_array_equal(net.params["y"][0].data, w)


def test_images_stay_in_bfloat16_from_one_product_to_the_next(bfloat16):
    kinds = [
        "cast",
        "convolve",
        "max_pool_values",
        "convolve",
        "convolve",
        "empty_images",
        "convolve",
        "convolve",
    ]
    assert each_pass(fed(BRANCHES))[:8] == [(kind, "bf16") for kind in kinds]


def test_images_stay_in_bytes_from_one_product_to_the_next():
    found = each_pass(quantized())
    assert [kind for kind, _ in found if "quantize" in kind] == ["quantize"]
    assert [dtype for _, dtype in found[:-1]] == ["u8"] * (len(found) - 1)


def test_integers_agree_with_the_floats_that_they_stand_for():
    net = quantized()
    found = net.forward()["y"].copy()
    with sketch.plainly():
        assert "round_weights" in net.program_text()
        assert_close(found, net.forward()["y"], 2e-3)  # a tie can round the other way


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "float32"])
def test_no_result_depends_on_what_was_read_or_on_the_passes_before(kind, request):
    if kind == "bfloat16":
        request.getfixturevalue(kind)
    net = quantized() if kind == "int8" else fed(BRANCHES)
    first = [net.forward()["y"].copy() for _ in range(4)]
    assert sketch.only_plays(net.forward)
    blobs = sketch.everything(net)  # rebuilt now, and kept from here on
    view = net.params["a"][0].data  # so that its weights are prepared in each pass
    for y in (*first, *(net.forward()["y"] for _ in range(4))):
        np.testing.assert_array_equal(y, first[0])
    for found, wanted in zip(sketch.everything(net), blobs, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert view.any()


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "float32"])
@pytest.mark.parametrize("large", [2000, 12000], ids=["rows", "images"])
def test_running_in_bands_changes_no_bit(kind, large, request, monkeypatch):
    if kind == "bfloat16":
        request.getfixturevalue(kind)

    def run():
        net = quantized(CHAINS) if kind == "int8" else fed(CHAINS)
        return [net.forward()["both"].copy() for _ in range(3)], net.program_text()

    wanted, text = run()
    assert "band(" not in text
    for name, value in (
        ("LARGE", large * {"int8": 1, "bfloat16": 2}.get(kind, 4)),
        ("BAND", 1),
        ("FEWEST_ROWS", 3),
    ):
        monkeypatch.setattr(bands, name, value)
    found, text = run()
    assert text.count("assembled(") >= 2
    np.testing.assert_array_equal(found, wanted)


def test_gradients_in_bfloat16_are_near_those_in_float32(request):
    def gradients():
        net = fed(MIXED, TRAIN)
        net.forward()
        net.backward()
        return np.concatenate([blob.diff.ravel() for blobs in net.params.values() for blob in blobs])

    wanted = gradients()
    request.getfixturevalue("bfloat16")
    found = gradients()
    assert_close(found, wanted, 0.1)
    assert not np.allclose(found, wanted, rtol=1e-4)


def test_a_step_in_bfloat16_is_the_same_however_it_is_run(bfloat16):
    def weights(reads):
        solver = sketch.solver(MIXED)
        sketch.feed(solver.net)
        for _ in range(5):
            solver.step(1)
            if reads:
                sketch.everything(solver.net)
        return [blob.copy_data() for blobs in solver.net.params.values() for blob in blobs]

    for found, wanted in zip(weights(True), weights(False), strict=True):
        assert found.dtype == np.float32
        np.testing.assert_array_equal(found, wanted)


def test_boxes_and_inputs_that_no_convolution_made_are_not_rounded(bfloat16):
    layers = f"""
        in Input > x {shaped((1, 2, 4, 4))}
        c Convolution x > c convolution_param {{ num_output: 2 kernel_size: 1 }}
        sum Eltwise x,c > sum
        p Pooling x > p pooling_param {{ kernel_size: 1 }}
        both Concat p,c > both"""
    net = fed(layers)
    outputs, x = net.forward(), net.blobs["x"].data
    np.testing.assert_array_equal(outputs["sum"], x)
    np.testing.assert_array_equal(outputs["both"][:, :2], x)


def test_a_processor_without_the_instructions_says_so_once_and_uses_float32(monkeypatch, caplog):
    wanted = fed(BRANCHES).forward()["y"]
    monkeypatch.setattr(emitter, "HAS_BFLOAT16", False)
    monkeypatch.setattr(devices.choice, "precision", "bfloat16")
    monkeypatch.setattr(devices, "logger", logging.getLogger("precision"))
    devices.cpu_can_use_bfloat16.cache_clear()
    try:
        for _ in range(2):
            np.testing.assert_array_equal(fed(BRANCHES).forward()["y"], wanted)
    finally:
        devices.cpu_can_use_bfloat16.cache_clear()
    assert caplog.text.count("no instructions for bfloat16") == 1
