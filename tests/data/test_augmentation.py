"""Each random change does what it says, and balanced sampling is even."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stores import raw_records, write_database

import minicaffe
from minicaffe.data import framing
from minicaffe.data.order import BalancedOrder
from minicaffe.formats.prototxt import parse_net
from minicaffe.proto.caffe_pb2 import AugmentationParameter

ROWS, COLUMNS = np.mgrid[:100, :200]
PLACES = np.uint8([ROWS, COLUMNS, 0 * ROWS])  # each pixel says where it is
FLAT = np.broadcast_to(np.uint8([150, 100, 50])[:, None, None], (3, 20, 20))


def variants(pixels, size=None, fraction=0, **settings):
    param, random = AugmentationParameter(**settings), np.random.default_rng(0)
    size = size or pixels.shape[1:]
    return np.array([framing.augment(pixels, size, param, random, fraction) for _ in range(60)], float)


def test_a_random_crop_keeps_the_proportions_and_reaches_every_part():
    crops = variants(PLACES, (50, 50), 1, min_area=0.25)
    heights, widths = (np.ptp(crops[:, axis], (1, 2)) for axis in (0, 1))
    assert_allclose(heights, widths, atol=2)
    assert 48 <= heights.min() < 56 and heights.max() > 92
    assert crops[:, 1].min() < 10 and crops[:, 1].max() > 190


def test_rotation_stays_within_its_angle():
    turned = variants(PLACES, rotation=20)
    angles = np.degrees(np.arcsin((turned[:, 0, 50, 140] - turned[:, 0, 50, 60]) / 80))
    assert -21 < angles.min() < -15 and 15 < angles.max() < 21


def test_colour_changes():
    gains = variants(FLAT, brightness=0.4)[:, :, 0, 0] / [150, 100, 50]
    assert np.ptp(gains, 1).max() < 0.02 and 0.59 < gains.min() < 0.7 and 1.3 < gains.max() < 1.41
    for settings in {"saturation": 0.5}, {"contrast": 0.5}, {"hue": 0.5}:
        colours = variants(FLAT, **settings)[:, :, 0, 0]
        assert_allclose(colours.mean(1), 100, atol=1)
        assert np.ptp(colours[:, 0]) > 40
    assert_allclose(colours.std(1), np.std([150, 100, 50]), atol=1)  # the hue only turns


def test_erasing_fills_one_rectangle_of_some_pictures():
    changed = (variants(FLAT, erasing=0.5) != FLAT).any(1)
    assert 20 < changed.any((1, 2)).sum() < 40
    assert_array_equal(changed, changed.any(1)[:, None] & changed.any(2)[:, :, None])


def test_a_data_layer_augments_in_train_only_and_divides_by_the_deviation(tmp_path):
    write_database(tmp_path / "db", raw_records(np.array([FLAT] * 4), [0] * 4))
    text = f"""layer {{ name: "d" type: "Data" top: "data" top: "label"
        data_param {{ source: "{(tmp_path / "db").as_posix()}" backend: LMDB batch_size: 4 }}
        transform_param {{ mean_value: 50 std_value: [10, 25, 5] crop_size: 8 augment_param {{ %s }} }} }}"""
    test, train = (
        minicaffe.Net(parse_net(text % "brightness: 0.5"), phase).forward()["data"][:, :, 0, 0]
        for phase in (minicaffe.TEST, minicaffe.TRAIN)
    )
    assert_allclose(test, [[10, 2, 0]] * 4, rtol=1e-6)
    assert len(np.unique(train[:, 0])) > 2
    with pytest.raises(minicaffe.CaffeError, match="hue must be from 0 to 0.5"):
        minicaffe.Net(parse_net(text % "hue: 2"), minicaffe.TRAIN)


def test_balanced_sampling_draws_each_class_and_each_of_its_items_evenly():
    labels = np.array([0] * 12 + [5] * 2 + [7] * 3)
    drawn = BalancedOrder(labels, seed=1).take(0, 36)
    assert np.bincount(drawn).tolist() == [1] * 12 + [6] * 2 + [4] * 3
    assert_array_equal(BalancedOrder(labels, seed=1).take(20, 9), drawn[20:29])
