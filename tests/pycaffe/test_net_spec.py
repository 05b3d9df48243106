import copy
from pathlib import Path

import caffe
import numpy as np
import pytest
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from google.protobuf import text_format


def wiring(net):
    return [(layer.name, list(layer.bottom), list(layer.top)) for layer in net.layer]


def test_names_order_and_in_place():
    n = caffe.NetSpec()
    n.data, n["label"] = L.DummyData(ntop=2)
    n.relu = L.ReLU(L.Convolution(L.Convolution(n.data)), in_place=True)
    n.quiet = L.Silence(n.label, n["relu"], ntop=0)
    assert list(n.tops) == ["data", "label", "relu", "quiet"]
    assert wiring(n.to_proto()) == [
        ("data", [], ["data", "label"]),
        ("Convolution1", ["data"], ["Convolution1"]),
        ("Convolution2", ["Convolution1"], ["Convolution2"]),
        ("relu", ["Convolution2"], ["Convolution2"]),
        ("quiet", ["label", "Convolution2"], []),
    ]


def test_anonymous_nets():
    data, label = L.Data(ntop=2)
    loss = L.SoftmaxWithLoss(L.ReLU(data, in_place=True), label)
    assert wiring(loss.to_proto()) == wiring(caffe.to_proto(loss, label))
    assert wiring(loss.to_proto()) == [
        ("Data1", [], ["Data1", "Data2"]),
        ("ReLU1", ["Data1"], ["Data1"]),
        ("SoftmaxWithLoss1", ["Data1", "Data2"], ["SoftmaxWithLoss1"]),
    ]
    assert (label.n, label.fn.type_name, label.fn.ntop, label.fn.in_place) == (1, "Data", 2, False)
    assert (label.fn.tops, loss.fn.inputs[1], loss.fn.params) == ((data, label), label, {})


@pytest.mark.parametrize(
    "top, text",
    [
        (L.Pooling(pool=P.Pooling.AVE, name="p"), 'name: "p" pooling_param { pool: AVE }'),
        (
            L.Convolution(kernel_size=3, pad=[1, np.int64(2)]),
            "convolution_param { kernel_size: 3 pad: [1, 2] }",
        ),
        (L.Convolution(stride=(1, 2)), "convolution_param { stride: [1, 2] }"),
        (
            L.Scale(param=[{"lr_mult": 0}, {}], filler={"value": 2}),
            "param { lr_mult: 0 } param {} scale_param { filler { value: 2 } }",
        ),
        (
            L.Data(source=Path("db"), include={"phase": caffe.TEST}),
            'include { phase: TEST } data_param { source: "db" }',
        ),
        (L.Deconvolution(convolution_param={"group": 2}), "convolution_param { group: 2 }"),
        (L.Python(param_str="a", loss_weight=1), 'loss_weight: 1 python_param { param_str: "a" }'),
        (L.Input(shape={"dim": [1, 2]}), "input_param { shape { dim: [1, 2] } }"),
        (L.Normalize(across_spatial=False), "norm_param { across_spatial: false }"),
        (L.DetectionOutput(nms_param={"top_k": 4}), "detection_output_param { nms_param { top_k: 4 } }"),
        (L.MadeUp(propagate_down=False), "propagate_down: false"),
    ],
)
def test_keywords_find_their_message(top, text):
    kind = top.fn.type_name
    wanted = caffe_pb2.LayerParameter(name=f"{kind}1", type=kind, top=[f"{kind}1"])
    assert top.to_proto().layer[0] == text_format.Merge(text, wanted)


def test_mistakes():
    with pytest.raises(TypeError, match=r"^Silence input 0 is not a Top \(type is <class 'tuple'>\)$"):
        L.Silence(L.DummyData(ntop=2), ntop=0)
    top = L.Convolution(kernal_size=3)
    with pytest.raises(AttributeError, match='did you mean "kernel_size"'):
        top.to_proto()
    with pytest.raises(AttributeError, match="num_output"):
        L.Deconvolution(num_output=3).to_proto()
    n = caffe.NetSpec()
    with pytest.raises(KeyError):
        _ = n.absent
    n.both = L.Data(ntop=2)
    with pytest.raises(TypeError, match='"both" is not a Top'):
        n.to_proto()


def test_a_spec_can_be_copied_and_edited():
    n = caffe.NetSpec()
    n.a, n.b = L.Input(), L.Input()
    other = copy.deepcopy(n)
    del other.a
    assert (hasattr(n, "a"), hasattr(other, "a"), wiring(other.to_proto())) == (
        True,
        False,
        [("b", [], ["b"])],
    )


def test_a_net_deeper_than_the_call_limit():
    top = L.Input()
    for _ in range(3000):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].name == "ReLU3000"


def test_helpers():
    assert caffe.net_spec.param_name_dict()["InnerProduct"] == "inner_product"
    solver = caffe_pb2.SolverParameter()
    caffe.net_spec.assign_proto(solver, "test_state", {"stage": "val"})
    assert solver.test_state[0].stage == ["val"]
