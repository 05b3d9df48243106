"""A quantized net gives the same in GPU mode."""

import numpy as np
from int8_nets import MIXED, build, forward, noise

import minicaffe
from minicaffe.quantization import quantize_all


def test_both_modes_agree():
    x = noise(32, 3, 8, 8)
    model = quantize_all(build(MIXED), [{"data": x}])
    wanted = forward(model.load(), x, "fc")
    minicaffe.set_mode_gpu()
    found = forward(model.load(), x, "fc")
    # All but the items in which some value fell on a tie.
    assert np.isclose(found, wanted, rtol=1e-4, atol=1e-4).all(1).mean() > 0.7
    assert np.abs(found - wanted).max() < 0.05 * wanted.std()
