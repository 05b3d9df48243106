"""What `Net` and the solvers take, and what they do when a script says nothing."""

import os

import numpy as np
import pytest
import sketch

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError, Net
from minicaffe.cli import main

INPUT = "in Input > x input_param { shape { dim: [1, 3, 1, 1] } }"


def dense(name, bottom, top, outputs, filler='weight_filler { type: "xavier" }'):
    return f"\n{name} InnerProduct {bottom} > {top} inner_product_param {{ num_output: {outputs} {filler} }}"


TRUNK = INPUT + dense("trunk", "x", "h", 4)
X = np.float32([1, 2, 3]).reshape(1, 3, 1, 1)


@pytest.fixture(autouse=True)
def trained(tmp_path, in_scratch_folder):
    layers = TRUNK + "\n drop Dropout h > h" + dense("fc8", "h", "y", 10)
    (tmp_path / "net.prototxt").write_text(sketch.text(layers))
    net = Net("net.prototxt", TEST)
    net.save("w.caffemodel")
    return net


@pytest.mark.parametrize(
    "given, named",
    [
        (("net.prototxt", "w.caffemodel"), {}),
        (("net.prototxt",), {"weights": "w.caffemodel"}),
        ((b"net.prototxt", b"w.caffemodel", TEST), {}),
        ((b"net.prototxt", TEST), {"weights": b"w.caffemodel"}),
    ],
)
def test_a_net_with_no_phase_is_for_testing_and_paths_may_be_bytes(trained, given, named):
    np.testing.assert_array_equal(Net(*given, **named).forward(x=X)["y"], trained.forward(x=X)["y"])


def test_a_phase_that_is_given_holds():
    assert Net("net.prototxt", "w.caffemodel", TRAIN).graph.phase == TRAIN


@pytest.mark.parametrize(
    "given, message",
    [
        (("w.caffemodel", "net.prototxt", TEST), "(?s)is a Caffe weights file, not a prototxt.*swapped"),
        (("w.h5", "net.prototxt", TEST), "(?s)is an HDF5 file, not a prototxt.*swapped"),
        (("net.prototxt", TEST, "w.caffemodel"), "the weights and the phase are swapped"),
        (("net.prototxt", "TEST"), "the constants, got 'TEST'"),
    ],
)
def test_arguments_in_the_wrong_place_are_named(trained, given, message):
    trained.save_hdf5(b"w.h5")
    with pytest.raises(CaffeError, match=message):
        Net(*given)


def test_parameters_are_a_blobvec(trained):
    assert type(trained.params["fc8"]) is type(trained.layers[0].blobs) is minicaffe._caffe.BlobVec


def test_a_new_head_runs_in_a_script_with_one_warning(trained, capsys):
    net = sketch.net(TRUNK + dense("style", "h", "y", 5), weights="w.caffemodel")
    for _ in range(2):
        np.testing.assert_array_equal(net.forward(["h"], x=X)["h"], trained.forward(["h"], x=X)["h"])
    assert capsys.readouterr().err.count('has no weights for "style", so what they give is untrained') == 1
    with pytest.raises(CaffeError, match='has no weights for "style"'):
        net.require_weights()


@pytest.mark.parametrize(
    "layers",
    [
        TRUNK + dense("fc_8", "h", "y", 10),
        TRUNK + dense("style", "h", "y", 5, filler=""),
        TRUNK + dense("extra", "h", "g", 4) + dense("fc8", "g", "y", 10),
    ],
    ids=["misnamed", "no_filler", "under_a_trained_layer"],
)
def test_other_layers_that_the_weights_lack_stay_an_error(layers):
    with pytest.raises(CaffeError, match="has no weights for"):
        sketch.net(layers, weights="w.caffemodel").forward(x=X)


@pytest.mark.parametrize(
    "command",
    [
        "predict new.prototxt w.caffemodel x.npy",
        "test new.prototxt --weights w.caffemodel --data d.npz",
        "export new.prototxt w.caffemodel",
        "extract-features w.caffemodel new.prototxt y db 1 lmdb",
    ],
)
def test_commands_refuse_a_new_head(tmp_path, capsys, command):
    if command.startswith("export"):
        pytest.importorskip("onnx")
    (tmp_path / "new.prototxt").write_text(sketch.text(TRUNK + dense("style", "h", "y", 5)))
    np.save("x.npy", X)
    np.savez("d.npz", x=X.repeat(20, 0), label=np.arange(20) % 5)
    assert main(command.split()) == 1
    assert 'has no weights for "style"' in capsys.readouterr().err


def test_the_sigmoid_policy_falls_with_a_negative_gamma():
    layers = INPUT + dense("fc", "x", "y", 1) + " loss_weight: 1"
    solver = sketch.solver(layers, 'base_lr: 2 lr_policy: "sigmoid" gamma: -0.5 stepsize: 2')
    for iteration in range(4):
        assert solver.lr == pytest.approx(2 / (1 + np.exp(0.5 * (iteration - 2))))
        solver.step(1)


@pytest.mark.parametrize("fed_first", [False, True])
def test_memory_data_starts_at_item_0_after_a_restore(fed_first):
    layers = "d MemoryData > x,label memory_data_param { batch_size: 2 channels: 1 height: 1 width: 1 }"
    layers += dense("fc", "x", "y", 1) + "\n loss EuclideanLoss y,label > loss"
    items = np.arange(10, dtype="f").reshape(10, 1, 1, 1)
    first, second = (
        sketch.solver(layers, 'base_lr: 0.001 lr_policy: "fixed" snapshot_prefix: "s"') for _ in range(2)
    )
    first.net.set_input_arrays(items, items)
    first.step(3)
    first.snapshot()
    calls = [
        lambda: second.restore(os.fsencode("s_iter_3.solverstate")),
        lambda: second.net.set_input_arrays(items, items),
    ]
    for call in calls[:: -1 if fed_first else 1]:
        call()
    for start in (0, 2):
        second.step(1)
        assert second.net.blobs["x"].data.ravel().tolist() == [start, start + 1]
