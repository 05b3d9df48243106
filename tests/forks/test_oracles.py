"""The forks' layers that have no recording, against plain loops written from their sources, or hand
calculation.
"""

# ruff: noqa: E501 (lines of prototxt)
import itertools
import math

import numpy as np
import pytest
import sketch
from layer_nets import one_layer_text, run_layer, top_of
from numpy.testing import assert_allclose

import minicaffe
from minicaffe import TEST, CaffeError
from minicaffe.convert.to_onnx import export
from minicaffe.formats.prototxt import parse_net

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 5, 6))


def gradient(net, **top_diffs):
    for name, diff in top_diffs.items():
        net.blobs[name].diff[...] = diff
    net.backward()
    return np.array(net.blobs["x0"].diff)


@pytest.mark.parametrize(
    "kind, settings, wanted",
    [
        ("Mish", "", X * np.tanh(np.log1p(np.exp(X)))),
        ("NegSquare", "", -(X**2)),
        ("ExpMax", "", np.exp(X - X.max(1, keepdims=True))),
        ("ChannelNorm", "", np.linalg.norm(X, axis=1, keepdims=True)),
        ("Reverse", "reverse_param { axis: 2 }", X[:, :, ::-1]),
        ("Transpose", "transpose_param { dim: [2, 3, 1, 0] }", X.transpose(2, 3, 1, 0)),
        ("Padding", "padding_param { pad_beg: 1 pad_end: 2 }", np.pad(X, [(0, 0), (0, 0), (1, 2), (1, 2)])),
        ("Padding", "padding_param { pad_beg: -1 pad_end: -2 }", X[..., 1:-2, 1:-2]),
        ("Grid", "", np.broadcast_to(np.meshgrid(range(6), range(5)), (2, 2, 5, 6))),
        ("Insanity", "insanity_param { lb: 2 ub: 8 }", np.where(X > 0, X, X * math.log(4) / 6)),
        (
            "Mean",
            "mean_param { operation: SUBTRACT value: [1, 2] input_scale: 3 mean_scale: 5 output_scale: 7 }",
            7 * (3 * X - 5 * np.reshape([1, 2, 1], (3, 1, 1))),
        ),
    ],
)
def test_formula(kind, settings, wanted):
    assert_allclose(top_of(kind, settings, X, phase=TEST), wanted, rtol=1e-5, atol=1e-5)


def test_insanity_draws_its_slopes_and_keeps_them_for_backward():
    net = run_layer("Insanity", "insanity_param { lb: 2 ub: 8 }", np.full(4000, -1.0))
    y = np.array(net.blobs["y0"].data)
    assert_allclose(np.quantile(-1 / y, [0, 0.5, 1]), [2, 5, 8], atol=0.15)
    assert_allclose(gradient(net, y0=1), -y, rtol=1e-6)


def test_tiling_spreads_channels_over_tiles():
    assert top_of("Tiling", "tiling_param { tile_dim: 2 }", np.arange(8).reshape(1, 4, 1, 2)).tolist() == [
        [[[0, 2, 1, 3], [4, 6, 5, 7]]]
    ]


def bilinear(plane, y, x):
    """Within half a pixel of the plane, else 0."""
    height, width = plane.shape[-2:]
    if not (-0.5 <= y <= height - 0.5 and -0.5 <= x <= width - 0.5):
        return np.zeros(len(plane))
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    pixels = itertools.product(range(height), range(width))
    return sum(plane[:, i, j] * max(1 - abs(i - y), 0) * max(1 - abs(j - x), 0) for i, j in pixels)


ROIS = [[0, 0.5, 1, 9, 7], [1, 2, 1, 30, 8], [1, 5, 5, 2, 2]]


def test_roi_align():
    found = top_of(
        "ROIAlign", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 pad_ratio: 0.1 }", X, ROIS
    )
    for (image, x0, y0, x1, y1), region in zip(ROIS[:2], found):
        pad_x, pad_y = (x1 - x0 + 1) / 10, (y1 - y0 + 1) / 10
        for i, y in enumerate(np.linspace(y0 - pad_y, y1 + pad_y, 3) / 2 - 0.5):
            for j, x in enumerate(np.linspace(x0 - pad_x, x1 + pad_x, 4) / 2 - 0.5):
                assert_allclose(region[:, i, j], bilinear(X[image], y, x), atol=1e-5)
    assert not found[2].any()


def test_roi_warping_and_the_mask_layers():
    found = top_of("ROIWarping", "roi_warping_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }", X, ROIS)
    for image, (x0, y0, x1, y1), region in zip((0, 1, 1), [(0, 1, 5, 4), (1, 1, 15, 4), (3, 3, 3, 3)], found):
        for i, j in np.ndindex(2, 3):
            assert_allclose(
                region[:, i, j], bilinear(X[image], y0 + i * (y1 - y0) / 2, x0 + j * (x1 - x0) / 3), atol=1e-5
            )
    found = top_of("MaskResize", "mask_resize_param { output_height: 3 output_width: 17 }", X)
    for i, j in np.ndindex(3, 17):
        assert_allclose(found[1, :, i, j], bilinear(X[1], i * 5 / 3, j * 6 / 17), atol=1e-5)
    assert_allclose(top_of("MaskPooling", "", X, X[:, :1]), X * X[:, :1], rtol=1e-6)


def test_pad_ratio_widens_a_region():
    padded = top_of(
        "ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 pad_ratio: 0.5 }", X, [[1, 2, 2, 3, 3]]
    )
    assert_allclose(padded[0], X[1, :, 1:5, 1:5].reshape(3, 2, 2, 2, 2).max((2, 4)), rtol=1e-6)


def suppressed(rows, threshold, extra):
    def overlap(a, b):
        width, height = (max(min(a[i + 2], b[i + 2]) - max(a[i], b[i]) + extra, 0) for i in (0, 1))
        areas = sum((box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b))
        return width * height / (areas - width * height)

    kept = []
    for row in sorted(rows, key=lambda row: -row[4]):
        kept += [row] * all(overlap(row, other) <= threshold for other in kept)
    return kept


def field_box(deltas, row, column, width, height, stride):
    dx, dy, dw, dh = deltas * 0.5 + 0.1
    w, h = (side * math.exp(np.clip(d, -math.log(2), math.log(2))) for side, d in ((width, dw), (height, dh)))
    x, y = (
        np.clip(dx, -0.5, 0.5) * width + (column + 0.5) * stride,
        np.clip(dy, -0.5, 0.5) * height + (row + 0.5) * stride,
    )
    return x - w / 2, y - h / 2, w, h


SCALED = "bbox_reg_param { bbox_mean: [0.1, 0.1, 0.1, 0.1] bbox_std: [0.5, 0.5, 0.5, 0.5] }"
LIMITS = "iou_thr: 0.3 min_size: 9 max_post_nms_num: 6"


def test_box_output():
    bottoms, fields = (
        [RNG.normal(size=(2, 7, 4, 6)), RNG.normal(size=(2, 7, 2, 3))],
        [(12, 16, 8), (30, 20, 16)],
    )
    wanted = []
    for image in range(2):
        rows = []
        for x, field in zip(bottoms, fields):
            for i, j in np.ndindex(x.shape[2:]):
                left, top, w, h = field_box(x[image, 3:, i, j], i, j, *field)
                left, top, score = max(left, 0), max(top, 0), x[image, 1:3, i, j].max() - x[image, 0, i, j]
                w, h = min(w, 48 - left), min(h, 32 - top)
                rows += [[left, top, left + w, top + h, score]] * bool(score >= -0.5 and min(w, h) >= 9)
        wanted += [[image, *row] for row in suppressed(rows, 0.3, 0)[:6]]
    settings = f"fg_thr: -0.5 {LIMITS} field_w: [12, 30] field_h: [16, 20] downsample_rate: [8, 16]"
    net = run_layer("BoxOutput", f"{SCALED} box_output_param {{ {settings} }}", *bottoms, tops=2)
    assert_allclose(net.blobs["y1"].data[..., 0, 0], wanted, atol=1e-4)
    assert_allclose(net.blobs["y0"].data[..., 0, 0], np.array(wanted)[:, :5], atol=1e-4)


def test_box_group_output():
    scores, deltas, wanted = RNG.random((4, 2, 3, 4)), RNG.normal(size=(4, 4, 3, 4)), []
    for image in range(2):
        rows = []
        for (k, field), (i, j) in itertools.product(enumerate([(12, 16), (24, 10)]), np.ndindex(3, 4)):
            left, top, w, h = field_box(deltas[2 * image + k, :, i, j], i, j, *field, 8)
            row = [
                max(left, 0),
                max(top, 0),
                min(left + w - 1, 32),
                min(top + h - 1, 24),
                1 - scores[2 * image + k, 0, i, j],
            ]
            rows += [row] * bool(row[4] >= 0.2 and min(row[2] - row[0], row[3] - row[1]) + 1 >= 9)
        wanted += [[image, *row] for row in suppressed(rows, 0.3, 1)[:6]]
    settings = f"{SCALED} box_group_output_param {{ fg_thr: %s {LIMITS} box_group_param {{ field_w: [12, 24] field_h: [16, 10] stride: 8 }} }}"
    assert_allclose(
        run_layer("BoxGroupOutput", settings % 0.2, scores, deltas, tops=2).blobs["y1"].data[..., 0, 0],
        wanted,
        atol=1e-4,
    )
    assert top_of("BoxGroupOutput", settings % 2, scores, deltas).ravel().tolist() == [0, 1, 1, 10, 10]


@pytest.mark.parametrize(
    "settings, sides", [("low_scale: 10 high_scale: 40", [10, 20]), ("low_scale: 99", [40])]
)
def test_scale_route(settings, sides):
    regions = [[0, 0, 0, side - 1, side - 1] for side in (5, 10, 20, 40)]
    assert (
        top_of("ScaleRoute", f"scale_route_param {{ {settings} }}", regions)[:, 3].ravel() + 1
    ).tolist() == sides


def test_the_altered_prior_boxes():
    def priors(fork, settings):
        top = top_of(
            f"PriorBox of {fork}",
            f"prior_box_param {{ {settings} }}",
            np.zeros((1, 1, 1, 1)),
            np.zeros((1, 1, 100, 100)),
        )
        return top[0, 0].reshape(-1, 4) * 100

    dense = priors("sfzhang15/FaceBoxes", "min_size: [32, 64, 128]")
    assert len(dense) == 21
    assert_allclose(
        dense[[0, 1, 17, 20]],
        [
            [18.5, 18.5, 49.5, 49.5],
            [26.5, 18.5, 57.5, 49.5],
            [18.5, 2.5, 81.5, 65.5],
            [-13.5, -13.5, 113.5, 113.5],
        ],
        atol=1e-4,
    )
    text = priors("MhLiao/TextBoxes", "min_size: 20 aspect_ratio: 4 flip: false")
    assert_allclose(
        text, [[40, 40, 60, 60], [40, 90, 60, 110], [30, 45, 70, 55], [30, 95, 70, 105]], atol=1e-4
    )


def test_lstm_of_ctpn():
    x, (wx, wh, bias) = (
        RNG.normal(size=(4, 2, 5)),
        (RNG.normal(size=shape) for shape in [(12, 5), (12, 3), 12]),
    )
    net = run_layer("Lstm", "lstm_param { num_output: 3 clipping_threshold: 0.01 }", x, blobs=[wx, wh, bias])
    h = c = np.zeros((2, 3))
    for step, found in zip(x, net.forward()["y0"]):  # the second pass starts afresh too
        z = step @ wx.T + h @ wh.T + bias
        i, f, o = np.split(1 / (1 + np.exp(-z[:, :9])), 3, 1)
        c = f * c + i * np.tanh(z[:, 9:])
        h = o * np.tanh(c)
        assert_allclose(found, h, atol=1e-5)
    gradient(net, y0=1000)
    assert 0.02 < abs(net.params["layer"][2].diff).max() <= 8 * 0.01 + 1e-6


def test_ctc_sums_over_every_alignment():
    scores, labels = (
        RNG.normal(size=(4, 4, 3)),
        [[0, 0, 2], [1, 2, 0], [2, 2, 2], [1, 1, 1]],
    )  # 2 is the blank
    p = np.exp(scores) / np.exp(scores).sum(2, keepdims=True)
    loss, slope = 0, np.zeros_like(p)
    for item, wanted in enumerate([[0, 0], [1, 0], []]):  # the last needs 5 steps, so it costs nothing
        used = np.zeros((4, 3))
        for path in itertools.product(range(3), repeat=4):
            if [label for label, _ in itertools.groupby(path) if label != 2] == wanted:
                used[range(4), path] += p[range(4), item, path].prod()
        loss -= math.log(used[0].sum())
        slope[:, item] = p[:, item] - used / used[0].sum()
    net = run_layer(
        "CtcLoss", "ctc_loss_param { time_step: 4 alphabet_size: 3 blank_label: 2 }", scores, labels
    )
    assert net.blobs["y0"].data == pytest.approx(loss / 4, rel=1e-5)
    assert_allclose(gradient(net), slope, atol=1e-5)


def test_sequence_accuracy_merges_repeats_and_drops_blanks():
    scores = np.eye(3)[[[1, 1, 0, 1], [1, 1, 1, 2], [0, 0, 0, 0]]]
    assert top_of("LabelsequenceAccuracy", "", scores, [[1, 1], [1, 1], [0, 0]]) == pytest.approx(2 / 3)


SCORES = np.log(
    np.reshape([[0.5, 0.2, 0.1, 0.6], [0.25, 0.7, 0.3, 0.3], [0.25, 0.1, 0.6, 0.1]], (1, 3, 1, 4))
)


def test_deeplabs_loss_and_accuracy(tmp_path):
    (tmp_path / "weights.txt").write_text("1\n3\n5\n")
    labels = [[[[0, 1, 1, 254]]]]
    loss = top_of(
        "SoftmaxWithLoss",
        'softmaxloss_param { ignore_label: [255, 254] weight_source: "weights.txt" }',
        SCORES,
        labels,
    )
    assert loss == pytest.approx(-(math.log(0.5) + 3 * math.log(0.7) + 3 * math.log(0.3)) / 7)
    found = top_of("SegAccuracy", "seg_accuracy_param { ignore_label: [255, 254] }", SCORES, labels)
    assert_allclose(found.ravel(), [2 / 3, (1 + 1 / 2) / 2, (1 + 1 / 2 + 0) / 3], rtol=1e-6)
    assert top_of(
        "EltwiseAccuracy", "eltwise_accuracy_param { ignore_label: 254 }", SCORES, labels
    ) == pytest.approx(2 / 3)


@pytest.mark.parametrize("fork, extra", [("s9xie/hed", 1), ("yun-liu/RCF", 1.1)])
def test_balanced_loss(fork, extra):
    p = np.array([[0.8, 0.4, 0.1, 0.3, 0.9]])
    loss = top_of(f"SigmoidCrossEntropyLoss of {fork}", "", np.log(p / (1 - p)), [[1, 0, 0, 0, 0.3]])
    assert loss == pytest.approx(-(3 / 4 * math.log(0.8) + extra / 4 * math.log(0.6 * 0.9 * 0.7)), rel=1e-5)


def test_deconvnets_old_syntax_unpools_and_exports(tmp_path):
    net = minicaffe.Net(
        parse_net("""input: "x" input_dim: [1, 1, 2, 4]
        layers { name: "p" type: POOLING bottom: "x" top: "p" top: "mask" pooling_param { kernel_size: 2 stride: 2 } }
        layers { name: "n" type: BN bottom: "p" top: "n" bn_param { bn_mode: INFERENCE scale_filler { value: 2 } } }
        layers { name: "u" type: UNPOOLING bottom: "n" bottom: "mask" top: "y" unpooling_param { unpool_h: 2 unpool_w: 4 } }"""),
        TEST,
    )
    assert net.forward(x=np.reshape([1, 5, 2, 3, 4, 0, 7, 1], (1, 1, 2, 4)))["y"].ravel().tolist() == [
        0,
        10,
        0,
        0,
        0,
        0,
        14,
        0,
    ]
    assert export(net, tmp_path / "net.onnx")[1][0].outputs < 1e-6


def test_auto_crop_lines_its_bottoms_up():
    net = sketch.net(f"""in Input > x {sketch.shaped((1, 1, 4, 4))}
        wide Convolution x > wide convolution_param {{ num_output: 1 kernel_size: 1 pad: 3 weight_filler {{ value: 1 }} }}
        crop AutoCrop wide,x > y""")
    assert_allclose(net.forward(x=X[:1, :1, :4, :4])["y"], X[:1, :1, :4, :4], rtol=1e-6)


def test_the_three_spellings_of_3d_layers_agree():
    old = 'layers {{ name: "c" type: {} bottom: "x" top: "c" {} }} layers {{ name: "p" type: {} bottom: "c" top: "y" {} }}'
    new = old.replace("layers", "layer").replace("type: {}", 'type: "{}"')
    conv, pool = (
        "num_output: 2 kernel_size: 3 kernel_depth: 2 temporal_pad: 1",
        "kernel_size: 2 stride: 2 kernel_depth: 3",
    )
    shaped = (
        "num_output: 2 kernel_shape { dim: [2, 3, 3] } pad_shape { dim: [1, 0, 0] }",
        "kernel_shape { dim: [3, 2, 2] } stride_shape { dim: [1, 2, 2] }",
    )
    x, w = RNG.normal(size=(1, 1, 3, 6, 6)), RNG.normal(size=(2, 1, 2, 3, 3))
    windows = np.lib.stride_tricks.sliding_window_view
    convolved = np.einsum(
        "dhwijk,oijk->odhw", windows(np.pad(x[0, 0], [(1, 1), (0, 0), (0, 0)]), (2, 3, 3)), w[:, 0]
    )
    for layers in (
        old.format(
            "CONVOLUTION3D", f"convolution_param {{ {conv} }}", "POOLING3D", f"pooling_param {{ {pool} }}"
        ),
        new.format(
            "Convolution3D", f"convolution3d_param {{ {conv} }}", "Pooling3D", f"pooling3d_param {{ {pool} }}"
        ),
        new.format(
            "NdConvolution",
            f"convolution_param {{ {shaped[0]} }}",
            "NdPooling",
            f"pooling_param {{ {shaped[1]} }}",
        ),
    ):
        net = minicaffe.Net(parse_net(f'input: "x" input_shape {{ dim: [1, 1, 3, 6, 6] }} {layers}'), TEST)
        net.params["c"][0].data[...] = w
        assert_allclose(
            net.forward(x=x)["y"][0],
            windows(convolved, (3, 2, 2), (1, 2, 3))[:, :, ::2, ::2].max((4, 5, 6)),
            atol=1e-5,
        )


def test_mat_write(tmp_path):
    loadmat = pytest.importorskip("scipy.io").loadmat
    (tmp_path / "names.txt").write_text("cat.jpg\n")
    net = run_layer("MatWrite", 'mat_write_param { prefix: "out_" source: "names.txt" strip: 4 }', X, tops=0)
    assert_allclose(loadmat("out_cat_blob_0.mat")["data"], X.T, rtol=1e-6)
    with pytest.raises(CaffeError, match="only 1 names"):
        net.forward()


def test_a_leaky_msra_filler_and_a_filled_parameter():
    settings = 'parameter_param { shape { dim: [400, 100] } filler { type: "msra" alpha: 1 } }'
    net = minicaffe.Net(parse_net(one_layer_text("Parameter", settings, [])), TEST)
    assert net.forward()["y0"].std() == pytest.approx(0.1, rel=0.02)
