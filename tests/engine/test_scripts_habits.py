"""What scripts do between passes has its effect, however many passes came before."""

import copy
import logging
import pickle

import numpy as np
import pytest
import sketch
import small_runs
from numpy.lib.stride_tricks import sliding_window_view
from sketch import conv, dense, shaped

import minicaffe
from minicaffe import TRAIN
from minicaffe.log import logger

LINEAR = f"in Input > x {shaped((2, 3))}\n y InnerProduct x > y {dense(4)}"
X = np.arange(6.0).reshape(2, 3)
NOISY = f"""
    in DummyData > x dummy_data_param {{ shape {{ dim: [2, 3] }} data_filler {{ type: "gaussian" }} }}
    y InnerProduct x > y {dense(4)}
    d Dropout y > y"""
copiers = pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("then", ["step", "backward"])
@pytest.mark.parametrize("reshapes", [False, True])
def test_a_smaller_input_after_steps(then, reshapes):
    layers = f"""
        in Input > x {shaped((4, 8, 24, 24))}
        a Convolution x > a {conv(16, 3, "pad: 1")}
        r ReLU a > a
        p Pooling a > p pooling_param {{ kernel_size: 2 stride: 2 }}
        b Convolution p > b {conv(4, 3)}
        loss Reduction b > loss loss_weight: 0.001 reduction_param {{ operation: SUMSQ }}"""

    def run():
        solver = sketch.solver(layers)
        net = solver.net
        sketch.feed(net)
        solver.step(4)
        net.blobs["x"].reshape(2, 8, 10, 14)
        if reshapes:
            net.reshape()
        sketch.feed(net, 1)
        if then == "step":
            solver.step(1)
        else:
            net.clear_param_diffs()
            net.forward()
            net.backward()
        assert net.blobs["b"].shape == (2, 4, 3, 5) and net.params["a"][0].copy_diff().any()
        return sketch.everything(net)

    with sketch.plainly():
        wanted = run()
    for found, values in zip(run(), wanted, strict=True):
        assert_close(found, values)


@pytest.mark.parametrize("passes", [0, 1, 2, 8])
def test_a_blob_assigned_into_params_is_used_and_stays_shared(passes):
    net, donor = sketch.net(LINEAR), sketch.net(LINEAR, seed=2)
    for _ in range(passes):
        net.forward(x=X)
    net.params["y"][0] = donor.params["y"][0]
    for _ in range(4):
        assert_close(net.forward(x=X)["y"], X @ donor.params["y"][0].data.T + net.params["y"][1].data)
        donor.params["y"][0].data[...] += 1


def test_a_solver_trains_a_blob_that_was_assigned_into_params():
    solver = sketch.solver(
        f"{LINEAR}\n loss Reduction y > loss loss_weight: 1", 'base_lr: 0.5 lr_policy: "fixed"'
    )
    solver.net.blobs["x"].data[...] = X
    solver.step(4)
    blob = solver.net.params["y"][0] = sketch.net(LINEAR, seed=2).params["y"][0]
    before = blob.data.copy()
    solver.step(2)
    assert_close(blob.data, before - X.sum(axis=0))


@copiers
def test_a_copy_of_a_net_has_its_weights_and_inputs_and_shares_nothing(copied):
    net = sketch.net(LINEAR)
    net.params["y"][0].data[...], net.params["y"][1].data[...] = 2, 1
    net.blobs["x"].reshape(1, 3)
    for _ in range(4):
        net.forward(x=X[1:])
    twin = copied(net)
    assert twin.forward()["y"].tolist() == [[25] * 4]
    twin.params["y"][0].data[...] = twin.blobs["x"].data[...] = 1
    assert twin.forward()["y"].tolist() == [[4] * 4]
    assert net.forward()["y"].tolist() == [[25] * 4]


@copiers
def test_a_copy_of_a_net_goes_on_with_the_same_data_and_masks(copied):
    net = sketch.net(NOISY, TRAIN)
    net.forward()
    twin = copied(net)
    np.testing.assert_equal([twin.forward() for _ in range(3)], [net.forward() for _ in range(3)])


@copiers
def test_a_copy_of_a_blob_keeps_its_values(copied):
    net = sketch.net(f"in Input > x {shaped((2, 3))}\n h AbsVal x > h\n y ReLU h > y")
    for _ in range(4):
        net.forward(x=-X)
    net.blobs["h"].diff[...] = 7
    blob = copied(net.blobs["h"])  # which the pass did not keep
    net.forward(x=X + 1)
    np.testing.assert_array_equal(blob.data, X)
    np.testing.assert_array_equal(blob.diff, np.full((2, 3), 7))


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize(
    "view",
    ["Flatten h > v", "Reshape h > v reshape_param { shape { dim: [0, -1] } }"],
    ids=["Flatten", "Reshape"],
)
def test_a_reshaped_top_and_its_bottom_show_each_others_edits(view, passes):
    net = sketch.net(f"in Input > x {shaped((2, 3, 1))}\n h AbsVal x > h\n v {view}\n y AbsVal v > y")
    for _ in range(passes):
        net.forward(x=X[..., None])
    net.blobs["h"].data[0] = -9
    assert net.blobs["v"].data.tolist() == [[-9, -9, -9], [3, 4, 5]]
    net.blobs["v"].data[1, 2] = -8
    assert net.blobs["h"].data[1, 2, 0] == -8
    assert net.forward(start="y")["y"].tolist() == [[9, 9, 9], [3, 4, 8]]
    assert net.forward()["y"].tolist() == X.tolist()


def test_backward_gives_the_diffs_that_are_asked_for_though_learning_needs_none():
    net = sketch.net(
        f"""in Input > x {shaped((2, 3))}
        h Power x > h power_param {{ scale: 3 }}
        y InnerProduct h > y {dense(4)}
        loss Reduction y > loss loss_weight: 1"""
    )
    slopes = np.tile(net.params["y"][0].copy_data().sum(axis=0), (2, 1))
    for _ in range(4):
        net.forward(x=X)
        assert not net.backward()["x"].any()
    for _ in range(4):
        net.forward(x=X)
        diffs = net.backward(diffs=["x", "h"])
        assert_close(diffs["h"], slopes)
        assert_close(diffs["x"], 3 * slopes)


@pytest.mark.parametrize("passes", [0, 3])
def test_a_data_layer_warns_once_that_it_overwrites_what_a_script_wrote(
    passes, caplog, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.handler.setLevel(logging.WARNING)
    net = minicaffe.Net(small_runs.net_file())
    for _ in range(passes):
        net.forward()
        assert net.blobs["data"].data.any()  # to read is harmless
    assert not caplog.messages
    for _ in range(2):
        net.blobs["data"].data[...] = 5
        net.forward()
    [warning] = set(caplog.records)
    assert 'layer "data": it refills blob "data" in every pass' in warning.getMessage()


@pytest.mark.parametrize("kernel", [3, 5])
@pytest.mark.parametrize("kind", ["whole", "constant"])
def test_weights_that_count_give_exact_sums(kind, kernel):
    rng = np.random.default_rng(0)
    net = sketch.net(f"in Input > x {shaped((2, 32, 28, 28))}\n y Convolution x > y {conv(32, kernel)}")
    x = rng.integers(0, 8, (2, 32, 28, 28)).astype(float)
    windows = sliding_window_view(x, (kernel, kernel), axis=(2, 3))

    def is_exact(weights):
        net.params["y"][0].data[...], net.params["y"][1].data[...] = weights, 0
        wanted = np.einsum("nchwij,ocij->nohw", windows, weights, optimize=True)
        return [np.array_equal(net.forward(x=x)["y"], wanted) for _ in range(3)]

    whole = rng.integers(-3, 4, (32, 32, kernel, kernel))
    assert not any(is_exact(whole / 4))  # only Winograd's algorithm would round these
    assert all(is_exact(whole if kind == "whole" else np.full(whole.shape, 0.25)))


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_the_diffs_still_hold_the_last_update_after_a_restore(kind, tmp_path):
    settings = f'type: "{kind}" base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" snapshot_prefix: "{tmp_path}/s"'
    solver = sketch.solver(f"{NOISY}\n loss Reduction y > loss loss_weight: 1", settings)
    weights = solver.net.params["y"][0]
    solver.step(1)
    solver.snapshot()
    saved = weights.copy_data()
    solver.step(3)
    before = weights.copy_data()
    solver.step(1)
    update = before - weights.copy_data()
    solver.restore(solver.last_snapshot[1])
    np.testing.assert_array_equal(weights.data, saved)
    assert_close(weights.diff, update)


@pytest.mark.parametrize("first", ["r ReLU x > r", "r ReLU x > x"], ids=["out of place", "in place"])
@pytest.mark.parametrize("start", [None, "y"])
def test_a_large_input_is_not_seen_again_after_its_pass(first, start):
    layers = f"in Input > x {shaped((2, 4, 64, 64))}\n {first}\n y TanH {first[-1]} > t\n z AbsVal t > z"
    given, written = sketch.net(layers), sketch.net(layers)
    for seed in range(5):
        x = np.random.default_rng(seed).standard_normal((2, 4, 64, 64), np.float32)
        written.blobs["x"].data[...] = x
        np.testing.assert_equal(given.forward(x=x, start=start), written.forward(start=start))
        x[...] = np.nan
        np.testing.assert_equal(given.blobs["x"].copy_data(), written.blobs["x"].copy_data())
    np.testing.assert_equal(given.backward(z=np.ones_like(x)), written.backward(z=np.ones_like(x)))
    np.testing.assert_equal(sketch.everything(given), sketch.everything(written))


def test_a_recurrent_layer_plays_both_passes_from_the_fourth():
    layer = "r LSTM x,cont > y recurrent_param { num_output: 5 } loss_weight: 1"
    net = sketch.net(f"in Input > x,cont {shaped((3, 2, 4), (3, 2))}\n {layer}", TRAIN)
    played = [sketch.only_plays(lambda: (net.forward(), net.backward())) for _ in range(5)]
    assert played == [False, False, False, True, True]
