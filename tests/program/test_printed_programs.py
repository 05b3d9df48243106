"""Each pass and rewrite, as the printed program shows it."""

import re

import numpy as np
import pytest
import sketch
from sketch import SCALE, conv, dense, shaped

import minicaffe
from minicaffe import TEST, TRAIN, cli
from minicaffe.formats.prototxt import parse_net

INPUT = f"in Input > x {shaped((2, 3, 8, 8))}\n"
CONV = f"c Convolution x > c {conv(4, 3)}\n"
POOL = "p Pooling c > p pooling_param { kernel_size: 2 stride: 2 }\n"
LOSS = f"f InnerProduct p > f {dense(2)}\n loss Reduction f > loss loss_weight: 1"
IN_PLACE = f"n BatchNorm c > c\n s Scale c > c {SCALE}\n r ReLU c > c\n"
OUT_OF_PLACE = f"n BatchNorm c > n\n s Scale n > s {SCALE}\n r ReLU s > r\n"


def make(layers, phase=TEST):
    """With statistics and slopes that differ from channel to channel."""
    net, rng = sketch.net(INPUT + layers, phase), np.random.default_rng(1)
    for layer in net.layers:
        for blob in layer.blobs if layer.type in ("BatchNorm", "PReLU") else ():
            blob.write(rng.uniform(0.5, 2, blob.shape))
    sketch.feed(net)
    return net


def kinds(text):
    return re.findall(r"^(?:%.* = )?(\w+)\(.*  # ", text, re.MULTILINE)


def each_pass(net):
    return kinds(net.program_text().split("# Each pass")[1])


def assert_as_plain(layers, phase=TEST):
    def run():
        net = make(layers, phase)
        net.forward()
        net.backward()
        return sketch.everything(net)

    with sketch.plainly():
        wanted = run()
    for found, values in zip(run(), wanted, strict=True):
        np.testing.assert_allclose(found, values, rtol=1e-4, atol=1e-4)


def test_what_no_output_needs_is_not_computed_until_it_is_read():
    layers = sketch.text(f"{INPUT} dead Sigmoid x > dead\n y TanH x > y")
    net = minicaffe.Net(parse_net(layers + 'layer { name: "hush" type: "Silence" bottom: "dead" }'), TEST)
    x = np.linspace(-2, 2, 384).reshape(2, 3, 8, 8)
    net.forward(x=x)
    assert "# dead" not in net.program_text()
    np.testing.assert_allclose(net.blobs["dead"].data, 1 / (1 + np.exp(-x)), rtol=1e-5)
    assert "# dead" in net.program_text()


@pytest.mark.parametrize("chain", [IN_PLACE, OUT_OF_PLACE], ids=["in place", "out of place"])
def test_batch_norm_scale_and_relu_fold_into_the_convolution(chain):
    assert each_pass(make(CONV + chain)) == ["convolve"]
    assert_as_plain(CONV + chain)


def test_a_convolution_that_two_layers_read_is_computed_once():
    layers = f"{CONV} {OUT_OF_PLACE} sum Eltwise c,r > sum"
    assert each_pass(make(layers)) == ["convolve", "affine", "add"]
    assert_as_plain(layers)


@pytest.mark.parametrize("has_bias", ["true", "false"])
def test_a_scale_with_nothing_to_fold_into_takes_the_relu(has_bias):
    scale = (
        f'scale_param {{ bias_term: {has_bias} filler {{ type: "gaussian" }} bias_filler {{ value: 0.3 }} }}'
    )
    layers = f"{CONV} {POOL} s Scale p > s {scale}\n r ReLU s > s"
    assert each_pass(make(layers)) == ["convolve", "max_pool_values", "affine"]
    assert_as_plain(layers)


@pytest.mark.parametrize("layer, settings", [("Axpy g,c,c", ""), ("Scale c,g", "scale_param { axis: 0 }")])
def test_squeeze_and_excitation_ends_in_one_pass(layer, settings):
    layers = f"""{CONV} p Pooling c > p pooling_param {{ pool: AVE global_pooling: true }}
        g InnerProduct p > g {dense(4)}
        y {layer} > y {settings}
        r ReLU y > y"""
    ops = [kind for kind in each_pass(make(layers)) if kind not in ("reshape", "numpy")]
    assert ops[-2:] == ["matmul", "affine"]
    assert_as_plain(layers)


def test_a_relu_before_the_batch_norm_prevents_folding():
    layers = f"{CONV} r ReLU c > c\n n BatchNorm c > c\n s Scale c > c {SCALE}"
    assert each_pass(make(layers)) == ["convolve", "affine"]
    assert_as_plain(layers)


def test_in_training_the_chain_is_one_op_forward_and_two_backward():
    layers = CONV + IN_PLACE + POOL + LOSS
    found = [kind for kind in each_pass(make(layers, TRAIN)) if kind.startswith(("affine", "rectify"))]
    assert found == ["affine", "affine_grad_sums", "affine_grad"]
    assert_as_plain(layers, TRAIN)


@pytest.mark.parametrize("top", ["c", "r"], ids=["in place", "out of place"])
@pytest.mark.parametrize(
    "relu", ["ReLU c > {}", "ReLU c > {} relu_param {{ negative_slope: 0.1 }}", "PReLU c > {}"]
)
@pytest.mark.parametrize(
    ("product", "wanted"),
    [(CONV, ["convolve"]), (f"c InnerProduct x > c {dense(4)}\n", ["reshape", "matmul"])],
)
def test_a_rectifier_goes_into_the_store_of_the_product(product, wanted, relu, top):
    layers = f"{product} r {relu.format(top)}"
    assert each_pass(make(layers)) == wanted
    assert_as_plain(layers)


@pytest.mark.parametrize(
    "activation",
    [
        "ReLU6 c > c",
        "HardSwish c > c",
        "Clip c > c clip_param { min: -0.1 max: 0.2 }",
        "ReLU6 c > c relu6_param { negative_slope: 0.5 }",
    ],
)
def test_a_residual_sum_and_its_activation_go_into_the_store_too(activation):
    layers = f"""b Convolution x > b {conv(4, 3)}
        a Convolution x > a {conv(4, 3)}
        s Eltwise a,b > c
        r {activation}"""
    assert each_pass(make(layers)) == ["convolve", "convolve"]
    assert_as_plain(layers)


@pytest.mark.parametrize("factors", ["c,g", "g,c"])
def test_so_does_hard_swish_that_is_spelt_out_in_layers(factors):
    gate = (
        "p Power c > p power_param { shift: 3 }\n r ReLU6 p > p\n g Power p > g power_param { scale: 0.1667 }"
    )
    layers = f"{CONV} {gate}\n y Eltwise {factors} > y eltwise_param {{ operation: PROD }}"
    assert each_pass(make(layers)) == ["convolve"]
    assert_as_plain(layers)


def test_so_do_the_bias_and_the_relu_of_a_deconvolution():
    layers = f"d Deconvolution x > d {conv(20, 4, 'stride: 2')}\n r ReLU d > d"
    assert each_pass(make(layers)) == ["convolve_input_grad"]
    assert_as_plain(layers)


def test_the_parts_of_a_concat_are_written_in_place():
    layers = f"""{CONV} d Convolution x > d {conv(5, 3)}
        inner Concat c,d > inner
        n BatchNorm inner > n
        e Convolution n > e {conv(3, 1)}
        outer Concat inner,e > outer"""
    net = make(layers)
    assert each_pass(net).count("empty_images") == 1
    assert net.program_text().count("| into") == 5
    assert_as_plain(layers)


def test_pixels_that_strided_convolutions_pass_over_are_not_computed():
    layers = f"""{CONV} a Convolution c > a {conv(6, 3, "pad: 1")}
        r ReLU a > a
        b Convolution a > b {conv(4, 1)}
        sum Eltwise c,b > sum
        left Convolution sum > left {conv(2, 1, "stride: 4")}
        right Convolution sum > right {conv(3, 1, "stride: 4")}"""
    sizes = re.findall(r"convolve\(.*,(\d+)\]  # (\w+)", make(layers).program_text())
    assert sizes == [("6", "c"), ("2", "a"), ("2", "b"), ("2", "left"), ("2", "right")]
    assert_as_plain(layers)


def test_a_rectifier_stays_apart_if_its_bottom_is_wanted_too():
    layers = f"{CONV} r ReLU c > r\n sum Eltwise c,r > sum"
    assert each_pass(make(layers)) == ["convolve", "rectify", "add"]
    assert_as_plain(layers)


def test_elementwise_layers_become_one_formula():
    net = make("a TanH x > a\n b AbsVal a > b\n y Power b > y power_param { scale: 2 shift: 1 }")
    assert each_pass(net) == ["elementwise"]
    np.testing.assert_allclose(net.forward()["y"], 2 * abs(np.tanh(net.blobs["x"].data)) + 1, rtol=1e-5)


def test_what_depends_only_on_weights_is_prepared_apart_and_again_when_they_change():
    net = make(f"{CONV} s Scale c > c {SCALE}")
    heading, *prepared = net.program_text().split("# Each pass")[0].splitlines()
    assert heading == "# When the weights have changed"
    assert {line.split(" = ")[1].split(" : ")[0] for line in prepared if "(" not in line and "=" in line} == {
        f"param {part} of {name}" for name in "cs" for part in (0, 1)
    }
    before = net.forward()["c"]
    for blob in net.params["s"]:
        blob.data[...] *= 2
    np.testing.assert_array_equal(net.forward()["c"], 2 * before)


@pytest.mark.parametrize("slope, size", [(0, 3), (0.1, 6)])
def test_a_relu_gates_the_diff_before_max_pooling_spreads_it(slope, size):
    pool = POOL.replace("kernel_size: 2", "kernel_size: 3")
    layers = f"{CONV} r ReLU c > c relu_param {{ negative_slope: {slope} }}\n {pool} {LOSS}"
    text = make(layers, TRAIN).program_text()
    [(gated, shape)] = re.findall(r"^(%\d+) = rectify_grad\(.*: f32(.*)  #", text, re.MULTILINE)
    assert shape == f"[2,4,{size},{size}]" and f"channel_sum({gated})" in text
    assert_as_plain(layers, TRAIN)


def test_pooling_notes_its_winners_only_for_a_gradient():
    assert each_pass(make(CONV + POOL)) == ["convolve", "max_pool_values"]
    assert {"max_pool", "max_pool_grad"} <= set(each_pass(make(CONV + POOL + LOSS, TRAIN)))
    assert_as_plain(CONV + POOL + LOSS)  # backward in TEST finds them again


def test_statistics_are_written_after_all_else():
    found = each_pass(make(CONV + IN_PLACE + POOL + LOSS, TRAIN))
    assert found[found.index("assign") :] == ["assign"] * 3


@pytest.fixture
def time_command(tmp_path, capsys):
    def run(*flags):
        cli.main(["time", str(path), "--phase", "TEST", *flags])
        return capsys.readouterr().out

    path = tmp_path / "net.prototxt"
    path.write_text(sketch.text(f"{INPUT} {CONV} r ReLU c > c\n {POOL}"))
    yield run
    minicaffe.set_plain_execution(False)


def test_the_time_command_prints_the_program(time_command):
    assert kinds(time_command("--program")) == ["convolve", "max_pool_values"]


def test_the_time_command_prints_the_plain_program(time_command):
    assert kinds(time_command("--program", "--plain")) == ["convolve", "rectify", "max_pool"]


@pytest.mark.parametrize("is_plain", [False, True])
def test_the_time_command_times_what_really_runs(time_command, is_plain):
    with sketch.counting_work() as counts:
        time_command("--iterations", "2", *["--plain"] * is_plain)
    assert counts["runs"] and bool(counts["plays"]) != is_plain
