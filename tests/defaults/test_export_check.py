"""The check of an export must not fail a model that is right, however badly its layers are conditioned."""

import pytest
import sketch

from minicaffe import CaffeError
from minicaffe.layers.activations import Power

to_onnx = pytest.importorskip("minicaffe.convert.to_onnx")

BATCH_NORM = "it BatchNorm h > y batch_norm_param { use_global_stats: false }"
ROWS, IMAGES = (4, 3), (2, 3, 6, 6)
CASES = {  # the input's shape, the scale and shift that make h of it, and the layers that read h
    "batch_statistics_of_one_row": (ROWS, 1, 0, BATCH_NORM),
    "batch_statistics_of_one_large_row": ((1, 3), 1000, 0, BATCH_NORM),
    "batch_statistics_with_an_offset": (IMAGES, 1, 3000, BATCH_NORM),
    "batch_statistics_of_a_flat_image": (IMAGES, 0, 0.7, BATCH_NORM),
    "mvn_with_an_offset": (IMAGES, 1, 3000, "it MVN h > y"),
    "saturated_sigmoid": (ROWS, 1, -30, "it Sigmoid h > y"),
    "saturated_swish": (ROWS, 1, -30, "it Swish h > y"),
    "saturated_bnll": (ROWS, 1, -30, "it BNLL h > y"),
    "tiny_tanh": (ROWS, 1e-6, 0, "it TanH h > y"),
    "tiny_elu": (ROWS, 1e-6, -1e-5, "it ELU h > y"),
    "log_near_one": (ROWS, 1e-6, 1, "it Log h > y log_param { scale: 0.3 shift: 0.7 }"),
    "huge_softmax": (ROWS, 1e4, 0, "it Softmax h > y"),
    "tied_maximum": (ROWS, 0, 1, "it ArgMax h > y"),
    "tied_top_two": (ROWS, 0, 1, "it ArgMax h > y argmax_param { top_k: 2 }"),
    "tied_pooling_mask": (IMAGES, 0, 1, "it Pooling h > y,mask pooling_param { kernel_size: 2 }"),
    "cancelling_sum": (
        ROWS, 1, 0, "it Eltwise h,h,h > y eltwise_param { coeff: [0.1, 0.2, -0.3] }",
    ),
    "cancelling_scale": (
        ROWS, 0, 0.3, "it Scale h > y scale_param { filler { value: 3 } "
        "bias_term: true bias_filler { value: -0.9 } }",
    ),
    "edge_filter_on_a_flat_image": (
        (1, 32, 40, 40), 0, 0.3, "it Convolution h > y convolution_param { num_output: 32 kernel_size: 3 "
        "weight_filler { value: 0.7 } bias_filler { value: -60.48 } }",
    ),
}  # fmt: skip


@pytest.mark.parametrize("shape, scale, shift, layers", CASES.values(), ids=list(CASES))
def test_a_right_model_passes(tmp_path, shape, scale, shift, layers):
    made = f"in Input > x {sketch.shaped(shape)}"
    made += f"\n p Power x > h power_param {{ scale: {scale} shift: {shift} }}"
    _, agreements = to_onnx.export(sketch.net(f"{made}\n{layers}"), tmp_path / "m.onnx")
    assert agreements and all(each.layers < to_onnx.TOLERANCE for each in agreements)


def test_a_wrong_layer_still_fails_however_small_its_results(tmp_path, monkeypatch):
    monkeypatch.setattr(Power, "to_onnx", lambda self, b, x: x * 1.01e-8)
    net = sketch.net(f"in Input > x {sketch.shaped(ROWS)}\n p Power x > y power_param {{ scale: 1e-8 }}")
    with pytest.raises(CaffeError, match='layer "p": this is the first layer'):
        to_onnx.export(net, tmp_path / "m.onnx")
