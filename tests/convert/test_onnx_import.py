"""ONNX graphs as Caffe nets. ONNX Runtime gives the expected values."""

import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from runs import run

import minicaffe
from minicaffe.convert import stock
from minicaffe.convert.from_onnx import import_onnx

X = (2, 4, 7, 6)
W = {"w": (6, 4, 3, 3), "b": (6,)}
NORM = {"s": (4,), "b": (4,)}


def ints(**values):
    return "".join(f"{name} = Constant <value_ints = {list(v)}> () " for name, v in values.items())


def floats(**values):
    kinds = {name: "value_floats" if isinstance(v, list) else "value_float" for name, v in values.items()}
    return "".join(f"{name} = Constant <{kinds[name]} = {v}> () " for name, v in values.items())


def resized(settings, size=None, scale=None):
    if size:
        return ints(s=[2, 4, *size]) + f"y = Resize <{settings}> (x, , , s)"
    return floats(s=[1.0, 1.0, *scale]) + f"y = Resize <{settings}> (x, , s)"


POOL, CORNERS = "kernel_shape = [3, 3], strides = [2, 2]", 'coordinate_transformation_mode = "align_corners"'
TO_LAST, TO_FIRST = "Transpose <perm = [0, 2, 3, 1]>", "Transpose <perm = [0, 3, 1, 2]>"
# name: (nodes, the shapes of the stored arrays, the layer types that it must come to, the opset)
# fmt: off
CASES = {
    "conv": ("y = Conv <pads = [1, 1, 1, 1]> (x, w, b)", W, "Convolution"),
    "conv_uneven": ("y = Conv <pads = [0, 2, 1, 1], strides = [2, 1]> (x, w, b)", W),
    "conv_same": ('y = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)', W),
    "conv_same_lower": ('y = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)', W),
    "conv_grouped": ("y = Conv <group = 2, dilations = [2, 1]> (x, w)", {"w": (6, 2, 3, 2)}, "Convolution"),
    "conv_takes_a_pad": (ints(p=[0, 0, 1, 2] * 2) + "t = Pad (x, p) y = Conv (t, w)", W, "Convolution"),
    "conv_shared": ("t = Conv (x, w) y = Conv (t, w)", {"w": (4, 4, 3, 3)}),
    "conv_1d": (ints(s=[0, 4, -1]) + "t = Reshape (x, s) u = Conv <pads = [2, 0]> (t, w) "
                "y = MaxPool <kernel_shape = [4], strides = [4]> (u)", {"w": (3, 4, 3)}),
    "deconv": ("y = ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]> (x, w, b)",
               {"w": (4, 3, 3, 3), "b": (3,)}),
    "deconv_grows": ("y = ConvTranspose <strides = [2, 2], output_padding = [1, 0], group = 2> (x, w, b)",
                     {"w": (4, 3, 2, 2), "b": (6,)}),
    "deconv_same": ('y = ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w)',
                    {"w": (4, 3, 3, 3)}),
    "gemm": ("t = Flatten (x) y = Gemm <transB = 1> (t, w, b)", {"w": (5, 168), "b": (5,)}, "InnerProduct"),
    "gemm_scaled": ("t = Flatten (x) y = Gemm <alpha = 2.0, beta = 3.0> (t, w, b)",
                    {"w": (168, 5), "b": (1,)}),
    "matmul_and_bias": ("t = MatMul (x, w) y = Add (b, t)", {"w": (6, 5), "b": (5,)}, "InnerProduct"),
    "matmul_of_two": ("t = Transpose <perm = [0, 1, 3, 2]> (x) y = MatMul (x, t)", {}),
    "max_floor": (f"y = MaxPool <{POOL}, pads = [1, 1, 1, 1]> (x)", {}, "Pooling"),
    "max_ceil": (f"y = MaxPool <{POOL}, ceil_mode = 1> (x)", {}, "Pooling"),
    "max_same": ('y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (x)', {}),
    "max_wide_pad": ("y = MaxPool <kernel_shape = [3, 3], strides = [3, 3], pads = [0, 0, 2, 2]> (x)", {}),
    "max_skips": ("y = MaxPool <kernel_shape = [1, 1], strides = [2, 2]> (x)", {}),
    "mean_less_padding": (f"y = AveragePool <{POOL}, pads = [1, 1, 1, 1]> (x)", {}),
    "mean_with_padding": (f"y = AveragePool <{POOL}, pads = [0, 1, 2, 1], count_include_pad = 1> (x)", {}),
    "mean_ceil": (f"y = AveragePool <{POOL}, ceil_mode = 1> (x)", {}, "Pooling"),
    "excitation": ("p = GlobalAveragePool (x) g = HardSigmoid (p) y = Mul (g, x)", {}),
    "spatial_attention": ("p = ReduceMax <axes = [1]> (x) y = Mul (x, p)", {}),
    "both_broadcast": ("p = ReduceMean <axes = [2]> (x) q = ReduceMin <axes = [3]> (x) y = Sub (p, q)", {}),
    "reduce_apart": (ints(a=[1, 3]) + "y = ReduceSum <keepdims = 0> (x, a)", {}),
    "norms": ("p = ReduceL2 <axes = [2, 3]> (x) q = ReduceL1 <axes = [-1]> (x) y = Div (p, q)", {}),
    "silu": ("g = Sigmoid (x) y = Mul (x, g)", {}, "Swish"),
    "hard_swish": ("g = HardSigmoid <alpha = 0.16666667> (x) y = Mul (g, x)", {}, "HardSwish"),
    "gelu": (floats(r=1.4142135, o=1.0, h=0.5) + "a = Div (x, r) e = Erf (a) p = Add (e, o) m = Mul (x, p) "
             "y = Mul (m, h)", {}, "GELU"),
    "gelu_tanh": ('y = Gelu <approximate = "tanh"> (x)', {}, None, 20),
    "relu6": (floats(a=0.0, z=6.0) + "y = Clip (x, a, z)", {}, "ReLU6"),
    "clip": (floats(a=-1.5, z=2.5) + "y = Clip (x, a, z)", {}, "Clip"),
    "old_clip": ("y = Clip <max = -0.5> (x)", {}, "Clip", 9),
    "curves": ("a = Selu (x) b = Celu <alpha = 2.0> (a) c = Softsign (b) d = Mish (c) e = LeakyRelu (d) "
               "f = Elu (e) g = Neg (f) y = Tanh (g)", {}, None, 18),
    "extremes": (floats(a=0.5) + "t = Min (x, c) u = Max (a, t) y = Mean (x, u, c)", {"c": (4, 1, 6)}),
    "constants": ("t = Sub (c, x) y = Div (t, d)", {"c": (7, 6), "d": (1, 4, 1, 1)}),
    "prelu": ("y = PRelu (x, s)", {"s": (4, 1, 1)}, "PReLU"),
    "prelu_by_place": ("y = PRelu (x, s)", {"s": (4, 7, 6)}),
    "old_softmax": ("y = Softmax <axis = 2> (x)", {}, None, 11),
    "log_softmax": (floats(k=100.0) + "t = Mul (x, k) y = LogSoftmax <axis = 1> (t)", {}),
    "argmax_ties": ("r = Relu (x) a = ArgMax <axis = 1, keepdims = 0> (r) y = Cast <to = 1> (a)", {}),
    "batch_norm": ("v = Abs (s) y = BatchNormalization (x, s, b, b, v)", NORM, "BatchNorm Scale"),
    "instance_norm": ("y = InstanceNormalization (x, s, b)", NORM),
    "group_norm": ("y = GroupNormalization <num_groups = 2> (x, s, b)", NORM, None, 21),
    "layer_norm": (f"t = {TO_LAST} (x) u = LayerNormalization (t, s, b) y = {TO_FIRST} (u)", NORM),
    "unit_length": ("t = LpNormalization <axis = 1> (x) y = LRN <size = 3, alpha = 0.5> (t)", {}),
    "channels_last": (f"t = {TO_LAST} (x) m = MatMul (t, w) a = Add (m, b) r = Relu (a) "
                      f"c = Concat <axis = 3> (r, t) y = {TO_FIRST} (c)", {"w": (4, 5), "b": (5,)},
                      "Convolution ReLU Concat"),
    "shuffle": (ints(a=[0, 2, 2, 7, 6], z=[0, -1, 7, 6]) + "t = Reshape (x, a) "
                "u = Transpose <perm = [0, 2, 1, 3, 4]> (t) y = Reshape (u, z)", {}, "ShuffleChannel"),
    "yolo_head": (ints(s=[0, 2, 2, 7, 6]) + "t = Reshape (x, s) y = Transpose <perm = [0, 1, 3, 4, 2]> (t)",
                  {}),
    "reversed_axes": ("y = Transpose <perm = [0, 3, 2, 1]> (x)", {}, "Permute"),
    "batch_moves": ("y = Transpose <perm = [2, 0, 3, 1]> (x)", {}),
    "pixel_shuffle": ('y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', {}, "Deconvolution"),
    "depth_and_space": ("c = Concat <axis = 1> (x, x, x) t = DepthToSpace <blocksize = 2> (c) "
                        "y = SpaceToDepth <blocksize = 2> (t)", {}),
    "nearest": (resized('mode = "nearest"', scale=[2.0, 3.0]), {}, "Upsample"),
    "nearest_odd": (resized('mode = "nearest"', size=[10, 4]), {}),
    "bilinear": (resized('mode = "linear"', scale=[2.0, 3.0]), {}),
    "bilinear_odd": (resized('mode = "linear"', size=[5, 13]), {}),
    "bilinear_corners": (resized(f'mode = "linear", {CORNERS}', size=[13, 9]), {}, "Interp"),
    "cubic": (resized('mode = "cubic"', scale=[1.5, 1.0]), {}),
    "old_upsample": ("y = Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (x)", {}, "Upsample", 7),
    "reflect": (ints(p=[0, 0, 2, 1, 0, 0, 1, 3]) + 'y = Pad <mode = "reflect"> (x, p)', {}),
    "fill_and_cut": (ints(p=[0, 1, -2, 0, 0, 0, 1, 2]) + floats(v=3.0) + "y = Pad (x, p, v)", {}),
    "focus": (ints(a=[0, 1], z=[99, 99], k=[2, 3], s=[2, 2]) + "y = Slice (x, a, z, k, s)", {}),
    "flip": (ints(a=[-2], z=[-99], k=[3], s=[-2]) + "y = Slice (x, a, z, k, s)", {}),
    "gather": (ints(i=[3, 0, 1, -3]) + "y = Gather <axis = 1> (x, i)", {}),
    "split": (ints(s=[1, 2, 1]) + "a, b, c = Split <axis = 1> (x, s) y = Add (a, c)", {}),
    "shape_arithmetic": (ints(m=[-1], o=[1], k=[1, 1, 2, 1]) + "s = Shape <end = 2> (x) "
                         "c = Concat <axis = 0> (s, m) t = Reshape (x, c) u = Unsqueeze (t, o) "
                         "y = Tile (u, k)", {}),
    "expand": (ints(s=[2, 4, 3, 5]) + "p = GlobalMaxPool (x) y = Expand (p, s)", {}),
    "constant_branch": ("n = Size (x) k = Cast <to = 9> (n) "
                        "y = If <then_branch = a () => (float[] r) "
                        "{ r = Relu (x) }, else_branch = b () => (float[] s) { s = Sin (x) }> (k)",
                        {}, "ReLU"),
    "identity": ("y = Identity (x)", {}, "Split"),
}
# fmt: on


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_model(nodes, stored=None, _=None, opset=17, shape=X, outputs="y"):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "other" : 1]>'
    declared = f"float[{', '.join(map(str, shape))}] x"
    model = onnx.parser.parse_model(f"{header} net ({declared}) => ({outputs}) {{ {nodes} }}")
    random = np.random.default_rng(0)
    for name, size in (stored or {}).items():
        values = random.standard_normal(size, np.float32) / np.float32(np.prod(size) ** 0.25)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "model.onnx")


def expected(x):
    return onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})


def load():
    return minicaffe.Net("net.prototxt", minicaffe.TEST, weights="net.caffemodel")


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_an_operator_gives_onnx_runtimes_values(case, tmp_path):
    write_model(*case)
    x = 3 * np.random.default_rng(1).standard_normal(X, np.float32)
    (wanted,) = expected(x)
    model = import_onnx(tmp_path / "model.onnx", "net", check=False).model
    if case[2:3] and case[2]:
        assert [layer.type for layer in model.net.layer[1:]] == case[2].split()
    plain = stock.to_stock(model)
    assert all(x.type in stock.TYPES and not any(stock.foreign_fields(x)) for x in plain.net.layer)
    for each in [model] if plain.net == model.net else [model, plain]:
        each.save("net")
        found = load().forward(x=x)
        assert list(found) == ["y"]
        assert_allclose(found["y"], wanted, atol=1e-5 * np.abs(wanted).max(), strict=True)


def test_the_net_takes_other_batches_and_can_be_trained():
    nodes = ints(s=[1, -1]) + "c = Conv (x, w, b) r = HardSwish (c) f = Reshape (r, s) y = Gemm (f, v)"
    write_model(nodes, {"w": (2, 1, 5, 5), "b": (2,), "v": (1152, 10)}, shape=(1, 1, 28, 28))
    assert "ONNX Runtime agrees" in run("minicaffe import-onnx model.onnx --stock -o net")
    log = run("minicaffe train net.prototxt --weights net.caffemodel --scale 1/255 --iterations 80 --lr 0.01")
    assert float(re.search(r"Final test accuracy: (\S+)", log)[1]) > 0.4


def test_a_model_that_mixes_its_items_refuses_other_batches():
    write_model(ints(s=[4, -1]) + "t = Reshape (x, s) y = Softmax <axis = 0> (t)", shape=(1, 4, 7, 6))
    assert "batch size is fixed" in run("minicaffe import-onnx model.onnx -o net")
    net = load()
    net.blobs["x"].reshape(*X)
    with pytest.raises(minicaffe.CaffeError):
        net.reshape()


def test_all_that_cannot_be_converted_is_named_at_once(tmp_path):
    nodes = "a = Sin (x) b = MaxPool <kernel_shape = [2, 2], dilations = [2, 2]> (a) c = Sin (b) "
    write_model(f"r = Relu (x) {nodes} d = other.Magic (c) e = Cos (d) y = Add (e, r)")
    message = run("minicaffe import-onnx model.onnx -o net", status=1)
    for part in 'Sin ("a" and 1 more)', "MaxPool with dilations", "other.Magic", "Cos":
        assert part in message
    assert not list(tmp_path.glob("net*"))
    run("minicaffe import-onnx model.onnx -o net --outputs r --no-check")
    assert load().outputs == ["r"]


def test_an_output_that_is_read_again_stays_an_output():
    write_model("z = Conv (x, w) y = Relu (z)", W, outputs="z, y")
    assert "Outputs: z, y" in run("minicaffe import-onnx model.onnx -o net")
    x = np.random.default_rng(1).standard_normal(X, np.float32)
    found = load().forward(x=x)
    assert_allclose([found["z"], found["y"]], expected(x), atol=1e-5)


def test_a_wrong_conversion_is_not_written(monkeypatch, tmp_path):
    from minicaffe.convert.from_onnx import arithmetic

    write_model("y = Tanh (x)")
    monkeypatch.setitem(arithmetic._LAYERS, "Tanh", "Sigmoid")
    assert "differs from ONNX Runtime's" in run("minicaffe import-onnx model.onnx -o net", status=1)
    assert not list(tmp_path.glob("net*"))


def test_open_shapes(tmp_path):
    write_model("y = Relu (x)", shape=("N", 3, "H", "W"))
    assert "add --shape x=N,C,H,W" in run("minicaffe import-onnx model.onnx -o net", status=1)
    assert "is Nx3xHxW, not 1x1x8x8" in run(
        "minicaffe import-onnx model.onnx -o net --shape 1,1,8,8", status=1
    )
    assert "x (2x3x8x9)" in run("minicaffe import-onnx model.onnx -o net --shape x=2,3,8,9")


@pytest.mark.parametrize("content", [b"", b"name: 'lenet'\n", b"\x08\x09\x3a\xff\xff\x03abc"])
def test_a_file_that_is_no_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    assert "is not an ONNX model" in run("minicaffe import-onnx model.onnx -o net", status=1)
