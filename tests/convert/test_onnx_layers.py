"""Each layer's export against the layer itself, at its declared size and at others."""

import caffe
import fork_rows
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from minicaffe.convert.to_onnx import checking
from minicaffe.convert.to_onnx.model import build
from minicaffe.convert.to_onnx.sizes import Sizes
from minicaffe.formats.prototxt import parse_net
from minicaffe.layers.base import Layer
from minicaffe.layers.registry import layer_class, layer_type_list

X = (2, 4, 7, 6)
SSD = [(2, 40), (2, 30), (1, 2, 40)]
RPN = [(1, 18, 5, 4), (1, 36, 5, 4)]
NMS = "num_classes: 3 nms_param { nms_threshold: 0.1"


def case(kind, settings="", bottoms=(X,), tops=1):
    return pytest.param(kind, settings, bottoms, tops, id=f"{kind} {settings}"[:90])


def cases(kind, field, *settings, **options):
    return [case(kind, f"{field}_param {{ {each} }}", **options) for each in settings]


CASES = [
    *map(case, ["Sigmoid", "TanH", "AbsVal", "BNLL", "ReLU", "ReLU6", "PReLU", "Softmax", "Dropout"]),
    *map(case, ["Flatten", "BatchNorm", "Scale", "Bias"]),
    *cases("Quantize", "quantize", "scale: 0.015625 zero_point: 100"),
    *cases("Convolution", "convolution", "num_output: 6 kernel_size: 3 int8_weights: true"),
    *cases("InnerProduct", "inner_product", "num_output: 6 transpose: true int8_weights: true"),
    *cases("Convolution", "convolution", "num_output: 6 kernel_size: 3 stride: 2 pad: 1 group: 2"),
    *cases(
        "Convolution",
        "convolution",
        "num_output: 3 kernel_h: 1 kernel_w: 3 pad_w: 2 dilation: 2 bias_term: false",
    ),
    *cases(
        "Convolution", "convolution", "num_output: 3 kernel_size: 2", bottoms=[(2, 2, 3, 4, 5)] * 2, tops=2
    ),
    *cases("Deconvolution", "convolution", "num_output: 6 kernel_size: 4 stride: [2, 3] pad: 1 group: 2"),
    *cases("DepthwiseConvolution", "convolution", "num_output: 4 group: 4 kernel_size: 3"),
    *cases("ConvolutionDepthwise", "convolution", "num_output: 4 kernel_size: 3"),
    *cases(
        "InnerProduct",
        "inner_product",
        "num_output: 3",
        "num_output: 3 axis: -2 transpose: true bias_term: false",
    ),
    *cases("Embed", "embed", "num_output: 3 input_dim: 9", bottoms=[(2, 5)]),
    *[
        each
        for method in ("MAX", "AVE")
        for window in (
            "global_pooling: true",
            "kernel_size: 3 stride: 2",
            "kernel_size: 3 stride: 2 pad: 1",
            "kernel_size: 2 stride: 2 pad: 1",
            "kernel_size: 3 pad: 1",
            "kernel_size: 8 stride: 4",
            "kernel_h: 2 kernel_w: 3 stride: 4 pad_h: 0 pad_w: 2",
            "kernel_size: 3 stride: 2 ceil_mode: false",
            "kernel_size: 4 stride: 3 pad: 1 round_mode: FLOOR",
        )
        for each in cases("Pooling", "pooling", f"pool: {method} {window}")
    ],
    *cases("Pooling", "pooling", "kernel_size: 1 stride: 2", "pool: STOCHASTIC kernel_size: 3 stride: 2"),
    *cases("Pooling", "pooling", "kernel_size: 3 stride: 2 pad: 1", tops=2),
    *cases("LRN", "lrn", "local_size: 3 k: 2 beta: 0.6", "local_size: 3 norm_region: WITHIN_CHANNEL"),
    *cases("BatchNorm", "batch_norm", "use_global_stats: false", "eps: 0.1", bottoms=[(5, 3)]),
    *cases("BN", "bn", "bn_mode: INFERENCE", "frozen: true eps: 0.1"),
    *cases("BN", "bn", "bn_mode: LEARN", tops=3),
    *cases("Normalize", "norm", "", "across_spatial: false channel_shared: false"),
    *cases("MVN", "mvn", "eps: 0.1", "across_channels: true normalize_variance: false", bottoms=[(2, 3, 4)]),
    *cases(
        "Interp", "interp", "zoom_factor: 3", "shrink_factor: 2 pad_beg: -1 pad_end: -2", "height: 9 width: 1"
    ),
    case("Interp", "", [X, (2, 1, 9, 3)]),
    *cases("Upsample", "upsample", "scale: 3"),
    *cases("ReLU", "relu", "negative_slope: 0.1"),
    *cases("ReLU6", "relu6", "negative_slope: 9"),
    *cases("PReLU", "prelu", "channel_shared: true"),
    *cases("ELU", "elu", "alpha: 2"),
    *map(case, ["HardSigmoid", "HardSwish", "GELU"]),
    *cases("Swish", "swish", "beta: 2"),
    *cases("Clip", "clip", "min: -1 max: 0.5"),
    *cases("Threshold", "threshold", "threshold: 0.3"),
    *cases("Power", "power", "", "power: 2 scale: 3 shift: 1", "power: 0.5 scale: 0 shift: 4"),
    *cases("Exp", "exp", "base: 2 scale: 0.5 shift: 1"),
    *cases("Log", "log", "base: 2 scale: 0.5 shift: 9"),
    *cases("Dropout", "dropout", "dropout_ratio: 0.3 scale_train: false"),
    *cases("Softmax", "softmax", "axis: -2"),
    *cases("Scale", "scale", "bias_term: true axis: 2 num_axes: -1", "num_axes: 0"),
    *cases("Scale", "scale", "axis: 0 bias_term: true", bottoms=[X, (2, 4)]),
    case("Bias", "", [X, (4, 7)]),
    *cases(
        "Eltwise", "eltwise", "", "coeff: [1, -2, 3]", "operation: PROD", "operation: MAX", bottoms=[X] * 3
    ),
    case("Axpy", "", [(2, 4), X, X]),
    *cases(
        "Reduction",
        "reduction",
        "coeff: 2",
        *(f"axis: 2 operation: {op}" for op in ("ASUM", "SUMSQ", "MEAN")),
    ),
    *cases(
        "ArgMax", "argmax", "", "top_k: 3 out_max_val: true", "axis: 1 top_k: 2", "axis: -1 out_max_val: true"
    ),
    case("Split", tops=2),
    case("Concat"),
    *cases("Parameter", "parameter", "shape { dim: 3 }", bottoms=[]),
    *cases("Concat", "concat", "", "concat_dim: 2", bottoms=[X, X]),
    *cases("Slice", "slice", "", "axis: -1 slice_point: 2", tops=2),
    *cases("Flatten", "flatten", "axis: 0 end_axis: -2"),
    *cases("Reshape", "reshape", "shape { dim: [0, 2, -1, 0] }", "shape { dim: [2, 2] } axis: 1 num_axes: 1"),
    *cases("Reshape", "reshape", "shape { dim: 1 } axis: -1"),
    *cases("Permute", "permute", "order: [0, 2]"),
    *cases("ShuffleChannel", "shuffle_channel", "group: 2", bottoms=[(2, 6, 3, 2)]),
    *cases("Tile", "tile", "axis: -2 tiles: 2"),
    *cases("Crop", "crop", "offset: [2, 1]", "axis: 1", bottoms=[X, (2, 3, 4, 4)]),
    *cases("CropCenter", "crop_center", "crop_size: [0, 0, 2, 1]"),
    case("BatchReindex", "", [X, (5,)]),
    case("Filter", "", [X, (2,)]),
    *cases("LSTM", "recurrent", "num_output: 3", bottoms=[(5, 2, 2, 2), (5, 2)]),
    *cases("RNN", "recurrent", "num_output: 3", bottoms=[(5, 2, 4), (5, 2), (2, 6)]),
    *cases(
        "LSTM",
        "recurrent",
        "num_output: 3 expose_hidden: true",
        bottoms=[(5, 2, 4), (5, 2), *[(1, 2, 3)] * 2],
        tops=3,
    ),
    *cases(
        "PriorBox",
        "prior_box",
        "min_size: 5.5 max_size: 9 aspect_ratio: [2, 3] variance: [1, 2, 3, 4] clip: true",
        "min_size: [3, 4] step_h: 2 step_w: 3 img_h: 30 img_w: 20 offset: 0.2",
        bottoms=[X, (2, 3, 20, 30)],
    ),
    *cases(
        "DetectionOutput",
        "detection_output",
        NMS + "}",
        NMS + " top_k: 4 } code_type: CENTER_SIZE keep_top_k: 5 confidence_threshold: 0.1",
        NMS + "} code_type: CORNER_SIZE background_label_id: -1 variance_encoded_in_target: true clip: true",
        NMS + "} confidence_threshold: 99 keep_top_k: 5",
        bottoms=SSD,
    ),
    *cases(
        "DetectionOutput",
        "detection_output",
        NMS + " top_k: 6 } share_location: false",
        bottoms=[(2, 120), *SSD[1:]],
    ),
    *cases(
        "Proposal",
        "proposal",
        "feat_stride: 1 base_size: 2 scale: [1, 2, 3] min_size: 2",
        bottoms=[*RPN, (1, 4)],
        tops=2,
    ),
    *cases("ROIPooling", "roi_pooling", "pooled_h: 2 pooled_w: 3 spatial_scale: 1.3", bottoms=[X, (9, 5)]),
    *cases(
        "PSROIPooling", "psroi_pooling", "output_dim: 1 group_size: 2 spatial_scale: 1.3", bottoms=[X, (9, 5)]
    ),
]
CASES += [
    case(kind, settings, [np.shape(each) if isinstance(each, list) else each for each in bottoms], len(tops))
    for kind, settings, bottoms, tops, _ in [*fork_rows.DIFFERENTIABLE.values(), *fork_rows.ONLY_EXPORTED]
]


def names(field, prefix, count):
    return " ".join(f'{field}: "{prefix}{i}"' for i in range(count))


@pytest.mark.parametrize("kind, settings, bottoms, tops", CASES)
def test_layer(kind, settings, bottoms, tops):
    inputs = "".join(f'input: "x{i}" input_shape {{ dim: {list(s)} }}' for i, s in enumerate(bottoms or [X]))
    kind, _, fork = kind.partition(" of ")
    inputs += f' fork: "{fork}"'
    wiring = f"{names('bottom', 'x', len(bottoms))} {names('top', 'y', tops)}"
    document = parse_net(f'{inputs} layer {{ name: "it" type: "{kind}" {wiring} {settings} }}')
    net, random = caffe.Net(document, caffe.TEST), np.random.default_rng(0)
    for param in net.layers[-1].blobs:
        param.data[...] = random.uniform(0.1 if kind in ("BatchNorm", "BN") else -1, 1, param.data.shape)
    sizes = Sizes(net.graph)
    exported = build(net, sizes)
    onnx.checker.check_model(exported.model, full_check=True)
    samples = [checking.sample(net.graph, shapes) for shapes in sizes.trials()]
    for sample, found in zip(samples, checking.run(exported.model, samples)):
        for name, array in sample.items():
            net.blobs[name].reshape(*array.shape)
        for name, wanted in net.forward(**sample).items():
            assert_allclose(found[exported.outputs[name]], wanted, rtol=1e-4, atol=2e-5, strict=True)


NEED_MORE = {"Silence", "Unpooling"}  # a top to compare; a true mask


def test_every_exporter_has_a_case():
    ours = [name for name in layer_type_list() if layer_class(name).__module__.startswith("minicaffe.")]
    exported = {name for name in ours if layer_class(name).to_onnx is not Layer.to_onnx}
    assert {each.values[0].split()[0] for each in CASES} == exported - NEED_MORE
