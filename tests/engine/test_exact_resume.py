"""Everything that carries over from one iteration to the next is in a snapshot."""

import numpy as np
import pytest
import sketch
from sketch import FILLERS, dense

LAYERS = f"""
    noise DummyData > x dummy_data_param {{ shape {{ dim: [3, 2, 4] }} data_filler {{ type: "gaussian" }} }}
    ones DummyData > cont dummy_data_param {{ shape {{ dim: [3, 2] }} data_filler {{ value: 1 }} }}
    lstm LSTM x,cont > h recurrent_param {{ num_output: 4 {FILLERS} }}
    a InnerProduct h > a {dense(8)} param {{ name: "tied" }}
    bn BatchNorm a > a
    scale Scale a > a
    relu ReLU a > a
    drop Dropout a > a
    b InnerProduct a > b {dense(8)} param {{ name: "tied" }} param {{ lr_mult: 0 }}
    loss EuclideanLoss b,x > loss"""


@pytest.mark.parametrize("kind", ['type: "SGD"', 'type: "Adam" snapshot_format: HDF5'])
def test_a_resumed_solver_gives_the_same_bits(kind, tmp_path):
    settings = f"""{kind} base_lr: 0.01 momentum: 0.9 weight_decay: 0.01 iter_size: 2 clip_gradients: 1
        lr_policy: "multistep" stepvalue: [2, 5] gamma: 0.5 test_iter: 1 test_interval: 2
        snapshot_prefix: "{tmp_path}/s" """
    unbroken, stopped, resumed = (sketch.solver(LAYERS, settings) for _ in range(3))
    unbroken.step(7)
    stopped.step(3)
    stopped.snapshot()
    resumed.step(1)  # what it has done so far must not matter
    resumed.restore(stopped.last_snapshot[1])
    resumed.step(4)
    for name, blobs in unbroken.net.params.items():
        for found, wanted in zip(resumed.net.params[name], blobs, strict=True):
            np.testing.assert_array_equal(found.data, wanted.data)
    assert resumed.test_nets[0].blobs["loss"].data == unbroken.test_nets[0].blobs["loss"].data
