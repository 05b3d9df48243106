import json
import struct
from pathlib import Path

import numpy as np
import pytest

import minicaffe
from minicaffe.cli import main
from minicaffe.convert.mxnet import import_mxnet
from minicaffe.errors import CaffeError
from minicaffe.formats import prototxt
from minicaffe.formats.mxnet import read_params
from minicaffe.graph import Graph

CASES = Path(__file__).with_name("mxnet")  # recorded from MXNet 1.9.1
with np.load(CASES / "operators.npz") as archive:
    RECORDED = dict(archive)
HEADER = struct.pack("<QQ", 0x112, 0)


def command(*words):
    return main(["import-mxnet", *map(str, words)])


def symbol_of(path, op, attrs=None, variables=("data",)):
    nodes = [{"op": "null", "name": name, "inputs": []} for name in variables]
    nodes.append(
        {"op": op, "name": "it", "attrs": attrs or {}, "inputs": [[i, 0] for i in range(len(nodes))]}
    )
    path.write_text(json.dumps({"nodes": nodes, "heads": [[len(variables), 0]]}))
    return path


@pytest.mark.parametrize("name", sorted(path.name.removesuffix("-io.npz") for path in CASES.glob("*-io.npz")))
def test_whole_models_match_mxnet(tmp_path, name):
    with np.load(CASES / f"{name}-io.npz") as file:
        expected = dict(file)
    files = CASES / f"{name}-symbol.json", CASES / f"{name}-0000.params"
    assert command(*files, "--shape", ",".join(map(str, expected["data"].shape)), "-o", tmp_path / "m") == 0
    net = minicaffe.Net(tmp_path / "m.prototxt", minicaffe.TEST, weights=tmp_path / "m.caffemodel")
    (output,) = net.forward(data=expected["data"]).values()
    np.testing.assert_allclose(output, expected["output"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", [key.removesuffix("/symbol") for key in RECORDED if key.endswith("/symbol")])
def test_operators_match_mxnet_at_a_batch_size_other_than_the_imports(tmp_path, name):
    RECORDED[f"{name}/symbol"].tofile(tmp_path / "symbol")
    (tmp_path / "params").write_bytes(bytes(RECORDED.get(f"{name}/params", HEADER + bytes(16))))
    model = import_mxnet(tmp_path / "symbol", tmp_path / "params", [("", (1, 4, 6, 5))], name)
    definition, weights = model.save(str(tmp_path / "m"))
    net = minicaffe.Net(definition, minicaffe.TEST, weights=weights)
    net.blobs["data"].reshape(*RECORDED["data"].shape)
    outputs = net.forward(data=RECORDED["data"])
    assert sorted(outputs) == sorted(model.outputs)
    for index, blob in enumerate(model.outputs):
        expected = RECORDED[f"{name}/{index}"]
        np.testing.assert_allclose(outputs[blob], expected, rtol=1e-4, atol=1e-5, err_msg=blob, strict=True)


def test_the_bundled_alexnet_is_the_import_and_has_mxnets_shapes(tmp_path):
    assert (
        command(CASES / "alexnet-symbol.json", "--shape=1,3,224,224", "-o", tmp_path / "alexnet_mxnet") == 0
    )
    assert [path.suffix for path in tmp_path.iterdir()] == [".prototxt"]
    document = prototxt.read_net(Path(__file__).parents[2] / "models/alexnet_mxnet/net.prototxt")
    assert document.message == prototxt.read_net(tmp_path / "alexnet_mxnet.prototxt").message
    shapes = {}
    for node in Graph(document, minicaffe.TEST, static=True).nodes:
        shapes[node.name if node.type == "Input" else f"{node.name}_output"] = list(node.top_shapes[0])
        shapes |= {f"{node.name}_{role}": list(p.shape) for role, p in zip(("weight", "bias"), node.params)}
    assert (
        shapes | {"softmax_label": [1]} == json.loads((CASES / "alexnet-shapes.json").read_text())["shapes"]
    )
    assert [layer.type for layer in document.message.layer].count("Dropout") == 2


def test_what_mxnet_leaves_alone_in_training_is_left_alone(tmp_path):
    symbol = symbol_of(tmp_path / "s", "BatchNorm", {}, ("data", "it_gamma", "it_beta"))
    gamma, beta = import_mxnet(symbol, None, [("", (1, 2, 3, 3))], "n").net.layer[-1].param
    assert (gamma.lr_mult, beta.lr_mult, beta.decay_mult) == (0, 1, 0)


def test_several_inputs_take_their_shapes_in_order_or_by_name(tmp_path):
    symbol = symbol_of(tmp_path / "s", "Concat", {}, ("left", "right"))
    for shapes in (["1,2", "1,3"], ["right=1,3", "1x2"]):
        assert command(symbol, "--shape", shapes[0], "--shape", shapes[1], "-o", tmp_path / "m") == 0
        graph = Graph(prototxt.read_net(tmp_path / "m.prototxt"), minicaffe.TEST)
        assert graph.shapes == {"left": (1, 2), "right": (1, 3), "it": (1, 5)}


@pytest.mark.parametrize(
    "op, attrs, said",
    [
        ("_contrib_MultiBoxPrior", {}, "no Caffe form: _contrib_MultiBoxPrior"),
        ("LeakyReLU", {"act_type": "gelu"}, "act_type gelu has no Caffe form"),
        ("Pooling", {"kernel": "(2, 2)", "layout": "NHWC"}, "layout NHWC"),
        ("Pooling", {"kernel": "(7, 7)", "stride": "(7, 7)", "pooling_convention": "full"}, "check --shape"),
        ("Pooling", {"kernel": "2,2", "stride": "2,2", "pad": "1,1", "pooling_convention": "full"}, "wholly"),
        ("LRN", {}, 'lacks its attribute "nsize"'),
        ("LRN", {"nsize": "five"}, "not valid"),
        ("elemwise_add", {}, "too few"),
    ],
)  # fmt: skip
def test_what_cannot_be_converted_is_named(tmp_path, op, attrs, said):
    with pytest.raises(CaffeError, match=said):
        import_mxnet(symbol_of(tmp_path / "s", op, attrs), None, [("", (1, 2, 5, 5))], "n")


@pytest.mark.parametrize(
    "symbol, params, shape, said",
    [
        ("mini_alexnet-symbol.json", "mini_alexnet-0000.params", "1,3,224,224", "was trained with"),
        ("mini_alexnet-symbol.json", "mini_gluon-0000.params", "1,3,128,128", "no array in"),
        ("mini_alexnet-symbol.json", "mini_alexnet-io.npz", "1,3,128,128", "not an MXNet parameter file"),
        ("mini_alexnet-symbol.json", "mini_alexnet-0000.params", "3,128,128", "check --shape"),
        ("alexnet-shapes.json", "mini_alexnet-0000.params", "1,3,128,128", "not an MXNet symbol file"),
    ],
)  # fmt: skip
def test_mistakes_write_nothing(tmp_path, capsys, symbol, params, shape, said):
    assert command(CASES / symbol, CASES / params, "--shape", shape, "-o", tmp_path / "m") == 1
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "record, expected",
    [
        ("c9fa93f9 00000000 01000000 0200000000000000 01000000 00000000 02000000 003c0040", [1, 2]),
        ("c9fa93f9 00000000 01000000 0200000000000000 01000000 00000000 0c000000 803f0040", [1, 2]),
        ("cafa93f9 00000000 00000000 02000000 01000000 00000000 00000040", 2),
        ("c9fa93f9 00000000 00000000", []),
    ],
    ids=["float16", "bfloat16", "numpy_scalar_from_a_gpu", "empty"],
)
def test_array_records(tmp_path, record, expected):
    content = HEADER + struct.pack("<Q", 1) + bytes.fromhex(record) + struct.pack("<QQ", 1, 5) + b"aux:a"
    (tmp_path / "p").write_bytes(content)
    assert {name: array.tolist() for name, array in read_params(tmp_path / "p").items()} == {"a": expected}
    (tmp_path / "p").write_bytes(content[:-1])
    with pytest.raises(CaffeError, match="is truncated"):
        read_params(tmp_path / "p")
