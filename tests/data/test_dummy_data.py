"""DummyData's large gaussian tops."""

import math

import numpy as np

import minicaffe
from minicaffe.formats.prototxt import parse_net

NET = """layer { name: "in" type: "DummyData" top: "data"
    dummy_data_param { shape { dim: 400001 } data_filler { type: "gaussian" mean: 3 std: 2 } } }"""


def test_they_are_normal_and_independent():
    net = minicaffe.Net(parse_net(NET), minicaffe.TRAIN)
    first, second = ((net.forward()["data"] - 3.0) / 2 for _ in range(2))
    for limit in np.arange(-4, 4.1, 0.5):
        share = (1 + math.erf(limit / math.sqrt(2))) / 2
        assert abs((first < limit).mean() - share) < 6 * math.sqrt(share * (1 - share) / len(first))
    for other in second, np.roll(first, 1), np.roll(first, 1 << 14):
        assert all(abs(np.corrcoef(first**power, other**power)[0, 1]) < 0.01 for power in (1, 2))
