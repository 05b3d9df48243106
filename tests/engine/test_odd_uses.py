"""Interruptions, users' layers and net surgery that the engine could get wrong in silence."""

import contextlib
import copy
import sys

import numpy as np
import pytest
import sketch
from sketch import FILLERS, dense, shaped

from minicaffe.backends.cpu.runtime import recording
from minicaffe.layers import registry
from minicaffe.layers.base import Layer

INPUT = f"in Input > x {shaped((2, 3))}\n"
TWO = f"{INPUT} a InnerProduct x > a {dense(3)}\n y InnerProduct a > y {dense(3)}"
LOSS = "\n loss Reduction y > loss loss_weight: 1"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_ctrl_c_while_the_update_is_recorded_leaves_other_nets_right():
    def interrupt(frame, event, _):
        if event == "c_return" and recording.current.tape and recording.current.tape.dry:
            raise KeyboardInterrupt

    net, solver = sketch.net(TWO), sketch.solver(TWO + LOSS)
    wanted = [net.forward(x=X + n) for n in range(4)]
    with pytest.raises(KeyboardInterrupt) as caught:  # a notebook keeps the traceback too
        try:
            sys.setprofile(interrupt)
            solver.step(1)
        finally:
            sys.setprofile(None)
    found = [net.forward(x=X + n) for n in range(4)]
    caught.value.__traceback__ = None
    del caught
    np.testing.assert_equal(found, wanted)


def test_a_failed_step_restores_weights_that_their_layer_normalizes():
    def interrupt():
        raise KeyboardInterrupt

    settings = f"inner_product_param {{ num_output: 4 normalize: true {FILLERS} }}"
    solver = sketch.solver(f"{INPUT} y InnerProduct x > y {settings} {LOSS}")
    sketch.feed(solver.net)
    solver.step(2)
    before = solver.net.params["y"][0].copy_data()
    solver.add_callback(lambda: None, interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        solver.step(1)
    np.testing.assert_array_equal(solver.net.params["y"][0].data, before)


class ReusesAConstant(Layer):
    def forward(self, run, x):
        gain = np.ones(x.shape, np.float32)
        y = x * gain
        gain *= 3
        return y + gain, None


class ScalesARow(Layer):
    def forward(self, run, x):
        y = x + 1
        row = y[0]
        row *= 2
        return y, None


class ClipsInPlace(Layer):
    def forward(self, run, x):
        y = x + 1
        np.clip(y, 0, 2, y)
        return y, None


class CountsValues(Layer):
    def forward(self, run, x):
        return x * len(np.union1d(x, x)), None


class AsksTheType(Layer):
    def forward(self, run, x):
        return (2 * x if isinstance(x, np.ndarray) else x), None


@pytest.mark.parametrize("cls", [ReusesAConstant, ScalesARow, ClipsInPlace, CountsValues, AsksTheType])
def test_a_users_layer_gives_what_numpy_gives(cls, monkeypatch):
    monkeypatch.setitem(registry._classes, "Own", cls)
    monkeypatch.setattr(cls, "backward", lambda self, run, saved, dy: dy)
    net = sketch.net(f"{INPUT} y Own x > y")
    np.testing.assert_array_equal(net.forward(x=X)["y"], cls.forward(None, None, X)[0])


def test_a_copy_of_a_net_keeps_weights_that_a_script_resized():
    net = sketch.net(TWO)
    net.blobs["x"].reshape(2, 5)
    net.params["a"][0].reshape(3, 5)
    net.params["a"][0].data[...] = 1
    net.reshape()
    sketch.feed(net)
    np.testing.assert_equal(copy.deepcopy(net).forward(), net.forward())


def test_a_copy_of_a_net_keeps_weights_that_a_script_tied():
    net = sketch.net(TWO)
    net.params["y"][0] = net.params["a"][0]
    twin = copy.deepcopy(net)
    twin.params["a"][0].data[...] = 1
    assert (twin.params["y"][0].data == 1).all()
