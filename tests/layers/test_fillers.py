import numpy as np
import pytest
import sketch
from google.protobuf import text_format

from minicaffe import CaffeError
from minicaffe.layers.fillers import fill
from minicaffe.proto.caffe_pb2 import FillerParameter

SHAPE = (200, 50, 3, 3)  # fan-in 450, fan-out 1800


def filled(settings, shape=SHAPE):
    return fill(text_format.Parse(settings, FillerParameter()), shape, np.random.default_rng(0))


@pytest.mark.parametrize(
    "settings, mean, variance, bound",
    [
        ('type: "uniform" min: -1 max: 3', 1, 16 / 12, 2),
        ('type: "gaussian" mean: 2 std: 0.5', 2, 0.25, None),
        ('type: "xavier"', 0, 1 / 450, (3 / 450) ** 0.5),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 1800, (3 / 1800) ** 0.5),
        ('type: "msra" std: 9', 0, 2 / 450, None),
        ('type: "msra" variance_norm: AVERAGE', 0, 2 / 1125, None),
    ],
)
def test_distributions(settings, mean, variance, bound):
    values = filled(settings)
    assert abs(values.mean() - mean) < 5 * np.sqrt(variance / values.size)
    assert values.var() == pytest.approx(variance, rel=0.025)
    reach = np.abs(values - mean).max()
    assert reach == pytest.approx(bound, rel=1e-3) if bound else reach > 3.5 * variance**0.5


def test_constant_sparse_and_unit_ball():
    assert (filled("value: 0.5") == 0.5).all()
    assert (filled('type: "gaussian" sparse: 20') != 0).mean() == pytest.approx(20 / 200, abs=0.005)
    ball = filled('type: "positive_unitball"')
    assert ball.min() >= 0
    np.testing.assert_allclose(ball.sum(axis=(1, 2, 3)), 1, rtol=1e-5)


@pytest.mark.parametrize("tent", [[0.5, 0.5], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear(tent):
    shape = (2, 3, len(tent), len(tent))
    np.testing.assert_allclose(
        filled('type: "bilinear"', shape), np.broadcast_to(np.outer(tent, tent), shape)
    )


@pytest.mark.parametrize(
    "filler, message",
    [
        ('type: "xavir"', 'did you mean "xavier"'),
        ('type: "xavier" sparse: 3', "only for gaussian"),
        ('type: "gaussian" std: 0', "std must be above 0"),
        ('type: "bilinear"', "needs 4 axes"),
    ],
)
def test_mistakes_are_found_when_the_net_is_built(filler, message):
    layers = f"""in Input > x {sketch.shaped((1, 2))}
        fc InnerProduct x > y inner_product_param {{ num_output: 2 weight_filler {{ {filler} }} }}"""
    with pytest.raises(CaffeError, match=f"(?s)net.prototxt:2:.*{message}"):
        sketch.net(layers)
