"""One name with several meanings; hints; plug-ins; and what `check` says of things that are lacking."""
# ruff: noqa: E501 (lines of prototxt)

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import sketch
from layer_nets import one_layer_text, top_of
from runs import run

import minicaffe
from minicaffe import TEST, CaffeError
from minicaffe.formats import plugins, prototxt
from minicaffe.layers import registry
from minicaffe.proto import caffe_pb2

X, FLOW = (1, 1, 1, 3), (1, 2, 1, 3)


def checked(text, status=0, flags=""):
    Path("net.prototxt").write_text(text)
    return run(f"minicaffe check net.prototxt {flags}", status=status)


def test_warp_is_never_guessed():
    def warped():
        return top_of("Warp", "", [[[[1, 2, 3]]]], [[[[1, 1, 1]], [[0, 0, 0]]]]).ravel().tolist()

    assert "choose one of NVlabs/PWC-Net, twhui/LiteFlowNet" in checked(one_layer_text("Warp", "", [X, FLOW]))
    assert "warning" not in checked(one_layer_text("Warp", "", [X, FLOW]), flags="--fork NVlabs/PWC-Net")
    for fork, wanted in ("nvlabs/pwc-net", [2, 3, 0]), ("https://github.com/twhui/LiteFlowNet", [2, 2, 2]):
        minicaffe.set_fork(fork)
        assert warped() == wanted
    for fork in "someone/else", None:
        minicaffe.set_fork(fork)
        with pytest.raises(CaffeError, match="different things in different forks"):
            warped()
    with pytest.raises(CaffeError, match="OWNER/NAME"):
        minicaffe.set_fork("PWC-Net")


def test_settings_choose_where_they_can():
    assert top_of("LabelSpecificAdd", "label_specific_add_param { bias: -1 }", [[3, 3]], [1]).tolist() == [
        [3, 2]
    ]
    with pytest.raises(CaffeError, match="choose one of"):
        top_of("LabelSpecificAdd", "label_specific_add_param { bias: 1 }", [[3, 3]], [1])


def test_a_net_that_only_a_fork_can_build_is_a_warning_in_check():
    text = sketch.text(f"""in Input > x,loc,conf {sketch.shaped((1, 1, 1, 1), (1, 84), (1, 42))}
        priors PriorBox x,x > priors prior_box_param {{ min_size: [32, 64, 128] }}
        out DetectionOutput loc,conf,priors > out detection_output_param {{ num_classes: 2 }}""")
    assert "--fork sfzhang15/FaceBoxes" in checked(text)
    with pytest.raises(CaffeError, match="FaceBoxes and TextBoxes need --fork"):
        minicaffe.Net("net.prototxt", TEST)


MEAN, VARIANCE, SCALE, BIAS = [1, 2], [4, 9], [2, 2], [1, 1]


@pytest.mark.parametrize(
    "blobs",
    [[MEAN, VARIANCE, [1], SCALE, BIAS], [SCALE, BIAS, MEAN, VARIANCE, [7]], [SCALE, BIAS, MEAN, VARIANCE]],
)
def test_five_blobs_are_taken_in_either_order(blobs):
    stored = [minicaffe.io.array_to_blobproto(np.array(blob, np.float32)) for blob in blobs]
    Path("w.caffemodel").write_bytes(
        caffe_pb2.NetParameter(layer=[{"name": "layer", "blobs": stored}]).SerializeToString()
    )
    for settings in "scale_bias: true", "scale_filler { value: 1 }":
        found = top_of(
            "BatchNorm", f"batch_norm_param {{ {settings} }}", [[5, 5]], phase=TEST, weights="w.caffemodel"
        )
        np.testing.assert_allclose(found, [[5, 3]], atol=1e-4)
    with pytest.raises(CaffeError, match="NVIDIA's and Xilinx's forks"):
        top_of("BatchNorm", "", [[5, 5]], phase=TEST, weights="w.caffemodel")


def test_hints_are_noted_once_and_change_nothing():
    layers = "".join(
        f'layer {{ name: "{n}" type: "ReLU" bottom: "x" top: "x" engine: "MKL2017" }}\n' for n in "ab"
    )
    said = checked(
        f'richness: 9 mem_param {{ }} default_forward_type: FLOAT16 input: "x" input_shape {{ dim: 1 }}\n{layers}'
    )
    assert said.count("is a hint") == 4 and "also: b" in said
    assert minicaffe.Net("net.prototxt", TEST).forward(x=[1.0001])["x"] == np.float32(1.0001)
    Path("solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" device_id: [0, 1]\ndevice_id: 2'
    )
    assert prototxt.read_solver("solver.prototxt").message.device_ids == [0, 1, 2]
    assert "name the devices with --gpu" in run("minicaffe check solver.prototxt")


def test_check_names_each_unknown_thing_once_on_its_own_line():
    lines = ['input: "x" input_shape { dim: [1, 1] }']
    for n in range(15):
        lines.append(
            f'layer {{ name: "f{n}" type: "FocalLoss" bottom: "x" top: "f{n}" focal_loss_param {{ gamma: 2 }} }}'
        )
    lines.append(
        'layer { name: "s" type: "Slip" bottom: "x" top: "s" filter_param { } odd: [1, 2] relu_param { leak: 1 } }'
    )
    said = checked("\n".join(lines), status=1)
    assert re.findall(r'(?:type|field) "(\w+)"', said) == [
        "FocalLoss",
        "focal_loss_param",
        "Slip",
        "filter_param",
        "odd",
        "leak",
    ]
    assert (
        "the fork happynear/caffe-windows has it" in said
        and "--plugin" in said
        and "did you mean" not in said
    )
    assert all(
        shown in lines[int(number) - 1]
        for number, shown in re.findall(r"^  (\d+) \| (.*)", said, re.MULTILINE)
    )
    assert 'unknown layer type "WINDOW_SEG_DATA"' in checked(
        'layers { name: "d" type: WINDOW_SEG_DATA top: "x" }', status=1
    )


@pytest.mark.parametrize("word", ["$CLASSES", "${CLASSES}"])
def test_a_template_is_called_one(word):
    assert f'"{word}" is a placeholder' in checked(
        f"layer {{ inner_product_param {{ num_output: {word} }} }}", status=1
    )


def test_a_deploy_net_is_not_failed_for_train():
    said = checked(
        sketch.text(f"""in Input > x {sketch.shaped(X)}
        a ReLU x > a include {{ phase: TEST }}
        b ReLU a > b""")
    )
    assert "TRAIN" not in said


@pytest.fixture
def plugin(monkeypatch):
    """The manual's, as grn.py."""
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    source = re.search(r"```python\n(# grn.py\n.*?)```", page, re.DOTALL)[1]
    assert source.count("\n") <= 30
    Path("grn.py").write_text(source)
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    monkeypatch.setattr(plugins, "_schemas", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield one_layer_text("GRN", "grn_param { bias: 11 }", [(1, 2)])
    sys.modules.pop("grn", None)
    plugins.load_installed.cache_clear()


def test_a_plugin_brings_its_own_message(plugin):
    assert 'no field "grn_param"' in checked(plugin, status=1)
    assert "OK" in checked(plugin, flags="--plugin grn.py")
    prototxt.write(prototxt.read_net("net.prototxt").message, "again.prototxt")
    net = minicaffe.Net("again.prototxt", TEST)
    np.testing.assert_allclose(net.forward(x0=[[3, 4]])["y0"], [[3 / 6, 4 / 6]], rtol=1e-6)
    np.testing.assert_allclose(net.backward(y0=[[1, 0]])["x0"], [[27 / 216, -12 / 216]], rtol=1e-5)
    assert 'did you mean "bias"' in checked(plugin.replace("bias", "biass"), status=1)
    assert "there is no plug-in" in checked(plugin, status=1, flags="--plugin absent")


def test_an_installed_plugin_needs_no_flag(plugin, tmp_path):
    (tmp_path / "grn-1.dist-info").mkdir()
    (tmp_path / "grn-1.dist-info" / "METADATA").write_text("Name: grn\nVersion: 1\n")
    (tmp_path / "grn-1.dist-info" / "entry_points.txt").write_text("[minicaffe.plugins]\ngrn = grn\n")
    sys.path.append(str(tmp_path))
    plugins.load_installed.cache_clear()
    assert "OK" in checked(plugin)


def test_a_schema_may_have_enums_and_add_to_our_messages(plugin):
    plugins.declare(
        "Odd",
        """optional OddParameter odd_param = 7;  // the number is not used
        message OddParameter {
          enum Mode { A = 0; B = 1; };
          optional Mode mode = 1 [default = B];
          repeated FillerParameter filler = 2;
          optional string note = 3 [default = "a // b"];
        }
        message ReLUParameter { optional float negative_slope = 1; optional float cap = 3 [default = -1.5]; }""",
    )
    (layer,) = prototxt.parse_net(
        "layer { odd_param { filler { std: 2 } } relu_param { cap: 6 } }"
    ).message.layer
    seen = plugins.converted(layer, plugins.extended(type(layer)))
    assert (seen.odd_param.mode, seen.odd_param.filler[0].std, seen.odd_param.note, seen.relu_param.cap) == (
        1,
        2,
        "a // b",
        6,
    )
    for schema, fault in (
        ("optional Absent a_param = 1;", "Absent"),
        ("message A { float x = 1; }", "float x"),
        ("message A {", "never closed"),
    ):
        with pytest.raises(CaffeError, match=fault):
            plugins.declare("Bad", schema)
