import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minicaffe
from minicaffe import dnn
from minicaffe.formats.weights import SavedLayer, write_weights
from minicaffe.proto.caffe_pb2 import LayerParameter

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


def test_each_layer_has_its_part_of_the_time(net):
    assert net.getPerfProfile()[0] == 0
    net.forward()
    total, parts = net.getPerfProfile()
    assert parts.shape == (5,) and parts[1] > 0 and parts.sum() == pytest.approx(total)
    assert net.forward().tolist() == [[[[0, 10]]]]


def test_a_query_of_sizes_counts_products_and_disturbs_no_pass(net):
    assert net.getFLOPS((3, 2, 5, 7)) == net.getFLOPS(2, [(3, 2, 5, 7)]) == 2 * 3 * 2 * 5 * 7
    assert net.getFLOPS(netInputShape=(3, 2, 5, 7), layerId=1) == 0
    assert net.forward().tolist() == [[[[0, 10]]]]


def test_one_param_is_read_and_set(net):
    net.setParam("conv", 1, np.array([[-2]]))
    assert (net.getParam(2, 1).tolist(), net.getParam(layerName="conv").ravel().tolist()) == ([-2], [2, 2])
    assert net.forward().ravel().tolist() == [20, 40]
    with pytest.raises(minicaffe.CaffeError, match="no blob 2"):
        net.getParam("conv", 2)


def test_dump_connects_layers_past_splits(net):
    edges = [line.strip().replace('"', "") for line in net.dump().splitlines() if "->" in line]
    assert edges == ["_input -> halve", "halve -> conv", "conv -> relu", "relu -> twin", "relu -> twin_1"]


def test_read_net_tells_the_files_apart(net, file_of):
    definition = file_of(NET)
    net.setParam(5, 0, np.ones(1))
    net.net.save("w.CaffeModel"), net.net.save("w.bin"), shutil.copy(definition, "net.txt")
    buffers = np.fromfile("w.bin", np.uint8), NET.encode()
    calls = [(definition, "w.bin"), ("w.bin", definition), ("net.txt", "w.CaffeModel")]
    for arguments in *calls, ("w.bin", "net.txt", "Caffe"), ("caffe", *buffers):
        assert dnn.readNet(*arguments).getParam(5).tolist() == [1]
    assert dnn.readNet(definition).getParam(5).tolist() == [10]
    for arguments, message in (
        (["w.bin", "net.txt"], "not known to be"),
        (["w.CaffeModel"], "their definition"),
    ):
        with pytest.raises(minicaffe.CaffeError, match=message):
            dnn.readNet(*arguments)


def test_shrinking_rounds_only_the_chosen_types(net, file_of):
    net.setParam("conv", 1, [0.1]), net.setParam(5, 0, [0.1]), net.net.save("full")
    dnn.shrinkCaffeModel("full", "half")
    half = dnn.readNetFromCaffe(file_of(NET), "half")
    assert (half.getParam("conv", 1), half.getParam(5)) == (np.float16(0.1), np.float32(0.1))
    net.setParam("conv", 1, [1e5]), net.net.save("full")
    with pytest.raises(minicaffe.CaffeError, match="too large for half"):
        dnn.shrinkCaffeModel("full", "half")


CUSTOM = """input: "data" input_shape { dim: [1, 2, 1, 2] }
layer { name: "own" bottom: "data" top: "own" type: 'Gain'
  gain_param { repeats: 2 mode: FAST sizes: [3, 4], inner { text: "a}\\"b" on: true } }
  power_param { shift: .5 } }
layer { name: "next" type: "ReLU" bottom: "own" top: "own" }
"""


class Gain:
    def __init__(self, params, blobs):
        self.params, self.gain = params, blobs[0] if blobs else 1

    def getMemoryShapes(self, inputs):
        return [[*inputs[0][:3], inputs[0][3] * self.params["repeats"]]]

    def forward(self, inputs):
        return [(inputs[0] * self.gain).repeat(2, 3) + self.params["shift"]]


@pytest.fixture
def gain():
    dnn.registerLayer("Gain", Gain)
    yield
    dnn.unregisterLayer("Gain")


def test_a_registered_class_gets_its_settings_and_weights(file_of, gain):
    write_weights("w", "", [SavedLayer(LayerParameter(name="own"), [np.full(1, 2, "f")])])
    net = dnn.readNetFromCaffe(file_of(CUSTOM), "w")
    net.setInput(BLOB[:, :1])
    assert net.forward().tolist() == [[[[2.5, 2.5, 4.5, 4.5]]]]
    settings = net.net.graph.nodes[1].layer.instance.script.params
    assert settings == {"repeats": 2, "mode": "FAST", "sizes": (3, 4), "text": 'a}"b', "on": 1, "shift": 0.5}
    assert net.getLayer(1).type == "Gain" and net.getLayersCount("Gain") == 1


def test_mistakes_around_a_registered_class(file_of, gain):
    with pytest.raises(minicaffe.CaffeError, match=r'prototxt:5:.*"absent"'):
        dnn.readNetFromCaffe(file_of(CUSTOM.replace('bottom: "own"', 'bottom: "absent"')))
    net = dnn.readNetFromCaffe(file_of(CUSTOM.replace("repeats: 2", "repeats: 3")))
    net.setInput(BLOB)
    with pytest.raises(minicaffe.CaffeError, match="gave 1x2x1x4, but getMemoryShapes gave 1x2x1x6"):
        net.forward()
    with pytest.raises(minicaffe.CaffeError, match='unknown layer type "Rectify"'):
        dnn.readNetFromCaffe(file_of(CUSTOM.replace("ReLU", "Rectify"))).forward()
