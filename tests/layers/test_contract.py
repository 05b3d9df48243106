"""What every layer type promises. A new type needs a row in CASES."""

import contextlib
from typing import NamedTuple

import fork_rows
import numpy as np
import pytest
import sketch
from layer_nets import run_layer

import minicaffe
from minicaffe import TEST, TRAIN, CaffeError, backends
from minicaffe.layers.base import Run, as_list
from minicaffe.layers.registry import layer_class, layer_type_list


class Case(NamedTuple):
    """A bottom is a shape, for normal values; a `Between`; or a list of values that take no gradient."""

    type: str
    settings: str
    bottoms: list
    tops: list  # shapes
    flowing: int | None = None  # how many of the tops pass a gradient back, if not all


class Between(NamedTuple):
    low: float
    high: float
    shape: tuple


X, ROWS, SEQUENCE = (2, 4, 5, 6), (3, 4), (3, 2, 4)
POSITIVE = Between(0.5, 2, X)
LABELS, CONT = [2, 0, 3], [[0, 0], [1, 0], [1, 1]]
ROIS = [[0, 0, 0, 9, 7], [1, 2, 1, 30, 8], [0, 3, 3, 4, 4]]
MASK = [[[[0, 2], [2, 15]], [[5, 3], [12, 10]]]]  # place 2 is named twice
PRIORS = [[[0.1, 0.1, 0.3, 0.3, 0.6, 0.6, 0.9, 0.9], [0.01] * 8]]
CONV = "convolution_param { num_output: 6 kernel_size: 3 %s }"
RECURRENT = "recurrent_param { num_output: 5 %s }"
STATE = np.full((1, 2, 5), 0.3).tolist()

# fmt: off
CASES = {
    "absval": Case("AbsVal", "", [X], [X]),
    "accuracy": Case("Accuracy", "", [ROWS, LABELS], [(), (4,)], 0),
    "argmax": Case("ArgMax", "argmax_param { top_k: 2 out_max_val: true }", [X], [(2, 2, 2, 1)], 0),
    "argmax_along_axis": Case("ArgMax", "argmax_param { axis: 1 }", [X], [(2, 1, 5, 6)], 0),
    "axpy": Case("Axpy", "", [(2, 4, 1, 1), X, X], [X]),
    "batch_norm": Case("BatchNorm", "", [X], [X]),
    "batch_norm_stored": Case("BatchNorm", "batch_norm_param { use_global_stats: true }", [X], [X]),
    "batch_reindex": Case("BatchReindex", "", [X, [1, 1, 0]], [(3, 4, 5, 6)]),
    "bias": Case("Bias", "", [X], [X]),
    "bias_from_bottom": Case("Bias", "bias_param { axis: 2 }", [X, (5, 6)], [X]),
    "bn_segnet": Case("BN", "", [X], [X, (1, 4, 1, 1), (1, 4, 1, 1)]),
    "bn_segnet_inference": Case("BN", "bn_param { bn_mode: INFERENCE }", [X], [X]),
    "bn_pspnet": Case("BN", "bn_param { momentum: 0.5 }", [X], [X]),
    "bn_pspnet_in_test": Case("BN", "phase: TEST bn_param { eps: 0.1 }", [X], [X]),
    "bn_pspnet_frozen": Case("BN", "bn_param { frozen: true }", [X], [X]),
    "bnll": Case("BNLL", "", [X], [X]),
    "clip": Case("Clip", "clip_param { min: -0.5 max: 1 }", [X], [X]),
    "concat": Case("Concat", "", [X, (2, 1, 5, 6), X], [(2, 9, 5, 6)]),
    # Far apart, so that the 1e-4 which Caffe adds to the distance in the gradient does not show.
    "contrastive": Case("ContrastiveLoss", "contrastive_loss_param { margin: 9000 }",
                        [Between(1e3, 2e3, ROWS), ROWS, [1, 0, 0]], [()]),
    "contrastive_legacy": Case("ContrastiveLoss", "contrastive_loss_param { margin: 9 legacy_version: true }",
                               [ROWS, ROWS, [1, 0, 0]], [()]),
    "conv": Case("Convolution", CONV % "pad: 1", [X], [(2, 6, 5, 6)]),
    "conv_rounds_down": Case("Convolution", CONV % "stride: 2 group: 2", [X], [(2, 6, 2, 2)]),
    "conv_1d_dilated": Case("Convolution", CONV % "dilation: 2", [(2, 3, 7)], [(2, 6, 3)]),
    "conv_depthwise_ignores_num_output": Case("ConvolutionDepthwise", CONV % "pad: 1", [X], [X]),
    "crop": Case("Crop", "crop_param { offset: [1, 2] }", [X, (1, 1, 3, 4)], [(2, 4, 3, 4)]),
    "crop_center": Case("CropCenter", "crop_center_param { crop_size: [0, 0, 1, 2] }", [X], [(2, 4, 3, 2)]),
    "deconv": Case("Deconvolution", CONV % "stride: 2 pad: 1 group: 2", [X], [(2, 6, 9, 11)]),
    "depthwise": Case("DepthwiseConvolution", CONV % "group: 6", [(2, 6, 4, 5)], [(2, 6, 2, 3)]),
    "detection_output": Case("DetectionOutput", "detection_output_param { num_classes: 3 }",
                             [(2, 8), (2, 6), PRIORS], [(1, 1, 8, 7)], 0),
    "dropout_reuses_its_mask": Case("Dropout", "dropout_param { dropout_ratio: 0.25 }", [X], [X]),
    "eltwise_sum": Case("Eltwise", "eltwise_param { coeff: [2, -1] }", [X, X], [X]),
    "eltwise_product": Case("Eltwise", "eltwise_param { operation: PROD }", [X, X, X], [X]),
    "eltwise_max": Case("Eltwise", "eltwise_param { operation: MAX }", [X, X, X], [X]),
    "elu": Case("ELU", "elu_param { alpha: 0.5 }", [X], [X]),
    "embed": Case("Embed", "embed_param { input_dim: 4 num_output: 5 }", [CONT], [(3, 2, 5)]),
    "euclidean": Case("EuclideanLoss", "", [X, (2, 120)], [()]),
    "exp": Case("Exp", "exp_param { base: 2 scale: 0.5 shift: 1 }", [X], [X]),
    "filter": Case("Filter", "", [ROWS, (3, 2, 2), [1, 0, 2]], [(2, 4), (2, 2, 2)]),
    "flatten": Case("Flatten", "", [X], [(2, 120)]),
    "hinge": Case("HingeLoss", "", [ROWS, LABELS], [()]),
    "hinge_squared": Case("HingeLoss", "hinge_loss_param { norm: L2 }", [ROWS, LABELS], [()]),
    "im2col": Case("Im2col", "convolution_param { kernel_size: 2 stride: 2 }", [X], [(2, 16, 2, 3)]),
    "infogain": Case("InfogainLoss", "loss_param { ignore_label: 0 }",
                     [ROWS, LABELS, np.tri(4).tolist()], [(), ROWS], 1),
    "inner_product": Case("InnerProduct", "inner_product_param { num_output: 3 }", [X], [(2, 3)]),
    "inner_product_transposed": Case("InnerProduct", "inner_product_param { num_output: 4 transpose: true }",
                                     [ROWS], [ROWS]),
    "interp_zoom": Case("Interp", "interp_param { zoom_factor: 2 pad_beg: -1 }", [X], [(2, 4, 7, 9)]),
    "interp_to_size": Case("Interp", "interp_param { height: 3 width: 8 }", [X], [(2, 4, 3, 8)]),
    "log": Case("Log", "log_param { base: 10 scale: 2 shift: 1 }", [POSITIVE], [X]),
    "lrn": Case("LRN", "lrn_param { local_size: 3 }", [X], [X]),
    "lrn_within_channel": Case("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }", [X], [X]),
    "lstm": Case("LSTM", RECURRENT % "", [SEQUENCE, CONT], [(3, 2, 5)]),
    "lstm_static_and_exposed": Case("LSTM", RECURRENT % "expose_hidden: true",
                                    [SEQUENCE, [[1, 1]] * 3, (2, 3), STATE, STATE],
                                    [(3, 2, 5), (1, 2, 5), (1, 2, 5)], 1),
    "lstm_unit": Case("LSTMUnit", "", [(1, 2, 3), (1, 2, 12), [[0, 1]]], [(1, 2, 3), (1, 2, 3)]),
    "multinomial": Case("MultinomialLogisticLoss", "", [Between(0.1, 1, ROWS), LABELS], [()]),
    "mvn": Case("MVN", "mvn_param { eps: 0.1 }", [X], [X]),
    "mvn_mean_only": Case("MVN", "mvn_param { normalize_variance: false across_channels: true }",
                          [ROWS], [(3, 4, 1, 1)]),
    "normalize": Case("Normalize", "", [X], [X]),
    "normalize_each_position": Case("Normalize", "norm_param { across_spatial: false channel_shared: false }",
                                    [X], [X]),
    "parameter": Case("Parameter", "parameter_param { shape { dim: [3, 4] } }", [], [ROWS]),
    "permute": Case("Permute", "permute_param { order: [2, 0] }", [X], [(5, 2, 4, 6)]),
    "pool_rounds_up": Case("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }",
                           [X], [(2, 4, 2, 3)]),
    "pool_max_with_mask": Case("Pooling", "pooling_param { kernel_size: 3 pad: 1 }", [X], [X, X], 1),
    "pool_stochastic": Case("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }",
                            [POSITIVE], [(2, 4, 4, 5)]),
    "power": Case("Power", "power_param { power: 1.5 scale: 2 shift: 1 }", [POSITIVE], [X]),
    "power_cube": Case("Power", "power_param { power: 3 }", [X], [X]),
    "power_constant": Case("Power", "power_param { scale: 0 shift: 2 }", [X], [X]),
    "prelu": Case("PReLU", "", [X], [X]),
    "prelu_shared": Case("PReLU", "prelu_param { channel_shared: true }", [ROWS], [ROWS]),
    "prior_box": Case("PriorBox", "prior_box_param { min_size: 2 aspect_ratio: 2 }",
                      [X, (2, 3, 10, 12)], [(1, 2, 360)]),
    "proposal": Case("Proposal", "proposal_param { ratio: 1 scale: 1 post_nms_topn: 2 }",
                     [(1, 2, 3, 3), (1, 4, 3, 3), [[48, 48, 1]]], [(2, 5), (2,)], 0),
    "psroi_pooling": Case("PSROIPooling",
                          "psroi_pooling_param { spatial_scale: 0.5 output_dim: 2 group_size: 2 }",
                          [(2, 8, 5, 6), ROIS], [(3, 2, 2, 2)]),
    "reduction_sum": Case("Reduction", "", [X], [()]),
    "reduction_mean": Case("Reduction", "reduction_param { operation: MEAN axis: 2 }", [X], [(2, 4)]),
    "reduction_asum": Case("Reduction", "reduction_param { operation: ASUM axis: -1 }", [ROWS], [(3,)]),
    "reduction_sumsq": Case("Reduction", "reduction_param { operation: SUMSQ coeff: 3 }", [ROWS], [()]),
    "relu": Case("ReLU", "relu_param { negative_slope: 0.1 }", [X], [X]),
    "relu6": Case("ReLU6", "", [Between(-4, 10, X)], [X]),
    "relu6_leaky": Case("ReLU6", "relu6_param { negative_slope: 0.1 }", [Between(-4, 10, X)], [X]),
    "reshape": Case("Reshape", "reshape_param { shape { dim: [0, -1, 3] } }", [X], [(2, 40, 3)]),
    "rnn": Case("RNN", RECURRENT % "", [SEQUENCE, CONT, (2, 3)], [(3, 2, 5)]),
    "roi_pooling": Case("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
                        [X, ROIS], [(3, 4, 2, 3)]),
    "scale": Case("Scale", "scale_param { bias_term: true }", [X], [X]),
    "scale_from_bottom": Case("Scale", "scale_param { axis: 0 }", [X, (2, 4)], [X]),
    "shuffle_channel": Case("ShuffleChannel", "shuffle_channel_param { group: 2 }",
                            [(2, 6, 2, 3)], [(2, 6, 2, 3)]),
    "sigmoid": Case("Sigmoid", "", [X], [X]),
    "sigmoid_loss": Case("SigmoidCrossEntropyLoss", "loss_param { ignore_label: 2 normalization: VALID }",
                         [(3,), LABELS], [()]),
    "silence": Case("Silence", "", [X, ROWS], []),
    "slice": Case("Slice", "slice_param { axis: -1 slice_point: 2 }", [X], [(2, 4, 5, 2), (2, 4, 5, 4)]),
    "smooth_l1": Case("SmoothL1Loss", "", [ROWS, ROWS], [()]),
    "smooth_l1_weighted": Case("SmoothL1Loss", "smooth_l1_loss_param { sigma: 0.8 }",
                               [(3,), (3,), [1, 0, 2], [3, 1, 0.5]], [()]),
    "softmax": Case("Softmax", "", [X], [X]),
    "softmax_loss": Case("SoftmaxWithLoss", "loss_param { ignore_label: 0 }", [ROWS, LABELS], [()]),
    "split": Case("Split", "", [X], [X, X]),
    "spp": Case("SPP", "spp_param { pyramid_height: 2 }", [X], [(2, 20)]),
    "softmax_loss_smoothed": Case("SoftmaxWithLoss", "loss_param { label_smoothing: 0.2 }",
                                  [ROWS, LABELS], [()]),
    "gelu": Case("GELU", "", [X], [X]),
    "hard_sigmoid": Case("HardSigmoid", "", [Between(-5, 5, X)], [X]),
    "hard_swish": Case("HardSwish", "", [Between(-5, 5, X)], [X]),
    "swish": Case("Swish", "swish_param { beta: 1.5 }", [X], [X]),
    "tanh": Case("TanH", "", [X], [X]),
    "threshold": Case("Threshold", "", [X], [X]),
    "tile": Case("Tile", "tile_param { axis: -2 tiles: 3 }", [X], [(2, 4, 15, 6)]),
    "upsample_nearest": Case("Upsample", "upsample_param { scale: 2 }", [X], [(2, 4, 10, 12)]),
    "upsample_unpools": Case("Upsample", "", [(1, 2, 2, 2), MASK], [(1, 2, 4, 4)]),
}
# fmt: on

# These bring data in, write it out, or run a user's code.
CASES |= {name: Case(*row) for name, row in (fork_rows.DIFFERENTIABLE | fork_rows.ONLY_TRAINED).items()}
TESTED_ELSEWHERE = fork_rows.TESTED_ELSEWHERE | {
    *(
        "Data",
        "DummyData",
        "Feed",
        "HDF5Data",
        "HDF5Output",
        "ImageData",
        "Input",
        "MemoryData",
        "Python",
        "Quantize",  # whose gradient is not its slope
        "WindowData",
    ),
}

each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def draw(bottom, rng):
    if isinstance(bottom, Between):
        return rng.uniform(*bottom)
    return np.array(bottom, float) if isinstance(bottom, list) else rng.normal(size=bottom)


class Trial:
    """A case with values: its bottoms and then its blobs, and the diffs of its tops."""

    def __init__(self, case):
        self.case, self.count, self.rng = case, len(case.bottoms), np.random.default_rng(0)
        self.names = [f"y{index}" for index in range(len(case.tops))]
        self.values = [draw(bottom, self.rng) for bottom in case.bottoms]
        self.params = self.run().graph.nodes[-1].params
        self.values += [
            self.rng.normal(0, 0.5, p.shape) if p.learned else self.rng.uniform(1, 2, p.shape)
            for p in self.params
        ]
        self.top_diffs = [self.rng.normal(size=shape) for shape in case.tops][: case.flowing]
        self.free = [not isinstance(b, list) for b in case.bottoms] + [p.learned for p in self.params]

    def run(self, values=None, dtype="float64", **options):
        values, case = values or self.values, self.case
        options |= {"blobs": values[self.count :], "tops": len(case.tops), "dtype": dtype}
        return run_layer(case.type, case.settings, *values[: self.count], **options)

    def tops(self, net):
        return [np.array(net.blobs[name].data) for name in self.names]

    def diffs(self, net):
        for name, diff in zip(self.names, self.top_diffs):
            net.blobs[name].diff[...] = diff
        net.backward()
        blobs = [net.blobs[f"x{index}"] for index in range(self.count)] + list(net.params.get("layer", ()))
        return [np.array(blob.diff) for blob in blobs]

    def objective(self, values):
        return sum(np.vdot(top, diff) for top, diff in zip(self.tops(self.run(values)), self.top_diffs))


def assert_all_close(found, wanted, tolerance):
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(
            one, other, rtol=tolerance, atol=tolerance * abs(other).max(initial=0), equal_nan=False
        )


def test_every_type_has_a_case():
    built_in = {name for name in layer_type_list() if layer_class(name).__module__.startswith("minicaffe.")}
    assert built_in - TESTED_ELSEWHERE == {case.type.split()[0] for case in CASES.values()}


@each_case
def test_shapes(case):
    trial = Trial(case)
    net = trial.run()
    assert [top.shape for top in trial.tops(net)] == case.tops
    if case.type != "Filter":  # whose declared shapes are the largest possible
        assert net.graph.nodes[-1].top_shapes == case.tops


@each_case
def test_gradient_along_a_random_direction(case):
    trial, step = Trial(case), 1e-6
    for index, diff in enumerate(trial.diffs(trial.run())):
        if not trial.free[index]:
            assert not diff.any()
            continue
        direction = trial.rng.normal(size=diff.shape) * max(abs(trial.values[index]).max(), 1)
        ahead, behind = list(trial.values), list(trial.values)
        ahead[index], behind[index] = ahead[index] + step * direction, behind[index] - step * direction
        numeric = (trial.objective(ahead) - trial.objective(behind)) / (2 * step)
        assert np.vdot(diff, direction) == pytest.approx(numeric, rel=1e-6, abs=1e-7), f"input {index}"


@each_case
def test_float32_agrees_with_float64(case):
    trial = Trial(case)
    single, double = trial.run(dtype="float32"), trial.run()
    if "STOCHASTIC" not in case.settings:  # the two precisions draw other numbers
        assert_all_close(
            trial.tops(single) + trial.diffs(single), trial.tops(double) + trial.diffs(double), 1e-5
        )


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x


@each_case
def test_a_layer_keeps_float32_writes_to_no_input_and_takes_any_memory_order(case):
    trial, ops, results = Trial(case), backends.host(np.dtype(np.float32)), []
    layer = trial.run().graph.nodes[-1].layer
    for arrange in np.asarray, channels_last:
        inputs = [arrange(np.array(values, np.float32)) for values in trial.values]
        for array in inputs:
            array.flags.writeable = False
        run = Run(ops, ops.key(0, 0, 0), 0, needs=trial.free)
        tops, saved = layer.forward(run, *inputs)
        rng = np.random.default_rng(1)  # not the inputs' seed: along its input, Normalize is flat
        top_diffs = [np.array(rng.normal(size=np.shape(top)), np.float32) for top in as_list(tops)]
        diffs = layer.backward(run, saved, *map(arrange, top_diffs))
        results.append(
            [ops.materialize(array) for array in as_list(tops) + as_list(diffs) if array is not None]
        )
    assert all(array.dtype == np.float32 for array in results[0])
    assert_all_close(*results, 1e-5)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.tops and case.bottoms])
def test_in_place_equals_out_of_place(name):
    trial = Trial(CASES[name])
    nets = trial.run(first="y0"), trial.run(first="copy")
    assert_all_close(*(trial.tops(net) + trial.diffs(net) for net in nets), 1e-12)


@each_case
def test_save_and_load(case, tmp_path):
    trial, path = Trial(case), str(tmp_path / "weights.caffemodel")
    saved = trial.run(dtype="float32")
    saved.save(path)
    loaded = trial.run(trial.values[: trial.count], dtype="float32", weights=path)
    assert_all_close(trial.tops(loaded), trial.tops(saved), 0)
    loaded.copy_from(path)  # its forward pass has moved any statistics on
    assert_all_close(*([blob.data for blob in net.params.get("layer", ())] for net in (loaded, saved)), 0)


@each_case
def test_repeated_passes_give_what_a_fresh_net_gives(case):
    trial = Trial(case)
    net = trial.run(phase=TEST)
    for _ in range(4):
        trial.values[: trial.count] = [draw(bottom, trial.rng) for bottom in case.bottoms]
        for index in range(trial.count):
            net.blobs[f"x{index}"].data[...] = trial.values[index]
        net.forward()
    if not net.engine.position.carried:  # a recurrent layer goes on from the pass before
        fresh = trial.run(phase=TEST)
        assert_all_close(trial.tops(net) + trial.diffs(net), trial.tops(fresh) + trial.diffs(fresh), 1e-12)


@each_case
@pytest.mark.parametrize("phase", [TRAIN, TEST])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_playback_gives_the_same_bits(case, phase, dtype, monkeypatch):
    def passes():
        minicaffe.set_random_seed(1)
        trial, seen = Trial(case), []
        net = trial.run(phase=phase, dtype=dtype)
        for _ in range(6):
            for index, bottom in enumerate(case.bottoms):
                net.blobs[f"x{index}"].data[...] = draw(bottom, trial.rng)
            trial.top_diffs = [trial.rng.normal(size=diff.shape) for diff in trial.top_diffs]
            net.forward()
            seen += trial.tops(net) + trial.diffs(net)
        return net, trial, seen + [blob.data_slot.copy() for blob in net.params.get("layer", ())]

    net, trial, found = passes()
    played = sketch.only_plays(lambda: (net.forward(), trial.tops(net), trial.diffs(net)))
    assert played or net.graph.nodes[-1].layer.on_host
    sketch.forbid_tapes(monkeypatch)
    assert_all_close(found, passes()[2], 0)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.bottoms])
def test_an_empty_axis_runs_or_is_refused(name):
    case, rng = CASES[name], np.random.default_rng(0)
    full = [draw(bottom, rng) for bottom in case.bottoms]
    for axis, size in enumerate(full[0].shape):
        bottoms = [x.take([], axis) if x.shape[axis : axis + 1] == (size,) else x for x in full]
        with contextlib.suppress(CaffeError):
            net = run_layer(case.type, case.settings, *bottoms, tops=len(case.tops))
            net.backward()
            assert all(np.isfinite(blob.data).all() for blob in net.params.get("layer", ()))
