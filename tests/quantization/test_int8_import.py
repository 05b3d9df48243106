"""Quantized ONNX models as nets. ONNX Runtime gives the expected values."""

import os

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from int8_nets import MIXED, build, forward, noise
from numpy.testing import assert_allclose
from onnxruntime import quantization
from runs import run

import minicaffe
from minicaffe.convert import to_onnx
from minicaffe.convert.from_onnx import quantized
from minicaffe.quantization import quantize_net

X = noise(32, 3, 8, 8)
IMPORT = "minicaffe import-onnx model.onnx -o net"
BYTES = quantization.QuantType.QUInt8


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"data": X}])

    def get_next(self):
        return next(self.batches, None)


def quantize_in_runtime(**options):
    to_onnx.export(build(MIXED), "floats.onnx", check=False)
    quantization.quantize_static("floats.onnx", "model.onnx", Samples(), **options)


def imported(x, blob):
    return forward(minicaffe.Net("net.prototxt", minicaffe.TEST, weights="net.caffemodel"), x, blob)


def in_runtime(x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession("model.onnx", options).run(None, {"data": x})[0]


def assert_most_items_agree():
    """All but those in which some value fell on a tie."""
    assert np.isclose(imported(X, "prob"), in_runtime(X), rtol=1e-5, atol=1e-5).all(1).mean() > 0.8


def write_model(nodes, zero_point="uint8 {100}", scale="float {0.02}"):
    constants = f"s = Constant <value = {scale}> () z = Constant <value = {zero_point}> ()"
    header = (
        '<ir_version: 10, opset_import: ["" : 21]> net (float[32, 3, 8, 8] data) => (float[a, b, c, d] y)'
    )
    onnx.save(onnx.parser.parse_model(f"{header} {{ {constants} {nodes} }}"), "model.onnx")


def test_our_own_export_comes_back_in_bytes():
    floats = build(MIXED)
    floats.params["fc"][0].data[0] *= 1e-7  # the export gives this channel a coarser step
    model = quantize_net(floats, [{"data": X}]).model
    to_onnx.export(model.load(), "model.onnx")
    printed = run(IMPORT)
    assert "In int8: 7 of 7" in printed and "ONNX Runtime agrees" in printed and "fixed" not in printed
    assert_most_items_agree()
    net, back = model.load(), minicaffe.Net("net.prototxt", minicaffe.TEST, weights="net.caffemodel")
    for name, (weights, _) in net.params.items():
        assert_allclose(back.params[name][0].data, weights.data, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "options, in_int8",
    [
        ({}, 0),
        ({"per_channel": True}, 7),
        ({"per_channel": True, "activation_type": BYTES}, 7),
        ({"activation_type": BYTES, "weight_type": BYTES}, 0),
        ({"per_channel": True, "extra_options": {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}}, 7),
    ],
)
def test_onnx_runtimes_static_quantization(options, in_int8):
    quantize_in_runtime(**options)
    assert f"In int8: {in_int8} of 7" in run(IMPORT)
    assert_most_items_agree()


@pytest.mark.parametrize("zero_point", ["uint8 {100}", "int8 {-20}"])
@pytest.mark.parametrize(
    "rest",
    [
        "y = DequantizeLinear (q, s, z)",
        "t = Add (s, s) y = DequantizeLinear (q, t)",
        "t = MaxPool <kernel_shape = [2, 2]> (q) y = DequantizeLinear (t, s, z)",
        "y = Cast <to = 1> (q)",
    ],
)
def test_the_integers_may_be_read_in_any_way(rest, zero_point):
    write_model(f"x = Transpose <perm = [0, 2, 3, 1]> (data) q = QuantizeLinear (x, s, z) {rest}", zero_point)
    run(IMPORT)
    assert_allclose(imported(X, "y"), in_runtime(X), atol=1e-4)


def test_the_check_lets_a_tie_go_either_way_but_sees_a_wrong_grid(monkeypatch):
    # In float32, 0.09 / 0.02 rounds to 5, and 0.09 * (1 / 0.02) to 4.
    ties = "h = Constant <value_float = 0.09> () x = Clip (data, h, h)"
    write_model(f"{ties} q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z)")
    assert "relative error 0.0e+00" in run(IMPORT)
    assert_allclose(in_runtime(X) - imported(X, "y"), 0.02, rtol=1e-5)
    write_model("q = QuantizeLinear (data, s, z) y = DequantizeLinear (q, s, z)")
    monkeypatch.setattr(quantized, "_grid", lambda call: (0.0201, 100))
    assert "differs from ONNX Runtime's" in run(f"{IMPORT}2", status=1)


@pytest.mark.parametrize(
    "constants, cause",
    [
        (("uint16 {100}",), "QuantizeLinear with a result of type uint16"),
        (("uint8[3] {1, 2, 3}", "float[3] {1, 2, 3}"), "QuantizeLinear with several scales"),
    ],
)
def test_other_grids_are_refused(constants, cause):
    write_model("q = QuantizeLinear (data, s, z) y = DequantizeLinear (q, s, z)", *constants)
    message = run(IMPORT, status=1)
    assert cause in message and "QDQ format" in message


def test_other_formats_are_refused():
    quantize_in_runtime(quant_format=quantization.QuantFormat.QOperator, activation_type=BYTES)
    message = run(IMPORT, status=1)
    assert "QLinearConv" in message and "QDQ format" in message
    quantization.quantize_dynamic("floats.onnx", "model.onnx")
    message = run(IMPORT, status=1)
    assert "DynamicQuantizeLinear" in message and "QDQ format" in message
    quantize_in_runtime()
    assert "a quantized net cannot be" in run(f"{IMPORT} --stock", status=1)
    assert not os.path.exists("net.prototxt")
