"""pycaffe's Net and Blob, member by member."""

import gc
from collections import OrderedDict

import caffe
import numpy as np
import pytest
from caffe.proto import caffe_pb2
from numpy.testing import assert_allclose, assert_array_equal

MLP = """
name: "mlp" force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }
layer { name: "fc1" type: "InnerProduct" bottom: "x" top: "h" inner_product_param {
  num_output: 4 weight_filler { type: "gaussian" } bias_filler { type: "gaussian" } } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "fc2" type: "InnerProduct" bottom: "h" top: "y" inner_product_param {
  num_output: 2 weight_filler { type: "gaussian" } } }
"""
FORK = """
layer { name: "in" type: "Input" top: "x" top: "t" input_param { shape { dim: 2 dim: 3 } } }
layer { name: "twice" type: "Power" bottom: "x" top: "b" power_param { scale: 2 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "x" bottom: "t" top: "Loss" }
"""
CONV = """
force_backward: true
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 dim: 6 dim: 6 } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "c" convolution_param {
  num_output: 16 kernel_size: 3 weight_filler { type: "gaussian" } } }
layer { name: "bn" type: "BatchNorm" bottom: "c" top: "c" }
layer { name: "scale" type: "Scale" bottom: "c" top: "c" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "c" top: "c" }
layer { name: "pool" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: AVE global_pooling: true } }
"""
X = np.array([[1, -2, 3], [-4, 5, 0.5]], "f")


@pytest.fixture
def net(net_of):
    caffe.set_random_seed(1)
    return net_of(MLP)


def weights(net):
    return [blob.data.copy() for blobs in net.params.values() for blob in blobs]


def by_hand(net, x):
    """The first layer's output before its ReLU, and the net's."""
    w1, b1, w2, b2 = weights(net)
    return x @ w1.T + b1, np.maximum(x @ w1.T + b1, 0) @ w2.T + b2


def close(found, wanted):
    assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_tables(net_of):
    net = net_of(FORK)
    split = ["x_in_0_split_0", "x_in_0_split_1"]
    assert list(net.blobs) == list(net._blob_names) == ["x", "t", *split, "b", "Loss"]
    assert list(net._layer_names) == list(net.layer_dict) == ["in", "x_in_0_split", "twice", "loss"]
    assert [layer.type for layer in net.layers] == ["Input", "Split", "Power", "EuclideanLoss"]
    assert (net.inputs, net.outputs, net.params) == (["x", "t"], ["Loss", "b"], {})
    assert list(net.top_names.values()) == [["x", "t"], split, ["b"], ["Loss"]]
    assert list(net.bottom_names.values()) == [[], ["x"], split[:1], [split[1], "t"]]
    assert list(net.blob_loss_weights.values()) == [0, 0, 0, 0, 0, 1]
    tables = net.blobs, net.params, net.layer_dict, net.top_names, net.bottom_names, net.blob_loss_weights
    assert all(isinstance(table, OrderedDict) for table in tables)
    assert (list(net._top_ids(1)), list(net._bottom_ids(3))) == ([2, 3], [3, 1])
    assert (list(net._inputs), list(net._outputs), net._blob_loss_weights[5]) == ([0, 1], [5, 4], 1)
    assert net._blobs[4].count == 6


def test_params_and_repr(net):
    assert {name: [tuple(b.shape) for b in blobs] for name, blobs in net.params.items()} == {
        "fc1": [(4, 3), (4,)],
        "fc2": [(2, 4), (2,)],
    }
    net.layers[-1].blobs[-1].data[...] = 5
    assert net.params["fc2"][1:][0].data[0] == net.layer_dict["fc2"].blobs[1].data[1] == 5
    assert "mlp" in repr(net)


def test_constructors(net, file_of):
    net.save("w.caffemodel")
    path = file_of(MLP)

    class Mine(caffe.Net):
        def __init__(self):
            caffe.Net.__init__(self, str(path), "w.caffemodel", caffe.TEST)
            self.extra = 1

    by_name = caffe.Net(network_file=path, phase=caffe.TRAIN, weights=path.with_name("w.caffemodel"))
    for other in Mine(), by_name, caffe.Net(path, path.with_name("w.caffemodel"), caffe.TEST):
        close(other.forward(x=X)["y"], by_hand(net, X)[1])
    for arguments in ("absent", caffe.TEST), (path, "absent", caffe.TEST):
        with pytest.raises(RuntimeError, match="absent"):
            caffe.Net(*arguments)


@pytest.mark.parametrize(
    "options, blobs", [({}, "a"), ({"level": 2}, "ab"), ({"stages": ["s"]}, "c"), ({"phase": 0}, "ad")]
)
def test_level_stages_and_phase(net_of, options, blobs):
    rules = 'not_stage: "s"', "min_level: 1", 'stage: "s"', "phase: TRAIN"
    layer = (
        'layer {{ type: "DummyData" top: "{}" dummy_data_param {{ shape {{ dim: 1 }} }} include {{ {} }} }}'
    )
    assert "".join(net_of("".join(map(layer.format, "abcd", rules)), **options).blobs) == blobs


def test_forward_results_are_left_alone_by_later_passes(net):
    first = net.forward(blobs=["h"], x=X)
    net.forward(x=-X)
    hidden, y = by_hand(net, X)
    assert set(first) == {"h", "y"}
    close(first["y"], y)
    close(first["h"], np.maximum(hidden, 0))


def test_partial_forward(net):
    hidden, y = by_hand(net, X)
    close(net.forward(end="fc1", x=X)["h"], hidden)
    close(net.forward(start="relu", end="relu")["h"], np.maximum(hidden, 0))
    close(net.forward(start="fc2")["y"], y)
    net.blobs["h"].data[...] = 1
    close(net.forward(start="fc2")["y"][0], weights(net)[2].sum(1))
    for option in "start", "end":
        with pytest.raises(ValueError, match="fc3"):
            net.forward(**{option: "fc3"})


def test_backward(net):
    (w1, _, w2, _), dy = weights(net), np.array([[1, 2], [3, -4]], "f")
    dh = dy @ w2 * (by_hand(net, X)[0] > 0)
    net.forward(x=X)
    for times in 1, 2:
        diffs = net.backward(diffs=["h"], y=dy)
        close(diffs["x"], dh @ w1)
        close(diffs["h"], dh)
        close(net.params["fc1"][0].diff, times * dh.T @ X)
    net.clear_param_diffs()
    assert not net.params["fc1"][0].diff.any()


def test_partial_backward_needs_no_forward(net):
    net.blobs["y"].diff[...] = 1
    net.blobs["h"].data[...] = 3
    diffs = net.backward(start="fc2", end="fc2")
    assert list(diffs) == ["h"]
    close(diffs["h"][0], weights(net)[2].sum(0))
    close(net.params["fc2"][0].diff, np.full((2, 4), 6))
    assert not net.blobs["x"].diff.any()


def test_only_a_net_with_a_loss_needs_force_backward_for_its_inputs(net_of):
    deploy, training = net_of(CONV.replace("force_backward: true", "")), net_of(FORK)
    deploy.forward(x=np.ones((2, 3, 6, 6))), training.forward(x=X, t=-X)
    assert deploy.backward(p=np.ones((2, 16, 1, 1)))["x"].all()
    assert not training.backward()["x"].any()


def test_passes_by_index(net_of):
    net = net_of(FORK + "force_backward: true")
    net.blobs["x"].data[...] = X
    assert net._forward(0, 2) == 0
    close(net._forward(3, 3), (X**2).sum() / 4)
    net._backward(3, 0)
    close(net.blobs["x"].diff, X / 2)


def test_a_write_to_a_split_blob_reaches_its_readers(net_of):
    net = net_of(FORK)
    net.forward()
    net.blobs["x"].data[...] = X
    close(net.forward(start="twice")["b"], 2 * X)


def test_keyword_arrays(net):
    close(net.forward(x=np.array([[1], [2]]))["y"], by_hand(net, np.array([[1] * 3, [2] * 3]))[1])
    for call, arrays, message in [
        (net.forward, {"z": X}, "Input blob arguments do not match net inputs."),
        (net.forward, {"x": X[:1]}, "Input is not batch sized"),
        (net.backward, {"h": X}, "Top diff arguments do not match net outputs."),
        (net.backward, {"y": X[:1]}, "Diff is not batch sized"),
    ]:
        with pytest.raises(Exception, match=message):
            call(**arrays)


def test_forward_all_and_forward_backward_all(net):
    x, dy = np.concatenate([X, -X, X[:1] * 2]), np.arange(10.0).reshape(5, 2)
    (hidden, y), (w1, _, w2, _) = by_hand(net, x), weights(net)
    results = net.forward_all(blobs=["h"], x=x)
    close(results["y"], y)
    assert results["h"].shape == (5, 4)
    outputs, diffs = net.forward_backward_all(diffs=["h"], x=x, y=dy)
    close(outputs["y"], y)
    close(diffs["x"], (dy @ w2 * (hidden > 0)) @ w1)
    assert diffs["h"].shape == (5, 4)


def test_reshaping(net):
    net.blobs["x"].reshape(5, 3)
    assert net.blobs["y"].num == 2
    net.reshape()
    assert net.blobs["y"].data.shape == (5, 2)
    net.blobs["x"].reshape(1, 3)
    close(net.forward(x=X[:1])["y"], by_hand(net, X[:1])[1])


def test_blob_members(net_of):
    net = net_of(FORK)
    blob, loss = net.blobs["x"], net.blobs["Loss"]
    assert isinstance(blob, caffe._caffe.Blob)
    assert (list(blob.shape), blob.count, blob.num, blob.channels, blob.height, blob.width) == (
        [2, 3],
        6,
        2,
        3,
        1,
        1,
    )
    assert (loss.data.shape, loss.count, loss.diff) == ((), 1, 1)
    for array in blob.data, blob.diff:
        assert array.dtype == np.float32 and array.flags.c_contiguous and array.flags.writeable
    blob.data.flat = range(6)
    blob.reshape(np.int64(4))
    assert blob.data.tolist() == [0, 1, 2, 3]
    blob.reshape(3, 2)
    assert blob.data[2].tolist() == [4, 5]
    blob.reshape(7)
    assert not blob.data.any()
    with pytest.raises(AttributeError):
        blob.data = np.ones(7)


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[...][:].T.T, memoryview], ids=["own", "derived", "buffer"]
)
def test_old_views_stay_live(net_of, view):
    net, fresh = net_of(CONV), net_of(CONV)
    x, w, scale = (
        view(blob.data) for blob in (net.blobs["x"], net.params["conv"][0], net.params["scale"][0])
    )
    p, dp, dx = view(net.blobs["p"].data), view(net.blobs["p"].diff), view(net.blobs["x"].diff)
    for seed in range(3):
        random = np.random.default_rng(seed)
        blobs = fresh.blobs["x"], fresh.params["conv"][0], fresh.params["scale"][0]
        for old, new in zip((x, w, scale, dp), [blob.data for blob in blobs] + [fresh.blobs["p"].diff]):
            np.asarray(old)[...] = new[...] = random.standard_normal(new.shape)
        gc.collect()
        net.forward(), net.backward()
        for index in range(len(fresh.layers)):
            fresh._forward(index, index)
        assert_allclose(p, fresh.blobs["p"].data, rtol=1e-4)
        assert np.any(dx)
        assert_allclose(dx, fresh.backward()["x"], rtol=1e-4, atol=1e-2)


def test_an_edit_is_seen_after_its_view_is_gone(net_of):
    net = net_of(CONV)
    x = np.ones((2, 3, 6, 6))
    net.params["bn"][1].data[...] = net.params["bn"][2].data[...] = 1
    for value in 1, 2, 3:
        net.params["conv"][0].data[...] = value
        assert_allclose(net.forward(x=x)["p"], 27 * value, rtol=1e-4)
        assert_allclose(net.forward(x=x)["p"], 27 * value, rtol=1e-4)
    assert_allclose(net.blobs["c"].data, 81, rtol=1e-4)  # first read, after a fused pass


def test_blobs_outlive_their_net(net_of):
    net = net_of(MLP)
    wanted = net.forward(x=X)["y"]
    blob, param = net.blobs["y"], net.params["fc1"][0]
    del net
    gc.collect()
    assert_array_equal(blob.data, wanted)
    assert param.data.any() and not param.diff.any()


@pytest.mark.parametrize(
    "save, load", [("save", "copy_from"), ("save_hdf5", "load_hdf5"), ("save_hdf5", "copy_from")]
)
def test_weight_files(net, net_of, tmp_path, save, load):
    other = net_of(MLP)
    view = other.params["fc1"][0].data
    other.forward()
    getattr(net, save)(tmp_path / "weights")
    getattr(other, load)(tmp_path / "weights")
    assert_array_equal(view, net.params["fc1"][0].data)
    close(other.forward(x=X)["y"], by_hand(net, X)[1])


def test_save_writes_a_net_parameter_whatever_the_name(net, tmp_path):
    net.save("w.h5")
    saved = caffe_pb2.NetParameter.FromString((tmp_path / "w.h5").read_bytes())
    assert [len(layer.blobs) for layer in saved.layer] == [0, 2, 0, 2]


def test_share_with(net, net_of):
    other = net_of(MLP)
    other.share_with(net)
    other.forward(x=X)
    net.params["fc2"][1].data[...] = 9
    close(other.forward(x=X)["y"], by_hand(net, X)[1])
    other.backward(y=np.ones((2, 2)))
    assert other.params["fc2"][1].diff.all() and not net.params["fc2"][1].diff.any()


def test_set_input_arrays(net, net_of):
    fed = net_of("""layer { name: "m" type: "MemoryData" top: "data" top: "label"
                            memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 } }""")
    data, labels = np.arange(12, dtype="f").reshape(4, 1, 1, 3), np.arange(4, dtype="f")
    fed.set_input_arrays(data, labels)
    assert [fed.forward()["label"].ravel().tolist() for _ in range(3)] == [[0, 1], [2, 3], [0, 1]]
    data[2:] = 7
    assert (fed.forward()["data"] == 7).all()
    for arrays in (data[:3], labels[:3]), (data[..., :2], labels), (data, labels[:2]):
        with pytest.raises(RuntimeError):
            fed.set_input_arrays(*arrays)
    with pytest.raises(RuntimeError, match="MemoryData"):
        net.set_input_arrays(data, labels)


def test_callbacks_surround_every_layer(net):
    calls = []
    for hook in "before_forward", "after_forward", "before_backward", "after_backward":
        getattr(net, hook)(lambda index, hook=hook: calls.append((hook, index)))
    net.after_forward(lambda index: index == 1 and net.blobs["h"].data.fill(2))
    close(net.forward(x=X)["y"][0], 2 * weights(net)[2].sum(1))
    net.backward()
    forward = [(f"{when}_forward", i) for i in range(4) for when in ("before", "after")]
    assert calls == forward + [(f"{when}_backward", i) for i in (3, 2, 1, 0) for when in ("before", "after")]


def test_dummy_data_keeps_writes_to_constant_tops(net_of):
    net = net_of("""layer { name: "d" type: "DummyData" top: "noise" top: "label" dummy_data_param {
        shape { dim: 3 } data_filler { type: "gaussian" } data_filler { type: "constant" } } }""")
    net.blobs["label"].data[...] = [3, 1, 2]
    first, second = net.forward(), net.forward()
    assert second["label"].tolist() == [3, 1, 2]
    assert (first["noise"] != second["noise"]).all()


def test_a_net_may_have_no_outputs(net_of):
    assert net_of(MLP + 'layer { name: "s" type: "Silence" bottom: "y" }').forward() == {}
