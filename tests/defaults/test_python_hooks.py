"""What a Python layer sees in each of its methods. The expected values are what Caffe's see."""

import sys
import types

import numpy as np
import pytest
import sketch

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError


@pytest.fixture
def layer(monkeypatch):
    """Makes a class of the given methods, and gives the settings that name it."""
    monkeypatch.setitem(sys.modules, "hooks", module := types.ModuleType("hooks"))

    def make(name="It", **methods):
        setattr(module, name, type(name, (minicaffe.Layer,), {"forward": lambda *_: None, **methods}))
        return f'python_param {{ module: "hooks" layer: "{name}" }}'

    return make


DOUBLE = "\n double Power x > y power_param { scale: 2 }"
INPUT = f"in Input > x {sketch.shaped((2,))}"


def fill(self, bottom, top):
    top[0].reshape(2)
    top[0].data[...] = 3, 4


def copy(self, bottom, top):
    top[0].data[...] = bottom[0].data


def alike(self, bottom, top):
    top[0].reshape(*bottom[0].shape)


def test_a_top_that_setup_filled_shows_at_once_and_in_every_pass(layer):
    net = sketch.net(f"it Python > x {layer(setup=fill)}" + DOUBLE)
    assert net.blobs["x"].data.tolist() == [3, 4]
    assert [net.forward()["y"].tolist() for _ in range(4)] == [[6, 8]] * 4


def test_a_layer_in_place_after_it_does_not_compound(layer):
    net = sketch.net(f"it Python > x {layer(setup=fill)}\n double Power x > x power_param {{ scale: 2 }}")
    for _ in range(4):
        net.forward()
        assert net.blobs["x"].data.tolist() == [6, 8]
    net.blobs["x"].data[...] = 5
    assert net.forward()["x"].tolist() == [10, 10]


def test_a_top_that_a_script_fills_or_reshapes_reaches_the_net(layer):
    net = sketch.net(f"it Python > x {layer(setup=fill)}" + DOUBLE)
    for value in range(4):
        net.blobs["x"].data[...] = value
        assert net.forward()["y"].tolist() == [2 * value] * 2
    held = net.blobs["x"].data
    for value in range(4):
        held[...] = value
        assert net.forward()["y"].tolist() == [2 * value] * 2
    net.blobs["x"].reshape(3)
    net.blobs["x"].data[...] = 1, 2, 3
    net.reshape()
    assert net.blobs["y"].shape == (3,)
    assert net.forward()["y"].tolist() == [2, 4, 6]


def test_forward_may_read_what_a_script_put_in_its_top(layer):
    def add_one(self, bottom, top):
        top[0].data[...] += 1

    net = sketch.net(f"it Python > x {layer(setup=fill, forward=add_one)}")
    assert net.forward()["x"].tolist() == [4, 5]
    net.blobs["x"].data[0] = 10
    assert net.forward()["x"].tolist() == [11, 6]


def test_reshape_sees_fresh_bottoms(layer):
    def sized_by_value(self, bottom, top):
        top[0].reshape(1 + int(bottom[0].data[0]))

    net = sketch.net(f"{INPUT}\n it Python x > y {layer(reshape=sized_by_value)}")
    assert net.forward(x=[2, 0])["y"].shape == (3,)
    net.blobs["x"].data[0] = 4
    net.reshape()
    assert net.blobs["y"].shape == (5,)


def test_backward_sees_a_bottom_that_was_edited_after_forward(layer):
    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = bottom[0].data * top[0].diff

    net = sketch.net(f"{INPUT}\n it Python x > y {layer(reshape=alike, forward=copy, backward=backward)}")
    net.forward(x=[1, 2])
    net.blobs["x"].data[0] = 7
    assert net.backward(y=[1, 1])["x"].tolist() == [7, 2]


def test_the_loss_weight_is_there_from_the_first_forward(layer):
    seen = []
    settings = layer(reshape=alike, forward=lambda self, bottom, top: seen.append(top[0].diff.tolist()))
    net = sketch.net(f"{INPUT}\n it Python x > y loss_weight: 0.5 {settings}")
    net.forward()
    assert seen == [[0.5, 0.5]]


@pytest.mark.parametrize("phase, name", [(TRAIN, "TRAIN"), (TEST, "TEST")])
def test_the_phase_is_its_name_and_its_number(layer, phase, name):
    seen = sketch.net(f"it Python > x {layer(setup=fill)}", phase).layers[0].phase
    assert (str(seen), f"{seen}", f"{seen:d}", "%d" % seen) == (name, name, str(phase), str(phase))  # noqa: UP031
    assert seen == phase and ["a", "b"][seen] == {0: "a", 1: "b"}[seen] == "ab"[phase]
    assert np.int32(phase) == seen


def test_a_loss_that_is_never_sized_does_not_read_as_zero(layer):
    net = sketch.net(f"{INPUT}\n it Python x > y loss_weight: 1 {layer()}")
    with pytest.raises(CaffeError, match='layer "it": the reshape method of It leaves top 0 with no size'):
        net.forward()


def test_setup_sees_what_the_layers_before_it_were_filled_with(layer):
    seen = []
    reader = layer(
        "Reader", setup=lambda self, bottom, top: seen.extend(blob.data.tolist() for blob in bottom)
    )
    sketch.net(f"""it Python > x {layer(setup=fill)}
        c DummyData > c dummy_data_param {{ shape {{ dim: 1 }} data_filler {{ value: 5 }} }}
        reader Python x,c > unused {reader} {DOUBLE}""")
    assert seen == [[3, 4], [5]]


def test_the_layer_that_leaves_a_top_unsized_is_the_one_named(layer):
    with pytest.raises(CaffeError, match='layer "it": the reshape method of It leaves top 0 with no size'):
        sketch.net(f"""{INPUT}
            it Python x > y {layer()}
            relu ReLU y > z
            fc InnerProduct z > out {sketch.dense(2)}""")
