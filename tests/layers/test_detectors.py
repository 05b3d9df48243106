"""The detectors' layers, against hand calculation and slow loops that follow the forks' definitions."""

import itertools
import math

import numpy as np
import pytest
from layer_nets import run_layer, top_of
from numpy.testing import assert_allclose, assert_array_equal

import minicaffe
from minicaffe.errors import CaffeError


def priors_of(settings, cells=(1, 1), image=(100, 200)):
    bottoms = np.zeros((3, 1, *cells)), np.zeros((3, 3, *image))
    corners, variances = top_of("PriorBox", f"prior_box_param {{ {settings} }}", *bottoms).reshape(2, -1, 4)
    return corners * np.tile(image[::-1], 2), variances


def around(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def test_priors_go_square_large_square_then_ratios():
    corners, variances = priors_of("min_size: [10, 20] max_size: [40, 45] aspect_ratio: [4, 0.25, 1]")
    sizes = [(10, 10), (20, 20), (20, 5), (5, 20), (20, 20), (30, 30), (40, 10), (10, 40)]
    assert_allclose(corners, [around(100, 50, *size) for size in sizes], rtol=1e-6)
    assert_allclose(variances, 0.1)


def test_fractional_prior_sizes_are_cut_as_in_ssd():
    corners, _ = priors_of("min_size: 4.9 max_size: 9.9")
    assert_allclose(corners, [around(100, 50, 4, 4), around(100, 50, 6, 6)], rtol=1e-6)


def test_prior_cells_go_row_by_row_and_are_clipped():
    settings = "min_size: 20 step_w: 30 step_h: 8 offset: 0.25 clip: true variance: [1, 2, 3, 4]"
    corners, variances = priors_of(settings, cells=(2, 2))
    wanted = [[0, 0, 17.5, 12], [27.5, 0, 47.5, 12], [0, 0, 17.5, 20], [27.5, 0, 47.5, 20]]
    assert_allclose(corners, wanted, rtol=1e-6)
    assert_array_equal(variances, [[1, 2, 3, 4]] * 4)


def test_priors_with_opencvs_widths_and_offsets():
    corners, _ = priors_of("width: [8, 2] height: [4, 6] offset_w: [0, 1] offset_h: [0.5, 0.25] step: 40")
    wanted = [around(x, y, *size) for size in ((8, 4), (2, 6)) for x, y in ((0, 20), (40, 10))]
    assert_allclose(corners, wanted, rtol=1e-6)


def overlap(a, b, extra):
    width, height = (min(a[k + 2], b[k + 2]) - max(a[k], b[k]) + extra for k in (0, 1))
    if width <= 0 or height <= 0:
        return 0
    areas = sum((box[2] - box[0] + extra) * (box[3] - box[1] + extra) for box in (a, b))
    return width * height / (areas - width * height)


def survivors(scored_boxes, threshold, extra=0, eta=1):
    kept = []
    for score, box in scored_boxes:
        if all(overlap(box, other, extra) <= threshold for _, other in kept):
            kept.append((score, box))
            threshold *= eta if threshold > 0.5 else 1
    return kept


def decoded(code, prior, t):
    width, height = prior[2] - prior[0], prior[3] - prior[1]
    if code == "CENTER_SIZE":
        x, y = (prior[0] + prior[2]) / 2 + t[0] * width, (prior[1] + prior[3]) / 2 + t[1] * height
        return around(x, y, width * math.exp(t[2]), height * math.exp(t[3]))
    return prior + t * ([width, height] * 2 if code == "CORNER_SIZE" else 1)


@pytest.mark.parametrize(
    "code, shared, background, encoded, top_k, keep, eta",
    [
        ("CENTER_SIZE", True, 0, False, 20, 25, 1),
        ("CORNER", False, -1, False, -1, -1, 0.9),
        ("CORNER_SIZE", True, 2, True, 5, 100, 1),
    ],
)
def test_detections_match_a_plain_loop(code, shared, background, encoded, top_k, keep, eta):
    rng, count, classes = np.random.default_rng(1), 60, 4
    priors = np.array([around(*rng.uniform(0.3, 0.7, 2), *rng.uniform(0.2, 0.6, 2)) for _ in range(count)])
    variances = rng.uniform(0.5, 1, (count, 4))
    offsets = rng.normal(0, 0.1, (2, count, 1 if shared else classes, 4))
    scores = rng.integers(0, 17, (2, count, classes)) / 16  # with ties, and some at the threshold

    wanted = []
    for image in range(2):
        rows = []
        for label in sorted(set(range(classes)) - {background}):
            deltas = offsets[image, :, 0 if shared else label] * (1 if encoded else variances)
            boxes = [(s, decoded(code, p, t)) for s, p, t in zip(scores[image, :, label], priors, deltas)]
            best = sorted((b for b in boxes if b[0] > 0.25), key=lambda b: -b[0])[
                : top_k if top_k > 0 else None
            ]
            rows += [[image, label, score, *box] for score, box in survivors(best, 0.625, eta=eta)]
        kept = sorted(range(len(rows)), key=lambda i: -rows[i][2])[: keep if keep > 0 else None]
        wanted += [rows[i] for i in sorted(kept)]

    settings = f"""detection_output_param {{
        num_classes: {classes} code_type: {code} share_location: {shared} background_label_id: {background}
        variance_encoded_in_target: {encoded} keep_top_k: {keep} confidence_threshold: 0.25
        nms_param {{ nms_threshold: 0.625 top_k: {top_k} eta: {eta} }} }}"""
    bottoms = offsets.reshape(2, -1), scores.reshape(2, -1), np.reshape([priors, variances], (1, 2, -1))
    assert_allclose(top_of("DetectionOutput", settings, *bottoms), [[wanted]], atol=1e-6)


def test_no_detection_gives_one_marked_row_for_each_image():
    settings = "detection_output_param { num_classes: 2 confidence_threshold: 0.5 }"
    found = top_of("DetectionOutput", settings, np.zeros((2, 4)), [[1, 0], [1, np.nan]], np.ones((1, 2, 4)))
    assert_array_equal(found, [[[[0] + [-1] * 6, [1] + [-1] * 6]]])


def test_boxes_leave_the_image_unless_opencvs_clip_is_set():
    bottoms = [[-1, 0, 1, 0]], [[0, 1]], [[[0.25, 0.25, 0.5, 0.5], [1] * 4]]
    for clip, box in ("false", [-0.75, 0.25, 1.5, 0.5]), ("true", [0, 0.25, 1, 0.5]):
        settings = f"detection_output_param {{ num_classes: 2 clip: {clip} }}"
        assert_array_equal(top_of("DetectionOutput", settings, *bottoms).ravel(), [0, 1, 1, *box])


# The nine anchors of Faster R-CNN, by hand: 23 x 12, 16 x 16 and 11 x 22, times 8, 16 and 32, round 7.5.
ANCHORS = [
    around(7.5, 7.5, w * s - 1, h * s - 1) for w, h in ((23, 12), (16, 16), (11, 22)) for s in (8, 16, 32)
]
PYTHON_PROPOSAL = """python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "%s" }"""


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("Proposal", ""),
        ("Python", PYTHON_PROPOSAL % "'feat_stride': 16 \\n'scales': !!python/tuple [8, 16, 32]"),
    ],
)
def test_proposals_match_a_plain_loop(kind, settings):
    rng = np.random.default_rng(2)
    scores, deltas = rng.uniform(0.1, 1, (1, 18, 4, 5)), rng.normal(0, 0.5, (1, 36, 4, 5))
    boxes = []
    for row, column, k in itertools.product(range(4), range(5), range(9)):
        (x0, y0, x1, y1), (dx, dy, dw, dh) = ANCHORS[k], deltas[0, 4 * k : 4 * k + 4, row, column]
        w, h = x1 - x0 + 1, y1 - y0 + 1
        x, y = x0 + 16 * column + w / 2 + dx * w, y0 + 16 * row + h / 2 + dy * h
        box = np.clip(around(x, y, w * math.exp(dw), h * math.exp(dh)), 0, [299, 199, 299, 199])
        large = min(box[2:] - box[:2]) + 1 >= 16 * 2
        if large or kind == "Proposal":
            boxes.append((scores[0, 9 + k, row, column] * large, box))
    wanted = survivors(sorted(boxes, key=lambda box: -box[0]), 0.7, extra=1)

    net = run_layer(kind, settings, scores, deltas, [[200, 300, 2]], tops=2, phase=minicaffe.TEST)
    assert_allclose(net.blobs["y0"].data, [[0, *box] for _, box in wanted], atol=1e-3)
    assert_allclose(net.blobs["y1"].data.ravel(), [score for score, _ in wanted], rtol=1e-6)


def test_the_stand_in_refuses_settings_that_it_would_ignore():
    with pytest.raises(CaffeError, match='cannot use "nms"'):
        top_of(
            "Python", PYTHON_PROPOSAL % "nms: 3", np.ones((1, 18, 1, 1)), np.ones((1, 36, 1, 1)), [1, 1, 1]
        )


GRID = np.arange(24.0).reshape(1, 1, 4, 6)


@pytest.mark.parametrize(
    "region, wanted",
    [
        ([0, 0, 10, 6], [[8, 11], [20, 23]]),
        ([1, 1, 5, 5], [[14, 15], [20, 21]]),  # halves round up, to 1 and 3; the bins overlap
        ([8, 0, 22, 2], [[5, 0], [11, 0]]),  # the right-hand bins are off the map
        ([6, 4, 0, 0], [[15, 15], [15, 15]]),  # inside out: one pixel
        ([np.nan, -1e30, np.inf, 1e30], [[0, 0], [0, 0]]),
    ],
)
def test_roi_pooling(region, wanted):
    settings = "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }"
    assert_array_equal(
        top_of("ROIPooling", settings, np.concatenate([-GRID, GRID]), [[1, *region]]), [[wanted]]
    )


def test_a_region_of_an_absent_image_is_refused():
    with pytest.raises(CaffeError, match="image index 1 is out of range"):
        top_of("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", GRID, [[1, 0, 0, 1, 1]])


def test_each_position_sensitive_bin_reads_its_own_channel():
    features = GRID + 100 * np.arange(8).reshape(8, 1, 1)
    settings = "psroi_pooling_param { spatial_scale: 0.5 output_dim: 2 group_size: 2 }"
    found = top_of("PSROIPooling", settings, features, [[0, 2, 0, 9.4, 7], [0, 40, 0, 50, 7]])
    means = np.array([[4.5, 106.5], [216.5, 318.5]])  # columns 1 to 4, and all the rows
    assert_allclose(found, [[means, means + 400], np.zeros((2, 2, 2))], rtol=1e-6)
