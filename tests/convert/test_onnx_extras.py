"""What an ONNX export can carry: metadata, its preprocessing, float16, and weights in a second file."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from runs import run

import minicaffe
from minicaffe.convert import to_onnx
from minicaffe.data.preprocessing import Preprocessing

NET = """input: "data" input_shape { dim: [2, %d, 16, 16] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 64 kernel_size: 3 weight_filler { type: "msra" } } }
layer { name: "up" type: "Upsample" bottom: "conv" top: "up" upsample_param { scale: 2 } }
layer { name: "pool" type: "Pooling" bottom: "up" top: "pool" pooling_param { global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 40 weight_filler { type: "xavier" } } }
"""
X = np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET % 3)
    net = minicaffe.Net("net.prototxt", minicaffe.TEST)
    net.save("net.caffemodel")
    return net


def result(**inputs):
    onnx.checker.check_model("model.onnx", full_check=True)
    return onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0]


@pytest.mark.parametrize("half", ["", "--half"])
@pytest.mark.parametrize("limit", [to_onnx.storing.LIMIT, 1000])
def test_float16_and_weights_over_the_limit(net, half, limit, monkeypatch):
    monkeypatch.setattr(to_onnx.storing, "LIMIT", limit)
    run(f"minicaffe export net.prototxt net.caffemodel -o model.onnx {half}")
    assert Path("model.onnx.data").exists() == (limit == 1000)
    weights = [x for x in onnx.load("model.onnx").graph.initializer if len(x.dims) > 1]
    assert {x.data_type for x in weights} == {onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.FLOAT}
    assert_allclose(result(data=X), net.forward(data=X)["fc"], atol=0.03 if half else 1e-5, strict=True)


def test_a_net_that_overflows_float16_is_refused(net):
    net.params["conv"][0].data[...] *= 1e5
    net.save("net.caffemodel")
    assert "in float16" in run("minicaffe export net.prototxt net.caffemodel -o model.onnx --half", status=1)
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize(
    "channels, steps",
    [
        (3, Preprocessing(size=(20, 24), crop=16, mean=np.float32([104, 117, 123]), scale=0.5)),
        (3, Preprocessing(order="RGB", shape=(3, 16, 16), crop_fraction=0.875, std=np.float32([1, 2, 4]))),
        (1, Preprocessing(channels=1, shape=(1, 16, 16), mean=np.ones((1, 16, 16), np.float32))),
    ],
)
def test_built_in_preprocessing_is_predicts_to_a_grey_level(channels, steps):
    Path("net.prototxt").write_text(
        (NET % channels).partition("layer")[0] + 'layer { name: "y" type: "Power" bottom: "data" top: "y" }'
    )
    to_onnx.export(minicaffe.Net("net.prototxt", minicaffe.TEST), "model.onnx", steps=steps, prepare=True)
    for size in (45, 70), (13, 9):
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save("picture.bmp")
        assert_allclose(result(image=pixels[None]), steps.image(Path("picture.bmp")), atol=1.001, strict=True)


def test_metadata_and_the_way_back(net):
    run("minicaffe export net.prototxt net.caffemodel -o model.onnx --rgb --mean 1,2,3 --std 4")
    notes = json.loads(
        onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map["preprocessing"]
    )
    assert (notes["order"], notes["mean"], notes["std"], notes["size"]) == ("RGB", [1, 2, 3], [4], [16, 16])
    run("minicaffe import-onnx model.onnx -o back")
    back = minicaffe.Net("back.prototxt", minicaffe.TEST, weights="back.caffemodel")
    assert list(back.params) == ["conv", "fc"]
    assert_allclose(back.forward_all(data=X)["fc"], net.forward(data=X)["fc"], atol=1e-5)
