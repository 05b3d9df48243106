"""Each mistake is refused with its cause, at its place in the file."""

import re

import numpy as np
import pytest
from layer_nets import one_layer_text, run_layer

from minicaffe.errors import CaffeError
from minicaffe.formats.prototxt import parse_net
from minicaffe.graph import Graph
from minicaffe.proto.caffe_pb2 import TEST

X = (2, 4, 5, 6)

# fmt: off
CASES = [  # type, settings, bottom shapes, part of the message, the word that is underlined
    ("RegionLoss", "", [], "the fork eric612/Caffe-YOLOv3-Windows has it", "type"),
    ("Warp", "", [X, X], "choose one of NVlabs/PWC-Net, twhui/LiteFlowNet", "type"),
    ("ArgMax", "argmax_param { top_k: 5 axis: 1 }", [X], "only 4 values", "top_k"),
    ("Axpy", "", [(2, 3), X, X], "for each item and channel: 2x4", "bottom"),
    ("BN", "bn_param { frozen: true bn_mode: LEARN }", [X], "belongs to SegNet's BN", "bn_mode"),
    ("Clip", "clip_param { min: 2 max: 1 }", [X], "min 2 is above max 1", "min"),
    ("Clip", "", [X], "needs both bounds", "layer"),
    ("Concat", "", [X, (2, 4, 5, 7)], 'must match "x0" (2x4x5x6) on every axis but 1', "bottom"),
    ("Concat", "concat_param { axis: 1 concat_dim: 1 }", [X], "both set", "concat_dim"),
    ("Crop", "crop_param { offset: 1 }", [X, X], "large enough on axis 2", "bottom"),
    ("Crop", "crop_param { offset: [0, 0, 0] }", [X, X], "3 offsets for 2 cropped axes", "offset"),
    ("Crop", "crop_param { computed_offset: true }", [X, X], "cannot be computed", "type"),
    ("CropCenter", "crop_center_param { crop_size: 1 }", [X], "a crop_size for each", "crop_size"),
    ("DetectionOutput", "detection_output_param { num_classes: 3 }", [(1, 8), (1, 4), (1, 2, 8)],
     "must be 1x6: 3 values for each of the 2 priors", "bottom"),
    ("Embed", "embed_param { num_output: 2 }", [X], "input_dim must be at least 1", "embed_param"),
    ("EuclideanLoss", "", [X, (2, 4)], "as many items and values", "bottom"),
    ("Exp", "exp_param { base: 0 }", [X], "base must be positive", "base"),
    ("Filter", "", [X, (3,)], "have 3 items", "bottom"),
    ("HingeLoss", "", [X, (2, 2)], "one label for each of the 2 items", "bottom"),
    ("InfogainLoss", "", [(2, 3), (2,)], "matrix is missing", "layer"),
    ("InfogainLoss", "", [(2, 3), (2,), (2, 2)], "is 2x2, but there are 3 classes", "bottom"),
    ("Interp", "interp_param { height: 3 }", [X], "exactly one way", "interp_param"),
    ("Log", "log_param { base: 1 }", [X], "no logarithm to base 1", "base"),
    ("LSTM", "recurrent_param { num_output: 2 }", [X, (2,)], "each step and stream: 2x4", "bottom"),
    ("LSTM", "recurrent_param { num_output: 2 expose_hidden: true }", [X, (2, 4)],
     "takes 4 or 5 bottoms and 3 tops", "expose_hidden"),
    ("RNN", "recurrent_param { num_output: 2 }", [(0, 1, 1), (0, 1)], "at least one step", "bottom"),
    ("Permute", "permute_param { order: 1 order: 1 }", [X], "listed twice", "order"),
    ("PriorBox", "prior_box_param { min_size: 9 max_size: 3 }", [X, X], "one larger max_size", "max_size"),
    ("PriorBox", "prior_box_param { min_size: 9 step: 1 step_h: 1 }", [X, X], "either step, or", "step"),
    ("Proposal", "", [(2, 18, 3, 3), (2, 36, 3, 3), (1, 3)], "must be 1x18x3x3", "bottom"),
    ("Reshape", "reshape_param { shape { dim: [7, -1] } }", [X], "(240 values) to 7x-1", "shape"),
    ("Reshape", "reshape_param { shape { dim: [-1, -1] } }", [X], "only one dim", "shape"),
    ("Reshape", "reshape_param { shape { dim: [1, 0] } }", [(3,)], "no axis in that place", "shape"),
    ("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", [X, (3, 4)], "rows of 5", "bottom"),
    ("ShuffleChannel", "shuffle_channel_param { group: 3 }", [X], "divide into 3 groups", "bottom"),
    ("Slice", "slice_param { slice_point: 1 }", [X], "one slice_point fewer", "slice_point"),
    ("Tile", "", [X], "tiles must be at least 1", "layer"),
    ("Upsample", "upsample_param { pad_out_h: true }", [X], "for un-pooling", "upsample_param"),
]
# fmt: on


@pytest.mark.parametrize("kind, settings, shapes, message, word", CASES)
def test_refusal(kind, settings, shapes, message, word):
    with pytest.raises(CaffeError, match=re.escape(message)) as caught:
        Graph(parse_net(one_layer_text(kind, settings, shapes)), TEST)
    position = caught.value.position
    assert caught.value.layer == "layer"
    assert position.text[position.column - 1 :].startswith(word)


@pytest.mark.parametrize(
    "kind, settings, others",
    [
        ("Embed", "embed_param { input_dim: 3 num_output: 2 }", None),
        ("BatchReindex", "", [(3, 2)]),
        ("HingeLoss", "", [(1, 3)]),
        ("MultinomialLogisticLoss", "", [(1, 3)]),
    ],
)
@pytest.mark.parametrize("index", [-1, 3, np.nan])
def test_an_index_out_of_range_is_refused(kind, settings, others, index):
    with pytest.raises(CaffeError, match=f'"layer".* {index} is out of range.* from 0 to 2'):
        run_layer(kind, settings, *map(np.ones, others or ()), [index])


def test_a_pooling_mask_past_the_plane_is_refused():
    with pytest.raises(CaffeError, match="pooling index 4 is out of range"):
        run_layer("Upsample", "", [[[[1]]]], [[[[4]]]])
