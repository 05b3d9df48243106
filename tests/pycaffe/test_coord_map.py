import caffe
import numpy as np
import pytest
from caffe import coord_map as cm
from caffe import layers as L

DATA = L.Input()


def plain(found):
    return found[0], np.ravel(found[1]).tolist(), np.ravel(found[2]).tolist()


@pytest.mark.parametrize(
    "top, wanted",
    [
        (L.Convolution(DATA, kernel_size=3, stride=2, dilation=2, pad=1), (1, [0.5], [-0.5])),
        (L.Convolution(DATA, convolution_param={"kernel_h": 3, "kernel_w": 5}), (1, [1], [-1, -2])),
        (L.Pooling(DATA, pool=0, kernel_size=2, stride=2), (1, [0.5], [-0.25])),
        (L.Im2col(DATA, convolution_param={"kernel_size": 3, "axis": 2}), (2, [1], [-1])),
        (L.Deconvolution(DATA, kernel_size=4, stride=2, pad=1), (1, [2], [0.5])),
        (L.Crop(DATA, DATA, axis=2, offset=[3, 4]), (1, [1], [-3, -4])),
        (L.Crop(DATA, DATA), (1, [1], [0])),
        (L.ReLU(DATA), (None, [1], [0])),
    ],
)
def test_one_layer(top, wanted):
    assert plain(cm.coord_map(top.fn)) == wanted


@pytest.mark.parametrize("top", [L.InnerProduct(DATA, num_output=3), L.Pooling(DATA, global_pooling=True)])
def test_layers_without_a_map(top):
    with pytest.raises(cm.UndefinedMapException):
        cm.coord_map(top.fn)
    with pytest.raises(RuntimeError, match="no common ancestor"):
        cm.coord_map_from_to(top, DATA)


def test_scripts_can_add_a_pass_through_type(monkeypatch):
    monkeypatch.setattr(cm, "PASS_THROUGH_LAYERS", [*cm.PASS_THROUGH_LAYERS, "Mine"])
    assert plain(cm.coord_map_from_to(L.Mine(DATA), DATA)) == (None, [1], [0])


def test_algebra():
    assert plain(cm.compose((1, 2, 3), (None, 5, 7))) == (1, [10], [17])
    assert plain(cm.inverse((1, 2, 3))) == (1, [0.5], [-1.5])
    with pytest.raises(cm.AxisMismatchException):
        cm.compose((1, 1, 0), (2, 1, 0))


def test_params():
    axis, *window = cm.conv_params(L.Convolution(DATA, kernel_size=3, dilation=2, pad=4).fn)
    assert (axis, np.ravel(window).tolist()) == (1, [1, 5, 4])
    axis, offsets = cm.crop_params(L.Crop(DATA, DATA, crop_param={"axis": 1, "offset": 2}).fn)
    assert (axis, offsets.tolist()) == (1, [2])


def fcn(pad=100, stride=32):
    top = L.Convolution(DATA, kernel_size=3, pad=pad)
    for _ in range(5):
        top = L.Pooling(L.ReLU(top, in_place=True), kernel_size=2, stride=2)
    top = L.Convolution(top, kernel_size=7)
    return L.Deconvolution(top, convolution_param={"kernel_size": 64, "stride": stride})


def test_crop_finds_the_published_offset_of_fcn32s():
    cropped = cm.crop(fcn(), DATA)
    settings = caffe.to_proto(cropped).layer[-1].crop_param
    assert (settings.axis, settings.offset) == (2, [19])
    assert plain(cm.coord_map_from_to(cropped, DATA)) == (1, [1], [0])


def test_scale_and_shift_both_have_an_entry_for_each_axis():
    assert plain(cm.coord_map_from_to(fcn(pad=[100, 101, 102]), DATA)) == (1, [1, 1, 1], [-19, -20, -21])


def test_two_branches_meet_at_their_ancestor():
    narrow, wide = (L.Convolution(L.Eltwise(L.Input(), DATA), kernel_size=k) for k in (3, 7))
    assert plain(cm.coord_map_from_to(narrow, wide)) == (1, [1], [-2])


@pytest.mark.parametrize("top", [fcn(stride=16), fcn(pad=0), L.Convolution(DATA, kernel_size=2, pad=1)])
def test_impossible_crops(top):
    with pytest.raises(AssertionError, match="cannot crop"):
        cm.crop(top, DATA)
