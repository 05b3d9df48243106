"""Dropout, statistically. With seeds the outcomes are fixed; the bounds are five standard deviations."""

import itertools

import numpy as np
import pytest
import sketch

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError

SHAPE = (64, 4096)
COUNT = SHAPE[0] * SHAPE[1]


def dropout_net(settings="", phase=TRAIN, shape=SHAPE, **options):
    layers = f"""
        in Input > x {sketch.shaped(shape)}
        a Dropout x > a dropout_param {{ {settings} }}
        b Dropout x > b dropout_param {{ {settings} }}"""
    net = sketch.net(layers, phase, **options)
    net.blobs["x"].data[...] = 1
    return net


def assert_share(hits, expected):
    assert abs(hits.mean() - expected) <= 5 * np.sqrt(expected * (1 - expected) / hits.size)


@pytest.mark.parametrize(
    "settings, ratio", [("", 0.5), *((f"dropout_ratio: {p}", p) for p in (0, 0.01, 0.3, 0.99))]
)
def test_train_keeps_the_right_share_and_scales_it(settings, ratio):
    y = dropout_net(settings).forward()["a"]
    assert_share(y == 0, ratio)
    np.testing.assert_allclose(y[y != 0], 1 / (1 - ratio), rtol=1e-5)


def test_backward_uses_the_mask_of_the_latest_forward():
    net = dropout_net("dropout_ratio: 0.25")
    dy = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    for _ in range(3):
        y = net.forward()["a"]
        np.testing.assert_array_equal(net.backward(a=dy, b=0 * dy)["x"], dy * y)


def test_masks_are_independent_across_layers_steps_rows_and_neighbours():
    net = dropout_net()
    masks = [top != 0 for _ in range(4) for top in net.forward().values()]
    for one, other in itertools.combinations(masks, 2):
        assert_share(one == other, 0.5)
    flat = masks[0].ravel()
    for lag in (1, 2, 16, 255, SHAPE[1], 2 * SHAPE[1], COUNT // 2):
        assert_share(flat[lag:] == flat[:-lag], 0.5)
    # No mask is a shifted copy of another: their cross-correlation has no peak.
    spectra = [np.fft.rfft(mask.ravel() * 2.0 - 1) for mask in masks[:3]]
    for one, other in itertools.combinations(spectra, 2):
        assert np.abs(np.fft.irfft(one * other.conj())).max() < 6 * np.sqrt(COUNT)


def test_each_unit_is_dropped_equally_often():
    net, passes = dropout_net(shape=(1, 500)), 400
    kept = sum(net.forward()["a"] != 0 for _ in range(passes))
    chi_square = ((kept - passes / 2) ** 2 / (passes / 4)).sum()
    assert abs(chi_square - 500) < 5 * np.sqrt(2 * 500)


def test_the_test_phase_is_the_identity_and_copies_nothing():
    net = dropout_net(phase=TEST)
    assert (net.forward()["a"] == 1).all()
    assert list(net.engine.state.latest[-1].plan.program.ops) == []


def test_the_classic_form_scales_in_test_and_not_in_train():
    settings = "dropout_ratio: 0.25 scale_train: false"
    y = dropout_net(settings).forward()["a"]
    assert set(np.unique(y)) == {0, 1}
    assert_share(y == 0, 0.25)
    net = dropout_net(settings, TEST)
    assert (net.forward()["a"] == 0.75).all()
    assert (net.backward(a=np.ones(SHAPE), b=np.zeros(SHAPE))["x"] == 0.75).all()


def test_sample_weights_test_keeps_sampling():
    net = dropout_net("sample_weights_test: true", TEST)
    passes = [net.forward()["a"] for _ in range(5)]
    assert set(np.unique(passes[0])) == {0, 2}
    assert_share(passes[-1] == passes[-2], 0.5)


def test_a_seed_decides_the_masks_of_a_net_that_exists():
    net = dropout_net()

    def mask(seed):
        minicaffe.set_random_seed(seed)
        return net.forward()["a"]

    first = mask(7)
    assert_share(mask(8) == first, 0.5)
    np.testing.assert_array_equal(mask(7), first)


@pytest.mark.parametrize("ratio", ["1", "-0.1", "50", "nan"])
def test_a_ratio_outside_the_range_is_refused(ratio):
    with pytest.raises(
        CaffeError, match=r'net.prototxt:2:\d+: error: layer "a": dropout_ratio must be in \[0, 1\)'
    ):
        dropout_net(f"dropout_ratio: {ratio}")
