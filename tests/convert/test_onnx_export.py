"""The `export` command."""

import sys
from pathlib import Path

import caffe
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from minicaffe.cli import main
from minicaffe.layers.activations import TanH

TRUNK = """
input: "data" input_shape { dim: [1, 3, 12, 12] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "c" convolution_param {
  num_output: 4 kernel_size: 3 weight_filler { type: "gaussian" } } }
layer { name: "tanh" type: "TanH" bottom: "c" top: "c" }
layer { name: "drop" type: "Dropout" bottom: "c" top: "c" }
"""
HEAD = """layer { name: "fc" type: "InnerProduct" bottom: "c" top: "out/fc" inner_product_param {
  num_output: 2 weight_filler { type: "gaussian" } } }"""
RPN = """
layer { name: "in" type: "Input" top: "data" top: "info" input_param {
  shape { dim: [1, 3, 64, 64] } shape { dim: [1, 3] } } }
layer { name: "s" type: "Convolution" bottom: "data" top: "s" convolution_param {
  num_output: 54 kernel_size: 16 stride: 16 weight_filler { type: "gaussian" std: 0.01 } } }
layer { name: "cut" type: "Slice" bottom: "s" top: "scores" top: "deltas" slice_param { slice_point: 18 } }
"""
PROPOSAL = """layer { name: "p" type: "Python" bottom: "scores" bottom: "deltas" bottom: "info" top: "rois"
  python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "'feat_stride': 16" } }"""


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Exports `text` and `more`, with the random weights of `text`. Gives the exit status."""
    monkeypatch.chdir(tmp_path)

    def run(text, more="", *flags):
        Path("net").write_text(text)
        caffe.Net("net", caffe.TEST).save("weights")
        capsys.readouterr()  # that net's log is not the command's
        Path("net").write_text(text + more)
        return main(["export", "net", "weights", "-o", "model.onnx", *flags])

    return run


def ends():
    graph = onnx.load("model.onnx").graph
    dims = {end.name: end.type.tensor_type.shape.dim for end in [*graph.input, *graph.output]}
    return {name: [dim.dim_param or dim.dim_value or None for dim in each] for name, each in dims.items()}


def left():
    return {path.name for path in Path().iterdir()} - {"net", "weights"}


def test_the_model_has_the_nets_names_and_numbers(export, capsys):
    assert export(TRUNK + HEAD) == 0
    assert ends() == {"data": ["batch", 3, 12, 12], "out/fc": ["batch", 2]}
    printed = capsys.readouterr()
    assert printed.out.count("relative error") == 2 and "Creating Layer" not in printed.err
    data = np.random.default_rng(0).random((5, 3, 12, 12), np.float32)
    [found] = onnxruntime.InferenceSession("model.onnx").run(["out/fc"], {"data": data})
    assert_allclose(
        found, caffe.Net("net", "weights", caffe.TEST).forward_all(data=data)["out/fc"], atol=1e-4
    )


@pytest.mark.parametrize(
    "text, wanted",
    [
        (
            TRUNK + 'layer { type: "Silence" bottom: "c" }',
            {"data": ["batch", 3, "height", "width"], "c": ["batch", 4, None, None]},
        ),
        (
            """input: "a" input: "b" input: "k" input_shape { dim: [2, 3] } input_shape { dim: [2, 3] }
            input_shape { dim: [2] }
            layer { type: "Scale" name: "s" bottom: "k" top: "k" scale_param { axis: 0 } }
            layer { type: "Eltwise" name: "sum" bottom: "a" bottom: "b" top: "sum" }""",
            {"a": ["batch", 3], "b": ["batch", 3], "k": [2], "sum": ["batch", 3], "k_out": [2]},
        ),
        (
            """input: "x" input: "cont" input: "still"
            input_shape { dim: [1, 4, 2] } input_shape { dim: [1, 4] } input_shape { dim: [4, 4] }
            layer { type: "LSTM" name: "l" bottom: "x" bottom: "cont" bottom: "still" top: "h"
                    recurrent_param { num_output: 3 weight_filler { type: "uniform" } } }""",
            {
                "x": ["steps", "batch", 2],
                "cont": ["steps", "batch"],
                "still": ["batch", 4],
                "h": ["steps", "batch", 3],
            },
        ),
    ],
    ids=["convolutional", "tied inputs", "recurrent"],
)
def test_sizes_vary_where_the_net_allows(export, text, wanted):
    assert export(text) == 0
    assert ends() == wanted


def test_a_mismatch_names_the_first_layer_and_leaves_no_file(export, monkeypatch, capsys):
    monkeypatch.setattr(TanH, "to_onnx", lambda self, b, x: x.op("Sigmoid"))
    assert export(TRUNK + HEAD) == 1 and not left()
    assert 'layer "tanh": this is the first layer' in capsys.readouterr().err
    assert export(TRUNK + HEAD, "", "--no-check") == 0 and left() == {"model.onnx"}


def test_random_dropout_stays_random(export, capsys):
    sampled = (
        'layer { name: "d" type: "Dropout" bottom: "c" top: "c" dropout_param { sample_weights_test: true } }'
    )
    assert export(TRUNK + sampled) == 0
    assert "Every layer agrees" in capsys.readouterr().out
    [found] = onnxruntime.InferenceSession("model.onnx").run(None, {"data": np.ones((9, 3, 12, 12), "f")})
    assert 0.45 < (found == 0).mean() < 0.55


def test_unpooling(export):
    assert not export(
        TRUNK
        + """layer { name: "p" type: "Pooling" bottom: "c" top: "p" top: "mask"
          pooling_param { kernel_size: 2 stride: 2 } }
        layer { name: "u" type: "Upsample" bottom: "p" bottom: "mask" top: "u" }"""
    )


@pytest.mark.parametrize(
    "layer",
    ['type: "Im2col" convolution_param { kernel_size: 2 }', 'type: "Python" python_param { module: "trap" }'],
)
def test_a_layer_that_cannot_be_exported_is_named(export, capsys, layer, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "trap.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    assert export(TRUNK, f'layer {{ name: "odd" bottom: "c" top: "y" {layer} }}') == 1 and left() == {"lib"}
    assert 'layer "odd": a layer of type' in capsys.readouterr().err


def test_the_proposal_layer_is_exported_without_importing_it(export, tmp_path, monkeypatch):
    (tmp_path / "rpn.py").write_text("raise RuntimeError")
    monkeypatch.syspath_prepend(tmp_path)
    assert export(RPN, PROPOSAL) == 0 and "rpn" not in sys.modules
    assert ends()["rois"] == [None, None]


def test_a_training_net_loses_its_loss(export):
    label = 'input: "label" input_shape { dim: 1 }'
    assert (
        export(TRUNK + HEAD + label, 'layer { type: "SoftmaxWithLoss" bottom: "out/fc" bottom: "label" }')
        == 0
    )
    assert list(ends().values()) == [["batch", 3, 12, 12], ["batch", 2]]


def test_missing_weights_and_overwriting_are_refused(export, capsys):
    assert export(TRUNK, HEAD, "--no-check") == 1 and not left()
    assert 'has no weights for "fc"' in capsys.readouterr().err
    assert export(TRUNK, "", "-o", "weights") == 1
    assert "would overwrite" in capsys.readouterr().err
