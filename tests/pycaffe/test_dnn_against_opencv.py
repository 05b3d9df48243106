"""The same calls on `minicaffe.dnn` and on OpenCV 4's own Caffe reader."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minicaffe
from minicaffe import dnn

cv2 = pytest.importorskip("cv2")
pytestmark = pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromCaffe"), reason="needs OpenCV 4")

FILLERS = 'weight_filler { type: "gaussian" std: 0.2 } bias_filler { type: "gaussian" }'
MAPS = f"""input: "data" input_shape {{ dim: [1, 3, 10, 14] }}
layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param {{ num_output: 4 kernel_size: 3 stride: 2 {FILLERS} }} }}
"""
SLICED = f"""{MAPS}
layer {{ name: "slice" type: "Slice" bottom: "conv" top: "a" top: "b" }}
layer {{ name: "fc" type: "InnerProduct" bottom: "a" top: "fc"
  inner_product_param {{ num_output: 5 {FILLERS} }} }}
layer {{ name: "tanh" type: "TanH" bottom: "b" top: "tanh" }}
"""
POINTS = f"""{MAPS}
layer {{ name: "xy" type: "Reshape" bottom: "conv" top: "xy"
  reshape_param {{ shape {{ dim: [1, -1, 2] }} }} }}
"""
BOXES = f"""{MAPS}
layer {{ name: "loc" type: "Flatten" bottom: "conv" top: "loc" }}
layer {{ name: "c" type: "Convolution" bottom: "conv" top: "c"
  convolution_param {{ num_output: 3 kernel_size: 1 {FILLERS} }} }}
layer {{ name: "sigmoid" type: "Sigmoid" bottom: "c" top: "c" }}
layer {{ name: "conf" type: "Flatten" bottom: "c" top: "conf" }}
layer {{ name: "priors" type: "PriorBox" bottom: "conv" bottom: "data" top: "priors"
  prior_box_param {{ min_size: 4 variance: [0.1, 0.1, 0.2, 0.2] clip: false }} }}
layer {{ name: "out" type: "DetectionOutput" bottom: "loc" bottom: "conf" bottom: "priors" top: "out"
  detection_output_param {{ num_classes: 3 keep_top_k: 20 confidence_threshold: 0.3 code_type: CENTER_SIZE
    share_location: true background_label_id: 0 nms_param {{ nms_threshold: 0.4 top_k: 50 }} }} }}
"""
CROPPED = MAPS + 'layer { name: "crop" type: "Crop" bottom: "data" bottom: "conv" top: "crop" }'
FRAME = np.random.default_rng(0).integers(256, size=(37, 61, 3), dtype=np.uint8)
BLOB = cv2.dnn.blobFromImage(FRAME, 1 / 128, (14, 10), (128, 128, 128))


@pytest.fixture
def files(file_of):
    def write(text):
        minicaffe.Net(definition := file_of(text), minicaffe.TEST, seed=1).save("w.caffemodel")
        return str(definition), "w.caffemodel"

    return write


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, tuple):
        assert len(found) == len(wanted)
        for pair in zip(found, wanted):
            assert_same(*pair)
    elif isinstance(wanted, str):
        assert found == wanted
    else:
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)


NET_CALLS = """forward()
forward(None)
forward(outputName="slice")
forward(None, "slice")
forward(outputBlobs=None, outputName="slice")
forward([])
forward(("fc", "conv"))
forward(outBlobNames=["tanh", "fc"], outputBlobs=None)
forwardAndRetrieve(["slice", "fc"])
getLayerId("_input")
getLayer(0).name
getLayer(0).type
getLayer(0).outputNameToIndex("data")
getLayer(0).outputNameToIndex("im_info")
getLayer(layerName="fc").type
getLayerTypes()
getLayersCount("Slice")
getUnconnectedOutLayers()
getParam("fc")
getLayersShapes((2, 3, 10, 14))
getLayersShapes([(2, 3, 10, 14)])
getMemoryConsumption((2, 3, 10, 14))
getMemoryConsumption(0, (2, 3, 10, 14))
getMemoryConsumption(1, [(2, 3, 10, 14)])""".splitlines()


@pytest.mark.parametrize("call", NET_CALLS)
def test_a_method_of_net(call, files):
    def result(module):
        net = module.readNet(*paths)
        net.setInput(BLOB)
        return eval(f"net.{call}", {"net": net})

    paths = files(SLICED)
    assert_same(result(dnn), result(cv2.dnn))


MODEL_CALLS = [
    ("Model", SLICED, "predict(FRAME)"),
    ("Model", MAPS, "setInputSize(9, 21).setInputCrop(True).predict(FRAME)"),
    ("Model", MAPS, "setInputScale((0.01, 0.02, 0.03)).setInputMean(9).predict(FRAME.astype('f'))"),
    ("Model", MAPS, "setInputScale(0.02).setInputSwapRB(False).setInputSize((8, 5)).predict(FRAME)"),
    ("ClassificationModel", MAPS, "classify(FRAME)"),
    ("Model", SLICED, "setOutputNames(['fc']).predict(FRAME)"),
    ("ClassificationModel", MAPS, "setEnableSoftmaxPostProcessing(True).classify(FRAME)"),
    ("SegmentationModel", MAPS, "segment(FRAME)"),
    ("KeypointsModel", MAPS, "estimate(FRAME, 1)"),
    ("KeypointsModel", POINTS, "estimate(FRAME)"),
    ("DetectionModel", BOXES, "detect(FRAME)"),
    ("DetectionModel", BOXES, "detect(FRAME, confThreshold=0.7, nmsThreshold=0.1)"),
    ("DetectionModel", BOXES, "detect(FRAME, 2)"),
]


@pytest.mark.parametrize("kind, text, call", MODEL_CALLS, ids=[call for _, _, call in MODEL_CALLS])
def test_a_method_of_a_model(kind, text, call, files):
    def result(module):
        model = getattr(module, kind)(*paths)
        model.setInputParams(1 / 128, (14, 10), (100, 128, 150), swapRB=True)
        return eval(f"model.{call}", {"model": model, "FRAME": FRAME})

    paths = files(text)
    assert_same(result(dnn), result(cv2.dnn))


def test_a_model_takes_its_size_from_the_net(files):
    paths = files(MAPS)
    assert_same(dnn.Model(dnn.readNet(*paths)).predict(FRAME), cv2.dnn.Model(*paths).predict(FRAME))


def test_opencv_reads_our_shrunk_weights_as_its_own(files):
    definition, weights = files(SLICED)
    dnn.shrinkCaffeModel(weights, "ours"), cv2.dnn.shrinkCaffeModel(weights, "theirs")
    ours, theirs = (cv2.dnn.readNetFromCaffe(definition, name).getParam("fc") for name in ("ours", "theirs"))
    np.testing.assert_array_equal(ours, theirs)


class Centre:
    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):
        self.cuts = [slice((n - m) // 2, (n + m) // 2) for n, m in zip(inputs[0][2:], inputs[1][2:])]
        return [[*inputs[0][:2], *inputs[1][2:]]]

    def forward(self, inputs):
        return [inputs[0][:, :, *self.cuts]]


@pytest.mark.parametrize("before_reading", [True, False])
def test_a_class_registered_with_opencv_alone_is_used(before_reading, files):
    paths, nets = files(CROPPED), []
    if not before_reading:
        nets.append(dnn.readNet(*paths))
        assert nets[0].getLayerNames() == ("conv", "crop")
    cv2.dnn_registerLayer("Crop", Centre)
    try:
        for net in nets or [dnn.readNet(*paths), cv2.dnn.readNet(*paths)]:
            net.setInput(BLOB)
            assert_same(net.forward(), BLOB[:, :, 3:7, 4:10])
    finally:
        cv2.dnn_unregisterLayer("Crop")


def test_failures_are_opencvs_too(files):
    for call in lambda: dnn.readNet("absent.prototxt"), lambda: dnn.Model(*files(MAPS)).predict(None):
        with pytest.raises(cv2.error) as caught:
            call()
        assert isinstance(caught.value, minicaffe.CaffeError) and caught.value.msg == str(caught.value)


INSTALLED = """
import sys, numpy as np, minicaffe.dnn as ours
ours.install(replace=True), ours.install(replace=True)
assert "cv2" not in sys.modules
import cv2
assert isinstance(cv2.dnn.readNetFromCaffe(*sys.argv[1:]), ours.Net)
for model in cv2.dnn_DetectionModel(*sys.argv[1:]), cv2.dnn.DetectionModel(cv2.dnn.readNet(*sys.argv[1:])):
    assert isinstance(model, ours.DetectionModel) and isinstance(model, cv2.dnn.DetectionModel)
other = cv2.dnn.readNet("other.onnx")
assert isinstance(other, cv2.dnn.Net) and isinstance(cv2.dnn.Model(other), cv2.dnn.Model)
assert not isinstance(cv2.dnn.Model("other.onnx"), ours.Model)

class Zeros:
    def __init__(self, params, blobs): self.size = params["num_output"]
    def getMemoryShapes(self, inputs): return [[self.size]]
    def forward(self, inputs): return [np.zeros(self.size)]

cv2.dnn_registerLayer("Convolution", Zeros)
assert cv2.dnn.Model(*sys.argv[1:]).predict(np.ones((5, 5, 3), "u1"))[0].tolist() == [0] * 4
cv2.dnn_unregisterLayer("Convolution")
assert cv2.dnn.Model(*sys.argv[1:]).predict(np.ones((5, 5, 3), "u1"))[0].shape == (1, 4, 4, 6)
"""


def test_install_takes_caffes_files_and_leaves_the_rest(files):
    onnx = pytest.importorskip("onnx")
    graph = '<ir_version: 7, opset_import: ["": 13]> g (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(graph), "other.onnx")
    Path("script.py").write_text(INSTALLED)
    subprocess.run([sys.executable, "script.py", *files(MAPS)], check=True)


def test_install_leaves_a_version_that_reads_caffes_files():
    reader = cv2.dnn.readNetFromCaffe
    dnn.install()
    assert cv2.dnn.readNetFromCaffe is reader is not dnn.readNetFromCaffe
