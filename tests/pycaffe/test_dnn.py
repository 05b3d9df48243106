import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minicaffe
from minicaffe import dnn

NET = """
input: "data" input_shape { dim: [1, 2, 4, 4] }
layer { name: "halve" type: "Power" bottom: "data" top: "data" power_param { scale: 0.5 } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "sum" convolution_param {
  num_output: 1 kernel_size: 1 weight_filler { value: 2 } bias_filler { value: -5 } } }
layer { name: "relu" type: "ReLU" bottom: "sum" top: "sum" }
layer { name: "twin" type: "Power" bottom: "sum" top: "b" power_param { shift: 1 } }
layer { name: "twin" type: "Scale" bottom: "sum" top: "a" scale_param { filler { value: 10 } } }
"""
SSD = """
layer { name: "in" type: "Input" top: "loc" top: "conf" top: "priors" input_param {
  shape { dim: [1, 4] } shape { dim: [1, 2] } shape { dim: [1, 2, 4] } } }
layer { name: "out" type: "DetectionOutput" bottom: "loc" bottom: "conf" bottom: "priors" top: "out"
  detection_output_param { num_classes: 2 keep_top_k: 3 confidence_threshold: 0.5 } }
"""
BLOB = np.array([1, 2, 3, 4], "f").reshape(1, 2, 1, 2)  # the channels sum to 4 and 6


@pytest.fixture
def net(file_of):
    net = dnn.readNetFromCaffe(file_of(NET))
    net.setPreferableBackend(5), net.setPreferableTarget(6)
    net.setInput(BLOB)
    return net


def test_forward_follows_the_input_and_can_be_repeated(net):
    assert net.forward().tolist() == net.forward().tolist() == [[[[0, 10]]]]
    assert net.getPerfProfile()[0] > 0
    net.setInput(np.ones((3, 2, 5, 7), np.uint8), "data", scalefactor=2, mean=(-3, 0.5, 0))
    assert_array_equal(net.forward(), np.full((3, 1, 5, 7), 40))


def test_forward_by_layer_or_blob_name(net):
    assert net.forward("conv").tolist() == [[[[-1, 1]]]]
    outputs = net.forward(["twin", "relu", "conv", "sum", "a"])
    assert [each.ravel().tolist() for each in outputs] == [[1, 2], [0, 1], [-1, 1], [0, 1], [0, 10]]


def test_names_and_ids(net):
    assert net.getLayerNames() == ("halve", "conv", "relu", "twin", "twin_1")
    assert (net.getLayerId("conv"), net.getLayerId("absent"), net.empty()) == (2, -1, False)
    assert net.getUnconnectedOutLayersNames() == ("twin", "twin_1")
    assert net.getUnconnectedOutLayers().tolist() == [4, 5]
    assert (net.getLayer(2).name, net.getLayer("relu").type) == ("conv", "ReLU")


def test_assigning_blobs(net):
    net.forward()
    assert [blob.shape for blob in net.getLayer(2).blobs] == [(1, 2, 1, 1), (1,)]
    net.getLayer(2).blobs = [np.array([[2, 0]])]
    net.getLayer(5).blobs = [np.full([1, 1], 3)]
    assert net.forward().ravel().tolist() == [3, 6]
    with pytest.raises(minicaffe.CaffeError, match="its own are 1x2x1x1, 1"):
        net.getLayer(2).blobs = [np.ones(3)]


def test_files_as_bytes(net, tmp_path):
    net.getLayer(5).blobs = [np.ones(1)]
    net.net.save(tmp_path / "weights")
    other = dnn.readNetFromCaffe(NET.encode(), np.fromfile(tmp_path / "weights", np.uint8))
    other.setInput(BLOB)
    assert other.forward().ravel().tolist() == [0, 1]


@pytest.mark.parametrize("score, first_row", [(0.75, [0, 1, 0.75, 0, 0, 1, 1]), (0.25, [0] * 7)])
def test_detections_are_padded_with_zeros(file_of, score, first_row):
    net = dnn.readNetFromCaffe(file_of(SSD))
    for name, blob in ("loc", [[0] * 4]), ("conf", [[0, score]]), ("priors", [[[0, 0, 1, 1]] * 2]):
        net.setInput(np.array(blob), name)
    assert net.forward().tolist() == [[[first_row, [0] * 7, [0] * 7]]]


def test_mistakes(net, file_of):
    for call, message in [
        (lambda: net.forward("cnv"), 'did you mean "conv"'),
        (lambda: net.setInput(BLOB, "dat"), 'did you mean "data"'),
        (lambda: net.getLayer(-1), "no layer"),
        (dnn.readNetFromCaffe(file_of(NET)).forward, "call setInput"),
    ]:
        with pytest.raises(minicaffe.CaffeError, match=message):
            call()


def test_a_final_silence_gives_its_bottom(file_of):
    net = dnn.readNetFromCaffe(file_of(NET + 'layer { name: "end" type: "Silence" bottom: "b" }'))
    net.setInput(BLOB)
    assert net.forward().ravel().tolist() == [1, 2]
    assert net.getUnconnectedOutLayersNames() == ("twin_1", "end")


def test_loading_prints_nothing(file_of, capsys, monkeypatch):
    monkeypatch.setattr(minicaffe.log.console, "level", 0)
    dnn.readNetFromCaffe(file_of(NET.replace('"twin" type: "Scale"', '"other" type: "Scale"')))
    assert capsys.readouterr().err == ""
