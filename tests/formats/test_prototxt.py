import time

import pytest
from google.protobuf import text_format

from minicaffe.errors import CaffeError
from minicaffe.formats import prototxt
from minicaffe.log import logger
from minicaffe.proto import caffe_pb2 as pb

NET = """\
name: "réseau"  # a comment with "quotes" and { a brace
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer {
  name: "conv#1"
  type: "Conv" 'olution'
  bottom: "data"
  top: "conv1"
  convolution_param: <
    kernel_size: 3, kernel_size: 5;
    num_output: 2
  >
}
"""


def marked(position):
    """The line number, and the text that is underlined."""
    return position.line, position.text[position.column - 1 :][: position.length]


def fault(text, parse=prototxt.parse_net):
    with pytest.raises(CaffeError) as caught:
        parse(text)
    return caught.value


@pytest.mark.parametrize(
    "path, expected",
    [
        (("layer", 1, "convolution_param", "kernel_size", 1), (9, "kernel_size: 5")),
        (("layer", 1, "convolution_param", "kernel_size"), (9, "kernel_size: 3")),
        (("layer", 1, "convolution_param", "pad", 0), (8, "convolution_param")),
        (("layer", 1, "top", 0), (7, 'top: "conv1"')),
        (("layer", 1, "pooling_param", "pad"), (3, "layer")),
        (("layer", 0, "input_param", "shape", 0, "dim", 1), (2, "3")),
        (("force_backward",), (1, "")),
    ],
)
def test_a_field_or_its_nearest_ancestor_is_located(path, expected):
    assert marked(prototxt.parse_net(NET).locate(*path)) == expected


def test_an_error_shows_the_place_the_layer_and_the_cure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "n.prototxt").write_text(NET.replace("num_output", "num_ouput"), encoding="utf-8")
    assert fault("n.prototxt", prototxt.read_net).render() == (
        'n.prototxt:10:5: error: layer "conv#1": convolution_param has no field "num_ouput"\n'
        "  10 |     num_ouput: 2\n"
        "     |     ^^^^^^^^^\n"
        '  help: did you mean "num_output"?'
    )


@pytest.mark.parametrize(
    "text, underlined, said",
    [
        ('layer { kernel_size: 3 name: "late" }', "kernel_size", 'layer "late": layer has no field'),
        ("layer { kernel_size: 3 }", "kernel_size", "belongs inside convolution_param or pooling_param"),
        ('layer { name: "a" \n layer { name: "b" }', "layer", 'a "}" may be missing'),
        ("layer { relu_param { }", "{", "never closed"),
        ("layer { } }", "}", "closes nothing"),
        ("layer { focal_loss_xyz { } }", "focal_loss_xyz", "layer has no field"),
        ("layer { blobs_lr: 1 }", "blobs_lr", "lr_mult"),
        ('layer { param: "w" }', '"w"', 'param { name: "w" }'),
        ("layer { type: CONVOLUTION }", "CONVOLUTION", "old syntax"),
        ("layer { type: Convolution }", "Convolution", 'write "Convolution"'),
        ('layers { type: "ReLU" }', '"ReLU"', 'write "layer" in place of "layers"'),
        ("layers { type: REELU }", "REELU", 'did you mean "RELU"'),
        ("layers { scale_param { } }", "scale_param", "old syntax, which lacks it"),
        ("layer { pooling_param { pool: AVG } }", "AVG", "one of MAX, AVE, STOCHASTIC"),
        ('layer { pooling_param { pool: "MAX" } }', '"MAX"', "remove the quotes"),
        ("layer { pooling_param { pad: -1 } }", "-1", "whole number from 0"),
        ("layer { pooling_param { pad: 1.0 } }", "1.0", "whole number"),
        ("layer { pooling_param { pad_h: [1, 2] } }", "[", "takes one value"),
        ("layer { pooling_param { pad_h: 1\n pad_h: 2 } }", "pad_h", "the one on line 1"),
        ("layer { pooling_param { pad = 1 } }", "=", 'expected ":" after "pad"'),
        ("layer { loss_weight: 0,5 }", "5", "expected a field name"),
        ("layer { loss_weight: [1 2] }", "2", 'expected "," or "]"'),
        ("force_backward: yes", "yes", "true or false"),
        ("name:", "", "the end of the file"),
        ('name: "open\nforce_backward: true', '"', "not closed"),
        ('name: "C:\\users\\x"', '"C:\\users\\x"', 'write paths with "/"'),
        ("// comment", "/", 'comments begin with "#"'),
        ("name: \u201cnet\u201d", "\u201c", "curly quote (U+201C)"),
        ('layer {\n\u00a0\u00a0name: "a" }', "\u00a0", "non-breaking space"),
        ('name\uff1a"a"', "\uff1a", 'replace it with ":"'),
        ('name: "\udcb2\udce3"', '"\udcb2\udce3"', "save the file as UTF-8"),
        ("base_lr: 0.1", "base_lr", "this is a solver file, where a net is needed"),
        ("layer { } layers { }", "layers", "mixes"),
        ('input: "a" input_dim: 1 input_dim: 3', "input_dim: 3", "the inputs call for 4"),
        ('layers { layer { type: "inerproduct" } }', 'type: "inerproduct"', '"innerproduct"'),
        ("state {" * 5000, "state", "state has no field"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_mistakes(text, underlined, said):
    error = fault(text)
    assert marked(error.position)[1] == underlined
    assert said in str(error)


@pytest.mark.parametrize(
    "content",
    [
        NET.replace("\n", "\r\n").encode(),
        NET.replace("\n", "\r").encode(),
        NET.encode("utf-8-sig"),
        NET.replace("  ", "\t").strip().encode(),
        "# 卷积层 “引号”\u00a0\n\n".encode() + NET.encode(),
        "# 卷积层 乗\n".encode("gbk") + NET.encode(),
    ],
    ids=["crlf", "cr", "bom", "tabs", "utf8_comment", "gbk_comment"],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "mon modèle.prototxt").write_bytes(content)
    document = prototxt.read(path)
    assert document.message == text_format.Parse(NET, pb.NetParameter())
    assert marked(document.locate("layer", 1, "top"))[1] == 'top: "conv1"'


@pytest.mark.parametrize(
    "content, said",
    [
        (NET.encode("utf-16"), ":1:4: error: the file holds a NUL byte, so it is binary or UTF-16"),
        (b"", "is empty"),
        (b"\n\n<!DOCTYPE html>\n<html>", "is an HTML page"),
        (b"#" * (prototxt.MAX_TEXT + 1), "limit of 32 MiB"),
        (b"layer { }\n" * 100_001, ":100001:1: error: the net is over the limit of 100,000 layers"),
    ],
    ids=["utf16", "empty", "html", "size", "layers"],
)
def test_unreadable_files_are_refused_at_once(tmp_path, content, said):
    (tmp_path / "n").write_bytes(content)
    start = time.process_time()
    assert said in str(fault(tmp_path / "n", prototxt.read))
    assert time.process_time() - start < 1


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in str(fault(tmp_path / "n", prototxt.read))
    assert "Is a directory" in str(fault(tmp_path, prototxt.read))


def test_read_tells_a_solver_from_a_net(tmp_path):
    (tmp_path / "s").write_text('# layer { }\ndebug_info: true net_param { name: "n" }')
    assert isinstance(prototxt.read(tmp_path / "s").message, pb.SolverParameter)
    assert "this is a net file" in str(fault(NET, prototxt.parse_solver))


def test_positions_follow_a_child_and_an_edit():
    solver = prototxt.parse_solver("base_lr: 1\nnet_param {\n" + NET + "}")
    net = solver.child("net_param")
    edited = net.edited(pb.NetParameter(layer=[{"name": "new"}, net.message.layer[1]]), [None, 1])
    assert edited.locate("layer", 0, "name") is None
    error = edited.error("bad", "layer", 1, "bottom", 0)
    assert (error.layer, marked(error.position)) == ("conv#1", (8, 'bottom: "data"'))


V0 = """
input: "data" input_dim: 1 input_dim: 3 input_dim: 8 input_dim: 8
layers { layer { name: "pad" type: "padding" pad: 2 } bottom: "data" top: "padded" }
layers {
  layer { name: "c" type: "conv" num_output: 4 kernelsize: 5 biasterm: false blobs_lr: 1 blobs_lr: 2 }
  bottom: "padded" top: "c"
}
layers { layer { name: "d" type: "images" source: "s" batchsize: 2 cropsize: 3 shuffle_images: true } }
"""
V0_UPGRADED = """
layer { name: "input" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer {
  name: "c" type: "Convolution" bottom: "data" top: "c" param { lr_mult: 1 } param { lr_mult: 2 }
  convolution_param { num_output: 4 kernel_size: 5 pad: 2 bias_term: false }
}
layer {
  name: "d" type: "ImageData" transform_param { crop_size: 3 }
  image_data_param { source: "s" batch_size: 2 shuffle: true }
}
"""
V1 = """
layers { type: DATA data_param { source: "s" scale: 0.5 } include { phase: TEST } }
layers { type: INNER_PRODUCT param: "w" blobs_lr: 1 blobs_lr: 2 weight_decay: 3 blob_share_mode: PERMISSIVE }
layers { type: SOFTMAX_LOSS } layers { type: HDF5_DATA } layers { type: RELU6 } layers { type: CROP }
"""
V1_UPGRADED = """
layer { type: "Data" data_param { source: "s" } transform_param { scale: 0.5 } include { phase: TEST } }
layer {
  type: "InnerProduct"
  param { name: "w" lr_mult: 1 decay_mult: 3 share_mode: PERMISSIVE } param { lr_mult: 2 }
}
layer { type: "SoftmaxWithLoss" } layer { type: "HDF5Data" } layer { type: "ReLU6" }
layer { type: "Crop" crop_param { computed_offset: true } }
"""
INPUTS = """
input: "a" input_shape { dim: 1 }
input: "b" input_shape { dim: 2 }
layer { type: "BatchNorm" param { name: "m" } param { lr_mult: 1 } param { } }
"""
INPUTS_UPGRADED = """
layer { name: "input" type: "Input" top: ["a", "b"] input_param { shape { dim: 1 } shape { dim: 2 } } }
layer {
  type: "BatchNorm" param { name: "m" lr_mult: 0 decay_mult: 0 }
  param { lr_mult: 0 decay_mult: 0 } param { lr_mult: 0 decay_mult: 0 }
}
"""


@pytest.mark.parametrize(
    "old, new", [(V0, V0_UPGRADED), (V1, V1_UPGRADED), (INPUTS, INPUTS_UPGRADED)], ids=["v0", "v1", "inputs"]
)
def test_upgrades(old, new):
    expected = text_format.Parse(new, pb.NetParameter())
    assert prototxt.parse_net(old).message == expected
    assert prototxt.parse_solver(f"test_net_param {{ {old} }}").message.test_net_param[0] == expected


@pytest.mark.parametrize(
    "text, path, expected",
    [
        (V0, (1, "convolution_param", "kernel_size", 0), (5, "kernelsize: 5")),
        (V0, (2, "type"), (8, 'type: "images"')),
        (V0, (0, "input_param", "shape", 0), (2, "input_dim: 1")),
        (V1, (0, "transform_param", "scale"), (2, "scale: 0.5")),
        (V1, (1, "param", 1, "lr_mult"), (3, "blobs_lr: 2")),
        (INPUTS, (0, "top", 1), (3, 'input: "b"')),
        (INPUTS, (1, "param", 1, "lr_mult"), (4, "lr_mult: 1")),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_upgraded_fields_are_located_where_they_were_written(text, path, expected):
    assert marked(prototxt.parse_net(text).locate("layer", *path)) == expected
    inlined = prototxt.parse_solver(f"net_param {{ {text} }}").child("net_param")
    assert marked(inlined.locate("layer", *path)) == expected


def test_a_v0_field_on_the_wrong_type_is_dropped_aloud(monkeypatch):
    monkeypatch.setattr(logger, "warning", (lines := []).append)
    net = prototxt.parse_net('layers { layer { type: "relu" stride: 2 } }').message
    assert net == pb.NetParameter(layer=[{"type": "ReLU"}])
    assert "stride means nothing" in lines[0]


def test_the_old_solver_type():
    assert prototxt.parse_solver("solver_type: ADADELTA").message == pb.SolverParameter(type="AdaDelta")
    assert "both" in str(fault('solver_type: ADAM type: "SGD"', prototxt.parse_solver))
