"""Fused chains, fused updates and repeated passes show what the plain engine shows."""

import functools

import numpy as np
import pytest
import sketch
from naive import assert_close
from sketch import MIXED, dense, shaped

from minicaffe import TEST, TRAIN


def plain(thing):
    """Make a net or a solver run op by op, with every blob kept."""

    def plainly(method, *args, **options):
        with sketch.plainly():
            return method(*args, **options)

    for name in ("forward", "backward", "step", "apply_update"):
        if hasattr(thing, name):
            setattr(thing, name, functools.partial(plainly, getattr(thing, name)))
    return thing


def pair(phase):
    trained = sketch.net(MIXED, TRAIN)
    sketch.feed(trained)
    trained.forward()  # gathers statistics
    nets = sketch.net(MIXED, phase), plain(sketch.net(MIXED, phase))
    for net in nets:
        for name in ("n1", "n2"):
            for ours, theirs in zip(net.params[name], trained.params[name]):
                ours.data[...] = theirs.data
    return nets


def assert_alike(net, reference, diffs=True):
    for name, blob in reference.blobs.items():
        assert_close(net.blobs[name].data, blob.data)
        if diffs:
            assert_close(net.blobs[name].diff, blob.diff)
    for name, blobs in reference.params.items():
        if diffs:  # together, since a bias before BatchNorm has only rounding for a gradient
            found, wanted = (np.concatenate([b.diff.ravel() for b in x]) for x in (net.params[name], blobs))
            assert_close(found, wanted)


@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize("split_at", [None, "s1", "r2", "sum"])
def test_fused_passes(phase, split_at):
    nets = pair(phase)
    for net in nets:
        sketch.feed(net, 1)
        net.forward()
        names = list(net._layer_names)
        net.backward(end=split_at)
        if split_at:
            net.backward(start=names[names.index(split_at) - 1])
    assert_alike(*nets)


def test_after_a_step_every_blob_shows_its_value_and_each_parameter_its_update():
    fast, slow = sketch.solver(MIXED), sketch.solver(MIXED)
    plain(slow)
    slow.add_callback(lambda: None, lambda: slow.net.params["fc6"][0].diff)  # so that it is stored
    for solver in (fast, slow):
        sketch.feed(solver.net)
        solver.step(2)
    before = fast.net.params["fc6"][0].data.copy()
    for solver in (fast, slow):
        solver.step(1)
    assert_alike(fast.net, slow.net)
    assert_close(fast.net.params["fc6"][0].diff, before - fast.net.params["fc6"][0].data)


def next_batch(solver):
    sketch.feed(solver.net, 5)
    solver.net.forward()


def zero_weights(solver):
    solver.net.params["fc6"][0].data[...] = 0


@pytest.mark.parametrize("then", [lambda _: None, next_batch, zero_weights, lambda s: s.apply_update()])
@pytest.mark.parametrize("settings", ["momentum: 0.9", 'type: "RMSProp" iter_size: 2 clip_gradients: 1'])
def test_diffs_that_a_step_freed_are_rebuilt(settings, then):
    settings += ' base_lr: 0.001 lr_policy: "fixed" weight_decay: 0.01'
    layers = MIXED.replace("    c1 Conv", "    d0 Dropout x > x\n    c1 Conv")
    freeing, keeping = sketch.solver(layers, settings), sketch.solver(layers, settings)
    for solver in (freeing, keeping):
        sketch.feed(solver.net)
        solver.step(2)
    sketch.everything(keeping.net)
    for solver in (freeing, keeping):
        solver.step(1)
    rebuilding, kept = (solver.net.engine.state.latest[-1].execution for solver in (freeing, keeping))
    for solver in (freeing, keeping):
        then(solver)
    assert not rebuilding.rebuilt
    np.testing.assert_equal(sketch.everything(freeing.net), sketch.everything(keeping.net))
    assert rebuilding.rebuilt and not kept.rebuilt


def serve(nets, seeds, look=False):
    for seed in seeds:
        losses = []
        for net in nets:
            sketch.feed(net, seed)
            losses.append(net.forward()["loss"])
        assert_close(*losses)
        if look:
            assert_alike(*nets, diffs=False)


def test_repeated_passes():
    nets = pair(TEST)
    serve(nets, range(5))
    assert sketch.only_plays(nets[0].forward)
    nets[1].forward()
    serve(nets, range(5, 7), look=True)
    view = nets[0].blobs["sum"].data
    serve(nets, range(7, 9))
    assert_close(view, nets[1].blobs["sum"].data)
    for net in nets:
        net.backward()
    assert_alike(*nets)


@pytest.mark.parametrize("name, place", [("c1", 0), ("n1", 1), ("s2", 0), ("c3", 0), ("p3", 0), ("fc6", 0)])
def test_no_stale_weight_is_served(name, place):
    nets = pair(TEST)
    serve(nets, range(4))
    for net in nets:
        net.params[name][place].data[...] *= 2
    serve(nets, range(4))
    views = [net.params[name][place].data for net in nets]
    serve(nets, range(4))
    for view in views:
        view *= 0.25
    serve(nets, range(2), look=True)


def test_repeated_passes_follow_new_shapes_and_shared_weights():
    nets, other = pair(TEST), sketch.net(MIXED, TRAIN, seed=2)
    sketch.feed(other)
    other.forward()
    for batch in (3, 1, 5):
        for net in nets:
            net.blobs["x"].reshape(batch, 4, 14, 14)
            net.blobs["label"].reshape(batch)
        serve(nets, range(4))
    for net in nets:
        net.share_with(other)
    serve(nets, range(2), look=True)


def test_repeated_passes_follow_shapes_that_the_data_decides():
    net = sketch.net(f"""
        in Input > x,keep {shaped((4, 3), (4,))}
        filter Filter x,keep > kept
        relu ReLU kept > y""")
    x = np.arange(-6.0, 6).reshape(4, 3)
    for keep in [[1, 0, 1, 0]] * 4 + [[0, 1, 1, 1], [1, 0, 0, 1]]:
        np.testing.assert_array_equal(
            net.forward(x=x, keep=keep)["y"], np.maximum(x[np.flatnonzero(keep)], 0)
        )


def test_backward_sees_an_input_that_was_edited_after_forward():
    net = sketch.net(f"in Input > x {shaped((1, 3))}\n fc InnerProduct x > y {dense(1)}")
    net.forward(x=[[1, 2, 3]])
    net.blobs["x"].data[0, 0] = 7
    net.backward(y=[[2]])
    assert net.params["fc"][0].diff.tolist() == [[14, 4, 6]]


@pytest.mark.parametrize("bad_pass", range(4))
def test_one_pass_of_nan_leaves_no_trace(bad_pass):
    nets = pair(TEST)
    views = [net.blobs["sum"].data for net in nets]
    serve(nets, range(bad_pass))
    nets[0].forward(x=np.full((3, 4, 14, 14), np.nan), label=np.zeros(3))
    serve(nets, range(3))
    assert_close(*views)


@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize(
    "layers",
    [
        "a ReLU h > h",
        "s Scale h > h \n a ReLU h > h",
        "t TanH h > h \n s Scale h > h \n a ReLU h > h",
        "a Sigmoid h > h",
    ],
)
def test_a_unit_zeroed_after_an_in_place_activation_passes_no_gradient(layers, phase):
    net = sketch.net(f"in Input > x {shaped((1, 3))}\n p Power x > h \n {layers}\n out Power h > y", phase)
    net.forward(x=[[1, 1, 1]])
    whole = net.backward(y=[[1, 1, 1]])["x"]
    net.forward()
    net.blobs["h"].data[0, 1] = 0
    net.forward(start="out")
    assert whole.all()
    assert_close(net.backward()["x"], whole * [1, 0, 1])


@pytest.mark.parametrize("after", ["", "\n r ReLU y > y"])
def test_backward_sees_a_scale_that_was_edited_after_forward(after):
    net = sketch.net(f"in Input > x {shaped((1, 2))}\n s Scale x > y {after}")
    net.forward(x=[[1, 2]])
    net.params["s"][0].data[...] = 3, 4
    assert net.backward(y=[[1, 1]])["x"].tolist() == [[3, 4]]


def test_a_folded_relu_keeps_its_gate_when_a_scale_is_edited_after_forward():
    net = sketch.net(f"""
        in Input > x {shaped((1, 1, 1, 2))}
        c Convolution x > y convolution_param {{ num_output: 1 kernel_size: 1 weight_filler {{ value: 1 }} }}
        s Scale y > y
        r ReLU y > y""")
    net.forward(x=[[[[1, -1]]]])
    net.params["s"][0].data[...] = -3
    assert net.backward(y=[[[[1, 1]]]])["x"].ravel().tolist() == [-3, 0]
