"""Whatever a script does between passes, playing them back changes no bit."""

import itertools
import random

import numpy as np
import pytest
import sketch
from random_nets import RandomNet
from sketch import FILLERS, MIXED, SCALE, conv, dense, everything, shaped

import minicaffe
from minicaffe import CaffeError
from minicaffe.executors.cpu import CpuExecutable
from minicaffe.formats.prototxt import parse_net, parse_solver
from minicaffe.layers.base import Layer

RECURRENT = f"""
    in Input > x,label {shaped((3, 2, 5), (3, 2))}
    d0 Dropout x > x
    lstm LSTM x,label > h recurrent_param {{ num_output: 4 {FILLERS} }}
    fc InnerProduct h > fc inner_product_param {{ num_output: 2 axis: 2 {FILLERS} }}
    loss SoftmaxWithLoss fc,label > loss softmax_param {{ axis: 2 }}"""
SHARED = f"""
    in Input > x,label {shaped((20, 300), (20,))}
    a InnerProduct x > a {dense(300)} param {{ name: "w" }}
    n BatchNorm a > a
    b InnerProduct a > b {dense(300)} param {{ name: "w" }} param {{ lr_mult: 0 }}
    t TanH b > b
    c InnerProduct b > c {dense(300)}
    fc InnerProduct c > fc {dense(2)}
    loss SoftmaxWithLoss fc,label > loss loss_weight: 2"""
ON_DATA = f"""
    in Input > x,label {shaped((4, 3, 5, 5), (4,))}
    n BatchNorm x > x
    s Scale x > x {SCALE}
    c Convolution x > c {conv(4, 3)}
    cs Scale c > c {SCALE}
    r ReLU c > c
    fc InnerProduct c > fc {dense(2)}
    loss SoftmaxWithLoss fc,label > loss"""
RESIDUAL = f"""
    in Input > x,label {shaped((4, 3, 5, 5), (4,))}
    n BatchNorm x > n
    s Scale n > n {SCALE}
    c Convolution x > c {conv(3, 1)}
    cn BatchNorm c > c
    cs Scale c > c {SCALE}
    sum Eltwise n,c > sum
    r ReLU sum > sum
    fc InnerProduct sum > fc {dense(2)}
    loss SoftmaxWithLoss fc,label > loss"""
HOSTED = f"""
    in Input > x,label {shaped((4, 6), (4,))}
    a InnerProduct x > a {dense(5)}
    pick Filter a,label,label > kept,classes
    fc InnerProduct kept > fc {dense(2)}
    loss SoftmaxWithLoss fc,classes > loss"""
SOLVERS = [
    'lr_policy: "inv" gamma: 0.1 power: 0.75 momentum: 0.9 weight_decay: 0.01',
    'lr_policy: "fixed" type: "Adam" clip_gradients: 0.5',
    'lr_policy: "fixed" type: "Nesterov" momentum: 0.5 iter_size: 2',
]


def assert_same_bits(script, monkeypatch):
    """`script` gives what it saw. Some of its passes must have been played from tapes."""
    played, run = [], CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda self, x: (played.append(bool(self.tape)), run(self, x)))
    found = script()
    assert any(played)
    sketch.forbid_tapes(monkeypatch)
    played.clear()
    for index, (one, other) in enumerate(zip(found, script(), strict=True)):
        np.testing.assert_array_equal(one, other, err_msg=f"array {index}")
    assert not any(played)


def meddle(solver, rng, views, seen):
    net = solver.net
    blobs, params = list(net.blobs.values()), [blob for own in net.params.values() for blob in own]
    blob = rng.choice(blobs + params)
    match rng.integers(14):
        case 0:
            seen += everything(net)
        case 1:
            seen += [blob.data.copy(), blob.diff.copy()]
        case 2:
            views.append(blob.data if rng.random() < 0.7 else blob.diff)
        case 3:
            views.clear()
        case 4:
            rng.choice(params).data[...] *= 1.25
        case 5:
            net.blobs["loss"].diff[...] = rng.random()
        case 6:
            net.clear_param_diffs()
        case 7:
            solver.param.weight_decay = rng.random() / 10
        case 8:
            minicaffe.set_random_seed(rng.integers(99))
        case 9:
            net.forward(start=net._layer_names[-2])
        case 10:
            minicaffe.set_num_threads(rng.integers(1, 4))
        case 11:
            net.reshape()
    for view in views:
        seen.append(view.copy())
        if rng.random() < 0.1 and view.size > 20:
            view *= 0.5


NETS = {
    "mixed": MIXED,
    "recurrent": RECURRENT,
    "shared": SHARED,
    "on data": ON_DATA,
    "residual": RESIDUAL,
    "hosted": HOSTED,
}
HABITS = ["step", "forward", "forward and backward"]


@pytest.mark.parametrize("name, habit", list(itertools.product(NETS, HABITS)))
@pytest.mark.parametrize("seed", range(6))
def test_a_meddling_script(name, habit, seed, monkeypatch):
    monkeypatch.setattr(minicaffe.backends, "_threads", 2)

    def script():
        solver = sketch.solver(NETS[name], f"base_lr: 0.003 {SOLVERS[seed % 3]}")
        net, rng, views, seen = solver.net, np.random.default_rng(seed), [], []
        for turn in range(40):
            if turn < 2 or rng.random() < 0.7:
                sketch.feed(net, turn)
                if name == "hosted" and turn % 10:
                    net.blobs["label"].data[...] = 1
            if "step" in habit:
                solver.step(1)
            else:
                net.forward()
            if "backward" in habit:
                net.backward()
            seen.append(net.blobs["loss"].data_slot.copy())
            if turn > 4 and rng.random() < 0.6:
                meddle(solver, rng, views, seen)
        return seen + everything(net)

    assert_same_bits(script, monkeypatch)


@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(
    "channels, settings",
    [
        (3, conv(64, 11, "stride: 4")),
        (32, conv(48, 3, "pad: 1")),
        (32, conv(32, 5, "group: 2")),
        (24, conv(40, 7, "stride: 2 pad: 3")),
        (19, conv(19, 3, "stride: 2 group: 19")),
        (40, conv(33, 1, "stride: 2")),
        (32, conv(32, 3, "group: 8")),
        (5, conv(3, 3, "dilation: 2")),
    ],
    ids=lambda value: "" if isinstance(value, int) else value.split("weight")[0][20:],
)
def test_training_with_each_algorithm(kind, channels, settings, monkeypatch):
    size = 59 if kind == "Convolution" else 14

    def script():
        solver = sketch.solver(f"""
            in Input > x {shaped((4, channels, size, size))}
            s Scale x > s
            c {kind} s > c {settings}
            n BatchNorm c > c
            t Sigmoid c > t loss_weight: 1e-4""")
        for turn in range(4):
            sketch.feed(solver.net, turn)
            solver.step(1)
        return everything(solver.net)

    assert_same_bits(script, monkeypatch)


@pytest.mark.parametrize("seed", range(60))
def test_random_nets(seed, monkeypatch):
    draft = RandomNet(random.Random(seed))
    text = draft.text(True)

    def script():
        rng, seen = np.random.default_rng(seed), []
        settings = parse_solver(f'net: "-" random_seed: 1 base_lr: 0.001 {SOLVERS[seed % 3]}')
        solver = None if seed % 2 else minicaffe.Solver(settings, parse_net(text))
        net = solver.net if solver else minicaffe.Net(parse_net(text), draft.phase, seed=1)
        for blob in (blob for own in net.params.values() for blob in own):
            blob.data[...] = rng.uniform(0.1, 0.5, blob.shape)
        for _ in range(7):
            for name, classes in draft.classes.items():
                shape = draft.shapes[name]
                net.blobs[name].data[...] = (
                    rng.integers(classes, size=shape) if classes else rng.normal(size=shape)
                )
            for name in net.outputs:
                net.blobs[name].diff[...] = rng.normal(size=net.blobs[name].shape)
            solver.step(1) if solver else (net.forward(), net.backward())
            seen += [net.blobs[name].data_slot.copy() for name in net.outputs]
        return seen + everything(net)

    assert_same_bits(script, monkeypatch)


def test_backward_through_folded_chains_after_a_warm_up(monkeypatch):
    def script():
        net, seen = sketch.net(ON_DATA), []
        net.params["n"][1].data[...] = net.params["n"][2].data[...] = 1
        net.forward()
        for turn in range(5):
            sketch.feed(net, turn)
            net.forward()
            net.backward()
            seen += everything(net)
        return seen

    assert_same_bits(script, monkeypatch)


@pytest.mark.parametrize("phase", [minicaffe.TRAIN, minicaffe.TEST])
@pytest.mark.parametrize("layers", [MIXED, SHARED, ON_DATA], ids=["mixed", "shared", "on data"])
def test_a_script_that_updates_the_weights_itself_and_then_stops(layers, phase, monkeypatch):
    played = []

    def script():
        net, seen = sketch.net(layers, phase), []
        for name, blobs in net.params.items():
            if net.layer_dict[name].type == "BatchNorm":
                blobs[1].data[...] = blobs[2].data[...] = 1
        for turn in range(34):
            sketch.feed(net, turn)
            net.clear_param_diffs()
            played.append(sketch.only_plays(lambda: (net.forward(), net.backward())))
            for name in list(net.params)[turn > 9 :] if turn < 14 else ():
                net.params[name][0].data[...] -= 0.001 * net.params[name][0].diff
            seen.append(net.blobs["loss"].data_slot.copy())
        return seen + everything(net)

    assert_same_bits(script, monkeypatch)
    assert played[9] and played[33]


def test_the_terms_of_a_residual_sum_can_be_read_after_a_step():
    solver = sketch.solver(RESIDUAL, "base_lr: 0.5 lr_policy: 'fixed'")
    for turn in range(5):
        sketch.feed(solver.net, turn)
        solver.step(1)
        sketch.feed(solver.net, 99)
        first, second, total = (solver.net.blobs[name].data.copy() for name in ("n", "c", "sum"))
        np.testing.assert_array_equal(np.maximum(first + second, 0), total)
        assert first.any() and second.any()


def test_a_partial_backward_pass_finds_a_batch_that_playback_overwrote():
    net = sketch.net(f"""
        in Input > x {shaped((1, 2))}
        s Scale x > x scale_param {{ filler {{ value: 3 }} }}
        y Power x > y
    """)
    for _ in range(4):
        net.forward(x=[[1, 2]])
    net.backward(y=[[1, 1]], end="s")
    assert net.params["s"][0].diff.tolist() == [1, 2]


def test_a_bad_label_in_playback_names_its_layer_and_changes_nothing(monkeypatch):
    def script():
        solver = sketch.solver(SHARED)
        sketch.feed(solver.net)
        solver.step(4)
        solver.net.blobs["label"].data[3] = 7
        with pytest.raises(CaffeError, match='layer "loss": label 7 is out of range'):
            solver.step(1)
        assert solver.iter == 4
        sketch.feed(solver.net, 1)
        solver.step(4)
        return everything(solver.net)

    assert_same_bits(script, monkeypatch)


def test_divergence_in_playback_names_its_layer_and_spares_the_weights():
    solver = sketch.solver(SHARED)
    sketch.feed(solver.net)
    solver.step(4)
    before = solver.net.params["fc"][0].data.copy()
    solver.net.params["c"][1].data[0] = np.inf
    with pytest.raises(CaffeError, match='layer "c": training has diverged'):
        solver.step(1)
    np.testing.assert_array_equal(solver.net.params["fc"][0].data, before)


def test_a_users_layer_runs_in_every_pass():
    calls = itertools.count(1)

    @minicaffe.register("Counting")
    class Counting(Layer):
        def forward(self, run, x):
            return x * next(calls), None

    net = sketch.net(f"in Input > x {shaped((1,))}\n c Counting x > c\n r ReLU c > y")
    assert [net.forward(x=[2])["y"].item() for _ in range(5)] == [2, 4, 6, 8, 10]
    assert sketch.only_plays(net.forward)


def test_an_input_that_was_never_filled_may_be_reshaped():
    net = sketch.net(f"in Input > x {shaped((1, 3))}\n fc InnerProduct x > y {dense(2)}")
    for batch in (2, 4, 8, 16):
        net.blobs["x"].reshape(batch, 3)
        assert net.forward()["y"].shape == (batch, 2)


@pytest.mark.parametrize("held", [False, True])
def test_a_step_uses_the_diff_that_a_script_gave_an_output(held):
    layers = f"in Input > x {shaped((1, 1))}\n fc InnerProduct x > y {dense(1)}\n d Power y > y"
    solver = sketch.solver(layers, 'base_lr: 1 lr_policy: "fixed"')
    net = solver.net
    views = [net.blobs["y"].diff] if held else []
    for given in range(1, 6):
        net.blobs["x"].data[...], net.blobs["y"].diff[...] = 2, given
        solver.step(1)
        assert net.params["fc"][0].diff.item() == 2 * given
        assert all(view.item() == given for view in views)
