import json

import pytest

from minicaffe.cli import main

NET = """name: "small"
layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [2, 4, 12, 12] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 6 group: 2 kernel_h: 3 kernel_w: 1 pad_h: 1 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "wide" type: "Convolution" bottom: "pool" top: "wide"
        convolution_param { num_output: 6 kernel_size: 3 dilation: 2 pad: 2 bias_term: false } }
layer { name: "sum" type: "Eltwise" bottom: "pool" bottom: "wide" top: "sum" }
layer { name: "up" type: "Deconvolution" bottom: "sum" top: "up"
        convolution_param { num_output: 1 kernel_size: 4 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "up" top: "fc" inner_product_param { num_output: 3 }
        param { name: "tied" } }
layer { name: "twin" type: "InnerProduct" bottom: "up" top: "twin" inner_product_param { num_output: 3 }
        param { name: "tied" } }
"""
# By hand: parameters, multiply-adds, values that are not in place, receptive field.
WANTED = {
    "in": (0, 0, 2 * 4 * 144, None),
    "conv": (36 + 6, 36 * 2 * 144, 2 * 6 * 144, [3, 1]),
    "relu": (0, 0, 0, [3, 1]),
    "pool": (0, 0, 2 * 6 * 36, [4, 2]),
    "wide": (324, 324 * 2 * 36, 2 * 6 * 36, [12, 10]),
    "sum": (0, 0, 2 * 6 * 36, [12, 10]),
    "up": (96 + 1, 96 * 2 * 36, 2 * 196, [14, 12]),
    "fc": (588 + 3, 588 * 2, 6, "whole"),
    "twin": (3, 588 * 2, 6, "whole"),
}
FED = NET.replace('type: "Input"', 'type: "Data" data_param { source: "absent" batch_size: 2 }')


@pytest.fixture
def summary(tmp_path, capsys):
    def run(text, *flags, status=0):
        (tmp_path / "net").write_text(text)
        assert main(["summary", str(tmp_path / "net"), *flags]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out + err

    return run


def test_each_layers_figures_and_the_totals(summary):
    found = summary(NET, "--json")
    rows = {
        r["name"]: (r["parameters"], r["flops"] / 2, r["memory"] / 4, r["receptive_field"])
        for r in found["layers"]
    }
    assert rows == WANTED
    assert found["totals"] == {"parameters": 1057, "flops": 2 * 42960, "memory": 4 * 4580}
    assert found["layers"][6]["tops"] == {"up": [2, 1, 14, 14]}


def test_the_table(summary):
    lines = [line.split() for line in summary(NET).splitlines()]
    assert ["conv", "Convolution", "2x6x12x12", "42", "20,736", "6.8", "KiB", "3x1"] in lines
    assert ["FLOPs:", "85,920", "(42,960", "multiply-adds)"] in lines


def test_absent_data_leaves_totals_unknown_until_its_shape_is_given(summary):
    assert summary(FED, "--json")["totals"] == dict.fromkeys(["parameters", "flops", "memory"])
    assert "--shape data=" in summary(FED)
    for shape in "2,4,12,12", "data=2x4x12x12":
        assert summary(FED, "--json", "--shape", shape)["totals"] == summary(NET, "--json")["totals"]


def test_a_static_input_is_multiplied_once_for_all_steps(summary):
    text = """layer { type: "Input" top: ["x", "cont", "s"]
                      input_param { shape [{ dim: [5, 2, 3] }, { dim: [5, 2] }, { dim: [2, 7] }] } }
        layer { type: "LSTM" bottom: ["x", "cont", "s"] top: "y" recurrent_param { num_output: 4 } }"""
    assert summary(text, "--json")["totals"]["flops"] == 2 * 16 * (5 * 2 * (3 + 4) + 2 * 7)


def test_a_faulty_net_is_shown_as_far_as_it_goes(summary):
    shown = summary(NET.replace('"Eltwise"', '"Sum"'), status=1)
    assert "2x6x6x6" in shown and 'unknown layer type "Sum"' in shown


@pytest.mark.parametrize("shape, message", [("x=1,2", 'has no input "x"'), ("1,0", "must be like")])
def test_a_bad_shape_is_refused(summary, shape, message):
    assert message in summary(NET, "--shape", shape, status=1)


@pytest.mark.parametrize("window", ["stride_h: 2", "stride: [1, 1] dilation: [1, 1, 1]"])
def test_a_bad_window_has_no_receptive_field(summary, window):
    found = summary(NET.replace("dilation: 2", window), "--json", status=1)
    assert found["layers"][4]["receptive_field"] is None
