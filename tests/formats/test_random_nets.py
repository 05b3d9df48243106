"""Seeded random nets give the same numbers in place as out of place, and after a trip through their files."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import minicaffe
from minicaffe.formats import prototxt

FILLED = 'weight_filler { type: "gaussian" std: 0.3 } bias_filler { type: "gaussian" }'
# All keep the shape, so that any of them can follow any other, and can overwrite its bottom.
LAYERS = [
    *(
        f'type: "{kind}"'
        for kind in ("ReLU", "Sigmoid", "TanH", "ELU", "BNLL", "PReLU", "Softmax", "Dropout")
    ),
    'type: "ReLU" relu_param { negative_slope: -0.5 }',
    'type: "Power" power_param { power: 2 scale: 0.5 }',
    'type: "BatchNorm" batch_norm_param { eps: 0.1 }',
    'type: "Scale" scale_param { bias_term: true filler { type: "gaussian" } }',
    'type: "LRN" lrn_param { local_size: 3 }',
    'type: "Pooling" pooling_param { pool: AVE kernel_size: 3 pad: 1 }',
    f'type: "Convolution" convolution_param {{ num_output: 3 kernel_size: 3 pad: 1 {FILLED} }}',
    f'type: "InnerProduct" inner_product_param {{ num_output: 4 axis: -1 {FILLED} }}',
    'type: "Eltwise" bottom: "x"',
    'type: "Eltwise" bottom: "x" eltwise_param { operation: PROD }',
]
X, DY = np.random.default_rng(0).normal(size=(2, 2, 3, 4, 4)).astype(np.float32)


def build(layers, in_place):
    text = 'input: "x" input_shape { dim: [2, 3, 4, 4] }'
    text += ' layer { name: "copy" type: "Power" bottom: "x" top: "y" }'
    top = "y"
    for index, layer in enumerate(layers):
        bottom, top = top, top if in_place else f"y{index}"
        text += f'\nlayer {{ name: "{index}" bottom: "{bottom}" top: "{top}" {layer} }}'
    return prototxt.parse_net(text)


def results(net):
    minicaffe.set_random_seed(1)
    ((top, y),) = net.forward(x=X).items()
    y = y.copy()
    return [
        y,
        net.backward(**{top: DY})["x"],
        *(blob.diff for blobs in net.params.values() for blob in blobs),
    ]


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(layers=st.lists(st.sampled_from(LAYERS), min_size=1, max_size=6), hdf5=st.booleans())
def test_a_saved_net_in_place_equals_the_original(tmp_path, layers, hdf5):
    minicaffe.set_random_seed(0)
    original = minicaffe.Net(build(layers, in_place=False), minicaffe.TRAIN)
    (original.save_hdf5 if hdf5 else original.save)(tmp_path / "weights")
    prototxt.write(build(layers, in_place=True).message, tmp_path / "net")
    loaded = minicaffe.Net(tmp_path / "net", minicaffe.TRAIN, weights=tmp_path / "weights")
    for expected, found in zip(results(original), results(loaded), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
