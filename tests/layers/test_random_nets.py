"""Properties of any valid net."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle.record import record
from random_nets import RandomNet

from minicaffe import Net
from minicaffe.formats import prototxt

nets = st.randoms(use_true_random=True).map(RandomNet)
seeded = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def results(net, fed, in_place=False, dtype="float64"):
    built = Net(prototxt.parse_net(net.text(in_place)), net.phase, dtype=dtype)
    return record(built, fed, net.names(in_place))


@seeded
@given(nets)
def test_in_place_equals_out_of_place(net):
    fed = net.values(np.random.default_rng(0))
    plain, in_place = results(net, fed), results(net, fed, in_place=True)
    for key, wanted in plain.items():
        scale = max(np.nan_to_num(abs(wanted)).max(initial=0), 1)
        np.testing.assert_allclose(in_place[key], wanted, rtol=0, atol=1e-9 * scale, err_msg=key)


@seeded
@given(nets, st.booleans())
def test_text_and_weights_round_trip(net, hdf5):
    document, fed = prototxt.parse_net(net.text(in_place=True)), net.values(np.random.default_rng(0))
    first = Net(document, net.phase)
    record(first, fed, net.names(in_place=True))
    with tempfile.TemporaryDirectory() as folder:
        text, weights = str(Path(folder, "net.prototxt")), str(Path(folder, "weights"))
        prototxt.write(document.message, text)
        (first.save_hdf5 if hdf5 else first.save)(weights)
        assert prototxt.read_net(text).message == document.message
        second = Net(text, net.phase, weights=weights)
    assert list(second.params) == list(first.params)
    for name, blobs in first.params.items():
        for saved, loaded in zip(blobs, second.params[name], strict=True):
            np.testing.assert_array_equal(loaded.data, saved.data, strict=True)
