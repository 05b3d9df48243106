"""Loss weights, where Caffe miscounts them."""

import numpy as np
import sketch
from sketch import shaped


def test_a_loss_that_another_layer_reads_counts_once():
    net = sketch.net(f"""
        in Input > a,b {shaped((1, 2))}
        loss EuclideanLoss a,b > loss
        shown Power loss > shown power_param {{ scale: 100 }}""")
    net.blobs["a"].data[...] = 3, 4
    assert net._forward(0, len(net.layers) - 1) == 12.5


def test_a_weighted_top_keeps_its_weight_when_it_grows():
    net = sketch.net(f"""
        in Input > x {shaped((1, 2))}
        s Scale x > y loss_weight: 0.5 scale_param {{ filler {{ value: 2 }} }}""")
    net.forward()
    assert net.blobs["y"].diff.tolist() == [[0.5, 0.5]]
    net.blobs["x"].reshape(3, 2)
    net.blobs["x"].data[...] = 1
    assert net._forward(0, 1) == 6
    net.backward()
    np.testing.assert_array_equal(net.params["s"][0].diff, [1.5, 1.5])
