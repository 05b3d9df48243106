import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import caffe
import pytest
from caffe import draw

from minicaffe.cli import main
from minicaffe.formats.prototxt import parse_net

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

NET = """
layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 3, 9, 9] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 1 } param { lr_mult: 2 }
        convolution_param { num_output: 4 kernel_size: 3 stride: 2 } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "drop" type: "Dropout" bottom: "conv" top: "conv" include { phase: TRAIN } }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE kernel_size: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "conv" top: "fc" inner_product_param { num_output: 5 }
        exclude { phase: TRAIN } }
"""
MESSAGE = parse_net(NET).message
ODD = r'<b>&amp; "a|b" {c}: é \N \\'


def texts(svg):
    return [text.text for text in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_helpers():
    _, conv, relu, _, pool, fc = MESSAGE.layer
    assert draw.get_layer_label(conv, "TB") == '"conv (Convolution) kernel size: 3 stride: 2 pad: 0"'
    assert draw.get_layer_label(conv, "LR", display_lrm=True).endswith(r'pad: 0\nlr mult: 1, 2"')
    assert r"pool\n(AVE Pooling)\nkernel size: 2" in draw.get_layer_label(pool, "LR")
    assert [draw.get_edge_label(layer) for layer in (conv, relu, fc)] == ["4", '""', "5"]
    assert draw.get_edge_label(caffe.layers.Data(batch_size=7).to_proto().layer[0]) == "Batch 7"
    assert [draw.get_layer_lr_mult(layer) for layer in (conv, relu)] == [(1, 2), ("", "")]
    assert draw.get_pooling_types_dict() == {0: "MAX", 1: "AVE", 2: "STOCHASTIC"}


@pytest.mark.parametrize(
    "phase, absent",
    [(None, []), (caffe.TEST, ["drop_Dropout"]), (caffe.TRAIN, ["fc_InnerProduct", "fc_blob"])],
)
def test_pycaffe_graph(phase, absent):
    colours = {"in_Input": "#6495ED", "conv_Convolution": "#FF5050", "pool_Pooling": "#FF9900"}
    colours |= {"relu_ReLU": "#90EE90", "drop_Dropout": "#90EE90", "fc_InnerProduct": "#CC33FF"}
    colours |= {f"{name}_blob": "#E0E0E0" for name in ("data", "conv", "pool", "fc")}
    nodes = draw.get_pydot_graph(MESSAGE, "LR", phase=phase).get_nodes()
    found = {node.get_name().strip('"'): node.get("fillcolor") for node in nodes}
    assert found == {name: colour for name, colour in colours.items() if name not in absent}


def test_command_draws_chains_as_blocks_with_shapes_on_the_edges(file_of, monkeypatch):
    monkeypatch.setenv("PATH", "")  # DOT text needs no Graphviz
    assert main(["draw", str(file_of(NET)), "-o", "net.dot", "--phase", "TRAIN"]) == 0
    text = Path("net.dot").read_text()
    blocks = [
        re.findall(r'bgcolor="\S+">(?:<b>)?(\w+)', line) for line in text.splitlines() if "<table" in line
    ]
    assert blocks == [["in"], ["conv", "relu", "drop"], ["pool"]]
    assert re.findall(r'-> \w+ \[label=" (\S+)"', text) == ["1x3x9x9", "1x4x4x4", "1x4x3x3"]


def test_without_graphviz_it_says_how_to_get_it(file_of, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["draw", str(file_of(NET)), "-o", "net.svg"]) == 1
    assert "install the package graphviz" in capsys.readouterr().err and not Path("net.svg").exists()


@needs_graphviz
def test_formats(tmp_path):
    assert draw.draw_net(MESSAGE, "LR").startswith(b"\x89PNG")
    for name, start in ("a.SVG", b"<?xml"), ("a.raw", b"digraph"):
        draw.draw_net_to_file(MESSAGE, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    for name in "a.nope", "a":
        with pytest.raises(caffe.CaffeError, match="ending in .svg"):
            draw.draw_net_to_file(MESSAGE, tmp_path / name)


@needs_graphviz
def test_names_stay_text(file_of):
    n = caffe.NetSpec()
    n[ODD] = caffe.layers.Input(shape={"dim": 1})
    message = n.to_proto()
    message.name = ODD
    assert texts(draw.draw_net(message, "LR", "svg")).count(ODD) == 2
    path = file_of(message)
    assert main(["draw", str(path)]) == 0
    assert texts(path.with_suffix(".svg").read_bytes()).count(ODD) == 3


@needs_graphviz
def test_a_net_with_faults_or_python_layers_is_still_drawn(file_of, capsys):
    more = """layer { name: "mine" type: "Python" bottom: "fc" top: "a" python_param { module: "absent" } }
              layer { name: "new" type: "MadeUp" bottom: "a" bottom: "nothing" top: "b" }"""
    assert main(["draw", str(file_of(NET + more)), "-o", "net.svg"]) == 0
    assert {"mine", "new"} <= set(texts(Path("net.svg").read_bytes()))
    assert 'warning: layer "new": unknown layer type' in capsys.readouterr().err
