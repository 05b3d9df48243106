import numpy as np
import pytest

import minicaffe
from minicaffe.formats.prototxt import parse_net
from minicaffe.graph import Graph
from minicaffe.graph.crop_offsets import settle_offsets

# Padding moves the image by 3, and pooling and enlarging by 1 more: (x - 0.5) / 2 * 2 + 1.5.
OLD = """input: "data" input_dim: [1, 1, 8, 8]
layers { name: "pad" type: CONVOLUTION bottom: "data" top: "a"
         convolution_param { num_output: 1 kernel_size: 1 %s weight_filler { value: 1 } } }
layers { name: "pool" type: POOLING bottom: "a" top: "b" pooling_param { kernel_size: 2 stride: 2 } }
layers { name: "up" type: DECONVOLUTION bottom: "b" top: "c"
         convolution_param { num_output: 1 kernel_size: 4 stride: 2 weight_filler { type: "bilinear" } } }
layers { name: "crop" type: CROP bottom: "c" bottom: "data" top: "out" }"""


def modern(crop_settings="", pad="pad: 3"):
    net = parse_net(OLD % pad).message
    net.layer[-1].ClearField("crop_param")
    return parse_net(str(net).replace('type: "Crop"', f'type: "Crop" {crop_settings}'))


@pytest.mark.parametrize("pad, top, left", [("pad: 3", 4, 4), ("pad_h: 2 pad_w: 0", 3, 1)])
def test_the_old_type_lines_its_bottoms_up(pad, top, left):
    net = minicaffe.Net(parse_net(OLD % pad), minicaffe.TEST)
    net.forward(data=np.random.default_rng(0).normal(size=(1, 1, 8, 8)))
    np.testing.assert_array_equal(
        net.blobs["out"].data, net.blobs["c"].data[..., top : top + 8, left : left + 8]
    )


def crop_warnings(document):
    return [
        warning.message for warning in Graph(document, minicaffe.TEST).warnings if warning.layer == "crop"
    ]


def test_a_bare_crop_keeps_caffes_zero_and_says_so():
    [message] = crop_warnings(modern())
    assert "offset is 0" in message and "HED's fork computes 4" in message
    assert not Graph(modern(), minicaffe.TEST).nodes[-1].spec.crop_param.offset


def test_a_crop_with_parameters_is_taken_at_its_word():
    assert not crop_warnings(modern("crop_param {}"))


def test_heds_offsets_can_be_written_in():
    layers = modern().message.layer
    assert not settle_offsets(layers, as_hed=True)
    assert layers[-1].crop_param.offset == [4]
