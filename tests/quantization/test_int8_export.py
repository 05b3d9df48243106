"""Quantized nets in ONNX Runtime."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from int8_nets import MIXED, build, conv, dense, error, forward, layer, noise, source
from numpy.testing import assert_allclose

from minicaffe import CaffeError
from minicaffe.convert import to_onnx
from minicaffe.convert.to_onnx.builder import GraphBuilder
from minicaffe.quantization import quantize_all, quantize_net

CHAIN = (
    source(3, 8, 8)
    + conv("a", "data", then="ReLU")
    + layer("Pooling", "pool", "a", "pooling_param { kernel_size: 2 stride: 2 }")
    + conv("b", "pool", more="group: 8", then="ReLU6")
    + dense("fc", "b")
)


def in_runtime(net, x, tmp_path):
    """The outputs, and the operators that the runtime chose."""
    exported, _ = to_onnx.export(net, tmp_path / "net.onnx")
    onnx.checker.check_model(exported.model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx", options, ["CPUExecutionProvider"])
    kinds = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    return session.run(None, {"data": x})[0], kinds


def test_a_chain_runs_in_integers_and_gives_our_numbers(tmp_path):
    x = noise(32, 3, 8, 8)
    net = quantize_all(build(CHAIN), [{"data": x}]).load()
    found, kinds = in_runtime(net, x, tmp_path)
    assert (kinds["QLinearConv"], kinds["QGemm"], kinds["Conv"], kinds["Gemm"]) == (2, 1, 0, 0)
    # All but the items in which some value fell on a tie.
    assert np.isclose(found, forward(net, x, "fc"), rtol=1e-5, atol=1e-5).all(1).mean() > 0.8


def test_convolutions_before_a_sum_a_concat_or_an_activation_run_in_integers_too(tmp_path):
    x = noise(32, 3, 8, 8)
    net = quantize_net(build(MIXED), [{"data": x}]).model.load()
    found, kinds = in_runtime(net, x, tmp_path)
    assert (kinds["QLinearConv"], kinds["QLinearAdd"], kinds["QGemm"], kinds["Conv"]) == (6, 1, 1, 0)
    assert error(found, forward(net, x, "prob")) < 0.03
    stored = onnx.load(tmp_path / "net.onnx").graph.initializer
    assert {each.data_type for each in stored if len(each.dims) > 1} == {onnx.TensorProto.INT8}


def test_a_rounding_that_only_the_export_needs_is_left_out_if_it_harms(tmp_path):
    # Two loud results cancel in their sum, and the next layer reads what is left.
    net = build(
        source(4, 4, 4)
        + conv("a", "data")
        + conv("b", "data")
        + layer("Eltwise", "sum", "a b")
        + conv("c", "sum")
    )
    net.params["a"][1].data[...], net.params["b"][1].data[...] = 500, -500
    x = noise(32, 4, 4, 4)
    result = quantize_net(net, [{"data": x}])
    assert result.layers == ["a", "b", "c"]
    assert error(in_runtime(result.model.load(), x, tmp_path)[0], forward(net, x, "c")) < 0.03


def test_a_bias_beside_faint_weights_does_not_overflow(tmp_path):
    net, x = build(CHAIN), noise(16, 3, 8, 8)
    net.params["fc"][0].data[0] *= 1e-12
    net.params["fc"][0].data[1] = 0
    found, _ = in_runtime(quantize_all(net, [{"data": x}]).load(), x, tmp_path)
    assert_allclose(found[:, :2], forward(net, x, "fc")[:, :2], rtol=1e-5)


def test_the_check_sees_a_wrong_rounding(tmp_path, monkeypatch):
    net, right = quantize_all(build(CHAIN), [{"data": noise(8, 3, 8, 8)}]).load(), GraphBuilder.rounded
    monkeypatch.setattr(
        GraphBuilder, "rounded", lambda b, x, scale, zero: right(b, x - scale / 2, scale, zero)
    )
    with pytest.raises(CaffeError, match='layer "data_int8": this is the first layer'):
        to_onnx.export(net, tmp_path / "net.onnx")
