"""`optimize`, its stock forms, and the export to PyTorch, each against the net that it came from."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from layer_nets import one_layer_text
from numpy.testing import assert_allclose
from runs import run

import minicaffe
from minicaffe.convert import comparing, stock, to_torch
from minicaffe.convert.optimize import optimize
from minicaffe.formats.prototxt import parse_net, read_net

X = (2, 4, 7, 6)
# Type, settings, and the bottoms' shapes if they are not one X.
FORKS = [
    ("ReLU6", ""),
    ("ReLU6", "relu6_param { negative_slope: 0.5 }"),
    ("Clip", "clip_param { min: -0.3 max: 0.7 }"),
    ("Swish", "swish_param { beta: 2 }"),
    ("HardSwish", ""),
    ("HardSigmoid", ""),
    ("GELU", ""),
    ("Dropout", "dropout_param { scale_train: false dropout_ratio: 0.25 }"),
    ("ConvolutionDepthwise", "convolution_param { num_output: 1 kernel_size: 3 }"),
    ("DepthwiseConvolution", "convolution_param { num_output: 8 group: 4 kernel_size: 3 stride: 2 }"),
    ("BN", "bn_param { bn_mode: INFERENCE }"),
    ("BN", "bn_param { eps: 0.1 }"),
    ("BatchNorm", "batch_norm_param { scale_bias: true }"),
    ("Pooling", "pooling_param { kernel_size: [3, 2] stride: [1, 2] }"),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    ("Normalize", ""),
    ("Axpy", "", [(2, 4, 1, 1), X, X]),
    ("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR }"),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 2 ceil_mode: false }"),
    ("Upsample", "upsample_param { scale_h: 2 scale_w: 3 }"),
    ("Interp", "interp_param { zoom_factor: 2 pad_end: -1 }"),
    ("Interp", "", [X, (2, 1, 3, 9)]),
    ("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 1] }"),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    ("Permute", "permute_param { order: [0, 2, 3, 1] }"),
]
BVLC = [
    *[
        (kind, "")
        for kind in [
            "ReLU",
            "PReLU",
            "ELU",
            "Sigmoid",
            "TanH",
            "AbsVal",
            "BNLL",
            "Softmax",
            "BatchNorm",
            "Bias",
            "MVN",
            "LRN",
        ]
    ],
    ("Convolution", "convolution_param { num_output: 6 kernel_h: 3 kernel_w: 2 pad_h: 1 group: 2 }"),
    ("Deconvolution", "convolution_param { num_output: 6 kernel_size: 3 stride: 2 dilation: 2 group: 2 }"),
    ("InnerProduct", "inner_product_param { num_output: 3 axis: 2 transpose: true }"),
    ("Embed", "embed_param { input_dim: 5 num_output: 3 }", [(2, 3)]),
    ("Scale", "scale_param { axis: 0 bias_term: true }", [X, (2, 4)]),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    ("Pooling", "pooling_param { global_pooling: true }"),
    ("LRN", "lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }"),
    ("Power", "power_param { power: 2 scale: -3 shift: -1 }"),
    ("Exp", "exp_param { base: 2 scale: 0.5 }"),
    ("Log", "log_param { base: 10 shift: 40 }"),
    ("Threshold", ""),
    ("Eltwise", "eltwise_param { coeff: [2, -1] }", [X, X]),
    ("Eltwise", "eltwise_param { operation: MAX }", [X, X, X]),
    ("Reduction", "reduction_param { operation: ASUM axis: 2 coeff: 2 }"),
    ("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
    ("ArgMax", "argmax_param { axis: 1 }"),
    ("Concat", "concat_param { axis: -1 }", [X, X]),
    ("Flatten", "flatten_param { end_axis: 2 }"),
    ("Reshape", "reshape_param { axis: 1 num_axes: 2 shape { dim: [0, -1, 1] } }"),
    ("Tile", "tile_param { axis: 2 tiles: 2 }"),
    ("Crop", "crop_param { offset: [2, 0] }", [X, (2, 4, 3, 3)]),
]
NET = """name: "deep" input: "data" input_shape { dim: [2, 3, 8, 8] }
layer { name: "conv/1" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 bias_term: false } param { lr_mult: 0 } }
layer { name: "bn1" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "scale1" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU6" bottom: "conv" top: "conv" }
layer { name: "train" type: "Deconvolution" bottom: "conv" top: "class"
        convolution_param { num_output: 6 kernel_size: 2 group: 2 } }
layer { name: "bn2" type: "BatchNorm" bottom: "class" top: "normal" }
layer { name: "scale2" type: "Scale" bottom: "normal" top: "normal" scale_param { bias_term: true } }
layer { name: "sum" type: "Eltwise" bottom: "class" bottom: "normal" top: "sum" }
layer { name: "up" type: "Deconvolution" bottom: "sum" top: "up"
        convolution_param { num_output: 4 kernel_size: 2 group: 2 } }
layer { name: "bias" type: "Scale" bottom: "up" top: "up" }
layer { name: "drop" type: "Dropout" bottom: "up" top: "up" }
layer { name: "unused" type: "TanH" bottom: "up" top: "unused" }
layer { name: "hush" type: "Silence" bottom: "unused" }
layer { name: "fc" type: "InnerProduct" bottom: "up" top: "fc" inner_product_param { num_output: 5 } }
layer { name: "cool" type: "Power" bottom: "fc" top: "cool" power_param { scale: 0.01 shift: 1 } }
layer { name: "prob" type: "Softmax" bottom: "cool" top: "prob" }
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(text):
    """A net with random weights, which is also saved; an input; and what it gives for that."""
    Path("net.prototxt").write_text(text)
    net, random = minicaffe.Net(parse_net(text), minicaffe.TEST), np.random.default_rng(0)
    for layer in net.layers:
        for blob in layer.blobs:
            blob.data[...] = random.uniform(
                0.1 if layer.type in ("BatchNorm", "BN") else -1, 1, blob.data.shape
            )
    net.save("net.caffemodel")
    inputs = comparing.sample(net.graph, {name: net.blobs[name].shape for name in net.inputs})
    inputs = {name: x if net.layers[-1].type == "Embed" else 3 * x for name, x in inputs.items()}
    return net, inputs, net.forward(**inputs)


def one_layer(kind, settings, bottoms=(X,)):
    return trained(one_layer_text(kind, settings, bottoms))


def assert_same(found, wanted):
    assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("case", FORKS, ids=lambda case: " ".join(case[:2]))
def test_a_forks_layer_has_a_stock_form(case):
    net, inputs, wanted = one_layer(*case)
    model = optimize(net, as_stock=True, check=False).model
    assert all(x.type in stock.TYPES and not any(stock.foreign_fields(x)) for x in model.net.layer)
    found = model.load().forward(**inputs)
    assert list(found) == ["y0"]
    assert_same(found["y0"], wanted["y0"])


def test_optimize_folds_what_it_can_and_keeps_the_names():
    net, inputs, wanted = trained(NET)
    assert "The original agrees" in run("minicaffe optimize net.prototxt net.caffemodel -o small")
    layers = [(x.name, x.type, *x.top) for x in read_net("small.prototxt").message.layer[1:]]
    assert layers == [
        ("conv/1", "Convolution", "conv"),
        ("relu", "ReLU6", "conv"),
        ("train", "Deconvolution", "class"),
        ("bn2", "Scale", "normal"),  # the sum reads its bottom too
        ("sum", "Eltwise", "sum"),
        ("up", "Deconvolution", "up"),
        ("fc", "InnerProduct", "cool"),
        ("prob", "Softmax", "prob"),
    ]
    small = minicaffe.Net("small.prototxt", minicaffe.TEST, weights="small.caffemodel")
    assert_same(small.forward(**inputs)["prob"], wanted["prob"])


def test_optimize_ends_where_it_is_told_and_spares_its_sources():
    net, inputs, _ = trained(NET)
    run("minicaffe optimize net.prototxt net.caffemodel -o part --stock --outputs conv,fc")
    found = minicaffe.Net("part.prototxt", minicaffe.TEST, weights="part.caffemodel").forward(**inputs)
    assert list(found) == ["conv", "fc"]
    for name, values in found.items():
        assert_same(values, net.blobs[name].data)
    assert "would overwrite" in run("minicaffe optimize net.prototxt net.caffemodel -o net", status=1)
    assert Path("net.prototxt").read_text() == NET


def test_layers_with_no_other_form_are_named_at_once():
    extra = """layer { name: "priors" type: "PriorBox" bottom: "conv" bottom: "data" top: "priors"
                 prior_box_param { min_size: 2 } }
               layer { name: "mc" type: "Dropout" bottom: "prob" top: "mc"
                 dropout_param { sample_weights_test: true } }
               layer { name: "spp" type: "SPP" bottom: "conv" top: "spp" spp_param { pyramid_height: 2 } }"""
    trained(NET + extra)
    message = run("minicaffe optimize net.prototxt net.caffemodel -o small --stock", status=1)
    assert 'PriorBox ("priors")' in message and 'Dropout with sample_weights_test ("mc")' in message
    message = run("minicaffe export net.prototxt net.caffemodel -o model.py", status=1)
    assert 'PriorBox ("priors")' in message and 'SPP ("spp")' in message
    assert sorted(path.name for path in Path().iterdir()) == ["net.caffemodel", "net.prototxt"]


@pytest.mark.parametrize("case", FORKS + BVLC, ids=lambda case: " ".join(case[:2]))
def test_a_layer_gives_the_same_in_pytorch(case):
    net, inputs, wanted = one_layer(*case)
    to_torch.export(net, Path("model.py"), check=False)
    compile(Path("model.py").read_text(), "model.py", "exec")
    torch = pytest.importorskip("torch")
    found = runpy.run_path("model.py")["load"]()(*map(torch.tensor, inputs.values()))
    assert_same(found.detach().numpy(), wanted["y0"])


def test_the_module_reads_as_one_written_by_hand():
    net, _, _ = trained(NET)
    run("minicaffe export net.prototxt net.caffemodel -o model.py --no-check")
    text = Path("model.py").read_text()
    for line in (
        "self.conv_1 = nn.Conv2d(3, 4, 3, bias=False)",
        "self.bn1 = nn.BatchNorm2d(4, momentum=0.001)",
        "conv = F.relu6(conv)",
        "class_ = self.train_(conv)",
        "return cool if logits else F.softmax(cool, 1)",
    ):
        assert f"        {line}\n" in text
    assert "import minicaffe" not in text
    assert_same(np.load("model.npz")["bn1.weight"], net.params["scale1"][0].data)


def test_the_module_can_be_trained_further():
    torch = pytest.importorskip("torch")
    _, inputs, wanted = trained(NET)
    assert "PyTorch agrees" in run("minicaffe export net.prototxt net.caffemodel -o model.py")
    module, x = runpy.run_path("model.py")["load"](), torch.tensor(inputs["data"])
    assert_same(module(x).detach().numpy(), wanted["prob"])
    torch.nn.functional.cross_entropy(module.train()(x, logits=True), torch.tensor([0, 1])).backward()
    assert [name for name, values in module.named_parameters() if values.grad is None] == ["conv_1.weight"]
