"""Nets in GPU mode, against Caffe's recorded results and the CPU back end."""

from pathlib import Path

import numpy as np
import pytest
from conformance import replay
from small_runs import DROP, NORM, TWICE, assert_same, everything, net_file
from stores import pixels

import minicaffe
from minicaffe.backends import devices
from minicaffe.backends.ops import Packed, Window
from minicaffe.data.transform import Transform
from minicaffe.formats.blobs import write_blob
from minicaffe.proto.caffe_pb2 import TransformationParameter

CASES = dict(replay.find_cases([Path(replay.__file__).parent], ""))
FLOAT = np.dtype(np.float32)


# Compiling them all takes minutes: python tests/conformance/replay.py --gpu
@pytest.mark.parametrize("name", list(CASES)[::9])
def test_recorded_case(name):
    minicaffe.set_mode_gpu()
    assert replay.replay(minicaffe, CASES[name])[1] == {}


def both(script, phase=minicaffe.TRAIN, **options):
    results = []
    for choose in minicaffe.set_mode_cpu, minicaffe.set_mode_gpu:
        choose()
        net = minicaffe.Net(net_file(**options), phase, seed=1)
        script(net)
        results.append(everything(net))
    assert net.engine.executor().ops.compiles
    assert_same(*results)


def test_partial_passes_and_blobs_changed_between_them():
    def script(net):
        net.forward(end="relu")
        net.blobs["conv"].data[0] += 1
        net.forward(start="pool")
        net.backward(end="fc")
        net.blobs["pool"].diff[...] *= 3
        net.backward(start="pool")

    both(script, middle=TWICE)


def test_backward_uses_weights_and_bottoms_that_were_changed_after_forward():
    def script(net):
        net.forward()
        net.params["fc"][0].data[...] *= 2
        net.blobs["data"].data[...] *= 0.5
        net.backward()

    both(script)


def test_backward_uses_what_forward_kept_for_it(compilations):
    minicaffe.set_mode_gpu()
    net = minicaffe.Net(net_file(middle=NORM + TWICE), minicaffe.TRAIN)
    net.forward()
    net.backward()
    net.forward()  # it now keeps what backward needs
    compilations.clear()
    net.clear_param_diffs()
    net.backward()
    net.forward()
    assert compilations == []
    assert not any(record.execution.rebuilt for record in net.engine.state.latest if record)


def test_a_blob_first_read_later_shows_its_own_pass():
    def script(net):
        net.forward()
        net.params["conv"][0].data[...] = 0

    both(script, minicaffe.TEST)


def test_a_blob_that_was_read_is_kept_from_then_on():
    minicaffe.set_mode_gpu()
    net = minicaffe.Net(net_file(), minicaffe.TEST)
    rebuilt = []
    for _ in range(3):
        net.forward()
        net.blobs["pool"].data.sum()
        rebuilt.append(bool(net.engine.state.latest[-1].execution.rebuilt))
    assert rebuilt == [True, False, False]


def test_shapes_may_alternate(compilations):
    Path("net.prototxt").write_text("""input: "x" input_shape { dim: 1 dim: 3 }
      layer { name: "y" type: "Power" bottom: "x" top: "y" power_param { power: 2 } }""")
    minicaffe.set_mode_gpu()
    net = minicaffe.Net("net.prototxt", minicaffe.TEST)
    for turn, rows in enumerate((2, 5, 2, 5)):
        compilations.clear()
        x = np.arange(rows * 3.0).reshape(rows, 3)
        net.blobs["x"].reshape(*x.shape)
        np.testing.assert_allclose(net.forward(x=x)["y"], x * x, rtol=1e-6)
        np.testing.assert_allclose(net.backward(y=x)["x"], 2 * x * x, rtol=1e-6)
        assert bool(compilations) == (turn < 2)


def test_dropout_draws_anew_and_reuses_its_mask_going_back():
    source = 'input: "data" input_shape { dim: 100 dim: 100 }'
    Path("net.prototxt").write_text(source + DROP.replace('bottom: "conv"', 'bottom: "data"'))
    minicaffe.set_mode_gpu()
    net, ones = minicaffe.Net("net.prototxt", minicaffe.TRAIN, seed=1), np.ones((100, 100))
    first, second = (net.forward(data=ones)["conv"] for _ in range(2))
    assert set(first.flat) == {0, 2} and abs(first.mean() - 1) < 0.05
    assert abs((first == second).mean() - 0.5) < 0.03
    np.testing.assert_array_equal(net.backward(conv=ones)["data"], second)


def test_a_bad_label_is_refused():
    minicaffe.set_mode_gpu()
    net = minicaffe.Net(net_file(labels=[0, 1, 9, 1] * 13), minicaffe.TEST)
    with pytest.raises(minicaffe.CaffeError, match='"loss": label 9 is out of range'):
        net.forward()


@pytest.mark.parametrize("kernel, stride, pad", [(3, 2, 1), (2, 3, 0), (6, 2, 2), (12, 1, 1)])
def test_max_pooling_breaks_ties_and_passes_over_nan_as_on_the_cpu(kernel, stride, pad):
    rng, window = np.random.default_rng(0), Window((kernel,) * 2, (stride,) * 2, (pad,) * 2, (1, 1))
    x = rng.integers(3, size=(2, 2, 12, 11)).astype(np.float32)
    x[0, 0, ::2, ::3] = np.nan
    size = tuple(-(-(n + 2 * pad - kernel) // stride) + 1 for n in x.shape[2:])
    dy, results = rng.random((2, 2, *size), np.float32), []
    minicaffe.set_mode_gpu()
    for ops in devices.host(FLOAT), devices.current(FLOAT):
        y, winners = ops.max_pool(ops.asarray(x), window, size)
        results.append([y, winners, ops.max_pool_grad(ops.asarray(dy), winners, window, x.shape[2:])])
    for found, wanted in zip(*results):
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_statistics_of_values_far_from_zero():
    minicaffe.set_mode_gpu()
    ops, x = devices.current(FLOAT), np.random.default_rng(0).standard_normal((8, 3, 50), np.float32) + 1000
    np.testing.assert_allclose(ops.moments(ops.asarray(x))[1], x.var((0, 2), np.float64), rtol=1e-5)


@pytest.mark.parametrize(
    "settings, mean_shape",
    [
        ({"scale": 0.5}, None),
        ({"mirror": True}, (3, 9, 8)),
        ({"crop_size": 5, "mirror": True, "scale": 0.1}, (3, 9, 8)),
        ({"crop_size": 5}, (3, 6, 6)),
        ({"crop_size": 8, "mean_value": [1, 2, 3]}, None),
    ],
)
def test_bytes_are_transformed_on_the_device_as_on_the_host(settings, mean_shape):
    if mean_shape:
        write_blob("mean", pixels(*mean_shape, seed=1).astype(np.float32))
    param = TransformationParameter(**settings, mean_file="mean" if mean_shape else None)
    transform, items = Transform(param, True, Path(), seed=2), pixels(16, 3, 9, 8)
    minicaffe.set_mode_gpu()
    packed = transform.packed(list(items), 4)
    assert isinstance(packed, Packed) and packed.pixels.dtype == np.uint8
    for ops in devices.current(FLOAT), devices.host(FLOAT):
        np.testing.assert_allclose(ops.asarray(packed), transform(items, 4), rtol=1e-6)
