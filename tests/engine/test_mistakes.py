"""What a net or a solver says when something is wrong."""

import logging

import numpy as np
import pytest
import sketch
from sketch import conv, dense, shaped

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError
from minicaffe.backends.cpu.ops import CpuOps
from minicaffe.formats.prototxt import parse_solver
from minicaffe.inspection.check import Findings, check_solver

INPUT = f"in Input > x,label {shaped((2, 3, 8, 8), (2,))}\n"
LOSS = "\n loss SoftmaxWithLoss y,label > loss"

BAD_NETS = {
    "a Convolutoin x > y": 'did you mean "Convolution"',
    "a ReLU xx > y": 'bottom "xx" is not the top of any earlier layer.*did you mean "x"',
    "a ReLU y > z\n b ReLU x > y": "comes later",
    "a ReLU x > label": 'top "label" is already made by layer "in"',
    "a ReLU x,label > y": "ReLU takes 1 bottom, but has 2",
    f"a Convolution x > y {conv(4, 11)}": "11x11 kernel with pad 0x0 leaves nothing of a 8x8 image",
    f"a Convolution x > y {conv(4, 3, 'group: 2')}": r"group \(2\) must divide the input's channels \(3\)",
    f"a Convolution x > y {conv(4, 3, 'stride_h: 2')}": "each of stride_h and stride_w must be at least 1",
    "a Pooling x > y pooling_param { kernel_size: 2 pad: 2 }": "must be less than the kernel",
    "a InnerProduct x > y": "num_output must be at least 1",
    f"a InnerProduct x > y {dense(2)} param {{}} param {{}} param {{}}": "3 param entries, but .* 2",
    f"a InnerProduct x > y {dense(2_000_000_000)}": "the limit is 2,147,483,647 values",
    "a Eltwise x,label > y": '"label" is 2, but must be 2x3x8x8',
    "a SoftmaxWithLoss x,label > y": "must hold 128 labels",
    "a ReLU x > y loss_weight: 1 loss_weight: 2": "loss_weight is given 2 times, for 1 top",
    "a ReLU x > y include { phase: TEST } exclude { min_level: 1 }": "not both",
}


@pytest.mark.parametrize("layers, message", BAD_NETS.items())
def test_a_fault_gives_its_position_layer_and_cause(layers, message):
    with pytest.raises(CaffeError, match=rf'(?s)^net.prototxt:2:\d+: error: layer "a": .*{message}'):
        sketch.net(INPUT + layers)


def test_a_net_too_large_for_memory_says_how_much_it_needs():
    tops = ",".join(f"x{i}" for i in range(4096))
    with pytest.raises(CaffeError, match="needs at least 16384.0 GiB"):
        sketch.net(f"in Input > {tops} {shaped((1024, 1024, 1024))}")


def test_an_input_that_no_longer_fits_the_weights():
    net = sketch.net(INPUT + f"fc InnerProduct x > y {dense(2)}")
    net.blobs["x"].reshape(2, 3, 9, 9)
    for call in (net.forward, net.reshape, net.forward):
        with pytest.raises(CaffeError, match='"fc": blob 0 is 2x192, but a bottom of 2x3x9x9 needs 2x243'):
            call()


@pytest.mark.parametrize("label", [2, -1, np.nan])
def test_a_label_out_of_range(label):
    net = sketch.net(INPUT + f"fc InnerProduct x > y {dense(2)}" + LOSS)
    net.blobs["label"].data[1] = label
    with pytest.raises(CaffeError, match=f'"loss": label {label} is out of range: there are 2 classes'):
        net.forward()


def two_layers(last="fc8", outputs=2):
    return INPUT + f"fc7 InnerProduct x > h {dense(4)}\n {last} InnerProduct h > y {dense(outputs)}"


@pytest.fixture
def weights(tmp_path):
    sketch.net(two_layers(), seed=5).save(tmp_path / "w.caffemodel")
    return tmp_path / "w.caffemodel"


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("minicaffe"), "handlers", [caplog.handler])
    return caplog


def test_a_layer_that_the_weights_lack_cannot_run_in_test_until_it_is_set(weights):
    net = sketch.net(two_layers("fc_8"), weights=weights)
    net.forward(end="fc7")
    assert net.params["fc_8"][0].data.any()  # looking is not setting
    with pytest.raises(CaffeError, match='(?s)has no weights for "fc_8".*unused there: "fc8"'):
        net.forward()
    net.params["fc_8"][0].data[...] = 0
    np.testing.assert_array_equal(net.forward()["y"][0], net.params["fc_8"][1].data)


def test_an_explicit_constant_needs_no_weights_but_a_default_one_does(weights):
    layers = two_layers() + "\n twice Scale y > z "
    net = sketch.net(layers + "scale_param { filler { value: 2 } }", weights=weights)
    np.testing.assert_array_equal(net.forward()["z"], 2 * net.blobs["y"].data)
    with pytest.raises(CaffeError, match='has no weights for "twice"'):
        sketch.net(layers, weights=weights).forward()


def test_fine_tuning_lists_what_was_loaded_and_what_starts_fresh(weights, log):
    sketch.net(two_layers("mine"), TRAIN, weights=weights).forward()
    assert 'w.caffemodel": "fc7"' in log.text
    assert 'left as they are: "mine"' in log.text


@pytest.mark.parametrize("phase", [TRAIN, TEST])
def test_weights_that_match_nothing(weights, phase):
    with pytest.raises(CaffeError, match="has weights for none of this net's layers"):
        sketch.net(INPUT + f"other InnerProduct x > y {dense(4)}", phase, weights=weights)


def test_weights_of_another_shape_change_nothing(weights):
    net = sketch.net(two_layers(outputs=3))
    before = net.params["fc7"][0].data.copy()
    with pytest.raises(CaffeError, match='(?s)"fc8": blob 0 is 3x4, but in .* it is 2x4.*rename it'):
        net.copy_from(weights)
    np.testing.assert_array_equal(net.params["fc7"][0].data, before)


def test_axes_of_size_one_are_forgiven(weights):
    layers = INPUT + f"fc7 InnerProduct x > h {dense(4)}\n r Reshape h > r reshape_param "
    net = sketch.net(layers + f"{{ shape {{ dim: [0, 0, 1, 1] }} }}\n fc8 Convolution r > y {conv(2, 1)}")
    net.copy_from(weights)
    wanted = sketch.net(two_layers(), seed=5).params["fc8"][0].data
    np.testing.assert_array_equal(net.params["fc8"][0].data[:, :, 0, 0], wanted)


def test_layers_of_one_name_load_in_order(tmp_path):
    source, target = (sketch.net(two_layers("fc7"), seed=seed) for seed in (1, 2))
    source.save(tmp_path / "w")
    target.copy_from(tmp_path / "w")
    for index in (1, 2):
        np.testing.assert_array_equal(target.layers[index].blobs[0].data, source.layers[index].blobs[0].data)


@pytest.mark.parametrize(
    "layers, phase, message",
    [
        (
            "fc InnerProduct x > y inner_product_param { num_output: 2 }" + LOSS,
            TRAIN,
            "weights start at zero",
        ),
        ("p Pooling x > y pooling_param { kernel_size: 1 stride: 4 }", TEST, "lies wholly outside the image"),
        ("bn BatchNorm x > y", TEST, "statistics were never gathered, so it multiplies by 316"),
        (
            "bn BatchNorm x > y batch_norm_param { use_global_stats: false }",
            TEST,
            "the batch's own statistics",
        ),
    ],
)
def test_suspect_weights_are_named_once_before_the_first_pass(layers, phase, message, log):
    net = sketch.net(INPUT + layers, phase)
    net.forward()
    net.forward()
    assert log.text.count(message) == 1


def test_divergence_names_the_first_layer_and_saves_nothing(tmp_path):
    layers = two_layers() + "\n relu ReLU y > y\n log Log y > y\n twice Power y > y" + LOSS
    solver = sketch.solver(
        layers, f'base_lr: 1 lr_policy: "fixed" snapshot: 1 snapshot_prefix: "{tmp_path}/s"'
    )
    solver.net.params["fc8"][1].data[...] = -100
    with pytest.raises(CaffeError, match='layer "log": training has diverged'):
        solver.step(1)
    assert np.isfinite(solver.net.params["fc7"][0].data).all()
    assert not list(tmp_path.glob("*_iter_*"))


def test_weights_that_go_bad_behind_a_finite_loss_are_not_saved(tmp_path):
    layers = f"""{INPUT} conv Convolution x > c {conv(2, 3)}
        pool Pooling c > p pooling_param {{ kernel_size: 2 }}
        relu ReLU p > p
        fc InnerProduct p > y {dense(2)} {LOSS}"""
    solver = sketch.solver(
        layers, f'base_lr: 1 lr_policy: "fixed" snapshot: 1 snapshot_prefix: "{tmp_path}/s"'
    )
    solver.net.params["conv"][0].data[0] = np.nan
    with pytest.raises(CaffeError, match='layer "conv": training has diverged'):
        solver.step(1)
    assert not list(tmp_path.glob("*_iter_*"))


def test_accuracy_never_counts_nan_as_right():
    net = sketch.net(f"in Input > y,label {shaped((3, 2), (3,))}\n a Accuracy y,label > a")
    assert net.forward(y=[[np.nan, 0], [1, np.nan], [1, 0]], label=[0, 0, 0])["a"] == np.float32(1 / 3)


@pytest.mark.parametrize(
    "settings, message",
    [
        ('type: "adam"', 'did you mean "Adam"'),
        ('lr_policy: "steps"', 'did you mean "step"'),
        ("", "lr_policy is missing"),
        ('lr_policy: "step" gamma: 0.1', "needs a stepsize"),
        ('type: "AdaGrad" momentum: 0.9', "AdaGrad cannot use momentum"),
        ("test_iter: 1", "needs a test_interval"),
        ("iter_size: 0", "iter_size must be at least 1"),
    ],
)
def test_a_bad_solver(settings, message):
    with pytest.raises(CaffeError, match=message):
        sketch.solver(two_layers() + LOSS, f"base_lr: 0.1 {settings}").step(1)


def test_a_solver_class_refuses_another_solvers_file(tmp_path):
    (tmp_path / "solver.prototxt").write_text('net: "net.prototxt" type: "Adam"')
    with pytest.raises(CaffeError, match="(?s)given to SGDSolver.*use get_solver"):
        minicaffe.SGDSolver(tmp_path / "solver.prototxt")


def test_a_state_of_another_solver_type_is_refused(tmp_path):
    settings = f'base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "{tmp_path}/s" '
    sketch.solver(two_layers() + LOSS, settings).snapshot()
    with pytest.raises(CaffeError, match='written by a "SGD" solver, and this is "RMSProp"'):
        sketch.solver(two_layers() + LOSS, settings + 'type: "RMSProp"').restore(
            tmp_path / "s_iter_0.solverstate"
        )


def test_a_test_layer_that_the_train_net_lacks_is_refused_before_the_first_step():
    layers = f"""{INPUT} fc InnerProduct x > y {dense(2)} include {{ phase: TRAIN }}
        fc_test InnerProduct x > y {dense(2)} include {{ phase: TEST }} {LOSS}"""
    settings = 'base_lr: 0.1 lr_policy: "fixed" test_iter: 1 test_interval: 9 test_initialization: false'
    solver = sketch.solver(layers, settings)
    with pytest.raises(CaffeError, match='(?s)train net has no weights for "fc_test".*unused there: "fc"'):
        solver.step(1)
    solver.test_nets[0].params["fc_test"][0].data[...] = solver.net.params["fc"][0].data
    solver.step(1)
    assert solver.iter == 1

    findings = Findings()
    check_solver(parse_solver(f"{settings} net_param {{ {sketch.text(layers)} }}"), findings)
    assert [warning.layer for warning in findings.warnings] == ["fc_test"]


def test_divergence_in_a_long_in_place_chain_runs_each_layer_again_only_once(monkeypatch):
    chain = "".join(f"\n t{i} TanH y > y" for i in range(50))
    solver = sketch.solver(two_layers() + chain + "\n bad Power y > y power_param { scale: nan }" + LOSS)
    calls, elementwise = [], CpuOps.elementwise

    def counted(self, formula, *arrays):
        calls.append(str(formula).count("value"))
        return elementwise(self, formula, *arrays)

    monkeypatch.setattr(CpuOps, "elementwise", counted)
    with pytest.raises(CaffeError, match='layer "bad": training has diverged'):
        solver.step(1)
    assert sum(calls) == 2 * 51  # with the Power layer
