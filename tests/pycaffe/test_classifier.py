import sys
import types

import caffe
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

# It gives the mean of each channel.
NET = """
input: "data" input_shape { dim: [4, 3, 8, 8] }
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
  pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "out" inner_product_param { num_output: 3 } }
"""


@pytest.fixture
def files(file_of):
    net = caffe.Net(model := file_of(NET), caffe.TEST)
    net.params["fc"][0].data[...] = np.eye(3)
    net.save("weights")
    return model, "weights"


def test_classifier(files):
    net = caffe.Classifier(*files, np.array([16, 16]), np.array([0, 1, 2]), 2, 10, (2, 1, 0))
    assert (list(net.crop_dims), net.transformer.transpose) == ([8, 8], {"data": (2, 0, 1)})
    image = np.zeros((16, 16, 3))
    image[4:12, 4:12, 0] = 1  # all of the centre crop, and a quarter of each corner
    images = [image, np.ones((5, 30, 3))]
    assert_allclose(net.predict(images, oversample=False), [[0, -2, 16], [20, 18, 16]], atol=1e-5)
    assert_allclose(net.predict(images), [[0, -2, 4], [20, 18, 16]], atol=1e-5)
    assert list(caffe.Classifier(*files).image_dims) == [8, 8]


def test_detector(files, monkeypatch):
    pixels = np.zeros((20, 30, 3), np.uint8)
    pixels[:10, :, 0] = pixels[10:, :, 2] = 255
    Image.fromarray(pixels).save("flag.png")
    net, windows = caffe.Detector(*files, raw_scale=2), np.array([[0, 0, 10, 30], [10, 5, 20, 9]])
    search = types.SimpleNamespace(get_windows=lambda paths, cmd: [windows] * len(paths))
    monkeypatch.setitem(sys.modules, "selective_search_ijcv_with_python", search)
    for found in net.detect_windows([("flag.png", windows)]), net.detect_selective_search(["flag.png"]):
        assert_allclose([each["prediction"] for each in found], [[2, 0, 0], [0, 0, 2]], atol=1e-5)
        assert found[1]["filename"].endswith("flag.png") and found[1]["window"].tolist() == [10, 5, 20, 9]
    assert net.detect_windows([("flag.png", [])]) == []


def test_context_beyond_the_image_is_the_mean(files):
    net = caffe.Detector(*files, np.array([1, 2, 3]), raw_scale=10, channel_swap=(2, 1, 0), context_pad=2)
    assert (list(net.crop_dims), net.context_pad) == ([8, 8, 3], 2)
    # A side of 20 grows to 41, of which 10 are off the image: 2 of the input's 8.
    crop = net.crop(np.ones((50, 50, 3)), np.array([0, 20, 19, 39]))
    assert_allclose(crop[:2], np.tile([0.3, 0.2, 0.1], (2, 8, 1)), rtol=1e-6)
    assert (crop[2:] == 1).all()
