"""A user's layer joins the program if it can, and gives the right values in any case."""

import numpy as np
import pytest
import sketch
from sketch import shaped

import minicaffe
from minicaffe.layers import registry
from minicaffe.layers.base import Layer

INPUTS = np.random.default_rng(0).normal(size=(6, 2, 5)).astype(np.float32)
OUTSIDE = "# own runs on real arrays, outside any program"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_classes", dict(registry._classes))


class Softsign(Layer):
    """The manual's."""

    def forward(self, run, x):
        gain = 1 / (1 + run.xp.abs(x))
        return x * gain, gain

    def backward(self, run, gain, dy):
        return dy * gain * gain


class Branching(Layer):
    def forward(self, run, x):
        gain = 2 if x[0, 0] > 0 else 3
        return gain * x, gain

    def backward(self, run, gain, dy):
        return gain * dy


class Masking(Layer):
    def forward(self, run, x):
        y = x.copy()
        y[x < 0] = 0
        return y, x > 0

    def backward(self, run, mask, dy):
        return dy * mask


class Tunable(Layer):
    gain = 1

    def forward(self, run, x):
        return self.gain * x, None

    def backward(self, run, saved, dy):
        return self.gain * dy


def net_with(cls):
    minicaffe.register("Own")(cls)
    return sketch.net(
        f"""in Input > x {shaped((2, 5))}
        h Power x > h power_param {{ scale: 2 }}
        own Own h > own
        y Power own > y power_param {{ shift: 1 }}"""
    )


def check(net, x, value, slope):
    """The layer's value and slope, where its bottom is 2x."""
    np.testing.assert_allclose(net.forward(x=x)["y"], value + 1, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(net.backward(["x"], y=np.ones_like(x))["x"], 2 * slope, rtol=1e-5)


def test_the_manuals_layer_is_traced_and_played():
    net = net_with(Softsign)
    assert OUTSIDE not in net.program_text() and net.program_text().count("# Each pass") == 1
    for x in INPUTS:
        check(net, x, 2 * x / (1 + abs(2 * x)), (1 + abs(2 * x)) ** -2)
    assert sketch.only_plays(net.forward)


def test_a_layer_that_branches_on_values_sees_each_input():
    net = net_with(Branching)
    assert OUTSIDE in net.program_text()
    for x, (sign, gain) in zip(INPUTS, [(1, 2), (-1, 3)] * 3):
        check(net, sign * abs(x), gain * 2 * sign * abs(x), gain)


def test_a_layer_that_assigns_through_a_mask():
    net = net_with(Masking)
    assert OUTSIDE in net.program_text()
    for x in INPUTS:
        check(net, x, np.maximum(2 * x, 0), x > 0)


def test_a_layer_follows_an_attribute_that_the_script_changes(monkeypatch):
    net = net_with(Tunable)
    for gain, x in enumerate(INPUTS):
        monkeypatch.setattr(Tunable, "gain", gain)
        check(net, x, gain * 2 * x, gain)
